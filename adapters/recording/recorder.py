"""Recording a program's traffic as turns and calls. The proxy and the middleware both use it."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from agent_journal.adapters.recording.conversations import sent_results
from agent_journal.adapters.recording.matching import Branch, with_whole_history
from agent_journal.adapters.recording.requests import Request
from agent_journal.adapters.recording.rules import Rule
from agent_journal.adapters.recording.runs import RecordedRun
from agent_journal.adapters.recording.subagents import Route, Sender, route
from agent_journal.producer import Journal, Policy
from agent_journal.producer.commands import set_limits
from agent_journal.producer.journal import services_of
from agent_journal.producer.ownership.controls import Controls, Interrupted
from agent_journal.producer.ownership.session import Aborting, Session, claim
from agent_journal.producer.redaction import Redactor
from agent_journal.producer.services import Services
from agent_journal.producer.steps.budgets import limit_names
from agent_journal.producer.steps.calls import begin_call, close_unrun
from agent_journal.producer.steps.children import begin_observed_child
from agent_journal.producer.steps.permits import STOPPED
from agent_journal.producer.steps.requests import CallRequest
from agent_journal.producer.steps.turns import Turn, begin_turn, record_input
from agent_journal.replay.calls import Call
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas.errors import (
    Fenced,
    JournalError,
    NotStorable,
    Paused,
    Unavailable,
    UsageError,
)
from agent_journal.schemas.events import Event, ModelTurn, RunStarted, ToolResult
from agent_journal.schemas.vocabulary import Outcome

# Past this many open sub-agents, the oldest that awaits no reply is finished to make room.
CHILDREN_OPEN_MAX = 200
# A key shorter than this is a placeholder, such as "test", and removing it would spoil the text.
CREDENTIAL_CHARS_MIN = 12
CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")
TOKEN_HEADER = "x-agent-journal-token"

log = logging.getLogger("agent_journal")


# The program runs its own tools, so only the approval rules apply to them.
OBSERVED_POLICY = Policy()


class Admitted(NamedTuple):
    """A request that has been recorded, and may be sent to the model."""

    run: RecordedRun
    branch: Branch
    turn: Turn
    is_gone: Callable[[], bool]
    """Whether the program has stopped waiting for the reply."""


class Recorder:
    """Owns a run, and the runs of its sub-agents, in a `with` statement. Threads may share it."""

    def __init__(
        self,
        journal: Journal | Services,
        run_id: str,
        started: RunStarted,
        *,
        parent: Session | None = None,
        rules: Sequence[Rule] = (),
        force: bool = False,
    ) -> None:
        """With `force`, the run is taken from a recorder that is still alive."""
        self.run_id = run_id
        self.rules = rules
        self.requests = 0
        """How many requests to a model have arrived."""
        self.halt: JournalError | None = None
        """Why the program was last refused, unless it has been served since."""
        self.hooked_sessions: set[str | None] = set()
        """The sessions of Claude Code whose hooks are known to work."""
        self.lock = threading.RLock()
        self.runs: list[RecordedRun] = []
        """The program's own run, and then those of its sub-agents that are open."""
        self._services = services_of(journal) if isinstance(journal, Journal) else journal
        self._started = started
        self._parent = parent
        self._force = force
        self._controls = parent.controls if parent else Controls()

    def __enter__(self) -> Self:
        run = self._services.store.read(self.run_id)
        if run.exists and not run.log.finished:
            self._check_can_continue(run.state)
        started = self._started.model_copy(update={"goal": self.clean(self._started.goal)})
        session = self._claim(run, started, self._parent)
        if session is None:
            raise UsageError(f"Run {run.id} has finished ({run.state.outcome}): choose another id.")
        self.runs.append(RecordedRun(session))
        try:
            self._take_over(started.limits)
        except BaseException as error:
            session.close(error)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        error = error or self.halt
        with self.lock:
            if not self.session.is_closed and isinstance(error, Paused | None):
                with suppress(JournalError):
                    self._finish_children()
                    self.runs[0].write_unsent()
            for recorded in reversed(self.runs):
                recorded.session.close(error)

    @property
    def session(self) -> Session:
        return self.runs[0].session

    @property
    def state(self) -> RunState:
        return self.session.state

    @property
    def counts_spend(self) -> bool:
        """Whether a limit on tokens or dollars applies to this run."""
        return bool(limit_names(self.session) & {"tokens", "cost_usd"})

    def poll(self) -> JournalError | None:
        """Apply new signals. Returns what stops the run now, if anything does."""
        try:
            with self.lock:
                self.check_stop(self.runs[0])
        except JournalError as stop:
            return stop
        return self.halt

    def finish(
        self, outcome: Outcome | None = None, reason: str | None = None, result: Any = None
    ) -> RunState:
        """With no `outcome`, the run has succeeded if the model's last reply asked for no tool."""
        with self.lock:
            self._finish_children()
            self.runs[0].finish(outcome, reason, result)
            return self.state

    def settle(self, status: int) -> None:
        """Finish the run according to its command's exit status, unless it is paused."""
        halt = self.halt
        if isinstance(halt, Unavailable | Fenced):
            self.session.release("error", str(halt))
            raise halt
        is_aborted = isinstance(self.poll(), Aborting)
        if isinstance(halt, Paused) and not is_aborted:
            return
        if halt is not None:
            self.finish("failed", str(halt))
        elif status != 0:
            self.finish("failed", failure_of(status))
        elif self.requests:
            self.finish("succeeded")
        else:
            self.finish("unknown", "no request to a model arrived")

    def hide(self, credential: str | None) -> None:
        """Keep a credential out of the journal, wherever it appears."""
        _hide(self._services.redactor, credential)

    def clean(self, value: Any) -> Any:
        return self._services.redactor.redact(value)

    def rule_for(self, tool: str, args: Any) -> Rule | None:
        return next((rule for rule in self.rules if rule.matches(tool, args)), None)

    def check_stop(self, recorded: RecordedRun) -> None:
        with pausing_on_shutdown():
            recorded.session.poll()

    def admit(
        self,
        request: Request,
        headers: Mapping[str, str],
        is_gone: Callable[[], bool] = lambda: False,
    ) -> Admitted:
        """Record what is new in a request. Raises a `JournalError` if it must not be sent on."""
        sender = Sender.of(headers)
        with self.lock:
            self.requests += 1
            hide_credentials(self._services.redactor, headers)
            branches = (
                branch for each in self.runs for branch in reversed(each.conversations.branches)
            )
            request = with_whole_history(branches, request)
            found = route(self.runs, request, sender)
            with self._halting(found.run), pausing_on_shutdown():
                recorded = self._start_child(found, request) if found.is_child else found.run
                if sender != Sender():
                    recorded.senders.add((sender.session, sender.agent))
                with recorded.session.lock:
                    recorded.catch_up()
                    # Results are written even if the request is refused: their tools have run.
                    results = sent_results(recorded.state, request, found.match)
                    events: list[Event] = [recorded.timed(each) for each in results]
                    update = recorded.conversations.ask(
                        recorded.state, request, found.match, events
                    )
                    record_input(recorded.session, update.events)
                    recorded.conversations = update.after
                turn = self._begin_turn(recorded, request)
                self._check_hooks(request, sender)
                self._finish_returned(recorded)
            self.halt = None
            recorded.awaiting.append(is_gone)
            return Admitted(recorded, update.branch, turn.__enter__(), is_gone)

    def deliver(self, admitted: Admitted, reply: dict[str, Any]) -> None:
        """Record a reply and its intents. Raises a `JournalError` if it must be withheld."""
        with self.lock, self._halting(admitted.run):
            if calls := self._record_reply(admitted, reply):
                self._begin_calls(admitted.run.session, calls)

    def keep_reported(self, recorded: RecordedRun, call: Call, result: ToolResult) -> None:
        """Keep a hook's result. The next request has the model's version, which is preferred."""
        recorded.unsent[call.id] = result

    def _check_can_continue(self, state: RunState) -> None:
        if state.start is not None:
            raise UsageError(f"Run {state.run_id} is durable: continue it with `record --durable`.")
        if state.agent != self._started.agent:
            raise UsageError(
                f"Run {state.run_id} is a run of {state.agent}, not of {self._started.agent}: "
                "choose another id."
            )

    def _take_over(self, limits: dict[str, float]) -> None:
        """Prepare a run that has just been claimed."""
        self._finish_orphans(self.state)
        if not limits.items() <= self.state.limits.items():
            set_limits(self._services, self.run_id, limits, None)

    def _record_reply(self, admitted: Admitted, reply: dict[str, Any]) -> list[Call]:
        """Returns the calls that it asks for."""
        recorded = admitted.run
        conversations = recorded.conversations

        def arrange(turn: ModelTurn) -> list[Event]:
            nonlocal conversations
            update = recorded.conversations.answer(recorded.state, admitted.branch, turn)
            conversations = update.after
            return update.events

        with recorded.session.lock:
            recorded.catch_up()
            known_calls = recorded.state.totals.tool_calls
            admitted.turn.complete(reply, arrange)
            recorded.conversations = conversations
        return recorded.state.calls_from(known_calls)

    def _begin_calls(self, session: Session, calls: list[Call]) -> None:
        """A call that needs approval is begun later, by its hook."""
        try:
            with pausing_on_shutdown():
                for call in calls:
                    if not self.rule_for(call.tool, call.args):
                        begin_call(
                            session, CallRequest(call.id, call.tool, call.args, OBSERVED_POLICY)
                        )
                session.check_stop()
        except Paused:
            close_unrun(session, [call for call in calls if not call.outcome], "skipped", STOPPED)
            raise

    def _begin_turn(self, recorded: RecordedRun, request: Request, name: str | None = None) -> Turn:
        if recorded is not self.runs[0]:
            self.check_stop(self.runs[0])
        turn = begin_turn(
            recorded.session, name=name, model=str(request.context.params.get("model"))
        )
        for usage, is_new in turn.warnings.items():
            if is_new:
                log.warning("Run %s has used %s.", self.run_id, usage)
        return turn

    def _check_hooks(self, request: Request, sender: Sender) -> None:
        if self.rules and request.context.tools and sender.session not in self.hooked_sessions:
            raise UsageError(
                "This request comes from no session whose hooks are running, so nothing would "
                "wait for approval: allow hooks in Claude Code's settings, or drop --approve."
            )

    @contextmanager
    def _halting(self, recorded: RecordedRun) -> Iterator[None]:
        """Note why the program is refused. A sub-agent's own stop does not stop its parent."""
        try:
            yield
        except JournalError as error:
            is_childs = recorded is not self.runs[0] and (
                recorded.state.stop is not None or isinstance(error, Fenced)
            )
            if not is_childs and not isinstance(error, NotStorable):
                if str(error) != str(self.halt):
                    log.warning("%s", error)
                self.halt = error
            raise

    def _claim(self, run: Run, started: RunStarted, parent: Session | None) -> Session | None:
        return claim(
            self._services,
            run,
            started,
            self._controls,
            force=self._force,
            parent=parent,
            is_observed=True,
        )

    def _start_child(self, found: Route[RecordedRun], request: Request) -> RecordedRun:
        self.check_stop(found.run)
        above = found.run.session
        intent = found.call.attempt.intent if found.call and found.call.attempt else None
        run_id, started = begin_observed_child(above, intent, None, request.prompt)
        session = self._claim(self._services.store.read(run_id), started, above)
        assert session is not None
        self.runs.append(RecordedRun(session, found.call))
        return self.runs[-1]

    def _finish_returned(self, asking: RecordedRun) -> None:
        """Finish each sub-agent that is done, once the call that started it has a result."""
        for child in self.runs[1:]:
            has_returned = child.call is not None and child.call.outcome is not None
            is_done = has_returned and (child.has_answered or child.is_aborted)
            if not is_done and len(self.runs) <= CHILDREN_OPEN_MAX:
                continue
            if not (child.session.children or child.awaiting or child is asking):
                self._finish_child(child)

    def _finish_children(self) -> None:
        root, *children = self.runs
        root.catch_up()
        for child in reversed(children):
            is_aborted = root.is_aborted and not child.has_answered
            self._finish_child(child, "aborted" if is_aborted else None)

    def _finish_child(self, child: RecordedRun, outcome: Outcome | None = None) -> None:
        with suppress(Fenced):
            child.finish(outcome)
        self.runs.remove(child)
        child.session.close()

    def _finish_orphans(self, state: RunState) -> None:
        """The sub-agents of an earlier recorder ended with it."""
        for run in map(self._services.store.read, state.children):
            session = (
                claim(self._services, run, force=True, is_observed=True) if run.exists else None
            )
            if session is not None:
                with session:
                    self._finish_orphans(session.state)
                    RecordedRun(session).finish(None, "its recorder stopped")


def failure_of(status: int) -> str:
    """How a command ended that did not exit with 0. A status of -N means signal N."""
    if status < 0:
        return f"the command was killed by signal {-status}"
    return f"the command exited with status {status}"


def hide_credentials(redactor: Redactor, headers: Mapping[str, str]) -> None:
    """Keep the credentials in a request's headers out of the journal, wherever they appear."""
    for name in (*CREDENTIAL_HEADERS, TOKEN_HEADER):
        _hide(redactor, headers.get(name))


def _hide(redactor: Redactor, credential: str | None) -> None:
    secret = (credential or "").strip().rpartition(" ")[2]  # without "Bearer"
    if len(secret) >= CREDENTIAL_CHARS_MIN:
        redactor.hide(secret)


@contextmanager
def pausing_on_shutdown() -> Iterator[None]:
    """A recorded program cannot be interrupted, so it is refused as if the run were paused."""
    try:
        yield
    except Interrupted:
        raise Paused("The process that records this run is stopping.", "shutdown") from None
