"""Google's Agent Development Kit. It writes `{}` for content that it does not capture."""

from __future__ import annotations

from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.providers.loose import as_dict

PREFIXES = ("gcp.vertex.",)

_REQUEST = "gcp.vertex.agent.llm_request"
_RESPONSE = "gcp.vertex.agent.llm_response"
_ARGUMENTS = "gcp.vertex.agent.tool_call_args"
_RESULT = "gcp.vertex.agent.tool_response"


def kind_of(parsed: ParsedSpan) -> str | None:
    if parsed.get(_ARGUMENTS) is not None:
        # After calls in parallel, one more span repeats all their results.
        return OTHER if parsed.get("gen_ai.tool.name") == "(merged tools)" else "tool"
    return None if parsed.get(_REQUEST) is None else "model"


def read(parsed: ParsedSpan) -> None:
    if parsed.kind == "tool" and (parsed.get(_ARGUMENTS), parsed.get(_RESULT)) != ("{}", "{}"):
        parsed.offer_attributes(_ARGUMENTS, _RESULT)
    elif parsed.kind == "model":
        if request := parsed.json(_REQUEST):
            parsed.offer_request(request, _REQUEST)
        response = as_dict(parsed.json(_RESPONSE))
        if "content" in response:
            parsed.offer_response({**response, "candidates": [response]}, _RESPONSE)
