"""Printing. Whatever an agent, a tool or a user wrote reaches the terminal as plain text."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from agent_journal.schemas.limits import fit

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

UNKNOWN = "-"
# Wrapping a row costs about a millisecond, so a longer table is printed without it.
WRAPPED_ROWS_MAX = 200
LINES_PER_WRITE = 200
ROWS_PER_PART = 2000

T = TypeVar("T")

Line = tuple[str, dict[str, Any]]
"""A text, and its style as `click.style` takes it."""

# Control characters, marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    "green": ("succeeded", "ok", "done"),
    "red": ("failed", "error", "in_doubt", "denied"),
    "yellow": ("paused", "aborted", "awaiting_approval", "skipped", "waiting", "silent", "needs"),
    "cyan": ("running", "deduplicated", "undone"),
}


def safe(text: str) -> str:
    """`text` with control characters escaped, so that a terminal does not act on them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, chars_max: int | None = None) -> str:
    if chars_max is None:
        return safe(" ".join(text.split()))
    line = safe(" ".join(text[: 4 * chars_max].split()))
    return fit(line, chars_max)


def colour_of(status: str) -> str | None:
    words = re.findall(r"\w+", status)
    return next((colour for colour, marks in _COLOURS.items() if set(words) & set(marks)), None)


def echo(text: str, *, err: bool = False, **style: Any) -> None:
    echo_all([(text, style)], err=err)


def echo_all(lines: Iterable[Line], *, err: bool = False) -> None:
    """Print many lines, in batches."""
    # Given by name, so that a progress bar which has replaced the stream gets the lines.
    stream = sys.stderr if err else sys.stdout
    styled = stream.isatty()
    shown = (click.style(safe(text), **style) if styled else safe(text) for text, style in lines)
    while batch := list(islice(shown, LINES_PER_WRITE)):
        click.echo("\n".join(batch), file=stream, color=True)


def print_json(rows: Iterable[dict[str, Any]], flush: bool = False) -> None:
    """Strict JSON in ASCII, one object a line."""
    for row in rows:
        print(json.dumps(row, allow_nan=False).replace("\x7f", "\\u007f"), flush=flush)


class Table(NamedTuple):
    """A header that begins with > is aligned right; only one that begins with ~ may wrap."""

    headers: Sequence[str]
    cells: list[list[str]]

    def __rich__(self) -> "RenderableType":
        import rich.table
        from rich.text import Text

        built = rich.table.Table(box=None, pad_edge=False, header_style="bold")
        for header, width in zip(self.headers, self.widths(), strict=True):
            built.add_column(
                header.lstrip(">~"),
                justify="right" if header.startswith(">") else "left",
                no_wrap=not header.startswith("~"),
                min_width=min(width, 16) if header.startswith("~") else width,
            )
        for row in self.cells:
            built.add_row(
                *(
                    Text(text, style=(header == "STATUS" and colour_of(text)) or "")
                    for header, text in zip(self.headers, row, strict=True)
                )
            )
        return built

    def lines(self, widths: Sequence[int]) -> Iterator[Line]:
        """One line for each row, with no wrapping or colour."""
        columns = zip(self.headers, widths, strict=True)
        layout = "  ".join(f"{{:{'>' if h.startswith('>') else '<'}{w}}}" for h, w in columns)
        yield layout.format(*(h.lstrip(">~") for h in self.headers)).rstrip(), {"bold": True}
        for row in self.cells:
            yield layout.format(*row).rstrip(), {}

    def widths(self) -> list[int]:
        return [max(map(len, column)) for column in zip(self.headers, *self.cells, strict=True)]


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    cells = [[UNKNOWN if cell is None else one_line(str(cell)) for cell in row] for row in rows]
    return Table(headers, cells)


def console() -> "Console":
    from rich.console import Console

    return Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 400)


def print_table(built: Table) -> None:
    """A table too wide for the terminal wraps there: a run id is never cut."""
    if len(built.cells) > WRAPPED_ROWS_MAX:
        echo_all(built.lines(built.widths()))
        return
    screen = console()
    least = screen.measure(built, options=screen.options.update_width(10_000)).minimum
    screen.width = max(screen.width, least)
    with screen.capture() as captured:
        screen.print(built)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_in_parts(build: Callable[[list[T]], Table], rows: Iterator[T]) -> bool:
    """Print a long table's first rows before the rest is read. Returns False if it has none.

    A wider cell in a later part widens its column from there on.
    """
    if not (part := list(islice(rows, ROWS_PER_PART))):
        return False
    print_table(built := build(part))
    widths = built.widths()
    while part := list(islice(rows, ROWS_PER_PART)):
        built = build(part)
        widths = list(map(max, widths, built.widths()))
        echo_all(islice(built.lines(widths), 1, None))
    return True


def dollars(cost_usd: object, *, is_partial: bool = False) -> str:
    """A sum that lacks some unknown costs ends with a plus sign."""
    if not isinstance(cost_usd, int | float):
        return UNKNOWN
    return (f"${cost_usd:,.2f}" if cost_usd >= 1 else f"${cost_usd:.4f}") + "+" * is_partial


def figure(number: float | None) -> str:
    """An estimate, to three significant digits."""
    return UNKNOWN if number is None else f"{float(f'{number:.3g}'):,.12g}"


def count(number: int | None) -> str:
    return UNKNOWN if number is None else f"{number:,}"


def age(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Gives `update(done, total)`. The bar shows on a terminal, after half a second."""
    began, shown = time.monotonic(), []
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            if not shown and sys.stderr.isatty() and time.monotonic() - began > 0.5:
                from rich.console import Console
                from rich.progress import Progress

                bar = Progress(
                    console=Console(stderr=True),
                    transient=True,
                    redirect_stdout=sys.stdout.isatty(),
                )
                shown.append((stack.enter_context(bar), bar.add_task(description)))
            for bar, task in shown:
                bar.update(task, completed=done, total=total)

        yield update


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        echo(self.format(record), err=True, fg="yellow" if record.levelno > logging.INFO else None)


def log_to_stderr() -> None:
    logger = logging.getLogger("agent_journal")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.DEBUG if os.environ.get("AGENT_JOURNAL_DEBUG") else logging.INFO)
