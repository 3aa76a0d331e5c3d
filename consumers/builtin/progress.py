"""The `progress` consumer: each run's summary, spend, open questions and answers."""

import json
import sqlite3
import time
from typing import Any

from agent_journal.consumers.builtin import activity, answers
from agent_journal.consumers.builtin.inbox import (
    awaited,
    pending,
    why_unresumable,
)
from agent_journal.consumers.consumer import Consumer, Context, run_of
from agent_journal.consumers.view import create_tables
from agent_journal.replay.render import unreadable
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.replay.totals import add_known
from agent_journal.schemas.events import Event, ModelTurn, QuestionAsked, SignalApplied, ToolResult
from agent_journal.schemas.signals import Answer
from agent_journal.schemas.values import plain

GOAL_CHARS_MAX = 500

_VERSION = 3
# The columns are for filtering and sorting. `summary` is the JSON row that callers get.
_TABLES = """
CREATE TABLE IF NOT EXISTS runs (
    run_id TEXT PRIMARY KEY, status TEXT NOT NULL, outcome TEXT, agent TEXT NOT NULL,
    forked_from TEXT, started_at REAL, updated_at REAL NOT NULL, silent_after_ms INTEGER,
    needs_worker INTEGER NOT NULL, seq INTEGER NOT NULL, steps INTEGER NOT NULL, errors INTEGER,
    tokens REAL, cost_usd REAL, revision INTEGER NOT NULL, summary TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS runs_by_revision ON runs (revision);
CREATE INDEX IF NOT EXISTS runs_to_filter ON runs (
    run_id, status, outcome, agent, forked_from, started_at, updated_at, silent_after_ms,
    needs_worker, seq, steps, errors, tokens, cost_usd);
CREATE TABLE IF NOT EXISTS labels (
    run_id TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (run_id, key)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS labels_by_value ON labels (key, value);
CREATE TABLE IF NOT EXISTS inbox (run_id TEXT NOT NULL, time TEXT, item TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS inbox_by_run ON inbox (run_id);
"""
# Revisions always increase. They follow the clock, so that this also holds after a rebuild.
_SAVE_RUN = """REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    max(?, (SELECT coalesce(max(revision), 0) + 1 FROM runs)), ?)"""


class Progress(Consumer):
    """Keeps each run's status, activity, steps, tokens, cost and marker."""

    prompt = True
    _uses_summaries = True

    def setup(self, db: sqlite3.Connection) -> None:
        create_tables(db, _TABLES + activity.TABLES + answers.TABLES, _VERSION)

    def handle(self, event: Event, ctx: Context) -> None:
        state = ctx.state
        if event.seq == 1:
            labels = [(event.run_id, key, value) for key, value in state.labels.items()]
            ctx.db.executemany("REPLACE INTO labels VALUES (?, ?, ?)", labels)
        if event.seq <= state.forked_at:  # a copied event was counted in the run that it came from
            return
        match event:
            case ModelTurn():
                activity.add_turn(ctx.db, event, state)
            case ToolResult():
                activity.add_result(ctx.db, event, state)
            case QuestionAsked(kind="approval"):
                answers.add_approval(ctx.db, event)
            case SignalApplied(answer=answer) if answer:
                answers.add_answer(ctx.db, run_of(ctx), answer, event.seq)

    def caught_up(self, ctx: Context) -> None:
        run = run_of(ctx)
        row = summary(run)
        ctx.db.execute(_SAVE_RUN, (*_columns(run, row), time.time_ns() // 1000, json.dumps(row)))
        ctx.db.execute("DELETE FROM inbox WHERE run_id = ?", (run.id,))
        if row["needs_person"]:
            items = [(run.id, item["time"], json.dumps(item)) for item in awaited(run)]
            ctx.db.executemany("INSERT INTO inbox VALUES (?, ?, ?)", items)
        for received in run.log.unapplied.values():
            if isinstance(received.signal, Answer):
                answers.add_answer(ctx.db, run, received.signal, None)


def _columns(run: Run, row: dict[str, Any]) -> tuple[Any, ...]:
    state = run.state
    tokens = add_known(row["input_tokens"], row["output_tokens"])
    return (
        *(run.id, row["status"], state.outcome, state.agent),
        state.parent.run_id if state.parent and state.forked_at else None,
        state.started.time.timestamp() if state.started else None,
        state.updated_at.timestamp() if state.updated_at else 0,
        *(run.silent_after_ms, row["needs_worker"], state.seq, row["steps"], row["tool_errors"]),
        tokens and float(tokens),
        row["cost_usd"] if isinstance(row["cost_usd"], float) else None,
    )


def summary(run: Run) -> dict[str, Any]:
    """A run in one row of plain JSON."""
    state = run.state
    totals = run.state.totals
    broken = why_unresumable(state)
    doubts = [call.id for call in run.unanswered_doubts]
    return {
        "run_id": run.id,
        "status": "paused" if broken else state.status,
        "reason": "error" if broken else state.reason,
        "outcome": state.outcome,
        "detail": broken or state.detail,
        "seq": state.seq,
        "agent": state.agent,
        "goal": state.goal[:GOAL_CHARS_MAX],
        "labels": state.labels,
        "parent": state.parent.model_dump() if state.parent else None,
        "activity": _doing(state),
        "steps": totals.model_turns,
        "tool_calls": totals.tool_calls,
        "tool_errors": totals.tool_errors,
        "input_tokens": totals.input_tokens,
        "output_tokens": totals.output_tokens,
        "cost_usd": plain(totals.cost_usd),
        "marker": state.marker,
        "started_at": plain(state.started.time) if state.started else None,
        "updated_at": plain(state.updated_at),
        "wakes_at": plain(state.wakes_at),
        "owner": state.owner.model_dump() if state.owner else None,
        "heard_ms": run.log.heard_ms,
        "needs_worker": run.needs_worker and not broken,
        "needs_person": bool(awaited(run)),
        "doubts": doubts,
        "pending": pending(run),
        "unreadable": unreadable(state),
    }


def _doing(state: RunState) -> str | None:
    """What a running run is doing."""
    if state.status != "running":
        return None
    asked = {question.asked.kind for question in state.open_questions.values()}
    if "approval" in asked:
        return "waiting for approval"
    if tools := [call.tool for call in state.open_calls.values() if call.status == "running"]:
        return f"calling {', '.join(dict.fromkeys(tools))}"
    if "effect" in asked:
        return "waiting for a business key"
    return state.activity or ("waiting for the model" if state.context else "between steps")
