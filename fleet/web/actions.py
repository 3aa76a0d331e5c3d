"""The public routes that start or change a run. Most call the `Journal` method of their name."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from agent_journal.fleet.web import params
from agent_journal.fleet.web.access import (
    journal_of,
    require_other_than_starter,
    user_of,
)
from agent_journal.fleet.web.http import Json, error_reply, reply
from agent_journal.fleet.web.state import state_of
from agent_journal.producer import Budget
from agent_journal.producer.journal import services_of
from agent_journal.producer.options import limits_of
from agent_journal.producer.ownership.claims import create_queued
from agent_journal.producer.ownership.starting import first_event, first_program_event, new_run_id
from agent_journal.schemas.errors import Forbidden, NoSuchRun, NotStorable, UsageError
from agent_journal.schemas.values import plain
from agent_journal.store.label_budgets import LabelBudgets
from agent_journal.store.signals import Decision, decision_of, user_name

B = TypeVar("B", bound=params.ActionBody)


def _action(send: Callable[[Request, str, B], Json | None]) -> Callable[[Request, B], Response]:
    """Make a route's handler from a function that returns the reply's keys besides `run_id`."""

    def handler(request: Request, body: B) -> Response:
        run_id = request.path_params["run_id"]
        state_of(request).store.require(run_id)
        try:
            result = send(request, run_id, body) or {}
        except (Forbidden, NoSuchRun, NotStorable):
            raise
        except UsageError as error:  # the request is valid, but conflicts with the run's state
            return error_reply(409, str(error))
        return reply({"run_id": run_id} | result, 409 if "error" in result else 200)

    return handler


def start(request: Request, body: params.StartBody) -> Response:
    """Queue a run for whichever worker serves `agent`. A run that exists is left as it is."""
    services = services_of(state_of(request).journal)
    user = user_of(request)
    labels = user.labels_of_new_run(body.labels)
    limits = limits_of(Budget(**body.budget.model_dump()))
    if body.goal is None:
        started = first_program_event(
            services, body.agent, body.input or {}, labels=labels, limits=limits
        )
    else:
        started = first_event(services, body.goal, body.agent, labels=labels, limits=limits)
    run = services.store.read(new_run_id() if body.id is None else body.id)
    is_new = create_queued(services.store, run, started)
    state = run.state
    if not user.can_see(state.labels):
        return error_reply(409, f"The id {run.id} is taken: choose another.")
    summary = {"run_id": run.id, "agent": state.agent, "goal": state.goal, "status": state.status}
    return reply(summary, 201 if is_new else 200)


@_action
def pause(request: Request, run_id: str, body: params.CommentBody) -> None:
    journal_of(request).pause(run_id, body.comment, by=body.by)


@_action
def resume(request: Request, run_id: str, body: params.ResumeBody) -> None:
    journal_of(request).resume(run_id, body.comment, by=body.by, accept_changes=body.accept_changes)


@_action
def send(request: Request, run_id: str, body: params.SendBody) -> Json:
    """An approver may send only the answer to a question that the run is asking a person."""
    questions = state_of(request).store.load_summary(run_id).unanswered_questions
    if not any((asked.kind, asked.name) == ("ask", body.name) for asked in questions):
        user_of(request).require_role("operator")
    is_new = journal_of(request).send(run_id, body.name, body.data, id=body.id, by=body.by)
    return {"is_new": is_new}


@_action
def finish(request: Request, run_id: str, body: params.CommentBody) -> Json:
    return {"result": plain(journal_of(request).finish(run_id, body.comment, by=body.by).result)}


@_action
def reset(request: Request, run_id: str, body: params.CommentBody) -> None:
    journal_of(request).reset(run_id, body.comment, by=body.by)


@_action
def say(request: Request, run_id: str, body: params.SayBody) -> None:
    journal_of(request).say(run_id, body.text, id=body.id, by=body.by)


@_action
def budget(request: Request, run_id: str, body: params.BudgetBody) -> None:
    journal_of(request).budget(run_id, Budget(**body.model_dump(exclude={"by"})), by=body.by)


@_action
def abort(request: Request, run_id: str, body: params.AbortBody) -> Json:
    return {
        "status": journal_of(request).abort(run_id, body.comment, undo=body.undo, by=body.by).status
    }


@_action
def label_budget(request: Request, run_id: str, body: params.LabelBudgetBody) -> None:
    """Change the budget that this run shares with all others that have one of its labels."""
    store = state_of(request).store
    key, _, value = body.label.partition("=")
    if store.load(run_id, to=1).state.labels.get(key) != value:
        raise UsageError(f"Run {run_id} does not have the label {body.label}.")
    if not user_of(request).can_see({key: value}):
        raise Forbidden(f"The budget of {body.label} also covers runs outside your scope.")
    limits = body.model_dump(exclude={"by", "label"}, exclude_none=True)
    LabelBudgets(store).change((key, value), limits, body.by or user_name())


@_action
def fork(request: Request, run_id: str, body: params.ForkBody) -> Json:
    user = user_of(request)
    labels = state_of(request).store.load(run_id, to=1).state.labels
    copy = journal_of(request).fork(
        run_id,
        labels=user.labels_of_new_run(labels) if user.name else None,
        **body.model_dump(exclude={"by"}),
    )
    return {"run_id": copy.run_id, "parent": copy.parent and copy.parent.model_dump()}


@_action
def approve(request: Request, run_id: str, body: params.ApproveBody) -> Json:
    require_other_than_starter(request, run_id)
    return _answer(request, run_id, body, journal_of(request).approve, args=body.args)


@_action
def deny(request: Request, run_id: str, body: params.AnswerBody) -> Json:
    return _answer(request, run_id, body, journal_of(request).deny)


@_action
def resolve(request: Request, run_id: str, body: params.ResolveBody) -> Json:
    outcome = {"done": body.done, "result": body.result, "intent_seq": body.seq}
    return _answer(request, run_id, body, journal_of(request).resolve, **outcome)


def _answer(
    request: Request,
    run_id: str,
    body: params.AnswerBody,
    send: Callable[..., Decision],
    **fields: Any,
) -> Json:
    """Send an answer, and describe the one that is in effect, which may be someone else's."""
    decision = _earlier_answer(request, run_id, body) or send(
        run_id, body.call, comment=body.comment, by=body.by, **fields
    )
    result = {"call": body.call} | asdict(decision)
    if not decision.won:
        winner = f"{decision.decision.replace('_', ' ')}, from {decision.sender}"
        winner += f" ({decision.comment})" if decision.comment else ""
        result["error"] = f"Too late: call {body.call} already has an answer: {winner}."
    return result


def _earlier_answer(request: Request, run_id: str, body: params.AnswerBody) -> Decision | None:
    """The answer to the question at `body.seq`, if the call has asked a newer question since."""
    if body.seq is None:
        return None
    with state_of(request).runs.use(run_id) as history:
        call = history.run.state.calls_by_id.get(body.call)
        if isinstance(body, params.ResolveBody):
            question = call and call.attempt and call.attempt.intent
        else:
            question = call and call.approval and call.approval.asked
        if not question or question.seq == body.seq:
            return None
        if (first := history.run.log.answers.get(body.seq)) is not None:
            return decision_of(first, won=False)
    raise UsageError(f"Call {body.call} has no such question at seq {body.seq}: reload the inbox.")
