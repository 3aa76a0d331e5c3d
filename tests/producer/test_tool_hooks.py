"""A tool's `approval`, `business_key`, `reconcile` and `compensate`."""

import functools
import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from agent_journal.producer import Agent, Paused, tool
from agent_journal.schemas import UsageError
from support import MODEL


async def later(args):
    return "key"


def yields(args):
    yield "key"


class AsyncRule:
    async def __call__(self, args):
        return True

    def method(self, args):
        return True


@pytest.mark.parametrize(
    ("option", "hook", "problem"),
    [
        ("approval", "yes", "must be True, False or a function"),
        ("approval", later, "cannot be async"),
        ("approval", AsyncRule(), "cannot be async"),
        ("approval", lambda: True, r"but takes \(\)"),
        ("business_key", "order", "must be a function"),
        ("business_key", functools.partial(later), "cannot be async"),
        ("business_key", yields, "must return, not yield"),
        ("business_key", lambda order, cents: order, r"but takes \(order, cents\)"),
        ("reconcile", yields, "must return, not yield"),
        ("reconcile", lambda args, ctx, more: None, "must be a function of"),
        ("reconcile", AsyncRule.method, "is a method with no object"),
        ("compensate", True, "must be a function"),
        ("compensate", yields, "must return, not yield"),
        ("compensate", lambda args, *, reason: None, "must be a function of"),
        ("compensate", tool(name="undo")(lambda receipt: None), "undo, needs receipt"),
    ],
)
def test_a_hook_that_cannot_work_is_refused_when_it_is_declared(option, hook, problem):
    with pytest.raises(UsageError, match=problem):
        tool(name="pay", **{option: hook})(lambda order: None)


def attempt(journal, declared, **args):
    with suppress(Paused), journal.open_run("r") as run:
        run.call("c", declared, args)
    return journal.state("r")


@dataclass
class Basket:
    items: set


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        (lambda args: later(args), "cannot be async"),
        (lambda args: yields(args), "cannot be async or yield"),
        (lambda args: object(), "memory address"),
        (lambda args: f"refund:{args.get}", "memory address"),
        (lambda args: ("refund", {"a", "b"}), "a set is not a valid key"),
        (lambda args: Basket({"a", "b"}), "a set is not a valid key"),
        (lambda args: "", "'' is not a valid key"),
        (lambda args: False, "False is not a valid key"),
    ],
)
def test_a_key_that_identifies_nothing_pauses_before_the_tool_runs(journal, ledger, key, problem):
    pay = tool(name="pay", business_key=key)(lambda: ledger.add("paid"))

    with pytest.raises(Paused, match=problem), journal.open_run("r") as run:
        run.call("c", pay)

    assert ledger.lines == []


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (("A1", 5, None), "('A1', 5, None)"),
        (Decimal("1.50"), "1.50"),
        ("Crash in <Pool object at 0x7f01>", "Crash in <Pool object at 0x7f01>"),
        (None, None),
    ],
)
def test_a_key_is_the_text_of_a_plain_value(journal, value, text):
    pay = tool(name="pay", business_key=operator.itemgetter("of"))(lambda of: None)
    attempt(journal, pay, of=value)

    assert [e.business_key for e in journal.events("r") if e.type == "ToolIntent"] == [text]


def test_an_approval_rule_that_returns_a_coroutine_asks_and_says_why(journal):
    state = attempt(journal, tool(name="pay", approval=lambda args: later(args))(lambda: None))

    assert state.calls[0].status == "awaiting_approval"
    assert "cannot be async" in state.calls[0].approval.asked.detail


def test_a_hook_cannot_change_what_the_tool_gets(journal):
    class Order(BaseModel):
        cents: int

    def meddle(args):
        args["order"].cents = 0
        args["notes"]["to"].clear()

    @tool(approval=meddle, business_key=meddle)
    def pay(order: Order, notes):
        return [order.cents, notes]

    [call] = attempt(journal, pay, order={"cents": 5}, notes={"to": ["me"]}).calls

    assert call.result == [5, {"to": ["me"]}]


def undo(journal, declared, **args):
    with journal.open_run("r") as run:
        run.call("c", declared, args)
        run.release()
    return journal.abort("r", undo=True, agent=Agent(MODEL, [declared]))


@pytest.mark.parametrize(
    "hook", [lambda args, ctx: ctx.call_id, lambda *, ctx: ctx.call_id, lambda ctx: ctx.call_id]
)
def test_a_hook_s_ctx_is_the_context_in_any_position(journal, hook):
    state = undo(journal, tool(name="book", compensate=hook)(lambda: "booked"))

    assert state.calls[-1].result == "undo:c"


def test_an_undoing_method_gets_its_object_and_the_call_s_aliases_and_defaults(journal):
    class Hotel:
        name = "Ritz"

        @tool
        def cancel(self, room_id, nights, result):
            return [self.name, room_id, nights, result]

        @tool(compensate=cancel)
        def book(self, room_id: Annotated[int, Field(alias="roomId")], nights: int = 2):
            return "booked"

    assert undo(journal, Hotel().book, roomId=7).calls[-1].result == ["Ritz", 7, 2, "booked"]


def test_a_hook_does_not_use_up_an_iterable_argument(journal):
    @tool(approval=lambda args: sum(args["cents"]) > 99)
    def pay(cents: Iterable[int]):
        return sum(cents)

    with journal.open_run("r") as run:
        assert run.call("good", pay, {"cents": [1, 2]}) == 3
        with pytest.raises(UsageError, match="Invalid arguments"):
            run.call("bad", pay, {"cents": [1, "two"]})
