"""The real writer, folds and consumers, on an unreliable stream, under a seeded scheduler.

Each simulated process is a thread, with one more for each tool that has overrun its timeout. Only
one thread runs at a time. At every fault point it hands control back, and the seed decides who
goes on, who freezes and who dies.
"""

import itertools
import random
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from zlib import crc32

from agent_journal.producer import Journal, JournalError

from . import internals, workload
from .checker import Finding, History, judge
from .internals import AppendUnconfirmed, NoSuchTopic, Partition, Record, TooLarge

LEASE_S = 3600  # of simulated time; so long that no heartbeat is due in real time
CLOCK_STEP_MS = 1000 * LEASE_S + 1
RECORD_BYTES_MAX = 16_000
STORMY_STEPS = 400
CALM_ROUNDS = 12
CALM_STEPS_MAX = 2000

_WRITTEN = """RunStarted RunClaimed RunReleased RunFinished ModelTurn ToolIntent ToolResult Chunk
    QuestionAsked SignalApplied Heartbeat Answer Command EffectEntry CatalogEntry"""
POINTS = [
    *(
        f"{side} {what}"
        for what in (*_WRITTEN.split(), "the effect")
        for side in ("before", "after")
    ),
    "after reading",
    "after reconciling",
]

# A thread that waits inside a tool holds none of its process's locks.
IN_A_TOOL = ("before the effect", "after the effect", "overrunning")

_current = ContextVar("simulated thread", default=None)  # a tool's thread inherits it


class Killed(BaseException):
    pass


class Process:
    def __init__(self, pid, role):
        self.pid, self.role = pid, role
        self.threads = []
        self.killed = False
        self.thaws_at = 0
        self.timer = Future()
        """Done when the running tool's timeout has passed."""
        self.overrun_s = 0
        self.cancel = None

    @property
    def dead(self):
        return self.killed or not self.threads

    def runnable(self):
        """Its threads take turns only inside tools, so none can wait for another's lock."""
        return [each for each in self.threads if each.point not in IN_A_TOOL] or self.threads


class Thread:
    def __init__(self, process, point):
        self.process, self.point = process, point
        self._turn, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self.crash = None
        process.threads.append(self)

    def start(self, work):
        threading.Thread(target=self._live, args=(work,), daemon=True).start()

    def adopt(self):
        """Stand for the calling thread from now until it ends."""
        real = threading.current_thread()
        threading.Thread(target=lambda: (real.join(), self._end()), daemon=True).start()
        _current.set(self)

    def step(self):
        """Let it run to its next fault point."""
        if self.process.timer.done():
            self.process.timer = Future()
        self._turn.release()
        assert self._done.acquire(timeout=120), f"stuck after {self.point}"

    def reach(self, point):
        if not self.process.killed:
            self.point = point
            self._done.release()
            self.await_turn()
        if self.process.killed:
            raise Killed  # from now on, so that its clean-up writes nothing

    def await_turn(self):
        self._turn.acquire()

    def _live(self, work):
        _current.set(self)
        self.await_turn()
        try:
            with suppress(Killed, JournalError):
                work()
        except BaseException:
            self.crash = traceback.format_exc()
        self._end()

    def _end(self):
        self.process.threads.remove(self)
        self._done.release()


def _process():
    return _current.get().process


def _shifted(clock, seconds):
    """The clock as simulated threads read it. Others still read the real one."""
    return lambda: clock() + (seconds() if _current.get() else 0)


def _unless_killed(report):
    """A killed tool's thread ends in an exception that nobody catches."""

    def hook(crash):
        if not any(isinstance(e, Killed) for e in (crash.exc_value, crash.exc_value.__context__)):
            report(crash)

    return hook


class Simulation:
    """It is the scheduler, the stream and the world at once."""

    address = "simulated"
    timeout_s = LEASE_S / 2
    plugins = ()  # a framework has threads and tasks, which a seed cannot schedule

    def __init__(self, seed, folder, monkeypatch, focus=None):
        """With a `focus`, everyone crowds one run, and freezes at that point but never dies."""
        self.dice, self.folder = random.Random(seed), folder
        self.run_ids = [f"s{seed}-{number}" for number in range(workload.RUNS_PER_BATCH)]
        self.run_ids, self.focus = self.run_ids[:1] if focus else self.run_ids, focus
        self.logs, self.in_flight, self.ledger = {}, [], defaultdict(list)
        self.processes, self.faults, self.crashes = {}, Counter(), []
        self.clock_ms, self.steps, self.stormy = 1000 * CLOCK_STEP_MS, 0, False
        self.target = focus or POINTS[seed % len(POINTS)]
        self._names = itertools.count()
        self._agent = workload.agent_with(workload.tools_in(self))
        self._monkeypatch = monkeypatch

    def run(self):
        """The checker's findings."""
        with self._monkeypatch.context() as patch:
            self._take_over(patch)
            journal = self._journal()
            internals.create_topics(journal)
            self._storm()
            for _ in range(CALM_ROUNDS):
                for run_id in self.run_ids:
                    if not History(self._records(run_id)).is_settled():
                        self._finish(self._spawn("person", run_id))
                        self._finish(self._spawn("worker", run_id))
            records = {run_id: self._records(run_id) for run_id in self.run_ids}
            return judge(records, self.notes, *workload.final_views(journal)) + self.crashes

    def _take_over(self, patch):
        internals.simulate_processes(
            patch,
            current_pid=lambda: _process().pid,
            is_dead=lambda pid: not self.is_alive(pid),
            timer=lambda: _process().timer,
        )
        patch.setattr(time, "time", _shifted(time.time, lambda: self.clock_ms / 1000))
        patch.setattr(time, "monotonic", _shifted(time.monotonic, lambda: _process().overrun_s))
        patch.setattr(threading, "excepthook", _unless_killed(threading.excepthook))

    def _records(self, run_id):
        return self.logs.get(internals.partition_of(run_id), [])

    # The scheduler

    def _storm(self):
        self.stormy = True
        roles = {"worker": 3, "person": 2, "effects": 1, "tally": 1}
        for step in range(STORMY_STEPS):
            alive = [each for each in self.processes.values() if not each.dead]
            role = self.dice.choices(list(roles), [6, 1, 0.3, 0.3])[0]
            if sum(each.role == role for each in alive) < roles[role]:
                alive.append(self._spawn(role, self.dice.choice(self.run_ids)))
            if self.in_flight and self.dice.random() < 0.1:
                self._land(*self.in_flight.pop(self.dice.randrange(len(self.in_flight))))
            if self.dice.random() < 0.03:
                direction = self.dice.choice([1, 1, 1, -1])
                self.faults["clock forward" if direction > 0 else "clock back"] += 1
                self.clock_ms += direction * CLOCK_STEP_MS
            if awake := [each for each in alive if each.thaws_at <= step]:
                self._step_or_strike(self.dice.choice(self.dice.choice(awake).runnable()), step)
        self.stormy = False
        while self.in_flight:
            self._land(*self.in_flight.pop())
        for each in list(self.processes.values()):
            self._finish(each)

    def _step_or_strike(self, victim, step):
        # Each seed favours one point, and all favour the few moments around an effect.
        near_effect = "effect" in victim.point or "Intent" in victim.point
        odds = 0.3 if victim.point == self.target else 0.15 if near_effect else 0.02
        luck = self.dice.random()
        if luck < odds and victim.point != self.focus:
            self.faults[f"kill {victim.point}"] += 1
            victim.process.killed = True
            self._finish(victim.process)
        elif luck < 2 * odds:
            self.faults[f"freeze {victim.point}"] += 1
            victim.process.thaws_at = step + self.dice.randint(10, 120)
        else:
            self._step(victim)

    def _step(self, thread):
        self.clock_ms += 1
        self.steps += 1
        thread.step()
        if thread.crash:
            self.crashes.append(Finding("crashed", thread.crash))
        if thread.process.dead:
            self.note("ended", pid=thread.process.pid, at=self.steps)

    def _finish(self, process):
        for steps in itertools.count():
            if not process.threads:
                return
            process.killed |= steps == CALM_STEPS_MAX  # its run will be reported as hanging
            self._step(process.runnable()[0])

    def _spawn(self, role, run_id):
        journal, stormy = self._journal(), self.stormy
        force = stormy and self.dice.random() < 0.1
        work = {
            "worker": lambda: workload.drive(journal, self, self._agent, run_id, force),
            "person": lambda: workload.attend(journal, self, run_id, self.dice, meddles=stormy),
            "effects": lambda: internals.query_view(journal, internals.Effects()),
            "tally": lambda: internals.query_view(journal, workload.Tally()),
        }[role]
        process = Process(len(self.processes), role)
        self.processes[process.pid] = process
        Thread(process, "start").start(work)
        return process

    def _journal(self):
        return Journal(self, lease_s=LEASE_S)

    # The world, and the model

    def reach(self, point):
        if (thread := _current.get()) is None:
            return
        thread.reach(point)
        cancel = thread.process.cancel
        if cancel and point in IN_A_TOOL and self.stormy and self.dice.random() < 0.08:
            self.faults["cancelled"] += 1
            cancel()

    def mishap(self, can_overrun):
        mishap = self.dice.choice(workload.MISHAPS)
        if self.stormy and self.dice.random() < 0.4 and (can_overrun or "overrun" not in mishap):
            self.faults[mishap] += 1
            return mishap
        return None

    def overrun(self):
        """The tool becomes a thread of its own, and the one that waited for it goes on."""
        process = _process()
        thread = Thread(process, "overrunning")
        thread.adopt()
        process.overrun_s += self.timeout_s
        process.timer.set_result(None)
        thread.await_turn()

    @contextmanager
    def cancellable(self, run_id, cancel):
        process = _process()
        process.cancel = lambda: (self.note("cancelled", run=run_id), cancel())
        try:
            yield
        finally:
            process.cancel = None

    def run_agent(self, agent, journal, run_id, goal, force):
        internals.run_agent(agent, journal, run_id, goal, force, model=self)

    def is_alive(self, pid):
        return not self.processes[pid].dead

    def note(self, kind, **facts):
        self.ledger[kind].append(facts)

    def notes(self, kind):
        return self.ledger[kind]

    def log_end(self, run_id):
        return len(self._records(run_id))

    def fresh_name(self):
        return f"thought {next(self._names)}"

    def reply(self, request, _on_text):
        content = workload.script(request).content
        stop_reason = "tool_use" if content[0]["type"] == "tool_use" else "end_turn"
        usage = {"input_tokens": 9, "output_tokens": 1}  # or a token budget would pause the run
        return {"content": content, "stop_reason": stop_reason, "usage": usage}

    # The stream

    def create(self, topic, partitions=1, **_options):
        for number in range(partitions):
            self.logs.setdefault(Partition(topic, number), [])

    def append(self, partition, values, key=None, **_options):
        first, last = internals.decode(values[0]), internals.decode(values[-1])
        if first.type == "RunClaimed":
            self.note("claiming", writer=first.writer, clock_ms=self.clock_ms, at=self.steps)
        self.reach(f"before {first.type}")
        if any(len(value) > RECORD_BYTES_MAX for value in values):
            raise TooLarge(partition.topic)
        fates = ["acknowledged", "lost", "landed", "half landed", "late", "no offset"]
        fate = self.dice.choices(fates, [40, 1, 1, 1, 1, 1])[0] if self.stormy else fates[0]
        self.faults[fate] += 1
        count = {"lost": 0, "late": 0, "half landed": len(values) // 2}.get(fate, len(values))
        landed = self._land(partition, values[:count], key)
        if fate == "late":
            self.in_flight.append((partition, values, key))
        self.reach(f"after {last.type}")
        if fate not in ("acknowledged", "no offset"):
            raise AppendUnconfirmed(fate)
        if run_id := internals.run_in(partition):
            for record in landed:
                checksum = crc32(record.value)
                self.note("acknowledged", run=run_id, offset=record.offset, checksum=checksum)
        return landed if fate == "acknowledged" else None

    def announce(self, _partition, _records):
        pass

    def _land(self, partition, values, key):
        log = self.logs[partition]
        landed = [Record(len(log) + n, self.clock_ms, value, key) for n, value in enumerate(values)]
        log += landed
        return landed

    def read(self, partition, start=0):
        if partition not in self.logs:
            raise NoSuchTopic(partition.topic)
        if self.stormy and start and self.dice.random() < 0.05:
            self.faults["redelivered"] += 1
            start = self.dice.randrange(start)
        records = self.logs[partition][start:]
        if internals.run_in(partition) or internals.holds_business_keys(partition):
            self.reach("after reading")
        return iter(records)

    def ends(self, partitions):
        return {each: len(self.logs[each]) for each in partitions if each in self.logs}

    def tail(self, **_options):
        return _Tail(self)

    def now_ms(self):
        return self.clock_ms

    def local_folder(self, _journal_id):
        return self.folder


class _Tail:
    def __init__(self, stream):
        self._stream, self._next = stream, {}

    def follow(self, starts):
        self._next |= starts

    def drop(self, partitions):
        for partition in partitions:
            self._next.pop(partition, None)

    def poll(self, _timeout_s):
        batch = {}
        for partition in sorted(self._next):
            if records := list(self._stream.read(partition, self._next[partition])):
                batch[partition], self._next[partition] = records, records[-1].offset + 1
        return batch

    def close(self):
        pass
