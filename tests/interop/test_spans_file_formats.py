import base64
import copy
import json
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import runback
from runback.interop.spans import assemble, read_documents, read_protobuf
from tests.support.spans import (
    MESSAGES,
    REPLY,
    START,
    TRACE,
    agent,
    chat,
    otlp,
    span,
    talk,
    trace_of,
)

ROOT, CHILD = agent("desk"), chat(31, 4, **talk(MESSAGES, REPLY))
FAILED = {"code": 2, "message": "Late."}
SPANS = [span(1, ROOT), span(2, CHILD, parent=1, status=FAILED)]
BEGUN, ENDED = "2025-06-15T15:06:40.002Z", "2025-06-15T17:06:41+02:00"


def printed():
    """As protobuf's own printer writes it."""
    spans = copy.deepcopy(SPANS)
    for each in spans:
        for key in ("traceId", "spanId", "parentSpanId"):
            each[key] = base64.b64encode(bytes.fromhex(each[key])).decode()
    spans[1]["status"]["code"] = "STATUS_CODE_ERROR"
    return spans


def jaeger():
    def one(number, attributes, **fields):
        return {
            "traceID": TRACE.lstrip("0"),
            "spanID": str(number),
            "operationName": "span",
            "startTime": START + number * 1000,
            "duration": 10**6 - number * 1000,
            "tags": [{"key": key, "value": value} for key, value in attributes.items()],
            "processID": "p1",
            **fields,
        }

    failed = {**CHILD, "error": True, "otel.status_description": "Late."}
    references = [{"refType": "CHILD_OF", "traceID": TRACE, "spanID": "1"}]
    spans = [one(1, ROOT), one(2, failed, references=references)]
    return {"data": [{"traceID": TRACE, "spans": spans, "processes": {"p1": {"tags": []}}}]}


def console():
    root = {"name": "span", "start_time": BEGUN, "end_time": ENDED, "attributes": ROOT}
    root["context"] = {"trace_id": f"0x{TRACE}", "span_id": "0x0000000000000001"}
    child = {**root, "attributes": CHILD, "parent_id": "0x0000000000000001"}
    child["context"] = {**root["context"], "span_id": "0x0000000000000002"}
    return [root, {**child, "status": {"status_code": "ERROR", "description": "Late."}}]


def numbered():
    def one(number, attributes, parent, status):
        return {
            "name": "span",
            "context": {"trace_id": int(TRACE, 16), "span_id": number},
            "parent": {"trace_id": None, "span_id": parent},
            "start_time": (START + number * 1000) * 1000,
            "end_time": (START + 10**6) / 10**6,
            "attributes": attributes,
            "status": status,
        }

    failed = {"status_code": "error", "description": "Late."}
    return {"spans": [one(1, ROOT, None, None), one(2, CHILD, 1, failed)]}


def observations():
    root = {"id": "1", "traceId": TRACE, "type": "AGENT", "name": "desk"}
    root |= {"startTime": BEGUN, "endTime": ENDED}
    child = {**root, "id": "2", "parentObservationId": "1", "type": "GENERATION", "model": "m-1"}
    child |= {"input": json.dumps(json.dumps(MESSAGES)), "output": REPLY}
    child |= {"usageDetails": {"input": 31, "output": 4}, "level": "ERROR"}
    return [root, {**child, "statusMessage": "Late."}]


TEMPO = {"batches": [{"instrumentationLibrarySpans": [{"spans": SPANS}]}]}
FILES = {
    "otlp": [otlp(*SPANS)],
    "otlp, a batch a line": [otlp(SPANS[1]), {"resourceMetrics": []}, otlp(SPANS[0])],
    "otlp, a list of batches in base64": [[otlp(each) for each in printed()]],
    "tempo": [TEMPO],
    "otlp, as tempo's second api has it": [{"trace": otlp(*SPANS)}],
    "jaeger": [jaeger()],
    "spans, a line each": console(),
    "spans, in a list": [console()],
    "spans, with numbers for ids": [numbered()],
    "spans, with numbers in quotes": [json.loads(json.dumps(numbered()), parse_int=str)],
    "langfuse": [{"trace": {"id": TRACE, "name": "desk"}, "observations": observations()}],
    "langfuse, from the api": [{"id": TRACE, "observations": observations()}],
    "langfuse, a page of observations": [{"data": observations(), "meta": {}}],
    "langfuse, an observation a line": observations(),
}


def check(trace):
    [step] = trace.steps
    assert (trace.source_id, trace.name) == (TRACE, "desk")
    assert (step.started, step.ended) == (START + 2000, START + 10**6)
    assert (step.status, step.error) == ("error", "Late.")
    assert (step.chat.messages, step.chat.reply, step.chat.input_tokens) == (MESSAGES, REPLY, 31)


@pytest.mark.parametrize("name", FILES)
def test_every_file_format_gives_the_same_trace(name):
    trace = trace_of(*FILES[name])
    check(trace)
    assert trace.format == name.partition(",")[0]


def checked(spans):
    """An error that was caught only by the last resort is a reader's fault."""
    try:
        list(assemble(spans or []))
    except runback.Error as error:
        assert "a shape that its format does not allow" not in error.message


def request(*spans):
    return ParseDict(otlp(*spans), TracesData()).SerializeToString()


def framed(*requests):
    return b"".join(len(each).to_bytes(4) + each for each in requests)


def test_binary_otlp_is_one_request_or_a_collectors_file():
    root, child = printed()
    check(*assemble(read_protobuf(request(root, child))))
    check(*assemble(read_protobuf(framed(request(root), request(child)))))


def test_a_collectors_file_is_read_even_if_its_first_length_looks_like_json(journal):
    root, child = printed()
    ids = {key: root[key] for key in ("traceId", "spanId")}
    requests = (request({**ids, "name": "x" * length}) for length in range(123))
    data = framed(next(each for each in requests if len(each) == 123), request(child))
    assert data.startswith("{".encode("utf-32-be"))
    Path("spans.pb").write_bytes(data)
    assert len(journal.import_("spans.pb").runs) == 1


def test_damaged_binary_otlp_names_the_byte():
    whole = request(*printed())
    with pytest.raises(runback.Error, match="at byte 0 is cut off"):
        read_protobuf(whole[:-9])
    with pytest.raises(runback.Error, match=f"at byte {len(whole) + 4} is cut off"):
        read_protobuf(framed(whole, whole)[:-9])
    with pytest.raises(runback.Error, match="zstd"):
        read_protobuf(framed(b"\x28\xb5\x2f\xfd\x00"))
    for index in range(len(whole)):
        with suppress(runback.Error):
            checked(read_protobuf(whole[:index] + b"\xff" + whole[index + 1 :]))


def test_binary_otlp_says_what_to_install(monkeypatch):
    whole = request(*printed())
    monkeypatch.setitem(sys.modules, "opentelemetry.proto.trace.v1.trace_pb2", None)
    with pytest.raises(runback.Error, match=r"pip install 'runback\[otel\]'"):
        read_protobuf(whole)


def test_other_files_are_not_spans():
    for data in (b"", b"\n{\n}", b"\x89PNG\r\n", b"\0" * 64, b"[1]\n\n"):
        assert read_protobuf(data) is None
    for document in (MESSAGES, {"messages": MESSAGES}, {"data": [1]}, {"spans": 3}, [], 1, None):
        assert read_documents([document]) is None


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([otlp(SPANS[0], {**SPANS[1], "spanId": "?"})], r"spans\[1\].spanId should be an id"),
        (
            [otlp({**SPANS[0], "traceId": None})],
            r"scopeSpans\[0\].spans\[0\] .* missing .* `traceId`",
        ),
        ([otlp(span(1, endTimeUnixNano="9" * 30))], "endTimeUnixNano should be a time since 1970"),
        ([{"resourceSpans": {}}], r"\$.resourceSpans is not valid: expected `array`"),
        ([TEMPO, {"hello": 1}], r"document 2: \$ is neither a span"),
        ([[console()[0], {**console()[1], "end_time": "noon"}]], r'\$\[1\].end_time .* "noon"'),
        ([{"id": "t", "projectId": "p", "observations": ["1"]}], "does not hold them"),
    ],
)
def test_malformed_content_is_refused_with_its_position(documents, message):
    with pytest.raises(runback.Error, match=message):
        read_documents(documents)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("name", ["otlp", "jaeger", "spans, in a list", "langfuse"])
def test_no_value_in_any_place_raises_another_exception(name):
    documents = copy.deepcopy(FILES[name])
    for holder, key in list(places(documents)):
        kept = holder[key]
        for junk in (None, True, -1, 1e300, float("nan"), 10**50, "", "é", [], [[]], {"a": {}}):
            holder[key] = junk
            with suppress(runback.Error):
                checked(read_documents(documents))
        holder[key] = kept


def test_a_value_nested_without_end_is_refused():
    deep = {}
    for _ in range(5000):
        deep = {"arrayValue": {"values": [deep]}}
    with pytest.raises(runback.Error, match="nested too deeply"):
        read_documents([otlp({**span(1), "attributes": [{"key": "a", "value": deep}]})])


def test_langfuses_own_estimates_are_called_that():
    root, child = observations()
    child["metadata"] = json.dumps({"attributes": chat()})
    assert "estimates" in trace_of([root, child]).warnings[0]
    child["metadata"] = {"attributes": chat("30", "3")}
    trace = trace_of([root, child])
    assert (trace.warnings, trace.steps[0].chat.input_tokens) == ([], 30)


@pytest.mark.parametrize("key", ["spanContext", "_spanContext"])
def test_spans_of_the_javascript_sdk_keep_their_parents_and_times(key):
    def ids(number):
        return {"traceId": TRACE, "spanId": f"{number:016x}"}

    times = {"startTime": [1770000000, 250_000_000], "endTime": [1770000002, 0]}
    root = {"name": "desk", key: ids(1), "attributes": ROOT, **times}
    child = {"name": "chat", key: ids(2), "parentSpanContext": ids(1), "attributes": CHILD, **times}
    found = [each.bare for each in read_documents([[root, child]])]
    assert [(each.id, each.parent) for each in found] == [
        (ids(1)["spanId"], None),
        (ids(2)["spanId"], ids(1)["spanId"]),
    ]
    assert (found[1].started, found[1].ended) == (1770000000_250000, 1770000002_000000)
