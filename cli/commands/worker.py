"""Run the queued, answered, due and orphaned runs of agents and programs."""

import os
import signal
import threading

import click

from agent_journal.cli import output
from agent_journal.cli.journals import journal_of
from agent_journal.cli.main import INTERRUPTED
from agent_journal.cli.options import journal_option
from agent_journal.cli.redaction import redact_option
from agent_journal.fleet.loading import load_runnables
from agent_journal.fleet.worker import Worker
from agent_journal.producer.journal import store_of


@click.command()
@click.argument("reference", metavar="FILE.py[:NAME]")
@click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    default=8,
    show_default=True,
    help="How many runs to drive at once.",
)
@click.option("--until-idle", is_flag=True, help="Stop once no run needs a worker.")
@click.option("--pin", is_flag=True, help="Leave the runs that another version has begun.")
@click.option(
    "--drain", is_flag=True, help="Take only this version's runs, and start no scheduled ones."
)
@redact_option
@journal_option
def command(reference: str, concurrency: int, until_idle: bool, pin: bool, drain: bool) -> None:
    """Serve the agent or program NAME, or all those in FILE.py.

    It takes the runs that are queued, that have been answered, whose sleep is over, and whose
    worker died, and it starts scheduled runs. Start as many workers as you like, on any hosts.

    SIGTERM or Ctrl-C finishes the running tools and releases the runs. A second one does not wait.
    """
    served = load_runnables(reference)
    journal = journal_of(reference)
    rule = "drain" if drain else "pin" if pin else "any"
    worker = Worker(journal, served, concurrency, version_rule=rule)
    store_of(journal).prepare()
    _stop_on_signals(worker)
    names = ", ".join(worker.names)
    output.echo(f"Worker {os.getpid()} takes the runs of {names} in {journal.address}.", err=True)
    worker.work(until_idle=until_idle)


def _stop_on_signals(worker: Worker) -> None:
    def stop() -> None:
        if not worker.stopping.is_set():
            worker.stopping.set()
            output.echo("Finishing the running tools. Ctrl-C again leaves them in doubt.", err=True)
            return
        worker.release_now()
        os._exit(INTERRUPTED)  # the tools' threads cannot be stopped in any other way

    for each in (signal.SIGINT, signal.SIGTERM):
        # On a thread, since the handler may have interrupted the holder of a lock that it needs.
        signal.signal(each, lambda *_: threading.Thread(target=stop, daemon=True).start())
