"""What is particular to the OpenAI Agents SDK."""

import asyncio
import json
import re
import sys
from contextlib import closing
from dataclasses import dataclass

import agents
import openai
import pytest
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStdio
from front_ends.drivers import OPENAI_MODEL, async_client, openai_agent
from front_ends.shop import GOAL, TOOLS, email, refund

from agent_journal.adapters.openai_agents import JournalRunner
from agent_journal.fleet.scripted import Reply, call, say, turns_in, use
from agent_journal.producer import Paused, Policy
from agent_journal.schemas import UsageError
from support import ROOT
from support.commands import command
from support.messages import text_in
from support.programs import approve_and_resume, assert_verifies, statuses

REFUND = call("refund", order="A1", cents=500)
END = say("Refunded in full.")
APPROVED = {"refund": Policy(approval=True)}

pytestmark = pytest.mark.usefixtures("ledger")


@dataclass
class Receipt:
    cents: int


@pytest.fixture
def run_sync(journal):
    def run_it(agent, policies=None, **options):
        with journal.open_run("r"):
            result = JournalRunner(policies).run_sync(agent, GOAL, **options)
        assert_verifies(journal)
        return result

    return run_it


def test_handoffs_in_a_cycle_are_journaled_with_who_spoke(run_sync, model, journal, ledger):
    api = model(call("transfer_to_billing"), REFUND, call("transfer_to_support"), END)
    billing = openai_agent(TOOLS, name="billing", instructions="Handle money.")
    support = openai_agent([], handoffs=[agents.handoff(billing)])
    billing.handoffs = [support]

    result = approve_and_resume(journal, lambda: run_sync(support, APPROVED))

    turns = [event for event in journal.events("r") if event.type == "ModelTurn"]
    speakers = re.findall(r"assistant \((\w+)\)", command(journal, "replay", "r"))
    assert speakers == ["support", "billing", "billing", "support"]
    assert journal.state("r", to=turns[1].seq - 1).request["instructions"] == "Handle money."
    assert result.last_agent is support
    assert (len(api.requests), ledger.lines) == (4, ["refund A1 500"])
    assert journal.state("r").open_calls == {}


def test_agents_as_tools_run_in_parallel_and_resume(run_sync, model, journal, ledger, cli):
    def script(request):
        task = request["input"][0]["content"]
        both = Reply([use("clerk", input="A1"), use("clerk", input="B2")])
        replies = [both, END] if task == GOAL else [call("refund", order=task, cents=5), say(task)]
        return replies[turns_in(request)]

    api = model(script)
    support = openai_agent([openai_agent(TOOLS, name="clerk").as_tool("clerk", "Do a task.")])
    needs_approval = {"refund": Policy(approval=lambda args: args["order"] == "B2")}

    approve_and_resume(journal, lambda: run_sync(support, needs_approval))

    assert (len(api.requests), sorted(ledger.lines)) == (6, ["refund A1 5", "refund B2 5"])
    first, second = journal.state("r").calls[:2]
    assert (first.result, second.result) == ("A1", "B2")
    assert f"assistant (clerk, in {second.id})\n       B2" in cli("replay", "r").stdout


def test_guardrails_that_run_agents_at_the_same_time_are_journaled(run_sync, model):
    def guardrail(name):
        async def check(_context, _agent, text):
            verdict = await agents.Runner.run(openai_agent([], name=name), text)
            return agents.GuardrailFunctionOutput(verdict.final_output, tripwire_triggered=False)

        return agents.InputGuardrail(check)

    api = model(END)
    agent = openai_agent([], input_guardrails=[guardrail("topic"), guardrail("tone")])

    assert [run_sync(agent).final_output for _ in range(2)] == ["Refunded in full."] * 2
    assert len(api.requests) == 3


def test_its_own_approvals_land_in_the_inbox_together(run_sync, model, journal, ledger):
    async def is_large(_context, args, _call_id):
        return args["cents"] > 100

    refunds = [use("refund", order="A1", cents=cents) for cents in (500, 5)]
    model(Reply([*refunds, use("email", text="Hi")]), END)
    tools = [
        agents.function_tool(refund, needs_approval=is_large),
        agents.function_tool(email, needs_approval=True),
    ]
    with pytest.raises(Paused):
        run_sync(openai_agent(tools))
    assert statuses(journal) == ["awaiting_approval", "ok", "awaiting_approval"]

    for question in journal.state("r").open_questions.values():
        journal.approve("r", question.asked.call)

    assert run_sync(openai_agent(tools)).interruptions == []
    assert sorted(ledger.lines) == ["email Hi", "refund A1 5", "refund A1 500"]


@pytest.mark.parametrize("chat", [False, True], ids=["responses", "chat_completions"])
def test_a_stream_is_live_at_first_and_whole_on_replay(model, journal, ledger, chat):
    api = model(REFUND, END)

    async def stream():
        provider = agents.OpenAIProvider(openai_client=async_client(openai), use_responses=not chat)
        config = agents.RunConfig(model_provider=provider)
        agent = openai_agent(TOOLS, model=OPENAI_MODEL)
        async with journal.open_run("r"):
            result = JournalRunner(APPROVED).run_streamed(agent, GOAL, run_config=config)
            raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        return [each.delta for each in raw if each.type == "response.output_text.delta"]

    live = approve_and_resume(journal, lambda: asyncio.run(stream()))

    assert (len(live), asyncio.run(stream())) == (2, ["".join(live)])
    assert (len(api.requests), ledger.lines) == (2, ["refund A1 500"])
    assert all(turn.usage.output_tokens for turn in journal.state("r").named_turns.values())


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_session_has_each_item_once_after_a_resume(model, journal, tmp_path, is_streamed):
    api = model(say("Hello."), call("email", text="Hi"), REFUND, END)

    async def chat():
        session = agents.SQLiteSession("s", tmp_path / "sessions.db")
        runner, agent = JournalRunner(APPROVED), openai_agent(TOOLS)
        with closing(session):
            async with journal.open_run("r"):
                await runner.run(agent, "Hi.", session=session)
                if is_streamed:
                    result = runner.run_streamed(agent, GOAL, session=session)
                    [_ async for _ in result.stream_events()]
                else:
                    await runner.run(agent, GOAL, session=session)
            return [each.get("role") or each["type"] for each in await session.get_items()]

    kinds = approve_and_resume(journal, lambda: asyncio.run(chat()))

    exchange = ["function_call", "function_call_output"]
    assert kinds == ["user", "assistant", "user", *exchange, *exchange, "assistant"]
    assert (asyncio.run(chat()), len(api.requests[-1]["input"])) == (kinds, 7)


def test_replay_shows_a_handoff_and_the_error_that_the_model_was_spared(run_sync, model, cli):
    def lookup() -> str:
        raise ConnectionError("the database is down")

    model(call("lookup"), call("transfer_to_billing"), END)
    run_sync(openai_agent([lookup], handoffs=[openai_agent([], name="billing")]))

    shown = cli("replay", "r").stdout

    assert "< error: ConnectionError: the database is down" in shown
    assert "The model was told: An error occurred" in shown
    assert '< framework: {"assistant": "billing"}' in shown


def test_a_handoff_that_filters_its_own_result_out_is_still_closed(run_sync, model, journal):
    model(lambda request: call("transfer_to_billing") if request.get("tools") else END)
    handoff = agents.handoff(openai_agent([], name="billing"), input_filter=remove_all_tools)

    run_sync(openai_agent([], handoffs=[handoff]))

    assert [each.outcome.source for each in journal.state("r").calls] == ["framework"]


def test_an_approval_on_a_handoff_is_refused_and_not_ignored(run_sync, model):
    model(END)
    agent = openai_agent([], handoffs=[openai_agent([], name="billing")])

    with pytest.raises(UsageError, match="transfer_to_billing is a handoff"):
        run_sync(agent, {"transfer_to_*": Policy(approval=True)})


def test_typed_output_and_a_tools_object_are_replayed(run_sync, model, journal):
    def price(order: str) -> Receipt:
        """Find what an order cost."""
        return Receipt(500)

    api = model(call("price", order="A1"), REFUND, say('{"response": {"cents": 500}}'))
    agent = openai_agent([price, refund], output_type=Receipt)

    result = approve_and_resume(journal, lambda: run_sync(agent, APPROVED))

    assert result.final_output == Receipt(500)
    assert journal.state("r").calls[0].result == {"cents": 500}
    assert "Receipt(cents=500)" in json.dumps(api.requests[-1])


def test_the_model_is_told_what_the_tools_error_function_says(run_sync, model, journal):
    def refund(order: str, cents: int) -> str:
        """Refund an order."""
        raise KeyError(order)

    api = model(REFUND, END)
    told = agents.function_tool(refund, failure_error_function=lambda _, error: f"No {error}.")

    run_sync(openai_agent([told]))

    assert (api.requests[-1]["input"][-1]["output"], statuses(journal)) == ("No 'A1'.", ["error"])


def test_history_that_the_server_holds_is_recorded_once(run_sync, model, journal):
    model(call("email", text="Hi"), REFUND, END)
    agent = openai_agent(TOOLS)

    approve_and_resume(journal, lambda: run_sync(agent, APPROVED, auto_previous_response_id=True))

    messages = journal.state("r").messages
    assert (text_in(messages[0]), len(messages)) == (GOAL, 6)


def test_a_tool_that_would_run_again_on_resume_is_refused(run_sync, model):
    model(END)

    with pytest.raises(UsageError, match="A ShellTool cannot be journaled"):
        run_sync(openai_agent([agents.ShellTool(executor=lambda _request: "")]))


def test_an_mcp_servers_tools_are_guarded(model, journal, ledger):
    api = model(call("refund", order="A1", cents=5000), REFUND, END)
    args = [str(ROOT / "tests/support/mcp_shop.py"), str(ledger.path)]

    async def main():
        command = {"command": sys.executable, "args": args}
        async with MCPServerStdio(command, client_session_timeout_seconds=120) as server:
            for _ in range(2):
                async with journal.open_run("r"):
                    await JournalRunner().run(openai_agent([], mcp_servers=[server]), GOAL)

    asyncio.run(main())

    assert (statuses(journal), ledger.lines) == (["error", "ok"], ["refund A1 500"])
    assert api.requests[-1]["input"][-1]["output"] == [
        {"type": "input_text", "text": "refunded 500"}
    ]
