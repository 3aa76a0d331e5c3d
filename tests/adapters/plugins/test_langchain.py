"""What is particular to LangChain."""

import asyncio
import json
import operator
import sys
from typing import Annotated

import pytest
from front_ends.drivers import langchain_agent
from front_ends.shop import GOAL, TOOLS, refund
from langchain.agents import AgentState
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ToolRetryMiddleware,
    wrap_tool_call,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import ToolRuntime
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from agent_journal.fleet.scripted import Reply, call, say, text, use
from agent_journal.producer import Paused, Policy
from agent_journal.schemas import UsageError
from support import MODEL, ROOT
from support.programs import approve_and_resume, assert_verifies, statuses

REFUND = call("refund", order="A1", cents=500)
END = say("Refunded in full.")
APPROVED = {"refund": Policy(approval=True)}
THREAD = {"configurable": {"thread_id": "t"}}

pytestmark = pytest.mark.usefixtures("ledger")


class Receipt(BaseModel):
    cents: int


@pytest.fixture
def invoke(journal):
    def invoke_it(tools=TOOLS, policies=None, **options):
        with journal.open_run("r"):
            state = langchain_agent(tools, policies, **options).invoke({"messages": GOAL}, THREAD)
        assert_verifies(journal)
        return state

    return invoke_it


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("side", ["before", "after"])
def test_human_in_the_loop_asks_in_the_inbox(invoke, model, journal, ledger, mode, side):
    uses = [
        use("refund", order="A1", cents=500),
        use("email", text="Hi"),
        use("look_up", order="A"),
    ]
    api = model(Reply(uses), END)
    asking = {
        side: [HumanInTheLoopMiddleware({"refund": True, "email": True}, interrupt_mode=mode)]
    }
    with pytest.raises(Paused):
        invoke(**asking)
    assert statuses(journal) == ["awaiting_approval", "awaiting_approval", "ok"]

    first, second, _ = journal.state("r").calls
    journal.approve("r", first.id)
    journal.deny("r", second.id, comment="no mail today")

    assert invoke(**asking)["messages"][-1].text == "Refunded in full."
    assert ledger.lines == ["look_up A", "refund A1 500"]
    assert "no mail today" in json.dumps(api.requests[-1])


def test_outside_a_run_human_in_the_loop_still_interrupts(model, ledger):
    model(REFUND, END)
    asking = [HumanInTheLoopMiddleware({"refund": True})]
    agent = langchain_agent(TOOLS, {}, asking, checkpointer=InMemorySaver())

    assert (len(agent.invoke({"messages": GOAL}, THREAD)["__interrupt__"]), ledger.lines) == (1, [])


def test_a_tools_own_interrupt_is_a_question_and_no_failure(invoke, model, journal):
    def wire(cents: int) -> str:
        """Send money."""
        return interrupt("Send it?")["type"]

    model(call("wire", cents=9), END)

    approve_and_resume(journal, lambda: invoke([wire]))

    [wired] = journal.state("r").calls
    assert (wired.approval.asked.detail, wired.status, wired.result) == (
        "Send it?",
        "ok",
        "approve",
    )


def test_an_error_that_a_later_middleware_handles_is_no_success(invoke, model, journal):
    def pay() -> str:
        """Pay."""
        raise ValueError("declined")

    @wrap_tool_call
    def handling(request, handler):
        try:
            return handler(request)
        except ValueError:
            return ToolMessage("Try later.", tool_call_id=request.tool_call["id"])

    model(call("pay"), END)

    told = invoke([pay], after=[handling])["messages"][2].text

    [result] = [each.outcome for each in journal.state("r").calls]
    assert (result.status, result.value, told) == ("error", "ValueError: declined", "Try later.")


def test_retry_middleware_does_not_turn_a_pause_into_an_error(invoke, model, journal):
    api = model(REFUND, END)

    with pytest.raises(Paused):
        invoke(policies=APPROVED, before=[ToolRetryMiddleware(initial_delay=0)])

    assert (len(api.requests), journal.state("r").reason) == (1, "approval")


@pytest.mark.parametrize(
    ("strategy", "reply"),
    [(ToolStrategy, call("Receipt", cents=500)), (ProviderStrategy, say('{"cents": 500}'))],
)
def test_typed_output_is_replayed_as_its_type(invoke, model, journal, strategy, reply):
    api = model(REFUND, reply)

    states = [invoke(response_format=strategy(Receipt)) for _ in range(2)]

    assert [state["structured_response"] for state in states] == [Receipt(cents=500)] * 2
    assert (len(api.requests), journal.state("r").open_calls) == (2, {})


def test_a_stream_is_live_at_first_and_whole_on_replay(model, journal):
    api = model(REFUND, END)

    def stream():
        with journal.open_run("r"):
            chunks = langchain_agent(TOOLS, {}).stream({"messages": GOAL}, stream_mode="messages")
            return [each.text for each, _ in chunks if each.type != "tool" and each.text]

    live, replayed = stream(), stream()

    assert (len(live), replayed, len(api.requests)) == (2, ["".join(live)], 2)
    assert all(turn.usage.output_tokens for turn in journal.state("r").named_turns.values())


def test_a_command_updates_the_state_again_on_resume(invoke, model, journal, ledger):
    class Shop(AgentState):
        order: str

    def select(order: str, runtime: ToolRuntime) -> Command:
        """Choose the order to work on."""
        ledger.add("select")
        message = ToolMessage("selected", tool_call_id=runtime.tool_call_id)
        return Command(update={"order": order, "messages": [message]})

    model(call("select", order="A1"), REFUND, END)

    state = approve_and_resume(
        journal, lambda: invoke([select, refund], APPROVED, state_schema=Shop)
    )

    assert (state["order"], ledger.lines) == ("A1", ["select", "refund A1 500"])


def test_claudes_signed_thinking_and_cache_counts_survive_a_resume(invoke, model, journal):
    thinking = {"type": "thinking", "thinking": "It is due."}
    usage = {"input_tokens": 6, "cache_creation_input_tokens": 40, "output_tokens": 5}
    api = model(Reply([thinking, text("Refunding."), *REFUND.content], usage=usage), END)

    approve_and_resume(journal, lambda: invoke(policies=APPROVED, model=ChatAnthropic(model=MODEL)))

    counted = next(iter(journal.state("r").named_turns.values())).usage
    assert (counted.input_tokens, counted.cache_write_tokens, api.refused) == (6, 40, [])
    assert api.requests[-1]["messages"][1]["content"][0]["thinking"] == "It is due."


def test_a_checkpointers_thread_has_each_message_once_after_a_resume(model, journal, ledger):
    api = model(say("Hello."), say("Which?"), REFUND, END)
    hitl = HumanInTheLoopMiddleware({"refund": True})
    agent = langchain_agent(TOOLS, {}, before=[hitl], checkpointer=InMemorySaver())
    agent.invoke({"messages": "Hi."}, THREAD)

    def chat():
        with journal.open_run("r"):
            agent.invoke({"messages": "Refund."}, THREAD)
            return agent.invoke({"messages": "A1."}, THREAD)["messages"]

    said = [each.text for each in approve_and_resume(journal, chat) if each.type != "tool"]

    assert said == ["Hi.", "Hello.", "Refund.", "Which?", "A1.", "", "Refunded in full."]
    assert (ledger.lines, len(api.requests), api.refused) == (["refund A1 500"], 4, [])


def test_a_thread_whose_state_would_be_updated_twice_is_refused(invoke, model, journal):
    class Tally(AgentState):
        count: Annotated[int, operator.add]

    def count(runtime: ToolRuntime) -> Command:
        """Count one."""
        told = ToolMessage("counted", tool_call_id=runtime.tool_call_id)
        return Command(update={"count": 1, "messages": [told]})

    model(call("count"), REFUND, END)
    options = {"state_schema": Tally, "checkpointer": InMemorySaver()}

    with pytest.raises(UsageError, match="new thread_id"):
        approve_and_resume(journal, lambda: invoke([count, refund], APPROVED, **options))


def test_a_thread_that_has_since_been_used_outside_the_run_is_refused(invoke, model):
    model(say("One."), say("Two."))
    saver = InMemorySaver()
    invoke(checkpointer=saver)
    agent = langchain_agent(TOOLS, {}, checkpointer=saver)
    agent.invoke({"messages": "More."}, THREAD)

    with pytest.raises(UsageError, match="new thread_id"):
        invoke(checkpointer=saver)

    assert "Two." in [each.text for each in agent.get_state(THREAD).values["messages"]]


@pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")
def test_an_mcp_servers_tools_are_guarded(model, journal, ledger):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    model(call("refund", order="A1", cents=5000), REFUND, END)
    args = [str(ROOT / "tests/support/mcp_shop.py"), str(ledger.path)]

    async def main():
        client = Client(StdioTransport(sys.executable, args, keep_alive=False))
        async with MCPAdapter(client) as adapter:
            agent = langchain_agent(await adapter.list_tools(), {})
            for _ in range(2):
                async with journal.open_run("r"):
                    await agent.ainvoke({"messages": GOAL})

    asyncio.run(main())

    assert (statuses(journal), ledger.lines) == (["error", "ok"], ["refund A1 500"])
