"""Wire formats: all that the journal knows of each provider's requests and replies.

To add a format, subclass `Format` in a new module and list an instance in `FORMATS`. The
functions here choose the right format for a reply or a recorded turn.
"""

import importlib
from typing import Any

from agent_journal.replay.formats.anthropic import ANTHROPIC
from agent_journal.replay.formats.base import (
    Blocks,
    Charge,
    Format,
    Message,
    StopKind,
    ToolDefinition,
    optional_text,
    seen_by_model,
    text_of,
    with_text_first,
    without,
)
from agent_journal.replay.formats.langchain import LANGCHAIN
from agent_journal.replay.formats.openai_chat import OPENAI_CHAT
from agent_journal.replay.formats.openai_responses import OPENAI_RESPONSES
from agent_journal.replay.formats.pydantic_ai import PYDANTIC_AI
from agent_journal.schemas import values
from agent_journal.schemas.errors import ModelError
from agent_journal.schemas.events import ModelTurn, RequestedCall, Usage

__all__ = [
    "ANTHROPIC",
    "FORMATS",
    "FRAMEWORK_FORMATS",
    "LANGCHAIN",
    "OPENAI_CHAT",
    "OPENAI_RESPONSES",
    "PLAIN",
    "PYDANTIC_AI",
    "Blocks",
    "Charge",
    "Format",
    "Message",
    "StopKind",
    "ToolDefinition",
    "charges_of",
    "context_tokens",
    "display_text",
    "format_named",
    "is_uncounted",
    "reply_of",
    "reply_text",
    "requested_args",
    "revived_reply",
    "sdk_turn_fields",
    "searchable_text",
    "seen_by_model",
    "speaker_of",
    "stop_kind",
    "text_of",
    "thinking_of",
    "turn_fields",
    "usable_content",
    "usage_of",
    "with_speaker",
    "with_text_first",
]

PLAIN = Format()
FORMATS: tuple[Format, ...] = (OPENAI_RESPONSES, OPENAI_CHAT, ANTHROPIC, PLAIN)
"""In the order in which they are tried: the formats that accept the most come last."""
FRAMEWORK_FORMATS: tuple[Format, ...] = (PYDANTIC_AI, LANGCHAIN)
"""Frameworks' own messages. The OpenAI Agents SDK has none: it uses the Responses API's."""

_BY_NAME = {format.name: format for format in (*FRAMEWORK_FORMATS, *FORMATS)}
_STRUCTURAL_TYPES = {kind for format in FORMATS for kind in format.structural_types}
# A reply is restored only as one of these classes, so a journal can never name code to import.
_SDK_MODULES = {name: module for each in FORMATS for name, module in each.sdk_classes.items()}
_CLASS_KEY = "$class"
_SPEAKER_KEY = "$agent"


def format_named(name: str) -> Format:
    """The format with this stored name. One that a later version added is read as plain."""
    return _BY_NAME.get(name, PLAIN)


def turn_fields(reply: Any) -> dict[str, Any]:
    """The fields of the `ModelTurn` that records `reply`, which is plain data."""
    splits = ((each, each.split_reply(reply)) for each in _BY_NAME.values())
    format, parts = next((each, parts) for each, parts in splits if parts)
    calls = format.usable_calls(parts.content)
    has_own_usage = format in FRAMEWORK_FORMATS and isinstance(parts.usage, dict)
    return {
        "format": format.name,
        "content": parts.content,
        "calls": [RequestedCall(tool=call.tool, provider_id=call.id) for call in calls],
        "model": optional_text(parts.model),
        "stop_reason": optional_text(parts.stop_reason),
        "usage": format.usage(parts.usage) if has_own_usage else usage_of(parts.usage),
        "envelope": parts.envelope,
    }


def reply_of(turn: ModelTurn) -> Any:
    """The inverse of `turn_fields`, less any call that must not be run."""
    envelope = without(turn.envelope, _SPEAKER_KEY) if speaker_of(turn) else turn.envelope
    return format_named(turn.format).join_reply(usable_content(turn), envelope)


def with_speaker(turn: ModelTurn, agent: str) -> ModelTurn:
    """The turn, marked as that of one of a program's several agents."""
    return turn.model_copy(update={"envelope": (turn.envelope or {}) | {_SPEAKER_KEY: agent}})


def speaker_of(turn: ModelTurn) -> str | None:
    """The name of the agent that took the turn, if a plug-in recorded one."""
    envelope = turn.envelope
    return optional_text(envelope.get(_SPEAKER_KEY)) if isinstance(envelope, dict) else None


def sdk_turn_fields(reply: Any) -> dict[str, Any]:
    """`turn_fields` for a reply that may be an SDK's object, whose class is recorded with it.

    Raises `ModelError` if the reply's stream ended early.
    """
    names = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(reply).__mro__)
    class_name = next((name for name in names if name in _SDK_MODULES), None)
    fields = turn_fields(reply.to_dict(mode="json", warnings=False) if class_name else reply)
    if format_named(fields["format"]).is_cut_off(fields["envelope"]):
        raise ModelError("The reply has no stop reason, so its stream broke off: ask again.")
    if class_name:
        fields["envelope"] = (fields["envelope"] or {}) | {_CLASS_KEY: class_name}
    return fields


def revived_reply(turn: ModelTurn) -> Any:
    """The reply for a program to act on: a copy of what is usable, as the class that it had."""
    reply = values.copied(reply_of(turn))
    class_name = turn.envelope.get(_CLASS_KEY) if isinstance(turn.envelope, dict) else None
    if class_name not in _SDK_MODULES:
        return reply
    reply.pop(_CLASS_KEY, None)
    module = importlib.import_module(_SDK_MODULES[class_name])
    return getattr(module, class_name.partition(".")[2]).construct(**reply)


def usage_of(raw: Any) -> Usage | None:
    """Any provider's usage. Gateways mix formats, so its own keys decide how it is read."""
    if not isinstance(raw, dict):
        return None
    return next(filter(None, (format.usage(raw) for format in FORMATS)), Usage(raw=raw))


def charges_of(usage: Usage) -> list[Charge]:
    """A usage in parts, each of which is billed at one price."""
    formats = FORMATS if isinstance(usage.raw, dict) else ()
    return next((each for each in formats if each.usage(usage.raw)), PLAIN).charges(usage)


def is_uncounted(turn: ModelTurn) -> bool:
    """Whether a turn has no cost, though it is a provider's reply and not some other value."""
    return turn.cost_usd is None and (turn.format != PLAIN.name or turn.usage is not None)


def context_tokens(turn: ModelTurn) -> int | None:
    return format_named(turn.format).context_tokens(turn)


def usable_content(turn: ModelTurn) -> Any:
    """A turn's content without repeated and void calls, unless they were recorded as calls."""
    format = format_named(turn.format)
    usable = format.usable(turn.content)
    is_as_recorded = usable is turn.content or len(format.calls(usable)) >= len(turn.calls)
    return usable if is_as_recorded else turn.content


def reply_text(turn: ModelTurn) -> str:
    return format_named(turn.format).text(turn.content)


def thinking_of(turn: ModelTurn) -> str:
    return "\n".join(format_named(turn.format).thinking(turn.content))


def stop_kind(turn: ModelTurn) -> StopKind:
    return format_named(turn.format).stop_kind(turn)


def requested_args(turn: ModelTurn) -> list[Any]:
    """The arguments of each of a turn's calls, or None where its content does not hold them."""
    format = format_named(turn.format)
    calls = format.calls(turn.content) if turn.calls else []
    if len(calls) > len(turn.calls):  # some are repeated or void
        calls = format.calls(usable_content(turn))
    args_by_id: dict[str | None, list[Any]] = {}
    for call in calls:
        args_by_id.setdefault(call.id, []).append(call.args)
    return [(args_by_id.get(call.provider_id) or [None]).pop(0) for call in turn.calls]


def display_text(content: Any) -> str:
    """Content for a person to read: its text, and `[image]` or the like for other blocks."""
    if not isinstance(content, list):
        return text_of(content)
    return "\n".join(filter(None, (text_of(block) or _placeholder(block) for block in content)))


def searchable_text(content: Any) -> str:
    """All the text in some content, including that of the results and documents inside it."""
    match content:
        case list():
            return "\n".join(filter(None, map(searchable_text, content)))
        case {"type": str(), "content": str() | list() | dict() as inner}:
            return searchable_text(inner)
        case {"source": {"type": "text", "data": str() as text}}:
            return values.as_text(text)
        case _:
            return values.as_text(text_of(content))


def _placeholder(block: Any) -> str:
    for format in FORMATS:
        if (result := format.read_result(block)) is not None:
            return display_text(result.content)
    match block:
        case {"type": str() as kind} if kind not in _STRUCTURAL_TYPES:
            return f"[{kind}]"
        case _:
            return ""
