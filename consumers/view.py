"""A view is a consumer's database: its own tables, and its position in each run."""

import json
import re
import sqlite3
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from agent_journal.schemas.errors import Unavailable, UsageError
from agent_journal.store.store import Store
from agent_journal.streams.sqlite.connection import Database, DatabaseFile
from agent_journal.streams.sqlite.locks import FileReplaced

ERROR_CHARS_MAX = 1000

Phase = Literal["awake", "asleep", "finished", "done"]
"""A run at the view's position: it has an owner, has none, has ended, or is never read again."""

_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")
_TABLES = """
CREATE TABLE IF NOT EXISTS _catalog (number INTEGER PRIMARY KEY, next_offset INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS _positions (
    run_id TEXT PRIMARY KEY,
    number INTEGER NOT NULL,                -- its partition of the catalog
    listed TEXT NOT NULL,                   -- its state in the catalog
    seq INTEGER NOT NULL DEFAULT 0,         -- the last event handled
    next_offset INTEGER NOT NULL DEFAULT 0,
    phase TEXT NOT NULL DEFAULT 'asleep',   -- see Phase
    error TEXT,
    location TEXT                           -- its place in the archive
);
DROP INDEX IF EXISTS _positions_open;
CREATE INDEX IF NOT EXISTS _positions_by_phase ON _positions (phase, run_id) WHERE phase != 'done';
"""
# The first release would move a position past events whose rows it cannot write. It saves positions
# with REPLACE, which later releases never do.
_GUARD = """
CREATE TRIGGER IF NOT EXISTS _guard BEFORE INSERT ON _positions
WHEN EXISTS (SELECT 1 FROM _positions WHERE run_id = new.run_id) BEGIN
    SELECT RAISE(ABORT, 'A later release uses this view: upgrade agent-journal on this machine');
END;
"""


class HandlerConnection(sqlite3.Connection):
    """Only the runtime commits. If a handler could, a crash might count an event twice."""

    def commit(self) -> None:
        pass

    def rollback(self) -> None:
        raise UsageError("A consumer cannot roll back by itself: raise an exception instead.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> Literal[False]:
        return False

    def executescript(self, sql_script: str, /) -> sqlite3.Cursor:
        statement = ""
        for piece in sql_script.split(";"):
            statement += f"{piece};"
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""
        return self.execute(statement)


class Position(NamedTuple):
    """One row of `_positions`: how far the view has read a run."""

    run_id: str
    number: int
    listed: str
    seq: int = 0
    next_offset: int = 0
    phase: Phase = "asleep"
    error: str | None = None
    location: str | None = None

    @property
    def is_read_to_its_end(self) -> bool:
        """Whether the view has read the run's end, and the run is still in its topic."""
        return self.phase == "finished" and self.listed == "finished"

    def has_read_all(self, end: int) -> bool:
        """Whether the run has finished, and the view has read it up to this end offset."""
        return self.phase == "finished" and self.next_offset >= end and self.error is None


def view_path(store: Store, name: str) -> Path | None:
    """The view's file, or None if the journal has never been written."""
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a consumer: use letters, digits, '-' and '_'.")
    folder = store.views_folder()
    return None if folder is None else folder / f"{name}.db"


def rewind(db: sqlite3.Connection) -> None:
    """Deliver every run again from seq 1, but keep the consumer's tables."""
    db.execute(
        "UPDATE _positions SET seq = 0, next_offset = 0, phase = 'asleep', error = NULL "
        "WHERE listed != 'deleted'"
    )


def create_tables(db: sqlite3.Connection, script: str, version: int) -> None:
    """Create a view's tables. Those of another version are dropped, and filled again."""
    is_guarded = db.execute("SELECT 1 FROM sqlite_master WHERE name = '_guard'").fetchall()
    if not is_guarded or db.execute("PRAGMA user_version").fetchone()[0] != version:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB '[a-z]*'"
        for (table,) in db.execute(query).fetchall():
            db.execute(f"DROP TABLE {table}")
        rewind(db)
        db.execute(f"PRAGMA user_version = {version:d}")
    db.executescript(script + _GUARD)


class View:
    """An open view. Processes can share one, as a position is read and moved in one transaction."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = Database(DatabaseFile(path), _set_up, HandlerConnection, is_view=True)
        self._database.connection()

    @property
    def db(self) -> sqlite3.Connection:
        return self._database.connection()

    def was_replaced(self) -> bool:
        """Whether its file has been deleted or replaced, so that it must be opened again."""
        try:
            self.rows("SELECT 1")
        except Unavailable as error:
            return isinstance(error.__cause__, FileReplaced)
        return False

    def close(self) -> None:
        self._database.close()

    def writing(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._database.writing(sync=False)  # writes lost in a power cut are redone

    def clear(self) -> None:
        """Drop everything, so that the view is rebuilt from seq 1. Call it inside `writing()`."""
        objects = self.rows(
            """SELECT type, name FROM sqlite_master
            WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'
            ORDER BY sql LIKE 'CREATE VIRTUAL%' DESC"""
        )
        for kind, name in objects:
            quoted = name.replace('"', '""')
            self.db.execute(f'DROP {kind} IF EXISTS "{quoted}"')
        self.db.executescript(_TABLES)

    def catalog_offsets(self) -> dict[int, int]:
        return dict(self.rows("SELECT number, next_offset FROM _catalog"))

    def save_catalog_offset(self, number: int, next_offset: int) -> None:
        self.db.execute(
            """INSERT INTO _catalog VALUES (?, ?) ON CONFLICT DO UPDATE
            SET next_offset = max(next_offset, excluded.next_offset)""",
            (number, next_offset),
        )

    def position(self, run_id: str) -> Position | None:
        rows = self.rows("SELECT * FROM _positions WHERE run_id = ?", run_id)
        return Position(*rows[0]) if rows else None

    def positions(self, *phases: Phase) -> list[Position]:
        marks = ", ".join("?" * len(phases))
        query = f"SELECT * FROM _positions WHERE phase != 'done' AND phase IN ({marks})"
        return [Position(*row) for row in self.rows(query, *phases)]

    def positions_in(self, run_ids: Collection[str]) -> list[Position]:
        query = "SELECT * FROM _positions WHERE run_id IN (SELECT value FROM json_each(?))"
        return [Position(*row) for row in self.rows(query, json.dumps(list(run_ids)))]

    def positions_of_partitions(self, numbers: Collection[int]) -> list[Position]:
        """The open positions of the runs in these partitions of the catalog."""
        query = """SELECT * FROM _positions
            WHERE phase != 'done' AND number IN (SELECT value FROM json_each(?))"""
        return [Position(*row) for row in self.rows(query, json.dumps(list(numbers)))]

    def page(self, phase: Phase, after: str, limit: int) -> list[Position]:
        """The positions in one phase, in the order of their runs' ids."""
        query = """SELECT * FROM _positions WHERE phase != 'done' AND phase = ? AND run_id > ?
            ORDER BY run_id LIMIT ?"""
        return [Position(*row) for row in self.rows(query, phase, after, limit)]

    def blocked(self) -> list[Position]:
        """The runs that are blocked by an error."""
        query = "SELECT * FROM _positions WHERE phase != 'done' AND error IS NOT NULL"
        return [Position(*row) for row in self.rows(query)]

    def block(self, position: Position, error: str) -> bool:
        """Record the error that blocks a run. Returns whether the error is new."""
        error = error[:ERROR_CHARS_MAX].encode(errors="replace").decode()
        self.save(position._replace(error=error))
        return error != position.error

    def close_position(self, run_id: str) -> None:
        """Stop reading a run. Its error is cleared, because it may quote the run's content."""
        query = "UPDATE _positions SET phase = 'done', error = NULL WHERE run_id = ?"
        self.db.execute(query, (run_id,))

    def scrub(self) -> None:
        """Clear deleted rows from the write-ahead log too."""
        self._database.checkpoint()

    def save(self, position: Position) -> None:
        update = """UPDATE _positions SET (number, listed, seq, next_offset, phase, error, location)
            = (?, ?, ?, ?, ?, ?, ?) WHERE run_id = ?"""
        if not self.db.execute(update, (*position[1:], position.run_id)).rowcount:
            self.db.execute("INSERT INTO _positions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", position)

    def advance(self, run_id: str, seq: int, next_offset: int) -> None:
        """Move a position whose other fields stay the same. Unlike `save`, it changes no index."""
        query = "UPDATE _positions SET seq = ?, next_offset = ? WHERE run_id = ?"
        self.db.execute(query, (seq, next_offset, run_id))

    def rows(self, query: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self._database.reading() as db:
            cursor = db.cursor()
            cursor.row_factory = None  # a consumer may have set its own on the connection
            return cursor.execute(query, parameters).fetchall()


def _set_up(database: Database) -> None:
    database.connection().execute("PRAGMA temp_store=MEMORY")  # each event has a savepoint
    with database.writing(sync=False) as db:
        db.executescript(_TABLES)
