"""Reading files: from the paths that the user gave to JSON values."""

import gzip
import io
import json
import logging
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import zstandard

from agent_journal.adapters.transcripts.formats.fields import DEPTH_MAX
from agent_journal.schemas.errors import UsageError
from agent_journal.store.archive import Joined

# One line, or a file that is not JSON Lines, is parsed in memory.
DOCUMENT_BYTES_MAX = 256 * 2**20
WARNINGS_MAX = 5

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".avro")
_COMPRESSED_SUFFIXES = (".gz", ".zst")
_SKIPPED_FOLDERS = (".git", ".agent-journal", ".venv", "node_modules", "__MACOSX")
# What macOS and Claude Code keep beside a transcript.
_COMPANION = re.compile(r"\._.*|\.DS_Store|agent-.*\.meta\.json|tool-results")

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# Zstandard decompresses all that it is given, and this much can grow to 32 MiB.
_ZSTD_PIECE_BYTES = 1024
_PROGRESS_BYTES = 2**18
_TAIL_BYTES = 1024
_NOT_PADDING = re.compile("[^ \t\r\n\0\x1a\ufeff]")
_DECODER = json.JSONDecoder(strict=False)

logger = logging.getLogger(__name__)


class Unreadable(UsageError):
    """A file cannot be imported. The message names it."""


class NoTranscript(Unreadable):
    """A file does not look damaged, but it is not a transcript."""


class NotJson(Unreadable):
    """A file is damaged JSON, or is not JSON at all."""


@dataclass(frozen=True, slots=True)
class Source:
    """A file to import: the name to show, and the path to read."""

    name: str
    path: Path
    is_named: bool
    """Whether the user gave this file, and not only its folder."""

    @property
    def should_be_json(self) -> bool:
        return self.is_named or uncompressed_name(self.name).lower().endswith(_SUFFIXES)

    @property
    def stamp(self) -> tuple[int, int]:
        """Its size, and when it was last written in nanoseconds."""
        try:
            status = self.path.stat()
        except OSError:
            return 0, 0
        return status.st_size, status.st_mtime_ns


def sources_in(paths: Iterable[str | os.PathLike[str]]) -> list[Source]:
    """Each file once, in the order given, and by name within a folder."""
    found: dict[Path, Source] = {}
    for given in (os.fspath(path) for path in paths):
        is_folder = os.path.isdir(given)  # noqa: PTH112 (Path.is_dir can raise)
        for name in _files_under(given) if is_folder else [given]:
            path = Path(os.path.abspath(name))  # noqa: PTH100 (links must not be resolved)
            found.setdefault(path, Source(name, path, is_named=not is_folder))
    return list(found.values())


def spooled(source: Source, copy: Path) -> Source:
    """An import reads each file twice, so a pipe is first copied to a file."""
    try:
        if source.name != "-" and not source.path.is_fifo():
            return source
    except OSError:
        return source
    pipe = nullcontext(sys.stdin.buffer) if source.name == "-" else source.path.open("rb")
    with pipe as stream, copy.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return Source(source.name, copy, is_named=True)


def uncompressed_name(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_COMPRESSED_SUFFIXES) else name


def _files_under(folder: str) -> Iterator[str]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder  # reading it will report the error
        return
    for entry in entries:
        if entry.name in _SKIPPED_FOLDERS or _COMPANION.fullmatch(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _files_under(entry.path)
        elif os.path.isfile(entry.path):  # noqa: PTH113 (a loop of links is not a file)
            yield entry.path


@dataclass(slots=True)
class JsonValue:
    """A JSON value, and the line where it begins. For a damaged line, `data` is its text."""

    data: Any
    line: int
    size: int


class FilePosition(NamedTuple):
    """Where to continue reading when a file of JSON Lines has grown."""

    offset: int = 0
    line: int = 1
    tail: bytes = b""
    """The bytes just before `offset`. If they change, the file has been replaced."""


class JsonFile:
    """A file of JSON values. JSON Lines are streamed, and any other layout is read whole."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)
        self.on_read: Callable[[int], None] = lambda _bytes_read: None
        self.position: FilePosition | None = None
        """After the last complete line that was read. None unless the file is plain UTF-8 lines."""
        self._warnings: list[str] = []
        self._unfinished_line: int | None = None

    def values(self, start: FilePosition | None = None) -> Iterator[JsonValue]:
        """The file's values, from its beginning or from `start`. Raises `Unreadable`."""
        try:
            with self.path.open("rb") as raw:
                yield from self._read(raw, start)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise self._cut_short("gzip") from None
        except zstandard.ZstdError:
            raise self._cut_short("Zstandard") from None
        except OSError as error:
            remedy = "check the path, its permissions, and that the file is complete"
            raise Unreadable(f"{self.name}: {error.strerror or error}: {remedy}.") from None

    def first_bytes(self) -> bytes:
        return self._bytes_at(0, 4)

    def is_unchanged_before(self, position: FilePosition) -> bool:
        size = len(position.tail)
        return self._bytes_at(position.offset - size, size) == position.tail

    def error(
        self, line: int | None, problem: str, kind: type[Unreadable] = Unreadable
    ) -> Unreadable:
        return kind(self._located(line, problem))

    def changed(self) -> Unreadable:
        return self.error(None, "it was rewritten while it was being read: import it again")

    def too_deep(self, line: int) -> Unreadable:
        return self.error(line, f"JSON is nested more than {DEPTH_MAX} deep: flatten that value")

    def warn(self, line: int, problem: str) -> None:
        if len(self._warnings) == WARNINGS_MAX:
            problem = "more warnings from here on are not shown"
        if len(self._warnings) <= WARNINGS_MAX:
            self._warnings.append(self._located(line, problem))

    def log_warnings(self, is_complete: bool) -> None:
        """Log the warnings so far. Half a last line is normal while a file is being written."""
        if is_complete and self._unfinished_line:
            problem = "the last line is half written, and is left out"
            self._warnings.append(self._located(self._unfinished_line, problem))
        for warning in self._warnings:
            logger.warning("%s", warning)
        self._warnings.clear()

    def _located(self, line: int | None, problem: str) -> str:
        return f"{self.name}{f', line {line}' if line else ''}: {problem}."

    def _bytes_at(self, offset: int, count: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError:
            return b""

    def _read(self, raw: io.BufferedReader, start: FilePosition | None) -> Iterator[JsonValue]:
        raw.seek(start.offset if start else 0)
        stream = raw if start else _decompressed(raw)
        # A byte order mark is kept, and skipped as padding, so that it counts in the offsets.
        encoding = "utf-8" if start else json.detect_encoding(stream.peek(4)).removesuffix("-sig")
        errors = "surrogateescape" if encoding == "utf-8" else "replace"
        is_plain = stream is raw and encoding == "utf-8"
        unreported = 0
        with io.TextIOWrapper(stream, encoding, errors, newline="\n") as text:
            for value in self._values_in(text, start, is_plain):
                unreported += value.size
                if unreported > _PROGRESS_BYTES:
                    unreported = 0
                    self.on_read(raw.tell())
                yield value
            self.on_read(raw.tell())

    def _values_in(
        self, text: IO[str], start: FilePosition | None, is_plain: bool
    ) -> Iterator[JsonValue]:
        position = start or FilePosition()
        is_first = start is None
        # A line that is not JSON is damaged if another follows it, and unfinished if none does.
        doubtful: tuple[JsonValue, FilePosition] | None = None
        self.position = start
        self._unfinished_line = None
        while line := text.readline(DOCUMENT_BYTES_MAX + 1):
            number = position.line
            data = line.encode(errors="surrogateescape")
            next_number = number + line.endswith("\n")
            position = FilePosition(position.offset + len(data), next_number, data[-_TAIL_BYTES:])
            opening = _NOT_PADDING.search(line)
            if is_first and opening and opening[0] not in "[{":
                problem = "it is not JSON, so it is not a transcript: see `import --help`"
                raise self.error(number, problem, NotJson)
            self._check_size(len(data), number)
            if opening is None:
                continue
            if doubtful:
                self.warn(doubtful[0].line, "the line is not JSON, and is kept as a note")
                self.position = doubtful[1] if is_plain else None
                yield doubtful[0]
                doubtful = None
            try:
                found = list(self._parse(line, number))
            except json.JSONDecodeError:
                if is_first:
                    yield from self._document(line + text.read(DOCUMENT_BYTES_MAX), number)
                    return
                doubtful = JsonValue(line.strip(), number, len(line)), position
                continue
            self._warn_of_bad_bytes(line, number)
            is_first = False
            self.position = position if is_plain else None
            yield from found
        if is_first:
            raise self.error(None, "it is empty: give a file that holds a transcript", NoTranscript)
        self._unfinished_line = doubtful[0].line if doubtful else None

    def _document(self, text: str, first_line: int) -> Iterator[JsonValue]:
        """The values of a text in which a value takes more than one line."""
        self._check_size(len(text), first_line)
        self._warn_of_bad_bytes(text, first_line)
        has_values = False
        try:
            for value in self._parse(text, first_line):
                has_values = True
                yield value
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            if not error.msg.startswith("Unterminated") and "\n" in text[error.pos :].rstrip():
                raise self.error(line, f"bad JSON ({error.msg}): fix that line", NotJson) from None
            if not has_values:
                problem = f"the JSON is cut short or damaged ({error.msg}): fix or copy it again"
                raise self.error(line, problem, NotJson) from None
            self._unfinished_line = line

    def _parse(self, text: str, line: int) -> Iterator[JsonValue]:
        start = end = 0
        while found := _NOT_PADDING.search(text, end):
            line += text.count("\n", start, found.start())
            start = found.start()
            try:
                data, end = _DECODER.raw_decode(text, start)
            except RecursionError:
                raise self.too_deep(line) from None
            except json.JSONDecodeError:
                raise
            except ValueError:
                raise self.error(line, "a number has thousands of digits: quote it") from None
            yield JsonValue(data, line, end - start)

    def _warn_of_bad_bytes(self, text: str, line: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = "some bytes are not UTF-8, and are kept as escapes: save the file as UTF-8"
            self.warn(line + text.count("\n", 0, error.start), problem)

    def _check_size(self, size: int, line: int) -> None:
        if size > DOCUMENT_BYTES_MAX:
            limit = f"{DOCUMENT_BYTES_MAX // 2**20} MiB"
            raise self.error(line, f"one JSON value is over {limit}: save it as JSON Lines")

    def _cut_short(self, compression: str) -> Unreadable:
        return self.error(None, f"its {compression} data is cut short or damaged: copy it again")


def _decompressed(raw: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    if raw.peek(4).startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=raw)
    if raw.peek(4).startswith(_ZSTD_MAGIC):
        return io.BufferedReader(Joined(filter(None, _zstd_pieces(raw))))
    return raw


def _zstd_pieces(raw: IO[bytes]) -> Iterator[bytes]:
    """The library's own reader is not used, because it does not notice a file that is cut short."""
    decompressor = zstandard.ZstdDecompressor()
    frame = None
    while piece := raw.read(_ZSTD_PIECE_BYTES):
        while piece:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(piece)
            piece = frame.unused_data
            if frame.eof:
                frame = None
    if frame is not None:
        raise zstandard.ZstdError("the last frame is incomplete")
