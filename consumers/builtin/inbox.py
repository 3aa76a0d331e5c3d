"""What a run awaits from a person, and what people have sent that it has not yet applied."""

import re
from typing import Any

from agent_journal.replay.calls import Call
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState, kinds_answered_by
from agent_journal.replay.waits import UNATTENDED, is_answered_by
from agent_journal.schemas.events import Event, QuestionAsked
from agent_journal.schemas.signals import Answer, Command, origin_of
from agent_journal.schemas.values import plain

PENDING_MAX = 20

# Verdicts on business keys come from no person, and doubts are read off their calls.
_NOT_LISTED = ("effect", "outcome", *UNATTENDED)
# Only the text of such a pause says which run is its cause.
_BECAUSE_OF_RELATIVE = re.compile(r"Its (?P<relation>child|parent), run (?P<run_id>[\w.-]+),")


def awaited(run: Run) -> list[dict[str, Any]]:
    """Each open approval, doubt and question as plain JSON; failing those, the pause itself."""
    state = run.state
    if why := why_unresumable(state):
        return [_item(run, "damage", None, detail=why)]
    doubts = [_doubt(run, call, call.attempts[-1].intent) for call in run.unanswered_doubts]
    stop = run.stop_before()
    if stop is not None and stop.action != "pause":  # an abort ends every other question
        is_stuck = not doubts and state.status == "paused" and not run.has_pending_signals
        return [_pause(run, state.reason)] if is_stuck else doubts
    items = [
        _question(run, asked)
        for asked in run.unanswered_questions
        if asked.kind not in _NOT_LISTED and not _is_answered_by_command(run, asked)
    ] + doubts
    if state.status != "paused":
        return items
    if stop is not None and (not items or state.stop):
        if stop is state.stop and state.reason not in UNATTENDED:
            return [*items, _pause(run, state.reason)]
        kind = "budget" if origin_of(stop) == "budgets" else "operator"
        return [*items, _item(run, kind, None, detail=stop.comment or f"Paused by {stop.sender}.")]
    is_waiting = not run.has_pending_signals and state.reason not in UNATTENDED
    if is_waiting and (not items or state.reason == "diverged"):
        items.append(_pause(run, state.reason))
    return items


def pending_signals(run: Run) -> list[Answer | Command]:
    """The latest answers and commands that wait for a worker, without the journal's own."""
    signals = [each.signal for each in run.log.unapplied.values() if not run.log.finished]
    return [
        signal
        for signal in signals
        if isinstance(signal, Answer | Command) and origin_of(signal) in ("person", "clock")
    ][-PENDING_MAX:]


def pending(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "action": signal.decision if isinstance(signal, Answer) else signal.action,
            "sender": signal.sender,
            "time": plain(signal.time),
        }
        for signal in pending_signals(run)
    ]


def why_unresumable(state: RunState) -> str | None:
    """Why no worker will ever take this unfinished run, if that is so."""
    if state.status == "finished":
        return None
    if state.damage:
        return f"Damaged at {state.damage[0]}"
    return "This fork is not completely copied." if state.half_forked else None


def _is_answered_by_command(run: Run, asked: QuestionAsked) -> bool:
    """Whether a command that is not applied yet will answer it."""
    signals = (received.signal for received in run.log.unapplied.values())
    return any(
        asked.kind in kinds_answered_by(command) or is_answered_by(asked, command)
        for command in signals
        if isinstance(command, Command)
    )


def _pause(run: Run, reason: str | None) -> dict[str, Any]:
    """A run that is paused only because a relative is names that run in `waits_for`."""
    detail = run.state.detail
    relative = _BECAUSE_OF_RELATIVE.match(detail or "")
    waits_for = relative and relative.groupdict()
    return _item(run, reason or "operator", None, detail=detail, waits_for=waits_for)


def _question(run: Run, asked: QuestionAsked) -> dict[str, Any]:
    about = {"call": asked.call, "tool": asked.tool, "args": asked.args}
    about |= {"name": asked.name} if asked.kind == "ask" else {}
    about |= {"approvers": asked.approvers} if asked.approvers else {}
    return _item(run, asked.kind, asked, detail=asked.detail, expires=asked.expires, **about)


def _doubt(run: Run, call: Call, intent: Event) -> dict[str, Any]:
    questions = (question.asked for question in run.state.open_questions.values())
    note = next((asked.detail for asked in questions if asked.call == call.id), call.result)
    return _item(run, "in_doubt", intent, call=call.id, tool=call.tool, args=call.args, detail=note)


def _item(run: Run, kind: str, event: Event | None, **fields: Any) -> dict[str, Any]:
    seq, time = (event.seq, event.time) if event else (run.state.seq, run.state.updated_at)
    blank = dict.fromkeys(("call", "tool", "args", "detail", "expires", "waits_for"))
    return plain({"run_id": run.id, "seq": seq, "kind": kind, "time": time} | blank | fields)
