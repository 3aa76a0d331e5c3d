"""Connections to a SQLite file that many processes share: the journal's, or a view's.

A commit returns only if the next reader will find it, even if the host process reads the files,
deletes them, or forks.
"""

import atexit
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from agent_journal.schemas.errors import Damaged, JournalError, Unavailable
from agent_journal.streams.folders import make_file
from agent_journal.streams.forks import abandon
from agent_journal.streams.sqlite import locks
from agent_journal.streams.sqlite.locks import (
    LOCK_WAIT_S,
    RELEASE_WAIT_S,
    DatabaseLocks,
    FileReplaced,
    LockTimeout,
)

IN_MEMORY = Path(":memory:")
# How long a fork, or the end of the process, waits for other threads' transactions.
TRANSACTIONS_WAIT_S = 5

_REBUILD = "stop what uses this view and delete it, and it is built again from the journal"
# SQLite's message about a damaged table may quote bytes that are not UTF-8.
_FAILURES = (sqlite3.DatabaseError, OSError, LockTimeout, UnicodeDecodeError)


class DatabaseFile:
    """A path, and the file that was first opened there. No other file is accepted later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity: locks.Identity | None = None

    def exists(self) -> bool:
        """True once it has been opened: if it is gone since, using it must fail."""
        if self._identity is not None:
            return True
        with explained(self.path):
            return self.path.exists()

    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    def create_or_check(self) -> None:
        """Create the file, unless it exists or has existed."""
        if self._identity is None:
            make_file(self.path)
            self._identity = locks.identity_of(self.path)
        if locks.identity_of(self.path) != self._identity:
            raise FileReplaced

    def sync(self) -> None:
        """Put on disk what any process has committed without a sync."""
        log = Path(f"{self.path.resolve()}-wal")
        mode = "r+b" if sys.platform == "win32" else "rb"
        # Without a log, the last connection has checkpointed, and that syncs.
        with explained(self.path), suppress(FileNotFoundError), log.open(mode) as file:
            if sys.platform == "darwin":  # its fsync stops at the drive's cache
                import fcntl

                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            else:
                os.fsync(file.fileno())


class Database:
    """One connection. It opens on first use, threads take turns on it, and a child reopens it."""

    def __init__(
        self,
        file: DatabaseFile,
        setup: Callable[["Database"], None] = lambda _database: None,
        factory: type[sqlite3.Connection] = sqlite3.Connection,
        *,
        is_view: bool = False,
    ) -> None:
        """`setup` runs each time the connection opens."""
        self.file = file
        self.is_view = is_view
        # The journal's statements are fixed, so if SQLite rejects one, the file has changed.
        self._explained = explained(file.path, sql_errors_are_damage=not is_view, is_view=is_view)
        self._setup = setup
        self._factory = factory
        self._db: sqlite3.Connection | None = None
        self._locks: DatabaseLocks | None = None
        self._syncing: bool | None = None
        self._was_replaced = False
        self._turn = threading.RLock()
        _notice_fork()
        with _registry_lock:
            _databases.add(self)

    def connection(self) -> sqlite3.Connection:
        """The bare connection. Write to it only inside `writing`."""
        _notice_fork()
        with self._turn:
            if self._db is not None:
                return self._db
            with self._explained:
                return self._open()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """For queries. Checkpoints wait for the block to end, so keep it short."""
        _notice_fork()
        with self._turn, self._explained:
            db = self._db or self._open()
            held = self._locks
            if held is None or db.in_transaction:
                yield db
                return
            self._check_files()
            try:
                held.lock_for_reading()
                yield db
            finally:
                if held is self._locks:
                    held.unlock_reading()

    @contextmanager
    def writing(self, *, sync: bool = True, begin: bool = True) -> Iterator[sqlite3.Connection]:
        """One transaction, which a power cut may lose unless `sync`. Without `begin`, only a lock.

        SQLite checkpoints inside COMMIT, so the lock also keeps checkpoints apart from other
        processes' commits. Versions before 3.51.3 can lose a commit when the two overlap.
        """
        _notice_fork()
        with self._turn, self._explained:
            db = self._db or self._open()
            held = self._locks
            try:
                if held is not None:
                    held.lock_for_writing()
                if sync != self._syncing:  # remembered, as setting it costs as much as an insert
                    self._syncing = None
                    db.execute(f"PRAGMA synchronous={'FULL' if sync else 'NORMAL'}")
                    self._syncing = sync
                if begin:
                    db.execute("BEGIN IMMEDIATE")
                yield db
                if db is not self._db:
                    raise Unavailable(
                        f"A transaction on {self.file.path} began before a fork, so only the "
                        "parent can commit it: end the child with os._exit()."
                    )
                if begin:
                    db.execute("COMMIT")
            finally:
                if db is self._db:
                    self._end_writing(db)
            self._check_files()

    def checkpoint(self) -> None:
        """Copy the write-ahead log into the database, and empty it."""
        with self.writing(begin=False) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        """The next use opens it again."""
        _notice_fork()
        with self._turn:
            db = self._db
            held = self._locks
            if db is not None and held is not None:
                _save_deleted_log(db, held)
            self._db = self._locks = self._syncing = None
            if held is not None:
                held.close(db.close if db else lambda: None)
            elif db is not None:
                db.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def _end_writing(self, db: sqlite3.Connection) -> None:
        try:
            if db.in_transaction:
                db.execute("ROLLBACK")
        finally:
            if self._locks is not None:
                self._locks.unlock_writing()

    def _check_files(self) -> None:
        if self._locks is not None and not self._locks.files_are_in_place():
            self._was_replaced = True
            self.close()
            raise FileReplaced

    def _open(self) -> sqlite3.Connection:
        path = self.file.path
        if self._was_replaced:
            raise FileReplaced
        try:
            if path == IN_MEMORY:
                db = self._connect(str(path))
            else:
                self.file.create_or_check()
                if locks.SUPPORTED and self.file.is_writable():
                    self._locks = DatabaseLocks(path)
                    with self._locks.opening():
                        db = self._connect_to_file()
                else:
                    db = self._connect_to_file()
                self.file.create_or_check()
            self._setup(self)
        except BaseException:
            self.close()
            raise
        return db

    def _connect_to_file(self) -> sqlite3.Connection:
        db = self._connect(f"{self.file.path.absolute().as_uri()}?mode=rw")
        if not locks.retry(lambda: _switch_to_wal(db), LOCK_WAIT_S):
            raise LockTimeout("it is locked")
        db.execute("PRAGMA user_version").fetchall()  # the first read creates the log and its index
        db.execute("PRAGMA fullfsync=ON")  # macOS does not reach the disk otherwise
        db.execute("PRAGMA secure_delete=ON")  # an erased run must not linger in free pages
        return db

    def _connect(self, uri: str) -> sqlite3.Connection:
        self._db = sqlite3.connect(
            uri,
            uri=True,
            timeout=LOCK_WAIT_S,
            isolation_level=None,
            check_same_thread=False,
            factory=self._factory,
        )
        return self._db

    def _drop_inherited(self) -> None:
        is_idle = self._turn.acquire(blocking=False)
        self._turn = threading.RLock()
        if self._db is not None and self.file.path != IN_MEMORY:
            if is_idle and not self._db.in_transaction:
                # SQLite tracks locks per process, and would count the parent's as the child's.
                self._db.close()
            else:
                abandon(self._db)  # closing it would roll back the parent's transaction
            self._db = None
        self._locks = self._syncing = None


class explained:
    """A context that turns the failures of a disk into errors that say what to do."""

    def __init__(
        self, path: Path, *, sql_errors_are_damage: bool = False, is_view: bool = False
    ) -> None:
        self._path = path
        self._is_view = is_view
        self._sql_errors_are_damage = sql_errors_are_damage

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and (explanation := self._explain(error)) is not None:
            raise explanation from error

    def _explain(self, error: BaseException) -> JournalError | None:
        path = self._path
        if isinstance(error, FileReplaced) and self._is_view:
            return Unavailable(
                f"The view {path} was deleted or replaced while in use. It is built again when it "
                "is next opened."
            )
        if isinstance(error, FileReplaced):
            return Unavailable(
                f"{path}, or its -wal or -shm file, was deleted, moved or replaced while in use, "
                "as by `git clean -x`: stop every process that uses it, put back what was removed, "
                "and start them again. Keep the journal where tools do not delete it."
            )
        if not isinstance(error, _FAILURES):
            return None
        code = _code(error)
        if code == sqlite3.SQLITE_BUSY:
            remedy = f"a process has held its lock for {LOCK_WAIT_S} s; end or wake that process"
        elif code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            remedy = "the disk is full or failing; free some space and run the command again"
        elif code in (None, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            remedy = "give --journal a folder that you may write to, on a disk with free space"
        elif code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or (
            self._sql_errors_are_damage and not isinstance(error, sqlite3.ProgrammingError)
        ):
            remedy = _REBUILD if self._is_view else "restore it from a backup"
            return Damaged(f"{path} is damaged ({error}): {remedy}.")
        else:
            return None
        return Unavailable(f"Cannot use {path} ({error}): {remedy}.")


def _code(error: Exception) -> int | None:
    """SQLite's primary result code; None for an error of the system."""
    if isinstance(error, LockTimeout):
        return sqlite3.SQLITE_BUSY
    return None if isinstance(error, OSError) else getattr(error, "sqlite_errorcode", 0) & 0xFF


def _switch_to_wal(db: sqlite3.Connection) -> bool:
    """The switch ignores the busy time-out when two processes create the file at once."""
    try:
        db.execute("PRAGMA journal_mode=WAL")
    except sqlite3.OperationalError as error:
        if _code(error) != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


def _save_deleted_log(db: sqlite3.Connection, held: DatabaseLocks) -> None:
    """A deleted log can still be read through our descriptor, so its commits need not be lost."""
    with suppress(sqlite3.Error, OSError, LockTimeout):
        if not held.files_are_in_place() and held.log_can_be_saved():
            held.lock_for_writing(RELEASE_WAIT_S)
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


# A fork in the middle of a call to SQLite would leave the child with SQLite's mutexes locked and a
# transaction half done. So a fork first takes the turn of every connection.

_databases: WeakSet[Database] = WeakSet()
_registry_lock = threading.RLock()
_paused: list[Database] = []
_pid = os.getpid()


def _pause_all() -> None:
    _notice_fork()
    _registry_lock.acquire()
    deadline = time.monotonic() + TRANSACTIONS_WAIT_S
    # Views come first, as a transaction on a view may need the journal before it can end.
    for database in sorted(_databases, key=lambda each: not each.is_view):
        # The journal's commits are short, so they get a moment even if a view used up the time.
        if database._turn.acquire(timeout=max(RELEASE_WAIT_S, deadline - time.monotonic())):
            _paused.append(database)


def _resume_all() -> None:
    while _paused:
        _paused.pop()._turn.release()
    _registry_lock.release()


def _notice_fork() -> None:
    """Also called before each use, as a server written in C may fork without telling Python."""
    global _pid, _registry_lock
    if _pid != os.getpid():
        _pid = os.getpid()
        _registry_lock = threading.RLock()
        for database in list(_databases):
            database._drop_inherited()
        _paused.clear()
        locks.close_inherited()


@atexit.register
def _close_all() -> None:
    _pause_all()
    for database in _paused:
        database.close()
    _resume_all()


if os.name == "posix":
    os.register_at_fork(before=_pause_all, after_in_parent=_resume_all, after_in_child=_notice_fork)
