"""A framework's tool call, in the form in which the journal runs any tool."""

from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

from agent_journal.producer.execution.blocking import run_blocking
from agent_journal.producer.execution.executor import RUN_STOPPED
from agent_journal.producer.execution.program import ProgramRun
from agent_journal.producer.plugins.places import state_of
from agent_journal.producer.tools.context import ToolContext
from agent_journal.producer.tools.functions import InvalidArguments, ToolFunction
from agent_journal.producer.tools.policy import Policy
from agent_journal.producer.tools.results import ApprovalNeeded, ShownError
from agent_journal.producer.tools.schema_digests import digest_of
from agent_journal.producer.tools.signatures import Args
from agent_journal.producer.tools.tool import Tool
from agent_journal.replay.calls import APPROVED, Call
from agent_journal.replay.conversation import correction_notice
from agent_journal.replay.formats import text_of
from agent_journal.schemas import values
from agent_journal.schemas.errors import ToolFailed, UsageError
from agent_journal.schemas.events import ToolResult
from agent_journal.schemas.limits import truncate
from agent_journal.schemas.vocabulary import ResultStatus

_ERROR_CHARS_MAX = 1000
# In a result's envelope: the framework would not have told the model of this error.
_UNHANDLED = "unhandled"


@dataclass(frozen=True, kw_only=True)
class FrameworkCall:
    """A call that a framework is about to make."""

    id: str | None
    """The provider's."""
    tool: str
    schema: Callable[[], dict[str, Any] | None]
    """Gives the JSON schema of the arguments, which only an approval needs."""
    args: Any
    valid_args: Args | None = None
    """Set if the framework has validated `args` already."""
    validate: Callable[[Any], Args]
    run: Callable[[Any, Args, bool], Coroutine[Any, Any, Any]]
    """Given the arguments as JSON, the same validated, and whether a person has approved them.

    It may return `Shown`, and raise `ShownError` or `ApprovalNeeded`.
    """
    needs_approval: bool = False
    is_agent: bool = False
    """It only runs another agent, whose steps are journaled, so it is safe to run again."""
    arrival_wait_s: float = 0.0
    """Before it raises, how long to wait for calls of its turn that have not begun."""


class Result(NamedTuple):
    """A call's recorded result. `content` is None if the model is to be shown the value."""

    status: ResultStatus
    value: Any
    content: Any
    envelope: dict[str, Any]

    @property
    def text(self) -> str:
        return values.as_text(self.value) if self.content is None else text_of(self.content)


_tool_context: ContextVar[ToolContext | None] = ContextVar("tool_context", default=None)


def current_call() -> ToolContext | None:
    """In a framework's tool, its call's context, with the idempotency key. None outside a run."""
    return _tool_context.get()


def checked_policies(policies: Mapping[str, Policy] | None) -> Mapping[str, Policy]:
    is_valid = isinstance(policies, Mapping) and all(
        isinstance(name, str) and isinstance(policy, Policy) for name, policy in policies.items()
    )
    if policies is not None and not is_valid:
        raise UsageError(f'Give policies as {{"tool name": Policy(...)}}, not {policies!r}.')
    return dict(policies or {})


class FrameworkFunction(ToolFunction):
    """A framework's tool, bound to one call."""

    def __init__(self, call: FrameworkCall, name: str, program: ProgramRun, is_async: bool) -> None:
        self.function = call.run
        self.name = call.tool
        self.is_async = is_async
        self._call = call
        self._call_name = name
        self._program = program

    @cached_property
    def schema_digest(self) -> str:
        return digest_of(self._call.schema() or {})

    @property
    def aliases(self) -> Mapping[str, str]:
        return {}

    def has_schema(self, digest: str | None) -> bool:
        return digest == self.schema_digest

    def validate(self, args: Any) -> Args:
        try:
            return self._call.validate(values.copied(args))
        except Exception as error:  # each framework has errors of its own
            problem = truncate(getattr(error, "message", None) or str(error), _ERROR_CHARS_MAX)
            raise InvalidArguments(f"Invalid arguments for {self.name}: {problem}") from None

    def invoke(self, args: Args, ctx: ToolContext) -> Any:
        running = self._run(args, ctx)
        return running if self.is_async else run_blocking(running)

    async def _run(self, valid: Args, ctx: ToolContext) -> Any:
        call = self._program.state.calls_by_id[self._call_name]
        is_approved = call.approval is not None and call.approval.decision in APPROVED
        args = values.copied(call.correction.value) if call.correction else self._call.args
        token = _tool_context.set(ctx)
        try:
            value = await self._call.run(args, valid, is_approved)
        except Exception as error:
            self._check_inner_pause()
            if isinstance(error, ApprovalNeeded) and is_approved:
                raise ShownError(None, "The tool asked for approval a second time.") from None
            if isinstance(error, (ShownError, ApprovalNeeded, *RUN_STOPPED)):
                raise
            raise ShownError(error, None, {_UNHANDLED: True}) from error
        finally:
            _tool_context.reset(token)
        self._check_inner_pause()
        return value

    def _check_inner_pause(self) -> None:
        """A tool may catch its sub-agent's pause, but what it then returns is not a result."""
        places = state_of(self._program).places.get(self._program.scope.innermost(), {})
        for place in places.values():
            place.check_halt()


class FrameworkTool(Tool[..., Any]):
    def __init__(self, function: FrameworkFunction, policy: Policy) -> None:
        self.name = function.name
        self.function = function.function
        self.policy = policy
        self._secrets = ()
        self._function = function


def result_of(call: Call, result: ToolResult, error: BaseException | None) -> Result:
    status = cast(ResultStatus, result.status)
    envelope = values.copied(result.envelope or {})
    if envelope.get(_UNHANDLED):
        reason = truncate(values.as_text(result.value), _ERROR_CHARS_MAX)
        message = f"Call {call.id} ({call.tool}) failed: {reason}"
        raise ToolFailed(message, status, result.value) from (error and error.__cause__)
    content = result.value if result.blocks else result.content
    if notice := correction_notice(call):
        content = (
            f"{notice}\n{values.as_text(result.value) if content is None else text_of(content)}"
        )
    return Result(status, values.copied(result.value), values.copied(content), envelope)
