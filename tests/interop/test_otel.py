import json
import sys
from contextlib import suppress

import httpx
import pytest
from msgspec import UNSET
from opentelemetry import trace as api
from opentelemetry.sdk.trace import TracerProvider

import runback
from runback.interop.otel import export_spans
from runback.interop.spans import assemble, read_protobuf
from runback.runtime.base import tracing
from tests.support.server import Reply, completion
from tests.support.spans import MESSAGES, REPLY, TOOLS, chat, otlp, span, totals, trace_of


@pytest.fixture
def forecast(server):
    server.answer = lambda r: completion(REPLY if len(r.json["messages"]) > 2 else MESSAGES[2])

    def ask(messages):
        body = {"model": "m-1", "temperature": 0.2, "tools": TOOLS, "messages": messages}
        body["tool_choice"] = "auto"
        return client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]

    @runback.step
    def weather(city):
        return "Sleet"

    @runback.effect
    def notify(city):
        raise LookupError(f"Nobody lives in {city}.")

    @runback.agent
    def lookout(city):
        with suppress(LookupError):
            notify(city)
        return "1"

    @runback.agent
    def forecast(city):
        ask(MESSAGES[:2])
        weather(city)
        lookout(city)
        runback.checkpoint("looked")
        return ask(MESSAGES)["content"]

    with httpx.Client(base_url=server.url) as client:
        yield lambda id: forecast.with_options(id=id, tags={"tier": "gold"})("Tromsø")


@pytest.fixture
def run(forecast, journal):
    forecast("first")
    return journal.show("first")


@pytest.fixture
def exported(tmp_path):
    def exported(*runs, **options):
        export_spans([run._recording for run in runs], file=tmp_path / "spans.jsonl", **options)
        return [json.loads(line) for line in (tmp_path / "spans.jsonl").read_text().splitlines()]

    return exported


def spans_in(requests):
    return [span for r in requests for span in r["resourceSpans"][0]["scopeSpans"][0]["spans"]]


def outline(run):
    return [(s.kind, s.name, s.parent, s.status, s.effect, s.started, s.ended) for s in run.steps]


@pytest.mark.parametrize("content", [False, True])
def test_an_export_is_imported_with_the_same_steps(run, exported, journal, content):
    exported(run, content=content)
    [back] = map(journal.show, journal.import_("spans.jsonl").runs)
    assert outline(back) == outline(run)
    assert (back.name, back.status, back.tags["tier"]) == ("forecast", "ok", "gold")
    assert [step.facts.get("usage") for step in back.steps] == [
        step.facts.get("usage") for step in run.steps
    ]


def test_content_is_read_back_as_it_was(run, exported):
    trace = trace_of(*exported(run, content=True))
    asked, weather, lookout, notify, _, answered = trace.steps
    assert (asked.chat.reply, asked.chat.tools) == (MESSAGES[2], TOOLS)
    assert (answered.chat.messages, answered.chat.reply) == (MESSAGES, REPLY)
    assert (weather.input, weather.output, lookout.output) == ({"city": "Tromsø"}, "Sleet", "1")
    assert answered.chat.settings == {"temperature": 0.2, "tool_choice": "auto"}
    assert notify.error == "Nobody lives in Tromsø."
    assert (trace.input, trace.output, trace.warnings) == ({"city": "Tromsø"}, "Sleet.", [])
    assert not any(step.lacks for step in trace.steps)


def test_content_is_left_out_unless_asked_for(run, exported):
    requests = exported(run)
    for word in ("Troms", "Sleet", "brief", "Looks it up", "Nobody"):
        assert word not in json.dumps(requests)
    trace = trace_of(*requests)
    assert (totals(trace), trace.output, trace.steps[3].error) == ((20, 6), UNSET, "LookupError")


def test_the_file_follows_otlp_and_the_conventions(run, exported):
    root, model, tool, *_ = spans_in(exported(run))
    names = "invoke_agent forecast", "chat m-1", "execute_tool weather"
    assert (root["name"], model["name"], tool["name"]) == names
    assert (len(bytes.fromhex(root["traceId"])), model["parentSpanId"]) == (16, root["spanId"])
    assert (model["kind"], tool["kind"]) == (3, 1)
    attributes = {pair["key"]: pair["value"] for pair in model["attributes"]}
    assert {key: value for key, value in attributes.items() if key.startswith("gen_ai")} == {
        "gen_ai.operation.name": {"stringValue": "chat"},
        "gen_ai.provider.name": {"stringValue": "openai"},
        "gen_ai.request.model": {"stringValue": "m-1"},
        "gen_ai.request.temperature": {"doubleValue": 0.2},
        "gen_ai.response.model": {"stringValue": "stand-in-1"},
        "gen_ai.usage.input_tokens": {"intValue": "10"},
        "gen_ai.usage.output_tokens": {"intValue": "3"},
    }


def test_a_call_has_the_conventions_name_and_types_and_no_made_up_ending(server, journal, exported):
    said = {"role": "model", "parts": [{"text": "Sle"}]}
    answer = {"candidates": [{"content": said, "finishReason": "MAX_TOKENS"}]}
    server.answer = lambda request: answer
    body = {
        "contents": [{"role": "user", "parts": [{"text": "Weather?"}]}],
        "generationConfig": {"temperature": 0, "maxOutputTokens": 1.0},
    }
    url = f"{server.url}/v1beta/models/m-1:generateContent"
    runback.agent(lambda: httpx.post(url, json=body).status_code)()
    _, model = spans_in(exported(journal.show("last"), content=True))
    attributes = {pair["key"]: pair["value"] for pair in model["attributes"]}
    assert model["name"] == "generate_content m-1"
    assert attributes["gen_ai.request.temperature"] == {"doubleValue": 0.0}
    assert attributes["gen_ai.request.max_tokens"] == {"intValue": "1"}
    assert json.loads(attributes["gen_ai.output.messages"]["stringValue"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "Sle"}]}
    ]


def test_each_run_is_a_trace_whose_ids_a_second_export_repeats(run, forecast, exported, journal):
    forecast("second")
    both = spans_in(exported(run, journal.show("second")))
    assert len({span["traceId"] for span in both}) == 2
    assert spans_in(exported(run)) == both[:7]


def test_values_that_were_not_captured_are_left_out(journal, exported, tmp_path):
    (tmp_path / "theirs.json").write_text(json.dumps(otlp(span(1, chat(10, 1)))))
    [bare] = map(journal.show, journal.import_("theirs.json").runs)
    [step] = trace_of(*exported(bare, content=True)).steps
    assert (step.chat.messages, step.chat.reply, step.chat.input_tokens) == (None, None, 10)


def test_the_processs_own_tracing_is_neither_used_nor_changed(run, exported, monkeypatch):
    alone, provider = spans_in(exported(run, content=True)), api.get_tracer_provider()
    with TracerProvider().get_tracer("app").start_as_current_span("export"):
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
        monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4")
        monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "2")
        assert spans_in(exported(run, content=True)) == alone
    assert api.get_tracer_provider() is provider


def test_a_collector_gets_the_same_spans(run, server, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=made-up")
    server.answer = lambda request: b""
    assert export_spans([run._recording], endpoint=server.url, content=True) == 7
    request = server.received[-1]
    assert (request.path, request.headers["x-key"]) == ("/v1/traces", "made-up")
    [trace] = assemble(read_protobuf(request.body))
    assert (len(trace.steps), trace.steps[-1].chat.messages) == (6, MESSAGES)


def test_a_long_run_goes_in_several_requests(journal, exported):
    echo = runback.step(name="echo")(lambda size: "x" * size)
    runback.agent(lambda: [len(echo(900_000 + n)) for n in range(5)])()
    requests = exported(journal.show("last"), content=True)
    assert (len(requests), len(trace_of(*requests).steps)) == (3, 5)


def test_a_collector_that_refuses_or_is_gone_is_an_error(run, server, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    server.answer = lambda request: Reply(status=401)
    with pytest.raises(runback.Error, match="401"):
        export_spans([run._recording], endpoint=server.url)
    server.stop()
    with pytest.raises(runback.Error, match=f"{server.url}/v1/traces could not be") as raised:
        export_spans([run._recording], endpoint=f"{server.url}?key=made-up", file="spans.jsonl")
    assert "made-up" not in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no destination"),
        ({"endpoint": "no-scheme"}, "not an HTTP address"),
        ({"file": "absent/spans.jsonl"}, "cannot be written"),
    ],
)
def test_a_wrong_destination_is_an_error(run, options, message):
    with pytest.raises(runback.Error, match=message):
        export_spans([run._recording], **options)


def test_spans_are_written_through_a_link(run, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "spans.jsonl")
    export_spans([run._recording], file=tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert "resourceSpans" in (tmp_path / "spans.jsonl").read_text()


def test_an_sdk_that_is_off_or_absent_is_an_error(run, exported, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with pytest.raises(runback.Error, match="OTEL_SDK_DISABLED"):
        exported(run)
    monkeypatch.delitem(sys.modules, "runback.interop.otel.span_builder")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(runback.Error, match=r"pip install 'runback\[otel\]'"):
        exported(run)


def test_steps_carry_the_ambient_trace_and_the_export_links_to_it(run, forecast, journal, exported):
    assert "trace_id" not in run.steps[0].facts
    with TracerProvider().get_tracer("app").start_as_current_span("request") as outer:
        forecast("traced")
    context, traced = outer.get_span_context(), journal.show("traced")
    ids = api.format_trace_id(context.trace_id), api.format_span_id(context.span_id)
    assert {(step.facts["trace_id"], step.facts["span_id"]) for step in traced.steps} == {ids}
    spans = spans_in(exported(traced))
    assert {(link["traceId"], link["spanId"]) for s in spans for link in s["links"]} == {ids}
    assert spans[0]["traceId"] != ids[0]
    assert journal.diff("first", "traced").first_difference is None


def test_a_replay_in_another_trace_matches(cli, write):
    write(
        "agent.py",
        """
        import runback
        from opentelemetry.sdk.trace import TracerProvider

        with TracerProvider().get_tracer("app").start_as_current_span("request"):
            print(runback.step(name="double")(lambda n: 2 * n)(4))
        """,
    )
    cli("record", "--", "python", "agent.py")
    assert "trace_id" in runback.Journal().show("last", 1).facts
    assert json.loads(cli("replay", "last", "--json").stdout)["verdict"] == "match"


def test_an_agent_without_opentelemetry_does_not_get_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "opentelemetry.trace")
    assert tracing.current_span_ids() == {}
    assert "opentelemetry.trace" not in sys.modules


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(status=302, headers={"location": "/sign-in"}), r"redirect \(302\) to /sign-in"),
        (Reply(b"\n\x07\x08\x02\x12\x03old"), "rejected 2 spans .*: old"),
        (Reply({"partialSuccess": {"rejectedSpans": "2"}}), "rejected 2 spans"),
    ],
)
def test_a_redirect_or_a_partial_success_is_an_error(run, server, reply, message):
    server.answer = lambda request: reply
    with pytest.raises(runback.Error, match=message):
        export_spans([run._recording], endpoint=server.url)
