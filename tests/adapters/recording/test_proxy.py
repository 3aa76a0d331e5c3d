"""The proxy: what it lets through and when, what it refuses, and what it never keeps."""

import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx2
import pytest

from agent_journal.adapters.recording import Proxy, Recorder, upstreams_of
from agent_journal.adapters.recording.proxy import JOURNAL_THREADS_MAX
from agent_journal.adapters.recording.rules import Rule
from agent_journal.fleet.scripted import Reply, call, say, text, use
from agent_journal.fleet.scripted.anthropic_messages import AnthropicMessages, events_for
from agent_journal.fleet.scripted.openai_chat import OpenAIChat
from agent_journal.producer import Budget
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.producer.ownership.starting import first_event
from agent_journal.schemas import Note, Unavailable
from agent_journal.schemas.events import Parent
from agent_journal.schemas.vocabulary import CHILD_STARTED
from support import MODEL, wait_for
from support.recording import (
    CHAT_MODEL,
    KEY,
    Program,
    Served,
    answered,
    chat_call,
    chat_says,
    events_of,
    message_for,
    recording,
    sse,
    stored,
    user,
)

GO = [user("Find order A1")]
ASKS = Reply([text("Looking."), use("lookup", order="A1")])


def held_before(event_type, go_on):
    """An upstream whose stream stands still before the first event of a type."""

    def answer(request):
        for event in events_for(message_for(request, ASKS)):
            if event["type"] == event_type:
                go_on.wait(60)
            yield sse(event)

    return Served(answer)


def read_until(lines, mark):
    return next(line for line in lines if mark in line)


def break_the_journal(journal, monkeypatch):
    def fail(*_, **_options):
        raise Unavailable("The disk is full.")

    monkeypatch.setattr(store_of(journal).sender, "send", fail)


def test_text_streams_at_once_and_a_call_only_after_its_intent(journal):
    go_on = threading.Event()
    with (
        held_before("message_delta", go_on) as api,
        recording(journal, api) as program,
        program.stream(GO) as response,
    ):
        lines = response.iter_lines()
        read_until(lines, "input_json_delta")
        assert journal.state("r").calls == []
        go_on.set()
        read_until(lines, "input_json_delta")

        [intent] = events_of(journal, "ToolIntent")
        assert (intent.tool, intent.args, intent.effect) == ("lookup", {"order": "A1"}, "observed")


@pytest.mark.parametrize("format", [AnthropicMessages(), OpenAIChat()], ids=["messages", "chat"])
def test_a_program_hears_a_keep_alive_while_a_slow_call_is_held(journal, format):
    heard = threading.Event()
    request = {"model": MODEL, "messages": GO, "stream": True}

    def answer(_request):
        events = format.stream(request, Reply([use("lookup"), use("lookup", order="A1")]))
        piece = next(event for event in events if b"A1" in event)
        yield from events[: events.index(piece)]
        while not heard.wait(0.05):
            yield piece

    with Served(answer) as api, recording(journal, api) as program:
        url = program.anthropic + format.path
        with program.client.stream("POST", url, json=request) as response:
            try:
                assert any("ping" in line or "keep-alive" in line for line in response.iter_lines())
                assert journal.state("r").calls == []
            finally:
                heard.set()


def test_a_recorded_call_has_a_duration(journal, model):
    with recording(journal, model(ASKS, say("Done."))) as program:
        program.ask(GO + answered(program.ask(GO)))

    [intent], [result] = events_of(journal, "ToolIntent"), events_of(journal, "ToolResult")
    assert 0 < result.duration_ms <= 1000 * (result.time - intent.time).total_seconds()


@pytest.mark.parametrize("what", ["a pause", "the journal fails"])
def test_no_call_is_let_out_if_something_happens_in_mid_reply(journal, monkeypatch, what):
    go_on = threading.Event()
    with (
        held_before("message_delta", go_on) as api,
        recording(journal, api) as program,
        program.stream(GO) as response,
    ):
        lines = response.iter_lines()
        read_until(lines, "input_json_delta")
        journal.pause("r") if what == "a pause" else break_the_journal(journal, monkeypatch)
        go_on.set()
        rest = "\n".join(lines)

    assert "event: error" in rest
    assert "A1" not in rest
    assert "content_block_stop" not in rest
    assert [c.status for c in journal.state("r").calls] == ["skipped"] * (what == "a pause")


@pytest.mark.parametrize("breaks", ["ends", "drops", "overloaded"])
def test_half_a_reply_is_paid_for_and_is_neither_a_turn_nor_a_call(journal, model, breaks):
    api = model(Reply([use("lookup"), use("lookup", order="A1")], breaks=breaks))
    with recording(journal, api) as program, program.stream(GO) as response:
        if breaks == "drops":
            with pytest.raises(httpx2.RemoteProtocolError):
                response.read()
        else:
            assert response.read().count(b"event: error") == 1
            assert b"content_block_stop" not in response.content

    state = journal.state("r")
    assert (state.calls, state.totals.model_turns, state.discarded_turns) == ([], 0, 1)
    assert state.totals.cost_usd > 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_sdk_is_recorded(journal, model, stream):
    import openai

    uses = [use("lookup", order="A1"), use("lookup", order="B2")]
    asks = chat_says("Looking.", *(chat_call("lookup", u["id"], **u["input"]) for u in uses))
    with recording(journal, model(Reply([text("Looking."), *uses]), say("Done."))) as program:
        completions = openai.OpenAI(base_url=program.openai, api_key=KEY).chat.completions

        def ask():
            if not stream:
                return completions.create(model=CHAT_MODEL, messages=messages).choices[0].message
            with completions.stream(model=CHAT_MODEL, messages=messages) as events:
                return events.get_final_completion().choices[0].message

        messages = [{"role": "system", "content": "Be brief."}, *GO]
        messages.append(reply := ask())
        messages += [
            {"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in reply.tool_calls
        ]
        assert ask().content == "Done."

    state = journal.state("r")
    assert state.messages == [*messages[:2], asks, *messages[3:], chat_says("Done.")]
    assert [(c.args["order"], c.result) for c in state.calls] == [("A1", "ok"), ("B2", "ok")]


def test_a_budget_holds_for_a_chat_stream_that_does_not_ask_for_its_usage(journal, model):
    api = model(Reply([text("Hi.")], usage={"input_tokens": 1000, "output_tokens": 100}))
    with recording(journal, api, budget=Budget(tokens=1000)) as program:
        first, second = (program.chat(GO, stream=True) for _ in range(2))

    assert (first.status_code, second.status_code) == (200, 402)
    assert "usage" not in first.text


def test_a_spent_budget_refuses_until_it_is_raised_and_loses_no_result(journal, model):
    api = model(
        Reply(ASKS.content, usage={"input_tokens": 10**6, "output_tokens": 1}), say("Done.")
    )
    with recording(journal, api, budget=Budget(cost_usd=1)) as program:
        messages = GO + answered(program.ask(GO))
        refusal = program.post(messages)
        assert (refusal.status_code, len(api.requests)) == (402, 1)
        assert "agent-journal budget r" in refusal.json()["error"]["message"]
        assert journal.state("r").calls[0].result == "found"
        assert program.client.post(f"{program.openai}/responses", json={}).status_code == 403

        journal.budget("r", Budget(cost_usd=5))
        program.ask(messages)
        assert program.recorder.poll() is None


def test_a_dollar_budget_is_not_kept_blind(journal, model):
    with recording(journal, model(say("Hi.")), budget=Budget(cost_usd=1)) as program:
        program.ask(GO, model="home-made")
        refusal = program.post(GO, model="home-made")

    assert refusal.status_code == 402
    assert "home-made is not known" in refusal.text


def test_a_token_budget_refuses_the_request_after_a_reply_with_no_usage(journal, model):
    api = model(Reply([text("Hi.")], usage={}))
    with recording(journal, api, budget=Budget(tokens=10**6)) as program:
        program.ask(GO)
        refusal = program.post(GO)
        journal.resume("r")

        assert (refusal.status_code, "has no usage" in refusal.text) == (402, True)
        assert program.post(GO).status_code == 200


@pytest.mark.parametrize("last", [Reply([]), Reply([text("I will do it.")], "tool_use")])
def test_a_last_reply_with_no_answer_is_no_success(journal, model, last):
    with recording(journal, model(last)) as program:
        program.ask(GO)

        assert program.recorder.finish().outcome == "unknown"


def test_a_program_may_send_a_reply_back_without_its_void_call(journal, model):
    fallback = {"type": "fallback", "to": {"model": MODEL}}
    void, real = use("refund", order="A1"), use("refund", order="A1")
    result = {"type": "tool_result", "tool_use_id": real["id"], "content": "paid"}
    with recording(journal, model(Reply([void, fallback, real]), say("Done."))) as program:
        program.ask(GO)
        sent_back = {"role": "assistant", "content": [fallback, real]}
        program.ask([*GO, sent_back, {"role": "user", "content": [result]}])
        state = program.recorder.finish()

    assert [(call.provider_id, call.result) for call in state.calls] == [(real["id"], "paid")]
    assert (state.outcome, state.totals.model_turns) == ("succeeded", 2)


def test_an_abort_does_not_claim_that_a_started_call_never_ran(journal, model):
    with recording(journal, model(ASKS)) as program:
        program.ask(GO)
        journal.abort("r", "enough", by="ada")
        assert "aborted by ada (enough)" in program.post(GO).text
        state = program.recorder.finish("succeeded")

    assert (state.outcome, state.calls[0].status) == ("aborted", "unknown")


def test_nothing_is_sent_on_while_the_journal_cannot_be_written(journal, model, monkeypatch):
    with recording(journal, api := model(say("Hi."))) as program:
        program.ask(GO)
        break_the_journal(journal, monkeypatch)
        refusals = [program.post(GO), program.post([user("Another")])]

    assert [each.status_code for each in refusals] == [503, 503]
    assert "The disk is full" in refusals[0].text
    assert len(api.requests) == 1


def test_credentials_reach_the_upstream_and_never_the_journal(journal):
    replies = iter([message_for({"model": MODEL}, ASKS), (401, {}, [f"Bad key {KEY}".encode()])])
    servers = [{"name": "m", "authorization_token": "MCP-SECRET"}]
    with Served(lambda _: next(replies)) as api, recording(journal, api) as program:
        reply = program.ask(GO, mcp_servers=servers)
        assert program.post(GO + answered(reply, f"KEY={KEY}")).status_code == 401

    assert api.headers[0]["x-api-key"] == KEY
    assert api.requests[0]["mcp_servers"] == servers
    assert [each for each in (KEY, "MCP-SECRET") if each.encode() in stored(journal)] == []


def test_a_redirect_is_followed_neither_by_the_proxy_nor_by_the_program(journal, model):
    elsewhere = model(say("Hi."))
    moved = (307, {"Location": f"{elsewhere.url}/v1/messages"}, [])
    with Served(lambda _: moved) as api, recording(journal, api) as program:
        assert program.post(GO).status_code == 502

    assert elsewhere.requests == []


def test_only_paths_below_the_base_url_are_served(journal):
    with Served(lambda _: {"input_tokens": 7}) as api, recording(journal, api) as program:
        post, origin = program.client.post, f"http://127.0.0.1:{program.proxy.port}"
        assert post(f"{origin}/v1/messages", json=program.body(GO)).status_code == 404
        assert post(f"{program.anthropic}/%2e%2e/admin", json={}).status_code == 400
        counted = post(f"{program.anthropic}/v1/messages/count_tokens?beta=true", json={})

    assert counted.json() == {"input_tokens": 7}
    assert (api.paths, program.recorder.requests) == (["/v1/messages/count_tokens?beta=true"], 0)


def test_an_upstream_that_hangs_up_is_named(journal):
    def hang_up(_):
        raise ConnectionResetError

    with Served(hang_up) as api, recording(journal, api) as program:
        refusal = program.post(GO)

    assert refusal.status_code == 502
    assert f"No answer from {urlsplit(api.url).netloc}" in refusal.text


def test_bodies_are_read_however_they_travel_and_nonsense_is_refused(journal, model):
    with recording(journal, api := model(say("Hi."))) as program:

        def status(content, **headers):
            url = f"{program.anthropic}/v1/messages"
            return program.client.post(url, content=content, headers=headers).status_code

        data = json.dumps(program.body([user("half a pair \ud83d and a nul \x00")])).encode()
        assert status(iter([data[:9], data[9:]])) == 200
        assert status(gzip.compress(data), **{"content-encoding": "gzip"}) == 200
        deep = b'{"messages":[{"role":"user","content":%b}]}' % (b"[" * 600 + b"]" * 600)
        bad = [b"", b"[]", b'{"messages": [1]}', b"\xff", b"[" * 10**5, deep]
        assert {status(each) for each in bad} <= {400, 413}
        assert status(data) == 200

        with socket.create_connection(("127.0.0.1", program.proxy.port)) as raw:
            raw.sendall(b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 999999999\r\n\r\n")
            assert raw.recv(4096).startswith(b"HTTP/1.1 413")

    assert len(api.requests) == 3


def test_a_sandboxed_command_gets_a_socket_and_only_a_stand_in_key(journal, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "p"
    with Served(lambda request: message_for(request, say("Hi."))) as api:
        upstreams = upstreams_of({"ANTHROPIC_API_KEY": KEY}, api.url, hold_keys=True)
        with (
            Recorder(
                journal, "r", first_event(services_of(journal), "goal", "program")
            ) as recorder,
            Proxy(recorder, upstreams, unix_socket=path) as proxy,
            httpx2.Client(transport=httpx2.HTTPTransport(uds=str(path)), trust_env=False) as client,
        ):
            given = proxy.environment(f"http://127.0.0.1:{proxy.port}")
            base, headers = given["ANTHROPIC_BASE_URL"], {"x-api-key": given["ANTHROPIC_API_KEY"]}
            client.post(f"{base}/v1/messages", json=Program.body(GO), headers=headers)
            assert client.get(f"{base}/v1/files", headers=headers).status_code == 403

    assert KEY not in str(given)
    assert [each["x-api-key"] for each in api.headers] == [KEY]
    assert not path.exists()


def test_a_parents_budget_and_pause_hold_a_recorded_child(journal, model):
    opening = first_event(services_of(journal), "plan", "harness", limits={"steps": 1})
    with claim(services_of(journal), store_of(journal).read("p"), opening) as parent:
        note = parent.append(Note(name=CHILD_STARTED, data="r"))
        above = Parent(run_id="p", seq=note.seq, relation="child")
        with (
            Recorder(
                journal,
                "r",
                first_event(services_of(journal), "t", "w", parent=above),
                parent=parent,
            ) as child,
            Proxy(child, upstreams_of({}, model(call("lookup")).url)) as proxy,
            httpx2.Client(trust_env=False) as client,
        ):
            program = Program(child, proxy, client)
            assert [program.post(GO).status_code for _ in range(2)] == [200, 402]
            assert child.poll().reason == "budget"
            journal.pause("p")
            assert "Its parent, run p, has stopped" in str(child.poll())


def test_waiting_hooks_block_no_request_and_end_when_the_program_disconnects(journal, model):
    uses = [use("lookup", n=n) for n in range(JOURNAL_THREADS_MAX + 1)]
    rules = [Rule.parse("lookup")]
    with recording(journal, model(Reply(uses)), rules=rules) as program:
        url = urlsplit(program.proxy.hooks_url)
        program.ask(GO, tools=None)
        with ExitStack() as stack:
            for each in uses:
                hook = {"hook_event_name": "PreToolUse", "tool_name": "lookup"}
                body = json.dumps(hook | {"tool_use_id": each["id"]})
                head = f"POST {url.path} HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}\r\n\r\n"
                held = stack.enter_context(socket.create_connection((url.hostname, url.port)))
                held.sendall((head + body).encode())
            wait_for(lambda: len(events_of(journal, "QuestionAsked")) == len(uses))

            assert program.client.get(f"{program.anthropic}/v1/models").status_code == 404

        wait_for(lambda: {c.status for c in journal.state("r").calls} == {"skipped"})


def test_a_request_in_progress_when_the_proxy_stops_is_recorded_as_failed(journal, model):
    release = threading.Event()
    api = model(lambda _: release.wait(60) and say("Too late."))
    with ThreadPoolExecutor() as pool, httpx2.Client(trust_env=False, timeout=60) as client:
        with recording(journal, api) as program:
            url = f"{program.anthropic}/v1/messages"
            waiting = pool.submit(client.post, url, json=program.body(GO))
            wait_for(lambda: api.requests)
        release.set()
        assert isinstance(waiting.exception(), httpx2.TransportError)

    assert [note.name for note in events_of(journal, "Note")] == ["request.failed"]
