"""`replay`, `diff`, `bisect`, `fork` and `verify`, as a person runs them."""

import json
import os
import pty
import select
import sys

import pytest

from agent_journal.consumers import Consumer, consumed
from agent_journal.fleet.scripted import call, say
from agent_journal.fleet.scripted.script import is_side_request
from agent_journal.producer import Budget, Recovery, program
from agent_journal.schemas import (
    MessageAdded,
    ModelTurn,
    Note,
    QuestionAsked,
    RunFinished,
    ToolIntent,
    ToolResult,
)
from agent_journal.schemas.events import Usage
from support import wait_for
from support.debugging import hasty, plant, refund_agent, started, wrong_refund
from support.stored import damage_alarms, list_as_finished, relay_business_keys

pytestmark = pytest.mark.commands_in_process

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b\x7f\u202e"
AGENT = """
    import os
    from support import Ledger
    from support.debugging import refund_agent

    agent = refund_agent(Ledger(os.environ["LEDGER"]), system="Match the item exactly.")
"""


@pytest.fixture
def night(journal, ledger, model):
    api = model(hasty)
    wrong_refund(journal, ledger)
    return api


def call_of(name, status="ok", value="", effect="read", **fields):
    return [
        ToolIntent(call=name, tool="f", args={}, effect=effect, **fields),
        ToolResult(call=name, attempt=1, status=status, happened=True, value=value),
    ]


class AlarmAtFour(Consumer):
    def handle(self, event, ctx):
        if event.seq == 4:
            ctx.alarm("repeat", "Again.")


def test_the_wrong_refund_is_found_and_a_fix_tried_with_nothing_touched(cli, night, ledger):
    [run] = cli.json("runs", "--search", "refunded a17")
    [found] = cli.json("bisect", run["run_id"], "--text", "A17")
    assert (found["seq"], found["place"], found["in_context"]) == (6, "result", True)
    assert cli.json("replay", "night", "--to", 6, "--request") == [night.requests[1]]

    agent = f"{cli.write('fixed.py', AGENT)}:agent"
    forked = cli.spawn("fork", "night", "--at", 6, "--recorded", "--agent", agent).stdout.strip()
    state = json.loads(cli.spawn("run", agent, "--id", forked, "--json", status=3).stdout)

    assert state["calls"][-1]["args"] == {"order": "A71"}
    assert ledger.lines == ["read Ada", "refund A17"]
    shown = cli("diff", forked).stdout
    assert f"first differ at night@7 (call) and {forked}@8 (prompt)" in shown
    assert 'refund {"order": "A71"}' in shown
    assert "findings 0" in cli("verify").stdout


def test_replay_stops_at_a_seq_a_count_back_or_a_time(cli, journal, night):
    moment = list(journal.events("night"))[5].time.isoformat()

    for point in (6, -5, moment):
        [state] = cli.json("replay", "night", "--to", point)
        assert (state["seq"], state["status"], len(state["messages"])) == (6, "running", 3)
    shown = cli("replay", "night").stdout
    assert "Prompt: You handle refunds." in shown
    assert '> refund {"order": "A17"}  (call 7.0)\n    9  < ok: refunded A17' in shown


@pytest.mark.parametrize(
    ("args", "status", "says"),
    [
        (["replay", "nigth"], 1, "Did you mean night?"),
        (["replay", "night", "--to", 3], 1, "give a seq from 1 to 2"),
        (["replay", "night", "--to", "noon"], 2, "is not a point in a run"),
        (["replay", "nigth", "--step"], 1, "No such run"),
        (["events", "nigth", "--follow"], 1, "No such run"),
        (["diff", "night"], 1, "is not a fork"),
        (["bisect", "night"], 2, "Give either"),
        (["bisect", "night", "--text", "absent"], 1, "No event of run night"),
        (["bisect", "night", "--", "true"], 1, "passes at seq 2"),
        (["bisect", "night", "--", "no such program"], 1, "Cannot run"),
        (["bisect", "night", "--", "sh", "-c", "no-such-program"], 1, "could not run"),
        (["bisect", "night", "--timeout", "0.1", "--", "sleep", "100"], 1, "raise --timeout"),
        (["fork", "night", "--result", "c=shipped"], 2, "CALL=JSON"),
        (["verify", "nigth"], 1, "No such run"),
    ],
)
def test_bad_input_gets_its_cause(cli, journal, args, status, says):
    plant(journal, "night", started(), Note(name="a"))

    assert says in cli(*args, status=status).stderr.splitlines()[-1]


def test_piped_commands_step_and_jump(cli, journal):
    calls = [*call_of("a", value="needle"), *call_of("b", "error"), *call_of("c", effect="x")]
    plant(journal, "r", started(), *calls, RunFinished(outcome="succeeded"))
    with consumed(AlarmAtFour()):
        pass
    moves = {"n": 2, "": 3, "p": 2, "e": 5, "f": 6, "A": 4, "?NEEDLE": 3, "G": 8, "?": 3, "g -1": 7}
    typed = "\r\n".join([*moves, "e", "bogus", "s", "q", "n"])

    *stops, state = cli.json("replay", "r", "--step", input=typed)
    plain = cli("replay", "r", "--step", "--to", 3, input="a\ne\ne\nh\n")

    assert [stop["seq"] for stop in stops] == [1, *moves.values()]
    assert (state["seq"], len(state["calls"])) == (7, 3)
    assert "alarm repeat: Again." in plain.stdout
    assert plain.stderr == "No error after seq 5.\n"


def test_replay_shows_what_the_journal_did_about_a_loop(cli, journal, ledger, model):
    model(lambda asked: say("Notes.") if is_side_request(asked) else call("refund", order="A"))
    recovery = Recovery(drift_gate=False)
    refund_agent(ledger, budget=Budget(steps=13), recovery=recovery).run(journal, "r", "Go")

    shown = cli("replay", "r").stdout

    for part in ("alarm repeat: It called", "remedy 1: nudge", "remedy 2: reset", "a new convers"):
        assert part in shown


def test_replay_shows_a_programs_waits_and_its_result(cli, journal):
    @program
    def order(run):
        paid = run.wait_for("paid")
        run.wait_for("thanks", timeout=0)
        return paid

    order.run(journal, "r")
    assert "event paid: waiting" in cli("replay", "r").stdout
    journal.send("r", "paid", {"cents": 5})
    order.run(journal, "r")

    shown = cli("replay", "r").stdout

    for part in ('sent {"cents": 5}', ": timed out", 'Result: {"cents": 5}'):
        assert part in shown


def test_stepping_finds_a_loop_that_no_consumer_has_seen(cli, journal):
    repeats = [event for name in "abcde" for event in call_of(name, effect="observed")]
    plant(journal, "r", started(), *repeats)

    assert [stop["seq"] for stop in cli.json("replay", "r", "--step", input="a\n")] == [1, 9]


def test_keys_step_on_a_terminal(cli, journal):
    plant(journal, "r", started(), *call_of("a", value=f"needle {ESCAPES}"), *call_of("b"))
    keyboard, terminal = pty.openpty()
    size = {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    process = cli.start("replay", "r", "--step", stdin=terminal, stdout=terminal, env=size)
    screen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 65536))
        return text.encode() in screen

    wait_for(lambda: shows("r at 1 of 5"))
    os.write(keyboard, b"\x1b[C/needx\x7fle\r")
    wait_for(lambda: shows("r at 2 of 5") and shows("hit in result"))
    os.write(keyboard, b"q")
    wait_for(lambda: shows("fork r --at 3"))

    assert process.wait() == 0
    assert b"\x1b]0;" not in screen
    os.close(keyboard), os.close(terminal)


def test_escape_sequences_stay_text(cli, journal):
    message = MessageAdded(role="user", content=f"said {ESCAPES}")
    orphan = ToolResult(call=ESCAPES, attempt=1, tool=ESCAPES, status="ok", value=ESCAPES)
    plant(journal, "r", started(f"goal {ESCAPES}"), message, orphan)

    for args in (
        ["replay", "r"],
        ["replay", "r", "--step"],
        ["diff", "r@1", "@3", "--full"],
        ["bisect", "r", "--text", "said"],
        ["runs", "--search", "goal"],
        ["verify"],
    ):
        shown = cli.spawn(*args, status=None, input="n\ns\nr\nv\n").stdout
        assert "title" in shown
        assert not set(shown) & set("\x1b\x07\x9b\x7f\u202e"), args


def test_bisect_gives_a_command_the_state(cli, journal):
    plant(journal, "r", started(), *call_of("a"), *call_of("b", "error"), *call_of("c"))
    check = "import json, sys; sys.exit(json.load(sys.stdin)['totals']['tool_errors'] and 'one!')"
    passing = "import json, sys; sys.exit(json.load(sys.stdin)['seq'] == 3)"

    shown = cli("bisect", "r", "--", sys.executable, "-c", check)
    scanned = cli("bisect", "r", "--scan", "--from", 2, "--", sys.executable, "-c", passing)

    assert "First at seq 5:" in shown.stdout
    assert "command: one!" in shown.stdout
    assert "First at seq 3:" in scanned.stdout


def test_diff_compares_two_runs_or_two_points(cli, journal, ledger, night):
    wrong_refund(journal, ledger, "same")
    wrong_refund(journal, ledger, "other", orders=[{"order": "B2"}])

    [same], [other] = cli.json("diff", "night", "same"), cli.json("diff", "night", "other")
    [points] = cli.json("diff", "night@6", "@-2")

    assert (same["same"], same["left"]["parts_at"]) == (True, None)
    assert (other["same"], other["left"]["parts_at"], other["right"]["parts_at"]) == (False, 6, 6)
    assert [(s["seq"], s["kind"]) for s in points["changes"][0]["right"]] == [
        (7, "call"),
        (9, "result"),
    ]


def test_replay_marks_a_total_cost_that_lacks_a_turn(cli, journal):
    usage = Usage(input_tokens=10, output_tokens=1, raw={})
    turns = [ModelTurn(content="Hm.", usage=usage, cost_usd=cost) for cost in (2.0, None)]
    plant(journal, "r", started(), *turns)

    assert "cost $2.00+" in cli("replay", "r").stdout
    assert "cost $2.00\n" in cli("replay", "r", "--to", 2).stdout


def test_replay_shows_a_damaged_run_and_names_the_place(cli, journal):
    plant(journal, "r", started("The goal"), b"junk")

    shown = cli("replay", "r", status=1)

    assert "The goal" in shown.stdout
    assert "Could not read offset 1 (after seq 1)" in shown.stderr


def test_verify_exits_1_with_the_offending_records(cli, journal):
    def pays(run_id):
        asked = QuestionAsked(kind="effect", call="c", tool="f", args={}, business_key="k")
        plant(journal, run_id, started(), asked, *call_of("c", effect="x", business_key="k"))
        relay_business_keys(journal, run_id)

    pays("first"), pays("second")
    plant(journal, "short", started())
    plant(journal, "sound", started())
    list_as_finished(journal, "short")
    damage_alarms(journal)

    found = cli.json("verify", status=1)
    alone = cli("verify", "first", status=1).stdout

    assert [(each["run_id"], each["kind"], len(each["records"])) for each in found] == [
        ("first", "ungranted", 2),
        ("second", "ungranted", 2),
        ("short", "lost_events", 0),
        (None, "damage", 0),
        ("second", "repeated_key", 2),
    ]
    assert "The business key k was done 2 times." in alone
    assert cli.json("verify", "sound") == []
