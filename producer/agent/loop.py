"""The agent loop. Each pass looks only at the run's state, so a resume is just the next pass."""

import threading
from concurrent.futures import wait
from itertools import islice

from agent_journal.producer.agent.models import Model, RequestRefused
from agent_journal.producer.agent.recovery import RecoveryController
from agent_journal.producer.agent.retries import RetryingModel
from agent_journal.producer.execution.blocking import BlockingExecutor, run_blocking
from agent_journal.producer.execution.calls import ToolCall, make_call
from agent_journal.producer.execution.undo import carry_out_abort
from agent_journal.producer.options import AgentSpec
from agent_journal.producer.ownership.session import Aborting, Session, urgency
from agent_journal.producer.steps.calls import close_unrun
from agent_journal.producer.steps.doubts import ask_person
from agent_journal.producer.steps.ending import finish_run
from agent_journal.producer.steps.turns import Turn, begin_turn, opening_message
from agent_journal.producer.threads import in_thread
from agent_journal.producer.tools.functions import InvalidArguments
from agent_journal.producer.tools.tool import function_of
from agent_journal.replay.calls import Call
from agent_journal.replay.conversation import Exchange
from agent_journal.replay.formats import ANTHROPIC, reply_text, stop_kind
from agent_journal.replay.goal import is_typed
from agent_journal.schemas.errors import Paused
from agent_journal.schemas.events import ContextStarted, MessageAdded, ModelTurn, QuestionAsked
from agent_journal.schemas.values import canonical, copied, stored

EMPTY_REPLIES_MAX = 3
_CONTINUE = (
    "Your last reply held neither a tool call nor a final answer. Continue the task, or give your "
    "answer if it is done."
)


class Loop:
    """Drives one session until its run finishes. Raises `Paused` when it must wait for someone."""

    def __init__(self, agent: AgentSpec, session: Session, model: Model) -> None:
        self._agent = agent
        self._session = session
        self._executor = BlockingExecutor(session.controls)
        self._model = RetryingModel(session, model, agent.model_attempts)
        self._recovery = RecoveryController(agent.recovery, session, self._model)
        self._has_new_warning = False
        self._started_at_seq = session.state.seq

    def run(self) -> None:
        session = self._session
        try:
            self._open_context()
            self._check_fork_edits()
            while session.state.status != "finished":
                self._recovery.raise_alarms()
                session.apply_signals()
                session.check_stop()
                self._step()
        except Aborting:
            run_blocking(carry_out_abort(self._executor, session, self._agent.tools))

    def _step(self) -> None:
        state = self._session.state
        exchange = state.last_exchange
        open_calls = [call for call in exchange.calls if call.outcome is None] if exchange else []
        if exchange and open_calls:
            self._make_calls(exchange.turn, open_calls)
        elif exchange and state.conversation.items[-1] is exchange and self._is_final(exchange):
            self._conclude(exchange.turn)
        else:
            self._take_turn()

    # The context

    def _open_context(self) -> None:
        """A resume keeps the recorded prompt and tools, to which signed thinking is bound."""
        session = self._session
        recorded = session.state.context
        params = stored(self._agent.params)
        if recorded is None:
            session.append(
                ContextStarted(
                    reason="changed" if session.state.conversation.items else "first",
                    format=ANTHROPIC.name,
                    system=session.redactor.redact(self._agent.system),
                    tools=self._agent.definitions,
                    params=params,
                )
            )
        elif recorded.params != params:
            session.append(
                ContextStarted(
                    reason="changed",
                    format=ANTHROPIC.name,
                    system=recorded.system,
                    tools=recorded.tools,
                    params=params,
                    handoff=recorded.handoff,
                    drops_thinking=(recorded.params or {}).get("model") != self._agent.model,
                )
            )
        if not session.state.conversation.items:
            # Whoever queued the run may not have known this agent's secrets.
            opening = opening_message(session.state)
            content = session.redactor.redact(opening.content)
            session.append(opening.model_copy(update={"content": content}))

    def _check_fork_edits(self) -> None:
        """Whoever made a fork may not have known this agent's secrets."""
        state = self._session.state
        has_continued = state.last_exchange and state.last_exchange.turn.seq > state.forked_at
        if not state.forked_at or has_continued or self._session.run.stop_before():
            return
        edits = [state.context and state.context.system]
        edits += [c.result for c in state.calls if c.outcome and c.outcome.source == "person"]
        edits += [
            item.content
            for item in (*state.conversation.items, *state.conversation.held)
            if isinstance(item, MessageAdded) and item.source == "operator"
        ]
        if canonical(self._session.redactor.redact(edits)) != canonical(edits):
            raise Paused(
                "This fork's prompt, message or results hold text that the agent redacts, so they "
                "are not sent to the model: fork again without that text.",
                "error",
            )

    # Turns

    def _take_turn(self) -> None:
        session = self._session
        turn = begin_turn(session, model=self._agent.model)
        self._has_new_warning |= any(turn.warnings.values())
        conversation = session.state.conversation
        last = conversation.items[-1]
        # No message may split an unfinished reply.
        is_split = isinstance(last, Exchange) and not last.calls
        if (not is_split or self._recovery.must_reset) and self._recovery.intervene():
            return
        if not is_split and not conversation.open_server_calls:
            self._remind(turn)
        try:
            self._model.ask(turn, session.state.request)
        except RequestRefused as refusal:
            self._recovery.after_refusal(refusal)

    def _remind(self, turn: Turn) -> None:
        """Tell the model of its budget and its goal. History is only ever appended to."""
        session = self._session
        if turn.warnings and (self._has_new_warning or self._recovery.budget_notice_due):
            used = " and ".join(map(str, turn.warnings))
            notice = f"You have used {used} of your budget. Finish what matters most first."
            session.append(MessageAdded(role="user", content=notice, source="harness"))
            self._has_new_warning = False
        last = session.state.conversation.items[-1]
        is_repeated = isinstance(last, MessageAdded) and last.source == "goal"
        if is_typed(session.state.goal) and not is_repeated:
            goal = f"Your goal, unchanged:\n{session.state.goal}"
            session.append(MessageAdded(role="user", content=goal, source="goal", joined=True))

    def _is_final(self, exchange: Exchange) -> bool:
        kind = stop_kind(exchange.turn)
        if kind == "context_full":
            return not self._recovery.must_reset
        return kind not in ("unfinished", "tool_calls")

    def _conclude(self, turn: ModelTurn) -> None:
        session = self._session
        text = reply_text(turn)
        if stop_kind(turn) == "empty" and not self._agent.chat:
            self._prompt_to_continue()
            return
        if self._agent.chat:
            session.ask_once(QuestionAsked(kind="input", detail=text))
            raise Paused(
                f"It awaits a message: `agent-journal say {session.run.id} TEXT`.", "input"
            )
        if stop_kind(turn) == "finished":
            finish_run(session, "succeeded", text)
            return
        try_again = (
            f"The model stopped with {turn.stop_reason}. Try that turn again with "
            f"`agent-journal fork {session.run.id} --at {turn.seq - 1}`."
        )
        finish_run(session, "failed", text, turn.stop_reason, [try_again])

    def _prompt_to_continue(self) -> None:
        """An empty reply is a failure. Each time that the run is resumed, it gets new tries."""
        session = self._session
        items = reversed(session.state.conversation.items)
        turns = (item.turn for item in items if isinstance(item, Exchange))
        latest = list(islice(turns, EMPTY_REPLIES_MAX))
        empty = [t for t in latest if t.seq > self._started_at_seq and stop_kind(t) == "empty"]
        if len(empty) == EMPTY_REPLIES_MAX:
            run_id = session.run.id
            raise Paused(
                f"The model's last {EMPTY_REPLIES_MAX} replies held neither a call nor an answer. "
                f"Run it again, steer it with `agent-journal say {run_id} TEXT`, or give it a new "
                f"conversation with `agent-journal reset {run_id}`.",
                "error",
            )
        session.append(MessageAdded(role="user", content=_CONTINUE, source="harness"))

    # Calls

    def _make_calls(self, turn: ModelTurn, calls: list[Call]) -> None:
        if stop_kind(turn) != "tool_calls":  # the arguments may be cut short
            why = f"Not run: the reply stopped with {turn.stop_reason}."
            close_unrun(self._session, calls, "skipped", why)
            return
        if len(calls) == 1 or self._agent.parallel_calls == 1:
            pauses = [self._try_call(call) for call in calls]
        else:
            pauses = self._try_calls_at_once(calls)
        if any(pauses):
            raise min(filter(None, pauses), key=urgency)

    def _try_calls_at_once(self, calls: list[Call]) -> list[Paused | None]:
        slots = threading.Semaphore(self._agent.parallel_calls)

        def in_slot(call: Call) -> Paused | None:
            with slots:
                return self._try_call(call)

        futures = [in_thread(lambda call=call: in_slot(call), f"call-{call.id}") for call in calls]
        wait(futures)  # all of them, so that one's failure does not leave another in doubt
        return [future.result() for future in futures]

    def _try_call(self, call: Call) -> Paused | None:
        """A call that must wait does not hold up the others of its turn."""
        try:
            if (valid := self._validated(call)) is not None:
                run_blocking(make_call(self._executor, self._session, valid))
        except Paused as pause:
            return pause
        return None

    def _validated(self, call: Call) -> ToolCall | None:
        """Returns None if the call is wrong, and the model has been told why."""
        try:
            if (tool := self._agent.tools.get(call.tool)) is None:
                raise InvalidArguments(f"There is not a valid tool named {call.tool!r}.")
            args = function_of(tool).validate(copied(call.asked_args))  # the tool may change them
        except InvalidArguments as problem:
            if call.status == "in_doubt":
                raise ask_person(self._session, call).pause from None
            if call.approval or call.requests or call.attempts:
                raise _code_changed(self._session.run.id, call, problem) from None
            close_unrun(self._session, [call], "error", str(problem))
            return None
        return ToolCall(
            call.id,
            tool,
            call.asked_args,
            args,
            approval_reason=self._recovery.approval_reason(tool),
            shown_chars_max=self._agent.result_chars_max,
        )


def _code_changed(run_id: str, call: Call, problem: InvalidArguments) -> Paused:
    """The call was valid when it began, so the model is not at fault, and cannot correct it."""
    return Paused(
        f"Call {call.id} ({call.tool}) began under other code, and does not fit this agent. "
        f"{problem} Run it with the earlier tool, `agent-journal fork {run_id} --at "
        f"{call.seq - 1} --agent FILE.py:AGENT` to ask the model again, or abort it.",
        "error",
        call.id,
    )
