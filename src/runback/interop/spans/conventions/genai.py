"""OpenTelemetry's conventions for generative AI, as attributes."""

from __future__ import annotations

from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.values import with_prefix
from runback.providers.loose import structured

PREFIXES = ("gen_ai.",)

_MEMORY_WRITES = (
    "create_memory",
    "update_memory",
    "upsert_memory",
    "delete_memory",
    "create_memory_store",
    "delete_memory_store",
)
_OPERATIONS = {
    **dict.fromkeys(("chat", "text_completion", "generate_content"), "model"),
    **dict.fromkeys(("embeddings", "retrieval"), "retrieval"),
    **dict.fromkeys(("create_agent", "invoke_workflow", "plan", "chain", "agent_step"), OTHER),
    **dict.fromkeys(("search_memory", *_MEMORY_WRITES), "memory"),
    "execute_tool": "tool",
    "invoke_agent": "agent",
}
_VERCEL_SCOPE = "gen_ai"
_INPUT = "gen_ai.input.messages"
_OUTPUT = "gen_ai.output.messages"
_TOOLS = "gen_ai.tool.definitions"
_RECORDS = "gen_ai.memory.records"
_CACHED = (
    ("cache_read.input_tokens", "cache_read_input_tokens"),
    ("cache_creation.input_tokens", "cache_write.input_tokens", "cache_creation_input_tokens"),
)


def kind_of(parsed: ParsedSpan) -> str | None:
    if operation := parsed.text("gen_ai.operation.name"):
        return _OPERATIONS.get(operation)
    return "tool" if parsed.text("gen_ai.tool.name") else None


def likely_kind(parsed: ParsedSpan) -> str | None:
    """Guesses the kind of a span from before the conventions required an operation name."""
    signs = ("gen_ai.request.model", "gen_ai.response.model", "gen_ai.prompt", "gen_ai.usage.")
    return "model" if any(key.startswith(signs) for key in parsed.attributes) else None


def read(parsed: ParsedSpan) -> None:
    parsed.offer_models(parsed.get("gen_ai.request.model"), parsed.get("gen_ai.response.model"))
    parsed.offer_counts(
        parsed.get("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        parsed.get("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        *(parsed.get(*(f"gen_ai.usage.{name}" for name in names)) for names in _CACHED),
    )
    if parsed.kind == "model":
        instructions = structured(parsed.content("gen_ai.system_instructions"))
        if isinstance(instructions, str) and instructions.startswith("[{"):
            instructions = parsed.json("gen_ai.system_instructions")
        prompt = read_prompt(parsed.json(_INPUT), instructions, known=parsed.known_messages)
        parsed.offer_prompt(prompt, _INPUT)
        parsed.offer_reply(read_reply(parsed.json(_OUTPUT)), _OUTPUT)
        parsed.offer_tools(parsed.json(_TOOLS), _TOOLS)
        parsed.offer_settings(with_prefix(parsed.attributes, "gen_ai.request"))
    elif parsed.kind == "tool":
        parsed.name = parsed.name or parsed.text("gen_ai.tool.name")
        parsed.call_id = parsed.call_id or parsed.text("gen_ai.tool.call.id")
        if parsed.span.scope == _VERCEL_SCOPE:
            parsed.offer_json_output("gen_ai.tool.call.result")
        parsed.offer_attributes("gen_ai.tool.call.arguments", "gen_ai.tool.call.result")
    else:
        if parsed.kind == "agent":
            parsed.name = parsed.name or parsed.text("gen_ai.agent.name")
        elif parsed.kind == "retrieval":
            parsed.offer_attributes("gen_ai.retrieval.query.text", "gen_ai.retrieval.documents")
        elif parsed.get("gen_ai.operation.name") in _MEMORY_WRITES:
            parsed.effect = True
            parsed.offer_value("input", parsed.content(_RECORDS), _RECORDS)
        elif parsed.kind == "memory":
            parsed.offer_attributes("gen_ai.memory.query.text", _RECORDS)
        parsed.offer_attributes(_INPUT, _OUTPUT)
