"""One journal's topics, and reading its runs."""

import difflib
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from agent_journal.replay.debug.timeline import Timeline
from agent_journal.replay.log import LogFold
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.replay.summary import HistoryNeeded, is_summary, summary_of
from agent_journal.schemas.base import Record, check_run_id
from agent_journal.schemas.codec import Decoder
from agent_journal.schemas.entries import CatalogEntry
from agent_journal.schemas.errors import Damaged, NoSuchRun, UsageError
from agent_journal.schemas.events import Event
from agent_journal.store import topics
from agent_journal.store.archive import Archive, Location
from agent_journal.store.catalog import GONE, Catalog
from agent_journal.store.registry import Registry
from agent_journal.store.summaries import Summaries, checkpoint_spacing
from agent_journal.store.topics import Sender
from agent_journal.streams import NoSuchTopic, Streams
from agent_journal.streams.forks import reset_in_child

# A reader that has folded this many records since the run's last summary saves a new one.
UNSAVED_RECORDS_MAX = 128

T = TypeVar("T")


class Store:
    """Safe to share between threads. Nothing is created until `prepare` is called."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.sender = Sender(streams)
        self.registry = Registry(streams, self.sender)
        self.decoder = Decoder(self.registry.find)
        self.catalog = Catalog(streams, self.sender, self.decoder)
        self.archive = Archive(streams)
        self.summaries = Summaries(self.views_folder, self.decoder)
        self._reset()
        reset_in_child(self, Store._reset)

    def _reset(self) -> None:
        self._prepared = False
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Make the journal ready for this version's records. Every writer calls it first."""
        with self._lock:
            if self._prepared:
                return
            if self.registry.journal_id() is None:
                # The identity is written last, so a reader that sees it knows the topics exist.
                self.streams.create(topics.SCHEMAS.topic)
                self.streams.create(topics.ALARMS.topic)
                self.streams.create(topics.CATALOG, topics.PARTITIONS)
                self.streams.create(topics.EFFECTS, topics.PARTITIONS)
            self.registry.publish()
            self._prepared = True

    def views_folder(self) -> Path | None:
        """Where this machine keeps its views of the journal; None if nothing was ever written."""
        journal_id = self.registry.journal_id()
        return None if journal_id is None else self.streams.local_folder(journal_id)

    def records(self, run_id: str, start: int = 0) -> Iterator[Record]:
        """A run's records, live or archived; none if there is no such run."""
        partition = topics.of_run(run_id)
        if self.registry.is_empty():
            return
        # Trust the catalog over the topic, which a frozen process may have recreated.
        if self.catalog.state(run_id) not in GONE:
            with suppress(NoSuchTopic):
                for record in self.streams.read(partition, start):
                    start = record.offset + 1
                    yield record
                return
        yield from self._archived(run_id, start)

    def read(self, run_id: str, to: int | None = None) -> Run:
        """The run as it is now, or no further than the event `to`, whether or not it exists."""
        run = Run(run_id, self.decoder)
        for record in self.records(run_id):
            if run.feed(record) and run.log.seq == to:
                break
        return run

    def load(self, run_id: str, to: int | None = None) -> Run:
        """The run as it is now, or as it was after the event `to`."""
        run = self.read(run_id, to)
        if not run.exists:
            raise self.no_such_run(run_id)
        if to is not None and run.log.seq != to:
            raise UsageError(f"Run {run_id} has no event {to}: give a seq from 1 to {run.log.seq}.")
        return run

    def from_summary(self, run_id: str, use: Callable[[Run], T]) -> T:
        """`use(run)`, at a cost that does not grow with the run, whether or not it exists.

        `use` gets the run's summary. If it needs the history, it is called again with the whole
        run, so it must be safe to repeat.
        """
        with suppress(HistoryNeeded):
            if (summary := self._current_summary(run_id)) is not None:
                return use(summary)
        run = self.read(run_id)
        self.update_summary(run)
        return use(run)

    def read_summary(self, run_id: str) -> Run:
        """Like `read`, but the run may lack its history."""
        return self.from_summary(run_id, lambda run: run)

    def load_summary(self, run_id: str, call_id: str | None = None) -> Run:
        """The run as it is now, for sending it a signal, perhaps about one call.

        It may lack its history. Raises `NoSuchRun` if there is no such run.
        """

        def checked(run: Run) -> Run:
            if not run.exists:
                raise self.no_such_run(run_id)
            call = run.state.open_calls.get(call_id or "")
            # Closed calls are history, and a business key may be held by one of them.
            if call_id is not None and (call is None or call.requests) and is_summary(run):
                raise HistoryNeeded(run_id)
            return run

        return self.from_summary(run_id, checked)

    def total_cost_usd(self, state: RunState) -> float | None:
        """The cost of a run and all its descendants. None if a model's price is not known."""
        costs = [state.totals.cost_usd if state.totals.model_turns else 0.0]
        costs += [self.total_cost_usd(self.read_summary(id).state) for id in state.children]
        return None if None in costs else sum(filter(None, costs), 0.0)

    def update_summary(self, run: Run) -> None:
        """Save a long run's summary, unless there is a recent one. A finished run keeps none."""
        if run.log.next_offset < UNSAVED_RECORDS_MAX:
            return
        if run.log.finished:
            self.summaries.forget_latest([run.id])
            return
        saved = (each.next_offset for each in self.summaries.of_run(run.id))
        if not any(0 <= run.log.next_offset - offset < UNSAVED_RECORDS_MAX for offset in saved):
            self.summaries.save(summary_of(run), {})

    def update_checkpoints(self, run: Run) -> None:
        """Save a checkpoint if one is due. Call it after each record that is fed to `run`."""
        records = run.log.next_offset
        if records % checkpoint_spacing(records) == 0 and not self.summaries.has_checkpoint(run):
            self.summaries.save_checkpoint(summary_of(run))

    def from_checkpoint(self, run_id: str, seq: int) -> tuple[Run, Iterator[Record]]:
        """The run at its last checkpoint up to `seq`, and its records since.

        Raises `HistoryNeeded` if this machine has no such checkpoint.
        """
        run = self.summaries.load_checkpoint(run_id, seq)
        if run is None or (records := self._records_after(run)) is None:
            raise HistoryNeeded(run_id)
        return run, records

    def refresh(self, run: Run) -> list[Event]:
        """Bring `run` up to date, and return the events that were new to it."""
        seq = run.log.seq
        try:
            return run.feed_all(self.records(run.id, run.log.next_offset))
        except HistoryNeeded:  # it is a summary, and must become the whole run
            run.__init__(run.id, self.decoder)
            return [event for event in run.feed_all(self.records(run.id)) if event.seq > seq]

    def events(self, log: LogFold, follow: bool = False) -> Iterator[Event]:
        """Feed `log` and yield its valid events; with `follow`, until the run finishes."""
        for record in self.records(log.run_id, log.next_offset):
            if event := log.feed(record):
                yield event
        if log.seq == 0 and not log.damage:
            raise self.no_such_run(log.run_id)
        if follow and not log.finished:
            yield from self._follow(log)

    def append_to_archived(self, run_id: str, frame: bytes) -> None:
        """Add a record to an archived run, by writing a longer copy of it.

        The earlier copy stays, for readers that are in it and for those of the first release.
        """
        while (entry := self.catalog.entry(run_id)) and entry.state == "archived":
            earlier = Location.parse(run_id, entry.location)
            added = Record(earlier.end, self.streams.now_ms(), frame)
            copy = self.archive.write(run_id, [*self.archive.read(run_id, earlier), added])
            mine = CatalogEntry(run_id=run_id, state="archived", location=copy._asdict())
            self.catalog.add(mine)
            if (current := self.catalog.entry(run_id)) == mine:
                return
            if current and current.state == "archived" and self._holds(run_id, added):
                return  # a later copy was made from this one
            self.archive.discard(run_id, copy)
        raise self.no_such_run(run_id)

    def require(self, run_id: str) -> None:
        """Raise `NoSuchRun` unless the catalog lists the run."""
        entry = self.catalog.entry(check_run_id(run_id))
        if entry is None or entry.state == "deleted":
            raise self.no_such_run(run_id)

    def no_such_run(self, run_id: str) -> NoSuchRun:
        if self.catalog.deleted([run_id]):
            return NoSuchRun(
                f"No such run: {run_id} has been deleted. `agent-journal runs` lists the rest."
            )
        known = [entry.run_id for entry in self.catalog.entries() if entry.run_id != run_id]
        nearest = [each for each in known if each.startswith(run_id)][-1:]
        nearest = nearest or difflib.get_close_matches(run_id, known, n=1, cutoff=0.5)
        remedy = f"Did you mean {nearest[0]}?" if nearest else "`agent-journal runs` lists them."
        return NoSuchRun(f"No such run: {run_id} (in {self.streams.address}). {remedy}")

    def close(self) -> None:
        self.summaries.close()
        self.streams.close()

    def _current_summary(self, run_id: str) -> Run | None:
        """The latest saved summary, plus the records since."""
        saved = self.summaries.of_run(run_id)
        if not saved or (loaded := self.summaries.load(run_id, saved[0])) is None:
            return None
        run, _ = loaded
        if (records := self._records_after(run)) is None:
            return None
        run.feed_all(records)
        self.update_summary(run)
        return run

    def _records_after(self, summary: Run) -> Iterator[Record] | None:
        """None if the summary does not fit the run, which was then erased or restored."""
        records = self.records(summary.id, summary.log.next_offset - 1)
        if (last := next(records, None)) and summary.ends_with(last):
            return records
        self.summaries.forget([summary.id])
        return None

    def _holds(self, run_id: str, record: Record) -> bool:
        return record in self._archived(run_id, record.offset)

    def _archived(self, run_id: str, start: int) -> Iterator[Record]:
        entry = self.catalog.entry(run_id)
        if entry is None or entry.state != "archived":
            return
        if start < (location := Location.parse(run_id, entry.location)).end:
            try:
                yield from (r for r in self.archive.read(run_id, location) if r.offset >= start)
            except Damaged:
                if self.catalog.deleted([run_id]):  # deleted during this read
                    raise self.no_such_run(run_id) from None
                raise

    def _follow(self, log: LogFold) -> Iterator[Event]:
        with closing(self.streams.tail()) as tail:
            tail.follow({topics.of_run(log.run_id): log.next_offset})
            while not log.finished:
                batch = tail.poll(0.5)
                for records in batch.values():
                    yield from filter(None, map(log.feed, records))
                if not batch and self.catalog.state(log.run_id) in GONE:
                    yield from filter(
                        None, map(log.feed, self.records(log.run_id, log.next_offset))
                    )
                    if not log.finished:
                        raise self.no_such_run(log.run_id)


def read_timeline(store: Store, run_id: str) -> Timeline:
    """Read a whole run, to move about in it."""
    log = LogFold(run_id, store.decoder)
    return Timeline(run_id, list(store.events(log)), log.damage)
