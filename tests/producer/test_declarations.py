"""The ways to declare a tool and its parameters: each works as in Python, or is refused."""

import contextlib
import functools
import threading
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, NotRequired, Optional, Unpack
from uuid import uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, validate_call
from typing_extensions import TypedDict

from agent_journal.fleet.scripted import call, say
from agent_journal.producer import Agent, ToolContext, ToolFailed, tool
from agent_journal.schemas import UsageError
from support import MODEL


@pytest.fixture
def run(journal):
    """`run(tool, **args)` makes one call in a run of its own."""

    def one_call(declared, /, **args):
        with journal.open_run(uuid4().hex) as opened:
            return opened.call("c", declared, args)

    return one_call


@pytest.fixture
def definition(journal, model):
    """`definition(tool)` is what the model is told about the tool."""
    api = model(say("Done."))

    def sent(declared):
        Agent(MODEL, [declared]).run(journal, goal="Go")
        [only] = api.requests[-1]["tools"]
        return only

    return sent


@pytest.fixture
def properties(definition):
    return lambda declared: definition(declared)["input_schema"]["properties"]


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def ship():
    yield "packing"


async def ship_async():
    yield "packing"


class Shipper:
    def __call__(self):
        yield "packing"


@pytest.mark.parametrize(
    "function",
    [ship, ship_async, functools.partial(ship), Shipper(), Shipper().__call__, staticmethod(ship)],
)
def test_a_function_that_yields_is_refused(function):
    with pytest.raises(UsageError, match="must return, not yield"):
        tool(name="ship")(function)


async def returns_a_generator():
    return ship()


async def forgets_to_await():
    return returns_a_generator()


@pytest.mark.parametrize(
    "function",
    [
        passing_on(ship),
        passing_on(ship_async),
        contextlib.contextmanager(ship),
        lambda: map(print, "ab"),
        returns_a_generator,
        forgets_to_await,
    ],
)
def test_work_that_is_returned_undone_is_never_recorded_as_done(journal, function):
    with journal.open_run("r") as opened, pytest.raises(ToolFailed, match="work was not done"):
        opened.call("c", tool(name="ship")(function))

    assert journal.state("r").calls[0].happened is None


def test_a_decorator_may_run_the_generator_that_it_wraps(run):
    assert run(functools.wraps(ship)(lambda: list(ship()))) == ["packing"]


def test_every_kind_of_parameter_is_given_by_name(run, properties):
    @tool
    def mix(first: int, ctx: ToolContext, /, second: int = 2, *rest: int, last: str, **more: float):
        return [first, ctx.call_id, second, rest, last, more]

    assert list(properties(mix)) == ["first", "second", "rest", "last"]
    assert run(mix, first="1", rest=["3"], last="z", pi="3.5") == [1, "c", 2, [3], "z", {"pi": 3.5}]
    with pytest.raises(UsageError, match="pi: Input should be a valid number"):
        run(mix, first=1, last="z", pi="pie")


def test_the_bare_args_of_a_wrapper_are_not_shown(run, properties):
    anything = tool(name="anything")(lambda *args, **kwargs: [args, kwargs])

    assert properties(anything) == {}
    assert run(anything, a=1) == [[], {"a": 1}]


def test_unpacked_keywords_are_parameters(run, definition):
    class Options(TypedDict):
        size: int
        colour: NotRequired[str]

    @tool
    def make(**options: Unpack[Options]):
        return options

    assert definition(make)["input_schema"]["required"] == ["size"]
    assert run(make, size="3") == {"size": 3}
    with pytest.raises(UsageError, match="weight: Extra inputs"):
        run(make, size=3, weight=1)


@pytest.mark.parametrize("decorate", [lambda function: function, passing_on, validate_call])
def test_a_field_gives_its_default_limits_description_and_alias(
    run, decorate, definition, properties
):
    @tool
    @decorate
    def find(
        order_id: Annotated[str, Field(alias="orderId")],
        limit: int = Field(5, gt=0, description="How many."),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        page: Annotated[int, Field(default_factory=lambda: 1)] = Field(le=9),
    ):
        """Find.

        Args:
            order_id: Which order.
        """
        return [order_id, limit, tags, page]

    assert definition(find)["input_schema"]["required"] == ["orderId"]
    assert properties(find)["orderId"] == {"type": "string", "description": "Which order."}
    assert properties(find)["limit"] == {
        "type": "integer",
        "default": 5,
        "exclusiveMinimum": 0,
        "description": "How many.",
    }
    assert run(find, orderId="A") == run(find, order_id="A") == ["A", 5, [], 1]
    with pytest.raises(UsageError, match="limit: Input should be greater than 0"):
        run(find, orderId="A", limit=0)


def test_a_parameter_may_have_any_name(run):
    @tool
    def odd(schema, _id, copy, model_config, mro, cls: str, self=1):
        return [schema, _id, copy, model_config, mro, cls, self]

    assert run(odd, schema=1, _id=2, copy=3, model_config=4, mro=5, cls="6") == [
        *(1, 2, 3, 4, 5, "6", 1)
    ]


def test_a_mutable_default_is_fresh_for_each_call(run):
    add = tool(name="add")(lambda items=[]: items.append(1) or items)

    assert run(add) == run(add) == [1]


def test_a_validator_sees_the_earlier_arguments_by_name(run):
    def after_start(end, info):
        return max(end, info.data["start"])

    def span(start: int, end: Annotated[int, AfterValidator(after_start)]):
        return end

    assert run(span, start=5, end=1) == 5


def test_whatever_a_validator_raises_goes_back_to_the_model(journal, model, ledger):
    @tool
    def pay(currency: Annotated[str, AfterValidator({"EUR": "EUR"}.__getitem__)]):
        ledger.add(currency)

    model(call("pay", currency="XXX"), call("pay", currency="EUR"), say("Paid."))
    state = Agent(MODEL, [pay]).run(journal, "r", "Pay")

    assert "a validator raised KeyError: 'XXX'" in state.calls[0].outcome.value
    assert (state.outcome, ledger.lines) == ("succeeded", ["EUR"])


def test_a_tool_that_changes_its_arguments_does_not_change_the_conversation(journal, model):
    api = model(call("drain", items=[1, 2]), say("Done."))
    state = Agent(MODEL, [tool(name="drain")(lambda items: items.clear())]).run(journal, "r", "Go")

    assert api.requests[1]["messages"][1]["content"][0]["input"] == {"items": [1, 2]}
    assert state.calls[0].args == {"items": [1, 2]}


def tool_with_local_types():
    class Size(Enum):
        SMALL = "small"

    @dataclass
    class Box:
        size: Size

    class Parcel(BaseModel):
        boxes: list[Box]

    @tool
    def post(parcels: list["Parcel"], size: "Size", later: "DefinedLater") -> "NotImported":  # noqa: F821
        return [parcels[0].boxes[0].size.name, size.name, later.x]

    return post


POST = tool_with_local_types()


class DefinedLater(BaseModel):
    x: int


def test_hints_may_be_text_that_names_local_or_later_types(run):
    args = {"parcels": [{"boxes": [{"size": "small"}]}], "size": "small", "later": {"x": 1}}

    assert run(POST, **args) == run(tool(name="copy")(POST), **args) == ["SMALL", "SMALL", 1]


@pytest.mark.parametrize("hint", ["Missing", threading.Thread, "not a type!"])
def test_a_hint_with_no_schema_is_refused_before_the_run_starts(journal, hint):
    def start(thing: hint):
        pass

    with pytest.raises(UsageError, match="start has a type hint with no JSON schema"):
        Agent(MODEL, [start]).run(journal, "r", "Go")


def test_each_context_parameter_is_hidden_and_filled(run, properties):
    @tool
    def who(
        a: Optional[ToolContext],  # noqa: UP045
        b: Annotated[ToolContext, "note"],
        c: "Annotated[ToolContext | None, 1]" = None,
        ctx=None,
    ):
        return [each.call_id for each in (a, b, c, ctx)]

    assert properties(who) == {}
    assert run(who) == ["c"] * 4


@dataclass
class Shop:
    name: str
    order: int = 0  # not the hint of the parameter below

    def __call__(self, order: "str"):
        return [self.name, order]

    @tool(approval=lambda args: args["cents"] > 100)
    def refund(self, cents: int):
        return [self.name, cents]

    @tool
    @classmethod
    def above(cls, cents: int):
        return [cls.__name__, cents]

    @classmethod
    @tool
    def below(cls, cents: int):
        return [cls.__name__, cents]

    @tool
    @staticmethod
    def static(cents: int):
        return ["static", cents]

    @tool
    def without_self(cents: int):
        return ["plain", cents]


def test_a_method_is_bound_to_the_object_that_it_is_taken_from(run, properties):
    north, south = Shop("north"), Shop("south")

    assert [run(shop.refund, cents="5") for shop in (north, south)] == [["north", 5], ["south", 5]]
    assert list(properties(north.refund)) == ["cents"]
    assert north.refund(7) == ["north", 7]
    assert north.refund.policy.approval({"cents": 500})
    assert run(north.above, cents=1) == run(Shop.above, cents=1) == ["Shop", 1]
    assert run(north.below, cents=1) == ["Shop", 1]
    assert run(north.static, cents=1) == ["static", 1]
    assert run(north.without_self, cents=1) == ["plain", 1]
    assert run(tool(name="shop")(north), order="A1") == run(north.__call__, order="A1")


@pytest.mark.parametrize("method", [Shop.refund, Shop.__call__])
def test_a_method_without_its_object_is_refused(method):
    with pytest.raises(UsageError, match="take it from an object"):
        Agent(MODEL, [method])


def test_a_partial_keeps_its_function_s_description_and_its_own_objects(
    run, definition, properties
):
    def save(lines: "list[str]", lock: threading.Lock, text: "str"):
        """Save a line."""
        with lock:
            lines.append(text)

    lines = []
    declared = tool(functools.partial(save, lines=lines, lock=threading.Lock()))
    run(declared, text="one")

    assert (declared.name, definition(declared)["description"]) == (
        "save",
        "Save a line.",
    )
    assert list(properties(declared)) == ["lines", "text"]
    assert lines == ["one"]


def test_declaring_a_tool_again_keeps_its_other_options(run, monkeypatch, definition):
    def pay(cents, ctx: ToolContext):
        secrets.append(dict(ctx.secrets))

    secrets = []
    monkeypatch.setenv("KEY", "the value")
    first = tool(name="charge", approval=True, secrets=["KEY"])(pay)
    second = tool(timeout=5)(first)

    assert (second.policy.approval, second.policy.timeout) == (True, 5)
    run(tool(approval=False)(second), cents=5)
    assert secrets == [{"KEY": "the value"}]
    assert definition(second) == definition(tool(first)) == definition(first)


@pytest.mark.parametrize("wrap", [passing_on, functools.partial])
def test_a_wrapper_that_would_skip_a_tool_s_rules_is_refused(wrap):
    with pytest.raises(UsageError, match="put @tool above"):
        Agent(MODEL, [wrap(tool(name="pay", approval=True)(lambda: None))])


@pytest.mark.parametrize(
    ("declare", "remedy"),
    [
        (lambda: tool("refund"), r"@tool\(name='refund'\)"),
        (lambda: tool(42), "must be a function"),
        (lambda: tool(aproval=True), "no option aproval"),
        (lambda: tool(name=5)(len), "not a valid tool name"),
        (lambda: tool(timeout="5")(len), "timeout must be a number"),
        (lambda: tool(polls="no")(len), "polls must be True or False"),
        (lambda: tool(secrets=[5])(len), "secrets must be a list of names"),
    ],
)
def test_a_mistaken_option_is_refused(declare, remedy):
    with pytest.raises(UsageError, match=remedy):
        declare()
