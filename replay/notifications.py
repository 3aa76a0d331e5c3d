"""Notices: what a person must be told about a run, and the words in which to tell it."""

import shlex
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from agent_journal.replay.budgets import BudgetUsage, Spend
from agent_journal.replay.detect.liveness import SILENT
from agent_journal.replay.report import call_summary
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.replay.waits import UNATTENDED
from agent_journal.schemas.events import QuestionAsked
from agent_journal.schemas.limits import truncate
from agent_journal.schemas.signals import Alarm, Command, origin_of
from agent_journal.schemas.values import as_text
from agent_journal.schemas.vocabulary import REMEDY, TASKS_AGENT, TOOLS_RULE

QUOTE_CHARS_MAX = 1500
GOAL_CHARS_MAX = 300
TRIED_MAX = 6
TASKS_LISTED_MAX = 5
# A new consumer on an old journal must not report every failure in its history.
ENDING_AGE_MAX = timedelta(days=1)

# The journal or a timer answers these, and not a person.
_NOT_FOR_A_PERSON = ("effect", *UNATTENDED)
# A person who pauses a run knows of it, and the other reasons come with a question.
_NOTIFIED_PAUSES = ("error", "budget", "in_doubt", "diverged")
_REMEDIES = {
    "nudge": "a warning to the model",
    "reset": "a new conversation",
    "ask": "asking a person",
}


class Notice(NamedTuple):
    """One thing to tell. `id` is the same whenever and wherever it is computed."""

    id: str
    type: Literal["alarm", "question", "pause", "ending"]
    kind: str
    seq: int
    subject: Alarm | QuestionAsked | None = None


def notices_of(run: Run, now: datetime, alarms_seen: int = 0) -> dict[str, Notice]:
    """The notices that still matter, by id. The first `alarms_seen` applied alarms are left out."""
    if run.log.finished:
        found = _ending(run.state, now)
    else:
        found = [*_alarms(run, alarms_seen), *(list(_questions(run)) or _pause(run))]
    return {notice.id: notice for notice in found}


def text_of(
    notice: Notice, state: RunState, cost_usd: float | None, link: str | None
) -> str | None:
    """A few sentences: what happened, the goal, what was tried, the spend, and what to do.

    `cost_usd` includes child runs. Returns None for an imported run, whose ending is old news.
    """
    if state.is_imported:
        return None
    happened, remedy = _account(notice, state)
    if state.agent == TASKS_AGENT and notice.type in ("question", "pause"):  # no worker takes it
        remedy += f" Then run {_tasks_command(state)}."
    lines = [
        f"Run {state.run_id} {happened}",
        state.goal and f"Its goal: {_sentence(state.goal, GOAL_CHARS_MAX)}",
        _tried(state),
        _spent(state, cost_usd),
        remedy,
        link,
    ]
    return "\n".join(filter(None, lines))


def _alarms(run: Run, seen: int) -> Iterator[Notice]:
    state = run.state
    signals = (each.signal for each in run.log.unapplied.values())
    for alarm in [*state.alarms[seen:], *signals]:
        if isinstance(alarm, Alarm) and alarm.at_seq > state.forked_at and _is_news(alarm, state):
            yield Notice(alarm.id, "alarm", alarm.kind, alarm.at_seq, alarm)


def _is_news(alarm: Alarm, state: RunState) -> bool:
    if alarm.kind == SILENT:
        return not _is_child(state)  # it runs inside its parent, which has the same alarm
    # The notice of the pause says all that a `diverged` alarm does.
    return not alarm.kind == "diverged" == state.reason


def _questions(run: Run) -> Iterator[Notice]:
    for asked in run.unanswered_questions:
        if asked.kind not in _NOT_FOR_A_PERSON:
            yield Notice(f"question-{asked.seq}", "question", asked.kind, asked.seq, asked)


def _pause(run: Run) -> list[Notice]:
    """A pause with no question. A child's is reported by its parent, which is what resumes."""
    state = run.state
    is_answered = any(not isinstance(each.signal, Alarm) for each in run.log.unapplied.values())
    has_alarm = _stop_origin(state.stop) == "worker"
    if state.status != "paused" or is_answered or has_alarm or _is_child(state):
        return []
    if state.reason is None or state.reason not in _NOTIFIED_PAUSES:
        return []
    return [Notice(f"pause-{state.seq}", "pause", state.reason, state.seq)]


def _ending(state: RunState, now: datetime) -> list[Notice]:
    gave_up = state.outcome == "aborted" and _stop_origin(state.stop) == "recovery"
    is_recent = state.updated_at is not None and now - state.updated_at < ENDING_AGE_MAX
    if (state.outcome == "failed" or gave_up) and is_recent and not _is_child(state):
        return [Notice(f"ending-{state.seq}", "ending", state.outcome or "", state.seq)]
    return []


def _account(notice: Notice, state: RunState) -> tuple[str, str]:
    """What happened, to follow the run's name, and what a person can do about it."""
    replay = f"To see its steps: {_command(state, 'replay')}."
    match notice.subject:
        case QuestionAsked() as asked:
            return _question(asked, state)
        case Alarm(kind=kind, evidence=evidence):
            summary = evidence.get("summary") if isinstance(evidence, dict) else evidence
            remedy = _how_to_take_over(notice, state) if kind == SILENT else replay
            return f"has an alarm ({kind}): {_sentence(summary)}", remedy
    if notice.type == "pause":
        cause = _sentence(state.detail or notice.kind)
        resume = f"Once the cause is fixed, {_command(state, 'resume')} continues it."
        return f"is paused: {cause}", resume if notice.kind == "error" else replay
    ended = "has failed" if notice.kind == "failed" else "was aborted by its recovery"
    why = state.stop.comment if notice.kind == "aborted" and state.stop else state.reason
    cause = why or state.result
    next_steps = [_sentence(step) for step in state.next_steps[:3]]
    if not any(_command(state, "replay") in step for step in next_steps):
        next_steps.append(replay)
    return f"{ended}: {_sentence(cause)}" if cause else f"{ended}.", " ".join(next_steps)


def _how_to_take_over(silence: Notice, state: RunState) -> str:
    if state.seq > silence.seq:
        return "A worker has continued it since."
    if state.agent == TASKS_AGENT:
        return f"{_tasks_command(state)} continues it."
    return "Start an `agent-journal worker` for it, or repeat the command that started it."


def _question(asked: QuestionAsked, state: RunState) -> tuple[str, str]:
    call = state.calls_by_id.get(asked.call or "")
    say = _command(state, "say", "TEXT")
    go_on = f"{_command(state, 'resume')} continues it, and {say} steers it."
    match asked.kind, asked.detail:
        case "approval", why if call:
            details = [
                _approval(asked, state),
                why and why != TOOLS_RULE and f"Why: {_sentence(why)}",
                asked.approvers and f"Only {' or '.join(asked.approvers)} may approve it.",
                asked.expires and f"It is denied at {asked.expires:%Y-%m-%d %H:%M} UTC.",
            ]
            answers = [_command(state, answer, call.id) for answer in ("approve", "deny")]
            return " ".join(filter(None, details)), f"Answer with {' or '.join(answers)}."
        case "outcome", why if call:
            resolve = _command(state, "resolve", call.id, "--done")
            note = f" {_sentence(why)}" if why else ""
            return (
                f"does not know whether {call_summary(call)} happened.{note}",
                f"Find out, and answer with {resolve} or `--not-done`.",
            )
        case "stuck", {"summary": summary, "account": account}:
            said = f" The agent says: {_sentence(account)}" if account else ""
            return f"is stuck. {_sentence(summary)}{said}", go_on
        case "check_in", _:
            progress = f" Its progress: {_sentence(state.marker)}" if state.marker else ""
            return f"has paused for a planned check-in.{progress}", go_on
        case "budget", {"name": str(name), "spent": spent, "limit": limit}:
            raised = _command(state, "budget", f"--{name.replace('_', '-')}", "N")
            usage = BudgetUsage(name, spent, limit)
            return f"has spent its budget: {usage}.", f"{raised} sets a new total."
        case "input", said:
            return (
                f"is waiting for a message. It last said: {_sentence(said)}",
                f"Answer with {say}.",
            )
        case "ask", question:
            send = _command(state, "send", asked.name or "", "--data", "JSON")
            return f"asks: {_sentence(question)}", f"Answer with {send}."
        case kind, detail:
            return f"has a question ({kind}): {_sentence(detail)}", _sentence(state.detail or "")


def _approval(asked: QuestionAsked, state: RunState) -> str:
    match state.agent == TASKS_AGENT and asked.args:
        case {"tasks": list(tasks)}:
            lines = [f"Task {task['id']}: {task['goal']}" for task in tasks]
            whole = f"{_tasks_command(state)} shows it whole, with its commands."
            return f"needs approval of its plan. {_first_few(lines)} {whole}"
        case {"blocked": list(tasks)}:
            lines = [f"Task {task['id']}: {task['error']}" for task in tasks]
            choice = "Approve to try them again, or deny to give them up."
            return f"has only blocked tasks left. {_first_few(lines)} {choice}"
        case _:
            return f"needs approval to call {asked.tool} with {_sentence(asked.args)}"


def _first_few(tasks: list[str]) -> str:
    listed = [_sentence(task, GOAL_CHARS_MAX) for task in tasks[:TASKS_LISTED_MAX]]
    more = len(tasks) - len(listed)
    return " ".join(listed) + (f" And {more:,} more." if more else "")


def _tried(state: RunState) -> str:
    remedies = (note.data.get("remedy") for note in state.notes if note.reserved_name == REMEDY)
    tried = [_REMEDIES[remedy] for remedy in remedies if remedy in _REMEDIES]
    if state.reason == "stuck" and tried[-1:] == [_REMEDIES["ask"]]:
        tried.pop()  # that is this notice
    return f"Tried so far: {', then '.join(tried[-TRIED_MAX:])}." if tried else ""


def _spent(state: RunState, cost_usd: float | None) -> str:
    spend = Spend.of(state)
    time = f"{timedelta(seconds=round(spend.seconds))} of working time"
    digits = 2 if (cost_usd or 0) >= 1 else 4
    cost = "an unknown cost" if cost_usd is None else f"${cost_usd:,.{digits}f}"
    if state.children:
        return f"Spent so far: {cost} with its child runs, and {time}."
    if spend.steps:
        turns = f"{spend.steps:,} model turn{'s' * (spend.steps > 1)}"
        return f"Spent so far: {cost} on {turns}, and {time}."
    return f"Spent so far: {time}."


def _is_child(state: RunState) -> bool:
    return state.parent is not None and state.parent.relation == "child"


def _stop_origin(stop: Command | None) -> str | None:
    return stop and origin_of(stop)


def _command(state: RunState, name: str, *rest: str) -> str:
    """A call's id is a program's own text, so it is quoted for the shell."""
    return f"`{shlex.join(['agent-journal', name, state.run_id, *rest])}`"


def _tasks_command(state: RunState) -> str:
    return f"`agent-journal tasks --id {state.run_id}`"


def _sentence(value: Any, chars_max: int = QUOTE_CHARS_MAX) -> str:
    """One line, so that an agent's text cannot pass for a line of the notice."""
    text = truncate(" ".join(as_text(value).split()), chars_max)
    return text if not text or text[-1] in ".!?…" else f"{text}."
