"""Opening the store and its views, for reading. They are closed when the command ends."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext

import click

from agent_journal.cli import output
from agent_journal.consumers.builtin import built_in
from agent_journal.consumers.builtin.detectors import Loops, Watchdog
from agent_journal.consumers.consumer import Consumer
from agent_journal.consumers.query.selection import RunFilter, Selection, ViewName
from agent_journal.consumers.runtime import catch_up
from agent_journal.consumers.view import View
from agent_journal.schemas.signals import Alarm
from agent_journal.store import signals
from agent_journal.store.store import Store
from agent_journal.streams import connect
from agent_journal.streams.sqlite.connection import IN_MEMORY


def open_store() -> Store:
    """The journal's store, for a command that writes no run."""
    store = Store(connect())
    click.get_current_context().call_on_close(store.close)
    return store


@contextmanager
def current_view(consumer: Consumer, store: Store) -> Iterator[sqlite3.Connection]:
    """The consumer's database, brought up to date. It is empty if the journal has no runs yet."""
    with output.progress_bar(f"Reading runs for {consumer.name}") as update:
        view = catch_up(consumer, store, on_progress=update)
    with closing(view or View(IN_MEMORY)) as opened:
        if view is None:
            consumer.setup(opened.db)
        yield opened.db


class _CurrentViews:
    """The built-in views for a command's queries. Each is brought up to date on first use."""

    def __init__(self, store: Store, stack: ExitStack) -> None:
        self._store = store
        self._stack = stack
        self._opened: dict[ViewName, sqlite3.Connection] = {}

    def view(self, name: ViewName) -> AbstractContextManager[sqlite3.Connection]:
        if name not in self._opened:
            opening = current_view(built_in(name)(), self._store)
            self._opened[name] = self._stack.enter_context(opening)
        return nullcontext(self._opened[name])

    def alarms(self) -> list[Alarm]:
        with (
            current_view(Loops.with_stored_settings(), self._store),
            current_view(Watchdog.with_stored_settings(), self._store),
        ):
            return signals.read_alarms(self._store)[::-1]


@contextmanager
def selecting(store: Store, wanted: RunFilter) -> Iterator[Selection]:
    """The runs that pass a filter, as they are now."""
    with ExitStack() as stack:
        yield Selection(_CurrentViews(store, stack), wanted)
