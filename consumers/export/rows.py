"""One flat row for each valid event, and writers for JSON Lines, CSV and Parquet."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import IO, Any

from agent_journal.replay.totals import prompt_tokens
from agent_journal.schemas.events import (
    ContextStarted,
    Event,
    ModelTurn,
    Note,
    QuestionAsked,
    RunClaimed,
    RunFinished,
    RunReleased,
    RunStarted,
    SignalApplied,
    ToolIntent,
    ToolResult,
)
from agent_journal.schemas.extras import needing
from agent_journal.schemas.signals import Alarm, Answer, Command
from agent_journal.schemas.values import finite

Row = dict[str, Any]

# Other programs read these columns: only ever add one, at the end of the optional ones.
_REQUIRED = {
    "run_id": "string",
    "seq": "long",
    "time": {"type": "long", "logicalType": "timestamp-micros"},
    "type": "string",
    "agent": "string",
    "labels": {"type": "map", "values": "string"},
    "copied": "boolean",
}
_OPTIONAL = {
    "model": "string",
    "tool": "string",
    "status": "string",
    "duration_ms": "double",
    "input_tokens": "long",
    "cache_read_tokens": "long",
    "cache_write_tokens": "long",
    "output_tokens": "long",
    "cost_usd": "double",
}
COLUMNS: dict[str, Any] = _REQUIRED | _OPTIONAL
SCHEMA = {
    "type": "record",
    "name": "Fact",
    "namespace": "agent_journal",
    "fields": [
        *({"name": name, "type": kind} for name, kind in _REQUIRED.items()),
        *(
            {"name": name, "type": ["null", kind], "default": None}
            for name, kind in _OPTIONAL.items()
        ),
    ],
}

ROW_GROUP_ROWS = 20_000

# Matches where a spreadsheet could start a formula: at the start of a cell, and after a semicolon,
# tab or line break, because a spreadsheet that splits at those ignores our quotes.
_FORMULA_START = re.compile(
    r"(?:^|(?<=[;\t\n]))(?=[\s\"]{0,99}[-=+@\uff0d\uff1d\uff0b\uff20]|\s{99})"
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def rows_of(events: Iterable[Event]) -> Iterator[Row]:
    """The rows of one run's events, from its first."""
    started = None
    for event in events:
        if isinstance(event, RunStarted):
            started = event
        assert started is not None
        yield row_of(event, started)


def row_of(event: Event, started: RunStarted) -> Row:
    """An event that a fork copied has no duration, tokens or cost: those belong to the parent."""
    parent = started.parent
    copied = parent is not None and parent.relation == "fork" and 1 < event.seq <= parent.seq
    return {
        "run_id": event.run_id,
        "seq": event.seq,
        "time": event.time,
        "type": event.type,
        "agent": started.agent,
        "labels": started.labels,
        "copied": copied,
        **dict.fromkeys(_OPTIONAL),
        "model": event.model if isinstance(event, ModelTurn) else None,
        "tool": event.tool if isinstance(event, ToolIntent | ToolResult | QuestionAsked) else None,
        "status": _status(event),
        **({} if copied else _usage_columns(event)),
    }


def _status(event: Event) -> str | None:
    match event:
        case ModelTurn():
            return "error" if event.error else "ok" if event.kept else "discarded"
        case (
            ToolResult(status=word)
            | RunFinished(outcome=word)
            | RunClaimed(reason=word)
            | RunReleased(reason=word)
            | ContextStarted(reason=word)
            | QuestionAsked(kind=word)
            | Note(name=word)
            | SignalApplied(answer=Answer(decision=word))
            | SignalApplied(command=Command(action=word))
            | SignalApplied(alarm=Alarm(kind=word))
        ):
            return word
        case _:
            return None


def _usage_columns(event: Event) -> Row:
    if not isinstance(event, ModelTurn | ToolResult):
        return {}
    columns: Row = {"duration_ms": finite(event.duration_ms)}
    if isinstance(event, ModelTurn):
        columns["cost_usd"] = finite(event.cost_usd)
        if usage := event.usage:
            columns["input_tokens"] = prompt_tokens(usage)
            columns["cache_read_tokens"] = usage.cache_read_tokens
            columns["cache_write_tokens"] = usage.cache_write_tokens
            columns["output_tokens"] = usage.output_tokens
    return columns


def write_jsonl(rows: Iterable[Row], file: IO[bytes]) -> None:
    encode = json.JSONEncoder(allow_nan=False, default=_timestamp).encode
    for row in rows:
        file.write(f"{encode(row)}\n".encode())


def write_csv(rows: Iterable[Row], file: IO[bytes], columns: Collection[str] = COLUMNS) -> None:
    """No cell is a formula to a spreadsheet."""
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in rows)


def write_parquet(rows: Iterable[Row], file: IO[bytes], group_rows: int = ROW_GROUP_ROWS) -> None:
    with needing("parquet", "Parquet"):
        import pyarrow as arrow
        from pyarrow import parquet

    types = {"time": arrow.timestamp("us", "UTC"), "labels": arrow.map_(arrow.utf8(), arrow.utf8())}
    names = {"string": "string", "long": "int64", "double": "float64", "boolean": "bool"}
    schema = arrow.schema(
        [(name, types.get(name) or names[kind]) for name, kind in COLUMNS.items()]
    )
    remaining = iter(rows)
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(islice(remaining, group_rows)):
            writer.write_table(arrow.Table.from_pylist(group, schema))


WRITERS: dict[str, Callable[[Iterable[Row], IO[bytes]], None]] = {
    "jsonl": write_jsonl,
    "csv": write_csv,
    "parquet": write_parquet,
}


def _cell(value: Any) -> Any:
    match value:
        case str():
            escaped = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], value)
            return _FORMULA_START.sub("'", escaped)
        case dict() | list():  # escaped as JSON, a semicolon is kept but cannot start a new cell
            text = json.dumps(value, ensure_ascii=False).replace(";", "\\u003b")
            return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
        case datetime():
            return _timestamp(value)
        case bool():
            return json.dumps(value)
        case _:
            return value


def _timestamp(time: datetime) -> str:
    return time.isoformat(timespec="microseconds")
