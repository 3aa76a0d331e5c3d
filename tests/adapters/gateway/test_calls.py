"""Policies for tools that the gateway never sees, sub-agents, and holding a reply."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from agent_journal.fleet.scripted import Reply, call, in_order, say, text, use
from agent_journal.producer import Budget, Done, JournalError, NotDone, Policy, tool
from support import MODEL, wait_for
from support.gateway import API_ERRORS, every_format
from support.recording import KEY, awaiting, stored

REFUND = call("refund", order="A1")
DONE = say("All done.")
APPROVED = {"refund": Policy(approval=True)}
KEYED = {"refund": Policy(business_key=lambda args: f"refund:{args['order']}")}


def thinking(number):
    return {"type": "thinking", "thinking": "Hm.", "signature": f"signed-{number}"}


@every_format
def test_the_program_sees_only_the_calls_that_may_run_and_the_model_sees_all(
    gateway, journal, wire
):
    several = Reply(
        [thinking(1), text("Working."), use("lookup"), use("refund", order="A1"), use("email")]
    )
    alone = Reply([thinking(2), text("Again."), use("refund", order="B2")])
    site = gateway(several, alone, call("lookup"), DONE, policies=APPROVED, wait_s=60)
    program = site.start(**wire)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(program.run)
        for why in ("too much", "still too much"):
            denied = awaiting(journal)
            journal.deny("r", denied.id, why)
            wait_for(lambda: journal.state("r").calls_by_id[denied.id].outcome)  # noqa: B023

    assert (running.result(), site.ran) == ("All done.", ["lookup", "email", "lookup"])
    assert "refund" not in json.dumps(program.messages)
    assert [site.sent().count(each) for each in ("too much", "Working.", "Again.")] == [2, 1, 1]


def test_no_call_of_a_turn_is_released_while_one_awaits_approval(gateway, journal):
    calls = [use("email"), use("refund", order="A1"), use("refund", order="B2")]
    site = gateway(Reply(calls), DONE, policies=APPROVED)

    assert site.start().refusal("Refund order A1").status_code == 402

    state = journal.state("r")
    assert (state.reason, [c.status for c in state.calls]) == (
        "approval",
        ["pending", "awaiting_approval", "awaiting_approval"],
    )
    journal.approve("r", state.calls[1].id)
    journal.approve("r", state.calls[2].id, args={"order": "C3"})
    site.start().run()
    assert site.ran == ["email", "refund A1", "refund C3"]


@every_format
def test_a_business_key_is_shared_with_other_front_ends_and_within_a_turn(gateway, journal, wire):
    with journal.open_run("own", "Refund A1") as run:
        run.call(
            "refund",
            tool(lambda order: "refund 77", name="refund", policy=KEYED["refund"]),
            {"order": "A1"},
        )
    twice = Reply([use("refund", order="B2"), use("refund", order="B2", why="again")])
    site = gateway(REFUND, twice, DONE, policies=KEYED)

    assert site.start(**wire).run() == "All done."

    assert site.ran == ["refund B2"]
    assert [c.outcome.source for c in journal.state("r").calls] == [
        "duplicate",
        "tool",
        "duplicate",
    ]
    assert (site.sent().count("refund 77"), site.sent().count("refund is done")) == (1, 2)


def test_the_turns_that_the_gateway_answers_alone_are_capped(gateway, journal):
    numbers = iter(range(99))
    site = gateway(
        lambda _: call("refund", order=next(numbers)),
        policies={"refund": Policy(approval=True, approval_expires=0.001, polls=True)},
        wait_s=60,
    )

    assert site.start().refusal("Refund order A1").status_code == 402
    assert (journal.state("r").reason, site.ran) == ("stuck", [])
    assert len(site.api.requests) <= 10


@pytest.mark.parametrize(
    ("policy", "runs_again"),
    [
        (Policy(effect="read"), True),
        (Policy(effect="idempotent"), True),
        (Policy(reconcile=lambda args, ctx: Done("found it")), False),
        (Policy(reconcile=lambda args, ctx: NotDone(), timeout=0.5), True),
    ],
)
def test_a_call_that_was_never_answered_follows_its_policy(gateway, policy, runs_again):
    site = gateway(REFUND, DONE, policies={"refund": policy}, wait_s=60)
    site.start().ask("Refund order A1")

    assert site.start().run() == "All done."

    assert (site.ran, "found it" in site.sent()) == (["refund A1"] * runs_again, not runs_again)


@pytest.mark.parametrize("timeout", [None, 3600])
def test_not_done_is_not_believed_while_the_tool_may_outlive_its_program(gateway, journal, timeout):
    policy = Policy(reconcile=lambda args, ctx: NotDone(), timeout=timeout)
    site = gateway(REFUND, DONE, policies={"refund": policy})
    site.start().ask("Refund order A1")

    assert "the tool may still act" in str(site.start().refusal("Refund order A1"))
    assert journal.state("r").reason == "in_doubt"


@pytest.mark.parametrize("format", ["messages", "responses"])
def test_an_error_does_not_free_a_business_key(gateway, format):
    site = gateway(REFUND, DONE, policies=KEYED)
    first = site.start(format=format)
    first.execute(first.ask("Refund order A1"), "Error: the bank timed out")
    if format == "messages":
        first.messages[-1]["content"][0]["is_error"] = True
    first.ask()

    other = site.start("other", format=format)
    if format == "messages":
        assert "is in doubt" in str(other.refusal("Refund order A1"))
    else:
        assert other.run() == "All done."
    assert site.ran == ["refund A1"]


@pytest.mark.parametrize(
    "reply", [Reply([use("refund", cents=50)], "max_tokens"), Reply([use("refund")] * 2)]
)
def test_a_call_that_is_cut_off_or_repeated_does_not_reach_the_program(gateway, reply):
    site = gateway(reply, DONE)

    site.start(stream=True).run()

    assert site.ran == ["refund"] * (reply.stop_reason is None)


def test_an_abort_undoes_effects_with_the_policys_own_code(gateway, journal):
    undone = []
    policy = Policy(compensate=lambda args, result: undone.append((args, result)))
    program = gateway(
        REFUND, call("lookup"), policies={"refund": policy, "lookup": Policy(effect="read")}
    ).start()
    calls = program.step(program.ask("Refund order A1"))
    journal.abort("r", undo=True)
    program.execute(calls)

    assert "aborted" in str(program.refusal())
    assert wait_for(lambda: journal.state("r").outcome) == "aborted"
    assert undone == [({"order": "A1"}, "refund is done")]


def test_an_abort_does_not_say_that_a_read_with_no_result_never_ran(gateway, journal):
    program = gateway(call("lookup"), policies={"lookup": Policy(effect="read")}).start()
    program.ask("Look up order A1")

    journal.abort("r")

    assert "aborted" in str(program.refusal())
    [report, *_] = wait_for(lambda: journal.state("r").next_steps)
    assert report.startswith("Did not complete: lookup")


@every_format
def test_an_operators_message_reaches_the_model_once_and_stays(gateway, journal, wire):
    site = gateway(REFUND, call("email"), DONE)
    program = site.start(**wire)
    calls = program.ask("Refund order A1")
    journal.say("r", "Mention the voucher.")

    program.step(program.step(calls))

    assert [site.sent(index).count("voucher") for index in range(3)] == [0, 1, 1]
    assert json.dumps(journal.state("r").messages).count("voucher") == 1


def test_a_reset_is_refused_since_the_program_holds_the_conversation(gateway, journal):
    gateway(say("Hi.")).start().run()

    with pytest.raises(JournalError, match="only its program can"):
        journal.reset("r")


def test_a_looping_model_is_nudged_and_then_stopped(gateway, journal):
    site = gateway(lambda _: call("lookup", order="A1"))

    with pytest.raises(API_ERRORS, match="402"):
        site.start().run()

    assert "More of the same will not help" in site.sent()
    assert journal.state("r").reason == "stuck"


def test_a_secret_in_a_call_reaches_a_live_program_and_is_never_replaced_by_its_mark(
    gateway, journal
):
    site = gateway(call("lookup", key=KEY), DONE, policies={"lookup": Policy(effect="read")})
    assert site.start().ask("Refund order A1")[0].args == {"key": KEY}

    site.start().run()

    assert (site.ran, "Call it again" in site.sent()) == ([], True)
    assert KEY.encode() not in stored(journal)


# Sub-agents

TASK = "Pay the refund of A1"


def delegating(request):
    if TASK in json.dumps(request["messages"][0]):
        return in_order(call("email"), REFUND, say("Paid."))(request)
    return in_order(call("delegate", task=TASK), DONE)(request)


def delegate(program):
    """Like a framework, it turns the sub-agent's error into the result of its call."""
    calls = program.ask("Handle ticket 812")
    try:
        result = program.twin(system="You pay.", tools=["email", "refund"]).run(TASK)
    except API_ERRORS as error:
        result = f"The tool failed: {error}"
    program.answer(calls, result)


def test_a_childs_pause_pauses_the_tree_and_the_child_resumes(gateway, journal):
    site = gateway(delegating, policies=APPROVED | {"delegate": Policy(effect="idempotent")})
    first = site.start()
    delegate(first)

    assert "Its child" in str(first.refusal())
    state = journal.state("r")
    [child] = state.children
    assert (state.reason, state.calls[0].outcome, journal.state(child).reason) == (
        "approval",
        None,
        "approval",
    )
    assert first.finish().status_code == 409

    journal.approve(child, awaiting(journal, child).id)
    second = site.start()
    delegate(second)
    second.ask()

    assert (second.text, site.ran, len(site.api.requests)) == (
        "All done.",
        ["email", "refund A1"],
        5,
    )
    assert (journal.state("r").children, journal.state(child).result) == ([child], "Paid.")


def test_a_child_does_not_resume_unless_its_call_is_idempotent(gateway, journal):
    site = gateway(delegating, policies=APPROVED)
    delegate(site.start())

    assert "Call" in str(site.start().refusal("Handle ticket 812"))
    assert [each.tool for each in journal.state("r").doubts] == ["delegate"]


def test_a_spent_budget_is_not_recorded_as_a_childs_result(gateway, journal):
    site = gateway(delegating, policies={"delegate": Policy(effect="idempotent")})
    first = site.start(default_headers={"X-Agent-Journal-Budget-Tokens": "1"})
    delegate(first)

    assert "The budget is spent" in str(first.refusal())
    journal.budget("r", Budget(tokens=10**6))
    second = site.start(default_headers={"X-Agent-Journal-Budget-Tokens": "1"})
    delegate(second)
    second.ask()
    assert journal.state("r").calls[0].result == "Paid."


def test_an_exchange_has_not_ended_while_its_child_works_in_the_background(gateway, journal):
    site = gateway(
        delegating,
        policies={"delegate": Policy(effect="idempotent"), "refund": Policy(effect="idempotent")},
    )

    def launch(program):
        calls = program.ask("Handle ticket 812")
        child = program.twin(system="You pay.", tools=["email", "refund"])
        child_calls = child.ask(TASK)
        program.answer(calls, "Started.")
        program.ask()
        return child, child.step(child_calls)

    launch(site.start())
    child, _ = launch(site.start())

    assert (child.text, site.ran, len(journal.state("r").children)) == (
        "Paid.",
        ["email", "refund A1"],
        1,
    )


# Holding a reply


@pytest.mark.parametrize(
    ("path", "stream", "activity"),
    [
        ("/v1/messages", True, b"event: ping"),
        ("/v1/responses", True, b"event: response.in_progress"),
        ("/v1/chat/completions", True, b": keep-alive"),
        ("/v1/messages", False, b"HTTP/1.1 102"),
    ],
)
def test_a_held_reply_shows_activity_until_it_is_approved(gateway, journal, path, stream, activity):
    url = urlsplit(gateway(REFUND, policies=APPROVED, wait_s=60).start().url)
    history = {"input" if "responses" in path else "messages": [{"role": "user", "content": "Go"}]}
    body = json.dumps({"model": MODEL, "max_tokens": 9, "stream": stream} | history)
    head = f"POST {url.path}{path} HTTP/1.1\r\nHost: h\r\nConnection: close\r\n"
    with socket.create_connection((url.hostname, url.port), 60) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        received = b""
        while received.count(activity) < 2:
            received += connection.recv(65536)
        assert b"refund" not in received
        journal.approve("r", awaiting(journal).id)
        assert b"refund" in connection.makefile("rb").read()


@every_format
def test_a_real_client_reads_a_reply_that_was_held_from_its_first_byte(gateway, journal, wire):
    site = gateway(REFUND, DONE, wait_s=60)
    site.start(**wire).ask("Refund order A1")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(site.start(**wire).run)
        [doubt] = wait_for(lambda: journal.state("r").doubts)
        threading.Event().wait(0.8)  # long enough for a keep-alive; the test holds either way
        journal.resolve("r", doubt.id, done=True)

    assert running.result() == "All done."


def test_a_request_that_is_sent_again_waits_for_the_same_reply(gateway, journal):
    site = gateway(REFUND, DONE, policies=APPROVED, wait_s=60)
    program = site.start(stream=True, default_headers={"x-claude-code-session-id": "s"})
    again = program.twin(default_headers={"x-claude-code-session-id": "s"})
    with ThreadPoolExecutor() as pool:
        first = pool.submit(program.run)
        held = awaiting(journal)
        second = pool.submit(again.run)
        assert "sent again" in str(first.exception(60))
        journal.approve("r", held.id)

    assert (second.result(), site.ran, len(site.api.requests)) == ("All done.", ["refund A1"], 2)


@pytest.mark.parametrize("format", ["messages", "chat", "responses"])
def test_a_pause_in_a_stream_is_an_error_event_and_the_retry_gets_402(gateway, format):
    program = gateway(Reply([text("Paying."), use("refund")]), policies=APPROVED).start(
        format=format, stream=True
    )

    in_stream = program.refusal("Refund order A1")
    retry = program.refusal()

    assert "awaits approval" in str(in_stream)
    assert (getattr(in_stream, "status_code", 200), retry.status_code) == (200, 402)
