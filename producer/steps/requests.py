"""A call that a front end wants to make, and the answers that `begin_call` can give."""

from typing import Any, NamedTuple

from agent_journal.producer.tools.functions import ToolFunction
from agent_journal.producer.tools.policy import Policy
from agent_journal.schemas.errors import Paused
from agent_journal.schemas.events import ToolResult
from agent_journal.schemas.signals import Answer


class CallRequest(NamedTuple):
    """The policy's `approval` and `business_key` are user code, so the front end has run them."""

    id: str
    tool: str
    args: Any
    """As they were asked for, and as they are logged."""
    policy: Policy
    approval_reason: str | None = None
    """Why a person must approve it; None if nobody need be asked."""
    business_key: str | None = None
    key_error: Exception | None = None
    """What the policy's `business_key` raised."""
    schema: ToolFunction | None = None
    """What an approval records of the tool, so that it does not hold for a changed one."""
    secrets: tuple[str, ...] = ()
    compensates: str | None = None
    """The call that this one undoes."""
    shown_chars_max: int | None = None
    """How much of the result a model may be shown."""
    inside: str | None = None
    """The step whose function makes this call."""
    can_be_corrected: bool = False
    """The front end can run the tool with other arguments, and so handles `Corrected`."""
    correction: Answer | None = None
    """The approval whose arguments the front end has taken in place of `args`."""

    @property
    def final_args(self) -> Any:
        return self.args if self.correction is None else self.correction.value


class Corrected(NamedTuple):
    """A person has changed the arguments. Validate them, and begin the call with `correction`.

    If they are not valid, call `refuse_correction`. With None, an earlier correction has lapsed.
    """

    correction: Answer | None


class Recorded(NamedTuple):
    """The call has its result."""

    result: ToolResult


class Wait(NamedTuple):
    """The call needs someone's answer. Raise `pause`, or wait and begin the call again."""

    pause: Paused
    is_brief: bool = False
    """A live worker is about to answer, so waiting is better than pausing."""
