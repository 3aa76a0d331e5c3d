"""Running many consumers in one process, so that they share one fold and none delays the others.

A consumer that is slow or fails leaves the shared runtime, runs alone for a while, and joins again.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from agent_journal.consumers.consumer import Consumer, memory_key
from agent_journal.consumers.followed import RuntimeSettings
from agent_journal.consumers.runtime import Runtime
from agent_journal.consumers.subscriber import Subscriber, subscribed
from agent_journal.store.store import Store

ALONE_S = 300.0
RESTART_AFTER_S = 5.0
# A consumer that gets its share of the runs after the others have begun must read them again.
SHARE_WAIT_S = 1.0
SHARE_POLL_S = 0.02

Factory = Callable[[], Consumer]

_log = logging.getLogger("agent_journal")


@dataclass(eq=False)
class Member:
    """One consumer of a group. `factory` makes a new instance for each start."""

    name: str
    factory: Factory
    shared: bool = True
    """Whether it divides the runs with other instances of its name."""
    _removed: threading.Event = field(default_factory=threading.Event)
    _started: threading.Event = field(default_factory=threading.Event)


def follow_all(
    members: Sequence[Member],
    store: Store,
    stopping: threading.Event,
    settings: RuntimeSettings | None = None,
    on_idle: Callable[[], object] = lambda: None,
) -> None:
    """Run these consumers until `stopping` is set. `on_idle` is as in `Runtime.forever`."""
    by_name = {member.name: member for member in members}
    runtime = Runtime(store, settings=settings)

    def on_removed(subscriber: Subscriber) -> None:
        cause = subscriber.meter.failure or "It is slow."
        _log.warning("Consumer %s will run apart from the others. %s", subscriber.name, cause)
        by_name[subscriber.name]._removed.set()

    with ExitStack() as stack:
        for member in members:
            run = partial(_run_member, member, runtime, store, stopping, settings)
            arguments = (f"Consumer {member.name}", run, stopping)
            thread = threading.Thread(target=_restart_on_error, args=arguments, daemon=True)
            thread.start()
            stack.callback(thread.join)
        for member in members:
            stack.callback(member._removed.set)
        stack.callback(stopping.set)
        # Consumers that start together read the journal together.
        deadline = time.monotonic() + RESTART_AFTER_S
        for member in members:
            member._started.wait(deadline - time.monotonic())
        run = partial(runtime.forever, stopping.is_set, on_removed, on_idle)
        _restart_on_error("The consumers' runtime", run, stopping)


def _run_member(
    member: Member,
    runtime: Runtime,
    store: Store,
    stopping: threading.Event,
    settings: RuntimeSettings | None,
) -> None:
    """One turn in the shared runtime, and one alone."""
    consumer = member.factory()
    # A consumer that needs whole runs would keep the others from using summaries.
    can_share = memory_key(consumer) is not None
    if can_share:
        with subscribed(consumer, store, shared=member.shared) as subscriber:
            deadline = time.monotonic() + SHARE_WAIT_S
            while not subscriber.partitions() and time.monotonic() < deadline:
                time.sleep(SHARE_POLL_S)
            runtime.joining.put(subscriber)
            member._started.set()
            member._removed.wait()
            member._removed.clear()
        consumer = member.factory()
    member._started.set()
    back_at = time.monotonic() + ALONE_S
    if not stopping.is_set():
        with subscribed(consumer, store, shared=member.shared) as subscriber:
            alone = Runtime(store, [subscriber], settings)
            alone.forever(lambda: stopping.is_set() or (can_share and time.monotonic() > back_at))


def _restart_on_error(name: str, job: Callable[[], None], stopping: threading.Event) -> None:
    while not stopping.is_set():
        try:
            job()
        except Exception as error:
            _log.error("%s failed, and will start again: %s", name, error)
            _log.debug("The consumer's traceback", exc_info=True)
            stopping.wait(RESTART_AFTER_S)
