"""Records as a later version would write them."""

import io
import json

import fastavro

from agent_journal.schemas import Heartbeat
from agent_journal.schemas.avro import fingerprint_of, shape_of
from agent_journal.schemas.codec import PREFIX_BYTES, encode
from agent_journal.schemas.entries import SchemaEntry


def later(record, *, name=None, **new_fields):
    """The frame and the schema of `record` with more text fields, perhaps under a new name."""
    shape = shape_of(type(record))
    fields = [{"name": field, "type": "string", "default": ""} for field in new_fields]
    schema = shape.schema | {"name": name or record.type, "fields": shape.schema["fields"] + fields}
    datum = fastavro.schemaless_reader(io.BytesIO(encode(record)[PREFIX_BYTES:]), shape.schema)
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, datum | new_fields)
    entry = SchemaEntry(fingerprint=fingerprint_of(schema).hex(), text=json.dumps(schema))
    return b"\xc3\x01" + fingerprint_of(schema) + body.getvalue(), entry


def unknown_event(**header):
    return later(Heartbeat(**header), name="Teleported", to="Mars")
