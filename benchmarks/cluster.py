"""Two hosts on three brokers: `python benchmarks/cluster.py [--beside PYTHON] [--runs N]`.

A host is a `serve` and a worker with a views folder of their own, all on this machine. Each run
asks for approval of a refund that shares its business key with another run. While they wait, a
broker and one host are killed. With --beside, a third worker and half of the approvals use that
Python's agent-journal, as in an upgrade. It exits 1 if a check fails. The model is scripted.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from fleet_load import MODEL
from following import Trial

from agent_journal.fleet.scripted import Reply, ScriptedApi, call, say
from agent_journal.producer import Agent, Journal
from agent_journal.replay.formats import text_of
from fleet import wait_until

sys.path.append(str(Path(__file__).parents[1]))

from scripts.kafka import SHORT_LIVED, cluster, free_port

SHOP = f'''import os, sys
from agent_journal.producer import Agent, tool

@tool(approval=True, business_key=lambda order: order)
def refund(order: str) -> str:
    """Refund an order."""
    with open(os.environ["LEDGER"], "a") as ledger:
        print(order, sys.prefix, file=ledger)
    return "refunded"

agent = Agent({MODEL!r}, [refund], name="shop")
'''
APPROVE = """import sys
from agent_journal.producer import Journal
with Journal() as journal:
    for run_id in sys.argv[1:]:
        journal.approve(run_id, journal.state(run_id).calls[0].id)
"""


def script(request: dict[str, Any]) -> Reply:
    first, *others = request["messages"]
    return say("Done.") if others else call("refund", order=text_of(first["content"]))


@contextmanager
def webhook() -> Iterator[list[dict[str, str]]]:
    received: list[dict[str, str]] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["AGENT_JOURNAL_NOTIFY_WEBHOOK"] = f"http://127.0.0.1:{server.server_port}/"
        yield received
        server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="PYTHON", help="a Python with another agent-journal")
    parser.add_argument("--runs", type=int, default=60)
    options = parser.parse_args()
    other = options.beside or sys.executable
    run_ids = [f"r{number}" for number in range(options.runs)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        brokers = cluster(folder / "kafka", [free_port() for _ in range(3)])
        for broker in brokers:
            broker.java_options = SHORT_LIVED
            stack.callback(broker.stop, signal.SIGKILL)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda broker: broker.start(), brokers))
        os.environ["AGENT_JOURNAL"] = "kafka://" + ",".join(each.address for each in brokers)
        os.environ["AGENT_JOURNAL_VIEWS"] = str(folder / "views")
        os.environ["LEDGER"] = str(folder / "ledger")
        os.environ.update(stack.enter_context(ScriptedApi(script)).environment)
        notices = stack.enter_context(webhook())
        journal = stack.enter_context(Journal())
        (folder / "shop.py").write_text(SHOP)

        def start_host(name: str, python: str, *, serves: bool) -> tuple[Trial, ExitStack]:
            (folder / name).mkdir()
            host = Trial(python, journal, folder / name, 1)
            processes = stack.enter_context(ExitStack())
            if serves:
                processes.enter_context(host.serving())
            processes.enter_context(host.command("worker", folder / "shop.py:agent"))
            return host, processes

        first, _ = start_host("first", sys.executable, serves=True)
        _, second = start_host("second", sys.executable, serves=True)
        if options.beside:
            start_host("third", other, serves=False)
        time.sleep(15)  # until the consumer groups have divided the runs
        for number, run_id in enumerate(run_ids):
            labels = {"team": "shop"}  # `budgets` reads only the runs that have one
            Agent(MODEL, name="shop").queue(journal, run_id, f"order-{number // 2}", labels=labels)
        wait_until(lambda: len({each["run_id"] for each in notices}) == len(run_ids), 0.5)
        time.sleep(2)  # delivery is at least once, so a host killed in mid-post would repeat it

        second.close()
        brokers[0].stop(signal.SIGKILL)
        time.sleep(30)  # the first host takes over the waiting runs, and could notify again
        for python, share in ((sys.executable, run_ids[::2]), (other, run_ids[1::2])):
            subprocess.run([python, "-c", APPROVE, *share], cwd=folder, check=True)
        wait_until(lambda: all(journal.state(each).status == "finished" for each in run_ids), 2)
        first.wait_until_current(run_ids)

        refunds = [line.split() for line in (folder / "ledger").read_text().splitlines()]
        approvals = Counter(each["run_id"] for each in notices if each["kind"] == "approval")
        verify = ["-m", "agent_journal.cli", "verify"]
        checks = {
            "each run succeeded": {journal.state(each).outcome for each in run_ids}
            == {"succeeded"},
            "each order was refunded once": sorted(order for order, _ in refunds)
            == sorted({f"order-{number // 2}" for number in range(len(run_ids))}),
            "each approval was notified once": approvals == Counter(run_ids),
            "verify passes in each build": not any(
                subprocess.run([python, *verify], cwd=folder).returncode
                for python in {sys.executable, other}
            ),
        }
        print(json.dumps(checks | {"refunds by build": Counter(build for _, build in refunds)}))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
