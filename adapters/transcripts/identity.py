"""Which run a transcript belongs to, and how much of it the journal already has.

A run's id is the digest of the records that it began with. So the run of a file that has grown is
found by looking up the digest of each prefix of the file. Records are imported in segments, and an
`import.source` note before each segment says how far into the file it goes.
"""

import json
from array import array
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from hashlib import sha256
from itertools import chain, count
from typing import Any, Literal

import msgspec

from agent_journal.adapters.transcripts.completeness import CompletenessCheck, UnreadPart
from agent_journal.adapters.transcripts.detect import DetectedTranscript
from agent_journal.adapters.transcripts.files import JsonFile, JsonValue
from agent_journal.adapters.transcripts.formats.fields import is_too_deep, parse_time
from agent_journal.adapters.transcripts.formats.parser import Parser, RunFacts
from agent_journal.adapters.transcripts.items import Item, MessageItem, ReplyItem, SubagentItem
from agent_journal.replay.formats import text_of
from agent_journal.replay.run import Run, damaged
from agent_journal.schemas.base import UNSTAMPED, Model, Record
from agent_journal.schemas.events import (
    Event,
    Heartbeat,
    Note,
    Parent,
    RunClaimed,
    RunFinished,
    RunReleased,
    RunStarted,
    SignalApplied,
)
from agent_journal.schemas.values import escape_surrogates, packed
from agent_journal.schemas.vocabulary import CHILD_STARTED, IMPORT_SOURCE, IMPORT_SUBAGENT
from agent_journal.store.store import Store

# A record must fit in one event, beside that event's other fields.
RECORD_BYTES_MAX = 60 * 2**20
GOAL_CHARS_MAX = 20_000

_DIGEST_BYTES = 8
_ESCAPE_BYTES_MAX = len(r"\u0000")
_MESSAGE_PACK = msgspec.msgpack.Encoder(order="sorted")
_NOT_FROM_THE_FILE = (RunClaimed, RunReleased, RunFinished, Heartbeat, SignalApplied)


def canonical(value: Any) -> bytes:
    """The same bytes for a JSON value, whatever its spacing, escapes and order of keys.

    Run ids are digests of these bytes, so they must never change.
    """
    try:
        return _MESSAGE_PACK.encode(value)
    except (OverflowError, UnicodeError):  # a number beyond 64 bits, or half a surrogate pair
        return json.dumps(value, sort_keys=True).encode()


class PrefixDigests:
    """A digest of every prefix of a transcript's records."""

    def __init__(self, file: JsonFile, format: str, labels: dict[str, str]) -> None:
        self._file = file
        self._hash = sha256(canonical([format, labels]))
        self._digests = bytearray(self._hash.digest()[:_DIGEST_BYTES])
        self.records = 0

    def add(self, record: JsonValue) -> None:
        self._hash.update(_checked_bytes(self._file, record))
        self._digests += self._hash.digest()[:_DIGEST_BYTES]
        self.records += 1

    def of_first(self, records: int) -> str:
        """The digest of the first `records` records; empty if there are not that many."""
        return self._digests[records * _DIGEST_BYTES : (records + 1) * _DIGEST_BYTES].hex()


def _checked_bytes(file: JsonFile, value: JsonValue) -> bytes:
    """The canonical bytes of a value. Raises `Unreadable` if it would not fit in an event."""
    if is_too_deep(value.data):
        raise file.too_deep(value.line)
    data = canonical(value.data)
    may_be_large = len(data) * _ESCAPE_BYTES_MAX > RECORD_BYTES_MAX
    if may_be_large and len(packed(value.data)) > RECORD_BYTES_MAX:
        limit = f"{RECORD_BYTES_MAX // 2**20} MiB"
        raise file.error(value.line, f"one record is over {limit}: shorten it")
    return data


@dataclass(slots=True)
class TranscriptScan:
    """What the first pass over a transcript found. It is needed before any event is written."""

    format: str
    facts: RunFacts
    has_header: bool
    goal: str = ""
    run_id: str = ""
    records: int = 0
    digest: str = ""
    began: datetime = UNSTAMPED
    ended: datetime = UNSTAMPED
    first_reply: str | None = None
    """Its key and time. Files that share it probably share their history."""
    copied_goal: str = ""
    subagents: list[SubagentItem] = field(default_factory=list)
    unread: UnreadPart | None = None

    def add(self, item: Item, parser: Parser) -> None:
        match item:
            case MessageItem(source="user") if parser.is_copy and not self.copied_goal:
                self.copied_goal = escape_surrogates(parser.goal_in(item)[:GOAL_CHARS_MAX])
            case _ if parser.is_copy:
                pass
            case MessageItem(source="user") if not self.goal:
                self.goal = escape_surrogates(parser.goal_in(item)[:GOAL_CHARS_MAX])
            case ReplyItem():
                self.first_reply = self.first_reply or f"{item.key} {self.ended}"
                self.facts.label(model=item.model)
            case SubagentItem():
                self.subagents.append(item)


def scan_transcript(
    file: JsonFile, transcript: DetectedTranscript
) -> tuple[TranscriptScan, PrefixDigests]:
    """The first pass: check every record, and work out the run's id. Raises `Unreadable`."""
    parser = transcript.parser()
    # Two trials can have the very same records, so the header's labels are part of the digest.
    digests = PrefixDigests(file, parser.name, parser.facts.labels)
    header_bytes = _checked_bytes(file, JsonValue(parser.kept_header(), transcript.line, 0))
    scan = TranscriptScan(parser.name, parser.facts, bool(parser.header), parser.facts.goal or "")
    opening = list(parser.begin())
    for item in opening:
        scan.add(item, parser)
    check = CompletenessCheck(parser)
    for record in transcript.records:
        digests.add(record)
        if isinstance(record.data, dict):
            scan.ended = parse_time(parser.timestamp(record.data)) or scan.ended
            if scan.began == UNSTAMPED:
                scan.began = scan.ended
            items = list(parser.read(record.data))
            check.add(record.data, items, record.line, digests.records)
            for item in items:
                scan.add(item, parser)
    scan.unread = check.unread(transcript.line)
    if not scan.unread and (part := check.unread_in_header(transcript.line)):
        file.warn(part.line, f"{part}, and are not counted")
    scan.facts.result = None  # it can be long, and the second pass reads it again
    scan.records = digests.records
    scan.digest = digests.of_first(digests.records)
    scan.run_id = f"{parser.name}-{scan.digest}"
    if scan.has_header:
        prompt = [text_of(item.content) for item in opening if isinstance(item, MessageItem)]
        scan.run_id += f"-{sha256(header_bytes + canonical(prompt)).hexdigest()[:6]}"
    return scan, digests


class LogOnlyRun(Run):
    """A run that builds no state, so that its memory does not grow with its length."""

    def feed(self, record: Record, content: Model | None = None) -> Event | None:
        return self.log.feed(record, content)


@dataclass(slots=True)
class ImportedRun:
    """What an import needs to know of a run in the journal. A new run starts as an empty one."""

    run: LogOnlyRun
    parent: Parent | None = None
    segments: list[dict[str, Any]] = field(default_factory=list)
    """The data of its `import.source` notes."""
    seqs: "array[int]" = field(default_factory=lambda: array("q"))
    """The seq of each event that came from the file."""
    types: list[str] = field(default_factory=list)
    """The type of each of those events."""
    children: set[str] = field(default_factory=set)
    subagent_seqs: dict[str, int] = field(default_factory=dict)
    """Where each sub-agent was started, by its name."""

    def add(self, event: Event) -> None:
        match event:
            case RunStarted():
                self.parent = event.parent
            case Note() if event.name == IMPORT_SOURCE:
                self.segments.append(event.data)
            case Note() if event.name == CHILD_STARTED:
                self.children.add(event.data)
            case _ if not isinstance(event, _NOT_FROM_THE_FILE):
                self.seqs.append(event.seq)
                self.types.append(event.type)
                if isinstance(event, Note) and event.name == IMPORT_SUBAGENT:
                    self.add_subagent(event, event.seq)

    def add_subagent(self, note: Note, seq: int) -> None:
        for name in note.data:
            self.subagent_seqs.setdefault(name, note.about[0] if note.about else seq)

    def is_prefix_of(self, digests: PrefixDigests) -> bool:
        """Whether that transcript begins with all the records of this run."""
        last = self.segments[-1:]
        return all(digests.of_first(each["records"]) == each["digest"] for each in last)


@dataclass(slots=True)
class ImportPlan:
    """The run that a transcript goes into. docs/import.md explains the statuses."""

    run_id: str
    status: Literal["imported", "continued", "resumed", "unchanged", "deleted"]
    existing: ImportedRun | None = None
    earlier: ImportedRun | None = None
    """The finished run that holds the records before this one's."""

    @property
    def has_work(self) -> bool:
        return self.status not in ("unchanged", "deleted")


class ImportedRuns:
    """The runs that the journal had when the command began, and those imported since."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ids = [entry.run_id for entry in store.catalog.entries()]
        self._ids_by_digest: dict[str, list[str]] = defaultdict(list)
        self._sessions_by_format: dict[str, dict[str, RunStarted]] = {}
        for run_id in self._ids:
            self._index(run_id)

    def add(self, run_id: str, started: RunStarted) -> None:
        self._ids.append(run_id)
        self._index(run_id)
        sessions = self._sessions_by_format.get(started.labels["format"])
        if sessions is not None:
            _keep_latest(sessions, started.model_copy(update={"run_id": run_id}))

    def read(self, run_id: str) -> ImportedRun:
        imported = ImportedRun(LogOnlyRun(run_id, self._store.decoder))
        for event in filter(None, map(imported.run.feed, self._store.records(run_id))):
            imported.add(event)
        if imported.run.log.damage:
            raise damaged(imported.run)
        return imported

    def plan(
        self,
        scan: TranscriptScan,
        digests: PrefixDigests | None,
        other_paths: Container[str],
        restore_deleted: bool,
    ) -> ImportPlan:
        """Decide which run a transcript goes into.

        It can continue an earlier run only if `digests` is given, and only if that run did not
        come from one of `other_paths`.
        """
        catalog = self._store.catalog
        run_id = scan.run_id
        copies = 1
        while (entry := catalog.entry(run_id)) and entry.state == "deleted":
            copies += 1
            next_id = f"{scan.run_id}-{copies}"
            if not restore_deleted and catalog.entry(next_id) is None:
                return ImportPlan(run_id, "deleted")
            run_id = next_id
        if entry is not None:
            return self._plan_again(run_id, scan, digests, is_finished=entry.state != "created")
        plan = digests and self._plan_grown(run_id, scan, digests, other_paths)
        return plan or ImportPlan(run_id, "imported")

    def plan_replacement(self, scan: TranscriptScan, plan: ImportPlan) -> ImportPlan:
        """A plan for another run, in place of an unfinished one that cannot be resumed."""
        ids = chain([scan.run_id], (f"{scan.run_id}-{number}" for number in count(2)))
        states = ((each, self._store.catalog.state(each)) for each in ids if each != plan.run_id)
        run_id, state = next(each for each in states if each[1] != "deleted")
        if state is not None:  # an import was killed while it replaced the run
            return replace(
                self._plan_again(run_id, scan, None, state != "created"), earlier=plan.earlier
            )
        return ImportPlan(run_id, "continued", earlier=plan.earlier)

    def ids_of_format(self, format: str) -> list[str]:
        return [run_id for run_id in self._ids if run_id.startswith(f"{format}-")]

    def run_of_session(self, format: str, session: str) -> str | None:
        """The latest run that holds a part of this session."""
        if format not in self._sessions_by_format:
            found: dict[str, RunStarted] = {}
            for run_id in self.ids_of_format(format):
                run = LogOnlyRun(run_id, self._store.decoder)
                first = next(filter(None, map(run.feed, self._store.records(run_id))), None)
                if isinstance(first, RunStarted):
                    _keep_latest(found, first)
            self._sessions_by_format[format] = found
        started = self._sessions_by_format[format].get(session)
        return started.run_id if started else None

    def _plan_grown(
        self, run_id: str, scan: TranscriptScan, digests: PrefixDigests, other_paths: Container[str]
    ) -> ImportPlan | None:
        for existing in self._runs_of_prefixes(digests):
            is_finished = existing.run.log.finished
            if existing.segments and existing.segments[-1]["path"] in other_paths:
                continue
            if not scan.has_header and any(s["digest"] == scan.digest for s in existing.segments):
                return self._plan_again(existing.run.id, scan, digests, is_finished)
            if existing.is_prefix_of(digests):
                if is_finished:
                    return ImportPlan(run_id, "continued", earlier=existing)
                if not scan.has_header:  # the header that the open run began with is gone
                    return self._plan_resume(existing, digests)
        return None

    def _plan_again(
        self, run_id: str, scan: TranscriptScan, digests: PrefixDigests | None, is_finished: bool
    ) -> ImportPlan:
        if is_finished:
            return ImportPlan(run_id, "unchanged")
        existing = self.read(run_id)
        has_more = bool(existing.segments) and existing.segments[-1]["records"] > scan.records
        if existing.run.log.finished or has_more:
            return ImportPlan(run_id, "unchanged")
        return self._plan_resume(existing, digests)

    def _plan_resume(self, existing: ImportedRun, digests: PrefixDigests | None) -> ImportPlan:
        plan = ImportPlan(existing.run.id, "resumed", existing)
        if digests and existing.parent and existing.parent.relation == "continues":
            earlier = self.read(existing.parent.run_id)
            if earlier.segments and earlier.is_prefix_of(digests):
                plan.earlier = earlier
        return plan

    def _runs_of_prefixes(self, digests: PrefixDigests) -> Iterator[ImportedRun]:
        """The runs that began with a part of this transcript, the longest first."""
        for records in range(digests.records - 1, 0, -1):
            for run_id in self._ids_by_digest.get(digests.of_first(records), ()):
                existing = self.read(run_id)
                if existing.run.exists:
                    yield existing

    def _index(self, run_id: str) -> None:
        for part in run_id.split("-"):
            if len(part) == 2 * _DIGEST_BYTES:
                self._ids_by_digest[part].append(run_id)


def _keep_latest(sessions: dict[str, RunStarted], started: RunStarted) -> None:
    session = started.labels.get("session")
    if session and "subagent" not in started.labels:
        kept = sessions.get(session)
        if kept is None or kept.time <= started.time:
            sessions[session] = started.model_copy(update={"goal": ""})
