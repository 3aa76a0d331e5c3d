"""The Agent Trajectory Interchange Format, in which a turn and its results share a step."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from agent_journal.adapters.transcripts.formats.fields import (
    JsonObject,
    as_name,
    as_object,
    at,
    number,
    objects,
    without,
)
from agent_journal.adapters.transcripts.formats.openai_chat import ChatCall, chat_reply, chat_usage
from agent_journal.adapters.transcripts.formats.parser import Parser
from agent_journal.adapters.transcripts.items import (
    ContextItem,
    Item,
    MessageItem,
    NoteItem,
    ReplyItem,
    ResultItem,
    SubagentItem,
    UsageItem,
)
from agent_journal.schemas.vocabulary import Outcome, ResultStatus

_OF_THE_STEP = frozenset(
    {"step_id", "timestamp", "source", "message", "model_name", "reasoning_content", "observation"}
) | {"tool_calls"}
_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_OF_THE_CALL = ("tool_call_id", "function_name", "arguments")


class AtifParser(Parser):
    name = "atif"
    flags_errors = False
    speaker_key = "source"
    speakers = ("agent", "user", "system")
    repeated_in_header = ("subagent_trajectories",)
    unchecked_keys = ("extra", "observation")

    def __init__(self, header: JsonObject, sample: list[JsonObject]) -> None:
        super().__init__(header, sample)
        facts = self.facts
        self._agent = as_object(header.get("agent"))
        facts.agent = as_name(self._agent.get("name")) or self.name
        facts.version = as_name(self._agent.get("version"))
        facts.names = _names(header)
        facts.label(session=header.get("session_id"), trajectory=header.get("trajectory_id"))
        totals = as_object(header.get("final_metrics"))
        # The totals can include sub-agents, whose own files are counted.
        if not any(step.get("metrics") or _names_subagents(step) for step in sample):
            counts = [totals.get(f"total_{name}") or None for name in _TOKEN_COUNTS]
            cost_usd = number(totals.get("total_cost_usd")) or None
            if any(counts) or cost_usd:
                facts.usage = UsageItem(chat_usage(*counts), cost_usd)
        # What `export` adds, because ATIF has no field for it.
        self._ours = as_object(at(header, "extra", "agent_journal"))
        if self._ours:
            facts.goal = as_name(self._ours.get("goal"))
            facts.score = number(self._ours.get("score"))
            facts.outcome = cast(Outcome, as_name(self._ours.get("outcome")) or "unknown")
            facts.states_outcome = True
            labels = as_object(self._ours.get("labels")).items()
            facts.labels |= {as_name(name) or "": as_name(value) or "" for name, value in labels}
            self.flags_errors = True

    @staticmethod
    def recognises(header: JsonObject, sample: list[JsonObject]) -> bool:
        has_version = str(header.get("schema_version")).upper().startswith("ATIF")
        return has_version or any("step_id" in step and "source" in step for step in sample)

    def begin(self) -> Iterator[Item]:
        if tools := self._agent.get("tool_definitions"):
            yield ContextItem("changed", tools=tools)
        if path := as_name(self.header.get("continued_trajectory_ref")):
            yield SubagentItem([], path=path, relation="continues")

    def read(self, record: JsonObject) -> Iterable[Item]:
        self.is_copy = record.get("is_copied_context") is True
        match record.get("source"):
            case "agent":
                return self._turn(record)
            case "user" | "system":
                return self._input(record)
        return [NoteItem("record", record)]

    def _turn(self, step: JsonObject) -> Iterator[Item]:
        yield self._reply(step)
        for result in _results(step):
            key = as_name(result.get("source_call_id"))
            yield from self._subagents(result, key)
            status = as_name(at(result, "extra", "status")) if self._ours else None
            if not status and (others := without(result, ("source_call_id", "content"))):
                yield NoteItem("record", others | {"source_call_id": key})
            yield ResultItem(key, result.get("content"), cast(ResultStatus, status or "unknown"))

    def _reply(self, step: JsonObject) -> ReplyItem:
        made = objects(step.get("tool_calls"))
        calls = [ChatCall(*map(call.get, _OF_THE_CALL)) for call in made]
        thought = step.get("reasoning_content")
        metrics = as_object(step.get("metrics"))
        reply = chat_reply(step.get("message"), calls, reasoning_content=thought)
        reply.model = as_name(step.get("model_name") or self._agent.get("model_name"))
        reply.envelope = without(step, _OF_THE_STEP)
        if not self._ours and any(rests := [without(call, _OF_THE_CALL) for call in made]):
            reply.envelope = (reply.envelope or {}) | {"tool_calls": rests}
        reply.is_turn = not (self._ours and step.get("llm_call_count") == 0)
        if metrics:
            written = at(metrics, "extra", "cache_creation_input_tokens")
            prompt, completion, cached = map(metrics.get, _TOKEN_COUNTS)
            reply.usage = chat_usage(prompt, completion, cached, written)
            reply.cost_usd = number(metrics.get("cost_usd"))
        return reply

    def _input(self, step: JsonObject) -> Iterator[Item]:
        if at(step, "extra", "context_management", "boundary") == "replace":
            yield ContextItem("compaction")
        role = step["source"]
        yield MessageItem(role, step.get("message"), "user" if role == "user" else "harness")
        if others := without(step, ("step_id", "timestamp", "source", "message")):
            yield NoteItem("record", others)
        for result in _results(step):
            yield from self._subagents(result, None)

    def _subagents(self, result: JsonObject, key: str | None) -> Iterator[SubagentItem]:
        for ref in objects(result.get("subagent_trajectory_ref")):
            # From v1.7 a sub-agent may share its parent's session id.
            names = [name for name in _names(ref) if name not in self.facts.names]
            yield SubagentItem(names, key, as_name(ref.get("trajectory_path")))


def _results(step: JsonObject) -> list[JsonObject]:
    return objects(at(step, "observation", "results"))


def _names_subagents(step: JsonObject) -> bool:
    return any(result.get("subagent_trajectory_ref") for result in _results(step))


def _names(holder: Any) -> list[str]:
    return list(filter(None, (as_name(at(holder, key)) for key in ("trajectory_id", "session_id"))))
