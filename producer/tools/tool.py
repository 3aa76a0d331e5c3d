"""`@tool`: a function together with its `Policy`."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from agent_journal.producer.tools.functions import ToolFunction
from agent_journal.producer.tools.policy import InvalidPolicy, Policy
from agent_journal.producer.tools.signatures import (
    Args,
    Function,
    Signature,
    is_unbound_method,
    layers,
)
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.vocabulary import Effect

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


class Tool(Generic[P, R]):
    """What `@tool` returns. Calling it directly calls the function, and is not journaled."""

    name: str
    """The name under which the model and the journal know it."""
    function: Callable[P, R]
    policy: Policy

    def __init__(
        self,
        function: Callable[P, R],
        name: str,
        policy: Policy,
        secrets: tuple[str, ...] = (),
        _signature: Signature | None = None,
    ) -> None:
        self.name = name
        self.function = function
        self.policy = policy
        self._secrets = secrets
        self._function = ToolFunction(function, name, _signature)
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} is not a valid tool name: give one of letters, digits, _ and -, as in "
                'tool(name="send")(function).'
            )
        if not isinstance(secrets, tuple) or not all(isinstance(each, str) for each in secrets):
            raise self._function.refusal("secrets must be a list of names")
        if isinstance(policy.compensate, Tool):
            self._function.check_undo(policy.compensate._function)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(
        self: "Tool[Concatenate[type[S], Q], R]", instance: S | None, owner: type[S]
    ) -> "Tool[Q, R]": ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Concatenate[S, Q], R]", instance: S, owner: type | None = None
    ) -> "Tool[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A tool that is a method is bound to its object, like any other method."""
        function: Any = self.function
        if isinstance(function, classmethod):
            bound = MethodType(function.__func__, owner or type(instance))
        elif instance is not None and is_unbound_method(function):
            bound = MethodType(function, instance)
        else:
            return self
        policy = self.policy
        if isinstance(policy.compensate, Tool):
            policy = replace(policy, compensate=policy.compensate.__get__(instance, owner))
        return Tool(bound, self.name, policy, self._secrets, self._function.signature.as_method)


AnyTool = Tool[..., Any]


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


class _Options(TypedDict, total=False):
    name: str | None
    policy: Policy | None
    effect: Effect
    approval: bool | Callable[[Args], bool]
    approval_expires: float | None
    approvers: Sequence[str]
    business_key: Callable[[Args], object] | None
    reconcile: Function | None
    compensate: Function | None
    timeout: float | None
    retries: int
    secrets: Iterable[str]
    polls: bool


@overload
def tool(function: Callable[P, R], /, **options: Unpack[_Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> _Decorator: ...
def tool(function: Function | None = None, /, **options: Any) -> Any:
    """Make a function, sync or async, into a tool. Its docstring and hints become its schema.

    Given a tool, it returns a copy with these options changed.

    Args:
        name: In place of the function's.
        policy: Rules that several tools can share. The options below override it.
        effect: After a crash, a "read" or "idempotent" call runs again. An "at_most_once" call
            is in doubt until something says whether it happened.
        approval: True, or a function of the arguments that says whether to ask a person.
        approval_expires: Seconds after which an unanswered question counts as a denial.
        approvers: The only users and groups who may approve. It needs signed approvals.
        business_key: A function of the arguments. The effect happens once for each key.
        reconcile: `(args, ctx)`: finds out whether a call in doubt happened.
        compensate: `(args, result, ctx)`, or another tool: undoes the effect.
        timeout: Seconds after which the call fails as "may have happened".
        retries: How many more times to try a failed call, with back-off and the same idempotency
            key. An "at_most_once" call is tried again only after it raised `NotDone`.
        secrets: Names of the credentials that it gets in `ctx.secrets`.
        polls: Repeating the same call at intervals is expected, and is not a loop.

    Raises:
        UsageError: The function or an option cannot work as it is declared.
    """
    known = _Options.__annotations__
    if unknown := options.keys() - known:
        raise UsageError(f"@tool has no option {min(unknown)}: it takes {', '.join(known)}.")
    secrets = options.get("secrets")
    if isinstance(secrets, Iterable):
        options["secrets"] = (secrets,) if isinstance(secrets, str) else tuple(secrets)
    declare = partial(_declare, **options)
    return declare if function is None else declare(function)


def as_tool(candidate: Function) -> AnyTool:
    """A plain function is taken as a tool with the safest options."""
    declared = candidate if isinstance(candidate, Tool) else tool(candidate)
    function_of(declared).require_bound()
    return declared


def function_of(tool: AnyTool) -> ToolFunction:
    return tool._function


def secrets_of(tool: AnyTool) -> tuple[str, ...]:
    """The names of the secrets that the tool needs."""
    return tool._secrets


def _declare(
    function: Function,
    name: str | None = None,
    policy: Policy | None = None,
    secrets: tuple[str, ...] | None = None,
    **rules: Any,
) -> AnyTool:
    signature = None
    if isinstance(function, Tool):
        name = name or function.name
        policy = policy or function.policy
        secrets = function._secrets if secrets is None else secrets
        signature = function._function.signature
        function = function.function
    _check_function(function)
    name = name or _name_of(function)
    if not isinstance(policy, Policy | None):
        raise UsageError(f"Tool {name}: policy must be a Policy, not {policy!r}.")
    try:
        policy = replace(policy or Policy(), **rules)
    except InvalidPolicy as error:
        raise UsageError(f"Tool {name}: {error.problem}.") from None
    return Tool(function, name, policy, () if secrets is None else secrets, signature)


def _check_function(function: Any) -> None:
    if isinstance(function, str):
        raise UsageError(f"Give a tool's name as a keyword: @tool(name={function!r}).")
    if not callable(function) and not isinstance(function, classmethod):
        raise UsageError(f"A tool must be a function, not a {type(function).__name__}.")
    inner = next((each for each in layers(function) if isinstance(each, Tool)), None)
    if inner is not None:
        raise UsageError(
            f"Tool {inner.name} is wrapped in another function, which would skip its rules: "
            f"put @tool above the other decorators, or wrap `{inner.name}.function`."
        )


def _name_of(function: Function) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return _name_of(function.func)
    return getattr(function, "__name__", "")
