"""A run as JSON for the page: its outline, and its state and transcript at one seq.

The size of each result is bounded, however long the run and however large its values.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict

from agent_journal.consumers.builtin.progress import summary
from agent_journal.consumers.query.runs import as_of
from agent_journal.fleet.web.excerpts import LISTED_MAX, excerpt
from agent_journal.fleet.web.history import History, StateSnapshot
from agent_journal.fleet.web.http import Json
from agent_journal.fleet.web.params import SnapshotQuery
from agent_journal.fleet.web.transcript import Transcript
from agent_journal.replay.debug.search import Phrase
from agent_journal.replay.formats import format_named
from agent_journal.replay.render import next_steps
from agent_journal.replay.state import child_started_by
from agent_journal.replay.totals import Totals
from agent_journal.schemas.signals import Alarm
from agent_journal.schemas.values import plain

TASKS_SHOWN_MAX = 1000
PANEL_CHARS = 20_000


def outline(history: History, alarms: Sequence[Alarm] = ()) -> Json:
    """The run's current summary and its timeline."""
    run = history.run
    state = run.state
    stop = run.stop_before()
    placed = [(a, history.event(a.at_seq)) for a in alarms if 0 < a.at_seq <= state.seq]
    return as_of(time.time_ns() // 1_000_000, summary(run), run.silent_after_ms) | {
        "version": run.log.next_offset,
        "goal": excerpt(state.goal),
        "stop": stop and stop.action,
        "timeline": history.timeline.drawn(state, placed),
    }


def child_tasks(history: History) -> dict[str, str | None]:
    """The run's latest children, each with the `description` in the call that started it."""
    state = history.run.state
    tasks = {}
    for note in state.notes if state.children else ():
        if (child := child_started_by(note)) and note.seq > state.forked_at:
            started = state.attempt_at(note.about[0]) if note.about else None
            match started and started[0].args:
                case {"description": str() as task}:
                    tasks[child] = task
                case _:
                    tasks[child] = None
    return dict(list(tasks.items())[-TASKS_SHOWN_MAX:])


def snapshot(history: History, query: SnapshotQuery, alarms: Sequence[Alarm] = ()) -> Json:
    """The state after `query.seq`, the transcript up to there, and the requested panels."""
    seq = history.check_seq(query.seq)
    event = history.event(seq)
    phrase = Phrase(query.find) if query.find.strip() else None
    transcript = Transcript(history, seq, alarms, query.long, phrase)
    entries, earlier = transcript.last_entries(query.entries)
    alarm_seqs = [alarm.at_seq for alarm in alarms]
    result = {
        "seq": seq,
        "type": event.type,
        "time": plain(event.time),
        "state": _state(history, seq),
        "neighbours": None if history.is_partial else history.timeline.neighbours(seq, alarm_seqs),
        "earlier_entries": None if history.skipped else earlier,
        "entries": entries,
    }
    if "request" in query.panel and not history.skipped:
        result["request"] = _request(history, seq, query.messages, query.chars)
    if "event" in query.panel:
        result["event"] = excerpt(event.model_dump(), PANEL_CHARS)
    return result


def _state(history: History, seq: int) -> Json:
    point = history.point(seq)
    final = history.run.state
    has_ended = point.status == "finished"
    imported = final.is_imported
    tasks = _tasks(point)
    questions = (
        asked.model_dump(include={"seq", "kind", "tool", "name"})
        for asked in point.questions[:LISTED_MAX]
        if seq < history.last_seq or not history.run.log.is_answered(asked.seq)
    )
    return plain(
        {
            "status": point.status,
            "reason": point.reason,
            "outcome": point.outcome,
            "detail": point.detail,
            "owner": None if imported or not point.owner else point.owner.model_dump(),
            "working_s": None if imported else point.working_s,
            "totals": asdict(Totals(*point.totals)),
            "lacks_cost": point.lacks_cost,
            "context_tokens": point.context_tokens,
            "limits": dict(point.limits),
            "questions": list(questions),
            "children": point.children[-TASKS_SHOWN_MAX:],
            "marker": point.marker and excerpt(point.marker),
            "tasks": tasks,
            "progress": None if tasks or point.progress is None else excerpt(point.progress),
            "result": excerpt(final.result, PANEL_CHARS)
            if has_ended and final.result is not None
            else None,
            "completed": final.completed[-LISTED_MAX:] if has_ended else [],
            "next_steps": next_steps(history.run)[:LISTED_MAX] if has_ended else [],
        }
    )


def _tasks(point: StateSnapshot) -> list[dict[str, str]]:
    """The task list, which the task harness reports as the run's progress."""
    match point.progress:
        case {"tasks": list() as tasks} if all(
            isinstance(t, dict) and "status" in t for t in tasks
        ):
            keys = ("id", "goal", "status", "attempts", "error")
            return [
                {key: excerpt(task[key])["text"] for key in keys if task.get(key) is not None}
                for task in tasks[:TASKS_SHOWN_MAX]
            ]
        case _:
            return []


def _request(history: History, seq: int, messages: int, chars: int) -> Json:
    body, earlier = history.request(seq, messages)
    tools = body.get("tools")
    system, sent = format_named(history.point(seq).format).request_keys
    settings = {key: value for key, value in body.items() if key not in (system, "tools", sent)}
    return {
        "settings": excerpt(settings) if settings else None,
        "system": excerpt(body[system], PANEL_CHARS) if system in body else None,
        "tools": excerpt(tools, PANEL_CHARS) if tools else None,
        "earlier": earlier,
        "messages": [
            {
                "role": excerpt(message.get("role") or message.get("type"), 40)["text"],
                "body": excerpt(message, chars),
            }
            for message in body[sent]
        ],
    }
