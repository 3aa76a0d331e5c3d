"""Derives each record type's Avro schema from its pydantic model.

Run as a module, it writes the schemas to `avsc/`, where every released one stays.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from fastavro.schema import fingerprint, to_parsing_canonical_form
from pydantic.fields import FieldInfo

from agent_journal.schemas import values
from agent_journal.schemas.base import JSON_TEXT, Model
from agent_journal.schemas.entries import ENTRY_TYPES
from agent_journal.schemas.events import EVENT_TYPES, Event
from agent_journal.schemas.signals import Alarm, Answer, Command, Signal

NAMESPACE = "agent_journal"
AVSC_FOLDER = Path(__file__).with_name("avsc")
RECORD_TYPES: dict[str, type[Model]] = {
    model.__name__: model for model in (*EVENT_TYPES, Answer, Command, Alarm, *ENTRY_TYPES)
}

_PRIMITIVES: dict[Any, Any] = {
    str: "string",
    int: "long",
    float: "double",
    bool: "boolean",
    bytes: "bytes",
    datetime: {"type": "long", "logicalType": "timestamp-micros"},
}

Convert = Callable[[Any], Any]


class JsonText:
    """Stands for the type of a field that holds any value, as JSON in an Avro string."""


@dataclass(frozen=True, slots=True)
class Shape:
    """A type's Avro schema, and how its values are converted from and to those of fastavro."""

    schema: Any
    read: Convert | None = None
    write: Convert | None = None


@dataclass(frozen=True, slots=True)
class RecordShape:
    """The same for a record. Both conversions change a dict of its fields in place."""

    schema: dict[str, Any]
    read: Convert
    write: Convert


def fingerprint_of(schema: Any) -> bytes:
    """The eight bytes that name a schema in Avro's single-object encoding."""
    return bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


@cache
def shape_of(model: type[Model]) -> RecordShape:
    shapes = {name: _shape(_type_of(field)) for name, field in model.model_fields.items()}
    header = next((base.model_fields for base in (Event, Signal) if issubclass(model, base)), {})
    fields = [
        {"name": name, "type": shapes[name].schema}
        | ({} if name in header or field.is_required() else {"default": _default(field)})
        for name, field in model.model_fields.items()
    ]
    schema = {"type": "record", "name": model.__name__, "namespace": NAMESPACE, "fields": fields}
    # None needs no conversion, except in a required JSON field, where it is the text "null".
    required = {name for name, field in model.model_fields.items() if _type_of(field) is JsonText}
    readers = {name: shape.read for name, shape in shapes.items() if shape.read}
    writers = {name: shape.write for name, shape in shapes.items() if shape.write}
    return RecordShape(schema, _each_field(readers, required), _each_field(writers, required))


def avsc_path(model: type[Model]) -> Path:
    """Where today's schema of `model` is kept. A changed schema gets a new file."""
    return AVSC_FOLDER / f"{model.__name__}.{fingerprint_of(shape_of(model).schema).hex()}.avsc"


@cache
def kept_names() -> dict[bytes, str]:
    """The record type of each kept fingerprint, so that a reader works out only those it meets."""
    parts = (path.stem.partition(".") for path in AVSC_FOLDER.glob("*.avsc"))
    return {bytes.fromhex(fingerprint): name for name, _, fingerprint in parts}


def _default(field: FieldInfo) -> Any:
    return field.get_default(call_default_factory=True)


def _type_of(field: FieldInfo) -> Any:
    if JSON_TEXT not in field.metadata:
        return field.annotation
    return JsonText if field.is_required() else JsonText | None


def _shape(kind: Any) -> Shape:
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin is UnionType and parts[1:] == (NoneType,):
        present = _shape(parts[0])
        return Shape(["null", present.schema], present.read, present.write)
    if origin is list:
        item = _shape(parts[0])
        return Shape({"type": "array", "items": item.schema}, _each(item.read), _each(item.write))
    if origin is dict:
        return Shape({"type": "map", "values": _PRIMITIVES[parts[1]]}, write=_escaped_map)
    if kind is JsonText:
        return Shape("string", values.loads, values.dumps)
    if kind is str:  # Avro's strings cannot hold half a surrogate pair
        return Shape("string", write=values.escape_surrogates)
    if kind is datetime:  # Avro keeps the instant, and not the zone
        return Shape(_PRIMITIVES[kind], write=lambda moment: moment.astimezone(UTC))
    if kind in _PRIMITIVES:
        return Shape(_PRIMITIVES[kind])
    inner = shape_of(kind)
    return Shape(inner.schema, inner.read, lambda record: inner.write(vars(record).copy()))


def _escaped_map(members: dict[str, Any]) -> dict[str, Any]:
    return values.map_text(members, values.escape_surrogates)


def _each_field(converters: dict[str, Convert], required: set[str]) -> Convert:
    def convert_in_place(datum: dict[str, Any]) -> dict[str, Any]:
        for name, convert in converters.items():
            # An older schema has fewer fields.
            if (value := datum.get(name)) is not None or name in required:
                datum[name] = convert(value)
        return datum

    return convert_in_place


def _each(convert: Convert | None) -> Convert | None:
    return None if convert is None else lambda items: [convert(item) for item in items]


if __name__ == "__main__":
    for record_type in RECORD_TYPES.values():
        avsc_path(record_type).write_text(json.dumps(shape_of(record_type).schema, indent=2) + "\n")
