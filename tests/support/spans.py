"""Small traces in each file format and convention, all of one made-up conversation."""

import json

from runback.interop.spans import assemble, read_documents

TRACE = "0af7651916cd43dd8448eb211c80319c"
START = 1_750_000_000_000_000
"""Microseconds."""

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
FUNCTION = {"name": "weather", "arguments": '{"city": "Tromsø"}'}
CALL = {"id": "call_1", "type": "function", "function": FUNCTION}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather in Tromsø?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Sleet", "tool_call_id": "call_1"},
]
REPLY = {"role": "assistant", "content": "Sleet."}


def value(item):
    match item:
        case bool():
            return {"boolValue": item}
        case int():
            return {"intValue": str(item)}
        case float():
            return {"doubleValue": item}
        case list():
            return {"arrayValue": {"values": [value(each) for each in item]}}
        case dict():
            return {"kvlistValue": {"values": pairs(item)}}
    return {} if item is None else {"stringValue": item}


def pairs(attributes):
    return [{"key": key, "value": value(item)} for key, item in attributes.items()]


def span(number, attributes=None, *, parent=None, events=(), name="span", **fields):
    """In OTLP. It begins `number` milliseconds into the trace."""
    return {
        "traceId": TRACE,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str((START + number * 1000) * 1000),
        "endTimeUnixNano": str((START + 10**6) * 1000),
        "attributes": pairs(attributes or {}),
        "events": [{"name": name, "attributes": pairs(said)} for name, said in events],
        **fields,
    }


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"scope": {"name": "lab"}, "spans": list(spans)}]}]}


def logs(number, events):
    ids = {"traceId": TRACE, "spanId": f"{number:016x}", "timeUnixNano": str(START * 1000)}
    records = [{**ids, "eventName": name, "body": value(body)} for name, body in events]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def chat(sent=None, generated=None, **more):
    counts = {"gen_ai.usage.input_tokens": sent, "gen_ai.usage.output_tokens": generated}
    given = {key: count for key, count in counts.items() if count is not None}
    return {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m-1", **given, **more}


def tool(name, **more):
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, **more}


def agent(name, **more):
    return {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name, **more}


def talk(messages, reply):
    return {
        "gen_ai.input.messages": json.dumps(messages),
        "gen_ai.output.messages": json.dumps([reply]),
    }


def trace_of(*documents):
    [trace] = assemble(read_documents(list(documents)))
    return trace


def totals(trace):
    chats = [step.chat for step in trace.steps if step.chat]
    counts = [[each.input_tokens for each in chats], [each.output_tokens for each in chats]]
    return tuple(sum(filter(None, side)) if any(side) else None for side in counts)
