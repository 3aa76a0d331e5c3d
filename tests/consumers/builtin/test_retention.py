"""`--retain` erases old runs, and keeps their business keys."""

import pytest

from agent_journal.consumers.builtin.archiver import Archiver
from agent_journal.fleet.scripted import say
from agent_journal.producer import Agent, ToolContext, tool
from agent_journal.producer.journal import store_of
from agent_journal.schemas import UsageError
from agent_journal.store import retention, topics
from support import wait_for
from support.commands import command
from support.fixtures import both_back_ends
from support.fleet import EagerArchiver, consume, write_run


def retain(journal, seconds=0, **options):
    consume(journal, EagerArchiver(retain_s=seconds, **options))
    return sorted(journal.run_ids())


@both_back_ends
def test_old_finished_runs_are_erased_and_their_effects_are_not_repeated(journal, ledger):
    @tool(business_key=lambda order: order)
    def refund(order: str) -> str:
        ledger.add(order)
        return "refunded"

    with journal.open_run("old", "Refund") as run:
        run.call("refund", refund, {"order": "A1"})
    with journal.open_run("paused", "Wait") as run:
        run.release()

    assert retain(journal, 3600) == ["old", "paused"]
    wait_for(lambda: retain(journal) == ["paused"])

    with journal.open_run("new", "Refund") as run:
        assert "already done" in run.call("refund", refund, {"order": "A1"})
    assert ledger.lines == ["A1"]


def test_it_reaches_runs_that_were_archived_before_and_leaves_no_byte(journal, tmp_path):
    write_run(journal, "test", note="needle-of-test", labels={"env": "test"})
    write_run(journal, "prod", labels={"env": "prod"})
    write_run(journal, "unlabelled")
    command(journal, "consume", "search", "--until-idle")
    consume(journal, EagerArchiver(grace_s=0))

    assert retain(journal, retain_label="env=test") == ["prod", "unlabelled"]

    files = [each for each in (tmp_path / "journal").rglob("*") if each.is_file()]
    assert [each for each in files if b"needle-of-test" in each.read_bytes()] == []


def test_an_erasing_that_was_interrupted_is_finished_by_the_next_start(journal, monkeypatch):
    write_run(journal, "r")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(retention, "purge", lambda *_: 1 / 0)
        retain(journal)
    streams = store_of(journal).streams
    archive = topics.keyed("archive", "r")
    assert any(piece.value for piece in streams.read(archive))

    consume(journal, Archiver())

    assert not any(piece.value for piece in streams.read(archive))


def test_a_child_is_kept_until_its_parent_has_finished(journal, model):
    model(say("Done."))

    @tool(effect="idempotent")
    def delegate(ctx: ToolContext) -> str:
        return ctx.child(Agent("claude-sonnet-5-6"), "Help").result

    with journal.open_run("parent", "Lead") as run:
        run.call("delegate", delegate)
        run.release()
    assert len(retain(journal)) == 2

    journal.abort("parent")

    assert retain(journal) == []


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"retain_s": 5}, "at least 10 s"),
        ({"retain_label": "env=test"}, "needs --retain"),
        ({"retain_s": 60, "retain_label": "test"}, "KEY=VALUE"),
    ],
)
def test_settings_that_would_erase_the_wrong_runs_are_refused(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        Archiver(**options)


def test_serve_passes_its_retention_to_the_archiver(cli):
    assert "at least 10 s" in cli.fails("serve", "--port", 0, "--retain", "5s")
    refusal = cli("serve", "--port", 0, "--retain", "90d", "--without", "archiver", status=2)
    assert "needs the archiver" in refusal.stderr
