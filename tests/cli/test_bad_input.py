"""Each mistake gives one line with its cause and remedy, and loses nothing."""

import re
import resource
import socket
import subprocess
import sys

import pytest

from agent_journal.fleet.scripted import call, say
from support import MODEL, ROOT

AGENT = f"""
    import os
    from agent_journal.producer import Agent, tool

    agent = Agent("{MODEL}", [tool(name="fetch", effect="read")(lambda: os.urandom(400_000))])
"""


@pytest.fixture
def reference(cli):
    return f"{cli.write('my.py', AGENT)}:agent"


def test_a_missing_key_starts_no_run(cli, reference, journal):
    assert "set ANTHROPIC_API_KEY" in cli.fails("run", reference, "Go")
    assert journal.run_ids() == []


def test_an_unreachable_broker_is_named(cli):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        line = cli.fails("--journal", f"kafka://{address}", "runs")

    assert f"Cannot reach Kafka at {address}" in line and "start the broker" in line


def test_a_full_disk_loses_nothing_and_the_same_command_continues(cli, reference, model, journal):
    model(call("fetch"), say("Done."))
    command = ["run", reference, "Go", "--id", "r", "--json"]
    limit = (400_000, 400_000)  # writes past it fail, as on a full disk

    full = cli.start(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    [line] = full.communicate()[1].splitlines()
    assert full.returncode == 1 and "free some space" in line
    assert journal.state("r").totals.model_turns == 1

    cli(*command)
    assert (journal.state("r").outcome, journal.state("r").totals.model_turns) == ("succeeded", 2)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["run", "absent.py:agent", "Go"], "There is no file absent.py"),
        (["run", "my.py", "Go"], "write it as FILE.py:NAME"),
        (["run", "my.py:agnet", "Go"], "defines no agnet"),
        (["run", "my.py:os", "Go"], "name an Agent"),
        (["run", "broken.py:agent", "Go"], "broken.py, line 1: ZeroDivisionError"),
        (["run", "my.py:agent", "--id", "new"], "To start it, give a goal"),
        (["run", "my.py:agent", "Go", "--id", "../up"], "is not a valid run id"),
        (["runs", "--journal", "postgres://db"], "give a folder or kafka://host:port"),
        (["runs", "--journal", "kafka://me:hunter2@host:9092"], "Credentials go in the properties"),
        (["say", "r", "Hi", "--journal", "my.py"], "No such run"),
    ],
)
def test_a_wrong_argument_is_explained(cli, reference, args, said):
    cli.write("broken.py", "1 / 0")

    line = cli.fails(*args)

    assert said in line and "hunter2" not in line


def test_a_file_that_is_no_database_is_reported(cli, tmp_path):
    (tmp_path / "journal").mkdir()
    (tmp_path / "journal" / "journal.db").write_text("not SQLite " * 100)

    assert "is damaged" in cli.fails("runs")


def test_reading_creates_no_journal(cli, tmp_path):
    assert cli.json("runs") == cli.json("effects") == []
    assert not (tmp_path / "journal").exists()


def test_help_imports_nothing_heavy():
    program = "from agent_journal.cli.main import main; main(['--help'], standalone_mode=False)"
    listing = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", program], capture_output=True, text=True
    )

    assert "replay" in listing.stdout
    assert not [name for name in ("pydantic", "anthropic", "rich") if name in listing.stderr]


def test_help_lists_every_command_module(cli):
    modules = (ROOT / "cli/commands").glob("[a-z]*.py")
    listed = re.findall(r"^  (\w+) ", cli("--help").stdout.partition("Commands:")[2], re.MULTILINE)

    assert listed == sorted(module.stem.removesuffix("_") for module in modules)
