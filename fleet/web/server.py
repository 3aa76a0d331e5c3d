"""Starting and stopping the HTTP server and its consumers."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import uvicorn

from agent_journal.adapters.http_server import listen, resolve, stopped_by_signals, url_of
from agent_journal.adapters.tokens import check_can_listen
from agent_journal.consumers.builtin import built_in
from agent_journal.consumers.group import Factory
from agent_journal.fleet.consumer_process import WATCHERS, ConsumerProcess
from agent_journal.fleet.web.access import Access, TeamSettings
from agent_journal.fleet.web.auth import HostRules
from agent_journal.fleet.web.routes import application
from agent_journal.fleet.web.state import CacheSettings, ServerState
from agent_journal.producer import Journal
from agent_journal.producer.journal import store_of
from agent_journal.schemas.errors import Unavailable

DEFAULT_PORT = 8321
CONNECTIONS_MAX = 500
SHUTDOWN_GRACE_S = 1.0
WATCH_EVERY_S = 0.1


def serve(
    journal: Journal,
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    token: str | None = None,
    allowed_hosts: Sequence[str] = (),
    team: TeamSettings | None = None,
    consumers: Sequence[Factory] | None = None,
    on_ready: Callable[[str], object] | None = None,
    stopping: threading.Event | None = None,
    cache: CacheSettings | None = None,
) -> None:
    """Serve the page and the API until `stopping` is set or, on the main thread, until a signal.

    `consumers` are picklable factories of consumers to run in addition to the page's views. The
    default is the built-in consumers that need no settings. `on_ready` receives the page's URL.
    """
    stopping = stopping or threading.Event()
    family, address = resolve(host, port)
    team = team or TeamSettings()
    check_can_listen(host, address[0], needs_token=bool(token) or team.has_users)
    public_names = [urlsplit(team.public_url).netloc] if team.public_url else []
    hosts = HostRules(address[0], [*allowed_hosts, *public_names], host)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(family, address))
        access = Access(team, token, url_of(listener), journal.address)
        stack.enter_context(stopped_by_signals(stopping))
        store_of(journal).prepare()
        factories = [built_in(name) for name in WATCHERS] if consumers is None else consumers
        process = stack.enter_context(closing(ConsumerProcess(journal.address, factories)))
        state = ServerState(journal, process, cache or CacheSettings())
        config = uvicorn.Config(
            application(state, hosts, access),
            log_config=None,
            log_level=logging.ERROR,
            lifespan="off",
            ws="none",
            server_header=False,
            proxy_headers=False,
            limit_concurrency=CONNECTIONS_MAX,
        )
        server = uvicorn.Server(config)
        # On another thread, uvicorn does not install its own signal handlers.
        thread = threading.Thread(target=lambda: asyncio.run(_run_uvicorn(server, listener)))
        thread.start()
        try:
            if on_ready is not None:
                on_ready(url_of(listener))
            _wait_until_stopped(state, thread, stopping)
        finally:
            state.closing.set()
            server.should_exit = True
            thread.join()


async def _run_uvicorn(server: uvicorn.Server, listener: socket.socket) -> None:
    """Serve until told to exit, then disconnect the clients that have stopped reading."""
    serving = asyncio.create_task(server.serve([listener]))
    while not (serving.done() or server.should_exit):
        await asyncio.wait([serving], timeout=WATCH_EVERY_S)
    await asyncio.wait([serving], timeout=SHUTDOWN_GRACE_S)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await serving


def _wait_until_stopped(
    state: ServerState, server: threading.Thread, stopping: threading.Event
) -> None:
    """Raises if either part dies: without its consumers, the page would show stale data as live."""
    while not stopping.wait(WATCH_EVERY_S):
        if state.consumers.ended.is_set() or not server.is_alive():
            part = "consumers' process" if server.is_alive() else "HTTP server"
            raise Unavailable(f"The {part} has ended: start `serve` again. Nothing is lost.")
