"""The `Consumer` base class, and the objects that its methods receive."""

import inspect
import json
import re
import sqlite3
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from agent_journal.consumers.view import View, rewind
from agent_journal.replay import decisions
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas.events import Event
from agent_journal.store import signals
from agent_journal.store.store import Store
from agent_journal.store.summaries import version_of


@dataclass(eq=False)
class Context:
    """One run, as a consumer's methods receive it. The runtime creates it.

    Attributes:
        db: The consumer's own database. Writes commit in one transaction with the consumer's
            position, so each happens exactly once. Do not commit or roll back yourself.
        memory: A dict for your own use, kept while the run is in memory. It starts empty when the
            run is read again, and `Consumer.recall` can then refill it.
        ignored: Set it to True to receive no more of this run.
    """

    db: sqlite3.Connection
    _run: Run
    _store: Store
    memory: dict[str, Any] = field(default_factory=dict)
    ignored: bool = False

    @property
    def state(self) -> RunState:
        """The run's state after the current event."""
        return self._run.state

    def alarm(self, kind: str, summary: str = "", seqs: Iterable[int] = ()) -> None:
        """Raise an alarm at the current event. A repeat of the same kind there has no effect.

        Args:
            kind: A short name for the problem, such as "leak".
            summary: A sentence for the person who reads the alarm. Defaults to `kind`.
            seqs: The events that show the problem.

        Raises:
            Unavailable: The journal cannot be written now. Let it propagate: the runtime
                retries the event.
        """
        alarm = decisions.alarm(kind, self.state.seq, summary or kind, list(seqs))
        signals.raise_alarm(self._store, self._run, alarm)


@dataclass(eq=False)
class Fleet:
    """The argument of `Consumer.tick`.

    Attributes:
        db: The consumer's own database. Writes commit when `tick` returns.
    """

    db: sqlite3.Connection
    _store: Store
    _awake: Iterable[Context]
    _owns: Callable[[str], bool]
    _has_read_until: Callable[[int], bool]

    @cached_property
    def awake(self) -> list[Context]:
        """This instance's runs that have an owner, each read to its end."""
        return list(self._awake)


# The built-in consumers need more than the public members. These functions are internal.


def run_of(ctx: Context) -> Run:
    return ctx._run


def set_run(ctx: Context, run: Run) -> None:
    ctx._run = run


def store_of(source: Context | Fleet) -> Store:
    return source._store


def owns(fleet: Fleet, run_id: str) -> bool:
    """Whether the run is assigned to this instance of the consumer."""
    return fleet._owns(run_id)


def has_read_until(fleet: Fleet, time_ms: int) -> bool:
    """Whether the view has processed every record up to this broker time. It is slow."""
    return fleet._has_read_until(time_ms)


class Consumer:
    """A handler for the events of every run, with an SQLite database of its own (its view).

    Subclass it, override the methods that you need, and run it with
    `agent-journal consume FILE.py:CLASS`. It receives every valid event at least once, in order
    within each run. The keyword arguments of your `__init__` become flags of that command.

    Attributes:
        name: Names the view. Instances with the same name share the view and divide the runs
            between them. The default for `ToolErrors` is "tool-errors".
        shared: If False, each instance follows every run.
        skips: Runs in these states are not read, and are removed from the view.
        tick_s: The seconds between calls of `tick`.
        prompt: If True, new records are gathered for 10 ms and not up to 100, at a higher cost.
    """

    name: ClassVar[str]
    shared: ClassVar[bool] = True
    skips: ClassVar[tuple[Literal["finished", "archived"], ...]] = ()
    tick_s: ClassVar[float] = 1.0
    prompt: ClassVar[bool] = False
    # For built-in consumers. `ctx.state` may then be a summary, and `ctx.memory` is saved with it,
    # so it must hold only plain data and objects from `replay` and `schemas`.
    _uses_summaries: ClassVar[bool] = False
    # Also for built-in consumers. If all its writes are safe to repeat, it needs no savepoints.
    _is_idempotent: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()

    def setup(self, db: sqlite3.Connection) -> None:
        """Create your tables, if they do not exist. Called at each start.

        Args:
            db: The consumer's database.
        """

    def handle(self, event: Event, ctx: Context) -> None:
        """Process one new event.

        If it raises, this event's writes are rolled back and the event is retried later. Only
        this run is blocked meanwhile.

        Args:
            event: The event. `event.type` names its class.
            ctx: The run, with its state after the event.
        """

    def recall(self, event: Event, ctx: Context) -> None:
        """Refill `ctx.memory` from an event that was already handled, when a run is read again.

        Args:
            event: The event. Its writes are already in the database.
            ctx: The run, with its state after the event.
        """

    def caught_up(self, ctx: Context) -> None:
        """Called after each batch of a run's records, even one that holds only signals.

        Args:
            ctx: The run, with its state after the batch.
        """

    def tick(self, fleet: Fleet) -> bool | None:
        """Do periodic work. Called every `tick_s` seconds, and before `--until-idle` ends.

        Args:
            fleet: The consumer's database, and the runs that have an owner.

        Returns:
            True to be called again at once.
        """

    def forget(self, run_id: str, db: sqlite3.Connection) -> None:
        """Remove a deleted run. The default deletes its rows from each table with a `run_id`.

        Args:
            run_id: The run that was deleted, or that reached a state in `skips`.
            db: The consumer's database.
        """
        tables = db.execute(
            """SELECT tables.name FROM sqlite_master AS tables, pragma_table_info(tables.name) AS c
            WHERE tables.type = 'table' AND c.name = 'run_id' AND tables.name != '_positions'"""
        ).fetchall()
        for (table,) in tables:
            quoted = table.replace('"', '""')
            db.execute(f'DELETE FROM "{quoted}" WHERE run_id = ?', (run_id,))


class ConsumerWithJob(Consumer):
    """A consumer with slow periodic work, which must not hold its view's lock or delay others."""

    def job(self, view: View, store: Store, owns: Callable[[str], bool]) -> bool:
        """Called every `tick_s` seconds on a thread of its own, and before `--until-idle` ends.

        It runs outside any transaction, so it writes inside `view.writing()`. `owns` says whether
        a run is assigned to this instance. Return True to be called again at once.
        """
        raise NotImplementedError


@dataclass
class ConfigurableConsumer(Consumer):
    """A consumer whose fields are settings, stored in its view. New settings reprocess all runs."""

    def __post_init__(self) -> None:
        self._uses_stored = False

    @classmethod
    def with_stored_settings(cls) -> Self:
        """For a command that only updates the view, and must not change its settings."""
        consumer = cls()
        consumer._uses_stored = True
        return consumer

    def setup(self, db: sqlite3.Connection) -> None:
        db.execute("CREATE TABLE IF NOT EXISTS settings (id INTEGER PRIMARY KEY, json TEXT)")
        row = db.execute("SELECT json FROM settings").fetchone()
        stored = json.loads(row[0]) if row else None
        if stored and self._uses_stored:
            vars(self).update(stored)
        elif stored != asdict(self):
            rewind(db)
            db.execute("REPLACE INTO settings VALUES (1, ?)", (json.dumps(asdict(self)),))


def memory_key(consumer: Consumer) -> str | None:
    """Names a consumer's memory in saved summaries. It changes with its code and its settings."""
    if not consumer._uses_summaries:
        return None
    code = version_of(Path(inspect.getfile(type(consumer))))
    settings = asdict(consumer) if isinstance(consumer, ConfigurableConsumer) else {}
    return " ".join(map(str, (consumer.name, code, *settings.values())))


def erase_from_views(store: Store, run_ids: Collection[str]) -> None:
    """Remove deleted runs from every view on this machine, even if its consumer is not running."""
    folder = store.views_folder()
    for path in sorted(folder.glob("*.db")) if folder else ():
        with closing(View(path)) as view:
            # A consumer's own `forget` is called too, when it next reads the catalog.
            with view.writing():
                for run_id in run_ids:
                    Consumer().forget(run_id, view.db)
                    view.close_position(run_id)
            view.scrub()
