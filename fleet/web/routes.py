"""The ASGI application: every route with its role, and the HTTP status of each error."""

import hashlib
from collections.abc import Callable
from functools import partial
from os import PathLike, stat_result
from pathlib import Path
from typing import Any, Literal, NamedTuple

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import NotModifiedResponse, StaticFiles
from starlette.types import ASGIApp, Scope

from agent_journal.adapters.users import Role
from agent_journal.fleet.web import access, actions, api, auth, pages, params, sign_in
from agent_journal.fleet.web.http import Body, Query, error_reply, reply
from agent_journal.fleet.web.state import ServerState
from agent_journal.schemas.errors import Forbidden, JournalError, NoSuchRun, Unavailable, UsageError

STATIC = Path(__file__).with_name("static")

PUBLIC = "public"

_STATUSES = (
    (NoSuchRun, 404),
    (Forbidden, 403),
    (UsageError, 400),
    (Unavailable, 503),
    (JournalError, 409),
)


class RouteSpec(NamedTuple):
    """One route. Its handler takes the request and the parsed `model`, and returns JSON data or a
    `Response`. Handlers run on threads, so a slow one delays no other.
    """

    method: Literal["GET", "POST"]
    path: str
    role: Role | Literal["public"]
    """The lowest role that may use it. A public route needs no token, and shows no run."""
    handler: Callable[[Request, Any], Any]
    model: type[Query | Body] = Query

    async def respond(self, request: Request) -> Response:
        if self.role != PUBLIC:
            access.user_of(request).require_role(self.role)
        if "run_id" in request.path_params and access.user_of(request).labels:
            await run_in_threadpool(access.require_in_scope, request, request.path_params["run_id"])
        return await run_in_threadpool(self._call, request, await self.model.from_request(request))

    def _call(self, request: Request, parsed: Query | Body) -> Response:
        if isinstance(parsed, params.ActionBody) and (name := access.user_of(request).name):
            parsed = parsed.model_copy(update={"by": name})
        result = self.handler(request, parsed)
        return result if isinstance(result, Response) else reply(result)


class _PageFiles(StaticFiles):
    """Static files whose ETag is a hash of their content.

    Starlette's own ETag uses the size and modification time. Some installers give every file the
    same time, and a browser could then keep an old module after an upgrade.
    """

    def file_response(
        self,
        full_path: str | PathLike[str],
        stat_result: stat_result,
        scope: Scope,
        status_code: int = 200,
    ) -> Response:
        etag = f'"{hashlib.sha256(Path(full_path).read_bytes()).hexdigest()[:32]}"'
        response = FileResponse(full_path, status_code, {"etag": etag}, stat_result=stat_result)
        if etag in Headers(scope=scope).get("if-none-match", ""):
            return NotModifiedResponse(response.headers)
        return response


_FILES = _PageFiles(directory=STATIC, follow_symlink=True)  # some installers link each file


def _index(request: Request, _: Query) -> Response:
    path = STATIC / "index.html"
    return _FILES.file_response(path, path.stat(), request.scope)


def _unknown_action(_request: Request, _: Query) -> Response:
    names = (e.path.rpartition("/")[2] for e in ROUTES if issubclass(e.model, params.ActionBody))
    raise HTTPException(404, f"No such action: give one of {', '.join(names)}.")


ROUTES = (
    RouteSpec("GET", "/", PUBLIC, _index),
    RouteSpec("GET", "/healthz", PUBLIC, api.health),
    RouteSpec("GET", "/metrics", "viewer", api.metrics),
    RouteSpec("GET", "/api/runs", "viewer", api.runs, params.RunsQuery),
    RouteSpec("GET", "/api/runs/{run_id}", "viewer", api.run_state, params.StateQuery),
    RouteSpec("GET", "/api/runs/{run_id}/request", "viewer", api.next_request, params.StateQuery),
    RouteSpec("GET", "/api/runs/{run_id}/events", "viewer", api.events, params.EventsQuery),
    RouteSpec("GET", "/api/runs/{run_id}/feed", "viewer", api.run_feed, params.FeedQuery),
    RouteSpec("GET", "/api/runs/{run_id}/diff", "viewer", api.diff, params.DiffQuery),
    RouteSpec("GET", "/api/inbox", "viewer", api.inbox, params.StatusQuery),
    RouteSpec("GET", "/api/spend", "viewer", api.spend, params.SpendQuery),
    RouteSpec("GET", "/api/answers", "viewer", api.answers, params.AnswersQuery),
    RouteSpec("GET", "/api/effects", "viewer", api.effects, params.EffectsQuery),
    RouteSpec("GET", "/api/alarms", "viewer", api.alarms, params.StatusQuery),
    RouteSpec("GET", "/api/feed", "viewer", api.fleet_feed, params.FeedQuery),
    RouteSpec(
        "POST", "/api/runs/{run_id}/approve", "approver", actions.approve, params.ApproveBody
    ),
    RouteSpec("POST", "/api/runs/{run_id}/deny", "approver", actions.deny, params.AnswerBody),
    RouteSpec(
        "POST", "/api/runs/{run_id}/resolve", "approver", actions.resolve, params.ResolveBody
    ),
    RouteSpec("POST", "/api/runs/{run_id}/say", "operator", actions.say, params.SayBody),
    RouteSpec("POST", "/api/runs", "operator", actions.start, params.StartBody),
    RouteSpec("POST", "/api/runs/{run_id}/send", "approver", actions.send, params.SendBody),
    RouteSpec("POST", "/api/runs/{run_id}/finish", "operator", actions.finish, params.CommentBody),
    RouteSpec("POST", "/api/runs/{run_id}/pause", "operator", actions.pause, params.CommentBody),
    RouteSpec("POST", "/api/runs/{run_id}/resume", "operator", actions.resume, params.ResumeBody),
    RouteSpec("POST", "/api/runs/{run_id}/reset", "operator", actions.reset, params.CommentBody),
    RouteSpec("POST", "/api/runs/{run_id}/abort", "operator", actions.abort, params.AbortBody),
    RouteSpec("POST", "/api/runs/{run_id}/budget", "operator", actions.budget, params.BudgetBody),
    RouteSpec("POST", "/api/runs/{run_id}/fork", "operator", actions.fork, params.ForkBody),
    RouteSpec("POST", "/api/runs/{run_id}/{action}", "viewer", _unknown_action),
    RouteSpec("GET", "/page/sign-in", PUBLIC, sign_in.methods),
    RouteSpec("GET", "/page/sso", PUBLIC, sign_in.begin_sso, sign_in.SsoQuery),
    RouteSpec("GET", f"/{access.SSO_CALLBACK}", PUBLIC, sign_in.finish_sso, sign_in.CallbackQuery),
    RouteSpec("GET", "/page/session", "viewer", sign_in.session),
    RouteSpec("POST", "/page/session", "viewer", sign_in.sign_in),
    RouteSpec("POST", "/page/sign-out", "viewer", sign_in.sign_out),
    RouteSpec("GET", "/page/status", "viewer", pages.status),
    RouteSpec("GET", "/page/fleet", "viewer", pages.fleet, params.RunsQuery),
    RouteSpec("GET", "/page/inbox", "viewer", pages.inbox, params.ListQuery),
    RouteSpec("GET", "/page/choices", "viewer", pages.choices),
    RouteSpec("GET", "/page/spend", "viewer", pages.spend, params.SpendQuery),
    RouteSpec("GET", "/page/answers", "viewer", pages.answers, params.AnswersQuery),
    RouteSpec("GET", "/page/effects", "viewer", pages.effects, params.EffectsQuery),
    RouteSpec("GET", "/page/runs/{run_id}", "viewer", pages.outline),
    RouteSpec("GET", "/page/runs/{run_id}/moment", "viewer", pages.snapshot, params.SnapshotQuery),
    RouteSpec(
        "GET",
        "/page/runs/{run_id}/early-moment",
        "viewer",
        pages.early_snapshot,
        params.SnapshotQuery,
    ),
    RouteSpec("GET", "/page/runs/{run_id}/find", "viewer", pages.find, params.FindQuery),
    RouteSpec("GET", "/page/runs/{run_id}/closed", "viewer", pages.closed, params.ItemQuery),
    RouteSpec("GET", "/page/runs/{run_id}/diff", "viewer", pages.diff, params.DiffQuery),
    RouteSpec("GET", "/page/runs/{run_id}/budget", "viewer", pages.budget, params.BudgetQuery),
    RouteSpec(
        "POST",
        "/page/runs/{run_id}/label-budget",
        "operator",
        actions.label_budget,
        params.LabelBudgetBody,
    ),
)


def application(state: ServerState, hosts: auth.HostRules, rules: access.Access) -> ASGIApp:
    routes = [Route(each.path, each.respond, methods=[each.method]) for each in ROUTES]
    errors = (JournalError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(
        routes=[*routes, Mount("/static", _FILES)],
        exception_handlers=dict.fromkeys(errors, _handle_error),
    )
    app.state.server = state
    app.state.access = rules
    public = {each.path for each in ROUTES if each.role == PUBLIC}
    return auth.AuthMiddleware(app, hosts, rules.authenticator, public)


async def _handle_error(request: Request, error: Exception) -> Response:
    is_sso = request.scope["path"].startswith("/page/sso")
    refuse = partial(sign_in.refusal_page, request) if is_sso else error_reply
    match error:
        case NoSuchRun() if access.user_of(request).labels:
            # The usual message suggests a similar id, which may be outside the user's scope.
            return refuse(404, "No such run among those that you may see.")
        case HTTPException():
            return refuse(error.status_code, error.detail, error.headers)
        case JournalError():
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            return refuse(status, str(error))
        case _:
            return refuse(500, "The server failed. Its log has the cause.")
