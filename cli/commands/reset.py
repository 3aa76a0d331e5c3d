"""Give a run's model a fresh conversation, from a handoff."""

from agent_journal.cli import output
from agent_journal.cli.answers import steers_a_run
from agent_journal.cli.journals import open_journal


@steers_a_run
def command(run_id: str, reason: str | None, by: str | None) -> None:
    """Have the agent of RUN start a new conversation before its next turn.

    The new one begins with the goal, what has been learnt, and every effect so far.
    """
    open_journal().reset(run_id, reason, by=by)
    output.echo(f"Run {run_id} will start a new conversation before its next turn.")
