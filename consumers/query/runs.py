"""Lists and counts of runs."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from agent_journal.consumers.query.selection import (
    RUNS,
    WHOLE,
    Condition,
    Page,
    Row,
    Selection,
    among,
)
from agent_journal.schemas.signals import Alarm
from agent_journal.schemas.vocabulary import Outcome, RunStatus

CHOICES_MAX = 200
RUN_COLUMNS = (
    *("run_id", "status", "outcome", "reason", "agent", "labels", "started_at", "updated_at"),
    *("steps", "tool_calls", "tool_errors", "input_tokens", "output_tokens", "cost_usd"),
    *("unpriced_turns", "goal"),
)
"""The keys of a run's row that a table of runs has."""

SortKey = Literal[
    "updated", "started", "run", "status", "agent", "seq", "steps", "errors", "tokens", "cost"
]
# The column of each key, and whether the largest value comes first.
_SORTS: dict[SortKey, tuple[str, bool]] = {
    "updated": ("updated_at", True),
    "started": ("started_at", True),
    "run": ("run_id", False),
    "status": ("coalesce(outcome, status)", False),
    "agent": ("agent", False),
    "seq": ("seq", True),
    "steps": ("steps", True),
    "errors": ("errors", True),
    "tokens": ("tokens", True),
    "cost": ("cost_usd", True),
}


class Order(NamedTuple):
    """Names sort from A to Z, and numbers and times from the largest. Unknown values are last."""

    key: SortKey = "updated"
    reverse: bool = False

    @property
    def sql(self) -> str:
        column, descending = _SORTS[self.key]
        return f"{column} {'ASC' if descending == self.reverse else 'DESC'} NULLS LAST, run_id"


LATEST_FIRST = Order()


def list_runs(selection: Selection, page: Page = WHOLE, order: Order = LATEST_FIRST) -> list[Row]:
    """Each run's summary, as of now. With a text in the filter, each also has its `match`."""
    return list(iter_runs(selection, page, order))


def iter_runs(selection: Selection, page: Page, order: Order) -> Iterator[Row]:
    """`list_runs`, for a caller that can use the first rows before the last are parsed."""
    runs = selection.runs
    with selection.views.view("progress") as db:
        found = db.execute(
            f"""SELECT summary, updated_at, silent_after_ms,
                (SELECT total(unpriced) FROM turns WHERE turns.run_id = runs.run_id)
            FROM runs WHERE rowid IN (
                SELECT rowid FROM {RUNS} WHERE {runs.sql} ORDER BY {order.sql} {page.sql})
            ORDER BY {order.sql}""",
            runs.values,
        ).fetchall()
    for summary, updated_at, silent_after_ms, unpriced in found:
        row = as_of(selection.now_ms, json.loads(summary), silent_after_ms)
        idle_s = round(max(0.0, selection.now_ms / 1000 - updated_at), 3)
        row |= {"idle_s": idle_s if updated_at else None, "unpriced_turns": int(unpriced)}
        if selection.phrase is not None:
            row["match"] = selection.hits.get(row["run_id"])
        yield row


def as_of(now_ms: int, summary: Row, silent_after_ms: int | None) -> Row:
    """Add what only the time can tell: a run whose worker is silent needs another one."""
    if summary["status"] == "running" and silent_after_ms is not None and silent_after_ms < now_ms:
        return summary | {"silent": True, "needs_worker": True, "activity": "waiting for a worker"}
    return summary | {"silent": False}


def count_runs(selection: Selection) -> dict[str, int]:
    """How many runs have each status. Those that are `silent` also count as `running`."""
    runs = selection.runs
    silent = selection.is_silent & runs
    with selection.views.view("progress") as db:
        query = f"SELECT status, count(*) FROM {RUNS} WHERE {runs.sql} GROUP BY status"
        counts = dict.fromkeys(get_args(RunStatus), 0) | dict(db.execute(query, runs.values))
        [(count,)] = db.execute(f"SELECT count(*) FROM {RUNS} WHERE {silent.sql}", silent.values)
    return counts | {"silent": count}


def filter_choices(selection: Selection) -> dict[str, list[str]]:
    """The most common labels, agents, models, outcomes and alarm kinds, to offer in a filter."""

    def common(expression: str, table: str, condition: Condition) -> list[str]:
        with selection.views.view("progress") as db:
            found = db.execute(
                f"""SELECT {expression} FROM {table} WHERE {condition.sql}
                GROUP BY {expression} ORDER BY count(*) DESC LIMIT {CHOICES_MAX}""",
                condition.values,
            )
            return sorted(filter(None, ("=".join(row) for row in found)))

    return {
        "label": common("key, value", "labels", selection.of_runs),
        "outcome": list(get_args(Outcome)),
        "agent": common("agent", RUNS, selection.runs),
        "model": common("model", "turns", selection.of_runs),
        "alarm": sorted({alarm.kind for alarm, _ in list_alarms(selection)})[:CHOICES_MAX],
    }


def list_alarms(selection: Selection) -> Iterator[tuple[Alarm, str]]:
    """The alarms of the runs, newest first, each with the status of its run."""
    kinds = selection.wanted.alarm_kinds
    alarms = [alarm for alarm in selection.views.alarms() if not kinds or alarm.kind in kinds]
    runs = among("run_id", {alarm.run_id for alarm in alarms}) & selection.runs
    with selection.views.view("progress") as db:
        status = dict(
            db.execute(f"SELECT run_id, status FROM {RUNS} WHERE {runs.sql}", runs.values)
        )
    return ((alarm, status[alarm.run_id]) for alarm in alarms if alarm.run_id in status)


def last_revision(selection: Selection) -> int:
    """A number that rises with every change to any run."""
    with selection.views.view("progress") as db:
        return db.execute("SELECT coalesce(max(revision), 0) FROM runs").fetchone()[0]


def changed_runs(selection: Selection, after: int, limit: int) -> list[tuple[int, Row]]:
    """The revision and summary of each run that has changed since the revision `after`."""
    changed = Condition("revision > ?", (after,)) & selection.runs
    with selection.views.view("progress") as db:
        found = db.execute(
            f"""SELECT revision, summary, silent_after_ms FROM runs INDEXED BY runs_by_revision
            WHERE {changed.sql} ORDER BY revision {Page(limit).sql}""",
            changed.values,
        ).fetchall()
    return [(at, as_of(selection.now_ms, json.loads(text), silent)) for at, text, silent in found]
