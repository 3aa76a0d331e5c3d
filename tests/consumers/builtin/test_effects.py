"""The ledger of effects."""

from agent_journal.consumers.query.calls import count_effects
from support.commands import printed
from support.web import finished_run, leave_in_doubt, query, ship


def ledger_of(journal):
    rows = printed(journal, "effects")
    assert sum(query(journal, count_effects).values()) == len(rows)
    return [(row["run_id"], row["status"], row["duplicate_of"]) for row in rows]


def test_it_lists_no_read_and_names_the_call_that_a_duplicate_shares(journal):
    finished_run(journal, "reads", "A1")
    for run_id in ("first", "second"):
        with journal.open_run(run_id, "Ship") as run:
            run.call("send", ship, {"order": "A1"})

    assert ledger_of(journal) == [("second", "deduplicated", "first/send"), ("first", "done", None)]


def test_a_doubt_is_settled_in_it_after_its_run_has_finished(journal):
    leave_in_doubt(journal, "r")
    journal.abort("r")
    assert ledger_of(journal) == [("r", "in_doubt", None)]

    journal.resolve("r", "charge", done=True)

    assert ledger_of(journal) == [("r", "done", None)]
