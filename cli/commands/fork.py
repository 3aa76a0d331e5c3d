"""Copy a run up to some point, to try again from there."""

import json
import shlex
from typing import Any

import click

from agent_journal.cli import output
from agent_journal.cli.journals import journal_of, open_journal
from agent_journal.cli.options import (
    POINT_HELP,
    TEXT,
    PointType,
    journal_option,
    json_option,
    label_option,
)
from agent_journal.cli.redaction import redact_option
from agent_journal.fleet.loading import load_agent
from agent_journal.producer import RunState
from agent_journal.producer.agent.agent import spec_of
from agent_journal.producer.fork import Changes, fork
from agent_journal.producer.journal import services_of, store_of
from agent_journal.replay.debug.timeline import Point
from agent_journal.replay.render import state_json
from agent_journal.store.store import read_timeline


def _parse_results(
    _ctx: click.Context, _option: click.Parameter, pairs: list[str]
) -> dict[str, Any]:
    results = {}
    for pair in pairs:
        call, _, text = pair.partition("=")
        try:
            results[call] = json.loads(text)
        except (ValueError, RecursionError):
            message = """write it as CALL=JSON. Quote text twice, as in --result 4.0='"shipped"'."""
            raise click.BadParameter(message) from None
    return results


@click.command()
@click.argument("run_id", metavar="RUN")
@click.option(
    "--at",
    type=PointType(),
    help=f"The last event to copy: {POINT_HELP}. Default: the end, or the result that is replaced.",
)
@click.option("--id", "fork_id", metavar="NEW", help="The fork's id. Default: a new one.")
@click.option("--recorded", is_flag=True, help="Answer tools from RUN's results, and run none.")
@click.option("--agent", "reference", metavar="FILE.py:AGENT", help="Take its prompt and tools.")
@click.option("--system", type=TEXT, metavar="TEXT", help="Use this system prompt.")
@click.option("--message", type=TEXT, metavar="TEXT", help="Add this message to the conversation.")
@click.option(
    "--result",
    "results",
    type=TEXT,
    metavar="CALL=JSON",
    multiple=True,
    callback=_parse_results,
    help="Give a call this result. May be repeated.",
)
@label_option("Add a label to those of RUN. May be repeated.")
@json_option
@redact_option
@journal_option
def command(
    run_id: str,
    at: Point | None,
    fork_id: str | None,
    recorded: bool,
    reference: str | None,
    system: str | None,
    message: str | None,
    results: dict[str, Any],
    labels: dict[str, str],
    as_json: bool,
) -> None:
    """Write a paused copy of RUN, and print its id. RUN itself is left as it is.

    `run FILE.py:AGENT --id NEW` continues it, on another model if given --model. A fork asks
    before any tool that is not a read.

    \b
        agent-journal fork ticket-812 --at 6 --id retry --recorded --message "Check the name."
    """
    agent = load_agent(reference) if reference else None
    journal = journal_of(reference) if reference else open_journal()
    parent = read_timeline(store_of(journal), run_id)
    changes = Changes(agent and spec_of(agent), system, message, results, labels, recorded)
    seq = None if at is None else parent.seq_at(at)
    with output.progress_bar("Copying") as update:
        state = fork(services_of(journal), parent, seq, fork_id, changes, update)
    if as_json:
        output.print_json([state_json(state)])
        return
    output.echo(state.run_id)
    for line in _advice(state, changes, reference):
        output.echo(line, err=True, dim=True)


def _advice(state: RunState, changes: Changes, reference: str | None) -> list[str]:
    resume = f"agent-journal run {shlex.quote(reference or 'FILE.py:AGENT')} --id {state.run_id}"
    lines = [f"{state.detail} `{resume}` continues it."]
    if state.context and changes.agent is None and changes.system is None:
        lines.append("It keeps the recorded prompt and tools: --agent uses the current ones.")
    if not changes.recorded:
        lines.append("Its reads are real, and other tools ask first: --recorded runs none.")
        lines += [f"Call {call.id} ({call.tool}) is in doubt." for call in state.doubts]
    return lines
