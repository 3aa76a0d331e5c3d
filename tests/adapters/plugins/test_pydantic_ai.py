"""What is particular to Pydantic AI. Running a finished run again shows what a resume replays."""

import asyncio
import json
import sys

import pytest
from front_ends.drivers import pydantic_ai_agent
from front_ends.shop import GOAL, TOOLS, email, refund
from pydantic import BaseModel
from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.mcp import MCPToolset, StdioTransport

from agent_journal.fleet.scripted import Reply, call, say, use
from agent_journal.producer import Paused, Policy
from support import ROOT
from support.messages import text_in
from support.programs import assert_verifies, statuses

REFUND = call("refund", order="A1", cents=500)
END = say("Refunded in full.")

pytestmark = pytest.mark.usefixtures("ledger")


class Receipt(BaseModel):
    cents: int


@pytest.fixture
def run_sync(journal):
    def run_it(tools=TOOLS, policies=None, **options):
        with journal.open_run("r"):
            result = pydantic_ai_agent(tools, policies, **options).run_sync(GOAL)
        assert_verifies(journal)
        return result

    return run_it


def test_typed_output_is_replayed_as_its_type(run_sync, model, journal):
    api = model(REFUND, call("final_result", cents=500))

    outputs = [run_sync(output_type=Receipt).output for _ in range(2)]

    assert (outputs, len(api.requests)) == ([Receipt(cents=500)] * 2, 2)
    assert statuses(journal) == ["ok", "ok"]


def test_a_stream_is_live_at_first_and_whole_on_replay(model, journal, ledger):
    api = model(REFUND, END)

    async def stream():
        agent = pydantic_ai_agent(TOOLS, {"refund": Policy(approval=True)})
        async with journal.open_run("r"), agent.run_stream(GOAL) as result:
            return [text async for text in result.stream_text(delta=True, debounce_by=None)]

    with pytest.raises(Paused) as paused:
        asyncio.run(stream())
    journal.approve("r", paused.value.call)
    live, replayed = asyncio.run(stream()), asyncio.run(stream())

    assert len(live) == 2
    assert "".join(live) == "".join(replayed) == "Refunded in full."
    assert (len(api.requests), ledger.lines) == (2, ["refund A1 500"])


def test_each_of_its_ways_to_ask_for_approval_lands_in_the_inbox(run_sync, model, journal, ledger):
    def wire(ctx: RunContext, cents: int) -> str:
        """Send money."""
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "a large sum"})
        ledger.add("wire")
        return "wired"

    uses = [use("refund", order="A1", cents=500), use("wire", cents=9), use("email", text="Hi")]
    api = model(Reply(uses), END)
    given = ([Tool(refund, requires_approval=True), wire, email], {"email": Policy(approval=True)})
    with pytest.raises(Paused):
        run_sync(*given)
    assert (statuses(journal), ledger.lines) == (["awaiting_approval"] * 3, [])

    first, second, third = journal.state("r").calls
    assert "a large sum" in second.approval.asked.detail
    journal.deny("r", first.id, comment="not this one")
    journal.approve("r", second.id)
    journal.approve("r", third.id)
    run_sync(*given)

    assert (statuses(journal), sorted(ledger.lines)) == (
        ["denied", "ok", "ok"],
        ["email Hi", "wire"],
    )
    assert "not this one" in json.dumps(api.requests[-1])


def test_a_model_retry_is_an_error_and_is_replayed_as_one(run_sync, model, journal, ledger):
    def refund(order: str, cents: int) -> str:
        """Refund an order."""
        ledger.add("tried")
        raise ModelRetry("Give the order's full id.")

    model(REFUND, END)

    live, replayed = (run_sync([refund]).all_messages()[2].parts[0] for _ in range(2))

    assert (live.outcome, live.content) == ("retried", "Give the order's full id.")
    assert (replayed.outcome, replayed.content) == (live.outcome, live.content)
    assert (statuses(journal), ledger.lines) == (["error"], ["tried"])


def test_a_tool_return_with_a_file_is_replayed_whole(run_sync, model, journal):
    image = BinaryContent(b"\x89PNG\xff", media_type="image/png")

    def photograph() -> ToolReturn:
        """Take a picture of the parcel."""
        return ToolReturn(["The parcel:", image], metadata={"camera": 2})

    model(call("photograph"), END)

    for _ in range(2):
        returned = run_sync([photograph]).all_messages()[2].parts[0]
        assert (returned.content[1].data, returned.metadata) == (image.data, {"camera": 2})


def test_a_trimmed_history_is_recorded_as_it_was_sent(run_sync, model, journal):
    replies = iter([call("email", text="1"), call("email", text="2"), END])
    model(lambda _request: next(replies))
    agent = pydantic_ai_agent(TOOLS, {})
    trim = ProcessHistory(lambda messages: [messages[0], *messages[1:][-2:]])

    with journal.open_run("r"):
        agent.run_sync(GOAL, capabilities=[trim])

    messages = journal.state("r").messages
    assert list(map(text_in, messages)) == [GOAL, "", "sent", "Refunded in full."]
    assert json.loads(messages[1]["content"][0]["args"]) == {"text": "2"}
    assert [event.type for event in journal.events("r")].count("MessageAdded") == 1


def test_a_chat_is_one_conversation(model, journal):
    model(say("Hello."), say("Goodbye."))
    agent = pydantic_ai_agent([], {})

    with journal.open_run("r"):
        agent.run_sync("Hi", message_history=agent.run_sync("Hi").all_messages())

    assert list(map(text_in, journal.state("r").messages)) == ["Hi", "Hello.", "Hi", "Goodbye."]


def test_another_agent_in_an_invocations_place_pauses_the_run(run_sync, model, journal, ledger):
    model(REFUND, call("email", text="Hi"), END)
    with pytest.raises(Paused):
        run_sync(policies={"email": Policy(approval=True)})

    with pytest.raises(Paused, match="agent support, but the program now runs triage"):
        run_sync(name="triage")

    assert ledger.lines == ["refund A1 500"]


def test_an_mcp_servers_tools_are_guarded(run_sync, model, journal, ledger):
    model(call("refund", order="A1", cents=5000), REFUND, END)
    server = [str(ROOT / "tests/support/mcp_shop.py"), str(ledger.path)]

    for _ in range(2):
        run_sync(
            [], toolsets=[MCPToolset(StdioTransport(sys.executable, server, keep_alive=False))]
        )

    assert (statuses(journal), ledger.lines) == (["error", "ok"], ["refund A1 500"])
