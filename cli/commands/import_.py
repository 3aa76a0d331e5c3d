"""Import other agents' transcripts as runs."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click

from agent_journal.adapters.transcripts import Imported, import_transcripts
from agent_journal.adapters.transcripts.follow import Follower
from agent_journal.adapters.transcripts.formats import FORMATS
from agent_journal.cli import output
from agent_journal.cli.journals import open_journal
from agent_journal.cli.options import Duration, journal_option, json_option, label_option
from agent_journal.cli.redaction import patterns, redact_option

SKIPS_SHOWN_MAX = 10


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--format",
    type=click.Choice(sorted(FORMATS)),
    metavar="NAME",
    help="Read the files as this format. Default: detect each one's.",
)
@label_option("Label each new run.")
@click.option("--follow", "-f", is_flag=True, help="Keep importing as files appear and grow.")
@click.option(
    "--idle",
    type=Duration(),
    default="10m",
    show_default=True,
    help="With --follow, finish a run once its file has not changed for this long.",
)
@json_option
@redact_option
@journal_option
def command(
    paths: tuple[str, ...],
    format: str | None,
    labels: dict[str, str],
    follow: bool,
    idle: float,
    as_json: bool,
) -> None:
    """Import the transcripts in files and folders, or in - (standard input).

    A file that is already there adds nothing, and one that has grown adds only what is new.

    \b
    Formats: claude-code, codex, anthropic-messages, openai-chat, atif,
    swe-agent, mini-swe-agent, openhands, tau2, and the Avro of `export`.
    """
    journal = open_journal()
    with output.progress_bar("Importing") as progress:
        if follow:
            _check_followed(paths)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            output.echo("Following. Ctrl-C stops, and leaves open runs for next time.", err=True)
            results = Follower(journal, paths, idle, format, labels).follow()
        else:
            results = import_transcripts(
                journal, paths, format=format, labels=labels, on_progress=progress
            )
        with closing(results):
            counts, last_run = _report(results, as_json)
    if not counts.keys() - {"skipped"}:
        given = output.one_line(", ".join(paths))
        raise click.ClickException(
            f"No transcript is in {given}: `import --help` lists the formats."
        )
    if last_run and not as_json:
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        output.echo(f"{summary}. Next: agent-journal replay {last_run}", dim=True)
    if counts["failed"]:
        raise SystemExit(1)


def _check_followed(paths: tuple[str, ...]) -> None:
    for path in map(Path, paths):
        if not (path.is_dir() or path.is_file()):
            raise click.ClickException(
                f"{output.one_line(str(path))}: --follow needs a file or folder that exists."
            )


def _report(results: Iterator[Imported], as_json: bool) -> tuple[Counter[str], str | None]:
    counts = Counter[str]()
    last_run = None
    for result in results:
        counts[result.status] += 1
        problem = output.one_line(result.problem or "")
        if result.status == "failed":
            output.echo(f"Error: {problem}", err=True)
        elif result.status != "skipped":
            _print_run(result, as_json)
            if (result.format, result.status) == ("avro", "imported") and patterns():
                _warn_of_unredacted(result)
            last_run = result.run_id if last_run is None or not result.parent else last_run
        elif counts["skipped"] <= SKIPS_SHOWN_MAX:
            output.echo(f"Skipped {problem}", err=True, dim=True)
        elif counts["skipped"] == SKIPS_SHOWN_MAX + 1:
            output.echo("More files are skipped, and not named.", err=True, dim=True)
    return counts, last_run


def _warn_of_unredacted(result: Imported) -> None:
    output.echo(
        f"Run {result.run_id} is NOT redacted, as an export is copied byte for byte: "
        f"`agent-journal delete {result.run_id}` erases it.",
        err=True,
        fg="yellow",
    )


def _print_run(result: Imported, as_json: bool) -> None:
    if as_json:
        keys = ("run_id", "path", "format", "status", "parent")
        output.print_json([{key: getattr(result, key) for key in keys}], flush=True)
    else:
        print(f"{result.status:<9}  {result.run_id}  {output.one_line(result.path)}", flush=True)
