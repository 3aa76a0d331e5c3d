"""The HTTP API, on a real server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import wait_for
from support.commands import printed, raise_alarm
from support.fixtures import kafka_only
from support.web import (
    AWKWARD,
    BIG,
    Site,
    ask_approval,
    finished_run,
    go_silent,
    leave_in_doubt,
    look_up,
    lookup,
    messages_of,
    returning,
    serving,
    ship,
)

JSON = {"content-type": "application/json"}


def ids(site, query):
    return [row["run_id"] for row in site.get(f"/api/runs?{query}")["runs"]]


def inbox_of(site, run_id):
    return [item for item in site.get("/api/inbox")["inbox"] if item["run_id"] == run_id]


def test_runs_are_filtered_by_status_label_and_text(site):
    finished_run(site.journal, "list-1", "needle-7", suite="list")
    finished_run(site.journal, "list-2", "other", suite="list")
    ask_approval(site.journal, "list-3", suite="list")
    for run_id in ("list-1", "list-2", "list-3"):
        site.listed(run_id)

    assert ids(site, "label=suite=list") == ["list-3", "list-2", "list-1"]
    assert ids(site, "label=suite=list&limit=1&offset=1") == ["list-2"]
    assert ids(site, "label=suite=list&status=paused") == ["list-3"]
    assert ids(site, "search=LIST-3") == ["list-3"]
    [found] = wait_for(lambda: site.get("/api/runs?search=NEEDLE-7")["runs"])
    assert (found["run_id"], found["match"]["seq"]) == ("list-1", 3)


def test_a_state_and_a_request_are_what_replay_prints(site, cli):
    finished_run(site.journal, "same", "A1", "missing")
    replay = ("replay", "same", "--to", "6", "--journal", site.journal.address)

    assert [site.get("/api/runs/same?to=6")] == cli.json(*replay)
    assert [site.get("/api/runs/same/request?to=6")] == cli.json(*replay, "--request")
    assert [e["seq"] for e in site.get("/api/runs/same/events?after=2&limit=3")["events"]] == [
        3,
        4,
        5,
    ]


@pytest.mark.parametrize("value", [AWKWARD, {"rows": [{"handle": object()}]}], ids=["V1-V4", "V5"])
def test_awkward_values_leave_every_route_as_strict_json(site, value):
    run_id = f"awkward-{len(value)}"
    returning(site.journal, run_id, value)
    ask_approval(site.journal, f"{run_id}-asks", BIG, "a\x00\ud83d", odd="\x00\ud83d")
    site.listed(f"{run_id}-asks")

    for path in (
        "runs",
        "inbox",
        "effects",
        "alarms",
        f"runs/{run_id}/events",
        f"runs/{run_id}/request",
    ):
        site.get(f"/api/{path}")
    for path in (
        "fleet",
        "inbox",
        "effects",
        f"runs/{run_id}",
        f"runs/{run_id}/moment?seq=3&panel=event",
    ):
        site.get(f"/page/{path}")
    result = site.get(f"/api/runs/{run_id}")["calls"][0]["result"]
    if value is AWKWARD:
        assert (result["k\x00"], result["half"], result["big"]) == ("a\x00b", "id-\ud83d", BIG)
        assert result["floats"] == ["NaN", "Infinity", "-Infinity", -0.0]
    else:
        assert "rows[0].handle" in result
    assert inbox_of(site, f"{run_id}-asks")[0]["args"] == {"order": "a\x00\ud83d", "cents": BIG}


def test_of_racing_answers_one_wins_and_the_others_are_told_which(site):
    ask_approval(site.journal, "race")
    wait_for(lambda: inbox_of(site, "race"))

    def answer(n):
        return site.post(f"/api/runs/race/{('approve', 'deny')[n % 2]}", call="pay", by=f"p{n}")

    with ThreadPoolExecutor(6) as pool:
        winner, *losers = sorted(pool.map(answer, range(6)), key=lambda each: each.status)

    assert (winner.status, {each.status for each in losers}) == (200, {409})
    assert {(each.json["won"], each.json["sender"]) for each in losers} == {
        (False, winner.json["sender"])
    }
    wait_for(lambda: not inbox_of(site, "race"))


def test_an_answer_about_an_earlier_attempt_does_not_resolve_a_later_one(site):
    first = leave_in_doubt(site.journal, "twice")
    site.journal.resolve("twice", "charge", done=False, by="ann")
    second = leave_in_doubt(site.journal, "twice", attempt=2)

    stale = site.post("/api/runs/twice/resolve", call="charge", seq=first, done=False)
    fresh = site.post("/api/runs/twice/resolve", call="charge", seq=second, done=True, result=BIG)

    assert (stale.status, stale.json["sender"], fresh.status) == (409, "ann", 200)
    values = {row["seq"]: row["value"] for row in printed(site.journal, "answers", "twice")}
    assert values[second] == BIG


def test_commands_reach_the_run_and_a_finished_run_refuses_them(site):
    ask_approval(site.journal, "steer")
    orders = {"say": {"text": "Hello"}, "budget": {"steps": 9}, "pause": {}, "resume": {}}

    assert [site.post(f"/api/runs/steer/{a}", **f).status for a, f in orders.items()] == [200] * 4
    assert site.post("/api/runs/steer/abort", by="ann").json["status"] == "finished"

    state = site.journal.state("steer")
    assert (state.limits, state.reason) == ({"steps": 9}, "aborted by ann")
    assert state.messages[-1]["content"] == "Hello"
    assert site.post("/api/runs/steer/pause").status == 409


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("/api/runs/bad-inptu", None, 404, "Did you mean bad-input?"),
        ("/api/runs/no%20id", None, 400, "is not a valid run id"),
        ("/api/runs/bad-input?to=99", None, 400, "from 1 to 3"),
        ("/api/runs?limit=" + "9" * 30, None, 400, "from 1 to 10000"),
        ("/api/runs?status=asleep", None, 400, "one of queued"),
        ("/api/runs?offset=1.0", None, 400, "offset must be a whole number"),
        ("/api/effects?status=asleep", None, 400, "status must be one of"),
        ("/api/feed?after=-1", None, 400, "after must be a whole number"),
        ("/api/runs?label=team", None, 400, "KEY=VALUE"),
        ("/api/runs?search=" + "x" * 1001, None, 400, "at most 1,000"),
        ("/api/effects?run=nobody", None, 404, "No such run"),
        ("/api/runs/bad-input/approve", "{", 400, "not JSON"),
        ("/api/runs/bad-input/approve", "[" * 100_000, 400, "not JSON"),
        ("/api/runs/bad-input/approve", "[]", 400, "JSON object"),
        ("/api/runs/bad-input/approve", "{}", 400, "call: Field required"),
        ("/api/runs/bad-input/approve", '{"call": "other"}', 409, "await an answer: pay"),
        ("/api/runs/bad-input/resolve", '{"call": "pay", "done": "no"}', 400, "done: "),
        (
            "/api/runs/bad-input/resolve",
            '{"call": "pay", "done": false, "result": 1}',
            400,
            "result",
        ),
        ("/api/runs/bad-input/budget", '{"cost_usd": NaN}', 400, "cost_usd: "),
        ("/api/runs/bad-input/budget", '{"usd": 5}', 400, "cost_usd"),
        ("/api/runs/bad-input/budget", "{}", 400, "at least one limit"),
        ("/api/runs/bad-input/say", '{"text": " "}', 400, "empty"),
        ("/api/runs/bad-input/say", " " * (8 * 2**20 + 1), 413, "at most 8,388,608 bytes"),
        ("/api/runs/bad-input/erase", "{}", 404, "one of approve"),
    ],
    ids=lambda part: str(part)[:40],
)
def test_bad_input_is_refused_with_its_cause(site, path, body, status, says):
    ask_approval(site.journal, "bad-input")

    answer = site.ask(path, JSON, body)

    assert (answer.status, says in answer.json["error"]) == (status, True), answer.text
    state = site.get("/api/runs/bad-input")
    assert (state["status"], state["needs_worker"]) == ("paused", False)  # no signal was stored


def test_a_runs_feed_resumes_without_a_gap_and_ends_with_the_run(site):
    with site.journal.open_run("fed", "Be followed") as run:
        look_up(run, "A1")
        with site.open("/api/runs/fed/feed") as feed:
            before = list(islice(messages_of(feed), 4))
        look_up(run, "A2")
        with site.open("/api/runs/fed/feed", {"last-event-id": str(before[-1][0])}) as feed:
            look_up(run, "A3")
            run.finish()
            after = list(messages_of(feed))

    last = run.state.seq
    assert [event["seq"] for _, event in before + after if event] == list(range(1, last + 1))
    assert site.ask("/api/runs/fed/feed", {"last-event-id": str(last)}).status == 204


def test_the_fleets_feed_reports_what_changed_while_its_client_was_away(site):
    with site.open("/api/feed") as feed:
        place, _ = next(messages_of(feed))
    missed = {f"missed-{n}" for n in range(3)}
    for run_id in missed:
        finished_run(site.journal, run_id)
        site.listed(run_id)

    with site.open("/api/feed", {"last-event-id": str(place)}) as feed:
        rows = (row for _, row in messages_of(feed) if row and row["run_id"] in missed)
        assert {row["run_id"] for row in islice(rows, 3)} == missed


def test_clients_that_stop_reading_a_large_result_block_nobody(site):
    returning(site.journal, "large", "x" * 12_000_000)

    with site.open("/api/runs/large/feed"), site.open("/api/runs/large/events"):
        moment = site.ask("/page/runs/large/moment?seq=3&panel=event")

    assert moment.json["entries"][-1]["calls"][0]["result"]["cut"]
    assert len(moment.text) < 50_000


def test_metrics_count_effects_alarms_and_silent_workers(journal):
    for run_id in ("first", "second"):
        with journal.open_run(run_id, "Ship") as run:
            run.call("ship", ship, {"order": "A1"})
    raise_alarm(journal, "first", 'a "b"\n', 1, "Odd.")
    go_silent(journal, "quiet")
    expected = [
        ("agent_journal_runs", {"status": "finished"}, 2),
        ("agent_journal_effects", {"status": "deduplicated"}, 1),
        ("agent_journal_alarms", {"kind": 'a "b"\n'}, 1),
        ("agent_journal_silent_runs", {}, 1),
        ("agent_journal_inbox_items", {}, 0),
    ]

    def samples():
        families = text_string_to_metric_families(site.ask("/metrics").text)
        return [sample[:3] for family in families for sample in family.samples]

    with serving(journal) as site:
        wait_for(lambda: sum(sample in expected for sample in samples()) == len(expected))
        assert "agent_journal_cost_usd" not in [name for name, _, _ in samples()]
        assert site.get("/healthz") == {"status": "ok"}
        assert [alarm["seq"] for alarm in site.get("/api/alarms?run=first")["alarms"]] == [1]


def test_a_deleted_run_leaves_the_page(site, cli):
    finished_run(site.journal, "erased", "A1")
    site.get("/page/runs/erased/moment")

    cli("delete", "erased", "--yes", "--journal", site.journal.address)

    assert site.ask("/page/runs/erased/moment").status == 404
    wait_for(lambda: "erased" not in ids(site, "limit=10000"))


@kafka_only
def test_it_serves_a_journal_on_kafka(journal):
    with serving(journal) as site:
        ask_approval(journal, "far")
        [item] = wait_for(lambda: inbox_of(site, "far"))

        assert site.post("/api/runs/far/approve", call="pay", seq=item["seq"]).json["won"]
        assert ask_approval(journal, "far").outcome == "succeeded"
        with site.open("/api/runs/far/feed") as feed:
            assert list(messages_of(feed))[-1][1]["type"] == "RunFinished"


def started(cli, **options):
    process = cli.start("serve", "--port", "0", **options)
    site = Site(process.stdout.readline().split()[-1])
    [consumers] = psutil.Process(process.pid).children()
    return process, site, consumers


def test_serve_runs_the_consumers_until_it_is_told_to_stop(cli, journal):
    process, site, consumers = started(cli)
    with journal.open_run("loop", "Go round") as run:
        for n in range(40):
            run.call(f"again-{n}", lookup, {"order": "A1"})

    wait_for(lambda: site.get("/api/alarms?run=loop")["alarms"])
    returning(journal, "large", "x" * 12_000_000)
    with site.open("/api/feed"), site.open("/api/runs/large/feed"):  # neither is read
        site.get("/api/runs/large")
        process.terminate()
        _, errors = process.communicate()

    assert (process.returncode, consumers.is_running()) == (0, False)
    [said] = errors.splitlines()
    assert "progress, effects, search, loops, watchdog, budgets, archiver." in said


def test_the_server_and_its_consumers_do_not_outlive_each_other(cli):
    process, _, consumers = started(cli)
    os.kill(consumers.pid, signal.SIGKILL)
    assert (process.wait(), "consumers' process has ended" in process.stderr.read()) == (1, True)

    process, _, _ = started(cli)
    process.kill()
    assert "Traceback" not in process.stderr.read()  # the pipe ends when the consumers do


def test_notify_runs_once_it_is_configured_and_a_consumer_can_be_left_out(cli, site):
    hook = {"AGENT_JOURNAL_NOTIFY_WEBHOOK": site.url}
    process = cli.start("serve", "--port", "0", "--without", "archiver", env=hook)

    assert "watchdog, budgets, notify." in process.stderr.readline()
    process.terminate()
    assert process.wait() == 0


def test_a_busy_port_is_named(site, cli):
    assert "give another --port" in cli.fails("serve", "--port", site.port)
