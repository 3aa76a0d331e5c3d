"""The consumer runtime: every event of every run, in order, and once in `ctx.db`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_journal.consumers import Consumer, consumed
from agent_journal.consumers.builtin.progress import Progress
from agent_journal.consumers.followed import RuntimeSettings
from agent_journal.producer.journal import store_of
from agent_journal.schemas import Note
from agent_journal.schemas.avro import fingerprint_of, shape_of
from agent_journal.schemas.codec import MAGIC, PREFIX_BYTES, encode
from agent_journal.schemas.entries import SchemaEntry
from agent_journal.store import topics
from support import wait_for
from support.fixtures import both_back_ends
from support.fleet import Seen, consume, following, rows_of, seen, whole, write_run

SEEN = """
    import os, signal
    from agent_journal.consumers import Consumer

    class Seen(Consumer):
        def __init__(self, die_at: int = 0, fail_in: str = ""):
            self.left, self.fail_in = die_at, fail_in

        def setup(self, db):
            db.execute("CREATE TABLE IF NOT EXISTS seen (run_id TEXT, seq INTEGER, pid INTEGER)")

        def handle(self, event, ctx):
            row = (event.run_id, event.seq, os.getpid())
            ctx.db.execute("INSERT INTO seen VALUES (?, ?, ?)", row)
            ctx.db.commit()
            self.left -= 1
            if self.left == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if (event.run_id, event.seq) == (self.fail_in, 3):
                raise KeyError("cents")
"""


@both_back_ends
def test_a_consumer_attached_later_sees_every_run_from_seq_1(journal, cli):
    write_run(journal, "finished")
    with journal.open_run("resting", "Wait") as run:
        run.release()
    with journal.open_run("live", "Work") as run:
        run.note("test.note")

        cli("consume", cli.write("my.py", SEEN) + ":Seen", "--until-idle")

        assert seen(journal) == whole(finished=5, resting=2, live=2)
    cli("consume", "my.py:Seen", "--until-idle")
    assert seen(journal) == whole(finished=5, resting=2, live=3)


@both_back_ends
def test_fifty_runs_that_end_at_once_all_arrive_in_order(journal):
    run_ids = [f"r{n}" for n in range(50)]
    write_run(journal, "first")
    with following(journal, Seen()):
        wait_for(lambda: seen(journal) == whole(first=5))
        with ThreadPoolExecutor(50) as pool:
            list(pool.map(lambda run_id: write_run(journal, run_id), run_ids))

        wait_for(lambda: seen(journal) == whole(first=5, **dict.fromkeys(run_ids, 5)))


@both_back_ends
def test_what_a_handler_writes_is_counted_once_across_sigkill(journal, cli):
    reference = cli.write("my.py", SEEN) + ":Seen"
    write_run(journal, "a", 10)
    cli("consume", reference, "--until-idle")
    write_run(journal, "b", 10)
    write_run(journal, "c", 10)

    for die_at in (1, 7):
        cli("consume", reference, "--until-idle", "--die-at", die_at, status=-signal.SIGKILL)
    cli("consume", reference, "--until-idle")

    assert seen(journal) == whole(a=10, b=10, c=10)


@both_back_ends
def test_instances_share_the_runs_and_one_takes_over_from_a_killed_one(journal, cli):
    reference, lengths = cli.write("my.py", SEEN) + ":Seen", {}
    store_of(journal).prepare()
    first, second = cli.start("consume", reference), cli.start("consume", reference)

    def both_have_handled_a_new_run():
        write_run(journal, run_id := f"r{len(lengths)}")
        lengths[run_id] = 5
        wait_for(lambda: seen(journal) == whole(**lengths))
        latest = "SELECT DISTINCT pid FROM (SELECT pid FROM seen ORDER BY rowid DESC LIMIT 10)"
        return len(rows_of(journal, "seen", latest)) == 2

    wait_for(both_have_handled_a_new_run)
    live = [journal.open_run(f"live{n}", "Work").__enter__() for n in range(8)]
    wait_for(lambda: len(seen(journal)) == len(lengths) + 8)
    first.kill()
    for run in live:
        run.note("test.note")
        run.__exit__(None, None, None)

    wait_for(lambda: seen(journal) == whole(**lengths, **{run.id: 3 for run in live}))
    second.terminate()
    assert second.wait() == 0


@both_back_ends
def test_a_handler_that_raises_holds_up_only_that_run_and_is_seen_to(journal, cli):
    reference = cli.write("my.py", SEEN) + ":Seen"
    write_run(journal, "bad")
    write_run(journal, "good")

    failed = cli("consume", reference, "--until-idle", "--fail-in", "bad", status=1)

    assert "blocked in run bad, at seq 3: KeyError: 'cents'" in failed.stderr
    assert seen(journal) == whole(bad=2, good=5)
    write_run(journal, "new", 4)
    held = [{"run_id": "bad", "error": "seq 3: KeyError: 'cents'"}]
    assert cli.json("consume", "--lag") == [
        {"consumer": "seen", "runs_behind": 2, "records_behind": 9, "held": held}
    ]
    assert cli.json("consume", reference, "--until-idle") == [
        {"consumer": "seen", "runs_behind": 0, "records_behind": 0, "held": []}
    ]
    assert seen(journal) == whole(bad=5, good=5, new=4)


def test_a_blocked_run_is_retried(journal):
    class Flaky(Seen):
        failures = 2

        def handle(self, event, ctx):
            super().handle(event, ctx)
            if event.seq == 3 and self.failures:
                self.failures -= 1
                raise OSError("not just now")

    write_run(journal, "r")
    with following(journal, Flaky(), RuntimeSettings(retry_blocked_s=0)):
        wait_for(lambda: seen(journal, "flaky") == whole(r=5))


@both_back_ends
def test_an_unowned_run_with_new_records_is_noticed_with_its_whole_state(journal):
    class Notes(Consumer):
        counts = ()

        def handle(self, event, ctx):
            self.counts += (len(ctx.state.notes),)

    with journal.open_run("r", "Wait") as run:
        run.note("test.note")
        run.release()
    consume(journal, Notes())
    with following(journal, notes := Notes(), RuntimeSettings(cache_bytes_max=0)):
        with journal.open_run("r") as run:
            run.note("test.note")

        wait_for(lambda: notes.counts == (1, 2, 2))


@both_back_ends
def test_consumers_continue_past_a_newer_schema_and_junk(journal, cli):
    schema = shape_of(Note).schema | {"name": "Prophecy"}
    fingerprint = fingerprint_of(schema)
    write_run(journal, "healthy")
    store = store_of(journal)
    store.registry.publish([SchemaEntry(fingerprint=fingerprint.hex(), text=json.dumps(schema))])
    with journal.open_run("odd", "Count") as run:
        token = run.state.started.writer
        frames = [
            encode(Note(name="test.note"), run_id="odd", seq=seq, writer=token)
            for seq in range(2, 22)
        ]
        frames[5] = MAGIC + fingerprint + frames[5][PREFIX_BYTES:]
        frames.insert(12, b"junk")
        store.streams.append(topics.of_run("odd"), frames)
        run.release()

    assert consume(journal, Seen()) == []
    assert seen(journal) == whole(healthy=5, odd=21)
    rows = {row["run_id"]: row for row in cli.json("runs")}
    assert (rows["healthy"]["outcome"], rows["odd"]["reason"]) == ("succeeded", "error")


def test_a_view_can_be_rebuilt_under_a_running_instance(journal):
    write_run(journal, "old")
    with following(journal, Seen()), journal.open_run("live", "Work") as run:
        wait_for(lambda: seen(journal) == whole(old=5, live=1))

        consume(journal, Seen(), rebuild=True)
        run.note("test.note")
        write_run(journal, "new")

        wait_for(lambda: seen(journal) == whole(old=5, live=2, new=5))


def test_the_first_release_cannot_move_a_position_in_a_view_that_has_new_tables(journal):
    write_run(journal, "r")

    with consumed(Progress(), journal.address) as db, pytest.raises(Exception, match="upgrade"):
        db.execute("REPLACE INTO _positions SELECT * FROM _positions")  # as that release does


@both_back_ends
def test_the_three_consumers_run_as_processes_of_their_own(journal, cli):
    def charge(order: str) -> str:
        return "declined"

    store_of(journal).prepare()
    processes = [cli.start("consume", name) for name in ("progress", "effects", "loops")]
    with journal.open_run("r", "Charge") as run:
        for n in range(12):
            run.call(f"charge-{n}", charge, {"order": "A1"})

    wait_for(lambda: rows_of(journal, "progress", "SELECT status FROM runs") == [("finished",)])
    wait_for(lambda: rows_of(journal, "effects", "SELECT status FROM effects") == [("done",)] * 12)
    assert wait_for(journal.alarms)[0].kind == "repeat"
    for process in processes:
        process.terminate()
    assert [process.wait() for process in processes] == [0, 0, 0]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["nonesuch"], "No consumer is named nonesuch"),
        (["nonesuch", "--lag"], "No consumer named nonesuch has run"),
        (["json:loads"], "is not a Consumer"),
        (["archiver", "--grace", "5s"], "at least 10 s"),
    ],
)
def test_a_consumer_that_cannot_run_says_why_in_one_line(journal, cli, args, complaint):
    store_of(journal).prepare()

    assert complaint in cli.fails("consume", *args)
