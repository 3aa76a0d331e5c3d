"""Detects three kinds of run that make no progress: silent, slow and stalled."""

from dataclasses import dataclass, field

from agent_journal.replay.decisions import alarm
from agent_journal.replay.run import Run
from agent_journal.schemas.events import (
    Event,
    Heartbeat,
    Note,
    SignalApplied,
    ToolIntent,
    ToolResult,
)
from agent_journal.schemas.limits import truncate
from agent_journal.schemas.signals import Alarm
from agent_journal.schemas.vocabulary import IGNORE_REPETITION, REMEDY

SILENT = "silent"
STALLED = "stalled"
MARKER_CHARS_MAX = 100


@dataclass(eq=False)
class Liveness:
    """A fold of one run's events. Its times are the broker's."""

    slow_s: float
    stalled_steps: int
    _marker: str | None = None
    _marked_seq: int = 0
    _steps_since_mark: int = 0
    _steps_until_alarm: int | None = None
    """None once a stall has been reported, until something is done about it."""
    _is_stall_ignored: bool = False
    _moved: tuple[int, int] = (0, 0)
    """The seq and time of the last sign of work."""
    _intents_ms: dict[str, int] = field(default_factory=dict)
    _marked_ms: int = 0
    _polling: set[str] = field(default_factory=set)
    """The tools whose calls are waiting, and not steps."""

    def feed(self, event: Event, time_ms: int) -> Alarm | None:
        """Take the next event. Returns an alarm if the run has stalled, or still is."""
        if isinstance(event, Heartbeat):
            if event.marker != self._marker:
                self._marker = event.marker
                self._marked_seq = event.seq
                self._marked_ms = time_ms
                self._steps_since_mark = 0
                self._steps_until_alarm = self.stalled_steps
                self._is_stall_ignored = False
        elif not isinstance(event, SignalApplied):
            self._moved = (event.seq, time_ms)
        elif event.command and event.command.action == "resume":
            self._is_stall_ignored |= event.command.value == IGNORE_REPETITION
        if self._steps_until_alarm is None and _is_response(event):
            self._steps_until_alarm = self.stalled_steps
        if isinstance(event, ToolIntent):
            self._intents_ms[event.call] = time_ms
            if event.polls:
                self._polling.add(event.tool)
        if not isinstance(event, ToolResult):
            return None
        self._intents_ms.pop(event.call or "", None)
        if event.tool in self._polling:
            return None
        self._steps_since_mark += 1
        # A run that has never set a marker cannot stall.
        if self._marker is None or self._steps_until_alarm is None or self._is_stall_ignored:
            return None
        self._steps_until_alarm -= 1
        if self._steps_until_alarm > 0:
            return None
        self._steps_until_alarm = None
        summary = (
            f"It has made {self._steps_since_mark} calls, and its progress marker is still at "
            f"{truncate(self._marker, MARKER_CHARS_MAX)!r}."
        )
        return alarm(STALLED, event.seq, summary, [self._marked_seq])

    def check(self, run: Run, now_ms: int) -> Alarm | None:
        """An alarm if the run's owner is silent, or alive but slow."""
        if (owner := run.log.owner) is None:
            return None
        if run.is_silent(now_ms):
            quiet_ms = now_ms - run.log.heard_ms
            summary = (
                f"No heartbeat for {quiet_ms / 1000:,.0f} s from process {owner.pid} on "
                f"{owner.host}, so the run needs a worker."
            )
            return alarm(SILENT, run.log.seq, summary)
        oldest_ms = min([self._moved[1], *self._intents_ms.values()])
        if run.log.heard_ms - oldest_ms < 1000 * self.slow_s:
            return None  # the usual case: nothing in it is that old
        running = (call for call in run.state.open_calls.values() if call.status == "running")
        waits = [
            (call.attempt.intent.seq, self._intents_ms[call.id], f"call {call.id} ({call.tool})")
            for call in running
            if call.attempt and call.id in self._intents_ms
        ]
        seq, began_ms, what = min(waits, default=(*self._moved, "one step"))
        # Only a heartbeat from that late shows that it was alive, and not just dead for a while.
        if run.log.heard_ms - max(began_ms, self._marked_ms) < 1000 * self.slow_s:
            return None
        summary = f"It is alive, but has been in {what} for {(now_ms - began_ms) / 1000:,.0f} s."
        return alarm("slow", seq, summary)


def _is_response(event: Event) -> bool:
    """Whether the run's recovery, or a person, is doing something about an alarm."""
    if isinstance(event, SignalApplied) and event.command:
        return event.command.action in ("resume", "message", "reset")
    return isinstance(event, Note) and event.reserved_name == REMEDY
