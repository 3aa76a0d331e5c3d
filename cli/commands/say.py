"""Add a message to a run's conversation."""

import click

from agent_journal.cli import output
from agent_journal.cli.journals import open_journal
from agent_journal.cli.options import TEXT, by_option, journal_option
from agent_journal.cli.redaction import redact_option


@click.command()
@click.argument("run_id", metavar="RUN")
@click.argument("text", type=TEXT)
@click.option(
    "--id", "message_id", metavar="ID", help="A message sent twice with one id counts once."
)
@by_option
@redact_option
@journal_option
def command(run_id: str, text: str, message_id: str | None, by: str | None) -> None:
    """Give the model of RUN a message, which it reads at its next turn."""
    is_new = open_journal().say(run_id, text, id=message_id, by=by)
    output.echo(f"Sent to run {run_id}." if is_new else f"Run {run_id} already has that message.")
