"""Mozilla's any-agent. Only the first call of a run has its prompt."""

from __future__ import annotations

from runback.interop.spans.parsed_span import ParsedSpan
from runback.interop.spans.prompts import read_reply
from runback.providers.loose import is_truncated, objects, parse, structured

PREFIXES = ("gen_ai.output", "gen_ai.tool.args", "gen_ai.operation.")

_OUTPUT = "gen_ai.output"


def kind_of(parsed: ParsedSpan) -> str | None:
    return "model" if parsed.get("gen_ai.operation.name") == "call_llm" else None


def read(parsed: ParsedSpan) -> None:
    output = parsed.get(_OUTPUT)
    if parsed.kind == "tool":
        parsed.offer_attributes("gen_ai.tool.args", _OUTPUT)
        if isinstance(output, str) and parsed.get("gen_ai.output.type") == "json":
            parsed.output = parse(output, output)
    elif parsed.kind == "model" and output is not None:
        calls = [
            {"name": call["tool.name"], "arguments": call.get("tool.args")}
            for call in objects(structured(output))
            if "tool.name" in call
        ]
        said = {"tool_calls": calls} if calls else {"content": output}
        reply = read_reply({"role": "assistant", **said})
        if is_truncated(output):
            reply.lacks.append("its reply is cut off")
        parsed.offer_reply(reply, _OUTPUT)
