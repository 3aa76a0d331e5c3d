"""Timers that share one thread. Thousands of waiting threads would slow a whole process."""

import os
import sched
import threading
from collections.abc import Callable
from functools import cache
from weakref import WeakMethod

WAIT_S_MAX = 3600.0


def call_at(due: float, method: Callable[[], None]) -> None:
    """Call a bound method at this monotonic time, unless its object has been freed by then.

    The method must neither block nor raise. A forked child does not inherit its parent's timers.
    """
    _timers_of(os.getpid()).add(due, WeakMethod(method))


class _Timers:
    def __init__(self) -> None:
        self._scheduler = sched.scheduler()
        self._added = threading.Event()
        threading.Thread(target=self._run, name="timers", daemon=True).start()

    def add(self, due: float, method: WeakMethod[Callable[[], None]]) -> None:
        self._scheduler.enterabs(due, 0, _call_if_alive, (method,))
        self._added.set()

    def _run(self) -> None:
        while True:
            self._added.clear()
            wait_s = self._scheduler.run(blocking=False)
            self._added.wait(WAIT_S_MAX if wait_s is None else min(wait_s, WAIT_S_MAX))


def _call_if_alive(reference: WeakMethod[Callable[[], None]]) -> None:
    if (method := reference()) is not None:
        method()


@cache
def _timers_of(_pid: int) -> _Timers:
    return _Timers()
