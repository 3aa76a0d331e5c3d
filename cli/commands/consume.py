"""Run one consumer: a built-in one, or your own."""

import signal
import threading
from contextlib import closing
from typing import Any

import click

from agent_journal.cli import output
from agent_journal.cli.options import configured, journal_option, json_option
from agent_journal.cli.resources import open_store
from agent_journal.consumers.builtin import BUILT_IN, built_in
from agent_journal.consumers.consumer import Consumer
from agent_journal.consumers.lag import lag_of
from agent_journal.consumers.runtime import catch_up, follow
from agent_journal.consumers.view import View, view_path
from agent_journal.fleet.loading import load
from agent_journal.schemas.errors import UsageError


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("name", metavar="NAME|FILE.py:CLASS", required=False)
@click.argument("settings", nargs=-1, type=click.UNPROCESSED)
@click.option("--until-idle", is_flag=True, help="Stop once all that is written has been handled.")
@click.option("--rebuild", is_flag=True, help="Drop its view first, and begin again at seq 1.")
@click.option("--lag", is_flag=True, help="Only show how far behind it is; with no NAME, each one.")
@json_option
@journal_option
@click.option("--help", "-h", "wants_help", is_flag=True, help="Show this, or NAME's own settings.")
def command(
    name: str | None,
    settings: tuple[str, ...],
    until_idle: bool,
    rebuild: bool,
    lag: bool,
    as_json: bool,
    wants_help: bool,
) -> None:
    """Run a consumer until Ctrl-C. Instances of one name share the runs.

    The built-in ones are progress, effects, loops, watchdog, notify, budgets, archiver, search,
    facts and otel. SETTINGS are a consumer's own, as in `consume loops --window 20`.
    """
    if lag and not wants_help:
        _show_lag(name and (_named(name).name if ":" in name else name), as_json)
        return
    if name is None:
        if not wants_help:
            raise click.UsageError("Name a consumer, such as progress, or give FILE.py:CLASS.")
        click.echo(click.get_current_context().get_help())
        return
    consumer, store = _consumer(name, ("--help",) if wants_help else settings), open_store()
    if not until_idle:
        stopping = threading.Event()
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, lambda *_: stopping.set())
        store.prepare()
        output.echo(f"Consumer {consumer.name} follows {store.streams.address}.", err=True)
        follow(consumer, store, stopping, rebuild=rebuild)
        return
    with output.progress_bar(f"Reading runs for {consumer.name}") as update:
        view = catch_up(consumer, store, rebuild=rebuild, on_progress=update)
    if view is None:
        output.echo(f"No runs in {store.streams.address}.", err=True)
        return
    with closing(view):
        if held := view.blocked():
            raise click.ClickException(
                f"{consumer.name} is blocked in {len(held)} run(s), first in {held[0].run_id} at "
                f"{output.one_line(held[0].error or '')}: fix the cause and run it again."
            )
    output.echo(f"{consumer.name} is up to date. Its view is {view.path}", err=True)
    if as_json:
        _show_lag(consumer.name, as_json)


def _named(name: str) -> Consumer | type[Consumer]:
    found: Any = load(name) if ":" in name else built_in(name)
    if not (isinstance(found, Consumer) or Consumer in getattr(found, "__mro__", ())):
        raise UsageError(f"{name} is not a Consumer: subclass agent_journal.consumers.Consumer.")
    return found


def _consumer(name: str, settings: tuple[str, ...]) -> Consumer:
    found = _named(name)
    if not isinstance(found, Consumer):
        return configured(found, settings)
    if settings:
        raise click.UsageError(f"{name} is already set up, and takes no {settings[0]}.")
    return found


def _show_lag(name: str | None, as_json: bool) -> None:
    store, rows = open_store(), []
    if folder := store.views_folder():
        for path in filter(None, [view_path(store, name)] if name else sorted(folder.glob("*.db"))):
            if name and name not in BUILT_IN and not path.exists():
                raise UsageError(f"No consumer named {name} has run on this machine.")
            with closing(View(path)) as view:
                rows.append(lag_of(store, view).as_row(path.stem))
    if as_json:
        output.print_json(rows)
        return
    if not rows:
        output.echo(f"No consumer has a view of {store.streams.address} on this machine.")
        return
    cells = [(r["consumer"], r["runs_behind"], r["records_behind"], len(r["held"])) for r in rows]
    output.print_table(output.table(("CONSUMER", ">RUNS BEHIND", ">RECORDS", ">BLOCKED"), cells))
    for row in rows:
        for held in row["held"]:
            where = f"{row['consumer']} is blocked in {held['run_id']}"
            output.echo(f"{where}, at {output.one_line(held['error'], 300)}", fg="yellow")
