"""Filters, spend, effects and answers: the same questions through the CLI and the API."""

import csv
import io
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest

from agent_journal.consumers.query.calls import count_effects, list_answers, list_effects
from agent_journal.consumers.query.inbox import count_inbox, list_inbox
from agent_journal.consumers.query.runs import (
    Order,
    changed_runs,
    count_runs,
    filter_choices,
    list_alarms,
    list_runs,
)
from agent_journal.consumers.query.selection import WHOLE, RunFilter
from agent_journal.consumers.query.spend import over_time, spend_by, total_spend
from agent_journal.consumers.view import view_path
from agent_journal.producer import Journal, Paused
from agent_journal.producer.journal import store_of
from support import MODEL, wait_for
from support.commands import printed, raise_alarm
from support.web import (
    ask_approval,
    finished_run,
    go_silent,
    leave_in_doubt,
    query,
    reply,
    serving,
    ship,
)

FORMULA = "=HYPERLINK(1)"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Journal(tmp_path_factory.mktemp("journal")) as journal:
        finished_run(journal, "a1", "A1", "A2", "missing", team="a", env="prod")
        finished_run(journal, "b1", "B1", team="b", env="prod")
        with journal.open_run("b2", "Ship", labels={"team": "b", "env": "test"}) as run:
            run.turn("known", lambda: reply("Shipping."))
            run.turn("unknown", lambda: reply("Shipping.") | {"model": "home-made"})
            run.call("send", ship, {"order": "Ärger-7"})
        ask_approval(journal, "c1", team="c")
        ask_approval(journal, "c2", 900, team="c")
        journal.deny("c2", "pay", comment=FORMULA, by="ann")
        journal.abort("c2")
        raise_alarm(journal, "b1", "odd", 1, "Odd.")
        yield journal


def ids(journal, *more, **fields):
    return [row["run_id"] for row in query(journal, list_runs, *more, **fields)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"labels": [("team", "a"), ("team", "b")]}, ["b2", "b1", "a1"]),
        ({"labels": [("team", "a"), ("team", "b"), ("env", "prod")]}, ["b1", "a1"]),
        ({"outcomes": ["aborted", "failed"]}, ["c2"]),
        ({"models": ["home-made"]}, ["b2"]),
        ({"alarm_kinds": ["odd"]}, ["b1"]),
        ({"agents": ["nobody"]}, []),
        ({"text": "äRGER"}, ["b2"]),
        ({"labels": [("team", "\ud83d")]}, []),
        ({"until": timedelta(hours=1)}, []),
        ({"scope": [("team", "b")], "labels": [("team", "a")]}, []),
    ],
    ids=str,
)
def test_a_run_must_pass_every_field_and_any_value_of_one(fleet, fields, expected):
    assert ids(fleet, **fields) == expected


def test_unknown_values_sort_last_in_both_directions(fleet):
    assert ids(fleet, WHOLE, Order("cost")) == ["a1", "b1", "b2", "c1", "c2"]
    assert ids(fleet, WHOLE, Order("cost", reverse=True)) == ["b1", "b2", "a1", "c1", "c2"]


def test_no_query_tells_of_a_run_outside_the_scope(fleet):
    def asked(ask, *more):
        return query(fleet, ask, *more, scope=[("team", "a"), ("team", "z")])

    assert [row["run_id"] for _, row in asked(changed_runs, 0, 100)] == ["a1"]
    assert asked(list_effects) == asked(list_answers) == asked(list_inbox) == []
    assert (asked(count_inbox), list(asked(list_alarms))) == (0, [])
    assert (sum(asked(count_runs).values()), sum(asked(count_effects).values())) == (1, 0)
    assert asked(total_spend)["turns"] == sum(b["turns"] for b in asked(over_time)["bars"]) == 3
    assert [row["value"] for row in asked(spend_by, "team")] == ["a"]
    assert asked(filter_choices)["label"] == ["env=prod", "team=a"]
    scoped = RunFilter(scope=[("team", "a"), ("team", "z")])
    assert [scoped.in_scope(x) for x in ({"team": "z"}, {"team": "b"}, {})] == [True, False, False]


def test_spend_adds_up_by_any_key_and_says_what_it_lacks(fleet, cli):
    turn_usd = fleet.state("b1").totals.cost_usd

    def sums(key, *flags):
        rows = cli.json("spend", "--by", key, *flags, "--journal", fleet.address)
        return [(row["value"], row["cost_usd"], row["unpriced_turns"]) for row in rows]

    assert sums("team") == [("a", pytest.approx(3 * turn_usd), 0), ("b", 2 * turn_usd, 1)]
    assert sums("model", "--label", "team=b") == [(MODEL, 2 * turn_usd, 0), ("home-made", None, 1)]
    assert "plus 1 turn(s) whose cost is unknown" in cli("spend", "--journal", fleet.address).stdout
    days = printed(fleet, "spend", "--by", "day")
    assert sum(day["turns"] for day in days) == 6
    assert days[-1]["value"] == fleet.state("a1").started.time.date().isoformat()
    assert query(fleet, total_spend, models=[MODEL], run_ids=["b2"])["unpriced_turns"] == 0
    by_tool = printed(fleet, "spend", "--by", "tool")
    tools = {row["value"]: (row["calls"], row["errors"]) for row in by_tool}
    assert tools == {"lookup": (4, 1), "ship": (1, 0), "refund": (1, 0)}


@pytest.mark.parametrize("text", ["ship:är", "SHIP", "ger-7", "b2"])
def test_an_effect_is_found_by_key_tool_argument_or_run_and_points_at_its_result(fleet, text):
    [effect] = printed(fleet, "effects", "--search", text)

    assert effect["result_seq"] == fleet.state("b2").calls_by_id["send"].outcome.seq


def test_the_api_gives_what_the_commands_print(fleet):
    with serving(fleet) as site:
        spend = site.get("/api/spend?by=env&label=team=b&label=team=c")
        table = site.ask("/api/answers?format=csv&sender=ann")

        assert spend["spend"] == printed(fleet, "spend", "--by", "env", "--label", "team=b")
        assert (spend["total"]["turns"], spend["total"]["unpriced_turns"]) == (3, 1)
        assert site.get("/api/answers?decision=deny")["answers"] == printed(fleet, "answers", "c2")
        assert site.get("/api/effects?key=ship:A1")["effects"] == []
    [row] = csv.DictReader(io.StringIO(table.text))
    assert (row["comment"], row["args"]) == (f"'{FORMULA}", '{"order": "A1", "cents": 900}')


def test_the_first_answer_of_a_new_server_covers_the_whole_journal(journal):
    with journal.open_run("r", "Ship") as run:
        run.call("send", ship, {"order": "A1"})

    with serving(journal) as site:
        assert [row["run_id"] for row in site.get("/api/effects?key=ship:A1")["effects"]] == ["r"]
        assert [row["run_id"] for row in site.get("/api/runs?search=shipped")["runs"]] == ["r"]


def test_an_answer_is_listed_with_the_time_at_which_it_was_given(journal):
    ask_approval(journal, "r")
    journal.approve("r", "pay", comment="Fine", by="ann")
    answered = datetime.now(UTC)
    [waiting] = printed(journal, "answers")
    [run] = printed(journal, "runs")

    ask_approval(journal, "r")

    assert [(each["action"], each["sender"]) for each in run["pending"]] == [("approve", "ann")]
    assert printed(journal, "answers") == [waiting | {"applied_seq": 5}]
    assert (waiting["applied_seq"], waiting["call"], waiting["tool"]) == (None, "pay", "refund")
    assert datetime.fromisoformat(waiting["time"]) <= answered


def test_a_doubt_that_is_settled_after_its_run_is_listed_and_a_fork_repeats_no_answer(journal):
    leave_in_doubt(journal, "doubt")
    journal.abort("doubt")
    journal.resolve("doubt", "charge", done=True, result={"id": 7}, by="bo")
    ask_approval(journal, "asks")
    journal.approve("asks", "pay")
    with suppress(Paused):
        journal.fork("asks", ask_approval(journal, "asks").seq - 1, id="copy")

    rows = printed(journal, "answers")

    assert [(r["run_id"], r["decision"], r["value"]) for r in rows] == [
        ("asks", "approve", None),
        ("doubt", "done", {"id": 7}),
    ]


def test_a_run_whose_worker_is_silent_does_not_read_running(journal, cli):
    go_silent(journal, "quiet")

    [row] = wait_for(lambda: printed(journal, "runs", "--status", "silent"))

    assert (row["needs_worker"], ids(journal, statuses=["active"])) == (True, [])
    shown = cli("runs").stdout
    assert "needs a worker" in shown
    assert "running" not in shown
    replayed = cli("replay", "quiet").stdout
    assert "needs a worker" in replayed
    assert "running" not in replayed
    [state] = cli.json("replay", "quiet")
    assert (state["silent"], state["needs_worker"]) == (True, True)


def test_a_view_of_another_version_is_filled_again(journal):
    finished_run(journal, "r", "A1")
    before = query(journal, total_spend)
    with closing(sqlite3.connect(view_path(store_of(journal), "progress"))) as db:
        db.executescript("PRAGMA user_version = 0; DROP TABLE turns")

    assert query(journal, total_spend) == before


def test_delete_refuses_two_values_of_one_label(fleet, cli):
    flags = ("--label", "team=a", "--label", "team=b", "--yes", "--journal", fleet.address)

    assert "two values" in cli("delete", *flags, status=2).stderr
