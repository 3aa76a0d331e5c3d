"""OpenAI's Chat Completions API. A turn's content is the whole assistant message."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from agent_journal.replay.formats.anthropic import with_cache_mark, without_cache_marks
from agent_journal.replay.formats.base import (
    Charge,
    Delivery,
    Format,
    Json,
    Message,
    Piece,
    Reply,
    SentResult,
    StopKind,
    StreamAssembler,
    ToolCall,
    ToolDefinition,
    blocks_of_type,
    completed,
    optional_text,
    parsed_arguments,
    server_sent,
    text_of,
    token_count,
    tool_call,
    without,
    without_none,
)
from agent_journal.schemas.events import Usage

# A stream sends these whole, perhaps repeatedly. It sends all other text in pieces.
_SENT_WHOLE = ("role", "id", "type", "name", "format")

_USAGE_SIGNS = {"prompt_tokens", "completion_tokens", "input_tokens_details"}
_ANTHROPIC_CACHE_NAMES = (
    "cache_creation",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
# OpenAI's own name, then those of the servers and gateways that imitate its API.
_CACHE_READ_NAMES = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
_CACHE_WRITE_NAMES = ("cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens")
_PRICED_TIERS = ("flex", "priority", "fast", "ultrafast")


class OpenAIChat(Format):
    name = "openai"
    provider = "openai"
    sdk_classes: ClassVar = {
        "openai.ChatCompletion": "openai.types.chat",
        "openai.ChatCompletionMessage": "openai.types.chat",
    }
    stop_kinds: ClassVar[Mapping[str, StopKind]] = {
        "stop": "finished",
        "tool_calls": "tool_calls",
        "function_call": "tool_calls",
        "length": "length",
        "content_filter": "refused",
    }
    structural_types = ("text",)

    def split_reply(self, reply: Any) -> Reply | None:
        match reply:
            case {"choices": [{"message": dict() as message} as choice, *others]}:
                return Reply(
                    content=message,
                    envelope=reply | {"choices": [choice | {"message": None}, *others]},
                    model=reply.get("model"),
                    stop_reason=choice.get("finish_reason"),
                    usage=usage_in(reply, choice, reply.get("x_groq")),
                )
            case {"content": list()} if "tool_calls" not in reply:
                return None  # a message of blocks is read as Anthropic's
            case {"role": "assistant"}:
                return Reply(reply, model=reply.get("model"), usage=reply.get("usage"))
            case _:
                return None

    def join_reply(self, content: Any, envelope: Any) -> Any:
        match envelope:
            case {"choices": [choice, *others]}:
                return envelope | {"choices": [choice | {"message": content}, *others]}
            case _:
                return content

    def thinking(self, content: Any) -> list[str]:
        match content:
            case {"reasoning_content": str() as text} | {"thinking": str() as text} if text:
                return [text]
            case _:
                return []

    def calls(self, content: Any) -> list[ToolCall]:
        match content:
            case {"tool_calls": list() as calls}:
                return [_read_call(call) for call in calls if isinstance(call, dict)]
            case _:
                return []

    def map_calls(self, content: Any, change: Callable[[Json], Json | None]) -> Any:
        match content:
            case {"tool_calls": list() as calls}:
                changed = (change(call) for call in calls if isinstance(call, dict))
                return content | {"tool_calls": [call for call in changed if call is not None]}
            case _:
                return content

    def usage(self, raw: Json) -> Usage | None:
        """Reads the Responses API's counts too, since gateways mix the two sets of names."""
        has_total = "total_tokens" in raw and raw.keys().isdisjoint(_ANTHROPIC_CACHE_NAMES)
        if not has_total and raw.keys().isdisjoint(_USAGE_SIGNS):
            return None
        details = _details(raw, "prompt", "input")
        prompt = token_count(raw, "prompt_tokens", "input_tokens")  # includes the cached tokens
        read = _largest_count((details, raw), _CACHE_READ_NAMES)
        written = _largest_count((details, raw), _CACHE_WRITE_NAMES) or None
        if prompt is not None:  # some gateways report more, but the total must hold
            read = read and min(read, prompt)
            written = written and min(written, prompt - (read or 0))
        return completed(
            Usage(
                input_tokens=None if prompt is None else prompt - (read or 0) - (written or 0),
                cache_read_tokens=read,
                cache_write_tokens=written,
                output_tokens=token_count(raw, "completion_tokens", "output_tokens"),
                raw=raw,
            )
        )

    def charges(self, usage: Usage) -> list[Charge]:
        raw = usage.raw
        heard = token_count(_details(raw, "prompt", "input"), "audio_tokens")
        spoken = token_count(_details(raw, "completion", "output"), "audio_tokens")
        units = {"input_audio_tokens": heard or 0, "output_audio_tokens": spoken or 0}
        tier = raw.get("service_tier")
        mode = {"service_tier": tier} if tier in _PRICED_TIERS else {}
        return [Charge(usage, units=units, mode=mode)]

    def reply_messages(self, content: Any, keep_thinking: bool = True) -> list[Message]:
        """The API refuses an empty message, and an empty list of calls."""
        if not isinstance(content, dict):
            return super().reply_messages(content)
        if not any(without(content, "role").values()):
            return []
        return [without(content, "tool_calls") if content.get("tool_calls") == [] else content]

    def result_address(self, call_id: str | None) -> Json:
        return {"role": "tool", "tool_call_id": call_id}

    def tool_definition(self, tool: ToolDefinition) -> Json:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        return {"type": "function", "function": without_none(function)}

    def pieces(self, messages: list[Message]) -> list[Piece]:
        # Gateways accept Anthropic's cache marks in this format too.
        return super().pieces([without_cache_marks(message) for message in messages])

    def reply_content(self, message: Message) -> Any:
        return message

    def read_result(self, item: Any) -> SentResult | None:
        if not (isinstance(item, dict) and item.get("role") == "tool"):
            return None
        return SentResult(
            call_id=optional_text(item.get("tool_call_id")),
            content=item.get("content"),
            status="unknown",  # this API has no error flag
            envelope=without(item, "type", "role", "tool_call_id", "content") or None,
        )

    def read_tool(self, definition: Any) -> ToolDefinition | None:
        match definition:
            case {"function": {"name": name} as tool} | {"custom": {"name": name} as tool}:
                return ToolDefinition(str(name), tool.get("description"), tool.get("parameters"))
            case _:
                return None

    def forces_tool(self, params: Json) -> bool:
        return bool(blocks_of_type([params.get("tool_choice")], "function"))

    def unguardable(self, body: Json) -> str | None:
        if body.get("functions"):
            return "the deprecated `functions`"
        return None if body.get("n") in (None, 1) else "several choices (`n`)"

    def with_history(self, body: Json, system: Any, tools: Any, messages: list[Message]) -> Json:
        marked = with_cache_mark(messages, body["messages"])
        return super().with_history(body, system, tools, marked)

    def with_calls(self, reply: Json, args: Mapping[int, Any], alone: bool = False) -> Json:
        message = reply["choices"][0]["message"]
        calls = [_with_args(message["tool_calls"][at], args[at]) for at in sorted(args)]
        rest = {"role": "assistant", "content": None} if alone else without(message, "tool_calls")
        return self.join_reply(rest | ({"tool_calls": calls} if calls else {}), reply)

    def continuing(self, sent: Json, reply: Json) -> Json:
        message = reply["choices"][0]["message"]
        text = text_of(sent["choices"][0]["message"]) + text_of(message)
        return self.join_reply(message | {"content": text or None}, reply) | {"id": sent.get("id")}

    def stream(self, reply: Json, sent: Json | None, request: Json) -> bytes:
        choice = reply["choices"][0]
        delta: Json = without_none(choice["message"])
        if sent:
            said = text_of(sent["choices"][0]["message"])
            delta = {"content": text_of(choice["message"]).removeprefix(said)}
        if calls := choice["message"].get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        chunks = [_chunk(reply, delta), _chunk(reply, {}, choice.get("finish_reason") or "stop")]
        if reply.get("usage") and self.asking_for_usage(request) is None:
            chunks.append(_chunk(reply, {}) | {"choices": [], "usage": reply["usage"]})
        return server_sent(chunks) + b"data: [DONE]\n\n"

    def stream_start(self, reply: Json) -> bytes:
        return server_sent([_chunk(reply, {"role": "assistant"})])

    def assembler(self) -> StreamAssembler:
        return _Assembler()

    def asking_for_usage(self, body: Json) -> Json | None:
        options = body.get("stream_options") or {}
        if not body.get("stream") or not isinstance(options, dict) or options.get("include_usage"):
            return None
        return body | {"stream_options": options | {"include_usage": True}}


OPENAI_CHAT = OpenAIChat()


def usage_in(reply: Json, *other_places: Any) -> Any:
    """A reply's usage, wherever its server put it, with the service tier that sets its price."""
    places = (place.get("usage") for place in (reply, *other_places) if isinstance(place, dict))
    usage = next(filter(None, places), None)
    if isinstance(usage, dict) and reply.get("service_tier") in _PRICED_TIERS:
        return usage | {"service_tier": reply["service_tier"]}
    return usage


def _details(raw: Json, *prefixes: str) -> Any:
    return next(filter(None, (raw.get(f"{prefix}_tokens_details") for prefix in prefixes)), None)


def _largest_count(places: tuple[Any, ...], names: tuple[str, ...]) -> int | None:
    """Gateways fill the names that they do not use with 0, so the largest count is taken."""
    counts = (token_count(place, name) for place in places for name in names)
    return max((count for count in counts if count is not None), default=None)


def _chunk(reply: Json, delta: Json, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return without(reply, "usage") | {"object": "chat.completion.chunk", "choices": [choice]}


def _with_args(call: Json, args: Any) -> Json:
    if "function" not in call or _read_call(call).args == args:
        return call
    return call | {"function": call["function"] | {"arguments": json.dumps(args)}}


def _read_call(call: Json) -> ToolCall:
    function = call.get("function")
    named = function if isinstance(function, dict) else call.get("custom")
    named = named if isinstance(named, dict) else call
    if isinstance(function, dict) and "arguments" in function:
        args = parsed_arguments(function["arguments"])
    else:
        args = call.get("arguments", call.get("args"))
    return tool_call(call.get("id"), named.get("name"), args)


class _Assembler(StreamAssembler):
    """No event marks the end of one call, so everything is held from the first sign of a call."""

    def __init__(self) -> None:
        super().__init__()
        self._envelope: Json = {}
        self._choices: dict[int, Json] = {}

    @property
    def reply(self) -> Json | None:
        choices = [_assembled(choice) for _, choice in sorted(self._choices.items())]
        if not choices:
            return None
        return self._envelope | {"object": "chat.completion", "choices": choices}

    @property
    def is_complete(self) -> bool:
        finished = all(choice.get("finish_reason") for choice in self._choices.values())
        return self.error is None and bool(self._choices) and (finished or self.ended)

    def add(self, data: str) -> Delivery:
        if data == "[DONE]":
            self.ended = True
            self._check_calls()
            return Delivery.AFTER_RECORDING
        chunk = json.loads(data)
        if chunk.get("error"):
            return self._fail(chunk["error"])
        self._envelope |= without(without_none(chunk), "obfuscation", "usage")
        self._add_usage(chunk)
        if not chunk.get("choices"):
            return Delivery.IF_USAGE_WANTED if chunk.get("usage") else Delivery.IN_ORDER
        actionable = [self._add_choice(choice) for choice in chunk["choices"]]
        return Delivery.AFTER_RECORDING if any(actionable) else Delivery.IN_ORDER

    def _add_choice(self, sent: Json) -> bool:
        """Returns whether the program could act on it."""
        index = int(sent.get("index") or 0)
        delta = dict(sent.get("delta") or {})
        choice = self._choices.setdefault(index, {"index": index, "message": {}, "calls": []})
        choice["finish_reason"] = sent.get("finish_reason") or choice.get("finish_reason")
        self._add_usage(sent)
        calls = delta.pop("tool_calls", None) or []
        _merge(choice["message"], delta)
        for piece in calls:
            _merge(_call_for(piece, choice["calls"]), piece)
        if sent.get("finish_reason"):
            self._check_calls()
        return bool(calls or delta.get("function_call") or choice["finish_reason"])

    def _add_usage(self, sent: Json) -> None:
        """Some servers send zeros in each chunk that has no count."""
        usage = sent.get("usage")
        if usage and (any(usage.values()) or "usage" not in self._envelope):
            self._envelope["usage"] = usage

    def _check_calls(self) -> None:
        for choice in self._choices.values():
            if choice["finish_reason"] not in ("length", "content_filter"):
                self._check_arguments(
                    [_function(call).get("arguments") for call in choice["calls"]]
                )


def _call_for(piece: Json, calls: list[Json]) -> Json:
    """The call that a streamed piece continues, or a new one. Ids and indexes may be reused."""
    index = piece.get("index")
    fitting = [call for call in calls if index is None or call.get("index") == index]
    same_id = [call for call in fitting if piece.get("id") and call.get("id") == piece["id"]]
    call = (same_id or fitting or [{}])[-1]
    known = _function(call)
    sent = _function(piece)
    is_another = sent.get("name") and (
        _differ(known.get("name"), sent["name"]) or _differ(call.get("id"), piece.get("id"))
    )
    if not call or is_another:
        calls.append({})
    elif _begins_again(known.get("arguments"), sent.get("arguments")):
        calls.append(call | {"function": without(known, "arguments")})
    else:
        return call
    return calls[-1]


def _function(call: Json) -> Json:
    return call.get("function") or call.get("custom") or {}


def _differ(known: Any, sent: Any) -> bool:
    return bool(known and sent and known != sent)


def _begins_again(known: Any, sent: Any) -> bool:
    """Whether a new JSON object follows arguments that were complete."""
    return str(sent).lstrip().startswith("{") and isinstance(parsed_arguments(known), dict)


def _assembled(choice: Json) -> Json:
    message = {"role": "assistant", "content": None} | choice["message"]
    if choice["calls"]:
        message["tool_calls"] = [without(call, "index") for call in choice["calls"]]
    return {"index": choice["index"], "message": message, "finish_reason": choice["finish_reason"]}


def _merge(whole: Json, delta: Json) -> None:
    for key, value in without_none(delta).items():
        if key not in whole or not isinstance(value, str | list | dict):
            whole[key] = value
        elif isinstance(value, dict):
            _merge(whole[key], value)
        else:
            whole[key] = (whole[key] or value) if key in _SENT_WHOLE else whole[key] + value
