"""Answering in the page: what a control does, and what the page says before a worker acts."""

import re
from contextlib import suppress
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from agent_journal.consumers.builtin import built_in
from agent_journal.fleet.scripted import Reply, call, say, turns_in, use
from agent_journal.producer import Agent, Budget, Journal, Paused, ToolContext, program, tool
from agent_journal.producer.journal import store_of
from agent_journal.schemas import Answer, Heartbeat, QuestionAsked
from support import MODEL, wait_for
from support.commands import command, printed
from support.debugging import plant, started
from support.fixtures import kafka_only
from support.stored import forge_signal
from support.web import (
    BIG,
    ask_approval,
    button,
    finished_run,
    go_silent,
    leave_in_doubt,
    look_up,
    lookup,
    refund,
    serving,
)


@pytest.fixture
def site(tmp_path):
    with Journal(tmp_path / "site") as journal, serving(journal, [built_in("budgets")]) as site:
        yield site


@kafka_only
def test_an_answer_shows_before_any_worker_takes_it_and_is_listed(page, journal):
    ask_approval(journal, "r")
    with serving(journal) as site:
        page.goto(f"{site.url}#/inbox")
        page.get_by_label("Answer as").fill("ann")
        page.get_by_label("Comment").fill("Looks right")
        button(page, "Approve").click()

        waiting = page.get_by_label("Needs a worker")
        expect(waiting).to_contain_text("approve from ann")
        expect(page.get_by_text("Nothing needs a person")).to_be_hidden()
        waiting.get_by_role("link").click()
        expect(page.locator(".pending")).to_contain_text(
            re.compile("ann approved refund.*Nothing has run yet. No worker has taken this run")
        )
        expect(page.locator("div.call")).to_contain_text("ann approved it: Looks right")
        expect(page.locator("main")).not_to_contain_text("aiting for approval")

        ask_approval(journal, "r")
        expect(page.locator(".pending")).to_be_hidden()
        page.keyboard.press("5")
        expect(page.locator("tbody tr")).to_have_text([re.compile("refund.*approveannLooks right")])


def test_each_of_six_answers_stands_on_its_own_call_and_the_conversation_comes_first(
    page, site, model
):
    orders = [use("refund", order=f"A{n}", cents=n) for n in range(6)]
    model(Reply(orders), say("Refunded."))
    agent = Agent(MODEL, [refund])
    calls = agent.run(site.journal, "six", "Refund them").calls
    for number in reversed(range(6)):
        site.journal.approve("six", calls[number].id, f"for A{number}", by=f"p{number}")
        agent.run(site.journal, "six")

    page.goto(f"{site.url}#/runs/six")

    expect(page.locator("div.call")).to_have_text(
        [re.compile(f'"A{n}".*p{n} approved it: for A{n}') for n in range(6)]
    )
    expect(page.locator(".entry:visible")).to_have_count(4)  # the goal, two turns and the end


def test_a_card_that_closes_says_why_and_an_aborting_run_takes_no_approval(page, site):
    journal = site.journal
    undoable = tool(name="book", compensate=lambda *_: None)(lambda: "booked")
    ask_approval(journal, "denied")
    asked_seq = ask_approval(journal, "expired").calls[0].seq
    with suppress(Paused), journal.open_run("aborting", "Book and pay") as run:
        run.call("book", undoable)
        run.call("pay", refund, {"order": "A1", "cents": 1})
    page.goto(f"{site.url}#/inbox")
    expect(page.get_by_label("(aborting)")).to_be_visible()

    journal.deny("denied", "pay", "too much", by="bob")
    expiry = Answer(asked_seq=asked_seq, decision="expired", sender="clock", origin="clock")
    forge_signal(journal, "expired", expiry)
    journal.abort("aborting", undo=True, by="cy")

    expect(page.get_by_label("(denied)")).to_contain_text("bob denied it: too much")
    expect(page.get_by_label("(expired)")).to_contain_text("The time to answer it expired")
    expect(page.get_by_label("(aborting)")).to_contain_text("cy aborted the run")
    assert site.post("/api/runs/aborting/approve", call="pay").status == 409


def test_a_doubt_that_is_settled_after_the_end_is_no_longer_in_doubt(page, site):
    leave_in_doubt(site.journal, "late")
    site.journal.abort("late")
    page.goto(f"{site.url}#/runs/late")
    expect(page.locator(".panel")).to_contain_text("Find out whether")

    button(page, "It happened").click()

    expect(page.locator("div.call header .pill")).to_have_text("done")
    expect(page.locator(".panel")).not_to_contain_text("Find out whether")
    [settled] = site.get("/api/runs/late")["calls"]
    assert (settled["status"], settled["answer"]["decision"]) == ("ok", "done")


def test_an_approval_with_changes_keeps_every_digit_and_shows_both_arguments(page, site):
    ask_approval(site.journal, "amend")
    page.goto(f"{site.url}#/runs/amend")

    button(page, "Change…").click()
    page.locator("dialog textarea").fill(f'{{"order": "A1", "cents": {BIG}}}')
    button(page, "Approve with changes").click()
    expect(page.locator(".feedback")).to_have_text("You approved it with changes.")

    assert ask_approval(site.journal, "amend").calls[0].args["cents"] == BIG
    expect(page.locator(".args")).to_contain_text(re.compile(f"{BIG}.*As first asked.*500"))


def test_raising_the_budget_raises_the_label_that_is_spent_and_warns_of_a_lower_one(page, site):
    command(site.journal, "budget", "--label", "team=poor", "--steps", 2, "--by", "ann")
    with suppress(Paused), site.journal.open_run("poor", "Look", labels={"team": "poor"}) as run:
        look_up(run, "A1", "A2")
        wait_for(lambda: store_of(site.journal).load("poor").stop_before())
        look_up(run, "A3")
    page.goto(f"{site.url}#/runs/poor")

    button(page, "Raise the budget…").click()
    expect(page.get_by_role("dialog")).to_contain_text("all runs with team=poor")
    page.get_by_label("Steps", exact=True).fill("1")
    button(page, "Set the budget").click()
    expect(page.get_by_role("dialog")).to_contain_text("lowers the limit from 2 steps to 1 step")
    page.get_by_label("Steps", exact=True).fill("9")
    button(page, "Set the budget").click()

    expect(page.locator(".run-head")).to_contain_text("needs a worker")
    [budget] = printed(site.journal, "budget", "--label", "team=poor")
    assert budget["limits"] == {"steps": 9}


def test_a_parent_links_to_its_paused_child_and_a_child_raises_its_parents_budget(
    page, site, model
):
    @tool(effect="idempotent")
    def delegate(ctx: ToolContext, description: str) -> str:
        return ctx.child(Agent(MODEL, [lookup, refund]), "Child's work").result

    def script(request):
        if request["messages"][0]["content"] != "Child's work":
            return call("delegate", description="Check the order")
        return (
            call("refund", order="A1", cents=1) if turns_in(request) else call("lookup", order="A")
        )

    model(script)
    parent = Agent(MODEL, [delegate], budget=Budget(steps=2))
    [child] = parent.run(site.journal, "parent", "Delegate").children
    page.goto(f"{site.url}#/runs/parent")
    expect(page.locator("a.child")).to_have_text("Check the order")
    page.keyboard.press("c")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(child)

    button(page, "Raise the budget…").click()
    page.get_by_label("Steps", exact=True).fill("50")
    button(page, "Set the budget").click()
    expect(page.locator(".toast")).to_have_text("The budget of parent was changed.")

    assert parent.run(site.journal, "parent").reason == "approval"
    page.keyboard.press("p")
    expect(page.get_by_role("link", name="Open the child run")).to_have_attribute(
        "href", f"#/runs/{child}"
    )
    expect(button(page, "Resume")).to_have_count(0)


def test_a_message_that_is_sent_again_after_a_lost_reply_counts_once(page, site):
    ask_approval(site.journal, "twice")
    page.goto(f"{site.url}#/runs/twice")

    def lose_reply(route):
        route.fetch()
        route.abort()

    page.route("**/say", lose_reply, times=1)
    button(page, "Message…").click()
    page.locator("textarea").fill("Hurry")
    button(page, "Send").click()
    expect(page.get_by_role("dialog")).to_contain_text("cannot be reached")
    button(page, "Send").click()

    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator(".pending b")).to_have_text([re.compile("sent a message")])


def test_repeated_pauses_leave_one_card(page, site):
    finished_run(site.journal, "source", "A1")
    site.journal.fork("source", 5, id="held")
    page.goto(f"{site.url}#/runs/held")
    head = page.locator(".run-head")

    for _ in range(2):
        expect(button(head, "Resume")).to_be_visible()
        expect(button(head, "Pause")).to_have_count(0)
        button(head, "Resume").click()
        expect(page.locator(".ask.resolved")).to_contain_text("resumed the run")
        with suppress(Paused), site.journal.open_run("held", "The goal of source") as run:
            site.journal.pause("held")
            look_up(run, "A1", "A2")
        expect(page.locator(".ask:not(.resolved)")).to_have_count(1)

    expect(page.locator(".ask")).to_have_count(1)


def test_waiting_runs_say_what_they_wait_for(page, site, model):
    journal = site.journal

    @program(name="waits")
    def waits(run):
        colour = run.ask("colour", "Which colour?")
        run.note("colour", colour)
        run.sleep("drying", timedelta(days=3))

    @program(name="listens")
    def listens(run):
        run.wait_for("paid")

    model(say("How can I help?"))
    Agent(MODEL, chat=True).run(journal, "chat", "Hello")
    waits.run(journal, "painter")
    listens.run(journal, "listener")
    go_silent(journal, "quiet")
    page.goto(f"{site.url}#/?search=painter")
    expect(page.get_by_label("Needs a person")).to_contain_text("Which colour?")
    page.goto(f"{site.url}#/runs/listener")
    expect(page.locator(".run-head")).to_contain_text("It waits for the event paid")
    expect(page.locator(".facts")).to_contain_text("event (paid)")
    page.goto(f"{site.url}#/inbox")
    expect(page.get_by_label("Waiting chats")).to_contain_text("How can I help?")
    expect(page.get_by_label("Needs a worker")).to_contain_text("went silent")

    button(page.get_by_label("(painter)"), "Answer…").click()
    page.get_by_label("Your answer").fill("blue")
    button(page, "Send").click()
    expect(page.get_by_label("(painter)")).to_contain_text("sent the event colour")

    assert waits.run(journal, "painter").notes[-1].data == "blue"
    page.goto(f"{site.url}#/runs/painter")
    expect(page.locator(".run-head")).to_contain_text(re.compile("sleeping.*Sleeps until"))
    expect(page.locator(".ask")).to_have_count(0)
    page.goto(f"{site.url}#/runs/quiet")
    expect(page.locator(".run-head")).to_contain_text("needs a worker")
    expect(page.locator("main")).not_to_contain_text("running")


def test_every_open_card_can_be_answered_after_an_older_item_arrives(page, journal):
    def ask(run_id, second):
        question = QuestionAsked(kind="approval", call="pay", tool="refund", args={})
        plant(journal, run_id, started(), *[Heartbeat()] * second, question)

    for number in range(25):
        ask(f"r{number:02}", 1)
    with serving(journal) as site:
        page.goto(f"{site.url}#/inbox")
        expect(page.locator(".ask")).to_have_count(25)

        ask("older", 0)

        expect(page.locator(".ask")).to_have_count(26)
        button(page.get_by_label("(r24)"), "Approve").click()
        expect(page.locator(".ask.resolved")).to_have_text([re.compile("r24.*You approved it")])
