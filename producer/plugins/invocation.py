"""Journaling the turns and calls of one use of a framework's agent.

A framework's loop runs again from its start on each resume. An `Invocation` is named by its count
in the program, or in the step that it runs inside. A turn is named by its invocation and its count
there, and a call by its turn and its position.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar

from agent_journal.producer.execution.blocking import BlockingExecutor
from agent_journal.producer.execution.calls import ToolCall
from agent_journal.producer.execution.executor import Executor
from agent_journal.producer.execution.program import ProgramRun
from agent_journal.producer.open_run import AsyncOpenRun, current_run
from agent_journal.producer.ownership.session import Session
from agent_journal.producer.plugins import failures
from agent_journal.producer.plugins.calls import (
    FrameworkCall,
    FrameworkFunction,
    FrameworkTool,
    Result,
    result_of,
)
from agent_journal.producer.plugins.places import (
    Place,
    current_place,
    current_program,
    in_branch,
    places_lock,
    state_of,
)
from agent_journal.producer.steps.calls import close_unrun
from agent_journal.producer.steps.escalation import Escalation
from agent_journal.producer.steps.prompts import (
    Prompt,
    PromptRecorder,
    close_answered,
    close_dropped,
)
from agent_journal.producer.steps.turns import Turn, begin_turn
from agent_journal.producer.threads import in_pool
from agent_journal.producer.tools.functions import InvalidArguments
from agent_journal.producer.tools.policy import Policy, policy_for
from agent_journal.producer.tools.results import ApprovalNeeded
from agent_journal.replay.calls import Call
from agent_journal.replay.formats import Format, Message, reply_of, speaker_of, with_speaker
from agent_journal.schemas import values
from agent_journal.schemas.errors import Fenced, JournalError, Paused, UsageError
from agent_journal.schemas.events import ModelTurn, Note
from agent_journal.schemas.vocabulary import STEP_RECORDED

M = TypeVar("M")
T = TypeVar("T")

_SIBLING_POLL_S = 0.005


class Invocation:
    """One use of a framework's agent. With `is_async=False` its coroutines never suspend."""

    def __init__(
        self, program: ProgramRun, place: Place, policies: Mapping[str, Policy], is_async: bool
    ) -> None:
        place.count += 1
        self.name = place.latest = f"{place.name or ''}agent-{place.count}"
        self.speaker: str | None = None
        """The name of the agent that takes the next turn."""
        self._program = program
        self._place = place
        self._policies = policies
        self._is_async = is_async
        self._thread = place.name and place.name.removesuffix("/")
        self._turns = 0
        self._calls: list[Call] = []
        """Those of its latest turn."""
        self._begun: set[str] = set()
        self._name_counts: Counter[str] = Counter()
        self._approval_reasons: dict[str | None, str] = {}
        self._running_calls = 0

    @classmethod
    def in_current_run(
        cls, policies: Mapping[str, Policy], *, is_async: bool = True, agent: str | None = None
    ) -> Self | None:
        """Begin the next invocation. Returns None outside a run.

        A framework may run its hooks at the same time, so those of each `agent` are counted apart.
        """
        if (program := current_program()) is None:
            return None
        with places_lock:
            place = current_place(program, agent)
            invocation = cls(program, place, policies, is_async)
            state_of(program).invocations[invocation.name] = invocation
        return invocation

    @classmethod
    def named(
        cls, name: str | None, policies: Mapping[str, Policy], *, is_async: bool
    ) -> "Invocation | None":
        """The invocation of that name. A new one stands in if it began outside this execution."""
        if (program := current_program()) is None:
            return None
        with places_lock:
            known = state_of(program).invocations
            if name not in known and (new := cls.in_current_run(policies, is_async=is_async)):
                known[name] = new
            return known[name]

    @staticmethod
    def latest() -> "Invocation | None":
        """The last to begin at the caller's place in the program."""
        program = current_program()
        name = program and current_place(program).latest
        return state_of(program).invocations[name] if program and name else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the framework's loop, so that an agent which a hook runs is named within it."""
        with in_branch(f"{self.name.rpartition('/')[2]}/", is_top_level=False):
            yield

    @property
    def envelopes(self) -> list[dict[str, Any]]:
        """What the plug-ins have kept beside the run's results."""
        results = [call.outcome for call in list(self._program.state.calls_by_id.values())]
        return [each.envelope for each in results if each and each.envelope]

    def check_halt(self) -> None:
        """Raise the pause that one of its steps has met, if any."""
        self._place.check_halt()

    async def step(self, kind: str, function: Callable[[], Any]) -> Any:
        """Run `function` once, for the framework's own reads and writes between two turns."""
        name = self._numbered(f"{self._next_turn}/{kind}")
        with self._noting_halt():
            return await self._step(partial(self._program.step, name=name, function=function), name)

    # Turns

    @property
    def turns_to_replay(self) -> list[ModelTurn]:
        """The run's recorded turns, from this invocation's next one on."""
        turns = self._program.state.named_turns.copy()
        first = turns.get(self._next_turn)
        return [each for each in turns.values() if each.seq >= first.seq] if first else []

    def recorded_reply(self) -> Any:
        """A copy of the next turn's reply, or None if the model has yet to be asked."""
        self._check_is_alone()
        with self._halting():
            if (turn := self._program.state.named_turns.get(self._next_turn)) is None:
                if failure := self._program.state.step_values.get(self._failure_step):
                    raise failures.from_data(failure)
                return None
            if self._turns == 0 and speaker_of(turn) != (self.speaker or None):
                raise Paused(
                    f"Invocation {self.name} is recorded as one of the agent {speaker_of(turn)}, "
                    f"but the program now runs {self.speaker} there: run the earlier code, or "
                    "abort the run.",
                    "error",
                )
        return self._advance(turn)

    async def begin_turn(self, prompt: Prompt[M]) -> "OpenTurn[M]":
        """Record the request. Raises `Paused` if the model may not be asked."""
        with self._halting():
            session = self._program.owned(self._next_turn)
            turn, messages = await self._write(partial(self._begin_turn, session, prompt))
        return OpenTurn(self, turn, messages)

    async def close_answered(self, format: Format, messages: list[Message]) -> None:
        """Record the results that the framework gave by itself, as to a call that holds output."""
        if (
            any(call.is_untouched for call in self._calls)
            and self._program.state.status != "finished"
        ):
            session = self._program.owned(self.name)
            results = list(filter(None, map(format.read_result, messages)))
            await self._write(partial(close_answered, session, self._calls, results))

    def _begin_turn(self, session: Session, prompt: Prompt[M]) -> tuple[Turn, list[M]]:
        run = state_of(self._program)
        with session.lock:
            self._record_failure(session)
            run.writers = run.writers or (PromptRecorder(session), Escalation(session))
            recorder, escalation = run.writers
            recorder.close_answered(prompt, self._thread)
            close_dropped(session, self._calls)
            escalation.raise_alarms()
        turn = begin_turn(session, name=self._next_turn, model=prompt.params.get("model"))
        with session.lock:
            escalation.nudge_then_ask(self._thread)
            hears_operator = self._place.is_top_level
            return turn, recorder.record(prompt, self._thread, hears_operator=hears_operator)

    def _record_failure(self, session: Session) -> None:
        """Record a failed request once the program has moved to another agent, as in a retry.

        If it succeeded on resume, its agent would repeat the effects of the later one.
        """
        failure, self._place.failure = self._place.failure, None
        if failure and failure[0] != self._failure_step:  # the framework's own retry needs none
            step, error = failure
            data = {"name": step, "value": session.redactor.redact(failures.as_data(error))}
            session.append(Note(name=STEP_RECORDED, data=data))

    async def _complete_turn(self, turn: Turn, reply: Any) -> Any:
        def marked(event: ModelTurn) -> list[Any]:
            event = event.model_copy(update={"thread": self._thread})
            return [with_speaker(event, self.speaker) if self.speaker else event]

        self._check_is_alone()
        return self._advance(await self._write(partial(turn.complete, reply, marked)))

    @property
    def _next_turn(self) -> str:
        return f"{self.name}/turn-{self._turns + 1}"

    @property
    def _failure_step(self) -> str:
        return f"{self._next_turn}/failure"

    def _advance(self, turn: ModelTurn) -> Any:
        calls = self._program.state.calls_by_id
        self._turns += 1
        self._calls = [calls[f"{turn.seq}.{index}"] for index in range(len(turn.calls))]
        self._begun.clear()
        self._approval_reasons.clear()
        return values.copied(reply_of(turn))

    # Calls

    def pending_id(self, tool: str, args: Any) -> str | None:
        """The provider's id of a call of the latest turn that has no reason for approval yet."""
        alike = (call for call in self._calls if call.tool == tool and call.asked_args == args)
        ids = [call.provider_id for call in alike]
        return next((each for each in ids if each not in self._approval_reasons), None)

    def require_approval(self, call_id: str | None, reason: str) -> None:
        """Have this call of the latest turn approved, whatever its policy says."""
        self._approval_reasons[call_id] = reason

    async def call(self, call: FrameworkCall) -> Result:
        """Take a call to its result.

        Raises:
            Paused: The call must wait for someone. The turn's other calls have ended first.
            ToolFailed: The tool raised an error that the framework does not show to the model.
        """
        self._check_is_alone()
        name = self._name_of(call)
        self._running_calls += 1
        try:
            try:
                with self._noting_halt():
                    return await self._call(name, call)
            finally:
                self._running_calls -= 1
        except Exception:
            await self._wait_for_siblings(call.arrival_wait_s)
            raise

    async def _call(self, name: str, call: FrameworkCall) -> Result:
        program = self._program
        policy = policy_for(self._policies, call.tool)
        if call.is_agent and policy == Policy():
            policy = replace(policy, effect="idempotent")
        function = FrameworkFunction(call, name, program, self._is_async)
        known = program.state.calls_by_id.get(name)
        has_ended = known is not None and known.outcome is not None and known.status != "skipped"
        try:
            valid = function.validate(call.args) if call.valid_args is None else call.valid_args
        except InvalidArguments as problem:
            if not has_ended:
                return await self._refuse(known, problem)
            valid = {}
        reason = self._approval_reasons.get(call.id)
        reason = reason or ("the agent requires approval" if call.needs_approval else None)
        logged = known.asked_args if known else program.redactor.redact(call.args)
        wanted = ToolCall(name, FrameworkTool(function, policy), logged, valid, reason)
        make_call = partial(program.make_call, siblings={each.id for each in self._calls})
        try:
            result, error = await self._step(partial(make_call, call=wanted), name)
        except ApprovalNeeded as request:
            wanted = wanted._replace(approval_reason=program.redactor.redact(str(request)))
            result, error = await self._step(partial(make_call, call=wanted), name)
        if has_ended and policy.effect == "local" and result.status == "ok":
            await call.run(call.args, valid, True)  # it restores the program's memory
        return result_of(program.state.calls_by_id[name], result, error)

    async def _refuse(self, call: Call | None, problem: InvalidArguments) -> Result:
        """Tell the model that its arguments are wrong, unless they were valid under other code."""
        with self._halting():
            if call is not None and not call.is_untouched:
                raise Paused(
                    f"Call {call.id} ({call.tool}) began under other code, and does not fit this "
                    f"agent. {problem} Run it with the earlier tool, or abort the run.",
                    "error",
                    call.id,
                )
            if call is not None:
                session = self._program.owned(call.id)
                await self._write(partial(close_unrun, session, [call], "error", str(problem)))
        return Result("error", str(problem), None, {})

    def _name_of(self, call: FrameworkCall) -> str:
        """Some models give two calls one id, so the arguments and the order count too."""
        alike = [c for c in self._calls if (c.provider_id, c.tool) == (call.id, call.tool)]
        if not alike:  # it is from an earlier invocation's history, or the framework made it up
            return self._numbered(f"{self.name}/{call.tool}-{call.id}")
        best = min(alike, key=lambda each: (each.asked_args != call.args, each.id in self._begun))
        self._begun.add(best.id)
        return best.id

    def _numbered(self, name: str) -> str:
        self._name_counts[name] += 1
        return f"{name}-{self._name_counts[name]}"

    async def _wait_for_siblings(self, arrival_wait_s: float) -> None:
        """A framework cancels them when one call raises, which would leave an effect in doubt."""
        deadline = time.monotonic() + arrival_wait_s
        while self._is_async and (
            self._running_calls
            or (len(self._begun) < len(self._calls) and time.monotonic() < deadline)
        ):
            await asyncio.sleep(_SIBLING_POLL_S)

    # Running steps

    @contextmanager
    def _halting(self) -> Iterator[None]:
        with self._noting_halt(), self._program.halting():
            yield

    @contextmanager
    def _noting_halt(self) -> Iterator[None]:
        try:
            yield
        except (Paused, Fenced) as error:
            self._place.halt = self._place.halt or error
            raise

    def _check_is_alone(self) -> None:
        """Once another invocation has begun at its place, the order of the two is not fixed."""
        self._place.is_ambiguous |= self._place.latest != self.name
        if self._place.is_ambiguous:
            raise UsageError(
                "Two agents are running at the same time, and could be mixed up on resume: run "
                'each inside `with branch("a name"):`, from agent_journal.producer.'
            )

    async def _write(self, half: Callable[[], T]) -> T:
        return await asyncio.wrap_future(in_pool(half)) if self._is_async else half()

    async def _step(self, work: Callable[[Executor], Coroutine[Any, Any, T]], name: str) -> T:
        if self._is_async:
            return await self._async_run._step(work, "call", name)
        return await work(BlockingExecutor(self._program.controls))

    @cached_property
    def _async_run(self) -> AsyncOpenRun:
        """In a sync program the framework has an event loop of its own."""
        run = current_run.get()
        is_its_loop = self._program.controls.event_loop is asyncio.get_running_loop()
        return run if isinstance(run, AsyncOpenRun) and is_its_loop else AsyncOpenRun(self._program)


class OpenTurn(Generic[M]):
    """Permission to ask the model once. Use it in a `with` statement."""

    def __init__(self, invocation: Invocation, turn: Turn, messages: list[M]) -> None:
        self.messages = messages
        """What to send: the framework's messages, with any from an operator and any nudge."""
        self._invocation = invocation
        self._turn = turn
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(self._invocation._halting())
        self._stack.enter_context(self._turn)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception) and not isinstance(error, JournalError):
            self._invocation._place.failure = (self._invocation._failure_step, error)
        self._stack.__exit__(kind, error, traceback)

    async def ask(self, request: Coroutine[Any, Any, T]) -> T:
        """Await a request to the model on the run's own event loop, if it has one.

        A framework's `run_sync` makes a loop for each of a worker's threads, but the runs share
        one HTTP client, whose connections work only on the loop that opened them.
        """
        loop = self._invocation._program.controls.event_loop
        if loop is None or loop is asyncio.get_running_loop():
            return await request
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(request, loop))

    async def complete(self, reply: Any) -> Any:
        """Record the reply, which is plain data. Returns it as a resume would."""
        return await self._invocation._complete_turn(self._turn, reply)

    async def discard(self, partial_reply: Any) -> None:
        """Record what a reply that was cut short has cost. A resume asks for it again."""
        cause = "The stream ended before the reply did."
        await self._invocation._write(partial(self._turn.fail, cause, partial_reply))
