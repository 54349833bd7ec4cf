"""Logfire's attributes, and those of Pydantic AI, which writes for it."""

from __future__ import annotations

from runback.interop.spans.conventions import events
from runback.interop.spans.parsed_span import ParsedSpan
from runback.interop.spans.span import SpanEvent
from runback.providers.loose import as_dict, as_list, as_str, objects, structured

PREFIXES = (
    "agent_name",
    "final_result",
    "tool_",
    "events",
    "model_request_parameters",
    "request_data",
    "response_data",
)


def kind_of(parsed: ParsedSpan) -> str | None:
    if parsed.text("agent_name") and parsed.get("logfire.msg", "model_name"):
        return "agent"
    return "model" if "model" in as_dict(structured(parsed.get("request_data"))) else None


def read(parsed: ParsedSpan) -> None:
    if parsed.kind == "agent":
        parsed.name = parsed.name or parsed.text("agent_name")
        parsed.offer_value("output", parsed.get("final_result"), "final_result")
    elif parsed.kind == "tool":
        parsed.offer_attributes("tool_arguments", "tool_response")
    elif parsed.kind == "model":
        listed = objects(parsed.json("events"))
        said = [SpanEvent(name=as_str(each.get("event.name")), attributes=each) for each in listed]
        events.read_conversation(parsed, said, "events")
        offered = as_dict(parsed.json("model_request_parameters"))
        groups = (as_list(offered.get(key)) for key in ("function_tools", "output_tools"))
        parsed.offer_tools([tool for group in groups for tool in group])
        request = as_dict(parsed.json("request_data"))
        if request.keys() & {"messages", "input", "prompt"}:
            parsed.offer_request(request, "request_data")
        parsed.offer_models(request.get("model"))
        response = as_dict(parsed.json("response_data"))
        parsed.offer_response(response.get("message"))
        usage = as_dict(response.get("usage"))
        parsed.offer_counts(usage.get("prompt_tokens"), usage.get("completion_tokens"))
        parsed.offer_counts(usage.get("input_tokens"), usage.get("output_tokens"))
