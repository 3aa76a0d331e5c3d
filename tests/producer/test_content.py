"""Whatever is in a `Content`, the model can be sent the result."""

import base64
from decimal import Decimal

import pytest
from anthropic.types import TextBlock

from agent_journal.fleet.scripted import call, say
from agent_journal.producer import Agent, Content, tool
from support import MODEL

PNG = b"\x89PNG\r\n" * 20


def image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def text(words):
    return {"type": "text", "text": words}


def sent_for(blocks, journal, model):
    api = model(call("look"), say("Seen."))
    state = Agent(MODEL, [tool(name="look")(lambda: Content(blocks))]).run(journal, "r", "Go")
    assert (state.outcome, state.calls[0].happened) == ("succeeded", True)
    return api.requests[1]["messages"][-1]["content"][0]


@pytest.mark.parametrize(
    ("blocks", "sent"),
    [
        (
            [image(PNG), image(base64.b64encode(PNG)), image(base64.encodebytes(PNG))],
            [image(base64.b64encode(PNG).decode())] * 3,
        ),
        (text("alone"), [text("alone")]),
        ("just text", "just text"),
        (
            ("a", text(b"b"), text(""), text(Decimal("1.5")), text(7), text("\udcff")),
            [text("a"), text("b"), text("1.5"), text("7"), text("\\udcff")],
        ),
    ],
    ids=["bytes", "one block", "text", "not quite text"],
)
def test_blocks_are_sent_as_json(journal, model, blocks, sent):
    assert sent_for(blocks, journal, model)["content"] == sent


@pytest.mark.parametrize(
    ("blocks", "named"),
    [
        (None, "Content[0] is not a content block"),
        ([text("a"), {"text": "b"}], "Content[1] is not a content block"),
        ([{"type": "image", "data": "AA"}], 'needs a "source"'),
        ([text(b"\x80")], "Content[0].text is bytes that are not text"),
        ([image(object())], "source.data is of type object"),
    ],
)
def test_what_is_no_block_is_reported_to_the_model(journal, model, blocks, named):
    sent = sent_for(blocks, journal, model)

    assert sent["is_error"] and "look ran" in sent["content"] and named in sent["content"]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (["Look:", image(PNG)], [text("Look:"), image(base64.b64encode(PNG).decode())]),
        ([TextBlock(type="text", text="a")], [text("a") | {"citations": None}]),
        (Content(["a", "b"]), [text("a"), text("b")]),
    ],
    ids=["text and bytes", "the SDK's blocks", "Content"],
)
def test_goals_and_messages_take_the_same_forms_as_a_result(journal, model, given, sent):
    api = model(say("Yes?"), say("Seen."))
    agent = Agent(MODEL, chat=True)

    agent.run(journal, "r", given)
    journal.say("r", given)
    agent.run(journal, "r")

    goal, _, message = api.requests[1]["messages"]
    assert goal["content"] == message["content"] == sent
