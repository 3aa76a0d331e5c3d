"""Opening the journal for a command that writes to it. It is closed when the command ends."""

import click

from agent_journal.cli.redaction import redacting
from agent_journal.fleet.loading import journal_beside
from agent_journal.producer import Journal


def open_journal() -> Journal:
    """The journal, with the command's redaction patterns."""
    return redacting(click.get_current_context().with_resource(Journal()))


def journal_of(reference: str) -> Journal:
    """The journal, with the options that the file of the agent `reference` gives it."""
    return redacting(click.get_current_context().with_resource(journal_beside(reference)))
