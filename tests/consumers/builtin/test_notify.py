"""Alarms and questions reach a real webhook."""

import json
import sqlite3
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent_journal.consumers import consumed
from agent_journal.consumers.builtin.notify import Notify
from agent_journal.consumers.view import view_path
from agent_journal.fleet.scripted import Refusal, call, say
from agent_journal.fleet.scripted.script import is_side_request
from agent_journal.producer import Agent, Budget, Paused, Recovery, ToolContext, tool
from agent_journal.producer.journal import store_of
from agent_journal.schemas import UsageError
from support import MODEL, wait_for
from support.commands import command
from support.fleet import consume, following, rows_of
from support.harness import Repo, Tasks, task
from support.web import go_silent


@tool(approval=True)
def deploy(to: str) -> None:
    """Deploy."""


@pytest.fixture
def webhook():
    """It answers with each of its `statuses`, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.on_post()
            status = server.statuses.pop(0) if server.statuses else 200
            if status == 200:
                server.received.append(body)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.send_header("Retry-After", server.retry_after)
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.received = [], []
        server.retry_after = "0"
        server.on_post = lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/s3cret"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def await_approval(journal, run_id, to="prod"):
    with suppress(Paused), journal.open_run(run_id, "Ship") as run:
        run.call("ship", deploy, {"to": to})


def loop(journal, run_id, finish):
    with journal.open_run(run_id, "Watch") as run:
        for n in range(5):
            run.call(f"check-{n}", tool(name="check")(lambda: "same"))
        if not finish:
            run.release()


def send(journal, webhook):
    with consumed(Notify(webhook.url), journal.address):
        pass
    return sorted((each["run_id"], each["kind"]) for each in webhook.received)


def test_the_alarms_and_open_questions_of_unfinished_runs_are_sent_once(journal, webhook, cli):
    await_approval(journal, "open")
    await_approval(journal, "answered")
    journal.approve("answered", "ship")
    loop(journal, "looping", finish=False)
    loop(journal, "over", finish=True)
    command(journal, "consume", "loops", "--until-idle")

    cli("consume", "notify", "--webhook", webhook.url, "--until-idle")

    assert send(journal, webhook) == [("looping", "repeat"), ("open", "approval")]
    assert any("`agent-journal approve open ship`" in each["text"] for each in webhook.received)


def test_each_alarm_of_a_run_that_is_being_followed_is_sent(journal, webhook):
    with following(journal, Notify(webhook.url)), journal.open_run("r", "Watch") as run:
        for sent, name in enumerate(("check", "probe", "ping"), start=1):
            for n in range(5):
                run.call(f"{name}-{n}", tool(name=name)(lambda name=name: name))
            command(journal, "consume", "loops", "--until-idle")
            run.call(f"after-{name}", tool(name=f"after_{name}")(lambda sent=sent: sent))
            wait_for(lambda sent=sent: len(webhook.received) == sent)

    assert [each["id"] for each in webhook.received] == [alarm.id for alarm in journal.alarms("r")]


def test_a_run_that_moves_to_another_machine_is_not_notified_again(journal, webhook):
    await_approval(journal, "before")
    send(journal, webhook)
    await_approval(journal, "after")

    consume(journal, Notify(webhook.url), rebuild=True)  # another machine starts with no view

    assert [each["run_id"] for each in webhook.received] == ["before", "after"]


def test_a_webhook_that_hangs_neither_locks_the_view_nor_stops_the_reading(journal, webhook):
    posted, may_answer = threading.Event(), threading.Event()
    webhook.on_post = lambda: (posted.set(), may_answer.wait())
    await_approval(journal, "first")

    with following(journal, Notify(webhook.url)):
        try:
            wait_for(posted.is_set)
            await_approval(journal, "second")
            wait_for(lambda: len(rows_of(journal, "notify", "SELECT * FROM outbox")) == 2)
            with closing(sqlite3.connect(view_path(store_of(journal), "notify"))) as db:
                db.execute("BEGIN IMMEDIATE")
            assert webhook.received == []
        finally:
            may_answer.set()


@tool(effect="read")
def check() -> str:
    """Check."""
    return "same"


def keeps_checking(request):
    return say("I cannot get further.") if is_side_request(request) else call("check")


def only_notice(journal, webhook, type):
    with consumed(Notify(webhook.url, "https://journal.example.com/"), journal.address):
        pass
    [notice] = [each for each in webhook.received if each["type"] == type]
    return notice


def test_a_pause_on_a_models_error_is_posted_with_the_errors_own_words(journal, webhook, model):
    model(Refusal(400, "invalid_request_error", "Your credit balance is too low."))
    Agent(MODEL).run(journal, "r", "Refund\norder A1")

    notice = only_notice(journal, webhook, "pause")

    happened, goal, _spent, remedy, link = notice["text"].splitlines()
    assert happened.startswith("Run r is paused: ")
    assert "Your credit balance is too low." in happened
    assert goal == "Its goal: Refund order A1."
    assert "`agent-journal resume r`" in remedy
    assert (notice["kind"], notice["url"]) == ("error", link)
    assert link == "https://journal.example.com/#/runs/r"


@pytest.mark.parametrize(
    ("options", "type", "phrases"),
    [
        (
            {"recovery": Recovery(ladder=["nudge", "ask"])},
            "question",
            ["is stuck", "I cannot get further.", "Tried so far: a warning to the model."],
        ),
        (
            {"recovery": Recovery(ladder=["nudge", "abort"])},
            "ending",
            ["was aborted by its recovery: ", "Tried so far", "`agent-journal replay r`"],
        ),
        (
            {"budget": Budget(steps=2)},
            "question",
            ["has spent its budget: 2 of 2 steps.", "`agent-journal budget r --steps N`"],
        ),
        (
            {"recovery": Recovery(check_in_cost_usd=1e-9)},
            "question",
            ["planned check-in", "Spent so far: $0.0", "on 1 model turn,"],
        ),
    ],
    ids=["stuck", "aborted", "budget", "check-in"],
)
def test_a_notice_is_plain_sentences(journal, webhook, model, options, type, phrases):
    model(keeps_checking)
    Agent(MODEL, [check], **options).run(journal, "r", "Watch the build")

    text = only_notice(journal, webhook, type)["text"]

    assert [phrase for phrase in [*phrases, "Watch the build"] if phrase not in text] == []
    assert '{"' not in text


def test_an_approval_says_why_it_is_asked_and_quotes_its_call_for_the_shell(journal, webhook):
    await_approval(journal, "r")
    journal.fork("r", 1, id="copy")
    journal.deny("r", "ship")
    with suppress(Paused), journal.open_run("copy") as run:
        run.call("ship; ls", tool(name="ship")(lambda: None))

    text = only_notice(journal, webhook, "question")["text"]

    assert "Why: this run is a fork." in text
    assert "`agent-journal approve copy 'ship; ls'`" in text


def test_a_silent_run_is_said_to_need_a_worker(journal, webhook):
    go_silent(journal, "quiet")
    wait_for(
        lambda: command(journal, "consume", "watchdog", "--until-idle") or journal.alarms("quiet")
    )

    text = only_notice(journal, webhook, "alarm")["text"]

    assert "the run needs a worker" in text
    assert "`agent-journal worker`" in text


def test_the_spend_includes_child_runs(journal, webhook, model):
    @tool(effect="idempotent")
    def research(ctx: ToolContext) -> str:
        """Research."""
        return ctx.child(Agent(MODEL), "Look").result

    model(lambda request: say("Found it."))
    with suppress(Paused), journal.open_run("r", "Ship") as run:
        run.call("research", research)
        run.call("ship", deploy, {"to": "prod"})
    [child] = journal.state("r").children

    text = only_notice(journal, webhook, "question")["text"]

    assert f"${journal.state(child).totals.cost_usd:.4f} with its child runs" in text


def test_a_plan_and_blocked_tasks_are_told_in_words(journal, webhook, cli, tmp_path):
    tasks = Tasks(cli, Repo(tmp_path / "repo"))
    plan = [task("login", "echo No such table; false")]
    cli(*tasks.args(plan, "true", "--id", "r"), status=3)
    send(journal, webhook)
    tasks(plan, "true", "--id", "r", status=3)
    send(journal, webhook)

    asks_for_plan, asks_to_retry = (each["text"] for each in webhook.received)

    assert "needs approval of its plan. Task login: Make login." in asks_for_plan
    assert "has only blocked tasks left. Task login: " in asks_to_retry
    assert "No such table" in asks_to_retry
    assert "Then run `agent-journal tasks --id r`." in asks_to_retry
    assert '{"' not in asks_for_plan + asks_to_retry


def test_a_failure_is_posted_but_not_what_a_person_did_or_a_success(journal, webhook):
    with journal.open_run("failed", "Ship") as run:
        run.finish("The warehouse is closed.", outcome="failed")
    with journal.open_run("fine", "Ship"):
        pass
    for run_id, stop in (("paused", journal.pause), ("aborted", journal.abort)):
        with suppress(Paused), journal.open_run(run_id, "Ship") as run:
            stop(run_id)
            run.call("check", check)

    assert send(journal, webhook) == [("failed", "failed")]
    assert "Run failed has failed: The warehouse is closed." in webhook.received[0]["text"]


@pytest.mark.parametrize(("hook", "type"), [("s3cret", "question"), ("x" * 26, None)])
def test_mattermost_is_not_sent_the_key_that_it_reserves(journal, webhook, hook, type):
    await_approval(journal, "r")
    webhook.url = webhook.url.replace("s3cret", hook)

    send(journal, webhook)

    [notice] = webhook.received
    assert (notice["notice_type"], notice.get("type")) == ("question", type)


def test_a_brief_failure_is_retried_at_once(journal, webhook):
    await_approval(journal, "r")
    webhook.statuses += [500, 429]

    assert send(journal, webhook) == [("r", "approval")]


@pytest.mark.parametrize("statuses", [[503] * 4, [404], [302]])
def test_a_notice_that_was_not_accepted_is_kept_for_later(journal, webhook, caplog, statuses):
    await_approval(journal, "r")
    webhook.statuses += statuses

    assert send(journal, webhook) == []
    assert send(journal, webhook) == [("r", "approval")]
    assert "s3cret" not in caplog.text


def test_a_question_that_is_answered_during_an_outage_is_not_sent(journal, webhook):
    await_approval(journal, "r")
    webhook.statuses.append(404)
    send(journal, webhook)

    journal.deny("r", "ship")

    assert send(journal, webhook) == []


def test_a_long_retry_after_is_respected(journal, webhook, caplog):
    await_approval(journal, "r")
    webhook.statuses.append(429)
    webhook.retry_after = "120"

    assert send(journal, webhook) == []
    assert "retried in 120 s" in caplog.text


def test_the_outbox_of_an_older_view_keeps_what_was_sent_and_what_was_not(journal, webhook):
    for run_id in ("sent", "waiting"):
        await_approval(journal, run_id)
    webhook.statuses += [404, 404]  # so that only the older view says what was sent
    with consumed(Notify(webhook.url), journal.address) as db:
        notices = db.execute("SELECT run_id, id, nullif(run_id = 'waiting', 0) FROM outbox")
        rows = notices.fetchall()
        db.execute("DROP TABLE outbox")
        db.execute(
            """CREATE TABLE outbox (
            run_id TEXT NOT NULL, id TEXT NOT NULL, failures INTEGER NOT NULL DEFAULT 0,
            due_s REAL DEFAULT 0, PRIMARY KEY (run_id, id))"""
        )
        db.executemany("INSERT INTO outbox VALUES (?, ?, 0, ?)", rows)
    webhook.statuses.clear()

    assert send(journal, webhook) == [("waiting", "approval")]


def test_an_agent_cannot_mention_or_link_in_slack(journal, webhook):
    await_approval(journal, "r", to="<!channel> & co")
    send(journal, webhook)

    assert "&lt;!channel&gt; &amp; co" in webhook.received[0]["text"]


@pytest.mark.parametrize("url", ["", "hooks/x", "ftp:x", "http://", "http://[", "http://:x/"])
def test_a_webhook_that_is_not_an_http_url_is_refused(url):
    with pytest.raises(UsageError, match="http"):
        Notify(url)
