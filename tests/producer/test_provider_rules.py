"""An agent keeps to the provider's rules, and survives the replies that gateways garble."""

import json
from datetime import UTC, datetime

import anthropic
import httpx2
import pytest

from agent_journal.fleet.scripted import (
    Refusal,
    Reply,
    call,
    say,
    text,
    turns_in,
    use,
)
from agent_journal.fleet.scripted.script import is_side_request
from agent_journal.producer import Agent, Budget, Content, Goal, Recovery, ToolContext, tool
from agent_journal.schemas import UsageError
from support import MODEL

FALLBACK = {"type": "fallback", "from": {"model": MODEL}, "to": {"model": "claude-opus-5"}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "sig"}
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
VERTEX = {"region": "global", "project_id": "p", "access_token": "t"}
CONTAINER = {"id": "box_1", "expires_at": "2999-01-01T00:00:00Z"}

look = tool(name="look", effect="read")(lambda at: f"{at} is there")


def asks(order, call_id="c1"):
    return use("refund", order=order) | {"id": call_id}


def one_after_another(*replies):
    replies = iter(replies)
    return lambda request: say("{}") if is_side_request(request) else next(replies)


def resets(journal):
    started = (event for event in journal.events("r") if event.type == "ContextStarted")
    return [event.handoff["why"] for event in started if event.handoff]


@pytest.fixture
def refund(ledger):
    return tool(name="refund")(lambda order="all": ledger.add(order))


# Replies


@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        (Reply([THINKING, SEARCH, asks("A"), FALLBACK, asks("A", "c2")]), ["A"]),
        (Reply([asks("A"), FALLBACK, text("I would rather not.")], "end_turn"), []),
        (Reply([asks("A"), asks("A")]), ["A"]),
        (Reply([asks("A") | {"input": {}}, asks("A")]), ["A"]),
        (Reply([asks("A"), asks("B")]), ["A", "B"]),
        (Reply([asks("A", None), asks("B", "")]), ["A", "B"]),
        (Reply([asks("A"), asks("A", "c2")]), ["A", "A"]),
        (Reply([text(""), text("I will refund it."), asks("A")], "end_turn"), ["A"]),
    ],
)
def test_each_call_that_a_reply_means_runs_once(journal, model, ledger, refund, reply, paid):
    api = model(reply, say("Done."))

    state = Agent(MODEL, [refund], parallel_calls=1).run(journal, "r", Goal("Refund"))

    assert (state.outcome, ledger.lines, api.refused) == ("succeeded", paid, [])
    assert next(e for e in journal.events("r") if e.type == "ModelTurn").content == reply.content


EMPTY = [Reply([]), say(" "), Reply([THINKING]), Reply([text("I will do it.")], "tool_use")]
DECLINED = Reply([text("I will do it."), asks("A"), FALLBACK], "end_turn")


@pytest.mark.parametrize("empty", [*EMPTY, DECLINED])
def test_after_an_empty_reply_the_model_is_told_to_continue(journal, model, ledger, refund, empty):
    api = model(one_after_another(empty, empty, call("refund", order="A"), say("Done.")))

    state = Agent(MODEL, [refund]).run(journal, "r", Goal("Refund"))

    assert (state.result, ledger.lines, api.refused) == ("Done.", ["A"], [])


def test_a_model_that_stays_empty_pauses_the_run_which_can_continue(journal, model):
    api = model(Reply([]))

    state = Agent(MODEL).run(journal, "r", "Go")
    assert (state.status, state.reason, len(api.requests)) == ("paused", "error", 3)

    api.script = one_after_another(Reply([]), say("Done."))
    assert Agent(MODEL).run(journal, "r").result == "Done."


def test_text_that_citations_split_is_joined_as_it_was_written(journal, model):
    cited = [text("It costs "), text("12 dollars"), text(", they say.")]
    model(Reply([text("Let me see."), SEARCH, FOUND, *cited]))

    result = Agent(MODEL).run(journal, "r", "Go").result

    assert result == "Let me see.\nIt costs 12 dollars, they say."


# Requests


@pytest.mark.parametrize("first", [say(""), Reply([text("Searching"), SEARCH], "max_tokens")])
def test_a_chat_continues_after_a_reply_that_cannot_be_sent_back_whole(journal, model, first):
    api = model(one_after_another(first, say("Here.")))
    agent = Agent(MODEL, chat=True)
    agent.run(journal, "r", "Go")

    journal.say("r", "Are you there?")

    assert (agent.run(journal, "r").reason, api.refused) == ("input", [])
    assert "Are you there?" in json.dumps(api.requests[1])


def test_empty_text_in_a_result_is_not_sent(journal, model):
    api = model(call("show"), say("Done."))
    show = tool(name="show")(lambda: Content([text(""), text("here")]))

    assert (Agent(MODEL, [show]).run(journal, "r", "Go").result, api.refused) == ("Done.", [])


@pytest.mark.parametrize(
    "first", [Reply([SEARCH, use("look", at="x")]), Reply([SEARCH], "pause_turn")]
)
def test_messages_wait_until_a_server_tool_has_its_result(journal, model, first):
    def script(request):
        if not turns_in(request):
            journal.say("r", "Mind the gap.")
        return [first, Reply([FOUND, text("Found.")]), say("I will.")][turns_in(request)]

    api = model(script)

    state = Agent(MODEL, [look]).run(journal, "r", Goal("Search"))

    assert (state.result, api.refused) == ("I will.", [])
    assert ["Mind the gap." in json.dumps(r) for r in api.requests] == [False, False, True]


def test_a_reset_inside_a_server_tool_keeps_what_a_person_said(journal, model):
    def script(request):
        if len(api.requests) > 2:
            return say("Done.")
        if not turns_in(request):
            return call("look", at="x")
        journal.say("r", "Mind the gap.")
        journal.reset("r")
        return Reply([SEARCH], "pause_turn")

    api = model(script)

    assert (Agent(MODEL, [look]).run(journal, "r", "Go").result, api.refused) == ("Done.", [])
    [opening] = api.requests[-1]["messages"]
    assert "Mind the gap." in opening["content"]


@pytest.mark.parametrize(
    ("params", "sent"),
    [({}, "box_1"), ({"container": {"skills": []}}, {"skills": [], "id": "box_1"})],
)
def test_a_container_is_sent_back_until_a_reset(journal, model, params, sent):
    first = Reply([SEARCH, use("look", at="x")], container=CONTAINER)
    then = [Reply([FOUND, use("look", at="y")]), call("look", at="z"), say("Done.")]
    api = model(one_after_another(first, *then))
    agent = Agent(MODEL, [look], params=params, recovery=Recovery(reset_every=3))

    assert (agent.run(journal, "r", "Go").result, api.refused) == ("Done.", [])

    given = params.get("container")
    assert [r.get("container") for r in api.requests] == [given, sent, sent, sent, given]
    second_turn = [event.seq for event in journal.events("r") if event.type == "ModelTurn"][1]
    assert journal.state("r", to=second_turn - 1).request == api.requests[1]


@pytest.mark.parametrize(("blocks", "reset_count"), [([SEARCH, FOUND], 0), ([SEARCH], 1)])
def test_an_expired_container_is_dropped_or_else_ends_the_conversation(
    journal, model, blocks, reset_count
):
    expired = CONTAINER | {"expires_at": datetime.now(UTC).isoformat()}
    first = Reply([*blocks, use("look", at="x")], container=expired)
    model(one_after_another(first, say("Done.")))

    assert Agent(MODEL, [look]).run(journal, "r", "Go").result == "Done."
    assert len(resets(journal)) == reset_count


def test_a_result_that_overflows_the_context_causes_a_reset(journal, model):
    dump = tool(name="dump", effect="read")(lambda: "x" * 40_000)
    api = model(one_after_another(call("look", at="door"), call("dump"), say("Done.")))
    api.context_window = 5000

    assert Agent(MODEL, [look, dump]).run(journal, "r", "Go").result == "Done."

    [refused] = api.refused
    assert "prompt is too long" in refused
    assert "door is there" in json.dumps(api.requests[-1])


FULL = Reply([text("And th")], "model_context_window_exceeded")


@pytest.mark.parametrize("full", [FULL, Refusal(413, "request_too_large")])
def test_a_full_context_is_reset_once_and_not_for_ever(journal, model, full):
    model(lambda r: full if turns_in(r) else call("look", at="x"))

    state = Agent(MODEL, [look]).run(journal, "r", "Go")

    assert (len(resets(journal)), state.totals.tool_calls) == (1, 2)
    assert state.outcome == "failed" or "agent-journal reset r" in state.detail


def test_a_run_that_the_model_stopped_for_its_size_continues_after_a_reset(journal, model):
    model(one_after_another(call("look", at="x"), FULL, say("Done.")))

    assert Agent(MODEL, [look]).run(journal, "r", "Go").result == "Done."


def test_any_other_invalid_request_names_the_way_out(journal, model):
    model(Reply([text("Wait")], "pause_turn"), Refusal(400, "invalid_request_error", "odd"))

    assert "agent-journal reset r" in Agent(MODEL).run(journal, "r", "Go").detail
    journal.reset("r")
    Agent(MODEL).run(journal, "r")
    assert resets(journal) == ["A person asked for a fresh start."]


def test_a_failure_that_the_api_calls_final_is_not_retried(journal, model):
    api = model(Refusal(429, "rate_limit_error", headers={"x-should-retry": "false"}))

    assert (Agent(MODEL).run(journal, "r", "Go").reason, len(api.requests)) == ("error", 1)


def test_a_tool_of_anthropics_that_the_program_runs_needs_its_function(journal, model):
    memory = {"type": "memory_20250818", "name": "memory"}
    api = model(call("memory", command="view"), say("Done."))
    with pytest.raises(UsageError, match="function named 'memory'"):
        Agent(MODEL, [memory])

    agent = Agent(MODEL, [memory, tool(name="memory")(lambda command: "empty")])

    assert agent.run(journal, "r", "Go").calls[0].result == "empty"
    assert api.requests[0]["tools"] == [memory]


def test_params_that_are_headers_stay_out_of_the_body(journal, model):
    api = model(say("Done."))
    sent = []
    hooks = {"request": [lambda request: sent.append(request.headers)]}
    http = anthropic.DefaultHttpxClient(event_hooks=hooks, trust_env=False)
    params = {"workspace_id": "w1", "betas": ["b1"]}

    Agent(MODEL, client=anthropic.Anthropic(http_client=http), params=params).run(
        journal, "r", "Go"
    )

    assert (sent[0]["anthropic-workspace-id"], sent[0]["anthropic-beta"]) == ("w1", "b1")
    assert api.refused == []


@pytest.mark.parametrize(
    ("client_class", "options", "model_id", "cost_usd"),
    [
        (anthropic.AnthropicVertex, VERTEX, "claude-haiku-4-5@20251001", 0.1),
        (
            anthropic.Anthropic,
            {"api_key": "k"},
            "us.anthropic.claude-haiku-4-5-20251001-v1:0",
            0.11,
        ),
    ],
)
def test_a_clouds_model_id_sets_the_price_though_the_reply_names_only_the_model(
    journal, client_class, options, model_id, cost_usd
):
    message = {"model": "claude-haiku-4-5", "content": [], "usage": {"input_tokens": 100_000}}
    stream = {
        "message_start": {"message": message},
        "content_block_start": {"index": 0, "content_block": text("Hi.")},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}},
        "message_stop": {},
    }
    events = "".join(
        f"event: {name}\ndata: {json.dumps({'type': name} | data)}\n\n"
        for name, data in stream.items()
    )
    transport = httpx2.MockTransport(lambda _request: httpx2.Response(200, content=events))
    client = client_class(http_client=httpx2.Client(transport=transport), **options)

    state = Agent(model_id, client=client, budget=Budget(cost_usd=1)).run(journal, "r", "Go")

    assert (state.result, state.totals.cost_usd) == ("Hi.", pytest.approx(cost_usd))


def test_an_async_client_of_any_cloud_is_refused(journal, model):
    url = model(say("Unused.")).url
    client = anthropic.AsyncAnthropicVertex(base_url=url, **VERTEX)
    with pytest.raises(UsageError, match="sync"):
        Agent(MODEL, client=client).run(journal, "r", "Go")


# Resets


@pytest.mark.parametrize(
    ("name", "usage", "is_reset"),
    [
        (MODEL, {"input_tokens": 390_000}, False),
        (MODEL, {"input_tokens": 410_000}, True),
        ("us.anthropic.claude-sonnet-4-6", {"input_tokens": 390_000}, False),
        ("unheard-of", {"input_tokens": 90_000}, True),
        (MODEL, {"input_tokens": 900_000, "server_tool_use": {"web_search_requests": 4}}, False),
        (MODEL, {"input_tokens": 900_000, "iterations": [{"input_tokens": 300_000}] * 3}, False),
        (MODEL, {"input_tokens": 900_000, "iterations": [{"input_tokens": 450_000}] * 2}, True),
    ],
)
def test_a_reset_follows_the_size_of_the_context_and_not_the_bill(
    journal, model, name, usage, is_reset
):
    iterations = [each | {"type": "message"} for each in usage.get("iterations", ())]
    large = Reply([use("look", at="y")], usage=usage | {"iterations": iterations})
    model(one_after_another(call("look", at="x"), large, say("Done.")))

    Agent(name, [look]).run(journal, "r", "Go")

    assert bool(resets(journal)) == is_reset


def test_the_request_for_a_handoff_keeps_the_prompt_cache_and_runs_no_call(
    journal, model, ledger, refund
):
    replies = iter([call("look", at="x"), call("refund", order="A"), say("Done.")])
    api = model(lambda _request: next(replies))
    params = {"output_config": {"effort": "low", "format": {"type": "json_schema"}}}

    Agent(MODEL, [look, refund], params=params, recovery=Recovery(reset_every=1)).run(
        journal, "r", "Go"
    )

    first, handoff, _ = api.requests
    assert handoff | {"messages": []} == first | {
        "messages": [],
        "output_config": {"effort": "low"},
    }
    assert ledger.lines == []


# Budgets


@pytest.mark.parametrize(
    ("budget", "usage", "said"),
    [
        (Budget(tokens=10**6), {}, "has no usage"),
        (Budget(cost_usd=5), {"input_tokens": 0, "output_tokens": 0}, "has no usage"),
        (Budget(cost_usd=5), {"input_tokens": 9, "speed": "fast"}, "is not known"),
    ],
)
def test_a_reply_that_a_budget_cannot_count_pauses_the_run(journal, model, budget, usage, said):
    api = model(Reply([use("look", at="x")], usage=usage), say("Done."))
    agent = Agent(MODEL, [look], budget=budget)

    for _ in range(2):
        state = agent.run(journal, "r", "Go")
        assert (state.reason, said in state.detail, len(api.requests)) == ("budget", True, 1)
    assert state.totals.cost_usd is None

    journal.resume("r")
    assert agent.run(journal, "r").result == "Done."


def test_a_childs_last_reply_with_no_usage_pauses_the_parent(journal, model):
    @tool(effect="idempotent")
    def delegate(ctx: ToolContext) -> str:
        return ctx.child(Agent(MODEL), "Help").result

    model(one_after_another(call("delegate"), Reply([text("Helped.")], usage={})))

    state = Agent(MODEL, [delegate], budget=Budget(tokens=10**6)).run(journal, "r", "Go")

    assert (state.calls[0].result, state.reason) == ("Helped.", "budget")
