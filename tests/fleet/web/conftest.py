"""A server, a browser, and a page that fails its test if anything goes wrong in it."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from agent_journal.producer import Journal
from support.web import chromium, serving

expect.set_options(timeout=30_000)


@pytest.fixture
def site(tmp_path):
    """Each test has its own journal. A shared one would hold whatever runs came before."""
    with Journal(tmp_path / "site") as journal, serving(journal) as site:
        yield site


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """No test may leave a script's error, a breach of the policy, or a request to another host."""
    problems = []
    with closing(browser.new_context()) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda m: "Failed to load" in m.text or problems.append(m.text))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or problems.append(r))
        yield page
    assert problems == []
