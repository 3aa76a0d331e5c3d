"""`OpenRun` and `AsyncOpenRun`: a run that the user's own loop drives."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Self, TypeVar, overload

from agent_journal.producer.execution.asynchronous import (
    RELEASE_WAIT_S,
    AsyncExecutor,
    release_soon,
)
from agent_journal.producer.execution.blocking import BlockingExecutor, run_blocking
from agent_journal.producer.execution.executor import Executor, Outcome, outcome_of
from agent_journal.producer.execution.interrupts import grace_on_ctrl_c
from agent_journal.producer.execution.program import ProgramRun
from agent_journal.producer.ownership.controls import Interrupted
from agent_journal.producer.threads import in_thread, is_in_event_loop
from agent_journal.producer.tools import hooks
from agent_journal.producer.tools.context import Duration
from agent_journal.producer.tools.signatures import Function
from agent_journal.producer.tools.tool import Tool, function_of
from agent_journal.replay.state import RunState
from agent_journal.schemas.errors import UsageError

T = TypeVar("T")

Ending = Literal["succeeded", "failed"]

current_run: ContextVar["OpenRun | AsyncOpenRun | None"] = ContextVar("current_run", default=None)
"""The run whose `with` block this code is in. It is how a framework's plug-in finds the run."""


class _RunHandle:
    def __init__(self, program: ProgramRun) -> None:
        self._program = program
        self._outer = current_run.get()
        """The current run again once this one's block ends."""

    @property
    def id(self) -> str:
        """The run's id."""
        return self._program.id

    @property
    def state(self) -> RunState:
        """The run as of its latest event."""
        return self._program.state


class OpenRun(_RunHandle):
    """What `journal.open_run` returns. Use it in a `with` or an `async with` statement.

    Leaving the block finishes the run. It is released instead if an exception is passing, a
    question is open, or you have called `release`. Threads may share it.
    """

    def __init__(self, program: ProgramRun) -> None:
        super().__init__(program)
        self._step_locks: dict[Hashable, Any] = {}
        self._async: AsyncOpenRun | None = None

    def __enter__(self) -> Self:
        self._program.enter()
        current_run.set(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        current_run.set(self._outer)
        run_blocking(self._program.leave(self._executor, error))

    async def __aenter__(self) -> "AsyncOpenRun":
        self._async = AsyncOpenRun(self._program)
        return await self._async.__aenter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._async is not None
        await self._async.__aexit__(kind, error, traceback)

    def turn(self, name: str, ask: Callable[[], T]) -> T:
        """Return the model's reply that is recorded under `name`. If there is none, ask for it.

        Args:
            name: Identifies this turn when the run resumes.
            ask: Sends the request and returns the reply: an Anthropic or OpenAI object, its dict,
                or any plain value. The same kind comes back on resume.

        Raises:
            Paused: The run is paused or aborted, or its budget is spent.
            Fenced: Another worker has taken the run.
        """
        # A second thread with the same name waits, and gets the first one's reply.
        with self._step_locks.setdefault(("turn", str(name)), threading.RLock()):
            return run_blocking(self._program.turn(self._executor, name, _unless_async(name, ask)))

    def call(self, name: str, tool: Function, args: Mapping[str, Any] | None = None) -> Any:
        """Return the result that is recorded under `name`. If there is none, run the tool.

        Args:
            name: Identifies this call when the run resumes.
            tool: A `@tool`, or a plain function, which is run at most once.
            args: Its keyword arguments.

        Raises:
            ToolFailed: The tool raised or timed out, or the call was denied.
            Paused: The call awaits approval, or the run is paused or aborted.
            InDoubt: An earlier attempt may or may not have had its effect.
            Fenced: Another worker has taken the run.
            UsageError: The name is recorded with another tool or other arguments.
        """
        recorded = self.state.calls_by_id.get(str(name))
        is_async = function_of(tool).is_async if isinstance(tool, Tool) else hooks.is_async(tool)
        if is_async and not (recorded and recorded.outcome) and is_in_event_loop():
            raise _would_block(name)
        claim = threading.RLock()
        if self._step_locks.setdefault(("call", str(name)), claim) is not claim:
            raise UsageError(f"Call {name} is being made just now: give this one another name.")
        try:
            with grace_on_ctrl_c(self._program.controls):
                return run_blocking(self._program.call(self._executor, name, tool, args))
        finally:
            del self._step_locks["call", str(name)]

    def step(self, name: str, function: Callable[[], T]) -> T:
        """Return the value that is recorded under `name`. If there is none, call `function`.

        Use it for the clock, random numbers and other reads. An exception is not recorded.

        Args:
            name: Identifies this step when the run resumes.
            function: Takes no arguments, has no effect, and returns a plain value.

        Raises:
            Paused: The run is paused or aborted.
        """
        with self._step_locks.setdefault(("step", str(name)), threading.RLock()):
            checked = _unless_async(name, function)
            return run_blocking(self._program.step(self._executor, name, checked))

    def sleep(self, name: str, duration: Duration) -> None:
        """Pause the run for a time. It needs no process meanwhile, and a worker wakes it.

        Args:
            name: Identifies this sleep when the run resumes. Each use of a name is another sleep.
            duration: Seconds, a `timedelta`, or the `datetime` at which to wake.

        Raises:
            Paused: The time has not come. Let this pass through your code.
        """
        run_blocking(self._program.wait(self._executor, "sleep", name, duration))

    def wait_for(self, name: str, timeout: Duration | None = None) -> Any:
        """Return the data of the next event of this name, which `Journal.send` sends.

        Args:
            name: The event's name. An event that was sent earlier is kept until it is waited for.
            timeout: Seconds, a `timedelta` or a `datetime`, after which it returns None.

        Raises:
            Paused: The event has not come. Let this pass through your code.
        """
        return run_blocking(self._program.wait(self._executor, "event", name, timeout))

    def ask(self, name: str, question: str) -> Any:
        """Put a question in the inbox, and return a person's answer.

        Args:
            name: The answer is sent as an event of this name. A message answers it too.
            question: What the person is shown.

        Raises:
            Paused: Nobody has answered. Let this pass through your code.
        """
        return run_blocking(self._program.wait(self._executor, "ask", name, None, question))

    def progress(self, marker: object, data: Any = None) -> None:
        """Report how far the work has come.

        Args:
            marker: A short value, such as "3 of 10". Only a marker that changes counts as progress.
            data: Any details, which are shown with the run.
        """
        self._program.progress(marker, data)

    def note(self, name: str, data: Any = None) -> None:
        """Record a fact of your own, such as a score. It is written each time, on resume too."""
        self._program.note(name, data)

    def finish(self, result: Any = None, outcome: Ending = "succeeded") -> None:
        """Finish the run now.

        Args:
            result: Any plain value, which becomes `state.result`.
            outcome: "succeeded" or "failed".

        Raises:
            Paused: A call is in doubt or awaits approval, or the run is paused.
        """
        self._program.finish(result, outcome)

    def release(self) -> None:
        """Give up ownership without finishing the run, so that it can be opened again."""
        self._program.release()

    @property
    def _executor(self) -> BlockingExecutor:
        return BlockingExecutor(self._program.controls)


class AsyncOpenRun(_RunHandle):
    """What `async with journal.open_run(...)` gives. It has `OpenRun`'s methods, to be awaited.

    Coroutines run on your event loop, and plain functions in threads. Steps may run concurrently.
    Cancelling a step cancels a tool that is safe to repeat, and leaves any other to finish and be
    recorded. Cancelling the whole block releases the run.
    """

    def __init__(self, program: ProgramRun) -> None:
        super().__init__(program)
        self._steps: dict[Hashable, tuple[asyncio.Task[Outcome], AsyncExecutor]] = {}
        """The steps that have not ended, including those whose callers were cancelled."""

    async def __aenter__(self) -> Self:
        self._program.controls.event_loop = asyncio.get_running_loop()
        entering = in_thread(self._program.enter, "claim")
        try:
            await asyncio.wrap_future(entering)
        except asyncio.CancelledError:
            await release_soon(lambda: entering.exception() or self._program.release())
            raise
        current_run.set(self)
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        current_run.set(self._outer)
        if error is not None and not isinstance(error, Exception):
            await self._stop()
            return
        try:
            # Another step's pause or error must not leave a running effect in doubt.
            if error is not None:
                self._cancel_steps()
            while self._steps:
                await asyncio.wait([task for task, _ in self._steps.values()])
            await self._step(lambda executor: self._program.leave(executor, error))
        except asyncio.CancelledError:
            await self._stop()
            raise

    @overload
    async def turn(self, name: str, ask: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def turn(self, name: str, ask: Callable[[], T]) -> T: ...
    async def turn(self, name: str, ask: Callable[[], Any]) -> Any:
        """Return the model's reply that is recorded under `name`. If there is none, ask for it.

        Args:
            name: Identifies this turn when the run resumes.
            ask: Sends the request and returns the reply: an Anthropic or OpenAI object, its dict,
                or any plain value. The same kind comes back on resume.

        Raises:
            Paused: The run is paused or aborted, or its budget is spent.
            Fenced: Another worker has taken the run.
        """
        return await self._step(partial(self._program.turn, name=name, ask=ask), "turn", name)

    async def call(self, name: str, tool: Function, args: Mapping[str, Any] | None = None) -> Any:
        """Return the result that is recorded under `name`. If there is none, run the tool.

        Args:
            name: Identifies this call when the run resumes.
            tool: A `@tool`, or a plain function, which is run at most once.
            args: Its keyword arguments.

        Raises:
            ToolFailed: The tool raised or timed out, or the call was denied.
            Paused: The call awaits approval, or the run is paused or aborted.
            InDoubt: An earlier attempt may or may not have had its effect.
            Fenced: Another worker has taken the run.
            UsageError: The name is recorded with another tool or other arguments.
        """
        work = partial(self._program.call, name=name, function=tool, args=args)
        return await self._step(work, "call", name)

    @overload
    async def step(self, name: str, function: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[[], T]) -> T: ...
    async def step(self, name: str, function: Callable[[], Any]) -> Any:
        """Return the value that is recorded under `name`. If there is none, call `function`."""
        work = partial(self._program.step, name=name, function=function)
        return await self._step(work, "step", name)

    async def sleep(self, name: str, duration: Duration) -> None:
        """Pause the run for a time. It raises `Paused` until the time has come."""
        await self._step(partial(self._program.wait, kind="sleep", name=name, duration=duration))

    async def wait_for(self, name: str, timeout: Duration | None = None) -> Any:
        """Return the data of the next event of this name, or None after `timeout`."""
        work = partial(self._program.wait, kind="event", name=name, duration=timeout)
        return await self._step(work)

    async def ask(self, name: str, question: str) -> Any:
        """Put a question in the inbox, and return a person's answer."""
        work = partial(self._program.wait, kind="ask", name=name, duration=None, question=question)
        return await self._step(work)

    async def progress(self, marker: object, data: Any = None) -> None:
        """Report how far the work has come. Only a marker that changes counts as progress."""
        await self._write(partial(self._program.progress, marker, data))

    async def note(self, name: str, data: Any = None) -> None:
        """Record a fact of your own, such as a score. It is written each time, on resume too."""
        await self._write(partial(self._program.note, name, data))

    async def finish(self, result: Any = None, outcome: Ending = "succeeded") -> None:
        """Finish the run now. Raises `Paused` if a call or the run awaits someone."""
        await self._write(partial(self._program.finish, result, outcome))

    async def release(self) -> None:
        """Give up ownership without finishing the run, so that it can be opened again."""
        await self._write(self._program.release)

    async def _write(self, half: Callable[[], None]) -> None:
        await self._step(lambda executor: executor.journal(half))

    async def _step(self, work: Callable[[Executor], Coroutine[Any, Any, T]], *name: object) -> T:
        """Run a step in a task of its own. One of the same name is waited for first."""
        key = tuple(map(str, name)) or object()
        while key in self._steps:
            await asyncio.wait([self._steps[key][0]])
        executor = AsyncExecutor(self._program.controls)

        async def run() -> Outcome:
            try:
                return await outcome_of(work(executor))
            finally:
                del self._steps[key]

        task = asyncio.create_task(run())
        self._steps[key] = (task, executor)
        try:
            outcome = await asyncio.shield(task)
        except asyncio.CancelledError:
            executor.cancel()
            raise
        if isinstance(outcome.error, Interrupted):  # the block has ended around this step
            raise asyncio.CancelledError from None
        if outcome.error is not None:
            raise outcome.error
        return outcome.value

    def _cancel_steps(self) -> None:
        for _, executor in self._steps.values():
            executor.cancel()

    async def _stop(self) -> None:
        """Release the run after a cancellation. An effect that still runs reports a late result."""
        self._cancel_steps()
        try:
            ending = [task for task, executor in self._steps.values() if not executor.is_in_effect]
            if ending:
                await asyncio.wait(ending, timeout=RELEASE_WAIT_S)
        finally:
            await release_soon(self._release_with_children)

    def _release_with_children(self) -> None:
        self._program.controls.release_now()
        self._program.release()


def _unless_async(name: str, ask: Callable[[], T]) -> Callable[[], T]:
    def checked() -> T:
        reply = ask()
        if inspect.iscoroutine(reply) and is_in_event_loop():
            reply.close()
            raise _would_block(name)
        return reply

    return checked if callable(ask) else ask  # the step refuses a value, with the remedy


def _would_block(name: str) -> UsageError:
    return UsageError(
        f"Step {name} is async, and waiting for it here would block the event loop that it may "
        "need: use `async with journal.open_run(...)`, and await the step."
    )
