"""`@program`: a function with a name and stored inputs, so that any worker can run it again."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from agent_journal.producer.execution.asynchronous import run_in_thread
from agent_journal.producer.execution.blocking import outcome_in_thread
from agent_journal.producer.execution.interrupts import grace_on_ctrl_c
from agent_journal.producer.execution.program import ProgramRun
from agent_journal.producer.journal import Journal, services_of
from agent_journal.producer.open_run import AsyncOpenRun, OpenRun, current_run
from agent_journal.producer.options import Budget, limits_of
from agent_journal.producer.ownership import starting
from agent_journal.producer.ownership.claims import create_queued
from agent_journal.producer.ownership.controls import Controls
from agent_journal.producer.ownership.session import Session, drive
from agent_journal.producer.schedules import Schedule
from agent_journal.producer.services import Services
from agent_journal.producer.steps.ending import finish_run
from agent_journal.producer.threads import is_in_event_loop
from agent_journal.producer.tools import hooks
from agent_journal.producer.tools.functions import InvalidArguments, ToolFunction
from agent_journal.producer.tools.signatures import Args, Function
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas.errors import Paused, UsageError
from agent_journal.schemas.events import RunStarted
from agent_journal.schemas.values import copied

P = ParamSpec("P")
R = TypeVar("R")

# The name begins the ids of scheduled runs, which have at most 100 characters.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,80}")

_log = logging.getLogger("agent_journal")


class Program(Generic[P, R]):
    """What `@program` returns. Calling it with a run calls the function as a part of that run."""

    name: str
    """Workers take only the runs that have their programs' names."""
    version: str | None
    function: Callable[P, R]

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        version: str | None = None,
        schedule: str | None = None,
    ) -> None:
        _check_function(function)
        self.function = function
        self.name = getattr(function, "__name__", "") if name is None else name
        self.version = version
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise UsageError(
                f"{self.name!r} is not a valid program name: give name= of up to 80 letters, "
                "digits, _ and -."
            )
        if not isinstance(version, str | None):
            raise UsageError(f'Program {self.name}: version must be text, such as "{version}".')
        self._schedule = None if schedule is None else Schedule(schedule)
        without_run = partial(cast(Function, function), None)
        self._inputs = ToolFunction(without_run, self.name, kind="Program")

    def __repr__(self) -> str:
        return f"<program {self.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def run(
        self,
        journal: Journal,
        run_id: str | None = None,
        input: Mapping[str, Any] | None = None,
        *,
        labels: Mapping[str, object] | None = None,
        budget: Budget | None = None,
        force: bool = False,
    ) -> RunState:
        """Start or resume a run, and return its state once it has finished or paused.

        A sleep is a pause, and so is an exception from the function: look at the state's `reason`.

        Args:
            journal: Where the run is recorded.
            run_id: If that run exists, it is resumed. By default, a new id.
            input: The function's arguments after the run, by name. A resume needs none.
            labels: Keys and values by which to find the run and to share budgets.
            budget: Its limits. They are recorded when it starts.
            force: Take the run even if a live worker owns it.

        Raises:
            UsageError: The input is not valid, or the run has another input or program.
            RunBusy: Another live worker owns the run.
            Fenced: Another worker took the run meanwhile.
        """
        if current_run.get() is not None and is_in_event_loop():
            raise UsageError(
                f"{self.name}.run would block the event loop of the async program that calls it: "
                f"use `await {self.name}.arun(...)`, or `queue`."
            )
        services = services_of(journal)
        run, started = prepare_run(self, services, run_id, input, labels, budget)
        controls = Controls()
        with grace_on_ctrl_c(controls):
            return run_program(self, services, run, started, controls, force=force)

    async def arun(
        self,
        journal: Journal,
        run_id: str | None = None,
        input: Mapping[str, Any] | None = None,
        *,
        labels: Mapping[str, object] | None = None,
        budget: Budget | None = None,
        force: bool = False,
    ) -> RunState:
        """`run`, without blocking the event loop. An async function runs on your loop.

        Cancelling the task releases the run. An effect that is running is left to finish.
        """
        services = services_of(journal)
        controls = Controls()

        def work() -> RunState:
            run, started = prepare_run(self, services, run_id, input, labels, budget)
            return run_program(self, services, run, started, controls, force=force)

        return await run_in_thread(work, controls, f"run-{run_id}")

    def queue(
        self,
        journal: Journal,
        run_id: str | None = None,
        input: Mapping[str, Any] | None = None,
        *,
        labels: Mapping[str, object] | None = None,
        budget: Budget | None = None,
    ) -> RunState:
        """Start a run and leave it for a worker. A run that exists is left as it is.

        The arguments are those of `run`.
        """
        services = services_of(journal)
        run, started = prepare_run(self, services, run_id, input, labels, budget)
        if started is not None:
            create_queued(services.store, run, started)
        return run.state


AnyProgram = Program[..., Any]


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Program[P, R]: ...


@overload
def program(function: Callable[P, R], /) -> Program[P, R]: ...
@overload
def program(
    *, name: str | None = None, version: str | None = None, schedule: str | None = None
) -> _Decorator: ...
def program(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    schedule: str | None = None,
) -> Any:
    """Make a function into a program, which workers can start, resume and wake.

    Its first parameter gets an `OpenRun`, or an `AsyncOpenRun` if it is async. The others are its
    inputs, which are validated by their type hints. What it returns is the run's result.

    Args:
        name: In place of the function's.
        version: Recorded each time that a process takes one of its runs.
        schedule: A cron line and a time zone, such as "0 9 * * MON-FRI Europe/Paris". Workers
            start one run for each tick.

    Raises:
        UsageError: The function or an option cannot work as it is declared.
    """
    declare = partial(Program, name=name, version=version, schedule=schedule)
    return declare if function is None else declare(function)


# The rest is for this package only: programs must not rely on it.


def schedule_of(program: AnyProgram) -> Schedule | None:
    return program._schedule


def check_declaration(program: AnyProgram) -> None:
    """Raise `UsageError` if no run of the program could start. It evaluates the type hints."""
    try:
        program._inputs.validate({})
    except InvalidArguments as problem:
        if program._schedule is not None:
            raise UsageError(
                f"Program {program.name} has a schedule, so each input needs a default. {problem}"
            ) from None


def prepare_run(
    program: AnyProgram,
    services: Services,
    run_id: str | None,
    input: Mapping[str, Any] | None,
    labels: Mapping[str, object] | None = None,
    budget: Budget | None = None,
) -> tuple[Run, RunStarted | None]:
    """Read the run, and make its first event if it may be new. Nothing is written."""
    if not isinstance(input, Mapping | None):
        raise UsageError(f"The input of {program.name} must be its arguments by name: {{...}}.")
    started = starting.first_program_event(
        services,
        program.name,
        input or {},
        version=program.version,
        labels=labels,
        limits=limits_of(budget),
    )
    run = services.store.read(run_id or starting.new_run_id())
    starting.check_same_agent(run, program.name)
    if not run.exists:
        program._inputs.validate(copied(started.input))
    elif input is None:
        return run, None
    starting.check_same_goal(run, started)
    return run, started


def run_program(
    program: AnyProgram,
    services: Services,
    run: Run,
    started: RunStarted | None,
    controls: Controls,
    *,
    force: bool = False,
) -> RunState:
    """Drive a run that has just been read."""
    work = partial(_execute, program)
    return drive(services, run, started, controls, work, force=force, version=program.version)


def _execute(program: AnyProgram, session: Session) -> None:
    """Run the function from its top, until it returns or the run pauses."""
    session.apply_signals()
    try:
        args = program._inputs.validate(copied(session.state.input or {}))
    except InvalidArguments as problem:
        _refuse_input(program, session, problem)
        return
    steps = ProgramRun.of_program(session)
    run = partial(_run_async if hooks.is_async(program.function) else _run, program, steps, args)
    controls = session.controls
    error = outcome_in_thread(run, controls, lambda: controls.is_released).error
    if error is None:
        return
    if not steps.has_recorded(error):
        raise error
    if session.state.reason == "error":
        _log.debug("The traceback of run %s", session.run.id, exc_info=error)


def _run(program: AnyProgram, steps: ProgramRun, args: Args) -> None:
    with OpenRun(steps) as run:
        steps.result = _call(program, run, args)


async def _run_async(program: AnyProgram, steps: ProgramRun, args: Args) -> None:
    async with AsyncOpenRun(steps) as run:
        steps.result = await _call(program, run, args)


def _call(program: AnyProgram, run: OpenRun | AsyncOpenRun, args: Args) -> Any:
    result = program._inputs.signature.call(partial(program.function, run), args, None)
    if isinstance(run, OpenRun) and hooks.is_unfinished(result):
        hooks.discard(result)
        raise UsageError(
            f"Program {program.name} returned a {type(result).__name__}, whose work was not done: "
            "if it is async, each decorator below @program must be an `async def` too."
        )
    return result


def _refuse_input(program: AnyProgram, session: Session, problem: InvalidArguments) -> None:
    """Fail a run whose input is wrong. If the code may be what changed, pause it instead."""
    state = session.state
    has_begun = bool(state.calls_by_id or state.named_turns or state.step_values or state.waits)
    if has_begun or state.working_version != program.version:
        raise Paused(
            f"The run began under other code. {problem} Run it with the earlier code, or abort it.",
            "diverged",
        )
    finish_run(session, "failed", reason=str(problem))


def _check_function(function: Any) -> None:
    if isinstance(function, str):
        raise UsageError(f"Give a program's name as a keyword: @program(name={function!r}).")
    try:
        inspect.signature(function).bind_partial(None)
    except (TypeError, ValueError):
        raise UsageError(
            "A program must be a function whose first parameter is the run: "
            "`def name(run: OpenRun, ...)`."
        ) from None
