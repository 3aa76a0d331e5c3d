"""End a run, and with --undo undo its effects."""

import sys

import click

from agent_journal.cli import output
from agent_journal.cli.answers import steers_a_run
from agent_journal.cli.journals import journal_of, open_journal
from agent_journal.cli.options import PAUSED, json_option
from agent_journal.cli.render import print_ending
from agent_journal.fleet.loading import load_agent
from agent_journal.replay.render import state_json


@steers_a_run
@click.option("--undo", is_flag=True, help="First undo its finished effects, newest first.")
@click.option("--agent", "reference", metavar="FILE.py:AGENT", help="The agent whose tools undo.")
@json_option
def command(
    run_id: str,
    undo: bool,
    reference: str | None,
    reason: str | None,
    by: str | None,
    as_json: bool,
) -> None:
    """Abort RUN: now if no worker has it, or else at that worker's next step."""
    agent = load_agent(reference) if reference else None
    journal = journal_of(reference) if reference else open_journal()
    state = journal.abort(run_id, reason, undo=undo, agent=agent, by=by)
    left_to_worker = state.status != "finished" and (state.owner is not None or agent is None)
    if as_json:
        output.print_json([state_json(state)])
    elif not left_to_worker:
        print_ending(state)
    elif state.owner is not None and not undo:
        output.echo(f"The worker of run {run_id} will abort it at its next step.")
    elif state.start is not None:
        output.echo(
            f"Run {run_id} will be undone and aborted by its gateway. If none has it, run its "
            f"`record --durable` command again, or send POST /runs/{run_id}/finish."
        )
    else:
        output.echo(
            f"Run {run_id} will be undone and aborted by its worker. If none is running, add "
            "--agent FILE.py:AGENT."
        )
    if state.status == "paused" and not left_to_worker:
        sys.exit(PAUSED)
