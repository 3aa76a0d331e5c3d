"""One limit across all the runs that carry a label."""

from contextlib import suppress

import pytest

from agent_journal.consumers.builtin import budgets
from agent_journal.consumers.builtin.budgets import Budgets
from agent_journal.consumers.followed import RuntimeSettings
from agent_journal.producer import Paused
from agent_journal.producer.journal import store_of
from agent_journal.store.label_budgets import LabelBudgets
from support import MODEL, wait_for
from support.commands import printed
from support.fixtures import both_back_ends
from support.fleet import archive, consume, following, rows_of

NIGHTLY = {"batch": "nightly"}


def take_turns(run, count, model=MODEL, **changes):
    reply = {
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [{"type": "text", "text": "Hm."}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 90, "output_tokens": 10},
    }
    for n in range(count):
        run.turn(f"turn-{n}", lambda: reply | changes)


def spend(journal, run_id, turns, labels=NIGHTLY, **options):
    """Leave the run unfinished, after this many turns or as many as it is allowed."""
    with suppress(Paused), journal.open_run(run_id, "Think", labels=labels) as run:
        take_turns(run, turns, **options)
        run.release()
    return journal.state(run_id)


def limit(journal, **limits):
    LabelBudgets(store_of(journal)).change(("batch", "nightly"), limits, "tester")


@both_back_ends
def test_the_runs_of_a_label_pause_together_and_resume_when_it_is_raised(journal, cli):
    cli("budget", "--label", "batch=nightly", "--tokens", 500)
    with journal.open_run("done", "Think", labels=NIGHTLY) as run:
        take_turns(run, 2)
    archive(journal, "done")
    with following(journal, Budgets()):
        spend(journal, "other", 9, labels={"batch": "daily"})
        spend(journal, "a", 2)
        spend(journal, "b", 2)
        wait_for(lambda: all(store_of(journal).read(run).stop_before() for run in ("a", "b")))

        state = spend(journal, "a", 5)
        assert (state.status, state.reason, state.totals.model_turns) == ("paused", "budget", 2)
        assert "of 500 tokens): raise it with `agent-journal budget --label batch=" in state.detail
        assert spend(journal, "other", 10, labels={"batch": "daily"}).totals.model_turns == 10
    [row] = cli.json("budget", "--label", "batch=nightly")
    assert (row["runs"], row["spent"]["tokens"], row["overshoot"]) == (3, 600, {"tokens": 100})

    cli("budget", "--label", "batch=nightly", "--tokens", 5000)

    assert printed(journal, "replay", "a")[0]["needs_worker"]
    assert spend(journal, "a", 5).totals.model_turns == 5


def test_it_warns_once_before_it_pauses(journal):
    limit(journal, steps=5)
    with journal.open_run("r", "Think", labels=NIGHTLY) as run:
        take_turns(run, 4)
        consume(journal, Budgets())
        consume(journal, Budgets())

    [warning] = journal.alarms()
    assert warning.evidence["summary"] == "Runs with batch=nightly have used 4 of 5 steps."


def test_resuming_by_hand_does_not_lift_it_and_raising_it_lifts_no_other_pause(journal):
    limit(journal, steps=2)
    spend(journal, "ours", 1)
    spend(journal, "theirs", 1)
    journal.pause("theirs", by="ada")
    consume(journal, Budgets())
    journal.resume("ours")

    consume(journal, Budgets())
    assert spend(journal, "ours", 3).reason == "budget"

    limit(journal)
    consume(journal, Budgets())
    assert spend(journal, "ours", 3).totals.model_turns == 3
    assert spend(journal, "theirs", 3).reason == "operator"


def commands_to(journal, run_id):
    sent = (each.signal for each in store_of(journal).read(run_id).log.unapplied.values())
    return [(command.action, command.sender) for command in sent]


@both_back_ends
@pytest.mark.parametrize("change", ["another label", "too little"])
def test_a_view_that_is_being_built_resumes_no_run_whose_budget_is_spent(journal, tmp_path, change):
    old = [f"old-{n}" for n in range(8)]
    for run_id in old:
        with journal.open_run(run_id, "Think", labels=NIGHTLY) as run:
            take_turns(run, 1)
    archive(journal, *old)
    spend(journal, "r", 1)
    limit(journal, steps=8)
    consume(journal, Budgets())
    if change == "too little":
        limit(journal, steps=9)
    else:
        LabelBudgets(store_of(journal)).change(("batch", "daily"), {"steps": 1}, "tester")
    store_of(journal).views_folder().joinpath("budgets.db").unlink()
    ticks = []

    class Slow(Budgets):
        """Reads the archive only after some ticks with the paused run in its view."""

        name = "budgets"
        tick_s = 0

        def tick(self, fleet):
            super().tick(fleet)
            ticks.extend(fleet.db.execute("SELECT 1 FROM unfinished"))
            if len(ticks) == 3:
                timing.archive_slice_s = 1

    timing = RuntimeSettings(archive_slice_s=0)
    with following(journal, Slow(), timing):
        wait_for(lambda: rows_of(journal, "budgets", "SELECT count(*) FROM spend") == [(9,)])
        assert commands_to(journal, "r") == [("pause", "budgets")]

        limit(journal, steps=100)
        wait_for(lambda: store_of(journal).read("r").stop_before() is None)


@pytest.mark.parametrize("crossed", ["pause", "resume"])
def test_a_persons_pause_outlasts_a_command_that_crosses_it(journal, monkeypatch, crossed):
    send = budgets._send

    def send_just_after_a_pause(fleet, run_id, next_offset, command):
        if command.action == crossed:
            journal.pause(run_id, "Checking.", by="ada")
        send(fleet, run_id, next_offset, command)

    monkeypatch.setattr(budgets, "_send", send_just_after_a_pause)
    spend(journal, "r", 1)
    for steps in (1, 100, 200):
        limit(journal, steps=steps)
        consume(journal, Budgets())

    assert "Paused by ada (Checking.)" in spend(journal, "r", 2).detail
    journal.resume("r")
    consume(journal, Budgets(), rebuild=True)
    assert spend(journal, "r", 2).totals.model_turns == 2


def test_a_label_with_no_limit_shows_its_sum(journal, cli):
    spend(journal, "a", 2)
    spend(journal, "b", 1)

    assert "Spent: 3 steps, 300 tokens, $0.00" in cli("budget", "--label", "batch=nightly").stdout


def test_a_run_with_no_known_price_cannot_slip_past_a_dollar_limit(journal):
    limit(journal, cost_usd=100)
    spend(journal, "priced", 1)
    spend(journal, "unpriced", 1, model="home-made")

    consume(journal, Budgets())

    assert "needs the price" in spend(journal, "unpriced", 2).detail
    assert spend(journal, "priced", 2).totals.model_turns == 2


def test_a_run_with_no_usage_cannot_slip_past_a_token_limit(journal):
    limit(journal, tokens=10**6)
    spend(journal, "r", 1, usage=None)

    consume(journal, Budgets())
    assert "has no usage" in spend(journal, "r", 2).detail

    journal.resume("r")
    assert spend(journal, "r", 2).totals.model_turns == 2


def test_what_a_fork_copied_is_not_counted_again(journal, cli):
    spend(journal, "r", 3)
    journal.fork("r", at=4)

    [row] = cli.json("budget", "--label", "batch=nightly")

    assert (row["runs"], row["spent"]["steps"], row["limits"]) == (2, 3, {})


@pytest.mark.parametrize("args", [[], ["r", "--label", "a=b"], ["r", "--clear"], ["r"]])
def test_budget_refuses_what_it_cannot_mean(cli, args):
    assert "Error: " in cli("budget", *args, status=2).stderr
