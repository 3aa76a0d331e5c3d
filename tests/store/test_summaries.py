"""A signal to a long run reads only its end, and the saved summaries are only a cache."""

import pickle
import sqlite3
from contextlib import closing, suppress

import pytest
import zstandard

from agent_journal.producer import Budget, Journal, Paused, tool
from agent_journal.producer.journal import store_of
from agent_journal.schemas import NoSuchRun, UsageError
from agent_journal.store.summaries import FILE_NAME
from support.fleet import CountingStreams, Seen, consume, work, write_run
from support.web import lookup, reply


@tool(approval=True)
def deploy() -> None:
    """Deploy."""


@pytest.fixture
def paused(journal):
    """Run "r" awaits approval of the call "ship", after 200 records."""
    with suppress(Paused), journal.open_run("r", "Work") as run:
        work(run, 100)
        run.call("ship", deploy)
    return journal


def file_of(journal):
    return store_of(journal).views_folder() / FILE_NAME


def change(journal, assignment, *values):
    with closing(sqlite3.connect(file_of(journal))) as db, db:
        assert db.execute(f"UPDATE summaries SET {assignment}", values).rowcount


def test_signals_from_a_new_process_read_only_the_end_of_the_run(paused, address):
    streams = CountingStreams(address)
    with Journal(streams) as sender:
        sender.say("r", "Hello")
        sender.pause("r")
        assert sender.approve("r", "ship").won
        assert not sender.deny("r", "ship").won

    assert 0 < streams.records_read["run.r"] < 20
    assert len(store_of(paused).read("r").log.unapplied) == 3


SPOILERS = {
    "deleted": lambda journal: file_of(journal).unlink(),
    "not a database": lambda journal: file_of(journal).write_bytes(b"junk" * 5000),
    "of other code": lambda journal: change(journal, "version = 'other'"),
    "cut short": lambda journal: change(journal, "content = substr(content, 1, 200)"),
    "of other classes": lambda journal: change(
        journal, "content = ?", zstandard.compress(pickle.dumps((ValueError("x"), {})))
    ),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_summary_that_cannot_be_used_changes_no_answer_and_is_saved_again(paused, address, fault):
    store_of(paused).summaries.close()
    SPOILERS[fault](paused)

    with Journal(address) as sender:
        assert sender.approve("r", "ship").won
    with Journal(streams := CountingStreams(address)) as sender:
        assert not sender.deny("r", "ship").won

    assert streams.records_read["run.r"] < 20


def test_a_summary_of_a_journal_that_was_restored_from_a_backup_is_not_used(paused, tmp_path):
    with Journal(tmp_path / "other") as other:
        with other.open_run("r", "Work") as run:
            work(run, 120)
        store_of(paused).summaries.close()
        file_of(other).write_bytes(file_of(paused).read_bytes())

        with pytest.raises(UsageError, match="has finished"):
            other.say("r", "Hello")


def test_a_call_that_the_summary_has_dropped_is_still_found(paused):
    with pytest.raises(UsageError, match=r"step-3 has not asked.*ship \(deploy"):
        paused.approve("r", "step-3")


def test_a_finished_run_keeps_no_summary(paused):
    assert store_of(paused).summaries.of_run("r")

    paused.abort("r")

    assert store_of(paused).summaries.of_run("r") == []


def test_the_summary_of_a_run_that_another_machine_erased_is_not_used(paused, cli):
    store_of(paused).summaries.close()
    kept = file_of(paused).read_bytes()
    cli("delete", "r", "--yes")
    file_of(paused).write_bytes(kept)

    with pytest.raises(NoSuchRun):
        paused.say("r", "Hello")

    assert store_of(paused).summaries.of_run("r") == []


def test_a_consumer_removes_the_checkpoints_of_a_run_that_another_machine_erased(journal, cli):
    write_run(journal, "r", events=1100)
    consume(journal, Seen())
    summaries = store_of(journal).summaries
    summaries.close()
    kept = file_of(journal).read_bytes()
    cli("delete", "r", "--yes")
    file_of(journal).write_bytes(kept)
    assert summaries.load_checkpoint("r", 1100).state.seq == 1024

    consume(journal, Seen())

    assert summaries.load_checkpoint("r", 1100) is None


def test_a_cost_limit_names_the_unpriced_model_of_a_turn_that_the_summary_dropped(journal):
    with journal.open_run("r", "Work") as run:
        work(run, 100)
        run.turn("t", lambda: reply("Looking.", "A1") | {"model": "home-made"})
        run.call("find", lookup, {"order": "A1"})
        run.release()

    with pytest.raises(UsageError, match="home-made"):
        journal.budget("r", Budget(cost_usd=5))
