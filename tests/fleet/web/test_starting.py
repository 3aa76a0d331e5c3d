"""Starting runs and sending them events over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_journal.fleet.scripted import say
from agent_journal.producer import Agent, Budget, program
from support import MODEL
from support.programs import assert_verifies, work_until_idle
from support.web import ask_approval


@program
def collect(run, cents: int):
    return cents - run.wait_for("paid", timeout=3600)


def test_a_program_is_started_once_waits_outside_the_inbox_and_gets_its_event(site):
    body = {"agent": "collect", "id": "c", "input": {"cents": 500}, "labels": {"team": "a"}}
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: site.post("/api/runs", **body), range(6)))
    assert sorted(answer.status for answer in answers) == [200] * 5 + [201]

    work_until_idle(site.journal, collect)
    row = site.listed("c")
    assert (row["reason"], row["needs_person"], row["labels"]) == ("event", False, {"team": "a"})
    assert row["wakes_at"] == site.get("/api/runs/c")["wakes_at"] is not None
    assert "c" not in [item["run_id"] for item in site.get("/api/inbox")["inbox"]]

    sent = [site.post("/api/runs/c/send", name="paid", data=200, id="e").json for _ in range(2)]
    work_until_idle(site.journal, collect)

    assert [each["is_new"] for each in sent] == [True, False]
    assert site.get("/api/runs/c")["result"] == 300
    assert site.post("/api/runs", **body).json["status"] == "finished"
    assert_verifies(site.journal, "c")


def test_a_worker_fails_a_run_whose_input_does_not_fit(site, model):
    model(say("Done."))
    site.post("/api/runs", agent="collect", id="bad", input={"cents": "many"})
    site.post("/api/runs", agent="clerk", id="no-goal", input={"cents": 1})

    work_until_idle(site.journal, [collect, Agent(MODEL, name="clerk")])

    bad, no_goal = (site.get(f"/api/runs/{run_id}") for run_id in ("bad", "no-goal"))
    assert (bad["outcome"], no_goal["outcome"]) == ("failed", "failed")
    assert "cents: Input should be a valid integer" in bad["reason"]
    assert "give it a goal" in no_goal["reason"]


def test_an_agents_own_budget_supplies_the_limits_that_the_request_leaves_out(site, model):
    model(say("Done."))
    site.post("/api/runs", agent="greeter", id="g", goal="Greet", budget={"steps": 9})
    site.post("/api/runs/g/budget", tokens=9000)
    site.post("/api/runs/g/say", text="In French")
    budget = Budget(steps=2, tokens=1, cost_usd=1)

    work_until_idle(site.journal, Agent(MODEL, name="greeter", budget=budget))

    state = site.get("/api/runs/g")
    assert state["limits"] == {"steps": 9, "tokens": 9000, "cost_usd": 1}
    assert [each["content"] for each in state["messages"][:2]] == ["Greet", "In French"]


@pytest.mark.parametrize(
    "body",
    [
        {"id": "no-agent"},
        {"agent": "a", "id": "no spaces"},
        {"agent": "a", "id": ""},
        {"agent": "a", "goal": " "},
        {"agent": "a", "goal": "Both", "input": {}},
        {"agent": "a", "input": [1]},
        {"agent": "a", "budget": {"steps": -1}},
    ],
)
def test_a_bad_request_starts_nothing(site, body):
    before = site.journal.run_ids()

    assert site.post("/api/runs", **body).status == 400
    assert site.journal.run_ids() == before


def test_an_approval_can_correct_the_arguments(site):
    ask_approval(site.journal, "refund")
    [call] = site.get("/api/runs/refund")["calls"]

    answer = site.post("/api/runs/refund/approve", call=call["id"], args={"cents": 1})

    assert (answer.status, answer.json["decision"]) == (200, "amend")
