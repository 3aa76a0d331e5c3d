"""Topics in one SQLite file, with a full sync at each commit."""

import logging
import sqlite3
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from agent_journal.schemas.base import Record
from agent_journal.schemas.errors import Damaged, JournalError
from agent_journal.streams.folders import make_private_folder, make_subfolder
from agent_journal.streams.group_commit import GroupCommit
from agent_journal.streams.protocol import AppendUnconfirmed, Growth, NoSuchTopic, Partition
from agent_journal.streams.sqlite import tables
from agent_journal.streams.sqlite.connection import Database, DatabaseFile, explained
from agent_journal.streams.sqlite.tables import PAGE_BYTES, find_log, now_ms

POLL_EVERY_S = 0.01
ACTIVITY_EVERY_S = 0.02
# Comparing all end offsets takes at most this share of a core, however many topics there are.
ACTIVITY_SHARE_MAX = 0.1
MEMBER_RENEWS_MS = 500
MEMBER_EXPIRES_MS = 4000

_log = logging.getLogger("agent_journal")
_used_folders: set[Path] = set()


class _Append(NamedTuple):
    partition: Partition
    values: Sequence[bytes | None]
    key: bytes | None
    sync: bool


class EmbeddedStreams:
    """The journal in a folder. Any number of processes on one machine may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = DatabaseFile(folder / "journal.db")
        self._writer = _Writer(self._file)
        self._reader = Database(self._file, _set_up)
        self._records = tables.RecordReader()  # used only by the thread that is reading
        self._commits = GroupCommit(
            self._writer.commit, lambda: AppendUnconfirmed(f"A commit to {folder} failed.")
        )

    @property
    def address(self) -> str:
        return str(self._folder)

    def local_folder(self, journal_id: str) -> Path:
        with self._reader.reading():  # it fails if the journal's folder is gone
            return make_subfolder(make_subfolder(self._folder / "views") / journal_id)

    def create(
        self,
        topic: str,
        partitions: int = 1,
        *,
        compact: bool = False,
        retention_ms: int | None = None,  # a permission to forget, which this back end never uses
    ) -> None:
        with self.writing() as db:
            if find_log(db, Partition(topic)) is None:
                db.executemany(
                    "INSERT INTO logs (topic, number, compact) VALUES (?, ?, ?)",
                    [(topic, number, compact) for number in range(partitions)],
                )

    def delete(self, topic: str) -> None:
        with self.writing() as db:
            tables.delete_topic(db, topic)

    def scrub(self) -> None:
        if self._file.exists():
            self._writer.database.checkpoint()

    def topics(self) -> list[str]:
        if not self._file.exists():
            return []
        with self._reader.reading() as db:
            return [name for (name,) in db.execute("SELECT topic FROM logs WHERE number = 0")]

    def append(
        self,
        partition: Partition,
        values: Sequence[bytes | None],
        key: bytes | None = None,
        *,
        sync: bool = True,
    ) -> list[Record]:
        result = self._commits.submit(_Append(partition, values, key, sync))
        if isinstance(result, JournalError):
            raise result
        return result

    def announce(self, partition: Partition, records: Sequence[Record]) -> None:
        """Readers see growth in the table of end offsets, which every append updates."""

    def activity(self) -> "_Activity":
        return _Activity(self)

    def query(self, sql: str) -> list[Any]:
        """The rows of a query; none if the journal does not exist yet."""
        if not self._file.exists():
            return []
        with self._reader.reading() as db:
            return db.execute(sql).fetchall()

    def read(self, partition: Partition, start: int = 0) -> Iterator[Record]:
        more = True
        while more:
            page, more = self.page(partition, start)
            yield from page
            start = page[-1].offset + 1 if page else start

    def page(self, partition: Partition, start: int) -> tuple[list[Record], bool]:
        """A bounded list of records, and whether there may be more."""
        if not self._file.exists():
            raise NoSuchTopic(partition.topic)
        with self._reader.reading() as db:
            try:
                db.execute("BEGIN")  # the log's end and its records must come from one snapshot
                if (log := find_log(db, partition)) is None:
                    raise NoSuchTopic(partition.topic)
                return self._records.page(db, log, start)
            finally:
                db.rollback()

    def ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        if not self._file.exists():
            return {}
        with self._reader.reading() as db:
            return tables.find_ends(db, list(partitions))

    def version(self) -> int:
        """A number that changes whenever anything is committed."""
        if not self._file.exists():
            return 0
        with self._reader.reading() as db:
            return db.execute("PRAGMA data_version").fetchone()[0]

    def sync(self) -> None:
        """Put on disk what any process has committed without a sync."""
        self._file.sync()

    def writing(self) -> AbstractContextManager[sqlite3.Connection]:
        """A transaction on the journal's file. The first one creates the journal."""
        return self._writer.transaction(sync=True)

    def tail(self, *, prompt: bool = False) -> "_Tail":
        return _Tail(self)

    def join(self, group: str, topic: str) -> "_Membership":
        return _Membership(self, group, topic)

    def now_ms(self) -> int:
        return now_ms()

    def close(self) -> None:
        self._reader.close()
        self._writer.database.close()


class _Writer:
    """The connection that writes, and what is done on it."""

    def __init__(self, file: DatabaseFile) -> None:
        self.database = Database(file, _set_up)
        self._file = file
        self._folder = file.path.parent
        self._records = tables.RecordWriter()  # used only inside a transaction

    def transaction(self, sync: bool) -> AbstractContextManager[sqlite3.Connection]:
        if not self._file.exists():
            self._make_folder()
        return self.database.writing(sync=sync)

    def _make_folder(self) -> None:
        if self._folder in _used_folders and not self._file.exists():
            _log.warning(
                "The journal in %s was deleted after this process used it. A new, empty one is "
                "being started, which knows no earlier run or business key.",
                self._folder,
            )
        with explained(self._file.path):
            if make_private_folder(self._folder):  # the default folder is in someone's checkout
                (self._folder / ".gitignore").write_text("*\n")

    def commit(self, batch: list[_Append]) -> list[list[Record] | JournalError]:
        sync = any(each.sync for each in batch)
        if len(batch) == 1 and self._file.exists():
            with self.database.writing(sync=sync, begin=False) as db:
                records = self._insert_one(db, batch[0])
            if records:
                return [records]
        with self.transaction(sync) as db:
            return [self._insert_one(db, each) or self._insert(db, each) for each in batch]

    def _insert_one(self, db: sqlite3.Connection, append: _Append) -> list[Record] | None:
        if len(append.values) != 1:
            return None
        record = self._records.append_one(db, append.partition, append.values[0], append.key)
        return None if record is None else [record]

    def _insert(self, db: sqlite3.Connection, append: _Append) -> list[Record] | JournalError:
        topic = append.partition.topic
        if (log := find_log(db, append.partition)) is None:
            return NoSuchTopic(topic)
        if log.first_id is None:
            return Damaged(f"{self._file.path} has lost topic {topic}: restore it from a backup.")
        return self._records.append(db, log, append.values, append.key)


def _set_up(database: Database) -> None:
    tables.set_up(database)
    _used_folders.add(database.file.path.parent)


class _Tail:
    def __init__(self, streams: EmbeddedStreams) -> None:
        self._streams = streams
        self._next: dict[Partition, int] = {}
        self._behind: deque[Partition] = deque()
        self._checked_version: int | None = None

    def follow(self, starts: dict[Partition, int]) -> None:
        self._next |= starts
        self._checked_version = None

    def drop(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._next.pop(partition, None)

    def poll(self, timeout_s: float) -> dict[Partition, list[Record]]:
        deadline = time.monotonic() + timeout_s
        while not (batch := self._take()) and (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(POLL_EVERY_S, left_s))
        return batch

    def close(self) -> None:
        self._next.clear()

    def _take(self) -> dict[Partition, list[Record]]:
        if not self._behind and self._next:
            self._find_behind()
        batch: dict[Partition, list[Record]] = {}
        size = 0
        while self._behind and size < PAGE_BYTES:
            if (partition := self._behind.popleft()) not in self._next:
                continue
            try:
                records, more = self._streams.page(partition, self._next[partition])
            except NoSuchTopic:
                continue
            if records:
                batch[partition] = records
                self._next[partition] = records[-1].offset + 1
                size += sum(len(record.value or b"") for record in records)
            if more:
                self._checked_version = None
        if batch:
            self._streams.sync()  # a view must never be ahead of what a power cut would leave
        return batch

    def _find_behind(self) -> None:
        if (version := self._streams.version()) != self._checked_version:
            self._checked_version = version
            ends = self._streams.ends(self._next)
            self._behind.extend(each for each, end in ends.items() if end > self._next[each])


class _Activity:
    """Compares the end offsets of all topics with those that it saw last."""

    def __init__(self, streams: EmbeddedStreams) -> None:
        self._streams = streams
        self._version = streams.version()
        self._total = streams.query(tables.TOTAL_OF_ENDS)
        self._ends = set(streams.query(tables.ALL_ENDS))
        self._due = 0.0

    def poll(self, timeout_s: float) -> dict[Partition, Growth]:
        deadline = time.monotonic() + timeout_s
        while not (grown := self._compare()) and (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(ACTIVITY_EVERY_S, left_s))
        return grown

    def close(self) -> None:
        self._ends.clear()

    def _compare(self) -> dict[Partition, Growth]:
        if time.monotonic() < self._due or (version := self._streams.version()) == self._version:
            return {}
        self._version = version
        # Members of groups commit all the time, and the total rules that out cheaply.
        if (total := self._streams.query(tables.TOTAL_OF_ENDS)) == self._total:
            return {}
        self._total = total
        began = time.thread_time()
        earlier = self._ends
        self._ends = set(self._streams.query(tables.ALL_ENDS))
        self._due = time.monotonic() + (time.thread_time() - began) / ACTIVITY_SHARE_MAX
        grown = self._ends - earlier
        return {Partition(topic, number): Growth(end, []) for topic, number, end in grown}


class _Membership:
    """Each member renews its row. The partitions are divided among the rows that are fresh."""

    def __init__(self, streams: EmbeddedStreams, group: str, topic: str) -> None:
        self._streams = streams
        self._group = group
        self._topic = topic
        self._member = uuid4().hex
        self._renewed_ms = 0
        self._owned: set[int] = set()

    def owned(self) -> set[int]:
        if abs((moment := now_ms()) - self._renewed_ms) >= MEMBER_RENEWS_MS:
            with self._streams.writing() as db:
                db.execute("DELETE FROM members WHERE seen_ms < ?", (moment - MEMBER_EXPIRES_MS,))
                db.execute(
                    "REPLACE INTO members VALUES (?, ?, ?)", (self._group, self._member, moment)
                )
                rows = db.execute("SELECT member FROM members WHERE name = ?", (self._group,))
                members = sorted(member for (member,) in rows)
                [(count,)] = db.execute("SELECT count(*) FROM logs WHERE topic = ?", (self._topic,))
            self._owned = set(range(members.index(self._member), count, len(members)))
            self._renewed_ms = moment
        return self._owned

    def close(self) -> None:
        with self._streams.writing() as db:
            db.execute("DELETE FROM members WHERE member = ?", (self._member,))
