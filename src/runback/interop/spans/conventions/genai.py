"""OpenTelemetry's conventions for generative AI, as attributes."""

from __future__ import annotations

from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.reading import OTHER, Reading
from runback.interop.spans.values import below, structured

_MEMORY_WRITES = (
    *("create_memory", "update_memory", "upsert_memory", "delete_memory"),
    *("create_memory_store", "delete_memory_store"),
)
_OPERATIONS = {
    **dict.fromkeys(("chat", "text_completion", "generate_content"), "model"),
    **dict.fromkeys(("embeddings", "retrieval"), "retrieval"),
    **dict.fromkeys(("create_agent", "invoke_workflow", "plan", "chain"), OTHER),
    **dict.fromkeys(("search_memory", *_MEMORY_WRITES), "memory"),
    "execute_tool": "tool",
    "invoke_agent": "agent",
}
_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_TOOLS = "gen_ai.tool.definitions"
_RECORDS = "gen_ai.memory.records"
_CACHED = (
    ("cache_read.input_tokens", "cache_read_input_tokens"),
    ("cache_creation.input_tokens", "cache_write.input_tokens", "cache_creation_input_tokens"),
)


def kind_of(reading: Reading) -> str | None:
    if operation := reading.text("gen_ai.operation.name"):
        return _OPERATIONS.get(operation)
    return "tool" if reading.text("gen_ai.tool.name") else None


def likely_kind(reading: Reading) -> str | None:
    """For spans from before the operation's name was required."""
    signs = ("gen_ai.request.model", "gen_ai.response.model", "gen_ai.prompt", "gen_ai.usage.")
    return "model" if any(key.startswith(signs) for key in reading.attributes) else None


def read(reading: Reading) -> None:
    reading.offer_models(reading.get("gen_ai.request.model"), reading.get("gen_ai.response.model"))
    reading.offer_counts(
        reading.get("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        reading.get("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        *(reading.get(*(f"gen_ai.usage.{name}" for name in names)) for names in _CACHED),
    )
    if reading.kind == "model":
        instructions = structured(reading.content("gen_ai.system_instructions"))
        if isinstance(instructions, str) and instructions.startswith("[{"):
            instructions = reading.json("gen_ai.system_instructions")
        reading.offer_prompt(read_prompt(reading.json(_INPUT), instructions), _INPUT)
        reading.offer_reply(read_reply(reading.json(_OUTPUT)), _OUTPUT)
        reading.offer_tools(reading.json(_TOOLS), _TOOLS)
        reading.offer_settings(below(reading.attributes, "gen_ai.request"))
    elif reading.kind == "tool":
        reading.name = reading.name or reading.text("gen_ai.tool.name")
        reading.call_id = reading.call_id or reading.text("gen_ai.tool.call.id")
        reading.offer_attributes("gen_ai.tool.call.arguments", "gen_ai.tool.call.result")
    else:
        if reading.kind == "agent":
            reading.name = reading.name or reading.text("gen_ai.agent.name")
        elif reading.kind == "retrieval":
            reading.offer_attributes("gen_ai.retrieval.query.text", "gen_ai.retrieval.documents")
        elif reading.get("gen_ai.operation.name") in _MEMORY_WRITES:
            reading.effect = True
            reading.offer_value("input", reading.content(_RECORDS), _RECORDS)
        elif reading.kind == "memory":
            reading.offer_attributes("gen_ai.memory.query.text", _RECORDS)
        reading.offer_attributes(_INPUT, _OUTPUT)
