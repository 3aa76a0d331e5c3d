"""Saved summaries of long runs, in one SQLite file on this machine.

An unfinished run's *latest* summaries let a reader continue at its end. *Checkpoints* are summaries
from along the way, which let a reader begin in its middle. They outlive the run's end.

The file is only a cache. If it is missing, damaged, unwritable or from other code, the reader folds
the run from its start, and nothing is reported.
"""

import io
import json
import logging
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from agent_journal import replay, schemas
from agent_journal.replay.run import Run
from agent_journal.schemas.codec import Decoder
from agent_journal.schemas.errors import Damaged
from agent_journal.streams.sqlite.connection import Database, DatabaseFile

FILE_NAME = "summaries.sqlite"
# A machine that runs no consumer never learns that a run has ended, so old rows expire.
KEPT_S = 30 * 86400
CHECKPOINT_EVERY_RECORDS = 1024
# A summary grows slowly with its run. So that all checkpoints together grow no faster than the run,
# their spacing doubles after this many, and again each time that the run doubles.
EVEN_CHECKPOINTS = 64

_LAYOUT = (
    """CREATE TABLE IF NOT EXISTS summaries (
        run_id TEXT NOT NULL,
        readers TEXT NOT NULL,          -- the consumers whose memory it holds, as a JSON array
        version TEXT NOT NULL,
        next_offset INTEGER NOT NULL,
        saved_s REAL NOT NULL,
        content BLOB NOT NULL,
        PRIMARY KEY (run_id, readers))""",
    "CREATE INDEX IF NOT EXISTS summaries_by_age ON summaries (saved_s)",
    """CREATE TABLE IF NOT EXISTS checkpoints (
        run_id TEXT NOT NULL,
        seq INTEGER NOT NULL,
        version TEXT NOT NULL,
        saved_s REAL NOT NULL,
        content BLOB NOT NULL,
        PRIMARY KEY (run_id, seq))""",
    "CREATE INDEX IF NOT EXISTS checkpoints_by_age ON checkpoints (saved_s)",
)
_TABLES = ("summaries", "checkpoints")

_DATA_PACKAGES = (f"{replay.__name__}.", f"{schemas.__name__}.")
_DATA_TYPES = {
    "array": ("array", "_array_reconstructor"),
    "collections": ("deque",),
    "datetime": ("date", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
}

Memories = dict[str, dict[str, Any]]
"""The `ctx.memory` of each consumer, by the consumer's key."""

_log = logging.getLogger("agent_journal")


class SavedSummary(NamedTuple):
    """One row, without its content."""

    next_offset: int
    readers: list[str]


@cache
def version_of(*paths: Path) -> str:
    """A digest of these source files, and of those in these folders."""
    digest = sha256()
    for path in paths:
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def checkpoint_spacing(records: int) -> int:
    """How many records lie between a run's checkpoints, once it has this many."""
    doublings = (records // (EVEN_CHECKPOINTS * CHECKPOINT_EVERY_RECORDS)).bit_length()
    return CHECKPOINT_EVERY_RECORDS << doublings


class Summaries:
    """Safe to share between threads and processes."""

    def __init__(self, folder: Callable[[], Path | None], decoder: Decoder) -> None:
        self._folder = folder
        self._decoder = decoder
        self._database: Database | None = None
        # Any change to the fold's code makes earlier summaries unusable.
        self._version = version_of(Path(replay.__path__[0]), Path(schemas.__path__[0]))

    def of_run(self, run_id: str) -> list[SavedSummary]:
        """The run's latest summaries, the newest first."""
        rows = self._select(
            """SELECT next_offset, readers FROM summaries
            WHERE version = ? AND run_id = ? ORDER BY next_offset DESC""",
            run_id,
        )
        return [SavedSummary(offset, json.loads(readers)) for offset, readers in rows]

    def load(self, run_id: str, saved: SavedSummary) -> tuple[Run, Memories] | None:
        """Returns None if that summary has been replaced, or cannot be read."""
        return self._load(
            """SELECT content FROM summaries
            WHERE version = ? AND run_id = ? AND readers = ? AND next_offset = ?""",
            run_id,
            json.dumps(saved.readers),
            saved.next_offset,
        )

    def save(self, summary: Run, memories: Memories) -> None:
        """Save a result of `summary_of`, with what consumers remember at that point."""
        key = (summary.id, json.dumps(sorted(memories)), self._version, summary.log.next_offset)
        self._save("summaries", key, (summary, memories))

    def has_checkpoint(self, run: Run) -> bool:
        """Whether there is one at the run's present seq."""
        query = "SELECT 1 FROM checkpoints WHERE version = ? AND run_id = ? AND seq = ?"
        return bool(self._select(query, run.id, run.log.seq))

    def load_checkpoint(self, run_id: str, seq: int) -> Run | None:
        """The last one up to `seq`, unless it is so far back that later ones must be missing."""
        return self._load(
            """SELECT content FROM checkpoints
            WHERE version = ? AND run_id = ? AND seq BETWEEN ? AND ? ORDER BY seq DESC LIMIT 1""",
            run_id,
            seq - 2 * checkpoint_spacing(seq),
            seq,
        )

    def save_checkpoint(self, summary: Run) -> None:
        self._save("checkpoints", (summary.id, summary.log.seq, self._version), summary)

    def forget_latest(self, run_ids: Collection[str]) -> None:
        """For runs that have finished. Their checkpoints stay."""
        self._delete(["summaries"], run_ids)

    def forget(self, run_ids: Collection[str], *, scrub: bool = False) -> None:
        """Delete all that is saved of these runs. With `scrub`, from the write-ahead log too."""
        self._delete(_TABLES, run_ids, scrub)

    def close(self) -> None:
        if (database := self._database) is not None:
            self._database = None
            database.close()

    def _select(self, query: str, *values: object) -> list[Any]:
        """The query's first parameter is the version of the code."""
        with self._ignoring_failures():
            if (database := self._open()) is not None:
                with database.reading() as db:
                    return db.execute(query, (self._version, *values)).fetchall()
        return []

    def _load(self, query: str, run_id: str, *values: object) -> Any:
        for (content,) in self._select(query, run_id, *values):
            with suppress(Exception):  # unpickling fails in many ways
                return _Unpickler(zstandard.decompress(content), self._decoder).load()
            self.forget([run_id])
        return None

    def _save(self, table: str, key: tuple[object, ...], content: object) -> None:
        with self._ignoring_failures():
            pickled = io.BytesIO()
            _Pickler(pickled, protocol=5).dump(content)
            compressor = zstandard.ZstdCompressor(level=-1, write_checksum=True)
            row = (*key, time.time(), compressor.compress(pickled.getvalue()))
            if (database := self._open(create=True)) is not None:
                with database.writing(sync=False) as db:
                    db.execute(f"DELETE FROM {table} WHERE saved_s < ?", (time.time() - KEPT_S,))
                    db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    def _delete(self, tables: Iterable[str], run_ids: Collection[str], scrub: bool = False) -> None:
        with self._ignoring_failures():
            if run_ids and (database := self._open()) is not None:
                with database.writing(sync=False) as db:
                    for table in tables:
                        db.executemany(f"DELETE FROM {table} WHERE run_id = ?", zip(run_ids))
                if scrub:
                    database.checkpoint()

    def _open(self, create: bool = False) -> Database | None:
        if self._database is None and (folder := self._folder()) is not None:
            file = DatabaseFile(folder / FILE_NAME)
            if create or file.exists():
                self._database = Database(file, _set_up)
        return self._database

    @contextmanager
    def _ignoring_failures(self) -> Iterator[None]:
        """After a failure the file is opened again. A damaged one is replaced."""
        try:
            yield
        except Exception as error:
            _log.debug("The saved summaries cannot be used: %s", error)
            database = self._database
            self.close()
            if database is not None and isinstance(error, Damaged):
                with suppress(OSError):
                    for file in database.file.path.parent.glob(f"{FILE_NAME}*"):
                        file.unlink()


def _set_up(database: Database) -> None:
    with database.writing(sync=False) as db:
        for statement in _LAYOUT:
            db.execute(statement)


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: object) -> str | None:
        return "decoder" if isinstance(obj, Decoder) else None


class _Unpickler(pickle.Unpickler):
    """Builds only the fold's own classes and plain data, so that the file cannot run code."""

    def __init__(self, pickled: bytes, decoder: Decoder) -> None:
        super().__init__(io.BytesIO(pickled))
        self._decoder = decoder

    def persistent_load(self, pid: Any) -> Decoder:
        return self._decoder

    def find_class(self, module_name: str, global_name: str) -> Any:
        return _data_class(module_name, global_name)


@cache
def _data_class(module_name: str, name: str) -> Any:
    if name in _DATA_TYPES.get(module_name, ()):
        return getattr(import_module(module_name), name)
    if module_name.startswith(_DATA_PACKAGES):
        found = getattr(import_module(module_name), name)
        if isinstance(found, type) and found.__module__ == module_name:
            return found
    raise pickle.UnpicklingError(f"{module_name}.{name} is not data")
