"""A recorded run as a regression test."""

from dataclasses import replace

import pytest

from agent_journal.fleet.scripted import call, say
from agent_journal.fleet.scripted.script import is_side_request
from agent_journal.producer import Agent, Budget, Recovery, assert_replays, tool
from agent_journal.schemas import UsageError
from support import MODEL
from support.debugging import GOAL, hasty, refund_agent, wrong_refund


@pytest.fixture
def api(journal, ledger, model):
    api = model(hasty)
    wrong_refund(journal, ledger)
    return api


def test_an_unchanged_agent_passes_with_no_model_effect_or_write(journal, ledger, api, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")

    state = assert_replays(refund_agent(ledger), journal, "night")

    assert (state.outcome, state.result) == ("succeeded", "Refunded.")
    assert (len(api.requests), len(ledger.lines), journal.run_ids()) == (3, 2, ["night"])


def refund(order: str, cents: int = 0) -> str:
    """Refund an order."""


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (
            lambda a: replace(a, system="You handle returns."),
            r"(?s)Request 1 .* at system:.*returns",
        ),
        (lambda a: replace(a, max_tokens=5), "Request 1 .* at max_tokens"),
        (lambda a: replace(a, tools=[a.tools[0], refund]), r"tools\[1\].input_schema.properties"),
        (lambda a: replace(a, recovery=Recovery(reset_every=2)), r"Request 3 .* at messages\[5\]"),
    ],
    ids=["prompt", "parameter", "tool", "behaviour"],
)
def test_a_changed_agent_fails_at_the_first_request_that_differs(
    journal, ledger, api, change, says
):
    with pytest.raises(AssertionError, match=says):
        assert_replays(change(refund_agent(ledger)), journal, "night")

    assert len(ledger.lines) == 2


def test_a_fork_with_the_fix_guards_the_fix(journal, ledger, api):
    fixed = refund_agent(ledger, system="Match exactly.")
    journal.fork("night", 6, id="fix", agent=fixed, recorded=True)
    fixed.run(journal, "fix")

    assert assert_replays(fixed, journal, "fix").calls[-1].args == {"order": "A71"}
    with pytest.raises(AssertionError, match="at system"):
        assert_replays(refund_agent(ledger), journal, "fix")


def test_what_people_said_and_decided_is_played_back(journal, ledger, model):
    model(say("Which?"), call("pay"), say("It was denied."), say("Bye."))
    agent = Agent(MODEL, [tool(name="pay", approval=True)(lambda: ledger.add("paid"))], chat=True)
    agent.run(journal, "r", "Hello")
    journal.say("r", "Pay it")
    journal.deny("r", agent.run(journal, "r").calls[0].id, "too much")
    agent.run(journal, "r")
    journal.say("r", "Thanks")
    recorded = agent.run(journal, "r")

    assert assert_replays(agent, journal, "r").messages == recorded.messages
    with pytest.raises(AssertionError, match="today's agent is finished"):
        assert_replays(replace(agent, chat=False), journal, "r")
    assert ledger.lines == []


def test_a_run_with_nudges_resets_and_a_raised_budget_replays(journal, ledger, model):
    model(lambda request: say("Notes.") if is_side_request(request) else call("refund", order="A"))
    recovery = Recovery(drift_gate=False)
    agent = refund_agent(ledger, budget=Budget(steps=3), recovery=recovery)
    assert agent.run(journal, "r", GOAL).reason == "budget"
    journal.budget("r", Budget(steps=13))
    recorded = agent.run(journal, "r")
    assert recorded.context.reason == "reset"

    assert assert_replays(agent, journal, "r").totals.model_turns == recorded.totals.model_turns
    with pytest.raises(AssertionError, match="Request"):
        assert_replays(replace(agent, recovery=replace(recovery, ladder=("nudge",))), journal, "r")


def test_a_run_with_no_turn_is_refused_rather_than_passed(journal, ledger):
    agent = refund_agent(ledger)
    agent.queue(journal, "r", GOAL)

    with pytest.raises(UsageError, match="can test nothing"):
        assert_replays(agent, journal, "r")
