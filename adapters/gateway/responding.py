"""Carries out the recorder's steps for one request, over HTTP."""

import json
import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
import httpx2

from agent_journal.adapters.gateway.guard import Reconciling
from agent_journal.adapters.gateway.recorder import DurableRecorder
from agent_journal.adapters.gateway.steps import Ask, Give, Hold, Incoming
from agent_journal.adapters.recording.connection import (
    JSON,
    Connection,
    Headers,
    Refused,
    Threads,
    endpoint_of,
)
from agent_journal.adapters.recording.requests import ANTHROPIC, OPENAI, BadRequest, read_body
from agent_journal.adapters.recording.streaming import Stream
from agent_journal.adapters.recording.turns import ERROR_CHARS_MAX, SILENCE_S_MAX, PendingTurn
from agent_journal.adapters.recording.upstreams import (
    Forwarder,
    Upstream,
    end_to_end,
    is_event_stream,
    read_answer,
)
from agent_journal.replay import formats
from agent_journal.schemas.errors import ModelError

POLL_FIRST_S = 0.02
POLL_S_MAX = 0.5
# A reply is read for this long after its program has disconnected, so that a retry can have it.
ABANDONED_REPLY_S = 120.0
USER_CODE_THREADS_MAX = 256

_FORMATS = {
    "/messages": (formats.ANTHROPIC, ANTHROPIC),
    "/chat/completions": (formats.OPENAI_CHAT, OPENAI),
    "/responses": (formats.OPENAI_RESPONSES, OPENAI),
}
# These use a model in a way that the journal would not see.
_UNGUARDED = ("/completions", "/complete", "/batches", "/compact", "/messages", "/responses")
_THINKING = re.compile(rb"thinking|reasoning|signature|encrypted.content", re.IGNORECASE)
_EVENT_STREAM = (b"content-type", b"text/event-stream")

log = logging.getLogger("agent_journal")


class Target(NamedTuple):
    """Where a request goes. `format` is None if it is not a request to a model."""

    upstream: Upstream
    path: str
    format: formats.Format | None


def target_of(connection: Connection, path: str, upstreams: Mapping[str, Upstream]) -> Target:
    """`path` is below the base URL. Clients differ in whether they put /v1 there, so both work."""
    request = connection.request
    if "websocket" in request.headers.get("upgrade", "").lower():
        raise Refused(426, "invalid_request_error", "The gateway takes no websockets: use HTTP.")
    path = path.removeprefix("/v1") if path.startswith("/v1/") else path
    endpoint = endpoint_of(path)
    usual = ANTHROPIC if "anthropic-version" in request.headers else OPENAI
    format, provider = (
        _FORMATS.get(endpoint, (None, usual)) if request.method == "POST" else (None, usual)
    )
    if format is None and request.method == "POST" and endpoint.endswith(_UNGUARDED):
        raise BadRequest(
            f"The gateway cannot journal {endpoint}: use Messages, Chat Completions or Responses."
        )
    connection.format = format or connection.format
    return Target(upstreams[provider], f"/v1{path}" if provider == ANTHROPIC else path, format)


def read_guardable(data: bytes, format: formats.Format) -> dict[str, Any]:
    """A request's body. Raises `BadRequest` if it is none, or its calls could not be guarded."""
    body = read_body(data, format.name)
    sent = format.split_request(body)
    if not sent.messages and sent.continues is None:
        raise BadRequest("The request needs at least one message.")
    tools = body.get("tools") or []
    if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
        raise BadRequest("The request's `tools` must be a list of objects.")
    if (feature := format.unguardable(body)) is not None:
        raise BadRequest(f"The gateway cannot guard a request that uses {feature}: leave it out.")
    return body


class Responder:
    """The response to one request for a model."""

    def __init__(
        self,
        connection: Connection,
        target: Target,
        forwarder: Forwarder,
        journal_threads: Threads,
        user_threads: Threads,
    ) -> None:
        self._connection = connection
        self._target = target
        self._forwarder = forwarder
        self._journal = journal_threads
        self._user_code = user_threads
        self._own_answer: tuple[Headers, bytes] = ([], b"")
        """What is left to send of the model's own answer."""
        self._sent: dict[str, Any] | None = None
        """The reply with which the program's stream began."""
        self._active_at = time.monotonic()
        self._announced = ""

    async def respond(self, recorder: DurableRecorder, incoming: Incoming) -> None:
        poll_s = POLL_FIRST_S
        try:
            while True:
                match await self._journal.run(recorder.advance, incoming):
                    case Give() as give:
                        return await self._give(incoming, give)
                    case Ask() as ask:
                        if not await self._ask(incoming, ask):
                            return None
                    case Reconciling(run):
                        await self._user_code.run(run)
                    case Hold(pause, reply):
                        if pause is not None and str(pause) != self._announced:
                            self._announced = str(pause)
                            log.warning("%s", pause)
                        await self._keep_alive(incoming, reply)
                        await anyio.sleep(poll_s)
                        poll_s = min(POLL_S_MAX, 1.5 * poll_s)
        finally:
            incoming.asker.is_waiting = False

    async def _give(self, incoming: Incoming, give: Give) -> None:
        if give.reply is None:
            await self._finish(*self._own_answer)
        elif incoming.body.get("stream"):
            await self._finish(
                [_EVENT_STREAM], incoming.format.stream(give.reply, give.sent, incoming.body)
            )
        else:
            await self._finish([JSON], json.dumps(give.reply).encode())

    async def _finish(self, headers: Headers, data: bytes, status: int = 200) -> None:
        if self._connection.has_started:
            await self._connection.send(data, is_last=True)
        else:
            await self._connection.respond(status, headers, data)

    async def _keep_alive(self, incoming: Incoming, reply: dict[str, Any] | None = None) -> None:
        """A stream can begin only with the id of its reply, so until there is one, 102 is sent."""
        connection = self._connection
        if time.monotonic() - self._active_at < SILENCE_S_MAX or connection.is_gone():
            return
        self._active_at = time.monotonic()
        if reply is not None and incoming.body.get("stream") and not connection.has_started:
            self._sent = empty = incoming.format.with_calls(reply, {}, alone=True)
            incoming.relayed = None
            incoming.streamed = lambda: empty
            await connection.start(200, [_EVENT_STREAM])
            await connection.send(incoming.format.stream_start(reply))
        if connection.has_started:
            await connection.send(incoming.format.keep_alive(self._sent))
        else:
            connection.say_processing()

    async def _ask(self, incoming: Incoming, ask: Ask) -> bool:
        """Ask the model and record its reply. Returns False if the program was sent its error."""
        body = ask.body or incoming.body
        with_usage = incoming.format.asking_for_usage(body)
        is_changed = ask.body is not None or with_usage is not None
        data = json.dumps(with_usage or body).encode() if is_changed else self._connection.body
        turn = ask.turn
        try:
            with anyio.CancelScope() as scope:
                self._connection.on_gone = lambda: setattr(
                    scope, "deadline", anyio.current_time() + ABANDONED_REPLY_S
                )
                upstream, path, _ = self._target
                async with self._forwarder.send(self._connection, upstream, path, data) as response:
                    if not is_event_stream(response, body):
                        return await self._read_whole(incoming, ask, response)
                    turn.stream = Stream(
                        incoming.format.name, with_usage is not None, hides_calls=True
                    )
                    return await self._read_stream(incoming, turn, response)
            raise ConnectionResetError
        except BaseException as error:  # the journal records that the request failed
            await self._journal.run(turn.__exit__, type(error), error, error.__traceback__)
            raise

    async def _read_whole(self, incoming: Incoming, ask: Ask, response: httpx2.Response) -> bool:
        turn = ask.turn
        answer = await read_answer(response)
        await self._journal.run(turn.complete, response.status_code, answer)
        headers = end_to_end(response.headers.raw)
        if turn.reply is not None:
            if not incoming.body.get("stream"):
                incoming.relayed = turn
                self._own_answer = (headers, answer)
            return True
        # The program cannot remove thinking that the gateway has spliced in.
        is_about_thinking = response.status_code == 400 and _THINKING.search(answer)
        if is_about_thinking and ask.body and incoming.view and incoming.view.drop_thinking():
            return True
        if self._connection.has_started:
            said = answer[:ERROR_CHARS_MAX].decode(errors="replace")
            raise ModelError(f"The upstream answered {response.status_code}: {said}")
        await self._connection.respond(response.status_code, headers, answer)
        return False

    async def _read_stream(
        self, incoming: Incoming, turn: PendingTurn, response: httpx2.Response
    ) -> bool:
        """If the program's stream has begun already, this turn is added to it afterwards."""
        stream = turn.stream
        assert stream is not None
        is_relayed = not self._connection.has_started
        if is_relayed:
            incoming.relayed = turn
            incoming.streamed = stream.passed
            await self._connection.start(response.status_code, end_to_end(response.headers.raw))
        chunks = response.aiter_bytes()
        while not stream.ended and (chunk := await anext(chunks, None)) is not None:
            passed = turn.relay(chunk)
            with suppress(ConnectionResetError):  # the reply is paid for, and a retry can have it
                await (self._connection.send(passed) if is_relayed else self._keep_alive(incoming))
        rest = await self._journal.run(turn.end)
        await anext(chunks, None)  # a connection is reused only if it was read to its end
        if turn.reply is None:
            if not is_relayed:
                raise ModelError(f"No reply came: {stream.error or 'its stream ended early'}.")
            await self._connection.send(rest, is_last=True)
        elif is_relayed:
            self._own_answer = ([], rest)
            self._sent = turn.reply
            self._active_at = time.monotonic()
        return turn.reply is not None
