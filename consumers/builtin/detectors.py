"""The `loops` and `watchdog` consumers, which raise alarms for runs that are stuck."""

import sqlite3
from dataclasses import dataclass

from agent_journal.consumers.consumer import (
    ConfigurableConsumer,
    Context,
    Fleet,
    owns,
    run_of,
    store_of,
)
from agent_journal.replay.detect.liveness import Liveness
from agent_journal.replay.detect.loops import COUNT, WINDOW, Detector
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.events import Event
from agent_journal.schemas.signals import Alarm
from agent_journal.store import signals

CHILDREN_READ_MAX = 16

_WATCHDOG_TABLES = """
CREATE TABLE IF NOT EXISTS deadlines (run_id TEXT PRIMARY KEY, due_s REAL NOT NULL);
CREATE INDEX IF NOT EXISTS deadlines_by_time ON deadlines (due_s);
"""


@dataclass
class Loops(ConfigurableConsumer):
    """Raises an alarm when COUNT attempts within the last WINDOW calls give no new result."""

    window: int = WINDOW
    count: int = COUNT
    _uses_summaries = True
    _is_idempotent = True

    def __post_init__(self) -> None:
        super().__post_init__()
        Detector(self.window, self.count)  # rejects bad settings before any run is read

    def setup(self, db: sqlite3.Connection) -> None:
        super().setup(db)
        db.execute("CREATE TABLE IF NOT EXISTS drift (run_id TEXT PRIMARY KEY, level REAL)")

    def handle(self, event: Event, ctx: Context) -> None:
        finding = self._detector(ctx).feed(event, ctx.state)
        # Events that a fork copied have already raised their alarms in the parent.
        if finding and not finding.relapse and event.seq > ctx.state.forked_at:
            signals.raise_alarm(store_of(ctx), run_of(ctx), finding.alarm)

    def recall(self, event: Event, ctx: Context) -> None:
        self._detector(ctx).feed(event, ctx.state)

    def caught_up(self, ctx: Context) -> None:
        ctx.db.execute(
            "REPLACE INTO drift VALUES (?, ?)", (ctx.state.run_id, self._detector(ctx).drift)
        )

    def _detector(self, ctx: Context) -> Detector:
        if "detector" not in ctx.memory:
            ctx.memory["detector"] = Detector(self.window, self.count)
        return ctx.memory["detector"]


def drift_of(db: sqlite3.Connection, run_id: str) -> float | None:
    row = db.execute("SELECT level FROM drift WHERE run_id = ?", (run_id,)).fetchone()
    return row and row[0]


@dataclass
class Watchdog(ConfigurableConsumer):
    """Raises alarms for runs that are silent, slow or stalled, and expires overdue approvals.

    Silent: no heartbeat for the run's lease. Slow: alive, but inside one call for SLOW. Stalled:
    STALLED-STEPS calls with no change of the progress marker.
    """

    slow_s: float = 300.0
    stalled_steps: int = 50
    _uses_summaries = True
    _is_idempotent = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slow_s <= 0 or self.stalled_steps < 1:
            raise UsageError("The watchdog's --slow and --stalled-steps must be above 0.")

    def setup(self, db: sqlite3.Connection) -> None:
        super().setup(db)
        db.executescript(_WATCHDOG_TABLES)

    def handle(self, event: Event, ctx: Context) -> None:
        stalled = self._liveness(ctx).feed(event, run_of(ctx).log.heard_ms)
        if stalled and event.seq > ctx.state.forked_at:
            _raise_once(stalled, ctx)

    def recall(self, event: Event, ctx: Context) -> None:
        self._liveness(ctx).feed(event, run_of(ctx).log.heard_ms)

    def caught_up(self, ctx: Context) -> None:
        """A paused run is not followed, so its next deadline is stored."""
        run = run_of(ctx)
        unanswered = run.unanswered_questions
        if deadlines := [asked.expires.timestamp() for asked in unanswered if asked.expires]:
            ctx.db.execute("REPLACE INTO deadlines VALUES (?, ?)", (run.id, min(deadlines)))
        else:
            ctx.db.execute("DELETE FROM deadlines WHERE run_id = ?", (run.id,))

    def tick(self, fleet: Fleet) -> None:
        store = store_of(fleet)
        now_ms = store.streams.now_ms()
        for ctx in fleet.awake:
            found = self._liveness(ctx).check(run_of(ctx), now_ms)
            if found and found.kind == "slow" and self._has_active_child(ctx, found, now_ms):
                continue
            if found and (found.kind != "silent" or _is_read_to_its_end(ctx)):
                _raise_once(found, ctx)
        due = fleet.db.execute("SELECT run_id FROM deadlines WHERE due_s <= ?", (now_ms / 1000,))
        for run_id in [run_id for (run_id,) in due if owns(fleet, run_id)]:
            run = store.read_summary(run_id)
            if signals.expire_questions(store, run):
                signals.wake_parents(store, run)
            fleet.db.execute("DELETE FROM deadlines WHERE run_id = ?", (run_id,))

    def _has_active_child(self, ctx: Context, slow: Alarm, now_ms: int) -> bool:
        """A run that waits for a child is not slow. If the child is, it gets its own alarm."""
        since_ms = now_ms - 1000 * self.slow_s
        # The children are read once per `slow_s`, and no more after the alarm.
        if ctx.memory.get("raised") != slow.id and ctx.memory.get("child_ms", 0) < since_ms:
            children = map(store_of(ctx).read_summary, ctx.state.children[-CHILDREN_READ_MAX:])
            heard = (now_ms if child.log.owner else child.log.heard_ms for child in children)
            ctx.memory["child_ms"] = max(heard, default=0)
        return ctx.memory.get("child_ms", 0) >= since_ms

    def _liveness(self, ctx: Context) -> Liveness:
        if "liveness" not in ctx.memory:
            ctx.memory["liveness"] = Liveness(self.slow_s, self.stalled_steps)
        return ctx.memory["liveness"]


def _is_read_to_its_end(ctx: Context) -> bool:
    """A watchdog that lags must not mistake its own delay for the run's silence."""
    if ctx.memory.get("raised") == f"silent-{run_of(ctx).log.seq}":
        return False
    return not any(store_of(ctx).records(ctx.state.run_id, run_of(ctx).log.next_offset))


def _raise_once(alarm: Alarm, ctx: Context) -> None:
    if ctx.memory.get("raised") != alarm.id:
        signals.raise_alarm(store_of(ctx), run_of(ctx), alarm)
        ctx.memory["raised"] = alarm.id
