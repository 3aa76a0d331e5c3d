"""Tracks a program's parallel steps, so that one branch's sleep does not stop the others."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# A branch that begins no step for this long after its last is taken to have ended.
QUIET_S = 0.25


class Branches:
    """A program's threads and tasks are unknown to the journal, which sees only their steps."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps = 0
        self._waiting = 0
        self._is_parallel = False
        self._last_step_at = 0.0

    @property
    def are_working(self) -> bool:
        """Whether a branch is in a step that is not just waiting, or may be about to begin one."""
        with self._lock:
            is_recent = self._is_parallel and time.monotonic() - self._last_step_at < QUIET_S
            return self._steps > self._waiting or is_recent

    def begin_step(self) -> None:
        with self._lock:
            self._steps += 1
            self._is_parallel |= self._steps > 1

    def end_step(self) -> None:
        with self._lock:
            self._steps -= 1
            self._last_step_at = time.monotonic()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks the caller's step as idle."""
        with self._lock:
            self._waiting += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiting -= 1
