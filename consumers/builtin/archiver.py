"""The `archiver` consumer: it archives finished runs, and can erase them once they are old."""

import json
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from agent_journal.consumers.consumer import ConsumerWithJob, Context, erase_from_views, run_of
from agent_journal.consumers.view import View, rewind
from agent_journal.schemas.entries import CatalogEntry
from agent_journal.schemas.errors import JournalError, Unavailable, UsageError
from agent_journal.store import retention, topics
from agent_journal.store.business_keys import KeyArbiter
from agent_journal.store.store import Store

RUNS_PER_BATCH_MAX = 200
RUNS_AT_ONCE = 16
RETRY_S = 60.0
STRAYS_EVERY_S = 60.0
# Erasing searches the archive, so it is done ten times in a retention period, and at least daily.
ERASINGS_PER_PERIOD = 10
ERASE_EVERY_S_MAX = 86400.0

_TABLES = """
CREATE TABLE IF NOT EXISTS settled (run_id TEXT PRIMARY KEY, finished_ms INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS settled_by_time ON settled (finished_ms);
-- Runs whose erasing has begun. The column is not `run_id`, so that `forget` leaves the rows.
CREATE TABLE IF NOT EXISTS erasing (id TEXT PRIMARY KEY);
"""
# It exists only while there is a retention period, and then lists archived runs too.
_RETAINED = """
CREATE TABLE retained (
    run_id TEXT PRIMARY KEY, finished_ms INTEGER NOT NULL, labels TEXT NOT NULL, child_of TEXT);
CREATE INDEX retained_by_time ON retained (finished_ms);
"""

_log = logging.getLogger("agent_journal")


class Archiver(ConsumerWithJob):
    """Moves each finished run into the archive, once the grace period has passed.

    With RETAIN, it erases the runs that finished longer ago than that, and keeps their business
    keys. With RETAIN-LABEL, such as env=test, it erases only the runs with that label.
    """

    skips = ("archived",)
    grace_s_min = 10.0  # a writer checks the catalog when it has not written for half this long
    _uses_summaries = True
    _is_idempotent = True

    def __init__(
        self, grace_s: float = 3600, retain_s: float | None = None, retain_label: str | None = None
    ) -> None:
        if not grace_s >= self.grace_s_min:
            raise UsageError(
                f"The archiver's grace must be at least {self.grace_s_min:g} s, so that a frozen "
                "worker notices when its run has been archived."
            )
        self._retain_s = retain_s
        self._label = _parse_label(retain_label, retain_s)
        if retain_s is not None:
            if not retain_s >= self.grace_s_min:
                raise UsageError(f"--retain must be at least {self.grace_s_min:g} s, such as 90d.")
            vars(self)["skips"] = ()  # the age and the labels of archived runs are needed too
            grace_s = min(grace_s, retain_s)
        self._grace_ms = grace_s * 1000
        self._arbiter_for = cache(_prepare_archiving)
        self._retry_at: dict[str, float] = {}
        self._strays_due = 0.0
        self._erasing_due = 0.0

    def setup(self, db: sqlite3.Connection) -> None:
        db.executescript(_TABLES)
        if self._retain_s is None:
            db.execute("DROP TABLE IF EXISTS retained")
        elif not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'retained'").fetchall():
            db.executescript(_RETAINED)
            rewind(db)

    def caught_up(self, ctx: Context) -> None:
        run = run_of(ctx)
        if not retention.is_settled(run):
            return
        ctx.db.execute(
            """REPLACE INTO settled SELECT run_id, ? FROM _positions
            WHERE run_id = ? AND listed != 'archived'""",
            (run.log.heard_ms, run.id),
        )
        if self._retain_s is not None:
            parent = run.state.parent
            child_of = parent.run_id if parent and parent.relation == "child" else None
            row = (run.id, run.log.heard_ms, json.dumps(run.state.labels), child_of)
            ctx.db.execute("REPLACE INTO retained VALUES (?, ?, ?, ?)", row)

    def job(self, view: View, store: Store, owns: Callable[[str], bool]) -> bool:
        self._delete_strays(store)
        if self._archive_due(view, store, owns):
            return True
        if self._retain_s is not None and time.monotonic() >= self._erasing_due:
            expired = self._expired(view, store, owns, self._retain_s)
            longest_wait_s = ERASE_EVERY_S_MAX if expired else RETRY_S
            wait_s = min(longest_wait_s, self._retain_s / ERASINGS_PER_PERIOD)
            self._erasing_due = time.monotonic() + wait_s
            with view.writing() as db:
                db.executemany("REPLACE INTO erasing VALUES (?)", [(run,) for run in expired])
        _erase(view, store)
        return False

    def _archive_due(self, view: View, store: Store, owns: Callable[[str], bool]) -> bool:
        """Archive one batch. Returns whether more runs may be due."""
        rows = view.rows(
            "SELECT run_id FROM settled WHERE finished_ms <= ? ORDER BY finished_ms",
            store.streams.now_ms() - self._grace_ms,
        )
        now = time.monotonic()
        due = [run for (run,) in rows if owns(run) and self._retry_at.get(run, 0) <= now]
        if not (due := due[:RUNS_PER_BATCH_MAX]):
            return False
        arbiter = self._arbiter_for(store)
        with ThreadPoolExecutor(RUNS_AT_ONCE, "archiver") as pool:
            moved = list(pool.map(lambda run_id: _archive(store, arbiter, run_id), due))
        with view.writing() as db:
            for run_id, is_archived in zip(due, moved, strict=True):
                if is_archived:
                    self._retry_at.pop(run_id, None)
                    db.execute("DELETE FROM settled WHERE run_id = ?", (run_id,))
                else:
                    self._retry_at[run_id] = time.monotonic() + RETRY_S
        return len(due) == RUNS_PER_BATCH_MAX

    def _expired(
        self, view: View, store: Store, owns: Callable[[str], bool], retain_s: float
    ) -> list[str]:
        """Only archived runs are erased, because archiving has recorded their business keys."""
        key, value = self._label
        rows = view.rows(
            """SELECT run_id, child_of FROM retained WHERE finished_ms <= ? AND (
                ? IS NULL OR EXISTS (SELECT 1 FROM json_each(labels) WHERE key = ? AND value = ?)
            )""",
            store.streams.now_ms() - retain_s * 1000,
            *(key, key, value),
        )
        if not (rows := [(run_id, parent) for run_id, parent in rows if owns(run_id)]):
            return []
        store.catalog.refresh(run_id for run_id, _ in rows)
        return [
            run_id
            for run_id, parent in rows
            if store.catalog.state(run_id, fresh=False) == "archived"
            and not (parent and retention.has_unfinished_ancestor(store, parent))
        ]

    def _delete_strays(self, store: Store) -> None:
        if time.monotonic() >= self._strays_due:
            self._strays_due = time.monotonic() + STRAYS_EVERY_S
            for run_id in retention.stray_runs(store):
                store.streams.delete(topics.of_run(run_id).topic)


def _parse_label(text: str | None, retain_s: float | None) -> tuple[str | None, str | None]:
    if text is None:
        return None, None
    key, has_value, value = text.partition("=")
    if not (key and has_value):
        raise UsageError(f"Write --retain-label as KEY=VALUE, not {text!r}.")
    if retain_s is None:
        raise UsageError("--retain-label needs --retain, such as --retain 90d.")
    return key, value


def _prepare_archiving(store: Store) -> KeyArbiter:
    store.prepare()
    store.archive.prepare()
    return KeyArbiter(store)


def _archive(store: Store, arbiter: KeyArbiter, run_id: str) -> bool:
    try:
        return retention.archive(store, arbiter, run_id)
    except Unavailable:
        raise
    except JournalError as error:
        _log.error("Run %s could not be archived, and will be retried. %s", run_id, error)
        return False


def _erase(view: View, store: Store) -> None:
    """Erase the runs in the table `erasing`. After a crash it is simply repeated."""
    if not (run_ids := [run_id for (run_id,) in view.rows("SELECT id FROM erasing")]):
        return
    store.prepare()
    for run_id in set(run_ids) - store.catalog.deleted(run_ids):
        store.catalog.add(CatalogEntry(run_id=run_id, state="deleted"))
    retention.purge(store, run_ids, lambda _done, _total: None)
    erase_from_views(store, run_ids)
    with view.writing() as db:
        db.executemany("DELETE FROM erasing WHERE id = ?", [(run_id,) for run_id in run_ids])
    _log.info("Erased %d run(s) that were past the retention period.", len(run_ids))
