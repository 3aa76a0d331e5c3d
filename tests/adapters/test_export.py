"""Whole runs leave one journal and enter another, as an Avro container or as ATIF."""

import json
import random
import re

import fastavro
import pytest

from agent_journal.adapters.transcripts import import_transcripts
from agent_journal.producer import Journal, tool
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.schemas import Note
from agent_journal.schemas.avro import fingerprint_of, shape_of
from agent_journal.schemas.codec import MAGIC, PREFIX_BYTES, encode
from agent_journal.schemas.entries import SchemaEntry
from agent_journal.schemas.events import Parent
from agent_journal.store import topics
from support.analytics import refund_events, write_run
from support.commands import command
from support.fixtures import both_back_ends


@pytest.fixture
def source(tmp_path):
    with Journal(tmp_path / "source") as source:
        yield source


@pytest.fixture
def exported(source, tmp_path):
    def exported(*run_ids):
        command(source, "export", *run_ids, "-o", path := tmp_path / "runs.avro")
        return path

    return exported


def add(a: int, b: int) -> int:
    return a + b


def import_runs(journal, path):
    results = list(import_transcripts(journal, [path]))
    assert [each.problem for each in results if each.problem] == []
    return [each.run_id for each in results]


def refusal(journal, path):
    [result] = import_transcripts(journal, [path])
    assert result.status == "failed"
    return result.problem


def frames(journal, run_id):
    return [record.value for record in store_of(journal).records(run_id)]


def rewrite(path, change):
    with path.open("rb") as file:
        reader = fastavro.reader(file)
        rows = change(list(reader))
    with path.open("wb") as file:
        fastavro.writer(file, reader.writer_schema, rows, metadata=reader.metadata)


def test_export_and_import_move_a_run_with_its_children_byte_for_byte(source, journal, cli):
    write_run(source, "a", [*refund_events(), Note(name="child.started", data="b")], outcome=None)
    write_run(source, "b", parent=Parent(run_id="a", seq=5, relation="child"))
    write_run(source, "unrelated")
    source.say("a", "Carry on.")

    ran = cli("export", "a", "-o", "bug.avro", "--journal", source.address)
    imports = [cli.json("import", "bug.avro") for _ in range(2)]

    assert "Run a has not finished" in ran.stderr
    assert fastavro.is_avro(str(cli.folder / "bug.avro"))
    assert [[row["run_id"] for row in rows] for rows in imports] == [["a", "b"]] * 2
    assert journal.run_ids() == ["a", "b"]
    assert [frames(journal, run) for run in "ab"] == [frames(source, run) for run in "ab"]
    assert store_of(journal).catalog.entry("b").state == "finished"


@both_back_ends
def test_a_result_larger_than_a_record_survives(source, journal, exported):
    value = random.Random(0).randbytes(1_500_000)
    write_run(source, "a", refund_events(value=value))

    import_runs(journal, exported("a"))
    stored = frames(journal, "a")
    import_runs(journal, exported("a"))

    assert journal.state("a").calls[0].result == value
    assert frames(journal, "a") == stored


def test_a_run_continues_in_its_new_journal_without_repeating_an_effect(source, journal, exported):
    charges = []

    @tool
    def charge(cents: int) -> str:
        """Charge the card."""
        charges.append(cents)
        return "paid"

    with source.open_run("a", "Bill") as run:
        run.call("first", charge, {"cents": 1})
        run.release()
    import_runs(journal, path := exported("a"))
    with journal.open_run("a") as run:
        run.call("first", charge, {"cents": 1})
        run.call("second", charge, {"cents": 2})
    stored = frames(journal, "a")

    assert charges == [1, 2]
    assert import_runs(journal, path) == ["a"]
    assert frames(journal, "a") == stored


def test_a_later_export_adds_only_what_is_new(source, journal, exported):
    write_run(source, "a", refund_events(), outcome=None)
    for step in (lambda: None, lambda: source.say("a", "Stop."), lambda: source.abort("a")):
        step()
        import_runs(journal, exported("a"))
        assert frames(journal, "a") == frames(source, "a")


def test_an_event_of_a_later_version_travels_with_its_schema(source, journal, exported):
    write_run(source, "a", outcome=None)
    schema = shape_of(Note).schema | {"name": "Insight"}
    entry = SchemaEntry(fingerprint=fingerprint_of(schema).hex(), text=json.dumps(schema))
    store_of(source).registry.publish([entry])
    with claim(services_of(source), store_of(source).load("a")) as session:
        note = Note(run_id="a", seq=4, writer=session.run.log.owner_token, name="x")
        frame = MAGIC + fingerprint_of(schema) + encode(note)[PREFIX_BYTES:]
        store_of(source).streams.append(topics.of_run("a"), [frame])
        import_runs(journal, exported("a"))
        session.refresh()

    state = journal.state("a")
    assert ([event.type for event in state.unknown_events], state.damage) == (["Insight"], [])


def test_missing_records_are_still_damage_after_the_move(source, journal, exported):
    write_run(source, "a", refund_events())
    rewrite(path := exported("a"), lambda rows: rows[:3] + rows[5:])

    import_runs(journal, path)

    assert [damage.after_seq for damage in journal.state("a").damage] == [3]


def test_another_run_of_that_id_is_left_alone(source, journal, exported):
    for each, run_id in ((source, "a"), (source, "b"), (journal, "b")):
        write_run(each, run_id)

    assert re.search(r"Run b of .* has another history", refusal(journal, exported("a", "b")))
    assert journal.run_ids() == ["b"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-30]),
        lambda path: path.write_bytes(path.read_bytes()[:30]),
        lambda path: rewrite(path, lambda rows: rows[:-1]),
        lambda path: rewrite(path, lambda rows: rows[:2]),
        lambda path: rewrite(path, lambda rows: [row | {"run_id": "../x"} for row in rows]),
    ],
)
def test_a_file_that_is_not_whole_leaves_nothing_behind(source, journal, exported, spoil):
    for run_id in "ab":
        write_run(source, run_id)
    spoil(path := exported("a", "b"))

    assert "again" in refusal(journal, path)
    assert journal.run_ids() == []


def test_a_trajectory_has_atifs_shape(source):
    write_run(source, "a", refund_events("error", value={"odd": [float("nan"), "\ud83d"]}))

    trajectory = json.loads(command(source, "export", "a", "-f", "atif"))

    steps = json.loads(json.dumps(trajectory, allow_nan=False, ensure_ascii=False).encode())[
        "steps"
    ]
    sources = ["system", "user", "agent", "agent"]
    assert [(step["step_id"], step["source"]) for step in steps] == list(enumerate(sources, 1))
    assert trajectory["agent"]["tool_definitions"][0]["function"]["name"] == "refund"
    assert steps[2]["reasoning_content"] == "A1 is due."
    assert steps[2]["tool_calls"] == [
        {"tool_call_id": "toolu_1", "function_name": "refund", "arguments": {"order": "A1"}}
    ]
    assert steps[2]["observation"]["results"][0]["source_call_id"] == "toolu_1"
    assert (steps[2]["metrics"]["prompt_tokens"], steps[2]["metrics"]["cached_tokens"]) == (100, 80)


def test_import_reads_atif_back(source, journal, cli):
    events = [*refund_events("error"), Note(name="score", data=0.5)]
    write_run(source, "a", events, outcome="failed", labels={"task": "t1"})
    with source.open_run("b", "Bill") as run:
        run.call("sum", add, {"a": 1, "b": 2})

    cli("export", "-f", "atif", "-o", "out", "--journal", source.address)
    a, b = (journal.state(row["run_id"]) for row in cli.json("import", "out/a.json", "out/b.json"))

    assert a.totals == source.state("a").totals
    assert [(c.tool, c.args, c.status, c.result) for c in a.calls] == [
        ("refund", {"order": "A1"}, "error", "refunded")
    ]
    assert (a.goal, a.outcome, a.labels["task"]) == ("Refund order A1", "failed", "t1")
    assert [note.data for note in a.notes if note.name == "score"] == [0.5]
    assert [(call.args, call.result) for call in b.calls] == [({"a": 1, "b": 2}, "3")]
    assert "holds one run" in cli.fails("export", "-o", "all.json", "--journal", source.address)
