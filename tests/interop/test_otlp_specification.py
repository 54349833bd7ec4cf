"""What OTLP, protobuf's JSON mapping and the GenAI conventions allow a sender to write."""

import base64
import json

import pytest

import runback
from runback.interop.spans import read_documents
from runback.interop.spans.packing import unpack
from tests.support.spans import (
    CALL,
    MESSAGES,
    REPLY,
    TRACE,
    chat,
    logs,
    otlp,
    span,
    talk,
    tool,
    trace_of,
)

RECORDS = [{"id": "m1", "content": "Likes sleet"}]


def read(**fields):
    [packed] = read_documents([otlp({**span(1), **fields})])
    return unpack(packed)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"intValue": 7}, 7),
        ({"intValue": "-9223372036854775808"}, -(2**63)),
        ({"intValue": "1e2"}, 100),
        ({"intValue": 1e2}, 100),
        ({"doubleValue": "0.25"}, 0.25),
        ({"doubleValue": "NaN"}, "NaN"),
        ({"doubleValue": "1e999"}, "1e999"),
        ({"stringValue": None, "intValue": "5"}, 5),
        ({"int": "a field of the future", "stringValue": "a"}, "a"),
        ({"stringValueStrindex": 3}, None),
        ({"arrayValue": {}}, []),
        ({}, None),
    ],
)
def test_a_value_is_read_in_each_form_that_it_may_have(written, meant):
    found = read(attributes=[{"key": "a", "value": written}]).attributes["a"]
    assert (found, type(found)) == (meant, type(meant))


@pytest.mark.parametrize("written", ["", "1.5", "1e-1", "seven"])
def test_what_is_no_whole_number_is_refused(written):
    with pytest.raises(runback.Error, match="should be a whole number"):
        read(attributes=[{"key": "a", "value": {"intValue": written}}])


@pytest.mark.parametrize("written", [1750000000000001999, "1.750000000000001999e18"])
def test_a_time_keeps_its_precision(written):
    assert read(startTimeUnixNano=written).started == 1750000000000001


def test_a_key_that_only_profiles_have_is_ignored():
    assert read(attributes=[{"keyStrindex": 2, "value": {"intValue": 1}}]).attributes == {}


def test_an_id_is_hexadecimal_in_either_case_or_any_form_of_base64():
    raw = bytes.fromhex("fbefbeffffff0102")
    padded = [encode(raw).decode() for encode in (base64.b64encode, base64.urlsafe_b64encode)]
    forms = [raw.hex(), raw.hex().upper(), *padded, *(each.rstrip("=") for each in padded)]
    assert {read(spanId=form).id for form in forms} == {raw.hex()}


def test_an_id_of_zeros_is_no_id():
    assert read(parentSpanId="0" * 16).parent is None
    with pytest.raises(runback.Error, match="traceId should be an id"):
        read(traceId="0" * 32)


@pytest.mark.parametrize(("code", "has_failed"), [(0, False), (1, False), (2, True), (7, False)])
def test_only_the_code_for_an_error_is_a_failure(code, has_failed):
    assert read(status={"code": code, "message": "Late."}).has_failed is has_failed


def test_unknown_fields_other_signals_and_empty_requests_are_passed_over():
    request = otlp(span(1, tool("look"), future={"a": 1}, kind=99, status={"future": 1}))
    [batch] = request["resourceSpans"]
    request["future"] = batch["future"] = batch["scopeSpans"][0]["future"] = [1]
    trace = trace_of({}, request, {"resourceProfiles": []}, {})
    assert (trace.source_id, [step.name for step in trace.steps]) == (TRACE, ["look"])


def test_a_log_record_with_an_invalid_id_belongs_to_no_span():
    batch = logs(1, [("gen_ai.choice", {"message": REPLY})])
    batch["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]["spanId"] = "none"
    assert trace_of(otlp(span(1, chat())), batch).steps[0].chat.reply is None


def test_a_choice_may_have_its_calls_beside_its_message():
    batch = logs(1, [("gen_ai.choice", {"index": 0, "message": {}, "tool_calls": [CALL]})])
    assert trace_of(otlp(span(1, chat())), batch).steps[0].chat.reply["tool_calls"] == [CALL]


def operation(name, more):
    attributes = {f"gen_ai.{key}": value for key, value in {"operation.name": name, **more}.items()}
    trace = trace_of(otlp(span(1, {"gen_ai.operation.name": "plan"}), span(2, attributes)))
    assert trace.warnings == []
    [step] = trace.steps
    return step


def test_a_retrieval_has_its_query_and_documents():
    step = operation("retrieval", {"retrieval.query.text": "sleet", "retrieval.documents": RECORDS})
    assert (step.kind, step.input, step.output) == ("retrieval", "sleet", RECORDS)


def test_operations_on_a_memory_are_steps_and_those_that_write_are_effects():
    found = operation("search_memory", {"memory.query.text": "likes", "memory.records": RECORDS})
    assert (found.kind, found.input, found.output) == ("memory", "likes", RECORDS)
    kept = operation("upsert_memory", {"memory.records": json.dumps(RECORDS)})
    assert (kept.kind, kept.input, kept.effect, found.effect) == ("memory", RECORDS, True, None)


@pytest.mark.parametrize(("text", "is_added"), [("Be kind.", True), ("Be brief.", False)])
def test_instructions_are_kept_beside_other_system_messages_but_not_twice(text, is_added):
    instructions = {"gen_ai.system_instructions": [{"type": "text", "content": text}]}
    [step] = trace_of(otlp(span(1, chat(**talk(MESSAGES, REPLY), **instructions)))).steps
    assert step.chat.messages == [{"role": "system", "content": text}] * is_added + MESSAGES
