"""Small conversations to import."""

import json
from pathlib import Path

ORDER = json.dumps({"id": "A-1", "customer": json.dumps({"tier": "gold"}), "note": "one\ntwo"})


def say(role, text):
    return {"role": role, "content": text}


def call(name, result, **arguments):
    """Returns the reply that asks for a tool, and the tool's result."""
    asked = {"id": name, "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": name, "content": result},
    ]


def import_chat(journal, messages, *, tags=None, **fields):
    file = Path("chat.json")
    file.write_text(json.dumps({"messages": messages, **fields}))
    return journal.import_([file], tags=tags).runs[0]


def ticket(journal, request, *, is_refunded=True, tags=None):
    """Imports a refund. One that is not made fails at step 4, and has the reward 0."""
    result = '{"refunded": true}' if is_refunded else "Error: the gift card has expired"
    messages = [
        say("system", "You work at a shop's desk."),
        say("user", request),
        *call("get_order", ORDER, order="A-1"),
        *call("refund", result, order="A-1"),
        say("assistant", "It is refunded." if is_refunded else "I could not refund it."),
    ]
    return import_chat(journal, messages, tags=tags, model="small", reward=int(is_refunded))
