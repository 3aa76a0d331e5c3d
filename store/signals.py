"""Sending signals to a run, and reading back whether they were accepted."""

import getpass
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar, cast
from uuid import uuid4

from agent_journal.replay.decisions import late_alarms
from agent_journal.replay.run import Run
from agent_journal.schemas.base import now
from agent_journal.schemas.codec import encode
from agent_journal.schemas.errors import NoSuchRun, UsageError
from agent_journal.schemas.signals import Alarm, Answer, Command, Signal
from agent_journal.schemas.vocabulary import AnswerDecision
from agent_journal.store import topics
from agent_journal.store.store import Store
from agent_journal.store.topics import EntryReader
from agent_journal.streams import NoSuchTopic

SignalT = TypeVar("SignalT", bound=Signal)


@dataclass(frozen=True, slots=True)
class Decision:
    """The answer that won. `won` is False if another answer came before the caller's."""

    won: bool
    decision: AnswerDecision
    sender: str
    comment: str | None = None


def send(store: Store, run_id: str, signal: SignalT) -> SignalT:
    """Write a signal, filling in what its header lacks. Returns it as it was sent."""
    signal = _with_header(run_id, signal)
    store.prepare()
    try:
        store.sender.send(topics.of_run(run_id), [encode(signal)])
    except NoSuchTopic:
        raise UsageError(
            f"Run {run_id} is archived or deleted, so it cannot accept commands."
        ) from None
    return signal


def answer(store: Store, run: Run, reply: Answer) -> Decision:
    """Answer, and read back which answer came first. It needs no worker."""
    if not run.log.is_answered(reply.asked_seq):
        reply = _send_answer(store, run, reply)
    first = run.log.answers[reply.asked_seq]
    return decision_of(first, won=first.id == reply.id)


def decision_of(first: Answer, *, won: bool) -> Decision:
    return Decision(won, cast(AnswerDecision, first.decision), first.sender, first.comment)


def send_late(store: Store, run: Run, late: Answer) -> None:
    """Send the result of a worker that no longer owns the run, and raise any alarms it causes."""
    with suppress(NoSuchRun):
        _send_answer(store, run, late)
    for alarm in late_alarms(run):
        raise_alarm(store, run, alarm)


def _send_answer(store: Store, run: Run, reply: Answer) -> Answer:
    """Send an answer, and read it back into `run`. Unlike a command, it can follow archiving."""
    reply = _with_header(run.id, reply)
    with suppress(UsageError):
        send(store, run.id, reply)
    store.refresh(run)
    if reply.id not in run.log.signal_ids:
        store.append_to_archived(run.id, encode(reply))
        store.refresh(run)
    return reply


def wake_parents(store: Store, run: Run) -> None:
    """Mark a child's ancestors as needing a worker, since a child runs only inside its parent."""
    while (parent := run.state.parent) is not None and parent.relation == "child":
        run = store.read_summary(parent.run_id)
        if run.exists and not run.log.finished:
            send(store, run.id, Command(action="wake", origin="worker"))


def expire_questions(store: Store, run: Run) -> bool:
    """Answer the open questions whose time is up. Returns whether there were any."""
    unanswered = [asked for asked in run.unanswered_questions if asked.expires]
    if not unanswered:
        return False
    moment = datetime.fromtimestamp(store.streams.now_ms() / 1000, UTC)
    expired = [asked.seq for asked in unanswered if asked.expires and asked.expires <= moment]
    for seq in expired:
        expiry = Answer(
            id=f"expiry-{seq}", sender="clock", origin="clock", asked_seq=seq, decision="expired"
        )
        send(store, run.id, expiry)
    return bool(expired)


def raise_alarm(store: Store, run: Run, alarm: Alarm) -> None:
    """Publish an alarm to the fleet, and to the run if it can still act. Safe to repeat."""
    if alarm.id in run.log.signal_ids:
        return
    alarm = _with_header(run.id, alarm)
    store.prepare()
    # The fleet's copy goes first, since the run's copy is what marks the alarm as sent.
    store.sender.send(topics.ALARMS, [encode(alarm)], run.id)
    if not run.log.finished:
        send(store, run.id, alarm)


def read_alarms(store: Store, run_id: str | None = None) -> list[Alarm]:
    """Every alarm once, oldest first."""
    alarms: dict[tuple[str, str], Alarm] = {}
    for alarm in EntryReader(topics.ALARMS, Alarm, store.decoder).read_new(store.streams):
        if run_id in (None, alarm.run_id):
            alarms.setdefault((alarm.run_id, alarm.id), alarm)
    erased = store.catalog.deleted({alarm.run_id for alarm in alarms.values()})
    return [alarm for alarm in alarms.values() if alarm.run_id not in erased]


def _with_header(run_id: str, signal: SignalT) -> SignalT:
    header = {"id": signal.id or uuid4().hex, "sender": signal.sender or user_name(), "time": now()}
    return signal.model_copy(update=header | {"run_id": run_id})


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container can run under a uid with no name
        return f"uid {os.getuid()}"
