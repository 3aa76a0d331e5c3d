"""Start or resume one run in the foreground, or queue it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import click

from agent_journal.cli import output
from agent_journal.cli.foreground import Narrator, ask_on_terminal, release_on_signals
from agent_journal.cli.journals import journal_of
from agent_journal.cli.main import INTERRUPTED
from agent_journal.cli.options import JSON, PAUSED, TEXT, journal_option, json_option, label_option
from agent_journal.cli.redaction import redact_option
from agent_journal.cli.render import print_ending, totals_line
from agent_journal.fleet.loading import load_runnable
from agent_journal.producer import Agent, RunState
from agent_journal.producer.agent.agent import first_event, run_agent
from agent_journal.producer.journal import services_of
from agent_journal.producer.ownership.controls import Controls
from agent_journal.producer.ownership.starting import new_run_id
from agent_journal.producer.program import prepare_run, run_program
from agent_journal.replay.render import state_json
from agent_journal.schemas.values import as_text


@click.command()
@click.argument("reference", metavar="FILE.py:NAME")
@click.argument("goal", type=TEXT, required=False)
@click.option(
    "--id", "run_id", metavar="RUN", help="The run to start or resume. Default: a new id."
)
@click.option("--input", type=JSON, help="A program's arguments, as an object.")
@label_option("Label a new run. May be repeated.")
@click.option("--queue", is_flag=True, help="Only queue it, for `agent-journal worker`.")
@click.option("--model", help="Use this model in place of the agent's.")
@click.option("--force", is_flag=True, help="Take the run from a worker that is still alive.")
@json_option
@redact_option
@journal_option
def command(
    reference: str,
    goal: str | None,
    run_id: str | None,
    input: Any,
    labels: dict[str, str],
    queue: bool,
    model: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Start a run of an agent with GOAL or of a program with --input, or resume the run --id.

    After a crash, the same command continues the run. Exit status 3 means that the run is paused
    or asleep, and it says why. An agent's run keeps the prompt and tools that it recorded: to
    change those, `fork` it.

    \b
        agent-journal run support.py:agent "Refund order A1" --id ticket-812
        agent-journal run billing.py:dunning --input '{"invoice": "7"}' --id invoice-7
    """
    runnable = load_runnable(reference, model)
    is_agent = isinstance(runnable, Agent)
    if is_agent and input is not None:
        raise click.UsageError(f"{reference} is an agent: give it a GOAL, and no --input.")
    if is_agent and goal is None and run_id is None:
        raise click.UsageError("Give a GOAL to start a run, or --id to resume one.")
    if not is_agent and (goal is not None or model is not None):
        raise click.UsageError(f"{reference} is a program: it takes --input, not GOAL or --model.")
    journal = journal_of(reference)
    services = services_of(journal)
    run_id = run_id or new_run_id()
    if queue:
        given: Any = goal if is_agent else input
        state = runnable.queue(journal, run_id, given, labels=labels)
        output.print_json([state_json(state)]) if as_json else output.echo(run_id)
        return
    controls = Controls() if as_json else Narrator().controls()

    def drive(force: bool) -> RunState:
        if isinstance(runnable, Agent):
            started = first_event(runnable, services, goal, labels)
            return run_agent(runnable, services, run_id, started, controls, force=force)
        run, started = prepare_run(runnable, services, run_id, input, labels)
        return run_program(runnable, services, run, started, controls, force=force)

    again = f"agent-journal run {reference} --id {run_id}"
    state = _until_signal(partial(drive, force), controls, again)
    while not as_json and ask_on_terminal(journal, state):
        state = _until_signal(partial(drive, False), controls, again)
    if as_json:
        output.print_json([state_json(state)])
    else:
        if not is_agent and state.result is not None:
            output.echo(as_text(state.result))
        print_ending(state, err=True)
        output.echo(totals_line(state), err=True, dim=True)
    sys.exit(PAUSED if state.status == "paused" else int(state.outcome != "succeeded"))


def _until_signal(drive: Callable[[], RunState], controls: Controls, again: str) -> RunState:
    with suppress(KeyboardInterrupt), release_on_signals(controls):
        state = drive()
        if state.status == "finished" or not controls.stopping.is_set():
            return state
    output.echo(f"\nThe run is released. `{again}` continues it.", err=True)
    sys.exit(INTERRUPTED)
