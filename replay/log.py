"""Decides which records of a run's topic are valid. Every reader and writer uses this fold."""

from dataclasses import dataclass

from agent_journal.schemas.base import Model, Record
from agent_journal.schemas.codec import Decoder, Joiner
from agent_journal.schemas.errors import Damaged
from agent_journal.schemas.events import (
    Event,
    Owner,
    RunClaimed,
    RunFinished,
    RunReleased,
    RunStarted,
    SignalApplied,
)
from agent_journal.schemas.signals import Answer, Signal

# A badly damaged topic must not fill the reader's memory.
DAMAGE_KEPT_MAX = 100

_AFFECTS_VALIDITY = {RunStarted, RunClaimed, RunReleased, RunFinished, SignalApplied}


@dataclass(frozen=True, slots=True)
class Damage:
    """A place in the topic that could not be read, and the last event before it."""

    offset: int
    after_seq: int
    problem: str

    def __str__(self) -> str:
        return f"offset {self.offset} (after seq {self.after_seq}): {self.problem}"


@dataclass(frozen=True, slots=True)
class Received:
    """A signal, and the seq of the last event before it."""

    signal: Signal
    after_seq: int


class LogFold:
    """Validates a run's records in order. It keeps no events, so its memory stays small."""

    def __init__(self, run_id: str, decoder: Decoder) -> None:
        self.run_id = run_id
        self.next_offset = 0
        self.seq = 0
        self.owner: Owner | None = None
        self.owner_token: str | None = None
        self.claim_seq = 0
        self.handovers = 0
        """How many of the events only claim or release the run."""
        self.heard_ms = 0
        """The broker's timestamp of the last valid event."""
        self.finished = False
        self.void_events = 0
        self.damage: list[Damage] = []
        self.answers: dict[int, Answer] = {}
        """The winning answer for each seq that has been answered."""
        self.unapplied: dict[str, Received] = {}
        """Valid signals that are not yet applied. On a finished run, those that came too late."""
        self.signal_ids: set[str] = set()
        self._joiner = Joiner(decoder)

    def feed(self, record: Record, content: Model | None = None) -> Event | None:
        """Process the next record. Returns its event, if it holds a valid one.

        The record's writer may give its `content`, which is then not decoded.
        """
        offset, time_ms, frame, _ = record
        if offset != self.next_offset:
            if offset < self.next_offset:
                return None
            self._note_missing(offset)
        self.next_offset = offset + 1
        try:
            content = content or self._joiner.read(frame or b"")
        except Damaged as problem:
            self._note_damage(offset, f"the record cannot be read: {problem}")
            return None
        if isinstance(content, Event):
            if self.counts(content):
                self._count(content, time_ms)
                return content
            self.void_events += 1
        elif isinstance(content, Signal):
            self.receive(content)
        return None

    def counts(self, event: Event) -> bool:
        """An event is valid if it has the next seq, and is a claim or comes from the owner."""
        if self.finished or event.seq != self.seq + 1 or event.run_id != self.run_id:
            return False
        kind = type(event)
        if kind is RunStarted or self.seq == 0:
            return kind is RunStarted and self.seq == 0
        return kind is RunClaimed or event.writer == self.owner_token

    def _count(self, event: Event, time_ms: int) -> None:
        self.seq = event.seq
        self.heard_ms = time_ms
        if type(event) not in _AFFECTS_VALIDITY:
            return
        match event:
            case RunStarted() | RunClaimed():
                self.owner = event.owner
                self.owner_token = event.writer
                self.claim_seq = event.seq
                self.handovers += 1
            case RunReleased() | RunFinished():
                self.owner = self.owner_token = None
                self.finished = isinstance(event, RunFinished)
                self.handovers += not self.finished
            case SignalApplied():
                # A fork's log has the event but not the signal.
                if self.unapplied.pop(event.signal, None) is None and event.answer:
                    self._apply_answer(event.answer)

    def is_answered(self, seq: int) -> bool:
        """Whether the question or intent at `seq` has a conclusive answer."""
        answer = self.answers.get(seq)
        return answer is not None and not answer.is_inconclusive

    def receive(self, signal: Signal) -> None:
        """Accept a signal once per id. An answer is valid only after the event that it names."""
        if signal.id in self.signal_ids or signal.run_id != self.run_id:
            return
        if isinstance(signal, Answer) and not 0 < signal.asked_seq <= self.seq:
            return
        self.signal_ids.add(signal.id)
        if not isinstance(signal, Answer) or self._apply_answer(signal):
            self.unapplied[signal.id] = Received(signal, self.seq)

    def _apply_answer(self, answer: Answer) -> bool:
        wins = _prevails(answer, self.answers.get(answer.asked_seq))
        if wins:
            self.answers[answer.asked_seq] = answer
        return wins

    def _note_missing(self, found: int) -> None:
        what = "the run's start is" if self.next_offset == 0 else "records are"
        problem = f"{what} missing (offsets {self.next_offset} to {found - 1})"
        self._note_damage(self.next_offset, problem)

    def _note_damage(self, offset: int, problem: str) -> None:
        if len(self.damage) < DAMAGE_KEPT_MAX:
            self.damage.append(Damage(offset, self.seq, problem))


def _prevails(answer: Answer, earlier: Answer | None) -> bool:
    """The first answer wins, with two exceptions.

    A tool's own late result overrides "not done". And a late result that leaves the outcome
    unknown is replaced by the first conclusive answer.
    """
    if earlier is None:
        return True
    if earlier.is_inconclusive:
        return answer.decision in ("done", "not_done")
    return earlier.decision == "not_done" and answer.decision == "late"
