"""End a pause, so that a worker or `run` can continue."""

import click

from agent_journal.cli import output
from agent_journal.cli.answers import steers_a_run
from agent_journal.cli.journals import open_journal


@steers_a_run
@click.option(
    "--ignore-repetition",
    is_flag=True,
    help="Raise no further alarm for the loop or stall that RUN is in.",
)
@click.option(
    "--accept-changes",
    is_flag=True,
    help="Let a run that has diverged continue with the changed code. It may repeat an effect.",
)
def command(
    run_id: str, reason: str | None, by: str | None, ignore_repetition: bool, accept_changes: bool
) -> None:
    """Let RUN continue after a pause, a check-in, an error or being stuck.

    A stuck run gets a fresh allowance, and stops again if it goes on repeating itself.
    """
    open_journal().resume(
        run_id, reason, by=by, ignore_repetition=ignore_repetition, accept_changes=accept_changes
    )
    output.echo(
        f"Run {run_id} may continue: a worker will take it, or run it again with --id {run_id}."
    )
