"""The standing gateway: who may use it, what it refuses, and what it forwards."""

import re

import pytest

from agent_journal.adapters.gateway import Gateway, GatewayOptions
from agent_journal.adapters.recording import upstreams_of
from agent_journal.fleet.scripted import call, say
from agent_journal.producer import JournalError, Policy, tool
from agent_journal.producer.journal import store_of
from agent_journal.schemas import NoSuchRun, Unavailable
from support import MODEL
from support.gateway import Program, http
from support.recording import KEY, Served, message_for, stored
from support.team import Team

TOKEN = "0123456789abcdef-token"
BODY = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


def test_a_token_is_checked_and_neither_it_nor_the_key_is_kept(journal):
    with (
        Served(lambda request: message_for(request, say("Hi."))) as api,
        Gateway(
            journal, upstreams_of({}, api.url), GatewayOptions(), port=0, token=TOKEN
        ) as gateway,
    ):
        url = f"{gateway.url}/runs/r/starts/1"
        for headers in (
            {},
            {"X-Agent-Journal-Token": "wrong"},
            {"Authorization": f"Bearer {TOKEN}"},
        ):
            for path in ("/v1/messages", "/v1/models", "/finish"):
                assert http().post(url + path, json=BODY, headers=headers).status_code == 401
        Program(url, [], default_headers={"X-Agent-Journal-Token": TOKEN}).run(f"{KEY} and {TOKEN}")
        assert http().get(f"{gateway.url}/healthz").text == "ok"

    [sent] = api.headers
    assert (KEY in str(sent), TOKEN in str(sent)) == (True, False)
    assert [each for each in (KEY, TOKEN) if each.encode() in stored(journal)] == []


@pytest.mark.parametrize(("host", "token"), [("0.0.0.0", None), ("127.0.0.1", "short")])
def test_it_refuses_a_missing_or_weak_token_before_it_listens(journal, host, token):
    with pytest.raises(JournalError, match="openssl rand"):
        Gateway(journal, {}, GatewayOptions(), host=host, token=token)


def test_named_users_need_the_operators_role_and_stay_in_their_scope(journal, model, tmp_path):
    team = Team(tmp_path)
    team.add("sales", "operator", labels={"team": ["sales"]})
    upstreams = upstreams_of({}, model(say("Hi."), say("Hi.")).url)
    with Gateway(journal, upstreams, GatewayOptions(), port=0, users=team.users.path) as gateway:

        def status(name, path, labels=""):
            token = team.tokens.get(name, name)
            headers = {"X-Agent-Journal-Token": token, "X-Agent-Journal-Labels": labels}
            body = {} if path.endswith("finish") else BODY
            return http().post(f"{gateway.url}/runs/{path}", json=body, headers=headers).status_code

        first = "theirs/starts/1/v1/messages"
        names = ("", "nobody", "viewer", "approver", "operator")
        assert [status(name, first) for name in names] == [401, 401, 403, 403, 200]
        for path in (first, "theirs/starts/2/v1/messages", "theirs/finish"):
            assert status("sales", path) == 404
        assert status("sales", "ours/starts/1/v1/messages", "team=support") == 403
        assert status("sales", "ours/starts/1/v1/messages", "started-by=admin") == 200
        team.users.remove("sales")
        assert status("sales", "ours/finish") == 401
        assert status("operator", "theirs/finish") == 200
        assert [status(f"guess-{n}", first) for n in range(9)] == [401] * 8 + [429]

    assert journal.state("ours").labels == {"team": "sales", "started-by": "sales"}
    assert team.tokens["sales"].encode() not in stored(journal)


def test_a_call_is_released_only_on_a_signed_approval(cli, journal, model, tmp_path):
    model(call("refund"), say("Done."))
    team = Team(tmp_path)
    cli.write(
        "rules.py",
        "from agent_journal.producer import Policy\n"
        "policies = {'refund': Policy(approval=True, approvers=['approver'])}",
    )
    command = ("gateway", "--port", "0", "--policies", "rules.py:policies")
    assert "need signed approvals" in cli.fails(*command)
    process = cli.start(*command, env={"AGENT_JOURNAL_PUBLIC_KEYS": str(team.public_keys)})
    url = re.search(r"http://\S+", process.stdout.readline())[0]
    assert Program(f"{url}/runs/r/starts/1", []).refusal("Hi").status_code == 402

    with team.serving(journal):
        approve = {"path": "/api/runs/r/approve", "call": journal.state("r").calls[0].id}
        assert team.client("admin").post(**approve).status == 403
        assert team.client("approver").post(**approve).json["won"]

    assert [each.tool for each in Program(f"{url}/runs/r/starts/2", []).ask("Hi")] == ["refund"]


def test_headers_describe_a_new_run(gateway, journal):
    headers = {
        "Goal": "Refund caf%C3%A9",
        "Labels": "team=billing, tier=a%2Cb",
        "Budget-Usd": "2.5",
    }
    named = {f"X-Agent-Journal-{name}": value for name, value in headers.items()}
    site = gateway(say("Hi."))

    site.start(default_headers=named).run()
    site.start("plain").run("Where is A1?")

    state = journal.state("r")
    assert (state.goal, state.labels, state.limits) == (
        "Refund café",
        {"team": "billing", "tier": "a,b"},
        {"cost_usd": 2.5},
    )
    assert journal.state("plain").goal == "Where is A1?"


def test_a_bad_request_gets_the_providers_error_and_is_not_sent_on(gateway, journal):
    site = gateway(say("Hi."))
    base = "/runs/r/starts/1"
    chat = {"model": MODEL, "messages": BODY["messages"]}
    refused = [
        (404, "must end in /runs", "/v1/messages", {}),
        (400, "each id is", "/runs/a%20b/starts/1/v1/messages", {}),
        (400, "each id is", f"/runs/r/starts/{'x' * 101}/v1/messages", {}),
        (400, "under the base URL", f"{base}/%2e%2e/admin", {}),
        (400, "not JSON", f"{base}/v1/messages", {"content": b"{", "json": None}),
        (400, "needs `messages`", f"{base}/v1/messages", {"json": {"messages": [1]}}),
        (400, "at least one message", f"{base}/v1/messages", {"json": {"messages": []}}),
        (400, "at least one message", f"{base}/responses", {"json": {"input": []}}),
        (400, "list of objects", f"{base}/chat/completions", {"json": chat | {"tools": 5}}),
        (400, "needs `input`", f"{base}/responses", {"json": []}),
        (400, "KEY=VALUE", f"{base}/v1/messages", {"headers": {"X-Agent-Journal-Labels": "a"}}),
        (
            400,
            "must be numbers",
            f"{base}/v1/messages",
            {"headers": {"X-Agent-Journal-Budget-Usd": "nan"}},
        ),
        (400, "several choices", f"{base}/chat/completions", {"json": chat | {"n": 2}}),
        (400, "`conversation`", f"{base}/responses", {"json": {"input": "", "conversation": "c"}}),
        (
            400,
            "`shell`",
            f"{base}/responses",
            {"json": {"input": "", "tools": [{"type": "shell"}]}},
        ),
        (400, "cannot journal", f"{base}/v1/messages/batches", {}),
        (400, "cannot journal", f"{base}/other/v1/messages", {}),
        (403, "web page", f"{base}/v1/messages", {"headers": {"Origin": "http://localhost"}}),
        (426, "websockets", f"{base}/responses", {"headers": {"Upgrade": "websocket"}}),
    ]

    for status, reason, path, options in refused:
        response = http().post(site.gateway.url + path, **{"json": BODY} | options)
        assert (response.status_code, response.json()["type"]) == (status, "error"), path
        assert reason in response.json()["error"]["message"]
    assert site.api.requests == []
    with pytest.raises(NoSuchRun):
        journal.state("r")


def test_each_providers_paths_are_forwarded_with_or_without_v1(journal):
    with (
        Served(lambda request: message_for({"model": MODEL}, say("Hi."))) as api,
        Gateway(journal, upstreams_of({}, api.url), GatewayOptions(), port=0) as gateway,
    ):
        url = f"{gateway.url}/runs/r/starts/1"
        http().post(f"{url}/messages?beta=true", json=BODY)
        http().post(
            f"{url}/v1/messages/count_tokens", json=BODY, headers={"anthropic-version": "1"}
        )
        http().get(f"{url}/models")

    assert api.paths == ["/v1/messages?beta=true", "/v1/messages/count_tokens", "/v1/models"]


def test_nothing_is_sent_on_while_the_journal_cannot_be_written(gateway, journal, monkeypatch):
    def fail(*_, **_options):
        raise Unavailable("The disk is full.")

    site = gateway(call("refund"), say("Done."))
    program = site.start()
    program.execute(program.ask("Refund order A1"))
    with monkeypatch.context() as patch:
        patch.setattr(store_of(journal).sender, "send", fail)
        assert (program.refusal().status_code, len(site.api.requests)) == (503, 1)

    assert (program.ask(), site.ran) == ([], ["refund"])


def test_it_takes_no_run_that_was_begun_in_another_way(gateway, journal):
    with journal.open_run("r", "Mine") as run:
        run.call("step", tool(lambda: 1, name="step"), {})
        assert "was not begun behind the gateway" in str(gateway(say("Hi.")).start().refusal("Hi"))


def test_policies_must_be_a_dict_of_policies():
    for wrong in ([Policy()], {"refund": "read"}):
        with pytest.raises(JournalError, match="must be a dict"):
            GatewayOptions(policies=wrong)


def test_the_command_serves_until_it_is_stopped_and_then_releases_its_runs(cli, journal, model):
    model(call("refund"))
    cli.write(
        "rules.py",
        "from agent_journal.producer import Policy\npolicies = {'*': Policy(effect='read')}",
    )
    process = cli.start("gateway", "--port", "0", "--policies", "rules.py:policies")
    url = re.search(r"http://\S+", process.stdout.readline())[0]
    Program(f"{url}/runs/r/starts/1", []).ask("Hi")

    process.terminate()

    assert (process.wait(60), journal.state("r").status) == (0, "queued")
    assert journal.state("r").calls[0].attempt.intent.effect == "read"
