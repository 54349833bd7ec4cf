"""Logfire's attributes, and those of Pydantic AI, which writes for it."""

from __future__ import annotations

from runback.interop.spans.conventions import events
from runback.interop.spans.reading import Reading
from runback.interop.spans.span import Event
from runback.interop.spans.values import structured
from runback.providers.loose import as_dict, as_list, as_str, objects


def kind_of(reading: Reading) -> str | None:
    if reading.text("agent_name") and reading.get("logfire.msg", "model_name"):
        return "agent"
    return "model" if "model" in as_dict(structured(reading.get("request_data"))) else None


def read(reading: Reading) -> None:
    if reading.kind == "agent":
        reading.name = reading.name or reading.text("agent_name")
        reading.offer_value("output", reading.get("final_result"), "final_result")
    elif reading.kind == "tool":
        reading.offer_attributes("tool_arguments", "tool_response")
    elif reading.kind == "model":
        listed = objects(reading.json("events"))
        said = [Event(name=as_str(each.get("event.name")), attributes=each) for each in listed]
        events.read_conversation(reading, said, "events")
        offered = as_dict(reading.json("model_request_parameters"))
        groups = (as_list(offered.get(key)) for key in ("function_tools", "output_tools"))
        reading.offer_tools([tool for group in groups for tool in group])
        request = as_dict(reading.json("request_data"))
        if request.keys() & {"messages", "input", "prompt"}:
            reading.offer_request(request, "request_data")
        reading.offer_models(request.get("model"))
        response = as_dict(reading.json("response_data"))
        reading.offer_response(response.get("message"))
        usage = as_dict(response.get("usage"))
        reading.offer_counts(usage.get("prompt_tokens"), usage.get("completion_tokens"))
        reading.offer_counts(usage.get("input_tokens"), usage.get("output_tokens"))
