"""`Agent`: a model, its tools and its limits, run on a journal."""

import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from agent_journal.producer.agent.loop import Loop
from agent_journal.producer.agent.models import AnthropicModel, Model, request_params
from agent_journal.producer.content import input_blocks
from agent_journal.producer.execution.asynchronous import run_in_thread
from agent_journal.producer.execution.blocking import outcome_in_thread
from agent_journal.producer.execution.interrupts import grace_on_ctrl_c
from agent_journal.producer.journal import Journal, services_of
from agent_journal.producer.options import AgentSpec, Budget, Recovery, limits_of, tool_names
from agent_journal.producer.ownership import starting
from agent_journal.producer.ownership.claims import create_queued
from agent_journal.producer.ownership.controls import Controls
from agent_journal.producer.ownership.session import Session, drive
from agent_journal.producer.services import Services
from agent_journal.producer.steps.ending import finish_run
from agent_journal.producer.steps.signed_answers import require_public_keys
from agent_journal.producer.threads import is_in_event_loop
from agent_journal.producer.tools.signatures import Function
from agent_journal.producer.tools.tool import as_tool, function_of, secrets_of
from agent_journal.replay.formats import ANTHROPIC, PLAIN, Blocks
from agent_journal.replay.goal import Goal
from agent_journal.replay.run import Run
from agent_journal.replay.state import RunState
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.events import Parent, RunStarted
from agent_journal.schemas.signals import Command

if TYPE_CHECKING:
    import anthropic  # it takes over a second to import

# After a message or an answer, workers leave a chat for this long to the service that drives it.
CHAT_HOLD_MS = 2000
# A chat that only workers have driven waits just long enough for a service to take it over.
WORKERS_CHAT_HOLD_MS = 250


@dataclass(frozen=True, eq=False)
class Agent:
    """A loop of model turns and tool calls, for Anthropic's Messages API.

    It holds no state of any run, so one agent can drive many runs at once.

    Args:
        model: The model's id.
        tools: `@tool`s and plain functions. A dict defines one of the provider's own tools.
        system: The system prompt.
        budget: The limits of each run.
        recovery: What it does when it is stuck.
        name: Workers take only runs of their agent's name.
        version: Recorded each time that a process takes one of its runs.
        chat: Pause for the next message where another agent would finish.
        max_tokens: The limit on each reply.
        params: Other members of the request, such as `thinking`. None removes a default.
        client: An Anthropic client. By default, one is made from the environment.
        parallel_calls: How many of a turn's calls run at once.
        model_attempts: After this many failed requests in a row, the run pauses.
        result_chars_max: The model sees the two ends of a longer result. The journal keeps it all.

    Raises:
        UsageError: An option is not valid, or two tools have one name.
    """

    model: str
    tools: Sequence[Function | dict[str, Any]] = ()
    _: KW_ONLY
    system: str | Blocks | None = None
    budget: Budget = field(default_factory=Budget)
    recovery: Recovery = field(default_factory=Recovery)
    name: str | None = None
    version: str | None = None
    chat: bool = False
    max_tokens: int = 32_000
    params: Mapping[str, Any] = field(default_factory=dict)
    client: "anthropic.Anthropic | None" = None
    parallel_calls: int = 8
    model_attempts: int = 10
    result_chars_max: int = 200_000
    _spec: AgentSpec = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spec", _checked(self))

    def run(
        self,
        journal: Journal,
        run_id: str | None = None,
        goal: str | Goal | Blocks | None = None,
        *,
        labels: Mapping[str, object] | None = None,
        force: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> RunState:
        """Start or resume a run, and return its state once it has finished or paused.

        A pause or a failed tool raises nothing: look at the state's `status` and `reason`.

        Args:
            journal: Where the run is recorded.
            run_id: If that run exists, it is resumed. By default, a new id.
            goal: Text, a `Goal` or content blocks. Without one, a run can only be resumed.
            labels: Keys and values by which to find the run and to share budgets.
            force: Take the run even if a live worker owns it.
            on_text: Gets the model's text as it streams.

        Raises:
            RunBusy: Another live worker owns the run.
            Fenced: Another worker took the run meanwhile.
            UsageError: The run has another goal or agent, or there is no API key.
        """
        started = first_event(self, services_of(journal), goal, labels)
        has_async_tool = any(function_of(tool).is_async for tool in self._spec.tools.values())
        if has_async_tool and is_in_event_loop():
            warnings.warn(
                "Agent.run blocks the running event loop, so an async tool that needs that loop "
                "will hang: use `await agent.arun(...)`.",
                RuntimeWarning,
                stacklevel=2,
            )
        controls = Controls(on_text)
        with grace_on_ctrl_c(controls):
            return run_agent(self, services_of(journal), run_id, started, controls, force=force)

    async def arun(
        self,
        journal: Journal,
        run_id: str | None = None,
        goal: str | Goal | Blocks | None = None,
        *,
        labels: Mapping[str, object] | None = None,
        force: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> RunState:
        """`run`, without blocking the event loop. Async tools and `on_text` run on your loop.

        Cancelling the task releases the run. An effect that is running is left to finish.
        """
        services = services_of(journal)
        started = first_event(self, services, goal, labels)
        controls = Controls()
        if on_text is not None:
            controls.on_text = partial(_call_on_loop, on_text, controls)
        work = partial(run_agent, self, services, run_id, started, controls, force=force)
        return await run_in_thread(work, controls, f"run-{run_id}")

    def queue(
        self,
        journal: Journal,
        run_id: str | None = None,
        goal: str | Goal | Blocks | None = None,
        *,
        labels: Mapping[str, object] | None = None,
    ) -> RunState:
        """Start a run and leave it for a worker whose agent has the same name.

        A run that exists is left as it is. The arguments are those of `run`.
        """
        services = services_of(journal)
        started = first_event(self, services, goal, labels)
        run = starting.read_to_claim(services.store, run_id or starting.new_run_id(), started)
        if started is not None and not run.exists:
            _check_can_run(self._spec, services, run, started)
            create_queued(services.store, run, started)
        return run.state

    def _run_as_child(self, parent: Session, run_id: str, goal: str, link: Parent) -> RunState:
        started = first_event(self, parent.services, goal, parent.state.labels, link)
        return run_agent(self, parent.services, run_id, started, parent.controls, parent=parent)

    @cached_property
    def _model(self) -> Model:
        return AnthropicModel(self.client)


# The rest is for this package only: programs must not rely on it.


def spec_of(agent: Agent) -> AgentSpec:
    return agent._spec


def with_default_name(agent: Agent, name: str) -> Agent:
    """The agent, named `name` unless the user has named it."""
    if agent.name:
        return agent
    named = replace(agent, name=name)
    object.__setattr__(named, "_spec", replace(named._spec, is_named=False))
    return named


def first_event(
    agent: Agent,
    services: Services,
    goal: str | Goal | Blocks | None,
    labels: Mapping[str, object] | None = None,
    parent: Parent | None = None,
) -> RunStarted | None:
    """The event that starts a run of this agent. Without a goal, a run can only be resumed."""
    spec = agent._spec
    services.redactor.learn(name for tool in spec.tools.values() for name in secrets_of(tool))
    if goal is None:
        return None
    if not (goal and str(goal).strip()):
        raise UsageError("The goal is empty: say what the agent should do.")
    return starting.first_event(
        services,
        input_blocks(goal) or str(goal),
        spec.name,
        is_named=spec.is_named,
        version=spec.version,
        labels=labels,
        limits=spec.limits,
        parent=parent,
    )


def run_agent(
    agent: Agent,
    services: Services,
    run: Run | str | None,
    started: RunStarted | None,
    controls: Controls,
    *,
    force: bool = False,
    parent: Session | None = None,
    model: Model | None = None,
    is_worker: bool = False,
) -> RunState:
    """Drive a run that has just been read, or the run of an id, or a new one."""
    if not isinstance(run, Run):
        run = starting.read_to_claim(services.store, run or starting.new_run_id(), started)
    if run.log.finished:
        return run.state
    _check_can_run(agent._spec, services, run, started)
    asked = model or agent._model
    spec = agent._spec

    def work(session: Session) -> None:
        if spec.chat:
            session.hold_ms = WORKERS_CHAT_HOLD_MS if is_worker else CHAT_HOLD_MS
        if session.state.input is not None and not session.state.forked_at:
            finish_run(
                session, "failed", reason=f"{spec.name} is an agent: give it a goal, and no input."
            )
            return
        if missing := _missing_limits(spec, session.run):
            session.send(Command(action="budget", limits=missing, sender="worker", origin="worker"))
        Loop(spec, session, asked).run()

    return drive(
        services, run, started, controls, work, force=force, version=spec.version, parent=parent
    )


def _missing_limits(spec: AgentSpec, run: Run) -> dict[str, float]:
    """Whoever queued a run by the agent's name alone did not know the agent's budget."""
    if run.state.context is not None or run.state.forked_at:
        return {}
    pending = [each.signal for each in run.log.unapplied.values()]
    given = {name for each in pending if isinstance(each, Command) for name in each.limits}
    given |= run.state.limits.keys()
    return {name: limit for name, limit in spec.limits.items() if name not in given}


def _checked(agent: Agent) -> AgentSpec:
    for option in ("max_tokens", "parallel_calls", "model_attempts", "result_chars_max"):
        if getattr(agent, option) < 1:
            raise UsageError(f"Agent's {option} must be at least 1.")
    if not isinstance(agent.recovery, Recovery):
        raise UsageError(f"Agent's recovery must be a Recovery, not {agent.recovery!r}.")
    declared = [as_tool(each) for each in agent.tools if not isinstance(each, dict)]
    tools = {tool.name: tool for tool in declared}
    if len(tools) < len(declared):
        raise UsageError("Two of this agent's tools have one name: give one of them name=.")
    defined = [each for each in agent.tools if isinstance(each, dict)]
    for each in filter(ANTHROPIC.is_run_by_program, defined):
        if each.get("name") not in tools:
            raise UsageError(
                f"Anthropic does not run {each['type']} itself: add a function named "
                f"{each.get('name')!r} to the agent's tools, beside this dict."
            )
    if unknown := set(tool_names(agent.recovery.exempt)) - tools.keys():
        raise UsageError(f"Recovery exempts {min(unknown)}, which is not a tool of this agent.")
    return AgentSpec(
        name=agent.name or starting.DEFAULT_AGENT_NAME,
        is_named=bool(agent.name),
        version=agent.version,
        model=agent.model,
        system=agent.system,
        tools=tools,
        server_tools=defined,
        params=request_params(agent.model, agent.max_tokens, agent.params),
        limits=limits_of(agent.budget),
        recovery=agent.recovery,
        chat=agent.chat,
        parallel_calls=agent.parallel_calls,
        model_attempts=agent.model_attempts,
        result_chars_max=agent.result_chars_max,
    )


def _check_can_run(spec: AgentSpec, services: Services, run: Run, new: RunStarted | None) -> None:
    """Refuse before anything is written."""
    starting.check_same_agent(run, spec.name if spec.is_named else None)
    if run.state.format not in (ANTHROPIC.name, PLAIN.name):
        raise UsageError(
            f"Run {run.id} is in the {run.state.format} format, and Agent speaks Anthropic's: "
            "continue it in your own loop (`journal.open_run`)."
        )
    _ = spec.definitions  # evaluates every tool's type hints
    services.redactor.learn(name for tool in spec.tools.values() for name in secrets_of(tool))
    for tool in spec.tools.values():
        require_public_keys(services, tool.name, tool.policy)
    limits = new.limits if new and not run.exists else run.state.limits
    limits = limits | (_missing_limits(spec, run) if run.exists else {})
    if "cost_usd" in limits or spec.recovery.check_in_cost_usd is not None:
        services.prices.require(spec.model)
        if isinstance(spec.recovery.audit, str):
            services.prices.require(spec.recovery.audit)


def _call_on_loop(on_text: Callable[[str], object], controls: Controls, text: str) -> None:
    async def call() -> None:
        if isinstance(returned := on_text(text), Awaitable):
            await returned

    if error := outcome_in_thread(call, controls).error:
        raise error
