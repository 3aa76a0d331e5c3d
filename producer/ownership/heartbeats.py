"""Heartbeats. A timer sends them, so that a blocked tool does not silence its run."""

import logging
import threading
import time
from typing import Any

from agent_journal.producer.ownership.writer import Writer
from agent_journal.producer.threads import in_pool, in_thread, is_in_event_loop
from agent_journal.producer.timers import call_at
from agent_journal.schemas.errors import Damaged, Fenced, Unavailable
from agent_journal.schemas.events import Heartbeat

# A tool may move its marker in a tight loop; moves closer together than this share a heartbeat.
MARKER_GAP_S = 0.1
RETRY_S = 0.1

_log = logging.getLogger("agent_journal")


class Heartbeats:
    """Sends one when the progress marker moves, and after a third of the lease with no event."""

    def __init__(self, writer: Writer, lease_s: float) -> None:
        self._writer = writer
        self._quiet_s = max(0.01, lease_s / 3)
        self._marked = self._written = (writer.state.marker, writer.state.progress)
        """The marker and its data: as they are now, and as they were last written."""
        self._flushed_at = float("-inf")
        self._flushing = threading.Lock()
        self.activity: str | None = None
        """What the owner is waiting for, where the other events do not say."""
        self._check()

    def mark(self, marker: str, progress: Any = None) -> None:
        """Set the progress marker. It never blocks an event loop."""
        self._marked = (marker, progress)
        if time.monotonic() - self._flushed_at < MARKER_GAP_S:
            return
        if not is_in_event_loop():
            self.flush()
        elif self._flushing.acquire(blocking=False):
            in_thread(self.flush, "progress").add_done_callback(lambda _: self._flushing.release())

    def flush(self) -> None:
        """Write the marker, if it has changed since it was last written."""
        with self._writer.lock:
            if self._marked != self._written:
                self._flushed_at = time.monotonic()
                self.send()

    def send(self) -> None:
        with self._writer.lock:
            marked = self._marked
            progress = None if marked == self._written else marked[1]
            self._written = marked
            self._writer.append(
                Heartbeat(marker=marked[0], activity=self.activity, progress=progress)
            )

    def _check(self) -> None:
        """It runs on the timers' thread, so a write is left to another."""
        if self._writer.closed.is_set():
            return
        if (due := self._writer.wrote_at + self._quiet_s) > time.monotonic():
            call_at(due, self._check)
            return
        try:
            in_pool(self._send_if_quiet)
        except RuntimeError:  # the process has too many threads just now
            call_at(time.monotonic() + RETRY_S, self._check)

    def _send_if_quiet(self) -> None:
        writer = self._writer
        try:
            with writer.lock:
                if time.monotonic() - writer.wrote_at >= self._quiet_s:
                    self.send()
        except (Fenced, Damaged):
            return  # the owner finds out at its next append
        except Exception as error:
            if not isinstance(error, Unavailable):
                _log.warning("A heartbeat of run %s failed: %r", writer.run.id, error)
            call_at(time.monotonic() + self._quiet_s, self._check)
        else:
            call_at(writer.wrote_at + self._quiet_s, self._check)
