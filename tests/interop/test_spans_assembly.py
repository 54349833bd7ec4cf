import pytest
from msgspec import UNSET

import runback
from runback.interop.spans import assemble, read_documents
from tests.support.spans import (
    MESSAGES,
    REPLY,
    START,
    agent,
    chat,
    logs,
    otlp,
    span,
    talk,
    tool,
    totals,
    trace_of,
)

ASKS = chat(10, 1, **talk(MESSAGES[:2], MESSAGES[2]))
ANSWERS = chat(20, 2, **talk(MESSAGES, REPLY))
THIRTY = {"gen_ai.usage.input_tokens": 30, "gen_ai.usage.output_tokens": 3}
FAILED = {"code": 2, "message": "It broke."}


def shape(trace):
    return [(step.kind, step.parent) for step in trace.steps]


@pytest.mark.parametrize("parent", [agent("a", **THIRTY), chat(30, 3)])
def test_a_parent_of_30_with_children_of_10_and_20_totals_30(parent):
    children = span(2, chat(10, 1), parent=1), span(3, chat(20, 2), parent=1)
    trace = trace_of(otlp(span(1, parent), *children))
    assert (shape(trace), totals(trace)) == ([("model", None)] * 2, (30, 3))


def test_one_call_that_two_tracers_report_is_one_step():
    outer = chat(99, 9, **talk(MESSAGES[:2], MESSAGES[2]))
    inner = chat(10, 1, **{"gen_ai.response.model": "m-1-0601"})
    spans = (
        span(1, outer),
        span(2, parent=1),
        span(3, inner, parent=2),
        span(4, tool("t"), parent=1),
    )
    trace = trace_of(otlp(*spans))
    assert (shape(trace), totals(trace)) == ([("model", None), ("tool", None)], (10, 1))
    assert (trace.steps[0].chat.messages, trace.steps[0].chat.answered_by) == (
        MESSAGES[:2],
        "m-1-0601",
    )


def test_a_tool_that_two_tracers_report_is_one_step_and_one_that_recurses_is_two():
    def nested(*given):
        outer, inner = (tool("t", **{"gen_ai.tool.call.arguments": each}) for each in given)
        return shape(trace_of(otlp(span(1, outer), span(2, inner, parent=1))))

    assert nested('{"n": 1}', '{"n": 1}') == [("tool", None)]
    assert nested('{"n": 1}', '{"n": 0}') == [("tool", None), ("tool", 0)]


def test_an_agents_counts_stand_in_where_its_calls_have_none():
    parent, calls = span(1, agent("a", **THIRTY)), [span(n, chat(), parent=1) for n in (2, 3)]
    alone = trace_of(otlp(parent))
    assert totals(alone) == totals(trace_of(otlp(parent, calls[0]))) == (30, 3)
    assert "only the totals" in alone.steps[0].lacks[0]
    shared = trace_of(otlp(parent, *calls))
    assert totals(shared) == (None, None)
    assert "token counts of a are left out" in shared.warnings[0]


def test_the_outermost_agent_is_the_run_and_others_are_steps():
    trace = trace_of(
        otlp(
            span(5, chat(), parent=4),
            span(4, agent("helper"), parent=3),
            span(3, tool("delegate"), parent=2),
            span(2, agent("lead", **{"gen_ai.conversation.id": "c-7"}), parent=1),
            span(1, {"http.method": "POST"}),
        )
    )
    assert (trace.name, trace.tags) == ("lead", {"session": "c-7"})
    assert shape(trace) == [("tool", None), ("agent", 0), ("model", 1)]
    assert trace.steps[0].started == START + 3000
    assert trace.raw[0]["attributes"] == {"http.method": "POST"}


def test_a_tool_that_has_no_span_is_read_from_the_conversation():
    trace = trace_of(otlp(span(1, ASKS), span(2, ANSWERS)))
    assert [step.kind for step in trace.steps] == ["model", "tool", "model"]
    step = trace.steps[1]
    assert (step.name, step.input, step.output) == ("weather", {"city": "Tromsø"}, "Sleet")
    assert (step.call_id, step.started) == ("call_1", None)
    assert (trace.input, trace.output) == ("Weather in Tromsø?", "Sleet.")


def test_a_tool_span_without_content_gets_it_from_the_conversation():
    _, step, _ = trace_of(otlp(span(1, ASKS), span(2, tool("weather")), span(3, ANSWERS))).steps
    assert (step.input, step.output, step.call_id) == ({"city": "Tromsø"}, "Sleet", "call_1")


def test_an_id_that_repeats_gets_the_result_of_its_own_turn():
    again = chat(**talk(MESSAGES, MESSAGES[2]))
    last = chat(**talk([*MESSAGES, MESSAGES[2], {**MESSAGES[3], "content": "Sun"}], REPLY))
    steps = trace_of(otlp(span(1, ASKS), span(2, again), span(3, last))).steps
    assert [step.output for step in steps if step.kind == "tool"] == ["Sleet", "Sun"]


def test_a_call_that_nothing_answers_is_no_step():
    trace = trace_of(otlp(span(1, ASKS)))
    assert (shape(trace), trace.output) == ([("model", None)], UNSET)


def test_statuses_come_from_the_spans_own_fields():
    raised = [("exception", {"exception.type": "KeyError", "exception.message": "'x'"})]
    broken = span(2, tool("t"), parent=1, status=FAILED, events=raised)
    worded = span(3, tool("t", **{"gen_ai.tool.call.result": "Error: no"}), parent=1)
    trace = trace_of(otlp(span(1, agent("a")), broken, worded))
    assert [(step.status, step.error) for step in trace.steps] == [
        ("error", "KeyError: 'x'"),
        ("ok", None),
    ]
    assert trace.status == "ok"
    assert trace_of(otlp(span(1, agent("a"), status=FAILED), worded)).status == "failed"
    unended = trace_of(otlp(span(1, chat(), endTimeUnixNano="0")))
    assert (unended.status, unended.steps[0].status) == ("interrupted", "unknown")


def test_spans_may_come_twice_and_from_several_files():
    files = otlp(span(1, agent("a"))), otlp(span(2, chat(10, 1), parent=1))
    [trace] = assemble([each for file in files * 2 for each in read_documents([file])])
    assert (trace.name, totals(trace)) == ("a", (10, 1))


def test_a_skewed_clock_a_lost_parent_and_a_loop_keep_parents_first():
    skewed = trace_of(otlp(span(9, tool("outer")), span(2, tool("inner"), parent=9)))
    assert shape(skewed) == [("tool", None), ("tool", 0)]
    assert trace_of(otlp(span(1, agent("a")), span(3, chat(), parent=2))).name == "a"
    loop = span(1, tool("a"), parent=2), span(2, tool("b"), parent=1), span(3, chat(), parent=3)
    assert len(trace_of(otlp(*loop)).steps) == 3


def test_a_deep_trace_needs_no_deep_stack():
    spans = [span(n, tool(f"t{n}"), parent=n - 1) for n in range(1, 1501)]
    assert trace_of(otlp(*spans)).steps[-1].parent == 1498


def test_what_has_nothing_to_do_with_an_agent_is_left_out_with_a_word():
    other = span(7, {"http.method": "GET"}, traceId="1" * 32)
    stray = logs(8, [("gen_ai.user.message", {"content": "Hi"})])
    assert len(trace_of(otlp(span(1, chat()), other), stray).warnings) == 3
    with pytest.raises(runback.Error, match="No span is a model call"):
        trace_of(otlp(other))
    with pytest.raises(runback.Error, match="not the spans that they belong to"):
        trace_of(stray)
