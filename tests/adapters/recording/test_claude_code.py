"""The real Claude Code, from a clean environment and a fresh home, against the scripted API."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from agent_journal.fleet.scripted import Reply, call, say, text, turns_in, use
from agent_journal.schemas import NoSuchRun
from support import unavailable, wait_for
from support.recording import KEY, awaiting, events_of, stored


@pytest.fixture
def claude(tmp_path, address):
    """`claude(api, options, arguments)` starts `record` around it, in the test's folder."""
    sdk = importlib.util.find_spec("claude_agent_sdk")
    program = sdk and Path(sdk.origin).with_name("_bundled") / "claude"
    if not program or not program.exists():
        unavailable("claude-agent-sdk, which bundles Claude Code, is not installed")
    (tmp_path / "home").mkdir()
    started = []

    def start(api, options=(), arguments=(), prompt="Ship it", **more):
        environment = {
            "HOME": str(tmp_path / "home"),
            "PATH": os.defpath,
            "TMPDIR": str(tmp_path),
            "AGENT_JOURNAL": address,
            "ANTHROPIC_BASE_URL": api.url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        } | more
        record = [sys.executable, "-m", "agent_journal.cli", "record", "--id", "r", *options]
        command = [program, "-p", prompt, "--allowedTools", "Bash", *arguments]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        started.append(
            subprocess.Popen(
                [*record, "--", *command], cwd=tmp_path, env=environment, text=True, **pipes
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


def ended(process, status=0):
    said = process.communicate(timeout=150)[0]
    assert process.returncode == status, said
    assert "Traceback" not in said
    return said


def children_of(journal):
    try:
        return journal.state("r").children
    except NoSuchRun:
        return []


def bash(command):
    return use("Bash", command=command)


def project_settings(folder, **settings):
    (folder / ".claude").mkdir()
    (folder / ".claude" / "settings.json").write_text(json.dumps(settings))


def test_a_tool_waits_for_approval_and_a_denied_one_never_runs(claude, journal, model, tmp_path):
    calls = [bash("echo a >> free"), bash("cd . && touch one"), bash("touch two")]
    api = model(Reply(calls), say("Done."))
    project_settings(tmp_path, disableAllHooks=True)
    process = claude(api, ["--approve", "Bash(touch*)"])

    first = awaiting(journal)
    assert (first.attempts, (tmp_path / "one").exists()) == ([], False)
    journal.approve("r", first.id)
    wait_for((tmp_path / "one").exists)
    journal.deny("r", awaiting(journal).id, "not on Fridays")
    said = ended(process)

    assert f"agent-journal approve r {first.id}" in said
    assert [(tmp_path / name).exists() for name in ("free", "two")] == [True, False]
    assert [c.status for c in journal.state("r").calls] == ["ok", "ok", "denied"]
    assert "not on Fridays" in json.dumps(api.requests[-1]["messages"])


def test_a_tool_that_awaits_approval_does_not_run_if_the_recorder_dies(
    claude, journal, model, tmp_path
):
    process = claude(model(Reply([bash("touch pushed")])), ["--approve", "Bash"])
    awaiting(journal)
    [command] = psutil.Process(process.pid).children()

    process.kill()

    def has_gone_on():
        return any(b'"tool_result"' in each.read_bytes() for each in tmp_path.rglob("*.jsonl"))

    try:
        wait_for(has_gone_on)
    finally:
        command.kill()
    assert not (tmp_path / "pushed").exists()


def test_a_pause_during_a_reply_keeps_its_tool_from_running(claude, journal, model, tmp_path):
    def script(_request):
        journal.pause("r", "wait for me")
        return Reply([text("Pushing."), bash("touch pushed")])

    said = ended(claude(model(script)), status=3)

    assert "wait for me" in said
    assert not (tmp_path / "pushed").exists()
    assert [c.status for c in journal.state("r").calls] == ["skipped"]


def test_a_session_whose_hooks_have_vanished_is_refused(claude, journal, model):
    api = model(call("Bash", command="touch pushed"))

    said = ended(claude(api, ["--approve", "Bash"], CLAUDE_CODE_SAFE_MODE="1"), status=1)

    assert "nothing would wait for approval" in said
    assert (api.requests, journal.state("r").outcome) == ([], "failed")


def test_a_slash_command_and_a_sub_agent_in_the_background(claude, journal, model, tmp_path):
    def script(request):
        if "Count the files" in json.dumps(request["messages"][0]):
            return say("Three.") if turns_in(request) else Reply([bash("echo 3")])
        if not turns_in(request):
            return call("Agent", description="count", prompt="Count the files")
        return say("Done." if "Three." in json.dumps(request["messages"]) else "Waiting.")

    (tmp_path / ".claude" / "commands").mkdir(parents=True)
    (tmp_path / ".claude" / "commands" / "ship.md").write_text("Ship it.")

    ended(claude(model(script), ["--approve", "Write"], prompt="/ship"))

    state = journal.state("r")
    [child] = map(journal.state, state.children)
    assert (state.result, child.outcome, child.result) == ("Done.", "succeeded", "Three.")


def test_twin_sub_agents_are_child_runs_whose_tools_are_gated_too(claude, journal, model):
    def script(request):
        if "Count the files" in json.dumps(request["messages"][0]):
            return say("Three.") if turns_in(request) else Reply([bash("echo 3")])
        task = {"description": "count", "prompt": "Count the files", "run_in_background": False}
        return say("Done.") if turns_in(request) else Reply([use("Agent", **task) for _ in "ab"])

    process = claude(model(script), ["--approve", "Bash(echo*)"])
    wait_for(lambda: len(children_of(journal)) == 2, 120)
    for child in journal.state("r").children:
        journal.approve(child, awaiting(journal, child).id)
    ended(process)

    children = [journal.state(each) for each in journal.state("r").children]
    assert [(c.goal, c.outcome, c.calls[0].result) for c in children] == [
        ("Count the files", "succeeded", "3")
    ] * 2
    assert [c.status for c in journal.state("r").calls] == ["ok", "ok"]


def test_compaction_is_followed_even_if_the_project_names_another_url(
    claude, journal, model, tmp_path
):
    def script(request):
        if "detailed summary" in json.dumps(request["messages"][-1]):
            return say("<summary>A SUMMARY</summary>")
        if "A SUMMARY" in json.dumps(request["messages"]):
            return say("Done.")
        turn = turns_in(request)
        usage = {"input_tokens": 990_000 if turn == 2 else 9, "output_tokens": 9}
        return Reply([bash(f"echo $((1000 + {turn}))-out; echo $ANTHROPIC_API_KEY")], usage=usage)

    bypass, api = model(say("Unrecorded.")), model(script)
    project_settings(tmp_path, env={"ANTHROPIC_BASE_URL": bypass.url})

    ended(claude(api))

    state = journal.state("r")
    assert (state.result, state.children, bypass.requests) == ("Done.", [], [])
    assert [e.reason for e in events_of(journal, "ContextStarted")] == ["first", "compaction"]
    assert [m["role"] for m in state.messages[:-1]] == [
        m["role"] for m in api.requests[-1]["messages"]
    ]
    assert [stored(journal).count(b"100%d-out" % turn) for turn in range(3)] == [1, 1, 1]
    assert KEY.encode() not in stored(journal)


def test_a_spent_budget_stops_it_and_its_session_can_be_recorded_further(claude, journal, model):
    dear = Reply([bash("echo once")], usage={"input_tokens": 100_000, "output_tokens": 9})
    api = model(dear, say("Done."))

    said = ended(claude(api, ["--budget-usd", "0.1"]), status=3)
    assert "API Error: 402 agent-journal: The budget is spent" in said
    assert len(api.requests) == 1

    ended(claude(api, ["--budget-usd", "9"], ["--continue"]))
    state = journal.state("r")
    assert (state.outcome, [c.result for c in state.calls]) == ("succeeded", ["once"])
    assert stored(journal).count(b'"echo once"') == 2  # in the turn, and in its intent


def test_a_result_that_no_request_carries_is_taken_from_the_hook(claude, journal, model):
    ended(claude(model(call("Bash", command="echo last")), [], ["--max-turns", "1"]), status=1)

    [last] = journal.state("r").calls
    assert (last.status, last.result["stdout"]) == ("ok", "last")
    assert last.outcome.duration_ms > 0


@pytest.fixture
def record_no_claude(cli, tmp_path):
    """`record`, with no `claude` to start: the status is 127 if it has no other objection."""

    def record(*options, status=2, **env):
        env |= {"CLAUDE_CONFIG_DIR": str(tmp_path), "PATH": str(tmp_path / "empty")}
        return cli("record", *options, "--", "claude", status=status, env=env).stderr

    return record


@pytest.mark.commands_in_process
@pytest.mark.parametrize("cloud", ["BEDROCK", "VERTEX", "FOUNDRY"])
def test_a_cloud_that_would_bypass_the_proxy_is_refused(record_no_claude, tmp_path, cloud):
    name = f"CLAUDE_CODE_USE_{cloud}"
    record_no_claude(status=127, **{name: "0"})

    assert f"The environment sets {name}" in record_no_claude(**{name: "1"})
    project_settings(tmp_path, env={name: "true"})
    assert f"settings.json sets {name}" in record_no_claude("--upstream", "https://gateway.test")


@pytest.mark.commands_in_process
def test_a_gateway_in_the_settings_is_not_silently_replaced_by_the_provider(
    record_no_claude, tmp_path
):
    project_settings(tmp_path, env={"ANTHROPIC_BASE_URL": "https://gateway.test"})

    assert "give that URL as --upstream" in record_no_claude()
