"""End a chat as succeeded."""

from agent_journal.cli import output
from agent_journal.cli.answers import steers_a_run
from agent_journal.cli.journals import open_journal
from agent_journal.cli.options import json_option
from agent_journal.cli.render import print_ending
from agent_journal.replay.render import state_json


@steers_a_run
@json_option
def command(run_id: str, reason: str | None, by: str | None, as_json: bool) -> None:
    """End RUN, a chat that is waiting for a message. Its last reply becomes its result."""
    state = open_journal().finish(run_id, reason, by=by)
    output.print_json([state_json(state)]) if as_json else print_ending(state)
