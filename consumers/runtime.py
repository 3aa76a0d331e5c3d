"""The runtime, which folds each run once and gives its events to any number of consumers.

It finds runs through the catalog, and learns of new records from the back end's activity feed. That
feed can miss some, so it also sweeps: it compares positions with end offsets, a page at a time.
"""

import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from agent_journal.consumers.consumer import Consumer
from agent_journal.consumers.discovery import BATCH_RECORDS, ViewCleared, batches, in_sequence
from agent_journal.consumers.followed import FollowedRuns, RuntimeSettings
from agent_journal.consumers.subscriber import ALL_PARTITIONS, Subscriber, open_view, subscribed
from agent_journal.consumers.view import Phase, Position, View
from agent_journal.replay.summary import HistoryNeeded
from agent_journal.schemas.base import RUN_ID, Record
from agent_journal.schemas.errors import JournalError, Unavailable, UsageError
from agent_journal.store import topics
from agent_journal.store.catalog import GONE
from agent_journal.store.store import Store
from agent_journal.streams import Activity, Growth, Partition, connect

POLL_S = 0.1
FETCH_POLL_S = 0.005
# Each batch costs a transaction in every view, so new records are gathered for a moment.
GATHER_S = 0.1
GATHER_PROMPT_S = 0.01
# If a batch has more runs than this, the wait for the next one is shortened in proportion.
GATHER_RUNS = 6
SWEEP_RUNS = 200
SWEEP_EVERY_S: dict[Phase, float] = {"awake": 0.25, "asleep": 0.25, "finished": 2.0}
CATALOG_EVERY_S = 0.5
# Each periodic check takes at most this share of a core, however many runs there are.
CHECK_SHARE_MAX = 0.005

_log = logging.getLogger("agent_journal")


@dataclass
class _Sweep:
    """A pass over the runs of one phase, in the order of their ids."""

    phase: Phase
    after: str = ""
    ends: dict[str, int] = field(default_factory=dict)
    """The last page's runs that were behind. Activity usually delivers them before the next."""


class Runtime:
    """Runs its subscribers on one thread."""

    def __init__(
        self,
        store: Store,
        subscribers: Iterable[Subscriber] = (),
        settings: RuntimeSettings | None = None,
    ) -> None:
        self.joining = SimpleQueue[Subscriber]()
        """Any thread may put a subscriber here, to add it."""
        self._store = store
        self._subscribers = list(subscribers)
        self._settings = settings or RuntimeSettings()
        self._runs = FollowedRuns(store, self._subscribers, self._settings)
        self._sweeps = [_Sweep(phase) for phase in SWEEP_EVERY_S]
        self._due: dict[str, float] = {}
        self._is_busy = False

    def until_idle(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        """Handle everything that had been written when this was called."""
        for subscriber in self._subscribers:
            subscriber.blocked_at.clear()
        with closing(self._runs):
            # A topic that vanishes under the reader has most likely been archived.
            while True:
                try:
                    self._reset()
                    if self._drain(on_progress):
                        break
                except ViewCleared:
                    continue
            for subscriber in self._subscribers:
                while subscriber.ticks and self._tick(subscriber):
                    self._finish_reading(None)
                subscriber.finish_job()

    def forever(
        self,
        should_stop: Callable[[], bool],
        on_removed: Callable[[Subscriber], None] | None = None,
        on_idle: Callable[[], object] = lambda: None,
    ) -> None:
        """Follow the journal until `should_stop()`.

        With `on_removed`, a subscriber that is slow or fails is taken out and passed to it.
        `on_idle` is called whenever the subscribers have handled every record that is known.
        Without `on_removed`, it also returns if a view is deleted, for the caller to open another.
        """
        while not should_stop():
            try:
                with closing(self._runs), closing(self._store.streams.activity()) as activity:
                    self._reset()  # what was not committed is read again
                    while not should_stop():
                        if self._pass(activity, on_removed):
                            on_idle()
            except ViewCleared:
                continue
            except Exception as error:
                if on_removed is not None and self._remove_troubled(on_removed):
                    continue
                if not isinstance(error, Unavailable):
                    raise
                names = ", ".join(each.name for each in self._subscribers)
                _log.warning("Consumer %s will try again. %s", names, error)
                time.sleep(1)
                if on_removed is None and any(s.view.was_replaced() for s in self._subscribers):
                    return

    def _reset(self) -> None:
        self._runs.close()
        self._due.clear()
        for subscriber in self._subscribers:
            subscriber.discovery.readers.clear()

    def _drain(self, on_progress: Callable[[int, int], None] | None) -> bool:
        """Read all new records. Returns False if a run was archived or deleted meanwhile."""
        missing = self._assign(dict.fromkeys(self._subscribers, ALL_PARTITIONS))
        missing += self._finish_reading(on_progress)
        return not any(self._store.catalog.state(run_id) in GONE for run_id in missing)

    def _finish_reading(self, on_progress: Callable[[int, int], None] | None) -> list[str]:
        """Returns the runs whose topics vanished."""
        vanished: list[str] = []
        total = self._runs.runs_left
        while left := self._runs.runs_left:
            if on_progress is not None:
                on_progress(max(0, total - left), total)
            if not self._runs.fetch():
                time.sleep(FETCH_POLL_S)
                self._every("vanished", 1, lambda: vanished.extend(self._runs.drop_vanished()))
        return vanished

    def _pass(self, activity: Activity, on_removed: Callable[[Subscriber], None] | None) -> bool:
        """Returns whether nothing is left to read."""
        while not self.joining.empty():
            self._subscribers.append(self.joining.get())
        has_others = on_removed is not None and len(self._subscribers) > 1
        for subscriber in self._subscribers:
            subscriber.meter.restart(self._settings.slow_s if has_others else math.inf)
        is_assigning = self._rebalance()
        grown = activity.poll(0 if is_assigning else self._poll_s())
        began = time.monotonic()
        self._on_activity(grown)
        self._is_busy = self._runs.fetch()
        self._check_periodically()
        self._is_busy |= self._tick_those_due()
        if on_removed is not None:
            self._remove_troubled(on_removed)
        if grown and not self._runs.runs_left:
            time.sleep(max(0, began + self._gather_s(len(grown)) - time.monotonic()))
            self._is_busy = False
        return not (is_assigning or self._runs.runs_left)

    def _gather_s(self, runs: int) -> float:
        if all(each.consumer.prompt for each in self._subscribers):
            return GATHER_PROMPT_S
        return GATHER_S * min(1, GATHER_RUNS / runs)

    def _poll_s(self) -> float:
        if self._is_busy:
            return 0
        return FETCH_POLL_S if self._runs.runs_left else POLL_S

    def _on_activity(self, grown: dict[Partition, Growth]) -> None:
        runs = {}
        for partition, growth in grown.items():
            if partition.topic == topics.CATALOG:
                self._follow_catalog(partition, growth)
            elif (run_id := topics.run_in(partition.topic)) and RUN_ID.fullmatch(run_id):
                runs[run_id] = growth
        self._runs.grow(runs)

    def _tick_those_due(self) -> bool:
        """Returns whether any of them wants another tick at once."""
        wants_more = False
        for subscriber in self._subscribers:
            if subscriber.ticks and time.monotonic() >= subscriber.tick_due:
                if self._tick(subscriber):
                    wants_more = True
                else:
                    subscriber.tick_due = time.monotonic() + subscriber.consumer.tick_s
        return wants_more

    def _tick(self, subscriber: Subscriber) -> bool:
        contexts = (reading.contexts.get(subscriber) for reading in self._runs.awake())
        try:
            return subscriber.tick(filter(None, contexts))
        except HistoryNeeded as lack:
            self._runs.read_again(lack.run_id)
            return True

    def _remove_troubled(self, on_removed: Callable[[Subscriber], None]) -> bool:
        troubled = [s for s in self._subscribers if s.meter.failure or s.meter.is_over_limit]
        for subscriber in troubled:
            self._subscribers.remove(subscriber)
            self._runs.leave(subscriber, self._runs.run_ids())
            on_removed(subscriber)
        return bool(troubled)

    # The catalog

    def _rebalance(self) -> bool:
        """Apply changes of membership. Returns whether any subscriber has gained a partition.

        Each gains one at a time, so that reading a large catalog delays nobody for long.
        """
        gained = {}
        for subscriber in self._subscribers:
            owned = subscriber.partitions()
            readers = subscriber.discovery.readers
            if lost := readers.keys() - owned:
                for number in lost:
                    del readers[number]
                others = (run for run in self._runs.run_ids() if not subscriber.discovery.owns(run))
                self._runs.leave(subscriber, others)
            if new := owned - readers.keys():
                gained[subscriber] = frozenset([min(new)])
        if gained:
            self._assign(gained)
        return bool(gained)

    def _assign(self, gained: dict[Subscriber, frozenset[int]]) -> list[str]:
        """Queue these partitions' runs. Returns those that have no topic.

        The partitions are read to their ends first, so that archived runs are known as such.
        """
        for subscriber, numbers in gained.items():
            with subscriber.meter:
                subscriber.discovery.assign(numbers)
        numbers = {number for each in gained.values() for number in each}
        ends = self._store.streams.ends(Partition(topics.CATALOG, each) for each in numbers)
        positions = []
        for partition, end in ends.items():
            positions += self._read_catalog(partition, Growth(end, []))
        for subscriber, numbers in gained.items():
            with subscriber.meter:
                positions += subscriber.view.positions_of_partitions(numbers)
        return self._queue(positions)

    def _follow_catalog(self, partition: Partition, growth: Growth) -> None:
        readers = (each.discovery.readers.get(partition.number) for each in self._subscribers)
        start = min((reader.next_offset for reader in readers if reader), default=growth.end)
        is_announced = start + len(in_sequence(growth.records, start)) >= growth.end
        positions = self._read_catalog(partition, growth)
        # A writer that announces a run's entry also announces its records.
        self._queue([at for at in positions if at.listed == "archived" or not is_announced])

    def _read_catalog(self, partition: Partition, growth: Growth) -> list[Position]:
        """Apply new entries to every view. Returns the positions that they leave open."""
        offsets = {
            each: reader.next_offset
            for each in self._subscribers
            if (reader := each.discovery.readers.get(partition.number))
            and reader.next_offset < growth.end
        }
        if not offsets:
            return []
        start = min(offsets.values())
        copies = in_sequence(growth.records, start)
        is_complete = start + len(copies) >= growth.end
        records = copies if is_complete else self._store.streams.read(partition, start)
        latest: dict[tuple[Subscriber, str], Position] = {}
        for batch in batches(records, BATCH_RECORDS):
            for subscriber in offsets:
                changed = self._apply_entries(subscriber, partition, batch)
                latest |= {(subscriber, at.run_id): at for at in changed}
        ended = {at.run_id: at.listed for at in latest.values() if at.listed != "created"}
        self._store.summaries.forget_latest(ended)
        self._store.summaries.forget([run for run, listed in ended.items() if listed == "deleted"])
        # The entry of a finished run adds nothing if the view has read that run's end.
        return [at for at in latest.values() if at.phase != "done" and not at.is_read_to_its_end]

    def _apply_entries(
        self, subscriber: Subscriber, partition: Partition, records: list[Record]
    ) -> list[Position]:
        with subscriber.meter:
            positions = subscriber.discovery.apply(partition.number, records)
        self._runs.leave(subscriber, [at.run_id for at in positions if at.phase == "done"])
        for position in positions:
            if position.listed in GONE:
                self._runs.release(position.run_id)
        return positions

    def _queue(self, positions: list[Position]) -> list[str]:
        """Look for unread records in these runs. Returns the runs that have no topic."""
        archived = {at.run_id for at in positions if at.listed == "archived"}
        self._runs.queue_archived(archived)
        in_topics = [at for at in positions if at.run_id not in archived]
        ends = self._ends({at.run_id for at in in_topics})
        found = ((at, ends[at.run_id]) for at in in_topics if at.run_id in ends)
        self._runs.queue({at.run_id: end for at, end in found if not at.has_read_all(end)})
        return [at.run_id for at in in_topics if at.run_id not in ends]

    def _ends(self, run_ids: Iterable[str]) -> dict[str, int]:
        partitions = [topics.of_run(run_id) for run_id in run_ids]
        ends = self._store.streams.ends(partitions) if partitions else {}
        return {topics.run_of(each): ends[each] for each in partitions if each in ends}

    # Periodic checks

    def _check_periodically(self) -> None:
        self._every("catalog", CATALOG_EVERY_S, self._sweep_catalog)
        for sweep in self._sweeps:
            self._every(sweep.phase, SWEEP_EVERY_S[sweep.phase], partial(self._sweep, sweep))
        self._every("vanished", 2, self._runs.drop_vanished)
        self._every("blocked", min(1, self._settings.retry_blocked_s), self._retry_blocked)

    def _sweep_catalog(self) -> None:
        for subscriber in self._subscribers:
            with subscriber.meter:
                subscriber.discovery.check_not_cleared()
        for partition, end in self._store.streams.ends(topics.all_of(topics.CATALOG)).items():
            self._queue(self._read_catalog(partition, Growth(end, [])))

    def _sweep(self, sweep: _Sweep) -> None:
        self._runs.queue(sweep.ends)
        furthest_back: dict[str, Position] = {}
        page_ends = []
        for subscriber in self._subscribers:
            with subscriber.meter:
                page = subscriber.view.page(sweep.phase, sweep.after, SWEEP_RUNS)
            page_ends += [page[-1].run_id] if len(page) == SWEEP_RUNS else []
            for at in filter(subscriber.wants, page):
                if at.next_offset <= furthest_back.setdefault(at.run_id, at).next_offset:
                    furthest_back[at.run_id] = at
        sweep.after = min(page_ends, default="")
        positions = [at for at in furthest_back.values() if at.run_id <= (sweep.after or at.run_id)]
        self._runs.queue_archived([at.run_id for at in positions if at.listed == "archived"])
        ends = self._ends(at.run_id for at in positions if at.listed != "archived")
        sweep.ends = {run: end for run, end in ends.items() if furthest_back[run].next_offset < end}

    def _retry_blocked(self) -> None:
        before = time.monotonic() - self._settings.retry_blocked_s
        for subscriber in self._subscribers:
            if due := [run_id for run_id, at in subscriber.blocked_at.items() if at <= before]:
                for run_id in due:
                    del subscriber.blocked_at[run_id]
                self._queue(subscriber.positions(due))

    def _every(self, task: str, interval_s: float, do: Callable[[], object]) -> None:
        """Run a periodic task if it is due. One that takes long is put off in proportion."""
        if time.monotonic() >= self._due.get(task, 0):
            began = time.thread_time()
            do()
            took_s = time.thread_time() - began
            self._due[task] = time.monotonic() + max(interval_s, took_s / CHECK_SHARE_MAX)


def catch_up(
    consumer: Consumer,
    store: Store,
    *,
    rebuild: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> View | None:
    """Bring a view up to date, whether or not its consumer is running. The caller closes it.

    Returns None for a journal that has never been written.
    """
    if (view := open_view(consumer, store, rebuild)) is None:
        return None
    with ExitStack() as on_failure:
        on_failure.callback(view.close)
        Runtime(store, [Subscriber(consumer, store, view)]).until_idle(on_progress)
        on_failure.pop_all()
    return view


def follow(
    consumer: Consumer,
    store: Store,
    stopping: threading.Event,
    *,
    rebuild: bool = False,
    shared: bool = True,
    settings: RuntimeSettings | None = None,
) -> None:
    """Run a consumer until `stopping` is set. If `shared`, it divides runs with its group."""
    while not stopping.is_set():
        with subscribed(consumer, store, rebuild=rebuild, shared=shared) as subscriber:
            Runtime(store, [subscriber], settings).forever(stopping.is_set)
        rebuild = False


@contextmanager
def consumed(
    consumer: Consumer, address: str | os.PathLike[str] | None = None
) -> Iterator[sqlite3.Connection]:
    """Run a consumer over a whole journal, and give its database to the `with` block.

    Only events that the consumer's view has not yet processed are delivered.

    Args:
        consumer: An instance of your `Consumer` subclass.
        address: A folder or `kafka://host:port`. Defaults to `AGENT_JOURNAL`, and then to
            `./.agent-journal`.

    Yields:
        The consumer's database. It is closed when the block ends.

    Raises:
        UsageError: The address is invalid, or that journal has never been written.
        JournalError: A handler raised an exception, so the database would be incomplete.
        Unavailable: The journal cannot be reached.
    """
    with closing(Store(connect(address))) as store:
        if (view := catch_up(consumer, store)) is None:
            raise UsageError(f"No runs in {store.streams.address}: check the journal's address.")
        with closing(view):
            blocked = view.blocked()
            if blocked:
                first = blocked[0]
                raise JournalError(
                    f"{consumer.name} is blocked in run {first.run_id}, at {first.error}"
                )
            yield view.db
