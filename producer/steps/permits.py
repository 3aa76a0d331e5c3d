"""One attempt at a call: writing its intent, and then recording how it ended."""

import random
import time
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from agent_journal.producer.content import Content, blocks_of
from agent_journal.producer.ownership.session import Session
from agent_journal.producer.services import Services
from agent_journal.producer.steps.requests import CallRequest
from agent_journal.producer.tools.results import NotDone, Shown, ShownError
from agent_journal.replay import decisions
from agent_journal.replay.business_keys import entries_of
from agent_journal.replay.calls import OBSERVED, REPEATABLE, TIMED_OUT, Call
from agent_journal.schemas import values
from agent_journal.schemas.codec import encode
from agent_journal.schemas.errors import Fenced, JournalError, NotStorable, describe
from agent_journal.schemas.events import Note, ToolIntent, ToolResult
from agent_journal.schemas.signals import Answer
from agent_journal.schemas.vocabulary import CALL_RETRY, IntentEffect, ResultStatus
from agent_journal.store import signals

STOPPED = "Not run: the run was stopped."
RETRY_FIRST_S = 0.5
RETRY_S_MAX = 30.0

running_attempts: set[tuple[str, int]] = set()
"""The idempotency key and number of each attempt whose tool may be running in this process."""


class Permit:
    """Permission to run a tool once: its intent is in the log, and this worker owns the run.

    End it with `complete`, `fail`, `withdraw` or `abandon`. If the run has passed to another owner
    or `time_out` was called, the outcome is sent as a late result.
    """

    def __init__(
        self,
        session: Session,
        request: CallRequest,
        intent: ToolIntent,
        secrets: dict[str, str],
        began: tuple[float, float],
    ) -> None:
        self.intent = intent
        self.secrets = secrets
        self._session = session
        self._request = request
        self._began = began
        self.has_timed_out = False
        self.has_ended = False
        self._is_retried = False
        if intent.effect != OBSERVED:
            running_attempts.add((intent.idempotency_key, intent.attempt))

    @property
    def is_repeatable(self) -> bool:
        return self.intent.effect in REPEATABLE

    @property
    def is_unwanted(self) -> bool:
        """Whether a tool that can be cancelled should be: nobody needs to know how it ends."""
        return self.has_timed_out or (self.is_repeatable and self._session.is_closed)

    @property
    def time_left_s(self) -> float | None:
        """Until the tool's timeout; None if it has none."""
        timeout_s = self._request.policy.timeout
        if timeout_s is None:
            return None
        # Both clocks: the monotonic one stands still while the machine sleeps.
        return timeout_s - max(time.monotonic() - self._began[0], time.time() - self._began[1])

    def complete(self, value: Any) -> None:
        """The tool returned `value`."""
        self._end(self._result("ok", True, value))

    def fail(self, error: BaseException) -> None:
        """The tool raised. Unless that is `NotDone`, it may have had its effect first.

        If the policy has a retry left, and one is safe, the call stays open for it.
        """
        is_shown = isinstance(error, ShownError)
        is_not_done = error.is_not_done if is_shown else isinstance(error, NotDone)
        value = error.shown if is_shown else describe(error)
        self._end(self._result("error", False if is_not_done else None, value), may_retry=True)

    def withdraw(self, status: ResultStatus = "skipped", why: str = STOPPED) -> None:
        """The tool was never started."""
        call = self._session.state.calls_by_id[self.intent.call]
        if status == "skipped" and _earlier_may_have_happened(call):
            self.abandon()  # "skipped" would hide the earlier attempt, so the call stays open
        else:
            self._end(self._result(status, False, why))

    def abandon(self) -> None:
        """The tool was interrupted. The attempt stays open, as after a crash."""
        self.has_ended = True
        running_attempts.discard((self.intent.idempotency_key, self.intent.attempt))
        self._session.controls.running_effects.discard((self.intent.run_id, self.intent.call))

    def time_out(self) -> None:
        """The tool has not ended in time, and may still be running."""
        text = f"{TIMED_OUT} {self._request.policy.timeout:g} s."
        if self.intent.effect != "read":
            text += " It may still have had its effect."
        self.has_timed_out = True
        try:
            self._record(self._result("error", None, text), may_retry=True)
        finally:
            self._session.controls.running_effects.discard((self.intent.run_id, self.intent.call))

    def _end(self, result: ToolResult, *, may_retry: bool = False) -> None:
        try:
            if not self.has_timed_out:
                self._record(result, may_retry=may_retry)
            elif self._is_retried:
                pass  # a later attempt gives the call its result
            elif self.intent.effect != "read" or self.intent.business_key:
                with suppress(JournalError):  # nobody is waiting to hear of it
                    self._report_late(result)
        except Fenced:
            self._report_late(result)
            raise
        finally:
            self.abandon()

    def _record(self, result: ToolResult, *, may_retry: bool) -> None:
        session = self._session
        session.heartbeats.flush()
        if may_retry and self._schedule_retry(result):
            return
        try:
            session.append(result)
        except NotStorable as problem:
            session.append(self._not_storable(result.happened, problem))
        if self.intent.business_key is not None:
            session.update_keys([session.state.calls_by_id[self.intent.call]])

    def _schedule_retry(self, failure: ToolResult) -> bool:
        """Record the failure in a note, and not as a result. Returns False if it is final."""
        session = self._session
        call = session.state.calls_by_id[self.intent.call]
        retries = sum(attempt.retry_at is not None for attempt in call.attempts)
        is_safe = self.is_repeatable or failure.happened is False
        if retries >= self._request.policy.retries or not is_safe or session.is_observed:
            return False
        delay_s = min(RETRY_S_MAX, RETRY_FIRST_S * 2 ** min(retries, 10)) * random.uniform(0.5, 1)
        retry_at = datetime.fromtimestamp(session.store.streams.now_ms() / 1000 + delay_s, UTC)
        error = session.redact_detail(values.as_text(failure.value))
        data = {"call": call.id, "error": error, "retry_at": retry_at}
        session.append(Note(name=CALL_RETRY, data=data, about=[self.intent.seq]))
        self._is_retried = True
        # "Not done" covers all of a call's attempts, so it must be true of the earlier ones too.
        if failure.happened is False and not _earlier_may_have_happened(call):
            seq = self.intent.seq
            session.send(
                Answer(asked_seq=seq, decision="not_done", sender="retry", origin="worker")
            )
        return True

    def _report_late(self, result: ToolResult) -> None:
        try:
            encode(result)
        except NotStorable as problem:
            result = self._not_storable(result.happened, problem)
        report_late(self._session.services, self.intent, result)

    def _result(self, status: ResultStatus, happened: bool | None, value: Any) -> ToolResult:
        chars_max = self._request.shown_chars_max
        is_blocks = isinstance(value, Content)
        redact = self._session.redactor.redact
        shown = envelope = None
        try:
            if isinstance(value, Shown):
                value, shown, envelope = value.value, redact(value.content), redact(value.envelope)
            value = redact(blocks_of(value) if is_blocks else value)
            if chars_max is not None and not is_blocks:
                value = values.stored(value)
                shown = _shortened(value, chars_max)
        except NotStorable as problem:
            return self._not_storable(happened, problem)
        return ToolResult(
            call=self.intent.call,
            attempt=self.intent.attempt,
            tool=self.intent.tool,
            status=status,
            happened=happened,
            value=value,
            blocks=is_blocks,
            content=shown,
            envelope=envelope,
            duration_ms=round(1000 * (time.monotonic() - self._began[0]), 3),
        )

    def _not_storable(self, happened: bool | None, problem: NotStorable) -> ToolResult:
        text = f"{self.intent.tool} ran, result not storable: {problem}."
        return self._result("error", happened, text)


def write_intent(
    session: Session, request: CallRequest, business_key: str | None, secrets: dict[str, str]
) -> Permit | None:
    """Write the intent. Returns None if something that precedes it in the log forbids the tool."""
    began = (time.monotonic(), time.time())
    running = (session.run.id, request.id)
    if effect_of(session, request) == "at_most_once":
        session.controls.running_effects.add(running)
    permit = None
    try:
        with session.lock:
            call = session.state.calls_by_id.get(request.id)
            if call and call.outcome and call.outcome.status != "skipped":
                return None  # another thread has just applied an answer
            intent = session.append(_intent(session, request, call, business_key))
            permit = _if_allowed(session, Permit(session, request, intent, secrets, began))
        return permit
    finally:
        if permit is None:
            session.controls.running_effects.discard(running)


def record_results(session: Session, results: list[ToolResult]) -> None:
    """Record the results that a program behind the gateway reports for the calls it was given."""
    session.append_all(list(results))
    calls = [session.state.calls_by_id[result.call or ""] for result in results]
    if keyed := [call for call in calls if call.requests]:
        session.update_keys(keyed)


def report_late(services: Services, intent: ToolIntent, result: ToolResult) -> None:
    """Tell a run how an attempt ended that its owner can no longer record."""
    run = services.store.read(intent.run_id)
    found = run.state.attempt_at(intent.seq)
    if found is None or (found[1].result and found[1].result.happened is not None):
        return  # the run is erased, or the result did land before the new claim
    late = Answer(
        id=f"late-{intent.seq}",
        origin="worker",
        asked_seq=intent.seq,
        decision="late",
        value=result.value,
        status=result.status,
        happened=result.happened,
        blocks=result.blocks,
    )
    signals.send_late(services.store, run, late)
    services.keys.step(list(entries_of(run, [found[0]])), own=run)


def effect_of(session: Session, request: CallRequest) -> IntentEffect:
    """The effect class that the call's intent records."""
    is_only_watched = session.is_observed and session.state.start is None
    return OBSERVED if is_only_watched else request.policy.effect


def _if_allowed(session: Session, permit: Permit) -> Permit | None:
    intent = permit.intent
    call = session.state.calls_by_id[intent.call]
    time_left_s = permit.time_left_s
    if late := decisions.late_result_before(session.run, call, intent.seq):
        permit.abandon()
        session.append(decisions.result_from(call, late, intent.attempt))
        session.update_keys([call])
    elif _is_stopped(session, intent):
        permit.withdraw()
    elif time_left_s is not None and time_left_s <= 0:
        # Another worker may already have been told that this attempt did not happen.
        permit.withdraw("error", "Not run: its time-out passed first.")
    else:
        return permit
    return None


def _is_stopped(session: Session, intent: ToolIntent) -> bool:
    stop = session.run.stop_before(intent.seq)
    return stop is not None and not (intent.compensates and stop.action == "undo")


def _earlier_may_have_happened(call: Call) -> bool:
    earlier = Call(call.id, call.tool, call.args, call.seq, attempts=call.attempts[:-1])
    return earlier.is_effect and earlier.happened is None


def _intent(
    session: Session, request: CallRequest, call: Call | None, business_key: str | None
) -> ToolIntent:
    state = session.state
    policy = request.policy
    effect = effect_of(session, request)
    # The first writer's token tells apart runs of one id in different journals.
    origin = f"{state.run_id} {state.started.writer if state.started else ''} {request.id}"
    return ToolIntent(
        call=request.id,
        attempt=len(call.attempts) + 1 if call else 1,
        tool=request.tool,
        args=request.final_args,
        effect=effect,
        idempotency_key="" if effect == OBSERVED else sha256(origin.encode()).hexdigest()[:32],
        business_key=business_key,
        compensates=request.compensates,
        polls=policy.polls,
        timeout_ms=None if policy.timeout is None else int(policy.timeout * 1000) + 1,
        undoable=policy.compensate is not None and request.compensates is None,
        inside=request.inside,
    )


def _shortened(value: Any, chars_max: int) -> str | None:
    """What a model is shown of a result that is too long for it; None if it is not."""
    text = values.as_text(value)
    if len(text) <= chars_max:
        return None
    half = chars_max // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
