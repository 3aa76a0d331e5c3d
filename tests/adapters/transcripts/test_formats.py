"""What each format's transcripts mean."""

import json
import random
from datetime import timedelta

import pytest

from agent_journal.producer import Journal
from agent_journal.replay import RunState
from support import SHARED_DATA, needs_shared_data
from support import transcripts as samples
from support.commands import command, printed
from support.fixtures import both_back_ends
from support.transcripts import BEGAN, SAMPLES, Session, imported, save, state_of, totals

TOTALS = (
    "model_turns",
    "tool_calls",
    "tool_results",
    "tool_errors",
    "input_tokens",
    "output_tokens",
)
# The totals that come with these files include the history that they copied from another session.
WITHOUT_COPIES = {
    "rollout-2026-04-11T20-30-20": (41, 57, 57, 3, 22_498_039 - 14_039_154, 54_441 - 42_698),
    "summarization-1-answers": (1, 0, 0, None, 700, 120),
    "summarization-1-summary": (1, 0, 0, None, 500, 200),
}


def notes(state, name):
    return [note.data for note in state.notes if note.name == name]


@pytest.mark.parametrize("format", SAMPLES)
def test_a_format_is_detected_and_counted(journal, tmp_path, format):
    make, _, expected = SAMPLES[format]

    [result] = imported(journal, save(tmp_path / "no-hint", make()))

    state = journal.state(result.run_id)
    assert (result.format, totals(state), state.status) == (format, expected, "finished")
    assert state.goal.startswith("Mend the")


@needs_shared_data
@both_back_ends
def test_real_transcripts_give_their_totals_and_replay_at_every_seq(journal):
    folder = SHARED_DATA / "transcripts"
    expected = json.loads((folder / "expected.json").read_text())["files"]

    results = {each.path: each for each in imported(journal, folder) if each.run_id}

    assert len(results) == len(expected)
    for name, facts in expected.items():
        result = results[str(folder / name)]
        state = RunState(result.run_id)
        for event in journal.events(result.run_id):
            state.apply(event)
            assert all("role" in message for message in state.messages)
        corrected = [each for part, each in WITHOUT_COPIES.items() if part in name]
        [wanted] = corrected or [tuple(map(facts.get, TOTALS))]
        assert (result.format, totals(state)) == (facts["format"], wanted)
        if result.format in ("anthropic-messages", "openai-chat"):
            assert state.messages == json.loads((folder / name).read_text())


@pytest.mark.parametrize("make", [samples.anthropic_messages, samples.openai_chat])
def test_a_list_of_messages_replays_as_itself(journal, tmp_path, make):
    assert state_of(journal, save(tmp_path / "a.json", make())).messages == make()


def test_a_request_body_replays_as_itself(journal, tmp_path):
    body = {"model": "m", "system": "Be brief.", "tools": [{"name": "Bash"}]}
    body |= {"messages": samples.anthropic_messages()}

    assert state_of(journal, save(tmp_path / "a.json", body)).request == body


def test_a_reply_spread_over_lines_is_one_turn_with_the_times_of_its_lines(journal, tmp_path):
    state = state_of(journal, save(tmp_path / "a.jsonl", samples.claude_code()))

    assert [block["type"] for block in state.messages[2]["content"]] == [
        "text",
        "tool_use",
        "tool_use",
    ]
    times = [(call.attempt.intent.time - BEGAN, call.outcome.time - BEGAN) for call in state.calls]
    assert [(ran.seconds, ended.seconds) for ran, ended in times] == [(3, 4), (5, 7)]
    assert (state.started.time, state.updated_at) == (BEGAN, BEGAN + timedelta(seconds=10))
    assert state.totals.cost_usd == pytest.approx((6 * 3 + 180 * 0.3 + 14 * 3.75 + 24 * 15) / 1e6)


def test_unknown_lines_and_blocks_are_kept(journal, tmp_path):
    lines = [*samples.claude_code(), 42]

    state = state_of(journal, save(tmp_path / "a.jsonl", lines))

    assert notes(state, "import.record") == [lines[6], 42]
    assert {"type": "sparkle", "colour": "red"} in state.messages[-2]["content"]


def test_lines_that_a_resumed_session_writes_again_count_once(journal, tmp_path):
    lines = samples.claude_code()[:-1]
    once = state_of(journal, save(tmp_path / "once.jsonl", lines))

    with Journal(tmp_path / "other") as other:
        twice = state_of(other, save(tmp_path / "twice.jsonl", lines + lines))

    assert (totals(twice), twice.messages) == (totals(once), once.messages)


def test_a_part_that_comes_long_after_its_reply_began_is_no_new_turn(journal, tmp_path):
    session = Session().user("Go").reply("m1", samples.text("One"))
    for _ in range(1500):
        session.line("progress")
    session.reply("m1", samples.use("t1"), out=9).user([samples.result("t1")])

    state = state_of(journal, save(tmp_path / "a.jsonl", session.lines))

    assert (totals(state), state.calls[0].result) == ((1, 1, 1, 0, 100, 9), "fine")


def test_an_inline_side_chain_counts_but_stays_out_of_the_conversation(journal, tmp_path):
    session = Session().user("Go").reply("m1", samples.use("t1", "Task"))
    session.user("Look", isSidechain=True).reply("m2", samples.use("t2"), isSidechain=True)
    session.user([samples.result("t2")], isSidechain=True).user([samples.result("t1")])

    state = state_of(journal, save(tmp_path / "a.jsonl", session.lines))

    assert (totals(state)[:3], len(state.messages)) == ((2, 2, 2), 3)


def test_a_compaction_starts_the_conversation_anew(journal, tmp_path):
    session = Session().user("Go").reply("m1", samples.text("Long"))
    session.line("system", subtype="compact_boundary").user("So far", isCompactSummary=True)

    state = state_of(journal, save(tmp_path / "a.jsonl", session.lines))

    assert state.messages == [{"role": "user", "content": "So far"}]


def test_codex_pairs_by_call_id_and_reads_exit_codes_from_the_header_alone(journal, tmp_path):
    state = state_of(journal, save(tmp_path / "a.jsonl", samples.codex()))

    assert [(c.tool, c.args, c.status, c.attempt.intent.polls) for c in state.calls] == [
        ("write_stdin", {"chars": ""}, "ok", True),
        ("apply_patch", "*** Begin", "error", False),
    ]


def test_a_call_id_that_is_used_again_belongs_to_the_later_call(journal, tmp_path):
    messages = samples.openai_chat()
    del messages[3]

    state = state_of(journal, save(tmp_path / "a.json", messages))

    assert [call.result for call in state.calls] == [None, [samples.text("two")]]


def test_a_format_with_no_error_flag_has_unknown_errors_even_with_no_result(journal, tmp_path):
    state = state_of(journal, save(tmp_path / "a.json", samples.openai_chat()[:2]))

    assert totals(state) == (0, 0, 0, None, None, None)


def test_a_results_file_gives_a_run_for_each_simulation_with_its_score(journal, tmp_path):
    info = {"environment_info": {"domain_name": "shop"}}
    results = {"info": info, "simulations": [samples.tau2(0, 1.0), samples.tau2(1, 0.0)]}

    runs = imported(journal, save(tmp_path / "a.json", results))

    states = [journal.state(run.run_id) for run in runs]
    assert [
        (s.labels["task"], s.labels["family"], notes(s, "score"), s.outcome) for s in states
    ] == [
        ("7", "shop", [1.0], "succeeded"),
        ("7", "shop", [0.0], "failed"),
    ]


def test_each_row_of_an_evaluation_is_a_run_and_a_row_with_none_is_named(journal, tmp_path, caplog):
    rows = [
        {"instance_id": "crashed", "history": None},
        {"instance_id": "till-1", "history": samples.openhands(), "report": {"resolved": True}},
        {"task_id": 0, "reward": 0.5, "traj": samples.openai_chat()},
    ]

    runs = imported(journal, save(tmp_path / "output.jsonl", rows))

    states = [journal.state(run.run_id) for run in runs]
    assert [(s.labels["task"], notes(s, "score")) for s in states] == [
        ("till-1", [1]),
        ("0", [0.5]),
    ]
    assert "output.jsonl, line 1" in caplog.text


def test_messages_of_either_provider_get_a_warning_that_a_format_settles(journal, tmp_path, caplog):
    plain = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    path = save(tmp_path / "a.json", plain)

    [told] = imported(journal, path, format="anthropic-messages")
    assert (told.format, caplog.text) == ("anthropic-messages", "")
    [guessed] = imported(journal, path)
    assert guessed.format == "openai-chat"
    assert "a.json, line 1" in caplog.text
    assert "not a codex transcript" in imported(journal, path, format="codex")[0].problem


@pytest.mark.parametrize("format", SAMPLES)
def test_a_run_exported_as_atif_comes_back_with_its_totals(journal, tmp_path, format):
    make, name, expected = SAMPLES[format]
    state = state_of(journal, save(tmp_path / name, make()))
    command(journal, "export", state.run_id, "-o", tmp_path / "exported.json")

    back = state_of(journal, tmp_path / "exported.json")

    assert (totals(back), back.goal, back.outcome) == (expected, state.goal, state.outcome)
    assert notes(back, "score") == notes(state, "score")


def test_what_the_journal_redacts_is_not_imported(tmp_path):
    with Journal(tmp_path / "clean", redact="till") as journal:
        for make, name, _ in SAMPLES.values():
            run_id = state_of(journal, save(tmp_path / name, make())).run_id
            assert "the till" not in repr(list(journal.events(run_id)))


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.parametrize("format", SAMPLES)
def test_a_field_of_any_wrong_type_is_no_crash(journal, tmp_path, format):
    wrong = [None, True, -1, 1e308, 10**30, float("nan"), "", "\ud83d", "[" * 300 + "]" * 300]
    wrong += [[], [None, 1], [{}], {}, {"type": []}]
    chance = random.Random(format)
    for number in range(25):
        data = json.loads(json.dumps(SAMPLES[format][0]()))
        for holder, key in chance.sample(list(places(data)), 4):
            holder[key] = chance.choice(wrong)
        save(tmp_path / "bent" / f"{number}.json", data)

    results = imported(journal, tmp_path / "bent")

    refused = [each for each in results if each.status == "failed"]
    assert all("are not understood" in each.problem for each in refused)
    if refused:
        results += imported(journal, *(each.path for each in refused), format=format)
    states = [journal.state(each.run_id) for each in results if each.run_id]
    assert len(states) > 15
    assert all(printed(journal, "replay", state.run_id) for state in states)
