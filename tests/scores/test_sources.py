"""An import keeps its source's scores."""

from runback.core.scores import score_text
from runback.query import source_scores
from runback.runtime.base.redacting import redactor_for
from tests.support.trajectories import atif, openai


def held(journal, run):
    return {(s.name, s.value, s.step, s.is_failing) for s in journal.scores(run, history=True)}


def test_a_trajectorys_rewards_are_kept(journal, imported):
    trajectory = atif()
    trajectory["final_metrics"] = {"extra": {"reward": 0}}
    first_reply = next(step for step in trajectory["steps"] if step["source"] == "agent")
    first_reply["metrics"] = {"extra": {"reward": 0, "success": False}}
    [run] = imported(trajectory)
    assert held(journal, run) == {("reward", 0, None, True), ("reward", 0, 1, False)}


def test_the_outcome_beside_a_list_of_messages_is_kept(journal, imported):
    [run] = imported({"messages": openai(), "resolved": False, "scores": {"toxicity": 0}})
    assert held(journal, run) == {("resolved", False, None, True), ("toxicity", 0, None, False)}


def test_a_later_download_from_langfuse_adds_its_scores_to_the_same_run(journal, imported):
    observation = {"id": "o1", "traceId": "t1", "type": "TOOL", "name": "refund"}
    observation |= {"startTime": "2026-01-01T10:00:00Z", "endTime": "2026-01-01T10:00:01Z"}
    inner = {**observation, "id": "o2", "name": "pay", "parentObservationId": "o1"}
    trace = {"id": "t1", "projectId": "p", "observations": [observation, inner], "scores": []}
    [run] = imported(trace)
    trace["scores"] = [
        {"name": "is_question", "value": 0, "stringValue": "False", "dataType": "BOOLEAN"},
        {"name": "tone", "value": 2, "stringValue": "curt", "dataType": "CATEGORICAL"},
        {"name": "correct", "value": 0, "dataType": "NUMERIC", "observationId": "o2"},
    ]
    assert imported(trace) == imported(trace) == [run]
    assert len(journal.scores(run, history=True)) == 3
    assert held(journal, run) == {
        ("is_question", 0, None, False),
        ("tone", "curt", None, False),
        ("correct", 0, 2, True),
    }


def test_evaluations_in_attributes_and_events_are_kept(journal, imported):
    def pairs(fields):
        kinds = {str: "stringValue", float: "doubleValue"}
        return [{"key": key, "value": {kinds[type(v)]: v}} for key, v in fields.items()]

    attributes = {
        "openinference.span.kind": "TOOL",
        "trace.evaluations.0.evaluation.name": "hallucination",
        "trace.evaluations.0.evaluation.score": 0.0,
        "trace.evaluations.0.evaluation.label": "factual",
    }
    result = {"gen_ai.evaluation.name": "relevance", "gen_ai.evaluation.score.label": "fail"}
    span = {"traceId": "a" * 32, "spanId": "b" * 16, "name": "refund"}
    span["attributes"] = pairs(attributes)
    span["events"] = [{"name": "gen_ai.evaluation.result", "attributes": pairs(result)}]
    [run] = imported({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    assert held(journal, run) == {
        ("hallucination", 0, None, False),
        ("hallucination.label", "factual", None, False),
        ("relevance", False, 1, True),
    }


def test_a_number_that_is_too_large_is_left_out_and_an_odd_name_is_kept():
    found = source_scores.in_raw(
        {"score": 10**400, "rewards": {"a": 10**400, "b\u200c": True}}, None
    )
    scores = source_scores.as_scores(found, "run", "format", 1, redactor_for())
    assert [score_text(score) for score in scores] == ["b=1"]
