"""Checking and calling a tool's `approval`, `business_key`, `reconcile` and `compensate`."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from pydantic import BaseModel

from agent_journal.producer.tools.signatures import (
    Args,
    Function,
    is_context,
    is_unbound_method,
    layers,
)
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.limits import truncate

PARAMETERS = {
    "approval": ("args",),
    "business_key": ("args",),
    "reconcile": ("args", "ctx"),
    "compensate": ("args", "result", "ctx"),
}
"""What each hook is given. Those that get a `ctx` may be async, and may take less."""

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


def problem_with_hook(option: str, hook: Any) -> str | None:
    """Why `hook` cannot be the tool's `option`, or None if it can."""
    offered = PARAMETERS[option]
    form = f"a function of ({', '.join(offered)})"
    if not callable(hook):
        return f"must be {'True, False or ' if option == 'approval' else ''}{form}, not {hook!r}"
    if is_generator_function(hook):
        return "must return, not yield"
    if "ctx" not in offered and is_async(hook):
        return "cannot be async: use a plain `def` or a lambda"
    if is_unbound_method(hook):
        return f"is a method with no object: give {form}, or a bound method"
    try:
        # A decorator may supply parameters itself, so only the outermost signature is certain.
        signature = inspect.signature(hook, follow_wrapped=False)
    except (TypeError, ValueError):  # many built-in functions have none
        return None
    positional, keywords = _fitted(signature, offered) if "ctx" in offered else (offered, {})
    try:
        signature.bind(*positional, **keywords)
    except TypeError:
        return f"must be {form}, but takes {signature}"
    return None


def call_hook(hook: Function, *offered: Any) -> Any:
    """Call `reconcile` or `compensate` with as many of `offered` as it takes. The last is `ctx`."""
    offered = tuple(map(_copied, offered[:-1])) + offered[-1:]
    try:
        signature = inspect.signature(hook)
    except (TypeError, ValueError):
        return hook(offered[0])
    positional, keywords = _fitted(signature, offered)
    return hook(*positional, **keywords)


def call_rule(rule: Function, args: Args) -> Any:
    """Call `approval` or `business_key`, which must answer at once."""
    answer = rule(_copied(args))
    if inspect.isawaitable(answer) or is_unfinished(answer):
        discard(answer)
        raise UsageError(f"it returned a {type(answer).__name__}, but cannot be async or yield")
    return answer


def key_text(key: Any, args: Args) -> str:
    """A business key as text. Raises `UsageError` if it would not identify one effect."""
    text = str(key)
    if isinstance(key, bool) or not text.strip():
        raise UsageError(f"{key!r} is not a valid key; return None for a call that has none")
    if _holds_set(key):
        raise UsageError(
            "a set is not a valid key, because its order differs between processes; sort it"
        )
    address = _ADDRESS.search(text)
    # An argument may itself be text about an object, such as the title of a bug report.
    texts = (value for value in args.values() if isinstance(value, str))
    if address and not any(address[0] in value for value in texts):
        raise UsageError(
            f"{truncate(text, 200)} is not a valid key, as it holds a memory address; use an id"
        )
    return text


def is_async(function: Any) -> bool:
    """Whether calling it is known to give a coroutine."""
    return inspect.iscoroutinefunction(_code_of(function))


def is_generator_function(function: Any) -> bool:
    """Decorators are not looked through, because one may run the generator that it wraps."""
    code = _code_of(function)
    return inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)


def is_unfinished(value: Any) -> bool:
    """Whether a function returned work that is still to be done, in place of a result."""
    if type(value).__module__ == "contextlib":  # `@contextmanager` hides its generator
        value = getattr(value, "gen", None)
    kind = type(value)
    return kind in (map, filter) or kind.__name__ in ("generator", "async_generator", "coroutine")


def discard(unfinished: Any) -> None:
    """Close a coroutine, so that Python does not warn that it was never awaited."""
    if inspect.iscoroutine(unfinished):
        unfinished.close()


def _code_of(function: Any) -> Any:
    return [*layers(function, through_decorators=False)][-1]


def _fitted(signature: inspect.Signature, offered: tuple[Any, ...]) -> tuple[list[Any], Args]:
    """The arguments for a hook that may leave some out. A `ctx` gets the context in any place."""
    positional: list[Any] = []
    keywords: Args = {}
    left = list(offered)
    for each in signature.parameters.values():
        wants_context = (
            each.name == "ctx" or each.annotation == "ToolContext" or is_context(each.annotation)
        )
        if each.kind is Parameter.VAR_POSITIONAL:
            positional += left
        elif each.kind is Parameter.KEYWORD_ONLY and wants_context:
            keywords[each.name] = offered[-1]
        elif each.kind <= Parameter.POSITIONAL_OR_KEYWORD and left:
            positional.append(left.pop() if wants_context else left.pop(0))
    return positional, keywords


def _copied(value: Any) -> Any:
    """A copy of data, so that a hook cannot change what the tool or the next hook gets."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    if isinstance(value, BaseModel | dict | list | bytearray) or dataclasses.is_dataclass(value):
        try:
            return copy.deepcopy(value)
        except (TypeError, copy.Error):  # it holds a lock or a connection
            return value
    return value


def _holds_set(value: Any) -> bool:
    match value:
        case set() | frozenset():
            return True
        case Mapping():
            return _holds_set(list(value.items()))
        case list() | tuple():
            return any(map(_holds_set, value))
        case _ if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            # A class that writes its own text may sort the set, or leave it out.
            members = getattr(value, "__dict__", {}).values()
            return any(_holds_set(each) and repr(each) in str(value) for each in members)
        case _:
            return False
