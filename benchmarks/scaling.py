"""Whether cost grows with a run and no faster: each operation's CPU time at size N and at 10 N.

Each operation gets a process of its own, and each measurement a new journal. Only the part that an
operation marks with `trial.metered()` counts, less its cost at the smallest size. The exit status
is 1 if a ratio is above 15.

Not measured: a run is read again from its start for each signal that is sent to it, each notice
that `notify` posts, and each wake-up. So N approvals or pauses in one run still cost N readings.
"""

import argparse
import fnmatch
import gc
import json
import logging
import math
import multiprocessing
import os
import queue
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from agent_journal.adapters import attach, detach
from agent_journal.cli.main import main as command_line
from agent_journal.consumers import Consumer, Context, consumed
from agent_journal.consumers.builtin import BUILT_IN, built_in
from agent_journal.consumers.runtime import follow
from agent_journal.fleet.scripted import Json, Reply, ScriptedApi, say, use
from agent_journal.fleet.web.server import serve
from agent_journal.harness.board import Step, board_of, next_step
from agent_journal.producer import (
    Agent,
    Budget,
    Journal,
    OpenRun,
    Paused,
    Recovery,
    Tool,
    ToolContext,
    tool,
)
from agent_journal.producer.journal import store_of
from agent_journal.schemas import Event, Note
from agent_journal.store import retention
from agent_journal.store.business_keys import KeyArbiter

RATIO_MAX = 15
SMALLEST = 2
# The median of this many is taken at the small sizes, where noise weighs most.
TRIES = 3
WAIT_S_MAX = 120

RUN = "long"
MODEL = "claude-sonnet-5-6"
CALLS_A_TURN = 5
TURNS_A_CONTEXT = 4
STEPS_A_BATCH = 10
CALLS_AN_APPROVAL = 20
# Up to here a longer run has more to draw, and after it no more.
STEPS_THAT_FILL_A_TIMELINE = 300


@dataclass
class Trial:
    """One measurement of one operation."""

    size: int
    folder: Path
    cache: Path
    """Holds the journals that several operations start from."""
    cpu_s: float = 0.0

    @property
    def address(self) -> str:
        return str(self.folder / "journal")

    @contextmanager
    def metered(self, clock: Callable[[], float] = time.process_time) -> Iterator[None]:
        began = clock()
        try:
            yield
        finally:
            self.cpu_s += clock() - began

    def copy_long_run(self, finished: bool = True) -> None:
        """Start from a journal with a run of `size` mixed steps."""
        original = self.cache / f"{'finished' if finished else 'unfinished'}-{self.size}"
        if original.exists():
            shutil.copytree(original, self.address)
            return
        if finished:
            self.copy_long_run(finished=False)
            with Journal(self.address) as journal, open_long_run(journal) as run:
                run.finish()
        else:
            leave_unfinished(mixed_step, self)
        shutil.copytree(self.address, original)

    def command(self, *args: object) -> None:
        """Run a command in this process, so that starting Python is not timed."""
        with Path(os.devnull).open("w") as null, redirect_stdout(null), redirect_stderr(null):
            try:
                command_line.main(["--journal", self.address, *map(str, args)])
            except SystemExit as ending:
                assert not ending.code, f"{args} exited with {ending.code}"


class Operation(NamedTuple):
    run: Callable[[Trial], None]
    size: int
    unit: str


# What the runs are made of.


def order_of(args: dict[str, Any]) -> str:
    return f"order:{args['number']}"


def pay(number: int) -> str:
    return f"paid {number}"


plain = tool(name="plain", compensate=lambda args: None)(pay)
keyed = tool(name="keyed", business_key=order_of, compensate=lambda args: None)(pay)
guarded = tool(name="guarded", approval=True)(pay)


def open_long_run(journal: Journal, run_id: str = RUN) -> OpenRun:
    return journal.open_run(run_id, "Pay", labels={"team": "pay"}, budget=Budget(steps=10**6))


def call_step(chosen: Tool, run: OpenRun, number: int) -> None:
    run.call(f"call-{number}", chosen, {"number": number})


def turn_step(run: OpenRun, number: int) -> None:
    run.turn(f"turn-{number}", lambda: {"role": "assistant", "content": f"Order {number}."})


def note_step(run: OpenRun, number: int) -> None:
    run.note("order", number)


def progress_step(run: OpenRun, number: int) -> None:
    call_step(plain, run, number)  # markers that move with no work between them share an event
    run.progress(number, {"paid": number})


def mixed_step(run: OpenRun, number: int) -> None:
    """A turn and a call. The first step of a batch also has a key, a note and a marker."""
    is_first = number % STEPS_A_BATCH == 0
    turn_step(run, number)
    call_step(keyed if is_first else plain, run, number)
    if is_first:
        note_step(run, number)
        run.progress(number)


def batches(size: int) -> Iterator[range]:
    return (range(at, min(size, at + STEPS_A_BATCH)) for at in range(0, size, STEPS_A_BATCH))


@contextmanager
def paying_model(turns: int) -> Iterator[Any]:
    """The client of a model that calls tools for that many turns, and answers side requests."""
    numbers = count()

    def script(request: Json) -> Reply:
        api.requests.clear()
        last = json.dumps(request["messages"][-1])
        if "Do they serve the goal" in last:
            return say('{"reason": "They do.", "verdict": "pass"}')
        if "Call no tool" in last:
            return say('{"done": ["Paid"], "facts": [{"seq": 6, "fact": "It works"}]}')
        if (turn := next(numbers)) >= turns:
            return say("Done.")
        first = turn * CALLS_A_TURN
        return Reply([use("plain", number=first + index) for index in range(CALLS_A_TURN)])

    with ScriptedApi(script) as api, api.client() as client:
        yield client


# Writing a run.


def steps(step: Callable[[OpenRun, int], None], trial: Trial, run_id: str = RUN) -> None:
    with Journal(trial.address) as journal, trial.metered(), open_long_run(journal, run_id) as run:
        for number in range(trial.size):
            step(run, number)


def unmetered(operation: Callable[[Trial], None], trial: Trial) -> None:
    operation(Trial(trial.size, trial.folder, trial.cache))


def duplicate_calls(trial: Trial) -> None:
    keyed_calls = partial(steps, partial(call_step, keyed))
    unmetered(keyed_calls, trial)
    keyed_calls(trial, "again")


def approved_calls(trial: Trial) -> None:
    """Asking, and running the call once it is approved. Plain calls between make the run long."""
    with Journal(trial.address) as journal:
        for first in range(0, trial.size, CALLS_AN_APPROVAL):
            with suppress(Paused), open_long_run(journal) as run:
                for number in range(first + 1, first + CALLS_AN_APPROVAL):
                    call_step(plain, run, number)
                with trial.metered():
                    call_step(guarded, run, first)
            journal.approve(RUN, f"call-{first}")
            with open_long_run(journal) as run:
                with trial.metered():
                    call_step(guarded, run, first)
                run.release()


def leave_unfinished(step: Callable[[OpenRun, int], None], trial: Trial) -> None:
    with Journal(trial.address) as journal, open_long_run(journal) as run:
        for number in range(trial.size):
            step(run, number)
        run.release()


def resume(trial: Trial) -> None:
    trial.copy_long_run(finished=False)
    steps(mixed_step, trial)


def undo(chosen: Tool, trial: Trial) -> None:
    leave_unfinished(partial(call_step, chosen), trial)
    with Journal(trial.address) as journal, trial.metered():
        state = journal.abort(RUN, undo=True, agent=Agent(MODEL, [chosen], name="program"))
    assert sum(call.undone for call in state.calls) == trial.size


def children(trial: Trial) -> None:
    with paying_model(0) as client:
        child = Agent(MODEL, client=client)

        @tool(effect="idempotent")
        def delegate(number: int, ctx: ToolContext) -> str:
            return ctx.child(child, f"Check order {number}").result

        steps(partial(call_step, delegate), trial)


def recorded_fork(trial: Trial) -> None:
    plain_calls = partial(steps, partial(call_step, plain))
    unmetered(plain_calls, trial)
    with Journal(trial.address) as journal:
        journal.fork(RUN, 1, id="fork", recorded=True)
    plain_calls(trial, "fork")


def agent(trial: Trial) -> None:
    """A request is as long as its context, so the context is reset every few turns."""
    recovery = Recovery(reset_every=TURNS_A_CONTEXT, audit=MODEL, audit_every=TURNS_A_CONTEXT)
    with paying_model(trial.size) as client, Journal(trial.address) as journal:
        payer = Agent(MODEL, [plain], client=client, recovery=recovery, parallel_calls=1)
        with trial.metered(time.thread_time):  # the model's threads do not count
            state = payer.run(journal, RUN, "Pay")
    assert state.totals.tool_calls == trial.size * CALLS_A_TURN


def recorder(trial: Trial) -> None:
    """A program that starts from a summary every few turns, for the same reason."""
    request: Json = {"model": MODEL, "max_tokens": 999}
    request["tools"] = [{"name": "plain", "input_schema": {"type": "object"}}]
    request["extra_headers"] = {"x-claude-code-session-id": "benchmark"}
    messages: list[Json] = []
    with paying_model(trial.size) as client, Journal(trial.address) as journal:
        recorded = attach(client, RUN, journal=journal)
        with trial.metered(time.thread_time):
            for turn in range(trial.size):
                if turn % TURNS_A_CONTEXT == 0:
                    messages = [{"role": "user", "content": f"Go on from turn {turn}."}]
                uses = recorded.messages.create(**request, messages=messages).to_dict()["content"]
                results = [{"type": "tool_result", "tool_use_id": each["id"]} for each in uses]
                messages.append({"role": "assistant", "content": uses})
                messages.append({"role": "user", "content": results})
            state = detach(recorded)
    assert state.totals.model_turns == trial.size


def board(trial: Trial) -> None:
    """The harness's choice of each step. The steps themselves run no worker and no git."""
    tasks = [{"id": n, "goal": f"Make {n}", "check": f"test -f {n}"} for n in range(trial.size)]
    found = dict.fromkeys(("commit", "branch", "base", "broken", "error"), "")

    def perform(step: Step) -> None:
        result = found | {"plan": {"tasks": tasks}} if step.tool == "survey" else found
        if step.tool == "baseline":
            result = {"check": tasks[step.args["task"]]["check"], "passes": False}
        run.call(step.name, tool(name=step.tool, effect="read")(lambda **_: result), step.args)

    with Journal(trial.address) as journal, open_long_run(journal) as run:
        perform(Step("survey", "survey", {"repo": "."}))
        folded = board_of(run.state)
        while True:
            with trial.metered():
                step = next_step(folded)
            if not isinstance(step, Step):
                break
            perform(step)
            with trial.metered():
                folded.apply(run.state.calls_by_id[step.name])
    assert step.outcome == "succeeded", step


# Consumers.


class Collector(BaseHTTPRequestHandler):
    """Accepts whatever is posted to it."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def settings_of(name: str) -> Iterator[dict[str, str]]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {"notify": {"webhook": url}, "otel": {"endpoint": url}}.get(name, {})
        finally:
            server.shutdown()


def catch_up(name: str, trial: Trial) -> None:
    trial.copy_long_run(finished=name != "notify")  # it reads no finished run
    with (
        settings_of(name) as settings,
        trial.metered(time.thread_time),
        consumed(built_in(name)(**settings), trial.address),
    ):
        pass


def paced(name: str, reached: queue.SimpleQueue[int]) -> type[Consumer]:
    """The built-in consumer, made to report each batch and to raise an alarm at each note."""
    base: Any = built_in(name)

    class Paced(base):
        def handle(self, event: Event, ctx: Context) -> None:
            super().handle(event, ctx)
            if isinstance(event, Note):
                ctx.alarm("benchmark")

        def caught_up(self, ctx: Context) -> None:
            super().caught_up(ctx)
            reached.put(ctx.state.seq)

        def job(self, *args: Any) -> bool:
            return name != "notify" and super().job(*args)  # it posts no notice: see the top

    return Paced


def follow_live(name: str, trial: Trial) -> None:
    """The writer waits for the consumer after each batch, so batches stay small."""
    reached: queue.SimpleQueue[int] = queue.SimpleQueue()
    stopping = threading.Event()

    def consume() -> None:
        with trial.metered(time.thread_time):
            follow(paced(name, reached)(**settings), store_of(journal), stopping, shared=False)

    with settings_of(name) as settings, Journal(trial.address) as journal:
        consumer = threading.Thread(target=consume)
        with open_long_run(journal) as run:
            consumer.start()
            try:
                for batch in batches(trial.size):
                    for number in batch:
                        mixed_step(run, number)
                    written = run.state.seq
                    while reached.get(timeout=WAIT_S_MAX) < written:
                        pass
            finally:
                stopping.set()
                consumer.join()


# Commands, and the page.


def command(*args: object) -> Callable[[Trial], None]:
    """A command on the long run. `{folder}` and `{last}`, its last step, are filled in."""

    def operation(trial: Trial) -> None:
        trial.copy_long_run()
        filled = [str(arg).format(folder=trial.folder, last=trial.size - 1) for arg in args]
        with trial.metered():
            trial.command(*filled)

    return operation


def diff(trial: Trial) -> None:
    """Two runs that differ in every fifth step."""
    for run_id, sign in (("left", 1), ("right", -1)):
        with Journal(trial.address) as journal, open_long_run(journal, run_id) as run:
            for number in range(trial.size):
                turn_step(run, number if number % 5 else sign * number)
    with trial.metered():
        trial.command("diff", "left", "right", "--json")


def import_export(format: str, trial: Trial) -> None:
    trial.copy_long_run()
    trial.command("export", RUN, "--format", format, "-o", trial.folder / "run.json")
    shutil.rmtree(trial.address)
    with trial.metered():
        trial.command("import", trial.folder / "run.json")


def archive(trial: Trial) -> None:
    """What the archiver does with a run when its grace period is over."""
    trial.copy_long_run()
    with Journal(trial.address) as journal, trial.metered():
        store_of(journal).prepare()
        store_of(journal).archive.prepare()
        assert retention.archive(store_of(journal), KeyArbiter(store_of(journal)), RUN)


def delete_archived(trial: Trial) -> None:
    unmetered(archive, trial)
    with trial.metered():
        trial.command("delete", RUN, "--yes")


@contextmanager
def served(journal: Journal) -> Iterator[Callable[[str], Any]]:
    """Serve in this process, and give a function that gets a path."""
    urls: queue.SimpleQueue[str] = queue.SimpleQueue()
    stopping = threading.Event()
    options = {"port": 0, "consumers": [], "on_ready": urls.put, "stopping": stopping}
    server = threading.Thread(target=serve, args=(journal,), kwargs=options)

    def get(path: str) -> Any:
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read()
        assert response.status == 200, body
        return json.loads(body)

    server.start()
    try:
        with closing(HTTPConnection(urlsplit(urls.get(timeout=WAIT_S_MAX)).netloc)) as connection:
            yield get
    finally:
        stopping.set()
        server.join()


def page(trial: Trial) -> None:
    """Open the run, search it, and look at a place in each batch of its steps."""
    trial.copy_long_run()
    with Journal(trial.address) as journal, served(journal) as get, trial.metered():
        while get(f"/page/runs/{RUN}")["reading"]:
            pass
        get(f"/api/runs/{RUN}")
        get(f"/api/runs/{RUN}/request")
        get(f"/page/runs/{RUN}/find?text=nowhere")
        for batch in batches(trial.size):
            seq = 3 * batch.stop  # a step is at least three events
            get(f"/page/runs/{RUN}/moment?seq={seq}")
            get(f"/api/runs/{RUN}/events?after={seq}&limit=30")


def page_live(trial: Trial) -> None:
    """An open page asks for the timeline and the latest moment after each batch."""
    with Journal(trial.address) as journal, served(journal) as get, open_long_run(journal) as run:
        for number in range(-STEPS_THAT_FILL_A_TIMELINE, 0):
            mixed_step(run, number)
        get(f"/page/runs/{RUN}/moment")
        for batch in batches(trial.size):
            for number in batch:
                mixed_step(run, number)
            with trial.metered():
                get(f"/page/runs/{RUN}")
                get(f"/page/runs/{RUN}/moment")


STEPS = 500
OPERATIONS = {
    "calls-plain": Operation(partial(steps, partial(call_step, plain)), 500, "calls"),
    "calls-keyed": Operation(partial(steps, partial(call_step, keyed)), 200, "calls"),
    "calls-duplicate": Operation(duplicate_calls, 200, "calls"),
    "calls-approved": Operation(approved_calls, 200, "calls"),
    "turns": Operation(partial(steps, turn_step), 1000, "turns"),
    "notes": Operation(partial(steps, note_step), 1000, "notes"),
    "progress": Operation(partial(steps, progress_step), 500, "markers"),
    "resume": Operation(resume, STEPS, "steps"),
    "children": Operation(children, 100, "children"),
    "undo-plain": Operation(partial(undo, plain), 200, "effects"),
    "undo-keyed": Operation(partial(undo, keyed), 100, "effects"),
    "recorded-fork": Operation(recorded_fork, 500, "calls"),
    "agent": Operation(agent, 100, "turns"),
    "recorder": Operation(recorder, 100, "turns"),
    "board": Operation(board, 30, "tasks"),
    **{f"catch-up-{n}": Operation(partial(catch_up, n), STEPS, "steps") for n in BUILT_IN},
    **{f"live-{n}": Operation(partial(follow_live, n), 300, "steps") for n in BUILT_IN},
    "verify": Operation(command("verify"), STEPS, "steps"),
    "replay": Operation(command("replay", RUN), STEPS, "steps"),
    "replay-json": Operation(command("replay", RUN, "--json"), STEPS, "steps"),
    "bisect": Operation(command("bisect", RUN, "--text", "Order {last}."), STEPS, "steps"),
    "diff": Operation(diff, 1000, "turns"),
    "fork": Operation(command("fork", RUN, "--at", -1), STEPS, "steps"),
    **{
        f"export-{format}": Operation(
            command("export", RUN, "--format", format, "-o", "{folder}/run.json"), STEPS, "steps"
        )
        for format in ("jsonl", "avro", "atif")
    },
    "import-avro": Operation(partial(import_export, "avro"), STEPS, "steps"),
    "import-atif": Operation(partial(import_export, "atif"), STEPS, "steps"),
    "archive": Operation(archive, STEPS, "steps"),
    "delete": Operation(command("delete", RUN, "--yes"), STEPS, "steps"),
    "delete-archived": Operation(delete_archived, STEPS, "steps"),
    "page": Operation(page, STEPS, "steps"),
    "page-live": Operation(page_live, 300, "steps"),
}


def cpu_s(name: str, size: int, cache: Path) -> float:
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        trial = Trial(size, Path(folder), cache)
        gc.collect()
        OPERATIONS[name].run(trial)
    return trial.cpu_s


def measure(name: str, size: int, cache: Path) -> tuple[float, float]:
    """The CPU time at `size` and at ten times that, without the cost that any size has."""
    logging.disable(logging.WARNING)
    cpu_s(name, SMALLEST, cache)
    # Imported modules belong to start-up, but each full collection would scan them again.
    gc.collect()
    gc.freeze()
    fixed_s = statistics.median(cpu_s(name, SMALLEST, cache) for _ in range(TRIES))
    small_s = statistics.median(cpu_s(name, size, cache) for _ in range(TRIES))
    return small_s - fixed_s, cpu_s(name, 10 * size, cache) - fixed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=", ".join(OPERATIONS))
    parser.add_argument("names", nargs="*", help="operations, or patterns such as 'live-*'")
    parser.add_argument("--scale", type=float, default=1, help="multiply each N by this")
    parser.add_argument("--quick", dest="scale", action="store_const", const=0.2)
    options = parser.parse_args()
    chosen = {pattern: fnmatch.filter(OPERATIONS, pattern) for pattern in options.names or ["*"]}
    if unknown := [pattern for pattern, names in chosen.items() if not names]:
        parser.error(f"no operation is named {unknown[0]}: --help lists them")
    too_steep = []
    print(f"{'operation':<20}{'N':>6} {'':<9}{'CPU at N':>9}{'at 10 N':>11}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as cache:
        for name in dict.fromkeys(name for names in chosen.values() for name in names):
            _, size, unit = OPERATIONS[name]
            size = max(SMALLEST + 1, round(size * options.scale))
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                small_s, large_s = pool.submit(measure, name, size, Path(cache)).result()
            ratio = large_s / small_s if small_s > 0 else math.inf
            figures = f"{small_s:>7.3f} s{large_s:>9.3f} s{ratio:>7.1f}"
            print(f"{name:<20}{size:>6} {unit:<9}{figures}", flush=True)
            if ratio > RATIO_MAX:
                too_steep.append(name)
    if too_steep:
        sys.exit(f"Above {RATIO_MAX}: {', '.join(too_steep)}")


if __name__ == "__main__":
    main()
