"""Damage, foreign versions, and brokers whose defaults are against us."""

import os

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from agent_journal.producer import Journal, tool
from agent_journal.producer.journal import store_of
from agent_journal.schemas import Damaged
from agent_journal.schemas.codec import encode
from agent_journal.schemas.entries import JournalFormat
from agent_journal.store import topics
from support import wait_for
from support.fixtures import both_back_ends, kafka_only
from support.stored import append_raw
from support.versions import unknown_event


def write_notes(journal, run_id, count):
    with journal.open_run(run_id, "Take notes") as run:
        for number in range(count):
            run.note("n", number)
        run.release()


def add_event_of_a_later_version(run, journal):
    frame, schema = unknown_event(
        run_id="r", seq=run.state.seq + 1, writer=run.state.started.writer
    )
    store_of(journal).registry.publish([schema])
    append_raw(journal, "r", frame)


@both_back_ends
def test_replay_names_each_place_that_it_could_not_read_and_other_runs_continue(journal, cli):
    write_notes(journal, "healthy", 3)
    with pytest.raises(Damaged, match="offset 21"), journal.open_run("r") as run:
        for number in range(19):
            run.note("n", number)
        add_event_of_a_later_version(run, journal)
        append_raw(journal, "r", b"junk")
        run.note("n", "after the damage")

    listed = {row["run_id"]: row["status"] for row in cli.json("runs")}
    assert listed == {"healthy": "queued", "r": "paused"}
    shown = cli("replay", "r", status=1)
    assert "Run r" in shown.stdout
    assert "offset 21 (after seq 21): the record cannot be read" in shown.stderr
    assert "seq 21: Teleported is an event of a later version" in shown.stderr
    with pytest.raises(Damaged, match="fork r --at 21"), journal.open_run("r"):
        pass


def test_an_event_of_a_later_version_counts_but_no_worker_resumes_past_it(journal):
    with journal.open_run("r") as run:
        add_event_of_a_later_version(run, journal)
        run.note("n", "written for the seq that was just taken")
        run.release()

    assert [event.type for event in journal.events("r")][:2] == ["RunStarted", "Teleported"]
    with pytest.raises(Damaged, match="upgrade"), journal.open_run("r", force=True):
        pass


@both_back_ends
def test_a_journal_of_a_later_format_is_refused(journal, address):
    write_notes(journal, "r", 1)
    store_of(journal).streams.append(
        topics.SCHEMAS, [encode(JournalFormat(version=2, journal_id="x"))]
    )

    with Journal(address) as other, pytest.raises(Damaged, match=r"format 2.*upgrade"):
        other.state("r")


@pytest.fixture
def admin(broker):
    return AdminClient({"bootstrap.servers": broker})


def full_name(address, run_id):
    return f"{address.rpartition('/')[2]}.run.{run_id}"


def config_of(admin, topic):
    [described] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    return {name: entry.value for name, entry in described.result().items()}


@both_back_ends
def test_a_mistyped_id_names_the_nearest_and_creates_nothing(journal, cli):
    write_notes(journal, "ticket-812", 1)
    before = store_of(journal).streams.topics()

    for command in ("replay", "events", "pause", "effects"):
        assert "Did you mean ticket-812?" in cli.fails(command, "ticket-821")

    assert sorted(store_of(journal).streams.topics()) == sorted(before)


@kafka_only
def test_a_runs_topic_has_one_partition_and_our_settings(journal, address, admin):
    write_notes(journal, "r", 1)
    topic = full_name(address, "r")

    assert len(admin.list_topics(topic).topics[topic].partitions) == 1
    wanted = {
        "retention.ms": "-1",
        "message.timestamp.type": "LogAppendTime",
        "flush.messages": "1",
    }
    assert config_of(admin, topic).items() >= wanted.items()


@kafka_only
def test_a_run_whose_first_records_were_cut_says_so_and_will_not_resume(
    journal, address, admin, cli
):
    write_notes(journal, "r", 20)
    [cut] = admin.delete_records([TopicPartition(full_name(address, "r"), 0, 10)]).values()
    cut.result()

    assert "the run's start is missing (offsets 0 to 9)" in cli("replay", "r", status=1).stderr
    with pytest.raises(Damaged, match="start is missing"), journal.open_run("r", "Take notes"):
        pass


@kafka_only
def test_a_topic_with_a_low_size_cap_takes_large_intents_whole(journal, address, admin, ledger):
    topic, sizes = full_name(address, "r"), [99_000, 100_000, 101_000, 300_000, 10]
    send = tool(name="send")(lambda data: ledger.add(len(data)))
    write_notes(journal, "r", 1)
    cap = ConfigEntry("max.message.bytes", "100000", incremental_operation=AlterConfigOpType.SET)
    [altered] = admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=[cap])]
    ).values()
    altered.result()
    wait_for(lambda: config_of(admin, topic)["max.message.bytes"] == "100000")

    with journal.open_run("r") as run:
        for size in sizes:
            run.call(f"c{size}", send, {"data": os.urandom(size)})

    assert ledger.lines == list(map(str, sizes))
    assert [len(call.args["data"]) for call in journal.state("r").calls] == sizes
