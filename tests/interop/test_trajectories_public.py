"""Other people's files. What is expected of each is worked out here, without the readers."""

import json

import pytest

import runback
from tests.support.tau import DATA

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="no trajectories in ../shared/data")


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    journal = runback.Journal(tmp_path_factory.mktemp("store"))
    folders = [
        folder for kind in ("tau", "atif", "codex", "claude") for folder in DATA.glob(f"{kind}-*")
    ]
    report = journal.import_(folders)
    runs = {each.file: each.id for each in report.found}

    def described(file):
        run = journal.describe(runs[str(file)])
        kinds = ("model", "tool", "human")
        return run, *([step for step in run["steps"] if step["kind"] == kind] for kind in kinds)

    return report, described


def tokens(run):
    return run["usage"]["input_tokens"], run["usage"]["output_tokens"]


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_only_what_is_no_trace_is_left_out(imported):
    report, _ = imported
    assert report.refused == ()
    for each in report.skipped:
        assert each.file.endswith(("LICENSE", ".md")) or any(
            folder in each.file for folder in ("/labels/", "/tau-retail-env/")
        )


def test_tau_bench(imported):
    files = [*DATA.glob("tau-airline/*.json"), *DATA.glob("tau-retail-agentrx/runs/*.json")]
    assert files
    for file in files:
        record, (run, models, tools, people) = json.loads(file.read_text()), imported[1](file)
        turns = record["traj"]
        answers = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
        calls = [call["function"] for turn in turns for call in turn.get("tool_calls") or ()]
        results = [turn["content"] for turn in turns if turn["role"] == "tool"]
        later = [turn["content"] for turn in turns[answers[0] :] if turn["role"] == "user"]

        assert [step["reply"]["text"] for step in models] == [
            turns[at]["content"] or "" for at in answers
        ]
        for step, at in zip(models, answers, strict=True):
            sent = step["input"]["body"]["messages"]
            assert [(m["role"], m["content"], m.get("tool_calls")) for m in sent] == [
                (m["role"], m["content"], m.get("tool_calls")) for m in turns[:at]
            ]
        assert [(step["name"], step["input"], step["output"]) for step in tools] == [
            (call["name"], json.loads(call["arguments"]), result)
            for call, result in zip(calls, results, strict=True)
        ]
        assert [step["output"] for step in people] == later
        assert (tokens(run), run["tags"]["task"]) == ((None, None), str(record["task_id"]))
        assert float(run["tags"]["reward"]) == record["reward"]


def test_atif(imported):
    files = list(DATA.glob("atif-*/*.json"))
    assert files
    for file in files:
        given, (run, models, tools, _) = json.loads(file.read_text())["steps"], imported[1](file)
        own = [step for step in given if step["source"] == "agent"]
        own = [s for s in own if not s.get("is_copied_context") and s.get("llm_call_count") != 0]
        expected = [
            (call["function_name"], call["arguments"], results[0]["content"] if results else None)
            for step in own
            for results in [step.get("observation", {}).get("results")]
            for call in step.get("tool_calls", ())
        ]
        counts = [step["metrics"] for step in given if "metrics" in step]

        assert [step["reply"]["text"] for step in models] == [step["message"] for step in own]
        assert [(step["name"], step["input"], step["output"]) for step in tools] == expected
        assert tokens(run) == tuple(
            sum(each[side] for each in counts) for side in ("prompt_tokens", "completion_tokens")
        )
        last_prompt = [message["content"] for message in models[-1]["input"]["body"]["messages"]]
        for step in own[:-1]:
            for result in step.get("observation", {}).get("results", ()):
                assert result["content"] in last_prompt


def test_codex_rollouts(imported):
    files = list(DATA.glob("codex-rollouts/*.jsonl"))
    assert files
    for file in files:
        events, (run, models, tools, _) = lines_of(file), imported[1](file)

        def of(kind, events=events):
            return [event["payload"] for event in events if event["payload"].get("type") == kind]

        counts = [event["info"] for event in of("token_count") if event["info"]]
        outputs = {event["call_id"]: event["output"] for event in of("function_call_output")}
        total = counts[-1]["total_token_usage"]

        assert tokens(run) == (total["input_tokens"], total["output_tokens"])
        assert len(models) == len({each["total_token_usage"]["total_tokens"] for each in counts})
        assert [text for step in models if (text := step["reply"]["text"])] == [
            event["message"] for event in of("agent_message")
        ]
        assert [(s["name"], s["input"], s["output"]) for s in tools if "call_id" in s] == [
            (call["name"], json.loads(call["arguments"]), outputs[call["call_id"]])
            for call in of("function_call")
        ]
        assert run["outcome"]["value"] == of("task_complete")[-1]["last_agent_message"]


def test_the_codex_exec_stream(imported):
    file = DATA / "atif-daydream/codex-exec.jsonl"
    events, (run, _, tools, _) = lines_of(file), imported[1](file)
    *commands, answer = [event["item"] for event in events if event["type"] == "item.completed"]
    usage = events[-1]["usage"]
    assert [(s["input"]["command"], s["output"]["aggregated_output"]) for s in tools] == [
        (each["command"], each["aggregated_output"]) for each in commands
    ]
    assert tokens(run) == (usage["input_tokens"], usage["output_tokens"])
    assert run["outcome"]["value"] == answer["text"]


def test_claude_code(imported):
    files = list(DATA.glob("claude-code/*.jsonl"))
    assert files
    for file in files:
        answers = [line["message"] for line in lines_of(file) if line["type"] == "assistant"]
        usages = {answer["id"]: answer["usage"] for answer in answers}.values()
        run, models, _, _ = imported[1](file)
        assert len(models) == len(usages)
        assert tokens(run) == (
            sum(n for usage in usages for key, n in usage.items() if key.endswith("input_tokens")),
            sum(usage["output_tokens"] for usage in usages),
        )
