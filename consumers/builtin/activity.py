"""The progress view's sums of model turns and tool results, by run and time."""

import sqlite3

from agent_journal.replay.state import RunState
from agent_journal.replay.totals import is_unpriced, prices_earlier_turns, prompt_tokens
from agent_journal.schemas.events import Event, ModelTurn, ToolResult
from agent_journal.schemas.values import finite

_MINUTE_S = 60

# A sum that is NULL is unknown. Token counts are REAL, so that no reported count can overflow.
TABLES = """
CREATE TABLE IF NOT EXISTS turns (
    run_id TEXT NOT NULL, time_s INTEGER NOT NULL, model TEXT NOT NULL, turns INTEGER NOT NULL,
    input_tokens REAL, output_tokens REAL, cost_usd REAL, unpriced INTEGER NOT NULL,
    PRIMARY KEY (run_id, time_s, model)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS results (
    run_id TEXT NOT NULL, time_s INTEGER NOT NULL, tool TEXT NOT NULL, calls INTEGER NOT NULL,
    errors INTEGER, duration_ms REAL, untimed INTEGER NOT NULL,
    PRIMARY KEY (run_id, time_s, tool)) WITHOUT ROWID;
"""


def _adding(table: str, *columns: str) -> str:
    sums = ", ".join(f"{c} = coalesce({c} + excluded.{c}, {c}, excluded.{c})" for c in columns)
    marks = ", ".join("?" * len(columns))
    return f"INSERT INTO {table} VALUES (?, ?, ?, {marks}) ON CONFLICT DO UPDATE SET {sums}"


_ADD_TURN = _adding("turns", "turns", "input_tokens", "output_tokens", "cost_usd", "unpriced")
_ADD_RESULT = _adding("results", "calls", "errors", "duration_ms", "untimed")
_PRICED_BY_TOTAL = "UPDATE turns SET unpriced = 0 WHERE run_id = ? AND unpriced"


def add_turn(db: sqlite3.Connection, turn: ModelTurn, state: RunState) -> None:
    usage = turn.usage
    tokens = (prompt_tokens(usage), usage.output_tokens) if usage else (None, None)
    cost_usd = finite(turn.cost_usd)
    is_step = turn.kept and not turn.joined
    key = (turn.run_id, _time_s(turn, state), turn.model or "")
    db.execute(_ADD_TURN, (*key, is_step, *map(finite, tokens), cost_usd, is_unpriced(turn)))
    if prices_earlier_turns(turn, state.totals):
        db.execute(_PRICED_BY_TOTAL, (turn.run_id,))


def add_result(db: sqlite3.Connection, result: ToolResult, state: RunState) -> None:
    call = state.calls_by_id.get(result.call or "")
    is_error = None if result.status == "unknown" else result.status == "error"
    duration_ms = finite(result.duration_ms)
    has_run = result.status not in ("denied", "skipped") and result.source != "duplicate"
    key = (result.run_id, _time_s(result, state), call.tool if call else result.tool or "")
    db.execute(_ADD_RESULT, (*key, 1, is_error, duration_ms, has_run and duration_ms is None))


def _time_s(event: Event, state: RunState) -> int:
    """A run has a row for each second of its first minute, and for each minute after that."""
    time_s = int(event.time.timestamp())
    if state.started and time_s - state.started.time.timestamp() > _MINUTE_S:
        return time_s - time_s % _MINUTE_S
    return time_s
