"""A reading is one fold of one run, shared by the subscribers that have reached the same place."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

from agent_journal.consumers.consumer import Context, set_run
from agent_journal.consumers.subscriber import Delivery, Subscriber
from agent_journal.consumers.view import Position
from agent_journal.replay.run import Run
from agent_journal.replay.summary import HistoryNeeded, drop_history, summary_of
from agent_journal.schemas.base import Record
from agent_journal.store import topics
from agent_journal.store.store import Store
from agent_journal.store.summaries import SavedSummary
from agent_journal.streams import Tail

# The summary is saved after this many records. So it is also the most that a restart folds again.
SAVE_EVERY_RECORDS = 32
# Summarising a run that is kept whole costs by its length, so it is done less often.
SAVE_WHOLE_EVERY_RECORDS = 1024

Positions = dict[Subscriber, Position]


class Reading:
    """It begins at the run's first record, or at a saved summary."""

    def __init__(self, store: Store, run: Run, subscribers: Iterable[Subscriber]) -> None:
        self.run_id = run.id
        self.run = run
        self.contexts = {each: Context(each.db, run, store) for each in subscribers}
        self.end = 0
        """The run's topic is known to reach this offset."""
        self.needs_history = False
        """A summary was not enough for this run, so it is kept whole."""
        self._store = store
        self._saved_at = run.log.next_offset
        self._is_unchecked = run.log.next_offset > 0

    @classmethod
    def resumed(cls, store: Store, run_id: str, positions: Positions) -> Self | None:
        """From the saved summary that serves most of these subscribers, for only those."""

        def served_by(saved: SavedSummary) -> list[Subscriber]:
            return [
                subscriber
                for subscriber, position in positions.items()
                if subscriber.memory_key in saved.readers
                and saved.next_offset <= position.next_offset
            ]

        if not any(at.next_offset and each.memory_key for each, at in positions.items()):
            return None
        best = max(store.summaries.of_run(run_id), key=lambda s: len(served_by(s)), default=None)
        if not (best and served_by(best) and (loaded := store.summaries.load(run_id, best))):
            return None
        run, memories = loaded
        reading = cls(store, run, served_by(best))
        for subscriber, ctx in reading.contexts.items():
            ctx.memory = memories[subscriber.memory_key or ""]
        return reading

    @property
    def next_offset(self) -> int:
        """The record that it needs next. A summary's last record is read again, as a check."""
        return self.run.log.next_offset - self._is_unchecked

    @property
    def is_behind(self) -> bool:
        return self.next_offset < self.end

    def deliver(self, records: list[Record], positions: Positions) -> None:
        """Fold records, and give each event to every subscriber.

        Call it in the transactions in which `positions` were read. A subscriber that fails, or is
        done with the run, leaves the reading. After `HistoryNeeded` the reading is of no more use.
        """
        if self._is_unchecked and not self.run.ends_with(records[0]):
            self._store.summaries.forget([self.run_id])
            raise HistoryNeeded(self.run_id)
        self._is_unchecked = False
        deliveries = self._begin_deliveries(positions)
        try:
            self._fold(records, deliveries)
            for delivery in deliveries:
                if delivery.is_open:
                    delivery.finish()
        except HistoryNeeded:
            for delivery in deliveries:
                delivery.stop()
            raise
        staying = (each.subscriber for each in deliveries if each.is_open)
        self.contexts = {each: ctx for each in staying if not (ctx := self.contexts[each]).ignored}

    def summarise_if_owned(self) -> None:
        """Keep only the summary of a run that has an owner, since such a run stays in memory."""
        if self.run.log.owner and self._can_summarise() and not self.needs_history:
            drop_history(self.run)

    def save_if_due(self) -> None:
        """Save the summary. Drop the history too, unless this run has needed it."""
        log = self.run.log
        every = SAVE_WHOLE_EVERY_RECORDS if self.needs_history else SAVE_EVERY_RECORDS
        if log.next_offset - self._saved_at < every or self.is_behind or not self._can_summarise():
            return
        summary = summary_of(self.run)
        if not self.needs_history:
            self._use(summary)
        self._saved_at = log.next_offset
        memories = {each.memory_key or "": ctx.memory for each, ctx in self.contexts.items()}
        self._store.summaries.save(summary, memories)

    def absorb(self, other: "Reading") -> None:
        """Take over the subscribers of another reading that has reached the same record."""
        self.contexts |= other.contexts
        needs_whole = other.needs_history or not all(each.memory_key for each in other.contexts)
        self.needs_history |= other.needs_history
        self._saved_at = 0  # the saved summary lacks the memory of the new subscribers
        self._use(other.run if needs_whole else self.run)

    def _can_summarise(self) -> bool:
        """Whether the run is unfinished, and every subscriber can work from a summary."""
        return not self.run.log.finished and all(each.memory_key for each in self.contexts)

    def _use(self, run: Run) -> None:
        self.run = run
        for ctx in self.contexts.values():
            set_run(ctx, run)

    def _begin_deliveries(self, positions: Positions) -> list[Delivery]:
        """A position that has gone back means that another process is rebuilding the view."""
        return [
            Delivery(subscriber, ctx, positions[subscriber])
            for subscriber, ctx in self.contexts.items()
            if subscriber in positions and positions[subscriber].seq >= self.run.log.seq
        ]

    def _fold(self, records: list[Record], deliveries: list[Delivery]) -> None:
        for record in records:
            try:
                event = self.run.feed(record)
            except HistoryNeeded:
                raise
            except Exception as error:
                for delivery in deliveries:
                    if delivery.is_open:
                        delivery.fail(error)
                return
            for delivery in deliveries:
                if event is not None and delivery.is_open:
                    delivery.handle(event)
            self._store.update_checkpoints(self.run)


class Fetcher:
    """Reads the topics of readings that are behind, all through one tail."""

    def __init__(self, open_tail: Callable[[], Tail]) -> None:
        self.readings: dict[str, Reading] = {}
        self._open_tail = open_tail
        self._tail: Tail | None = None
        self._unassigned: set[str] = set()

    def add(self, reading: Reading) -> None:
        if self.readings.get(reading.run_id) is not reading:
            self.readings[reading.run_id] = reading
            self._unassigned.add(reading.run_id)

    def remove(self, run_id: str) -> None:
        self._unassigned.discard(run_id)
        if self.readings.pop(run_id, None) and self._tail:
            self._tail.drop([topics.of_run(run_id)])

    def poll(self) -> list[tuple[Reading, list[Record]]]:
        """A bounded batch of the records that have arrived."""
        if not self.readings:
            return []
        self._tail = self._tail or self._open_tail()
        if self._unassigned:
            starts = {topics.of_run(r): self.readings[r].next_offset for r in self._unassigned}
            self._unassigned.clear()
            self._tail.follow(starts)
        batch = []
        for partition, records in self._tail.poll(0).items():
            with suppress(KeyError):
                reading = self.readings[topics.run_of(partition)]
                batch.append((reading, [r for r in records if r.offset >= reading.next_offset]))
        return batch

    def close(self) -> None:
        self.readings.clear()
        self._unassigned.clear()
        if self._tail is not None:
            self._tail.close()
            self._tail = None
