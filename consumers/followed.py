"""The runs that a runtime is reading or has in memory, and the delivery of their records.

A run has at most one *head* reading, which takes new records as they are written. Subscribers that
are far behind in a run (new, rebuilt or retried ones) get a second reading in the *backlog*. That
is read a batch at a time between the heads' batches, and joins the head when it gets there.
"""

import json
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from cachetools import LRUCache

from agent_journal.consumers.discovery import batches, in_sequence
from agent_journal.consumers.reading import Fetcher, Positions, Reading
from agent_journal.consumers.subscriber import Subscriber
from agent_journal.consumers.view import Position
from agent_journal.replay.run import Run
from agent_journal.replay.summary import HistoryNeeded
from agent_journal.schemas.base import Record
from agent_journal.schemas.errors import Damaged
from agent_journal.store import topics
from agent_journal.store.archive import Location
from agent_journal.store.store import Store
from agent_journal.streams import Growth

BACKLOG_RUNS_MAX = 200
ARCHIVE_BATCH_RECORDS = 2000


@dataclass
class RuntimeSettings:
    cache_bytes_max: int = 128 * 1024**2
    """For runs with no owner. Those with an owner are always in memory."""
    retry_blocked_s: float = 10.0
    archive_slice_s: float = 0.1
    """Archived runs are read for this long at a time, so that live ones are not delayed."""
    slow_s: float = 2.0
    """A consumer that makes the others wait for this long is taken out of their runtime."""


class FollowedRuns:
    """For one thread. `subscribers` is the runtime's own list, which may change between calls."""

    def __init__(
        self, store: Store, subscribers: list[Subscriber], settings: RuntimeSettings
    ) -> None:
        self._store = store
        self._subscribers = subscribers
        self._settings = settings
        self._active: dict[str, Reading] = {}
        """The heads that have an owner, or are behind."""
        self._cached = LRUCache[str, Reading](settings.cache_bytes_max, lambda r: r.run.size_bytes)
        """The other heads."""
        open_tail = partial(store.streams.tail, prompt=True)
        self._heads_behind = Fetcher(open_tail)
        self._backlog = Fetcher(open_tail)
        self._queued: OrderedDict[str, int] = OrderedDict()
        """Runs that wait for a place in the backlog, each with its end offset."""
        self._archived: dict[str, Location] = {}
        """Runs to read from the archive, in the order in which they are stored."""
        self._cursor = store.archive.cursor()
        self._needing_history: set[str] = set()

    @property
    def runs_left(self) -> int:
        """How many runs are known to have records that have not been delivered."""
        fetching = len(self._heads_behind.readings) + len(self._backlog.readings)
        return len(self._queued) + len(self._archived) + fetching

    def awake(self) -> Iterator[Reading]:
        """The runs that have an owner, and have been read to their ends."""
        return (each for each in self._active.values() if not each.is_behind)

    # Learning of new records

    def grow(self, grown: dict[str, Growth]) -> None:
        """Deliver what has just been written, ahead of the backlog."""
        for run_id, growth in grown.items():
            if run_id in self._backlog.readings:
                reading = self._backlog.readings[run_id]
                reading.end = max(reading.end, growth.end)
        self._open_heads({run: each.end for run, each in grown.items() if not self._head(run)})
        batch = []
        for run_id, growth in grown.items():
            if (head := self._head(run_id)) is not None:
                head.end = max(head.end, growth.end)
                batch.append((head, in_sequence(growth.records, head.next_offset)))
        self._deliver(batch)

    def queue(self, ends: dict[str, int]) -> None:
        """Read these runs up to these offsets, for the subscribers that need it."""
        for run_id, positions in self._positions(ends).items():
            end = ends[run_id]
            if (head := self._head(run_id)) is not None and head.end < end:
                head.end = end
                self._place(head)
            if self._needs_reading(run_id, left := self._not_reading(run_id, positions), end):
                self._queued[run_id] = end
                # A new consumer's many runs must not delay those that were only interrupted.
                if any(at.next_offset for at in left.values()):
                    self._queued.move_to_end(run_id, last=False)

    def queue_archived(self, run_ids: Collection[str]) -> None:
        unread = []
        found = self._positions(
            [each for each in run_ids if each not in self._archived], archived=True
        )
        with self._writing({each for positions in found.values() for each in positions}):
            for run_id, positions in found.items():
                locations = [self._unread_location(*each) for each in positions.items()]
                if location := max(filter(None, locations), key=lambda at: at.end, default=None):
                    unread.append((topics.keyed(topics.ARCHIVE, run_id), location, run_id))
        self._archived |= {run_id: location for _, location, run_id in sorted(unread)}

    def read_again(self, run_id: str) -> None:
        """Fold a run from its start, because its summary was not enough."""
        readings = self._readings_of(run_id)
        self.release(run_id)
        self._needing_history.add(run_id)
        self.queue({run_id: max((max(r.end, r.next_offset) for r in readings), default=0)})

    # Reading

    def fetch(self) -> bool:
        """Deliver one batch from each source. Returns whether there was anything."""
        self._fill_backlog()
        found = False
        for fetcher in (self._heads_behind, self._backlog):
            if batch := fetcher.poll():
                self._deliver(batch)
                found = True
        return self._read_archived() or found

    def drop_vanished(self) -> list[str]:
        """Release the runs that were archived or deleted while they were being read."""
        readings = [*self._heads_behind.readings.values(), *self._backlog.readings.values()]
        wanted = {topics.of_run(each.run_id): each.end for each in readings}
        ends = self._store.streams.ends(wanted) if wanted else {}
        vanished = [topics.run_of(p) for p, end in wanted.items() if ends.get(p, 0) < end]
        for run_id in vanished:
            self.release(run_id)
        return vanished

    # Releasing

    def release(self, run_id: str) -> None:
        for reading in self._readings_of(run_id):
            self._discard(reading)
        self._queued.pop(run_id, None)
        self._archived.pop(run_id, None)
        self._needing_history.discard(run_id)

    def leave(self, subscriber: Subscriber, run_ids: Iterable[str]) -> None:
        """Take a subscriber out of these runs' readings."""
        for reading in [each for run_id in run_ids for each in self._readings_of(run_id)]:
            reading.contexts.pop(subscriber, None)
            if not reading.contexts:
                self._discard(reading)

    def run_ids(self) -> set[str]:
        """The runs that have a reading."""
        return {*self._active, *self._cached, *self._backlog.readings}

    def close(self) -> None:
        """Release every run. It can be used again afterwards."""
        for runs in (self._active, self._cached, self._queued, self._archived):
            runs.clear()
        self._needing_history.clear()
        self._heads_behind.close()
        self._backlog.close()
        self._cursor.close()

    # Opening readings

    def _head(self, run_id: str) -> Reading | None:
        return self._active.get(run_id) or self._cached.get(run_id)

    def _readings_of(self, run_id: str) -> list[Reading]:
        return list(filter(None, [self._head(run_id), self._backlog.readings.get(run_id)]))

    def _positions(
        self,
        run_ids: Iterable[str],
        *,
        archived: bool = False,
        subscribers: Iterable[Subscriber] | None = None,
    ) -> dict[str, Positions]:
        """The subscribers that want each run, among the runs in topics or in the archive."""
        found: dict[str, Positions] = {run_id: {} for run_id in run_ids}
        for subscriber in (subscribers or self._subscribers) if found else ():
            for position in subscriber.positions(list(found)):
                if (position.listed == "archived") == archived:
                    found[position.run_id][subscriber] = position
        return found

    def _not_reading(self, run_id: str, positions: Positions) -> Positions:
        reading = {each for other in self._readings_of(run_id) for each in other.contexts}
        return {each: at for each, at in positions.items() if each not in reading}

    def _needs_reading(self, run_id: str, positions: Positions, end: int) -> bool:
        """A head must have every subscriber, and one that ticks must see every owned run."""
        has_head = self._head(run_id) is not None
        return any(
            has_head or at.next_offset < end or (at.phase == "awake" and subscriber.ticks)
            for subscriber, at in positions.items()
        )

    def _open(self, run_id: str, positions: Positions, end: int) -> Reading | None:
        """A reading for as many of these subscribers as can start together. The rest is queued."""
        positions = self._not_reading(run_id, positions)
        if not (end and self._needs_reading(run_id, positions, end)):
            return None
        needs_history = run_id in self._needing_history
        self._needing_history.discard(run_id)
        reading = None if needs_history else Reading.resumed(self._store, run_id, positions)
        reading = reading or Reading(self._store, Run(run_id, self._store.decoder), positions)
        reading.needs_history = needs_history
        reading.end = max(end, reading.run.log.next_offset)
        if len(reading.contexts) < len(positions):
            self._queued[run_id] = end
        return reading

    def _open_heads(self, ends: dict[str, int]) -> None:
        for run_id, positions in self._positions(ends).items():
            if (reading := self._open(run_id, positions, ends[run_id])) is not None:
                self._active[run_id] = reading

    def _fill_backlog(self) -> None:
        """It is filled in large steps, because assigning topics to a tail is slow."""
        reading = self._backlog.readings
        if len(reading) > BACKLOG_RUNS_MAX // 2:
            return
        waiting = (run_id for run_id in self._queued if run_id not in reading)
        starting = list(islice(waiting, BACKLOG_RUNS_MAX - len(reading)))
        for run_id, positions in self._positions(starting).items():
            end = self._queued.pop(run_id)
            if head := self._head(run_id):
                end = max(end, head.end)
            if (opened := self._open(run_id, positions, end)) is not None:
                self._backlog.add(opened)

    # Delivering

    @contextmanager
    def _writing(self, subscribers: Iterable[Subscriber]) -> Iterator[None]:
        """Views are locked in the order of their names, so that processes cannot deadlock."""
        with ExitStack() as transactions:
            for subscriber in sorted(subscribers, key=lambda each: each.name):
                transactions.enter_context(subscriber.writing())
            yield

    def _deliver(self, batch: list[tuple[Reading, list[Record]]]) -> None:
        needing_history = set()
        moving = [(reading, records) for reading, records in batch if records]
        subscribers = {each for reading, _ in moving for each in reading.contexts}
        with self._writing(subscribers):
            positions = self._positions((r.run_id for r, _ in moving), subscribers=subscribers)
            for reading, records in moving:
                try:
                    reading.deliver(records, positions[reading.run_id])
                except HistoryNeeded:
                    needing_history.add(reading.run_id)
                else:
                    reading.summarise_if_owned()
        for reading, _ in batch:
            if reading.run_id in needing_history:
                self.read_again(reading.run_id)
            else:
                self._place(reading)

    def _place(self, reading: Reading) -> None:
        """Put a reading where it now belongs, after it has moved or its end has."""
        run_id = reading.run_id
        reading.end = max(reading.end, reading.next_offset)
        if not reading.contexts or (reading.run.log.finished and not reading.is_behind):
            self._discard(reading)
        else:
            reading.save_if_due()
        head = self._head(run_id)
        second = self._backlog.readings.get(run_id)
        if second and not second.is_behind:
            if head is None:
                head = second
                self._backlog.remove(run_id)
            elif head.next_offset == second.next_offset and not head.is_behind:
                head.absorb(second)
                head.save_if_due()
                self._backlog.remove(run_id)
            else:  # the one that is ahead shows that the other is behind
                head.end = second.end = max(head.end, second.end)
        if head is not None:
            self._keep(head)

    def _keep(self, head: Reading) -> None:
        if head.is_behind:
            self._heads_behind.add(head)
        else:
            self._heads_behind.remove(head.run_id)
        self._cached.pop(head.run_id, None)
        if head.is_behind or head.run.log.owner:
            self._active[head.run_id] = head
        else:
            self._active.pop(head.run_id, None)
            with suppress(ValueError):  # it is larger than the whole cache
                self._cached[head.run_id] = head

    def _discard(self, reading: Reading) -> None:
        run_id = reading.run_id
        if self._head(run_id) is reading:
            self._active.pop(run_id, None)
            self._cached.pop(run_id, None)
            self._heads_behind.remove(run_id)
        elif self._backlog.readings.get(run_id) is reading:
            self._backlog.remove(run_id)

    # The archive

    def _unread_location(self, subscriber: Subscriber, position: Position) -> Location | None:
        with subscriber.meter:
            # It is read again inside the transaction, as another process may have moved it.
            current = subscriber.view.position(position.run_id)
            if current is None or current.phase == "done":
                return None
            try:
                location = Location.parse(current.run_id, json.loads(current.location or "0"))
            except Damaged as damage:
                self._block_damaged(subscriber, current.run_id, damage)
                return None
            if current.next_offset < location.end:
                return location
            subscriber.view.save(current._replace(phase="done"))
            return None

    def _read_archived(self) -> bool:
        if not self._archived:
            return False
        deadline = time.monotonic() + self._settings.archive_slice_s
        with self._writing(self._subscribers):
            while self._archived and time.monotonic() < deadline:
                run_id = next(iter(self._archived))
                self._replay(run_id, self._archived.pop(run_id))
        if not self._archived:
            self._cursor.close()
        return True

    def _replay(self, run_id: str, location: Location) -> None:
        subscribers = self._positions([run_id], archived=True)[run_id]
        reading = Reading(self._store, Run(run_id, self._store.decoder), subscribers)
        records = self._cursor.read(run_id, location) if subscribers else ()
        try:
            for batch in batches(records, ARCHIVE_BATCH_RECORDS):
                reading.deliver(batch, self._positions([run_id], archived=True)[run_id])
                if not reading.contexts:
                    return
        except Damaged as damage:
            for subscriber in reading.contexts:
                self._block_damaged(subscriber, run_id, damage)
            return
        for subscriber in reading.contexts:
            if reached := subscriber.view.position(run_id):
                subscriber.view.save(reached._replace(phase="done"))

    def _block_damaged(self, subscriber: Subscriber, run_id: str, damage: Damaged) -> None:
        position = subscriber.view.position(run_id)
        if position and not self._store.catalog.deleted([run_id]):
            subscriber.block(position, f"seq {position.seq + 1}: {damage}")
