"""The `Format` interface, with the behaviour that providers have in common as its defaults."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import Any, ClassVar, Literal, NamedTuple

import pydantic_core

from agent_journal.replay.totals import prompt_tokens
from agent_journal.schemas.events import ModelTurn, ToolResult, Usage
from agent_journal.schemas.values import as_text
from agent_journal.schemas.vocabulary import ResultStatus

Json = dict[str, Any]
Message = dict[str, Any]
Blocks = list[dict[str, Any]]
"""A provider's own content blocks, such as text and images."""

StopKind = Literal[
    "finished", "tool_calls", "unfinished", "empty", "length", "context_full", "refused", "other"
]
"""Why a reply ended, for any provider.

An `unfinished` reply is sent back to be continued. An `empty` one lacks the answer or the call
that its stop reason claims.
"""

CUT_OFF = "the arguments of a call were cut off"

_COUNT_MAX = 2**62
# Gemini's and Bedrock's own replies are plain values here, but their tokens are counted.
_USAGE_KEYS = ("usage", "usageMetadata", "usage_metadata")
_MODEL_KEYS = ("model", "modelVersion", "model_version")
_TOTAL_NAMES = ("total_tokens", "totalTokens", "totalTokenCount", "total_token_count")
_PROMPT_NAMES = ("promptTokenCount", "prompt_token_count")
_CACHED_NAMES = ("cachedContentTokenCount", "cached_content_token_count")


class Reply(NamedTuple):
    """A reply in parts. `envelope` is the reply with None in place of its content."""

    content: Any
    envelope: Json | None = None
    model: Any = None
    stop_reason: Any = None
    usage: Any = None


class ToolCall(NamedTuple):
    """A call that a reply asks the program to make."""

    id: str | None
    tool: str
    args: Any


class ToolDefinition(NamedTuple):
    """A tool as it is offered to a model. `schema` is None for a provider's built-in tool."""

    name: str
    description: str | None = None
    schema: Any = None


class SentResult(NamedTuple):
    """A tool's result as a program sent it. `envelope` holds the provider's other keys."""

    call_id: str | None
    content: Any
    status: ResultStatus
    envelope: Json | None


class RequestBody(NamedTuple):
    """A request in parts. `continues` is the previous reply's id, if the server has the history."""

    system: Any
    tools: Any
    params: Json
    messages: list[Message]
    continues: str | None = None


@dataclass(frozen=True, slots=True)
class Piece:
    """One block of a request's input, or one earlier reply with the results of its calls."""

    message: Message
    joined: bool = False
    """Whether it is a further block of the message before it."""
    results: list[Json] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Charge:
    """A part of a reply's usage that is billed at one price. Its keys are genai-prices' own."""

    usage: Usage
    model: str | None = None
    """None if it is the reply's own model."""
    units: Mapping[str, int] = field(default_factory=dict)
    """Counts that have a price of their own, such as `web_searches`."""
    mode: Mapping[str, str] = field(default_factory=dict)
    """How it was served, if not in the standard way, such as `{"speed": "fast"}`."""
    multiplier: float = 1.0


class Delivery(Enum):
    """When a stream's event may reach the program, which must not run an unrecorded call."""

    IN_ORDER = auto()
    """At once, unless an earlier event is being held."""
    AFTER_RECORDING = auto()
    """Once the turn is in the journal. All later events wait too."""
    AFTER_NEXT = auto()
    """Once another event of this kind shows that it did not complete a call."""
    AT_ONCE = auto()
    """Even before held events: a keep-alive or an error."""
    IF_USAGE_WANTED = auto()
    """In order, but only if the program itself asked for token counts."""


class StreamAssembler(ABC):
    """Builds a reply from the data of its server-sent events."""

    def __init__(self) -> None:
        self.ended = False
        self.error: str | None = None

    @property
    @abstractmethod
    def reply(self) -> Json | None:
        """What has arrived so far, in the shape of a reply that was not streamed."""

    @property
    @abstractmethod
    def is_complete(self) -> bool: ...

    @abstractmethod
    def add(self, data: str) -> Delivery:
        """Add one event. A malformed one raises whatever reading it raises."""

    def _check_arguments(self, texts: list[Any]) -> None:
        """Fail if a call's JSON ends early. A lenient parser would read 5000, cut off, as 50."""
        if any(map(_ends_early, texts)):
            self.error = CUT_OFF

    def _fail(self, error: Any) -> Delivery:
        message = error.get("message") if isinstance(error, dict) else error
        self.error = f"the upstream sent an error ({message})"
        self.ended = True
        return Delivery.AT_ONCE


class Format:
    """How one provider or framework writes replies, messages and tools.

    This base class is also the `plain` format, for a reply that no other format recognises.
    Methods that read content accept any value, because content is stored as it was received.
    """

    name: ClassVar[str] = "plain"
    """Stored in `ModelTurn.format` and `ContextStarted.format`."""
    provider: ClassVar[str] = "unknown"
    """The provider's name in OpenTelemetry's conventions."""
    sdk_classes: ClassVar[Mapping[str, str]] = {}
    """The module of each SDK class that a reply can be restored as, by its stored name."""
    request_keys: ClassVar[tuple[str, str]] = ("system", "messages")
    """Where a request has its instructions, and its conversation."""
    stop_kinds: ClassVar[Mapping[str, StopKind]] = {}
    structural_types: ClassVar[tuple[str, ...]] = ()
    """The types of the blocks that `text`, `thinking` and `calls` account for."""
    call_id_key: ClassVar[str] = "id"

    # Replies

    def split_reply(self, reply: Any) -> Reply | None:
        """The reply in parts, or None if it is not in this format."""
        members = reply if isinstance(reply, dict) else {}
        for raw in map(members.get, _USAGE_KEYS):
            if token_count(raw, *_TOTAL_NAMES) is not None:
                model = next(filter(None, map(members.get, _MODEL_KEYS)), None)
                return Reply(reply, model=model, usage=raw)
        return Reply(reply)

    def join_reply(self, content: Any, envelope: Any) -> Any:
        """The inverse of `split_reply`."""
        return content

    def is_cut_off(self, envelope: Any) -> bool:
        """Whether an SDK built this reply from a stream that ended early."""
        return False

    def text(self, content: Any) -> str:
        return text_of(content)

    def thinking(self, content: Any) -> list[str]:
        return []

    def calls(self, content: Any) -> list[ToolCall]:
        """The calls that the content asks of the program, and not of the provider."""
        return []

    def map_calls(self, content: Any, change: Callable[[Json], Json | None]) -> Any:
        """The content with each of its `calls` changed, in order. None removes one."""
        return content

    def without_void(self, content: Any) -> Any:
        """The content without the parts that the provider itself has withdrawn."""
        return content

    def usable(self, content: Any) -> Any:
        """The content without what must be neither run nor sent back, such as a repeated call."""
        content = self.without_void(content)
        repeats = _repeats_among(self.calls(content))
        if not any(repeats):
            return content
        is_repeat = iter(repeats)
        return self.map_calls(content, lambda call: None if next(is_repeat) else call)

    def usable_calls(self, content: Any) -> list[ToolCall]:
        """The calls of the `usable` content."""
        calls = self.calls(self.without_void(content))
        return [call for call, rep in zip(calls, _repeats_among(calls), strict=True) if not rep]

    def with_call_ids(self, content: Any, ids: list[str]) -> Any:
        remaining = iter(ids)
        return self.map_calls(content, lambda call: call | {self.call_id_key: next(remaining)})

    def server_calls(self, content: Any) -> tuple[set[str], set[str]]:
        """The ids of the provider's own tool calls that begin here, and of those that end here."""
        return set(), set()

    def without_server_calls(self, content: Any, ids: set[str]) -> Any:
        return content

    def usage(self, raw: Json) -> Usage | None:
        """Token counts that do not overlap, or None if `raw` is not in this format."""
        if (prompt := token_count(raw, *_PROMPT_NAMES)) is not None:
            cached = min(prompt, token_count(raw, *_CACHED_NAMES) or 0)
            return completed(Usage(input_tokens=prompt - cached, cache_read_tokens=cached, raw=raw))
        if "inputTokens" not in raw:
            return None
        return completed(
            Usage(
                input_tokens=token_count(raw, "inputTokens"),
                cache_read_tokens=token_count(raw, "cacheReadInputTokens"),
                cache_write_tokens=token_count(raw, "cacheWriteInputTokens"),
                output_tokens=token_count(raw, "outputTokens"),
                raw=raw,
            )
        )

    def charges(self, usage: Usage) -> list[Charge]:
        """The parts of a usage that this format has read."""
        return [Charge(usage)]

    def context_tokens(self, turn: ModelTurn) -> int | None:
        """How much of the context window the turn's request filled, if that is known."""
        return turn.usage and prompt_tokens(turn.usage)

    def stop_kind(self, turn: ModelTurn) -> StopKind:
        """Gateways get the stop reason wrong in both directions, so the content counts too."""
        kind = self.stop_kinds.get(turn.stop_reason or "", "other")
        if kind not in ("finished", "tool_calls"):
            return kind
        if turn.calls:
            return "tool_calls"
        return "finished" if kind == "finished" and self.text(turn.content).strip() else "empty"

    # Building the next request

    def request(self, system: Any, tools: Any, params: Json, messages: list[Message]) -> Json:
        body = dict(params)
        if system is not None:
            body["system"] = system
        if tools:
            body["tools"] = tools
        return body | {"messages": messages}

    def carried_params(self, params: Json, envelope: Any, at: datetime | None) -> Json | None:
        """What a later request must repeat from this reply; None if the reply has nothing."""
        return None

    def reply_messages(self, content: Any, keep_thinking: bool = True) -> list[Message]:
        """A reply's content as it is sent back to the model."""
        return [] if content == [] else [{"role": "assistant", "content": content}]

    def result_messages(
        self, results: list[tuple[str | None, ToolResult]], reply_content: Any = None
    ) -> list[Message]:
        """The messages for one reply's results, each given with the provider's id of its call."""
        return [
            (self.result_address(call_id) if call_id else {"role": "user"})
            | {"content": seen_by_model(result)}
            | (result.envelope or {})
            for call_id, result in results
        ]

    def result_address(self, call_id: str | None) -> Json:
        """The keys that tie a result to its call."""
        return {"role": "user"}

    def extend_message(self, message: Message, content: Any) -> list[Message]:
        """The messages that replace `message` when `content` is added to its end."""
        return [message | {"content": to_blocks(message["content"]) + to_blocks(content)}]

    def tool_definition(self, tool: ToolDefinition) -> Json:
        return tool._asdict()

    # Reading a program's request

    def split_request(self, body: Json) -> RequestBody:
        """The request in parts. Raises `ValueError`, saying what is missing, if it is none."""
        messages = body.get("messages")
        if not isinstance(messages, list) or not all(map(has_role, messages)):
            raise ValueError("`messages`: a list of objects, each with a `role`")
        params = without(body, "messages", "system", "tools", "stream", "stream_options")
        return RequestBody(body.get("system"), body.get("tools"), params, messages)

    def pieces(self, messages: list[Message]) -> list[Piece]:
        """Messages in the units in which programs send them again.

        Programs add blocks to a message that they have already sent, so each block is a piece.
        """
        pieces: list[Piece] = []

        def is_result(item: Any) -> bool:
            follows_reply = bool(pieces) and pieces[-1].message["role"] == "assistant"
            return follows_reply and self.read_result(item) is not None

        for message in messages:
            content = message.get("content")
            if is_result(message):
                pieces[-1].results.append(message)
            elif message["role"] == "assistant" or not isinstance(content, list) or not content:
                pieces.append(Piece(message))
            else:
                for index, block in enumerate(content):
                    holder = {"role": message["role"]} if index else message
                    if is_result(block):
                        pieces[-1].results.append(block)
                    else:
                        pieces.append(Piece(holder | {"content": [block]}, joined=index > 0))
        return pieces

    def reply_content(self, message: Message) -> Any:
        """The content that a turn would store for the reply in this piece's message."""
        return message.get("content")

    def read_result(self, item: Any) -> SentResult | None:
        """The tool result in a message or block, or None if it holds something else."""
        return None

    def wrap_results(self, results: list[Json]) -> list[Message]:
        """A piece's results as the messages that carried them."""
        return results

    def read_tool(self, definition: Any) -> ToolDefinition | None:
        return None

    def forces_tool(self, params: Json) -> bool:
        """Whether the request names one tool that the model must call."""
        return False

    # Changing a program's request, and the reply that it gets

    def offered_tools(self, tools: Any, messages: list[Message]) -> list[Any]:
        """The definitions of the tools that a request offers."""
        return tools if isinstance(tools, list) else []

    def unguardable(self, body: Json) -> str | None:
        """What in a request would hide its calls or its history from a proxy, if anything."""
        return None

    def without_references(self, body: Json, contents: Iterable[Any]) -> Json:
        """The request with each reference to a part of an earlier reply replaced by that part."""
        return body

    def messages(self, pieces: Iterable[Piece]) -> list[Message]:
        """The inverse of `pieces`."""
        messages: list[Message] = []
        for piece in pieces:
            if piece.joined and messages and messages[-1].get("role") == piece.message["role"]:
                messages[-1:] = self.extend_message(messages[-1], piece.message["content"])
            else:
                messages += self.piece_messages(piece.message) + self.wrap_results(piece.results)
        return messages

    def piece_messages(self, message: Message) -> list[Message]:
        """A piece's message as it was sent."""
        return [] if message.get("content") == [] else [message]

    def with_history(self, body: Json, system: Any, tools: Any, messages: list[Message]) -> Json:
        """The request with another prompt, tools and whole history. It stays as cacheable."""
        return self.request(system, tools, without(body, "system", "tools"), messages)

    def usable_reply(self, reply: Json) -> Json:
        """The reply with only its `usable` content."""
        parts = self.split_reply(reply)
        return self.join_reply(self.usable(parts.content), parts.envelope) if parts else reply

    def with_calls(self, reply: Json, args: Mapping[int, Any], alone: bool = False) -> Json:
        """The reply with only the calls at these positions, which get these arguments.

        With `alone`, its text and thinking are left out too.
        """
        raise NotImplementedError

    def continuing(self, sent: Json, reply: Json) -> Json:
        """One reply that holds `sent`, which is the start of a reply, and then all of `reply`."""
        raise NotImplementedError

    # Streams and errors

    def stream(self, reply: Json, sent: Json | None, request: Json) -> bytes:
        """The events of a reply to `request`, from the point that its start, `sent`, reached."""
        raise NotImplementedError

    def stream_start(self, reply: Json) -> bytes:
        """The event with which the stream of a reply begins. It holds none of the content."""
        raise NotImplementedError

    def keep_alive(self, sent: Json | None) -> bytes:
        """What a client counts as activity in a stream, of which it has had `sent`."""
        return b": keep-alive\n\n"

    def assembler(self) -> StreamAssembler:
        raise NotImplementedError(f"Replies in the {self.name} format are not streamed.")

    def asking_for_usage(self, body: Json) -> Json | None:
        """The request changed so that its stream reports usage, or None if it already will."""
        return None

    def error_body(self, kind: str, message: str) -> Json:
        """An error, in a shape that the clients of every provider read."""
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, kind: str, message: str) -> bytes:
        """The server-sent event that makes a client abandon a stream."""
        return f"event: error\ndata: {json.dumps(self.error_body(kind, message))}\n\n".encode()


def server_sent(events: Iterable[Json]) -> bytes:
    """Server-sent events, each named after its type if it has one."""
    return "".join(
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    ).encode()


def text_of(content: Any) -> str:
    """The text of a message or its content, without thinking and calls."""
    match content:
        case None:
            return ""
        case str():
            return content
        case {"type": str(), "text": str() as text}:
            return text
        case {"role": _}:
            return text_of(content.get("content"))
        case {"part_kind": "text"}:  # Pydantic AI's parts have no `type`
            return text_of(content.get("content"))
        case {"type": str()} | {"part_kind": str()}:
            return ""
        case list():
            return "\n".join(filter(None, map(text_of, content)))
        case _:
            return as_text(content)


def seen_by_model(result: ToolResult) -> Any:
    """A tool's result as the content of a message."""
    if result.content is not None:
        return result.content
    return result.value if result.blocks else as_text(result.value)


def to_blocks(content: Any, text_type: str = "text") -> list[Any]:
    """A message's content as a list of blocks."""
    return content if isinstance(content, list) else [{"type": text_type, "text": content}]


def with_text_first(text: str, content: Any) -> Any:
    """A message's content with `text` put before it."""
    if isinstance(content, str):
        return f"{text}\n{content}"
    return to_blocks(text) + to_blocks(content)


def blocks_of_type(content: Any, *types: str) -> list[Json]:
    if not isinstance(content, list):
        return []
    return [block for block in content if isinstance(block, dict) and block.get("type") in types]


def map_blocks(content: Any, types: tuple[str, ...], change: Callable[[Json], Json | None]) -> Any:
    """The content with each block of these types changed. None removes one."""
    if not isinstance(content, list):
        return content
    changed = []
    for block in content:
        if not blocks_of_type([block], *types):
            changed.append(block)
        elif (new := change(block)) is not None:
            changed.append(new)
    return changed


def _repeats_among(calls: list[ToolCall]) -> list[bool]:
    """For each call, whether it only repeats another that has the same id and tool.

    A repeat has the same arguments, or none. With other arguments, it is a call with a reused id.
    """
    if len(calls) == 1:
        return [False]
    seen: dict[tuple[str | None, str], list[Any]] = {}
    with_args = {(call.id or None, call.tool) for call in calls if call.args}
    repeats = []
    for call in calls:
        key = (call.id or None, call.tool)
        earlier = seen.setdefault(key, [])
        repeats.append((call.args or None) in earlier or (not call.args and key in with_args))
        earlier.append(call.args or None)
    return repeats


def _ends_early(text: Any) -> bool:
    if not isinstance(text, str) or not text.strip():
        return False
    try:
        pydantic_core.from_json(text.encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def has_role(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)


def tool_call(call_id: Any, tool: Any, args: Any) -> ToolCall:
    return ToolCall(optional_text(call_id), optional_text(tool) or "", args)


def parsed_arguments(args: Any) -> Any:
    """Arguments that came as JSON text. Text that is not JSON is kept as it is."""
    if isinstance(args, str):
        with suppress(ValueError, RecursionError):
            return json.loads(args)
    return args


def token_count(members: Any, *names: str) -> int | None:
    """The first of these members that is a plausible count."""
    for name in names if isinstance(members, dict) else ():
        count = members.get(name)
        if isinstance(count, int | float) and 0 <= count < _COUNT_MAX:
            return int(count)
    return None


def completed(usage: Usage) -> Usage:
    """Tokens that the provider's total holds beyond its parts, such as reasoning, are output."""
    output = (token_count(usage.raw, *_TOTAL_NAMES) or 0) - (prompt_tokens(usage) or 0)
    if output <= (usage.output_tokens or 0):
        return usage
    return usage.model_copy(update={"output_tokens": output})


def optional_text(value: Any) -> str | None:
    return None if value is None else str(value)


def without(members: Json, *keys: str) -> Json:
    return {key: value for key, value in members.items() if key not in keys}


def without_none(members: Json) -> Json:
    return {key: value for key, value in members.items() if value is not None}
