"""The events that are not part of the conversation, in words."""

from typing import Any, Literal, NamedTuple

from agent_journal.fleet.web.excerpts import excerpt
from agent_journal.fleet.web.history import History
from agent_journal.replay.formats import searchable_text
from agent_journal.replay.state import child_started_by
from agent_journal.schemas import events, vocabulary
from agent_journal.schemas.signals import Alarm, Answer, Command, origin_of
from agent_journal.schemas.values import as_text

Tone = Literal["plain", "info", "good", "warn", "bad"]

_OUTCOME_TONES: dict[str, Tone] = {"succeeded": "good", "failed": "bad", "aborted": "warn"}
_TAKEOVER_CAUSES = {"dead": "died", "expired": "went silent", "forced": "was replaced by force"}
# The call or the question before it already shows these pauses.
_ROUTINE_RELEASES = ("queued", "shutdown", "approval", "in_doubt", "input", "sleep", "event")
_ANSWERS = {
    "approve": "approved it",
    "amend": "approved it with changed arguments",
    "deny": "denied it",
    "done": "said that it happened",
    "not_done": "said that it did not happen",
    "late": "reported a late result",
    "duplicate": "found that another call has done it",
}
_COMMANDS = {
    "pause": "paused the run",
    "resume": "resumed the run",
    "abort": "aborted the run",
    "undo": "aborted the run, and asked to undo its effects",
    "message": "sent a message",
    "budget": "changed the budget",
    "reset": "reset the context",
    "accept": "accepted the changed code",
}
_NOTES = {
    vocabulary.IMPORT_SOURCE: "Imported from a transcript",
    vocabulary.ERRORS_UNKNOWN: "The source does not say which calls failed",
    vocabulary.REARRANGED: "The program rearranged its history",
    vocabulary.REQUEST_FAILED: "A request to the model failed",
    vocabulary.REMEDY: "Recovery",
    vocabulary.AUDIT: "Audit",
    vocabulary.STEP_RECORDED: "Step",
    vocabulary.CALL_RETRY: "A call failed, and will be retried",
    vocabulary.GATEWAY_REQUEST: "Request from the program",
    vocabulary.GATEWAY_RESUMED: "Conversation resumed",
    vocabulary.IMPORT_SUBAGENT: "Sub-agent's id",
    vocabulary.GATEWAY_DIVERGED: "The program differs from its earlier start",
    "import.record": "Transcript record",
    "import.header": "Transcript header",
}
_BOOKKEEPING_NOTES = (
    *("import.", vocabulary.ERRORS_UNKNOWN, vocabulary.REARRANGED),
    *(vocabulary.GATEWAY_REQUEST, vocabulary.GATEWAY_RESUMED, vocabulary.GATEWAY_REPORTED),
    *(vocabulary.EXEMPT, vocabulary.HARNESS_OPTIONS),
)


class Notice(NamedTuple):
    title: str
    detail: Any = None
    tone: Tone = "plain"
    is_bookkeeping: bool = False
    """The page folds these away, so that the conversation comes first."""
    run_id: str | None = None
    """Another run to link to."""


def notice_of(history: History, event: events.Event) -> Notice:
    match event:
        case events.RunStarted():
            by = "" if history.run.state.is_imported else f" by {process_name(event.owner)}"
            return Notice(f"Started{by}", event.goal, is_bookkeeping=True)
        case events.RunClaimed():
            return _claim(event, history.point(event.seq - 1).owner)
        case events.RunReleased():
            verb = "Released" if event.reason in ("queued", "shutdown") else "Paused"
            is_routine = event.reason in _ROUTINE_RELEASES
            return Notice(f"{verb} ({_words(event.reason)})", event.detail, "warn", is_routine)
        case events.RunFinished():
            title = "Finished" if event.outcome == "unknown" else f"Finished: {event.outcome}"
            return Notice(title, event.reason, _OUTCOME_TONES.get(event.outcome, "plain"))
        case events.ContextStarted(reason="reset" | "compaction"):
            return Notice(f"New context ({event.reason})", event.handoff, "info")
        case events.ContextStarted():
            title = f"Prompt and tools {'set' if event.reason == 'first' else 'changed'}"
            texts = (searchable_text(event.system), as_text(event.tools or ""))
            return Notice(title, "\n\n".join(filter(None, texts)), is_bookkeeping=True)
        case events.QuestionAsked():
            return _question(event)
        case events.SignalApplied(alarm=alarm) if alarm:
            return alarm_notice(alarm)
        case events.SignalApplied(answer=answer) if answer:
            return _answer(answer, history.event(answer.asked_seq))
        case events.SignalApplied(command=command) if command:
            detail = command.value if command.action == "event" else limits_in_words(command)
            is_routine = origin_of(command) == "worker"
            return Notice(signal_words(command), command.comment or detail, "info", is_routine)
        case events.Note():
            return _note(history, event)
        case _:
            return Notice(f"{event.type}, which this version cannot display", tone="warn")


def alarm_notice(alarm: Alarm) -> Notice:
    return Notice(f"Alarm: {_words(alarm.kind)}", alarm_summary(alarm), "bad")


def alarm_summary(alarm: Alarm) -> str:
    evidence = alarm.evidence
    return excerpt(evidence.get("summary", "") if isinstance(evidence, dict) else evidence)["text"]


def signal_words(signal: Answer | Command, subject: str = "it") -> str:
    """Who did what, such as "ann approved it". `subject` names the call that an answer is about."""
    if isinstance(signal, Command) and signal.action == "event":
        return f"{signal.sender} sent the event {signal.name}"
    if isinstance(signal, Command):
        return f"{signal.sender} {_COMMANDS.get(signal.action, f'sent {signal.action}')}"
    if signal.decision == "expired":
        return f"The time to answer {subject} expired"
    did = _ANSWERS.get(signal.decision, f"answered {_words(signal.decision)}")
    return f"{signal.sender} {did.replace(' it', f' {subject}')}"


def limits_in_words(command: Command) -> str:
    return ", ".join(f"{name} {limit:.10g}" for name, limit in command.limits.items())


def process_name(owner: events.Owner) -> str:
    return f"process {owner.pid} on {owner.host}"


def _claim(claim: events.RunClaimed, earlier: events.Owner | None) -> Notice:
    name = process_name(claim.owner)
    if claim.reason == "free" or earlier is None:
        return Notice(f"Claimed by {name}", is_bookkeeping=True)
    cause = _TAKEOVER_CAUSES.get(claim.reason, "lost the run")
    return Notice(f"Taken over by {name}, after {process_name(earlier)} {cause}", tone="warn")


def _question(asked: events.QuestionAsked) -> Notice:
    until = f" until {asked.expires:%Y-%m-%d %H:%M:%S} UTC" if asked.expires else ""
    match asked.kind:
        case "sleep":
            return Notice(f"Sleep ({asked.name}){until}", tone="info")
        case "event":
            return Notice(f"Waiting for the event {asked.name}{until}", tone="info")
        case "ask":
            return Notice(f"Question ({asked.name})", asked.detail, "warn")
    about = f" of {asked.tool}" if asked.tool else ""
    return Notice(f"Asked: {_words(asked.kind)}{about}", asked.detail, "warn", is_bookkeeping=True)


def _answer(answer: Answer, asked: events.Event) -> Notice:
    match asked:
        case events.QuestionAsked(kind="sleep"):
            return Notice(f"Woke up ({asked.name})", tone="info")
        case events.QuestionAsked(kind="event" | "ask"):
            return Notice(f"The wait for {asked.name} timed out", tone="warn")
    # The call itself shows this answer.
    return Notice(signal_words(answer), answer.comment, "info", is_bookkeeping=True)


def _note(history: History, note: events.Note) -> Notice:
    name = note.reserved_name or ""
    parent = history.run.state.parent
    if child := child_started_by(note):
        return Notice("Child run", run_id=child)
    if name == vocabulary.FORK_MADE and parent and note.seq > parent.seq:
        return Notice(f"Forked after seq {parent.seq} of", tone="info", run_id=parent.run_id)
    if name == vocabulary.GATEWAY_START:
        return Notice("The program started", tone="info")
    is_bookkeeping = name.startswith((*_BOOKKEEPING_NOTES, vocabulary.FORK_MADE))
    return Notice(_NOTES.get(name, note.name), note.data, is_bookkeeping=is_bookkeeping)


def _words(name: str) -> str:
    return name.replace("_", " ")
