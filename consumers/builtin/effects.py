"""The `effects` consumer: the ledger of side effects, and the arbitration of business keys."""

import sqlite3
from functools import cache
from typing import Any, Literal, get_args

from agent_journal.consumers.consumer import Consumer, Context, run_of, store_of
from agent_journal.consumers.view import create_tables
from agent_journal.replay.calls import Call, any_happened
from agent_journal.replay.debug.search import call_text, folded
from agent_journal.replay.run import Run
from agent_journal.schemas import values
from agent_journal.schemas.events import Event, QuestionAsked, SignalApplied, ToolIntent, ToolResult
from agent_journal.store.business_keys import KeyArbiter

EffectStatus = Literal[
    "done", "deduplicated", "in_doubt", "running", "waiting", "failed", "not_done", "undone"
]
STATUSES: tuple[EffectStatus, ...] = get_args(EffectStatus)
# The ledger is only an overview. The run keeps the whole value.
ARGS_CHARS_MAX = 4000

_VERSION = 1
# `folded` is the text that a search looks in.
_TABLES = """
CREATE TABLE IF NOT EXISTS effects (
    run_id TEXT NOT NULL, call TEXT NOT NULL, seq INTEGER NOT NULL, result_seq INTEGER,
    time TEXT NOT NULL, time_s REAL NOT NULL, tool TEXT NOT NULL, status TEXT NOT NULL,
    business_key TEXT, duplicate_of TEXT, folded TEXT NOT NULL, args TEXT NOT NULL,
    PRIMARY KEY (run_id, call));
CREATE INDEX IF NOT EXISTS effects_by_time ON effects (time_s);
CREATE INDEX IF NOT EXISTS effects_by_status ON effects (status, time_s);
"""


class Effects(Consumer):
    """Grants business keys for all runs, and keeps a row for each side effect."""

    _uses_summaries = True
    _is_idempotent = True

    def __init__(self) -> None:
        self._arbiter_for = cache(KeyArbiter)

    def setup(self, db: sqlite3.Connection) -> None:
        create_tables(db, _TABLES, _VERSION)

    def handle(self, event: Event, ctx: Context) -> None:
        touched = ctx.memory.setdefault("touched", set())
        match event:
            case ToolIntent() | ToolResult() | QuestionAsked() if event.call is not None:
                touched.add(event.call)
            case SignalApplied(answer=answer) if answer:
                touched.update(_call_ids_at(run_of(ctx), [answer.asked_seq]))

    def recall(self, event: Event, ctx: Context) -> None:
        self.handle(event, ctx)  # a batch can fail between its events and `caught_up`

    def caught_up(self, ctx: Context) -> None:
        run = run_of(ctx)
        state = ctx.state
        # Include answers that are not applied yet: on a finished run they never will be.
        answered = (getattr(each.signal, "asked_seq", 0) for each in run.log.unapplied.values())
        ids = {
            *ctx.memory.pop("touched", ()),
            *state.open_calls,
            *_call_ids_at(run, list(answered)),
        }
        calls = [state.calls_by_id[each] for each in sorted(ids) if each in state.calls_by_id]
        calls += [state.calls_by_id[undone] for call in calls if (undone := _undoes(call))]
        if keyed := [call for call in calls if call.id in state.keyed_calls]:
            arbiter = self._arbiter_for(store_of(ctx))
            arbiter.step(arbiter.entries_to_relay(run, keyed), run)
        rows = [row for call in calls if (row := _row(run, call))]
        ctx.db.executemany("REPLACE INTO effects VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def _call_ids_at(run: Run, intent_seqs: list[int]) -> list[str]:
    return [found[0].id for seq in intent_seqs if (found := run.state.attempt_at(seq))]


def _undoes(call: Call) -> str | None:
    return call.attempt.intent.compensates if call.attempt else None


def _row(run: Run, call: Call) -> tuple[Any, ...] | None:
    request = call.requests[-1] if call.requests else None
    began = call.attempt.intent if call.attempt else request.asked if request else None
    if began is None or began.seq <= run.state.forked_at or not (call.is_effect or request):
        return None
    args = values.dumps(call.args)
    if len(args) > ARGS_CHARS_MAX:
        args = values.dumps(f"{args[:ARGS_CHARS_MAX]}...")
    duplicate = request.answer if request and request.decision == "duplicate" else None
    searched = f"{run.id}\n{began.business_key or ''}\n{call_text(call.tool, call.args)}"
    return (
        *(run.id, call.id, began.seq, call.outcome and call.outcome.seq),
        *(began.time.isoformat(timespec="microseconds"), began.time.timestamp()),
        *(call.tool, _status(run, call), began.business_key, duplicate and duplicate.comment),
        *(folded(searched[:ARGS_CHARS_MAX]), args),
    )


def _status(run: Run, call: Call) -> EffectStatus:
    happened = any_happened(call.attempts, run.log.answers)
    if happened:
        return "undone" if call.undone else "done"
    if call.outcome and call.outcome.source == "duplicate":
        return "deduplicated"
    if happened is False:
        return "not_done" if call.outcome or call.attempts or run.log.finished else "waiting"
    if call.status == "running":
        return "running"
    return "failed" if call.outcome and not call.unsettled else "in_doubt"
