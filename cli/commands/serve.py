"""Run the built-in consumers, with the web page and HTTP API."""

import os
from functools import partial

import click

from agent_journal.cli import output
from agent_journal.cli.journals import open_journal
from agent_journal.cli.options import configured, host_option, journal_option, port_option
from agent_journal.cli.redaction import redact_option
from agent_journal.cli.team import team_options
from agent_journal.consumers.builtin import built_in
from agent_journal.fleet.consumer_process import VIEWS, WATCHERS
from agent_journal.fleet.web import DEFAULT_PORT, serve
from agent_journal.fleet.web.access import TeamSettings


@click.command()
@host_option
@port_option(DEFAULT_PORT)
@click.option(
    "--token",
    envvar="AGENT_JOURNAL_TOKEN",
    show_envvar=True,
    help="The secret that every client must give.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="Another name by which this server is reached. May be repeated.",
)
@click.option(
    "--without",
    type=click.Choice([*WATCHERS, "notify"]),
    multiple=True,
    help="Leave a consumer out. May be repeated.",
)
@click.option(
    "--retain", metavar="DURATION", help="Erase runs that finished longer ago, such as 90d."
)
@click.option("--retain-label", metavar="KEY=VALUE", help="Erase only the runs with this label.")
@team_options
@redact_option
@journal_option
def command(
    host: str,
    port: int,
    token: str | None,
    allowed_hosts: tuple[str, ...],
    without: tuple[str, ...],
    retain: str | None,
    retain_label: str | None,
    team: TeamSettings,
) -> None:
    """Serve the page and the HTTP API, and run the built-in consumers, until Ctrl-C.

    A consumer takes its settings from the variables that `consume NAME --help` lists. notify runs
    only when AGENT_JOURNAL_NOTIFY_WEBHOOK is set.
    """
    is_notifying = bool(os.environ.get("AGENT_JOURNAL_NOTIFY_WEBHOOK"))
    wanted = [*VIEWS, *WATCHERS, *(["notify"] if is_notifying else [])]
    names = [name for name in wanted if name not in without]
    given = {"--retain": retain, "--retain-label": retain_label}
    flags = {
        "archiver": [f"{flag}={value}" for flag, value in given.items() if value is not None],
        "notify": [f"--page-url={team.public_url}"] if team.public_url else [],
    }
    if flags["archiver"] and "archiver" in without:
        raise click.UsageError("--retain needs the archiver: leave out `--without archiver`.")
    journal = open_journal()

    def announce(url: str) -> None:
        output.echo(f"Serving {journal.address} at {url}", bold=True)
        output.echo(f"Consumers: {', '.join(names)}. Ctrl-C stops them.", err=True)

    serve(
        journal,
        host=host,
        port=port,
        token=token,
        allowed_hosts=allowed_hosts,
        team=team,
        consumers=[partial(configured, built_in(name), flags.get(name, ())) for name in names],
        on_ready=announce,
    )
