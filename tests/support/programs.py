"""Driving programs and workers, and checking what they wrote."""

import threading
from contextlib import contextmanager

import pytest

from agent_journal.fleet.worker import Worker
from agent_journal.producer import Paused
from agent_journal.producer.journal import store_of
from agent_journal.replay.debug.verify import RunChecker

from . import wait_for
from .released import invoke
from .web import serving


def run_until_awake(program, journal, run_id="r"):
    """Run a program again and again until it is no longer asleep."""
    wait_for(lambda: program.run(journal, run_id).reason != "sleep")
    return journal.state(run_id)


def approve_and_resume(journal, work):
    with pytest.raises(Paused) as paused:
        work()
    journal.approve("r", paused.value.call)
    return work()


def statuses(journal):
    return [each.status for each in journal.state("r").calls]


def assert_verifies(journal, run_id="r"):
    store = store_of(journal)
    checker = RunChecker(run_id, store.decoder)
    for record in store.records(run_id):
        checker.feed(record)
    assert checker.findings() == []


def inbox(journal):
    """What `GET /api/inbox` lists, once its view has caught up."""
    assert invoke("consume", "progress", "--until-idle").exit_code == 0
    with serving(journal) as site:
        return site.get("/api/inbox")["inbox"]


@contextmanager
def working(journal, served, concurrency=4, **options):
    """A worker on a thread of this process."""
    worker = Worker(journal, served, concurrency, **options)
    thread = threading.Thread(target=worker.work)
    thread.start()
    try:
        yield
    finally:
        worker.stopping.set()
        thread.join()


def work_until_idle(journal, served, **options):
    Worker(journal, served, 4, **options).work(until_idle=True)
