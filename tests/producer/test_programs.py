"""A `@program` runs from its top each time, and waits without a process."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import pytest
from pydantic import BaseModel

from agent_journal.fleet.scripted import Reply, call, say, use
from agent_journal.producer import (
    Agent,
    AsyncOpenRun,
    Budget,
    OpenRun,
    Paused,
    ToolContext,
    program,
    tool,
)
from agent_journal.producer.journal import store_of
from agent_journal.replay.notifications import notices_of
from agent_journal.schemas import UsageError
from support import MODEL, wait_for
from support.fixtures import both_back_ends
from support.programs import assert_verifies, inbox, run_until_awake

DAY = timedelta(days=1)


class Customer(BaseModel):
    email: str
    since: date


def test_inputs_are_validated_stored_and_given_back_typed(journal):
    @program
    def greet(run: OpenRun, customer: Customer, times: int = 2):
        run.wait_for("go")
        return [customer.since.year] * times

    given = {"customer": Customer(email="a@example.com", since=date(2020, 1, 2))}
    greet.run(journal, "r", given, labels={"team": "a"}, budget=Budget(steps=3))
    journal.send("r", "go")
    state = greet.run(journal, "r")

    assert (state.outcome, state.result) == ("succeeded", [2020, 2020])
    assert (state.agent, state.labels, state.limits) == ("greet", {"team": "a"}, {"steps": 3})
    assert greet.run(journal, "r", given).seq == state.seq


def test_a_bad_or_changed_input_is_refused_before_anything_is_written(journal):
    @program
    def count(run, to: int):
        return to

    with pytest.raises(UsageError, match="to: Input should be a valid integer"):
        count.queue(journal, "r", {"to": "many"})
    assert journal.run_ids() == []

    count.queue(journal, "r", {"to": 1})
    with pytest.raises(UsageError, match="exists with another input"):
        count.run(journal, "r", {"to": 2})


@pytest.mark.parametrize(
    ("declare", "problem"),
    [
        (lambda: program("billing"), "as a keyword"),
        (lambda: program(name="p")(lambda: 1), "first parameter is the run"),
        (lambda: program(lambda run: 1), "not a valid program name"),
        (lambda: program(name="p", version=2)(lambda run: 1), "version must be text"),
        (lambda: program(name="p")(lambda run: (yield)), "must return, not yield"),
        (lambda: program(name="p", schedule="daily")(lambda run: 1), "is not a valid schedule"),
        (
            lambda: program(name="p", schedule="0 9 * * * Mars/Base")(lambda run: 1),
            "valid schedule",
        ),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(declare, problem):
    with pytest.raises(UsageError, match=problem):
        declare()


def test_a_sleeping_run_has_no_owner_and_needs_no_person(journal, ledger):
    @program
    def dunning(run):
        run.call("remind", ledger.add, {"line": "reminded"})
        run.sleep("grace", 3 * DAY)
        ledger.add("too early")

    first = dunning.run(journal, "r")
    again = dunning.run(journal, "r")

    assert (again.status, again.reason, again.owner) == ("paused", "sleep", None)
    assert abs(first.wakes_at - datetime.now(UTC) - 3 * DAY) < timedelta(minutes=5)
    assert again.wakes_at == first.wakes_at
    assert ledger.lines == ["reminded"]
    assert inbox(journal) == []
    assert notices_of(store_of(journal).load("r"), datetime.now(UTC)) == {}


@both_back_ends
def test_each_sleep_of_one_name_is_slept_and_a_step_keeps_its_value(journal):
    draws = []

    @program
    async def poll(run: AsyncOpenRun):
        draws.append(await run.step("draw", random.random))
        for _ in range(3):
            await run.sleep("again", 0.2)
        await run.sleep("past", datetime.now(UTC) - DAY)
        return draws[-1]

    state = run_until_awake(poll, journal)

    asked = [each.name for each in journal.events("r") if each.type == "QuestionAsked"]
    assert asked == ["again", "again", "again", "past"]
    assert set(draws) == {state.result}
    assert_verifies(journal)


@pytest.mark.parametrize("duration", [None, "3 days", True, float("nan"), float("inf")])
def test_what_is_no_duration_is_refused(journal, duration):
    with journal.open_run("r") as run, pytest.raises(UsageError, match="is not a valid duration"):
        run.sleep("nap", duration)


@both_back_ends
def test_events_are_kept_in_order_and_delivered_once_for_each_id(journal):
    @program
    def collect(run):
        return [run.wait_for("paid"), run.wait_for("paid"), run.wait_for("shipped")]

    collect.queue(journal, "r")
    assert journal.send("r", "shipped", {"by": "air"}, id="1")
    assert journal.send("r", "paid", 100, id="1")
    assert not journal.send("r", "paid", 999, id="1")
    assert collect.run(journal, "r").reason == "event"
    assert inbox(journal) == []

    journal.send("r", "paid", 200, id="2")
    assert collect.run(journal, "r").result == [100, 200, {"by": "air"}]
    assert not journal.send("r", "paid", 200, id="2")
    with pytest.raises(UsageError, match="has finished"):
        journal.send("r", "paid", 300)
    assert_verifies(journal)


def test_a_long_run_still_takes_each_event_once_and_in_order(journal):
    """A sender reads only the summary of a long run."""

    @program
    def total(run):
        return [run.wait_for("n") + run.step(f"zero-{n}", int) for n in range(60)]

    total.queue(journal, "r")
    for n in range(60):
        assert journal.send("r", "n", n, id=str(n))
        assert not journal.send("r", "n", -1, id=str(n // 2))
        if n % 10 == 9:
            total.run(journal, "r")

    assert journal.state("r").result == list(range(60))


def test_cancelling_arun_cancels_the_program_and_releases_its_run(journal):
    async def main():
        began = asyncio.Event()
        ended = asyncio.Event()

        @program
        async def forever(run):
            began.set()
            try:
                await asyncio.Future()
            finally:
                ended.set()

        task = asyncio.create_task(forever.arun(journal, "r"))
        await began.wait()
        task.cancel()
        await ended.wait()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())

    wait_for(lambda: journal.state("r").status == "queued")


def test_an_async_program_cannot_block_its_own_event_loop_on_another(journal):
    @program
    async def inner(run):
        return 1

    @program
    async def outer(run):
        inner.run(journal, "inner")

    assert "await inner.arun" in outer.run(journal, "r").detail


def test_an_event_that_precedes_the_expiry_in_the_log_wins(journal):
    @program
    def patient(run):
        return run.wait_for("paid", timeout=1)

    due = patient.run(journal, "r").wakes_at
    wait_for(lambda: datetime.now(UTC) > due)
    journal.send("r", "paid", "late, but first")

    assert patient.run(journal, "r").result == "late, but first"


def test_an_event_after_a_timeout_goes_to_the_next_wait(journal):
    @program
    def twice(run):
        return [run.wait_for("paid", timeout=0), run.wait_for("paid")]

    twice.run(journal, "r")
    journal.send("r", "paid", 1)

    assert twice.run(journal, "r").result == [None, 1]


def test_a_person_answers_a_question_with_an_event_or_a_message(journal):
    @program
    def interview(run):
        return [run.ask("limit", "What limit?"), run.ask("why", "Why?")]

    assert interview.run(journal, "r").reason == "input"
    [item] = inbox(journal)
    assert (item["kind"], item["name"], item["detail"]) == ("ask", "limit", "What limit?")
    journal.send("r", "limit", {"cents": 500})
    assert inbox(journal) == []
    interview.run(journal, "r")
    journal.say("r", "A good customer")
    state = interview.run(journal, "r")

    assert state.result == [{"cents": 500}, "A good customer"]
    assert state.messages == []


def test_an_exception_pauses_the_run_until_the_code_is_fixed(journal, ledger):
    prices = {}

    @program
    def bill(run):
        run.call("note", ledger.add, {"line": "noted"})
        return prices["tea"]

    state = bill.run(journal, "r")
    assert state.reason == "error"
    assert "at test_programs.py, line" in state.detail
    assert "KeyError: 'tea'" in state.detail

    prices["tea"] = 3
    assert bill.run(journal, "r").result == 3
    assert ledger.lines == ["noted"]


@pytest.mark.parametrize("rethrows", [False, True])
def test_catching_a_pause_neither_ends_the_run_nor_starts_a_step(journal, ledger, rethrows):
    @tool(approval=True)
    def cancel_order():
        ledger.add("cancelled")

    @program
    def careless(run):
        try:
            run.sleep("grace", DAY)
        except Exception as error:
            if rethrows:
                raise RuntimeError("wrapped") from error
            with pytest.raises(Paused):
                run.call("cancel", cancel_order)

    assert careless.run(journal, "r").reason == "sleep"
    assert (ledger.lines, inbox(journal)) == ([], [])


@pytest.mark.parametrize("how", ["asleep", "failed"])
def test_an_abort_undoes_the_effects_of_a_program(journal, ledger, how):
    @tool(compensate=lambda args: ledger.add("released"))
    def reserve():
        ledger.add("reserved")

    @program
    def order(run):
        run.call("reserve", reserve)
        run.sleep("wait", DAY if how == "asleep" else "no duration")

    order.run(journal, "r")
    journal.abort("r", undo=True)

    assert order.run(journal, "r").outcome == "aborted"
    assert ledger.lines == ["reserved", "released"]


def test_one_branch_continues_while_another_sleeps(journal, ledger):
    @program
    async def both(run):
        async def ship():
            await run.wait_for("packed")
            await run.call("ship", ledger.add, {"line": "shipped"})
            await run.call("mail", ledger.add, {"line": "mailed"})

        await asyncio.gather(run.sleep("survey", DAY), ship())

    both.run(journal, "r")
    journal.send("r", "packed")
    state = asyncio.run(both.arun(journal, "r"))

    assert (state.reason, ledger.lines) == ("sleep", ["shipped", "mailed"])


def test_all_the_calls_of_a_turn_ask_together_even_after_the_first_has_paused(journal, model):
    client = model(Reply([use("pay", to="a"), use("pay", to="b")])).client()

    @tool(approval=True)
    def pay(to: str):
        return to

    @program
    def payer(run):
        request = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Go"}]}
        reply = run.turn("plan", lambda: client.messages.create(**request))
        with ThreadPoolExecutor(1) as pool:
            calls = [pool.submit(run.call, each.id, pay, each.input) for each in reply.content]
        return [each.result() for each in calls]

    assert payer.run(journal, "r").reason == "approval"
    assert [item["args"] for item in inbox(journal)] == [{"to": "a"}, {"to": "b"}]


def test_a_wait_inside_a_tool_is_not_confused_with_the_programs_own(journal):
    @program
    def nested(run):
        inner = tool(name="inner", effect="read")(lambda: run.wait_for("n"))
        return [run.call("inner", inner), run.wait_for("n")]

    nested.run(journal, "r")
    journal.send("r", "n", 1)
    assert nested.run(journal, "r").reason == "event"
    journal.send("r", "n", 2)

    assert nested.run(journal, "r").result == [1, 2]


def test_a_fork_of_a_waiting_run_waits_for_its_own_event(journal):
    @program
    def waiter(run):
        return run.wait_for("go")

    waiter.run(journal, "r")
    journal.fork("r", id="copy")
    assert waiter.run(journal, "copy").reason == "event"
    journal.send("copy", "go", "for the copy")

    assert waiter.run(journal, "copy").result == "for the copy"
    assert waiter.run(journal, "r").reason == "event"


def test_an_agents_tool_waits_and_is_run_again_only_when_its_event_has_come(journal, model, ledger):
    @tool(effect="idempotent")
    async def await_payment(ctx: ToolContext):
        ledger.add(ctx.idempotency_key)
        await ctx.asleep("settle", 0)
        return await ctx.await_for("paid", timeout=DAY)

    model(call("await_payment"), say("Paid."))
    agent = Agent(MODEL, [await_payment])

    assert agent.run(journal, "r", "Collect").reason == "event"
    journal.send("r", "other")
    assert agent.run(journal, "r").reason == "event"
    journal.send("r", "paid", 500)
    state = agent.run(journal, "r")

    assert (state.outcome, state.calls[0].result) == ("succeeded", 500)
    assert ledger.lines == [ledger.lines[0]] * 2
    assert_verifies(journal)


def test_an_event_that_comes_while_another_call_runs_is_not_slept_through(journal, model):
    @tool(effect="read")
    def listen(ctx: ToolContext):
        return ctx.wait_for("go")

    def shout():
        journal.send("r", "go", "heard")

    model(Reply([use("listen"), use("shout")]), say("Done."))
    state = Agent(MODEL, [listen, shout], parallel_calls=1).run(journal, "r", "Go")

    assert (state.outcome, state.calls[0].result) == ("succeeded", "heard")


def test_a_tool_that_is_not_safe_to_repeat_cannot_sleep(journal, model):
    def charge(ctx: ToolContext):
        ctx.sleep("later", 60)

    model(call("charge"), say("Done."))
    [charged] = Agent(MODEL, [charge]).run(journal, "r", "Charge").calls

    assert charged.status == "error"
    assert 'effect="read" or "idempotent"' in charged.result
