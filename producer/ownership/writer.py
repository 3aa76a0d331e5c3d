"""Appending events to a run. An append returns once this worker is confirmed as still the owner."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from agent_journal.replay.run import Run, damaged
from agent_journal.replay.state import RunState
from agent_journal.schemas.base import UNSTAMPED, Record, now
from agent_journal.schemas.codec import Encoded, encode_and_read
from agent_journal.schemas.entries import CatalogEntry
from agent_journal.schemas.errors import Fenced, Unavailable
from agent_journal.schemas.events import Event, ModelTurn, RunFinished, RunReleased
from agent_journal.schemas.vocabulary import ReleaseReason
from agent_journal.store import topics
from agent_journal.store.catalog import GONE
from agent_journal.store.store import Store
from agent_journal.streams import NoSuchTopic

# After a silence this long, another worker may have finished the run, and it may be archived.
# It is half the shortest grace period that the archiver accepts.
SILENCE_CHECKED_S = 5.0

EventT = TypeVar("EventT", bound=Event)


class Writer:
    """Writes under one claim's token. Threads may share it: hold `lock` to decide and write."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store = store
        self.run = run
        self.token = secrets.token_hex(8)
        self.lock = threading.RLock()
        self.closed = threading.Event()
        """Set once this writer has released the run, finished it, or been fenced."""
        self.wrote_at = float("-inf")
        """When an append was last acknowledged, on the monotonic clock."""
        self.listeners: list[Callable[[Event], None]] = []
        self._partition = topics.of_run(run.id)
        self._unconfirmed: tuple[int, list[Encoded]] | None = None
        """Events that are not confirmed yet, and the seq that they follow."""
        self._fold_is_suspect = False

    @property
    def state(self) -> RunState:
        return self.run.state

    def append(self, event: EventT) -> EventT:
        """Write one event, and return it as every reader will see it."""
        return cast(EventT, self.append_all([event])[0])

    def append_all(self, events: list[Event], *, sync: bool = True) -> list[Event]:
        """Write events with one sync. Raises `Fenced` if the run has passed to another owner.

        A lone turn changes nothing in the world, so it may share the next event's sync.
        """
        with self.lock:
            self._recover()
            run = self.run
            moment = now()
            encoded = [
                encode_and_read(
                    event,
                    run_id=run.id,
                    seq=seq,
                    writer=self.token,
                    time=moment if event.time == UNSTAMPED else event.time,
                )
                for seq, event in enumerate(events, start=run.log.seq + 1)
            ]
            self._unconfirmed = (run.log.seq, encoded)
            is_lone_turn = len(events) == 1 and type(events[0]) is ModelTurn
            return self._send(sync=sync and not is_lone_turn)

    def refresh(self) -> None:
        """Read what others have written. Appending does that too, at no cost."""
        with self.lock:
            self._recover()
            self._read_back()
            self._check_still_owner()

    def release(
        self, reason: ReleaseReason, detail: str | None = None, hold_ms: int | None = None
    ) -> None:
        self.append(RunReleased(reason=reason, detail=detail, hold_ms=hold_ms))
        self.store.update_summary(self.run)  # for whoever sends it a signal from this machine

    def finish(self, ending: RunFinished) -> None:
        self.append(ending)
        self.store.update_summary(self.run)
        # Only a hint for the archiver: readers learn of the end from the run itself.
        with suppress(Unavailable):
            self.store.catalog.add(CatalogEntry(run_id=self.run.id, state="finished"))

    def _recover(self) -> None:
        """Finish what an exception interrupted, before any other event takes its seq."""
        if self.closed.is_set():
            raise self._fenced()
        if self._fold_is_suspect:
            records = list(self.store.records(self.run.id))
            suspect = self.run
            self.run = type(suspect)(suspect.id, self.store.decoder)
            self.run.feed_all(each for each in records if each.offset < suspect.log.next_offset)
            self.run.folds = suspect.folds  # they have had the events so far
            suspect.folds = {}
            self.run.feed_all(records)
            self._fold_is_suspect = False
        if self._unconfirmed:
            self._send()
            self._check_still_owner()

    def _send(self, sync: bool = True) -> list[Event]:
        log = self.run.log
        after_seq, encoded = self._unconfirmed or (log.seq, [])
        last_seq = after_seq + len(encoded)
        encoded = encoded[max(0, log.seq - after_seq) :]
        frames = [each.frame for each in encoded]
        try:
            landed = self.store.sender.send(self._partition, frames, sync=sync) if frames else []
        except NoSuchTopic:
            raise self._fenced("its topic is gone") from None
        self._fold_is_suspect = True  # until it is through: Ctrl-C can stop a fold half way
        if landed is None or not _start_at(landed, log.next_offset):
            folded = self.store.refresh(self.run)
        elif len(landed) == len(encoded):
            folded = map(self.run.feed, landed, [each.record for each in encoded])
        else:  # some went in chunks
            folded = self.run.feed_all(landed)
        written = [event for event in folded if event and event.writer == self.token]
        self._fold_is_suspect = False
        self._unconfirmed = None
        return self._confirm(written, last_seq)

    def _confirm(self, written: list[Event], last_seq: int) -> list[Event]:
        moment = time.monotonic()
        silent_s, self.wrote_at = moment - self.wrote_at, moment
        if written and type(written[-1]) in (RunReleased, RunFinished):
            self.closed.set()
        else:
            self._check_still_owner()
            if self.run.log.seq < last_seq:
                raise self._fenced("its topic no longer holds what was written")
            if silent_s > SILENCE_CHECKED_S:
                self._check_catalog()
        for event in written:
            for listener in self.listeners:
                listener(event)
        return written

    def _read_back(self) -> None:
        self._fold_is_suspect = True
        self.store.refresh(self.run)
        self._fold_is_suspect = False

    def _check_still_owner(self) -> None:
        log = self.run.log
        if log.damage:
            self.closed.set()
            raise damaged(self.run)
        if log.owner_token != self.token:
            raise self._fenced()

    def _check_catalog(self) -> None:
        entry = self.store.catalog.entry(self.run.id)
        if entry is not None and entry.state in GONE:
            raise self._fenced(f"it has been {entry.state}")

    def _fenced(self, why: str | None = None) -> Fenced:
        self.closed.set()
        log = self.run.log
        if why is None and log.owner and log.owner_token != self.token:
            why = f"process {log.owner.pid} on {log.owner.host} claimed it at seq {log.claim_seq}"
        return Fenced(
            f"This worker no longer owns run {self.run.id}: {why or f'it is {self.state.status}'}. "
            f"`agent-journal replay {self.run.id}` shows its state."
        )


def _start_at(records: list[Record], first: int) -> bool:
    """Whether they landed from that offset on, with none between. Their offsets only rise."""
    last = first + len(records) - 1
    return not records or (records[0].offset == first and records[-1].offset == last)
