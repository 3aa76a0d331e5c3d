"""The `budgets` consumer: one limit for all runs with a label. It warns, then pauses them."""

import shlex
import sqlite3
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from agent_journal.consumers.consumer import (
    Consumer,
    Context,
    Fleet,
    has_read_until,
    run_of,
    store_of,
)
from agent_journal.replay.budgets import BUDGETS_SENDER, BudgetUsage, Spend, near_limits
from agent_journal.replay.decisions import alarm
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.events import Event, SignalApplied
from agent_journal.schemas.signals import Command, origin_of
from agent_journal.store import signals, topics
from agent_journal.store.label_budgets import Label, LabelBudget, LabelBudgets
from agent_journal.store.store import Store

_TABLES = """
CREATE TABLE IF NOT EXISTS spend (
    run_id TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL,
    steps INTEGER NOT NULL, tokens INTEGER NOT NULL, cost_usd REAL NOT NULL, seconds REAL NOT NULL,
    unpriced INTEGER NOT NULL, PRIMARY KEY (key, value, run_id)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS spend_by_run ON spend (run_id);
CREATE TABLE IF NOT EXISTS unfinished (
    run_id TEXT PRIMARY KEY,
    next_offset INTEGER NOT NULL,
    stopped INTEGER NOT NULL,
    paused_under INTEGER        -- the budgets' version at which this consumer paused it
);
CREATE TABLE IF NOT EXISTS warnings (id TEXT PRIMARY KEY);
"""
# The values of `spend.unpriced`, for a run with a reply that could not be counted.
_NO_PRICE = 1
_NO_USAGE = 2


class LabelUsage(NamedTuple):
    """What the runs of one label have spent together."""

    spend: Spend
    runs: int
    unpriced_runs: int


class Budgets(Consumer):
    """Pauses the runs of a label whose budget is spent, and resumes them when it is raised."""

    shared = False  # a sum needs every run
    tick_s = 0.25
    _uses_summaries = True
    _is_idempotent = True

    def __init__(self) -> None:
        self._budgets_of = cache(LabelBudgets)

    def setup(self, db: sqlite3.Connection) -> None:
        db.executescript(_TABLES)

    def handle(self, event: Event, ctx: Context) -> None:
        if event.seq == ctx.state.forked_at:
            ctx.memory["copied"] = Spend.of(ctx.state)
            ctx.memory["others_pause"] = None
        elif isinstance(event, SignalApplied) and event.command:
            pause = ctx.memory.get("others_pause")
            ctx.memory["others_pause"] = _others_pause_after(pause, event.command)

    def recall(self, event: Event, ctx: Context) -> None:
        self.handle(event, ctx)

    def caught_up(self, ctx: Context) -> None:
        run = run_of(ctx)
        state = ctx.state
        ctx.ignored = state.seq > 0 and not state.labels
        if not state.labels or state.seq < state.forked_at:
            return
        is_child = state.parent is not None and state.parent.relation == "child"
        spend = Spend.of(state)
        copied = ctx.memory.get("copied", Spend())
        own = (
            spend.steps - copied.steps,
            spend.tokens - copied.tokens,
            spend.cost_usd,
            0 if is_child else spend.seconds,  # a child's time is part of its parent's
        )
        has_tokens = spend.tokens > copied.tokens
        unpriced = _NO_PRICE if has_tokens and state.totals.cost_usd is None else 0
        if state.uncounted and not run.log.finished:
            unpriced = _NO_PRICE if state.uncounted.has_tokens else _NO_USAGE
        rows = [(run.id, *label, *own, unpriced) for label in state.labels.items()]
        ctx.db.executemany("REPLACE INTO spend VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        if run.log.finished or is_child:  # a child stops when its parent does
            ctx.db.execute("DELETE FROM unfinished WHERE run_id = ?", (run.id,))
            return
        stop = _restored_pause(ctx) or run.stop_before()
        ours = stop.value if stop and _is_ours(stop) else None
        ctx.db.execute(
            "REPLACE INTO unfinished VALUES (?, ?, ?, ?)",
            (run.id, run.log.next_offset, stop is not None, ours),
        )

    def tick(self, fleet: Fleet) -> None:
        if not (budgets := self._budgets_of(store_of(fleet)).current()):
            return
        version = max(budget.version for budget in budgets.values())
        blocked: dict[str, str] = {}
        for label, budget in budgets.items():
            blocked |= _runs_to_pause(fleet, label, budget)
        resumable: dict[str, int] = {}
        rows = fleet.db.execute("SELECT * FROM unfinished").fetchall()
        for run_id, next_offset, stopped, paused_under in rows:
            if run_id in blocked and not stopped:
                pause = Command(action="pause", value=version, comment=blocked[run_id])
                _send(fleet, run_id, next_offset, pause)
            elif run_id not in blocked and paused_under is not None and paused_under < version:
                resumable[run_id] = next_offset
        # A view that is still being built has low sums, and has not seen the latest pauses.
        if resumable and has_read_until(fleet, _changed_at_ms(store_of(fleet), version)):
            for run_id, next_offset in resumable.items():
                if _is_unchanged(store_of(fleet), run_id, next_offset):
                    _send(fleet, run_id, next_offset, Command(action="resume"))


def usage_of(db: sqlite3.Connection, label: Label) -> LabelUsage:
    [(runs, unpriced, steps, tokens, cost_usd, seconds)] = db.execute(
        """SELECT count(*), total(unpriced > 0), total(steps), total(tokens), total(cost_usd),
        total(seconds) FROM spend WHERE key = ? AND value = ?""",
        label,
    )
    return LabelUsage(Spend(int(steps), int(tokens), cost_usd, seconds), runs, int(unpriced))


def _is_ours(command: Command) -> bool:
    return origin_of(command) == BUDGETS_SENDER


def _others_pause_after(pause: Command | None, command: Command) -> Command | None:
    """The pause that would be in force after `command`, had this consumer sent nothing."""
    if _is_ours(command):
        return pause
    return {"pause": command, "resume": None}.get(command.action, pause)


def _restored_pause(ctx: Context) -> Command | None:
    """Resend someone else's pause if a command of ours raced with it and overrode it."""
    pause = ctx.memory.get("others_pause")
    for received in run_of(ctx).log.unapplied.values():
        if isinstance(received.signal, Command):
            pause = _others_pause_after(pause, received.signal)
    stop = run_of(ctx).stop_before()
    if pause is None or (stop is not None and not _is_ours(stop)):
        return None
    # Only at the run's end: a later record may already resume the run.
    if _is_unchanged(store_of(ctx), ctx.state.run_id, run_of(ctx).log.next_offset):
        again = pause.model_copy(
            update={"id": f"{BUDGETS_SENDER}-restore-{run_of(ctx).log.next_offset}"}
        )
        with suppress(UsageError):  # the run is archived or deleted
            signals.send(store_of(ctx), ctx.state.run_id, again)
    return pause


def _is_unchanged(store: Store, run_id: str, next_offset: int) -> bool:
    partition = topics.of_run(run_id)
    return store.streams.ends([partition]).get(partition) == next_offset


def _changed_at_ms(store: Store, version: int) -> int:
    """When the budgets reached this version, by the broker's clock."""
    return next(iter(store.streams.read(topics.BUDGETS, version - 1))).time_ms


def _runs_to_pause(fleet: Fleet, label: Label, budget: LabelBudget) -> dict[str, str]:
    """The label's unfinished runs that must be paused, each with the reason."""
    unfinished = fleet.db.execute(
        "SELECT run_id, unpriced FROM unfinished CROSS JOIN spend USING (run_id) "
        "WHERE key = ? AND value = ?",
        label,
    ).fetchall()
    if not unfinished or not budget.limits:
        return {}
    name = "=".join(label)
    command = f"agent-journal budget --label {shlex.quote(name)}"
    found = near_limits(budget.limits, usage_of(fleet.db, label).spend)
    if found and found[0].exhausted:
        flag = f"--{found[0].name.replace('_', '-')}"
        why = f"The budget of {name} is spent ({found[0]}): raise it with `{command} {flag} N`."
        return {run_id: why for run_id, _ in unfinished}
    for usage in found:
        _warn(fleet, label, budget.version, usage)
    why = (
        f"The dollar budget of {name} needs the price of this run's model, which is not known: "
        f"`{command} --clear`, and budget tokens."
    )
    reasons = {_NO_PRICE: why} if "cost_usd" in budget.limits else {}
    if budget.limits.keys() & {"tokens", "cost_usd"}:
        reasons[_NO_USAGE] = (
            f"A reply in this run has no usage, so the budget of {name} cannot be kept: have the "
            f"provider report usage and resume the run, or `{command} --clear` and budget steps."
        )
    return {run: reasons[unpriced] for run, unpriced in unfinished if unpriced in reasons}


def _warn(fleet: Fleet, label: Label, version: int, usage: BudgetUsage) -> None:
    """An alarm belongs to a run, so one of the label's running runs gets it."""
    ctx = next((ctx for ctx in fleet.awake if label in ctx.state.labels.items()), None)
    alarm_id = f"label-budget-{usage.name}-{version}"
    if ctx and fleet.db.execute("INSERT OR IGNORE INTO warnings VALUES (?)", (alarm_id,)).rowcount:
        warning = alarm("budget", ctx.state.seq, f"Runs with {'='.join(label)} have used {usage}.")
        signals.raise_alarm(
            store_of(fleet), run_of(ctx), warning.model_copy(update={"id": alarm_id})
        )


def _send(fleet: Fleet, run_id: str, next_offset: int, command: Command) -> None:
    """Send a command. Its id comes from the run's offset, so two instances' copies count as one."""
    header = {"id": f"{BUDGETS_SENDER}-{command.action}-{next_offset}", "sender": BUDGETS_SENDER}
    header["origin"] = BUDGETS_SENDER
    with suppress(UsageError):  # the run is archived or deleted
        signals.send(store_of(fleet), run_id, command.model_copy(update=header))
    fleet.db.execute(
        "UPDATE unfinished SET stopped = ?, paused_under = ?, next_offset = next_offset + 1 "
        "WHERE run_id = ?",
        (command.action == "pause", command.value, run_id),
    )
