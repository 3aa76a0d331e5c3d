"""`runs` with its filters and `--watch`, and `events --follow`."""

import json

import pytest

from agent_journal.schemas import RunFinished
from support.debugging import plant, started
from support.fixtures import both_back_ends

pytestmark = pytest.mark.commands_in_process


def test_filters_narrow_the_list_and_combine(cli, journal):
    plant(
        journal, "old", started("Refund A17", labels={"team": "a"}), RunFinished(outcome="failed")
    )
    with journal.open_run("done", "Refund A71", labels={"team": "a"}):
        pass
    with journal.open_run("waiting", "Bill B2", labels={"team": "b"}) as run:
        run.release()

    def listed(*filters):
        return [row["run_id"] for row in cli.json("runs", *filters)]

    assert listed() == ["waiting", "done", "old"]
    assert listed("--status", "queued") == ["waiting"]
    assert listed("--label", "team=a", "--since", "1h") == ["done"]
    assert listed("--older-than", "1h") == ["old"]
    assert listed("--search", "refund", "--limit", 1) == ["done"]
    assert cli("runs", "--search", "absent").stdout == "No run matches.\n"


def test_a_list_of_thousands_has_one_heading_and_every_run_once(cli, journal):
    run_ids = [f"r{number:04}" for number in range(2050)]
    for run_id in run_ids:
        plant(journal, run_id, started())

    heading, *rows = cli("runs").stdout.splitlines()

    assert sorted(row.split()[0] for row in rows) == run_ids
    assert {row.index("running") for row in rows} == {heading.lower().index("status")}


def test_a_journal_that_was_never_written_lists_nothing_and_stays_absent(cli, tmp_path):
    assert "No runs in" in cli("runs").stdout
    assert cli.json("runs", "--search", "a") == cli.json("verify") == []
    assert not (tmp_path / "journal").exists()


@pytest.mark.parametrize("bad", [("--since", "lately"), ("--label", "team"), ("--limit", "0")])
def test_a_bad_filter_is_wrong_usage(cli, bad):
    assert bad[0] in cli("runs", *bad, status=2).stderr


@both_back_ends
def test_watching_and_following_show_a_run_as_it_goes(cli, journal):
    def next_row(process):
        return json.loads(process.stdout.readline())

    with journal.open_run("r", "Go") as run:
        watching = cli.start("runs", "--watch", "--json")
        following = cli.start("events", "r", "--follow", "--json")
        assert next_row(watching)["status"] == "running"
        assert next_row(following)["type"] == "RunStarted"
        run.note("step")

    assert "finished" in (next_row(watching)["status"] for _ in range(10))
    types = [json.loads(line)["type"] for line in following.stdout]
    assert [each for each in types if each != "Heartbeat"] == ["Note", "RunFinished"]
    assert following.wait() == 0
