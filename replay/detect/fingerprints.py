"""A finished call, reduced to what shows whether it repeats another."""

import re
from typing import Any, NamedTuple, Self

from agent_journal.replay.calls import Call
from agent_journal.replay.detect.noise import digest, digest_of_lines, edges, without_noise
from agent_journal.schemas.events import ToolResult
from agent_journal.schemas.limits import fit
from agent_journal.schemas.values import as_text, canonical

Words = tuple[str, ...]

LABEL_CHARS_MAX = 120
ARGUMENTS_COMPARED_MAX = 32
WORDS_COMPARED_MAX = 500
SHARED_WORDS_MIN = 0.6
"""Two texts say nearly the same if they share this much of their words."""

# Arguments that go with a call and do not change what it does.
_IGNORED_ARGUMENTS = frozenset({"description", "explanation", "thought", "nonce", "trace_id"})
_WORD = re.compile(r"\w+")
_NUMBER = re.compile(r"\d+")
# Some transcripts have no error flag, and some tools return their errors.
_IS_ERROR = re.compile(
    r"\W{0,3}(error|traceback|fatal|invalid|failed to|could not|cannot|unable to)\b"
    r'(?!": (null|false|""|0|\[\]))',
    re.IGNORECASE,
)
_TELLS_OF_FAILURE = re.compile(r"(?<!\b0 )(?<!\bno )(fail(ed|ing|ure|\b)|error:|traceback)")
_FOUND_NOTHING = re.compile(r"\W{0,3}(no|0|nothing) (\w+ )?(results|match|found)|\[\]$", re.I)
_IS_PENDING = re.compile(r"\b(running|pending|queued|waiting|in.progress)\b", re.IGNORECASE)
_SLEEPS = re.compile(r"^(sleep|wait)|\bsleep \d")
_CONFIRMS = re.compile(
    r"\b(ok|success|sent|saved|done|true|(creat|updat|insert|delet|add)ed)", re.I
)
_WRITES = re.compile("edit|write|patch|replace", re.IGNORECASE)
_FILE_KEY = re.compile("path|file(_?name)?$")
_CONTENT_KEY = re.compile("new|content|text|patch|replace|edit")


class Fingerprint(NamedTuple):
    """A summary of one call and its result, of bounded size."""

    seq: int
    turn: int
    """Calls of one turn were asked for together, so none of them reacts to another's result."""
    tool: str
    label: str
    call: int
    arguments: dict[str, tuple[int, Words]]
    """The digest and the first words of each argument."""
    result: int
    numbers: int
    """The digest of the numbers in a failure, which is where progress shows."""
    failed: bool
    tells_of_failure: bool
    found_nothing: bool
    pending: bool
    sleeps: bool
    acted: bool
    """It changed something, so a short answer is all that can be expected."""
    edited: int | None
    """The digest of the name of the file that it changed."""

    @classmethod
    def of(cls, call: Call, result: ToolResult) -> Self:
        arguments = _texts_of(call.args)
        text = as_text(result.value)
        head, middle, tail = edges(text)
        said = without_noise(f"{head}\n{tail}")
        failed = result.status in ("error", "denied") or bool(_IS_ERROR.match(text))
        words = {
            name: (digest(value), _first_words(value))
            for name, value in list(arguments.items())[:ARGUMENTS_COMPARED_MAX]
        }
        asked = " ".join(word for _, each in words.values() for word in each)
        edited = None if failed else _file_edited(arguments)
        return cls(
            seq=result.seq,
            turn=call.seq,
            tool=call.tool,
            label=_label(call),
            call=digest(call.tool, *(text for pair in arguments.items() for text in pair)),
            arguments=words,
            result=(_without_echo(said, asked) if failed else digest_of_lines(said)) ^ middle,
            numbers=digest(*sorted(_NUMBER.findall(said))) if failed else 0,
            failed=failed,
            tells_of_failure=failed or _tells_of_failure(said.lower()),
            found_nothing=bool(_FOUND_NOTHING.match(text)),
            pending=bool(_IS_PENDING.search(text, 0, 200)),
            sleeps=bool(_SLEEPS.search(call.tool) or ("sleep " in asked and _SLEEPS.search(asked))),
            acted=edited is not None or _acted(call.tool, asked, text),
            edited=edited,
        )

    def retries(self, earlier: "Fingerprint", was_repeated: bool) -> bool:
        """Whether it tried what `earlier` tried, or nearly, and ended the same way.

        A call that `was_repeated` word for word is not in a batch, so it may be less similar.
        """
        if self.result != earlier.result or self.tool != earlier.tool:
            return False
        if self.call == earlier.call:
            return True
        if self.turn == earlier.turn:
            return False
        changes = self._changes(earlier)
        if self.failed:
            return not all(_is_id(new) and _is_id(old) for new, old in changes)
        if was_repeated:
            return all(_overlap(new, old) >= SHARED_WORDS_MIN / 2 for new, old in changes)
        if self.acted and not self.tells_of_failure:
            return False
        # The same form with other values filled in is the next item of a batch.
        is_batch = not self.found_nothing and any(len(new) == len(old) for new, old in changes)
        return not is_batch and _nearly_equal(changes)

    def fails_like(self, earlier: "Fingerprint") -> bool:
        """Whether both are failures of nearly one call, in other words but with equal figures."""
        if not (self.failed and earlier.failed and self.turn != earlier.turn):
            return False
        alike = (self.tool, self.numbers) == (earlier.tool, earlier.numbers)
        return alike and _nearly_equal(self._changes(earlier))

    def moves_on_from(self, earlier: "Fingerprint") -> bool:
        """Whether one call has failed again with other figures, as fewer tests might."""
        return earlier.failed and self.call == earlier.call and self.numbers != earlier.numbers

    def _changes(self, earlier: "Fingerprint") -> list[tuple[Words, Words]]:
        """The words of each argument that differs, now and then."""
        names = self.arguments.keys() | earlier.arguments.keys()
        pairs = ((self.arguments.get(n, (0, ())), earlier.arguments.get(n, (0, ()))) for n in names)
        return [(new[1], old[1]) for new, old in pairs if new != old]


def _nearly_equal(changes: list[tuple[Words, Words]]) -> bool:
    return all(_overlap(new, old) >= SHARED_WORDS_MIN for new, old in changes)


def _overlap(new: Words, old: Words) -> float:
    """The share of their words that two texts have in common. One word alone does not count."""
    ours = set(new)
    theirs = set(old)
    shared = len(ours & theirs)
    return 2 * shared / (len(ours) + len(theirs)) if shared > 1 else 0.0


def _texts_of(args: Any) -> dict[str, str]:
    if not isinstance(args, dict):
        return {"": as_text(args)}
    names = sorted(args.keys() - _IGNORED_ARGUMENTS or args)
    return {n: args[n] if isinstance(args[n], str) else canonical(args[n]) for n in names}


def _first_words(text: str) -> Words:
    return tuple(text[: 20 * WORDS_COMPARED_MAX].split()[:WORDS_COMPARED_MAX])


def _acted(tool: str, asked: str, answer: str) -> bool:
    writes = _WRITES.search(tool) or "<<" in asked or "sed -i" in asked
    return bool(writes or _CONFIRMS.search(answer, 0, 100))


def _label(call: Call) -> str:
    text = f"{call.tool} {as_text(call.args)}"
    return fit(text, LABEL_CHARS_MAX)


def _without_echo(failure: str, asked: str) -> int:
    """An error that quotes the call back says nothing new by that."""
    echo = {word for word in _WORD.findall(asked.lower()) if not word.isdigit()}
    return digest("failure", *sorted(word for word in _WORD.findall(failure) if word not in echo))


def _tells_of_failure(text: str) -> bool:
    likely = "fail" in text or "error:" in text or "traceback" in text  # far quicker than a pattern
    return likely and bool(_TELLS_OF_FAILURE.search(text))


def _is_id(words: Words) -> bool:
    return len(words) == 1 and len(words[0]) <= 64 and bool(_NUMBER.search(words[0]))


def _file_edited(arguments: dict[str, str]) -> int | None:
    file = next((name for name in arguments if _FILE_KEY.search(name)), None)
    writes = file and any(_CONTENT_KEY.search(name) for name in arguments if name != file)
    return digest(arguments[file]) if file and writes else None
