"""A session: one process's ownership of one run, from its claim to its release."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from agent_journal.producer.ownership import claims, process
from agent_journal.producer.ownership.controls import Controls, Interrupted
from agent_journal.producer.ownership.heartbeats import Heartbeats
from agent_journal.producer.ownership.writer import Writer
from agent_journal.producer.services import Services
from agent_journal.replay import decisions
from agent_journal.replay.budgets import ChildrenSpend
from agent_journal.replay.calls import Call
from agent_journal.replay.log import LogFold
from agent_journal.replay.run import Fold, Run
from agent_journal.replay.state import RunState
from agent_journal.replay.waits import UNATTENDED
from agent_journal.schemas import values
from agent_journal.schemas.errors import JournalError, ModelError, Paused, Unavailable, describe
from agent_journal.schemas.events import (
    Event,
    QuestionAsked,
    RunFinished,
    RunStarted,
    SignalApplied,
)
from agent_journal.schemas.limits import fit
from agent_journal.schemas.signals import Alarm, Answer, Command, Signal, origin_of
from agent_journal.schemas.vocabulary import ReleaseReason
from agent_journal.store import signals

DETAIL_CHARS_MAX = 2000

EventT = TypeVar("EventT", bound=Event)
FoldT = TypeVar("FoldT", bound=Fold)

# The fields of events that hold what a program or a model said.
_CONTENT = ("system", "tools", "params", "content", "envelope", "args", "value", "data", "error")


class Aborting(Paused):
    """An abort is in effect. Whoever drives the run must now finish it."""


def urgency(pause: Paused) -> int:
    """Of the pauses of parallel steps, the one with the lowest number is reported."""
    if isinstance(pause, Aborting):
        return 0
    if pause.reason in ("in_doubt", "diverged"):
        return 1
    return 3 if pause.reason in UNATTENDED else 2


class Session:
    """As a context manager it releases the run, whatever ends the block. Threads may share it."""

    def __init__(
        self,
        services: Services,
        writer: Writer,
        controls: Controls,
        parent: "Session | None",
        is_observed: bool,
    ) -> None:
        self.services = services
        self.store = services.store
        self.redactor = services.redactor
        self.controls = controls
        self.parent = parent
        self.is_observed = is_observed
        """Another program asks the model and runs the tools. This session records and gates."""
        self.lock = writer.lock
        """Hold it to read the state and append as one action."""
        self.heartbeats = Heartbeats(writer, services.lease_s)
        self.children: dict[str, Session] = {}
        """The sessions of its child runs that are open now."""
        self.children_spend = ChildrenSpend()
        self.open_turns: set[object] = set()
        self.awaited: set[int] = set()
        """The questions that a step has found unanswered, and has not got past since."""
        self.paused_children: set[str] = set()
        self.hold_ms: int | None = None
        """What its release records as `hold_ms`."""
        self._writer = writer

    def __enter__(self) -> Self:
        if self._shut_down not in self.controls.releases:
            self.controls.releases.append(self._shut_down)
        if self.parent is not None:
            self.parent.children[self.run.id] = self
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        """Release the run with the reason that `error` gives, unless it is released or finished."""
        try:
            match error:
                case Paused():
                    self._wake_if_answered()
                    self.release(error.reason, str(error))
                case Unavailable():
                    pass  # another write would only wait as long again
                case Exception():
                    self.release("error", describe(error))
                case _:
                    self.release("shutdown")
        finally:
            claims.abandon(self._writer)
            with suppress(ValueError):
                self.controls.releases.remove(self._shut_down)
            if self.parent is not None:
                self.parent.children.pop(self.run.id, None)

    @property
    def run(self) -> Run:
        return self._writer.run

    @property
    def state(self) -> RunState:
        return self._writer.run.state

    @property
    def is_closed(self) -> bool:
        """Whether the run has been released, finished, or taken by another owner."""
        return self._writer.closed.is_set()

    @property
    def lineage(self) -> list["Session"]:
        """This session, its parent's, and so on up."""
        return [self, *(self.parent.lineage if self.parent else ())]

    # Writing

    def append(self, event: EventT) -> EventT:
        """Write one event, and return it as every reader will see it."""
        return cast(EventT, self.append_all([event])[0])

    def append_all(self, events: list[Event]) -> list[Event]:
        """Write events with one sync. Raises `Fenced` if the run has passed to another owner."""
        if self.is_observed:  # its traffic has not passed through the redactor anywhere else
            events = [self._redacted(event, _CONTENT) for event in events]
        return self._writer.append_all(events)

    def ask_once(self, question: QuestionAsked) -> None:
        """Ask, unless the same question is still open."""
        with self.lock:
            asked = [each.asked for each in self.state.open_questions.values()]
            if not any((each.kind, each.call) == (question.kind, question.call) for each in asked):
                self.append(question)

    def mark(self, marker: object, data: Any = None) -> None:
        """Set the run's progress marker."""
        text = values.as_text(marker) if isinstance(marker, str) else str(marker)
        progress = values.stored(self.redactor.redact(data))
        self.heartbeats.mark(self.redactor.redact_text(text), progress)

    def finish(self, ending: RunFinished) -> None:
        self.heartbeats.flush()
        self._writer.finish(ending)
        self.update_keys()  # requests that never got an intent are now withdrawn

    def release(self, reason: ReleaseReason, detail: str | None = None) -> None:
        """Release the run, if this session still owns it and the journal can be written."""
        with self.lock, suppress(JournalError):
            if not self.is_closed:
                self._writer.release(reason, detail and self.redact_detail(detail), self.hold_ms)

    def redact_detail(self, text: str) -> str:
        return fit(self.redactor.redact_text(text), DETAIL_CHARS_MAX)

    # Signals

    def refresh(self) -> None:
        """Read the signals that others have sent. An append does that too, at no cost."""
        self._writer.refresh()

    def send(self, signal: Answer | Command) -> None:
        """Send this run a signal, which takes its place in order with those of others."""
        signals.send(self.store, self.run.id, signal)
        self.refresh()

    def raise_alarm(self, alarm: Alarm) -> None:
        signals.raise_alarm(self.store, self.run, alarm)
        self.refresh()

    def apply_signals(self) -> None:
        """Turn the signals read so far into events, and close the calls that they decide."""
        with self.lock:
            written: list[Event] = []
            while events := self._pending_events():
                written += self._writer.append_all(events)
            calls = decisions.keyed_calls_in(written, self.state) if written else []
        if calls:
            self.update_keys(calls)

    def check_stop(self) -> None:
        """Raise if a pause, an abort or a shutdown forbids another step."""
        self.controls.check()
        if (stop := self.run.stop_before()) is not None:
            raise self._stopped_by(stop)
        if self.parent is not None:
            self.parent.refresh()
            try:
                self.parent.check_stop()
            except Paused:
                raise Paused(f"Its parent, run {self.parent.run.id}, has stopped.") from None

    def poll(self) -> None:
        """Read and apply new signals, and raise if one of them stops the run."""
        self.refresh()
        self.apply_signals()
        self.check_stop()

    def update_keys(self, calls: Iterable[Call] | None = None) -> None:
        """Publish what this run knows of its business keys, so that nobody waits for a consumer."""
        keys = self.services.keys
        with self.lock:
            keys.step(keys.entries_to_relay(self.run, calls), own=self.run)

    def watch(self, listener: Callable[[Event], None]) -> None:
        """Give `listener` the run's events so far, and from now on each as it is written."""
        with self.lock:
            if self.state.seq > self.run.log.handovers:
                for event in self.store.events(LogFold(self.run.id, self.store.decoder)):
                    listener(event)
            self._writer.listeners.insert(0, listener)

    def fold(self, kind: type[FoldT]) -> FoldT:
        """A further fold of the run's events. It stays with the run, for its next session too."""
        with self.lock:
            if kind not in self.run.folds:
                fold = kind()
                if self.state.seq > self.run.log.handovers:
                    for event in self.store.events(LogFold(self.run.id, self.store.decoder)):
                        if event.seq <= self.state.seq:
                            fold.feed(event, self.state)
                self.run.folds[kind] = fold
            return cast(FoldT, self.run.folds[kind])

    def _wake_if_answered(self) -> None:
        """A parallel step may have applied the answer that another step had paused for.

        With no signal pending, no worker would then take the run.
        """
        with self.lock, suppress(JournalError):
            if self.is_closed or self.is_observed or self.run.stop_before():
                return
            children = (self.store.read(run_id) for run_id in self.paused_children)
            is_answered = bool(self.awaited - self.state.open_questions.keys())
            if is_answered or any(child.has_pending_signals for child in children):
                self.send(Command(action="wake", sender="worker", origin="worker"))

    def _shut_down(self) -> None:
        self.release("shutdown")

    def _stopped_by(self, stop: Command) -> Paused:
        why = f" ({stop.comment})" if stop.comment else ""
        if stop.action != "pause":
            return Aborting(f"Run {self.run.id} was aborted by {stop.sender}{why}.")
        if origin_of(stop) == "budgets":
            return Paused(stop.comment or "", "budget")
        return Paused(
            f"Paused by {stop.sender}{why}: `agent-journal resume {self.run.id}` lets it continue."
        )

    def _pending_events(self) -> list[Event]:
        if not self.run.has_pending_signals:
            return list(decisions.pending_results(self.state))
        for alarm in decisions.late_alarms(self.run):
            signals.raise_alarm(self.store, self.run, alarm)
        return [self._applied(each.signal) for each in self.run.log.unapplied.values()]

    def _applied(self, signal: Signal) -> SignalApplied:
        """The sender may not know this agent's secrets, and the model must not get them."""
        is_text = not isinstance(signal, Command) or signal.action in ("message", "event")
        redacted = self._redacted(
            signal, ("value", "content", "comment") if is_text else ["comment"]
        )
        if values.canonical(redacted.model_dump()) == values.canonical(signal.model_dump()):
            return decisions.applied(signal)
        return decisions.applied(redacted).model_copy(update={"redacted": True})

    def _redacted(self, record: Any, fields: Iterable[str]) -> Any:
        present = [name for name in fields if getattr(record, name, None) is not None]
        update = {name: self.redactor.redact(getattr(record, name)) for name in present}
        return record.model_copy(update=update)


def claim(
    services: Services,
    run: Run,
    started: RunStarted | None = None,
    controls: Controls | None = None,
    *,
    force: bool = False,
    version: str | None = None,
    parent: Session | None = None,
    is_observed: bool = False,
) -> Session | None:
    """Start the run with `started`, or take it over. Returns None if it has finished.

    `run` must be up to date. Use the session in a `with` statement.
    """
    controls = controls or Controls()
    owner = process.this_process(services.lease_s)
    writer = claims.claim_writer(
        services.store,
        run,
        owner,
        started,
        force=force,
        version=version,
        on_event=controls.on_event,
    )
    return writer and Session(services, writer, controls, parent, is_observed)


def drive(
    services: Services,
    run: Run,
    started: RunStarted | None,
    controls: Controls,
    work: Callable[[Session], object],
    *,
    force: bool = False,
    version: str | None = None,
    parent: Session | None = None,
) -> RunState:
    """Claim the run and do `work`. Returns the state once the run has finished or is released."""
    while session := claim(
        services, run, started, controls, force=force, version=version, parent=parent
    ):
        with suppress(Paused, ModelError, Interrupted), session:
            work(session)
        run = session.run
        force = False
        # A signal that arrived just before the release would otherwise wait for another worker.
        if controls.stopping.is_set() or not _was_signalled_meanwhile(run):
            break
    return run.state


def _was_signalled_meanwhile(run: Run) -> bool:
    is_new = (each.after_seq >= run.log.claim_seq for each in run.log.unapplied.values())
    return run.state.status == "paused" and any(is_new)
