"""What OpenTelemetry's own instrumentation of the OpenAI SDK emits, sent by its own exporters."""

import json

import openai
import pytest
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation._semconv import _OpenTelemetrySemanticConventionStability
from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from runback.interop.spans import assemble, read_documents, read_protobuf
from tests.support.server import completion
from tests.support.spans import MESSAGES, REPLY, TOOLS, totals

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
LATEST = "gen_ai_latest_experimental"


@pytest.fixture
def emit(server, monkeypatch):
    def emit(conventions, capture):
        monkeypatch.setenv("OTEL_SEMCONV_STABILITY_OPT_IN", conventions)
        monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", capture)
        # The choice of conventions is otherwise read once in a process.
        monkeypatch.setattr(_OpenTelemetrySemanticConventionStability, "_initialized", False)
        spans, logs = InMemorySpanExporter(), InMemoryLogRecordExporter()
        tracers, loggers = TracerProvider(), LoggerProvider()
        tracers.add_span_processor(SimpleSpanProcessor(spans))
        loggers.add_log_record_processor(SimpleLogRecordProcessor(logs))
        server.answer = lambda r: completion(REPLY if len(r.json["messages"]) > 2 else MESSAGES[2])
        OpenAIInstrumentor().instrument(tracer_provider=tracers, logger_provider=loggers)
        try:
            with (
                openai.OpenAI(base_url=server.url, api_key="made-up") as client,
                tracers.get_tracer("desk").start_as_current_span("forecast"),
            ):
                for messages in (MESSAGES[:2], MESSAGES):
                    client.chat.completions.create(
                        model="m-1", messages=messages, tools=TOOLS, temperature=0.2
                    )
        finally:
            OpenAIInstrumentor().uninstrument()
        return spans.get_finished_spans(), logs.get_finished_logs()

    return emit


def as_otlp(spans, logs):
    requests = encode_spans(spans), encode_logs(logs)
    return [span for each in requests for span in read_protobuf(each.SerializeToString()) or ()]


def as_printed(spans, logs):
    return read_documents([json.loads(each.to_json()) for each in (*logs, *spans)])


@pytest.mark.parametrize("read", [as_otlp, as_printed])
@pytest.mark.parametrize("mode", [("", "true"), (LATEST, "span_only"), (LATEST, "event_only")])
def test_the_conversation_is_read_back(emit, mode, read):
    [trace] = assemble(read(*emit(*mode)))
    asked, tool, answered = trace.steps
    assert (asked.chat.messages, asked.chat.reply) == (MESSAGES[:2], MESSAGES[2])
    assert (tool.name, tool.input, tool.output) == ("weather", {"city": "Tromsø"}, "Sleet")
    assert (answered.chat.messages, answered.chat.reply) == (MESSAGES, REPLY)
    assert (answered.chat.model, answered.chat.answered_by) == ("m-1", "stand-in-1")
    assert answered.chat.settings == {"temperature": 0.2}
    assert (trace.name, totals(trace), trace.warnings) == ("forecast", (20, 6), [])
    assert not any(step.lacks for step in trace.steps)


@pytest.mark.parametrize("mode", [("", "false"), (LATEST, "no_content")])
def test_without_content_the_counts_remain(emit, mode):
    [trace] = assemble(as_otlp(*emit(*mode)))
    assert [step.chat.messages for step in trace.steps] == [None, None]
    assert (trace.steps[1].chat.reply, totals(trace)) == (None, (20, 6))
