"""Any place in a long run is shown from a checkpoint, before the run has been loaded."""

import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from agent_journal.fleet.web.state import CacheSettings
from agent_journal.producer.journal import store_of
from agent_journal.schemas import events as e
from agent_journal.store.summaries import FILE_NAME
from support.commands import raise_alarm
from support.debugging import plant, started
from support.fleet import archive
from support.web import button, serving, ship

LAST_SEQ = 2402
EARLY = "/page/runs/long/early-moment?seq="


def step(number):
    call = {"call": f"c{number}", "tool": "look", "attempt": 1}
    usage = e.Usage(input_tokens=number, output_tokens=1, raw={})
    return [
        e.ModelTurn(content=f"Step {number}.", usage=usage, cost_usd=None if number == 0 else 0.5),
        e.ToolIntent(**call, args={}, effect="read"),
        e.ToolResult(**call, status="ok", value=f"result {number}"),
    ]


@pytest.fixture
def site(journal):
    """It loads only a few records of a run at a time."""
    steps = [event for number in range(800) for event in step(number)]
    plant(journal, "long", started(), *steps, e.RunFinished(outcome="succeeded"))
    with serving(journal, cache=CacheSettings(slice_s=0.002)) as site:
        site.get("/api/effects")  # it answers once every view has read the run
        yield site


def checkpoints(journal, statement="SELECT seq FROM checkpoints"):
    with closing(sqlite3.connect(store_of(journal).views_folder() / FILE_NAME)) as db, db:
        return db.execute(statement).fetchall()


@pytest.mark.parametrize(
    ("link", "seq", "last_entry"),
    [("?seq=1501", 1501, "result 499"), ("", LAST_SEQ, "Finished: succeeded")],
)
def test_a_link_opens_while_the_run_is_still_loading(page, site, link, seq, last_entry):
    page.clock.install(time=0)
    page.clock.pause_at(3600)  # loading waits for the clock

    page.goto(f"{site.url}#/runs/long{link}")

    expect(page.locator(".at")).to_have_text(f"after seq {seq}")
    expect(page.locator(".entry").last).to_contain_text(last_entry)
    expect(page.locator(".reading")).to_contain_text("of 2,402 events")
    expect(page.get_by_role("slider")).to_have_value(str(seq))
    expect(button(page, "Show earlier")).to_be_attached()

    site.get("/page/runs/long/moment")  # loads the rest
    page.clock.resume()

    expect(page.locator(".reading")).to_be_hidden()
    expect(page.locator(".earlier")).to_contain_text("Show earlier (")
    expect(page.locator(".at")).to_have_text(f"after seq {seq}")


@pytest.mark.parametrize("seq", [1300, 2100, LAST_SEQ])
def test_it_shows_what_the_loaded_run_shows(site, seq):
    early = site.get(f"{EARLY}{seq}")

    loaded = site.get(f"/page/runs/long/moment?seq={seq}")

    assert early == loaded | {"earlier_entries": None, "neighbours": None}
    assert early["state"]["lacks_cost"]


def test_what_no_checkpoint_can_give_says_that_it_waits_and_shows_no_other_event(page, site):
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.goto(f"{site.url}#/runs/long?seq=1501&panel=request")
    expect(page.locator(".entry").last).to_contain_text("result 499")
    expect(page.locator(".panel")).to_have_text("The request is shown when loading reaches it.")

    page.get_by_role("slider").fill("900")

    expect(page.locator(".entry").last).to_be_hidden()
    button(page, "Fork here…").click()
    expect(page.get_by_text("The run is still loading.")).to_be_visible()


def test_an_alarm_is_not_placed_before_it_is_known_whether_a_later_event_holds_it(site):
    raise_alarm(site.journal, "long", "odd", 1500, "Odd.")
    site.get("/page/runs/long")

    early = site.get(f"{EARLY}1501")["entries"][-1]
    site.get("/page/runs/long/moment")  # loads the rest
    loaded = site.get("/page/runs/long/moment?seq=1501")

    assert early["alarms"] == []
    assert loaded["entries"][-1]["alarms"][0]["title"] == "Alarm: odd"


def test_the_end_of_a_new_fork_is_shown_from_a_checkpoint(journal):
    with journal.open_run("first", "Ship") as run:
        run.call("send", ship, {"order": "A1"})
        for _ in range(1400):
            run.note("count", 1)
    last_seq = journal.fork("first", at=1390, id="long").seq

    with serving(journal) as site:
        site.get("/api/effects")

        assert site.get(f"{EARLY}{last_seq}")["entries"][-1]["seq"] == last_seq


@pytest.mark.parametrize(
    "spoiler",
    [
        "DELETE FROM checkpoints",
        "UPDATE checkpoints SET version = 'other'",
        "UPDATE checkpoints SET content = x'00'",
    ],
)
def test_checkpoints_that_cannot_be_used_are_saved_again_when_the_run_is_loaded(site, spoiler):
    before = site.get(f"{EARLY}1500")
    checkpoints(site.journal, spoiler)
    assert site.get(f"{EARLY}1500") == {}

    site.get("/page/runs/long/moment")

    assert site.get(f"{EARLY}1500") == before != {}


def test_an_archived_run_keeps_its_checkpoints_and_an_erased_one_loses_them(site, cli):
    assert archive(site.journal, "long")
    assert site.get(f"{EARLY}1500")["seq"] == 1500

    cli("delete", "long", "--yes")

    assert checkpoints(site.journal) == []
