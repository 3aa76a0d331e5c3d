"""Stop a run before its next step, until `resume`."""

from agent_journal.cli import output
from agent_journal.cli.answers import steers_a_run
from agent_journal.cli.journals import open_journal


@steers_a_run
def command(run_id: str, reason: str | None, by: str | None) -> None:
    """Pause RUN. A tool that has already started is left to finish."""
    open_journal().pause(run_id, reason, by=by)
    output.echo(f"Run {run_id} will take no further step until `agent-journal resume {run_id}`.")
