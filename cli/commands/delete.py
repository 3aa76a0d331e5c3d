"""Erase runs from their topics, the archive and the views."""

import sqlite3
import sys
from typing import Any

import click

from agent_journal.cli import output
from agent_journal.cli.filters import LABEL, repeated
from agent_journal.cli.journals import open_journal
from agent_journal.cli.options import journal_option, json_option
from agent_journal.cli.resources import selecting
from agent_journal.consumers.query.runs import list_runs
from agent_journal.consumers.query.selection import RunFilter
from agent_journal.fleet import delete
from agent_journal.producer import Journal
from agent_journal.producer.journal import store_of
from agent_journal.schemas.base import check_run_id
from agent_journal.schemas.errors import RunBusy, UsageError
from agent_journal.store.label_budgets import Label
from agent_journal.store.store import Store

NAMED_MAX = 10

Row = dict[str, Any]


@click.command()
@click.argument("run_ids", metavar="[RUN]...", nargs=-1)
@repeated(
    "--label", "labels", "In place of RUN: all the runs that have each label given.", type=LABEL
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@json_option
@journal_option
def command(run_ids: tuple[str, ...], labels: tuple[Label, ...], yes: bool, as_json: bool) -> None:
    """Erase runs permanently, and report what remains of them. An unfinished run is aborted first.

    A run with a pending undo, or with a business key in doubt, is left as it is. If the command is
    interrupted, run the same command again.
    """
    if bool(run_ids) == bool(labels):
        raise click.UsageError("Give either RUN or --label.")
    if len(dict(labels)) < len(set(labels)):
        raise click.UsageError("One label has two values: delete the runs of each one separately.")
    journal = open_journal()
    store = store_of(journal)
    for run_id in run_ids:
        if store.catalog.entry(check_run_id(run_id)) is None:
            raise store.no_such_run(run_id)
    with (
        selecting(store, RunFilter(labels=labels)) as selection,
        selection.views.view("progress") as db,
    ):
        chosen = list(dict.fromkeys(run_ids)) or [row["run_id"] for row in list_runs(selection)]
        descendants = _descendants(db, set(chosen))
    if chosen and not yes:
        _confirm(chosen, store)
    keys = _mark_deleted(journal, chosen)
    with output.progress_bar("Searching the archive") as update:
        # A label no longer finds the runs of a command that was interrupted.
        delete.purge(store, store.catalog.deleted() if labels else keys, update)
    alarms = delete.alarm_ids(store, keys)
    rows = [
        {
            "run_id": run_id,
            "remains": {
                "alarms": len(alarms[run_id]),
                "business_keys": keys[run_id],
                "runs": descendants.get(run_id, []),
            },
        }
        for run_id in keys
    ]
    if as_json:
        output.print_json(rows)
    elif rows:
        _print_report(rows, store)
    elif not chosen:
        output.echo("No run matches.")
    sys.exit(int(len(keys) < len(chosen)))


def _descendants(db: sqlite3.Connection, chosen: set[str]) -> dict[str, list[str]]:
    """The forks, children and continuations that are not being erased, by their parent."""
    found: dict[str, list[str]] = {}
    for run_id, parent in db.execute(
        "SELECT run_id, json_extract(summary, '$.parent.run_id') FROM runs"
    ):
        if parent in chosen and run_id not in chosen:
            found.setdefault(parent, []).append(run_id)
    return found


def _confirm(chosen: list[str], store: Store) -> None:
    question = f"Erase {_some(chosen)} from {store.streams.address}? It cannot be undone."
    try:
        agreed = click.confirm(output.safe(question), err=True)
    except click.Abort:
        click.echo(err=True)
        agreed = False
    if not agreed:
        raise click.ClickException("Nothing was erased. With --yes, it does not ask.")


def _mark_deleted(journal: Journal, chosen: list[str]) -> dict[str, int]:
    """A run that cannot be deleted yet does not stop the others from being deleted."""
    with output.progress_bar("Checking") as update:
        refusals = delete.refusals(store_of(journal), chosen, update)
    for refusal in refusals.values():
        output.echo(f"Error: {output.one_line(refusal)}", err=True)
    accepted = [run_id for run_id in chosen if run_id not in refusals]
    keys = {}
    with output.progress_bar("Erasing") as update:
        for done, run_id in enumerate(accepted):
            update(done, len(accepted))
            try:
                keys[run_id] = delete.mark_deleted(journal, run_id)
            except (RunBusy, UsageError) as refusal:
                output.echo(f"Error: {output.one_line(str(refusal))}", err=True)
    return keys


def _print_report(rows: list[Row], store: Store) -> None:
    remains = [row["remains"] for row in rows]
    lines = ["each run's id, in the catalog, so that it is never used again"]
    if count := sum(each["alarms"] for each in remains):
        lines.append(f"{count:,} alarm(s), hidden, in the alarms topic; their text may name tools")
    if count := sum(each["business_keys"] for each in remains):
        lines.append(
            f"the hashes of {count:,} business key(s), so that no effect is repeated, and any "
            "result that another run was given as a duplicate"
        )
    if others := [run_id for each in remains for run_id in each["runs"]]:
        lines.append(f"forks and child runs, which may hold copies: {_some(others)}")
    if "facts" in store.streams.topics():
        lines.append("rows of the facts topic, until its retention has passed")
    if store.streams.address.startswith("kafka://"):
        lines.append("bytes on the brokers' disks, until they clean their logs")
        lines.append("rows in the views of other machines, until their consumers next run")
    output.echo(f"Erased {_some([row['run_id'] for row in rows])}. What remains:")
    for line in (*lines, "whatever was exported, sent elsewhere or backed up"):
        output.echo(f"  - {line}")


def _some(run_ids: list[str]) -> str:
    more = f" and {len(run_ids) - NAMED_MAX:,} more" if len(run_ids) > NAMED_MAX else ""
    return ", ".join(run_ids[:NAMED_MAX]) + more
