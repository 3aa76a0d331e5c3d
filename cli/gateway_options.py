"""The options that `record` and `gateway` share."""

from collections.abc import Sequence

import click

from agent_journal.adapters.gateway import GatewayOptions
from agent_journal.adapters.recording.rules import Rule
from agent_journal.cli.journals import journal_of, open_journal
from agent_journal.cli.options import Duration
from agent_journal.fleet.loading import load
from agent_journal.producer import Journal
from agent_journal.producer.journal import services_of
from agent_journal.producer.steps.signed_answers import require_public_keys

upstream_option = click.option(
    "--upstream",
    metavar="URL",
    help="Where requests go. Default: $ANTHROPIC_BASE_URL or $OPENAI_BASE_URL, or the provider.",
)
policies_option = click.option(
    "--policies",
    metavar="FILE.py:NAME",
    help="A dict from a tool's name, or a glob, to its Policy. A tool with none is at_most_once.",
)
wait_option = click.option(
    "--wait",
    "wait_s",
    type=Duration(),
    help="How long a reply is held for a person before the run pauses. Default: 0.",
)


def journal_and_options(
    policies: str | None, wait_s: float | None, rules: Sequence[Rule] = ()
) -> tuple[Journal, GatewayOptions]:
    """The journal takes its settings from any `Journal` in the policies' file."""
    options = GatewayOptions(
        policies=load(policies) if policies else {}, rules=rules, wait_s=wait_s or 0.0
    )
    journal = journal_of(policies) if policies else open_journal()
    for name, policy in options.policies.items():
        require_public_keys(services_of(journal), name, policy)
    return journal, options
