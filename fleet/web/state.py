"""What all routes share: the journal, the consumers' views, and a cache of recently used runs."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from starlette.requests import Request

from agent_journal.consumers.builtin import built_in
from agent_journal.consumers.query.selection import ViewName
from agent_journal.consumers.view import View, view_path
from agent_journal.fleet.consumer_process import VIEWS, ConsumerProcess
from agent_journal.fleet.web.history import History
from agent_journal.producer import Journal
from agent_journal.producer.journal import store_of
from agent_journal.replay.run import Run
from agent_journal.schemas.base import check_run_id
from agent_journal.schemas.errors import NoSuchRun
from agent_journal.schemas.signals import Alarm
from agent_journal.store import topics
from agent_journal.store.store import Store
from agent_journal.store.topics import EntryReader
from agent_journal.streams.sqlite.connection import Database, DatabaseFile

# The memory that an event and its index use, on top of the size of its record.
EVENT_OVERHEAD_BYTES = 3500
# Cached events never change, so serving them only needs an occasional check that the run exists.
EXISTS_CHECK_EVERY_S = 1.0
# To fill the transcript, a read from a checkpoint starts this many events earlier for each entry.
EVENTS_READ_PER_ENTRY = 8


@dataclass(frozen=True)
class CacheSettings:
    runs_max: int = 64
    bytes_max: int = 1024**3
    slice_s: float = 0.2
    """A long run is loaded in time slices, so that the page can show its progress."""


@dataclass(eq=False)
class _CachedRun:
    history: History
    lock: threading.Lock = field(default_factory=threading.Lock)
    size_bytes: int = 0
    checked_at: float = float("-inf")


class RunCache:
    """A least-recently-used cache of run histories. The run in use stays, whatever its size."""

    def __init__(self, store: Store, settings: CacheSettings) -> None:
        self.settings = settings
        self._store = store
        self._runs: dict[str, _CachedRun] = {}
        self._lock = threading.Lock()

    @contextmanager
    def use(
        self, run_id: str, to: int | None = None, *, partial: bool = False
    ) -> Iterator[History]:
        """Lock a run's history, loaded at least up to the seq `to`, or by default to its end.

        With `partial=True`, loads for one time slice at most, so the history may be incomplete.
        """
        cached = self._touch(check_run_id(run_id))
        history = cached.history

        def has_enough() -> bool:
            return to is not None and to <= history.last_seq

        with cached.lock:
            if not has_enough():
                self._load_slice(run_id, cached)
            elif time.monotonic() - cached.checked_at > EXISTS_CHECK_EVERY_S:
                self._check_exists(run_id, cached)
            while history.is_partial and not (partial or has_enough()):
                self._load_slice(run_id, cached)
            yield history

    def _touch(self, run_id: str) -> _CachedRun:
        with self._lock:
            cached = self._runs.pop(run_id, None)
            self._runs[run_id] = cached or _CachedRun(History(Run(run_id, self._store.decoder)))
            return self._runs[run_id]

    def _check_exists(self, run_id: str, cached: _CachedRun) -> None:
        try:
            self._store.require(run_id)
        except NoSuchRun:
            with self._lock:
                self._runs.pop(run_id, None)
            raise
        cached.checked_at = time.monotonic()

    def _load_slice(self, run_id: str, cached: _CachedRun) -> None:
        self._check_exists(run_id, cached)
        history = cached.history
        deadline = None
        for record in self._store.records(run_id, history.run.log.next_offset):
            deadline = deadline or time.monotonic() + self.settings.slice_s
            history.feed(record)
            self._store.update_checkpoints(history.run)
            cached.size_bytes += len(record.value or b"") + EVENT_OVERHEAD_BYTES
            history.is_partial = time.monotonic() > deadline and history.run.exists
            if history.is_partial:
                break
        else:
            history.is_partial = False
        if not history.run.exists:
            raise self._store.no_such_run(run_id)
        with self._lock:
            while len(self._runs) > 1 and self._is_too_full():
                del self._runs[next(each for each in self._runs if each != run_id)]

    def _is_too_full(self) -> bool:
        limits = self.settings
        return len(self._runs) > limits.runs_max or self._size_bytes() > limits.bytes_max

    def _size_bytes(self) -> int:
        return sum(cached.size_bytes for cached in self._runs.values())


def history_from_checkpoint(store: Store, run_id: str, seq: int, entries: int) -> History:
    """A run's history from a checkpoint up to `seq`. Raises `HistoryNeeded` if there is none."""
    start = seq - entries * EVENTS_READ_PER_ENTRY
    run, records = store.from_checkpoint(check_run_id(run_id), start)
    history = History(run)
    history.is_partial = True
    for record in records:
        history.feed(record)
        if history.last_seq > seq:  # not before, as signals after the last event are shown too
            break
    return history


class ServerState:
    """The objects that route handlers use. Safe to share between threads."""

    def __init__(self, journal: Journal, consumers: ConsumerProcess, cache: CacheSettings) -> None:
        self.journal = journal
        self.store = store_of(journal)
        self.consumers = consumers
        self.runs = RunCache(self.store, cache)
        self.closing = threading.Event()
        self._view_paths = {name: self._create_view(name) for name in VIEWS}
        self._alarm_reader = EntryReader(topics.ALARMS, Alarm, self.store.decoder)
        self._alarms: dict[tuple[str, str], Alarm] = {}
        self._alarms_lock = threading.Lock()

    @contextmanager
    def view(self, name: ViewName) -> Iterator[sqlite3.Connection]:
        """Open a consumer's view. Each caller gets its own connection, so none blocks another."""
        database = Database(DatabaseFile(self._view_paths[name]), is_view=True)
        with closing(database), database.reading() as db:
            yield db

    def alarms(self, *, refresh: bool = True) -> list[Alarm]:
        """All alarms, newest first. With `refresh=False`, only those already read."""
        with self._alarms_lock:
            for alarm in self._alarm_reader.read_new(self.store.streams) if refresh else ():
                self._alarms.setdefault((alarm.run_id, alarm.id), alarm)
            return list(reversed(self._alarms.values()))

    def _create_view(self, name: ViewName) -> Path:
        path = view_path(self.store, name)
        assert path is not None
        with closing(View(path)) as view, view.writing():
            built_in(name)().setup(view.db)
        return path


def state_of(request: Request) -> ServerState:
    return request.app.state.server
