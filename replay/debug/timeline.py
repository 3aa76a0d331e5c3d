"""Navigating a run: parsing a point in it, and the state at that point."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta

from agent_journal.replay.log import Damage
from agent_journal.replay.state import RunState
from agent_journal.schemas.errors import Damaged, UsageError
from agent_journal.schemas.events import Event

Point = int | datetime | time
"""A seq; if negative, that many events before the last; a moment; or a time of day."""

_NUMBER = re.compile(r"-?[0-9]{1,18}")
_CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}.*")


def parse_point(text: str) -> Point:
    text = text.strip()
    if _NUMBER.fullmatch(text):
        return int(text)
    with suppress(ValueError, OverflowError):
        if _CLOCK.fullmatch(text):
            return time.fromisoformat(text if text[2] == ":" else f"0{text}")
        return datetime.fromisoformat(text).astimezone()
    raise UsageError(
        f"{text[:40]!r} is not a point in a run: give a seq such as 40, a count back from the end "
        "such as -3, or a time such as 02:15 or 2026-03-01T02:15:30Z."
    )


class Timeline:
    """A run's events from seq 1, all in memory."""

    def __init__(self, run_id: str, events: Sequence[Event], damage: Sequence[Damage] = ()) -> None:
        self.run_id = run_id
        self.events = events
        self.damage = damage
        self._state = RunState(run_id)

    @property
    def last_seq(self) -> int:
        return len(self.events)

    def seq_at(self, point: Point | None) -> int:
        """The event that `point` names; with None, the last."""
        if point is None:
            return self.last_seq
        if not self.events:
            raise Damaged(f"Run {self.run_id} has lost its start: restore its topic.")
        if not isinstance(point, int):
            return self._seq_at_time(point)
        seq = self.last_seq + point if point < 0 else point
        if not 1 <= seq <= self.last_seq:
            raise UsageError(
                f"Run {self.run_id} has no event {point}: give a seq from 1 to {self.last_seq}."
            )
        return seq

    def state_at(self, seq: int) -> RunState:
        """The state after that event. It is valid until the next call, which may change it."""
        if seq < self._state.seq:
            self._state = RunState(self.run_id)
        for event in self.events[self._state.seq : seq]:
            self._state.apply(event)
        self._state.damage = [d for d in self.damage if d.after_seq < seq or seq == self.last_seq]
        return self._state

    def find(self, wanted: Callable[[Event], object], seq: int, back: bool = False) -> int | None:
        """The nearest wanted event after `seq`, or before it."""
        seqs = range(seq - 1, 0, -1) if back else range(seq + 1, self.last_seq + 1)
        return next((each for each in seqs if wanted(self.events[each - 1])), None)

    def _seq_at_time(self, point: datetime | time) -> int:
        moment = _end_of_second(point if isinstance(point, datetime) else self._dated(point))
        later = self.find(lambda event: event.time > moment, 0)
        if later == 1:
            began = self.events[0].time.astimezone().isoformat(" ", "seconds")
            raise UsageError(f"Run {self.run_id} began at {began}: give a later time.")
        return self.last_seq if later is None else later - 1

    def _dated(self, clock: time) -> datetime:
        """The last time that the clock showed this during the run, or else on its last day."""
        began = self.events[0].time
        ended = self.events[-1].time
        last_day = ended.astimezone(clock.tzinfo).date()
        days = (last_day, last_day - timedelta(days=1))
        moments = [datetime.combine(day, clock).astimezone() for day in days]
        during = (each for each in moments if began <= _end_of_second(each) and each <= ended)
        return next(during, moments[0])


def _end_of_second(moment: datetime) -> datetime:
    """Times are shown in whole seconds, so one that is typed back covers its whole second."""
    return moment if moment.microsecond else moment.replace(microsecond=999_999)
