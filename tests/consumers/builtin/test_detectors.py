"""The loops consumer, the watchdog, and the `alarms` command that shows what they find."""

import random
import signal
from uuid import uuid4

import pytest

from agent_journal.fleet.scripted import call, say, text, use
from agent_journal.producer import Agent, Journal, Paused, ToolContext, tool
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.producer.ownership.starting import first_event
from agent_journal.schemas import Heartbeat, MessageAdded, ModelTurn, ToolIntent, ToolResult
from agent_journal.schemas.events import RequestedCall
from support import MODEL, wait_for
from support.commands import command, printed
from support.fixtures import both_back_ends


@tool(effect="read")
def status(job: str) -> str:
    return "unchanged"


def consume(journal, name, *flags):
    command(journal, "consume", name, *flags, "--until-idle")
    return journal.alarms()


def repeat(journal, run_id, times):
    with journal.open_run(run_id, "Watch") as run:
        for n in range(times):
            run.call(f"status-{n}", status, {"job": "j1"})


def steps_of_cycle(period, first, last):
    """With fresh ids, shuffled keys, reworded thoughts and heartbeats between."""
    for n in range(first, last):
        args = [("page", n % period), ("sort", "asc"), ("filter", {"a": 1, "b": 2})]
        random.Random(n).shuffle(args)
        asked, name = use("fetch", **dict(args)), uuid4().hex
        calls = [RequestedCall(tool="fetch", provider_id=asked["id"])]
        yield ModelTurn(content=[text(f"Thought {n}."), asked], calls=calls)
        yield ToolIntent(call=name, tool="fetch", args=asked["input"], effect="read")
        yield Heartbeat(activity=f"beat {n}")
        yield ToolResult(call=name, attempt=1, status="ok", value=f"page {n % period}")


@both_back_ends
def test_a_cycle_has_one_alarm_at_one_seq_whether_or_not_the_detector_restarts(journal):
    for period in (2, 3, 5):
        for run_id, stops in ((f"whole-{period}", ()), (f"cut-{period}", (period + 1, 3 * period))):
            opening = first_event(services_of(journal), "Go", "program")
            with claim(services_of(journal), store_of(journal).read(run_id), opening) as session:
                session.append(MessageAdded(role="user", content="Go", source="goal"))
                for first, last in zip((0, *stops), (*stops, 6 * period), strict=True):
                    session.append_all(list(steps_of_cycle(period, first, last)))
                    if last in stops:
                        consume(journal, "loops")
    consume(journal, "loops")

    for period in (2, 3, 5):
        [whole], [cut] = journal.alarms(f"whole-{period}"), journal.alarms(f"cut-{period}")
        assert (whole.kind, whole.evidence["period"]) == ("cycle", period)
        assert f"period {period}" in whole.evidence["summary"]
        assert (cut.at_seq, cut.evidence) == (whole.at_seq, whole.evidence)


def test_alarms_is_current_with_no_consumer_running_and_covers_finished_runs(journal, cli):
    repeat(journal, "stuck", 30)
    repeat(journal, "fine", 3)

    [alarm] = cli.json("alarms")

    assert (alarm["run_id"], alarm["seq"], alarm["kind"]) == ("stuck", 9, "repeat")
    assert alarm["evidence"]["seqs"] == [3, 5, 7, 9]
    assert "3 5 7 9" in cli("alarms", "stuck").stdout
    assert cli("alarms", "fine").stdout == "No alarms.\nDrift level: 0.45 (high from 0.70).\n"
    assert "Did you mean stuck?" in cli.fails("alarms", "stuk")


def test_new_settings_judge_old_runs_again_and_alarms_keeps_to_them(journal, cli):
    repeat(journal, "five", 5)
    cli("consume", "loops", "--count", "10", "--until-idle")
    repeat(journal, "six", 6)
    assert cli.json("alarms") == []

    cli("consume", "loops", "--count", "6", "--window", "8", "--until-idle")

    assert [alarm.run_id for alarm in journal.alarms()] == ["six"]
    assert "count <= window" in cli.fails("consume", "loops", "--window", "2")


@both_back_ends
def test_a_frozen_worker_is_silent_and_not_slow(journal, cli):
    program = """
        import time
        from agent_journal.producer import Journal

        def nap():
            print(flush=True)
            time.sleep(600)

        with Journal(lease_s=0.5).open_run("r", "Go") as run:
            run.call("nap", nap)
    """
    worker = cli.python(cli.write("worker.py", program))
    worker.stdout.readline()
    worker.send_signal(signal.SIGSTOP)

    [alarm] = wait_for(lambda: consume(journal, "watchdog"))

    assert alarm.kind == "silent"
    assert f"process {worker.pid}" in alarm.evidence["summary"]
    assert consume(journal, "watchdog") == [alarm]
    assert journal.state("r").owner.pid == worker.pid


def test_a_parent_is_slow_only_once_its_child_is_no_longer_active(address, model):
    def slow_runs():
        return {a.run_id for a in consume(journal, "watchdog", "--slow", 0.2) if a.kind == "slow"}

    @tool
    def linger() -> list[str]:
        wait_for(slow_runs)
        seq = journal.state("r").seq
        wait_for(lambda: journal.state("r").seq > seq + 1)
        return sorted(slow_runs())

    @tool(effect="idempotent")
    def delegate(ctx: ToolContext) -> list[str]:
        child = ctx.child(Agent(MODEL, [linger]), "Linger")
        wait_for(lambda: "r" in slow_runs())
        return child.calls[0].result

    model(call("linger"), say("Done."))
    with Journal(address, lease_s=0.6) as journal, journal.open_run("r", "Go") as run:
        assert run.call("delegate", delegate) == run.state.children


def test_a_live_worker_inside_one_long_call_is_slow_once(address):
    def slow_alarms():
        return [a for a in consume(journal, "watchdog", "--slow", 0.2) if a.kind == "slow"]

    def linger():
        wait_for(slow_alarms)
        seq = journal.state("r").seq
        wait_for(lambda: journal.state("r").seq > seq + 1)
        return len(slow_alarms())

    with Journal(address, lease_s=0.6) as journal, journal.open_run("r", "Go") as run:
        assert run.call("long", linger) == 1
        [alarm] = slow_alarms()

    assert alarm.at_seq == run.state.calls[0].attempt.intent.seq
    assert "call long (linger)" in alarm.evidence["summary"]


@pytest.mark.parametrize(
    ("marker", "kinds"), [(lambda n: "page 1", ["stalled"]), (lambda n: n // 4, []), (None, [])]
)
def test_a_run_is_stalled_if_its_steps_continue_and_its_marker_does_not_change(
    journal, marker, kinds
):
    def read(n: int, ctx: ToolContext) -> int:
        if marker:
            ctx.progress(marker(n))
        return n

    with journal.open_run("r", "Go") as run:
        for n in range(20):
            run.call(f"read-{n}", read, {"n": n})

    assert [alarm.kind for alarm in consume(journal, "watchdog", "--stalled-steps", 5)] == kinds


def test_polling_does_not_stall_a_run(journal):
    with journal.open_run("r", "Go") as run:
        run.progress("submitted")
        for n in range(20):
            run.call(f"poll-{n}", tool(polls=True)(status.function), {"job": "j1"})

    assert consume(journal, "watchdog", "--stalled-steps", 5) == []


def test_the_watchdog_expires_the_approval_of_a_run_that_has_no_process(journal):
    deploy = tool(name="deploy", approval=True, approval_expires=1)(lambda: None)
    with pytest.raises(Paused), journal.open_run("r", "Go") as run:
        run.call("deploy", deploy)

    wait_for(
        lambda: consume(journal, "watchdog") or printed(journal, "replay", "r")[0]["needs_worker"]
    )

    assert [answer["decision"] for answer in printed(journal, "answers")] == ["expired"]
