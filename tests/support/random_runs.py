"""Random events, for tests that compare another view of a run with its fold."""

from agent_journal.schemas import Answer, Command
from agent_journal.schemas import events as e
from agent_journal.schemas.vocabulary import CHILD_STARTED, REARRANGED

OWNER = e.Owner(host="h", pid=1, process_started=0, lease_ms=1000, version="0")


def random_event(dice, state):
    """Any event that names what the run holds, whether or not a worker would write it now."""
    calls = state.calls
    call = dice.choice(calls[-4:]) if calls else None
    name = dice.choice([call.id, call.id, f"named-{state.seq}"]) if call else "first"
    about = {"call": name, "tool": "t", "args": call.args if call else {}}
    uses = [
        {"type": "tool_use", "id": f"u{n}", "input": {"n": n}} for n in range(dice.randrange(3))
    ]
    thinking = [{"type": "thinking", "thinking": "hm", "signature": "s"}] * dice.randrange(2)
    asked = [*state.open_questions, *(c.attempt.intent.seq for c in calls if c.attempt), 1]
    decision = dice.choice(["approve", "deny", "done", "not_done"])
    answer = Answer(asked_seq=dice.choice(asked), decision=decision)
    command = Command(
        action=dice.choice(["message", "budget"]), value="hi", limits={"steps": state.seq}
    )
    undoes = dice.choice([None, None, *state.calls_by_id])
    turn = e.ModelTurn(
        content=thinking + uses,
        calls=[e.RequestedCall(tool="t", provider_id=use["id"]) for use in uses],
        kept=dice.random() > 0.1,
        cost_usd=0.25,
        thread=dice.choice([None, None, None, "side"]),
    )
    intent = e.ToolIntent(**about, effect=dice.choice(["read", "at_most_once"]), compensates=undoes)
    result = e.ToolResult(
        call=name, attempt=1, status=dice.choice(["ok", "error"]), happened=True, value=state.seq
    )
    others = [
        e.MessageAdded(role="user", content=f"m{state.seq}", joined=dice.random() < 0.5),
        e.QuestionAsked(kind=dice.choice(["approval", "effect"]), **about),
        e.SignalApplied(signal="a", sender="s", answer=answer),
        e.SignalApplied(signal="c", sender="s", command=command),
        e.RunClaimed(owner=OWNER, reason="dead"),
        e.RunReleased(reason="approval"),
        e.Heartbeat(marker=str(state.seq), progress={"at": state.seq}),
        e.Note(name=CHILD_STARTED, data=f"child-{state.seq}"),
        e.ContextStarted(
            reason=dice.choice(["changed", "changed", "reset"]),
            format="anthropic",
            system=f"s{state.seq}",
            drops_thinking=True,
        ),
    ]
    edit = e.Note(
        name=REARRANGED,
        data=dice.randrange(len(state.conversation.items) + 2),
        about=dice.choices(range(1, state.seq + 1), k=dice.randrange(12)),
    )
    return dice.choice([turn, intent, result] * 3 + [edit] * 2 + others)
