"""Google's Agent Development Kit. It writes `{}` for content that it does not capture."""

from __future__ import annotations

from runback.interop.spans.reading import OTHER, Reading
from runback.providers.loose import as_dict

_REQUEST, _RESPONSE = "gcp.vertex.agent.llm_request", "gcp.vertex.agent.llm_response"
_ARGUMENTS, _RESULT = "gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.tool_response"


def kind_of(reading: Reading) -> str | None:
    if reading.get(_ARGUMENTS) is not None:
        # After calls in parallel, one more span repeats all their results.
        return OTHER if reading.get("gen_ai.tool.name") == "(merged tools)" else "tool"
    return None if reading.get(_REQUEST) is None else "model"


def read(reading: Reading) -> None:
    if reading.kind == "tool" and (reading.get(_ARGUMENTS), reading.get(_RESULT)) != ("{}", "{}"):
        reading.offer_attributes(_ARGUMENTS, _RESULT)
    elif reading.kind == "model":
        if request := reading.json(_REQUEST):
            reading.offer_request(request, _REQUEST)
        if "content" in (response := as_dict(reading.json(_RESPONSE))):
            reading.offer_response({**response, "candidates": [response]}, _RESPONSE)
