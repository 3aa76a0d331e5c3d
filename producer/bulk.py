"""Writing a history that is known in advance, such as an imported transcript or a fork."""

from contextlib import suppress

from agent_journal.producer.ownership import claims
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas.entries import CatalogEntry
from agent_journal.schemas.errors import JournalError, RunBusy
from agent_journal.schemas.events import Event, RunFinished, RunStarted
from agent_journal.schemas.vocabulary import ReleaseReason
from agent_journal.store.store import Store


class BulkWriter:
    """Owns a run while its events are appended in batches. It runs nothing and guards nothing."""

    def __init__(self, store: Store, run: Run, started: RunStarted, *, sync: bool = True) -> None:
        """Start the run, or claim it to add more. Without `sync`, only `finish` waits for the disk.

        Raises `RunBusy` if another process owns the run or has finished it.
        """
        writer = claims.claim_writer(store, run, started.owner, started, sync=sync)
        if writer is None:
            raise RunBusy(f"Run {run.id} has been finished by another process.")
        self._writer = writer
        self._sync = sync

    @property
    def state(self) -> RunState:
        return self._writer.state

    def append(self, events: list[Event]) -> None:
        self._writer.append_all(events, sync=self._sync)

    def finish(self, ending: RunFinished) -> None:
        """Append the last event. The catalog entry then brings the whole run to the disk."""
        self.append([ending])
        self._writer.store.catalog.add(CatalogEntry(run_id=self.state.run_id, state="finished"))

    def release(self, reason: ReleaseReason, detail: str | None = None) -> None:
        """Release the run, if it is still owned and the journal can be written."""
        try:
            if not self._writer.closed.is_set():
                with suppress(JournalError):
                    self._writer.release(reason, detail)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Stop without writing anything more."""
        claims.abandon(self._writer)
