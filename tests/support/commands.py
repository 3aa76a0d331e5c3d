"""Asking any journal a question, or raising an alarm in it, the way a user would."""

import json
from uuid import uuid4

import pytest

from agent_journal.consumers import Consumer, consumed

from .released import invoke


def command(journal, *words):
    """What a command prints about this journal. It runs in this process, and must succeed."""
    ran = invoke(*map(str, words), "--journal", journal.address)
    assert ran.exit_code == 0, ran.output
    return ran.stdout


def printed(journal, *words):
    """The rows that it prints with `--json`, through a strict parser."""
    lines = command(journal, *words, "--json").splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def raise_alarm(journal, run_id, kind, seq, summary):
    """Run a new consumer that raises this one alarm."""

    class Alarming(Consumer):
        name = f"alarming-{uuid4().hex[:8]}"

        def handle(self, event, ctx):
            ctx.ignored = event.run_id != run_id
            if (event.run_id, event.seq) == (run_id, seq):
                ctx.alarm(kind, summary)

    with consumed(Alarming(), journal.address):
        pass
