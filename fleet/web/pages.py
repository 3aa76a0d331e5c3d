"""The routes under `/page/`. Only the web page uses them, so any release may change them."""

import shlex
import time
from collections import Counter

from starlette.requests import Request

from agent_journal.consumers.builtin.inbox import awaited
from agent_journal.consumers.query.calls import (
    count_answers,
    count_effects,
    list_answers,
    list_effects,
)
from agent_journal.consumers.query.inbox import count_inbox, list_inbox, needing_worker
from agent_journal.consumers.query.runs import (
    Order,
    count_runs,
    filter_choices,
    list_alarms,
    list_runs,
)
from agent_journal.consumers.query.selection import Page, Selection
from agent_journal.consumers.query.spend import over_time, spend_by
from agent_journal.fleet.web import cards, params, run_view
from agent_journal.fleet.web.access import approval_refusal, require_in_scope
from agent_journal.fleet.web.comparison import read_sides, side_by_side
from agent_journal.fleet.web.excerpts import LISTED_MAX, LONG_CHARS, excerpt
from agent_journal.fleet.web.http import Json, Query
from agent_journal.fleet.web.notices import alarm_summary
from agent_journal.fleet.web.selecting import select
from agent_journal.fleet.web.state import history_from_checkpoint, state_of
from agent_journal.fleet.web.transcript import shown_texts, unapplied_alarms
from agent_journal.replay.debug.search import Phrase
from agent_journal.replay.render import alarm_json
from agent_journal.replay.summary import HistoryNeeded
from agent_journal.schemas.limits import fit
from agent_journal.schemas.signals import Alarm

ONE_LINE_CHARS = 300
ATTENTION_LINES_PER_KIND = 4
TASK_CHARS_MAX = 100
# The keys of a run's row that its status badge needs.
_STANDING = ("status", "reason", "outcome", "needs_worker", "silent")
# These alarms report harm outside the journal, so they stay listed after their run has finished.
_LASTING_ALARMS = ("repeated_effect", "late_result")
_LASTING_S = 7 * 86400


def status(request: Request, _: Query) -> Json:
    """The data for the top bar."""
    server = state_of(request)
    waiting = count_inbox(select(request), chats=False)
    address = server.journal.address
    name = address if "://" in address else address.rstrip("/").rpartition("/")[2]
    return {"journal": name, "waiting": waiting, "reading": not server.consumers.caught_up}


def choices(request: Request, _: Query) -> Json:
    return filter_choices(select(request))


def fleet(request: Request, query: params.RunsQuery) -> Json:
    selection = select(request, query)
    everything = select(request)
    any_status = selection.with_filter(statuses=())
    alarms = Counter(alarm.run_id for alarm in selection.views.alarms())
    rows = list_runs(selection, query.page, Order(query.sort, query.reverse))
    return _needs_attention(any_status, ATTENTION_LINES_PER_KIND, ONE_LINE_CHARS) | {
        "runs": [row | {"alarms": alarms[row["run_id"]]} for row in rows],
        "counts": count_runs(any_status),
        "activity": over_time(selection),
        "is_filtered": any_status.wanted != everything.wanted,
        "is_empty": not rows and not list_runs(everything, Page(1)),
        "journal_flag": _journal_flag(request),
    }


def spend(request: Request, query: params.SpendQuery) -> Json:
    selection = select(request, query)
    return {
        "rows": spend_by(selection, query.by, query.page),
        "activity": over_time(selection),
    }


def inbox(request: Request, query: params.ListQuery) -> Json:
    selection = select(request)
    result = _needs_attention(selection, query.limit, LONG_CHARS)
    chats = list_inbox(selection, Page(query.limit), chats=True)
    result["totals"]["chats"] = count_inbox(selection, chats=True)
    return result | {
        "inbox": _with_refusals(request, result["inbox"]),
        "chats": [cards.card_json(item, LONG_CHARS) for item in chats],
        "journal_flag": _journal_flag(request),
    }


def effects(request: Request, query: params.EffectsQuery) -> Json:
    selection = select(request, query)
    rows = list_effects(selection, query.wanted, query.page)
    return {
        "rows": [row | {"args": excerpt(row["args"])} for row in rows],
        "counts": count_effects(selection, query.wanted),
    }


def answers(request: Request, query: params.AnswersQuery) -> Json:
    selection = select(request, query)
    rows = list_answers(selection, query.wanted, query.page)
    for row in rows:
        row["args"] = excerpt(row["args"])
        row["value"] = None if row["value"] is None else excerpt(row["value"])["text"]
    return {"rows": rows, "counts": count_answers(selection, query.wanted)}


def outline(request: Request, _: Query) -> Json:
    """One run as a whole: its status, its open questions, its relatives and its timeline.

    A long run loads in stages, and the page repeats the request while `reading` is set.
    """
    run_id = request.path_params["run_id"]
    alarms = _alarms_of(request)
    visible = select(request)
    with state_of(request).runs.use(run_id, partial=True) as history:
        result = run_view.outline(history, alarms)
        tasks = run_view.child_tasks(history)
        is_partial = history.is_partial
        # While it loads, an event that is not loaded yet may have answered the questions.
        items = [] if is_partial else awaited(history.run)[:LISTED_MAX]
        result["inbox"] = [cards.card_json(item, LONG_CHARS) for item in items]
        result["unapplied"] = cards.unapplied_json(history.run)
    result["reading"] = None
    if is_partial:
        [latest] = list_runs(visible.with_filter(run_ids=[run_id])) or [{}]
        result |= {key: latest[key] for key in _STANDING if key in latest}
        result["reading"] = {"of": latest.get("seq")}
    children = {row["run_id"]: row for row in list_runs(visible.with_filter(run_ids=tasks))}
    forks = list_runs(visible.with_filter(forks_of=run_id), Page(LISTED_MAX), Order("started"))
    return result | {
        "inbox": _with_refusals(request, result["inbox"]),
        "alarms": [_alarm_json(alarm) for alarm in alarms[:LISTED_MAX]],
        "children": [_child_json(each, task, children.get(each)) for each, task in tasks.items()],
        "forks": [_pick(fork, "run_id", "parent", *_STANDING) for fork in forks],
        "journal_flag": _journal_flag(request),
    }


def snapshot(request: Request, query: params.SnapshotQuery) -> Json:
    """One run after one event: its state, the end of its transcript, and the chosen panel."""
    alarms = _alarms_of(request, refresh=False)
    with state_of(request).runs.use(request.path_params["run_id"], query.seq) as history:
        return run_view.snapshot(history, query, alarms)


def early_snapshot(request: Request, query: params.SnapshotQuery) -> Json:
    """`snapshot` of an event that loading has not reached. Empty if no checkpoint can give it."""
    store = state_of(request).store
    run_id = request.path_params["run_id"]
    try:
        history = history_from_checkpoint(store, run_id, query.seq or 1, query.entries)
        return run_view.snapshot(history, query, _alarms_of(request, refresh=False))
    except HistoryNeeded:
        return {}


def find(request: Request, query: params.FindQuery) -> Json:
    """The nearest event before or after `seq` that shows a text. The search wraps around."""
    phrase = Phrase(query.text)
    with state_of(request).runs.use(request.path_params["run_id"]) as history:
        alarms = unapplied_alarms(history, _alarms_of(request, refresh=False))
        if query.side == "previous":
            events = (history.events[query.seq - 1 :] + history.events[: query.seq - 1])[::-1]
        else:
            events = history.events[query.seq :] + history.events[: query.seq]
        hits = (phrase.first_in(each.seq, shown_texts(history, each, alarms)) for each in events)
        return {"seq": next((hit.seq for hit in hits if hit), None)}


def closed(request: Request, query: params.ItemQuery) -> Json:
    """Why a card is no longer in the inbox. It is null if the card is still open."""
    with state_of(request).runs.use(request.path_params["run_id"]) as history:
        return {"why": cards.why_closed(history, query.seq)}


def budget(request: Request, query: params.BudgetQuery) -> Json:
    store = state_of(request).store
    run = store.load(request.path_params["run_id"])
    found = cards.own_budget(run) if query.own else cards.budget_in_force(store, run)
    require_in_scope(request, found["run_id"])
    return found


def diff(request: Request, query: params.DiffQuery) -> Json:
    """Two runs side by side. It is empty if no other run is named, and this one is not a fork."""
    sides = read_sides(request, query.run)
    if sides is None:
        return {}
    result = side_by_side(*sides)
    for side in (result["left"], result["right"]):
        with state_of(request).runs.use(side["run_id"]) as history:
            side["lacks_cost"] = history.run.state.lacks_cost
    return result


def _needs_attention(selection: Selection, limit: int, chars: int) -> Json:
    """Inbox items, runs that need a worker, and alarms: `limit` of each, and their totals."""
    alarms = [alarm for alarm, status in list_alarms(selection) if _is_listed(alarm, status)]
    items = list_inbox(selection, Page(limit), chats=False)
    runs, run_count = needing_worker(selection, limit)
    item_count = count_inbox(selection, chats=False)
    return {
        "inbox": [cards.card_json(item, chars) for item in items],
        "workers": [run | {"idle_s": None} for run in runs],
        "alarms": [_alarm_json(alarm) for alarm in alarms[:limit]],
        "totals": {"inbox": item_count, "workers": run_count, "alarms": len(alarms)},
    }


def _with_refusals(request: Request, items: list[Json]) -> list[Json]:
    return [item | {"refusal": approval_refusal(request, item)} for item in items]


def _is_listed(alarm: Alarm, run_status: str) -> bool:
    if alarm.kind == "silent":  # silent workers have their own list, which they leave on recovery
        return False
    is_recent = time.time() - alarm.time.timestamp() < _LASTING_S
    return run_status != "finished" or (alarm.kind in _LASTING_ALARMS and is_recent)


def _alarms_of(request: Request, *, refresh: bool = True) -> list[Alarm]:
    alarms = state_of(request).alarms(refresh=refresh)
    return [alarm for alarm in alarms if alarm.run_id == request.path_params["run_id"]]


def _alarm_json(alarm: Alarm) -> Json:
    return alarm_json(alarm) | {"evidence": None, "summary": alarm_summary(alarm)}


def _child_json(run_id: str, task: str | None, row: Json | None) -> Json:
    """A child is named by the task that its call describes, or else by its goal."""
    name = task or (row["goal"] if row else "")
    title = fit(" ".join(name.split()), TASK_CHARS_MAX)
    return {"run_id": run_id, "task": title} | (_pick(row, *_STANDING) if row else {})


def _pick(row: Json, *keys: str) -> Json:
    return {key: row[key] for key in keys}


def _journal_flag(request: Request) -> str:
    """What a command that the page suggests needs in order to use this journal."""
    return f"--journal {shlex.quote(state_of(request).journal.address)}"
