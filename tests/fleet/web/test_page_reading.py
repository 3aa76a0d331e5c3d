"""Finding things out in the page: slicing the fleet, reading and comparing runs, moving about."""

import csv
import re

from playwright.sync_api import expect

from agent_journal.schemas import RunClaimed, RunFinished, ToolIntent, ToolResult
from support import transcripts, wait_for
from support.commands import raise_alarm
from support.debugging import OWNER, plant, started
from support.web import (
    MARKUP,
    ask_approval,
    button,
    finished_run,
    look_up,
    reply,
    returning,
    ship,
)

PHONE = {"width": 390, "height": 800}


def find(page, text):
    page.get_by_label("Find in this run").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".transcript mark").first


def test_totals_follow_the_filter_and_spend_breaks_down_to_a_file(page, site):
    finished_run(site.journal, "cheap", "A1", shop="a")
    finished_run(site.journal, "dear", "A1", "A2", "missing", shop="b")
    with site.journal.open_run("unpriced", "Think", labels={"shop": "b"}) as run:
        run.turn("think", lambda: reply("Hm.") | {"model": "home-made"})
    site.listed("unpriced")
    spend = page.locator(".chart.spend figcaption")
    page.goto(f"{site.url}#/?label=shop%3Da")
    expect(spend).to_have_text("Spend$0.0025")

    page.get_by_label("Filter by label").fill("shop=b")
    page.keyboard.press("Enter")
    expect(spend).to_have_text("Spend$0.0100+1 turn of unknown cost")
    button(page, "Cost").click()
    expect(page.locator("a.item")).to_have_text(["dear", "cheap", "unpriced"])
    page.get_by_role("link", name="Break it down").click()
    page.get_by_label("Group by one label").select_option("shop")
    expect(page.locator("tbody:visible .cost")).to_have_text(["$0.0075+", "$0.0025"])
    button(page, "Tool").click()
    expect(page.locator("tbody:visible td.name")).to_have_text(["lookup"])

    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    [row] = csv.DictReader(download.value.path().read_text().splitlines())
    assert (row["value"], row["calls"], row["errors"]) == ("lookup", "4", "1")


def test_an_effect_is_found_by_its_key_and_opens_at_its_result(page, site):
    for order in ("K1", "K2"):
        with site.journal.open_run(f"ship-{order}", "Ship") as run:
            run.call("ship", ship, {"order": order})
    page.goto(f"{site.url}#/effects?search=ship:k2")

    expect(page.locator("tbody .pill")).to_have_text(["done"])
    page.locator("a.item").click()

    expect(page.locator("div.call .result")).to_have_text("shipped")


def test_a_run_is_forked_with_a_changed_result_and_compared_with_the_original(page, site, cli):
    finished_run(site.journal, "orig", "A1", "A2")
    page.goto(f"{site.url}#/runs/orig?seq=5")
    expect(page.locator(".at")).to_have_text("after seq 5")

    button(page, "Fork here…").click()
    page.get_by_label("Change the result of").select_option("find-A1")
    page.get_by_label("Its result").fill('"found nothing"')
    page.get_by_label("The fork's id").fill("retry")
    button(page, "Fork").click()
    expect(page.locator(".lane.marks [data-kind=fork]")).to_have_attribute("data-seq", "5")
    page.get_by_role("link", name="Compare with the original").click()

    expect(page.locator(".compare mark")).to_have_text(["A1", "nothing"])
    page.get_by_role("link", name="orig", exact=True).click()
    expect(page.locator(".panel")).to_contain_text("Forksretry after seq 5")
    printed = cli.json("diff", "retry", "--journal", site.journal.address)
    assert (
        [site.get("/api/runs/retry/diff")] == [site.get("/api/runs/orig/diff?run=retry")] == printed
    )


def test_a_fork_invents_no_duration_for_a_call_that_it_cuts(site):
    intent = ToolIntent(call="c", tool="quick", args={}, effect="read")
    plant(site.journal, "long-ago", started(), intent)
    site.post("/api/runs/long-ago/fork", id="cut")
    site.post("/api/runs/long-ago/fork", id="changed", results={"c": 1})

    for fork in ("cut", "changed"):
        lanes = site.get(f"/page/runs/{fork}")["timeline"]["lanes"]
        assert sum(span["duration_ms"] for span in lanes["tools"]) == 0
        assert lanes["owners"][0]["duration_ms"] == 1000


def test_back_returns_to_the_filter_the_page_the_scroll_and_the_focus(page, site):
    for number in range(55):
        ending = RunFinished(outcome="failed")
        plant(site.journal, f"many-{number:02}", started(labels={"set": "many"}), ending)
    site.listed("many-54")
    rows = page.locator("a.item")
    page.goto(f"{site.url}#/?label=set%3Dmany&sort=run")
    expect(rows).to_have_count(50)
    page.keyboard.press("]")
    expect(rows).to_have_count(5)
    page.get_by_label("Filter by outcome").select_option("aborted")
    expect(rows).to_have_count(0)
    page.go_back()
    expect(rows).to_have_count(5)
    page.go_back()
    expect(rows).to_have_count(50)

    rows.nth(40).focus()
    scrolled = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("many-40")
    page.evaluate("location.hash += '?panel=event'")
    expect(page.locator(".panel")).to_contain_text('"outcome": "failed"')
    page.go_back()
    expect(page.locator(".figures")).to_be_visible()
    page.go_back()

    expect(rows.nth(40)).to_be_focused()
    assert scrolled > 0
    wait_for(lambda: page.evaluate("scrollY") == scrolled)


def test_live_updates_keep_the_focus_and_a_comment_outlasts_a_visit_to_the_run(page, site):
    with site.journal.open_run("busy", "Work", labels={"set": "busy"}) as run:
        page.goto(f"{site.url}#/?label=set%3Dbusy")
        expect(page.locator("a.item")).to_have_count(1)
        page.keyboard.press("/")
        page.keyboard.press("Escape")
        look_up(run, "A1")
        expect(page.locator("td.cost")).to_have_text("$0.0025")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("busy")

    ask_approval(site.journal, "drafted")
    page.keyboard.press("2")
    page.get_by_label("(drafted)").get_by_label("Comment").fill("Half a thought")
    page.get_by_role("link", name="drafted").click()
    expect(page.locator(".run-page").get_by_label("Comment")).to_have_value("Half a thought")
    page.go_back()
    expect(page.get_by_label("(drafted)").get_by_label("Comment")).to_have_value("Half a thought")


def test_a_slow_server_is_not_shown_as_live_and_is_soon_asked_again(page, site):
    held = []
    page.clock.install()
    page.goto(f"{site.url}#/effects")
    expect(page.locator("#link")).to_have_text("Live")

    page.route("**/page/**", lambda route: held.append(route))
    wait_for(lambda: page.clock.run_for(5000) or page.locator("#banner").is_visible())

    expect(page.locator("#banner")).to_contain_text("may be out of date")
    expect(page.locator("#link")).not_to_have_text("Live")
    page.clock.run_for(10_000)
    page.unroute_all(behavior="ignoreErrors")  # lets the held requests through
    expect(page.locator("#link")).to_have_text("Live")
    with page.expect_request("**/page/status"):
        page.clock.run_for(5000)


def test_find_shows_and_marks_notices_alarms_and_clipped_text(page, site):
    heir = OWNER.model_copy(update={"pid": 2})
    plant(
        site.journal,
        "hidden",
        started(),
        ToolIntent(call="c", tool="read", args={}, effect="read"),
        ToolResult(call="c", attempt=1, status="error", value={"log": "x " * 9000 + "Ärger"}),
        RunClaimed(owner=heir, reason="dead"),
        RunFinished(outcome="failed"),
    )
    raise_alarm(site.journal, "hidden", "cycle", 4, "It loops.")
    page.goto(f"{site.url}#/runs/hidden")
    expect(page.locator(".transcript")).to_contain_text(
        "Taken over by process 2 on elsewhere, after process 1 on elsewhere died"
    )

    page.keyboard.press("e")
    expect(page.locator(".at")).to_have_text("after seq 3")
    button(page, "Show more").press("Enter")
    expect(button(page, "Show less")).to_be_focused()
    page.keyboard.press("Enter")
    for typed, marked in (("ärger", "Ärger"), ("taken over", "Taken over"), ("Alarm", "Alarm")):
        expect(find(page, typed)).to_have_text(marked)
        expect(page.locator(".transcript mark").first).to_be_in_viewport()


def test_find_leads_to_the_event_that_shows_an_applied_alarm(site):
    with site.journal.open_run("alarmed", "Loop") as run:
        look_up(run, "A1")
        raise_alarm(site.journal, "alarmed", "cycle", 2, "It loops.")
        look_up(run, "A2")

    seq = site.get("/page/runs/alarmed/find?text=alarm:&seq=1")["seq"]

    shown = site.get(f"/page/runs/alarmed/moment?seq={seq}")["entries"][-1]
    assert (shown["title"], shown["current"]) == ("Alarm: cycle", True)


def test_a_runs_cost_says_that_it_lacks_a_turn_from_that_turn_on(page, site):
    with site.journal.open_run("half-priced", "Think") as run:
        run.turn("known", lambda: reply("One."))
        seq = run.state.seq
        run.turn("unknown", lambda: reply("Two.") | {"model": "home-made"})

    for path, place, cost in (
        (f"runs/half-priced?seq={seq}", ".figures strong", r"\$[\d.]+$"),
        ("runs/half-priced", ".figures strong", r"\$[\d.]+\+$"),
        ("compare/half-priced?run=half-priced", ".compare header", r"\$[\d.]+\+$"),
    ):
        page.goto(f"{site.url}#/{path}")
        expect(page.locator(place).last).to_have_text(re.compile(cost))


def test_imported_runs_fold_their_bookkeeping_and_leave_unknowns_unknown(page, site, tmp_path):
    samples = {"swe.traj": transcripts.swe_agent(), "tau2.json": transcripts.tau2()}
    swe, tau2 = (
        transcripts.state_of(site.journal, transcripts.save(tmp_path / name, sample)).run_id
        for name, sample in samples.items()
    )
    page.goto(f"{site.url}#/runs/{swe}")

    expect(page.locator(".entry.turn").last).to_contain_text("for all turns so far")
    expect(page.locator(".lane-name", has_text="Context")).to_have_text("Context\u2013")
    expect(page.locator("main")).not_to_contain_text(re.compile(r"process \d|pending"))
    expect(page.locator(".lane.owners")).to_have_text("imported")
    assert site.listed(swe)["unpriced_turns"] == 0

    page.goto(f"{site.url}#/runs/{tau2}")
    expect(page.locator(".transcript")).to_contain_text("Mend the till")
    expect(page.locator(".transcript")).not_to_contain_text("requestor")
    expect(find(page, '"off"')).to_be_in_viewport()


def test_markdown_is_shown_without_html_images_or_scripts(page, site):
    words = (
        f"**Bold** [ok](https://a.example) [no](javascript:x) ![i](https://a.example/i) {MARKUP}"
    )
    with site.journal.open_run("marked", "Write") as run:
        run.turn("write", lambda: reply(words))
    page.goto(f"{site.url}#/runs/marked")

    shown = page.locator(".markdown")
    expect(shown.locator("strong")).to_have_text("Bold")
    expect(shown).to_contain_text(MARKUP)
    expect(shown.locator("img, script, a:not([href^='https://a.example'])")).to_have_count(0)


def test_a_phone_shows_the_linked_event_an_alarm_badge_and_a_bounded_card(page, site):
    long_id = "l" * 100
    state = finished_run(site.journal, long_id, *"ABCDEFGH")
    raise_alarm(site.journal, long_id, "repeat", 1, "It loops.")
    ask_approval(site.journal, "wordy", order="a line\n" * 500)
    page.set_viewport_size(PHONE)

    page.goto(f"{site.url}#/runs/{long_id}?seq={state.calls[4].outcome.seq}")
    expect(page.locator("div.call[aria-current]")).to_contain_text("found E")
    expect(page.locator("div.call[aria-current]")).to_be_in_viewport(ratio=1)
    page.goto(f"{site.url}#/?alarm=repeat")
    badge = page.locator("tbody").get_by_text("1 alarm")
    badge.scroll_into_view_if_needed()
    expect(badge).to_be_in_viewport(ratio=1)
    page.goto(f"{site.url}#/inbox")
    assert page.get_by_label("(wordy)").bounding_box()["height"] < PHONE["height"]


def test_a_bad_address_gets_a_message_and_keeps_the_controls(page, site):
    returning(site.journal, "short", "x")
    messages = {
        "?label=team": "label must be written as KEY=VALUE",
        "effects?offset=-1": "offset must be a whole number",
        "answers?offset=9000": "The list ends before row 9,001",
        "runs/short?seq=99": "no event 99",
        "runs/short?seq=abc": "seq must be a whole number",
    }

    for address, message in messages.items():
        page.goto(f"{site.url}#/{address}")
        expect(page.get_by_text(message)).to_be_visible()
        expect(page.locator("[type=search]")).to_be_visible()
    page.goto(site.url)
    page.get_by_label("Filter by label").fill("team")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Write a label as KEY=VALUE")).to_be_visible()
