"""The page, in a real Chromium."""

import re
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from agent_journal.fleet.web.state import CacheSettings
from agent_journal.producer import Budget, Paused
from support import wait_for
from support.commands import printed
from support.web import (
    AWKWARD,
    BIG,
    MARKUP,
    TOKEN,
    ask_approval,
    button,
    finished_run,
    leave_in_doubt,
    look_up,
    prefix_proxy,
    returning,
    serving,
    ship,
)


def test_a_new_journal_asks_for_its_token_says_how_to_begin_and_then_fills(page, journal):
    with serving(journal, token=TOKEN) as site:
        page.goto(site.url)
        for token in ("wrong", TOKEN):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(
                page.get_by_text("agent-journal demo" if token == TOKEN else "did not accept")
            ).to_be_visible()

        expect(page.locator(".welcome code").first).to_contain_text(f"--journal {journal.address}")

        ask_approval(journal, "first")

        expect(page.get_by_label("Needs a person")).to_contain_text('refund {"order": "A1"')
        expect(page.locator("#link")).to_have_text("Live")
        expect(page).to_have_title("(1) Fleet · agent-journal")
    expect(page.locator("#banner")).to_contain_text("cannot be reached")


def test_the_fleet_is_filtered_and_a_search_leads_to_the_step(page, site):
    finished_run(site.journal, "f-1", "A1", "wrong-order", team="f")
    finished_run(site.journal, "f-2", "A2", team="f")
    ask_approval(site.journal, "f-3", team="f")
    finished_run(site.journal, "g-1", team="g")
    listed = page.locator("a.item")
    page.goto(site.url)

    button(page, "team=f").first.click()
    expect(listed).to_have_text(["f-3", "f-2", "f-1"])
    page.get_by_role("button", name="Finished").click()
    expect(page).to_have_url(re.compile("label=team%3Df&status=finished"))
    page.reload()
    expect(listed).to_have_text(["f-2", "f-1"])
    page.keyboard.press("/")
    page.keyboard.type("wrong-order")
    expect(listed).to_have_text(["f-1"])
    listed.click()

    expect(page).to_have_url(re.compile(r"#/runs/f-1\?seq=6&find=wrong-order$"))
    expect(page.locator(".entry").last).to_contain_text("Looking for wrong-order.")


def test_the_scrubber_moves_by_key_and_shows_the_run_as_it_was(page, site):
    finished_run(site.journal, "scrub", "A1", "missing", "A3")
    call, seq = page.locator("div.call").last, page.get_by_label("seq", exact=True)
    page.goto(f"{site.url}#/runs/scrub?seq=5")
    expect(call).to_contain_text("found A1")

    page.keyboard.press("ArrowLeft")
    expect(call).to_contain_text("Running")
    expect(page).to_have_url(re.compile("seq=4$"))
    page.keyboard.press("e")
    expect(call).to_contain_text("no such order")
    button(page, "Request").click()
    expect(page.locator(".sent")).to_have_count(len(site.journal.state("scrub", 8).messages))
    expect(page.locator(".sent").last).to_contain_text('"is_error": true')
    button(page, "What it saw").last.click()
    expect(seq).to_have_value("5")
    page.get_by_role("slider").fill("2")
    expect(page.locator(".sent")).to_have_text([re.compile("The goal of scrub")])
    page.get_by_label("Find in this run").fill("found a3")
    page.keyboard.press("Enter")
    expect(seq).to_have_value("11")
    expect(page.locator(".lane.tools [data-kind=error]")).to_have_count(1)
    expect(page.locator("svg.curve")).to_have_count(2)


def test_a_live_run_is_followed_with_its_tasks_until_a_seq_is_chosen(page, site):
    tasks = [{"id": "t1", "goal": "Fix it", "status": "blocked", "attempts": 3, "error": "No."}]
    with site.journal.open_run("live", "Be watched") as run:
        page.goto(f"{site.url}#/runs/live")
        look_up(run, "A1")
        run.progress("0/1", {"tasks": tasks})
        expect(page.locator(".tasks li")).to_have_text("blockedt1 Fix it · 3 attemptsNo.")
        page.keyboard.press("Home")
        look_up(run, "A2")

    expect(page.locator(".run-head")).to_contain_text("succeeded")
    expect(page.locator(".entry")).to_have_count(1)
    page.keyboard.press("End")
    expect(page.locator("div.call")).to_have_count(2)


def test_an_approval_shows_its_exact_arguments_and_the_loser_of_a_race_is_told(page, site):
    ask_approval(site.journal, "pay-1", BIG, "A1\u202e")
    ask_approval(site.journal, "pay-2")
    first, second = (page.get_by_label(f"Approve refund? (pay-{n})") for n in (1, 2))
    page.goto(f"{site.url}#/inbox")
    expect(first).to_contain_text(f'{{"order": "A1\\u202e", "cents": {BIG}}}')
    place = second.bounding_box()

    page.get_by_label("Answer as").fill("ann")
    button(first, "Approve").click()
    expect(first).to_contain_text("You approved it.")
    assert site.journal.deny("pay-1", "pay").sender == "ann"
    assert second.evaluate("e => e.offsetTop") == pytest.approx(place["y"], abs=1)

    def lose(route):
        site.journal.deny("pay-2", "pay", "too much", by="bob")
        route.continue_()

    page.route("**/pay-2/approve", lose)
    button(second, "Approve").click()
    expect(second).to_contain_text("Too late: call pay already has an answer: deny, from bob")


def test_a_call_in_doubt_is_resolved_with_every_digit_of_its_result(page, site):
    intent_seq = leave_in_doubt(site.journal, "doubt")
    page.goto(f"{site.url}#/runs/doubt")

    for text, said in (("receipt", "not JSON"), (f'{{"id": {BIG}}}', "Recorded as done")):
        page.get_by_label("Result", exact=True).fill(text)
        button(page, "It happened").click()
        expect(page.locator(".feedback")).to_contain_text(said)

    [answer] = printed(site.journal, "answers", "doubt")
    assert (answer["seq"], answer["value"]) == (intent_seq, {"id": BIG})
    page.keyboard.press("Home")
    expect(page.locator(".ask.resolved")).to_have_count(0)


def test_a_run_is_given_a_budget_a_message_a_pause_and_an_end(page, site):
    with suppress(Paused), site.journal.open_run("spent", "Spend", budget=Budget(steps=1)) as run:
        look_up(run, "A1", "A2")
    page.goto(f"{site.url}#/runs/spent")

    button(page, "Raise the budget…").click()
    page.get_by_label("Steps", exact=True).fill("7")
    button(page, "Set the budget").click()
    button(page, "Message…").click()
    page.locator("textarea").fill("Be brief")
    button(page, "Send").click()
    button(page, "Pause").click()
    expect(button(page.locator(".run-head"), "Resume")).to_be_visible()
    button(page.locator(".run-head"), "Abort…").click()
    button(page, "Abort the run").click()

    expect(page.locator(".run-head")).to_contain_text("aborted")
    state = site.journal.state("spent")
    assert (state.limits, state.messages[-1]["content"]) == ({"steps": 7}, "Be brief")


def test_the_ledger_shows_what_was_deduplicated(page, site):
    for run_id in ("ship-1", "ship-2"):
        with site.journal.open_run(run_id, "Ship") as run:
            run.call("ship", ship, {"order": "A1"})
    page.goto(f"{site.url}#/effects")

    page.get_by_role("button", name="Deduplicated").click()

    expect(page.locator("tbody tr")).to_have_text(
        [re.compile("ship-2already done by ship-1ship:A1")]
    )


def test_what_a_tool_wrote_stays_text_and_keeps_every_digit(page, site):
    returning(site.journal, "odd", AWKWARD)
    page.goto(site.url)
    page.get_by_role("row").filter(has_text=MARKUP).get_by_role("link", name="odd").click()

    for text in (
        str(BIG),
        "<img src=x onerror=",
        "a\\u0000b",
        "id-\\ud83d",
        "NaN",
        "-0.0",
        "\\u202e",
    ):
        expect(page.locator(".result")).to_contain_text(text)
    expect(page.locator("main img, main script")).to_have_count(0)


def test_a_large_result_is_cut_and_can_be_downloaded(page, site):
    returning(site.journal, "large", "a line of the result\n" * 250_000)
    page.goto(f"{site.url}#/runs/large")

    button(page, "Show more").click()

    with page.expect_download() as download:
        page.get_by_role("link", name="event 3").click()
    assert download.value.path().stat().st_size > 5_000_000
    assert 100_000 < len(page.locator(".result").text_content()) < 300_000


def test_a_run_that_is_loaded_in_many_slices_ends_at_the_seq_of_its_link(page, journal):
    finished_run(journal, "slices", "A1", "A2")

    with serving(journal, cache=CacheSettings(slice_s=-1)) as site:  # one record in each slice
        page.goto(f"{site.url}#/runs/slices?seq=8")

        expect(page.locator(".transport")).to_contain_text("of 9")
        expect(page.locator(".reading")).to_be_hidden()
        expect(page.locator(".at")).to_have_text("after seq 8")


def test_the_page_works_behind_a_proxy_with_a_path_prefix(page, journal):
    ask_approval(journal, "r")
    statuses = set()

    with serving(journal, token=TOKEN) as site, prefix_proxy(site, "/tools/journal/") as url:
        page.on("response", lambda response: statuses.add(response.status))
        page.goto(f"{url}#/inbox")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        button(page, "Approve").click()

        expect(page.locator(".feedback")).to_have_text("You approved it.")
        expect(page.locator("#link")).to_have_text("Live")
        assert 404 not in statuses


def test_a_long_run_loads_in_stages_and_ends_at_its_last_event(page, journal):
    finished_run(journal, "long", "A1", "A2")

    with serving(journal, cache=CacheSettings(slice_s=-1)) as site:
        page.goto(f"{site.url}#/runs/long")

        expect(page.locator(".reading")).to_contain_text("Loading the run")
        expect(page.locator(".reading")).to_be_hidden(timeout=30_000)
        expect(page.locator(".entry").last).to_contain_text("Finished: succeeded")


def test_after_a_jump_the_end_is_drawn_first_and_stays_in_place_when_the_rest_follows(page, site):
    finished_run(site.journal, "jump", *(f"A{number}" for number in range(40)))
    lists = {".entry": 30, ".sent": 24}
    site.get("/page/runs/jump/moment")  # loads the whole run: loading in stages needs the clock
    page.clock.install(time=0)
    page.clock.pause_at(3600)

    page.goto(f"{site.url}#/runs/jump?panel=request")

    expect(page.locator(".at")).to_have_text("after seq 123")
    assert all(0 < page.locator(each).count() < count for each, count in lists.items())
    places = [page.locator(each).last.bounding_box() for each in lists]
    page.clock.resume()
    for (each, count), place in zip(lists.items(), places, strict=True):
        expect(page.locator(each)).to_have_count(count)
        expect(page.locator(each).last).to_be_in_viewport()
        assert page.locator(each).last.bounding_box() == pytest.approx(place, abs=1.5)


def test_a_mistyped_run_is_explained(page, site):
    finished_run(site.journal, "typed")
    page.goto(f"{site.url}#/runs/tyepd")

    expect(page.locator("main")).to_contain_text("Did you mean typed?")


def test_every_view_fits_a_phone_in_light_and_dark(page, site):
    ask_approval(site.journal, "w" * 100, order="x" * 300, label="y" * 300)
    returning(site.journal, "phone", "z" * 300)
    finished_run(site.journal, "spender", "A1")
    page.set_viewport_size({"width": 360, "height": 740})
    views = {
        "": "tbody tr",
        "inbox": ".ask",
        "effects": "tbody tr",
        "spend": "tbody tr",
        "answers": ".filters",
        f"runs/{'w' * 100}": ".entry",
    }

    for path, content in views.items():
        page.goto(f"{site.url}#/{path}")
        expect(page.locator(content).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path

    background = lambda: page.evaluate("getComputedStyle(document.body).backgroundColor")  # noqa: E731
    light = background()
    page.emulate_media(color_scheme="dark")
    wait_for(lambda: background() != light)
    page.get_by_label("Switch between light and dark").click()
    assert background() == light
