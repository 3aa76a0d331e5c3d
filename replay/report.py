"""A run's closing report: the effects that it completed, and what a person must check."""

from collections.abc import Callable, Iterable
from typing import Any

from agent_journal.replay.calls import UNDO_PREFIX, Call
from agent_journal.replay.state import RunState
from agent_journal.schemas.events import RunFinished
from agent_journal.schemas.limits import truncate
from agent_journal.schemas.values import as_text
from agent_journal.schemas.vocabulary import Outcome

ARGS_CHARS_MAX = 200
# The report is one event, which must fit however long the run was.
LISTED_MAX = 200


def call_summary(call: Call) -> str:
    """A call in one line."""
    args = as_text(call.args)
    cut = truncate(args, ARGS_CHARS_MAX)
    return f"{call.tool} {cut} (call {call.id})"


def effects_done(state: RunState) -> list[Call]:
    """The effects of this run that happened, in the order in which they finished."""
    done = [
        call
        for call in state.calls
        if call.is_effect and call.happened and not call.id.startswith(UNDO_PREFIX)
    ]
    return sorted(done, key=lambda call: call.outcome.seq if call.outcome else call.seq)


def effects_to_undo(state: RunState) -> list[Call]:
    """Newest first. A fork never undoes its parent's effects."""
    return [
        call
        for call in reversed(effects_done(state))
        if call.attempt and call.attempt.intent.undoable and not call.undone
        if call.attempt.intent.seq > state.forked_at
    ]


def completed(state: RunState) -> list[str]:
    """A line for each of the latest effects, and for the last progress marker."""
    lines = _listed(state, effects_done(state), lambda c: call_summary(c) + (", undone" * c.undone))
    return lines + ([f"progress: {state.marker}"] if state.marker else [])


def doubts_at_end(state: RunState) -> list[Call]:
    """The calls that are in doubt if the run finishes now."""
    still_open = [call for call in state.open_calls.values() if call.may_have_happened]
    return list({call.id: call for call in state.doubts + still_open}.values())


def doubts_to_resolve(state: RunState) -> list[str]:
    return [_how_to_resolve(state, call) for call in doubts_at_end(state)]


def failed_effects(state: RunState) -> list[Call]:
    """The effects of this run that raised or timed out, and so may have acted first."""
    return [
        call
        for call in state.calls
        if call.outcome and call.may_have_happened and not call.unsettled
        if call.attempts[-1].intent.seq > state.forked_at
    ]


def outcomes_to_settle(state: RunState) -> list[Call]:
    """The calls whose outcome must be resolved before an undo can start."""
    failed = [call for call in failed_effects(state) if call.attempts[-1].intent.undoable]
    return [call for call in state.doubts + failed if not call.id.startswith(UNDO_PREFIX)]


def ending(
    state: RunState, outcome: Outcome, next_steps: Iterable[str] = (), **fields: Any
) -> RunFinished:
    """The last event of a run: what it completed, what is in doubt, and what to try next."""
    return RunFinished(
        outcome=outcome,
        completed=completed(state),
        next_steps=[*doubts_to_resolve(state), *next_steps],
        doubts=[call.id for call in doubts_at_end(state)],
        **fields,
    )


def unknown_outcomes(state: RunState) -> list[str]:
    """A line for each effect that failed without saying whether it had acted."""
    return _listed(state, failed_effects(state), lambda call: _how_to_resolve(state, call))


def abort_report(state: RunState, more_steps: Iterable[str] = ()) -> RunFinished:
    """The last event of an aborted run."""
    stop = state.stop
    reason = None
    if stop is not None:
        reason = f"aborted by {stop.sender}" + (f": {stop.comment}" if stop.comment else "")
    next_steps = [*more_steps, *unknown_outcomes(state)]
    if stop is not None and stop.action == "undo":
        standing = [call for call in effects_done(state) if not call.undone]
        by_hand = "Cannot be undone, so see to it by hand: {}."
        next_steps += _listed(state, standing, lambda call: by_hand.format(call_summary(call)))
    next_steps += [
        f"{'Did not complete' if call.attempts else 'Never ran'}: {call_summary(call)}."
        for call in state.calls_from(-20)
        if call.status == "skipped"
    ]
    last_turn = state.last_exchange.turn.seq if state.last_exchange else state.seq
    next_steps.append(
        f"Read it with `agent-journal replay {state.run_id}`; try again from before its last turn "
        f"with `agent-journal fork {state.run_id} --at {max(1, last_turn - 1)}`."
    )
    return ending(state, "aborted", next_steps, reason=reason)


def _how_to_resolve(state: RunState, call: Call) -> str:
    return (
        f"Find out whether {call_summary(call)} happened, then `agent-journal resolve "
        f"{state.run_id} {call.id} --done` or `--not-done`."
    )


def _listed(state: RunState, effects: list[Call], line: Callable[[Call], str]) -> list[str]:
    lines = [line(call) for call in effects[-LISTED_MAX:]]
    if earlier := len(effects) - len(lines):
        ledger = f"`agent-journal effects {state.run_id}`"
        lines.insert(0, f"{earlier:,} earlier effects are left out here: {ledger} lists them.")
    return lines
