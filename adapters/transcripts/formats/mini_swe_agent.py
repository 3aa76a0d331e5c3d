"""A mini-swe-agent trajectory: chat messages, with commands in tool calls or in fenced text."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from agent_journal.adapters.transcripts.formats.codex import reply_in
from agent_journal.adapters.transcripts.formats.fields import (
    JsonObject,
    as_name,
    as_object,
    at,
    number,
    objects,
    without,
)
from agent_journal.adapters.transcripts.formats.openai_chat import chat_reply, item_of
from agent_journal.adapters.transcripts.formats.parser import Parser
from agent_journal.adapters.transcripts.items import (
    CallItem,
    Item,
    MessageItem,
    NoteItem,
    ReplyItem,
    ResultItem,
    UsageItem,
    status_of,
)
from agent_journal.replay.formats import text_of
from agent_journal.schemas.vocabulary import ResultStatus

_FENCE_OPENING = re.compile(r"```(?:bash|mswea_bash_command)\s*\n")
_FENCE_CLOSING = "\n```"
_RETURN_CODE = re.compile(r"\s*<returncode>(-?\d{1,18})</returncode>")
_REFUSED_REPLY = ("model_response", "response")
_TIMED_OUT = "timed out and has been killed"


class MiniSweAgentParser(Parser):
    name = "mini-swe-agent"
    unchecked_keys = ("extra",)

    def __init__(self, header: JsonObject, sample: list[JsonObject]) -> None:
        super().__init__(header, sample)
        info = as_object(header.get("info"))
        self._model = as_name(at(info, "config", "model", "model_name"))
        self._reads_fences = not any(each.get("tool_calls") for each in sample)
        self._awaits_output = self._has_replied = False
        self._responses = 0
        self.facts.version = as_name(info.get("mini_version"))
        self._take_ending(info)
        # Before version 2, only the whole run has a cost.
        cost_usd = number(at(info, "model_stats", "instance_cost"))
        if cost_usd and not any(_cost_in(as_object(each.get("extra"))) for each in sample):
            self.facts.usage = UsageItem(None, cost_usd)

    @staticmethod
    def recognises(header: JsonObject, sample: list[JsonObject]) -> bool:
        if str(header.get("trajectory_format")).startswith("mini-swe-agent"):
            return True
        if at(header, "info", "mini_version") or any(map(_has_own_extra, sample)):
            return True
        texts = [text_of(each.get("content")) for each in sample if each.get("role") == "user"]
        return any(map(_RETURN_CODE.match, texts))

    def timestamp(self, record: JsonObject) -> Any:
        extra = as_object(record.get("extra"))
        stamp = extra.get("timestamp") or record.get("timestamp")
        return stamp or at(extra, "response", "created")

    def read(self, record: JsonObject) -> Iterable[Item]:
        extra = as_object(record.get("extra"))
        items = self._items(record, extra)
        if "interrupt_type" not in extra or extra.keys().isdisjoint(_REFUSED_REPLY):
            return items
        # A reply that broke the format has no message of its own, but it was paid for.
        usage = at(extra, "response", "usage") if record.get("role") != "assistant" else None
        paid = [UsageItem(usage, _cost_in(extra))] if usage else []
        return [NoteItem("record", extra), *paid, *items]

    def _items(self, record: JsonObject, extra: JsonObject) -> Iterable[Item]:
        awaited = self._awaits_output
        self._awaits_output = False
        match record:
            case {"role": "exit"}:
                self._take_ending(extra)
                return [NoteItem("record", record)]
            case {"role": "user"} if awaited:
                output = record.get("content")
                return [ResultItem(None, output, _status(output, extra))]
            case {"object": "response"}:
                return self._response(record, extra)
            case {"type": "function_call_output"}:
                output = record.get("output")
                return [ResultItem(as_name(record.get("call_id")), output, _status(output, extra))]
        match item := item_of(without(record, ("extra",)) or {}):
            case ReplyItem():
                self._complete(item, extra)
            case ResultItem():
                item.status = _status(item.content, extra)
            case MessageItem() if self._has_replied:
                item.source = "harness"
        return [item]

    def _complete(self, reply: ReplyItem, extra: JsonObject) -> None:
        response = as_object(extra.get("response"))
        self._has_replied = True
        reply.model = as_name(response.get("model")) or self._model
        reply.usage = response.get("usage")
        reply.cost_usd = _cost_in(extra)
        reply.is_in_total = self.facts.usage is not None
        for choice in objects(response.get("choices"))[:1]:
            reply.stop_reason = as_name(choice.get("finish_reason"))
            reply.envelope = without(as_object(choice.get("message")), reply.content)
        if self._reads_fences and not reply.calls:
            # The pattern that finds a command is a setting, so version 2 notes what it found.
            commands = [action.get("command") for action in objects(extra.get("actions"))]
            commands = commands or list(_fenced(text_of(reply.content)))
            if len(commands) == 1:  # any other number is not run
                reply.calls = [CallItem("bash", {"command": commands[0]})]
                self._awaits_output = True

    def _response(self, response: JsonObject, extra: JsonObject) -> Iterator[Item]:
        """With a model of the Responses API, a reply is stored whole."""
        self._has_replied = True
        self._responses += 1
        for item in objects(response.get("output")) or [{}]:
            reply = reply_in(item) or chat_reply(None, [], items=[item] if item else None)
            reply.key = str(self._responses)
            reply.model = as_name(response.get("model"))
            reply.usage = response.get("usage")
            reply.cost_usd = _cost_in(extra)
            reply.is_in_total = self.facts.usage is not None
            yield reply

    def _take_ending(self, ending: JsonObject) -> None:
        if reason := as_name(ending.get("exit_status")):
            self.facts.reason = reason
            self.facts.result = ending.get("submission")
            self.facts.outcome = "unknown" if reason == "Submitted" else "failed"


def _has_own_extra(message: JsonObject) -> bool:
    extra = as_object(message.get("extra"))
    return "role" in message and any(key in extra for key in ("actions", "exit_status", "response"))


def _fenced(text: str) -> Iterator[str]:
    position = 0
    while opening := _FENCE_OPENING.search(text, position):
        if (end := text.find(_FENCE_CLOSING, opening.end())) < 0:
            return
        yield text[opening.end() : end].strip()
        position = end + len(_FENCE_CLOSING)


def _cost_in(extra: JsonObject) -> float | None:
    """A model with no known price is reported as free."""
    return number(extra.get("cost", at(extra, "response", "usage", "cost"))) or None


def _status(content: object, extra: JsonObject) -> ResultStatus:
    """The text of an output comes from a template, which is a setting."""
    if (code := number(extra.get("returncode"))) is not None:
        return status_of(code != 0)
    if found := _RETURN_CODE.match(text := text_of(content)):
        return status_of(int(found[1]) != 0)
    return "unknown" if _TIMED_OUT in text else "ok"
