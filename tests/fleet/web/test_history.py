"""What the scrubber shows at a seq is what a fold to that seq gives."""

import copy
import json
import random
from collections import Counter
from dataclasses import astuple

import pytest

from agent_journal.fleet.web import run_view
from agent_journal.fleet.web.excerpts import excerpt
from agent_journal.fleet.web.history import History
from agent_journal.fleet.web.params import SnapshotQuery
from agent_journal.fleet.web.state import CacheSettings, RunCache
from agent_journal.fleet.web.timeline import DRAWN_MAX
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.replay import RunState, decisions
from agent_journal.replay.run import Run
from agent_journal.replay.summary import HistoryNeeded, summary_of
from agent_journal.schemas import events as e
from agent_journal.schemas.base import Record, now
from agent_journal.schemas.codec import Decoder, encode
from agent_journal.schemas.values import plain
from agent_journal.schemas.vocabulary import CHILD_STARTED, REARRANGED
from support.random_runs import OWNER, random_event
from support.web import AWKWARD, finished_run


def feed(history, event):
    header = {"run_id": "r", "seq": history.last_seq + 1, "writer": "w", "time": now()}
    history.feed(Record(history.last_seq, 0, encode(event, **header)))


def random_history(seed, length=120):
    dice, history = random.Random(seed), History(Run("r", Decoder()))
    parent = e.Parent(run_id="p", seq=40, relation="fork") if seed % 2 else None
    feed(history, e.RunStarted(goal="g", agent="a", owner=OWNER, parent=parent))
    while history.last_seq < length:
        state = history.run.state
        feed(
            history,
            random_event(dice, state) if state.owner else e.RunClaimed(owner=OWNER, reason="free"),
        )
    return history


@pytest.mark.parametrize("seed", range(30))
def test_every_point_of_a_history_equals_the_fold_to_it(seed):
    history, state = random_history(seed), RunState("r")

    for event in history.events:
        state.apply(event)
        seq, point = event.seq, history.point(event.seq)
        begun = [past for at, pasts in history.calls_started.items() if at <= seq for past in pasts]

        assert [past.at(seq) for past in begun] == [
            (c.id, c.args, c.status, c.outcome, len(c.attempts), c.undone) for c in state.calls
        ]
        assert (point.status, point.reason, point.progress) == (
            state.status,
            state.reason,
            state.progress,
        )
        assert (point.totals, dict(point.limits)) == (astuple(state.totals), state.limits)
        assert (point.questions, point.children) == (
            tuple(each.asked for each in state.open_questions.values()),
            tuple(state.children),
        )
        assert history.request(seq, 1000) == (state.request, 0)
        window = history.request(seq, 2)[0]["messages"]
        assert window == state.messages[len(state.messages) - len(window) :]


def test_a_history_from_a_checkpoint_shows_what_the_whole_one_shows_or_refuses():
    outcomes = Counter()

    for seed in range(25):
        whole, window = History(Run("r", Decoder())), History(Run("r", Decoder()))
        for event in random_history(seed).events:
            record = Record(event.seq - 1, 0, encode(event))
            whole.feed(record)
            try:
                window.feed(record)
                assert_shows_the_same(window, whole)
                outcomes["equal"] += window.skipped > 0
            except HistoryNeeded:
                outcomes["refused"] += 1
            else:
                if event.seq % 20:
                    continue
            window = History(copy.deepcopy(summary_of(whole.run)))

    assert outcomes["equal"] > 3 * outcomes["refused"] > 0


def assert_shows_the_same(window, whole):
    shown = run_view.snapshot(window, SnapshotQuery())
    expected = run_view.snapshot(whole, SnapshotQuery())
    assert shown["state"] == expected["state"]
    assert shown["entries"] == [e for e in expected["entries"] if e["seq"] > window.skipped]


def test_the_request_before_an_edit_is_what_replay_prints(journal, cli):
    with journal.open_run("r", "Talk") as run:
        run.release()
    with claim(services_of(journal), store_of(journal).read("r")) as session:
        for text in ("first", "second"):
            session.append(e.MessageAdded(role="user", content=text))
        session.append(e.Note(name=REARRANGED, data=0, about=[5, 4]))

    with RunCache(store_of(journal), CacheSettings()).use("r") as history:
        before, after = (history.request(seq, 10)[0] for seq in (5, 6))

    assert [message["content"] for message in before["messages"]] == ["first", "second"]
    assert [message["content"] for message in after["messages"]] == ["second", "first"]
    assert [before] == cli.json("replay", "r", "--to", 5, "--request")


def test_a_long_timeline_is_downsampled_and_still_shows_its_one_error():
    history = History(Run("r", Decoder()))
    feed(history, e.RunStarted(goal="g", agent="a", owner=OWNER))
    for seq in range(2, 2002):
        feed(history, e.ToolResult(status="error" if seq == 1234 else "ok", value=0, duration_ms=2))

    spans = history.timeline.drawn(history.run.state, [])["lanes"]["tools"]

    assert len(spans) <= DRAWN_MAX
    assert sum(span["duration_ms"] for span in spans) == pytest.approx(4000, abs=1)
    assert [span["seq"] for span in spans if span["kind"] == "error"] == [1234]
    assert history.timeline.neighbours(5, [])["error"] == {"previous": 1234, "next": 1234}


def test_a_long_timeline_keeps_every_span_in_order_and_the_peak_of_its_context():
    history = History(Run("r", Decoder()))
    feed(history, e.RunStarted(goal="g", agent="a", owner=OWNER))
    for seq in range(2, 5002):
        usage = e.Usage(input_tokens=900 if seq == 77 else 10, output_tokens=1)
        feed(history, e.ModelTurn(content="Hm.", usage=usage))

    drawn = history.timeline.drawn(history.run.state, [])

    spans, samples = drawn["lanes"]["model"], drawn["samples"]
    assert DRAWN_MAX / 2 < len(spans) <= DRAWN_MAX
    assert [span["from_seq"] for span in spans] == [1, *(span["to_seq"] for span in spans[:-1])]
    assert sum(span["count"] for span in spans) == 5000
    assert len({span["count"] for span in spans[:-1]}) == 1
    assert [sample["seq"] for sample in samples if sample["context_tokens"] == 900] == [77]
    assert samples[-1]["seq"] == 5001


def test_a_timeline_is_redrawn_after_an_event_or_an_alarm():
    history = History(Run("r", Decoder()))
    feed(history, e.RunStarted(goal="g", agent="a", owner=OWNER))

    def marks(*alarms):
        lanes = run_view.outline(history, alarms)["timeline"]["lanes"]
        return [mark["kind"] for mark in lanes["marks"]]

    assert marks() == []
    feed(history, e.Note(name=CHILD_STARTED, data="child"))
    assert marks() == ["child"]
    assert marks(decisions.alarm("loop", 1, "It loops.", [])) == ["alarm", "child"]


@pytest.mark.parametrize(
    "value",
    [
        AWKWARD,
        list(range(9000)),
        {"a": "x" * 9000, "b": 1},
        [{"k": ["y" * 7] * 3}] * 900,
        {"b": b"z" * 9000},
    ],
    ids=["awkward", "numbers", "long text", "nested", "bytes"],
)
def test_an_excerpt_is_the_start_of_the_whole_and_says_when_it_is_cut(value):
    whole = json.dumps(plain(copy.deepcopy(value)), ensure_ascii=False, indent=2)

    for chars in (100, 101, 1500, len(whole) - 1, len(whole)):
        shown = excerpt(value, chars)
        assert shown["text"] == whole[:chars].replace("\ud83d", "\\ud83d")
        assert shown["cut"] == (chars < len(whole))


def test_the_least_recently_used_run_leaves_the_cache_first(journal):
    histories = RunCache(store_of(journal), CacheSettings(runs_max=2))

    def history_of(run_id):
        with histories.use(run_id) as history:
            return history

    for run_id in "abc":
        finished_run(journal, run_id)
    a, b, _, _ = map(history_of, "abac")

    assert history_of("a") is a
    assert history_of("b") is not b
