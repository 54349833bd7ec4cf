"""The collector, over real HTTP on loopback."""

import gzip
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import zstandard
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation._semconv import _OpenTelemetrySemanticConventionStability
from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import runback
from runback.interop.collector import messages, runs
from runback.interop.collector import server as collector_server
from runback.store import held_spans, open_store
from tests.support import stores
from tests.support.server import completion
from tests.support.spans import MESSAGES, REPLY, agent, chat, logs, otlp, span, talk, tool

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ROOT = span(1, agent("desk", **{"gen_ai.usage.input_tokens": 20}))
ASKED = span(2, chat(10, 3, **talk(MESSAGES[:2], MESSAGES[2])), parent=1)
TOOL = span(3, tool("weather", **{"gen_ai.tool.call.id": "call_1"}), parent=1)
ANSWERED = span(4, chat(10, 3, **talk(MESSAGES, REPLY)), parent=1)
CLIENT = httpx.Client(verify=False, trust_env=False)


@pytest.fixture
def collector(journal):
    with journal.collect(port=0) as started:
        yield started


def post(endpoint, *spans):
    response = CLIENT.post(f"{endpoint}/v1/traces", json=otlp(*spans))
    assert (response.status_code, response.json()) == (200, {})


def kinds(run):
    return [step.kind for step in run.steps]


def held(journal):
    rows = open_store(journal.url).database.read("SELECT data FROM held_spans")
    return [zstandard.decompress(data) for (data,) in rows]


def test_a_trace_in_any_order_and_with_retries_is_one_run(any_store, journal, collector):
    ids = set()
    for batch in ([ANSWERED], [ASKED], [ASKED, ANSWERED], [ROOT], [ROOT], [TOOL]):
        post(collector.endpoint, *batch)
        [run] = journal.runs()
        ids.add(run.id)
        assert [found.id for found in journal.runs(search="sleet")] == [run.id]
    run = journal.show(run.id)
    assert (run.name, kinds(run)) == ("desk", ["model", "tool", "model"])
    assert (run.steps[1].input, run.steps[1].output) == ({"city": "Tromsø"}, "Sleet")
    assert (len(ids), len(held(journal))) == (1, 4)
    assert journal.check().ok


def test_two_collectors_on_one_store_keep_one_run(any_store, journal, collector):
    with journal.collect(port=0) as second, ThreadPoolExecutor(4) as pool:
        endpoints = [collector.endpoint, second.endpoint] * 2
        list(pool.map(post, endpoints, [ROOT, ASKED, TOOL, ANSWERED]))
    collector.close()
    [run] = journal.runs()
    assert kinds(journal.show(run.id)) == ["model", "tool", "model"]


@pytest.mark.parametrize(
    "use",
    [
        lambda journal, run: journal.pin(run),
        lambda journal, run: journal.note(
            run, by="Ann", wrong="The sky.", found="By eye.", change="None."
        ),
        lambda journal, run: journal.score(run, "tone", 1),
    ],
)
def test_a_run_that_was_used_stays_and_the_trace_continues_in_another(journal, collector, use):
    post(collector.endpoint, ASKED)
    use(journal, journal.runs()[0].id)
    post(collector.endpoint, ANSWERED)
    post(collector.endpoint, ROOT)
    assert [len(journal.show(run.id).steps) for run in journal.runs()] == [3, 1]


def test_spans_expire_and_a_later_one_replaces_nothing(any_store, journal, collector):
    post(collector.endpoint, ROOT, ASKED)
    held_spans.expire(open_store(journal.url), 60, 0)
    assert len(held(journal)) == 2
    held_spans.expire(open_store(journal.url), 0, 60)
    assert held(journal) == []
    post(collector.endpoint, ANSWERED)
    assert len(journal.runs()) == 2


def test_erasing_a_run_deletes_its_held_spans(journal, collector):
    post(collector.endpoint, ROOT, ASKED)
    journal.erase(journal.runs()[0].id)
    assert held(journal) == []


def test_secrets_never_reach_the_store(journal, write):
    write("runback.toml", '[redact]\npaths = ["input.pin"]')
    key = "sk-" + "a1B2c3D4" * 6
    password = "h0rse-Battery-77x"
    arguments = json.dumps({"note": key, "pin": "71z", "password": password})
    with journal.collect(port=0) as collector:
        first = span(3, tool("log_in", **{"gen_ai.tool.call.arguments": arguments}), parent=1)
        post(collector.endpoint, first)
        post(collector.endpoint, span(1, agent("desk", said=f"I used {password} there")))
    stored = b"".join([stores.everything(journal), *held(journal)])
    assert b"I used" in stored
    assert [each for each in (key, password, "71z") if each.encode() in stored] == []


@pytest.mark.parametrize(
    "rules", ['[redact]\npaths = ["input.body.user"]', '[capture]\nmodel = "hashes"']
)
def test_rules_that_a_held_span_would_escape_are_refused(journal, write, rules):
    write("runback.toml", rules)
    with pytest.raises(runback.Error, match="A collector"):
        journal.collect(port=0)


def test_the_sdk_and_its_instrumentation_send_a_conversation(
    journal, collector, server, monkeypatch
):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint)
    monkeypatch.setattr(_OpenTelemetrySemanticConventionStability, "_initialized", False)
    tracers, loggers = TracerProvider(), LoggerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(compression=Compression.Gzip)))
    loggers.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    server.answer = lambda r: completion(REPLY if len(r.json["messages"]) > 2 else MESSAGES[2])
    OpenAIInstrumentor().instrument(tracer_provider=tracers, logger_provider=loggers)
    try:
        with (
            openai.OpenAI(base_url=server.url, api_key="made-up") as client,
            tracers.get_tracer("desk").start_as_current_span("forecast"),
        ):
            for prompt in (MESSAGES[:2], MESSAGES):
                client.chat.completions.create(model="m-1", messages=prompt)
    finally:
        OpenAIInstrumentor().uninstrument()
        tracers.shutdown()
        loggers.shutdown()
    [run] = [journal.show(each.id) for each in journal.runs()]
    assert (run.name, kinds(run)) == ("forecast", ["model", "tool", "model"])
    assert run.steps[2].input["body"]["messages"] == MESSAGES


def test_what_is_refused_gets_its_status_and_is_not_stored(journal, collector, monkeypatch):
    monkeypatch.setattr(messages, "MAX_BYTES", 5000)
    monkeypatch.setattr(messages, "MAX_RECORDS", 2)
    body = json.dumps(otlp(ASKED)).encode()
    zipped = {"Content-Encoding": "gzip"}
    for status, path, content, headers in [
        (403, "traces", body, {"Origin": "http://page.example"}),
        (403, "traces", body, {"Host": "page.example:4318"}),
        (415, "traces", body, {"Content-Type": "text/plain"}),
        (415, "traces", body, {"Content-Encoding": "br"}),
        (404, "metrics", b"{}", {}),
        (400, "logs", body, {}),
        (400, "traces", body[:-9], {}),
        (400, "traces", body, zipped),
        (400, "traces", json.dumps(otlp(ASKED, span(5, spanId="?"))), {}),
        (413, "traces", body + b" " * 5000, {}),
        (413, "traces", gzip.compress(body + b" " * 5000), zipped),
        (413, "traces", json.dumps(otlp(span(1), span(2), span(3))), {}),
    ]:
        headers = {"Content-Type": messages.JSON, **headers}
        response = CLIENT.post(f"{collector.endpoint}/v1/{path}", content=content, headers=headers)
        assert response.status_code == status, response.text
        assert response.json()["message"]
    headers = {"Content-Type": messages.PROTOBUF}
    response = CLIENT.post(f"{collector.endpoint}/v1/traces", content=b"\x0a\x7f", headers=headers)
    assert "cut off" in Status.FromString(response.content).message
    assert held(journal) == []


def test_too_many_requests_are_told_when_to_return(journal, monkeypatch):
    monkeypatch.setattr(collector_server, "MAX_BURST", 1)
    monkeypatch.setattr(collector_server, "REQUESTS_PER_SECOND", 0)
    with journal.collect(port=0) as collector:
        post(collector.endpoint)
        response = CLIENT.post(f"{collector.endpoint}/v1/traces", json=otlp(ASKED))
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")


def test_a_batch_that_cannot_be_stored_is_not_acknowledged(collector, monkeypatch):
    def fail(*_):
        raise runback.Error("The disk is full.")

    monkeypatch.setattr(held_spans, "add", fail)
    response = CLIENT.post(f"{collector.endpoint}/v1/traces", json=otlp(ASKED))
    assert (response.status_code, response.json()) == (503, {"message": "The disk is full."})


def test_log_records_of_no_span_are_reported_as_rejected(collector):
    request = logs(2, [("gen_ai.user.message", {"content": "Hi"}), ("", "Started.")])
    response = CLIENT.post(f"{collector.endpoint}/v1/logs", json=request)
    assert response.json()["partialSuccess"]["rejectedLogRecords"] == "1"


def test_a_trace_without_its_root_says_so(journal):
    seen = []
    with journal.collect(port=0, on_run=seen.append) as collector:
        post(collector.endpoint, ASKED)
        post(collector.endpoint, ROOT)
    assert [(run.is_new, run.warnings) for run in seen] == [(True, (runs.NO_ROOT,)), (False, ())]


@pytest.mark.slow
def test_what_was_acknowledged_survives_a_kill(any_store, journal):
    command = [sys.executable, "-m", "runback", "collect", "--port", "0", "--json"]
    calls = [span(number, chat(1, 1), parent=1) for number in range(2, 44)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            endpoint = json.loads(process.stdout.readline())["endpoint"]
            post(endpoint, *calls[:40])
            reported = json.loads(process.stdout.readline())
            # So small a part of a long trace is held, and assembled only later.
            post(endpoint, *calls[40:])
        finally:
            process.kill()
    assert reported.keys() >= {"id", "name", "steps", "is_new", "has_root", "warnings"}
    assert len(held(journal)) == 42
    with journal.collect(port=0) as collector:
        post(collector.endpoint, *calls[40:])
    [run] = journal.runs()
    assert len(journal.show(run.id).steps) == 42
