"""The child process that runs the consumers, so that a busy fleet cannot slow the server.

It reads the journal's address and the consumers from standard input, and exits when that closes, so
it never outlives the server. It writes log records to standard output, one JSON array a line.
"""

import json
import logging
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache
from typing import get_args

from agent_journal.consumers.builtin import built_in
from agent_journal.consumers.builtin.progress import Progress
from agent_journal.consumers.group import Factory, Member, follow_all
from agent_journal.consumers.query.selection import ViewName
from agent_journal.consumers.runtime import catch_up
from agent_journal.consumers.view import view_path
from agent_journal.schemas.errors import JournalError
from agent_journal.store.store import Store
from agent_journal.streams import connect

# The page reads these views, so they cover every run, even if other hosts run the same consumers.
VIEWS: tuple[ViewName, ...] = get_args(ViewName)
WATCHERS = ("loops", "watchdog", "budgets", "archiver")
STOP_WITHIN_S = 10.0
STARTUP_WAIT_S = 20.0

_CAUGHT_UP = b"caught up\n"
_IDLE = b"idle\n"
_log = logging.getLogger("agent_journal")


class ConsumerProcess:
    """Starts the child process, forwards its log, and stops it on `close`."""

    def __init__(self, address: str, factories: Sequence[Factory]) -> None:
        named = {name: built_in(name) for name in VIEWS} | {f().name: f for f in factories}
        config = pickle.dumps((address, named))
        self.caught_up = False
        """Whether the progress view has everything that was written before the server started."""
        self.ended = threading.Event()
        self._was_idle = threading.Event()
        self._started_at = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that only the server receives Ctrl-C
        )
        threading.Thread(target=self._read_output, daemon=True).start()
        assert self._process.stdin
        self._input = self._process.stdin
        self._input.write(config)
        self._input.flush()

    def wait_for_views(self) -> None:
        """Give the views of a server that has just started time to catch up.

        Until then they would say, for example, that a refund has not been made.
        """
        self._was_idle.wait(self._started_at + STARTUP_WAIT_S - time.monotonic())

    def close(self) -> None:
        with suppress(OSError):
            self._input.close()
        if not self.ended.wait(STOP_WITHIN_S):
            self._process.kill()
        self._process.wait()

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line == _CAUGHT_UP:
                    self.caught_up = True
                elif line == _IDLE:
                    self.caught_up = True
                    self._was_idle.set()
                else:
                    with suppress(ValueError):  # a killed process can leave half a line
                        _log.log(*json.loads(line))
        self.ended.set()
        self._was_idle.set()


class _LogForwarder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._output = sys.stdout.buffer
        sys.stdout = sys.stderr  # a consumer's `print` must not mix with the log records

    def emit(self, record: logging.LogRecord) -> None:
        self.send(f"{json.dumps([record.levelno, self.format(record)])}\n".encode())

    def send(self, line: bytes) -> None:
        with suppress(OSError):
            self._output.write(line)
            self._output.flush()


def main() -> None:
    server = _LogForwarder()
    stopping = threading.Event()
    _log.handlers = [server]
    _log.propagate = False
    _log.setLevel(logging.DEBUG)
    address, factories = pickle.load(sys.stdin.buffer)
    store = Store(connect(address))
    members = [Member(name, each, shared=name not in VIEWS) for name, each in factories.items()]

    def run() -> None:
        with suppress(JournalError):
            # If any view must be built, build `progress` first: the page needs its list of runs.
            paths = [view_path(store, name) for name in factories]
            if not all(path and path.exists() for path in paths):
                if view := catch_up(Progress(), store):
                    view.close()
                server.send(_CAUGHT_UP)
        following.set()
        follow_all(members, store, stopping, on_idle=cache(lambda: server.send(_IDLE)))

    following = threading.Event()
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    sys.stdin.buffer.read()
    stopping.set()
    if following.is_set():
        with closing(store):
            thread.join(STOP_WITHIN_S)
