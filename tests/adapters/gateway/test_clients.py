"""Unchanged real clients under `record --durable`, killed and started again."""

import importlib.util
import json
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from agent_journal.fleet.scripted import Reply, call, in_order, say, text, turns_in, use
from support import ROOT, unavailable, wait_for
from support.commands import printed
from support.node import CODEX_OFFLINE, codex_program, node_command

KILLED = 128 + signal.SIGKILL
DONE = say("All done.")
RULES = """
    from agent_journal.producer import Policy

    policies = {
        "lookup": Policy(effect="read"),
        "refund": Policy(approval=lambda args: args["order"] != "A1"),
        "transfer_to_*": Policy(effect="local"),
    }
"""


def thinking(number):
    return {"type": "thinking", "thinking": "Hm.", "signature": f"signed-{number}"}


def step(number, tool, **args):
    return Reply([thinking(number), text("Next. "), use(tool, **args)])


@pytest.fixture
def record(cli, journal, model, tmp_path):
    """`record(*command)` gives the arguments that run it as the run `r`, in a fresh home."""
    (tmp_path / "home").mkdir()
    cli.write("rules.py", RULES)
    options = ["record", "--durable", "--policies", "rules.py:policies", "--id", "r"]
    home = [
        "env",
        f"HOME={tmp_path / 'home'}",
        f"TMPDIR={tmp_path}",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
    ]
    yield lambda *command: [*options, "--", *home, *command]
    assert printed(journal, "verify") == []


@pytest.fixture
def claude():
    sdk = importlib.util.find_spec("claude_agent_sdk")
    program = sdk and Path(sdk.origin).with_name("_bundled") / "claude"
    if not program or not program.exists():
        unavailable("claude-agent-sdk, which bundles Claude Code, is not installed")
    return [program, "-p", "Ship it", "--allowedTools", "Bash"]


def kill_tree(process, spare_recorder=False):
    """SIGKILL for a recorder that this test started, and for everything below it."""
    recorder = psutil.Process(process.pid)
    for each in [*([] if spare_recorder else [recorder]), *recorder.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    return process.wait(60)


@pytest.mark.parametrize(
    ("format", "mode"), [("messages", "stream"), ("chat", "generate"), ("responses", "stream")]
)
def test_the_vercel_ai_sdk(cli, record, journal, model, ledger, format, mode):
    steps = [("refund", "A1"), ("lookup", "A1"), ("refund", "B2"), ("email", "A1")]
    api = model(*(step(n, tool, order=order) for n, (tool, order) in enumerate(steps)), DONE)
    command = record(*node_command("vercel_agent.js", "ai"), format, mode)

    killed = cli(*command, env={"DIE_IN": "lookup"}, status=KILLED)
    assert ("killed by signal 9" in killed.stderr, journal.state("r").status) == (True, "queued")
    # `streamText` exits with 0 after an error.
    assert "awaits approval" in cli(*command, status=3).stderr
    journal.deny("r", journal.state("r").calls[-1].id, "not that one")

    assert cli(*command).stdout.endswith("All done.")
    assert ledger.lines == ["refund A1", "lookup A1", "lookup A1", "email A1"]
    assert (len(api.requests), api.refused, journal.state("r").outcome) == (5, [], "succeeded")


def test_the_openai_agents_sdk_with_a_handoff(cli, record, journal, model, ledger):
    api = model(
        call("transfer_to_billing"),
        step(1, "refund", order="A1"),
        step(2, "lookup", order="A1"),
        DONE,
    )
    command = record(sys.executable, "-P", ROOT / "tests" / "support" / "openai_agent.py")
    cli(*command, env={"DIE_IN": "lookup"}, status=KILLED)

    assert cli(*command).stdout == "billing: All done.\n"
    assert (ledger.lines, len(api.requests)) == (["refund A1", "lookup A1", "lookup A1"], 4)
    assert "finished already" in cli(*record("touch", "again")).stderr
    assert not (cli.folder / "again").exists()


def test_codex(cli, record, journal, model, ledger):
    def shell(number, command):
        return step(number, "exec_command", cmd=f"echo {command}")

    api = model(
        shell(1, "one >> $LEDGER"),
        shell(2, "two >> $LEDGER; sleep 60"),
        shell(3, "three >> $LEDGER"),
        DONE,
    )
    options = ["--skip-git-repo-check", "-m", "gpt-5.5", "-s", "danger-full-access", *CODEX_OFFLINE]
    command = record(codex_program(), "exec", *options, "Ship it")
    first = cli.start(*command)
    wait_for(lambda: "two" in ledger.lines, 120)
    kill_tree(first)

    assert "may or may not have happened" in cli(*command, status=3).stderr
    journal.resolve("r", journal.state("r").doubts[0].id, done=True)

    assert cli(*command).stdout == "All done.\n"
    assert (ledger.lines, len(api.requests), api.refused) == (["one", "two", "three"], 4, [])


@pytest.mark.commands_in_process
def test_codex_is_refused_with_a_provider_that_is_not_the_proxy(cli, tmp_path):
    def refusal(*words):
        env = {"CODEX_HOME": str(tmp_path), "PATH": str(tmp_path / "empty")}  # no Codex can start
        return cli("record", "--durable", "--", "codex", *words, status=2, env=env).stderr

    assert "would bypass the proxy" in refusal("exec", "-c", "model_provider=mine")
    (tmp_path / "config.toml").write_text('model_provider = "mine"')
    assert "names another model provider" in refusal()


def bash(number, word, then=""):
    return step(number, "Bash", command=f"echo {word} >> $LEDGER{then}")


@pytest.mark.parametrize("in_background", [False, True])
def test_claude_code_with_a_sub_agent(cli, record, journal, model, ledger, claude, in_background):
    child = in_order(
        bash(1, "two"), bash(2, "three", "; sleep 60"), bash(3, "four"), say("Counted.")
    )
    delegate = step(
        5, "Agent", description="count", prompt="Count the files", run_in_background=in_background
    )

    def script(request):
        if "Count the files" in json.dumps(request["messages"][0]):
            return child(request)
        if "Counted." in json.dumps(request["messages"]):
            return DONE
        return in_order(bash(4, "one"), delegate, say("Waiting."))(request)

    api = model(script)
    first = cli.start(*record(*claude))
    wait_for(
        lambda: (
            "three" in ledger.lines and journal.state("r").totals.model_turns == 2 + in_background
        ),
        120,
    )
    kill_tree(first, spare_recorder=in_background)
    [child_id] = journal.state("r").children
    journal.resolve(child_id, journal.state(child_id).calls[-1].id, done=True)

    assert cli(*record(*claude)).stdout.endswith("All done.\n")
    assert ledger.lines == ["one", "two", "three", "four"]
    assert (len(api.requests), api.refused) == (7 + in_background, [])
    assert (journal.state("r").children, journal.state(child_id).result) == ([child_id], "Counted.")


def test_claude_code_leaves_only_the_running_call_of_a_turn_in_doubt(
    cli, record, journal, model, ledger, claude
):
    commands = ("echo one >> $LEDGER; echo $((1200 + 34))", "echo two >> $LEDGER; sleep 60")
    api = model(Reply([use("Bash", command=each) for each in commands]), DONE)
    first = cli.start(*record(*claude))
    wait_for(lambda: "two" in ledger.lines, 120)
    kill_tree(first)

    journal.resolve("r", journal.state("r").calls[1].id, done=True)

    assert cli(*record(*claude)).stdout == "All done.\n"
    assert ledger.lines == ["one", "two"]
    assert "1234" in str(journal.state("r").calls[0].result)
    assert (len(api.requests), api.refused) == (2, [])


def test_claude_code_that_continues_its_own_session_and_compacts_it(
    cli, record, journal, model, ledger, claude
):
    full = Reply(bash(3, "three").content, usage={"input_tokens": 990_000, "output_tokens": 9})

    def script(request):
        if "detailed summary" in json.dumps(request["messages"][-1]):
            return say("<summary>Three steps are done.</summary>")
        if "Three steps are done" in json.dumps(request["messages"]):
            return (
                DONE
                if "echo four" in json.dumps(request["messages"])
                else call("Bash", command="echo four >> $LEDGER; sleep 60")
            )
        return [bash(1, "one"), bash(2, "two", "; sleep 60"), full][turns_in(request)]

    api = model(script)
    for word, arguments in [("two", []), ("four", ["--continue"])]:
        process = cli.start(*record(*claude, *arguments))
        wait_for(lambda: word in ledger.lines or process.poll() is not None, 120)  # noqa: B023
        assert process.poll() is None, process.communicate()
        kill_tree(process)
        journal.resolve(
            "r", journal.state("r").calls[-1].id, done=True, result=f"{word} is written"
        )

    assert cli(*record(*claude)).stdout == "All done.\n"
    assert ledger.lines == ["one", "two", "three", "four"]
    assert "two is written" in json.dumps(api.requests[2])
    assert "echo one" not in json.dumps(api.requests[-1])
    # The turn that the compaction keeps has thinking which is no longer valid.
    assert len(api.requests) - len(api.refused) == 6


def test_a_command_that_fails_leaves_its_run_open_and_an_abort_ends_it(cli, record, journal, model):
    model(DONE)
    assert "exited with status 7" in cli(*record("sh", "-c", "exit 7"), status=7).stderr
    assert "is durable" in cli.fails("record", "--id", "r", "--", "env", "true")
    assert "need --durable" in cli("record", "--wait", "5", "--", "true", status=2).stderr
    journal.abort("r")

    assert "finished already" in cli(*record("true"), status=1).stderr


ASKS_ONCE = """
    import json, os, urllib.request

    body = {"model": "gpt-5", "messages": [{"role": "user", "content": "Hi"}]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    print(urllib.request.urlopen(url, json.dumps(body).encode()).read().decode())
"""


def test_a_reply_that_comes_after_its_program_was_killed_is_not_paid_for_again(cli, record, model):
    may_answer = threading.Event()
    api = model(lambda _request: may_answer.wait(60) and DONE)
    cli.write("agent.py", ASKS_ONCE)
    command = record(sys.executable, "agent.py")
    first = cli.start(*command)
    wait_for(lambda: api.requests, 60)

    psutil.Process(first.pid).children()[0].kill()
    assert any("Waiting up to" in line for line in first.stderr)
    may_answer.set()

    assert first.wait(60) == KILLED
    assert ("All done." in cli(*command).stdout, len(api.requests)) == (True, 1)


def test_force_takes_a_run_from_a_recorder_that_is_alive(cli, record, journal, model):
    model(DONE)
    cli.write("agent.py", ASKS_ONCE)
    name, *command = record(sys.executable, "agent.py")
    first = cli.start(*record("sleep", "60"))
    assert "Recording" in first.stderr.readline()

    assert "--force" in cli.fails(name, *command)
    cli(name, "--force", *command)

    kill_tree(first)
    assert journal.state("r").outcome == "succeeded"
