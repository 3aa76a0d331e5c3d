"""The tables of the embedded journal, and how records are stored in them."""

import json
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import zstandard

from agent_journal.schemas.base import Record
from agent_journal.schemas.errors import Damaged
from agent_journal.streams.protocol import Partition
from agent_journal.streams.sqlite.connection import Database

LAYOUT_VERSION = 1
# A record's row id is its log's id and then its offset, so one tree holds and orders everything.
OFFSET_BITS = 36
OFFSET_MASK = (1 << OFFSET_BITS) - 1
PAGE_BYTES = 1024 * 1024
COMPRESS_FROM_BYTES = 512

_LAST_OFFSET = f"""(
    SELECT records.id & {OFFSET_MASK} FROM records
    WHERE records.id BETWEEN logs.id << {OFFSET_BITS} AND (logs.id << {OFFSET_BITS}) + {OFFSET_MASK}
    ORDER BY records.id DESC LIMIT 1)"""
# A second note of where each log ends, so that a lost last row or a lost log shows as damage.
# Triggers maintain it, so it stays right when a version that does not know it writes too.
_ENDS = """ends (
    topic TEXT, number INTEGER, log INTEGER NOT NULL, last_offset INTEGER NOT NULL,
    PRIMARY KEY (topic, number)) WITHOUT ROWID"""
_LAYOUT = (
    """CREATE TABLE IF NOT EXISTS logs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, topic TEXT NOT NULL, number INTEGER NOT NULL,
        compact INTEGER NOT NULL, UNIQUE (topic, number))""",
    """CREATE TABLE IF NOT EXISTS records (
        id INTEGER PRIMARY KEY, time_ms INTEGER NOT NULL, key BLOB, zstd INTEGER NOT NULL,
        value BLOB)""",
    "CREATE INDEX IF NOT EXISTS records_by_key ON records (key) WHERE key IS NOT NULL",
    """CREATE TABLE IF NOT EXISTS members (
        name TEXT NOT NULL, member TEXT PRIMARY KEY, seen_ms INTEGER NOT NULL)""",
    f"CREATE TABLE IF NOT EXISTS {_ENDS}",
    f"INSERT OR IGNORE INTO ends SELECT topic, number, id, {_LAST_OFFSET} FROM logs",
    f"""CREATE TRIGGER IF NOT EXISTS note_end AFTER INSERT ON records BEGIN
        INSERT INTO ends
        SELECT topic, number, id, new.id & {OFFSET_MASK} FROM logs
        WHERE id = new.id >> {OFFSET_BITS}
        ON CONFLICT (topic, number) DO UPDATE SET last_offset = excluded.last_offset;
    END""",
    """CREATE TRIGGER IF NOT EXISTS forget_end AFTER DELETE ON logs BEGIN
        DELETE FROM ends WHERE topic = old.topic AND number = old.number;
    END""",
    f"PRAGMA user_version = {LAYOUT_VERSION}",
)
_END = f"max(coalesce({_LAST_OFFSET}, -1), coalesce(last_offset & {OFFSET_MASK}, -1)) + 1"
_FIND_LOG = f"""
    SELECT logs.id, compact, ends.log, {_END} FROM (SELECT 1)
    LEFT JOIN logs ON logs.topic = :topic AND logs.number = :number
    LEFT JOIN ends ON ends.topic = :topic AND ends.number = :number"""
# Of each partition in a JSON array that exists: its index there, and its end.
_FIND_ENDS = f"""
    SELECT asked.key, {_END} FROM json_each(?) AS asked
    LEFT JOIN logs ON logs.topic = json_extract(asked.value, '$[0]')
        AND logs.number = json_extract(asked.value, '$[1]')
    LEFT JOIN ends ON ends.topic = json_extract(asked.value, '$[0]')
        AND ends.number = json_extract(asked.value, '$[1]')
    WHERE logs.id IS NOT NULL OR ends.log IS NOT NULL"""
ALL_ENDS = f"SELECT topic, number, (last_offset & {OFFSET_MASK}) + 1 FROM ends"
TOTAL_OF_ENDS = "SELECT count(*), total(last_offset) FROM ends"
# With no such log the row id is text, which SQLite refuses.
_APPEND_ONE = f"""
    INSERT INTO records VALUES (coalesce((
        SELECT (logs.id << {OFFSET_BITS}) + {_END} FROM logs JOIN ends USING (topic, number)
        WHERE topic = ? AND number = ? AND ends.log = logs.id AND NOT compact), 'none'),
        ?, ?, ?, ?)"""


class Log(NamedTuple):
    """Where one partition's records are."""

    first_id: int | None
    """The row id of offset 0. None if the file is damaged so that it cannot be known."""
    compact: bool
    end: int


def set_up(database: Database) -> None:
    """Create the tables that the file lacks."""
    path = database.file.path
    with database.reading() as db:
        [(version,)] = db.execute("PRAGMA user_version")
        has_ends = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'ends'").fetchall()
    if version > LAYOUT_VERSION:
        raise Damaged(f"{path} is from a later version: upgrade agent-journal.")
    if has_ends:
        return
    if database.file.is_writable():
        with database.writing():
            for statement in _LAYOUT:
                db.execute(statement)
    else:
        db.execute(f"CREATE TEMP TABLE {_ENDS}")


def find_log(db: sqlite3.Connection, partition: Partition) -> Log | None:
    """None if the partition does not exist."""
    topic, number = partition
    [(log_id, compact, noted_id, end)] = db.execute(_FIND_LOG, {"topic": topic, "number": number})
    if log_id is None and noted_id is None:
        return None
    if log_id is None or noted_id not in (None, log_id):
        return Log(None, compact, end)
    return Log(log_id << OFFSET_BITS, compact, end)


def find_ends(db: sqlite3.Connection, partitions: list[Partition]) -> dict[Partition, int]:
    """The end offsets of those that exist."""
    rows = db.execute(_FIND_ENDS, (json.dumps(partitions),))
    return {partitions[index]: end for index, end in rows}


def delete_topic(db: sqlite3.Connection, topic: str) -> None:
    for (log_id,) in db.execute("SELECT id FROM logs WHERE topic = ?", (topic,)).fetchall():
        first = log_id << OFFSET_BITS
        db.execute("DELETE FROM records WHERE id BETWEEN ? AND ?", (first, first + OFFSET_MASK))
    db.execute("DELETE FROM logs WHERE topic = ?", (topic,))
    db.execute("DELETE FROM ends WHERE topic = ?", (topic,))  # its row in `logs` may be damaged


class RecordWriter:
    """For one thread at a time."""

    def __init__(self) -> None:
        # Every value goes in a zstd frame, for its checksum. A negative level does next to no work.
        self._small = zstandard.ZstdCompressor(level=-100, write_checksum=True)
        self._large = zstandard.ZstdCompressor(level=1, write_checksum=True)

    def append(
        self, db: sqlite3.Connection, log: Log, values: Sequence[bytes | None], key: bytes | None
    ) -> list[Record]:
        first = log.first_id
        assert first is not None
        time_ms = now_ms()
        records = [Record(log.end + n, time_ms, value, key) for n, value in enumerate(values)]
        db.executemany(
            "INSERT INTO records VALUES (?, ?, ?, ?, ?)",
            [(first + each.offset, time_ms, key, *self._pack(each.value)) for each in records],
        )
        if log.compact and records:
            db.execute(
                "DELETE FROM records WHERE key = ? AND id >= ? AND id < ?",
                (key, first, first + records[-1].offset),
            )
        return records

    def append_one(
        self, db: sqlite3.Connection, partition: Partition, value: bytes | None, key: bytes | None
    ) -> Record | None:
        """The usual append, in one statement, so that it needs no transaction of its own.

        Writes nothing and returns None if the log is missing, empty, compacted or damaged.
        """
        time_ms = now_ms()
        try:
            cursor = db.execute(_APPEND_ONE, (*partition, time_ms, key, *self._pack(value)))
        except sqlite3.IntegrityError:
            return None
        assert cursor.lastrowid is not None
        return Record(cursor.lastrowid & OFFSET_MASK, time_ms, value, key)

    def _pack(self, value: bytes | None) -> tuple[int, bytes | None]:
        if not value:
            return 0, value
        compressor = self._small if len(value) < COMPRESS_FROM_BYTES else self._large
        return 1, compressor.compress(value)


class RecordReader:
    """For one thread at a time. A damaged record is read as an empty one, which no fold accepts."""

    def __init__(self) -> None:
        self._decompressor = zstandard.ZstdDecompressor()

    def page(self, db: sqlite3.Connection, log: Log, start: int) -> tuple[list[Record], bool]:
        """About `PAGE_BYTES` of records at most, and whether there may be more."""
        first = log.first_id
        records: list[Record] = []
        if first is not None and start < log.end:
            size = 0
            query = "SELECT id, time_ms, key, zstd, value FROM records WHERE id BETWEEN ? AND ?"
            with closing(db.execute(query, (first + start, first + OFFSET_MASK))) as rows:
                for row_id, time_ms, key, is_packed, stored in rows:
                    if row_id < first + start or type(time_ms) is not int:
                        continue  # the reader will see the gap
                    value = self._unpack(is_packed, stored)
                    records.append(Record(row_id - first, time_ms, value, key))
                    start = row_id - first + 1
                    size += len(value or b"") + 100
                    if size > PAGE_BYTES:
                        return records, True
        if start < log.end:
            records.append(Record(log.end - 1, 0, b"", None))
        return records, False

    def _unpack(self, is_packed: bool, stored: Any) -> bytes | None:
        if type(stored) is not bytes:
            return None if stored is None else b""
        try:
            return self._decompressor.decompress(stored) if is_packed else stored
        except (zstandard.ZstdError, MemoryError):  # a damaged header can claim any size
            return b""


def now_ms() -> int:
    return time.time_ns() // 1_000_000
