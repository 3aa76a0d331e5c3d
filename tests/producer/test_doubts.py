"""An outcome that is unknown stays visible, and can be resolved, until something settles it."""

import threading
import time
from contextlib import suppress

import pytest

from agent_journal.fleet.scripted import call, say
from agent_journal.producer import Agent, Done, InDoubt, NotDone, ToolFailed, tool
from agent_journal.schemas import UsageError
from support import MODEL, wait_for
from support.fixtures import both_back_ends

pytestmark = pytest.mark.commands_in_process


class Crash(BaseException):
    pass


def attempt(journal, run_id, which, args=None):
    with journal.open_run(run_id) as run, suppress(ToolFailed):
        return run.call("refund", which, args)


def refunder(ledger, key="A1", **options):
    return tool(name="refund", business_key=lambda args: key, **options)(
        lambda: ledger.add("paid") or "paid"
    )


def in_doubt(cli):
    return [(row["run_id"], row["call"]) for row in cli.json("effects", "--status", "in_doubt")]


@pytest.fixture
def raised_late(journal):
    """Run `first` has finished. Its keyed tool passed its time-out, and then raised."""
    release = threading.Event()

    @tool(business_key=lambda args: "A1", timeout=0.2)
    def refund():
        release.wait(60)
        raise ConnectionError("read timed out")

    attempt(journal, "first", refund)
    release.set()
    wait_for(lambda: journal.alarms("first"))


@both_back_ends
@pytest.mark.usefixtures("raised_late")
@pytest.mark.parametrize(("done", "payments"), [(True, []), (False, ["paid"])])
def test_a_tool_that_raises_after_its_time_out_can_still_be_resolved(
    journal, cli, ledger, done, payments
):
    with pytest.raises(InDoubt, match="resolve first refund"):
        attempt(journal, "second", refunder(ledger))
    assert in_doubt(cli) == [("first", "refund")]

    assert journal.resolve("first", "refund", done=done).won
    assert not journal.resolve("first", "refund", done=not done).won

    attempt(journal, "second", refunder(ledger))
    assert (ledger.lines, journal.state("second").outcome) == (payments, "succeeded")
    assert in_doubt(cli) == []
    cli("verify")


def test_a_second_attempt_that_did_nothing_does_not_settle_the_first(journal, ledger):
    errors = [Crash(), NotDone("declined")]

    @tool(effect="idempotent", business_key=lambda args: "A1")
    def refund():
        raise errors.pop(0)

    with suppress(Crash):
        attempt(journal, "first", refund)
    attempt(journal, "first", refund)

    assert [each.id for each in journal.state("first").doubts] == ["refund"]
    assert journal.resolve("first", "refund", done=True, result="found").won
    assert attempt(journal, "second", refunder(ledger)) == "found"


@pytest.mark.parametrize("effect", ["read", "idempotent"])
@pytest.mark.parametrize("ending", ["finished", "aborted"])
def test_a_run_that_ends_past_an_open_keyed_call_reports_it(journal, cli, ledger, effect, ending):
    @tool(effect=effect, business_key=lambda args: "A1")
    def refund():
        raise Crash

    with suppress(Crash):
        attempt(journal, "first", refund)
    if ending == "aborted":
        journal.abort("first")
    else:
        with journal.open_run("first"):
            pass

    assert in_doubt(cli) == [("first", "refund")]
    journal.resolve("first", "refund", done=False)
    assert attempt(journal, "second", refunder(ledger)) == "paid"


@pytest.fixture
def failing_payer(model, ledger):
    model(call("pay"), say("It failed."))

    def make(**options):
        @tool(**options)
        def pay():
            ledger.add("paid")
            raise TimeoutError("the gateway did not answer")

        return Agent(MODEL, [pay], chat=True)

    return make


def test_an_undo_asks_about_an_effect_that_raised_and_then_undoes_it(
    journal, cli, ledger, failing_payer
):
    agent = failing_payer(compensate=lambda args, result: ledger.add(f"undo {result}"))
    [paid] = agent.run(journal, "r", "Pay").calls

    assert journal.abort("r", undo=True, agent=agent).reason == "in_doubt"
    assert in_doubt(cli) == [("r", paid.id)]
    journal.resolve("r", paid.id, done=True, result="receipt 7")

    assert agent.run(journal, "r").outcome == "aborted"
    assert ledger.lines == ["paid", "undo receipt 7"]
    cli("verify")


@pytest.mark.parametrize(("finding", "undone"), [(Done("7"), ["undo"]), (NotDone(), [])])
def test_an_undo_lets_the_reconciler_settle_an_effect_that_raised(
    journal, ledger, failing_payer, finding, undone
):
    agent = failing_payer(compensate=lambda: ledger.add("undo"), reconcile=lambda: finding)
    agent.run(journal, "r", "Pay")

    assert journal.abort("r", undo=True, agent=agent).outcome == "aborted"
    assert ledger.lines == ["paid", *undone]


@pytest.mark.parametrize("undo", [False, True])
def test_an_abort_reports_an_effect_that_raised(journal, cli, failing_payer, undo):
    agent = failing_payer()
    [paid] = agent.run(journal, "r", "Pay").calls

    state = journal.abort("r", undo=undo, agent=agent)

    assert f"resolve r {paid.id} --done" in state.next_steps[0]
    assert journal.resolve("r", paid.id, done=True).won
    assert [row["status"] for row in cli.json("effects")] == ["done"]


def test_a_call_whose_outcome_is_known_cannot_be_resolved(journal, ledger):
    attempt(journal, "r", refunder(ledger))

    with pytest.raises(UsageError, match="not in doubt"):
        journal.resolve("r", "refund", done=False)


def test_the_model_is_told_in_words_of_a_call_that_was_done_with_no_result(journal, model):
    model(call("pay"), say("Done."))

    @tool(business_key=lambda args: "A1")
    def pay():
        raise Crash

    agent = Agent(MODEL, [pay])
    with suppress(Crash):
        agent.run(journal, "r", "Pay")
    journal.resolve("r", agent.run(journal, "r").calls[0].id, done=True)

    for state in (agent.run(journal, "r"), agent.run(journal, "duplicate", "Pay")):
        assert "carried out, but its result is not known" in str(state.messages[2])
        assert state.calls[0].result is None


@pytest.mark.parametrize(("cents", "is_told"), [(900, True), (5, False)])
def test_a_duplicate_with_other_arguments_tells_the_model_and_the_person(
    journal, model, ledger, cents, is_told
):
    @tool(business_key=lambda args: args["order"])
    def refund(order: str, cents: int):
        ledger.add(cents)
        return "refunded"

    attempt(journal, "first", refund, {"order": "A1", "cents": 5})
    model(call("refund", order="A1", cents=cents), say("Done."))
    state = Agent(MODEL, [refund]).run(journal, "second", "Refund")

    told = state.messages[2]["content"][0]["content"]
    assert (ledger.lines, state.calls[0].result) == (["5"], "refunded")
    assert ("Nothing more was done" in told and '"cents": 5}' in told) == is_told
    assert told.endswith("refunded")
    assert [each.kind for each in journal.alarms("second")] == ["duplicate_differs"] * is_told


def test_undoing_an_effect_tells_the_runs_that_shared_it(journal, model):
    model(call("pay"), say("Done."))
    pay = tool(name="pay", business_key=lambda args: "A1", compensate=lambda: None)(lambda: "ok")
    agent = Agent(MODEL, [pay], chat=True)
    agent.run(journal, "first", "Pay")
    agent.run(journal, "second", "Pay")

    state = journal.abort("first", undo=True, agent=agent)

    assert state.next_steps[0].startswith("Run second relied on pay")
    assert [(a.run_id, a.kind) for a in journal.alarms()] == [("second", "shared_effect_undone")]


def test_not_done_is_not_believed_after_a_clock_step_while_the_tool_still_runs(
    journal, ledger, monkeypatch
):
    entered, release = threading.Event(), threading.Event()

    @tool(timeout=600, reconcile=lambda: NotDone())
    def refund():
        entered.set()
        release.wait(60)
        ledger.add("paid")

    def first_owner():
        with suppress(Exception):
            attempt(journal, "r", refund)

    thread = threading.Thread(target=first_owner)
    thread.start()
    entered.wait(60)
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + 3600 * 10**9)
    with pytest.raises(InDoubt, match="may still act"):
        attempt(journal, "r", refund)
    release.set()
    thread.join()

    attempt(journal, "r", refund)
    assert ledger.lines == ["paid"]


def test_a_tool_that_a_clock_step_timed_out_early_may_still_act(journal, ledger, monkeypatch):
    release, real = threading.Event(), time.time

    def stepped_once_the_tool_runs():
        return real() + 3600 * any("overdue" in each.name for each in threading.enumerate())

    @tool(timeout=600, reconcile=lambda: NotDone(), compensate=lambda: ledger.add("undone"))
    def overdue():
        release.wait(60)
        ledger.add("paid")

    def undo():
        return journal.abort("r", undo=True, agent=Agent(MODEL, [overdue], name="program"))

    with journal.open_run("r") as run:
        with monkeypatch.context() as patched, pytest.raises(ToolFailed, match="Timed out"):
            patched.setattr(time, "time", stepped_once_the_tool_runs)
            run.call("pay", overdue)
        run.release()
    try:
        state = undo()
    finally:
        release.set()

    assert (state.status, state.reason) == ("paused", "in_doubt")
    assert "may still act" in state.detail
    wait_for(lambda: undo().outcome == "aborted")  # once its late result has arrived
    assert ledger.lines == ["paid", "undone"]
