"""What the tutorial relies on. Its blocks are run with the rest of the manual's."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agent_journal.consumers import Consumer, consumed
from agent_journal.schemas import JournalError
from support import ROOT
from support.analytics import refund_events, write_run
from support.fleet import Seen

PAGE = (ROOT / "docs" / "own-consumer.md").read_text()
FILES = re.findall(r"```python file=.*?\n(.*?)```", PAGE, re.DOTALL)


class Broken(Consumer):
    def handle(self, event, ctx):
        ctx.db.execute("INSERT INTO missing VALUES (1)")


def test_the_consumer_and_its_test_take_under_30_lines():
    assert len(FILES) == 2
    assert sum(source.count("\n") for source in FILES) < 30


def test_a_rebuild_applies_a_changed_handler_to_old_runs(journal, cli):
    write_run(journal, "a", refund_events("denied"))

    def rows_after(source, *options):
        name = f"{cli.write('tool_errors.py', source)}:ToolErrors"
        path = cli("consume", name, "--until-idle", *options).stderr.split()[-1]
        with closing(sqlite3.connect(path)) as db:
            return db.execute("SELECT * FROM results").fetchall()

    stricter = FILES[0].replace('== "error"', 'not in ("ok", "unknown")')
    assert rows_after(FILES[0]) == [("a", "refund", 0)]
    assert rows_after(stricter, "--rebuild") == [("a", "refund", 1)]


def test_a_handler_that_raises_fails_the_test_that_reads_its_table(journal):
    write_run(journal, "a")

    with pytest.raises(JournalError, match=r"run a, at seq 1.*no such table"), consumed(Broken()):
        pass


def test_a_damaged_view_is_to_be_deleted_and_is_then_built_again(journal):
    write_run(journal, "r", refund_events())
    with consumed(Seen(), journal.address) as db:
        path = Path(db.execute("PRAGMA database_list").fetchone()[2])
    path.write_bytes(b"junk" * 2000)

    with pytest.raises(JournalError, match="delete it"), consumed(Seen(), journal.address):
        pass
    path.unlink()

    with consumed(Seen(), journal.address) as db:
        assert db.execute("SELECT DISTINCT run_id FROM seen").fetchall() == [("r",)]


def test_a_mistyped_journal_is_not_taken_for_an_empty_one(tmp_path):
    with pytest.raises(JournalError, match="No runs in"), consumed(Broken(), tmp_path / "typo"):
        pass
