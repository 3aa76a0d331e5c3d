"""A subscriber is one consumer as a runtime holds it: with its view and its share of the runs."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from agent_journal.consumers.consumer import (
    Consumer,
    ConsumerWithJob,
    Context,
    Fleet,
    memory_key,
    run_of,
)
from agent_journal.consumers.discovery import RunDiscovery, ViewCleared
from agent_journal.consumers.lag import is_current_at
from agent_journal.consumers.view import Position, View, view_path
from agent_journal.replay.summary import HistoryNeeded
from agent_journal.schemas.errors import Unavailable
from agent_journal.schemas.events import Event
from agent_journal.store import topics
from agent_journal.store.store import Store
from agent_journal.streams import Membership

ALL_PARTITIONS = frozenset(range(topics.PARTITIONS))

_log = logging.getLogger("agent_journal")


class Meter:
    """A context for a subscriber's work. It tells a runtime which one is slow or has failed."""

    def __init__(self) -> None:
        self.busy_s = 0.0
        self.limit_s = math.inf
        self.failure: Exception | None = None
        self._began = 0.0

    def restart(self, limit_s: float) -> None:
        self.busy_s = 0.0
        self.limit_s = limit_s
        self.failure = None

    @property
    def is_over_limit(self) -> bool:
        return self.busy_s > self.limit_s

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.busy_s += time.monotonic() - self._began
        if isinstance(error, Exception) and not isinstance(error, HistoryNeeded | ViewCleared):
            self.failure = error


class Subscriber:
    """With no `membership`, it is given every run."""

    def __init__(
        self, consumer: Consumer, store: Store, view: View, membership: Membership | None = None
    ) -> None:
        self.consumer = consumer
        self.name = consumer.name
        self.view = view
        self.db = view.db
        self.discovery = RunDiscovery(consumer, store, view)
        self.memory_key = memory_key(consumer)
        self.meter = Meter()
        self.blocked_at: dict[str, float] = {}
        """The runs in which its handler has failed, each with the time of the failure."""
        self.handles = _overrides(consumer, "handle")
        self.catches_up = _overrides(consumer, "caught_up")
        self.ticks = _overrides(consumer, "tick")
        self.tick_due = 0.0
        self._store = store
        self._membership = membership

    def partitions(self) -> frozenset[int]:
        """The catalog partitions whose runs it should handle now."""
        with self.meter:
            return frozenset(self._membership.owned()) if self._membership else ALL_PARTITIONS

    def positions(self, run_ids: list[str]) -> list[Position]:
        """Its positions in those of the runs that it can be given now."""
        with self.meter:
            return [at for at in self.view.positions_in(run_ids) if self.wants(at)]

    def wants(self, position: Position) -> bool:
        is_open = position.phase != "done" and position.run_id not in self.blocked_at
        return is_open and position.number in self.discovery.readers

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction on its view. Only beginning and committing count as its own work."""
        with ExitStack() as transaction:
            with self.meter:
                transaction.enter_context(self.view.writing())
            yield
            with self.meter:
                transaction.close()

    def block(self, position: Position, problem: str) -> None:
        """Record and log the error that blocks a run. Call it inside the `except` clause."""
        self.blocked_at[position.run_id] = time.monotonic()
        if self.view.block(position, problem):
            where = (self.name, position.run_id, problem)
            _log.error("Consumer %s is blocked in run %s, at %.1000s", *where)
            _log.debug("The consumer's traceback", exc_info=True)

    def tick(self, awake: Iterable[Context]) -> bool:
        """Call `tick`. Returns whether the consumer wants another call at once."""
        has_read = partial(is_current_at, self._store, self.view)
        fleet = Fleet(self.db, self._store, awake, self.discovery.owns, has_read)
        with self.meter:
            try:
                with self.view.writing():
                    return self.consumer.tick(fleet) is True
            except (Unavailable, HistoryNeeded):
                raise
            except Exception as error:
                _log.error("The tick of consumer %s raised %r", self.name, error)
                _log.debug("The consumer's traceback", exc_info=True)
                return False

    def finish_job(self) -> None:
        """Do all that the consumer's job has to do now, if it has one."""
        if isinstance(self.consumer, ConsumerWithJob):
            while self.consumer.job(self.view, self._store, self.discovery.owns):
                pass

    @contextmanager
    def running_job(self) -> Iterator[None]:
        """Run the consumer's job, if it has one, on a thread of its own."""
        if not isinstance(self.consumer, ConsumerWithJob):
            yield
            return
        stopping = threading.Event()
        thread = threading.Thread(
            target=self._repeat_job, args=(self.consumer, stopping), name=self.name, daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def _repeat_job(self, consumer: ConsumerWithJob, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                with closing(View(self.view.path)) as view:
                    while not stopping.is_set():
                        if not consumer.job(view, self._store, self.discovery.owns):
                            stopping.wait(consumer.tick_s)
            except Exception as error:
                _log.warning("Consumer %s will try again. %s", self.name, error)
                _log.debug("The consumer's traceback", exc_info=True)
                stopping.wait(consumer.tick_s)


class Delivery:
    """Gives one batch of a run to one subscriber. Use it inside `subscriber.writing()`."""

    def __init__(self, subscriber: Subscriber, ctx: Context, position: Position) -> None:
        self.subscriber = subscriber
        self.is_open = True
        """False once the subscriber has stopped, so that it must read the run again later."""
        self._ctx = ctx
        self._position = position
        self._seq = position.seq

    def handle(self, event: Event) -> None:
        subscriber = self.subscriber
        if event.seq <= self._seq:
            self._call(subscriber.consumer.recall, event, self._ctx)
        elif not subscriber.handles or self._write(subscriber.consumer.handle, event, self._ctx):
            self._seq = event.seq
        if subscriber.meter.is_over_limit:
            self.stop()

    def finish(self) -> None:
        """Call `caught_up`, and move the position."""
        run = run_of(self._ctx)
        log = run.log
        position = self._position._replace(seq=self._seq, error=None)
        # Another process that shares the view may be ahead, and its rows must not be replaced.
        if log.next_offset < position.next_offset:
            return
        is_wanted = run.exists and self.subscriber.catches_up
        if is_wanted and not self._write(self.subscriber.consumer.caught_up, self._ctx):
            return
        if self._ctx.ignored:
            self._save(position._replace(phase="done"))
        elif log.next_offset > position.next_offset or self._position.error:
            phase = "finished" if log.finished else "awake" if log.owner else "asleep"
            self._save(position._replace(next_offset=log.next_offset, phase=phase))

    def stop(self) -> None:
        """End the batch early. The events that were handled stay handled."""
        if self.is_open and self._seq > self._position.seq:
            self._save(self._position._replace(seq=self._seq))
        self.is_open = False

    def fail(self, error: Exception) -> None:
        """Block the run for this subscriber. Call it inside the `except` clause."""
        self.is_open = False
        problem = f"seq {run_of(self._ctx).log.seq}: {type(error).__name__}: {error}"
        with self.subscriber.meter:
            self.subscriber.block(self._position._replace(seq=self._seq), problem)

    def _save(self, position: Position) -> None:
        view = self.subscriber.view
        with self.subscriber.meter:
            if (position.phase, position.error) == (self._position.phase, self._position.error):
                view.advance(position.run_id, position.seq, position.next_offset)
            else:
                view.save(position)
        self._position = position

    def _write(self, hook: Callable[..., None], *args: object) -> bool:
        if self.subscriber.consumer._is_idempotent:
            return self._call(hook, *args)
        return self._call(_in_savepoint, self._ctx, hook, *args)

    def _call(self, hook: Callable[..., None], *args: object) -> bool:
        meter = self.subscriber.meter
        try:
            with meter:
                hook(*args)
        except HistoryNeeded:
            raise
        except Exception as error:
            meter.failure = None  # it blocks only this run
            self.fail(error)
        return self.is_open


def _in_savepoint(ctx: Context, hook: Callable[..., None], *args: object) -> None:
    ctx.db.execute("SAVEPOINT handler")
    try:
        hook(*args)
    except Exception:
        ctx.db.execute("ROLLBACK TO handler")
        raise
    finally:
        if ctx.db.in_transaction:
            ctx.db.execute("RELEASE handler")


def _overrides(consumer: Consumer, method: str) -> bool:
    return getattr(getattr(consumer, method), "__func__", None) is not getattr(Consumer, method)


def open_view(consumer: Consumer, store: Store, rebuild: bool = False) -> View | None:
    """The consumer's view, with its tables. None for a journal that has never been written."""
    if (path := view_path(store, consumer.name)) is None:
        return None
    view = View(path)
    with view.writing():  # in one transaction, so that other instances never find a table missing
        if rebuild:
            view.clear()
        consumer.setup(view.db)
    return view


@contextmanager
def subscribed(
    consumer: Consumer, store: Store, *, rebuild: bool = False, shared: bool = True
) -> Iterator[Subscriber]:
    """A subscriber that is ready to follow. If `shared`, it divides the runs with its group."""
    store.prepare()
    view = open_view(consumer, store, rebuild)
    assert view is not None
    with closing(view), ExitStack() as stack:
        membership = None
        if shared and consumer.shared:
            membership = store.streams.join(consumer.name, topics.CATALOG)
            stack.callback(membership.close)
        subscriber = Subscriber(consumer, store, view, membership)
        with subscriber.running_job():
            yield subscriber
