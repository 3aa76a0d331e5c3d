"""A plan: tasks, their checks and their order. One reader serves plan files and the planner."""

import difflib
import json
import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal, get_args

from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.values import escape_surrogates

TaskStatus = Literal["pending", "done", "blocked"]
STATUSES: tuple[TaskStatus, ...] = get_args(TaskStatus)
TASKS_MAX = 5000
FILE_BYTES_MAX = 16 * 2**20
ID_CHARS_MAX = 80
# A command is one argument of the shell, and Linux takes none longer than 128 KiB.
COMMAND_BYTES_MAX = 60_000

_SHAPE = '{"tasks": [{"id": 1, "goal": "...", "check": "pytest -q"}]}'
_PLAN_KEYS = ("tasks", "goal", "start", "smoke", "notes", "protected")
# progress.json adds the last two, and can be given as a plan.
_TASK_KEYS = ("id", "goal", "check", "status", "after", "protected", "attempts", "error")
_OTHER_NAMES_OF_AFTER = ("depends_on", "dependson", "dependencies", "deps", "needs", "requires")
_FENCE = re.compile(r"(\A\s*```\w*|```\s*\Z)")  # as copied from a chat
_STRING_OR_EXTRA = re.compile(r'"(?:[^"\\]|\\.)*"|(//[^\n]*|/\*.*?\*/|,(?=\s*[]}]))', re.DOTALL)

logger = logging.getLogger(__name__)

TaskId = int | str


class BadPlan(UsageError):
    """A plan cannot be carried out as it is written."""


@dataclass(frozen=True, slots=True)
class Task:
    """A piece of work, and the command whose exit status says whether it is done."""

    id: TaskId
    goal: str
    check: str
    status: TaskStatus = "pending"
    after: tuple[TaskId, ...] = ()
    protected: tuple[str, ...] | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {"id": self.id, "goal": self.goal, "check": self.check, "status": self.status}
        after = {"after": list(self.after)} if self.after else {}
        protected = {} if self.protected is None else {"protected": list(self.protected)}
        return fields | after | protected


@dataclass(frozen=True, slots=True)
class Plan:
    """What a person approves: every command that the harness will run is in here."""

    tasks: tuple[Task, ...]
    goal: str = ""
    start: str = ""
    smoke: str = ""
    notes: str = ""
    protected: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        fields = {"goal": self.goal, "start": self.start, "smoke": self.smoke, "notes": self.notes}
        given = {k: v for k, v in (fields | {"protected": list(self.protected)}).items() if v}
        return given | {"tasks": [task.to_json() for task in self.tasks]}


def read_plan(path: Path) -> Plan:
    """The plan in a JSON file, in any Unicode encoding, with or without comments."""
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES_MAX + 1)
        return plan_of(_decoded(data))
    except OSError as error:
        raise BadPlan(f"Cannot read the plan {path}: {error.strerror}.") from None
    except BadPlan as problem:
        raise BadPlan(f"{path}: {problem}") from None


def plan_of(data: Any) -> Plan:
    """Raises `BadPlan` with the first thing that is wrong."""
    data = {"tasks": data} if isinstance(data, list) else data
    if not isinstance(data, dict) or not isinstance(entries := data.get("tasks"), list):
        raise BadPlan(f'The plan has no list of "tasks": write it like {_SHAPE}.')
    if not entries:
        raise BadPlan(f"The plan has no tasks: write it like {_SHAPE}.")
    if len(entries) > TASKS_MAX:
        raise BadPlan(f"The plan has {len(entries):,} tasks: split it into plans of {TASKS_MAX:,}.")
    _check_keys(data, _PLAN_KEYS, "The plan")
    ids = _ids(entries)
    _check_keys({key for entry in entries for key in entry}, _TASK_KEYS, "A task")
    tasks = tuple(_task(entry, own, ids) for entry, own in zip(entries, ids.values(), strict=True))
    _refuse_cycles(tasks)
    return Plan(
        tasks,
        goal=_text(data, "goal", "The plan"),
        start=_command(data, "start", "The plan"),
        smoke=_command(data, "smoke", "The plan"),
        notes=_text(data, "notes", "The plan"),
        protected=_globs(data, "The plan") or (),
    )


def _decoded(data: bytes) -> Any:
    if len(data) > FILE_BYTES_MAX:
        raise BadPlan(f"The plan is larger than {FILE_BYTES_MAX // 2**20} MiB: split it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadPlan(f"Line {line} is not UTF-8: save the plan as UTF-8.") from None
    # The second pass finds the trailing commas that had a comment after them.
    for extra in (_FENCE, _STRING_OR_EXTRA, _STRING_OR_EXTRA):
        text = extra.sub(_blanked, text)
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates, strict=False)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise BadPlan(f"Not JSON at {place} ({error.msg}): write it like {_SHAPE}.") from None
    except (RecursionError, ValueError):
        raise BadPlan(f"This is not a plan: write it like {_SHAPE}.") from None


def _blanked(found: re.Match[str]) -> str:
    """Replace with spaces, so that a later error has the right line and column."""
    return re.sub(r"\S", " ", found[1]) if found[1] else found[0]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(duplicate, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadPlan(f'An object has "{duplicate}" twice: keep one.')
    return members


def _check_keys(keys: Collection[str], known: tuple[str, ...], owner: str) -> None:
    """A misspelt "after" or "protected" would silently drop a safeguard."""
    for key in sorted(set(keys) - set(known)):
        near = difflib.get_close_matches(key.strip().lower(), known, n=1, cutoff=0.8)
        meant = "after" if key.lower() in _OTHER_NAMES_OF_AFTER else next(iter(near), None)
        if meant in known:
            raise BadPlan(f'{owner} has the key "{key[:80]}": write "{meant}".')
        logger.warning('%s has the key "%s", which is ignored.', owner, key[:80])


def _ids(entries: list[Any]) -> dict[str, TaskId]:
    """By their text, so that 3 and "3" name one task."""
    ids: dict[str, TaskId] = {}
    for place, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise BadPlan(f"Entry {place} of the tasks is not an object: write it like {_SHAPE}.")
        if (own := _id(entry.get("id"))) is None:
            raise BadPlan(
                f'Entry {place} of the tasks needs an "id": a whole number, or a name of up to '
                f"{ID_CHARS_MAX} characters."
            )
        if str(own) in ids:
            raise BadPlan(f"Two tasks have the id {own}: give each its own.")
        ids[str(own)] = own
    return ids


def _id(value: Any) -> TaskId | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        return None
    value = value.strip() if isinstance(value, str) else value
    return value if 0 < len(str(value)) <= ID_CHARS_MAX and str(value).isprintable() else None


def _task(entry: dict[str, Any], own: TaskId, ids: dict[str, TaskId]) -> Task:
    owner = f"Task {own}"
    if not (goal := _text(entry, "goal", owner)):
        raise BadPlan(f'{owner} has no "goal": say what is to be done.')
    if not (check := _command(entry, "check", owner)):
        raise BadPlan(f'{owner} has no "check": give a command that exits with 0 once it is done.')
    status = _text(entry, "status", owner).lower() or "pending"
    if status not in STATUSES:
        raise BadPlan(f'{owner} has the status "{status[:80]}": use pending, done or blocked.')
    after = []
    for other in _listed(entry.get("after")):
        if (named := _id(other)) is None or str(named) not in ids:
            raise BadPlan(f"{owner} comes after {str(other)[:80]}, but no task has that id.")
        after.append(ids[str(named)])
    return Task(own, goal, check, status, tuple(after), _globs(entry, owner))


def _text(members: dict[str, Any], key: str, owner: str) -> str:
    if (value := members.get(key)) is None:
        return ""
    if not isinstance(value, str):
        raise BadPlan(f'{owner} has a "{key}" that is not text: write it as one string.')
    if "\0" in value:
        raise BadPlan(f'{owner} has a NUL character in its "{key}": remove it.')
    return escape_surrogates(value).replace("\r\n", "\n").strip()


def _command(members: dict[str, Any], key: str, owner: str) -> str:
    if len((command := _text(members, key, owner)).encode()) > COMMAND_BYTES_MAX:
        raise BadPlan(
            f'{owner} has a "{key}" of over {COMMAND_BYTES_MAX:,} bytes: move it into a script.'
        )
    return command


def _globs(members: dict[str, Any], owner: str) -> tuple[str, ...] | None:
    if (given := members.get("protected")) is None:
        return None
    if not all(isinstance(glob, str) and glob.strip() for glob in _listed(given)):
        raise BadPlan(f'{owner} has a "protected" that is not a list of globs, like ["tests/**"].')
    return tuple(glob.strip() for glob in _listed(given))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _refuse_cycles(tasks: tuple[Task, ...]) -> None:
    try:
        TopologicalSorter({task.id: task.after for task in tasks}).prepare()
    except CycleError as error:
        ring = [str(each) for each in reversed(error.args[1])]
        shown = ring if len(ring) <= 12 else [*ring[:10], "...", ring[-1]]
        raise BadPlan(
            f'The tasks have a dependency cycle ({" after ".join(shown)}): remove one "after".'
        ) from None
