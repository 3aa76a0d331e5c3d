"""A run's summary: its state without the history, so that its size does not grow with the run.

A summary is an ordinary `Run`, and takes further records like any other. Its closed calls, notes
and conversation are dropped. Reading one of them raises `HistoryNeeded`, and the reader then folds
the whole run. So a summary gives the same answer as the whole run or no answer, never another.

A field that this module does not name is kept whole.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Container, Iterator, MutableMapping
from copy import copy
from hashlib import blake2b
from typing import Any, NoReturn

from agent_journal.replay.calls import Call
from agent_journal.replay.conversation import Exchange
from agent_journal.replay.run import Run
from agent_journal.replay.waits import Waits

# A rough size in memory, which caches count against their limit.
SUMMARY_BYTES = 50_000


class HistoryNeeded(Exception):
    """A summary was asked for something that it has dropped."""

    def __init__(self, run_id: str) -> None:
        super().__init__(f"The summary of run {run_id} lacks its history.")
        self.run_id = run_id


def summary_of(run: Run) -> Run:
    """The run without its history. The two share objects, so feed only one of them afterwards."""
    summary = copy(run)
    summary.log = copy(run.log)
    summary.state = copy(run.state)
    summary.state.conversation = copy(run.state.conversation)
    drop_history(summary)
    return summary


def drop_history(run: Run) -> None:
    """Turn the run into its summary, in place. Collections that a copy shares are not changed."""
    state = run.state
    if isinstance(state.last_exchange, Exchange) and _is_settled(state.last_exchange):
        exchange: Any = DroppedExchange(run.id)
        state.last_exchange = exchange
    calls = _current_calls(run)
    call_ids = {call.id for call in calls}
    seqs = {*state.open_questions, *(seq for call in calls for seq in _seqs_of(call))}

    run.size_bytes = SUMMARY_BYTES
    run.folds = {}
    run.intent_stamps_ms = _partial(run.id, run.intent_stamps_ms, seqs)
    run.log.answers = _partial(run.id, run.log.answers, seqs)
    state.calls_by_id = _partial(run.id, state.calls_by_id, call_ids)
    state.keyed_calls = _partial(run.id, state.keyed_calls, call_ids)
    state._attempts = _partial(run.id, state._attempts, seqs)
    state._key_requests = _partial(run.id, state._key_requests, seqs)
    state.waits = OpenWaits(run.id, state.waits)
    if not is_summary(run):
        dropped: Any = Dropped(run.id)
        state._calls = state._items = state.notes = state.named_turns = state.step_values = dropped
        items: Any = DroppedList(run.id, len(state.conversation.items))
        state.conversation.items = items


def is_summary(run: Run) -> bool:
    return isinstance(run.state.notes, Dropped)


def _is_settled(exchange: Exchange) -> bool:
    """Whether its calls succeeded with no question, so that nothing is likely to name them again.

    Most live runs are in this state between steps, and the turn is half of their summary.
    """
    return bool(exchange.calls) and all(
        call.status == "ok" and not (call.approval or call.requests) for call in exchange.calls
    )


def _current_calls(run: Run) -> list[Call]:
    """The calls that the next events and signals are likely to name."""
    state = run.state
    calls = [*state.open_calls.values(), *state.doubts]
    calls += state.last_exchange.calls if isinstance(state.last_exchange, Exchange) else ()
    answered = (getattr(each.signal, "asked_seq", 0) for each in run.log.unapplied.values())
    undone = [call.attempt.intent.compensates for call in calls if call.attempt]
    calls += [found[0] for seq in answered if (found := _kept(state._attempts).get(seq))]
    calls += filter(None, map(_kept(state.calls_by_id).get, undone))
    return calls


def _seqs_of(call: Call) -> list[int]:
    questions = filter(None, [call.approval, *call.requests])
    return [each.intent.seq for each in call.attempts] + [each.asked.seq for each in questions]


class PartialMap(MutableMapping[Any, Any]):
    """A dict that has dropped some items. It knows their keys, by a sorted array of digests."""

    def __init__(self, run_id: str, kept: dict[Any, Any], dropped: "array[int]") -> None:
        self.run_id = run_id
        self.kept = kept
        self.dropped = dropped

    def __getitem__(self, key: Any) -> Any:
        if key not in self.kept and _holds(self.dropped, _digest(key)):
            raise HistoryNeeded(self.run_id)
        return self.kept[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.kept[key] = value

    def __delitem__(self, key: Any) -> None:
        if _holds(self.dropped, _digest(key)):
            raise HistoryNeeded(self.run_id)
        del self.kept[key]

    def __iter__(self) -> Iterator[Any]:
        raise HistoryNeeded(self.run_id)

    def __len__(self) -> int:
        raise HistoryNeeded(self.run_id)


class Dropped:
    """Stands for a list or a dict that is not kept. It can be added to, but not read."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id

    def append(self, _item: object) -> None:
        pass

    def __setitem__(self, key: object, _value: object) -> None:
        if isinstance(key, slice):
            self._refuse()

    def _refuse(self, *_args: object) -> NoReturn:
        raise HistoryNeeded(self.run_id)

    __getitem__ = __contains__ = __iter__ = __len__ = _refuse
    get = keys = values = items = _refuse


class DroppedList(Dropped):
    """A dropped list that still knows its length."""

    def __init__(self, run_id: str, length: int) -> None:
        super().__init__(run_id)
        self._length = length

    def append(self, _item: object) -> None:
        self._length += 1

    def __len__(self) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._length


class DroppedExchange(Dropped):
    """Stands for a last turn whose calls have all succeeded."""

    untouched_calls = ()
    turn = calls = property(Dropped._refuse)

    def __bool__(self) -> bool:
        return True


class OpenWaits(Waits):
    """A run's waits without those that have ended, which only its program asks for."""

    def __init__(self, run_id: str, waits: Waits) -> None:
        super().__init__(_early_events=waits._early_events)
        self.run_id = run_id
        for name, questions in waits._questions.items():
            if unanswered := [each for each in questions if each.answer is None]:
                self._questions[name] = unanswered

    def _refuse(self, *_args: object) -> NoReturn:
        raise HistoryNeeded(self.run_id)

    find = __bool__ = _refuse  # pyright: ignore[reportAssignmentType]


def _partial(run_id: str, items: Any, keys: Container[Any]) -> Any:
    """`items` with only these keys. The result takes the place of a plain dict."""
    digests = [_digest(key) for key in _kept(items) if key not in keys]
    if not digests:
        return items
    if isinstance(items, PartialMap):
        dropped = copy(items.dropped)
        for digest in digests:
            insort(dropped, digest)
    else:
        dropped = array("q", sorted(digests))
    return PartialMap(run_id, {k: v for k, v in _kept(items).items() if k in keys}, dropped)


def _kept(items: Any) -> dict[Any, Any]:
    return items.kept if isinstance(items, PartialMap) else items


def _digest(key: object) -> int:
    if isinstance(key, int):
        return key
    digest = blake2b(ascii(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


def _holds(digests: "array[int]", digest: int) -> bool:
    index = bisect_left(digests, digest)
    return index < len(digests) and digests[index] == digest
