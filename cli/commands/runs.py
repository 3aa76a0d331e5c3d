"""List runs with their status, activity, steps, tokens and cost."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import get_args

import click

from agent_journal.cli import output
from agent_journal.cli.filters import (
    csv_option,
    filter_options,
    limit_option,
    print_csv,
    status_option,
)
from agent_journal.cli.options import journal_option, json_option
from agent_journal.cli.render import runs_table
from agent_journal.cli.resources import open_store, selecting
from agent_journal.consumers.query.runs import RUN_COLUMNS, Order, SortKey, iter_runs
from agent_journal.consumers.query.selection import ListedStatus, Page, Row, RunFilter

WATCH_EVERY_S = 1.0

Rows = Generator[Row, None, None]


@click.command()
@status_option
@filter_options("runs last active", "ids, agents, goals, messages, arguments and results")
@click.option(
    "--sort",
    type=click.Choice(get_args(SortKey)),
    default="updated",
    help="Largest or latest first; names from A to Z. Default: updated.",
)
@click.option("--reverse", is_flag=True, help="Sort the other way.")
@limit_option
@click.option("--watch", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@json_option
@csv_option
@journal_option
def command(
    wanted: RunFilter,
    statuses: tuple[ListedStatus, ...],
    sort: SortKey,
    reverse: bool,
    limit: int | None,
    watch: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """List runs, latest first. The list is current even when no consumer is running."""
    if watch and as_csv:
        raise click.UsageError("--watch prints a table or JSON: leave out --csv.")
    store = open_store()
    wanted = replace(wanted, statuses=statuses)

    def read() -> Rows:
        with selecting(store, wanted) as selection:
            yield from iter_runs(selection, Page(limit), Order(sort, reverse))

    if watch:
        _watch_screen(read) if sys.stdout.isatty() and not as_json else _watch_lines(read, as_json)
    elif as_json:
        output.print_json(read())
    elif as_csv:
        print_csv(RUN_COLUMNS, read())
    elif not output.print_in_parts(runs_table, read()):
        empty = f"No runs in {store.streams.address}. `agent-journal demo` makes a few."
        output.echo(empty if wanted == RunFilter() else "No run matches.")


def _watch_screen(read: Callable[[], Rows]) -> None:
    from rich.live import Live

    console = output.console()

    def screen() -> output.Table:
        with closing(read()) as rows:
            return runs_table(list(islice(rows, console.height)))

    with Live(screen(), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(WATCH_EVERY_S)
            live.update(screen(), refresh=True)


def _watch_lines(read: Callable[[], Rows], as_json: bool) -> None:
    """For a pipe: each run again, whenever it has changed."""
    shown: dict[str, object] = {}
    version = itemgetter("seq", "silent", "pending")
    while True:
        if changed := [row for row in read() if shown.get(row["run_id"]) != version(row)]:
            shown |= {row["run_id"]: version(row) for row in changed}
            if as_json:
                output.print_json(changed, flush=True)
            else:
                output.print_table(runs_table(changed))
        time.sleep(WATCH_EVERY_S)
