"""Named users: roles, label scopes, sessions, and the name on an answer."""

import re
from contextlib import suppress
from functools import partial
from itertools import takewhile

import pytest

from agent_journal.consumers.builtin.detectors import Loops
from agent_journal.fleet.web import serve
from agent_journal.fleet.web.access import TeamSettings
from agent_journal.fleet.web.routes import PUBLIC, ROUTES
from agent_journal.producer import Journal, Paused
from agent_journal.schemas import UsageError
from support import wait_for
from support.team import Client, Team
from support.web import TOKEN, ask_approval, finished_run, lookup, messages_of, ship

ROLES = ("viewer", "approver", "operator", "admin")
# What each role adds to the one before. Every other route only reads.
WRITES = {
    "approver": {"approve", "deny", "resolve", "send"},
    "operator": {
        "say",
        "pause",
        "resume",
        "reset",
        "abort",
        "budget",
        "runs",
        "finish",
        "fork",
        "label-budget",
    },
}
OPEN_TO_ALL = {"/", "/healthz", "/page/sign-in", "/page/sso", "/page/sso/callback"}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    with Journal(folder / "journal") as journal, Team(folder).serving(journal) as team:
        yield team


def path_of(route, run_id):
    return re.sub(r"\{\w+\}", "1", route.path.replace("{run_id}", run_id))


def status_of(client, route, run_id="no-such-run"):
    body = "{}" if route.method == "POST" else None
    with client.open(path_of(route, run_id), {"content-type": "application/json"}, body) as reply:
        return reply.status


def lowest_role(route):
    if route.path in OPEN_TO_ALL:
        return PUBLIC
    action = route.path.rpartition("/")[2]
    if route.method == "GET" or action in ("session", "sign-out", "{action}"):
        return "viewer"
    return next(role for role, actions in WRITES.items() if action in actions)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_a_route_admits_its_role_and_those_above_it(team, route):
    needed = lowest_role(route)

    statuses = {role: status_of(team.client(role), route) for role in ROLES}
    strangers = [status_of(team.site, route), status_of(team.bearing("outdated"), route)]

    allowed = ROLES if needed == PUBLIC else ROLES[ROLES.index(needed) :]
    assert [role for role, status in statuses.items() if status == 403] == [
        role for role in ROLES if role not in allowed
    ]
    assert all(statuses[role] < 500 and statuses[role] != 401 for role in allowed)
    assert [status == 401 for status in strangers] == [needed != PUBLIC] * 2


def test_an_answer_has_the_signed_in_users_name_whatever_the_request_says(team):
    journal = team.site.journal
    ask_approval(journal, "named")

    refused = team.client("viewer").post("/api/runs/named/approve", call="pay")
    team.client("operator").post("/api/runs/named/say", text="Hurry.", by="the boss")
    answer = team.client("approver").post("/api/runs/named/approve", call="pay", by="the boss")

    assert refused.json == {
        "error": "This needs the role approver, and viewer has the role viewer."
    }
    assert answer.json["sender"] == "approver"
    ask_approval(journal, "named")
    senders = [each.sender for each in journal.events("named") if each.type == "SignalApplied"]
    assert senders == ["operator", "approver"]


def test_an_approver_answers_a_programs_question_and_sends_no_other_event(team):
    with suppress(Paused), team.site.journal.open_run("asking", "Ask") as run:
        run.ask("amount", "How much?")
    approver = team.client("approver")

    assert approver.post("/api/runs/asking/send", name="paid").status == 403
    assert approver.post("/api/runs/asking/send", name="amount", data=5).status == 200


def test_a_user_starts_runs_only_in_its_scope_and_under_its_own_name(team):
    team.add("support", "operator", labels={"team": ["support"]})
    start = partial(team.client("support").post, "/api/runs", agent="shop", goal="Refund")
    finished_run(team.site.journal, "not-supports")

    assert start(id="outside", labels={"team": "sales"}).status == 403
    assert "not-supports is taken" in start(id="not-supports").json["error"]
    assert start(id="inside", labels={"started-by": "admin"}).status == 201
    assert team.site.journal.state("inside").labels == {"team": "support", "started-by": "support"}


def test_a_new_user_a_new_role_and_a_removal_need_no_restart(team):
    team.add("temp", "viewer")
    clients = [team.client("temp"), team.signed_in("temp")]
    assert [each.get("/page/session")["role"] for each in clients] == ["viewer"] * 2

    team.edit("temp", role="operator")
    assert [each.get("/page/session")["role"] for each in clients] == ["operator"] * 2

    team.users.remove("temp")
    team.add("temp", "admin")
    assert [each.ask("/api/runs").status for each in clients] == [401, 401]


def test_a_cookie_is_worthless_once_altered_or_signed_out_and_cannot_renew_itself(team):
    browser, other = team.signed_in("admin"), team.signed_in("admin")
    altered = Client(team.site, {"cookie": browser.headers["cookie"] + "x"})

    assert altered.ask("/api/runs").status == 401
    assert browser.post("/page/session").status == 400
    assert browser.post("/page/sign-out").status == 204
    assert (browser.ask("/api/runs").status, other.ask("/api/runs").status) == (401, 200)


def test_an_open_feed_ends_when_its_user_is_removed(team):
    team.add("leaver", "viewer")
    with team.client("leaver").open("/api/feed") as feed:
        messages = messages_of(feed)
        next(messages)

        team.users.remove("leaver")
        finished_run(team.site.journal, "after-leaving")

        # It ends. Changes to other tests' runs may have been sent before the removal.
        assert "after-leaving" not in [row["run_id"] for _, row in messages if row]


def test_a_broken_file_of_users_admits_nobody_until_it_is_corrected(team):
    content = team.users.path.read_text()
    team.users.path.write_text(content[:-10])
    try:
        assert team.client("admin").ask("/api/runs").status == 503
    finally:
        team.users.path.write_text(content, encoding="utf-16")
    assert team.client("admin").ask("/api/runs").status == 200
    team.users.path.write_text(content)


def test_sessions_expire_guesses_are_limited_and_a_starter_can_be_barred(team, tmp_path):
    foreign = team.signed_in("admin").headers, team.tokens["admin"]
    journal = team.site.journal
    ask_approval(journal, "own", **{"started-by": "operator"})

    with Team(tmp_path).serving(journal, session_s=1, allows_self_approval=False) as strict:
        assert Client(strict.site, foreign[0]).ask("/api/runs").status == 401
        assert strict.bearing(foreign[1]).ask("/api/runs").status == 401

        browser = strict.signed_in("viewer")
        wait_for(lambda: browser.ask("/api/runs").status == 401)

        own = strict.client("operator").post("/api/runs/own/approve", call="pay")
        assert (own.status, "someone else must approve" in own.text) == (403, True)
        assert strict.client("approver").post("/api/runs/own/approve", call="pay").json["won"]

        guesses = [strict.bearing("guess").post("/page/session") for _ in range(10)]
        assert [each.status for each in guesses] == [401] * 9 + [429]
        assert 0 < int(guesses[-1].headers["retry-after"]) <= 60
        assert strict.client("admin").ask("/api/runs").status == 429
        assert strict.client("approver").ask("/api/runs").status == 200  # it has worked before


@pytest.mark.parametrize(
    ("options", "settings", "problem"),
    [
        ({"token": TOKEN}, {"users": "users.json"}, "would bypass the named users"),
        ({}, {"signing_key": "signing.pem"}, "need to know who answers"),
        ({}, {"users": "absent.json"}, "`agent-journal users add` creates the file"),
        ({}, {"users": "users.json", "signing_key": "public.pem"}, "must hold an Ed25519 private"),
    ],
)
def test_a_server_refuses_settings_that_protect_nothing(
    journal, tmp_path, options, settings, problem
):
    Team(tmp_path)
    paths = {name: tmp_path / file for name, file in settings.items()}

    with pytest.raises(UsageError, match=problem):
        serve(journal, port=0, team=TeamSettings(**paths), **options)


def busy_runs(journal, word, team_name):
    """Runs of each kind that a view shows, with `word` in all that they hold."""
    labels = {"team": team_name, f"{word}-key": word}
    finished_run(journal, f"{word}-done", word, **labels)
    ask_approval(journal, f"{word}-answered", order=word, **labels)
    journal.approve(f"{word}-answered", "pay", word, by=word)
    ask_approval(journal, f"{word}-answered", order=word, **labels)
    ask_approval(journal, f"{word}-asks", order=word, **labels)
    with (
        suppress(Paused),
        journal.open_run(f"{word}-loops", word, labels=labels, agent=word) as run,
    ):
        run.call("ship", ship, {"order": word})
        for number in range(6):
            run.call(f"again-{number}", lookup, {"order": word})


def body_of(client, path):
    """A feed never ends, so this takes its messages up to the one about the newest run."""
    with client.open(path) as reply:
        if "event-stream" not in reply.headers["content-type"]:
            return reply.read().decode()
        return b"".join(takewhile(lambda line: b"ours-last" not in line, reply)).decode()


def test_a_label_scope_holds_in_every_route(tmp_path):
    team = Team(tmp_path)
    team.add("scoped", "admin", labels={"team": ["ours", "third"]})
    with Journal(tmp_path / "journal") as journal, team.serving(journal, consumers=[Loops]):
        scoped, admin = team.client("scoped"), team.client("admin")
        admin.journal = scoped.journal = journal
        reads = [r for r in ROUTES if r.method == "GET" and r.role != PUBLIC and "{" not in r.path]
        paths = [f"{r.path}?after=0{more}" for r in reads for more in ("", "&search=found")]
        paths += [f"/api/spend?by={key}" for key in ("agent", "model", "day", "tool", "label:team")]

        def settled(word):
            busy_runs(journal, word, word)
            wait_for(lambda: word in admin.ask("/api/alarms").text)
            for path in ("/api/answers", "/api/effects", f"/api/runs?search=found%20{word}"):
                wait_for(lambda path=path: word in admin.ask(path).text)
            for run_id in journal.run_ids():
                admin.listed(run_id)

        def answers():
            return {path: scoped.ask(path).text for path in paths if "feed" not in path}

        settled("ours")
        alone = answers()
        settled("theirs")
        beside_others = answers()
        finished_run(journal, "ours-last", team="ours")

        assert all('"error"' not in text for text in alone.values())
        assert without_ages(beside_others) == without_ages(alone)
        assert "theirs" in body_of(admin, "/api/feed?after=0")
        assert "theirs" not in body_of(scoped, "/api/feed?after=0")
        for route in (each for each in ROUTES if "{run_id}" in each.path):
            assert status_of(scoped, route, "theirs-asks") == 404, route
        for path in ("/api/runs/theirs-ask", "/api/effects?run=theirs-loops"):
            assert scoped.ask(path).json == scoped.ask("/api/runs/theirs-asks").json
        assert scoped.ask("/api/runs/ours-done/diff?run=theirs-done").status == 404
        assert scoped.post("/api/runs/ours-done/fork", at=1, id="copy").status == 200
        assert journal.state("copy").labels["started-by"] == "scoped"
        assert scoped.get("/api/runs?label=team=theirs") == {"runs": []}


def without_ages(texts):
    return {path: re.sub(r'"\w+_s":[\d.e-]+', "", text) for path, text in texts.items()}
