"""What LangSmith, MLflow, Phoenix and the Vercel AI SDK wrote. `exported/README.md` says how."""

import gzip
import json
from functools import reduce
from pathlib import Path

import pytest

from runback import Error
from runback.interop import spans
from runback.interop.spans.file_formats import fields
from tests.support.spans import MESSAGES, chat, otlp, span, totals, trace_of

EXPORTED = Path(__file__).with_name("exported")
SHARED = Path(__file__).parents[3] / "shared" / "data" / "langsmith"
FILES = sorted(file.name.removesuffix(".gz") for file in EXPORTED.glob("*.gz"))
ANSWER = "Sleet in Tromsø."


def content(name):
    return gzip.decompress((EXPORTED / f"{name}.gz").read_bytes())


def lines(data):
    return [json.loads(line) for line in data.splitlines()]


def traces(name, *more):
    data = content(name)
    found = spans.read_table(data) or spans.read_documents([*more, *lines(data)])
    return list(spans.assemble(found))


def scored(trace):
    return {(score.name, score.value, score.step) for score in trace.scores}


@pytest.mark.parametrize("name", FILES)
def test_each_conversation_is_read_whole(name):
    found = traces(name)
    assert [trace.warnings for trace in found] == [[]] * len(found)
    forecasts = [trace for trace in found if "Weather in Tromsø" in str(trace.input)]
    assert forecasts
    for trace in forecasts:
        asked, tool, answered = trace.steps
        assert (asked.chat.messages, asked.chat.reply) == (MESSAGES[:2], MESSAGES[2])
        assert (tool.name, tool.input, tool.output) == ("weather", {"city": "Tromsø"}, "Sleet")
        assert tool.call_id == "call_1"
        assert (answered.chat.messages, answered.chat.reply["content"]) == (MESSAGES, ANSWER)
        assert (asked.chat.model, asked.chat.settings["temperature"]) == ("m-1", 0.2)
        assert "city" in asked.chat.tools[0]["function"]["parameters"]["properties"]
        assert (trace.status, trace.output, totals(trace)) == ("ok", ANSWER, (20, 6))
        assert not any(step.lacks for step in trace.steps)


@pytest.mark.parametrize("name", FILES)
def test_a_tool_that_failed_keeps_its_error(name):
    [trace] = [trace for trace in traces(name) if "Atlantis" in str(trace.input)]
    tool = trace.steps[1]
    assert (tool.status, tool.input) == ("error", {"city": "Atlantis"})
    assert "No such city" in tool.error
    # Since version 5, the AI SDK shows the error to the model and continues.
    assert trace.status == ("ok" if name > "vercel_5" else "failed")


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("vercel")])
def test_a_generated_object_is_the_reply(name):
    [step] = traces(name)[-1].steps
    assert json.loads(step.chat.reply["content"]) == {"sky": "sleet"}
    assert (step.chat.input_tokens, step.chat.output_tokens) == (10, 3)


@pytest.mark.parametrize(
    "name", ["langsmith_sent.jsonl", "mlflow_3.jsonl", "phoenix_frame.csv", "vercel_5.json"]
)
def test_an_imported_run_is_found_by_its_thread(journal, name):
    report = journal.import_(EXPORTED / f"{name}.gz")
    assert report.added[0] in [run.id for run in journal.runs(tags={"thread": "t-7"})]


def test_assessments_and_annotations_are_scores():
    right, wrong, _ = traces("mlflow_3.jsonl")
    assert scored(right) == {("correct", 1.0, None), ("brevity", 0.5, 0)}
    assert ("correct", 0.0, None) in scored(wrong)
    annotated, _ = traces("phoenix_joined.jsonl")
    assert scored(annotated) == {("correct", 1.0, None), ("correct.label", "yes", None)}


def test_a_download_with_nested_attributes_and_annotations(journal, write):
    listed = json.loads(content("phoenix_api.json"))["data"]
    for record in listed:
        if record["span_kind"] == "AGENT":
            record["attributes"]["annotations.0.annotation.name"] = "correct"
            record["attributes"]["annotations.0.annotation.score"] = 0
        flat, record["attributes"] = record["attributes"], {}
        for key, value in flat.items():
            *path, name = key.split(".")
            reduce(lambda at, part: at.setdefault(part, {}), path, record["attributes"])[name] = (
                value
            )
    assert next(spans.assemble(spans.read_documents(listed))).steps[2].chat.messages == MESSAGES
    journal.import_(write("spans.jsonl", "\n".join(map(json.dumps, listed))))
    assert len(journal.runs(score="correct=0")) == 2


def test_single_pieces_of_feedback_take_the_place_of_their_summary():
    runs = lines(content("langsmith_listed.jsonl"))
    root = min(runs, key=lambda run: run["dotted_order"])
    root["feedback_stats"] = {
        "correct": {"n": 1, "avg": 0.5},
        "helpful": {"n": 2, "avg": 0.75},
        "tone": {"n": 1, "avg": None, "values": {"curt": 1}},
    }
    feedback = {"run_id": root["id"], "key": "correct", "score": False, "comment": "No."}
    trace = next(spans.assemble(spans.read_documents([feedback]) + spans.read_documents(runs)))
    assert scored(trace) == {("correct", 0, None), ("helpful", 0.75, None), ("tone", "curt", None)}


def test_nested_child_runs_read_like_listed_ones():
    runs = lines(content("langsmith_listed.jsonl"))
    root = min(runs, key=lambda run: run["dotted_order"])
    root["child_runs"] = [run for run in runs if run["parent_run_id"] == root["id"]]
    for run in runs:
        del run["trace_id"], run["dotted_order"], run["parent_run_id"]
    assert [step.kind for step in trace_of(root).steps] == ["model", "tool", "model"]


@pytest.mark.skipif(not SHARED.is_dir(), reason="The public LangSmith runs are not available.")
def test_public_langgraph_runs_count_each_call_once():
    for file in SHARED.glob("*.jsonl"):
        records = lines(file.read_bytes())
        trace = trace_of(*reversed(records))
        kinds = [record.get("run_type") for record in records]
        tools = [step for step in trace.steps if step.kind == "tool"]
        assert len(tools) == kinds.count("tool")
        assert len(trace.steps) == len(tools) + kinds.count("llm")
        assert all(step.call_id and "input" not in step.input for step in tools)
        outputs = [record.get("outputs") or {} for record in records]
        usages = [each["llm_output"]["token_usage"] for each in outputs if "llm_output" in each]
        sides = ("prompt_tokens", "completion_tokens")
        assert totals(trace) == tuple(sum(usage[side] for usage in usages) for side in sides)


def test_a_table_from_a_spreadsheet_reads_like_the_original():
    header, _, rows = content("phoenix_frame.csv").partition(b"\n")
    saved = b"\xef\xbb\xbfSpans\r\n\r\n" + header.upper().replace(b",", b", ") + b"\r\n" + rows
    assert list(spans.assemble(spans.read_table(saved))) == traces("phoenix_frame.csv")


def test_a_damaged_table_names_the_line():
    with pytest.raises(Error, match=r"line \d+: .*token_count.prompt should be a number"):
        spans.read_table(content("phoenix_frame.csv").replace(b",10.0,", b",#REF!,"))
    with pytest.raises(Error, match="not valid CSV at line"):
        spans.read_table(content("phoenix_frame.csv")[:900])


def test_a_run_without_steps_or_content_says_so():
    assert "has no steps" in trace_of(otlp(span(1, {"acme.prompt": "Hi"}))).warnings[-1]
    [warning] = trace_of(otlp(span(1, chat(5, 1, **{"acme.said": "Hi"})))).warnings
    assert "only metadata" in warning


def test_too_many_spans_of_one_trace_are_refused_before_they_are_parsed(monkeypatch):
    monkeypatch.setattr(fields, "MAX_SPANS", 2)
    monkeypatch.setattr(spans.file_formats, "MAX_SPANS", 2)
    spans.check_span_count(json.dumps(otlp(span(1), span(2), span(3, traceId="ab"))).encode())
    with pytest.raises(Error, match="A trace has 3 spans"):
        spans.check_span_count(json.dumps(otlp(span(1), span(2), span(3))).encode())
