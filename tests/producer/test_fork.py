"""Forks, and answering their tools from the recording."""

from dataclasses import replace

import pytest

from agent_journal.fleet.scripted import call, say
from agent_journal.producer import Agent, Paused, tool
from agent_journal.schemas import Damaged, JournalError, Note, RunClaimed, RunReleased, UsageError
from support import MODEL
from support.debugging import OWNER, hasty, plant, refund_agent, started, wrong_refund
from support.faults import intercepted_journal
from support.fixtures import both_back_ends
from support.fleet import archive

pytestmark = pytest.mark.commands_in_process

WORLD = ["read Ada", "refund A17"]


@pytest.fixture
def api(journal, ledger, model):
    api = model(hasty)
    wrong_refund(journal, ledger)
    yield api
    assert api.refused == []


@pytest.fixture
def agent(api, ledger):
    return refund_agent(ledger)


def thinking_in(request):
    blocks = [b for m in request["messages"] if m["role"] == "assistant" for b in m["content"]]
    return [block for block in blocks if block["type"] == "thinking"]


@both_back_ends
def test_a_fork_is_a_paused_copy_that_asks_before_an_effect(journal, cli, agent, api, ledger):
    before = list(journal.events("night"))

    state = journal.fork("night", 6, id="f", labels={"try": 2})

    assert (state.status, state.reason, state.totals.cost_usd) == ("paused", "operator", None)
    assert (state.parent.run_id, state.forked_at, state.labels) == ("night", 6, {"try": "2"})
    assert state.request == journal.state("night", to=6).request
    assert not cli.listed("f")["needs_worker"]
    assert (agent.run(journal, "f").reason, ledger.lines) == ("approval", WORLD)
    assert thinking_in(api.requests[-1])
    journal.approve("f", journal.state("f").calls[-1].id)
    assert agent.run(journal, "f").outcome == "succeeded"
    assert ledger.lines == [*WORLD, "refund A17"]
    assert list(journal.events("night")) == before
    cli("verify")


def test_a_fork_at_any_seq_ends_on_the_recording_and_touches_nothing(journal, cli, agent, ledger):
    for seq in range(1, 12):
        state = agent.run(journal, journal.fork("night", seq, recorded=True).run_id)

        assert (state.outcome, state.calls[-1].result) == ("succeeded", "refunded A17")
        assert state.doubts == []
    assert ledger.lines == WORLD
    cli("verify")


def test_a_call_that_was_open_at_the_cut_is_in_doubt(journal, agent, ledger):
    journal.fork("night", 8, id="f")

    assert (agent.run(journal, "f").reason, ledger.lines) == ("in_doubt", WORLD)


def test_a_fork_inherits_no_approval(journal, agent, ledger):
    journal.fork("night", 6, id="f")
    journal.approve("f", agent.run(journal, "f").calls[-1].id)
    agent.run(journal, "f")
    [intent] = [e for e in journal.events("f") if e.type == "ToolIntent" and e.tool == "refund"]

    journal.fork("f", intent.seq - 1, id="g")

    assert agent.run(journal, "g").reason == "approval"
    assert ledger.lines == [*WORLD, "refund A17"]


@pytest.mark.parametrize(
    ("change", "keeps_thinking"),
    [
        ({"system": "Match the item exactly."}, False),
        ({"message": "Match the item exactly."}, True),
        ({"results": {"4.0": [{"order": "A71"}]}}, True),
    ],
    ids=["prompt", "message", "result"],
)
def test_a_change_reaches_the_model(journal, cli, agent, api, ledger, change, keeps_thinking):
    journal.fork("night", 6, id="f", recorded=True, **change)

    state = agent.run(journal, "f")

    assert state.calls[-1].args == {"order": "A71"}
    assert bool(thinking_in(api.requests[-1])) is keeps_thinking
    assert (state.reason, ledger.lines) == ("approval", WORLD)
    assert "has no recorded result" in state.detail
    cli("verify")


def test_another_agent_or_model_continues_without_the_thinking(journal, agent, api, ledger):
    fixed = replace(refund_agent(ledger, system="Match exactly."), name="fixed")
    assert journal.fork("night", 6, id="f", agent=fixed).agent == "fixed"
    assert fixed.run(journal, "f").calls[-1].args == {"order": "A71"}
    assert not thinking_in(api.requests[-1])

    replace(agent, model="claude-haiku-4-5").run(journal, journal.fork("night", 6).run_id)
    assert (api.requests[-1]["model"], thinking_in(api.requests[-1])) == ("claude-haiku-4-5", [])


def test_a_result_that_later_thinking_was_signed_over_drops_it(journal, agent, api):
    journal.fork("night", 9, id="f", results={"4.0": []})

    assert agent.run(journal, "f").outcome == "succeeded"
    assert api.requests[-1]["messages"][2]["content"][0]["content"] == "[]"


def test_a_call_with_no_recording_takes_a_made_up_result_or_approval(journal, agent, ledger):
    journal.fork("night", 6, id="f", recorded=True, message="exactly")
    missed = agent.run(journal, "f").calls[-1].id

    journal.fork("f", id="g", recorded=True, results={missed: "pretend"})
    assert (agent.run(journal, "g").outcome, ledger.lines) == ("succeeded", WORLD)
    journal.approve("f", missed)
    assert (agent.run(journal, "f").outcome, ledger.lines[2:]) == ("succeeded", ["refund A71"])


def test_even_a_read_with_no_recording_does_not_run(journal, agent, ledger, model):
    model(call("find_orders", customer="Bob"))
    journal.fork("night", 3, id="f", recorded=True)

    assert (refund_agent(ledger).run(journal, "f").reason, ledger.lines) == ("approval", WORLD)


def test_a_fork_of_a_fork_of_an_archived_run_finds_the_recording(journal, cli, agent, ledger):
    assert archive(journal, "night")
    journal.fork("night", 3, id="f")
    journal.fork("f", id="g", recorded=True)

    assert (agent.run(journal, "g").outcome, ledger.lines) == ("succeeded", WORLD)
    cli("verify")


def test_equal_calls_get_their_recorded_results_in_order(journal, model):
    answers = iter(["queued", "running"])
    status = tool(name="status", effect="read")(lambda: next(answers))
    model(call("status"), call("status"), say("Done."))
    Agent(MODEL, [status]).run(journal, "r", "Wait")
    model(call("status"), call("status"), call("status"), say("Done."))

    state = Agent(MODEL, [status]).run(journal, journal.fork("r", 6, recorded=True).run_id)

    assert [(each.result, each.outcome.source) for each in state.calls] == [
        ("queued", "tool"),
        ("running", "recorded"),
        ("running", "recorded"),
    ]


def test_a_program_of_ones_own_continues_with_a_fork(journal, ledger):
    pay = tool(name="pay")(lambda cents: ledger.add(cents) or {"paid": cents})
    with journal.open_run("r", "Bill") as run:
        run.call("first", pay, {"cents": 5})
    journal.fork("r", 1, id="f", recorded=True)

    with journal.open_run("f") as run:
        assert run.call("renamed", pay, {"cents": 5}) == {"paid": 5}
        with pytest.raises(Paused):
            run.call("new", pay, {"cents": 6})
    assert ledger.lines == ["5"]


@both_back_ends
def test_a_copy_goes_past_each_place_where_the_parent_was_released(journal):
    # Releases lie at even seqs and then at odd ones, so one of them ends a batch of the copy.
    rest = [RunReleased(reason="queued"), RunClaimed(owner=OWNER, reason="free")]
    big = Note(name="big", data="x" * 1_500_000)
    plant(journal, "r", started(), *rest * 150, big, *rest * 150, rest[0])

    state = journal.fork("r", id="f", message="Hello")

    assert (state.status, state.half_forked, len(state.notes[0].data)) == (
        "paused",
        False,
        1_500_000,
    )
    assert [message["content"] for message in state.messages] == ["Go", "Hello"]


def test_a_damaged_run_forks_from_before_the_damage(journal):
    plant(journal, "r", started(), Note(name="a"), b"junk", Note(name="b"))

    assert (journal.fork("r").forked_at, journal.fork("r").damage) == (2, [])
    with pytest.raises(Damaged, match="fork at 2 or earlier"):
        journal.fork("r", 3)


@pytest.mark.parametrize("point", ["after ToolIntent", "after RunClaimed", "after Note"])
def test_a_fork_that_was_cut_short_cannot_continue(journal, cli, agent, ledger, monkeypatch, point):
    def die(reached):
        if reached == point:
            raise KeyboardInterrupt

    monkeypatch.setattr("agent_journal.producer.fork.BATCH_EVENTS", 1)  # a cut after any event
    with intercepted_journal(die) as dying, pytest.raises(KeyboardInterrupt):
        dying.fork("night", 7, id="f", recorded=True)

    for go_on in (lambda: agent.run(journal, "f"), lambda: journal.fork("night", id="f")):
        with pytest.raises(UsageError, match="not completely copied"):
            go_on()
    assert [finding["kind"] for finding in cli.json("verify", status=1)] == ["incomplete_fork"]
    assert ledger.lines == WORLD


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"at": 12}, "from 1 to 11"),
        ({"at": 0}, "from 1 to 11"),
        ({"id": "night"}, "exists already"),
        ({"id": "a/b"}, "is not a valid run id"),
        ({"at": 6, "results": {"7.0": 1}}, r"latest there: 4\.0"),
        ({"results": {"7.0": object()}}, "cannot be stored"),
        ({"message": " "}, "empty"),
        ({"at": 1, "system": "Be brief."}, "later seq"),
    ],
)
def test_a_fork_that_is_refused_leaves_nothing(journal, api, options, says):
    with pytest.raises(JournalError, match=says):
        journal.fork("night", **options)

    assert journal.run_ids() == ["night"]
