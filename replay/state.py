"""A run's state: a fold of its events alone. Replay to any seq is this fold, stopped early."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from typing import Any, cast

from agent_journal.replay.call_state import CallState
from agent_journal.replay.conversation import Conversation, Exchange
from agent_journal.replay.formats import (
    ANTHROPIC,
    Message,
    format_named,
    is_uncounted,
    reply_text,
    usage_of,
)
from agent_journal.replay.log import Damage
from agent_journal.replay.totals import (
    UncountedReply,
    is_from_totals,
    is_unpriced,
    prices_earlier_turns,
    prompt_tokens,
)
from agent_journal.replay.waits import earliest_expiry
from agent_journal.schemas.base import RUN_ID
from agent_journal.schemas.events import (
    ContextStarted,
    Event,
    Heartbeat,
    MessageAdded,
    ModelTurn,
    Note,
    Owner,
    Parent,
    QuestionAsked,
    RunClaimed,
    RunFinished,
    RunReleased,
    RunStarted,
    SignalApplied,
    ToolIntent,
    ToolResult,
    UnknownEvent,
)
from agent_journal.schemas.signals import Alarm, Command, origin_of
from agent_journal.schemas.vocabulary import (
    CALL_RETRY,
    CHILD_STARTED,
    CHILD_UNCOUNTED,
    ERRORS_UNKNOWN,
    FORK_MADE,
    GATEWAY_START,
    IMPORT_SOURCE,
    REARRANGED,
    STEP_RECORDED,
    CommandAction,
    Outcome,
    PauseReason,
    QuestionKind,
    RunStatus,
)

_NEEDS_A_WORKER = ("queued", "shutdown")
_ANSWERED_BY: dict[CommandAction, tuple[QuestionKind, ...]] = {
    "message": ("input", "stuck", "check_in"),
    "resume": ("stuck", "check_in"),
    "reset": ("stuck",),
    "budget": ("budget",),
}


def kinds_answered_by(command: Command) -> tuple[QuestionKind, ...]:
    """The kinds of question that a command answers."""
    return _ANSWERED_BY.get(cast(CommandAction, command.action), ())


def stop_after(stop: Command | None, command: Command) -> Command | None:
    """The stop in force after `command`. A pause can be cancelled; an abort cannot."""
    if command.action in ("abort", "undo"):
        return command
    if stop is not None and stop.action != "pause":
        return stop
    return {"pause": command, "resume": None}.get(command.action, stop)


def pause_reason(state: "RunState", default: PauseReason) -> PauseReason:
    """Why an unfinished run is paused, or `default` if it is not."""
    return cast(PauseReason, state.reason or default)


def child_started_by(note: Note) -> str | None:
    """The id of the child run that a note announces."""
    if note.reserved_name != CHILD_STARTED or not isinstance(note.data, str):
        return None
    return note.data if RUN_ID.fullmatch(note.data) else None


@dataclass(eq=False, repr=False, slots=True)
class RunState(CallState):
    """A run as it was after the event `seq`: its status, conversation, calls and totals.

    Treat it as read-only. docs/python.md lists its public members. The others serve the fold and
    the run's owner, and may change.
    """

    run_id: str
    seq: int = 0
    updated_at: datetime | None = None
    status: RunStatus = "queued"
    reason: str | None = None
    """Why it is paused, or why it finished as it did."""
    detail: str | None = None
    outcome: Outcome | None = None
    result: Any = None
    completed: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)

    goal: str = ""
    agent: str = ""
    agent_version: str | None = None
    """The version that started it."""
    input: Any = None
    labels: dict[str, str] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    parent: Parent | None = None
    children: list[str] = field(default_factory=list)
    format: str = ANTHROPIC.name

    alarms: list[Alarm] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    marker: str | None = None
    progress: Any = None
    damage: list[Damage] = field(default_factory=list)

    # The fields from here on are internal.

    started: RunStarted | None = None
    claimed_version: str | None = None
    """The version of the latest owner that has one."""
    working_version: str | None = None
    """The version that made its latest call, or else the first that owned it."""
    first_limits: dict[str, float] = field(default_factory=dict)
    budget_commands: list[Command] = field(default_factory=list)
    """What has changed `first_limits` into `limits`, for checking signatures."""
    half_forked: bool = False
    """Whether it is a fork that is not fully copied. If the copy was killed, it cannot run."""
    uses_recording: bool = False
    """It was forked with `recorded=True`. A fork of such a fork must say so again."""
    is_imported: bool = False
    """It comes from a transcript, so its owner is only the process that imported it."""
    working_s: float = 0.0
    """Time with an owner, up to each owner's last event."""

    context: ContextStarted | None = None
    conversation: Conversation = field(default_factory=Conversation)
    named_turns: dict[str, ModelTurn] = field(default_factory=dict)
    step_values: dict[str, Any] = field(default_factory=dict)
    excused_seqs: set[int] = field(default_factory=set)
    """The calls that changed code need not replay, because an operator has said so."""
    discarded_turns: int = 0
    uncounted: UncountedReply | None = None
    """A reply of this run, or of a child, that has no cost. An operator's command clears it."""
    lacks_cost: bool = False
    """Whether its total cost leaves out a turn whose cost is not known."""
    context_tokens: int | None = None
    """The size of the conversation's last request, if that is known."""

    stop: Command | None = None
    """The pause or abort that is in force."""
    hold_ms: int = 0
    """How long workers leave it to the service that drives it, after a message or an answer."""
    activity: str | None = None
    unknown_events: list[UnknownEvent] = field(default_factory=list)

    _items: dict[int, MessageAdded | Exchange] = field(default_factory=dict)
    _last_turn_lacks_usage: bool = False

    def __repr__(self) -> str:
        ending = self.outcome or self.reason
        return f"<run {self.run_id} at {self.seq}: {self.status}{f', {ending}' if ending else ''}>"

    @property
    def messages(self) -> list[Message]:
        """The conversation as the model would get it next."""
        return self.conversation.messages(self.format)

    @property
    def request(self) -> dict[str, Any]:
        """The body of the model's next request."""
        context = self.context or ContextStarted(reason="first", format=self.format)
        params = context.params or {}
        params = params | self.conversation.carried_params(params, self.updated_at)
        return format_named(self.format).request(
            context.system, context.tools, params, self.messages
        )

    @property
    def reply(self) -> str | None:
        """The text of the model's last reply."""
        return self.last_exchange and reply_text(self.last_exchange.turn)

    @property
    def wakes_at(self) -> datetime | None:
        """When its next sleep, timeout or approval ends, if nothing else happens first."""
        return earliest_expiry(each.asked for each in list(self.open_questions.values()))

    @property
    def forked_at(self) -> int:
        """Events up to this seq are copies of another run's; 0 if none are."""
        return self.parent.seq if self.parent and self.parent.relation == "fork" else 0

    def items_after(self, seq: int) -> list[MessageAdded | Exchange]:
        """The messages and turns since that event, of every thread and context."""
        seqs = takewhile(lambda each: each > seq, reversed(self._items))
        return [self._items[each] for each in seqs][::-1]

    def apply(self, event: Event) -> None:
        """Apply the next valid event."""
        kind = type(event)
        seq = event.seq
        time = event.time
        if self.owner and self.updated_at and time > self.updated_at and kind is not RunClaimed:
            self.working_s += (time - self.updated_at).total_seconds()
        self.seq = seq
        self.updated_at = time
        _HANDLERS[kind](self, event)
        if self.half_forked:
            if seq == self.forked_at:
                self._leave_parent()
            elif seq > self.forked_at and kind is RunReleased:
                self.half_forked = False

    def _start(self, event: RunStarted) -> None:
        self.started = event
        self.goal = event.goal
        self.parent = event.parent
        self.agent = event.agent
        self.agent_version = self.claimed_version = self.working_version = event.agent_version
        self.input = event.input
        self.labels = dict(event.labels)
        self.limits = dict(event.limits)
        self.first_limits = dict(event.limits)
        self.half_forked = self.forked_at > 0
        self._set_owner(event.owner, "running")

    def _claim(self, event: RunClaimed) -> None:
        self.claimed_version = event.agent_version or self.claimed_version
        self.working_version = self.working_version or self.claimed_version
        self._set_owner(event.owner, "running")

    def _release(self, event: RunReleased) -> None:
        self.hold_ms = max(self.hold_ms, event.hold_ms or 0)
        if event.reason in _NEEDS_A_WORKER:
            self._set_owner(None, "queued", detail=event.detail)
        else:
            self._set_owner(None, "paused", event.reason, event.detail)

    def _set_owner(
        self,
        owner: Owner | None,
        status: RunStatus,
        reason: str | None = None,
        detail: str | None = None,
    ) -> None:
        self.owner = owner
        self.status = status
        self.reason = reason
        self.detail = detail
        self.activity = None
        for call in self.open_calls.values():
            if call.attempt and not call.attempt.result:
                call.attempt.abandoned = True

    def _finish(self, event: RunFinished) -> None:
        self._set_owner(None, "finished", event.reason)
        self.outcome = cast(Outcome, event.outcome)
        self.result = event.result
        self.completed = event.completed
        self.next_steps = event.next_steps
        self.open_questions.clear()
        for call in self.open_calls.values():
            if call.may_have_happened:  # no further attempt will resolve it
                self._mark_in_doubt(call)

    def _leave_parent(self) -> None:
        """A fork inherits no approval, grant, stop or cost. Open calls are now in doubt."""
        for question in self.open_questions.values():
            self.waits.withdraw(question)
        self.claimed_version = self.agent_version
        self.hold_ms = 0
        self.open_questions.clear()
        self.keyed_calls = {}  # a summary's cannot be cleared
        self._key_requests = {}
        self.children.clear()
        self.start = None
        self.stop = None
        self.first_limits = dict(self.limits)
        self.budget_commands.clear()
        self.working_s = 0.0
        self.totals.cost_usd = None
        self.uncounted = None
        for call in self.open_calls.values():
            call.approval = None
            call.requests = []
            if call.attempt and not call.attempt.result:
                call.attempt.abandoned = True
                call.attempt.owner = None

    def _apply_heartbeat(self, beat: Heartbeat) -> None:
        if beat.progress is not None or beat.marker != self.marker:
            self.progress = beat.progress
        self.marker = beat.marker
        self.activity = beat.activity

    def _add_message(self, message: MessageAdded) -> None:
        self._items[message.seq] = message
        if message.thread is None:
            self.conversation.add(message)

    def _start_context(self, event: ContextStarted) -> None:
        self.context = event
        self.format = event.format
        if event.reason != "changed":
            self.conversation = Conversation()
            self.last_exchange = None
        elif event.drops_thinking:
            self.conversation.thinking_from = len(self.conversation.items)

    def _apply_turn(self, turn: ModelTurn) -> None:
        self.totals.add_turn(turn)
        if is_unpriced(turn):
            self.lacks_cost |= turn.seq > self.forked_at
        elif prices_earlier_turns(turn, self.totals):
            self.lacks_cost = False
        if not turn.kept:
            self.discarded_turns += 1
            return
        if is_uncounted(turn):
            self._add_uncounted(UncountedReply(turn.model, turn.usage))
        if turn.name is not None:
            self.named_turns[turn.name] = turn
        self._items[turn.seq] = exchange = Exchange(turn, self._add_requested(turn))
        if turn.thread is None:
            self.format = turn.format
            self.last_exchange = exchange
            self.conversation.add(exchange)
            self._measure_context(turn)

    def _measure_context(self, turn: ModelTurn) -> None:
        tokens = prompt_tokens(turn.usage) if turn.usage else None
        includes_earlier_turns = self._last_turn_lacks_usage and is_from_totals(turn)
        self.context_tokens = None if includes_earlier_turns else tokens
        self._last_turn_lacks_usage = tokens is None

    def _add_uncounted(self, reply: UncountedReply) -> None:
        if self.uncounted is None or self.uncounted.has_tokens:
            self.uncounted = reply

    def _apply_intent(self, intent: ToolIntent) -> None:
        self.working_version = self.claimed_version
        self._intend(intent)

    def _apply_result(self, result: ToolResult) -> None:
        self.totals.add_result(result)
        if call := self.calls_by_id.get(result.call or ""):
            self._close(call, result)
        else:
            self.conversation.add(result)

    def _apply_signal(self, event: SignalApplied) -> None:
        if event.answer:
            self._apply_answer(event.answer)
        elif event.command:
            self._apply_command(event.command, event)
        elif event.alarm:
            self.alarms.append(event.alarm)

    def _apply_command(self, command: Command, event: Event) -> None:
        self.stop = stop_after(self.stop, command)
        if command.action in ("resume", "budget") and origin_of(command) == "person":
            self.uncounted = None
        if command.action in ("event", "message") and self._deliver(command):
            return
        match command.action:
            case "accept":
                self.excused_seqs.update(command.value)
            case "budget":
                self.limits |= command.limits
                self.budget_commands.append(command)
            case "message":
                self._add_message(
                    MessageAdded(
                        seq=event.seq, role="user", content=command.value, source="operator"
                    )
                )
        for seq, question in list(self.open_questions.items()):
            if question.asked.kind in kinds_answered_by(command):
                del self.open_questions[seq]

    def _deliver(self, command: Command) -> bool:
        """Returns whether the event or message has ended a wait."""
        if question := self.waits.deliver(command, self.open_questions.values()):
            del self.open_questions[question.asked.seq]
        return question is not None

    def _note(self, note: Note) -> None:
        self.notes.append(note)
        name = note.reserved_name
        if child := child_started_by(note):
            self.children.append(child)
        elif name == STEP_RECORDED:
            self.step_values[note.data["name"]] = note.data["value"]
        elif name == CALL_RETRY and (found := self.attempt_at(note.about[0])):
            found[1].retry_at = note.data["retry_at"]
        elif name == FORK_MADE and note.seq > self.forked_at and self.half_forked:
            self.uses_recording = note.data == {"recorded": True}
        elif name == IMPORT_SOURCE:
            self.is_imported = True
        elif name == GATEWAY_START:
            self.start = str(note.data)
        elif name == CHILD_UNCOUNTED:
            self._add_uncounted(UncountedReply(note.data["model"], usage_of(note.data["usage"])))
        elif name == ERRORS_UNKNOWN and not self.totals.tool_results:
            self.totals.tool_errors = None
        elif name == REARRANGED and isinstance(note.data, int):
            items = self.conversation.items
            items[note.data :] = [self._items[seq] for seq in note.about if seq in self._items]
            self.last_exchange = next((i for i in reversed(items) if isinstance(i, Exchange)), None)


_HANDLERS: dict[type[Event], Callable[[RunState, Any], None]] = {
    RunStarted: RunState._start,
    RunClaimed: RunState._claim,
    RunReleased: RunState._release,
    RunFinished: RunState._finish,
    Heartbeat: RunState._apply_heartbeat,
    ContextStarted: RunState._start_context,
    MessageAdded: RunState._add_message,
    ModelTurn: RunState._apply_turn,
    ToolIntent: RunState._apply_intent,
    ToolResult: RunState._apply_result,
    QuestionAsked: RunState._ask,
    SignalApplied: RunState._apply_signal,
    Note: RunState._note,
    UnknownEvent: lambda state, event: state.unknown_events.append(event),
}
