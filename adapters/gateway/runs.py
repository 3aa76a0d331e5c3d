"""A durable run and its children, as one start of the program owns them."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from agent_journal.adapters.gateway.guard import GatewayOptions, Guard, is_unanswered, needs_person
from agent_journal.adapters.gateway.history import RunHistory, is_local, is_wanted
from agent_journal.adapters.gateway.routing import Router
from agent_journal.adapters.recording.connection import Refused
from agent_journal.adapters.recording.conversations import result_of
from agent_journal.adapters.recording.recorder import Recorder, failure_of
from agent_journal.adapters.recording.requests import Part, Request
from agent_journal.adapters.recording.runs import RecordedRun
from agent_journal.producer.commands import set_limits
from agent_journal.producer.ownership.session import Aborting, Session, claim
from agent_journal.producer.services import Services
from agent_journal.producer.steps.children import begin_observed_child
from agent_journal.producer.steps.doubts import ask_person
from agent_journal.producer.steps.escalation import Escalation
from agent_journal.producer.steps.permits import record_results, report_late
from agent_journal.replay.calls import REPEATABLE, Call
from agent_journal.replay.divergence import DIVERGED
from agent_journal.replay.log import LogFold
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState, pause_reason
from agent_journal.schemas.errors import (
    Damaged,
    Fenced,
    JournalError,
    NoSuchRun,
    Paused,
    Unavailable,
    UsageError,
)
from agent_journal.schemas.events import Note, RunStarted, ToolResult
from agent_journal.schemas.vocabulary import GATEWAY_REPORTED, GATEWAY_START, Outcome
from agent_journal.store.store import Store

_AGAIN = "start the program again"
_NO_RESULT = 'the program ended without sending its result; an output tool needs effect="local"'

log = logging.getLogger("agent_journal")


class Replaced(Refused):
    """A later start of the program has the run."""

    def __init__(self, run_id: str) -> None:
        message = (
            f"A later start of this program has taken over run {run_id}, so this one must stop."
        )
        super().__init__(409, "invalid_request_error", message)


class DurableRuns(Recorder):
    """Claims a run for one start of its program, and each child run once that is needed.

    Leaving its `with` statement releases them all, unfinished, for the next start.
    """

    def __init__(
        self,
        services: Services,
        run_id: str,
        started: RunStarted,
        options: GatewayOptions,
        start: str | None = None,
        *,
        force: bool = False,
    ) -> None:
        """`start` is new by default."""
        super().__init__(services, run_id, started, force=force)
        self.start = secrets.token_hex(8) if start is None else start
        self.options = options
        self._guard = Guard(options)
        self._owned: dict[RunHistory, tuple[RecordedRun, Escalation]] = {}
        self._follows_crash = False

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self.lock:
            with suppress(JournalError):
                self._write_hooked_results()
            for recorded in reversed(self.runs[1:]):
                recorded.session.release("shutdown")
                recorded.session.close()
            self.session.close(error or self.halt)

    def settle(self, status: int) -> None:
        """The command has ended. Unless it succeeded, the run is left open for its next start."""
        if isinstance(self.halt, Unavailable | Fenced):
            raise self.halt
        with self.lock, suppress(Paused):  # the run is released with that as its reason
            stop = self.poll()
            if isinstance(stop, Aborting) or (status == 0 and stop is None and self.requests):
                self.finish()
            elif stop is not None:
                self.halt = stop
            else:
                self._write_hooked_results()
                why = failure_of(status) if status else "no request to a model arrived"
                self.session.release("shutdown", f"Unfinished: {why}.")

    def finish(
        self, outcome: Outcome | None = None, reason: str | None = None, result: Any = None
    ) -> RunState:
        """End the run, or carry out its abort. Raises `Paused` if it cannot have succeeded."""
        with self.lock, self._halting(self.runs[0]):
            root = self._router.root
            self._write_hooked_results()
            self.runs[0].catch_up()
            if not self.runs[0].is_aborted and outcome != "failed":
                self._check_complete()
                output = self._accept_output(root)
                result = output if result is None else result
            for history in reversed(list(root.tree())):
                if history is not root and history.state.status != "finished":
                    is_cut_short = self.runs[0].is_aborted or outcome == "failed"
                    self._finish_child(self._own(history), "aborted" if is_cut_short else None)
            if self.runs[0].is_aborted:
                self._guard.abort(self.session)
            else:
                self.runs[0].finish(outcome or "succeeded", reason, result)
            self.halt = None
            return self.state

    def keep_reported(self, recorded: RecordedRun, call: Call, result: ToolResult) -> None:
        """The turn's other calls delay the next request, so a note guards against a kill."""
        super().keep_reported(recorded, call, result)
        others = (c for c in recorded.state.open_calls.values() if c.id not in recorded.unsent)
        is_delayed = any(other.seq == call.seq for other in others)
        has_child = any(history.children_of(call) for history in self._owned)
        if result.status == "ok" and needs_person(call) and is_delayed and not has_child:
            about = [each.intent.seq for each in call.attempts[-1:]]
            recorded.session.append(Note(name=GATEWAY_REPORTED, about=about, data=result.value))

    def _check_complete(self) -> None:
        """A program can exit with 0 after an error, so that alone does not show success."""
        self.check_stop(self.runs[0])
        if isinstance(self.halt, Paused):
            raise self.halt
        if paused := self._cut_off_child(self._router.root):
            raise childs_pause(paused)
        for history in self._router.root.tree():
            for call in filter(_is_open_effect, list(history.state.open_calls.values())):
                if call.attempts[-1].intent.effect in REPEATABLE:
                    raise Paused(f"Call {call.id} ({call.tool}) has no result: {_AGAIN}.", "error")
                with self._pausing(history):
                    raise ask_person(self._own(history).session, call, _NO_RESULT).pause
        if divergence := self._router.root.divergence:
            raise Paused(divergence, DIVERGED)
        own = [each for each in self._router.conversations if each.run is self._router.root]
        agents = [each for each in own if each.opening.tools] or own
        latest = max(agents, key=lambda each: each.asked_at, default=None)
        last_calls = (call for e in own if e.reply for call in e.run.calls_of(e.reply))
        is_held = any(is_wanted(call) and not is_unanswered(call) for call in last_calls)
        if is_held or (latest is not None and latest.awaits_reply):
            raise Paused(f"The program ended before its conversation did: {_AGAIN}.", "error")

    def _accept_output(self, history: RunHistory) -> Any:
        """No request brings an output tool's result. Close its call, and return its arguments."""
        open_calls = history.state.open_calls.values()
        outputs = [call for call in open_calls if is_local(call) and is_unanswered(call)]
        if not outputs:
            return None
        record_results(self._own(history).session, list(map(without_result, outputs)))
        return outputs[-1].args

    # Claiming

    def _check_can_continue(self, state: RunState) -> None:
        if state.start is None and (state.context is not None or state.calls):
            raise UsageError(
                f"Run {state.run_id} was not begun behind the gateway, so the gateway cannot "
                "resume it: choose another id."
            )
        if self.start != state.start and self.start in starts_of(state):
            raise Replaced(state.run_id)

    def _claim(
        self, run: Run, started: RunStarted | None, parent: Session | None
    ) -> Session | None:
        """Whoever owns a run may take its children."""
        if parent is None:
            self._follows_crash = run.log.owner is not None
        force = parent is not None or (self._force and run.state.start is not None)
        return claim(
            self._services,
            run,
            started,
            self._controls,
            force=force,
            parent=parent,
            is_observed=True,
        )

    def _take_over(self, limits: dict[str, float]) -> None:
        self._check_can_continue(self.state)  # another start may have come just before the claim
        root = RunHistory(self.state)
        self._attach(root, self.runs[0])
        _read_children(self._services.store, root)
        self._router = Router(root, self.start)
        if self._follows_crash:
            met = filter(self._router.has_met, self._router.conversations)
            self._router.undelivered = max(met, key=lambda each: each.asked_at, default=None)
        # The same command again must not undo a budget that has been raised since.
        first = self.state.started.limits if self.state.started else {}
        known = first.items() | self.state.limits.items()
        if changed := {name: limit for name, limit in limits.items() if (name, limit) not in known}:
            set_limits(self._services, self.run_id, changed, None)

    def _attach(self, history: RunHistory, recorded: RecordedRun) -> None:
        session = recorded.session
        history.state = session.state
        session.watch(history.feed)
        if session.state.start != self.start:
            session.append(Note(name=GATEWAY_START, data=self.start))
            self._settle_reported(session.state)
        self._owned[history] = (recorded, Escalation(session))

    def _settle_reported(self, state: RunState) -> None:
        """Give their results to the calls that had returned when an earlier recorder was killed."""
        reported = (each for each in state.notes if each.reserved_name == GATEWAY_REPORTED)
        values = {seq: note.data for note in reported for seq in note.about}
        for call in filter(is_unanswered, list(state.open_calls.values())):
            if (intent := call.attempts[-1].intent).seq in values:
                result = without_result(call).model_copy(update={"value": values[intent.seq]})
                report_late(self._services, intent, result)

    def _is_owned(self, history: RunHistory) -> bool:
        return history in self._owned and not self._owned[history][0].session.is_closed

    def _own(self, history: RunHistory, started: RunStarted | None = None) -> RecordedRun:
        """The run, which is claimed first if it is a child that is not owned yet."""
        if history.parent is not None and not self._is_owned(history):
            above = self._own(history.parent).session
            above.refresh()  # raises if this start no longer has the parent
            session = self._claim(self._services.store.read(history.state.run_id), started, above)
            if session is None:
                raise UsageError(f"Run {history.state.run_id}, a child of this run, has finished.")
            self.runs.append(RecordedRun(session))
            self._attach(history, self.runs[-1])
            self.runs[-1].call = history.call
        return self._owned[history][0]

    def _open_child(self, parent: RunHistory, call: Call, request: Request) -> RunHistory:
        """It is linked even if the run is stopped, so that its refusal cannot pass for a result."""
        above = self._own(parent).session
        number = len(parent.children_of(call))
        run_id, started = begin_observed_child(
            above, call.attempts[-1].intent, f"#{number}", request.prompt
        )
        child = RunHistory(RunState(run_id), parent)
        self._own(child, started)
        parent.children.append(child)
        return child

    # Pauses and results

    @contextmanager
    def _halting(self, recorded: RecordedRun) -> Iterator[None]:
        """Note what stops the program. One bad request does not, and a child's pause does."""
        try:
            yield
        except (Paused, Unavailable, Fenced, Damaged) as error:
            if str(error) != str(self.halt) and not isinstance(error, Fenced):
                log.warning("%s", error)
            if recorded is self.runs[0]:
                self.halt = error
            raise

    @contextmanager
    def _pausing(self, history: RunHistory) -> Iterator[None]:
        """A child's pause releases the child, and so pauses the whole tree."""
        try:
            yield
        except Paused as pause:
            if history.parent is None or not self._is_owned(history):
                raise
            recorded = self._owned[history][0]
            if isinstance(pause, Aborting):
                self._guard.abort(recorded.session)
                raise Refused(402, "billing_error", str(pause)) from None
            with suppress(Fenced):
                recorded.session.close(pause)
            self.runs.remove(recorded)
            raise

    def _cut_off_child(self, history: RunHistory, call: Call | None = None) -> RunHistory | None:
        """A run below this one, or below `call`, that this start has lost before it ended.

        Frameworks turn a sub-agent's error into a result of its call, which must not be recorded.
        """
        for child in history.children if call is None else history.children_of(call):
            for run in child.tree():
                is_paused = run.state.status == "paused"
                is_lost = (
                    call is not None and run.state.status != "finished" and not self._is_owned(run)
                )
                is_open = any(
                    self._router.has_met(c) and not c.has_ended for c in run.conversations.values()
                )
                if is_open and (is_paused or is_lost):
                    return run
        return None

    def _write_hooked_results(self) -> None:
        """Claude Code reports each result at once, so a kill need not leave the call in doubt."""
        for history in filter(self._is_owned, list(self._owned)):
            recorded = self._owned[history][0]
            calls = (recorded.state.open_calls.get(name) for name in recorded.unsent)
            ran = [
                c for c in calls if c and self._router.is_given(c) and not history.children_of(c)
            ]
            reported = (recorded.unsent[call.id] for call in ran)
            if results := [with_outcome(each) for each in reported if each.status == "ok"]:
                record_results(recorded.session, results)
            recorded.unsent.clear()


def childs_pause(child: RunHistory) -> Paused:
    state = child.state
    why = state.detail if state.status == "paused" else "It lost its connection to the gateway."
    return Paused(
        f"Its child, run {state.run_id}, is paused. {why} Then start the program again.",
        pause_reason(state, "error"),
    )


def with_outcome(result: ToolResult) -> ToolResult:
    """No result says that a call did not happen, since not every format has an error flag."""
    return result.model_copy(update={"happened": None if result.status == "error" else True})


def without_result(call: Call) -> ToolResult:
    """For a call that is done, though no request has brought its result."""
    attempt = len(call.attempts)
    return ToolResult(
        call=call.id, tool=call.tool, attempt=attempt, status="ok", happened=True, value="Done."
    )


def results_in(part: Part, calls: list[Call]) -> list[tuple[Call, ToolResult]]:
    """The results that a reply's part holds for these calls."""
    waiting = list(calls)
    found = []
    for sent in filter(None, map(part.format.read_result, part.results)):
        if call := next((each for each in waiting if each.provider_id == sent.call_id), None):
            waiting.remove(call)
            found.append((call, with_outcome(result_of(call, sent))))
    return found


def starts_of(state: RunState) -> list[str]:
    return [note.data for note in state.notes if note.reserved_name == GATEWAY_START]


def report_late_results(services: Services, run_id: str, start: str, request: Request) -> None:
    """Record what a start that has been replaced says of the calls that it was given."""
    state = services.store.read(run_id).state
    parents = [services.store.read(child).state.parent for child in state.children]
    started_children = {link.seq for link in parents if link}
    reply = next((part for part in reversed(request.parts) if part.is_reply), None)
    for call in state.calls if reply else ():
        for attempt in (each for each in call.attempts if each.start == start and not each.result):
            if reply and attempt.intent.seq not in started_children:
                for _, result in results_in(reply, [call]):
                    value = services.redactor.redact(result.value)
                    report_late(
                        services, attempt.intent, result.model_copy(update={"value": value})
                    )
    for child in state.children:
        report_late_results(services, child, start, request)


def _is_open_effect(call: Call) -> bool:
    return is_unanswered(call) and call.may_have_happened


def _read_children(store: Store, parent: RunHistory) -> None:
    for run_id in parent.state.children:
        child = RunHistory(RunState(run_id), parent)
        with suppress(NoSuchRun):  # its gateway died just after linking it
            for event in store.events(LogFold(run_id, store.decoder)):
                child.state.apply(event)
                child.feed(event)
            parent.children.append(child)
            _read_children(store, child)
