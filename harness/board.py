"""The task board: each task's status, and the next step. Pure functions of the run's state."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agent_journal.harness.own_files import OwnFiles
from agent_journal.harness.plan import Plan, Task, TaskId, TaskStatus, plan_of
from agent_journal.replay.calls import Call
from agent_journal.replay.formats import text_of
from agent_journal.replay.state import RunState
from agent_journal.schemas.events import MessageAdded

FAILURES_MAX = 3
# Each attempt runs this many earlier checks, so that the work grows linearly with the plan.
EARLIER_CHECKS_MAX = 5

_CHECKING_STEPS = ("check", "evaluate", "recheck")
_CONFLICT = "The attempt conflicts with new commits on the branch. It does not count as a failure."


@dataclass(slots=True)
class TaskState:
    """One task's status and history."""

    task: Task
    status: TaskStatus
    attempts: int = 0
    """How many attempts have ended."""
    failures: int = 0
    """Failed attempts since a person last asked for more attempts."""
    error: str | None = None
    diff_file: str | None = None
    commit: str | None = None
    """The commit that completed it."""
    passed_before: bool = False
    """Whether its check passed before the latest attempt, and so proves nothing."""
    remarks: list[str] = field(default_factory=list)
    """What was unusual about the attempt that completed it."""
    alarms: list[str] = field(default_factory=list)
    """The loops that its workers got into."""


@dataclass(slots=True)
class Attempt:
    """The attempt in progress, with what its steps have found so far."""

    entry: TaskState
    base: str
    """The commit that it starts from."""
    broken: str | None
    """How the project failed before the worker began."""
    steps: set[str] = field(default_factory=set)
    tree: str | None = None
    error: str | None = None
    remarks: list[str] = field(default_factory=list)
    """What may explain a failure, but does not cause one."""
    worker_failed: bool = False
    round: int = 1
    """Increases when the branch moves after the check, which must then run again."""

    @property
    def counts_as_failure(self) -> bool:
        return self.error != _CONFLICT

    @property
    def task(self) -> Task:
        return self.entry.task

    @property
    def number(self) -> int:
        return self.entry.attempts + 1

    @property
    def full_error(self) -> str:
        return "\n\n".join(filter(None, (self.error, *self.remarks)))


@dataclass(frozen=True, slots=True)
class Step:
    """A journaled call that is due."""

    name: str
    tool: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Ending:
    """How the run ends, once no step is left."""

    outcome: Literal["succeeded", "failed"]
    why: str


@dataclass(slots=True)
class Board:
    """The fold of a harness run's calls."""

    goal: str
    repo: str | None = None
    base: str = ""
    branch: str = ""
    files: OwnFiles = field(default_factory=OwnFiles)
    given: dict[str, Any] | None = None
    """The plan as the user's file had it."""
    proposal: dict[str, Any] | None = None
    rejected: dict[str, Any] | None = None
    denials: list[str] = field(default_factory=list)
    plan: Plan | None = None
    """The approved plan."""
    tasks: dict[TaskId, TaskState] = field(default_factory=dict)
    pending: dict[TaskId, TaskState] = field(default_factory=dict)
    """The pending tasks, in the plan's order."""
    needs_baseline: dict[TaskId, Task] = field(default_factory=dict)
    """The pending tasks whose checks have not run yet."""
    attempt: Attempt | None = None
    last_commit: str | None = None
    _recently_done: deque[Task] = field(default_factory=lambda: deque(maxlen=EARLIER_CHECKS_MAX))
    last_passed: Task | None = None
    unrecorded: bool = False
    """Whether a status has changed since progress.json was committed."""
    records: int = 0
    commits: int = 0
    retries: int = 0
    rechecked: dict[str, str | None] = field(default_factory=dict)
    """Each check that has been run again since the last pass, and its error."""
    _to_recheck: deque[Task] = field(default_factory=deque)
    retry_comments: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    """What people have said to the run."""
    given_up: str | None = None
    revision: int = 0
    """Increases whenever a task's state changes."""

    def with_status(self, status: TaskStatus) -> list[TaskState]:
        return [each for each in self.tasks.values() if each.status == status]

    def awaited_by(self, task: Task) -> list[TaskId]:
        return [other for other in task.after if self.tasks[other].status != "done"]

    def recently_done(self, besides: str) -> list[Task]:
        """The latest finished tasks, one for each check other than `besides`."""
        done = (task for task in self._recently_done if self.tasks[task.id].status == "done")
        return list({task.check: task for task in done if task.check != besides}.values())

    def next_to_recheck(self) -> Task | None:
        """The first task that is done, and whose check has not run since the last pass."""
        if not self.rechecked:
            return next((each.task for each in self.with_status("done")), None)
        return self._to_recheck[0] if self._to_recheck else None

    def apply(self, call: Call) -> None:
        """Update the board with the next call that has ended."""
        answer = call.approval.answer if call.approval else None
        comment = answer.comment if answer else None
        if call.status == "denied":
            self._deny(call, comment)
        elif call.status == "ok":
            self._take_result(call, call.result)
            self.retry_comments += [comment] if comment and call.tool == "retry" else []
        elif call.status == "error" and call.tool in _CHECKING_STEPS:
            self._take_result(call, {"error": call.result})
        elif call.status == "error":
            self.given_up = f"Step {call.id} failed: {call.result}"

    def read_messages(self, state: RunState) -> None:
        self.messages = [
            text_of(item.content)
            for item in state.conversation.items
            if isinstance(item, MessageAdded) and item.source == "operator"
        ]

    def _deny(self, call: Call, comment: str | None) -> None:
        why = f": {comment}" if comment else "."
        if call.tool == "plan" and comment and self.given is None:
            self.denials.append(comment)
            self.rejected = self.proposal
            self.proposal = None
        elif call.tool == "retry":
            self.given_up = f"The blocked tasks were given up{why}"
        else:
            self.given_up = f"The {call.tool} was denied{why}"

    def _take_result(self, call: Call, found: Any) -> None:
        match call.tool:
            case "survey":
                self.repo = call.args["repo"]
                self.base = found["commit"]
                self.branch = found["branch"]
                self.proposal = self.given = found["plan"]
                self.files = OwnFiles(**found.get("files", {}))
            case "draft":
                self.proposal = found["plan"]
                self.given_up = found["error"]
            case "plan":
                self._adopt(plan_of(call.args))
            case "record":
                self.unrecorded = False
                self.records += 1
                self.last_commit = found["commit"]
            case "baseline":
                self._take_baseline(self.tasks[call.args["task"]], found["check"], found["passes"])
            case "prepare":
                entry = self.tasks[call.args["task"]]
                entry.passed_before = found.get("passes", False)
                self.needs_baseline.pop(entry.task.id, None)
                self.attempt = Attempt(entry, found["base"], found["broken"])
            case "recheck":
                self._recheck(call.args["command"], found.get("error"))
            case "retry":
                self._unblock()
            case _ if self.attempt is not None:
                self._advance(self.attempt, call.tool, found)

    def _adopt(self, plan: Plan) -> None:
        self.plan = plan
        self.unrecorded = True
        self.revision += 1
        self.tasks = {task.id: TaskState(task, task.status) for task in plan.tasks}
        self._list_pending()
        self.needs_baseline = {id: entry.task for id, entry in self.pending.items()}
        self._recently_done.extend(entry.task for entry in self.with_status("done"))
        for entry in self.with_status("blocked"):
            entry.error = "The plan marks it as blocked."

    def _take_baseline(self, entry: TaskState, check: str, passes: bool) -> None:
        assert self.plan is not None
        del self.needs_baseline[entry.task.id]
        entry.passed_before = passes
        if check != entry.task.check:
            entry.task = replace(entry.task, check=check)
            self.plan = replace(self.plan, tasks=tuple(each.task for each in self.tasks.values()))

    def _advance(self, attempt: Attempt, tool: str, found: dict[str, Any]) -> None:
        entry = attempt.entry
        attempt.steps.add(tool)
        attempt.base = found.get("base", attempt.base)
        attempt.tree = found.get("tree", attempt.tree)
        attempt.error = _CONFLICT if found.get("conflict") else attempt.error or found.get("error")
        attempt.remarks += found.get("remarks", ())
        attempt.worker_failed |= found.get("worker_failed", False)
        entry.alarms += found.get("alarms", ())
        if found.get("moved"):
            attempt.steps -= {"check", "commit"}
            attempt.round += 1
        elif tool == "commit" and not attempt.error:
            self._complete(attempt, found["commit"])
        elif tool == "rollback":
            self._fail(attempt, found["diff_file"])

    def _complete(self, attempt: Attempt, commit: str) -> None:
        entry = attempt.entry
        entry.status = "done"
        entry.error = entry.diff_file = None
        entry.remarks = attempt.remarks
        entry.commit = self.last_commit = commit
        self.last_passed = entry.task
        self._recently_done.append(entry.task)
        self.commits += 1
        self.rechecked = {}
        self._close(attempt)

    def _fail(self, attempt: Attempt, diff_file: str | None) -> None:
        entry = attempt.entry
        entry.error = attempt.full_error
        entry.diff_file = diff_file
        entry.failures += attempt.counts_as_failure
        if entry.failures >= FAILURES_MAX:
            entry.status = "blocked"
            self.unrecorded = True
        self._close(attempt)

    def _close(self, attempt: Attempt) -> None:
        entry = attempt.entry
        entry.attempts = attempt.number
        self.attempt = None
        if entry.status != "pending":
            self.pending.pop(entry.task.id, None)
        self.revision += 1

    def _recheck(self, command: str, error: str | None) -> None:
        if not self.rechecked:
            self._to_recheck = deque(each.task for each in self.with_status("done"))
        self.rechecked[command] = error
        while self._to_recheck and self._to_recheck[0].check in self.rechecked:
            self._to_recheck.popleft()
        for entry in self.with_status("done") if error else ():
            if entry.task.check == command:
                entry.status = "blocked"
                self.unrecorded = True
                entry.error = f"Regression: it was done, and fails at the end. {error}"
                self.revision += 1

    def _unblock(self) -> None:
        self.retries += 1
        self.revision += 1
        for entry in self.with_status("blocked"):
            entry.status = "pending"
            entry.failures = 0
        self._list_pending()

    def _list_pending(self) -> None:
        self.pending = {each.task.id: each for each in self.with_status("pending")}


def board_of(state: RunState) -> Board:
    board = Board(state.goal)
    for call in state.calls:
        board.apply(call)
    board.read_messages(state)
    return board


def next_step(board: Board, evaluates: bool = False) -> Step | Ending:
    """What follows the survey. The same board always gives the same step, under the same name."""
    if board.given_up:
        return Ending("failed", board.given_up)
    if board.plan is None:
        number = len(board.denials) + 1
        if board.proposal is None:
            return Step(_numbered("draft", number), "draft")
        return Step(_numbered("plan", number), "plan", board.proposal)
    if board.attempt is not None:
        return _step_of(board.attempt, evaluates)
    if board.unrecorded:
        return Step(_numbered("record", board.records + 1), "record")
    for task_id in board.needs_baseline:
        return Step(f"task-{task_id}.baseline", "baseline", {"task": task_id})
    for entry in board.pending.values():
        if not board.awaited_by(entry.task):
            return _task_step("prepare", entry.task, entry.attempts + 1)
    if (task := board.next_to_recheck()) is not None:
        return Step(f"recheck-{board.commits}.{task.id}", "recheck", {"command": task.check})
    if blocked := board.with_status("blocked"):
        errors = [{"id": each.task.id, "error": each.error} for each in blocked]
        return Step(_numbered("retry", board.retries + 1), "retry", {"blocked": errors})
    return Ending("succeeded", "Every task is done.")


def after_pass(board: Board, attempt: Attempt) -> Board:
    """The board as it will be once this attempt is committed: that commit must say so."""
    passed = replace(attempt.entry, status="done", attempts=attempt.number, error=None)
    return replace(board, tasks=board.tasks | {attempt.task.id: passed})


def _step_of(attempt: Attempt, evaluates: bool) -> Step:
    if attempt.error:
        # An aborted run's report quotes these arguments.
        blocks = attempt.entry.failures + attempt.counts_as_failure >= FAILURES_MAX
        why = attempt.error.partition("\n")[0]
        return _task_step("rollback", attempt.task, attempt.number, blocks=blocks, why=why)
    path = ("work", "check", "evaluate", "commit") if evaluates else ("work", "check", "commit")
    tool = next(each for each in path if each not in attempt.steps)
    step = _task_step(tool, attempt.task, attempt.number)
    return replace(step, name=_numbered(step.name, attempt.round))


def _task_step(tool: str, task: Task, number: int, **more: Any) -> Step:
    args = {"task": task.id, "attempt": number, **more}
    return Step(f"task-{task.id}.{number}.{tool}", tool, args)


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"
