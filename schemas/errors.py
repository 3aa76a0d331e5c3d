"""Every error that the package raises on purpose. A message names the cause and the remedy."""

from typing import Any

from agent_journal.schemas.vocabulary import ReleaseReason, ResultStatus


class JournalError(Exception):
    """The base class of every error that agent-journal raises."""


class UsageError(JournalError):
    """An argument or request is invalid. The message says how to fix it."""


class NoSuchRun(UsageError):
    """The journal holds no run of that id."""


class Forbidden(UsageError):
    """The signed-in user may not do that."""


class NotStorable(UsageError):
    """A value has no stored form, or is past a size or nesting limit."""


class Damaged(JournalError):
    """The journal holds something that this version cannot read."""


class Unavailable(JournalError):
    """The broker or the disk cannot be used just now. Nothing acknowledged is lost."""


class ModelError(JournalError):
    """The model gave no usable reply, and trying again at once will not help."""


class RunBusy(JournalError):
    """Another live worker owns the run."""


class Fenced(JournalError):
    """This worker no longer owns the run, and may not write or act for it."""


class Paused(JournalError):
    """The run cannot continue until someone answers or resumes it.

    `reason` is why it paused, such as "approval" or "budget". `call` is the id of the call that
    is waiting, if there is one.
    """

    def __init__(
        self, message: str, reason: ReleaseReason = "operator", call: str | None = None
    ) -> None:
        super().__init__(message)
        self.reason: ReleaseReason = reason
        self.call = call


class InDoubt(Paused):
    """A call may or may not have had its effect. Check, then use `Journal.resolve`."""

    def __init__(self, message: str, call: str | None = None) -> None:
        super().__init__(message, "in_doubt", call)


class ToolFailed(JournalError):
    """A call ended without success. A resumed run raises it again at the same call.

    `status` is the result's status, such as "error" or "denied". `value` is the recorded result.
    """

    def __init__(self, message: str, status: ResultStatus = "error", value: Any = None) -> None:
        super().__init__(message)
        self.status: ResultStatus = status
        self.value = value


def describe(error: BaseException) -> str:
    """An exception in one phrase. Ours explain themselves; others need their class."""
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, JournalError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
