"""Ctrl-C: it stops a run at once, unless that would leave an effect in doubt."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from agent_journal.producer.ownership.controls import Controls

# How long a running effect may take to finish after Ctrl-C, before it is left in doubt.
GRACE_S = 5.0
_STDERR = 2


@contextmanager
def grace_on_signals(controls: Controls, *numbers: signal.Signals) -> Iterator[list[int]]:
    """Stop the run on these signals. Yields a list of those that have arrived."""
    timers: list[threading.Timer] = []
    arrived: list[int] = []

    def on_signal(number: int, _frame: FrameType | None) -> None:
        arrived.append(number)
        controls.stopping.set()
        if len(arrived) > 1 or not controls.running_effects:
            raise KeyboardInterrupt
        notice = (
            f"\nGiving the running tool {GRACE_S:g} s to finish. Ctrl-C again leaves it in doubt.\n"
        )
        os.write(_STDERR, notice.encode())  # print could be what was interrupted
        timers.append(timer := threading.Timer(GRACE_S, os.kill, (os.getpid(), signal.SIGINT)))
        timer.daemon = True
        timer.start()

    earlier = {each: signal.signal(each, on_signal) for each in numbers}
    try:
        yield arrived
    finally:
        for timer in timers:
            timer.cancel()
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def grace_on_ctrl_c(controls: Controls) -> Iterator[None]:
    """The same in a program that leaves Ctrl-C to Python. It still gets the interrupt."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    with grace_on_signals(controls, signal.SIGINT) as arrived:
        try:
            yield
        finally:
            if arrived:
                controls.stopping.clear()  # the program may catch the interrupt, and continue
                raise KeyboardInterrupt from None
