"""A run of named steps that the user's own code takes. Sync and async programs share this logic."""

import re
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from agent_journal.producer.execution.branches import Branches
from agent_journal.producer.execution.calls import Finished, ToolCall, make_call, request_for
from agent_journal.producer.execution.divergence import DivergenceCheck, OnDivergence, diverged
from agent_journal.producer.execution.executor import Executor, UserCode, failure_of
from agent_journal.producer.execution.scopes import Scope
from agent_journal.producer.execution.undo import carry_out_abort
from agent_journal.producer.ownership.controls import Controls
from agent_journal.producer.ownership.session import Aborting, Session, urgency
from agent_journal.producer.redaction import Redactor
from agent_journal.producer.steps.calls import ask_if_needed
from agent_journal.producer.steps.doubts import ask_person
from agent_journal.producer.steps.ending import finish_run
from agent_journal.producer.steps.requests import Wait
from agent_journal.producer.steps.turns import Turn, begin_turn, opening_message
from agent_journal.producer.steps.waits import begin_wait, recorded_answer
from agent_journal.producer.tools import hooks
from agent_journal.producer.tools.functions import InvalidArguments
from agent_journal.producer.tools.signatures import Function
from agent_journal.producer.tools.tool import AnyTool, Tool, as_tool, function_of, secrets_of
from agent_journal.replay.calls import HARMLESS, UNDO_PREFIX, Call
from agent_journal.replay.formats import revived_reply
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas import values
from agent_journal.schemas.errors import (
    Damaged,
    Fenced,
    InDoubt,
    Paused,
    ToolFailed,
    Unavailable,
    UsageError,
    describe,
)
from agent_journal.schemas.events import ModelTurn, Note, ToolResult
from agent_journal.schemas.limits import truncate
from agent_journal.schemas.vocabulary import STEP_RECORDED, Outcome, ResultStatus, WaitKind

# How a model's calls are named: by their turn's seq, and their place in it.
_POSITION = re.compile(r"\d+\.\d+")
# How often a wait checks for its end, while other branches keep the run in this process.
WAIT_POLL_S = 0.05


class ProgramRun:
    """Each step has a name. One that is in the log gives its recorded value, and does not run."""

    def __init__(
        self,
        run_id: str,
        redactor: Redactor,
        read: Callable[[], Run],
        claim: Callable[[Run, Controls], Session | None],
        on_divergence: OnDivergence = "ignore",
    ) -> None:
        self.id = run_id
        self.controls = Controls()
        self.result: Any = None
        """The run's result, if it finishes at the end of the block."""
        self.redactor = redactor
        self._on_divergence: OnDivergence = on_divergence
        self._divergence: DivergenceCheck | None = None
        self.scope = Scope(run_id)
        self.plugin_state: Any = None
        """What the plug-ins keep for this execution of the program."""
        self._branches = Branches()
        self._recorded_error: BaseException | None = None
        self._read = read
        self._claim = claim
        self._run: Run | None = None
        self._session: Session | None = None
        self._halt: Paused | Fenced | None = None
        """Once the run has paused or been lost, every later step raises the same error."""
        self._tools: dict[str, AnyTool] = {}
        """Those that the program has called, since an undo needs them."""
        self._plain_tools: dict[Function, AnyTool] = {}

    @classmethod
    def of_program(cls, session: Session) -> Self:
        """For a `@program`: changed code, and any exception, pause the run."""
        run = session.run
        return cls(run.id, session.redactor, lambda: run, lambda *_: session, "pause")

    def has_recorded(self, error: BaseException) -> bool:
        """Whether the run's state already reports this error, which ended a `@program`."""
        return error is self._recorded_error or isinstance(error, Paused)

    def read(self) -> Run:
        """The run as it was first read."""
        if self._run is None:
            self._run = self._read()
        return self._run

    @property
    def state(self) -> RunState:
        return self._session.state if self._session else self.read().state

    # The run's life

    def enter(self) -> None:
        """Claim the run, unless it has finished."""
        if (session := self._claim(self.read(), self.controls)) is not None:
            self._session = session.__enter__()
            self.controls = session.controls
            self._divergence = DivergenceCheck(session.state, self._on_divergence)

    async def leave(self, executor: Executor, error: BaseException | None) -> None:
        """Finish the run if the program has reached its end, and otherwise release it."""
        if (session := self._session) is None:
            return
        is_unaware = error is None and self._halt is None
        try:
            if isinstance(error, Exception) and self._is_program_error(session, error):
                self._recorded_error = error
                error = await executor.journal(partial(self._halt_after, session, error))
            if not session.is_closed and isinstance(error, Exception | None):
                await executor.journal(partial(self._report_divergence, session, error))
            if not session.is_closed and (error is None or _is_only(error, self._halt)):
                await self._conclude(executor, session)
        except Paused as pause:
            error = pause
            if is_unaware and session.state.stop is not None:
                raise  # the pause came after the last step, so nothing else tells the program
        except BaseException as failure:
            error = failure
            raise
        finally:
            await executor.journal(partial(session.close, error))

    def finish(self, result: Any, outcome: Outcome) -> None:
        if outcome not in ("succeeded", "failed"):
            raise UsageError('A program finishes its run as "succeeded" or as "failed".')
        if session := self._unfinished():
            with self.halting():
                self._report_divergence(session, None)
                _finish(session, result, outcome)

    def release(self) -> None:
        """Release the run at once. It is safe from any thread."""
        if self._session is not None:
            self._session.close()

    # Steps

    async def turn(self, executor: Executor, name: str, ask: Callable[[], Any]) -> Any:
        name = _checked(name)
        with self.halting():
            turn = self.state.named_turns.get(name) or await self._take_turn(executor, name, ask)
        return revived_reply(turn)

    async def call(
        self, executor: Executor, name: str, function: Function, args: Mapping[str, Any] | None
    ) -> Any:
        name = _checked(name)
        tool = self._tool_for(function)
        args = dict(args or {})
        # A recorded result stands, even if the tool would no longer accept the arguments.
        recorded = self.state.calls_by_id.get(name)
        has_ended = recorded and recorded.outcome and recorded.status != "skipped"
        try:
            valid = {} if has_ended else function_of(tool).validate(args)
        except InvalidArguments:
            self._check_halt()
            raise
        call = ToolCall(name, tool, self.redactor.redact(args), valid, unredacted_args=args)
        result, error = await self.make_call(executor, call)
        if result.status == "ok":
            return values.copied(result.value)  # the program may change it; the state must not
        said = truncate(values.as_text(result.value), 1000)
        message = f"Call {name} ({tool.name}) failed: {said}"
        raise ToolFailed(message, cast(ResultStatus, result.status), result.value) from error

    async def make_call(
        self, executor: Executor, call: ToolCall, siblings: Container[str | None] = ()
    ) -> Finished:
        """Take a call to its result, which may be a failure.

        `siblings` are the calls of its turn. As in `Agent`, one that waits does not hold it up.
        """
        self._tools[call.tool.name] = call.tool
        if isinstance(self._halt, Paused) and self._halt.reason != "diverged":
            await self._ask_after_pause(executor, call)
        with self.halting(siblings):
            await self._check_same_call(executor, call)
            if (result := self._recorded(call.id)) is not None:
                return Finished(result, None)
            session = self.owned(call.id)
            if self._divergence and self._is_new_effect(call):
                await self._divergence.before_effect(executor, session, call.id, self._check_halt)
            return await make_call(executor, session, call)

    async def step(self, executor: Executor, name: str, function: Callable[[], Any]) -> Any:
        name = _checked(name)
        with self.halting():
            if name not in self.state.step_values:
                session = self.owned(name)
                await executor.journal(session.poll)
                value = await self._run_inside(executor, name, function)
                data = {"name": name, "value": self.redactor.redact(value)}
                await executor.journal(partial(session.append, Note(name=STEP_RECORDED, data=data)))
        return values.copied(self.state.step_values[name])

    async def wait(
        self, executor: Executor, kind: WaitKind, name: str, duration: Any, question: Any = None
    ) -> Any:
        """Sleep, wait for an event or ask. The run pauses once no other branch has work."""
        scope = self.scope.innermost()
        with self.halting():
            request = scope.next_wait(kind, name, duration, question)
            step = recorded_answer(self.state, request)
            while step is None or isinstance(step, Wait):
                if step is not None:
                    await self._wait_for_branches(executor, scope, step)
                step = await executor.journal(partial(begin_wait, self.owned(name), request))
        return values.copied(step.value)

    def progress(self, marker: object, data: Any) -> None:
        if session := self._unfinished():
            session.mark(marker, data)

    def note(self, name: str, data: Any) -> None:
        if session := self._unfinished():
            session.append(Note(name=name, data=self.redactor.redact(data), from_program=True))

    async def _take_turn(self, executor: Executor, name: str, ask: Callable[[], Any]) -> ModelTurn:
        with await executor.journal(partial(_begin_turn, self.owned(name), name)) as turn:
            reply = await self._run_inside(executor, name, ask)
            return await executor.journal(partial(turn.complete, reply))

    async def _run_inside(self, executor: Executor, name: str, function: Callable[[], Any]) -> Any:
        """Run the function of a turn or a plain step."""
        if not callable(function):
            raise UsageError(
                f"Step {name} needs a function, but got a value of type {type(function).__name__}. "
                "Put `lambda:` before it, so that the work is not repeated when the run resumes."
            )
        with Scope(self.id, name, may_wait=False):
            outcome = await executor.run(UserCode(function, hooks.is_async(function)))
        if error := failure_of(outcome):
            raise error
        return outcome.value

    async def _wait_for_branches(self, executor: Executor, scope: Scope, wait: Wait) -> None:
        """Wait a moment if other branches have work, and otherwise raise the pause."""
        with self._branches.waiting():
            if scope is not self.scope or not self._branches.are_working:
                raise wait.pause
            await executor.sleep(WAIT_POLL_S)
        self._check_halt()

    async def _ask_after_pause(self, executor: Executor, call: ToolCall) -> None:
        """A call that a model has requested may still ask, so a turn's questions come together."""
        session = self._session
        if session is None or session.is_closed or session.run.stop_before():
            return
        known = self.state.calls_by_id.get(call.id)
        candidates = [known] if known else list(self.state.open_calls.values())
        if any(each.tool == call.tool.name and each.is_untouched for each in candidates):
            await executor.journal(partial(ask_if_needed, session, request_for(session, call)))

    def _is_new_effect(self, call: ToolCall) -> bool:
        recorded = self.state.calls_by_id.get(call.id)
        is_effect = call.tool.policy.effect not in HARMLESS
        return is_effect and not (recorded and recorded.attempts)

    async def _check_same_call(self, executor: Executor, call: ToolCall) -> None:
        """Raise if the name is recorded with another tool or other arguments."""
        name = call.id
        recorded = self.state.calls_by_id.get(name)
        progress = self._divergence and self._divergence.progress
        if recorded is not None and not self._is_same_call(recorded, call):
            was = f"{recorded.tool} with {truncate(values.as_text(recorded.asked_args), 200)}"
            if self._on_divergence != "pause" or progress is None or progress.has_reached(name):
                raise UsageError(
                    f"Run {self.id} already has a call named {name}, of {was}: give this one "
                    "another name."
                )
            summary = (
                f"Step {name} is recorded as {was}, but the program now calls {call.tool.name} "
                f"with {truncate(values.as_text(call.logged_args), 200)}."
            )
            session = self.owned(name)
            await executor.journal(session.poll)
            raise await executor.journal(partial(diverged, session, summary, [recorded]))
        if progress is not None:
            progress.reach(name)

    def _is_same_call(self, recorded: Call, call: ToolCall) -> bool:
        """Once an operator has accepted the change, a call that has ended keeps its result."""
        has_ended = recorded.outcome is not None and recorded.status != "skipped"
        if has_ended and recorded.seq in self.state.excused_seqs:
            return True
        return recorded.tool == call.tool.name and _same(recorded.asked_args, call.logged_args)

    def _recorded(self, name: str) -> ToolResult | None:
        if (call := self.state.calls_by_id.get(name)) is None:
            return None
        if self.state.status != "finished":
            return None if call.status == "skipped" else call.outcome
        if call.status == "in_doubt":
            raise InDoubt(f"Call {name} was in doubt when run {self.id} finished.", name)
        return call.outcome

    def _tool_for(self, function: Function) -> AnyTool:
        if not isinstance(function, Tool) and function not in self._plain_tools:
            self._plain_tools[function] = as_tool(function)
        tool = function if isinstance(function, Tool) else self._plain_tools[function]
        self.redactor.learn(secrets_of(tool))
        return tool

    def _unfinished(self) -> Session | None:
        return self._session if self._session and self.state.status != "finished" else None

    def owned(self, name: str) -> Session:
        if session := self._unfinished():
            return session
        if self.state.status == "finished":
            raise UsageError(
                f"Run {self.id} has finished ({self.state.outcome}) with no step named {name}: "
                "use a new run id."
            )
        raise UsageError("Use open_run in a `with` statement.")

    def _check_halt(self) -> None:
        if self._halt is not None:
            raise self._halt

    @contextmanager
    def halting(self, siblings: Container[str | None] = ()) -> Iterator[None]:
        """Wraps each step. After one has paused or lost the run, no other starts."""
        if not (isinstance(self._halt, Paused) and self._halt.call in siblings):
            self._check_halt()
        self._branches.begin_step()
        try:
            yield
        except (Paused, Fenced) as error:
            self._halt = _more_urgent(self._halt, error)
            raise
        finally:
            self._branches.end_step()

    def _is_program_error(self, session: Session, error: Exception) -> bool:
        """Whether a `@program` has raised, while its run can still be written."""
        if isinstance(error, Unavailable | Damaged | Fenced) or isinstance(self._halt, Fenced):
            return False
        return self._on_divergence == "pause" and not session.is_closed

    def _halt_after(self, session: Session, error: Exception) -> Paused | Fenced:
        """A `@program` has raised. After a pause, that is only the pause in other wrapping."""
        try:
            if self._halt is None:
                session.poll()
        except Paused as stop:
            self._halt = stop
        self._halt = self._halt or _paused_by(self.id, error)
        return self._halt

    def _report_divergence(self, session: Session, error: BaseException | None) -> None:
        if self._divergence and not isinstance(error, Unavailable):
            self._divergence.report(session)

    async def _conclude(self, executor: Executor, session: Session) -> None:
        try:
            if self._halt is not None:
                raise self._halt
            await executor.journal(partial(_finish, session, self.result, "succeeded"))
        except Aborting:
            await carry_out_abort(executor, session, self._tools)


def _begin_turn(session: Session, name: str) -> Turn:
    turn = begin_turn(session, name=name)
    with session.lock:
        if not session.state.conversation.items and session.state.goal:
            session.append(opening_message(session.state))
    return turn


def _finish(session: Session, result: Any, outcome: Outcome) -> None:
    session.poll()
    # The program may have taken another path this time, past a call that is still open.
    for call in session.state.open_calls.values():
        if call.status == "in_doubt":
            raise ask_person(session, call).pause
        if call.status == "awaiting_approval":
            raise Paused(f"Call {call.id} ({call.tool}) awaits approval.", "approval", call.id)
    finish_run(session, outcome, result)


def _more_urgent(earlier: Paused | Fenced | None, error: Paused | Fenced) -> Paused | Fenced:
    if isinstance(earlier, Aborting):
        return earlier
    if isinstance(earlier, Paused) and isinstance(error, Paused):
        return min(error, earlier, key=urgency)
    return error


def _paused_by(run_id: str, error: BaseException) -> Paused:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    package = Path(__file__).resolve().parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    outside = [each for each in frames if package not in Path(each.filename).resolve().parents]
    place = f" at {Path(outside[-1].filename).name}, line {outside[-1].lineno}" if outside else ""
    return Paused(
        f"The program failed{place}: {truncate(describe(error), 1000).rstrip('.')}. "
        f"Fix the cause, then run `agent-journal resume {run_id}`.",
        "error",
    )


def _is_only(error: BaseException, halt: BaseException | None) -> bool:
    """Whether `error` is the halt. Parallel steps can each raise one, wrapped in a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_only(each, halt) for each in error.exceptions)
    return error is halt or (isinstance(halt, Paused) and isinstance(error, Paused))


def _checked(name: str) -> str:
    if not isinstance(name, str) or not name or _POSITION.fullmatch(name):
        raise UsageError(f'{name!r} cannot name a step: use text such as "refund-A1".')
    if name.startswith(UNDO_PREFIX):
        raise UsageError(f"Names that begin with {UNDO_PREFIX} are reserved for undoing.")
    return values.escape_surrogates(name)


def _same(recorded: Any, asked: Any) -> bool:
    """Equal but for the order of keys. `==` would take 1 for True, and NaN for a change."""
    if repr(recorded) == repr(asked):
        return True
    return values.canonical(recorded) == values.canonical(values.stored(asked))
