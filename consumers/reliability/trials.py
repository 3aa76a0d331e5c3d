"""Trials, and reading them from CSV. A trial is one attempt at a task of known length."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from agent_journal.schemas.errors import UsageError

# Far beyond any task, and well inside what the arithmetic can hold.
LENGTH_MIN = 1e-6
LENGTH_MAX = 1e9
# Tables and plots give no figure for a horizon this many times beyond the lengths that were tried.
EXTRAPOLATION_MAX = 1000

Unit = Literal["minutes", "steps"]
"""A task's length is the minutes that it takes a person, or its number of steps."""

FILE_BYTES_MAX = 256 * 1024 * 1024
TITLE_ROWS_MAX = 50

# Each column's headers, the preferred one first, without case, spaces or punctuation.
_HEADERS = {
    "agent": ("alias", "agent", "model"),
    "task": ("taskid", "task"),
    "family": ("taskfamily", "family"),
    "minutes": ("humanminutes", "minutes"),
    "steps": ("steps",),
    "score": ("scorebinarized", "scorebinarised", "score", "success", "scorecont"),
    "cost": ("generationcost", "costusd", "cost"),
    "name": ("runid",),
}
_WORDS: dict[str, float] = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso"), 0.0),
}
_MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_DECORATION = re.compile(r"[\s'\u2019$]")
_NUMERAL = re.compile(r"[-+]?[\d.,]+(?:e[-+]?\d+)?%?")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

CsvRow = tuple[int, list[str]]
"""A line's number, and its cells."""


def normalized(name: str) -> str:
    """The name in Unicode NFC. macOS, for example, stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in case, width, spaces, dashes or invisible marks."""
    groups: dict[str, set[str]] = defaultdict(set)
    for name in set(names):
        folded = unicodedata.normalize("NFKC", name).casefold()
        kinds = ((char, unicodedata.category(char)) for char in folded if not char.isspace())
        key = "".join("-" if kind == "Pd" else char for char, kind in kinds if kind != "Cf")
        groups[key].add(name)
    return sorted(sorted(group) for group in groups.values() if len(group) > 1)


@dataclass(frozen=True, slots=True)
class Trial:
    agent: str
    family: str
    task: str
    length: float
    unit: Unit
    succeeded: bool
    name: str
    """The run's id, or another name by which a person can find it."""
    cost_usd: float | None = None
    suspicion: str | None = None
    """Evidence in the run that its score may be wrong."""


@dataclass
class TrialSet:
    """Trials, with remarks on the runs that were left out or reinterpreted."""

    trials: list[Trial] = field(default_factory=list)
    remarks: Counter[str] = field(default_factory=Counter)
    """How many runs each remark is about."""

    def passes(self, score: float, pass_score: float) -> bool:
        if 0 < score < pass_score:
            self.remarks[f"scored under {pass_score:g} and count as failed (see --pass-score)"] += 1
        return score >= pass_score


def read_trials(path: Path, pass_score: float = 1.0) -> TrialSet:
    """A row that lacks its length or score is left out, and counted in a remark."""
    delimiter, header, rows = _table(normalized(_text_of(path)), path)
    columns = _columns(header)
    unit = "minutes" if "minutes" in columns else "steps"
    marks = _NumberParser(rows, delimiter)
    sample = TrialSet()
    for line, cells in rows:
        found = {name: cells[index] for name, index in columns.items() if index < len(cells)}
        place = f"{path}, line {line}"
        if any(cells[len(header) :]):
            raise UsageError(
                f"{place} has more cells than the header: quote any that holds {delimiter!r}."
            )
        numbers = {}
        for name in found.keys() & {unit, "score", "cost"}:
            try:
                numbers[name] = marks.number(found[name], columns[name])
            except ValueError as problem:
                raise UsageError(
                    f"{place}: {header[columns[name]]} is {found[name][:40]!r}, {problem}."
                ) from None
        length = numbers.get(unit)
        score = numbers.get("score")
        if length is None or score is None or ("task" in columns and not found.get("task")):
            sample.remarks["have no task, length or score, and are left out"] += 1
            continue
        if not LENGTH_MIN <= length <= LENGTH_MAX:
            raise UsageError(
                f"{place}: a task cannot take {length:g} {unit}. Correct it, or leave it empty."
            )
        task = found.get("task") or f"line {line}"
        sample.trials.append(
            Trial(
                agent=found.get("agent")
                or ("unnamed" if "agent" in columns else normalized(path.stem)),
                family=found.get("family") or task,
                task=task,
                length=length,
                unit=unit,
                succeeded=sample.passes(score, pass_score),
                name=found.get("name") or task,
                cost_usd=numbers.get("cost"),
            )
        )
    return sample


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > FILE_BYTES_MAX:
        raise UsageError(f"{path} is over {FILE_BYTES_MAX >> 20} MiB: split it by agent.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook: save its sheet as CSV.")
    encoding = json.detect_encoding(data)  # UTF-8 or UTF-16, with or without a byte order mark
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:  # Excel's plain "CSV" is Windows-1252
        return data.decode("cp1252" if encoding.startswith("utf-8") else encoding, "replace")


def _table(text: str, path: Path) -> tuple[str, list[str], list[CsvRow]]:
    """The delimiter, header and rows. It tries each delimiter until it finds a header."""
    for delimiter in ",;\t|":
        rows = _rows(text, delimiter, path)
        for _, header in islice(rows, TITLE_ROWS_MAX):
            columns = _columns(header)
            if "score" in columns and columns.keys() & {"minutes", "steps"}:
                # The header is repeated where files were concatenated.
                return delimiter, header, [row for row in rows if row[1] != header]
    raise UsageError(
        f"{path} has no header with human_minutes and score_binarized: give a CSV file with those "
        "columns, and with alias, task_id and task_family."
    )


def _rows(text: str, delimiter: str, path: Path) -> Iterator[CsvRow]:
    csv.field_size_limit(FILE_BYTES_MAX)
    lines = io.StringIO(text.replace("\ufeff", "").replace("\x1a", ""), newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None


def _columns(header: list[str]) -> dict[str, int]:
    plain = [re.sub(r"\(.*\)|[\W_]", "", cell[:100].lower()) for cell in header]
    return {
        name: plain.index(found[0])
        for name, spellings in _HEADERS.items()
        if (found := [each for each in spellings if each in plain])
    }


class _NumberParser:
    """Parses numbers. For an ambiguous one, such as 1,200, its column or else its file decides."""

    def __init__(self, rows: list[CsvRow], delimiter: str) -> None:
        cells: dict[int, set[str]] = {}
        for _, row in rows:
            for index, cell in enumerate(row):
                if "." in cell or "," in cell:
                    cells.setdefault(index, set()).add(cell)
        self._by_column = {index: _marks_in(column) for index, column in cells.items()}
        self._in_file: set[str] = set().union(*self._by_column.values())
        self._delimiter = delimiter

    def number(self, cell: str, column: int) -> float | None:
        """None if the cell is empty. A `ValueError`'s message completes "X is 'cell', ..."."""
        text = _DECORATION.sub("", cell).lower()
        if text in _MISSING or text in _WORDS:
            return _WORDS.get(text)
        mark = self._implied(text, column) if _AMBIGUOUS.fullmatch(text) else _mark_of(text)
        group = re.escape("." if mark == "," else ",")
        digits = re.sub(rf"(?<=\d){group}(?=\d{{3}}(?!\d))", "", text).replace(mark or ".", ".")
        try:
            number = float(digits.removesuffix("%")) / (100 if digits.endswith("%") else 1)
        except ValueError:
            number = None
        if number is None or abs(number) == float("inf") or not _NUMERAL.fullmatch(text):
            raise ValueError("which is not a number: correct it, or leave it empty")
        return number

    def _implied(self, text: str, column: int) -> str:
        marks = self._by_column.get(column) or self._in_file
        if len(marks) == 1:
            return min(marks)
        if not marks and ("." in text or self._delimiter == ";"):
            return "." if "." in text else ","
        raise ValueError(
            "which could be thousands or decimals: write it without a thousands separator, or "
            "with other than three decimals"
        )


def _marks_in(cells: Iterable[str]) -> set[str]:
    texts = (_DECORATION.sub("", cell).lower() for cell in cells)
    plain = (text for text in texts if _NUMERAL.fullmatch(text) and not _AMBIGUOUS.fullmatch(text))
    # With several marks of one kind a cell may be a date or a version, so it proves nothing.
    return {mark for text in plain if (mark := _mark_of(text)) and mark in text}


def _mark_of(text: str) -> str | None:
    """The decimal mark of a number that can be read only one way: the last, unless it repeats."""
    marks = re.findall("[.,]", text)
    if not marks:
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else ",."[marks[-1] == ","]
