"""A consumer whose view is deleted while it runs builds the view again."""

import shutil
import sqlite3
import threading
from contextlib import closing, suppress
from functools import partial

import pytest

from agent_journal.consumers.group import Member, follow_all
from agent_journal.consumers.runtime import follow
from agent_journal.consumers.view import view_path
from agent_journal.producer.journal import store_of
from support import wait_for
from support.fleet import Seen, write_run


def alone(store, stopping):
    follow(Seen(), store, stopping)


def in_a_group(store, stopping):
    follow_all([Member("seen", Seen)], store, stopping)


def has_rows(path, count):
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
        return db.execute("SELECT count(*) FROM seen").fetchone() == (count,)
    return False


@pytest.mark.parametrize("run", [alone, in_a_group])
def test_a_view_that_is_deleted_in_use_is_built_again(journal, run):
    write_run(journal, "before", events=5)
    store, stopping = store_of(journal), threading.Event()
    path = view_path(store, "seen")
    (thread := threading.Thread(target=run, args=(store, stopping))).start()
    try:
        wait_for(partial(has_rows, path, 5))
        shutil.rmtree(path.parent)
        write_run(journal, "after", events=5)
        wait_for(partial(has_rows, path, 10), timeout_s=20)
    finally:
        stopping.set()
        thread.join()
