"""A run's state indexed by seq, so that showing any seq needs a look-up instead of a fold.

This module has no rules of its own. It records what each event changed in `RunState`.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from agent_journal.fleet.web.timeline import TimelineChart
from agent_journal.replay.calls import Call
from agent_journal.replay.conversation import Conversation, Exchange
from agent_journal.replay.formats import ANTHROPIC
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.replay.summary import HistoryNeeded
from agent_journal.replay.totals import Totals
from agent_journal.schemas.base import Record
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.events import (
    ContextStarted,
    Event,
    Heartbeat,
    MessageAdded,
    ModelTurn,
    Note,
    Owner,
    QuestionAsked,
    SignalApplied,
    ToolIntent,
    ToolResult,
)
from agent_journal.schemas.vocabulary import REARRANGED, CallStatus, Outcome, RunStatus

_TOTALS = attrgetter(*Totals.__slots__)
_COPIED_FIELDS = attrgetter(
    *("status", "reason", "outcome", "detail", "owner", "working_s", "marker", "progress"),
    *("lacks_cost", "context_tokens", "format", "context", "conversation.thinking_from"),
)


Item = MessageAdded | Exchange | ToolResult


@dataclass(frozen=True, slots=True, eq=False)
class ConversationNode:
    """A conversation as a linked list: its last item, and the conversation before that item.

    A recorded program can edit its history, so all versions are kept. They share common prefixes.
    """

    item: Item
    index: int
    before: "ConversationNode | None"


class StateSnapshot(NamedTuple):
    """A run's state after one event, without the lists that only grow."""

    status: RunStatus
    reason: str | None
    outcome: Outcome | None
    detail: str | None
    owner: Owner | None
    working_s: float
    marker: str | None
    progress: Any
    lacks_cost: bool
    context_tokens: int | None
    format: str
    context: ContextStarted | None
    thinking_from: int
    limits: tuple[tuple[str, float], ...]
    questions: tuple[QuestionAsked, ...]
    children: tuple[str, ...]
    totals: tuple[Any, ...]
    conversation: ConversationNode | None


class CallSnapshot(NamedTuple):
    """A call's state after one event."""

    id: str
    args: Any
    status: CallStatus
    outcome: ToolResult | None
    attempts: int
    undone: bool


@dataclass(slots=True, eq=False)
class CallVersions:
    call: Call
    seqs: list[int] = field(default_factory=list)
    versions: list[tuple[Any, ...]] = field(default_factory=list)

    def at(self, seq: int) -> CallSnapshot:
        return CallSnapshot(*self.versions[bisect_right(self.seqs, seq) - 1])


class History:
    """The index of one run. Call `feed` with each record of the run's topic, in order.

    It begins where `run` is: at the start, or at a checkpoint. In the second case, asking it about
    anything before the checkpoint raises `HistoryNeeded`.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.skipped = run.log.seq
        """How many of the run's events come before `events`."""
        self.is_partial = False
        """True if loading stopped before the end of the run."""
        self.events: list[Event] = []
        self.timeline = TimelineChart()
        self.calls_started: dict[int, list[CallVersions]] = {}
        """The calls that each event created."""
        self.entries: list[int] = []
        """The seqs of the events that are transcript entries. The others only update a call."""
        self._points: list[tuple[Any, ...]] = []
        self._children: tuple[str, ...] = ()
        self._conversation: Conversation | None = None
        self._nodes: list[ConversationNode] = []
        """One node for each item of the current conversation."""
        self._call_versions: dict[int, CallVersions] = {}

    @property
    def last_seq(self) -> int:
        return self.skipped + len(self.events)

    def feed(self, record: Record) -> None:
        if (event := self.run.feed(record)) is None:
            return
        state = self.run.state
        self.events.append(event)
        if len(self._children) != len(state.children):
            self._children = tuple(state.children)
        node = None if self.skipped else self._update_conversation(event, state)
        self._points.append(_point(state, self._children, node))
        for call in self._affected_calls(event, state):
            self._record_call(call, event.seq)
        if self._is_entry(event, state):
            self.entries.append(event.seq)
        self.timeline.add(event, state)

    def check_seq(self, seq: int | None) -> int:
        """Return `seq`, or the last seq if it is None. Raises if the run has no such event."""
        if seq is not None and not 1 <= seq <= self.last_seq:
            raise UsageError(
                f"Run {self.run.id} has no event {seq}: give a seq from 1 to {self.last_seq}."
            )
        return self.last_seq if seq is None else seq

    def event(self, seq: int) -> Event:
        return self.events[self._index_of(seq)]

    def point(self, seq: int) -> StateSnapshot:
        return StateSnapshot(*self._points[self._index_of(seq)])

    def request(self, seq: int, items_max: int) -> tuple[dict[str, Any], int]:
        """The model request after `seq`, cut to its last messages, and the number of items cut."""
        assert not self.skipped, "a checkpoint has no conversation"
        point = self.point(seq)
        node = point.conversation
        items: list[Item] = []
        while node and (len(items) < items_max or (items and not _starts_message(items[-1]))):
            items.append(node.item)
            node = node.before
        first = node.index + 1 if node else 0
        at_seq = (self._exchange_at(i, seq) if isinstance(i, Exchange) else i for i in items[::-1])
        window = Conversation(at_seq, point.thinking_from - first)
        state = RunState(self.run.id, format=point.format, context=point.context)
        state.conversation = window
        return state.request, first

    def _index_of(self, seq: int) -> int:
        if seq <= self.skipped:
            raise HistoryNeeded(self.run.id)
        return seq - self.skipped - 1

    def _update_conversation(self, event: Event, state: RunState) -> ConversationNode | None:
        """Record the changes that `event` made to the conversation, and return its last node."""
        nodes = self._nodes
        if state.conversation is not self._conversation:
            self._conversation = state.conversation
            nodes.clear()
        elif isinstance(event, Note) and event.name == REARRANGED and isinstance(event.data, int):
            del nodes[event.data :]
        for item in state.conversation.items[len(nodes) :]:
            nodes.append(ConversationNode(item, len(nodes), nodes[-1] if nodes else None))
        return nodes[-1] if nodes else None

    def _exchange_at(self, exchange: Exchange, seq: int) -> Exchange:
        calls = [
            Call(
                c.id,
                c.tool,
                c.args,
                c.seq,
                c.provider_id,
                outcome=self._call_versions[id(c)].at(seq).outcome,
            )
            for c in exchange.calls
        ]
        return Exchange(exchange.turn, calls)

    def _affected_calls(self, event: Event, state: RunState) -> Iterable[Call]:
        """The calls that the event may have changed."""
        named: Call | None = None
        others: Iterable[Call] = ()
        match event:
            case ModelTurn():
                places = (f"{event.seq}.{index}" for index in range(len(event.calls)))
                others = filter(None, map(state.calls_by_id.get, places))
            case ToolIntent() | ToolResult() | QuestionAsked():
                named = state.calls_by_id.get(event.call or "")
            case Heartbeat() | MessageAdded() | Note() | ContextStarted():
                pass
            case SignalApplied(answer=reply) if reply and (by := state.attempt_at(reply.asked_seq)):
                named = by[0]
            case _:
                others = state.open_calls.values()
        yield from state.open_calls.values() if event.seq == state.forked_at else ()
        yield from others
        if named is not None:
            yield named
            undoes = named.attempt and named.attempt.intent.compensates
            if undoes and undoes in state.calls_by_id:
                yield state.calls_by_id[undoes]

    def _record_call(self, call: Call, seq: int) -> None:
        if (versions := self._call_versions.get(id(call))) is None:
            versions = self._call_versions[id(call)] = CallVersions(call)
            if call.seq > self.skipped:
                self.calls_started.setdefault(seq, []).append(versions)
        versions.seqs.append(seq)
        versions.versions.append(
            (call.id, call.args, call.status, call.outcome, len(call.attempts), call.undone)
        )

    def _is_entry(self, event: Event, state: RunState) -> bool:
        match event:
            case Heartbeat():
                return False
            case ToolIntent() | QuestionAsked(kind="effect"):
                return event.seq in self.calls_started
            case ToolResult():
                return (event.call or "") not in state.calls_by_id
            case SignalApplied(answer=answer) if answer:
                return answer.decision != "granted"
            case _:
                return True


def _point(
    state: RunState, children: tuple[str, ...], node: ConversationNode | None
) -> tuple[Any, ...]:
    """A `StateSnapshot` as a plain tuple, which is much faster to create."""
    limits = tuple(state.limits.items())
    questions = tuple(each.asked for each in state.open_questions.values())
    return (*_COPIED_FIELDS(state), limits, questions, children, _TOTALS(state.totals), node)


def _starts_message(item: Item) -> bool:
    """Whether this item starts a new message, so that the conversation can be cut before it."""
    if isinstance(item, MessageAdded):
        return not item.joined
    alone = Conversation()
    alone.items = [Exchange(item.turn, []) if isinstance(item, Exchange) else item]
    alone.thinking_from = 1
    return bool(alone.messages(ANTHROPIC.name))
