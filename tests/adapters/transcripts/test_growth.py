"""Importing again: the same file, a longer one, and one whose import was cut off."""

import itertools
import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from agent_journal.adapters.transcripts import writer
from agent_journal.adapters.transcripts.follow import Follower
from agent_journal.producer import Journal
from agent_journal.producer.journal import store_of
from support import transcripts as samples
from support import wait_for
from support.commands import command
from support.faults import intercepted_journal
from support.fixtures import both_back_ends, kafka_only
from support.transcripts import SAMPLES, Session, imported, lines_of, save, state_of, summed, totals

IDLE_S = 600


def append(path, text):
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


@both_back_ends
def test_the_same_transcript_again_adds_nothing(journal, tmp_path):
    [first] = imported(journal, save(tmp_path / "a.jsonl", samples.claude_code()))
    records = list(store_of(journal).records(first.run_id))

    [again] = imported(journal, save(tmp_path / "moved" / "b.jsonl", samples.claude_code()))

    assert (again.run_id, again.status) == (first.run_id, "unchanged")
    assert (list(store_of(journal).records(first.run_id)), journal.run_ids()) == (
        records,
        [first.run_id],
    )


def test_files_imported_together_keep_their_ids_and_count_shared_work_once(journal, tmp_path):
    lines = samples.claude_code()
    other_end = [*lines[:-1], lines[-1] | {"cwd": "/"}]
    contents = [lines[:5], lines, other_end]
    paths = [save(tmp_path / "all" / f"{n}.jsonl", each) for n, each in enumerate(contents)]
    imported(journal, paths[0])

    together = [journal.state(each.run_id) for each in imported(journal, tmp_path / "all")]

    assert len(journal.run_ids()) == 3
    for path, state in zip(paths, together, strict=True):
        with Journal(tmp_path / f"alone-{path.stem}") as alone:
            expected = state_of(alone, path)
        assert (state.run_id, state.messages[-1]) == (expected.run_id, expected.messages[-1])
    assert summed(together) == totals(expected)


@pytest.mark.parametrize("format", ["claude-code", "codex", "openai-chat", "openhands"])
def test_a_session_that_grows_record_by_record_adds_only_what_is_new(journal, tmp_path, format):
    make, _, expected = SAMPLES[format]
    states = [
        state_of(journal, save(tmp_path / "a.jsonl", make()[:count]))
        for count in range(1, len(make()) + 1)
    ]

    assert summed(states) == expected
    assert [(s.parent.run_id, s.parent.seq, s.parent.relation) for s in states[1:]] == [
        (s.run_id, s.seq, "continues") for s in states[:-1]
    ]


def test_a_grown_trajectory_adds_only_the_new_part_of_its_run_level_usage(journal, tmp_path):
    states = [state_of(journal, save(tmp_path / "a.traj", samples.swe_agent(n))) for n in (2, 3)]

    assert [(totals(state), state.totals.cost_usd) for state in states] == [
        ((2, 1, 1, None, 200, 20), 2),
        ((1, 1, 0, None, 100, 10), 1),
    ]


@pytest.mark.parametrize("format", ["claude-code", "tau2"])
def test_an_import_stopped_before_any_one_write_completes(tmp_path, monkeypatch, format):
    make, name, expected = SAMPLES[format]
    path = save(tmp_path / name, make())
    with Journal(tmp_path / "whole") as journal:
        whole = state_of(journal, path)
        points = {f"before {event.type}" for event in journal.events(whole.run_id)}
    monkeypatch.setattr(writer, "BATCH_EVENTS_MAX", 1)

    for stop_at in range(whole.seq):
        written = itertools.count()

        def stop(point, written=written, stop_at=stop_at):
            if point in points and next(written) >= stop_at:
                raise KeyboardInterrupt

        monkeypatch.setenv("AGENT_JOURNAL", str(tmp_path / str(stop_at)))
        with intercepted_journal(stop) as journal, pytest.raises(KeyboardInterrupt):
            imported(journal, path)
        with Journal() as journal:
            state = state_of(journal, path)
            assert (state.run_id, totals(state)) == (whole.run_id, expected)
            assert (state.messages, len(state.notes)) == (whole.messages, len(whole.notes))


@both_back_ends
def test_a_killed_import_completes_when_it_is_run_again(cli, journal, tmp_path):
    save(tmp_path / "a.jsonl", samples.long_session(80))
    # It is held after its first batch, so that the kill lands half way on any machine.
    script = """
        import threading
        from agent_journal.adapters.transcripts import import_transcripts, writer
        from agent_journal.producer import Journal

        def write_and_hold(self, write=writer.BatchWriter.flush):
            write(self)
            print("held", flush=True)
            threading.Event().wait()

        writer.BATCH_EVENTS_MAX, writer.BatchWriter.flush = 100, write_and_hold
        list(import_transcripts(Journal(), ["a.jsonl"]))
    """
    process = cli.python(cli.write("held.py", script))
    assert process.stdout.readline() == "held\n"
    assert "another import is writing" in imported(journal, tmp_path / "a.jsonl")[0].problem
    process.kill()
    process.wait()

    [result] = imported(journal, tmp_path / "a.jsonl")

    state = journal.state(result.run_id)
    assert (result.status, totals(state)) == ("resumed", (80, 80, 80, 0, 8000, 80))
    assert not state.open_calls


def test_a_run_waits_for_the_disk_only_with_its_last_append(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_EVENTS_MAX", 3)
    with Journal(tmp_path / "journal") as journal:
        store_of(journal).prepare()
        streams, syncs = store_of(journal).streams, []

        def noting(*args, sync=True, append=streams.append):
            syncs.append(sync)
            return append(*args, sync=sync)

        monkeypatch.setattr(streams, "append", noting)
        [result] = imported(journal, save(tmp_path / "a.jsonl", samples.claude_code()))

        assert (set(syncs[:-1]), syncs[-1]) == ({False}, True)
        assert store_of(journal).catalog.state(result.run_id) == "finished"


def test_a_deleted_run_comes_back_only_when_asked_for(journal, tmp_path):
    path = save(tmp_path / "a.jsonl", samples.claude_code())
    [first] = imported(journal, path)
    command(journal, "delete", first.run_id, "--yes")

    assert [each.status for each in Follower(journal, [path], 0).poll(time.time())] == ["skipped"]
    assert state_of(journal, path).run_id == f"{first.run_id}-2"
    assert imported(journal, path)[0].status == "unchanged"


@kafka_only
def test_an_old_run_outlives_the_brokers_retention_with_its_own_dates(journal, broker, tmp_path):
    from confluent_kafka import Consumer, Producer, TopicPartition
    from confluent_kafka.admin import AdminClient, NewTopic

    began = datetime.now(UTC).replace(microsecond=0) - timedelta(days=90)
    [run] = imported(journal, save(tmp_path / "a.jsonl", samples.claude_code(began=began)))
    # A record of that age, in a topic left to the broker's defaults, shows when a sweep has run.
    settings, witness = {"bootstrap.servers": broker}, f"witness-{time.time_ns()}"
    admin, producer = AdminClient(settings), Producer(settings)
    admin.create_topics([NewTopic(witness, 1)])[witness].result()
    producer.produce(witness, b"old", timestamp=int(began.timestamp() * 1000))
    producer.flush()
    consumer = Consumer(settings | {"group.id": witness})
    wait_for(lambda: consumer.get_watermark_offsets(TopicPartition(witness, 0), 10)[0] == 1)
    consumer.close()

    state = journal.state(run.run_id)
    assert (totals(state), state.damage) == ((2, 2, 2, 1, 200, 24), [])
    assert {event.time - began for event in journal.events(run.run_id)} <= {
        timedelta(seconds=second) for second in range(11)
    }


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("format", ["claude-code", "codex"])
def test_a_followed_session_is_one_run_until_it_is_idle(
    journal, tmp_path, caplog, format, restarts
):
    make, _, expected = SAMPLES[format]
    path, follower = save(tmp_path / "in" / "a.jsonl", []), None
    for line in lines_of(make()).splitlines(keepends=True):
        if follower and restarts:
            follower.close()
        if restarts or not follower:
            follower = Follower(journal, [path.parent], IDLE_S)
        for piece in (line[:20], line[20:]):
            append(path, piece)
            assert all(each.run_id for each in follower.poll(time.time()))
    [run_id] = journal.run_ids()
    state = journal.state(run_id)
    assert (state.status, totals(state), caplog.text) == ("running", expected, "")
    assert state.goal.startswith("Mend the")
    assert not state.open_calls

    list(follower.poll(time.time() + IDLE_S))

    assert journal.state(run_id).status == "finished"
    assert [(each.run_id, each.status) for each in imported(journal, path)] == [
        (run_id, "unchanged")
    ]


def test_a_followed_session_that_wakes_continues_as_a_new_run(journal, tmp_path):
    lines, later = samples.claude_code(), time.time() + 2 * IDLE_S
    path = save(tmp_path / "a.jsonl", lines[:8])
    follower = Follower(journal, [path], IDLE_S)
    [first] = follower.poll(later)

    append(path, lines_of(lines[8:]))
    [second] = follower.poll(later)

    assert (second.status, second.parent) == ("continued", first.run_id)
    assert totals(journal.state(second.run_id)) == (1, 0, 0, 0, 100, 4)


def test_a_followed_file_that_is_replaced_is_another_run(journal, tmp_path):
    path = save(tmp_path / "a.jsonl", samples.claude_code())
    follower = Follower(journal, [path], IDLE_S)
    [first] = follower.poll(time.time())

    save(path, samples.long_session(20))
    [second] = follower.poll(time.time())

    assert journal.state(first.run_id).status == "finished"
    assert (second.parent, journal.state(second.run_id).totals.model_turns) == (None, 20)


def test_a_followed_document_waits_until_it_is_idle(journal, tmp_path):
    follower = Follower(journal, [save(tmp_path / "a.traj", samples.swe_agent())], IDLE_S)

    assert list(follower.poll(time.time())) == []
    assert [each.format for each in follower.poll(time.time() + IDLE_S)] == ["swe-agent"]


def test_the_command_follows_until_it_is_stopped_and_leaves_the_run_open(cli, journal, tmp_path):
    session = Session().user("Go")
    path = save(tmp_path / "in" / "a.jsonl", session.lines)
    process = cli.start("import", "--follow", "in", "--json")
    run_id = json.loads(process.stdout.readline())["run_id"]

    append(path, lines_of(session.reply("m1", samples.text("Done.")).lines[1:]))
    wait_for(lambda: journal.state(run_id).totals.model_turns == 1)
    process.terminate()

    assert (process.wait(), journal.state(run_id).status) == (130, "queued")
    assert (state_of(journal, path).status, journal.run_ids()) == ("finished", [run_id])
