"""The loop detector: a fold of a run's events that notices when its steps bring nothing new.

Each step has one of four kinds:

- `new_result`: its result has not been seen lately.
- `new_call`: a new call that succeeded, with a familiar result.
- `no_progress`: a new call with a familiar failure, or a tool that only takes notes.
- `retry`: a call like an earlier one, with the same result.

The rules in `_judge` count retries; `docs/stuck.md` explains and scores them.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from typing import Any, Literal

from agent_journal.replay import decisions
from agent_journal.replay.calls import UNDO_PREFIX, Call
from agent_journal.replay.detect.fingerprints import Fingerprint
from agent_journal.replay.state import RunState
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.events import (
    Event,
    Heartbeat,
    MessageAdded,
    Note,
    QuestionAsked,
    SignalApplied,
    ToolResult,
)
from agent_journal.schemas.signals import Alarm, Command
from agent_journal.schemas.vocabulary import EXEMPT, IGNORE_REPETITION

WINDOW = 20
WINDOW_MAX = 1000
COUNT = 4
KINDS = ("repeat", "cycle", "near_duplicate", "errors", "futile", "revert")

POLL_GAP_S = 1.0
# Without a declaration, a gap must be too long to be the model's own delay.
UNDECLARED_POLL_GAP_S = 10.0
RAPID_POLLS_MAX = 50

_ONLY_WORDS = ("think", "thought", "reflect")
"""Tools that have no effect and return no information."""

DRIFT_HIGH = 0.7
_DRIFT_OF_FAILURE = 0.1
_DRIFT_OF_FIRST_RETRY = 0.15
_DRIFT_OF_RETRY = 0.3
_DRIFT_KEPT_BY_PROGRESS = 0.5


@dataclass(frozen=True, slots=True)
class Detection:
    """The agent is stuck. While it stays so, the finding recurs as a `relapse`."""

    alarm: Alarm
    relapse: bool


@dataclass(eq=False, slots=True)
class _RetryGroup:
    """What a step and all its retries share."""

    flagged: bool = False
    allowed: bool = False


@dataclass(eq=False, slots=True)
class _Classified:
    step: Fingerprint
    kind: Literal["new_result", "new_call", "no_progress", "retry"]
    group: _RetryGroup
    is_exact_repeat: bool = False


@dataclass(eq=False)
class Detector:
    """It remembers the last `window` steps, and reports `count` tries that bring nothing new."""

    window: int = WINDOW
    count: int = COUNT
    drift: float = field(default=0.0, init=False)
    """From 0 to 1. Retries and failures raise it, and progress halves it."""

    def __post_init__(self) -> None:
        if not 2 <= self.count <= self.window <= WINDOW_MAX:
            raise UsageError(
                f"A count of {self.count} in a window of {self.window} cannot be watched for: "
                f"keep 2 <= count <= window <= {WINDOW_MAX}."
            )
        self.exempt: list[str] = []
        self._recent: deque[_Classified] = deque(maxlen=self.window)
        self._counted_from = 0
        """Steps up to this seq are remembered, but count toward no further finding."""
        self._marker: str | None = None
        self._stepped_at: datetime | None = None
        self._rapid_polls = 0
        self._asked_person = False
        self._in_episode = False
        """There has been no progress since the last finding."""

    def feed(self, event: Event, state: RunState) -> Detection | None:
        """Process the next event. `state` is the state after it, or any later state."""
        match event:
            case ToolResult() if event.status != "skipped":
                call = state.calls_by_id.get(event.call or "")
                if call and call.tool not in self.exempt and not call.id.startswith(UNDO_PREFIX):
                    return self._take(call, event)
            case Heartbeat(marker=marker) if marker != self._marker:
                self._marker = marker
                self._restart_count(event.seq + 1, self.drift * _DRIFT_KEPT_BY_PROGRESS)
            case MessageAdded(role="user", source="user" | "operator", joined=False, thread=None):
                self._restart_count(event.seq, 0.0)
            case QuestionAsked(kind="stuck"):
                self._asked_person = True
            case SignalApplied(command=command) if command:
                self._apply_command(command, event.seq)
            case Note(data=list() as tools) if event.reserved_name == EXEMPT:
                self.exempt = tools
        return None

    def _restart_count(self, seq: int, drift: float) -> None:
        self._counted_from = seq
        self.drift = drift
        self._rapid_polls = 0

    def _apply_command(self, command: Command, seq: int) -> None:
        action = command.action
        if action == "resume" and command.value == IGNORE_REPETITION:
            for seen in self._recent:
                seen.group.allowed |= seen.group.flagged
        is_answer = self._asked_person and action in ("resume", "message", "reset")
        if is_answer:  # if it goes on, the person must be told again
            self._in_episode = False
            for seen in self._recent:
                seen.group.flagged = False
        if is_answer or action in ("message", "reset"):
            self._asked_person = False
            self._restart_count(seq, 0.0 if action != "reset" else self.drift)

    def _take(self, call: Call, result: ToolResult) -> Detection | None:
        seen = self._classify(Fingerprint.of(call, result))
        gap_s = (result.time - (self._stepped_at or result.time)).total_seconds()
        self._stepped_at = result.time
        if seen.kind != "retry":
            self._rapid_polls = 0
        elif seen.group.allowed or self._is_waiting(seen.step, call, gap_s):
            self._counted_from = result.seq
        previous = self._recent[-1].step if self._recent else None
        self._recent.append(seen)
        if result.seq <= self._counted_from:
            return None
        self._move_drift(seen, previous)
        if seen.kind != "retry" and not seen.step.failed and seen.step.edited is None:
            return None
        verdict = self._judge([each for each in self._recent if each.step.seq > self._counted_from])
        return verdict and self._finding(*verdict)

    def _classify(self, step: Fingerprint) -> _Classified:
        """Classify the step by comparing it with earlier ones."""
        alike = [each for each in reversed(self._recent) if each.step.result == step.result]
        matches = (each for each in alike if step.retries(each.step, each.is_exact_repeat))
        failures = takewhile(lambda each: each.step.failed, reversed(self._recent))
        original = next(matches, None) or next(
            (e for e in failures if step.fails_like(e.step)), None
        )
        if original is not None:
            return _Classified(
                step, "retry", original.group, is_exact_repeat=original.step.call == step.call
            )
        if alike and (step.failed or step.tool in _ONLY_WORDS):
            return _Classified(step, "no_progress", _RetryGroup())
        return _Classified(step, "new_call" if alike else "new_result", _RetryGroup())

    def _is_waiting(self, step: Fingerprint, call: Call, gap_s: float) -> bool:
        """Whether a retry is a poll, and one of not too many that were made with no pause."""
        declared = call.attempt is not None and call.attempt.intent.polls
        if not declared and step.failed:
            return False
        if not (declared or step.sleeps):
            return step.pending and gap_s >= UNDECLARED_POLL_GAP_S
        self._rapid_polls = 0 if gap_s >= POLL_GAP_S else self._rapid_polls + 1
        return self._rapid_polls <= RAPID_POLLS_MAX

    def _move_drift(self, seen: _Classified, previous: Fingerprint | None) -> None:
        if seen.kind == "retry":
            tries = sum(each.group is seen.group for each in self._since_new_result())
            rise = _DRIFT_OF_RETRY if tries > 2 else _DRIFT_OF_FIRST_RETRY
            self.drift = min(1.0, self.drift + rise)
        elif seen.step.failed and not (previous and seen.step.moves_on_from(previous)):
            self.drift = min(1.0, self.drift + _DRIFT_OF_FAILURE)
        elif seen.kind != "no_progress":
            self.drift *= _DRIFT_KEPT_BY_PROGRESS
            self._in_episode = False

    def _since_new_result(self) -> list[_Classified]:
        """The latest step with a new result, and those after it."""
        recent = list(self._recent)
        return recent[-len(_last(recent, ("retry", "no_progress", "new_call"))) - 1 :]

    def _judge(self, counted: list[_Classified]) -> tuple[str, list[_Classified]] | None:
        """The kind of loop that the latest step completes, and the steps that show it."""
        count = self.count
        latest = counted[-1]
        step = latest.step
        tries = [each for each in counted if each.group is latest.group]
        idle = _last(counted, ("retry", "no_progress"))
        if len(tries) >= count - 1 and len(idle) >= count and (period := _period(counted)):
            return "cycle", counted[-max(2 * period, len(idle) + period) :]
        if len(since_work := [e for e in counted[-len(idle) - 1 :] if e in tries]) >= count:
            return _kind_of(since_work), since_work
        if len(tries) >= count - 1 and sum(each.kind == "retry" for each in idle) > count:
            return "repeat", idle
        if step.failed and (shown := self._same_failures(counted, tries)):
            return _kind_of(shown), shown
        if step.failed and len(failures := _failures_in_a_row(counted)) >= 2 * count:
            return "errors", failures
        checks = [each for each in tries if each.step.call == step.call]
        if step.tells_of_failure and len(checks) >= count + 2:
            return "futile", checks
        if step.edited is not None:
            edits = [each for each in counted if each.step.edited == step.edited][-max(count, 4) :]
            if len(edits) >= max(count, 4) and _alternate([each.step.call for each in edits]):
                return "revert", edits
        return None

    def _same_failures(
        self, counted: list[_Classified], tries: list[_Classified]
    ) -> list[_Classified] | None:
        """The tries that show one failure coming back, whatever else the agent does."""
        successes = [each for each in counted if not each.step.failed]
        if len(unbroken := _after(tries, successes)) >= self.count:
            return unbroken
        # One check that fails again after each edit is for the rule on futile changes.
        since_new_result = _after(tries, [each for each in successes if each.kind == "new_result"])
        if _distinct_calls(since_new_result) >= self.count:
            return since_new_result
        since_tool_worked = _after(
            tries, [e for e in successes if e.step.tool == tries[-1].step.tool]
        )
        return (
            since_tool_worked
            if len(since_tool_worked) > self.count and _distinct_calls(since_tool_worked) > 1
            else None
        )

    def _finding(self, kind: str, shown: list[_Classified]) -> Detection:
        steps = [each.step for each in shown]
        relapse = self._in_episode or any(each.group.flagged for each in shown)
        self._in_episode = True
        self.drift = max(self.drift, DRIFT_HIGH)
        for each in shown:
            each.group.flagged = True
        self._counted_from = steps[-1].seq
        facts: dict[str, Any] = {
            "tools": list(dict.fromkeys(step.tool for step in steps)),
            "drift": round(self.drift, 2),
        }
        if kind == "cycle":
            facts["period"] = _period(shown)
        summary = _summary(kind, steps, facts.get("period") or 0)
        alarm = decisions.alarm(kind, steps[-1].seq, summary, [step.seq for step in steps])
        return Detection(alarm.model_copy(update={"evidence": alarm.evidence | facts}), relapse)


def _last(steps: list[_Classified], kinds: Iterable[str]) -> list[_Classified]:
    """The unbroken run of steps of these kinds with which `steps` ends."""
    return list(takewhile(lambda each: each.kind in kinds, reversed(steps)))[::-1]


def _after(steps: list[_Classified], others: list[_Classified]) -> list[_Classified]:
    """Those of `steps` that came after all the `others`."""
    return [each for each in steps if not others or each.step.seq > others[-1].step.seq]


def _distinct_calls(steps: list[_Classified]) -> int:
    return len({each.step.call for each in steps})


def _period(steps: list[_Classified]) -> int | None:
    """The length of the round of different steps that has just been gone through twice."""
    marks = [(each.step.call, each.step.result) for each in steps]
    for period in range(2, len(marks) // 2 + 1):
        if marks[-period:] == marks[-2 * period : -period] and len(set(marks[-period:])) > 1:
            return period
    return None


def _failures_in_a_row(steps: list[_Classified]) -> list[_Classified]:
    """One for each turn, back to the last success or the last change in a failure's figures."""
    by_turn: dict[int, _Classified] = {}
    for each in reversed(steps):
        later = next(reversed(by_turn.values()), each).step
        if later.moves_on_from(each.step) or not each.step.failed:
            break
        by_turn.setdefault(each.step.turn, each)
    return list(by_turn.values())[::-1]


def _alternate(calls: list[int]) -> bool:
    return calls[0] != calls[1] and calls[2:] == calls[:-2]


def _kind_of(tries: list[_Classified]) -> str:
    if _distinct_calls(tries) == 1:
        return "repeat"
    return "errors" if tries[-1].step.failed else "near_duplicate"


def _summary(kind: str, steps: list[Fingerprint], period: int) -> str:
    last = steps[-1]
    times = len(steps)
    match kind:
        case "cycle":
            tools = " > ".join(step.tool for step in steps[:period])
            return f"It goes round a cycle of period {period} ({tools}) with the same results."
        case "repeat" if len({step.call for step in steps}) == 1:
            ending = "failure" if last.failed else "result"
            return f"It called {last.label} {times} times and got the same {ending} each time."
        case "repeat":
            return f"Its last {times} calls only redid earlier ones, the latest {last.label}."
        case "near_duplicate":
            return f"It got one result from {times} nearly equal calls, the latest {last.label}."
        case "errors":
            return f"It failed {times} times without getting further, the latest at {last.label}."
        case "futile":
            return f"Its changes make no difference: {last.label} failed alike {times} times."
        case _:
            return f"It keeps undoing and redoing one edit, {times} times so far: {last.label}."
