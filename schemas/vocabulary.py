"""The values that the journal's own code gives to its string fields.

Stored records declare these fields as plain strings, because a later version may add a value.
"""

from typing import Literal

RunStatus = Literal["queued", "running", "paused", "finished"]
Outcome = Literal["succeeded", "failed", "aborted", "unknown"]
PauseReason = Literal[
    "approval",
    "in_doubt",
    "budget",
    "stuck",
    "input",
    "check_in",
    "operator",
    "error",
    "sleep",
    "event",
    "diverged",
]
ReleaseReason = PauseReason | Literal["queued", "shutdown"]
ClaimReason = Literal["free", "dead", "expired", "forced"]

Effect = Literal["read", "idempotent", "at_most_once", "local"]
IntentEffect = Effect | Literal["observed"]
ResultStatus = Literal["ok", "error", "denied", "skipped", "unknown"]
CallStatus = ResultStatus | Literal["pending", "awaiting_approval", "running", "in_doubt"]

WaitKind = Literal["sleep", "event", "ask"]
QuestionKind = (
    Literal["approval", "outcome", "effect", "budget", "stuck", "input", "check_in"] | WaitKind
)
AnswerDecision = Literal[
    "approve", "amend", "deny", "expired", "done", "not_done", "late", "granted", "duplicate"
]
CommandAction = Literal[
    "pause", "resume", "abort", "undo", "message", "budget", "reset", "wake", "event", "accept"
]
Origin = Literal["person", "budgets", "reconcile", "effects", "clock", "recovery", "worker"]

IGNORE_REPETITION = "ignore_repetition"
"""The value of a `resume` command after which the current loop or stall raises no alarm."""
COPIED = "copy"
"""The source of an imported message that repeats another session's history."""

TASKS_AGENT = "tasks"
"""The agent of a run of the task harness."""
TOOLS_RULE = "the tool's rule"
"""Why an approval is asked for, when the tool's own policy asks for it."""

# The names of the notes that the journal itself writes and reads.
CHILD_STARTED = "child.started"
CHILD_UNCOUNTED = "child.uncounted"
"""A child run got a reply whose cost is not known. `data` has its `model` and `usage`."""
FORK_MADE = "fork.made"
REARRANGED = "conversation.rearranged"
"""A recorded program changed its history: the first `data` items stay, then those in `about`."""
ERRORS_UNKNOWN = "tool_errors.unknown"
"""The run's source has no error flag, so its count of tool errors is unknown."""
STEP_RECORDED = "step.recorded"
"""`data` has the `name` and the `value` of a program's `step`."""
CALL_RETRY = "call.retry"
"""The attempt in `about` failed with `data`'s `error`. The next is due at its `retry_at`."""
REMEDY = "recovery.remedy"
RESET_NEEDED = "recovery.reset_needed"
"""The provider refuses the conversation, for the reason in `data`."""
AUDIT = "recovery.audit"
EXEMPT = "loops.exempt"
REQUEST_FAILED = "request.failed"
GATEWAY_START = "gateway.start"
"""A program behind the gateway has started. The intents that follow are given to that start."""
GATEWAY_REQUEST = "gateway.request"
GATEWAY_RESUMED = "gateway.resumed"
GATEWAY_REPORTED = "gateway.reported"
"""A hook reported the result in `data` for the attempt in `about`, before any request held it."""
GATEWAY_DIVERGED = "gateway.diverged"
IMPORT_SOURCE = "import.source"
IMPORT_SUBAGENT = "import.subagent"
HARNESS_OPTIONS = "tasks.options"
