"""What a person can do to a run from outside it: answer its questions, and send it commands."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import uuid4

from agent_journal.producer.execution.blocking import BlockingExecutor, run_blocking
from agent_journal.producer.execution.scopes import checked_wait_name
from agent_journal.producer.execution.undo import carry_out_abort
from agent_journal.producer.ownership.claims import claim_reason
from agent_journal.producer.ownership.session import DETAIL_CHARS_MAX, claim
from agent_journal.producer.services import Services
from agent_journal.producer.steps.ending import finish_run
from agent_journal.producer.tools.tool import AnyTool
from agent_journal.replay.business_keys import entries_of, hash_of
from agent_journal.replay.calls import Call
from agent_journal.replay.decisions import alarm, is_approver
from agent_journal.replay.divergence import reported_seqs
from agent_journal.replay.report import effects_to_undo
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas.errors import Forbidden, Paused, RunBusy, UsageError
from agent_journal.schemas.events import QuestionAsked, RunReleased
from agent_journal.schemas.limits import fit
from agent_journal.schemas.signals import Answer, Command
from agent_journal.schemas.values import canonical, stored
from agent_journal.schemas.vocabulary import AnswerDecision
from agent_journal.store import signals
from agent_journal.store.signals import Decision
from agent_journal.store.signatures import approval_statement, budget_statement

_log = logging.getLogger("agent_journal")


def decide(
    services: Services,
    run_id: str,
    call_id: str,
    decision: AnswerDecision,
    comment: str | None,
    by: str | None,
    changes: Mapping[str, Any] | None = None,
) -> Decision:
    """Approve or deny a call. An approval may change some of its arguments."""
    run = services.store.load_summary(run_id, call_id)
    call = _call(run, call_id)
    if call.approval is None:
        raise UsageError(f"Call {call_id} has not asked for approval. {_what_is_open(run)}")
    asked_seq = call.approval.asked.seq
    if asked_seq not in run.log.answers and asked_seq not in run.state.open_questions:
        raise UsageError(
            f"Call {call_id} no longer awaits approval: the run is {run.state.status}."
        )
    stop = run.stop_before()
    if stop and stop.action != "pause" and asked_seq not in run.log.answers:
        raise UsageError(f"Too late: {stop.sender} has aborted run {run_id}.")
    if signals.expire_questions(services.store, run):
        services.store.refresh(run)
    corrected = None if changes is None else _corrected(services, call.approval.asked.args, changes)
    answer = Answer(
        asked_seq=asked_seq,
        decision=decision if corrected is None else "amend",
        value=corrected,
        **_from_person(services, comment, by),
    )
    if decision != "deny":
        answer = _signed_approval(services, call.approval.asked, answer)
    return _send_answer(services, run, answer)


def resolve(
    services: Services,
    run_id: str,
    call_id: str,
    done: bool,
    result: Any,
    comment: str | None,
    by: str | None,
    intent_seq: int | None,
) -> Decision:
    """Say whether a call happened, also after its run has finished."""
    if result is not None and not done:
        raise UsageError("A call that was not done has no result: leave the result out.")
    run = services.store.load_summary(run_id, call_id)
    call = _call(run, call_id)
    attempt = call.attempt
    decision = "done" if done else "not_done"
    if attempt and intent_seq not in (None, attempt.intent.seq):
        raise UsageError(
            f"The latest attempt of call {call_id} is at seq {attempt.intent.seq}: look into that."
        )
    if call.status == "running" and claim_reason(services.store, run) is None:
        raise UsageError(f"Call {call_id} is still running in a live worker: wait, or stop it.")
    if _settle_erased_holder(services, run, call, done):
        return Decision(True, decision, by or signals.user_name(), comment)
    is_answered = attempt is not None and attempt.intent.seq in run.log.answers
    is_unknown = call.unsettled or call.may_have_happened or call.status == "running"
    if attempt is None or not (is_unknown or is_answered):
        raise UsageError(
            f"Call {call_id} is not in doubt: it is {call.status}. {_what_is_open(run)}"
        )
    answer = Answer(
        asked_seq=attempt.intent.seq,
        decision=decision,
        value=services.redactor.redact(result),
        **_from_person(services, comment, by),
    )
    winner = _send_answer(services, run, answer)
    services.keys.step(list(entries_of(run, [call])), own=run)
    return winner


def send_command(services: Services, run_id: str, command: Command, by: str | None) -> bool:
    """Send a command. Returns False if one with its id was sent before."""
    return _send_command(services, services.store.load_summary(run_id), command, by)


def send_event(
    services: Services, run_id: str, name: str, data: Any, event_id: str | None, by: str | None
) -> bool:
    """Send an event. Returns False if one with its name and id was sent before."""
    name = checked_wait_name(name)
    event = Command(
        action="event",
        name=name,
        value=services.redactor.redact(data),
        id="" if event_id in (None, "") else f"event-{canonical([name, str(event_id)])}",
    )
    return send_command(services, run_id, event, by)


def accept_changes(services: Services, run_id: str, comment: str | None, by: str | None) -> None:
    """Excuse changed code from replaying the calls that the run's alarms have reported."""
    run = services.store.load(run_id)
    _refuse_if_finished(run)
    if not (seqs := reported_seqs(run.state)):
        raise UsageError(f"Run {run_id} has reported no changed step, so there is none to accept.")
    _send_command(services, run, Command(action="accept", value=seqs, comment=comment), by)


def finish_chat(services: Services, run_id: str, comment: str | None, by: str | None) -> RunState:
    """End a chat that is waiting for a message. Ending it again changes nothing."""
    run = services.store.load(run_id)
    if run.state.outcome == "succeeded":
        return run.state
    _refuse_if_finished(run)
    _require_waiting_chat(run)
    if (session := claim(services, run)) is not None:
        with session:
            _require_waiting_chat(session.run)  # a message may have come just before the claim
            reason = f"ended by {by or signals.user_name()}" + (f": {comment}" if comment else "")
            finish_run(session, "succeeded", session.state.reply, reason)
    return run.state


def set_limits(services: Services, run_id: str, limits: dict[str, float], by: str | None) -> None:
    if not limits:
        raise UsageError("Name at least one limit: steps, tokens, cost or seconds.")
    run = services.store.load_summary(run_id)
    totals = run.state.totals
    if "cost_usd" in limits and totals.output_tokens and totals.cost_usd is None:
        exchange = services.store.load(run_id).state.last_exchange  # a summary may lack it
        services.prices.require((exchange and exchange.turn.model) or "this run's model")
    _send_command(services, run, Command(action="budget", limits=limits), by)


def abort(
    services: Services,
    run_id: str,
    command: Command,
    tools: Mapping[str, AnyTool] | None,
    by: str | None,
) -> RunState:
    """Send the abort, and carry it out here unless a live worker will, or tools are lacking."""
    run = services.store.load(run_id)
    if run.state.outcome == "aborted":
        return run.state
    _send_command(services, run, command, by)
    if tools is None and command.action == "undo" and effects_to_undo(run.state):
        return run.state
    with suppress(RunBusy, Paused):
        if (session := claim(services, run)) is not None:
            with session:
                executor = BlockingExecutor(session.controls)
                run_blocking(carry_out_abort(executor, session, tools or {}))
    return run.state


def quarantine(services: Services, run: Run, why: str) -> RunState:
    """Pause a run that keeps failing in its workers. `why` must already be redacted.

    The pause is a command, so that no other signal makes a worker take the run again.
    """
    if (session := claim(services, run)) is None:
        return run.state
    with session:
        detail = f"Paused because {why}. Fix the cause, then run `agent-journal resume {run.id}`."
        session.raise_alarm(alarm("crash", run.log.seq, detail))
        session.send(Command(action="pause", sender="worker", origin="worker", comment=why))
        with suppress(Exception):  # applying its signals, or redacting, may be what fails
            session.apply_signals()
        session.append(RunReleased(reason="error", detail=fit(detail, DETAIL_CHARS_MAX)))
    return session.state


def _corrected(services: Services, asked: Any, changes: Mapping[str, Any]) -> Any:
    """All the arguments, with the changes made. None if they change nothing."""
    if not isinstance(changes, Mapping) or not isinstance(asked, dict):
        raise UsageError('Give the arguments to change by name, such as {"cents": 500}.')
    corrected = asked | stored(services.redactor.redact(dict(changes)))
    return None if canonical(corrected) == canonical(asked) else corrected


def _require_waiting_chat(run: Run) -> None:
    is_waiting = any(asked.kind == "input" for asked in run.unanswered_questions)
    pending = [each.signal for each in run.log.unapplied.values()]
    has_message = any(isinstance(each, Command) and each.action == "message" for each in pending)
    stop = run.stop_before()
    if not is_waiting or has_message or (stop is not None and stop.action != "pause"):
        raise UsageError(
            f"Run {run.id} is not a chat that is waiting for a message: let it reply first, or "
            f"end it with `agent-journal abort {run.id}`."
        )


def _settle_erased_holder(services: Services, run: Run, call: Call, done: bool) -> bool:
    """A key whose holder was erased can be settled only through a call that waits for it."""
    request = call.requests[-1].asked if call.requests else None
    if request is None or request.seq in run.log.answers:
        return False
    return services.keys.settle_erased_holder(hash_of(request.business_key or ""), done, run)


def _send_command(services: Services, run: Run, command: Command, by: str | None) -> bool:
    if command.id in run.log.signal_ids:
        return False
    _refuse_if_finished(run)
    if command.action == "reset" and run.state.start is not None:
        raise UsageError(
            f"Run {run.id} is behind the gateway, and only its program can start a new "
            f"conversation: steer it with `agent-journal say {run.id} TEXT`."
        )
    command = command.model_copy(update=_from_person(services, command.comment, by))
    if command.action == "budget":
        command = _signed_budget(services, run, command)
    sent = signals.send(services.store, run.id, command)
    services.store.refresh(run)
    if sent.id in run.log.unapplied and command.action not in ("abort", "undo"):
        _refuse_if_finished(run)
    signals.wake_parents(services.store, run)
    return True


def _send_answer(services: Services, run: Run, answer: Answer) -> Decision:
    decision = signals.answer(services.store, run, answer)
    if decision.won:
        signals.wake_parents(services.store, run)
    return decision


def _signed_approval(services: Services, asked: QuestionAsked, answer: Answer) -> Answer:
    if (signer := services.signer) is None:
        if services.public_keys or asked.approvers:
            _warn_unsigned("this approval")
        return answer
    if not is_approver(asked.approvers, answer.sender, signer.groups):
        raise Forbidden(f"Only {' or '.join(asked.approvers)} may approve a call of {asked.tool}.")
    answer = answer.model_copy(update={"groups": signer.groups})
    statement = approval_statement(services.store.registry.journal_id(), asked, answer)
    return answer.model_copy(update={"signature": signer.key.sign(statement)})


def _warn_unsigned(what: str) -> None:
    """It is still written, so that an agent's attempt to approve itself raises an alarm."""
    _log.warning(
        "Workers will reject %s, because it is not signed. Send it through the page, or with "
        "`--server URL`.",
        what,
    )


def _signed_budget(services: Services, run: Run, command: Command) -> Command:
    if (signer := services.signer) is None:
        before = run.state.limits
        is_raised = any(limit > before.get(name, limit) for name, limit in command.limits.items())
        if services.public_keys and is_raised:
            _warn_unsigned("this higher limit")
        return command
    command = command.model_copy(update={"id": uuid4().hex, "groups": signer.groups})
    statement = budget_statement(services.store.registry.journal_id(), run.id, command)
    return command.model_copy(update={"signature": signer.key.sign(statement)})


def _refuse_if_finished(run: Run) -> None:
    if run.log.finished:
        raise UsageError(
            f"Too late: run {run.id} has finished ({run.state.outcome}). `agent-journal fork` "
            "continues from any point of it."
        )


def _from_person(services: Services, comment: str | None, by: str | None) -> dict[str, Any]:
    comment = comment and services.redactor.redact_text(comment)
    return {"sender": by or signals.user_name(), "origin": "person", "comment": comment}


def _call(run: Run, call_id: str) -> Call:
    if (call := run.state.calls_by_id.get(call_id)) is None:
        raise UsageError(f"Run {run.id} has no call {call_id}. {_what_is_open(run)}")
    return call


def _what_is_open(run: Run) -> str:
    approvals = [c for c in run.state.open_calls.values() if c.status == "awaiting_approval"]
    waiting = sorted([*run.state.doubts, *approvals], key=lambda call: call.seq)
    listed = ", ".join(f"{call.id} ({call.tool}, {call.status})" for call in waiting[:10])
    return f"These await an answer: {listed}." if waiting else "No call awaits an answer."
