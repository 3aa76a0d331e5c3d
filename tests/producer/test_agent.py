"""The agent loop, through the real SDK against the scripted API."""

import threading

import pytest

from agent_journal.fleet.scripted import Refusal, Reply, call, say, text, turns_in, use
from agent_journal.producer import Agent, Content, Journal, Price, ToolContext, tool
from agent_journal.schemas import UsageError
from support import MODEL
from support.fixtures import both_back_ends

pytestmark = pytest.mark.usefixtures("short_back_off")


@tool(effect="read")
def lookup(order: str, verbose: bool = False) -> dict:
    """Find an order.

    Args:
        order: The order's number.
    """
    if order == "boom":
        raise KeyError(order)
    return {"order": order, "cents": 500}


def one_after_another(*replies):
    replies = iter(replies)
    return lambda _request: next(replies)


def results_in(request):
    return request["messages"][-1]["content"]


@both_back_ends
def test_a_run_is_a_gap_free_log_of_its_turns_intents_and_results(journal, model):
    model(call("lookup", order="A1"), say("It cost $5."))

    state = Agent(MODEL, [lookup]).run(journal, "r", "Price A1", labels={"team": "support"})

    assert (state.status, state.outcome, state.result) == ("finished", "succeeded", "It cost $5.")
    assert [(event.seq, event.type) for event in journal.events("r")] == [
        (1, "RunStarted"),
        (2, "ContextStarted"),
        (3, "MessageAdded"),
        (4, "ModelTurn"),
        (5, "ToolIntent"),
        (6, "ToolResult"),
        (7, "ModelTurn"),
        (8, "RunFinished"),
    ]
    assert journal.state("r", to=5).calls[0].status == "running"
    assert journal.state("r").calls[0].result == {"order": "A1", "cents": 500}


@both_back_ends
def test_the_replayed_request_is_the_one_that_was_sent(journal, model):
    api = model(Reply([text("Both."), use("lookup", order="A"), use("nope")]), say("Done."))
    agent = Agent(MODEL, [lookup], system="Be brief.", params={"metadata": {"user_id": "u"}})
    agent.run(journal, "r", "Go")

    asked_at = [event.seq - 1 for event in journal.events("r") if event.type == "ModelTurn"]
    assert [journal.state("r", to=seq).request for seq in asked_at] == api.requests
    assert api.requests[0]["cache_control"] == {"type": "ephemeral"}


def test_a_tool_is_described_by_its_docstring_and_hints_without_its_context(journal, model):
    @tool
    def refund(schema: str, ctx: ToolContext, cents: int = 5) -> str:
        """Refund an order.

        Args:
            schema: Where the order is kept.
        """

    api = model(say("Done."))
    Agent(MODEL, [refund]).run(journal, "r", "Go")

    [definition] = api.requests[0]["tools"]
    assert definition == {
        "name": "refund",
        "description": "Refund an order.",
        "input_schema": {
            "type": "object",
            "additionalProperties": False,
            "required": ["schema"],
            "properties": {
                "schema": {"type": "string", "description": "Where the order is kept."},
                "cents": {"type": "integer", "default": 5},
            },
        },
    }


def test_a_finished_run_is_returned_without_a_request_or_a_key(journal, model, monkeypatch):
    api = model(say("Done."))
    Agent(MODEL).run(journal, "r", "Go")
    monkeypatch.delenv("ANTHROPIC_API_KEY")

    assert Agent(MODEL).run(journal, "r", "Go").result == "Done."
    assert len(api.requests) == 1


def test_an_id_cannot_be_used_for_another_goal(journal, model):
    model(say("Done."))
    Agent(MODEL).run(journal, "r", "Go")

    with pytest.raises(UsageError, match="another goal"):
        Agent(MODEL).run(journal, "r", "Stay")


def test_text_is_streamed_in_pieces(journal, model):
    model(say("Hello there"))
    pieces = []
    Agent(MODEL).run(journal, "r", "Greet", on_text=pieces.append)

    assert pieces == ["Hello", " there"]


def test_the_calls_of_a_turn_run_at_once_and_are_answered_in_call_order(journal, model):
    together = threading.Barrier(3, timeout=30)

    @tool
    def meet(name: str) -> str:
        together.wait()
        return name

    api = model(Reply([use("meet", name=name) for name in "abc"]), say("Met."))
    Agent(MODEL, [meet]).run(journal, "r", "Meet")

    assert [block["content"] for block in results_in(api.requests[1])] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (use("lookup", order="boom"), "KeyError: 'boom'"),
        (use("lookdown", order="A1"), "There is not a valid tool named 'lookdown'."),
        (use("lookup"), "order: Field required"),
        (use("lookup", order=5), "order: Input should be a valid string"),
        (use("lookup", order="A1", colour="red"), "colour: Extra inputs are not permitted"),
    ],
)
def test_a_call_that_fails_goes_back_to_the_model_as_an_error(journal, model, asked, told):
    api = model(Reply([asked]), say("Sorry."))
    state = Agent(MODEL, [lookup]).run(journal, "r", "Go")

    [result] = results_in(api.requests[1])
    assert result["is_error"] and told in result["content"]
    assert (state.outcome, state.totals.tool_errors) == ("succeeded", 1)


@pytest.mark.parametrize(
    "stop_reason",
    ["stop_sequence", "max_tokens", "refusal", "model_context_window_exceeded", "of_next_year"],
)
def test_a_call_in_a_reply_that_was_stopped_is_not_run(journal, model, stop_reason):
    model(Reply([use("lookup", order="A1")], stop_reason))
    state = Agent(MODEL, [lookup]).run(journal, "r", "Go")

    assert state.outcome == "failed"
    assert [(call.status, call.attempts) for call in state.calls] == [("skipped", [])]


@pytest.mark.parametrize("stop_reason", ["pause_turn", "compaction"])
def test_an_unfinished_turn_is_sent_back_with_no_new_message(journal, model, stop_reason):
    api = model(Reply([text("Searching")], stop_reason), say("Found."))

    assert Agent(MODEL).run(journal, "r", "Go").result == "Found."
    assert api.requests[1]["messages"][-1] == {"role": "assistant", "content": [text("Searching")]}


@pytest.mark.parametrize(
    "failure",
    [
        Refusal(429, "rate_limit_error", headers={"retry-after": "0"}),
        Refusal(529, "overloaded_error"),
        Refusal(500, "api_error"),
        Reply([use("lookup", order="half")], breaks="ends"),
        Reply([use("lookup", order="half")], breaks="drops"),
        Reply([use("lookup", order="half")], breaks="truncates"),
        Refusal(400, "invalid_request_error", headers={"x-should-retry": "true"}),
        Reply([use("lookup", order="half")], breaks="overloaded"),
        Reply([use("lookup", order="half")], "schema_enforcement_failed"),
    ],
)
def test_a_failed_reply_is_asked_for_again_and_none_of_its_tools_run(journal, model, failure):
    api = model(one_after_another(failure, failure, say("Done.")))
    state = Agent(MODEL, [lookup]).run(journal, "r", "Go")

    assert (state.result, state.calls, state.totals.model_turns) == ("Done.", [], 1)
    assert api.requests == [api.requests[0]] * 3


def test_a_model_that_keeps_failing_pauses_the_run_which_can_continue_later(journal, model):
    api = model(Refusal(529, "overloaded_error"))
    agent = Agent(MODEL, model_attempts=3)

    state = agent.run(journal, "r", "Go")
    assert (state.status, state.reason, len(api.requests)) == ("paused", "error", 3)
    assert "529" in state.detail

    api.script = lambda _request: say("Back.")
    assert agent.run(journal, "r").result == "Back."


def test_a_refused_request_is_not_tried_again(journal, model):
    api = model(Refusal(401, "authentication_error", "invalid key"))
    state = Agent(MODEL).run(journal, "r", "Go")

    assert (state.reason, len(api.requests)) == ("error", 1)
    assert "ANTHROPIC_API_KEY" in state.detail


THOUGHTFUL = [
    {"type": "thinking", "thinking": "Let me look. \n", "signature": "sig-1"},
    use("lookup", order="A1"),
    {"type": "redacted_thinking", "data": "opaque"},
    {"type": "thinking", "thinking": "", "signature": "sig-2", "mood": {"new": [1]}},
    {"type": "block_of_next_year", "from": "here"},
    use("lookup", verbose=True, order="A2"),
]


def stopped_after_thinking(journal, model):
    api = model(Reply(THOUGHTFUL), Refusal(400, "invalid_request_error"))
    Agent(MODEL, [lookup], system="Old prompt").run(journal, "r", "Go")
    api.script = lambda _request: say("Done.")
    return api


@both_back_ends
def test_signed_thinking_survives_a_restart_with_a_changed_agent(journal, address, model):
    api = stopped_after_thinking(journal, model)

    with Journal(address) as restarted:
        state = Agent(MODEL, [], system="New prompt").run(restarted, "r")

    assert (state.outcome, api.refused) == ("succeeded", [])
    resent = api.requests[-1]["messages"][1]["content"]
    assert resent == THOUGHTFUL
    assert list(resent[-1]["input"]) == ["verbose", "order"]
    assert api.requests[-1]["system"] == "Old prompt"


def test_another_model_gets_the_conversation_without_its_thinking(journal, model):
    api = stopped_after_thinking(journal, model)
    before = list(journal.events("r"))

    Agent("claude-opus-5-6", [lookup]).run(journal, "r")

    assert api.requests[-1]["model"] == "claude-opus-5-6"
    assert api.requests[-1]["messages"][1]["content"] == [THOUGHTFUL[1], *THOUGHTFUL[4:]]
    assert list(journal.events("r"))[: len(before)] == before


USAGE = {
    "input_tokens": 1000,
    "cache_read_input_tokens": 10_000,
    "cache_creation_input_tokens": 3000,
    "cache_creation": {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 1000},
    "output_tokens": 500,
}


@pytest.mark.parametrize(
    ("name", "cost_usd"),
    [
        ("claude-sonnet-5-6", (2 * 1000 + 0.1 * 10_000 + 2.5 * 2000 + 4 * 1000 + 10 * 500) / 1e6),
        ("claude-sonnet-4-6", (3 * 1000 + 0.3 * 10_000 + 3.75 * 2000 + 6 * 1000 + 15 * 500) / 1e6),
        ("house-model", (1 * 1000 + 0.5 * 10_000 + 1 * 3000 + 2 * 500) / 1e6),
        ("unheard-of", None),
    ],
)
def test_a_turn_is_priced_when_it_is_written(address, model, name, cost_usd):
    model(Reply([text("Done.")], usage=USAGE))
    prices = {"house-model": Price(input=1, output=2, cache_read=0.5, cache_write=1)}
    with Journal(address, prices=prices) as journal:
        totals = Agent(name).run(journal, "r", "Go").totals

    assert (totals.input_tokens, totals.output_tokens) == (14_000, 500)
    assert totals.cost_usd == (cost_usd and pytest.approx(cost_usd))


def test_a_long_result_is_kept_whole_and_shown_to_the_model_by_its_ends(journal, model):
    api = model(call("dump"), say("Read."))
    dump = tool(name="dump", effect="read")(lambda: "a" * 500 + "z" * 500)

    state = Agent(MODEL, [dump], result_chars_max=10).run(journal, "r", "Go")

    assert results_in(api.requests[1])[0]["content"] == "aaaaa\n[990 characters left out]\nzzzzz"
    assert len(state.calls[0].result) == 1000


def test_a_tool_can_show_the_model_an_image(journal, model):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    api = model(call("look"), say("Seen."))
    Agent(MODEL, [tool(name="look")(lambda: Content([image]))]).run(journal, "r", "Go")

    assert results_in(api.requests[1])[0]["content"] == [image]


def test_provider_ids_and_arguments_may_repeat_without_hiding_a_call(journal, model, ledger):
    same = Reply([{"type": "tool_use", "id": "toolu_1", "name": "ring", "input": {}}])
    model(lambda request: same if turns_in(request) < 3 else say("Rung."))

    @tool
    def ring(ctx: ToolContext) -> None:
        ledger.add(ctx.idempotency_key)

    Agent(MODEL, [ring]).run(journal, "r", "Ring three times")

    assert len(set(ledger.lines)) == 3
