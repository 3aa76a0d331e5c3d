"""Access control. Every request goes to the test's own server, on 127.0.0.1."""

import pytest

from agent_journal.producer import Journal
from support.commands import printed
from support.web import TOKEN, ask_approval, serving

JSON = {"content-type": "application/json"}
APPROVE = ("/api/runs/r/approve", '{"call": "pay"}')


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        Journal(tmp_path_factory.mktemp("journal")) as journal,
        serving(journal, allowed_hosts=["Journal.example:8443"]) as site,
    ):
        ask_approval(journal, "r")
        yield site


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("[::1]:9000", 200),
        ("journal.example", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("other.example@localhost", 403),
        ("192.0.2.1", 403),
        ("[", 403),
        ("", 403),
    ],
)
def test_only_the_servers_own_names_are_answered(site, host, status):
    assert [site.ask(path, {"host": host}).status for path in ("/", "/api/runs")] == [status] * 2


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (JSON | {"origin": "https://other.example"}, 403),
        (JSON | {"origin": "http://127.0.0.1:1"}, 403),
        (JSON | {"origin": "null"}, 403),
        (JSON | {"sec-fetch-site": "cross-site"}, 403),
        ({"content-type": "text/plain"}, 415),
    ],
)
def test_a_page_of_another_origin_cannot_approve(site, headers, status):
    assert site.ask(APPROVE[0], headers, APPROVE[1]).status == status
    assert printed(site.journal, "answers", "r") == []


def test_the_servers_own_origin_and_its_proxys_are_allowed(site):
    for origin in (site.url.rstrip("/"), "https://journal.example:8443"):
        assert site.ask("/api/runs", {"origin": origin}).status == 200


@pytest.mark.parametrize("path", ["/", "/static/js/main.js", "/api/runs", "/nowhere"])
def test_every_response_has_the_content_security_policy(site, path):
    headers = site.ask(path).headers

    assert "default-src 'none'; script-src 'self';" in headers["content-security-policy"]
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert headers["x-content-type-options"] == "nosniff"


def test_only_the_pages_own_files_are_served(site):
    assert [site.ask(f"/static/{up}/auth.py").status for up in ("..", "%2e%2e")] == [404, 404]


def test_an_address_that_others_can_reach_needs_a_good_token(cli):
    outward = ("serve", "--host", "0.0.0.0", "--port", "0")

    assert "needs a token" in cli.fails(*outward, env={"AGENT_JOURNAL_TOKEN": ""})
    assert "at least 16" in cli.fails(*outward, "--token", "short")


def test_with_a_token_nothing_of_the_journal_is_given_without_it(journal):
    ask_approval(journal, "r")
    bearer = {"authorization": f"Bearer {TOKEN}"}
    wrong = [{}, {"authorization": "Bearer é"}, {"authorization": f"Bearer {TOKEN[:-1]}"}]

    with serving(journal, host="0.0.0.0", token=TOKEN) as site:
        for path in ("/api/runs", "/api/feed", "/page/runs/r", "/metrics"):
            assert [site.ask(path, headers).status for headers in wrong] == [401] * 3
        assert site.ask(APPROVE[0], JSON, APPROVE[1]).status == 401
        assert site.ask("/page/session", {}, "").status == 401
        assert [site.ask(path).status for path in ("/", "/healthz")] == [200, 200]
        assert site.ask("/metrics", bearer).status == 200
        assert site.ask("/metrics", bearer | {"host": "other.example"}).status == 403

        cookie = site.ask("/page/session", bearer, "").headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie and TOKEN not in cookie
        assert site.ask("/api/runs", {"cookie": cookie.partition(";")[0]}).status == 200
