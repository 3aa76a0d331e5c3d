"""Runs whose every event is chosen by the test."""

from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.producer.ownership.starting import first_event, read_to_claim
from agent_journal.schemas import (
    ContextStarted,
    MessageAdded,
    ModelTurn,
    RunFinished,
    ToolIntent,
    ToolResult,
)
from agent_journal.schemas.events import RequestedCall, Usage

from . import MODEL

USAGE = Usage(input_tokens=10, cache_read_tokens=80, cache_write_tokens=10, output_tokens=7)


def write_run(journal, run_id, events=(), *, outcome="succeeded", agent="clerk", **opening):
    """Write a run in one append. With no outcome it is left paused."""
    started = first_event(services_of(journal), "Refund order A1", agent, **opening)
    with claim(
        services_of(journal), read_to_claim(store_of(journal), run_id, started), started
    ) as session:
        if events:
            session.append_all(list(events))
        if outcome:
            session.finish(RunFinished(outcome=outcome))
        else:
            session.release("operator")


def refund_events(status="ok", tool="refund", value="refunded"):
    """Seqs 2 to 7 of a run: two turns at $0.25 and $0.50, with one call between them."""
    thought = {"type": "thinking", "thinking": "A1 is due.", "signature": "c2ln"}
    use = {"type": "tool_use", "id": "toolu_1", "name": tool, "input": {"order": "A1"}}
    definition = {"name": tool, "description": "Refund it.", "input_schema": {"type": "object"}}
    turn = {"model": MODEL, "usage": USAGE, "duration_ms": 1500}
    return [
        ContextStarted(
            reason="first",
            format="anthropic",
            system="Be brief.",
            tools=[definition],
            params={"model": MODEL},
        ),
        MessageAdded(role="user", content="Refund order A1", source="goal"),
        ModelTurn(
            content=[thought, use],
            calls=[RequestedCall(tool=tool, provider_id="toolu_1")],
            stop_reason="tool_use",
            cost_usd=0.25,
            **turn,
        ),
        ToolIntent(call="4.0", tool=tool, args={"order": "A1"}, effect="idempotent"),
        ToolResult(call="4.0", attempt=1, tool=tool, status=status, value=value, duration_ms=20),
        ModelTurn(
            content=[{"type": "text", "text": "Done."}],
            stop_reason="end_turn",
            cost_usd=0.5,
            **turn,
        ),
    ]
