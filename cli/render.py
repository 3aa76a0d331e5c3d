"""Events, runs and views as text: one-line summaries, tables and transcripts."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from agent_journal.cli import output
from agent_journal.replay.calls import Call, Question
from agent_journal.replay.conversation import Exchange
from agent_journal.replay.formats import display_text, seen_by_model, speaker_of, text_of
from agent_journal.replay.recovery import AUDIT, REMEDY
from agent_journal.replay.render import unreadable
from agent_journal.replay.state import RunState
from agent_journal.replay.totals import add_known
from agent_journal.schemas import events
from agent_journal.schemas.events import MessageAdded, Note, ToolResult
from agent_journal.schemas.signals import Alarm
from agent_journal.schemas.values import as_text, plain

LINE_CHARS_MAX = 160
NOTE_CHARS_MAX = 60
LINES_MAX = 8
CHARS_MAX = 800
_NAME_MATCH = {"seq": None, "place": "name", "excerpt": None}
_INDENT = " " * 7


def event_line(event: events.Event) -> str:
    clock = event.time.astimezone().strftime("%H:%M:%S")
    return f"{event.seq:>5}  {clock}  {event.type:<14}  {event_summary(event)}".rstrip()


def event_summary(event: events.Event) -> str:
    """What an event says, in one short line."""
    return output.one_line(" ".join(filter(None, _words(event))), LINE_CHARS_MAX)


def status_of(status: str, reason: str | None, outcome: str | None) -> str:
    return outcome or (f"{status} ({reason})" if reason else status)


def print_ending(state: RunState, *, err: bool = False, is_silent: bool = False) -> None:
    """Print a run's status, and what to do about it."""
    status = "silent" if is_silent else status_of(state.status, state.reason, state.outcome)
    headline = f"Run {state.run_id}: {status}, at seq {state.seq}."
    output.echo(headline, err=err, bold=True, fg=output.colour_of(status))
    if is_silent and (owner := state.owner):
        stopped = f"process {owner.pid} on {owner.host} has stopped writing"
        output.echo(f"It needs a worker: {stopped}.", err=err)
    elif why := state.reason if state.outcome else state.detail:
        output.echo(why, err=err)
    completed = state.completed if state.outcome != "succeeded" else []
    for title, lines in (("Completed", completed), ("Next", state.next_steps)):
        if lines:
            output.echo(f"{title}:", err=err, bold=True)
        for line in lines:
            output.echo(f"  - {output.one_line(line)}", err=err)


def warn_of_unreadable(state: RunState) -> None:
    for place in unreadable(state):
        output.echo(f"Could not read {place}.", err=True, fg="yellow")


def totals_line(state: RunState) -> str:
    totals = state.totals
    count = output.count
    cost = output.dollars(totals.cost_usd, is_partial=state.lacks_cost)
    return (
        f"turns {totals.model_turns:,}, calls {totals.tool_calls:,}, errors "
        f"{count(totals.tool_errors)}, tokens in {count(totals.input_tokens)}, "
        f"out {count(totals.output_tokens)}, cost {cost}"
    )


def _words(event: events.Event) -> list[Any]:
    match event:
        case events.RunStarted():
            return [f"{event.agent}:", event.goal]
        case events.RunClaimed():
            return [f"by process {event.owner.pid} on {event.owner.host} ({event.reason})"]
        case events.RunReleased():
            return [event.reason, event.detail and f"- {event.detail}"]
        case events.RunFinished():
            return [event.outcome, event.reason and f"({event.reason})"]
        case events.Heartbeat():
            return [event.marker, event.activity]
        case events.ContextStarted():
            return [event.reason, isinstance(event.params, dict) and event.params.get("model")]
        case events.MessageAdded():
            return [f"{event.role}:", text_of(event.content)]
        case events.ModelTurn(kept=False):
            return ["discarded:", event.error]
        case events.ModelTurn():
            tools = ", ".join(call.tool for call in event.calls)
            return [tools and f"[{tools}]", text_of(event.content)]
        case events.ToolIntent():
            again = event.attempt > 1 and f"(attempt {event.attempt})"
            return [event.call, event.tool, again, as_text(event.args)]
        case events.ToolResult():
            source = event.source != "tool" and f"({event.source})"
            return [event.call, event.status, source, as_text(event.value)]
        case events.QuestionAsked(name=str()):
            until = event.expires and f"until {event.expires.astimezone():%Y-%m-%d %H:%M:%S}"
            return [event.kind, event.name, until, event.detail and as_text(event.detail)]
        case events.QuestionAsked():
            about = as_text(event.args if event.call else event.detail)
            return [event.kind, event.call, event.tool, event.business_key or about]
        case events.SignalApplied(answer=answer) if answer:
            return [
                f"{answer.decision} from {event.sender}",
                f"to {answer.asked_seq}",
                answer.decision == "amend" and as_text(answer.value),
                answer.comment,
            ]
        case events.SignalApplied(command=command) if command and command.action == "event":
            return [f"event {command.name} from {event.sender}", as_text(command.value)]
        case events.SignalApplied(command=command) if command:
            limits = command.limits and as_text(command.limits)
            said = command.comment or text_of(command.value)
            return [f"{command.action} from {event.sender}", limits, said]
        case events.SignalApplied(alarm=alarm) if alarm:
            summary = isinstance(alarm.evidence, dict) and alarm.evidence.get("summary")
            return [f"alarm {alarm.kind}:", summary and str(summary)]
        case events.Note():
            return [event.name, event.data is not None and as_text(event.data)]
        case _:
            return []


def runs_table(rows: list[dict[str, Any]]) -> output.Table:
    if rows and "match" in rows[0]:
        return _matches_table(rows)
    return output.table(
        ["RUN", "STATUS", ">SEQ", ">STEPS", ">TOKENS", ">COST", ">IDLE", "~NOW"],
        [
            (
                row["run_id"],
                _status(row),
                row["seq"],
                row["steps"],
                output.count(add_known(row["input_tokens"], row["output_tokens"])),
                output.dollars(row["cost_usd"], is_partial=row["unpriced_turns"] > 0),
                output.age(row["idle_s"]),
                output.one_line(_now(row), NOTE_CHARS_MAX),
            )
            for row in rows
        ],
    )


def effects_table(rows: list[dict[str, Any]]) -> output.Table:
    return output.table(
        ["RUN", "CALL", "TOOL", "STATUS", "~KEY", "~DETAIL"],
        [
            (
                *(row["run_id"], row["call"], row["tool"], row["status"], row["business_key"]),
                f"same as {row['duplicate_of']}"
                if row["duplicate_of"]
                else output.one_line(as_text(row["args"]), NOTE_CHARS_MAX),
            )
            for row in rows
        ],
    )


def _matches_table(rows: list[dict[str, Any]]) -> output.Table:
    return output.table(
        ["RUN", "STATUS", ">IDLE", ">AT", "IN", "~FIRST MATCH"],
        [
            (
                row["run_id"],
                _status(row),
                output.age(row["idle_s"]),
                *((row["match"] or _NAME_MATCH)[key] for key in ("seq", "place", "excerpt")),
            )
            for row in rows
        ],
    )


def _status(row: dict[str, Any]) -> str:
    if row["silent"]:
        return "silent"
    if row["status"] == "paused" and row["needs_worker"] and row["pending"]:
        return "needs a worker"
    return status_of(row["status"], row["reason"], row["outcome"])


def _now(row: dict[str, Any]) -> str:
    """The most important fact about a run, for the NOW column."""
    if row["unreadable"]:
        return f"unreadable at {row['unreadable'][0]}"
    if row["doubts"]:
        return f"in doubt: {', '.join(row['doubts'])}"
    if row["silent"]:
        return f"needs a worker: process {row['owner']['pid']} has stopped writing"
    if row["pending"]:
        sent = ", ".join(f"{each['action']} from {each['sender']}" for each in row["pending"])
        return f"not applied yet: {sent}"
    if row["status"] == "paused" and row["needs_worker"]:
        return "answered; needs a worker"
    marker = row["marker"] and f"[{row['marker']}]"
    return " ".join(filter(None, (marker, row["activity"] or row["detail"] or row["goal"])))


class _Remark(NamedTuple):
    seq: int
    text: str


Item = MessageAdded | Exchange | ToolResult | Call | _Remark


def print_state(state: RunState, full: bool = False, *, is_silent: bool = False) -> None:
    output.echo(f"Goal: {cut(state.goal, full)}", bold=True)
    labels = "".join(f", {key}={value}" for key, value in state.labels.items())
    output.echo(f"Agent {state.agent}{labels}", dim=True)
    if state.parent and state.forked_at:
        output.echo(f"Forked from {state.parent.run_id} at seq {state.forked_at}", dim=True)
    if state.context and (prompt := text_of(state.context.system)):
        output.echo(f"Prompt: {cut(prompt, full)}", dim=True)
    items = sorted(_items_of(state), key=_seq_of)
    output.echo_all(line for item in items for line in _lines_of(item, full))
    output.echo("")
    if state.input is not None and state.result is not None:  # an agent's is its last reply
        output.echo(f"Result: {cut(as_text(state.result), full)}")
    print_ending(state, is_silent=is_silent)
    output.echo(totals_line(state), dim=True)


def request_text(state: RunState) -> str:
    """The model's next request, as JSON in which nothing can act on a terminal."""
    return json.dumps(plain(state.request), indent=2).replace("\x7f", "\\u007f")


def summary_of(alarm: Alarm) -> str:
    evidence = alarm.evidence
    return as_text(evidence.get("summary", "") if isinstance(evidence, dict) else evidence)


def _items_of(state: RunState) -> list[Item]:
    """The conversation, the calls that a program made by itself, and what the journal did."""
    items, context, since = state.conversation.items, state.context, 0
    remarks = [_Remark(a.at_seq, f"alarm {a.kind}: {summary_of(a)}") for a in state.alarms]
    remarks += filter(None, map(_remark_on, state.notes))
    remarks += map(_remark_on_wait, state.waits)
    if context and (context.reason in ("reset", "compaction") or context.handoff):
        since = _seq_of(items[0]) - 1 if items and context.reason == "changed" else context.seq
        earlier = f"`replay {state.run_id} --to {since - 1}` shows the one before"
        remarks.append(_Remark(since, f"a new conversation begins: {earlier}"))
    items = [*items, *_sub_agents_of(state, since)]
    in_turns = {id(call) for item in items if isinstance(item, Exchange) for call in item.calls}
    named = [call for call in state.calls if id(call) not in in_turns and call.seq > since]
    return [*items, *named, *remarks]


def _sub_agents_of(state: RunState, since: int) -> list[MessageAdded | Exchange]:
    """The side conversations of a program's agents. Those of the journal's own have no names."""
    threads = {turn.thread for turn in state.named_turns.values()} - {None}
    items = state.items_after(since) if threads else []
    return [i for i in items if (i.turn if isinstance(i, Exchange) else i).thread in threads]


def _remark_on(note: Note) -> _Remark | None:
    match note.data:
        case {"remedy": remedy, "rung": rung} if note.reserved_name == REMEDY:
            return _Remark(note.seq, f"remedy {rung}: {remedy}")
        case {"passed": None} if note.reserved_name == AUDIT:
            return _Remark(note.seq, "audit gave no verdict")
        case {"passed": passed, "objection": objection} if note.reserved_name == AUDIT:
            return _Remark(note.seq, "audit passed" if passed else f"audit failed: {objection}")
        case _:
            return None


def _remark_on_wait(wait: Question) -> _Remark:
    asked, answer = wait.asked, wait.answer
    if answer is None:
        end = "waiting"
    elif answer.decision == "expired":
        end = "woke" if asked.kind == "sleep" else "timed out"
    else:
        end = f"{answer.sender} sent {as_text(answer.value)}"
    return _Remark(asked.seq, f"{event_summary(asked)}: {end}")


def _seq_of(item: Item) -> int:
    return item.turn.seq if isinstance(item, Exchange) else item.seq


def _lines_of(item: Item, full: bool) -> Iterator[output.Line]:
    match item:
        case Exchange():
            turn = item.turn
            speaker = _speaker("assistant", speaker_of(turn), turn.thread)
            yield from _message_lines(turn.seq, speaker, text_of(turn.content), full)
            for call in item.calls:
                yield from _call_lines(call, full)
        case Call():
            yield from _call_lines(item, full)
        case _Remark():
            yield f"\n{item.seq:>5}  {output.one_line(cut(item.text, full))}", {"fg": "yellow"}
        case MessageAdded(source="goal", joined=True) if not full:
            yield f"{item.seq:>5}  (the goal is restated)", {"dim": True}
        case MessageAdded(source="copy"):
            speaker = f"{item.role} (copied history)"
            yield from _message_lines(item.seq, speaker, display_text(item.content), full)
        case MessageAdded():
            source = item.source if item.source in ("harness", "operator") else None
            speaker = _speaker(item.role, source, item.thread)
            yield from _message_lines(item.seq, speaker, text_of(item.content), full)
        case ToolResult():
            yield from _message_lines(item.seq, "result", _result_text(item), full)


def _speaker(role: str, name: str | None, thread: str | None) -> str:
    details = ", ".join(filter(None, [name, thread and f"in {thread}"]))
    return output.one_line(f"{role} ({details})") if details else role


def _message_lines(seq: int, speaker: str, text: str, full: bool) -> Iterator[output.Line]:
    colour = "blue" if speaker.startswith("assistant") else None
    yield f"\n{seq:>5}  {speaker}", {"bold": True, "fg": colour}
    if text:
        yield indented(cut(text, full)), {}


def _call_lines(call: Call, full: bool) -> Iterator[output.Line]:
    yield indented(f"> {call.tool} {cut(as_text(call.args), full)}  (call {call.id})"), {}
    if (answer := call.correction) and call.args != call.asked_args:
        asked = cut(as_text(call.asked_args), full)
        yield indented(f"  corrected by {answer.sender} from {asked}"), {}
    outcome = call.outcome
    source = f", {outcome.source}" if outcome and outcome.source != "tool" else ""
    text = f": {cut(_result_text(outcome), full)}" if outcome else ""
    status = f"{call.status}{source}{', undone' if call.undone else ''}"
    status = status.removeprefix("unknown, ")  # as for a handoff, where nothing is in doubt
    seq = f"{outcome.seq:>5}  " if outcome else _INDENT
    yield seq + indented(f"< {status}{text}").lstrip(), {"fg": output.colour_of(call.status)}


def _result_text(result: ToolResult) -> str:
    seen = seen_by_model(result)
    text = text_of(seen) or ("" if seen in ("", None, []) else "(no text)")
    cause = result.value if result.status == "error" and result.content is not None else None
    if isinstance(cause, str):  # a framework may keep the exception from the model
        return cause if text in cause else f"{cause}\nThe model was told: {text}"
    return text


def cut(text: str, full: bool) -> str:
    shown = text if full else "\n".join(text[:CHARS_MAX].split("\n")[:LINES_MAX])
    left = len(text) - len(shown)
    return f"{shown} [{left:,} more characters; see --full]" if left else shown


def indented(text: str) -> str:
    return _INDENT + text.replace("\n", f"\n{_INDENT}  ")
