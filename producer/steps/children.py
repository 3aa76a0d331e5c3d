"""The one way to start a child run: it is linked in its parent's log before it exists."""

import secrets
from hashlib import sha256

from agent_journal.producer.ownership.session import Session
from agent_journal.producer.ownership.starting import first_event
from agent_journal.replay.calls import REPEATABLE
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.events import Note, Parent, RunStarted, ToolIntent
from agent_journal.schemas.vocabulary import CHILD_STARTED

DEPTH_MAX = 16


def child_id(intent: ToolIntent, name: str) -> str:
    """The same for every attempt of the call, so that the child is found again."""
    digest = sha256(f"{intent.idempotency_key} {name}".encode(errors="backslashreplace"))
    return f"{intent.run_id[:88]}-{digest.hexdigest()[:10]}"


def begin_child(
    session: Session, intent: ToolIntent | None, name: str | None
) -> tuple[str, Parent]:
    """Link a child to the call that starts it. Returns the child's id and its `parent`.

    An observed program's child has no `name`, and its call may not be known.
    """
    if intent is not None and intent.effect not in REPEATABLE and not session.is_observed:
        raise UsageError(
            f'Declare {intent.tool} with effect="idempotent": a tool that starts a child run is '
            "run again to resume that child."
        )
    lineage = session.lineage
    if len(lineage) > DEPTH_MAX and not session.is_observed:
        raise UsageError(f"Child runs nest at most {DEPTH_MAX} deep: do this work directly.")
    if intent is not None and name is not None:
        run_id = child_id(intent, name)
    else:
        root = [each for each in lineage if each.is_observed][-1]
        run_id = f"{root.run.id[:88]}-{secrets.token_hex(5)}"
    with session.lock:
        if run_id not in session.state.children:
            about = [intent.seq] if intent else []
            session.append(Note(name=CHILD_STARTED, data=run_id, about=about))
        seq = intent.seq if intent else session.state.seq
    return run_id, Parent(run_id=session.run.id, seq=seq, relation="child")


def begin_observed_child(
    session: Session, intent: ToolIntent | None, name: str | None, goal: str
) -> tuple[str, RunStarted]:
    """`begin_child` for an observed program's sub-agent. Returns its id and its first event."""
    run_id, link = begin_child(session, intent, name)
    state = session.state
    return run_id, first_event(
        session.services, goal, state.agent, labels=state.labels, parent=link
    )
