"""A real server with its consumers' process, runs to show in it, and a real browser."""

import json
import shutil
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from decimal import Decimal
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pytest

from agent_journal.cli.resources import selecting
from agent_journal.consumers.query.selection import RunFilter
from agent_journal.fleet.web import serve
from agent_journal.producer import Journal, Paused, ToolFailed, tool
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.producer.ownership.starting import first_event, read_to_claim
from agent_journal.schemas import ToolIntent

from . import MODEL, unavailable, wait_for

TOKEN = "0123456789abcdef-token"
BIG = 2**63 + 1
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
AWKWARD = {
    "k\x00": "a\x00b",
    "half": "id-\ud83d",
    "floats": [float("nan"), float("inf"), float("-inf"), -0.0],
    "blob": b"\x80\x81",
    "when": datetime(2026, 1, 2, tzinfo=UTC),
    "price": Decimal("1.10"),
    "big": BIG,
    "markup": MARKUP,
    "turned": "safe\u202egnp.exe",
}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Answer(NamedTuple):
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return json.loads(self.text, parse_constant=pytest.fail)


class Site:
    """A client of the server at `url`."""

    def __init__(self, url, journal=None):
        self.url, self.journal, self.port = url, journal, urlsplit(url).port

    def ask(self, path, headers=None, body=None):
        with self.open(path, headers, body) as response:
            return Answer(response.status, response.headers, response.read().decode())

    def get(self, path):
        answer = self.ask(path)
        assert answer.status == 200, answer.text
        return answer.json

    def post(self, path, **fields):
        return self.ask(path, {"content-type": "application/json"}, json.dumps(fields))

    @contextmanager
    def open(self, path, headers=None, body=None):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            with closing(connection.getresponse()) as response:
                yield response

    def listed(self, run_id):
        """The run's row, once the progress view has read its last event."""
        wanted = (run_id, self.journal.state(run_id).seq)
        rows = lambda: self.get("/api/runs?limit=10000")["runs"]  # noqa: E731
        return wait_for(lambda: [r for r in rows() if (r["run_id"], r["seq"]) == wanted])[0]


@contextmanager
def serving(journal, consumers=(), **options):
    stopping, url = threading.Event(), Future()
    options |= {"consumers": consumers, "on_ready": url.set_result, "stopping": stopping}
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve, journal, port=0, **options)
        try:
            wait([url, server], return_when=FIRST_COMPLETED)
            yield Site(url.result() if url.done() else server.result(), journal)
        finally:
            stopping.set()
        server.result()


@contextmanager
def prefix_proxy(site, prefix):
    """A reverse proxy that serves `site` under `prefix`, and nothing else. Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            length = int(self.headers.get("content-length", 0))
            body = self.rfile.read(length) if self.command == "POST" else None
            path = "/" + self.path.removeprefix(prefix)
            with suppress(OSError), site.open(path, dict(self.headers), body) as response:
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.writelines(iter(response.read1, b""))
            return None

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()


def query(journal, ask, *more, **fields):
    """The result of a query of `consumers.query`, on the runs that pass `RunFilter(**fields)`."""
    with selecting(store_of(journal), RunFilter(**fields)) as selection:
        return ask(selection, *more)


def messages_of(response):
    """The id and data of each message of an event stream; with no data, the id alone."""
    fields = {}
    for line in response:
        name, _, text = line.decode().rstrip("\r\n").partition(": ")
        if name:
            fields[name] = text
        elif "id" in fields:
            data = fields.get("data")
            yield int(fields["id"]), data and json.loads(data, parse_constant=pytest.fail)
            fields = {}


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        unavailable("no chromium is on PATH")
    with (
        sync_playwright() as playwright,
        closing(
            playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)
        ) as browser,
    ):
        yield browser


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


@tool(effect="read")
def lookup(order: str) -> str:
    """Find an order."""
    if order == "missing":
        raise LookupError("no such order")
    return f"found {order}"


@tool(approval=True)
def refund(order: str, cents: int) -> str:
    """Refund an order."""
    return "refunded"


@tool(business_key=lambda args: f"ship:{args['order']}")
def ship(order: str) -> str:
    """Ship an order."""
    return "shipped"


def reply(words, *orders):
    """A model's reply that looks up `orders`."""
    uses = [
        {"type": "tool_use", "id": f"use-{order}", "name": "lookup", "input": {"order": order}}
        for order in orders
    ]
    return {
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": [{"type": "text", "text": words}, *uses],
        "stop_reason": "tool_use" if uses else "end_turn",
        "usage": {"input_tokens": 1000, "output_tokens": 50},
    }


def look_up(run, *orders):
    """A turn and a call for each order."""
    for order in orders:
        run.turn(f"think-{order}", lambda order=order: reply(f"Looking for {order}.", order))
        with suppress(ToolFailed):
            run.call(f"find-{order}", lookup, {"order": order})


def finished_run(journal, run_id, *orders, **labels):
    with journal.open_run(run_id, f"The goal of {run_id}", labels=labels) as run:
        look_up(run, *orders)
    return run.state


def ask_approval(journal, run_id, cents=500, order="A1", **labels):
    """Start or resume a run whose call `pay` needs approval."""
    with suppress(Paused), journal.open_run(run_id, "Refund an order", labels=labels) as run:
        run.call("pay", refund, {"order": order, "cents": cents})
    return journal.state(run_id)


def leave_in_doubt(journal, run_id, attempt=1):
    """A run whose owner went away between the intent of the call `charge` and its result."""
    opening = first_event(services_of(journal), "Charge a card", "program")
    with claim(
        services_of(journal), read_to_claim(store_of(journal), run_id, opening), opening
    ) as session:
        session.apply_signals()
        intent = ToolIntent(
            call="charge", tool="charge", args={"card": 7}, effect="at_most_once", attempt=attempt
        )
        return session.append(intent).seq


def go_silent(journal, run_id):
    """A run whose worker stops writing, with a lease that ends at once."""
    with Journal(journal.address, lease_s=0.1) as brief:
        opening = first_event(services_of(brief), "Go quiet", "program")
        session = claim(
            services_of(brief), read_to_claim(store_of(brief), run_id, opening), opening
        )
        session._writer.closed.set()


def returning(journal, run_id, value):
    """A finished run whose one call, an effect, returns `value`."""

    def fetch():
        """Fetch it."""
        return value

    with journal.open_run(run_id, f"Fetch {MARKUP}") as run, suppress(ToolFailed):
        run.call("fetch", fetch)
