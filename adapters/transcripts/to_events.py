"""Turning items into events, in the same way for every format.

History that was copied from another session becomes plain messages with the source `copy`. They
replay like the original, but no total, budget, detector or export counts a message as work.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from cachetools import LRUCache

from agent_journal.adapters.transcripts.copies import CountedTurn, RunIndex
from agent_journal.adapters.transcripts.formats import Parser
from agent_journal.adapters.transcripts.formats.fields import without
from agent_journal.adapters.transcripts.formats.parser import REMEMBERED_MAX
from agent_journal.adapters.transcripts.items import (
    CallItem,
    ContextItem,
    Item,
    MessageItem,
    NoteItem,
    ReplyItem,
    ResultItem,
    SubagentItem,
    UsageItem,
)
from agent_journal.adapters.transcripts.usage import UsageCounts
from agent_journal.producer.pricing import Prices
from agent_journal.replay.calls import OBSERVED
from agent_journal.replay.formats import Message, usage_of
from agent_journal.schemas.base import UNSTAMPED
from agent_journal.schemas.events import (
    ContextStarted,
    Event,
    MessageAdded,
    ModelTurn,
    Note,
    RequestedCall,
    ToolIntent,
    ToolResult,
    Usage,
)
from agent_journal.schemas.vocabulary import COPIED, IMPORT_SUBAGENT

# A turn is held back this long for its other parts. A part that comes later is a `joined` turn.
HELD_ITEMS_MAX = 1000
HELD_BYTES_MAX = 8 * 2**20


@dataclass(slots=True)
class _ReplyState:
    """What all the parts of one reply share."""

    is_copy: bool = False
    counted: UsageCounts | None = None
    """Its usage that is already counted, in this run or another."""


@dataclass(slots=True)
class _HeldTurn:
    reply: ReplyItem
    state: _ReplyState
    calls: "list[_HeldCall]" = field(default_factory=list)
    added_usage: UsageCounts | None = None
    """Usage that the transcript reports apart from the reply."""
    kept: bool = True
    seq: int = 0


@dataclass(slots=True)
class _HeldCall:
    item: CallItem
    state: _ReplyState
    thread: str | None
    id: str | None = None
    """Set when its turn is written. It stays None if the call only repeats another."""


class _Held(NamedTuple):
    item: Item | _HeldTurn | _HeldCall
    time: datetime
    is_marked_copy: bool
    bytes_before: int


@dataclass(eq=False, slots=True)
class _OpenCall:
    item: CallItem
    is_copy: bool
    intent: ToolIntent | None
    """None if another run counts the call."""
    intent_seq: int
    is_answered: bool = False
    result: Any = None


class _OpenCalls:
    """Pairs the results of one conversation with their calls, though ids repeat or are missing."""

    def __init__(self) -> None:
        self._latest_turn: list[_OpenCall] = []
        self._by_key: dict[str, list[_OpenCall]] = {}

    def begin_turn(self) -> None:
        self._latest_turn = []

    def add(self, call: _OpenCall) -> None:
        if key := call.item.key or call.item.id:
            # An id that a later turn uses again belongs to that turn from then on.
            same_turn = [each for each in self._by_key.get(key, ()) if each in self._latest_turn]
            self._by_key[key] = [*same_turn, call]
        self._latest_turn.append(call)

    def find(self, key: str | None, tool: Any = None) -> _OpenCall | None:
        """The call with this key, or else the first open call of the latest turn that can fit."""
        if key in self._by_key:
            return self._by_key[key][0]
        calls = [each for each in self._latest_turn if not each.is_answered]
        if key is not None:
            calls = [each for each in calls if not (each.item.key or each.item.id)]
        return min(calls, key=lambda each: each.item.tool != tool, default=None)

    def close(self, call: _OpenCall, result: Any) -> None:
        call.is_answered = True
        call.result = result
        if key := call.item.key or call.item.id:
            self._by_key[key].remove(call)
            if not self._by_key[key]:
                del self._by_key[key]

    def is_repeat(self, result: ResultItem) -> bool:
        """Whether a call of the latest turn already has this very result."""
        answered = (each for each in self._latest_turn if each.is_answered and result.key)
        return any((each.item.id, each.result) == (result.key, result.content) for each in answered)


class EventBuilder:
    """Holds items back until their turn is complete, then passes events to `emit`.

    `emit` returns the seq that the event gets.
    """

    def __init__(self, parser: Parser, prices: Prices, emit: Callable[[Event], int]) -> None:
        self.index: RunIndex | None = None
        """Set it to recognise the copies that the transcript does not mark."""
        self.origin: CountedTurn | None = None
        """The latest turn that was found in another run."""
        self._parser = parser
        self._format = parser.replay_format
        self._prices = prices
        self._emit = emit
        self._held: deque[_Held] = deque()
        self._bytes_read = 0
        self._held_turns: dict[str, _HeldTurn] = {}
        self._latest_turn: _HeldTurn | None = None
        self._latest_reply = ReplyItem(None)
        self._replies = LRUCache[str, _ReplyState](REMEMBERED_MAX)
        self._open_by_thread: dict[str | None, _OpenCalls] = {}
        self._follows_copied_result = False

    def add(self, item: Item, time: datetime) -> None:
        """Add an item of the record that the parser read last."""
        if isinstance(item, ReplyItem):
            self._add_reply(item, time)
        elif isinstance(item, UsageItem):
            if not self._parser.is_copy:
                self.add_usage(UsageCounts.of(usage_of(item.usage), item.cost_usd), time)
        elif not (self._parser.is_copy and isinstance(item, SubagentItem)):
            self._hold(item, time)

    def add_usage(self, counts: UsageCounts, time: datetime) -> None:
        """Add usage to the latest turn. If that is already written, it gets an event of its own."""
        if self._latest_turn is None:
            if not any(counts):
                return
            latest = self._latest_reply
            reply = ReplyItem(None, model=latest.model, is_in_total=latest.is_in_total)
            self._latest_turn = _HeldTurn(reply, _ReplyState(), kept=False)
            self._hold(self._latest_turn, time, is_marked_copy=False)
        turn = self._latest_turn
        turn.added_usage = counts.plus(turn.added_usage or UsageCounts())

    def end_record(self, size: int) -> None:
        self._bytes_read += size
        oldest = self._bytes_read - HELD_BYTES_MAX
        held = self._held
        while held and (len(held) > HELD_ITEMS_MAX or held[0].bytes_before < oldest):
            self._emit_next()

    def flush(self) -> None:
        while self._held:
            self._emit_next()

    def forget_calls(self) -> None:
        """What follows goes into another run, where results cannot refer to today's open calls."""
        self._open_by_thread.clear()

    def _hold(
        self, item: Item | _HeldTurn | _HeldCall, time: datetime, is_marked_copy: bool | None = None
    ) -> None:
        is_marked = self._parser.is_copy if is_marked_copy is None else is_marked_copy
        self._held.append(_Held(item, time, is_marked, self._bytes_read))

    def _add_reply(self, reply: ReplyItem, time: datetime) -> None:
        turn = self._held_turns.get(reply.key or "")
        if turn is None:
            turn = _HeldTurn(
                reply, self._replies.get(reply.key or "") or self._new_state(reply, time)
            )
            self._hold(turn, time)
            if reply.key:
                self._held_turns[reply.key] = turn
                self._replies[reply.key] = turn.state
        else:
            _merge(turn.reply, reply)
        self._latest_turn = None if self._parser.is_copy else turn
        self._latest_reply = reply if reply.model else self._latest_reply
        for item in reply.calls:
            turn.calls.append(_HeldCall(item, turn.state, reply.thread))
            self._hold(turn.calls[-1], time)

    def _new_state(self, reply: ReplyItem, time: datetime) -> _ReplyState:
        if self._parser.is_copy:
            return _ReplyState(is_copy=True)
        origin = self.index and self.index.find_turn(reply.content, reply.envelope, time)
        if origin is None:
            return _ReplyState()
        self.origin = origin
        return _ReplyState(is_copy=True, counted=origin.counts)

    def _emit_next(self) -> None:
        item, time, is_marked_copy, _ = self._held.popleft()
        match item:
            case _HeldTurn():
                self._emit_turn(item, time)
            case _HeldCall():
                self._emit_call(item, time, is_marked_copy)
            case ResultItem():
                self._emit_result(item, time, is_marked_copy)
            case MessageItem():
                self._follows_copied_result = False
                self._emit(_message_event(item, time, is_marked_copy))
            case ContextItem():
                self._emit(_context_event(item, self._format.name, time))
            case SubagentItem():
                call = self._open_calls(item.thread).find(item.key) if item.key else None
                about = [call.intent_seq] if call and call.intent else []
                names = [*item.names, item.path] if item.path else item.names
                self._emit(Note(name=IMPORT_SUBAGENT, data=names, about=about, time=time))
            case NoteItem():
                self._emit(Note(name=f"import.{item.name}", data=item.data, time=time))

    def _emit_turn(self, turn: _HeldTurn, time: datetime) -> None:
        reply = turn.reply
        if turn is self._latest_turn:
            self._latest_turn = None
        self._held_turns.pop(reply.key or "", None)
        calls = self._calls_made(turn)
        is_later_part = turn.state.counted is not None
        event = ModelTurn(
            time=time,
            model=reply.model,
            format=self._format.name,
            content=reply.content,
            calls=[RequestedCall(tool=each.item.tool, provider_id=each.item.id) for each in calls],
            stop_reason=reply.stop_reason,
            kept=turn.kept,
            joined=is_later_part or not reply.is_turn,
            envelope=reply.envelope,
            thread=reply.thread,
        )
        if turn.state.is_copy:
            turn.seq = self._emit_copied_turn(turn, event)
        else:
            usage, cost_usd = self._new_usage(turn, time)
            if is_later_part and not reply.content and not any(UsageCounts.of(usage, cost_usd)):
                return
            turn.seq = self._emit(event.model_copy(update={"usage": usage, "cost_usd": cost_usd}))
        if reply.content:
            self._open_calls(reply.thread).begin_turn()
        self._follows_copied_result = False
        for index, call in enumerate(calls):
            call.id = f"{turn.seq}.{index}"

    def _emit_copied_turn(self, turn: _HeldTurn, event: ModelTurn) -> int:
        seq = 0
        for message in self._format.reply_messages(event.content):
            seq = self._emit(_copied_message(message, event.time, event.thread))
        if (counted := turn.state.counted) is not None:
            # The other run's file may have been saved before this reply was complete.
            reply = turn.reply
            total = self._with_cost(usage_of(reply.usage), reply.cost_usd, reply, event.time)
            total = total.plus(self._added_usage(turn, event.time))
            excess = total.excess_over(counted)
            if excess.has_tokens:
                turn.state.counted = counted.plus(excess)
                usage = {"usage": excess.as_usage(), "cost_usd": excess.cost_usd}
                self._emit(
                    event.model_copy(update=usage | {"kept": False, "joined": False, "calls": []})
                )
        return seq

    def _new_usage(self, turn: _HeldTurn, time: datetime) -> tuple[Usage | None, float | None]:
        """The turn's usage and cost, less what its earlier parts have counted."""
        earlier = turn.state.counted
        usage = usage_of(turn.reply.usage)
        counts = self._with_cost(usage, turn.reply.cost_usd, turn.reply, time)
        counts = counts.minus(earlier or UsageCounts())
        turn.state.counted = counts.plus(earlier or UsageCounts())
        if earlier is None and turn.added_usage is None:
            return usage, counts.cost_usd
        counts = counts.plus(self._added_usage(turn, time))
        return counts.as_usage(turn.reply.usage), counts.cost_usd

    def _added_usage(self, turn: _HeldTurn, time: datetime) -> UsageCounts:
        counts = turn.added_usage or UsageCounts()
        return self._with_cost(counts.as_usage(), counts.cost_usd, turn.reply, time)

    def _with_cost(
        self, usage: Usage | None, stated_usd: float | None, reply: ReplyItem, time: datetime
    ) -> UsageCounts:
        """The counts of `usage`, with the stated cost or else the list price."""
        counts = UsageCounts.of(usage, stated_usd)
        is_correction = any(count < 0 for count in filter(None, counts))
        if stated_usd is not None or reply.is_in_total or not reply.model or is_correction:
            return counts
        # A gateway puts its own name first, as in `openrouter/openai/gpt-5`.
        model = reply.model.rpartition("/")[2]
        cost_usd = self._prices.cost_usd(model, usage, None if time == UNSTAMPED else time)
        return counts._replace(cost_usd=cost_usd)

    def _calls_made(self, turn: _HeldTurn) -> list[_HeldCall]:
        """The calls that the agent made.

        A gateway can repeat a call, and a reply can keep the calls of a model that then declined.
        Those count only if a result shows that they ran.
        """
        asked = self._format.calls(turn.reply.content)
        usable = self._format.usable_calls(turn.reply.content)
        declined = {call.id for call in asked} - {call.id for call in usable} - {None}
        distinct: list[_HeldCall] = []
        by_id: dict[str | None, list[CallItem]] = defaultdict(list)
        for call in turn.calls:
            repeats = by_id[call.item.id].count(call.item) if call.item.id else 0
            by_id[call.item.id].append(call.item)
            is_doubtful = repeats or call.item.id in declined
            if not is_doubtful or repeats < self._results_ahead(call.item.key or call.item.id):
                distinct.append(call)
        return distinct

    def _results_ahead(self, key: str | None) -> int:
        count = 0
        for item, *_ in self._held:
            if isinstance(item, _HeldTurn):
                break
            count += isinstance(item, ResultItem) and item.key == key
        return count

    def _emit_call(self, call: _HeldCall, time: datetime, is_marked_copy: bool) -> None:
        if call.id is None:
            return
        intent = ToolIntent(
            time=time,
            call=call.id,
            tool=call.item.tool,
            args=call.item.args,
            effect=OBSERVED,
            polls=call.item.tool in self._parser.polling_tools,
        )
        if is_marked_copy or (call.state.is_copy and self._is_counted_elsewhere(intent)):
            opened = _OpenCall(call.item, True, None, 0)
        else:
            opened = _OpenCall(call.item, call.state.is_copy, intent, self._emit(intent))
        self._open_calls(call.thread).add(opened)

    def _emit_result(self, item: ResultItem, time: datetime, is_marked_copy: bool) -> None:
        open_calls = self._open_calls(item.thread)
        call = open_calls.find(item.key, (item.envelope or {}).get("name"))
        if call:
            open_calls.close(call, item.content)
        elif open_calls.is_repeat(item):
            repeat = {"repeats_result_of": item.key}
            self._emit(Note(name="import.record", data=repeat, time=time))
            return
        intent = call and call.intent
        provider_id = call.item.id if call and not intent else item.key
        envelope = item.envelope
        if not intent and provider_id is not None:  # it replays without a call, so it names one
            envelope = self._format.result_address(provider_id) | (envelope or {})
        result = ToolResult(
            time=time,
            call=intent.call if intent else None,
            attempt=1 if intent else 0,
            tool=call.item.tool if call else None,
            status=item.status,
            source="recorded",
            value=item.content,
            blocks=True,
            envelope=envelope,
            duration_ms=item.duration_ms,
        )
        may_be_copy = call is None or call.is_copy
        is_copy = is_marked_copy or (may_be_copy and self._is_counted_elsewhere(result))
        if not is_copy:
            self._emit(result)
        if is_copy or (call and call.is_copy and intent):  # no turn would bring it into `messages`
            for message in self._format.result_messages([(provider_id, result)]):
                # In Anthropic's format, the results of one turn share a user message.
                joined = self._follows_copied_result and message["role"] == "user"
                self._emit(_copied_message(message, time, item.thread, joined))
            self._follows_copied_result = item.thread is None

    def _is_counted_elsewhere(self, step: ToolIntent | ToolResult) -> bool:
        return self.index is not None and self.index.is_counted_elsewhere(step)

    def _open_calls(self, thread: str | None) -> _OpenCalls:
        return self._open_by_thread.setdefault(thread, _OpenCalls())


def _merge(whole: ReplyItem, part: ReplyItem) -> None:
    whole.content = _concatenated(whole.content, part.content)
    whole.stop_reason = part.stop_reason or whole.stop_reason
    whole.usage = whole.usage if part.usage is None else part.usage
    whole.cost_usd = whole.cost_usd if part.cost_usd is None else part.cost_usd


def _concatenated(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    match first, second:
        case dict(), dict():
            both = {key: _concatenated(first.get(key), second.get(key)) for key in first | second}
            return both | ({"role": first["role"]} if "role" in first else {})
        case list(), list():
            return first + second
        case str(), str():
            return f"{first}\n{second}"
    return [first, second]


def _message_event(item: MessageItem, time: datetime, is_copy: bool) -> MessageAdded:
    return MessageAdded(
        time=time,
        role=item.role,
        content=item.content,
        source=COPIED if is_copy else item.source,
        joined=item.joined,
        envelope=item.envelope,
        thread=item.thread,
    )


def _copied_message(
    message: Message, time: datetime, thread: str | None, joined: bool = False
) -> MessageAdded:
    return MessageAdded(
        time=time,
        role=str(message.get("role")),
        content=message.get("content"),
        source=COPIED,
        joined=joined,
        envelope=without(message, ("role", "content")),
        thread=thread,
    )


def _context_event(item: ContextItem, format: str, time: datetime) -> ContextStarted:
    return ContextStarted(
        time=time,
        reason=item.reason,
        format=format,
        system=item.system,
        tools=item.tools,
        params=item.params,
    )
