"""Where a step is taken: in the program itself, or inside another step, such as a tool."""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count
from numbers import Real
from typing import Any

from agent_journal.producer.steps.waits import WaitRequest
from agent_journal.replay.waits import WaitName
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.values import escape_surrogates
from agent_journal.schemas.vocabulary import WaitKind

WAIT_YEARS_MAX = 100
_WAIT_S_MAX = WAIT_YEARS_MAX * 365 * 86400

_current: ContextVar["Scope | None"] = ContextVar("scope", default=None)


@dataclass(eq=False)
class Scope:
    """One execution of a program, or of a step's function. It counts the waits reached in it."""

    run_id: str
    step: str | None = None
    """The step whose function is running. None for the program itself."""
    may_wait: bool = True
    _positions: dict[WaitName, Iterator[int]] = field(default_factory=dict)
    _outer: "Scope | None" = field(default_factory=_current.get)

    @property
    def is_in_other_run(self) -> bool:
        """Whether the caller is inside a step of a run that has begun within this scope."""
        return _current.get() not in (self._outer, self.innermost())

    def innermost(self) -> "Scope":
        """The scope of the step of this run that the caller is inside, or else this one."""
        current = _current.get()
        return current if current is not None and current.run_id == self.run_id else self

    def __enter__(self) -> None:
        """Enter it once, in the context in which it was made."""
        _current.set(self)

    def __exit__(self, *_exception: object) -> None:
        _current.set(self._outer)

    def next_wait(
        self, kind: WaitKind, name: str, duration: Any = None, question: Any = None
    ) -> WaitRequest:
        """Check a wait's arguments, and give it its position."""
        if not self.may_wait:
            raise UsageError(
                f"Step {self.step} cannot sleep or wait, because it would then run again from its "
                'top: wait before it, or make it a tool with effect="read" or "idempotent".'
            )
        until = None if duration is None and kind != "sleep" else _checked_duration(duration)
        key = WaitName(kind, checked_wait_name(name), self.step)
        return WaitRequest(key, next(self._positions.setdefault(key, count())), until, question)


def enclosing_step(run_id: str) -> str | None:
    """The step of this run whose function the caller is inside."""
    current = _current.get()
    return current.step if current is not None and current.run_id == run_id else None


def checked_wait_name(name: str) -> str:
    """The name of a wait or of an event, as it is recorded."""
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f'{name!r} cannot name a wait or an event: use text such as "paid".')
    return escape_surrogates(name)


def _checked_duration(duration: Any) -> timedelta | datetime:
    if isinstance(duration, datetime):
        return duration.astimezone(UTC)  # one with no zone is local time, as elsewhere in Python
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    is_number = isinstance(seconds, Real | Decimal) and not isinstance(seconds, bool)
    if not is_number or math.isnan(seconds) or float(seconds) > _WAIT_S_MAX:
        raise UsageError(
            f"{duration!r} is not a valid duration: give seconds, a timedelta or a datetime, of at "
            f"most {WAIT_YEARS_MAX} years."
        )
    return timedelta(seconds=max(0.0, float(seconds)))
