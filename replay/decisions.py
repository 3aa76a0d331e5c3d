"""Pure decisions of a run's owner: what a call needs next, and what pending signals decide."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from agent_journal.replay.business_keys import current_request
from agent_journal.replay.calls import APPROVED, OBSERVED, REPEATABLE, Call
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas.events import Event, SignalApplied, ToolResult
from agent_journal.schemas.signals import Alarm, Answer, Command, Signal, origin_of
from agent_journal.schemas.vocabulary import IntentEffect, ResultStatus

RECONCILER = "reconcile"
DONE_WITHOUT_RESULT = "The call was carried out, but its result is not known. Do not repeat it."

Action = Literal[
    "use_result", "settle", "ask_approval", "await_approval", "request_key", "await_key", "run"
]


class CallRules(NamedTuple):
    """What a tool's policy says about one call."""

    effect: IntentEffect
    needs_approval: bool
    approval_is_outdated: bool
    """It was asked about other arguments or under another schema, or its signature is bad."""
    has_key: bool


def next_action(run: Run, call: Call | None, rules: CallRules) -> Action:
    """What must happen next. The order is: a result, a doubt, approval, the business key, the tool.

    `call` is None if the log does not mention it yet.
    """
    if call is not None and call.outcome is not None and call.status != "skipped":
        return "use_result"  # a call that a stop prevented is still wanted
    if call is not None and _is_in_doubt(call, rules.effect):
        return "settle"
    approval = call.approval if call else None
    if rules.approval_is_outdated or (approval is None and rules.needs_approval):
        return "ask_approval"
    if approval is not None and not approval.is_granted:
        return "await_approval"
    request = current_request(run, call) if call else None
    if request is None:
        return "request_key" if rules.has_key else "run"
    return "run" if request.decision == "granted" else "await_key"


def is_approver(approvers: Sequence[str], name: str, groups: Sequence[str]) -> bool:
    """Whether a person may approve. `approvers` names users and groups; if empty, anyone may."""
    return not approvers or not {name, *groups}.isdisjoint(approvers)


def _is_in_doubt(call: Call, effect: IntentEffect) -> bool:
    """The tool's effect class counts too: it may have become stricter since the attempt began."""
    attempt = call.attempt
    if attempt is None or attempt.result or attempt.resolution:
        return False
    is_repeatable = effect in REPEATABLE or OBSERVED in (effect, attempt.intent.effect)
    return call.status == "in_doubt" or not is_repeatable


def applied(signal: Signal) -> SignalApplied:
    """The event that a signal becomes."""
    return SignalApplied(
        signal=signal.id,
        sender=signal.sender,
        answer=signal if isinstance(signal, Answer) else None,
        command=signal if isinstance(signal, Command) else None,
        alarm=signal if isinstance(signal, Alarm) else None,
    )


def pending_results(state: RunState) -> list[ToolResult]:
    """The results of the open calls that an answer has decided."""
    decided = (_decided(call) for call in state.open_calls.values() if not _is_executing(call))
    return [result for result in decided if result is not None]


def _is_executing(call: Call) -> bool:
    """An observed call can have its intent first, and be held for approval afterwards."""
    if call.status != "running":
        return False
    return call.approval is None or call.approval.asked.seq < call.attempts[-1].intent.seq


def keyed_calls_in(events: list[Event], state: RunState) -> list[Call]:
    """The calls whose business keys these events may have settled."""
    named: list[str | None] = []
    for event in events:
        if isinstance(event, ToolResult):
            named.append(event.call)
        elif isinstance(event, SignalApplied) and event.answer:
            found = state.attempt_at(event.answer.asked_seq)
            named += [found[0].id, found[1].intent.compensates] if found else []
    return [state.keyed_calls[name] for name in dict.fromkeys(named) if name in state.keyed_calls]


def result_from(call: Call, answer: Answer, attempt: int) -> ToolResult:
    """The result that a "done" or a late answer gives."""
    late = answer.decision == "late"
    return ToolResult(
        call=call.id,
        tool=call.tool,
        attempt=attempt,
        status=answer.status or "ok",
        happened=answer.happened if late else True,
        source="late" if late else RECONCILER if origin_of(answer) == RECONCILER else "person",
        value=answer.value,
        blocks=answer.blocks,
        content=DONE_WITHOUT_RESULT if not late and answer.value is None else None,
    )


def not_run(call: Call, status: ResultStatus, value: Any, **more: Any) -> ToolResult:
    """The result of a call that is closed without running. It never hides an earlier attempt."""
    happened = call.happened
    if happened is not False and call.is_effect:
        status, value = "error", f"{value} An earlier attempt may have had its effect."
    elif happened is None:
        happened = False
    return ToolResult(
        call=call.id, tool=call.tool, status=status, happened=happened, value=value, **more
    )


def late_result_before(run: Run, call: Call, seq: int) -> Answer | None:
    """An unapplied late result of this call that lies before the event `seq`."""
    intents = {attempt.intent.seq for attempt in call.attempts}
    found = (a for a, after in _late_results(run) if after < seq and a.asked_seq in intents)
    return next(found, None)


def late_alarms(run: Run) -> list[Alarm]:
    """Alarms for the late results that came after another attempt, or after the run's end."""
    alarms = []
    for answer, after_seq in _late_results(run):
        if (found := run.state.attempt_at(answer.asked_seq)) is None or answer.happened is False:
            continue
        call, attempt = found
        others = [
            each.intent.seq
            for each in call.attempts
            if attempt.intent.seq < each.intent.seq <= after_seq
            and not (each.result and each.result.happened is False)
        ]
        if others and attempt.intent.effect not in REPEATABLE:
            summary = f"Call {call.id} ({call.tool}) may have had its effect twice: check it."
            alarms.append(alarm("repeated_effect", answer.asked_seq, summary, others))
        elif run.log.finished and call.is_effect:
            summary = f"Call {call.id} ({call.tool}) returned after its run had finished."
            alarms.append(alarm("late_result", answer.asked_seq, summary))
    return alarms


def alarm(kind: str, at_seq: int, summary: str, more_seqs: list[int] | None = None) -> Alarm:
    """An alarm whose id follows from its kind and place, so that it counts once whoever sees it."""
    evidence = {"summary": summary, "seqs": sorted({at_seq, *(more_seqs or ())})}
    return Alarm(id=f"{kind}-{at_seq}", kind=kind, at_seq=at_seq, evidence=evidence)


def _late_results(run: Run) -> list[tuple[Answer, int]]:
    return [
        (received.signal, received.after_seq)
        for received in run.log.unapplied.values()
        if isinstance(received.signal, Answer) and received.signal.decision == "late"
    ]


def _decided(call: Call) -> ToolResult | None:
    for attempt in call.attempts:
        answer = attempt.resolution
        if answer and answer.decision in ("done", "late") and attempt.result is None:
            if answer.is_inconclusive and attempt is not call.attempt:
                continue  # it says nothing of the attempts since
            return result_from(call, answer, attempt.intent.attempt)
    # A decision that this version does not know grants nothing.
    if (answer := call.approval and call.approval.answer) and answer.decision not in APPROVED:
        return not_run(call, "denied", _denial(answer), source="person")
    answer = call.requests[-1].answer if call.requests else None
    if answer and answer.decision != "granted":
        if answer.decision != "duplicate":
            return not_run(call, "error", f"Its business key was refused ({answer.decision}).")
        shared = {"source": "duplicate", "blocks": answer.blocks, "content": answer.content}
        return not_run(call, cast(ResultStatus, answer.status or "ok"), answer.value, **shared)
    return None


def _denial(answer: Answer) -> str:
    if answer.decision == "expired":
        return "Not run: nobody approved this call in time."
    return f"Denied by {answer.sender}" + (f": {answer.comment}" if answer.comment else ".")
