"""Heartbeats of many runs in one process, and of a process that was forked."""

import threading
from contextlib import ExitStack

from agent_journal.producer import Journal
from support import wait_for

RUN_IDS = [f"r{number}" for number in range(30)]

FORKING_HOST = """
import os, time
from agent_journal.producer import Journal

journal = Journal(lease_s=1)
with journal.open_run("parent"):
    pass
if os.fork() == 0:
    with journal.open_run("child"):
        while not any(event.type == "Heartbeat" for event in journal.events("child")):
            time.sleep(0.05)
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def heartbeats(journal, run_id):
    return sum(event.type == "Heartbeat" for event in journal.events(run_id))


def test_open_runs_do_not_need_a_thread_each(address):
    before = threading.active_count()
    with Journal(address, lease_s=3600) as journal, ExitStack() as stack:
        for run_id in RUN_IDS:
            stack.enter_context(journal.open_run(run_id))

        assert threading.active_count() - before < len(RUN_IDS) / 2


def test_every_quiet_run_of_a_process_keeps_sending_heartbeats(address):
    with Journal(address, lease_s=3) as journal, ExitStack() as stack:
        for run_id in RUN_IDS:
            stack.enter_context(journal.open_run(run_id))

        assert wait_for(lambda: all(heartbeats(journal, each) >= 2 for each in RUN_IDS))


def test_a_forked_child_sends_heartbeats_of_its_own(cli, journal):
    host = cli.python("-c", FORKING_HOST)

    assert host.wait(60) == 0
    assert heartbeats(journal, "child") >= 1
