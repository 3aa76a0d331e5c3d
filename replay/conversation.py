"""A run's conversation: the messages that the model is sent next."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from agent_journal.replay.calls import Call
from agent_journal.replay.formats import (
    Message,
    format_named,
    seen_by_model,
    stop_kind,
    usable_content,
    with_text_first,
)
from agent_journal.schemas.events import MessageAdded, ModelTurn, ToolResult
from agent_journal.schemas.values import as_text


def correction_notice(call: Call) -> str | None:
    """What the model must be told with a call's result, if a person changed the arguments."""
    if (answer := call.correction) is None:
        return None
    why = f" ({answer.comment})" if answer.comment else ""
    return (
        f"{answer.sender} approved this call with changed arguments{why}: "
        f"{as_text(answer.value)}. The result is for those arguments:"
    )


def _with_notice(call: Call, result: ToolResult) -> ToolResult:
    if (notice := correction_notice(call)) is None:
        return result
    return result.model_copy(update={"content": with_text_first(notice, seen_by_model(result))})


@dataclass
class Exchange:
    """A turn and the calls that it asked for."""

    turn: ModelTurn
    calls: list[Call]

    @property
    def untouched_calls(self) -> list[Call]:
        return [call for call in self.calls if call.is_untouched]

    def messages(
        self, keep_thinking: bool = True, abandoned: Set[str] = frozenset()
    ) -> list[Message]:
        """The reply, less the `abandoned` server calls, then the results that it has so far."""
        format = format_named(self.turn.format)
        content, ids = self._sendable
        if abandoned:
            content = format.without_server_calls(content, set(abandoned))
        pairs = zip(ids, self.calls, strict=True)
        results = [
            (call_id, _with_notice(call, call.outcome)) for call_id, call in pairs if call.outcome
        ]
        reply = format.reply_messages(content, keep_thinking)
        return reply + format.result_messages(results, content)

    @cached_property
    def _sendable(self) -> tuple[Any, list[Any]]:
        """The content and its calls' ids. An id that is missing, or is used twice, is replaced."""
        format = format_named(self.turn.format)
        content = usable_content(self.turn)
        ids = [call.provider_id for call in self.calls]
        if (all(ids) and len(set(ids)) == len(ids)) or len(format.calls(content)) != len(ids):
            return content, ids
        unique = [
            each if each and each not in ids[:index] else f"call_{self.turn.seq}_{index}"
            for index, each in enumerate(ids)
        ]
        return format.with_call_ids(content, unique), unique


Item = MessageAdded | Exchange | ToolResult


class Conversation:
    """Messages and turns, in order. It is append-only, as signed thinking and prompt caches need.

    Results always come directly after their turn, in the order of its calls, even if other
    messages were recorded in between.
    """

    def __init__(self, items: Iterable[Item] = (), thinking_from: int = 0) -> None:
        self.items: list[Item] = []
        self.thinking_from = thinking_from
        """Items before this index are sent without their thinking blocks."""
        self.open_server_calls: set[str] = set()
        """The calls of the provider's own tools that a later reply will bring results for."""
        self.held: list[MessageAdded] = []
        """Messages that wait for those results, since the provider refuses any before them."""
        self._abandoned: set[str] = set()
        """Server calls that had no result when the model stopped. They are not sent back."""
        for item in items:
            self.add(item)

    def add(self, item: Item) -> None:
        if self.open_server_calls and isinstance(item, MessageAdded):
            if item.source != "user":
                self.held.append(item)
                return
            self.open_server_calls = set()  # a recorded program has moved on
        self.items.append(item)
        if isinstance(item, Exchange):
            self._follow_server_calls(item.turn)
        if self.held and not self.open_server_calls:
            self.items += [each.model_copy(update={"joined": False}) for each in self.held]
            self.held = []

    def _follow_server_calls(self, turn: ModelTurn) -> None:
        begun, ended = format_named(turn.format).server_calls(turn.content)
        self.open_server_calls = (self.open_server_calls | begun) - ended
        self._abandoned -= ended
        if not self.open_server_calls:
            return
        kept, _ = format_named(turn.format).server_calls(usable_content(turn))
        self.open_server_calls -= begun - kept
        if stop_kind(turn) not in ("tool_calls", "unfinished"):
            if turn.stop_reason:  # without one, a transcript's next record continues the reply
                self._abandoned |= self.open_server_calls
            self.open_server_calls = set()

    def carried_params(self, params: dict[str, Any], at: datetime | None) -> dict[str, Any]:
        """What a request at the time `at` must repeat from the latest reply that has any."""
        turns = (item.turn for item in reversed(self.items) if isinstance(item, Exchange))
        found = (format_named(t.format).carried_params(params, t.envelope, at) for t in turns)
        return next((each for each in found if each is not None), {})

    def messages(self, format_name: str) -> list[Message]:
        format = format_named(format_name)
        messages: list[Message] = []
        for index, item in enumerate(self.items):
            match item:
                case Exchange():
                    messages += item.messages(index >= self.thinking_from, self._abandoned)
                case ToolResult():
                    messages += format.result_messages([(None, item)])
                case MessageAdded(joined=True) if messages:
                    messages[-1:] = format.extend_message(messages[-1], item.content)
                case MessageAdded():
                    message = {"role": item.role, "content": item.content}
                    messages.append(message | (item.envelope or {}))
        return messages
