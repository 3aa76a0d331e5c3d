"""Work through a plan on a git repository, task by task."""

import re
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from agent_journal.cli import output
from agent_journal.cli.foreground import ask_on_terminal, release_on_signals
from agent_journal.cli.journals import open_journal
from agent_journal.cli.main import INTERRUPTED
from agent_journal.cli.options import (
    PAUSED,
    TEXT,
    Duration,
    journal_option,
    json_option,
    label_option,
)
from agent_journal.cli.redaction import redact_option
from agent_journal.cli.render import status_of
from agent_journal.harness import report
from agent_journal.harness.backups import saved_paths
from agent_journal.harness.board import Board, board_of
from agent_journal.harness.driver import Job, drive, run_id_for, worktree_path
from agent_journal.harness.git import Repository
from agent_journal.harness.options import DEFAULT_MODEL, Options
from agent_journal.harness.plan import Task, plan_of, read_plan
from agent_journal.harness.sandbox.toolchains import programs_in
from agent_journal.producer import Budget, Journal, RunState
from agent_journal.producer.journal import store_of
from agent_journal.producer.ownership.controls import Controls
from agent_journal.replay.calls import Call
from agent_journal.schemas.vocabulary import TASKS_AGENT

ERROR_LINES_MAX = 12


@click.command()
@click.argument("goal", type=TEXT, required=False, default="")
@click.option("--repo", metavar="DIR", type=Path, help="The git repository. Default: this one.")
@click.option("--plan", "plan_file", metavar="FILE", type=Path, help="The tasks, as JSON.")
@click.option("--worker", metavar="COMMAND", help="Gets each prompt on standard input.")
@click.option("--id", "run_id", metavar="RUN", help="Default: an id made from the work itself.")
@click.option("--yes", is_flag=True, help="Approve the plan, and do not ask for better checks.")
@click.option("--no-sandbox", is_flag=True, help="Run commands with all your own access.")
@click.option("--model", help=f"The built-in worker's model. Default: {DEFAULT_MODEL}.")
@click.option("--planner-model", help="The planner's model. Default: that of --model.")
@click.option("--evaluator-model", help="Have this model review each pass. It can only fail it.")
@click.option("--check-timeout", type=Duration(), help="For a check or shell tool. Default: 5m.")
@click.option("--worker-timeout", type=Duration(), help="For a worker's attempt. Default: 1h.")
@click.option("--cost-usd", type=click.FloatRange(0), help="Pause once this much is spent.")
@click.option("--network", is_flag=True, help="Let the sandbox use the network.")
@click.option(
    "--read",
    metavar="PATH",
    multiple=True,
    type=click.Path(exists=True, resolve_path=True),
    help="Let the sandbox read this too. May be repeated.",
)
@click.option("--env", metavar="NAME", multiple=True, help="Pass on a variable. May be repeated.")
@click.option("--force", is_flag=True, help="Take the run from a process that is still alive.")
@label_option("Label a new run and its workers. May be repeated.")
@json_option
@redact_option
@journal_option
def command(
    goal: str,
    repo: Path | None,
    plan_file: Path | None,
    run_id: str | None,
    yes: bool,
    no_sandbox: bool,
    cost_usd: float | None,
    force: bool,
    labels: dict[str, str],
    as_json: bool,
    **flags: Any,
) -> None:
    """Plan GOAL, or take --plan; then attempt, check, and commit or roll back each task.

    The work is done in a worktree and on a branch of its own. After a crash, the same command
    resumes. Exit status 3 means that the run is waiting for you; the output says why.

    \b
        agent-journal tasks "Add login by e-mail"
        agent-journal tasks --plan plan.json --worker "claude -p --dangerously-skip-permissions"
    """
    goal = goal.strip()
    if not (goal or plan_file or run_id):
        raise click.UsageError("Give a GOAL or --plan to start, or --id to resume a run.")
    plan = read_plan(plan_file) if plan_file else None
    journal, options = open_journal(), Options()
    if run_id and not (goal or plan):
        state = journal.state(run_id)
        options, survey = Options.noted_in(state) or options, state.calls_by_id.get("survey")
        repo = repo or (
            Path(survey.args["repo"]) if survey and state.agent == TASKS_AGENT else None
        )
    repository = Repository.at(repo or Path())
    is_interactive = sys.stdin.isatty() and sys.stderr.isatty() and not (yes or as_json)
    job = Job(
        run_id=run_id or run_id_for(journal, repository, goal, plan),
        repository=repository,
        options=replace(options, **_given(flags, repository)),
        goal=goal,
        plan=plan,
        budget=None if cost_usd is None else Budget(cost_usd=cost_usd),
        sandboxed=not no_sandbox,
        labels=labels,
        ask_for_check=_ask_for_check if is_interactive else None,
    )
    state, interrupted = _run_until_stopped(journal, job, yes, force, may_ask=not as_json)
    print_result = _print_json if as_json else _print_report
    print_result(state, worktree_path(journal, state), store_of(journal).total_cost_usd(state))
    if interrupted:
        sys.exit(INTERRUPTED)
    waits = state.status == "paused" and state.reason != "error"
    sys.exit(PAUSED if waits else int(state.outcome != "succeeded"))


def _given(flags: dict[str, Any], repository: Repository) -> dict[str, Any]:
    if 0 in (flags["check_timeout"], flags["worker_timeout"]):
        raise click.UsageError("A time limit must be above 0.")
    if flags["worker"] is not None and not flags["worker"].strip():
        raise click.UsageError("--worker is empty: name a command.")
    if any("=" in name for name in flags["env"]):
        raise click.UsageError("--env takes a name: export the value, so that it is not recorded.")
    given = {name: list(v) if isinstance(v, tuple) else v for name, v in flags.items() if v}
    return given | (
        {"worker": _with_full_paths(flags["worker"], repository)} if flags["worker"] else {}
    )


def _with_full_paths(worker: str, repository: Repository) -> str:
    """A script that is here, but not in the worktree where the worker runs, gets its full path."""
    for word in programs_in(worker):
        is_here = not word.startswith("/") and re.search(r"[./]", word) and Path(word).is_file()
        if is_here and repository.text_at("HEAD", word.removeprefix("./")) is None:
            whole = shlex.quote(str(Path(word).absolute()))
            alone = rf"(?<!\S)(['\"]?){re.escape(word)}\1(?!\S)"
            worker = re.sub(alone, lambda _, whole=whole: whole, worker, count=1)
    return worker


def _run_until_stopped(
    journal: Journal, job: Job, yes: bool, force: bool, may_ask: bool
) -> tuple[RunState, bool]:
    """The state in which the run was left, and whether that was by an interruption."""
    controls = Controls()
    with suppress(KeyboardInterrupt):
        while True:
            with release_on_signals(controls):
                state = drive(journal, job, controls, force=force)
            force, asking = False, _asking(state)
            if controls.stopping.is_set():
                return state, state.status != "finished"
            if yes and asking and asking.tool == "plan":
                journal.approve(state.run_id, asking.id, "--yes")
            elif not (may_ask and ask_on_terminal(journal, state, _question)):
                return state, False
    return journal.state(job.run_id), True


def _ask_for_check(task: Task) -> str:
    output.echo(f"Task {task.id}: {task.goal}", err=True, bold=True)
    question = "Give a check that fails until it is done, or press Enter to keep this one"
    try:
        return click.prompt(question, default="", show_default=False, type=TEXT, err=True).strip()
    except click.Abort:
        raise KeyboardInterrupt from None


def _asking(state: RunState) -> Call | None:
    waiting = (call for call in state.open_calls.values() if call.status == "awaiting_approval")
    return next(waiting, None) if state.reason == "approval" else None


def _question(call: Call) -> str:
    if call.tool == "plan":
        return "\n".join(["The plan:", *report.plan_lines(plan_of(call.args))])
    lines = [f"Task {each['id']} is blocked. {each['error']}" for each in call.args["blocked"]]
    return "\n".join([*lines, "Approve to try again; deny to give up; or decide later."])


def _print_json(state: RunState, worktree: Path, cost_usd: float | None) -> None:
    board, asking = board_of(state), _asking(state)
    keys = ("run_id", "status", "reason", "outcome")
    row = {key: getattr(state, key) for key in keys} | {
        "detail": board.given_up or state.detail,
        "call": asking and asking.id,
        "branch": board.branch if board.records else None,
        "worktree": str(worktree) if worktree.exists() else None,
        "plan": board.proposal,
        "tasks": report.task_list(board),
        "warnings": report.warnings(board),
        "saved": [str(path) for path in saved_paths(worktree)],
        "progress_file": board.files.progress if board.records else None,
        "cost_usd": cost_usd,
    }
    output.print_json([row])


def _print_report(state: RunState, worktree: Path, cost_usd: float | None) -> None:
    """The result and what to do next come first. The details of failures follow."""
    board = board_of(state)
    asking = _asking(state)
    if asking and asking.tool == "plan":
        output.echo(_question(asking))
    status = status_of(state.status, state.reason, state.outcome)
    tally = f", with {report.tally(board)}" if board.plan else ""
    output.echo(f"Run {state.run_id}: {status}{tally}.", bold=True, fg=output.colour_of(status))
    if board.plan is not None:
        _print_tasks(board)
    _print_next_steps(state, board)
    if board.records:
        output.echo(f"Branch: {board.branch}")
    if worktree.exists():
        output.echo(f"Worktree: {worktree}")
    for path in saved_paths(worktree):
        output.echo(f"Saved from the worktree: {path}")
    output.echo(f"Total cost: {'unknown' if cost_usd is None else output.dollars(cost_usd)}")
    _print_failures(board)


def _print_tasks(board: Board) -> None:
    rows = [(t["id"], t["status"], t["attempts"], t["goal"]) for t in report.task_list(board, 100)]
    output.echo("")
    output.print_table(output.table(("TASK", "STATUS", ">ATTEMPTS", "~GOAL"), rows))
    output.echo("")
    if warnings := report.warnings(board):
        for warning in warnings:
            output.echo(f"Warning for task {warning['task']}: {warning['text']}", fg="yellow")
        output.echo("")


def _print_next_steps(state: RunState, board: Board) -> None:
    asking = _asking(state)
    answer = f"{state.run_id} {asking.id}" if asking else ""
    if asking and asking.tool == "plan":
        output.echo(f"To continue: `agent-journal approve {answer}`, then the same command.")
    elif asking:
        output.echo(
            f"To try the blocked tasks again: `agent-journal approve {answer} -m ADVICE`, then the "
            f"same command. To give them up: `agent-journal deny {answer}`."
        )
    elif state.reason in ("operator", "budget"):  # the command alone would stop again
        output.echo(f"{state.detail} Then run the same command.", err=True)
    elif state.status != "finished":
        output.echo(f"{state.detail or ''} Run the same command to resume.".strip(), err=True)
    elif state.outcome != "succeeded":
        output.echo(board.given_up or state.reason or "")
        options = Options.noted_in(state) or Options()
        for line in report.how_to_continue(board, options) if board.records else ():
            output.echo(line)


def _print_failures(board: Board) -> None:
    for entry in board.tasks.values():
        if why := report.why_not_done(board, entry):
            first, *rest = why.splitlines()
            output.echo(f"\nTask {entry.task.id} is {entry.status}. {first}")
            diff = [f"Its last diff: {entry.diff_file}"] if entry.diff_file else []
            for line in (*rest[-ERROR_LINES_MAX:], *diff):
                output.echo(f"    {line}".rstrip())
