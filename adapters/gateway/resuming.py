"""Bringing a restarted program up to date with a recorded conversation. No I/O.

Each exchange that has ended returns its own last reply. Calls that change only the program's
memory are given again, and so are those whose sub-agents were still working in the background.
"""

from typing import NamedTuple

from agent_journal.adapters.gateway.history import Conversation, RunHistory, is_local, is_wanted
from agent_journal.adapters.gateway.identity import quoted_prompt, tail_of
from agent_journal.adapters.gateway.routing import NO_START, Router
from agent_journal.adapters.gateway.splicing import View, align, last_turn
from agent_journal.adapters.gateway.steps import Incoming
from agent_journal.adapters.recording.requests import Request
from agent_journal.replay.calls import REPEATABLE, Call
from agent_journal.replay.divergence import DIVERGED
from agent_journal.replay.report import call_summary
from agent_journal.schemas.errors import Paused
from agent_journal.schemas.events import ModelTurn

_RESTARTED = (
    "The program that runs your tools was restarted. Every result above still holds, so repeat no "
    "call for that reason. What the program held in memory is lost, such as its variables, its "
    "working directory and its record of which files you have read."
)


class Diverged(Paused):
    """The program does not do what an earlier start did, so going on could repeat an effect."""

    def __init__(self, message: str) -> None:
        super().__init__(message, DIVERGED)


class Replay(NamedTuple):
    """A recorded turn to give again, with only these calls. Their results will be dropped."""

    turn: ModelTurn
    calls: list[Call]


class UpToDate(NamedTuple):
    """The program needs no more recorded replies."""

    has_new_prompt: bool = False


def catch_up(router: Router, incoming: Incoming, view: View) -> Replay | None:
    """The next recorded reply that the program needs. After the last, it is up to date."""
    conversation = view.conversation
    given = last_turn(conversation, incoming.places)
    prompt = incoming.prompt if given else None
    given = given or view.last_given  # a handoff has replaced the history
    if given and given is view.last_given and conversation.run.calls_of(given):
        is_last = any(each.turns[-1:] == [given] for each in conversation.exchanges)
        prompt = prompt if is_last else None  # the program adds a reminder to its results
    step = _next_replay(conversation, given, prompt)
    is_accepted = router.root.accepts_changes
    if step is None and not is_accepted:
        raise Diverged(
            f"The program's next message, {quoted_prompt(incoming.request)}, is not the one that "
            "an earlier start sent at this point. Start it with the same input."
        )
    if router.start == NO_START and not is_accepted:
        is_repeat = given is None and any(call.attempts for call in conversation.calls)
        if is_repeat or (isinstance(step, Replay) and step.calls):
            raise Diverged(
                "The program has sent an earlier request again, and without a start in its "
                "URL it cannot be resumed. Use /runs/RUN/starts/START."
            )
    if isinstance(step, Replay):
        incoming.places = [place or () for place in incoming.places]
        return step
    has_new_prompt = step is None or step.has_new_prompt
    _align(router, incoming, view, given, has_new_prompt)
    return None


def _align(
    router: Router, incoming: Incoming, view: View, given: ModelTurn | None, has_new_prompt: bool
) -> None:
    conversation = view.conversation
    request = incoming.request
    if not has_new_prompt:
        _drop_interjection(router, conversation, request)
    is_same_agent = _is_same_agent(router, incoming, conversation, given, has_new_prompt)
    view.replaced_agent = incoming.agent if is_same_agent and conversation.context else None
    is_level = given is not None and given is conversation.reply and (given.seq,) in incoming.places
    has_new_tail = has_new_prompt or is_level or not conversation.turns
    turns = [
        place if place and place[0] in conversation.run.turns else None for place in incoming.places
    ]
    incoming.places = align(
        view, request, turns, has_new_tail=has_new_tail, is_same_agent=is_same_agent
    )
    view.remember(request, incoming.places)


def _is_same_agent(
    router: Router,
    incoming: Incoming,
    conversation: Conversation,
    given: ModelTurn | None,
    has_new_prompt: bool,
) -> bool:
    """Whether the model is to get the recorded prompt and tools, as signed thinking needs."""
    offered = incoming.request.identity.tools
    if incoming.request.continues and not (offered or incoming.request.identity.instructions):
        return True  # the provider holds those too
    if not conversation.turns:
        return False
    last_calls = conversation.run.calls_of(given) if given and given is conversation.reply else []
    if conversation.start == router.start or any(map(is_local, last_calls)):
        return incoming.agent == conversation.agent  # or else it has just been handed off
    if has_new_prompt:
        return offered == conversation.tools
    missing = conversation.tools - offered
    if missing and not (conversation.has_ended or router.root.accepts_changes):
        raise Diverged(
            f"The conversation last had the tools {', '.join(sorted(missing))}, which the "
            'restarted program does not offer. If a handoff gave them, mark it effect="local".'
        )
    return True


def _next_replay(
    conversation: Conversation, given: ModelTurn | None, prompt: str | None
) -> Replay | UpToDate | None:
    """What follows the turn that the program was last `given`.

    `prompt` is what the user has said since. Returns None if an earlier start said something else.
    """
    exchanges = conversation.exchanges
    seq = given.seq if given else 0
    index = max(
        (at for at, e in enumerate(exchanges) if e.turns and e.turns[0].seq <= seq), default=0
    )
    if given is not None and prompt is not None:
        later = range(index + 1, len(exchanges))
        asked = next((at for at in later if exchanges[at].prompt == prompt), None)
        if asked is None:
            return None if any(exchanges[at].turns for at in later) else UpToDate(True)
        index = asked
    for exchange in exchanges[index:]:
        for turn in (each for each in exchange.turns if each.seq > seq):
            calls = conversation.run.calls_of(turn)
            is_open = turn is conversation.reply
            again = [c for c in calls if _is_given_again(conversation.run, c, is_open)]
            is_final = exchange is not exchanges[-1] and turn is exchange.turns[-1] and not calls
            if again or is_final:
                return Replay(turn, again)
    return UpToDate()


def _drop_interjection(router: Router, conversation: Conversation, request: Request) -> None:
    """Go back to before a message that the program added in the middle of the last exchange.

    It may have asked for a summary to compact its history with, which is not a final reply.
    """
    reply = conversation.reply
    if not conversation.interjected or (reply and reply.calls):
        return
    begin = len(conversation.history) - conversation.interjected - (reply is not None)
    first = conversation.run.part(request.context.format, conversation.history[begin])
    is_sent_again = any(part.key == first.key for part in request.parts[tail_of(request.parts) :])
    later = (each for each in router.conversations if each.began_at > conversation.asked_at)
    if not is_sent_again and not any(each.opening.tools for each in later):
        del conversation.history[begin:]
        conversation.interjected = 0


def lost_work(conversation: Conversation) -> list[Call]:
    """The background calls that ended with an earlier start, and cannot be resumed."""
    run = conversation.run
    return [c for c in conversation.calls if run.is_in_background(c) and not _can_restart(c)]


def restart_notice(lost: list[Call], missing_tools: frozenset[str]) -> str:
    """What the model is told when it first answers a restarted program."""
    lines = [_RESTARTED]
    lines += [
        f"The background work of {call_summary(call)} will send no notification. It may have "
        "stopped part of the way, or still be running: check before you start it again."
        for call in lost
    ]
    if missing_tools:
        lines.append(f"These tools are no longer available: {', '.join(sorted(missing_tools))}.")
    return "\n".join(lines)


def _is_given_again(run: RunHistory, call: Call, is_in_open_turn: bool) -> bool:
    if is_local(call):
        return not (is_in_open_turn and is_wanted(call))  # that one gets a new attempt
    return run.is_in_background(call) and _can_restart(call)


def _can_restart(call: Call) -> bool:
    return call.attempt is not None and call.attempt.intent.effect in REPEATABLE
