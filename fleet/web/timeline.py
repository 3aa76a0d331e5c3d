"""The data for a run's timeline chart, downsampled to what a screen can show."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar, get_args

from agent_journal.replay.state import RunState, child_started_by
from agent_journal.schemas import events, vocabulary
from agent_journal.schemas.signals import Alarm
from agent_journal.schemas.values import finite

DRAWN_MAX = 300
# More items are kept than drawn, so that merging pairs of them is not visible.
KEPT_MAX = 4 * DRAWN_MAX
LABEL_CHARS_MAX = 120
_IMPORTED = "imported"

T = TypeVar("T")
Lane = Literal["owners", "model", "tools", "marks"]


class ChartSpan(NamedTuple):
    """A range of the run, such as one tool call. A mark is a span of zero length."""

    from_seq: int
    to_seq: int
    from_ms: float
    to_ms: float
    label: str
    kind: str


class ChartBar(NamedTuple):
    """Adjacent spans drawn as one bar, with the label and colour of the worst of them."""

    first: ChartSpan
    last: ChartSpan
    worst: ChartSpan
    spans: int
    duration_ms: float


class ChartSample(NamedTuple):
    seq: int
    ms: float
    context_tokens: int | None
    cost_usd: float | None


class Downsampled(Generic[T]):
    """A growing series kept in at most `KEPT_MAX` items, so that drawing costs the same at any
    length.

    When it is full, adjacent items are merged in pairs.
    """

    def __init__(self, merge: Callable[[list[T]], T]) -> None:
        self.items: list[T] = []
        self._merge = merge
        self._added = 0
        self._per_item = 1

    def add(self, item: T) -> None:
        if self._added == KEPT_MAX * self._per_item:
            self.items = [self._merge(self.items[at : at + 2]) for at in range(0, KEPT_MAX, 2)]
            self._per_item *= 2
        if self._added % self._per_item:
            item = self._merge([self.items.pop(), item])
        self.items.append(item)
        self._added += 1


class TimelineChart:
    """Builds the chart. Call `add` with each event and the state after that event."""

    def __init__(self) -> None:
        self._lanes = {name: Downsampled(_merged) for name in get_args(Lane)}
        self._last_sample: ChartSample | None = None
        self._peaks = Downsampled(_peak)
        self._jump_targets: dict[str, list[int]] = {"error": [], "effect": []}
        self._owner_span: ChartSpan | None = None
        self._seq = 0
        self._ms = 0.0
        self._drawn: dict[str, Any] = {}
        self._drawn_key: tuple[int, list[str]] | None = None

    def add(self, event: events.Event, state: RunState) -> None:
        if (
            isinstance(event, events.RunClaimed)
            and self._owner_span
            and self._owner_span.kind == "owner"
        ):
            self._change_owner(None, "")  # nothing is known of the old owner after its last event
        self._seq = event.seq
        self._ms = 1000 * event.time.timestamp()
        if event.seq == state.forked_at:
            self._mark("Forked here", "fork")
        match event:
            case events.ModelTurn():
                self._add_turn(event, state)
            case events.ToolIntent() if event.effect not in ("read", "local", "observed"):
                self._jump_targets["effect"].append(event.seq)
            case events.ToolResult():
                self._add_result(event, state)
            case events.RunStarted() | events.RunClaimed():
                self._change_owner(f"process {event.owner.pid} on {event.owner.host}", "owner")
                if isinstance(event, events.RunClaimed) and event.reason != "free":
                    self._mark("Taken over", "takeover")
            case events.RunReleased():
                self._change_owner(f"{state.status} ({event.reason})", state.status)
            case events.RunFinished():
                self._change_owner(None, "")
            case events.ContextStarted(reason="reset" | "compaction"):
                self._mark(f"Context {event.reason}", "reset")
            case events.QuestionAsked() if event.kind != "effect":
                self._mark(
                    f"{event.kind}: {event.name}" if event.name else f"Asked: {event.kind}",
                    "question",
                )
            case events.Note(name=vocabulary.IMPORT_SOURCE) if self._owner_span:
                self._owner_span = self._owner_span._replace(label=_IMPORTED)
            case events.Note() if child_started_by(event):
                self._mark("Child run", "child")

    def drawn(
        self, state: RunState, alarms: Sequence[tuple[Alarm, events.Event]]
    ) -> dict[str, Any]:
        """The lanes and curves as JSON. Each alarm is paired with the event that it refers to."""
        # Cached, because an open page asks every few seconds and would delay moves of the slider.
        key = (self._seq, [alarm.id for alarm, _ in alarms])
        if key != self._drawn_key:
            self._drawn = self._draw(state, alarms)
            self._drawn_key = key
        return self._drawn

    def neighbours(self, seq: int, alarm_seqs: list[int]) -> dict[str, dict[str, int | None]]:
        """The nearest error, alarm and effect on each side of `seq`. The search wraps around."""
        found = {}
        for kind, seqs in (self._jump_targets | {"alarm": sorted(alarm_seqs)}).items():
            before = bisect_left(seqs, seq)
            after = bisect_right(seqs, seq)
            found[kind] = {
                "previous": seqs[before - 1] if seqs else None,
                "next": seqs[after % len(seqs)] if seqs else None,
            }
        return found

    def _draw(
        self, state: RunState, alarms: Sequence[tuple[Alarm, events.Event]]
    ) -> dict[str, Any]:
        lanes = {name: list(bars.items) for name, bars in self._lanes.items()}
        if self._owner_span:
            lanes["owners"].append(
                _bar(self._owner_span._replace(to_seq=self._seq, to_ms=self._ms))
            )
        for call in state.open_calls.values():
            if call.attempt and call.status in ("running", "in_doubt"):
                intent = call.attempt.intent
                began_ms = 1000 * intent.time.timestamp()
                until_ms = began_ms if call.attempt.abandoned else self._ms
                ends = (intent.seq, self._seq, began_ms, until_ms)
                lanes["tools"].append(_bar(ChartSpan(*ends, f"{call.tool}, no result yet", "open")))
        for alarm, event in alarms:
            seq = event.seq
            ms = 1000 * event.time.timestamp()
            lanes["marks"].append(
                _bar(ChartSpan(seq, seq, ms, ms, f"Alarm: {alarm.kind}", "alarm"))
            )
        lanes["marks"].sort()
        peaks = map(_peak, _groups(self._peaks.items))
        samples = dict.fromkeys(filter(None, [*peaks, self._last_sample]))
        return {
            "lanes": {
                name: [_bar_json(_merged(g)) for g in _groups(bars)] for name, bars in lanes.items()
            },
            "samples": [sample._asdict() for sample in samples],
        }

    def _add_turn(self, turn: events.ModelTurn, state: RunState) -> None:
        kind = "ok" if turn.kept else "error"
        self._add_span("model", turn.seq - 1, turn.duration_ms, turn.model or "model", kind)
        if turn.thread is None and turn.kept:
            cost_usd = finite(state.totals.cost_usd)
            self._last_sample = ChartSample(turn.seq, self._ms, state.context_tokens, cost_usd)
            self._peaks.add(self._last_sample)

    def _add_result(self, result: events.ToolResult, state: RunState) -> None:
        call = state.calls_by_id.get(result.call or "")
        from_seq = result.seq - 1
        duration_ms = result.duration_ms
        # A result that a person gave, or that a fork replaced, says nothing of the call's time.
        if call and call.attempt and call.attempt.result is result:
            from_seq = call.attempt.intent.seq
            if duration_ms is None and not call.attempt.abandoned:
                duration_ms = self._ms - 1000 * call.attempt.intent.time.timestamp()
        kind = (
            "error" if result.status == "error" else "effect" if call and call.is_effect else "ok"
        )
        self._add_span(
            "tools", from_seq, duration_ms, call.tool if call else result.tool or "tool", kind
        )

    def _add_span(
        self, lane: Lane, from_seq: int, duration_ms: float | None, label: str, kind: str
    ) -> None:
        took_ms = duration_ms if duration_ms and 0 < duration_ms < math.inf else 0
        self._lanes[lane].add(
            _bar(ChartSpan(from_seq, self._seq, self._ms - took_ms, self._ms, label, kind))
        )
        if kind == "error":
            self._jump_targets["error"].append(self._seq)

    def _mark(self, label: str, kind: str) -> None:
        self._lanes["marks"].add(
            _bar(ChartSpan(self._seq, self._seq, self._ms, self._ms, label, kind))
        )

    def _change_owner(self, label: str | None, kind: str) -> None:
        if self._owner_span:
            self._lanes["owners"].add(
                _bar(self._owner_span._replace(to_seq=self._seq, to_ms=self._ms))
            )
        start = (self._seq, self._seq, self._ms, self._ms)
        self._owner_span = None if label is None else ChartSpan(*start, label, kind)


def _groups(items: list[T]) -> Iterator[list[T]]:
    size = max(1, math.ceil(len(items) / DRAWN_MAX))
    return (items[start : start + size] for start in range(0, len(items), size))


def _peak(samples: list[ChartSample]) -> ChartSample:
    return max(reversed(samples), key=lambda sample: sample.context_tokens or 0)


def _bar(span: ChartSpan) -> ChartBar:
    # A transcript with no times gets those of its import, which are no duration of the run.
    is_timed = (span.kind, span.label) != ("owner", _IMPORTED)
    return ChartBar(span, span, span, 1, max(0, span.to_ms - span.from_ms) if is_timed else 0)


def _merged(bars: list[ChartBar]) -> ChartBar:
    worst = next((bar for bar in bars if bar.worst.kind in ("error", "alarm")), bars[0])
    spans = sum(bar.spans for bar in bars)
    duration_ms = sum(bar.duration_ms for bar in bars)
    return ChartBar(bars[0].first, bars[-1].last, worst.worst, spans, duration_ms)


def _bar_json(bar: ChartBar) -> dict[str, Any]:
    first, last, worst, spans, duration_ms = bar
    return {
        "seq": worst.from_seq if worst.kind in ("owner", "paused", "queued") else worst.to_seq,
        "from_seq": first.from_seq,
        "to_seq": last.to_seq,
        "from_ms": first.from_ms,
        "to_ms": last.to_ms,
        "label": worst.label[:LABEL_CHARS_MAX],
        "kind": worst.kind,
        "count": spans,
        "duration_ms": duration_ms,
    }
