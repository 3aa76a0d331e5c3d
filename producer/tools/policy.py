"""`Policy`: the rules for calling a tool safely, apart from its function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real
from typing import get_args

from agent_journal.producer.tools import hooks
from agent_journal.producer.tools.signatures import Args, Function
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.vocabulary import Effect

_SECONDS_MAX = 1e9


class InvalidPolicy(UsageError):
    """An option cannot work as it is given."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"Policy: {problem}.")
        self.problem = problem


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rules for calling a tool. They are also the options of `@tool`.

    Args:
        effect: After a crash, a "read" or "idempotent" call runs again. An "at_most_once" call
            is in doubt until something says whether it happened. A "local" call changes only the
            program's memory, so the gateway gives it again to a restarted program.
        approval: True, or a function of the arguments that says whether to ask a person.
        approval_expires: Seconds after which an unanswered question counts as a denial.
        approvers: The only users and groups who may approve. It needs signed approvals, and
            implies `approval=True` unless `approval` is a function.
        business_key: A function of the arguments. The effect happens once for each key, across
            all runs.
        reconcile: `(args, ctx)`: finds out whether a call in doubt happened.
        compensate: `(args, result, ctx)`, or another tool: undoes the effect.
        timeout: Seconds after which the call fails as "may have happened".
        retries: How many more times to try a failed call, with back-off and the same idempotency
            key. An "at_most_once" call is tried again only after it raised `NotDone`.
        polls: Repeating the same call at intervals is expected, and is not a loop.

    Raises:
        UsageError: An option cannot work as it is given.
    """

    effect: Effect = "at_most_once"
    approval: bool | Callable[[Args], bool] = False
    approval_expires: float | None = None
    approvers: Sequence[str] = ()
    business_key: Callable[[Args], object] | None = None
    reconcile: Function | None = None
    compensate: Function | None = None
    timeout: float | None = None
    retries: int = 0
    polls: bool = False

    def __post_init__(self) -> None:
        if self.effect not in get_args(Effect):
            raise InvalidPolicy(f"effect must be one of {', '.join(get_args(Effect))}")
        for option in ("timeout", "approval_expires"):
            seconds = getattr(self, option)
            is_valid = isinstance(seconds, Real) and 0 < float(seconds) < _SECONDS_MAX
            if seconds is not None and not is_valid:
                raise InvalidPolicy(f"{option} must be a number of seconds above 0")
        names = (self.approvers,) if isinstance(self.approvers, str) else self.approvers or ()
        if not isinstance(names, Collection) or not all(n and isinstance(n, str) for n in names):
            raise InvalidPolicy("approvers must be a list of the names of users and groups")
        object.__setattr__(self, "approvers", tuple(names))
        if names and not self.approval:
            object.__setattr__(self, "approval", True)
        if type(self.retries) is not int or self.retries < 0:
            raise InvalidPolicy("retries must be a whole number, from 0 up")
        if self.polls not in (True, False):
            raise InvalidPolicy("polls must be True or False")
        for option in hooks.PARAMETERS:
            hook = getattr(self, option)
            if hook is None or (option == "approval" and isinstance(hook, int)):
                continue
            if hook is False:  # as from `reconcile=is_live and look_up`
                object.__setattr__(self, option, None)
            elif problem := hooks.problem_with_hook(option, hook):
                raise InvalidPolicy(f"{option} {problem}")


def policy_for(policies: Mapping[str, Policy], tool: str) -> Policy:
    """The policy under the tool's own name, or else under the first glob that matches it."""
    matches = (policy for pattern, policy in policies.items() if fnmatchcase(tool, pattern))
    return policies.get(tool) or next(matches, None) or Policy()


def needs_approval(policy: Policy, args: Args) -> bool:
    """What the policy's rule says of validated arguments. Raises what the rule raises."""
    rule = policy.approval
    return bool(hooks.call_rule(rule, args) if callable(rule) else rule)


def business_key_of(policy: Policy, args: Args) -> str | None:
    """The business key of validated arguments. Raises `UsageError` unless it is stable text."""
    key = None if policy.business_key is None else hooks.call_rule(policy.business_key, args)
    return None if key is None else hooks.key_text(key, args)
