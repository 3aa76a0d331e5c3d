"""A run's conversation as entries for the page, with each call next to its answers and result."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from agent_journal.fleet.web.excerpts import LONG_CHARS, SHORT_CHARS, Excerpt, excerpt
from agent_journal.fleet.web.history import CallVersions, History
from agent_journal.fleet.web.http import Json
from agent_journal.fleet.web.markdown import MARKDOWN_CHARS_MAX, markdown_nodes
from agent_journal.fleet.web.notices import (
    Notice,
    alarm_notice,
    notice_of,
    signal_words,
)
from agent_journal.replay.calls import OBSERVED, Call
from agent_journal.replay.debug.search import Phrase, Text, texts_of
from agent_journal.replay.formats import display_text, speaker_of, thinking_of
from agent_journal.replay.totals import prompt_tokens
from agent_journal.schemas import events
from agent_journal.schemas.signals import Alarm, Answer
from agent_journal.schemas.values import as_text, plain
from agent_journal.schemas.vocabulary import COPIED

CALLS_SHOWN_MAX = 200
# Folded bookkeeping does not count towards a window's size, up to this many entries for each one.
FOLDED_PER_ENTRY_MAX = 10

# What a call is once it has an answer that no worker has applied.
_ANSWERED = {
    "approve": "approved",
    "amend": "approved",
    "deny": "denied",
    "expired": "expired",
    "done": "done",
    "not_done": "not_done",
}


@dataclass(frozen=True)
class Transcript:
    """The conversation as it was after the event `at`."""

    history: History
    at: int
    alarms: Sequence[Alarm] = ()
    expanded: Collection[int] = ()
    """The entries whose values are shown at length."""
    phrase: Phrase | None = None
    """A text to keep visible in the current entry, however long its values are."""

    def last_entries(self, count: int) -> tuple[list[Json], int]:
        """The entries that end the conversation, and the number of those before them."""
        seqs = self.history.entries
        end = bisect_right(seqs, self.at)
        entries = []
        for seq in reversed(seqs[max(0, end - count * FOLDED_PER_ENTRY_MAX) : end]):
            entries.append(self._entry(seq))
            count -= not entries[-1].get("folded")
            if count == 0:
                break
        return entries[::-1], end - len(entries)

    def _entry(self, seq: int) -> Json:
        event = self.history.event(seq)
        started = self.history.calls_started.get(seq, [])
        calls = [self._call(versions, seq) for versions in started[:CALLS_SHOWN_MAX]]
        head = {
            "seq": seq,
            "time": plain(event.time),
            "current": seq == self.at,
            "long": seq in self.expanded,
            "calls": calls,
            "more_calls": len(started) - len(calls),
            "alarms": [self._notice(alarm_notice(alarm), seq) for alarm in self._alarms_after(seq)],
        }
        return head | self._body(event, has_calls=bool(calls))

    def _body(self, event: events.Event, has_calls: bool) -> Json:
        seq = event.seq
        match event:
            case events.MessageAdded():
                is_ours = event.source in ("goal", "harness", "operator")
                title = event.source if is_ours else event.role
                title += " (copied history)" if event.source == COPIED else ""
                # An imported program's own messages are prompts and reminders.
                is_routine = event.source == "harness" and self.history.run.state.is_imported
                more = {"thread": event.thread, "folded": is_routine}
                return self._message(title, event.content, seq) | more
            case events.ModelTurn():
                return self._turn(event)
            case events.SignalApplied(command=command) if command and command.action == "message":
                return self._message(event.sender, command.value, seq)
            case events.ToolResult():
                title = f"result of {event.tool or 'a tool'}"
                return {"kind": "message", "title": title, "text": self._excerpt(event.value, seq)}
            case _ if has_calls:
                return {"kind": "call"}
            case _:
                return self._notice(notice_of(self.history, event), seq)

    def _notice(self, notice: Notice, seq: int) -> Json:
        return {
            "kind": "notice",
            "title": notice.title,
            "text": None if notice.detail in (None, "") else self._excerpt(notice.detail, seq),
            "tone": notice.tone,
            "folded": notice.is_bookkeeping,
            "run_id": notice.run_id,
        }

    def _message(self, title: str, content: Any, seq: int) -> Json:
        text = self._excerpt(display_text(content), seq)
        return {"kind": "message", "title": title, "text": text}

    def _turn(self, turn: events.ModelTurn) -> Json:
        seq = turn.seq
        text = self._excerpt(display_text(turn.content), seq)
        thinking = thinking_of(turn)
        usage = turn.usage
        input_tokens = usage and prompt_tokens(usage)
        is_in_conversation = turn.kept and turn.thread is None
        has_no_context_size = is_in_conversation and self.history.point(seq).context_tokens is None
        # A phrase that was found may include the marks that Markdown removes.
        is_plain = (self.phrase and seq == self.at) or len(text["text"]) > MARKDOWN_CHARS_MAX
        return {
            "kind": "turn",
            "title": " · ".join(filter(None, [speaker_of(turn), turn.model])) or "model",
            "text": text,
            "markdown": None if is_plain else markdown_nodes(text["text"]),
            "thinking": self._excerpt(thinking, seq) if thinking else None,
            "discarded": None
            if turn.kept
            else self._excerpt(turn.error or "This reply was discarded.", seq),
            "thread": turn.thread,
            "input_tokens": input_tokens,
            "output_tokens": usage and usage.output_tokens,
            "is_total": input_tokens is not None and has_no_context_size,
            "cost_usd": plain(turn.cost_usd),
            "duration_ms": plain(turn.duration_ms),
        }

    def _call(self, versions: CallVersions, entry_seq: int) -> Json:
        call = versions.at(self.at)
        result = call.outcome
        attempt = versions.call.attempt
        answers = list(self._answers(versions.call))
        is_current = self._is_about(versions, answers)
        phrase = self.phrase if is_current or entry_seq == self.at else None
        chars = self._chars(entry_seq)
        value = result and (display_text(result.value) if result.blocks else result.value)
        # A tool that another program ran always has the source "recorded", so that is not shown.
        is_ours = attempt is None or attempt.intent.effect != OBSERVED
        is_corrected = (
            versions.call.correction is not None and call.args != versions.call.asked_args
        )
        return {
            "id": call.id,
            "tool": versions.call.tool,
            "args": excerpt(call.args, chars, phrase),
            "asked_args": excerpt(versions.call.asked_args, chars) if is_corrected else None,
            "status": self._status(call.status, answers),
            "answers": [self._answer(answer) for answer in answers],
            "result": result and excerpt(value, chars, phrase),
            "result_seq": result and result.seq,
            "source": result.source if result and is_ours else None,
            "duration_ms": result and plain(result.duration_ms),
            "attempts": call.attempts,
            "undone": call.undone,
            "current": is_current,
        }

    def _answers(self, call: Call) -> Iterator[Answer]:
        """The answers about a call that had been given by then, applied or not."""
        questions = [call.approval.asked] if call.approval else []
        given = self.history.run.log.answers
        now = self.history.event(self.at).time
        for asked in (*questions, *(attempt.intent for attempt in call.attempts)):
            answer = given.get(asked.seq) if asked.seq <= self.at else None
            if answer and (self.at == self.history.last_seq or answer.time <= now):
                yield answer

    def _answer(self, answer: Answer) -> Json:
        has_value = answer.value is not None and answer.decision != "late"
        return {
            "words": signal_words(answer),
            "decision": answer.decision,
            "comment": answer.comment and excerpt(answer.comment)["text"],
            "value": excerpt(answer.value) if has_value else None,
            "time": plain(answer.time),
        }

    def _status(self, status: str, answers: list[Answer]) -> str:
        if status in ("awaiting_approval", "in_doubt") and answers:
            is_resolution = self.history.run.state.attempt_at(answers[-1].asked_seq) is not None
            if is_resolution == (status == "in_doubt"):
                return _ANSWERED.get(answers[-1].decision, status)
        has_finished = self.at == self.history.last_seq and self.history.run.log.finished
        is_open = status in ("pending", "running", "awaiting_approval")
        return "no_result" if has_finished and is_open else status

    def _is_about(self, versions: CallVersions, answers: list[Answer]) -> bool:
        """Whether the current event concerns this call."""
        match event := self.history.event(self.at):
            case events.ToolIntent() | events.ToolResult() | events.QuestionAsked():
                return event.call == versions.at(self.at).id and self.at in versions.seqs
            case events.SignalApplied():
                return any(answer.id == event.signal for answer in answers)
            case _:
                return False

    def _alarms_after(self, seq: int) -> list[Alarm]:
        seqs = self.history.entries
        return [
            alarm
            for alarm in unapplied_alarms(self.history, self.alarms)
            if seq <= alarm.at_seq <= self.at
            if seqs[bisect_right(seqs, alarm.at_seq) - 1] == seq
        ]

    def _excerpt(self, value: Any, seq: int) -> Excerpt:
        return excerpt(value, self._chars(seq), self.phrase if seq == self.at else None)

    def _chars(self, seq: int) -> int:
        return LONG_CHARS if seq in self.expanded else SHORT_CHARS


def unapplied_alarms(history: History, alarms: Sequence[Alarm]) -> list[Alarm]:
    """The alarms that no event holds, such as those raised after the run had finished."""
    if history.is_partial:  # an event that is not loaded may hold them
        return []
    applied = {alarm.id for alarm in history.run.state.alarms} if alarms else ()
    return [alarm for alarm in alarms if alarm.id not in applied]


def shown_texts(history: History, event: events.Event, alarms: Sequence[Alarm]) -> Iterator[Text]:
    """Every text that the page shows for an event, unclipped. `alarms` are the unapplied ones."""
    yield from texts_of(event)
    notices = [alarm_notice(alarm) for alarm in alarms if alarm.at_seq == event.seq]
    match event:
        case events.ModelTurn():
            yield Text("model", f"{event.model or ''}\n{event.error or ''}")
        case events.ToolResult():
            yield Text("status", event.status)
        case events.MessageAdded() | events.ToolIntent() | events.Heartbeat():
            pass
        case _:
            notices.append(notice_of(history, event))
    for notice in notices:
        yield Text("notice", f"{notice.title} {notice.run_id or ''}")
        yield Text("notice", "" if notice.detail is None else as_text(notice.detail))
