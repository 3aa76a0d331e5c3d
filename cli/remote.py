"""`--server`: answering through a running `serve`, which signs in the name of the token's user."""

import os
from dataclasses import asdict, fields
from typing import Any

import click
import httpx2

from agent_journal.cli.journals import open_journal
from agent_journal.consumers.outbox import http_url
from agent_journal.producer import Budget, Decision, Journal
from agent_journal.schemas.base import check_run_id
from agent_journal.schemas.errors import Unavailable, UsageError, describe

SERVER_VARIABLE = "AGENT_JOURNAL_SERVER"
TOKEN_VARIABLE = "AGENT_JOURNAL_TOKEN"
# Longer than the server waits for a broker that is down, so that its own error arrives.
TIMEOUT_S = 90.0


class Server:
    """The methods of `Journal` that answer a run, over the HTTP API."""

    def __init__(self, url: str, token: str) -> None:
        if http_url(url) is None:
            raise click.BadParameter("give the URL that `serve` prints.", param_hint="--server")
        if not (token.isascii() and token.isprintable()):
            raise UsageError(f"{TOKEN_VARIABLE} holds no token: copy it again.")
        self._url = url.strip().rstrip("/")
        self._headers = {"authorization": f"Bearer {token}"} if token else {}

    def approve(self, run_id: str, call: str, comment: str | None, **more: Any) -> Decision:
        return self._answer(run_id, "approve", call=call, comment=comment, **more)

    def deny(self, run_id: str, call: str, comment: str | None, **more: Any) -> Decision:
        return self._answer(run_id, "deny", call=call, comment=comment, **more)

    def resolve(self, run_id: str, call: str, **more: Any) -> Decision:
        return self._answer(run_id, "resolve", call=call, **more)

    def budget(self, run_id: str, budget: Budget, *, by: str | None) -> None:
        self._post(run_id, "budget", asdict(budget) | {"by": by})

    def _answer(self, run_id: str, action: str, **body: Any) -> Decision:
        reply = self._post(run_id, action, body)
        return Decision(**{field.name: reply[field.name] for field in fields(Decision)})

    def _post(self, run_id: str, action: str, body: dict[str, Any]) -> dict[str, Any]:
        url = f"{self._url}/api/runs/{check_run_id(run_id)}/{action}"
        given = {name: value for name, value in body.items() if value is not None}
        try:
            response = httpx2.post(url, json=given, headers=self._headers, timeout=TIMEOUT_S)
            reply = response.json()
        except (httpx2.HTTPError, ValueError) as error:
            raise Unavailable(
                f"No usable answer came from --server ({describe(error)}): check its URL, and "
                "that `serve` is running."
            ) from None
        match reply:
            case {"run_id": str()}:  # an answer that came too late has this too
                return reply
            case _ if response.status_code == 401:
                raise UsageError(f"The server needs your token: set {TOKEN_VARIABLE} to it.")
            case {"error": str() as message}:
                raise UsageError(message)
            case _:
                raise UsageError("What answers at --server is not `serve`: check its URL.")


def _remember(ctx: click.Context, _option: click.Parameter, url: str | None) -> None:
    ctx.meta[SERVER_VARIABLE] = url


server_option = click.option(
    "--server",
    metavar="URL",
    envvar=SERVER_VARIABLE,
    show_envvar=True,
    expose_value=False,
    callback=_remember,
    help=f"Send it through this `serve`, as the user whose token is in ${TOKEN_VARIABLE}.",
)


def journal_or_server() -> Journal | Server:
    """Where the command's answer goes."""
    url = click.get_current_context().meta.get(SERVER_VARIABLE)
    return Server(url, os.environ.get(TOKEN_VARIABLE, "").strip()) if url else open_journal()
