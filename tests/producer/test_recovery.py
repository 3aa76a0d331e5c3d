"""Keeping an agent on course, through the real SDK against the scripted API."""

import json
import sys
import threading
from functools import partial
from itertools import count

import pytest

from agent_journal.fleet.scripted import Refusal, Reply, call, say, turns_in, use
from agent_journal.fleet.scripted.script import is_side_request
from agent_journal.producer import Agent, Budget, Goal, Recovery, ToolContext, tool
from agent_journal.schemas import ContextStarted, UsageError
from support import MODEL
from support.faults import journal_that_calls
from support.fixtures import both_back_ends
from support.stored import wait_for_late_result

pytestmark = pytest.mark.commands_in_process


@tool(effect="read")
def look(at: str) -> str:
    """Look at something."""
    if at == "trap":
        raise LookupError("a dead end")
    return f"{at} is there"


@tool
def pay(bill: str) -> str:
    """Pay a bill."""
    return f"paid {bill}"


def agent(**options):
    return Agent(MODEL, [look, pay], recovery=Recovery(**options), budget=Budget(steps=100))


def text_in(request):
    return json.dumps(request["messages"])


def stubborn(request):
    return (
        say("I keep looking at the wall.") if is_side_request(request) else call("look", at="wall")
    )


def busy(steps, notes="{}"):
    """Looks at something new for `steps` turns, through any number of conversations."""
    numbers = count()

    def script(request):
        if is_side_request(request):
            return say(notes)
        return call("look", at=f"page {n}") if (n := next(numbers)) < steps else say("Done.")

    return script


def remedies(state):
    return [note.data["remedy"] for note in state.notes if note.name == "recovery.remedy"]


def contexts(journal, run_id="r"):
    return [event for event in journal.events(run_id) if isinstance(event, ContextStarted)]


def run_dying_after(seq, agent, journal, run_id, goal="Go"):
    """Lose the run as a killed process does: nothing is written after the event `seq`."""
    with journal_that_calls(sys.exit, after_seq=seq) as dying, pytest.raises(SystemExit):
        agent.run(dying, run_id, goal)
    assert journal.state(run_id).seq == seq


def test_a_model_that_is_told_what_it_repeats_can_recover(journal, model):
    api = model(lambda r: say("Done.") if "4 times" in text_in(r) else call("look", at="wall"))

    state = agent().run(journal, "r", "Go")

    assert (state.outcome, remedies(state), state.totals.tool_calls) == ("succeeded", ["nudge"], 4)
    result, nudge = api.requests[-1]["messages"][-1]["content"]
    assert result["type"] == "tool_result"
    assert 'look {"at": "wall"} 4 times' in nudge["text"]


@both_back_ends
def test_the_ladder_ends_with_a_person_and_the_episode_has_one_alarm(journal, model, cli):
    model(stubborn)

    state = agent().run(journal, "r", "Go")
    cli("consume", "loops", "--until-idle")

    assert (state.status, state.reason) == ("paused", "stuck")
    assert remedies(state) == ["nudge", "reset", "ask"]
    [question] = state.open_questions.values()
    assert question.asked.detail["account"] == "I keep looking at the wall."
    assert [alarm.id for alarm in journal.alarms("r")] == [state.alarms[0].id] == ["repeat-15"]
    assert agent().run(journal, "r").totals == state.totals


def test_resume_gives_a_fresh_allowance_and_a_new_alarm(journal, model, cli):
    model(stubborn)
    first = agent().run(journal, "r", "Go")

    journal.resume("r")
    second = agent().run(journal, "r")
    cli("consume", "loops", "--until-idle")

    assert (second.reason, remedies(second)) == ("stuck", ["nudge", "reset", "ask"] * 2)
    assert second.totals.tool_calls == 2 * first.totals.tool_calls
    assert [alarm.kind for alarm in journal.alarms("r")] == ["repeat", "repeat"]


def test_a_repetition_can_be_ignored_for_good_while_another_is_noticed(journal, model, cli):
    model(stubborn)
    agent(ladder=["ask"]).run(journal, "r", "Go")
    model(lambda request: call("look", at="wall" if turns_in(request) < 20 else "floor"))

    cli("resume", "r", "--ignore-repetition")
    state = agent(ladder=["ask"]).run(journal, "r")

    assert (state.totals.tool_calls, remedies(state)) == (24, ["ask", "ask"])
    assert "floor" in state.detail


@pytest.mark.parametrize(("moves", "expected"), [(False, "nudge reset ask"), (True, "nudge " * 3)])
def test_a_stall_escalates_unless_the_marker_moves(journal, model, cli, moves, expected):
    @tool(name="look", effect="read")
    def marking(at: str, ctx: ToolContext) -> str:
        number = int(at.split()[1])
        ctx.progress(f"part {number // 30 if moves else 0}")
        return f"topic{number}"

    def watched(request):
        if len(api.requests) % 5 == 0:
            cli("consume", "watchdog", "--until-idle", "--stalled-steps", 22)
        return script(request)

    script = busy(89)
    api = model(watched)

    state = Agent(MODEL, [marking]).run(journal, "r", "Go")

    assert remedies(state) == expected.split()


def test_after_advice_the_ladder_starts_from_its_foot(journal, model):
    api = model(stubborn)
    agent(ladder=["nudge", "ask"]).run(journal, "r", "Go")

    journal.say("r", "Try the door.")
    state = agent(ladder=["nudge", "ask"]).run(journal, "r")

    assert remedies(state) == ["nudge", "ask", "nudge", "ask"]
    assert "Try the door." in text_in(api.requests[-1])


def test_after_a_long_calm_the_ladder_starts_from_its_foot(journal, model):
    places = ["wall"] * 4 + [f"page {n}" for n in range(25)] + ["floor"] * 4
    model(*(call("look", at=place) for place in places), say("Done."))

    assert remedies(agent().run(journal, "r", "Go")) == ["nudge", "nudge"]


def test_the_ladder_can_abort_with_what_was_completed(journal, model):
    model(call("pay", bill="B1"), call("look", at="wall"))

    state = agent(ladder=["abort"]).run(journal, "r", "Go")

    assert state.outcome == "aborted"
    assert "4 times" in state.reason
    assert state.completed == ['pay {"bill": "B1"} (call 4.0)']


def test_an_exempt_tool_alarms_neither_the_agent_nor_the_consumer(journal, model, cli):
    model(*[call("pay", bill="B1")] * 8, say("Done."))

    state = agent(exempt=[pay]).run(journal, "r", "Go")
    cli("consume", "loops", "--until-idle")

    assert (state.outcome, journal.alarms("r")) == ("succeeded", [])


@pytest.mark.parametrize(("progress", "status"), [(0, "awaiting_approval"), (1, "ok")])
def test_what_cannot_be_undone_needs_approval_while_the_run_drifts(
    journal, model, progress, status
):
    looks = [call("look", at="wall")] * 4 + [call("look", at="door")] * progress
    model(*looks, call("pay", bill="B1"), say("Done."))

    assert agent().run(journal, "r", "Go").calls[-1].status == status


def test_what_can_be_undone_passes_the_drift_gate(journal, model):
    undoable = tool(compensate=lambda: None)(pay.function)
    model(*[call("look", at="wall")] * 4, call("pay", bill="B1"), say("Done."))

    assert Agent(MODEL, [look, undoable]).run(journal, "r", "Go").outcome == "succeeded"


def test_a_handoff_has_sourced_facts_and_every_effect_and_no_failed_attempt(journal, model):
    notes = {
        "done": ["Found the door."],
        "facts": [
            {"seq": 6, "fact": "There is a door."},
            {"seq": 9, "fact": "From the failure."},
            {"seq": 999, "fact": "Invented."},
        ],
        "next": ["Go through it."],
    }
    steps = [call("look", at="door"), call("look", at="trap"), call("pay", bill="B1")]
    replies = iter([*steps, say(f"Here:\n```json\n{json.dumps(notes)}\n```"), say("Done.")])
    api = model(lambda _request: next(replies))

    agent(reset_every=3).run(journal, "r", "Get out")

    [opening] = api.requests[-1]["messages"]
    assert opening["content"].startswith("Get out")
    for part in ("There is a door. (seq 6)", 'pay {"bill": "B1"}', "Found the door.", "Go through"):
        assert part in opening["content"]
    assert not any(word in opening["content"] for word in ("trap", "failure", "Invented"))


@pytest.mark.parametrize("notes", [say("No idea."), Refusal(400, "invalid_request_error")])
def test_without_usable_notes_the_good_results_are_the_facts(journal, model, notes):
    replies = iter([call("look", at="door"), call("look", at="trap"), notes, say("Done.")])
    model(lambda _request: next(replies))

    assert agent(reset_every=2).run(journal, "r", "Go").outcome == "succeeded"
    [fact] = contexts(journal)[-1].handoff["facts"]
    assert (fact["seq"], fact["fact"].endswith("door is there")) == (6, True)


def test_a_rewound_handoff_is_written_from_before_the_trouble_but_lists_later_effects(
    journal, model
):
    places = ["door"] + ["wall"] * 4
    turns = [*(call("look", at=p) for p in places), call("pay", bill="B1")]
    replies = iter([*turns, *[call("look", at="wall")] * 4, say("{}"), say("Done.")])
    api = model(lambda _request: next(replies))

    agent(rewind=True, drift_gate=False).run(journal, "r", "Go")

    aside, fresh = map(text_in, api.requests[-2:])
    assert ("door" in aside, "wall" in aside, "B1" in aside) == (True, False, False)
    assert ("door" in fresh, "wall" in fresh, "B1" in fresh) == (True, False, True)


def test_a_context_is_reset_at_a_share_of_its_window(journal, model):
    def growing(request):
        usage = {"input_tokens": 1000 + 1000 * turns_in(request), "output_tokens": 1}
        return Reply(script(request).content, usage=usage)

    script = busy(10)
    api = model(growing)

    agent(context_window=10_000).run(journal, "r", "Go")

    assert [turns_in(request) for request in api.requests if is_side_request(request)] == [4, 4]
    assert "40% of the context window" in contexts(journal)[-1].handoff["why"]


def test_a_long_prompt_that_a_reset_cannot_shorten_causes_none(journal, model):
    script = busy(5)
    model(lambda r: Reply(script(r).content, usage={"input_tokens": 9000, "output_tokens": 1}))

    agent(context_window=10_000).run(journal, "r", "Go")

    assert len(contexts(journal)) == 1


def test_compaction_puts_a_summary_in_the_conversations_place(journal, model):
    api = model(busy(3, notes="I read three pages."))

    agent(reset_every=3, compact=True).run(journal, "r", "Go")

    assert contexts(journal)[-1].reason == "compaction"
    [opening] = api.requests[-1]["messages"]
    assert "I read three pages." in opening["content"]


def test_a_handoff_lists_the_latest_effects_of_each_tool_and_counts_the_rest(journal, model):
    bills = Reply([use("pay", bill=f"B{n}") for n in range(103)])
    replies = iter([bills, say("{}"), call("pay", bill="C"), say("{}"), say("Done.")])
    model(lambda _request: next(replies))
    recovery = Recovery(reset_every=1)
    payer = Agent(MODEL, [pay], recovery=recovery, budget=Budget(steps=2), parallel_calls=1)
    assert payer.run(journal, "r", "Pay").reason == "budget"
    journal.budget("r", Budget(steps=100))

    assert payer.run(journal, "r").outcome == "succeeded"

    counted, *listed = contexts(journal)[-1].handoff["effects"]
    assert counted == "4 earlier calls of pay"
    assert [line.split('"')[3] for line in listed] == [*(f"B{n}" for n in range(4, 103)), "C"]


def test_a_handoff_warns_of_an_effect_that_timed_out_until_it_is_known(journal, model):
    @tool(timeout=0.05)
    def wire(cents: int) -> str:
        may_end.wait()
        return "sent"

    def script(request):
        if len(api.requests) == 3:
            may_end.set()
            wait_for_late_result(journal)
        return next(replies)

    may_end = threading.Event()
    turns = [call("wire", cents=5), call("look", at="bank"), call("look", at="book")]
    replies = iter([*(each for turn in turns for each in (turn, say("{}"))), say("Done.")])
    api = model(script)

    Agent(MODEL, [look, wire], recovery=Recovery(reset_every=1)).run(journal, "r", "Wire")

    first, *_, last = (context.handoff for context in contexts(journal)[1:])
    assert (first["effects"], len(first["uncertain"])) == ([], 1)
    assert (len(last["effects"]), last["uncertain"]) == (1, [])


def test_what_a_person_said_outlives_every_reset(journal, model):
    api = model(busy(6))
    agent().queue(journal, "r", "Go")
    journal.say("r", "Mind the gap.")

    agent(reset_every=2).run(journal, "r")

    assert len(contexts(journal)) == 4
    assert all("Mind the gap." in text_in(r) and "Go" in text_in(r) for r in api.requests)


def test_a_reset_asked_for_at_any_seq_leaves_every_request_well_formed(journal, model):
    def script(request):
        if is_side_request(request):
            return say("{}")
        if (n := next(turns)) == 10:
            return say("Done.")
        thought = {"type": "thinking", "thinking": "Hm.", "signature": f"{run_id}-{n}"}
        return Reply([thought, use("look", at=f"left {n}"), use("look", at=f"right {n}")])

    api, walker = model(script), agent()
    for seq in range(1, 52):
        run_id, turns = f"r{seq}", count()
        with journal_that_calls(partial(journal.reset, run_id), after_seq=seq) as interrupted:
            state = walker.run(interrupted, run_id, "Go")

        [_, reset] = contexts(journal, run_id)
        assert (state.outcome, state.totals.tool_results) == ("succeeded", 20)
        assert journal.state(run_id, to=reset.seq - 1).messages[0]["content"] == "Go"
        assert len(journal.state(run_id, to=reset.seq + 1).messages) == 1
    assert api.refused == []


def test_a_crash_anywhere_on_the_ladder_resumes_to_the_same_end(journal, model):
    def story(run_id):
        state = journal.state(run_id)
        told = [e.source for e in journal.events(run_id) if e.type == "MessageAdded"]
        audits = [note.data for note in state.notes if note.name == "recovery.audit"]
        return remedies(state), told, audits, state.totals.model_turns, state.reason

    api = model(lambda r: say("PASS") if r["model"] == "auditor" else stubborn(r))
    climber = agent(audit="auditor", audit_every=5)
    climber.run(journal, "whole", "Go")
    ordinary = ("RunStarted", "ToolIntent", "RunReleased")
    seqs = [e.seq for e in journal.events("whole") if e.type not in ordinary and e.seq > 12]

    for seq in seqs:
        run_dying_after(seq, climber, journal, f"r{seq}")
        climber.run(journal, f"r{seq}", force=True)

        assert story(f"r{seq}") == story("whole"), seq
        assert len(journal.alarms(f"r{seq}")) == 1
    assert api.refused == []


def test_a_typed_goal_is_restated_at_each_step_by_appending(journal, model):
    goal = Goal("Get out", constraints=["Break nothing"], done_when="You are outside")
    api = model(busy(3))
    agent().queue(journal, "r", goal)

    agent().run(journal, "r")

    assert [text_in(request).count("Break nothing") for request in api.requests] == [1, 2, 3, 4]
    for earlier, later in zip(api.requests, api.requests[1:], strict=False):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
    with pytest.raises(UsageError, match="another goal"):
        agent().run(journal, "r", Goal("Stay in"))


def test_an_audit_that_fails_climbs_the_ladder(journal, model):
    api = model(busy(50))

    state = agent(audit=lambda state: "it only reads", audit_every=3).run(journal, "r", "Go")

    assert (remedies(state), state.totals.tool_calls) == (["nudge", "reset", "ask"], 9)
    assert "do not serve the goal: it only reads." in text_in(api.requests[3])


def test_a_second_model_audits_at_the_runs_expense_and_out_of_its_conversation(journal, model):
    script, verdicts = busy(5), iter(["PASS", "**FAIL**: it reads too much."])
    cheap = "claude-haiku-4-5"
    api = model(lambda r: say(next(verdicts)) if r["model"] == cheap else script(r))

    state = agent(audit=cheap, audit_every=2).run(journal, "r", "Get out")

    audit = text_in([request for request in api.requests if request["model"] == cheap][1])
    assert ("Get out" in audit, "page 1" in audit, "page 3" in audit) == (True, False, True)
    assert [alarm.kind for alarm in state.alarms] == ["off_goal"]
    assert "PASS" not in json.dumps(state.messages)
    assert state.totals.model_turns == len(api.requests)


@pytest.mark.parametrize(
    ("reply", "passed"),
    [
        ('{"reason": "It does not fail.", "verdict": "pass"}', True),
        ('```json\n{"reason": "It should PASS, but strays.", "verdict": "FAIL"}\n```', False),
        ("Fail. It strays from the goal.", False),
        ("It reads on and on.\n\nVerdict: fail", False),
        ("**Pass**", True),
        ("PASS because no test fails.", True),
        ("I cannot PASS this.", None),
        ("Passes over the files are slow.", None),
    ],
)
def test_a_verdict_is_asked_for_as_json_and_understood_in_words_too(journal, model, reply, passed):
    script = busy(1)
    api = model(lambda r: say(reply) if r["model"] == "auditor" else script(r))

    state = agent(audit="auditor", audit_every=1).run(journal, "r", "Go")

    assert api.requests[1]["output_config"]["format"]["type"] == "json_schema"
    assert [n.data["passed"] for n in state.notes if n.name == "recovery.audit"] == [passed]


def test_audits_that_keep_giving_no_verdict_raise_one_alarm(journal, model):
    def without_schemas(request):
        if "output_config" in request:
            return Refusal(400, "invalid_request_error")
        return say("Hard to say.") if request["model"] == "auditor" else script(request)

    script = busy(5)
    model(without_schemas)

    state = agent(audit="auditor", audit_every=1).run(journal, "r", "Go")

    assert ([alarm.kind for alarm in state.alarms], remedies(state)) == (["no_verdict"], [])


@pytest.mark.parametrize(
    "options",
    [{"ladder": ["reset"]}, {"ladder": ["reset"], "compact": True}, {"reset_every": 3}],
    ids=str,
)
def test_after_drift_the_new_conversation_plans_again_and_is_told_why(journal, model, options):
    api = model(busy(3, notes=json.dumps({"done": ["Read."], "next": ["Repaint the shed."]})))
    objections = iter(["it only reads"])

    agent(audit=lambda _: next(objections, None), audit_every=2, **options).run(journal, "r", "Go")

    opening = api.requests[-1]["messages"][0]["content"]
    assert all(part in opening for part in ("Go", "it only reads.", "Plan again", "Read."))
    assert "shed" not in opening


def test_an_audit_that_raises_pauses_the_run(journal, model):
    model(busy(5))

    state = agent(audit=lambda state: 1 / 0, audit_every=2).run(journal, "r", "Go")

    assert (state.reason, "ZeroDivisionError" in state.detail) == ("error", True)


@pytest.mark.parametrize(
    ("option", "calls"),
    [({"check_in_cost_usd": 0.05}, [3, 6]), ({"check_in_seconds": 1e-9}, [1, 2])],
)
def test_a_run_checks_in_each_time_that_it_has_spent_so_much(journal, model, option, calls):
    script = busy(50)
    model(lambda r: Reply(script(r).content, usage={"input_tokens": 10_000, "output_tokens": 0}))

    first = agent(**option).run(journal, "r", "Go")
    unanswered = agent(**option).run(journal, "r")
    journal.resume("r")
    second = agent(**option).run(journal, "r")

    assert {first.reason, unanswered.reason, second.reason} == {"check_in"}
    assert [state.totals.tool_calls for state in (unanswered, second)] == calls


@pytest.mark.parametrize(
    "options",
    [{"ladder": "nudge"}, {"ladder": ["shout"]}, {"reset_at_share": 40}, {"exempt": ["lok"]}],
)
def test_a_mistaken_option_is_refused(options):
    with pytest.raises(UsageError, match="Recovery"):
        agent(**options)
