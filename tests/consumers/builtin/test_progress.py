"""The progress view: rows, the inbox, and activity over time."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from agent_journal.consumers.builtin.inbox import awaited
from agent_journal.consumers.query.runs import list_runs
from agent_journal.consumers.query.selection import Page
from agent_journal.consumers.query.spend import over_time
from agent_journal.producer import Budget, Paused
from agent_journal.producer.journal import store_of
from support.commands import command
from support.fleet import rows_of
from support.web import ask_approval, finished_run, leave_in_doubt, look_up, query


def kinds_awaited(journal, run_id):
    return [item["kind"] for item in awaited(store_of(journal).load(run_id))]


def test_a_row_has_the_runs_totals_and_a_limit_applies_after_the_filters(journal):
    state = finished_run(journal, "a", "A1", "missing")
    finished_run(journal, "b")

    [row] = query(journal, list_runs, Page(1), run_ids=["a"])
    assert query(journal, list_runs, run_ids=[]) == []

    assert (row["steps"], row["tool_errors"], row["input_tokens"]) == (2, 1, 2000)
    assert (row["outcome"], row["cost_usd"]) == ("succeeded", state.totals.cost_usd)


def test_an_answer_takes_its_question_out_of_the_inbox_with_no_worker_alive(journal):
    ask_approval(journal, "asks")
    leave_in_doubt(journal, "doubts")
    with suppress(Paused), journal.open_run("spent", "Spend", budget=Budget(steps=1)) as run:
        look_up(run, "A1", "A2")
    run_ids = ("asks", "doubts", "spent")
    assert [kinds_awaited(journal, r) for r in run_ids] == [["approval"], ["in_doubt"], ["budget"]]

    journal.approve("asks", "pay")
    journal.resolve("doubts", "charge", done=True)
    journal.budget("spent", Budget(steps=5))

    assert [kinds_awaited(journal, run_id) for run_id in run_ids] == [[], [], []]


def test_a_doubt_outlasts_its_run_and_an_approval_does_not(journal):
    ask_approval(journal, "asks")
    leave_in_doubt(journal, "doubts")

    for run_id in ("asks", "doubts"):
        journal.abort(run_id)

    assert (kinds_awaited(journal, "asks"), kinds_awaited(journal, "doubts")) == ([], ["in_doubt"])


def test_activity_counts_each_turn_once_across_restarts_and_forks(journal):
    with journal.open_run("r", "Look") as run:
        look_up(run, "A1")
        command(journal, "consume", "progress", "--until-idle")
        look_up(run, "missing")
    journal.fork("r", 8, id="copy")

    bars = query(journal, over_time, since=timedelta(hours=1))["bars"]
    assert query(journal, over_time, since=datetime.now(UTC) + timedelta(hours=1))["bars"] == []

    sums = [sum(bar[key] or 0 for bar in bars) for key in ("turns", "errors", "tokens", "cost_usd")]
    assert sums == [2, 1, 2100, pytest.approx(run.state.totals.cost_usd)]


def test_revisions_still_rise_after_the_view_is_rebuilt(journal):
    finished_run(journal, "r")
    revisions = []

    for _ in range(2):
        command(journal, "consume", "progress", "--rebuild", "--until-idle")
        [(revision,)] = rows_of(journal, "progress", "SELECT revision FROM runs")
        revisions.append(revision)

    assert revisions[0] < revisions[1]
