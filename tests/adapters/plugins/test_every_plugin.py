"""What all three plug-ins do, beyond the promises that tests/front_ends holds them to."""

import asyncio
import json
from contextlib import closing

import pytest
from front_ends.drivers import PLUGINS, openai_agent, pydantic_ai_agent
from front_ends.shop import GOAL, TOOLS, refund

from agent_journal.adapters.openai_agents import JournalRunner
from agent_journal.fleet.scripted import Refusal, Reply, call, say, turns_in, use
from agent_journal.producer import (
    Agent,
    Budget,
    Journal,
    NotDone,
    Paused,
    Policy,
    ToolFailed,
    branch,
    current_call,
    program,
    tool,
)
from agent_journal.schemas import UsageError
from support import MODEL
from support.messages import text_in
from support.programs import assert_verifies, work_until_idle
from support.web import serving

REFUND = call("refund", order="A1", cents=500)
EMAIL = call("email", text="Done")
END = say("Refunded.")
REFUNDED = "refund A1 500"
APPROVED = {"refund": Policy(approval=True)}

pytestmark = pytest.mark.usefixtures("ledger")


@pytest.fixture(params=PLUGINS)
def ask(request):
    return PLUGINS[request.param]


@pytest.fixture
def in_run(journal):
    """Await `work()` in the run "r"."""

    def run_it(work, **options):
        async def main():
            async with journal.open_run("r", **options):
                return await work()

        try:
            return asyncio.run(main())
        finally:
            assert_verifies(journal)

    return run_it


@pytest.fixture
def drive(ask, in_run):
    def drive_it(policies=None, tools=TOOLS, **options):
        return in_run(lambda: ask(GOAL, tools, policies), **options)

    return drive_it


def pause_of(drive, *args, **options):
    with pytest.raises(Paused) as raised:
        drive(*args, **options)
    return raised.value


def history(request):
    return json.dumps(request.get("messages") or request["input"])


def by_goal(**scripts):
    """A script for several agents, which are told apart by a word of their goal."""

    def script(request):
        opening = json.dumps((request.get("messages") or request["input"])[0])
        [replies] = [replies for word, replies in scripts.items() if word in opening]
        return replies[turns_in(request)]

    return script


def test_outside_a_run_a_plugin_does_nothing(ask, model, journal, ledger):
    model(REFUND, END)

    assert asyncio.run(ask(GOAL, TOOLS, APPROVED)) == "Refunded."

    assert (ledger.lines, journal.run_ids()) == ([REFUNDED], [])


def test_a_resumed_run_sends_the_model_what_an_unbroken_one_does(ask, drive, model):
    def total(order: str) -> dict:
        """Add up an order."""
        return {"order": order, "cents": 500, "paid": True, "note": "café"}

    api = model(call("total", order="A1"), REFUND, END)
    asyncio.run(ask(GOAL, [total, refund], {}))
    unbroken = api.requests[-1]
    api.script = lambda request, script=api.script: (
        Refusal(400, "invalid_request_error") if turns_in(request) == 2 else script(request)
    )
    with pytest.raises(Exception, match="400"):
        drive(tools=[total, refund])
    before_resume = api.requests[-1]
    api.script = lambda _request: END

    drive(tools=[total, refund])

    assert api.requests[-1] == before_resume
    assert len(history(before_resume)) == len(history(unbroken))  # only the replies' ids differ


def test_tokens_and_cost_are_true_and_a_budget_stops_the_agent(drive, model, journal):
    usage = {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 50}
    api = model(lambda request: Reply([use("email", text=str(turns_in(request)))], usage=usage))

    assert pause_of(drive, budget=Budget(tokens=2000)).reason == "budget"

    state = journal.state("r")
    is_claude = state.last_exchange.turn.model == MODEL
    prices = (2, 0.1, 10) if is_claude else (1.25, 0.125, 10)
    assert (len(api.requests), state.totals.input_tokens) == (2, 2000)
    assert state.totals.output_tokens == 100
    assert state.totals.cost_usd == pytest.approx(
        2 * (600 * prices[0] + 400 * prices[1] + 50 * prices[2]) / 1e6
    )


def test_replay_shows_the_request_and_who_spoke(drive, model, journal, cli):
    model(REFUND, END)
    drive()

    request = journal.state("r").request
    messages = request.get("messages") or request["input"]
    assert [each["name"] for each in request["tools"]] == ["look_up", "refund", "email"]
    assert (text_in(messages[0]), text_in(messages[-1]), len(messages)) == (GOAL, "Refunded.", 4)
    shown = cli("replay", "r").stdout
    assert "assistant (support)\n       Refunded." in shown
    assert '> refund {"order": "A1", "cents": 500}' in shown
    assert "< ok: refunded 500" in shown


def test_the_page_shows_the_request_and_who_spoke(drive, model, journal):
    model(REFUND, END)
    drive()

    with serving(journal) as site:
        moment = site.get("/page/runs/r/moment?panel=request")

    turns = [entry for entry in moment["entries"] if entry["kind"] == "turn"]
    assert [turn["title"].partition(" · ")[0] for turn in turns] == ["support", "support"]
    assert (turns[0]["calls"][0]["status"], turns[1]["text"]["text"]) == ("ok", "Refunded.")
    assert len(moment["request"]["messages"]) == 4


def test_what_an_operator_says_reaches_the_model_and_keeps_its_place(drive, model, journal):
    api = model(REFUND, EMAIL, END)
    policies = APPROVED | {"email": Policy(approval=True)}
    journal.approve("r", pause_of(drive, policies).call)
    journal.say("r", "Be brief.")
    journal.approve("r", pause_of(drive, policies).call)

    drive(policies)

    second, third = map(history, api.requests[1:])
    assert second.index("refunded 500") < second.index("Be brief.")
    assert third.index("refunded 500") < third.index("Be brief.") < third.index('"sent"')
    assert (
        json.dumps(journal.state("r").messages).count("Be brief.") == third.count("Be brief.") == 1
    )


def test_a_message_during_the_last_turn_reaches_the_next_agent(ask, in_run, model, journal):
    def script(request):
        journal.say("r", "Be brief.", id="once")
        return END

    async def both():
        return [await ask(goal, TOOLS, {}) for goal in ("First", "Second")]

    api = model(script)
    in_run(both)

    assert ["Be brief." in history(request) for request in api.requests] == [False, True]
    assert list(map(text_in, journal.state("r").messages)) == ["Second", "Be brief.", "Refunded."]


def test_redacted_text_is_in_no_event_and_no_result_that_the_model_gets(ask, model, address):
    def card(order: str) -> dict:
        """Find the card that paid."""
        return {"number": "4111-1111"}

    api = model(call("card", order="A1"), END)

    with Journal(address, redact=r"\d{4}-\d{4}") as journal:
        with journal.open_run("r"):
            asyncio.run(ask("Is it 5500-0000?", [card], {}))
        recorded = "".join(map(repr, journal.events("r")))

    assert "4111-1111" not in recorded + history(api.requests[-1])
    assert "5500-0000" not in recorded
    assert "5500-0000" in history(api.requests[-1])  # the program's own prompt is sent as it is


def test_a_fork_continues_with_another_result(ask, drive, model, journal, ledger):
    api = model(REFUND, END)
    drive()
    [refunded] = journal.state("r").calls
    journal.fork("r", refunded.outcome.seq, id="f", results={refunded.id: "declined"})
    journal.resume("f")

    with journal.open_run("f"):
        asyncio.run(ask(GOAL, TOOLS, {}))

    assert (len(api.requests), ledger.lines) == (3, [REFUNDED])
    assert "declined" in history(api.requests[-1])


def test_a_loop_gets_a_nudge_and_then_a_pause(drive, model, journal):
    def script(request):
        return END if "Give up." in history(request) else call("look_up", order="A1")

    api = model(script)

    assert pause_of(drive).reason == "stuck"
    assert history(api.requests[-1]).count("More of the same will not help") == 1
    asked = len(api.requests)
    assert (pause_of(drive).reason, len(api.requests)) == ("stuck", asked)

    journal.say("r", "Give up.")
    assert drive() == "Refunded."


def test_an_abort_undoes_what_the_agent_did(drive, model, journal, ledger):
    model(REFUND, EMAIL, END)

    @tool
    def take_back(order: str, result: str) -> None:
        ledger.add(f"undo {order}: {result}")

    policies = {"refund": Policy(compensate=take_back), "email": Policy(approval=True)}
    pause_of(drive, policies)

    journal.abort("r", undo=True)
    pause_of(drive, policies)

    assert journal.state("r").outcome == "aborted"
    assert ledger.lines == [REFUNDED, "undo A1: refunded 500"]


def test_a_tools_error_is_recorded_as_one_and_is_not_run_again(drive, model, journal, ledger):
    def refund(order: str, cents: int) -> str:
        """Refund an order."""
        ledger.add("tried")
        raise ConnectionError("the bank is down")

    model(REFUND, END)

    endings = []
    for _ in range(2):
        try:
            endings.append(drive(tools=[refund]))
        except ToolFailed as failure:  # where the framework does not show errors to the model
            endings.append(str(failure))

    [failed] = journal.state("r").calls
    assert (failed.status, failed.result) == ("error", "ConnectionError: the bank is down")
    assert (ledger.lines, endings[0]) == (["tried"], endings[1])


def test_bad_arguments_are_told_to_the_model_and_take_no_key(drive, model, journal, ledger):
    model(call("refund", order="A1", cents="many"), REFUND, END)

    drive({"refund": Policy(business_key=lambda args: args["order"])})

    assert [each.status for each in journal.state("r").calls] == ["error", "ok"]
    assert ledger.lines == [REFUNDED]


def test_a_retry_has_the_same_idempotency_key(drive, model, journal):
    keys = []

    def refund(order: str, cents: int) -> str:
        """Refund an order."""
        keys.append(current_call().idempotency_key)
        if len(keys) == 1:
            raise NotDone("the bank is busy")
        return "refunded"

    model(REFUND, END)

    drive({"refund": Policy(retries=1)}, [refund])

    assert keys == [journal.state("r").calls[0].attempt.intent.idempotency_key] * 2
    assert current_call() is None


def test_a_corrected_call_runs_as_corrected_and_the_model_is_told(
    drive, model, journal, ledger, cli
):
    api = model(REFUND, END)
    asked = pause_of(drive, APPROVED).call
    journal.approve("r", asked, args={"order": "A1", "cents": "lots"})
    assert (pause_of(drive, APPROVED).reason, ledger.lines) == ("approval", [])

    journal.approve("r", asked, args={"order": "A1", "cents": 300})
    drive(APPROVED)

    assert ledger.lines == ["refund A1 300"]
    assert "with changed arguments" in history(api.requests[-1])
    assert 'from {"order": "A1", "cents": 500}' in cli("replay", "r").stdout


def test_a_local_tool_runs_again_to_restore_the_programs_memory(drive, model, journal):
    memory = []

    def select(order: str) -> str:
        """Choose the order to work on."""
        memory.append(order)
        return "selected"

    model(call("select", order="A1"), REFUND, END)
    policies = APPROVED | {"select": Policy(effect="local")}
    journal.approve("r", pause_of(drive, policies, [select, refund]).call)
    memory.clear()

    drive(policies, [select, refund])

    assert memory == ["A1"]


def test_a_sub_agents_approval_pauses_the_run_even_if_its_tool_hides_it(
    ask, drive, model, journal, ledger
):
    async def delegate(task: str) -> str:
        """Have the clerk do something."""
        try:
            return await ask(task, TOOLS, APPROVED)
        except Exception as error:
            return f"failed: {error}"

    api = model(
        by_goal(Refund=[call("delegate", task="Clerk!"), END], Clerk=[EMAIL, REFUND, say("Paid.")])
    )
    policies = {"delegate": Policy(effect="idempotent")}
    journal.approve("r", pause_of(drive, policies, [delegate]).call)

    assert drive(policies, [delegate]) == "Refunded."

    state = journal.state("r")
    assert (ledger.lines, len(api.requests)) == (["email Done", REFUNDED], 5)
    assert (state.calls[0].result, state.totals.model_turns) == ("Paid.", 5)
    assert len(state.messages) == 4


def test_agents_in_turn_and_inside_a_step_keep_their_own_turns(ask, model, journal, ledger):
    api = model(by_goal(First=[EMAIL, say("One.")], Second=[say("Two.")], Third=[REFUND, END]))

    async def first():
        return await ask("First", TOOLS, {})

    async def main():
        async with journal.open_run("r") as run:
            replies = [await run.call("first", tool(first, effect="idempotent"))]
            return replies + [await ask(goal, TOOLS, APPROVED) for goal in ("Second", "Third")]

    journal.approve("r", pause_of(lambda: asyncio.run(main())).call)

    assert asyncio.run(main()) == ["One.", "Two.", "Refunded."]
    assert (ledger.lines, len(api.requests)) == (["email Done", REFUNDED], 5)
    assert text_in(journal.state("r").messages[0]) == "Third"


def test_a_resume_follows_the_programs_own_retry(ask, in_run, model, journal, ledger):
    failures, errors = [Refusal(400, "invalid_request_error")], []
    model(lambda sent: failures.pop() if failures else [EMAIL, REFUND, END][turns_in(sent)])

    async def retrying():
        try:
            return await ask(GOAL, TOOLS, APPROVED)
        except Exception as error:
            if isinstance(error, Paused):
                raise
            classes = {each.__name__ for each in type(error).__mro__}
            errors.append((classes, error.status_code, str(error)))
            return await ask(GOAL, TOOLS, APPROVED)

    journal.approve("r", pause_of(in_run, retrying).call)

    assert (in_run(retrying), ledger.lines) == ("Refunded.", ["email Done", REFUNDED])
    assert errors == [errors[0]] * 2


def test_agents_at_the_same_time_are_refused_without_names(ask, in_run, model, ledger):
    model(REFUND, END)

    with pytest.raises(UsageError, match="branch"):
        in_run(lambda: asyncio.gather(ask("East", TOOLS, {}), ask("West", TOOLS, {})))

    assert ledger.lines == []


def test_named_branches_resume_in_any_order(ask, in_run, model, journal):
    api = model(by_goal(East=[say("Sunrise.")], West=[say("Sunset.")]))

    async def side(name):
        with branch(name):
            return await ask(name, TOOLS, {})

    assert in_run(lambda: asyncio.gather(side("East"), side("West"))) == ["Sunrise.", "Sunset."]
    assert in_run(lambda: asyncio.gather(side("West"), side("East"))) == ["Sunset.", "Sunrise."]
    assert len(api.requests) == 2


def test_a_worker_resumes_a_program_whose_prompt_has_changed(ask, model, journal, ledger):
    model(REFUND, EMAIL, END)
    prompts = iter([GOAL, f"Today is Friday. {GOAL}"])

    @program(name="support")
    async def support(run) -> str:
        return await ask(next(prompts), TOOLS, {"email": Policy(approval=True)})

    [question] = support.run(journal, "r").open_questions.values()
    journal.approve("r", question.asked.call)
    work_until_idle(journal, [support])

    state = journal.state("r")
    assert (state.outcome, state.result) == ("succeeded", "Refunded.")
    assert ledger.lines == [REFUNDED, "email Done"]
    assert (text_in(state.messages[0]), len(state.messages)) == (f"Today is Friday. {GOAL}", 6)


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"])
def test_a_workers_sync_programs_can_share_one_async_client(framework, model, journal):
    model(EMAIL, END)
    run_sync, loops = JournalRunner().run_sync, set()

    async def note_loop(_request):
        loops.add(asyncio.get_running_loop())

    agent = pydantic_ai_agent(TOOLS, {}) if framework == "pydantic_ai" else openai_agent(TOOLS)
    client = agent.model.client if framework == "pydantic_ai" else agent.model._client
    client._client.event_hooks["request"].append(note_loop)

    @program
    def desk(run):
        with closing(asyncio.new_event_loop()) as loop:
            asyncio.set_event_loop(loop)
            agent.run_sync(GOAL) if framework == "pydantic_ai" else run_sync(agent, GOAL)

    for run_id in "ab":
        desk.queue(journal, run_id)
    work_until_idle(journal, desk)

    assert ([journal.state(each).outcome for each in "ab"], len(loops)) == (["succeeded"] * 2, 1)


def test_a_plugin_in_a_tool_of_another_run_leaves_this_run_alone(ask, model, journal):
    async def delegate() -> str:
        """Ask the clerk."""
        return await ask("Clerk!", TOOLS, {})

    model(by_goal(Refund=[call("delegate"), END], Clerk=[say("Paid.")]))

    with journal.open_run("r"):
        assert Agent(MODEL, [delegate]).run(journal, "other", GOAL).calls[0].result == "Paid."

    assert journal.state("r").totals.model_turns == 0


def test_policies_must_be_policies(ask, model):
    model(END)
    with pytest.raises(UsageError, match="Give policies as"):
        asyncio.run(ask(GOAL, TOOLS, {"refund": "read"}))
