"""For tests of recording: an upstream that can answer anything, and a program that needs no SDK."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from agent_journal.adapters.recording import Proxy, Recorder, upstreams_of
from agent_journal.fleet.scripted.anthropic_messages import AnthropicMessages
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.options import limits_of
from agent_journal.producer.ownership.starting import first_event
from agent_journal.schemas import NoSuchRun

from . import MODEL, wait_for

CHAT_MODEL = "gpt-4o"
KEY = "sk-test-0123456789abcdefghij"
TOOLS = [{"name": "lookup", "input_schema": {"type": "object"}}]


class Served:
    """A loopback server for responses that the scripted API cannot give, and for seeing headers.

    `answer(body)` returns a dict, a (status, headers, chunks), or the chunks of an event stream.
    """

    def __init__(self, answer):
        self.requests, self.headers, self.paths = [], [], []
        served = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                served.requests.append(body)
                served.headers.append(self.headers)
                served.paths.append(self.path)
                with suppress(ConnectionError):
                    self.reply(answer(body))

            do_GET = do_POST

            def reply(self, given):
                if isinstance(given, dict):
                    given = 200, {"Content-Type": "application/json"}, [json.dumps(given).encode()]
                elif not isinstance(given, tuple):
                    given = 200, {"Content-Type": "text/event-stream"}, given
                self.send_response(given[0])
                for name, value in given[1].items():
                    self.send_header(name, value)
                self.end_headers()
                for data in given[2]:
                    self.wfile.write(data)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def message_for(request, reply):
    """A reply as the body of a Messages response."""
    return AnthropicMessages().body({"messages": []} | request, reply)


def chat_call(tool, id, **args):
    function = {"name": tool, "arguments": json.dumps(args)}
    return {"id": id, "type": "function", "function": function}


def chat_says(words, *calls):
    message = {"role": "assistant", "content": words}
    return message | {"tool_calls": list(calls)} if calls else message


def sse(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def user(content):
    return {"role": "user", "content": content}


def answered(reply, result="found"):
    """A reply as a program sends it back, with a result for each of its calls."""
    uses = [block for block in reply["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": b["id"], "content": result} for b in uses]
    return [{"role": "assistant", "content": reply["content"]}, *([user(results)] if uses else ())]


class Program:
    """Speaks to the proxy as an agent would."""

    def __init__(self, recorder, proxy, client):
        self.recorder, self.proxy, self.client = recorder, proxy, client
        self.anthropic = proxy.environment()["ANTHROPIC_BASE_URL"]
        self.openai = proxy.environment()["OPENAI_BASE_URL"]

    @staticmethod
    def body(messages, **more):
        usual = {"model": MODEL, "max_tokens": 100, "system": "Be brief.", "tools": TOOLS}
        body = usual | {"messages": messages} | more
        return {key: value for key, value in body.items() if value is not None}

    def post(self, messages, headers=None, **more):
        url = f"{self.anthropic}/v1/messages"
        return self.client.post(url, json=self.body(messages, **more), headers=headers)

    def ask(self, messages, **more):
        response = self.post(messages, **more)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, messages):
        body = self.body(messages, stream=True)
        return self.client.stream("POST", f"{self.anthropic}/v1/messages", json=body)

    def chat(self, messages, **more):
        body = {"model": CHAT_MODEL, "messages": messages} | more
        return self.client.post(f"{self.openai}/chat/completions", json=body)


@contextmanager
def recording(journal, upstream, run_id="r", budget=None, **options):
    """A program behind a proxy whose only upstream is the given loopback server."""
    opening = first_event(services_of(journal), "the goal", "program", limits=limits_of(budget))
    with (
        Recorder(journal, run_id, opening, **options) as recorder,
        Proxy(recorder, upstreams_of({}, upstream.url)) as proxy,
        httpx2.Client(headers={"x-api-key": KEY}, trust_env=False, timeout=60) as client,
    ):
        yield Program(recorder, proxy, client)


def stored(journal, run_id="r"):
    """Every byte of a run's topic."""
    return b"".join(record.value for record in store_of(journal).records(run_id))


def awaiting(journal, run_id="r"):
    """The run's first call that needs approval, once the run exists and has one."""

    def found():
        with suppress(NoSuchRun):
            calls = journal.state(run_id).calls
            return next((c for c in calls if c.status == "awaiting_approval"), None)
        return None

    return wait_for(found, 120)


def events_of(journal, type, run_id="r"):
    return [event for event in journal.events(run_id) if event.type == type]
