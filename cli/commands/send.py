"""Send an event to a run."""

from typing import Any

import click

from agent_journal.cli import output
from agent_journal.cli.journals import open_journal
from agent_journal.cli.options import JSON, TEXT, by_option, journal_option
from agent_journal.cli.redaction import redact_option


@click.command()
@click.argument("run_id", metavar="RUN")
@click.argument("name", type=TEXT)
@click.option("--data", type=JSON, help="What the run's `wait_for` or `ask` returns.")
@click.option(
    "--id",
    "event_id",
    type=TEXT,
    metavar="ID",
    help="An event that is sent twice with one name and id is delivered once.",
)
@by_option
@redact_option
@journal_option
def command(run_id: str, name: str, data: Any, event_id: str | None, by: str | None) -> None:
    """Send RUN the event NAME. It is kept until the run waits for it.

    \b
        agent-journal send invoice-7 paid --data '{"cents": 500}' --id evt_123
    """
    is_new = open_journal().send(run_id, name, data, id=event_id, by=by)
    output.echo(f"Sent to run {run_id}." if is_new else f"Run {run_id} already has that event.")
