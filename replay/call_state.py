"""The part of a run's state that tracks its calls and questions."""

from dataclasses import dataclass, field
from typing import Any

from agent_journal.replay.calls import Attempt, Call, Question
from agent_journal.replay.conversation import Exchange
from agent_journal.replay.formats import requested_args
from agent_journal.replay.totals import Totals
from agent_journal.replay.waits import WAIT_KINDS, Waits
from agent_journal.schemas.events import ModelTurn, Owner, QuestionAsked, ToolIntent, ToolResult
from agent_journal.schemas.signals import Answer


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class CallState:
    """The base class of `RunState`, which passes it the events that concern a call."""

    owner: Owner | None = None
    start: str | None = None
    """The latest start of the program, if the run is behind the gateway."""
    last_exchange: Exchange | None = None
    totals: Totals = field(default_factory=Totals)
    calls_by_id: dict[str, Call] = field(default_factory=dict)
    open_calls: dict[str, Call] = field(default_factory=dict)
    """The calls that have no result."""
    keyed_calls: dict[str, Call] = field(default_factory=dict)
    """The calls that have asked for a business key."""
    open_questions: dict[int, Question] = field(default_factory=dict)
    waits: Waits = field(default_factory=Waits)

    _calls: list[Call] = field(default_factory=list)
    _closed_in_doubt: dict[str, Call] = field(default_factory=dict)
    _attempts: dict[int, tuple[Call, Attempt]] = field(default_factory=dict)
    _key_requests: dict[int, Call] = field(default_factory=dict)

    @property
    def calls(self) -> list[Call]:
        """Every call that was asked for, in that order."""
        return list(self._calls)

    def calls_from(self, index: int) -> list[Call]:
        """`calls[index:]`, without copying the rest."""
        return self._calls[index:]

    @property
    def doubts(self) -> list[Call]:
        """The calls whose outcome is unknown and must be resolved."""
        candidates = self._closed_in_doubt | self.open_calls
        return sorted((call for call in candidates.values() if call.unsettled), key=lambda c: c.seq)

    def attempt_at(self, intent_seq: int) -> tuple[Call, Attempt] | None:
        """The call and attempt that the intent at this seq began."""
        return self._attempts.get(intent_seq)

    def key_request_at(self, asked_seq: int) -> Call | None:
        """The call that asked for a business key at this seq."""
        return self._key_requests.get(asked_seq)

    def _add_requested(self, turn: ModelTurn) -> list[Call]:
        seq = turn.seq
        args = requested_args(turn)
        return [
            self._add(Call(f"{seq}.{index}", asked.tool, args[index], seq, asked.provider_id))
            for index, asked in enumerate(turn.calls)
        ]

    def _add(self, call: Call) -> Call:
        self.calls_by_id[call.id] = self.open_calls[call.id] = call
        self._calls.append(call)
        self.totals.tool_calls += 1
        return call

    def _call_named(self, name: str, tool: str, args: Any, seq: int) -> Call:
        """The open call of that name. A new name takes over the turn's call that it carries out."""
        call = self.calls_by_id.get(name) or self._requested_like(name, tool, args)
        if call is None:
            return self._add(Call(name, tool, args, seq))
        if call.id != name:
            del self.calls_by_id[call.id], self.open_calls[call.id]
            call.id = name
        call.args = args
        call.outcome = None
        self.calls_by_id[name] = self.open_calls[name] = call
        return call

    def _requested_like(self, name: str, tool: str, args: Any) -> Call | None:
        """The untouched call that the provider gave this id, or else the first with these args."""
        alike = None
        for call in self.last_exchange.untouched_calls if self.last_exchange else ():
            if call.tool != tool:
                continue
            if call.provider_id == name:
                return call
            if alike is None and call.args == args:
                alike = call
        return alike

    def _intend(self, intent: ToolIntent) -> None:
        call = self._call_named(intent.call, intent.tool, intent.args, intent.seq)
        request_seq = call.requests[-1].asked.seq if call.requests else None
        call.attempts.append(attempt := Attempt(intent, self.owner, request_seq))
        attempt.start = None if intent.compensates else self.start
        self._attempts[intent.seq] = (call, attempt)

    def _close(self, call: Call, result: ToolResult) -> None:
        call.outcome = result
        self.open_calls.pop(call.id, None)
        for attempt in call.attempts:
            if attempt.intent.attempt == result.attempt:
                attempt.result = result
        self._track_doubt(call)
        self._withdraw_questions(call.id)
        self._mark_undone(call)

    def _track_doubt(self, call: Call) -> None:
        if call.unsettled:
            self._closed_in_doubt[call.id] = call
        else:
            self._closed_in_doubt.pop(call.id, None)

    def _mark_undone(self, undo: Call) -> None:
        compensates = undo.attempts[-1].intent.compensates if undo.attempts else None
        if compensates and (undone := self.calls_by_id.get(compensates)) and undo.happened:
            undone.undone = True

    def _ask(self, asked: QuestionAsked) -> None:
        question = Question(asked)
        if asked.call is not None and asked.kind in ("approval", "effect"):
            call = self._call_named(asked.call, asked.tool or "", asked.args, asked.seq)
            self._withdraw_questions(call.id)
            if asked.kind == "approval":
                call.approval = question
            else:
                call.requests.append(question)
                self.keyed_calls[call.id] = self._key_requests[asked.seq] = call
        elif asked.kind == "outcome" and asked.call in self.calls_by_id:
            self._mark_in_doubt(self.calls_by_id[asked.call])
        elif asked.kind in WAIT_KINDS:
            self.waits.add(question)
        if question.answer is None:
            self.open_questions[asked.seq] = question

    def _mark_in_doubt(self, call: Call) -> None:
        if call.attempt is not None:
            call.attempt.doubted = True
            call.attempt.abandoned |= call.attempt.start is not None  # though its gateway lives
            self._track_doubt(call)

    def _withdraw_questions(self, call_id: str) -> None:
        for seq, question in list(self.open_questions.items()) if self.open_questions else ():
            if question.asked.call == call_id:
                self.waits.withdraw(self.open_questions.pop(seq))

    def _apply_answer(self, answer: Answer) -> None:
        if question := self.open_questions.pop(answer.asked_seq, None):
            question.answer = answer
        elif found := self._attempts.get(answer.asked_seq):
            call, attempt = found
            attempt.resolution = answer
            self._track_doubt(call)
            self._withdraw_questions(call.id)
            self._mark_undone(call)
            if attempt.intent.compensates and answer.decision == "not_done" and not call.happened:
                call.outcome, self.open_calls[call.id] = None, call  # a failed undo is tried again
