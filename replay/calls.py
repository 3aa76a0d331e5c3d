"""Tool calls and their attempts, as the log records them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, cast

from agent_journal.schemas.events import Owner, QuestionAsked, ToolIntent, ToolResult
from agent_journal.schemas.signals import Answer
from agent_journal.schemas.vocabulary import AnswerDecision, CallStatus

# Effects that are safe to repeat after a crash. Any other value is treated as at_most_once.
REPEATABLE = frozenset({"read", "idempotent", "local"})
# Effects that change nothing outside the process that runs the tool.
HARMLESS = frozenset({"read", "local"})
OBSERVED = "observed"
UNDO_PREFIX = "undo:"
# How the result of a call that has timed out begins.
TIMED_OUT = "Timed out after"
APPROVED = ("approve", "amend")


@dataclass(slots=True)
class Question:
    """A question, and its answer once the owner has applied one."""

    asked: QuestionAsked
    answer: Answer | None = None

    @property
    def decision(self) -> AnswerDecision | None:
        return cast(AnswerDecision, self.answer.decision) if self.answer else None

    @property
    def is_granted(self) -> bool:
        """Whether it asked for approval, and its answer lets the call run."""
        return self.decision in APPROVED


@dataclass(slots=True)
class Attempt:
    """One attempt to run a call: its intent, and what is known of its outcome."""

    intent: ToolIntent
    owner: Owner | None
    """Who ran it; None if that was in the run that this one was forked from."""
    request_seq: int | None = None
    """The request for a business key under whose grant it ran."""
    abandoned: bool = False
    """Its owner lost the run before recording a result."""
    doubted: bool = False
    """Someone must say whether it happened, even if its kind of effect would not need that."""
    result: ToolResult | None = None
    resolution: Answer | None = None
    start: str | None = None
    """The start of a program behind the gateway that was given it; None if the owner ran it."""
    retry_at: datetime | None = None
    """It failed, and the next attempt is due at this time."""

    @property
    def has_returned(self) -> bool:
        """Whether its tool is known to have returned or raised, so that it can do no more."""
        if self.resolution is not None and self.resolution.decision == "late":
            return True
        if self.result is None or self.result.duration_ms is None:
            return False
        if (timeout_ms := self.intent.timeout_ms) is None:
            return True
        # A clock step, or a suspended machine, times a call out before its duration shows that.
        if isinstance(self.result.value, str) and self.result.value.startswith(TIMED_OUT):
            return False
        # The limit is rounded up, so a tool that reached it can show up to 1 ms less.
        return self.result.duration_ms < timeout_ms - 1


@dataclass(slots=True)
class Call:
    """One call of a tool.

    `id` is the name that the program gave it, or else `<turn's seq>.<index>`. Read `tool`, `args`,
    `status` and `result`. Members that docs/python.md does not list are internal.
    """

    id: str
    tool: str
    args: Any
    seq: int
    provider_id: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    approval: Question | None = None
    requests: list[Question] = field(default_factory=list)
    """Its requests for a business key, oldest first."""
    outcome: ToolResult | None = None
    undone: bool = False

    @property
    def attempt(self) -> Attempt | None:
        """The latest attempt."""
        return self.attempts[-1] if self.attempts else None

    @property
    def result(self) -> Any:
        return self.outcome.value if self.outcome else None

    @property
    def is_untouched(self) -> bool:
        """Whether a model has requested it, and nothing has been done about it yet."""
        return not (self.attempts or self.approval or self.requests or self.outcome)

    @property
    def correction(self) -> Answer | None:
        """The approval that changed its arguments, if there is one. Its `value` has them."""
        answer = self.approval and self.approval.answer
        return answer if answer and answer.decision == "amend" else None

    @property
    def asked_args(self) -> Any:
        """The arguments that the model or the program gave, before any correction."""
        return self.approval.asked.args if self.approval and self.correction else self.args

    @property
    def status(self) -> CallStatus:
        """pending, awaiting_approval, running, in_doubt, or its result's status."""
        if self.outcome:
            return cast(CallStatus, self.outcome.status)
        attempt = self.attempt
        if attempt and not attempt.result and not attempt.resolution:
            if not attempt.abandoned:
                return "running"
            if not _can_be_forgotten(attempt):
                return "in_doubt"
        return "awaiting_approval" if self.approval and not self.approval.answer else "pending"

    @property
    def unsettled(self) -> bool:
        """Whether its outcome is unknown, and blocks the run or its business key until resolved."""
        attempt = self.attempt
        if attempt is None or (attempt.resolution and not attempt.resolution.is_inconclusive):
            return False
        if self.outcome is None:
            return self.status == "in_doubt"
        if attempt.result and attempt.intent.compensates:
            return attempt.result.status == "error"
        if self.happened is not None:
            return False
        holds_key = attempt.intent.business_key is not None
        if attempt.result is None:  # the call was closed with no result from this attempt
            given_up = self.outcome.happened is None and self.is_effect
            return given_up or (holds_key and attempt.owner is not None)
        return holds_key or attempt.doubted

    @property
    def may_have_happened(self) -> bool:
        """Whether it is an effect, or holds a business key, and its outcome is unknown."""
        holds_key = self.attempt is not None and self.attempt.intent.business_key is not None
        return (self.is_effect or holds_key) and self.happened is None

    @property
    def happened(self) -> bool | None:
        """Whether the call had its effect in this run. None means unknown."""
        if self.attempts and (result := self.attempts[-1].result) and result.happened:
            return True
        applied = {each.intent.seq: each.resolution for each in self.attempts if each.resolution}
        return any_happened(self.attempts, applied)

    @property
    def effect_result(self) -> Any:
        """The result of its effect: the tool's, or the one given to `resolve`."""
        answer = self.attempt.resolution if self.attempt else None
        if answer is not None and not (self.outcome and self.outcome.happened):
            return answer.value
        return self.result

    @property
    def is_effect(self) -> bool:
        """Whether it was attempted under a policy, and can change the world."""
        return self.attempt is not None and self.attempt.intent.effect not in (*HARMLESS, OBSERVED)


def any_happened(attempts: list[Attempt], answers: Mapping[int, Answer]) -> bool | None:
    """Whether one of these attempts had its effect, given the answers by intent's seq."""
    verdicts = [happened(each, answers.get(each.intent.seq)) for each in attempts]
    if True in verdicts:
        return True
    # The attempts share one idempotency key, so an answer about the last covers them all.
    last = answers.get(attempts[-1].intent.seq) if attempts else None
    if last is not None and last.decision == "done":
        return True
    return None if None in verdicts and not (last and last.decision == "not_done") else False


def happened(attempt: Attempt, answer: Answer | None) -> bool | None:
    """Whether an attempt had its effect, given the answer (if any) that names its intent."""
    if attempt.result and attempt.result.happened is not None:
        return attempt.result.happened
    if answer is None:
        return None
    return {"done": True, "not_done": False, "late": answer.happened}.get(answer.decision)


def _can_be_forgotten(attempt: Attempt) -> bool:
    if attempt.doubted:
        return False
    effect = attempt.intent.effect
    # A fork has other idempotency keys, so it cannot safely repeat its parent's open call.
    return effect in (*HARMLESS, OBSERVED) or (effect in REPEATABLE and attempt.owner is not None)
