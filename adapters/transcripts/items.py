"""Items: the pieces of a transcript, in a form that is the same for every format.

A format's parser turns records into items, and `to_events.py` turns items into events.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from agent_journal.schemas.vocabulary import ResultStatus

Relation = Literal["child", "continues", "copy"]


@dataclass(slots=True)
class ContextItem:
    """The conversation starts again (`compaction`), or gets its prompt and tools (`changed`)."""

    reason: Literal["compaction", "changed"]
    system: Any = None
    tools: Any = None
    params: Any = None


@dataclass(slots=True)
class MessageItem:
    """A message that is neither a reply nor a result."""

    role: str
    content: Any
    source: Literal["user", "harness"] = "user"
    joined: bool = False
    envelope: dict[str, Any] | None = None
    thread: str | None = None


@dataclass(slots=True)
class CallItem:
    """A tool call. Its result refers to it by `key`, or by the provider's `id` if it has no key."""

    tool: str
    args: Any
    id: str | None = None
    key: str | None = None


@dataclass(slots=True)
class ReplyItem:
    """What the model wrote. Replies with one `key` are parts of one turn; its last usage counts."""

    content: Any
    calls: list[CallItem] = field(default_factory=list)
    key: str | None = None
    model: str | None = None
    usage: Any = None
    """As Anthropic or OpenAI report it."""
    cost_usd: float | None = None
    is_in_total: bool = False
    """Whether a `UsageItem` includes its cost, so that it needs no list price."""
    stop_reason: str | None = None
    envelope: dict[str, Any] | None = None
    thread: str | None = None
    is_turn: bool = True
    """False for calls that a program made without a model."""


@dataclass(slots=True)
class ResultItem:
    """A tool's result. With no `key`, it answers the latest turn's first open call."""

    key: str | None
    content: Any
    status: ResultStatus = "unknown"
    envelope: dict[str, Any] | None = None
    duration_ms: float | None = None
    thread: str | None = None


@dataclass(slots=True)
class UsageItem:
    """Usage that is not reported in a reply. It is added to the latest turn."""

    usage: Any
    cost_usd: float | None = None


@dataclass(slots=True)
class SubagentItem:
    """Another transcript was started here. It has one of `names`, the most reliable first."""

    names: list[str]
    key: str | None = None
    """The call that started it."""
    path: str | None = None
    relation: Relation = "child"
    thread: str | None = None


@dataclass(slots=True)
class NoteItem:
    """Anything else. It is stored as a note named `import.<name>`."""

    name: Literal["record", "header"]
    data: Any


Item = ContextItem | MessageItem | ReplyItem | ResultItem | UsageItem | SubagentItem | NoteItem


def status_of(failed: bool) -> ResultStatus:
    return "error" if failed else "ok"
