"""Making a call of a Python tool: begin it, do what the step layer asks, and repeat."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from agent_journal.producer.execution.executor import Executor, UserCode, failure_of
from agent_journal.producer.execution.scopes import Scope, enclosing_step
from agent_journal.producer.ownership.session import Session
from agent_journal.producer.steps.calls import begin_call, refuse_correction
from agent_journal.producer.steps.children import begin_child
from agent_journal.producer.steps.doubts import Reconcile
from agent_journal.producer.steps.permits import Permit
from agent_journal.producer.steps.requests import CallRequest, Corrected, Recorded, Wait
from agent_journal.producer.steps.waits import begin_wait
from agent_journal.producer.tools import hooks
from agent_journal.producer.tools.context import ChildAgent, Duration, ToolContext
from agent_journal.producer.tools.functions import InvalidArguments
from agent_journal.producer.tools.policy import business_key_of, needs_approval
from agent_journal.producer.tools.signatures import Args
from agent_journal.producer.tools.tool import AnyTool, function_of, secrets_of
from agent_journal.replay.state import RunState, pause_reason
from agent_journal.schemas.errors import InDoubt, Paused, describe
from agent_journal.schemas.events import ToolIntent, ToolResult
from agent_journal.schemas.signals import Answer
from agent_journal.schemas.values import canonical, copied, stored
from agent_journal.schemas.vocabulary import TOOLS_RULE, WaitKind

# While a live worker holds a business key, it is worth waiting for. After this the run pauses.
KEY_WAIT_S = 600.0
KEY_POLL_FIRST_S = 0.01
KEY_POLL_S_MAX = 0.5


class ToolCall(NamedTuple):
    """A call whose arguments have been validated."""

    id: str
    tool: AnyTool
    logged_args: Any
    """As they were asked for."""
    args: Args
    """As the function gets them."""
    approval_reason: str | None = None
    """Why it needs approval even if its tool's own rule does not say so."""
    compensates: str | None = None
    shown_chars_max: int | None = None
    unredacted_args: Args | None = None
    """As they were asked for, if `logged_args` may have lost a secret."""


class Finished(NamedTuple):
    result: ToolResult
    error: BaseException | None
    """What the tool raised, if it ran just now."""


async def make_call(executor: Executor, session: Session, asked: ToolCall) -> Finished:
    """Take a call to its result. Raises `Paused` if it must wait for someone."""
    call = asked
    request = request_for(session, call)
    function = function_of(call.tool)
    deadline = time.monotonic() + KEY_WAIT_S
    poll_s = KEY_POLL_FIRST_S
    error = None
    while True:
        match await executor.journal(partial(begin_call, session, request)):
            case Recorded(result):
                return Finished(result, error)
            case Permit() as permit:
                scope = Scope(session.run.id, call.id, may_wait=permit.is_repeatable)
                ctx = _context(session, permit.intent, permit.secrets, scope)
                code = UserCode(partial(function.invoke, call.args, ctx), function.is_async)
                with scope:
                    error = await executor.attempt(permit, code)
                result = session.state.calls_by_id[call.id].outcome
                if result is not None and result.status == "ok":  # saves async code a thread switch
                    return Finished(result, error)
                deadline = time.monotonic() + KEY_WAIT_S
                poll_s = KEY_POLL_FIRST_S
            case Corrected(correction):
                try:
                    call = _corrected(asked, correction)
                except InvalidArguments as problem:
                    await executor.journal(
                        partial(refuse_correction, session, request, str(problem))
                    )
                else:
                    request = request_for(session, call, correction)
            case Reconcile() as step:
                await reconcile(executor, session, call, step)
            case Wait(pause, is_brief):
                if not is_brief or time.monotonic() > deadline:
                    raise pause
                await executor.sleep(poll_s)
                poll_s = min(KEY_POLL_S_MAX, 2 * poll_s)


def request_for(session: Session, call: ToolCall, correction: Answer | None = None) -> CallRequest:
    """Run the policy's rules, which are user code, on the call's arguments."""
    policy = call.tool.policy
    session.redactor.learn(secrets_of(call.tool))
    try:
        reason = TOOLS_RULE if needs_approval(policy, call.args) else call.approval_reason
    except Exception as error:  # a broken rule must not let the call through
        reason = session.redact_detail(f"the tool's rule raised {describe(error)}")
    key = key_error = None
    try:
        key = business_key_of(policy, call.args)
    except Exception as error:
        key_error = error
    return CallRequest(
        call.id,
        call.tool.name,
        call.logged_args,
        policy,
        approval_reason=reason,
        business_key=key,
        key_error=key_error,
        schema=function_of(call.tool),
        secrets=secrets_of(call.tool),
        compensates=call.compensates,
        can_be_corrected=call.compensates is None,
        correction=correction,
        shown_chars_max=call.shown_chars_max,
        inside=enclosing_step(session.run.id),
    )


async def reconcile(executor: Executor, session: Session, call: ToolCall, step: Reconcile) -> None:
    """Run the tool's reconciler. Raises `InDoubt` if that does not settle the call."""
    hook = call.tool.policy.reconcile
    assert hook is not None
    ctx = _context(session, step.intent, step.secrets, Scope(session.run.id, call.id, False))
    code = UserCode(partial(hooks.call_hook, hook, dict(call.args), ctx), hooks.is_async(hook))
    outcome = await executor.run(code)
    error = failure_of(outcome)
    half: Callable[[], Wait | None]
    half = partial(step.complete, outcome.value) if error is None else partial(step.fail, error)
    if (wait := await executor.journal(half)) is not None:
        raise wait.pause


def _corrected(call: ToolCall, correction: Answer | None) -> ToolCall:
    """Raises `InvalidArguments` if the tool cannot take the corrected arguments."""
    if correction is None:
        return call
    args = copied(correction.value)
    if call.unredacted_args and isinstance(args, dict):
        logged = stored(call.logged_args)
        for name in args.keys() & logged.keys() & call.unredacted_args.keys():
            if canonical(args[name]) == canonical(logged[name]):
                args[name] = call.unredacted_args[name]
    return call._replace(args=function_of(call.tool).validate(args))


def _context(
    session: Session, intent: ToolIntent, secrets: dict[str, str], scope: Scope
) -> ToolContext:
    run_child = partial(_run_child, session, intent)
    return ToolContext(intent, secrets, session.mark, run_child, partial(_wait, session, scope))


def _wait(
    session: Session, scope: Scope, kind: WaitKind, name: str, duration: Duration | None
) -> Any:
    step = begin_wait(session, scope.next_wait(kind, name, duration))
    if isinstance(step, Wait):
        raise step.pause
    return copied(step.value)


def _run_child(
    session: Session, intent: ToolIntent, agent: ChildAgent, goal: str, name: str
) -> RunState:
    """The child's final state. While the child is paused, so is its parent."""
    run_id, link = begin_child(session, intent, name)
    state = agent._run_as_child(session, run_id, goal, link)
    if state.status == "finished":
        return state
    session.controls.check()
    session.paused_children.add(run_id)
    message = f"Its child, run {run_id}, is paused. {state.detail}"
    if state.reason == "in_doubt":
        raise InDoubt(message, intent.call)
    raise Paused(message, pause_reason(state, "operator"), intent.call)
