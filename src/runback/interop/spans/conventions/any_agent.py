"""Mozilla's any-agent. Only the first call of a run has its prompt."""

from __future__ import annotations

from runback.interop.spans.prompts import read_reply
from runback.interop.spans.reading import Reading
from runback.interop.spans.values import is_cut_off, structured
from runback.providers.loose import objects, parse

_OUTPUT = "gen_ai.output"


def kind_of(reading: Reading) -> str | None:
    return "model" if reading.get("gen_ai.operation.name") == "call_llm" else None


def read(reading: Reading) -> None:
    output = reading.get(_OUTPUT)
    if reading.kind == "tool":
        reading.offer_attributes("gen_ai.tool.args", _OUTPUT)
        if isinstance(output, str) and reading.get("gen_ai.output.type") == "json":
            reading.output = parse(output, output)
    elif reading.kind == "model" and output is not None:
        calls = [
            {"name": call["tool.name"], "arguments": call.get("tool.args")}
            for call in objects(structured(output))
            if "tool.name" in call
        ]
        said = {"tool_calls": calls} if calls else {"content": output}
        reply = read_reply({"role": "assistant", **said})
        if is_cut_off(output):
            reply.lacks.append("its reply is cut off")
        reading.offer_reply(reply, _OUTPUT)
