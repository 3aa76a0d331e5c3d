"""Becoming a run's owner."""

from collections.abc import Callable

from agent_journal.producer.ownership import process
from agent_journal.producer.ownership.writer import Writer
from agent_journal.replay.run import Run, damaged
from agent_journal.schemas.codec import encode
from agent_journal.schemas.entries import CatalogEntry
from agent_journal.schemas.errors import Damaged, Fenced, RunBusy, UsageError
from agent_journal.schemas.events import Event, Owner, RunClaimed, RunReleased, RunStarted
from agent_journal.schemas.vocabulary import ClaimReason
from agent_journal.store import topics
from agent_journal.store.catalog import GONE
from agent_journal.store.store import Store

CLAIM_TRIES_MAX = 100

# A writer can stop without saying so in the log, as when the disk is full. Its own process knows.
_abandoned_tokens: set[str] = set()


def claim_reason(store: Store, run: Run) -> ClaimReason | None:
    """Why the run may be claimed now, or None while its owner lives."""
    owner = run.log.owner
    if owner is None:
        return "free"
    if run.log.owner_token in _abandoned_tokens or process.is_gone(owner):
        return "dead"
    return "expired" if store.streams.now_ms() - run.log.heard_ms > owner.lease_ms else None


def claim_writer(
    store: Store,
    run: Run,
    owner: Owner,
    started: RunStarted | None = None,
    *,
    force: bool = False,
    sync: bool = True,
    version: str | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> Writer | None:
    """Start the run with `started`, or take it over. Returns None if it has finished.

    `run` must be up to date, and from then on belongs to the writer.
    """
    for _ in range(CLAIM_TRIES_MAX):
        if run.log.finished:
            return None
        event = _next_claim(store, run, owner, started, force, sync, version)
        writer = Writer(store, run)
        writer.listeners += filter(None, [on_event])
        try:
            writer.append_all([event], sync=sync)
        except Fenced:
            continue  # something else took that seq, so decide again
        except BaseException:
            abandon(writer)
            raise
        return writer
    raise RunBusy(f"Run {run.id} changed under each of {CLAIM_TRIES_MAX} claims: try again.")


def create_queued(store: Store, run: Run, started: RunStarted) -> bool:
    """Start a run and leave it for a worker. Returns False if it exists already."""
    if run.exists:
        return False
    event = _next_claim(store, run, started.owner, started, force=False, sync=True, version=None)
    writer = Writer(store, run)
    try:
        writer.append_all([event, RunReleased(reason="queued")])
    except Fenced:
        return False  # another process has just started it
    finally:
        abandon(writer)
    return True


def abandon(writer: Writer) -> None:
    """Stop writing without a release, so that this process may claim the run again at once."""
    if not writer.closed.is_set():
        writer.closed.set()
        _abandoned_tokens.add(writer.token)


def _next_claim(
    store: Store,
    run: Run,
    owner: Owner,
    started: RunStarted | None,
    force: bool,
    sync: bool,
    version: str | None,
) -> RunStarted | RunClaimed:
    if run.log.damage:
        raise damaged(run)
    if run.state.unknown_events:
        unknown = run.state.unknown_events[0]
        raise Damaged(
            f"Run {run.id} holds a {unknown.type} event at seq {unknown.seq}, which this version "
            "does not know: upgrade agent-journal to resume it."
        )
    if run.state.half_forked:
        raise UsageError(
            f"Run {run.id} is a fork that is not completely copied: if `fork` has stopped, "
            "delete this run and fork again."
        )
    entry = store.catalog.entry(run.id)
    if entry is not None and entry.state in GONE:
        raise UsageError(f"Run {run.id} has been {entry.state}: choose another id.")
    if not run.exists:
        if started is None:
            raise store.no_such_run(run.id)
        encode(started)  # a goal that cannot be stored must leave no topic behind
        store.prepare()
        store.streams.create(topics.of_run(run.id).topic)
        if entry is None:  # before the first event, so that no run goes unlisted
            store.catalog.add(CatalogEntry(run_id=run.id, state="created"), sync=sync)
        return started
    if (reason := claim_reason(store, run)) is None and not force:
        raise _busy(run)
    store.prepare()
    return RunClaimed(owner=owner, reason=reason or "forced", agent_version=version)


def _busy(run: Run) -> RunBusy:
    owner = run.log.owner
    assert owner is not None
    return RunBusy(
        f"Run {run.id} is owned by process {owner.pid} on {owner.host}: stop that worker, wait "
        f"until it has been silent for {owner.lease_ms / 1000:g} s, or take over with --force "
        "(in Python, force=True)."
    )
