"""Where in a program an agent is run: in which step, and in which named branch."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from agent_journal.producer.execution.program import ProgramRun
from agent_journal.producer.execution.scopes import Scope
from agent_journal.producer.open_run import current_run
from agent_journal.producer.steps.escalation import Escalation
from agent_journal.producer.steps.prompts import PromptRecorder
from agent_journal.schemas import values
from agent_journal.schemas.errors import UsageError

_BRANCH_NAME = re.compile(r"[^/]{1,200}")


@dataclass(eq=False)
class Place:
    """Somewhere in a program where invocations come one after another."""

    name: str | None
    is_top_level: bool
    count: int = 0
    latest: str | None = None
    """The name of the last invocation to begin."""
    is_ambiguous: bool = False
    halt: Exception | None = None
    """The pause, or the loss of the run, that an invocation here has met."""
    failure: tuple[str, Exception] | None = None
    """If the latest request to the model failed: the step that would record that, and why."""

    def check_halt(self) -> None:
        if self.halt is not None:
            raise self.halt from self.halt.__cause__


@dataclass(eq=False)
class PluginState:
    """What the plug-ins keep for one execution of a program."""

    places: WeakKeyDictionary[Scope, dict[str, Place]] = field(default_factory=WeakKeyDictionary)
    invocations: dict[str | None, Any] = field(default_factory=dict)
    writers: tuple[PromptRecorder, Escalation] | None = None


places_lock = threading.RLock()
_branch: ContextVar[tuple[Scope, str, bool] | None] = ContextVar("branch", default=None)


@contextmanager
def branch(name: str) -> Iterator[None]:
    """Name the agents that run in this block, so that they can run at the same time as others.

    Args:
        name: Identifies the branch when the run resumes.

    Raises:
        UsageError: The name is not short text, or has a slash.
    """
    if not isinstance(name, str) or not _BRANCH_NAME.fullmatch(name):
        raise UsageError(f'{name!r} cannot name a branch: use short text with no slash, like "eu".')
    with in_branch(f"{values.escape_surrogates(name)}/", is_top_level=True):
        yield


def current_program() -> ProgramRun | None:
    """Inside a tool of another run, such as an `Agent`'s, a plug-in must not write to this one."""
    run = current_run.get()
    return run._program if run is not None and not run._program.scope.is_in_other_run else None


def state_of(program: ProgramRun) -> PluginState:
    with places_lock:
        program.plugin_state = program.plugin_state or PluginState()
        return program.plugin_state


def current_place(program: ProgramRun, agent: str | None = None) -> Place:
    scope = program.scope.innermost()
    path, is_top_level = _branch_in(scope)
    if agent and path and not is_top_level:
        path += f"{values.escape_surrogates(agent)}/"
    places = state_of(program).places.setdefault(scope, {})
    name = f"{scope.step}/{path}" if scope.step else path
    return places.setdefault(path, Place(name or None, is_top_level))


def _branch_in(scope: Scope) -> tuple[str, bool]:
    """A branch that was entered outside the running step is not part of the names inside it."""
    entered = _branch.get()
    return entered[1:] if entered and entered[0] is scope else ("", scope.step is None)


@contextmanager
def in_branch(name: str, *, is_top_level: bool) -> Iterator[None]:
    if (program := current_program()) is None:
        yield
        return
    scope = program.scope.innermost()
    path, was_top_level = _branch_in(scope)
    token = _branch.set((scope, path + name, is_top_level and was_top_level))
    try:
        yield
    finally:
        _branch.reset(token)
