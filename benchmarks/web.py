"""How soon the page shows a large fleet, a long run, and another seq of that run.

It starts the real `serve`, with all its consumers, and times a real Chromium from the start of a
navigation, or from a move of the scrubber, to the frame that shows the result. It does so twice:
while the consumers are reading the journal for the first time, and when they have caught up.

    python benchmarks/web.py [--quick]
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from agent_journal.fleet.web.state import CacheSettings
from agent_journal.producer import Journal
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.producer.ownership.starting import first_event, read_to_claim
from agent_journal.schemas import events

OPENINGS = 5
COLD_OPENINGS = 3
MOVES = 40
# Moves are spaced like a person's, so that some coincide with the page's periodic refresh.
MOVE_GAP_S_MAX = 0.25
LARGE_RESULT_BYTES = 5_000_000
LAG_ASKED_EVERY_S = 3
CLI = [sys.executable, "-m", "agent_journal.cli"]
LAST_ENTRY = ".entry[data-tone=good]"  # "Finished: succeeded"
ALL_READ = ".reading[hidden]"
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Resolves, with the page's clock, after the first frame in which `isShown()` holds.
PAINTED = """(isShown) => new Promise((done) => {
    const look = () => isShown()
        ? setTimeout(() => done(performance.now())) : requestAnimationFrame(look);
    requestAnimationFrame(look);
})"""
MOVE = f"""async (seq) => {{
    const slider = document.querySelector(".slider"), began = performance.now();
    slider.value = seq;
    slider.dispatchEvent(new Event("input"));
    const isShown = () => document.querySelector(".at").textContent === `after seq ${{seq}}`;
    return await ({PAINTED})(isShown) - began;
}}"""


def step(seq: int, result: str) -> list[events.Event]:
    """A turn at `seq`, and its one call."""
    args = {"path": f"src/module_{seq}.py"}
    use = {"type": "tool_use", "id": f"toolu_{seq}", "name": "read", "input": args}
    turn = events.ModelTurn(
        model="scripted",
        content=[{"type": "text", "text": f"Step {seq}: I will read the next file."}, use],
        calls=[events.RequestedCall(tool="read", provider_id=use["id"])],
        usage=events.Usage(input_tokens=1000 + seq, output_tokens=50),
        cost_usd=0.002,
        duration_ms=900,
    )
    call = {"call": f"{seq}.0", "tool": "read", "attempt": 1}
    return [
        turn,
        events.ToolIntent(**call, args=args, effect="read"),
        events.ToolResult(**call, status="ok", value=result, duration_ms=4),
    ]


def write_run(journal: Journal, run_id: str, length: int, result_bytes: int = 400) -> None:
    """One conversation of about `length` events, with no reset."""
    dice = random.Random(run_id)
    opening = first_event(
        services_of(journal), f"The goal of {run_id}", "reader", labels={"team": dice.randrange(9)}
    )
    session = claim(
        services_of(journal), read_to_claim(store_of(journal), run_id, opening), opening
    )
    assert session is not None
    with session, session.lock:
        seqs = range(session.state.seq + 1, length, 3)
        steps = [step(seq, dice.randbytes(result_bytes // 2).hex(" ", 4)) for seq in seqs]
        session.append_all([event for each in steps for event in each])
        session.finish(events.RunFinished(outcome="succeeded"))


@contextmanager
def served(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [*CLI, "serve", "--port", "0", "--journal"]
    with subprocess.Popen([*command, folder], stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            yield server.stdout.readline().split()[-1], psutil.Process(server.pid)
        finally:
            server.terminate()


def get(url: str) -> bytes:
    with build_opener(ProxyHandler({})).open(url) as response:
        return response.read()


def wait_until_listed(url: str) -> None:
    while json.loads(get(f"{url}page/status"))["reading"]:
        time.sleep(0.1)


def is_caught_up(folder: Path) -> bool:
    lags = subprocess.check_output([*CLI, "consume", "--lag", "--json", "--journal", folder])
    return not any(json.loads(line)["runs_behind"] for line in lags.splitlines())


def opened(browser: Browser, url: str, selector: str) -> tuple[Page, float]:
    """A page with an empty cache, and the milliseconds until it showed `selector`."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.goto(url, wait_until="commit")
    return page, shown_at(page, selector)


def shown_at(page: Page, selector: str) -> float:
    return page.evaluate(f"(s) => ({PAINTED})(() => document.querySelector(s))", selector)


def openings(browser: Browser, url: str, selector: str, count: int = OPENINGS) -> list[float]:
    times_ms = []
    for _ in range(count):
        page, took_ms = opened(browser, url, selector)
        page.close()
        times_ms.append(took_ms)
    return times_ms


def moves(browser: Browser, url: str, seqs: list[int]) -> list[float]:
    page, _ = opened(browser, url, ALL_READ)
    dice, times_ms = random.Random(0), []
    with closing(page):
        for seq in seqs:
            time.sleep(dice.uniform(0, MOVE_GAP_S_MAX))
            times_ms.append(page.evaluate(MOVE, seq))
    return times_ms


def cold_opening(browser: Browser, url: str, view: str, selector: str) -> tuple[float, float]:
    """The milliseconds until a run that is not in memory shows `selector`, and is all read."""
    for number in range(CacheSettings().runs_max):  # these evict it from the cache
        get(f"{url}page/runs/run-{number}")
    page, shown_ms = opened(browser, url + view, selector)
    with closing(page):
        return shown_ms, shown_at(page, ALL_READ)


def report(what: str, times_ms: list[float]) -> None:
    median, slowest = statistics.median(times_ms), max(times_ms)
    print(f"{what:<58} median {median:6.0f} ms, slowest {slowest:6.0f} ms of {len(times_ms)}")


def measure_views(browser: Browser, url: str, runs: int, length: int) -> None:
    view = "#/runs/long"
    run, jumps = url + view, random.Random(0).sample(range(1, length), MOVES)
    report(f"Fleet of {runs:,} runs", openings(browser, url, "tbody tr"))
    cold = [cold_opening(browser, url, view, LAST_ENTRY) for _ in range(COLD_OPENINGS)]
    report(f"Run of {length:,} events, not in memory: its end", [shown for shown, _ in cold])
    report("  all of it read, so that any seq can be shown", [read for _, read in cold])
    middle = (f"{view}?seq={length // 2}", f".at[data-seq='{length // 2}']")
    linked = [cold_opening(browser, url, *middle) for _ in range(COLD_OPENINGS)]
    report("  by a link to its middle", [shown for shown, _ in linked])
    report("The same run, in memory", openings(browser, run, LAST_ENTRY))
    back = list(range(length - 1, length - MOVES - 1, -1))
    report("Scrubber, one event back", moves(browser, run, back))
    report("Scrubber, to a random seq", moves(browser, run, jumps))
    report("  with the request", moves(browser, f"{run}?panel=request", jumps))
    report("Run with a 5 MB result", openings(browser, f"{url}#/runs/large", "div.call"))


def measure(browser: Browser, folder: Path, runs: int, length: int) -> None:
    began = time.monotonic()
    with served(folder) as (url, server):
        opened(browser, f"{url}#/runs/run-0", ".entry")[0].close()  # Chromium's own start
        wait_until_listed(url)
        print(f"All {runs:,} runs are listed {time.monotonic() - began:.1f} s after a first start.")
        [consumers] = server.children()
        for when in ("At once", "When the consumers have caught up"):
            print(f"{when}:")
            consumers.cpu_percent()
            measure_views(browser, url, runs, length)
            print(f"Meanwhile the consumers took {consumers.cpu_percent():.0f}% of a core.")
            while not is_caught_up(folder):
                time.sleep(LAG_ASKED_EVERY_S)
        print(f"The server holds {server.memory_info().rss / 1e6:,.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="200 runs, and 6,000 events")
    runs, length = (200, 6000) if parser.parse_args().quick else (10_000, 50_000)
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        sys.exit("Put chromium on PATH.")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        print(f"Writing {runs:,} runs, and one of {length:,} events.", flush=True)
        with Journal(scratch) as journal:
            for number in range(runs):
                write_run(journal, f"run-{number}", 5)
            write_run(journal, "large", 5, LARGE_RESULT_BYTES)
            write_run(journal, "long", length)
        browser = playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)
        with closing(browser):
            measure(browser, Path(scratch), runs, length)


if __name__ == "__main__":
    main()
