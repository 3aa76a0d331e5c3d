"""The codec, and the rules that let its records age."""

import io
import json
import random
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_journal.schemas import Damaged, Heartbeat, Note, NotStorable
from agent_journal.schemas.avro import AVSC_FOLDER, RECORD_TYPES, avsc_path, shape_of
from agent_journal.schemas.codec import (
    PREFIX_BYTES,
    Decoder,
    Joiner,
    encode,
    encode_and_read,
    split,
)
from support.strategies import records_of
from support.versions import later, unknown_event

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
each_type = pytest.mark.parametrize("model", RECORD_TYPES.values(), ids=RECORD_TYPES)
NOTE = Note(run_id="r", seq=2, writer="w", name="n", data={"text": "x" * 100})


@each_type
@seeded
@given(data=st.data())
def test_a_record_comes_back_as_it_was(model, data):
    record = data.draw(records_of(model))

    assert repr(Decoder().decode(encode(record))) == repr(record)


@each_type
@seeded
@given(data=st.data())
def test_a_writer_gets_the_record_that_readers_will_decode(model, data):
    frame, record = encode_and_read(data.draw(records_of(model)))

    assert repr(record) == repr(Decoder().decode(frame))


@pytest.mark.parametrize("zone", [None, timezone(timedelta(hours=5, minutes=30))])
def test_a_writer_also_gets_what_storing_has_changed(zone):
    note = Note(name="half \ud800", data={1: (b"x", {2})}, about=[1])
    frame, record = encode_and_read(note, time=datetime(2026, 3, 1, 12, 0, 0, 7, zone))

    assert repr(record) == repr(Decoder().decode(frame))
    assert record.about is not note.about


@pytest.mark.parametrize("frame", [b"", b"junk", encode(NOTE)[:-1], encode(NOTE) + b"\0"])
def test_junk_and_frames_of_the_wrong_length_are_damage(frame):
    with pytest.raises(Damaged):
        Decoder().decode(frame)


def test_a_frame_is_plain_avro_that_the_avsc_file_reads():
    frame, schema = encode(NOTE), json.loads(avsc_path(Note).read_text())
    canonical = fastavro.schema.to_parsing_canonical_form(schema)

    assert frame[:10].hex() == "c301" + fastavro.schema.fingerprint(canonical, "CRC-64-AVRO")
    assert (
        json.loads(fastavro.schemaless_reader(io.BytesIO(frame[10:]), schema)["data"]) == NOTE.data
    )


@each_type
def test_the_avsc_file_is_current(model):
    remedy = "run `python -m agent_journal.schemas.avro`"

    assert avsc_path(model).exists(), remedy
    assert json.loads(avsc_path(model).read_text()) == shape_of(model).schema, remedy


def fields_in(schema, path=""):
    """Every field, however deep, as its path and its definition less any nested fields."""
    if isinstance(schema, list):
        return {key: field for branch in schema for key, field in fields_in(branch, path).items()}
    if not isinstance(schema, dict):
        return {}
    found = fields_in(schema.get("items"), path)
    for field in schema.get("fields", ()):
        nested = fields_in(field["type"], f"{path}{field['name']}.")
        found |= nested | {path + field["name"]: field | ({"type": "..."} if nested else {})}
    return found


@pytest.mark.parametrize("path", sorted(AVSC_FOLDER.glob("*.avsc")), ids=lambda path: path.stem)
def test_since_any_kept_schema_fields_were_only_added_and_with_defaults(path):
    old = json.loads(path.read_text())
    before, now = fields_in(old), fields_in(shape_of(RECORD_TYPES[old["name"]]).schema)

    assert {name: now.get(name) for name in before} == before
    added = [name for name in now.keys() - before if name.rpartition(".")[0] in ("", *before)]
    assert [name for name in added if "default" not in now[name]] == []


def test_a_field_of_a_later_version_is_passed_over():
    frame, schema = later(NOTE, colour="red")

    assert Decoder(lambda _fingerprint: schema.text).decode(frame) == NOTE


def test_an_event_of_a_later_version_gives_its_header_and_its_name():
    frame, schema = unknown_event(run_id="r", seq=7, writer="w")
    event = Decoder(lambda _fingerprint: schema.text).decode(frame)

    assert (event.type, event.seq, event.writer) == ("Teleported", 7, "w")


@pytest.mark.parametrize("seed", range(20))
def test_chunks_of_rival_writers_and_sizes_join_in_any_order(seed):
    rival = NOTE.model_copy(update={"writer": "rival"})
    pieces = split(encode(NOTE), 30) + split(encode(rival), 30) + split(encode(NOTE), 7)[1:]
    random.Random(seed).shuffle(pieces)

    joined = filter(None, map(Joiner(Decoder()).read, pieces))

    assert sorted(note.writer for note in joined) == ["rival", "w"]


@each_type
@seeded
@given(data=st.data())
def test_changed_bytes_are_damage_or_else_a_valid_record(model, data):
    frame = bytearray(encode(data.draw(records_of(model))))
    frame[data.draw(st.integers(PREFIX_BYTES, len(frame) - 1))] = data.draw(st.integers(0, 255))

    with suppress(Damaged):
        assert type(Decoder().decode(bytes(frame))) is model


@pytest.mark.parametrize("place", range(PREFIX_BYTES))
def test_a_frame_with_a_changed_prefix_is_damage(place):
    frame = bytearray(encode(Note(name="n")))
    frame[place] ^= 1

    with pytest.raises(Damaged):
        Decoder().decode(bytes(frame))


def test_a_frame_that_is_cut_anywhere_is_damage():
    frame = encode(Note(run_id="r", seq=300, name="n" * 70, data={"a": 1}, about=[1, 200]))

    for size in range(len(frame)):
        with pytest.raises(Damaged):
            Decoder().decode(frame[:size])


def test_a_list_that_another_library_wrote_in_sized_blocks_is_read():
    frame = encode(Note(name="n", about=[1, 2, 3]))
    assert frame.endswith(b"\x06\x02\x04\x06\x00\x00")

    in_blocks = b"\x03\x04\x02\x04\x02\x06\x00"
    assert Decoder().decode(frame[:-6] + in_blocks + b"\x00").about == [1, 2, 3]


@pytest.mark.parametrize("ending", [b"\xff" * 100_000, b"\xfe" + b"\xff" * 8 + b"\x01"], ids=len)
def test_an_endless_number_or_a_vast_count_is_damage(ending):
    with pytest.raises(Damaged):
        Decoder().decode(encode(Note(name="n"))[:-1] + ending)


def test_a_decoded_record_is_as_good_as_a_constructed_one():
    beat = Heartbeat(run_id="r", seq=1, marker="m")
    decoded = Decoder().decode(encode(beat))

    assert (decoded, hash(decoded), decoded.model_dump()) == (beat, hash(beat), beat.model_dump())
    assert decoded.model_copy(update={"seq": 2}) == Heartbeat(run_id="r", seq=2, marker="m")
    with pytest.raises(ValueError, match="frozen"):
        decoded.seq = 2


def test_a_number_beyond_64_bits_is_refused():
    with pytest.raises(NotStorable, match="does not fit"):
        encode(Note(name="n", about=[2**63]))


@settings(seeded, max_examples=500)
@given(st.datetimes(datetime.fromisoformat("1975-01-01"), datetime.fromisoformat("2120-01-01")))
def test_the_times_of_our_own_age_keep_every_microsecond(moment):
    moment = moment.replace(tzinfo=UTC)

    assert Decoder().decode(encode(Heartbeat(time=moment))).time == moment


def test_a_time_with_no_zone_is_local():
    noon = datetime.fromisoformat("2026-03-01T12:00")

    assert Decoder().decode(encode(Heartbeat(time=noon))).time == noon.astimezone()
