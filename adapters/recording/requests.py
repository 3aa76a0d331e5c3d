"""A request to a model, taken apart into pieces that can be recognised when they are sent again."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent_journal.replay import formats
from agent_journal.replay.formats import Format, Message, format_named, text_of
from agent_journal.replay.formats.base import Piece
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.events import MessageAdded
from agent_journal.schemas.values import canonical

ANTHROPIC = formats.ANTHROPIC.name
OPENAI = formats.OPENAI_CHAT.name

_CREDENTIAL_KEYS = ("api_key", "authorization", "authorization_token")
_INSTRUCTING_ROLES = ("system", "developer")
# Claude Code opens its system prompt with a line that changes whenever the first message does.
_BILLING_LINE = "x-anthropic-billing-header:"

Key = tuple[Any, ...]


class BadRequest(UsageError):
    """The body is not a request to a model."""


@dataclass(frozen=True, slots=True)
class Part:
    """One block of input, or one reply with the results of its calls."""

    key: Key
    """What stays the same from request to request."""
    format: Format
    message: Message
    joined: bool = False
    """Whether it is a further block of the message before it."""
    results: list[Message] = field(default_factory=list)

    @property
    def is_reply(self) -> bool:
        return self.message["role"] == "assistant"

    @property
    def call_ids(self) -> Key:
        return self.key[1:] if self.key[0] == "calls" else ()

    @property
    def call_details(self) -> str:
        """Tells apart replies whose call ids are the same, as those of some local models are."""
        calls = self.format.calls(self.format.reply_content(self.message))
        return canonical([[call.tool, call.args] for call in calls])

    @property
    def is_instruction(self) -> bool:
        return self.message["role"] in _INSTRUCTING_ROLES


class RequestContext(NamedTuple):
    """What a request holds besides its messages."""

    format: str
    system: Any
    tools: Any
    params: dict[str, Any]


class AgentIdentity(NamedTuple):
    """What distinguishes one agent of a program from another."""

    instructions: str
    tools: frozenset[str]
    model: str


@dataclass(frozen=True, slots=True)
class Request:
    context: RequestContext
    identity: AgentIdentity
    parts: list[Part]
    continues: str | None = None
    """The id of the reply that it follows, if the server holds the history."""

    @property
    def last_reply(self) -> Key | None:
        return next((part.key for part in reversed(self.parts) if part.is_reply), None)

    @property
    def prompt(self) -> str:
        """The last thing said before the first reply: what the conversation is for."""
        said = ""
        for part in self.parts:
            if part.is_reply:
                break
            if not part.is_instruction:
                said = text_of(part.message.get("content")) or said
        return said


def read_body(data: bytes, format: str = ANTHROPIC) -> dict[str, Any]:
    """The JSON body of a request. Raises `BadRequest` if it is not a request in this format."""
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The request is not JSON ({error}).") from None
    try:
        format_named(format).split_request(body if isinstance(body, dict) else {})
    except ValueError as missing:
        raise BadRequest(f"The request needs {missing}.") from None
    return body


def request_of(format: str, body: dict[str, Any]) -> Request:
    try:
        return _request_of(format, body)
    except RecursionError:
        raise BadRequest("The request is nested too deeply to be recorded.") from None


def _request_of(format: str, body: dict[str, Any]) -> Request:
    sent = format_named(format).split_request(body)
    params = {key: _without_credentials(value) for key, value in sent.params.items()}
    context = RequestContext(format, sent.system, sent.tools, _without_credentials(params))
    # An empty reply stands for the one that the server holds.
    held = [] if sent.continues is None else [{"role": "assistant", "content": []}]
    parts = parts_of(format, [*held, *sent.messages])
    return Request(context, identity_of(context, parts), parts, sent.continues)


def parts_of(format_name: str, messages: list[Message]) -> list[Part]:
    format = format_named(format_name)
    return [
        Part(_key(format, piece), format, piece.message, piece.joined, piece.results)
        for piece in format.pieces(messages)
    ]


def part_of_reply(format_name: str, messages: list[Message]) -> Part:
    """The part for the messages of one reply and its results. An empty reply has no message."""
    parts = parts_of(format_name, messages)
    if parts and parts[0].is_reply:
        return parts[0]
    return Part(("reply", ""), format_named(format_name), {"role": "assistant", "content": []})


def part_of_messages(format_name: str, recorded: list[MessageAdded]) -> Part:
    """The part that these events hold: a message, or a reply from elsewhere and its results."""
    format = format_named(format_name)
    first, *others = ({"role": e.role, "content": e.content} | (e.envelope or {}) for e in recorded)
    if first["role"] == "assistant":
        return part_of_reply(format_name, [*format.piece_messages(first), *others])
    piece = Piece(first, recorded[0].joined)
    return Part(_key(format, piece), format, first, piece.joined)


def _key(format: Format, piece: Piece) -> Key:
    message = piece.message
    if message["role"] == "assistant":
        # Programs rewrite a reply's arguments and drop its thinking, but keep its calls' ids.
        calls = format.usable_calls(format.reply_content(message))
        ids = [str(call.id) for call in calls]
        return ("calls", *ids) if ids else ("reply", "".join(text_of(message).split()))
    match message.get("content"):
        case str() as text:
            gist = text
        case [{"type": str(), "text": str() as text} as block] if len(block) == 2:
            gist = text
        case [block] | block:
            gist = (canonical(block),)
    return ("said", message["role"], piece.joined, gist)


def identity_of(context: RequestContext, parts: list[Part]) -> AgentIdentity:
    opening = [part.message.get("content") for part in parts[:1] if part.is_instruction]
    blocks = context.system if isinstance(context.system, list) else [context.system, *opening]
    texts = [text for text in map(text_of, blocks) if not text.startswith(_BILLING_LINE)]
    format = format_named(context.format)
    tools = format.offered_tools(context.tools, [p.message for p in parts if p.is_instruction])
    if len(tools) == 1 and format.forces_tool(context.params):
        tools = []  # one forced tool only gives the reply a shape
    names = frozenset(_tool_name(format, tool) for tool in tools)
    return AgentIdentity("".join(texts), names, str(context.params.get("model")))


def _tool_name(format: Format, definition: Any) -> str:
    tool = format.read_tool(definition)
    return tool.name if tool else canonical(definition)


def _without_credentials(value: Any) -> Any:
    """A parameter without the credentials that it can carry, as `mcp_servers` does."""
    if isinstance(value, list):
        return [_without_credentials(item) for item in value]
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if key.lower() not in _CREDENTIAL_KEYS}
    return value
