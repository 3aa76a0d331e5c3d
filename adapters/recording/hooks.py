"""Answering Claude Code's hooks: holding a tool for approval, and receiving its result."""

import json
import logging
import time
from collections.abc import Callable
from typing import Any

from agent_journal.adapters.recording.recorder import OBSERVED_POLICY, Recorder, pausing_on_shutdown
from agent_journal.adapters.recording.requests import BadRequest
from agent_journal.adapters.recording.runs import RecordedRun
from agent_journal.producer.ownership.session import Session
from agent_journal.producer.steps.calls import begin_call, close_unrun
from agent_journal.producer.steps.permits import Permit
from agent_journal.producer.steps.requests import CallRequest, Recorded
from agent_journal.replay.calls import Call
from agent_journal.replay.report import call_summary
from agent_journal.schemas.errors import JournalError, Paused
from agent_journal.schemas.events import ToolResult
from agent_journal.schemas.vocabulary import ResultStatus

POLL_S = 0.1

Json = dict[str, Any]

log = logging.getLogger("agent_journal")


class Hooks:
    """Any error here reaches Claude Code as a failed hook, which blocks the tool."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def answer(self, body: bytes, is_gone: Callable[[], bool]) -> Json:
        try:
            hook = dict(json.loads(body))
        except (ValueError, TypeError, RecursionError):
            raise BadRequest("A hook's input must be a JSON object.") from None
        self._recorder.hooked_sessions.add(str(hook.get("session_id")))
        match hook.get("hook_event_name"):
            case "PreToolUse":
                try:
                    return self._gate(hook, is_gone)
                except JournalError as error:
                    return _decision("deny", f"Not run. {error}")
            case "PostToolUse":
                self._keep(hook, "ok", hook.get("tool_response"))
            case "PostToolUseFailure":
                self._keep(hook, "error", hook.get("error"))
        return {}

    def _find(self, hook: Json) -> tuple[RecordedRun, Call | None]:
        """Claude Code rewrites a call's arguments, so only its id tells which one it is."""
        runs, sender = self._recorder.runs, (hook.get("session_id"), hook.get("agent_id"))
        recorded = next((each for each in runs if sender in list(each.senders)), runs[0])
        calls = reversed(recorded.state.open_calls.values())
        return recorded, next((c for c in calls if c.provider_id == hook.get("tool_use_id")), None)

    def _keep(self, hook: Json, status: ResultStatus, value: Any) -> None:
        with self._recorder.lock:
            recorded, call = self._find(hook)
            recorded.unsent = {
                k: v for k, v in recorded.unsent.items() if k in recorded.state.open_calls
            }
            if call is not None:
                result = ToolResult(
                    call=call.id,
                    tool=call.tool,
                    attempt=len(call.attempts),
                    status=status,
                    value=value,
                )
                took_ms = hook.get("duration_ms")
                if isinstance(took_ms, int | float):
                    result = result.model_copy(update={"duration_ms": float(took_ms)})
                else:
                    result = recorded.timed(result)
                self._recorder.keep_reported(recorded, call, result)

    def _gate(self, hook: Json, is_gone: Callable[[], bool]) -> Json:
        recorder = self._recorder
        tool = str(hook.get("tool_name"))
        args = hook.get("tool_input")
        with recorder.lock:
            recorded, call = self._find(hook)
            rule = recorder.rule_for(tool, args) or (
                call and recorder.rule_for(call.tool, call.args)
            )
            if call is None and rule:
                return _decision("deny", "Not run: the journal has no turn that asks for it.")
            if call is None or (rule is None and call.attempts):
                return {}
        reason = f"the rule {rule.text}" if rule else "a rule"
        request = CallRequest(call.id, tool, recorder.clean(args), OBSERVED_POLICY, reason)
        is_announced = False
        while (decision := self._decided(recorded.session, call, request, is_gone)) is None:
            if not is_announced:
                log.warning(
                    "%s awaits approval: `agent-journal approve %s %s`, or `deny`.",
                    *(call_summary(call), recorded.state.run_id, call.id),
                )
                is_announced = True
            time.sleep(POLL_S)
        return decision

    def _decided(
        self, session: Session, call: Call, request: CallRequest, is_gone: Callable[[], bool]
    ) -> Json | None:
        """The hook's answer, or None while the call awaits approval."""
        with self._recorder.lock:
            if is_gone():
                return _refuse(session, call, "Not run: the program stopped waiting.")
            try:
                with pausing_on_shutdown():
                    session.refresh()
                    step = begin_call(session, request)
            except Paused as stop:
                return _refuse(session, call, f"Not run. {stop}")
        if isinstance(step, Recorded):
            return _decision("deny", str(step.result.value))
        if isinstance(step, Permit) and call.approval and call.approval.answer:
            return _decision("allow", f"Approved by {call.approval.answer.sender}.")
        return None


def _refuse(session: Session, call: Call, why: str) -> Json:
    close_unrun(session, [] if call.outcome else [call], "skipped", why)
    return _decision("deny", why)


def _decision(decision: str, reason: str) -> Json:
    return {
        "hookSpecificOutput": {
            "hookEventName": "PreToolUse",
            "permissionDecision": decision,
            "permissionDecisionReason": reason,
        }
    }
