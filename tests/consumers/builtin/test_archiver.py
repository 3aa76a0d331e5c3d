"""Finished runs leave their topics, and every reader still finds them."""

import itertools
import os
import signal

import pytest

from agent_journal.consumers.builtin.archiver import Archiver
from agent_journal.producer import Fenced, Journal, tool
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership import writer
from agent_journal.producer.ownership.starting import first_event
from agent_journal.schemas import Answer, Command, Damaged, UsageError
from agent_journal.store import signals, topics
from agent_journal.store.archive import Location
from agent_journal.streams import TooLarge
from support import wait_for
from support.fixtures import both_back_ends
from support.fleet import EagerArchiver, Seen, archive, consume, following, seen, whole, write_run

KILLED_ARCHIVER = """
    import os, signal, sys
    from agent_journal.producer import Journal
    from agent_journal.producer.journal import services_of, store_of
    from agent_journal.store.retention import archive

    journal, steps = Journal(), [None] * int(sys.argv[2])

    def then_perhaps_die(step):
        def stepped(*args, **options):
            done = step(*args, **options)
            steps.pop()
            if not steps:
                os.kill(os.getpid(), signal.SIGKILL)
            return done
        return stepped

    streams = store_of(journal).streams
    streams.append, streams.delete = map(then_perhaps_die, (streams.append, streams.delete))
    archive(store_of(journal), services_of(journal).keys, sys.argv[1])
"""


def in_topics(journal):
    return sorted(filter(None, map(topics.run_in, store_of(journal).streams.topics())))


def records(journal, run_id):
    return list(store_of(journal).records(run_id))


@both_back_ends
def test_an_archived_run_is_read_byte_for_byte_as_it_was(journal, address, cli):
    write_run(journal, "big", 4, note=os.urandom(700_000))
    write_run(journal, "small")
    store_of(journal).streams.append(topics.of_run("small"), [b"junk after the end"])
    with journal.open_run("resting", "Wait") as run:
        run.release()
    before = {run_id: records(journal, run_id) for run_id in ("big", "small")}

    consume(journal, Archiver(grace_s=3600))
    assert in_topics(journal) == ["big", "resting", "small"]
    wait_for(
        lambda: consume(journal, EagerArchiver(grace_s=0)) or in_topics(journal) == ["resting"]
    )

    with Journal(address) as other:
        assert {run_id: records(other, run_id) for run_id in before} == before
        assert list(store_of(other).records("small", 3)) == before["small"][3:]
        assert [event.seq for event in other.events("big", follow=True)] == [1, 2, 3, 4]
    assert cli.json("replay", "small", "--to", 3)[0]["seq"] == 3
    cli("fork", "big", "--at", 3, "--id", "again")
    assert journal.state("again").notes[0].data == journal.state("big").notes[0].data


@both_back_ends
def test_consumers_old_and_new_see_archived_runs_once(journal):
    class Late(Seen):
        pass

    write_run(journal, "read")
    with journal.open_run("half-read", "Work") as run:
        consume(journal, Seen())
        run.note("test.note")
    unread = {f"unread{n}": 5 for n in range(20)}
    for run_id in unread:
        write_run(journal, run_id)
    expected = whole(read=5, **{"half-read": 3}, **unread)
    assert archive(journal, *expected)

    consume(journal, Seen())
    assert seen(journal) == expected
    with following(journal, Late()):
        wait_for(lambda: seen(journal, "late") == expected)


@both_back_ends
def test_a_run_that_is_archived_while_a_view_catches_up_is_not_missed(journal):
    write_run(journal, "r")

    consume(journal, Seen(), on_progress=lambda *_: archive(journal, "r"))

    assert seen(journal) == whole(r=5)


@both_back_ends
def test_an_archiver_killed_at_any_step_loses_nothing(journal, cli):
    script, before = cli.write("killed.py", KILLED_ARCHIVER), {}
    store_of(journal).archive.prepare()
    for step in itertools.count(1):
        write_run(journal, run_id := f"r{step}", 3, note=os.urandom(500_000))
        before[run_id] = records(journal, run_id)
        status = cli.python(script, run_id, step).wait()
        assert records(journal, run_id) == before[run_id]
        if status != -signal.SIGKILL:
            break

    assert (status, step) == (0, 5)  # two pieces, the catalog and the topic
    wait_for(lambda: consume(journal, EagerArchiver(grace_s=0)) or not in_topics(journal))
    assert {run_id: records(journal, run_id) for run_id in before} == before


def test_a_run_stays_until_its_doubts_are_resolved_and_then_keeps_its_key(journal, ledger):
    @tool(business_key=lambda args: "refund:A1")
    def refund() -> str:
        ledger.add("refund")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), journal.open_run("r", "Refund") as run:
        run.call("refund", refund)
    journal.abort("r")

    consume(journal, EagerArchiver(grace_s=0))
    assert in_topics(journal) == ["r"]
    journal.resolve("r", "refund", done=True, result="re_1")
    consume(journal, EagerArchiver(grace_s=0))
    assert in_topics(journal) == []

    with journal.open_run("second", "Refund") as run:
        assert run.call("refund", refund) == "re_1"
    assert ledger.lines == ["refund"]


def test_a_signal_that_arrives_during_the_copy_is_kept(journal, monkeypatch):
    write_run(journal, "r")
    store, write = store_of(journal), store_of(journal).archive.write

    def write_and_be_overtaken(*args):
        signals.send(store, "r", Command(id="too-late", action="pause"))
        return write(*args)

    with monkeypatch.context() as patched:
        patched.setattr(store.archive, "write", write_and_be_overtaken)
        assert not archive(journal, "r")
    assert archive(journal, "r")

    assert list(store.read("r").log.unapplied) == ["too-late"]


def test_a_late_result_for_an_archived_run_raises_an_alarm(journal):
    def charge() -> str:
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), journal.open_run("r", "Charge") as run:
        run.call("charge", charge)
    journal.abort("r")
    journal.resolve("r", "charge", done=False)
    assert archive(journal, "r")

    late = Answer(asked_seq=2, decision="late", value="ch_1", status="ok", happened=True)
    signals.send_late(store_of(journal), store_of(journal).read("r"), late)

    assert [alarm.kind for alarm in journal.alarms("r")] == ["late_result"]


@both_back_ends
def test_the_archive_overrides_a_topic_that_a_frozen_process_recreates(journal, monkeypatch):
    store, opening = store_of(journal), first_event(services_of(journal), "Count", "program")
    frozen = writer.Writer(store, store.read("r"))
    write_run(journal, "r")
    before = records(journal, "r")
    archive(journal, "r")

    store.streams.create("run.r")
    with pytest.raises(Fenced, match="archived"):
        frozen.append(opening)

    assert records(journal, "r") == before
    consume(journal, EagerArchiver(grace_s=0))
    assert in_topics(journal) == []
    with pytest.raises(UsageError, match="Too late"):
        journal.pause("r")


def test_two_archivers_that_race_leave_one_copy(journal, address, monkeypatch):
    write_run(journal, "r")
    before, add = records(journal, "r"), store_of(journal).catalog.add

    def be_overtaken(entry):
        with Journal(address) as rival:
            assert archive(rival, "r")
        add(entry)

    monkeypatch.setattr(store_of(journal).catalog, "add", be_overtaken)
    assert archive(journal, "r")

    assert records(journal, "r") == before
    pieces = store_of(journal).streams.read(topics.keyed(topics.ARCHIVE, "r"))
    assert sum(piece.value is not None for piece in pieces) == 1


def test_pieces_shrink_to_what_the_broker_takes(journal, monkeypatch):
    write_run(journal, "r", 3, note=os.urandom(300_000))
    before, append = records(journal, "r"), store_of(journal).streams.append

    def capped(partition, values, key=None, **options):
        if any(len(value or b"") > 100_000 for value in values):
            raise TooLarge("refused")
        return append(partition, values, key, **options)

    monkeypatch.setattr(store_of(journal).streams, "append", capped)
    assert archive(journal, "r")

    assert records(journal, "r") == before


def test_a_copy_that_reads_back_wrong_costs_no_topic(journal, monkeypatch):
    write_run(journal, "r")
    write = store_of(journal).archive.write
    monkeypatch.setattr(store_of(journal).archive, "write", lambda run, all: write(run, all[1:]))

    with pytest.raises(Damaged, match="did not read back"):
        archive(journal, "r")

    assert (in_topics(journal), journal.state("r").seq) == (["r"], 5)


def test_a_damaged_copy_is_reported_and_holds_up_only_its_run(journal, cli):
    write_run(journal, "lost")
    write_run(journal, "kept")
    archive(journal, "lost", "kept")
    location = Location.parse("lost", store_of(journal).catalog.entry("lost").location)
    store_of(journal).archive.discard("lost", location)

    assert "piece 1 of 1 is missing" in cli.fails("replay", "lost")
    assert [held.run_id for held in consume(journal, Seen())] == ["lost"]
    assert seen(journal) == whole(kept=5)
    cli("delete", "lost", "--yes")
    assert consume(journal, Seen()) == []
