"""Anthropic's Messages API. A turn's content is the reply's list of blocks."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import count, groupby, takewhile
from typing import Any, ClassVar

from agent_journal.replay.formats.base import (
    CUT_OFF,
    Charge,
    Delivery,
    Format,
    Json,
    Message,
    Piece,
    Reply,
    RequestBody,
    SentResult,
    StopKind,
    StreamAssembler,
    ToolCall,
    ToolDefinition,
    blocks_of_type,
    completed,
    map_blocks,
    optional_text,
    seen_by_model,
    server_sent,
    text_of,
    to_blocks,
    token_count,
    tool_call,
    without,
    without_none,
)
from agent_journal.replay.totals import add_known, prompt_tokens
from agent_journal.schemas.events import ModelTurn, ToolResult, Usage

_THINKING_TYPES = ("thinking", "redacted_thinking")
_SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
# Before a fallback, these belong to the model that declined.
_VOID_TYPES = ("tool_use", "connector_text", *_THINKING_TYPES)
# The types of the tools that Anthropic defines and the program runs.
_CLIENT_TOOL_PREFIXES = ("bash_2", "computer_2", "memory_2", "text_editor_2")
_FAILED_STATUSES = ("error", "denied", "skipped")

_COUNT_NAMES = {
    "input_tokens": "input_tokens",
    "cache_read_tokens": "cache_read_input_tokens",
    "cache_write_tokens": "cache_creation_input_tokens",
    "output_tokens": "output_tokens",
}
_SAMPLING_TYPES = ("message", "fallback_message")
_US_ONLY_MULTIPLIER = 1.1


class AnthropicMessages(Format):
    name = "anthropic"
    provider = "anthropic"
    sdk_classes: ClassVar = {
        "anthropic.Message": "anthropic.types",
        "anthropic.BetaMessage": "anthropic.types.beta",
    }
    stop_kinds: ClassVar[Mapping[str, StopKind]] = {
        "end_turn": "finished",
        "stop_sequence": "finished",
        "tool_use": "tool_calls",
        "pause_turn": "unfinished",
        "compaction": "unfinished",
        "max_tokens": "length",
        "model_context_window_exceeded": "context_full",
        "refusal": "refused",
    }
    structural_types = ("text", "tool_use", *_THINKING_TYPES)

    def split_reply(self, reply: Any) -> Reply | None:
        if not (isinstance(reply, dict) and isinstance(reply.get("content"), list)):
            return None
        return Reply(
            content=reply["content"],
            envelope=reply | {"content": None},
            model=reply.get("model"),
            stop_reason=reply.get("stop_reason"),
            usage=reply.get("usage"),
        )

    def join_reply(self, content: Any, envelope: Any) -> Any:
        match envelope:
            case {"content": None}:
                return envelope | {"content": content}
            case _:
                return content

    def is_cut_off(self, envelope: Any) -> bool:
        match envelope:
            case {"type": "message", "stop_reason": None}:
                return True
            case _:
                return False

    def text(self, content: Any) -> str:
        """Citations and fallbacks split a sentence into blocks, so neighbours are joined as is."""
        if not isinstance(content, list):
            return text_of(content)
        blocks = (
            block for block in self.usable(content) if not blocks_of_type([block], "fallback")
        )
        runs = groupby(map(text_of, blocks), bool)
        return "\n".join("".join(texts) for is_text, texts in runs if is_text)

    def thinking(self, content: Any) -> list[str]:
        texts = (block.get("thinking") for block in blocks_of_type(content, "thinking"))
        return [text for text in texts if text and isinstance(text, str)]

    def calls(self, content: Any) -> list[ToolCall]:
        return [
            tool_call(block.get("id"), block.get("name"), block.get("input"))
            for block in blocks_of_type(content, "tool_use")
        ]

    def map_calls(self, content: Any, change: Callable[[Json], Json | None]) -> Any:
        return map_blocks(content, ("tool_use",), change)

    def without_void(self, content: Any) -> Any:
        if fallbacks := blocks_of_type(content, "fallback"):
            last = max(index for index, block in enumerate(content) if block is fallbacks[-1])
            declined = map_blocks(content[:last], _VOID_TYPES, lambda _: None)
            begun, ended = self.server_calls(content)
            content = self.without_server_calls(declined, begun - ended) + content[last:]
        return content

    def server_calls(self, content: Any) -> tuple[set[str], set[str]]:
        blocks = [e for e in content if isinstance(e, dict)] if isinstance(content, list) else []
        return (
            {str(block.get("id")) for block in blocks_of_type(blocks, *_SERVER_CALL_TYPES)},
            {str(block["tool_use_id"]) for block in blocks if "tool_use_id" in block},
        )

    def without_server_calls(self, content: Any, ids: set[str]) -> Any:
        return map_blocks(
            content,
            _SERVER_CALL_TYPES,
            lambda block: None if str(block.get("id")) in ids else block,
        )

    def stop_kind(self, turn: ModelTurn) -> StopKind:
        if turn.stop_reason == "stop_sequence" and turn.calls:
            return "other"  # the sequence may have ended a call before its arguments
        kind = super().stop_kind(turn)
        if kind == "finished" and (fallbacks := blocks_of_type(turn.content, "fallback")):
            added = takewhile(lambda block: block is not fallbacks[-1], reversed(turn.content))
            if not text_of(list(added)).strip():
                return "empty"  # all of its text is that of the model that declined
        return kind

    def usage(self, raw: Json) -> Usage | None:
        if not raw.keys() & _COUNT_NAMES.values():
            return None
        return completed(_sum_of([raw, *_billed_apart(raw)], raw))

    def charges(self, usage: Usage) -> list[Charge]:
        raw = usage.raw
        multiplier = _US_ONLY_MULTIPLIER if raw.get("inference_geo") == "us" else 1.0
        mode = {"processing": "batch"} if raw.get("service_tier") == "batch" else {}
        speed = {"speed": str(raw["speed"])} if raw.get("speed") not in (None, "standard") else {}

        def charge(counts: Usage, part: Json) -> Charge:
            model = None if part is raw else optional_text(part.get("model"))
            units = {
                "cache_write_1h_tokens": min(
                    token_count(part.get("cache_creation"), "ephemeral_1h_input_tokens") or 0,
                    counts.cache_write_tokens or 0,
                ),
                "web_searches": token_count(part.get("server_tool_use"), "web_search_requests")
                or 0,
            }
            return Charge(counts, model, units, mode if model else mode | speed, multiplier)

        parts = _billed_apart(raw)
        apart = _sum_of(parts)
        rest = {
            name: (getattr(usage, name) or 0) - (getattr(apart, name) or 0) for name in _COUNT_NAMES
        }
        if min(rest.values()) < 0:  # an import has counted these parts with an earlier record
            return [charge(usage, raw)]
        return [charge(Usage(**rest), raw), *(charge(_sum_of([part]), part) for part in parts)]

    def context_tokens(self, turn: ModelTurn) -> int | None:
        """With server tools, the usage is the sum of several requests that the provider made."""
        raw = turn.usage and turn.usage.raw
        if not isinstance(raw, dict) or not raw.keys() & _COUNT_NAMES.values():
            return super().context_tokens(turn)
        if samplings := blocks_of_type(raw.get("iterations"), *_SAMPLING_TYPES):
            return prompt_tokens(_sum_of(samplings[-1:]))
        requests = raw.get("server_tool_use")
        has_requests = isinstance(requests, dict) and any(requests.values())
        if has_requests or blocks_of_type(turn.content, *_SERVER_CALL_TYPES):
            return None
        return prompt_tokens(_sum_of([raw]))

    def params(self, model: str, max_tokens: int, cache: bool = True) -> Json:
        """The parameters of a streamed request, with the prompt cache on unless `cache` is off."""
        caching = {"cache_control": {"type": "ephemeral"}} if cache else {}
        return {"model": model, "max_tokens": max_tokens, **caching, "stream": True}

    def for_plain_text(self, request: Json) -> Json:
        """The request without what would keep the model from answering in its own words.

        A change of `tool_choice` empties the prompt cache. So it stays, unless it forces a call
        or the provider could call an MCP server, whose tools may have effects.
        """
        request = without(request, "output_format")
        if isinstance(config := request.pop("output_config", None), dict):
            request |= {"output_config": rest} if (rest := without(config, "format")) else {}
        is_forced = blocks_of_type([request.get("tool_choice")], "any", "tool")
        if is_forced or request.get("mcp_servers"):
            request["tool_choice"] = {"type": "none"}
        return request

    def reply_messages(self, content: Any, keep_thinking: bool = True) -> list[Message]:
        """The API sends empty text, and replies that are only thinking, but refuses them back."""
        content = _without_empty_text(content)
        thinking = blocks_of_type(content, *_THINKING_TYPES)
        if thinking and (not keep_thinking or len(thinking) == len(content)):
            content = map_blocks(content, _THINKING_TYPES, lambda _: None)
        return super().reply_messages(content)

    def carried_params(self, params: Json, envelope: Any, at: datetime | None) -> Json | None:
        """Server tools that ran in a container need its id, until it expires."""
        match envelope:
            case {"container": {"id": str() as container_id} as container}:
                with suppress(KeyError, TypeError, ValueError):
                    if at and datetime.fromisoformat(container["expires_at"]) <= at:
                        return {}
            case _:
                return None
        match params.get("container"):
            case None:
                return {"container": container_id}
            case dict() as given if not given.get("id"):
                return {"container": given | {"id": container_id}}
            case _:
                return {}

    def result_messages(
        self, results: list[tuple[str | None, ToolResult]], reply_content: Any = None
    ) -> list[Message]:
        return self.wrap_results([_result_block(call_id, result) for call_id, result in results])

    def result_address(self, call_id: str | None) -> Json:
        return {"tool_use_id": call_id}

    def tool_definition(self, tool: ToolDefinition) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.schema}

    def is_run_by_program(self, definition: Json) -> bool:
        """Whether this is one of the provider's own tools that it does not run itself."""
        return str(definition.get("type")).startswith(_CLIENT_TOOL_PREFIXES)

    def with_reply_schema(self, request: Json, schema: Json) -> Json:
        """The request, with its reply held to a JSON schema."""
        return request | {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def split_request(self, body: Json) -> RequestBody:
        request = super().split_request(without(body, "thread", "diagnostics"))
        match body.get("thread"):
            case {"previous_message_id": str() as reply_id}:
                return request._replace(continues=reply_id)
            case _:
                return request

    def pieces(self, messages: list[Message]) -> list[Piece]:
        return super().pieces([without_cache_marks(message) for message in messages])

    def read_result(self, item: Any) -> SentResult | None:
        if not blocks_of_type([item], "tool_result"):
            return None
        return SentResult(
            call_id=optional_text(item.get("tool_use_id")),
            content=item.get("content"),
            status="error" if item.get("is_error") else "ok",
            envelope=without(item, "type", "tool_use_id", "content") or None,
        )

    def wrap_results(self, results: list[Json]) -> list[Message]:
        return [{"role": "user", "content": results}] if results else []

    def read_tool(self, definition: Any) -> ToolDefinition | None:
        match definition:
            case {"name": name}:
                schema = definition.get("input_schema")
                return ToolDefinition(str(name), definition.get("description"), schema)
            case _:
                return None

    def forces_tool(self, params: Json) -> bool:
        return bool(blocks_of_type([params.get("tool_choice")], "tool"))

    def with_history(self, body: Json, system: Any, tools: Any, messages: list[Message]) -> Json:
        marked = with_cache_mark(messages, body["messages"])
        return super().with_history(without(body, "thread"), system, tools, marked)

    def with_calls(self, reply: Json, args: Mapping[int, Any], alone: bool = False) -> Json:
        blocks = []
        positions = count()
        for block in reply["content"]:
            if not self.calls([block]):
                blocks += [] if alone else [block]
            elif (position := next(positions)) in args:
                blocks.append(block | {"input": args[position]})
        return reply | {"content": blocks}

    def continuing(self, sent: Json, reply: Json) -> Json:
        return reply | {"content": sent["content"] + reply["content"]}

    def stream_start(self, reply: Json) -> bytes:
        empty = reply | {"content": [], "stop_reason": None, "usage": _usage_for_client(reply)}
        return server_sent([{"type": "message_start", "message": empty}])

    def stream(self, reply: Json, sent: Json | None, request: Json) -> bytes:
        events = []
        for index in range(len(sent["content"]) if sent else 0, len(reply["content"])):
            events += [event | {"index": index} for event in _block_events(reply["content"][index])]
        ending = {name: reply.get(name) for name in ("stop_reason", "stop_sequence", "container")}
        events.append({"type": "message_delta", "delta": ending, "usage": _usage_for_client(reply)})
        start = b"" if sent else self.stream_start(reply)
        return start + server_sent([*events, {"type": "message_stop"}])

    def keep_alive(self, sent: Json | None) -> bytes:
        return server_sent([{"type": "ping"}])

    def assembler(self) -> StreamAssembler:
        return _Assembler()


ANTHROPIC = AnthropicMessages()


def without_cache_marks(message: Message) -> Message:
    """Cache marks move with every request, and a replayed request may hold only four."""
    content = message.get("content")
    if isinstance(content, list):
        content = [_unmarked(block) if isinstance(block, dict) else block for block in content]
    return message | {"content": content}


def with_cache_mark(messages: list[Message], original: list[Message]) -> list[Message]:
    """Mark the end of a history for the prompt cache, if the one that it replaces had a mark."""
    contents = (each.get("content") for each in original)
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    marks = [b["cache_control"] for b in blocks if isinstance(b, dict) and b.get("cache_control")]
    if not marks or not messages or not messages[-1].get("content"):
        return messages
    *earlier, last = to_blocks(messages[-1]["content"])
    content = [*earlier, last | {"cache_control": marks[-1]}]
    return [*messages[:-1], messages[-1] | {"content": content}]


def _usage_for_client(reply: Json) -> Json:
    return {"input_tokens": 0, "output_tokens": 0} | (reply.get("usage") or {})


def _block_events(block: Json) -> list[Json]:
    """Clients take text and arguments only from deltas."""
    match block:
        case {"type": "text", "text": text}:
            emptied = {"text": ""}
            deltas = [{"type": "text_delta", "text": text}]
        case {"type": "thinking", "thinking": thinking}:
            emptied = {"thinking": "", "signature": ""}
            deltas = [
                {"type": "thinking_delta", "thinking": thinking},
                {"type": "signature_delta", "signature": block.get("signature", "")},
            ]
        case {"input": args}:
            emptied = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(args)}]
        case _:
            emptied = {}
            deltas = []
    return [
        {"type": "content_block_start", "content_block": block | emptied},
        *({"type": "content_block_delta", "delta": delta} for delta in deltas),
        {"type": "content_block_stop"},
    ]


def _unmarked(block: Json) -> Json:
    if "cache_control" in block:
        block = without(block, "cache_control")
    if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
        block = without_cache_marks(block)
    return block


def _without_empty_text(content: Any) -> Any:
    return map_blocks(content, ("text",), lambda block: block if text_of(block).strip() else None)


def _result_block(call_id: str | None, result: ToolResult) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": call_id}
    if (content := seen_by_model(result)) is not None:
        block["content"] = _without_empty_text(content)
    if result.status in _FAILED_STATUSES:
        block["is_error"] = True
    return block | (result.envelope or {})


def _billed_apart(raw: Json) -> list[Json]:
    """The iterations that the top-level counts leave out.

    These are compactions, an advisor's replies, and the attempts of a model that declined.
    """
    iterations = raw.get("iterations")
    parts = [e for e in iterations if isinstance(e, dict)] if isinstance(iterations, list) else []
    samplings = blocks_of_type(parts, *_SAMPLING_TYPES)
    served_by = samplings[-1].get("model") if samplings else None
    has_fallback = bool(blocks_of_type(parts, "fallback_message"))
    return [
        part
        for part in parts
        if part.get("type") not in _SAMPLING_TYPES
        or (has_fallback and part.get("model") != served_by)
    ]


def _sum_of(parts: list[Json], raw: Json | None = None) -> Usage:
    counts: dict[str, int | None] = {}
    for ours, theirs in _COUNT_NAMES.items():
        for part in parts:
            counts[ours] = add_known(counts.get(ours), token_count(part, theirs))
    return Usage(**counts, raw=raw)


class _StreamedBlock:
    """A content block, and the pieces of text that have been sent for it."""

    def __init__(self, index: Any, start: Json) -> None:
        self.index = index
        self.fields = dict(start)
        self.pieces: dict[str, list[str]] = {}

    @property
    def is_call(self) -> bool:
        return self.fields.get("type") == "tool_use"

    @property
    def whole(self) -> Json:
        block = dict(self.fields)
        for key in self.pieces.keys() - {"partial_json"}:
            block[key] = str(block.get(key) or "") + "".join(self.pieces[key])
        with suppress(ValueError, RecursionError):  # cut off, as by max_tokens
            block |= self.parsed_input()
        return block

    def parsed_input(self) -> Json:
        text = "".join(self.pieces.get("partial_json", ()))
        return {"input": json.loads(text)} if text.strip() else {}

    def add(self, delta: Json) -> None:
        for key, value in delta.items():
            if key == "citation":
                self.fields["citations"] = [*(self.fields.get("citations") or ()), value]
            elif key in ("text", "thinking", "partial_json"):
                if not isinstance(value, str):
                    raise TypeError(f"A delta's {key} must be text.")
                self.pieces.setdefault(key, []).append(value)
            elif key != "type":
                self.fields[key] = value


class _Assembler(StreamAssembler):
    """A program can run a tool once its arguments are complete, so their last piece is held."""

    def __init__(self) -> None:
        super().__init__()
        self._message: Json | None = None
        self._blocks: list[_StreamedBlock] = []
        self._has_call = False

    @property
    def reply(self) -> Json | None:
        if self._message is None:
            return None
        return self._message | {"content": [block.whole for block in self._blocks]}

    @property
    def is_complete(self) -> bool:
        return self.error is None and bool(self._message and self._message.get("stop_reason"))

    def add(self, data: str) -> Delivery:
        event: Any = {"type": "message_stop"} if data == "[DONE]" else json.loads(data)
        match event.get("type"):
            case "message_start":
                return self._start_message(event["message"])
            case "content_block_start":
                follows_call = self._has_call  # which may be complete, though it was never closed
                self._start_block(event.get("index"), event["content_block"])
                if follows_call:
                    return Delivery.AFTER_RECORDING
                return Delivery.AFTER_NEXT if self._has_call else Delivery.IN_ORDER
            case "content_block_delta":
                block = self._block_of(event)
                block.add(event["delta"])
                adds_arguments = block.is_call and event["delta"].get("partial_json", "").strip()
                return Delivery.AFTER_NEXT if adds_arguments else Delivery.IN_ORDER
            case "content_block_stop":
                block = self._block_of(event)
                if event.get("incomplete"):
                    self._blocks.remove(block)
                return Delivery.AFTER_RECORDING if block.is_call else Delivery.IN_ORDER
            case "message_delta":
                self._end_message(event)
                return Delivery.AFTER_RECORDING
            case "message_stop":
                self.ended = True
                return Delivery.AFTER_RECORDING
            case "error":
                return self._fail(event.get("error"))
            case "ping":
                return Delivery.AT_ONCE
            case _:
                return Delivery.IN_ORDER

    def _start_message(self, message: Json) -> Delivery:
        if self._message and self._blocks:
            if message.get("id") != self._message.get("id"):
                raise ValueError("A second reply began inside the first.")
            return Delivery.IN_ORDER
        self._message = dict(message)
        for index, block in enumerate(message.get("content") or ()):
            self._start_block(index, block)
        return Delivery.AFTER_RECORDING if self._blocks else Delivery.IN_ORDER

    def _start_block(self, index: Any, start: Json) -> None:
        self._blocks.append(block := _StreamedBlock(index, start))
        self._has_call |= block.is_call
        match start:
            case {"type": "fallback", "to": {"model": model}} if self._message:
                self._message["model"] = model

    def _block_of(self, event: Json) -> _StreamedBlock:
        """Gateways reuse and omit indexes, so it is the latest block that fits."""
        index = event.get("index")
        return [each for each in self._blocks if index is None or each.index in (index, None)][-1]

    def _end_message(self, event: Json) -> None:
        message = event["delta"] | (self._message or {}) | without_none(event["delta"])
        latest = without_none(event.get("usage") or {})
        if not prompt_tokens(
            _sum_of([latest])
        ):  # some gateways end with 0 for what they sent first
            latest = without(latest, *(set(_COUNT_NAMES.values()) - {"output_tokens"}))
        usage = (message.get("usage") or {}) | latest
        self._message = message | without(without_none(event), "type", "delta") | {"usage": usage}
        if message.get("stop_reason") in ("tool_use", "end_turn"):
            for block in reversed(self._blocks):
                if block.fields.get("type") == "fallback":
                    break  # the calls before it are never run
                try:
                    block.parsed_input()
                except (ValueError, RecursionError):
                    self.error = CUT_OFF
