"""A run as one reader has read it: its valid records, and the state that they give."""

from collections.abc import Iterable
from typing import Protocol

from agent_journal.replay.calls import Call
from agent_journal.replay.log import LogFold
from agent_journal.replay.state import RunState, stop_after
from agent_journal.schemas.base import Model, Record
from agent_journal.schemas.codec import Decoder
from agent_journal.schemas.errors import Damaged
from agent_journal.schemas.events import Event, QuestionAsked, ToolIntent
from agent_journal.schemas.signals import Command

# The memory that an event and its place in the state take, on top of the size of its record.
EVENT_OVERHEAD_BYTES = 2000


class Fold(Protocol):
    """Something else that is computed from a run's events."""

    def feed(self, event: Event, state: RunState) -> object: ...


class Run:
    """Joins a run's `LogFold` and `RunState`. Feed it the records of its topic, in order."""

    def __init__(self, run_id: str, decoder: Decoder) -> None:
        self.id = run_id
        self.log = LogFold(run_id, decoder)
        self.state = RunState(run_id, damage=self.log.damage)
        self.intent_stamps_ms: dict[int, int] = {}
        """The broker's timestamp of each intent that has a time-out."""
        self.last_record_ms = 0
        """The broker's timestamp of the last record."""
        self.size_bytes = 0
        """Roughly how much memory it takes."""
        self.folds: dict[type, Fold] = {}
        """Each of these is fed every further event."""

    def feed(self, record: Record, content: Model | None = None) -> Event | None:
        """Process the next record, as `LogFold.feed` does, and apply its event."""
        if record.offset >= self.log.next_offset:
            self.last_record_ms = record.time_ms
            self.size_bytes += len(record.value or b"") + EVENT_OVERHEAD_BYTES
        if (event := self.log.feed(record, content)) is not None:
            self.state.apply(event)
            for fold in self.folds.values():
                fold.feed(event, self.state)
            if type(event) is ToolIntent and event.timeout_ms is not None:
                self.intent_stamps_ms[event.seq] = record.time_ms
        return event

    def feed_all(self, records: Iterable[Record]) -> list[Event]:
        return [event for record in records if (event := self.feed(record)) is not None]

    def ends_with(self, record: Record) -> bool:
        """Whether this is the last record that was fed. It is not if the journal was restored."""
        return (record.offset + 1, record.time_ms) == (self.log.next_offset, self.last_record_ms)

    @property
    def exists(self) -> bool:
        """A topic can be empty, if the process that created it died at once."""
        return self.log.seq > 0 or bool(self.log.damage)

    @property
    def needs_worker(self) -> bool:
        """Whether it has no owner, and something for one to do."""
        status = self.state.status
        has_work = status == "queued" or (status == "paused" and self.has_pending_signals)
        return has_work and self.exists and not self.state.half_forked

    @property
    def silent_after_ms(self) -> int | None:
        """When its owner's lease ends by the broker's clock, unless the owner writes again."""
        owner = self.state.owner
        return self.log.heard_ms + owner.lease_ms if owner else None

    def is_silent(self, now_ms: int) -> bool:
        """Whether it has an owner, who has written nothing for the length of its lease."""
        return self.silent_after_ms is not None and self.silent_after_ms < now_ms

    @property
    def has_pending_signals(self) -> bool:
        """Whether a signal is waiting to be applied."""
        return bool(self.log.unapplied) and not self.log.finished

    @property
    def unanswered_doubts(self) -> list[Call]:
        """The calls that still need `resolve`. An answer is valid before it is applied."""
        return [
            call
            for call in self.state.doubts
            if call.attempt and not self.log.is_answered(call.attempt.intent.seq)
        ]

    @property
    def unanswered_questions(self) -> list[QuestionAsked]:
        """The open questions that have no answer in the log, applied or not."""
        questions = list(self.state.open_questions.values())
        return [each.asked for each in questions if not self._is_answered(each.asked)]

    def _is_answered(self, asked: QuestionAsked) -> bool:
        call = self.state.calls_by_id.get(asked.call or "")
        # The answer about an unknown outcome names the call's intent, not the question.
        intent = call.attempt.intent if asked.kind == "outcome" and call and call.attempt else asked
        return self.log.is_answered(asked.seq) or self.log.is_answered(intent.seq)

    def stop_before(self, seq: int | None = None) -> Command | None:
        """The pause or abort in force before the event `seq` (or now), applied or not."""
        stop = self.state.stop
        for received in list(self.log.unapplied.values()):
            command = received.signal
            if isinstance(command, Command) and (seq is None or received.after_seq < seq):
                stop = stop_after(stop, command)
        return stop


def damaged(run: Run) -> Damaged:
    """Why a damaged run takes no more events."""
    first = run.log.damage[0]
    remedy = (
        f"`agent-journal fork {run.id} --at {first.after_seq}` continues from before it"
        if first.after_seq
        else "restore its topic, or start a new run"
    )
    return Damaged(f"Run {run.id} is damaged at {first}, and will not resume: {remedy}.")
