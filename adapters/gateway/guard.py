"""Decides which of a turn's calls a program may have, by taking each through the step layer."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from agent_journal.adapters.recording.rules import Rule
from agent_journal.producer.execution.blocking import BlockingExecutor, run_blocking
from agent_journal.producer.execution.calls import ToolCall, reconcile, request_for
from agent_journal.producer.execution.undo import carry_out_abort
from agent_journal.producer.ownership.session import Session, urgency
from agent_journal.producer.steps.calls import ask_if_needed, begin_call, refuse_correction
from agent_journal.producer.steps.doubts import Reconcile, ask_person
from agent_journal.producer.steps.permits import Permit
from agent_journal.producer.steps.requests import CallRequest, Corrected, Recorded, Wait
from agent_journal.producer.tools.policy import Policy, policy_for
from agent_journal.producer.tools.tool import AnyTool, Tool
from agent_journal.replay.calls import REPEATABLE, Call
from agent_journal.schemas.errors import InDoubt, Paused, UsageError
from agent_journal.schemas.signals import Answer

# While a reply is held for a call in doubt, its `reconcile` runs again this often.
RECONCILE_EVERY_S = 2.0


@dataclass(frozen=True, kw_only=True)
class GatewayOptions:
    """How the gateway treats the calls of the programs behind it."""

    policies: Mapping[str, Policy] = field(default_factory=dict)
    rules: Sequence[Rule] = ()
    """Further calls that need approval."""
    wait_s: float = 0.0
    """How long a reply is held for a person before the run pauses."""

    def __post_init__(self) -> None:
        pairs = self.policies.items() if isinstance(self.policies, Mapping) else [(None, None)]
        if not all(isinstance(name, str) and isinstance(each, Policy) for name, each in pairs):
            raise UsageError(
                'Policies must be a dict from a tool\'s name to its Policy, such as {"lookup": '
                'Policy(effect="read")}.'
            )


class Reconciling(NamedTuple):
    """The user's code is to be run, with no lock held. Then ask the guard again."""

    run: Callable[[], None]


class Guard:
    """Applies the policies to one run and its children."""

    def __init__(self, options: GatewayOptions) -> None:
        self._options = options
        self._tools: dict[str, AnyTool] = {}
        self.defaults: Mapping[str, Policy] = {}
        """The policies of the tools that the user's own do not mention."""
        self._doubts: dict[tuple[str, int], tuple[float, Paused]] = {}
        """When each attempt that `reconcile` could not settle was looked at, and the pause."""

    def release(
        self, session: Session, calls: list[Call], *, may_repeat: bool
    ) -> list[Permit] | Wait | Reconciling:
        """Write the intents of those calls that may run now. The others get results, or wait.

        Nothing is released while a call waits for a person, so a pause leaves no call in doubt.
        """
        requests = {call.id: self._request(session, call) for call in calls}
        for call in calls:
            if call.is_untouched:
                ask_if_needed(session, requests[call.id])
        permits: list[Permit] = []
        waits: list[Wait] = []
        try:
            for call in sorted(calls, key=lambda call: not needs_person(call)):
                if waits and not needs_person(call):
                    break
                match self._begin(session, call, requests[call.id], may_repeat):
                    case Permit() as permit:
                        permits.append(permit)
                    case Wait() as wait:
                        waits.append(wait)
                    case Reconciling() as reconciling:
                        return permits or reconciling
            session.check_stop()
        except Paused:
            for permit in permits:
                permit.withdraw()
            raise
        finally:
            for permit in permits:
                permit.abandon()  # its result comes with a later request
        return (
            min(waits, key=lambda wait: urgency(wait.pause)) if waits and not permits else permits
        )

    def abort(self, session: Session) -> None:
        """Carry out the abort that is in effect. A policy's `compensate` runs in this process."""
        tools = {call.tool: self._tool(call.tool) for call in session.state.calls}
        run_blocking(carry_out_abort(BlockingExecutor(session.controls), session, tools))

    def _begin(
        self, session: Session, call: Call, request: CallRequest, may_repeat: bool
    ) -> Recorded | Permit | Wait | Reconciling:
        if is_unanswered(call):
            if not may_repeat:
                return ask_person(session, call)
            looked_at, pause = self._doubts.get(_attempt_name(call), (0.0, None))
            if pause is not None and time.monotonic() - looked_at < RECONCILE_EVERY_S:
                return Wait(pause)
        while isinstance(step := begin_call(session, request), Corrected):
            correction = step.correction
            if correction is None or type(correction.value) is type(call.asked_args):
                request = self._request(session, call, correction)
            else:
                refuse_correction(session, request, "They must have the shape of the model's own.")
        if isinstance(step, Reconcile):
            return Reconciling(partial(self._reconcile, session, call, step))
        return step

    def _reconcile(self, session: Session, call: Call, step: Reconcile) -> None:
        executor = BlockingExecutor(session.controls)
        try:
            run_blocking(reconcile(executor, session, self._tool_call(call, call.args), step))
        except InDoubt as pause:
            self._doubts[_attempt_name(call)] = (time.monotonic(), pause)

    def _request(
        self, session: Session, call: Call, correction: Answer | None = None
    ) -> CallRequest:
        args = call.asked_args if correction is None else correction.value
        request = request_for(session, self._tool_call(call, args), correction)
        return request._replace(tool=call.tool)

    def _tool_call(self, call: Call, args: Any) -> ToolCall:
        rule = next((each for each in self._options.rules if each.matches(call.tool, args)), None)
        named = args if isinstance(args, dict) else {"input": args}  # as from a custom tool
        reason = rule and f"the rule {rule.text}"
        return ToolCall(call.id, self._tool(call.tool), call.asked_args, named, reason)

    def _tool(self, name: str) -> AnyTool:
        if name not in self._tools:
            own = self._options.policies
            is_own = name in own or any(fnmatchcase(name, pattern) for pattern in own)
            policy = policy_for(own if is_own else self.defaults, name)
            valid_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:128] or "_"
            self._tools[name] = Tool(_runs_in_the_program, valid_name, policy)
        return self._tools[name]


def is_unanswered(call: Call) -> bool:
    """Whether a program was given the call, and nothing says how that attempt ended."""
    attempt = call.attempt
    return attempt is not None and not (attempt.result or attempt.resolution or call.outcome)


def needs_person(call: Call) -> bool:
    is_repeatable = call.attempt is not None and call.attempt.intent.effect in REPEATABLE
    return call.status == "awaiting_approval" or (is_unanswered(call) and not is_repeatable)


def _attempt_name(call: Call) -> tuple[str, int]:
    intent = call.attempts[-1].intent
    return intent.run_id, intent.seq


def _runs_in_the_program(**args: Any) -> None:
    """Stands for a tool whose code the gateway never sees, and takes any arguments."""
    raise AssertionError("the gateway runs no tool")
