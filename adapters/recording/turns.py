"""A recorded request on its way to the model, and the recording of its reply or failure."""

import json
import time
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from agent_journal.adapters.recording.recorder import Admitted, Recorder
from agent_journal.adapters.recording.streaming import Stream
from agent_journal.replay.formats import turn_fields
from agent_journal.schemas.errors import JournalError, ModelError, describe

BODY_BYTES_MAX = 64 * 2**20
# A stream spends some hundred bytes on each token.
STREAM_BYTES_MAX = 512 * 2**20
ERROR_CHARS_MAX = 500
# Clients time out on silence, so they are sent a keep-alive in place of events that are held.
SILENCE_S_MAX = 0.5

_GAVE_UP = "the program stopped waiting"


class PendingTurn:
    """A request that is in the journal, and whose reply is awaited.

    If its `with` block ends before the reply is recorded, the request is recorded as failed.
    """

    def __init__(self, recorder: Recorder, admitted: Admitted) -> None:
        self.stream: Stream | None = None
        """Set it before the first call of `relay`."""
        self.reply: dict[str, Any] | None = None
        """The whole reply, once it is recorded."""
        self._recorder = recorder
        self._admitted = admitted
        self.is_open = True
        self._relayed_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _kind: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        is_failure = isinstance(error, Exception) and not isinstance(error, ConnectionError)
        self.fail(describe(error) if error and is_failure else _GAVE_UP)

    def complete(self, status: int, data: bytes) -> None:
        """Take a response that was not streamed. Once this returns, the program may have it."""
        try:
            reply = json.loads(data)
        except (ValueError, RecursionError):
            reply = None
        if status >= 300 or (isinstance(reply, dict) and reply.get("error")):
            said = data[: 4 * ERROR_CHARS_MAX].decode(errors="replace")
            self.fail(f"the upstream answered {status}: {said}")
        elif not isinstance(reply, dict) or turn_fields(reply)["format"] == "plain":
            raise ModelError("The upstream's answer is not a model's reply: check its URL.")
        else:
            self._deliver(reply)

    def relay(self, chunk: bytes) -> bytes:
        """Take some of a stream. Returns what the program may have at once."""
        assert self.stream is not None
        if self.stream.bytes_fed > STREAM_BYTES_MAX:
            raise ModelError(f"The reply's stream is longer than {STREAM_BYTES_MAX >> 20} MiB.")
        passed = self.stream.feed(chunk)
        if not passed and time.monotonic() - self._relayed_at > SILENCE_S_MAX:
            passed = self.stream.keep_alive()
        if passed:
            self._relayed_at = time.monotonic()
        return passed

    def end(self) -> bytes:
        """Take the end of a stream. Returns the rest for the program: all of it, or an error."""
        stream = self.stream
        assert stream is not None
        rest = stream.rest()
        if stream.is_complete and (reply := stream.reply):
            self._deliver(reply)
            return rest
        # A client takes a stream that merely ends early for a whole one, and runs half a call.
        cause = stream.error or "the reply ended before its stop reason"
        self.fail(cause)
        return b"" if stream.error_was_sent else stream.format.error_event("api_error", cause)

    def fail(self, cause: str, reply: dict[str, Any] | None = None) -> None:
        """Record that the program got no reply. Whatever part of one came is still paid for."""
        if not self._close():
            return
        cause = " ".join(self._recorder.clean(cause).split())[:ERROR_CHARS_MAX]
        partial = reply or (self.stream.reply if self.stream else None)
        with self._recorder.lock, suppress(JournalError):  # the next request will be told
            self._admitted.turn.fail(cause, partial)

    def _deliver(self, reply: dict[str, Any]) -> None:
        if self._admitted.is_gone():
            self.fail(_GAVE_UP, reply)
            raise ConnectionResetError
        with self._recorder.lock:
            self._close()
            self._recorder.deliver(self._admitted, reply)
        self.reply = reply

    def _close(self) -> bool:
        """Returns whether the request was still open."""
        with self._recorder.lock:
            was_open = self.is_open
            self.is_open = False
            if was_open:
                self._admitted.run.awaiting.remove(self._admitted.is_gone)
                self._admitted.turn.__exit__()
            return was_open
