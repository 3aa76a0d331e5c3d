"""What it costs to follow a fleet: `python benchmarks/following.py [PART...] [--beside PYTHON]`.

cpu      the CPU of `serve` for a step, with 1,000 live runs and 50 steps a second
live     2,000 live runs at a step every 10 s: from an append to the view, and memory
signal   `say` to a paused run of 3,000 events, and to one of 100,000
wake     waking a chat in a warm worker, at its 50th message and at its 2,000th
idle     the CPU of `serve` and of a worker, with 10,000 paused runs
restart  `serve` killed and started again, on 1,000 open runs of 1,000 events

With --beside, each part runs again with that Python's agent-journal, in a journal of its own. Long
runs are prepared by this checkout in both cases. All the processes share the machine.
"""

import argparse
import bisect
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from uuid import uuid4

import psutil
from fleet_load import MODEL, words

from agent_journal.fleet.scripted import ScriptedApi, say
from agent_journal.producer import Agent, Journal
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.session import claim
from agent_journal.schemas.events import MessageAdded, ModelTurn, SignalApplied
from agent_journal.store import topics
from fleet import Figures, append_steps, claim_new, spread_ms, wait_until

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

from scripts.kafka import Broker  # noqa: E402

SERVED = ("progress", "effects", "search", "loops", "watchdog", "budgets", "archiver")
# Longer than the first release keeps a paused run in memory, as a person's answer would be.
BETWEEN_SIGNALS_S = 8

CHAT = f"""from agent_journal.producer import Agent
agent = Agent({MODEL!r}, name="chat", chat=True)
"""


@dataclass
class Trial:
    """One build on one journal. Its processes keep their views apart from this process's."""

    python: str
    journal: Journal
    folder: Path
    scale: float

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @contextmanager
    def process(self, *args: object) -> Iterator[psutil.Popen]:
        env = os.environ | {"AGENT_JOURNAL_VIEWS": str(self.folder / "views")}
        with (self.folder / "log").open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = psutil.Popen(
                [self.python, *map(str, args)], env=env, cwd=self.folder, **pipes
            )
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in tree(process):
                    each.kill()
            process.wait()

    def command(self, *args: object) -> AbstractContextManager[psutil.Popen]:
        return self.process("-m", "agent_journal.cli", *args)

    @contextmanager
    def serving(self) -> Iterator[psutil.Popen]:
        with self.command("serve", "--port", 0) as server:
            assert b"Serving" in server.stdout.readline(), (self.folder / "log").read_text()
            yield server

    def view(self, name: str) -> sqlite3.Connection:
        store = store_of(self.journal)
        journal_id = store.registry.journal_id() or ""
        is_kafka = "://" in store.streams.address
        folder = self.folder / "views" / journal_id if is_kafka else store.views_folder()
        return sqlite3.connect(f"file:{folder}/{name}.db?mode=ro", uri=True)

    def wait_until_current(self, run_ids: list[str], every_s: float = 0.2) -> None:
        """Until each of the consumers of `serve` has read these runs to their ends."""
        wanted = sum(store_of(self.journal).streams.ends(map(topics.of_run, run_ids)).values())
        query = """SELECT total(next_offset) FROM _positions
            WHERE run_id IN (SELECT value FROM json_each(?))"""

        def is_current(name: str) -> bool:
            with suppress(sqlite3.OperationalError), closing(self.view(name)) as db:
                return db.execute(query, (json.dumps(run_ids),)).fetchone()[0] >= wanted
            return False

        wait_until(lambda: all(map(is_current, SERVED)), every_s)


def tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def cpu_s(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in tree(process))


def memory_mb(process: psutil.Process) -> int:
    return round(sum(each.memory_info().rss for each in tree(process)) / 1e6)


def write_paused(trial: Trial, run_id: str, events: int) -> None:
    with claim_new(trial.journal, run_id) as session:
        append_steps(session, events // 3)
        session.release("operator")


def warm_up(trial: Trial) -> None:
    """A new broker compiles its code during the first minutes, which takes a third of a core."""
    if "://" in (address := trial.journal.address):
        load = [sys.executable, HERE / "fleet_load.py", 8, 1000, 10 * trial.scale]
        env = os.environ | {"AGENT_JOURNAL": f"{address}-warm-up"}
        subprocess.run(list(map(str, load)), env=env, input=b"", capture_output=True, check=True)


def under_load(trial: Trial, runs: int, steps_per_s: float, seconds: float = 30) -> Figures:
    run_ids = [f"live-{number}" for number in range(runs)]
    shown: dict[str, list[tuple[float, float]]] = defaultdict(list)
    revision = 0

    def look() -> None:
        nonlocal revision
        query = "SELECT revision, run_id, updated_at FROM runs WHERE revision > ? ORDER BY revision"
        for revision, run_id, updated_at in db.execute(query, (revision,)).fetchall():  # noqa: B007, B020
            shown[run_id].append((updated_at, time.time()))

    warm_up(trial)
    with (
        trial.process(HERE / "fleet_load.py", runs, steps_per_s, seconds) as load,
        ThreadPoolExecutor(1) as pool,
    ):
        assert load.stdout.readline() == b"ready\n", (trial.folder / "log").read_text()
        with trial.serving() as server:
            trial.wait_until_current(run_ids)
            time.sleep(3)
            with closing(trial.view("progress")) as db:
                before = cpu_s(server), cpu_s(load), time.time()
                load.stdin.write(b"go\n")
                load.stdin.flush()
                output = pool.submit(load.stdout.readline)
                wait_until(lambda: look() or output.done(), 0.02)
                took_s = time.time() - before[2]
                steps = json.loads(output.result())
                last = dict(steps)
                wait_until(lambda: look() or all(shown[r][-1][0] >= last[r] for r in last), 0.02)
            trial.wait_until_current(run_ids)
            figures = {
                "serve_cpu_ms_per_step": round(1000 * (cpu_s(server) - before[0]) / len(steps), 2),
                "load_cpu_ms_per_step": round(1000 * (cpu_s(load) - before[1]) / len(steps), 2),
                "serve_mb": memory_mb(server),
            }
    delays = [shown[r][bisect.bisect_left(shown[r], (at, 0))][1] - at for r, at in steps]
    carried = {
        "runs": runs,
        "offered_per_s": steps_per_s,
        "steps_per_s": round(len(steps) / took_s),
    }
    return carried | figures | {"append_to_view_ms": spread_ms(delays)}


def cpu(trial: Trial) -> Figures:
    return under_load(trial, trial.scaled(1000), 50)


def live(trial: Trial) -> Figures:
    return under_load(trial, trial.scaled(2000), trial.scaled(2000) / 10)


def signal(trial: Trial) -> Figures:
    """The consumers' CPU includes their idling while the sender starts."""
    lengths = {f"paused-{events}": events for events in (3000, trial.scaled(100_000))}
    for run_id, events in lengths.items():
        write_paused(trial, run_id, events)
    costs = defaultdict(list)
    with trial.serving() as server:
        trial.wait_until_current(list(lengths))
        for _ in range(3):
            time.sleep(BETWEEN_SIGNALS_S)
            for run_id in lengths:
                before = cpu_s(server), sum(os.times()[2:4])
                with trial.command("say", run_id, "Hello") as sender:
                    assert sender.wait() == 0
                trial.wait_until_current([run_id], 0.05)
                costs[run_id].append((cpu_s(server) - before[0], sum(os.times()[2:4]) - before[1]))
    return {
        f"{lengths[run_id]}_events": {
            "serve_cpu_ms": round(1000 * mean(each[0] for each in spent)),
            "sender_cpu_ms": round(1000 * mean(each[1] for each in spent)),
        }
        for run_id, spent in costs.items()
    }


def wake(trial: Trial) -> Figures:
    """From sending a message until the worker has applied it, which is before the next request.

    It leaves out the fixed time for which workers leave a chat to the service that drives it.
    """
    journal = trial.journal
    store = store_of(journal)
    (trial.folder / "chat.py").write_text(CHAT)
    figures = {}

    def prepare(run_id: str, messages: int) -> None:
        Agent(MODEL, name="chat", chat=True).run(journal, run_id, "Talk")
        session = claim(services_of(journal), store.read(run_id))
        assert session is not None
        with session:
            for _ in range(messages - 1):
                answer = ModelTurn(
                    content=[{"type": "text", "text": words(40)}], stop_reason="end_turn"
                )
                session.append_all([MessageAdded(role="user", content=words(40)), answer])
            session.release("input")

    def woken_s(run_id: str) -> float:
        run = store.read(run_id)
        held_s = run.state.hold_ms / 1000 if trial.python == sys.executable else 0
        journal.say(run_id, "Go on")
        events = []
        wait_until(
            lambda: events.extend(store.refresh(run)) or (events and not run.log.owner), 0.05
        )
        applied = next(each for each in events if isinstance(each, SignalApplied))
        assert applied.command is not None
        return (applied.time - applied.command.time).total_seconds() - held_s

    with ScriptedApi(lambda _request: say("Yes.")) as api:
        os.environ.update(api.environment)
        lengths = (50, trial.scaled(2000))
        for messages in lengths:
            prepare(f"chat-{messages}", messages)
        with trial.command("worker", "chat.py:agent"):
            taken = [[woken_s(f"chat-{messages}") for messages in lengths] for _ in range(12)]
    for index, messages in enumerate(lengths):
        figures[f"message_{messages}_ms"] = round(1000 * median(each[index] for each in taken[1:]))
    return figures


def idle(trial: Trial) -> Figures:
    run_ids = [f"paused-{number}" for number in range(trial.scaled(10_000))]
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda run_id: write_paused(trial, run_id, 3), run_ids))
    (trial.folder / "bulk.py").write_text(CHAT.replace('"chat"', '"bulk"'))
    os.environ.setdefault("ANTHROPIC_API_KEY", "unused")
    with trial.serving() as server, trial.command("worker", "bulk.py:agent") as worker:
        trial.wait_until_current(run_ids, 2)
        time.sleep(15)
        before = cpu_s(server), cpu_s(worker)
        time.sleep(30)
        return {
            "runs": len(run_ids),
            "serve_percent_of_a_core": round((cpu_s(server) - before[0]) / 0.3, 1),
            "worker_percent_of_a_core": round((cpu_s(worker) - before[1]) / 0.3, 1),
            "serve_mb": memory_mb(server),
        }


def restart(trial: Trial) -> Figures:
    """Each run takes a step while `serve` is down, so that each must be read again."""
    run_ids = [f"open-{number}" for number in range(trial.scaled(1000))]
    with ThreadPoolExecutor(8) as pool:
        sessions = list(pool.map(lambda run_id: claim_new(trial.journal, run_id), run_ids))
        list(pool.map(lambda session: append_steps(session, 333), sessions))
        with trial.serving():
            trial.wait_until_current(run_ids, 2)
        list(pool.map(lambda session: append_steps(session, 1, first=333), sessions))
    time.sleep(7)  # until the killed server has left its consumer groups
    began = time.time()
    with trial.serving() as server:
        trial.wait_until_current(run_ids)
        return {
            "runs": len(run_ids),
            "current_after_s": round(time.time() - began, 1),
            "serve_cpu_s": round(cpu_s(server), 1),
            "serve_mb": memory_mb(server),
        }


PARTS: dict[str, Callable[[Trial], Figures]] = {
    part.__name__: part for part in (cpu, live, signal, wake, idle, restart)
}


def run_part(name: str, python: str, options: argparse.Namespace) -> Figures:
    """Each part gets a new broker, because deleting thousands of topics takes minutes."""
    with ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix=".bench-", dir=HERE.parent)
        folder = Path(stack.enter_context(scratch)).absolute()
        address = str(folder / "journal")
        if not options.embedded:
            servers = options.kafka or stack.enter_context(Broker(folder / "broker")).address
            address = f"kafka://{servers}/benchmark-{uuid4().hex[:8]}"
        os.environ["AGENT_JOURNAL"] = address
        os.environ["AGENT_JOURNAL_VIEWS"] = str(folder / "own-views")
        journal = stack.enter_context(Journal(lease_s=3600))
        store_of(journal).prepare()
        if options.kafka:
            stack.callback(delete_topics, journal)
        return PARTS[name](Trial(python, journal, folder, options.scale))


def delete_topics(journal: Journal) -> None:
    streams = store_of(journal).streams
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(streams.delete, streams.topics()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--beside", metavar="PYTHON", help="a Python with another agent-journal")
    parser.add_argument("--kafka", metavar="HOST:PORT", help="use this broker, and start none")
    parser.add_argument("--embedded", action="store_true", help="use a folder, and no broker")
    parser.add_argument("--scale", type=float, default=1, help="of the runs, or of their length")
    parser.add_argument("--quick", dest="scale", action="store_const", const=0.1)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part named {min(unknown)}")
    builds = {"this": sys.executable}
    if options.beside:
        builds["other"] = os.path.abspath(options.beside)  # noqa: PTH100, a venv's Python is a link
    for name in options.parts or PARTS:
        for build, python in builds.items():
            figures = run_part(name, python, options)
            print(json.dumps({"part": name, "build": build} | figures), flush=True)


if __name__ == "__main__":
    main()
