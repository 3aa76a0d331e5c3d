"""`delete` erases runs from topics, the archive and views, and says what remains."""

from contextlib import suppress
from pathlib import Path

import pytest

from agent_journal.fleet import delete
from agent_journal.fleet.scripted import call, say, turns_in
from agent_journal.producer import Agent, ToolContext, tool
from agent_journal.producer.journal import store_of
from agent_journal.schemas import Command, NoSuchRun, RunBusy, UsageError
from agent_journal.store import topics
from support import MODEL
from support.commands import command, raise_alarm
from support.fixtures import both_back_ends
from support.fleet import Seen, archive, consume, rows_of, seen, whole, write_run
from support.stored import forge_signal

SECRET = "4242-4242-private"
CUSTOMER = {"customer": "42"}


def standing_pieces(journal):
    """The runs that the archive still holds once it has been compacted."""
    latest = {
        piece.key: piece.value
        for partition in topics.all_of(topics.ARCHIVE)
        for piece in store_of(journal).streams.read(partition)
    }
    return sorted(key.split(b"/")[0].decode() for key, value in latest.items() if value)


@both_back_ends
def test_a_label_is_erased_from_topics_archive_and_views(journal, cli):
    for run_id in ("archived", "finished"):
        write_run(journal, run_id, labels=CUSTOMER)
    with journal.open_run("resting", "Wait", labels=CUSTOMER) as run:
        run.release()
    write_run(journal, "kept", labels={"customer": "421"})
    store_of(journal).archive.prepare()
    # The copy that a killed archiver left.
    store_of(journal).archive.write("finished", list(store_of(journal).records("finished")))
    archive(journal, "archived", "kept")
    raise_alarm(journal, "finished", "odd", 2, "Odd.")
    consume(journal, Seen())

    rows = cli.json("delete", "--label", "customer=42", "--yes")

    remains = {row["run_id"]: row["remains"]["alarms"] for row in rows}
    assert remains == {"archived": 0, "finished": 1, "resting": 0}
    assert not any(map(topics.run_in, store_of(journal).streams.topics()))
    assert standing_pieces(journal) == ["kept"]
    assert seen(journal) == whole(kept=5)
    assert rows_of(journal, "progress", "SELECT run_id FROM runs") == [("kept",)]
    assert (journal.run_ids(), journal.alarms()) == (["kept"], [])
    assert "has been deleted" in cli.fails("replay", "archived")
    with pytest.raises(UsageError, match="has been deleted"):
        write_run(journal, "finished")


def test_no_file_of_an_embedded_journal_holds_an_erased_byte(journal, address, cli):
    with journal.open_run("r", f"Charge {SECRET}") as run:
        run.note("test.card", SECRET)
    cli("runs", "--grep", SECRET, status=None)
    cli("runs")

    def holders():
        files = (path for path in Path(address).rglob("*") if path.is_file())
        return [path.name for path in files if SECRET.encode() in path.read_bytes()]

    assert len(holders()) >= 2
    journal.close()  # reading its files has dropped this process's locks on them
    cli("delete", "r", "--yes")
    assert holders() == []


def test_it_asks_first_and_reports_what_remains(journal, cli):
    write_run(journal, "r")
    fork = journal.fork("r", at=3)

    for reply in ("n\n", None):
        assert "Nothing was erased" in cli("delete", "r", input=reply, status=1).stderr
    assert journal.state("r").seq == 5
    done = cli("delete", "r", input="y\n")

    assert "Erase r from" in done.stderr
    assert f"may hold copies: {fork.run_id}" in done.stdout
    assert "Did you mean" in cli.fails("delete", fork.run_id[:-1], "--yes")


def test_an_interrupted_delete_is_finished_by_the_next(journal, cli):
    write_run(journal, "r", labels=CUSTOMER)
    write_run(journal, "archived", labels=CUSTOMER)
    archive(journal, "archived")
    for run_id in ("r", "archived"):
        delete.mark_deleted(journal, run_id)
    with pytest.raises(NoSuchRun):
        journal.state("r")

    cli("delete", "--label", "customer=42", "--yes")

    assert ("run.r" in store_of(journal).streams.topics(), standing_pieces(journal)) == (False, [])


def test_an_erased_effect_is_still_not_repeated_and_its_result_is_gone(journal, cli, ledger):
    @tool(business_key=lambda args: "refund:A1")
    def refund() -> str:
        ledger.add("refund")
        return SECRET

    with journal.open_run("r", "Refund") as run:
        run.call("refund", refund)

    [row] = cli.json("delete", "r", "--yes")

    assert row["remains"]["business_keys"] == 1
    with journal.open_run("second", "Refund") as run:
        assert "since been erased" in run.call("refund", refund)
    assert ledger.lines == ["refund"]


def test_a_run_that_holds_a_key_in_doubt_must_be_resolved_first(journal, cli):
    @tool(business_key=lambda args: "refund:A1")
    def refund() -> str:
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), journal.open_run("r", "Refund") as run:
        run.call("refund", refund)
    write_run(journal, "other")

    assert "`agent-journal resolve r refund` first" in cli.fails("delete", "r", "other", "--yes")
    assert (journal.run_ids(), journal.state("r").status) == (["r"], "queued")
    journal.resolve("r", "refund", done=False)
    cli("delete", "r", "--yes")
    assert journal.run_ids() == []


def records_of(journal):
    return {run_id: list(store_of(journal).records(run_id)) for run_id in journal.run_ids()}


def refunds_once(request):
    if turns_in(request):
        return say("Done.")
    return call("delegate" if "Delegate" in str(request["messages"][0]) else "refund")


def parent_and_child(journal, refund):
    """Leaves `parent` unfinished, in the call that started its child. Returns the child's id."""

    @tool(effect="idempotent")
    def delegate(ctx: ToolContext) -> str:
        return ctx.child(agent, "Refund").result

    agent = Agent(MODEL, [refund, delegate], chat=True)
    with suppress(KeyboardInterrupt):
        agent.run(journal, "parent", "Delegate", labels=CUSTOMER)
    [child] = journal.state("parent").children
    return child


def undoable_refund(ledger):
    return tool(name="refund", compensate=lambda args, result: ledger.add("undo"))(lambda: "paid")


@tool(name="refund", effect="idempotent", business_key=lambda args: "refund:A1")
def interrupted_refund() -> str:
    raise KeyboardInterrupt


@pytest.mark.parametrize("undone", [True, False], ids=["finished", "given up"])
def test_a_pending_undo_must_be_finished_or_given_up_first(journal, cli, model, ledger, undone):
    model(refunds_once)
    agent = Agent(MODEL, [undoable_refund(ledger)], chat=True)
    agent.run(journal, "r", "Refund")
    journal.abort("r", undo=True)
    before = records_of(journal)

    assert "Run r has an undo pending" in cli.fails("delete", "r", "--yes")

    assert records_of(journal) == before
    journal.abort("r", undo=undone, agent=agent)
    cli("delete", "r", "--yes")
    assert (journal.run_ids(), ledger.lines) == ([], ["undo"] * undone)


def test_a_refusal_over_an_open_keyed_call_changes_nothing_and_its_remedy_works(journal, cli):
    with pytest.raises(KeyboardInterrupt), journal.open_run("r", "Refund") as run:
        run.call("refund", interrupted_refund)
    before = records_of(journal)

    refusal = cli.fails("delete", "r", "--yes")

    assert "`agent-journal abort r` and then `agent-journal resolve r refund`" in refusal
    assert records_of(journal) == before
    journal.abort("r")
    journal.resolve("r", "refund", done=False)
    cli("delete", "r", "--yes")
    assert journal.run_ids() == []


@pytest.mark.parametrize("blocked", ["child's key", "child's undo", "parent's undo"])
def test_a_family_is_left_whole_whichever_member_is_named(journal, cli, model, ledger, blocked):
    model(refunds_once)
    refund = interrupted_refund if blocked == "child's key" else undoable_refund(ledger)
    child = parent_and_child(journal, refund)
    if blocked != "child's key":
        undo = Command(action="undo")
        forge_signal(journal, child if blocked == "child's undo" else "parent", undo)
    before = records_of(journal)
    write_run(journal, "other", labels=CUSTOMER)

    for chosen in (["--label", "customer=42"], ["parent"], [child]):
        cli("delete", *chosen, "--yes", status=1)

        assert records_of(journal) == before


@pytest.mark.parametrize("order", [1, -1], ids=["parent first", "child first"])
def test_a_parent_and_its_child_are_erased_in_either_order(journal, cli, model, ledger, order):
    model(refunds_once)
    child = parent_and_child(journal, undoable_refund(ledger))

    cli("delete", *["parent", child][::order], "--yes")

    assert journal.run_ids() == []


def test_a_run_in_a_keyed_call_is_not_told_to_abort(journal, monkeypatch):
    @tool(business_key=lambda args: "refund:A1")
    def refund() -> str:
        with pytest.raises(RunBusy, match="once that call has returned"):
            delete.mark_deleted(journal, "r")
        return "paid"

    monkeypatch.setattr(delete, "ABORT_WAIT_S", 0)
    with journal.open_run("r", "Refund") as run:
        run.call("refund", refund)

    assert journal.state("r").outcome == "succeeded"


def test_a_run_is_not_erased_under_a_busy_worker(journal, monkeypatch):
    monkeypatch.setattr(delete, "ABORT_WAIT_S", 0)
    with journal.open_run("r", "Work"), pytest.raises(RunBusy, match="told to abort"):
        delete.mark_deleted(journal, "r")

    assert journal.state("r").outcome == "aborted"


def test_a_follower_of_an_erased_run_is_told(journal):
    with journal.open_run("r", "Wait") as run:
        run.release()
    events = journal.events("r", follow=True)
    assert [next(events).seq, next(events).seq] == [1, 2]

    command(journal, "delete", "r", "--yes")

    with pytest.raises(NoSuchRun, match="has been deleted"):
        list(events)
