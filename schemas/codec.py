"""Records to frames and back, in Avro's single-object encoding. Large frames go in chunks."""

import json
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from io import BytesIO
from typing import Any, NamedTuple

from fastavro import parse_schema, schemaless_reader, schemaless_writer

from agent_journal.schemas.avro import NAMESPACE, RECORD_TYPES, fingerprint_of, kept_names, shape_of
from agent_journal.schemas.base import Model
from agent_journal.schemas.entries import Chunk, SchemaEntry, UnknownRecord
from agent_journal.schemas.errors import Damaged, NotStorable
from agent_journal.schemas.events import Event, UnknownEvent

MAGIC = b"\xc3\x01"
PREFIX_BYTES = len(MAGIC) + 8
FRAME_BYTES_MAX = 64 * 1024 * 1024
# A writer that died leaves chunks that never join. Past this, the oldest are forgotten.
PARTIAL_BYTES_MAX = 4 * FRAME_BYTES_MAX

Read = Callable[[BytesIO], Model]
FindSchema = Callable[[bytes], str | None]


class Encoded(NamedTuple):
    """A frame, and the record that a reader will decode from it."""

    frame: bytes
    record: Model


def encode(record: Model, **header: Any) -> bytes:
    """The frame of `record`, with `header` in place of its own fields of those names."""
    return _write(record, header)[0]


def encode_and_read(record: Model, **header: Any) -> Encoded:
    """`encode`, for a writer that folds what it writes. It need not parse its own bytes."""
    frame, datum = _write(record, header)
    model = type(record)
    return Encoded(frame, model.model_validate(shape_of(model).read(datum)))


def _write(record: Model, header: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """The frame, and the Avro datum that it holds."""
    model = type(record)
    stream = BytesIO()
    stream.write(prefix_of(model))
    try:
        datum = shape_of(model).write(vars(record) | header)
        schemaless_writer(stream, _parsed_schema(model), datum)
    except (ValueError, OverflowError) as error:
        raise NotStorable(f"a field does not fit its Avro type: {error}") from error
    frame = stream.getvalue()
    if len(frame) > FRAME_BYTES_MAX:
        raise NotStorable(
            f"it takes {len(frame):,} bytes, and one record holds at most {FRAME_BYTES_MAX:,}; "
            "keep the data elsewhere and pass a reference"
        )
    return frame, datum


@cache
def _parsed_schema(model: type[Model]) -> Any:
    return parse_schema(shape_of(model).schema)


@cache
def prefix_of(model: type[Model]) -> bytes:
    """How every frame of today's `model` begins."""
    return MAGIC + fingerprint_of(shape_of(model).schema)


@cache
def schema_entries() -> list[SchemaEntry]:
    """Today's schemas, as a writer publishes them for readers of other versions."""
    return [
        SchemaEntry(
            fingerprint=prefix_of(model)[len(MAGIC) :].hex(),
            text=json.dumps(shape_of(model).schema),
        )
        for model in RECORD_TYPES.values()
    ]


class Decoder:
    """Reads frames of any version. `find_schema` gives the text of a schema that is not ours."""

    def __init__(self, find_schema: FindSchema = lambda _fingerprint: None) -> None:
        self._find_schema = find_schema
        self._readers: dict[bytes, Read] = {}

    def decode(self, frame: bytes) -> Model:
        """The record in `frame`. Raises `Damaged`, whatever is wrong with the bytes."""
        prefix = frame[:PREFIX_BYTES]
        read = self._readers.get(prefix) or self._learn(prefix)
        stream = BytesIO(frame)
        stream.seek(PREFIX_BYTES)
        try:
            record = read(stream)
        except EOFError as error:
            raise Damaged("it is cut short") from error
        except Exception as error:  # bytes, JSON and validation each fail in many ways
            raise Damaged(f"its body does not fit its schema ({type(error).__name__})") from error
        if stream.tell() != len(frame):
            raise Damaged("it has bytes after its end")
        return record

    def _learn(self, prefix: bytes) -> Read:
        if len(prefix) < PREFIX_BYTES or not prefix.startswith(MAGIC):
            raise Damaged("it is not an Avro record")
        fingerprint = prefix[len(MAGIC) :]
        model = RECORD_TYPES.get(kept_names().get(fingerprint, ""))
        if model is not None and prefix_of(model) == prefix:
            self._readers[prefix] = _reader_of(shape_of(model).schema, model)
        else:
            self._readers[prefix] = self._reader_of_another_version(fingerprint)
        return self._readers[prefix]

    def _reader_of_another_version(self, fingerprint: bytes) -> Read:
        if (text := self._find_schema(fingerprint)) is None:
            raise Damaged(f"its schema {fingerprint.hex()} is not in the journal")
        try:
            schema = json.loads(text)
            name = schema["name"].removeprefix(f"{NAMESPACE}.")
            return _reader_of(schema, RECORD_TYPES.get(name))
        except Exception as error:
            raise Damaged(f"its schema {fingerprint.hex()} cannot be parsed") from error


def _reader_of(schema: dict[str, Any], model: type[Model] | None) -> Read:
    """Decode with the writer's schema alone: pydantic drops new fields and fills missing ones."""
    parsed = parse_schema(schema)
    build = _builder(schema, model)
    return lambda stream: build(schemaless_reader(stream, parsed, None))


def _builder(schema: dict[str, Any], model: type[Model] | None) -> Callable[[Any], Model]:
    name = schema["name"].removeprefix(f"{NAMESPACE}.")
    if model is not None:
        convert = shape_of(model).read
        return lambda datum: model.model_validate(convert(datum))
    if Event.model_fields.keys() <= {field["name"] for field in schema["fields"]}:
        return lambda datum: UnknownEvent(**datum | {"type_name": name})
    return lambda _datum: UnknownRecord(type_name=name)


def split(frame: bytes, bytes_max: int) -> list[bytes]:
    """`frame` itself if it is small enough, or else the frames of its chunks."""
    if len(frame) <= bytes_max:
        return [frame]
    digest = sha256(frame).digest()
    pieces = [frame[start : start + bytes_max] for start in range(0, len(frame), bytes_max)]
    return [
        encode(Chunk(digest=digest, index=index, count=len(pieces), data=piece))
        for index, piece in enumerate(pieces)
    ]


class Joiner:
    """Decodes the frames of one topic, in order, putting chunked records together."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        # The digest covers the writer and seq, so interleaved writers never mix. The count
        # tells apart two splittings of one frame.
        self._partial: dict[tuple[bytes, int], dict[int, bytes]] = {}
        self._partial_bytes = 0

    def read(self, frame: bytes) -> Model | None:
        """The record that `frame` is or completes, or None while pieces are missing."""
        record = self._decoder.decode(frame)
        while type(record) is Chunk:  # one that is copied to another topic can be split again
            if (whole := self._join(record)) is None:
                return None
            record = self._decoder.decode(whole)
        return record

    def _join(self, chunk: Chunk) -> bytes | None:
        if not 0 <= chunk.index < chunk.count:
            raise Damaged(f"it is chunk {chunk.index} of {chunk.count}")
        key = (chunk.digest, chunk.count)
        pieces = self._partial.setdefault(key, {})
        self._partial_bytes += len(chunk.data) - len(pieces.get(chunk.index, b""))
        pieces[chunk.index] = chunk.data
        if len(pieces) < chunk.count:
            while self._partial_bytes > PARTIAL_BYTES_MAX:
                self._forget(next(iter(self._partial)))
            return None
        self._forget(key)
        whole = b"".join(pieces[index] for index in range(chunk.count))
        if sha256(whole).digest() != chunk.digest:
            raise Damaged("its chunks do not match their digest")
        return whole

    def _forget(self, key: tuple[bytes, int]) -> None:
        self._partial_bytes -= sum(map(len, self._partial.pop(key).values()))
