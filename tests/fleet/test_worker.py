"""Workers take an agent's runs, with no coordinator but the log."""

import os
import signal
import sys
import threading
import time
from itertools import pairwise

import pytest

from agent_journal.fleet import worker_retries
from agent_journal.fleet.scripted import call, say, turns_in
from agent_journal.fleet.worker import Worker
from agent_journal.producer import Agent, Budget, Fenced, Journal, ToolContext, tool
from agent_journal.producer.journal import store_of
from agent_journal.producer.ownership import claims as claims_module
from agent_journal.producer.ownership.controls import Interrupted
from agent_journal.producer.ownership.session import Session
from agent_journal.schemas import RunBusy, Unavailable
from support import MODEL, wait_for
from support.fixtures import both_back_ends
from support.fleet import CountingStreams
from support.programs import working

SHOP = """
    import os, pathlib, signal, time
    from agent_journal.producer import Agent, tool

    @tool(effect="idempotent")
    def pack(order: str) -> str:
        '''Pack an order.'''
        with open(os.environ["LEDGER"], "a") as ledger:
            ledger.write(f"{order} {os.getpid()}\\n")
        if order == "poison" and not pathlib.Path("mended").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while order.startswith("slow") and not pathlib.Path("go").exists():
            time.sleep(0.02)
        return "packed"

    agent = Agent("claude-sonnet-5-6", [pack], name="shop")
"""
FAILURES_MAX = 3
shop = Agent(MODEL, name="shop")


def packs_its_goal(request):
    content = request["messages"][0]["content"]
    goal = content if isinstance(content, str) else content[0]["text"]
    return say("Done.") if turns_in(request) else call("pack", order=goal)


def start_worker(cli, **options):
    process = cli.start("worker", cli.write("shop.py", SHOP) + ":agent", **options)
    assert any("takes the runs of shop" in line for line in process.stderr)
    return process


def claims(journal, run_id):
    return [event.reason for event in journal.events(run_id) if event.type == "RunClaimed"]


def succeeded(journal, *run_ids):
    return all(journal.state(run_id).outcome == "succeeded" for run_id in run_ids)


@both_back_ends
def test_workers_share_the_queue_and_leave_the_runs_of_other_agents(
    journal, address, model, ledger
):
    def pack(order: str) -> str:
        ledger.add(order)
        return "packed"

    model(packs_its_goal)
    agent, orders = Agent(MODEL, [pack], name="shop"), [f"o{n}" for n in range(12)]
    Agent(MODEL, name="bank").queue(journal, "foreign", "Pay")
    for order in orders[:6]:
        agent.queue(journal, order, order)
    with Journal(address) as other, working(journal, agent), working(other, agent):
        for order in orders[6:]:
            agent.queue(journal, order, order)

        wait_for(lambda: succeeded(journal, *orders))

    assert sorted(ledger.lines) == sorted(orders)
    assert claims(journal, "foreign") == []


def test_a_worker_drives_no_more_runs_at_once_than_it_is_told(journal, model):
    meeting, inside, most = threading.Barrier(3, timeout=60), set(), []

    def pack(order: str) -> str:
        inside.add(order)
        meeting.wait()
        most.append(len(inside))
        inside.remove(order)
        return "packed"

    model(packs_its_goal)
    agent = Agent(MODEL, [pack], name="shop")
    for n in range(9):
        agent.queue(journal, f"o{n}", f"o{n}")

    Worker(journal, agent, 3).work(until_idle=True)

    assert (len(most), max(most)) == (9, 3)


@both_back_ends
def test_an_answered_child_continues_inside_its_parent(journal, model, ledger):
    @tool(approval=True)
    def pack(order: str) -> str:
        ledger.add(order)
        return "packed"

    @tool(effect="idempotent")
    def delegate(ctx: ToolContext) -> str:
        return ctx.child(agent, "A1").result

    def script(request):
        is_parent = "Delegate" in str(request["messages"][0]) and not turns_in(request)
        return call("delegate") if is_parent else packs_its_goal(request)

    model(script)
    agent = Agent(MODEL, [pack, delegate], name="shop")
    with working(journal, agent):
        agent.queue(journal, "parent", "Delegate")
        wait_for(lambda: journal.state("parent").reason == "approval")
        [child] = journal.state("parent").children
        journal.approve(child, journal.state(child).calls[0].id)

        wait_for(lambda: succeeded(journal, "parent", child))

    assert ledger.lines == ["A1"]
    assert (claims(journal, "parent"), claims(journal, child)) == (["free", "free"], ["free"])


def test_an_approval_that_expires_is_noticed(journal, model, ledger):
    @tool(approval=True, approval_expires=0.3)
    def pack(order: str) -> str:
        ledger.add(order)
        return "packed"

    model(packs_its_goal)
    agent = Agent(MODEL, [pack], name="shop")
    with working(journal, agent):
        agent.queue(journal, "r", "A1")
        wait_for(lambda: succeeded(journal, "r"))

    assert (journal.state("r").calls[0].status, ledger.lines) == ("denied", [])


def test_a_worker_does_not_spin_on_runs_that_pause_or_fail_at_once(journal, model, monkeypatch):
    @tool(effect="read")
    def pack(order: str) -> str:
        sys.exit("bye")

    monkeypatch.setattr(worker_retries, "RETRY_FIRST_S", 0.01)
    model(packs_its_goal)
    agent = Agent(MODEL, [pack], name="shop")
    Agent(MODEL, name="shop", budget=Budget(steps=0)).queue(journal, "broke", "A1")
    Agent(MODEL, name="shop", budget=Budget(cost_usd=1)).queue(journal, "unpriced", "A1")
    Worker(journal, Agent("home-made", [pack], name="shop"), 4).work(until_idle=True)
    agent.queue(journal, "exits", "A1")

    Worker(journal, agent, 4).work(until_idle=True)

    assert (journal.state("broke").reason, len(claims(journal, "broke"))) == ("budget", 1)
    assert "needs the price of home-made" in journal.state("unpriced").detail
    assert len(claims(journal, "exits")) <= FAILURES_MAX + 1
    assert journal.state("exits").status != "queued"


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(worker_retries, "RETRY_FIRST_S", 0.05)


def is_set_aside(journal, run_id):
    return (journal.state(run_id).detail or "").startswith("Paused because")


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(1),
        KeyboardInterrupt(),
        GeneratorExit(),
        Interrupted(),
        Unavailable("It is down."),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_run_that_keeps_coming_back_is_retried_after_delays_and_then_set_aside(
    journal, model, quick_retries, error
):
    tried_at = []

    @tool(effect="read")
    def pack(order: str) -> str:
        tried_at.append(time.monotonic())
        raise error

    model(packs_its_goal)
    agent = Agent(MODEL, [pack], name="shop")
    agent.queue(journal, "r", "A1")
    with working(journal, agent):
        wait_for(lambda: is_set_aside(journal, "r"))

    first, second = (later - earlier for earlier, later in pairwise(tried_at))
    assert first >= 0.05
    assert second >= 0.1
    assert (journal.state("r").status, journal.state("r").reason) == ("paused", "error")
    assert [alarm.kind for alarm in journal.alarms("r")] == ["crash"]


@pytest.mark.parametrize("kind", [Fenced, RunBusy])
def test_a_tool_that_loses_another_run_pauses_its_own(journal, model, quick_retries, ledger, kind):
    @tool(effect="read")
    def pack(order: str) -> str:
        ledger.add(order)
        raise kind("Another process has that run.")

    model(packs_its_goal)
    agent = Agent(MODEL, [pack], name="shop")
    agent.queue(journal, "r", "A1")

    Worker(journal, agent, 1).work(until_idle=True)

    state = journal.state("r")
    assert (state.reason, state.detail) == ("error", "Another process has that run.")
    assert ledger.lines == ["A1"]


def test_two_workers_do_not_pass_a_failing_run_back_and_forth_for_ever(
    journal, address, model, quick_retries, ledger
):
    @tool(effect="read")
    def pack(order: str) -> str:
        ledger.add(order)
        sys.exit()

    model(packs_its_goal)
    agent = Agent(MODEL, [pack], name="shop")
    agent.queue(journal, "r", "A1")
    with Journal(address) as other, working(journal, agent), working(other, agent):
        wait_for(lambda: journal.alarms("r") and journal.state("r").status == "paused")

    assert len(ledger.lines) <= 3 * FAILURES_MAX


def test_failures_with_a_completed_step_between_them_do_not_add_up(journal, model, quick_retries):
    seen = set()

    @tool(effect="read")
    def pack(order: str) -> str:
        if order not in seen:
            seen.add(order)
            sys.exit()
        return f"packed {order}"

    model(*(call("pack", order=f"A{n}") for n in range(5)), say("Done."))
    agent = Agent(MODEL, [pack], name="shop")
    agent.queue(journal, "r", "Pack")

    Worker(journal, agent, 1).work(until_idle=True)

    assert succeeded(journal, "r")


def test_a_run_whose_signals_cannot_be_applied_is_set_aside_until_the_next_signal(
    journal, model, quick_retries, monkeypatch
):
    model(say("Done."))
    shop.queue(journal, "r", "Pack")
    journal.say("r", "Hurry.")
    with monkeypatch.context() as broken:
        broken.setattr(Session, "apply_signals", lambda _: 1 / 0)
        for _ in range(2):
            Worker(journal, shop, 1).work(until_idle=True)

    assert "it failed 3 times (ZeroDivisionError" in journal.state("r").detail
    assert len(claims(journal, "r")) == FAILURES_MAX + 1
    journal.resume("r")
    Worker(journal, shop, 1).work(until_idle=True)
    assert succeeded(journal, "r")


def test_an_outage_before_the_claim_sets_no_run_aside(journal, model, quick_retries, monkeypatch):
    outages = [Unavailable("It is down.")] * (FAILURES_MAX + 1)
    claim = claims_module.claim_writer

    def claim_once_it_is_up(*args, **options):
        if outages:
            raise outages.pop()
        return claim(*args, **options)

    model(say("Done."))
    shop.queue(journal, "r", "Pack")
    monkeypatch.setattr(claims_module, "claim_writer", claim_once_it_is_up)
    with working(journal, shop):
        wait_for(lambda: succeeded(journal, "r"))

    assert journal.alarms() == []


@both_back_ends
def test_the_runs_of_a_killed_worker_continue_without_waiting_for_its_lease(
    journal, cli, model, ledger, monkeypatch
):
    def pack(order: str) -> str:
        return "packed elsewhere"

    model(packs_its_goal)
    shop.queue(journal, "r", "slow")
    doomed = start_worker(cli, env={"AGENT_JOURNAL_LEASE": "3600"})
    wait_for(lambda: ledger.lines)
    with working(journal, Agent(MODEL, [tool(effect="idempotent")(pack)], name="shop")):
        doomed.kill()
        wait_for(lambda: succeeded(journal, "r"))

    assert claims(journal, "r") == ["free", "dead"]


def test_a_frozen_worker_loses_its_runs_with_its_lease_and_then_works_on(
    journal, cli, model, ledger, tmp_path
):
    def pack(order: str) -> str:
        return "packed elsewhere"

    model(packs_its_goal)
    frozen = start_worker(cli, env={"AGENT_JOURNAL_LEASE": "2"})
    shop.queue(journal, "r", "slow")
    wait_for(lambda: ledger.lines)
    with store_of(journal).streams.writing():  # never frozen while it holds the file's lock
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
    with working(journal, Agent(MODEL, [tool(effect="idempotent")(pack)], name="shop")):
        wait_for(lambda: succeeded(journal, "r"))
    assert claims(journal, "r") == ["free", "expired"]

    (tmp_path / "go").touch()
    frozen.send_signal(signal.SIGCONT)
    shop.queue(journal, "next", "A2")
    wait_for(lambda: succeeded(journal, "next"))
    assert journal.state("r").calls[0].result == "packed elsewhere"


def test_sigterm_finishes_the_tool_and_releases_the_run(journal, cli, model, ledger, tmp_path):
    model(packs_its_goal)
    process = start_worker(cli)
    cli("run", "shop.py:agent", "slow", "--id", "r", "--queue")
    wait_for(lambda: ledger.lines)

    process.terminate()
    assert "Finishing the running tools" in process.stderr.readline()
    (tmp_path / "go").touch()

    assert process.wait() == 0
    state = journal.state("r")
    assert (state.status, state.calls[0].result, state.totals.model_turns) == (
        "queued",
        "packed",
        1,
    )


def test_a_run_that_kills_its_workers_is_paused_for_a_person(journal, cli, model, ledger, tmp_path):
    model(packs_its_goal)
    reference = cli.write("shop.py", SHOP) + ":agent"
    shop.queue(journal, "r", "poison")

    statuses = [cli("worker", reference, "--until-idle", status=None).returncode for _ in range(4)]

    assert statuses == [-signal.SIGKILL] * 3 + [0]
    state = journal.state("r")
    assert (state.status, state.reason) == ("paused", "error")
    assert "3 workers in a row died" in state.detail
    assert [alarm.kind for alarm in journal.alarms("r")] == ["crash"]

    journal.resume("r")
    mended = Agent(MODEL, [tool(effect="idempotent", name="pack")(lambda order: "ok")], name="shop")
    Worker(journal, mended, 1).work(until_idle=True)
    assert succeeded(journal, "r")


def test_a_worker_with_no_key_touches_no_run(journal, cli):
    shop.queue(journal, "r", "A1")

    assert "ANTHROPIC_API_KEY" in cli.fails("worker", cli.write("shop.py", SHOP) + ":agent")
    assert claims(journal, "r") == []


def test_a_worker_says_once_why_it_leaves_the_runs_of_an_agent_with_no_name(journal, model, caplog):
    model(say("Done."))
    for run_id in ("a", "b"):
        Agent(MODEL).queue(journal, run_id, "Pack")

    Worker(journal, shop, 1).work(until_idle=True)

    assert caplog.text.count("give the Agent a name=") == 1
    assert journal.state("a").status == "queued"


def test_a_warm_worker_wakes_a_long_chat_without_reading_it_again(journal, address, model):
    model(lambda _request: say("Yes."))
    agent = Agent(MODEL, name="chat", chat=True)
    agent.queue(journal, "r", "Talk")

    def has_replied(times):
        state = journal.state("r")
        return state.totals.model_turns == times and state.status == "paused"

    with Journal(streams := CountingStreams(address)) as own, working(own, agent):
        for message in range(1, 21):
            wait_for(lambda message=message: has_replied(message))
            read_before = streams.records_read["run.r"]
            journal.say("r", "Go on")
        wait_for(lambda: has_replied(21))

    assert journal.state("r").seq > 100
    assert streams.records_read["run.r"] - read_before < 25
