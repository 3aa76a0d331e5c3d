"""Any place in a long run is shown from a checkpoint, before the run has been loaded."""

import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from agent_journal.fleet.web.state import CacheSettings
from agent_journal.producer.journal import store_of
from agent_journal.schemas import events as e
from agent_journal.store.summaries import FILE_NAME
from support.debugging import plant, started
from support.fleet import archive
from support.web import button, serving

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
    """It loads one record of a run at a time."""
    steps = [event for number in range(800) for event in step(number)]
    plant(journal, "long", started(), *steps, e.RunFinished(outcome="succeeded"))
    with serving(journal, cache=CacheSettings(slice_s=-1)) as site:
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
    expect(page.locator(".reading")).to_have_text("Loading the run: 1 of 2,402 events")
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


def test_what_needs_earlier_events_waits_for_the_whole_run(site):
    assert site.get(f"{EARLY}900") == {}
    assert site.get(f"{EARLY}1500&panel=request") == {}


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
