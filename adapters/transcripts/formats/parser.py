"""The base class of the formats' parsers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from agent_journal.adapters.transcripts.formats.fields import (
    JsonObject,
    as_name,
    at,
    number,
    without,
)
from agent_journal.adapters.transcripts.items import Item, MessageItem, Relation, UsageItem
from agent_journal.replay.formats import OPENAI_CHAT, Format, text_of
from agent_journal.schemas.vocabulary import Outcome

# A repeated reply or call is recognised among about this many recent ones.
REMEMBERED_MAX = 20_000

_ROLES = (None, "user", "assistant", "system", "developer", "tool", "function", "exit")
# Where the benchmarks that wrap these formats put a task's id and its score.
_TASK_AT = ("instance_id", "task_id", "info.instance_id", "extra.task_id", "extra.instance_id")
_SCORE_AT = (
    "reward",
    "score",
    "resolved",
    "reward_info.reward",
    "report.resolved",
    "test_result.report.resolved",
    "info.resolved",
    "info.score",
    "extra.reward",
    "extra.score",
    "final_metrics.extra.reward",
)


@dataclass(slots=True)
class RunFacts:
    """What a transcript says about its run as a whole."""

    agent: str
    version: str | None = None
    goal: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    """What other transcripts call this one."""
    parent: str | None = None
    """The session that this one came from."""
    relation: Relation = "child"
    score: float | None = None
    outcome: Outcome = "unknown"
    states_outcome: bool = False
    """Whether the transcript states `outcome`, so that the score does not decide it."""
    reason: str | None = None
    result: Any = None
    usage: UsageItem | None = None
    """Usage that is known only for the whole run."""

    def label(self, **values: Any) -> None:
        """Set each label that is not set yet, unless its value is empty."""
        for name, value in values.items():
            if name not in self.labels and (text := as_name(value)):
                self.labels[name] = text

    def mark_copy_of(self, session: str) -> None:
        """Note that the transcript begins with a copy of that session's history."""
        self.labels["copied_from"] = session
        if self.parent is None or self.relation == "copy":
            self.parent = session
            self.relation = "copy"


class Parser(ABC):
    """Turns the records of one transcript into items.

    A transcript is a list of records. If the list is inside an object, the rest of that object is
    the `header`. A parser does no I/O, and accepts any JSON without raising. The items of a record
    must not depend on later records, because a file can grow.
    """

    name: ClassVar[str]
    replay_format: ClassVar[Format] = OPENAI_CHAT
    """The format of the run's messages."""
    flags_errors: bool = True
    polling_tools: ClassVar[frozenset[str]] = frozenset()
    """Tools that are called again and again by design."""
    speaker_key: ClassVar[str] = "role"
    speakers: ClassVar[tuple[str | None, ...]] = _ROLES
    """What a record may have at `speaker_key`."""
    repeated_in_header: ClassVar[tuple[str, ...]] = ()
    is_generic: ClassVar[bool] = False
    """Whether it is a plain list of messages, which many tools write in their own variants."""
    has_unmarked_copies: ClassVar[bool] = False
    """Whether a file can repeat another file's records without saying so. See `copies.py`."""
    unchecked_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, header: JsonObject, sample: list[JsonObject]) -> None:
        self.header = header
        self.is_copy = False
        """Whether the file marks the record that was read last as copied from another session."""
        self.facts = RunFacts(agent=self.name)
        tasks = map(as_name, _found_at(_TASK_AT, header))
        scores = map(number, _found_at(_SCORE_AT, header))
        self.facts.label(task=next(filter(None, tasks), None), trial=header.get("trial"))
        self.facts.score = next((score for score in scores if score is not None), None)

    @staticmethod
    @abstractmethod
    def recognises(header: JsonObject, sample: list[JsonObject]) -> bool:
        """Whether a transcript that begins with these records is of this format."""

    def kept_header(self) -> JsonObject:
        """The header, without the keys that only repeat the records."""
        return without(self.header, self.repeated_in_header) or {}

    def begin(self) -> Iterable[Item]:
        """What the header puts before the first record."""
        return ()

    @abstractmethod
    def read(self, record: JsonObject) -> Iterable[Item]: ...

    def checked_part(self, record: JsonObject) -> Any:
        """The part of a record whose calls, results and usage must be understood."""
        return without(record, self.unchecked_keys)

    def timestamp(self, record: JsonObject) -> Any:
        """When the record was written, as the file has it."""
        return record.get("timestamp")

    def goal_in(self, message: MessageItem) -> str:
        """The part of a user's message that states the task."""
        return text_of(message.content)


def _found_at(paths: Iterable[str], header: JsonObject) -> list[Any]:
    return [at(header, *path.split(".")) for path in paths if path.partition(".")[0] in header]
