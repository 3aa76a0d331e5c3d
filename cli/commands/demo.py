"""Watch a small fleet survive a crash, a loop and a duplicate."""

import os
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from agent_journal.cli import output
from agent_journal.cli.journals import open_journal
from agent_journal.cli.options import journal_option, json_option
from agent_journal.cli.render import runs_table
from agent_journal.cli.resources import selecting
from agent_journal.consumers.query.runs import list_runs
from agent_journal.consumers.query.selection import RunFilter
from agent_journal.fleet.demo.scenes import Demo, DemoLine, open_demo
from agent_journal.producer import Journal
from agent_journal.producer.journal import store_of
from agent_journal.schemas.errors import UsageError


@click.command()
@click.option("--serve", "serves", is_flag=True, help="Serve the web page too, until Ctrl-C.")
@click.option("--port", type=click.IntRange(0, 65535), help="The page's port, with --serve.")
@json_option
@journal_option
def command(serves: bool, port: int | None, as_json: bool) -> None:
    """Run a few agents on the journal. It needs no key, broker or network.

    The model is scripted; the SDK, the processes, the kill and the journal are real. With --json,
    the story goes to standard error and the runs' rows to standard output.
    """
    if port is not None and not serves:
        raise click.UsageError("--port is the web page's: add --serve.")
    journal = open_journal()
    with open_demo(journal) as demo:
        if not serves:
            _tell(demo, journal, as_json)
            _sum_up(demo, journal, as_json)
            return
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), _page(journal, port) as url:
            output.echo(f"The page is at {url}\n", err=as_json, bold=True)
            _tell(demo, journal, as_json)
            yours = demo.leave_approval_open().run_id
            _sum_up(demo, journal, as_json)
            invitation = f"\nRun {yours} waits for your approval at {url} (Ctrl-C stops serving)."
            output.echo(invitation, err=as_json, bold=True)
            _print(demo.resume_when_answered(yours), err=as_json)
            threading.Event().wait()


def _tell(demo: Demo, journal: Journal, err: bool) -> None:
    output.echo("The model is scripted: a local stand-in for the Messages API, so costs", err=err)
    output.echo("are notional. The Anthropic SDK, the kill and the journal are real.", err=err)
    output.echo(f"Journal: {journal.address}", err=err, dim=True)
    for line in demo.play():
        _print(line, err)


def _print(line: DemoLine, err: bool) -> None:
    if line.kind == "scene":
        output.echo(f"\n{line.text}", err=err, bold=True)
        return
    margin = f"  seq {line.seq:<3} " if line.seq else "  =>      "
    width = min(100, shutil.get_terminal_size((100, 24)).columns)
    text = click.wrap_text(line.text, max(40, width), margin, " " * len(margin))
    output.echo(text, err=err, fg="green" if line.kind == "outcome" else None)


def _sum_up(demo: Demo, journal: Journal, as_json: bool) -> None:
    with selecting(store_of(journal), RunFilter(labels=[("demo", demo.id)])) as selection:
        rows = list_runs(selection)[::-1]
    if as_json:
        output.print_json(rows, flush=True)
    else:
        output.echo("\nThe fleet", bold=True)
        output.print_table(runs_table(rows))
    run_id, seq = demo.replay_at
    words = [*_this_program(), "replay", run_id, "--to", str(seq)]
    if os.environ.get("AGENT_JOURNAL"):  # perhaps for this one command only
        words += ["--journal", journal.address]
    output.echo("\nNext, see the first run just as its killed worker left it:", err=as_json)
    output.echo(f"  {shlex.join(words)}", err=as_json, bold=True)


def _this_program() -> list[str]:
    """What starts this same installation from the user's shell."""
    started = Path(sys.argv[0])
    if started.name != "agent-journal":
        return [sys.executable, "-m", "agent_journal.cli"]
    on_path = shutil.which(started.name)
    return [started.name if on_path and started.samefile(on_path) else sys.argv[0]]


@contextmanager
def _page(journal: Journal, port: int | None) -> Iterator[str]:
    """Serve from another thread, and give the page's address."""
    from agent_journal.fleet.web import DEFAULT_PORT, serve

    stopping, url = threading.Event(), Future[str]()

    def serve_on_a_free_port() -> None:
        wanted = DEFAULT_PORT if port is None else port
        try:
            serve(journal, port=wanted, on_ready=url.set_result, stopping=stopping)
        except UsageError:
            if port is not None or url.done():
                raise
            serve(journal, port=0, on_ready=url.set_result, stopping=stopping)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve_on_a_free_port)
        try:
            while not wait([url], timeout=0.1).done:
                if serving.done():
                    serving.result()  # it has failed to start, and this says why
            yield url.result()
        finally:
            stopping.set()
