"""One small story, a refund, in each trajectory format."""

import json
from pathlib import Path

from runback.core.settings import DEFAULTS
from runback.interop.storing import store_trace
from runback.interop.traces import Trace

POLICY, ASKED = "Refund only what was paid.", "Refund order 7, for Zoë."
ORDER, CONFIRM = '{"order": "7", "cents": 900}', "That is $9. Shall I?"
DONE = "Refunded."


def called(name, arguments, id="call_1"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": id, "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def openai(asked=ASKED):
    """Steps: model, find_order, model, user, model, refund, model. The call ids repeat."""
    return [
        {"role": "system", "content": POLICY},
        {"role": "user", "content": asked},
        called("find_order", {"order": "7"}),
        {"role": "tool", "tool_call_id": "call_1", "content": ORDER},
        {"role": "assistant", "content": CONFIRM},
        {"role": "user", "content": "Yes."},
        called("refund", {"order": "7", "cents": 900}),
        {"role": "tool", "tool_call_id": "call_1", "content": "ok"},
        {"role": "assistant", "content": DONE},
    ]


def anthropic():
    def uses(name, given):
        return {"type": "tool_use", "id": "toolu_1", "name": name, "input": given}

    def gets(content):
        block = {"type": "tool_result", "tool_use_id": "toolu_1", "content": content}
        return {"role": "user", "content": [block]}

    thought = {"type": "thinking", "thinking": "Look it up.", "signature": "x"}
    return {
        "model": "shop-1",
        "system": [{"type": "text", "text": POLICY}],
        "tools": [{"name": "refund", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": ASKED},
            {
                "role": "assistant",
                "content": [thought, uses("find_order", {"order": "7"})],
                "usage": {"input_tokens": 4, "cache_read_input_tokens": 6, "output_tokens": 2},
            },
            gets([{"type": "text", "text": ORDER}]),
            {"role": "assistant", "content": [{"type": "text", "text": CONFIRM}]},
            {"role": "user", "content": "Yes."},
            {"role": "assistant", "content": [uses("refund", {"order": "7", "cents": 900})]},
            gets("ok"),
            {"role": "assistant", "content": DONE},
        ],
    }


def tau(task=3, reward=0.0):
    return {"task_id": task, "trial": 1, "reward": reward, "info": {"task": {}}, "traj": openai()}


def atif():
    def acts(name, arguments, result):
        return {
            "source": "agent",
            "message": "",
            "tool_calls": [{"tool_call_id": "c", "function_name": name, "arguments": arguments}],
            "observation": {"results": [result]},
        }

    counted = {"prompt_tokens": 10, "completion_tokens": 2}
    steps = [
        {"source": "system", "message": POLICY},
        {"source": "user", "message": ASKED},
        {
            **acts("find_order", {"order": "7"}, {"source_call_id": "c", "content": ORDER}),
            "metrics": counted,
            "timestamp": "2026-01-05T10:00:00Z",
        },
        {"source": "agent", "message": CONFIRM},
        {"source": "user", "message": "Yes."},
        acts("refund", {"order": "7", "cents": 900}, {"content": "ok"}),
        {"source": "agent", "message": DONE},
    ]
    return {
        "schema_version": "ATIF-v1.6",
        "session_id": "session-1",
        "agent": {"name": "shop", "version": "1", "model_name": "shop-1"},
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
    }


def codex():
    def says(role, text):
        kind = "output_text" if role == "assistant" else "input_text"
        content = [{"type": kind, "text": text}]
        return "response_item", {"type": "message", "role": role, "content": content}

    def calls(name, arguments):
        call = {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
        return "response_item", {**call, "call_id": "c"}

    def gets(output):
        return "response_item", {"type": "function_call_output", "call_id": "c", "output": output}

    usage = {"input_tokens": 10, "output_tokens": 2}
    info = {"total_token_usage": usage, "last_token_usage": usage}
    lines = [
        ("session_meta", {"id": "thread-1", "base_instructions": {"text": POLICY}}),
        ("event_msg", {"type": "task_started"}),
        ("turn_context", {"model": "shop-1"}),
        says("user", ASKED),
        ("event_msg", {"type": "user_message", "message": ASKED}),
        ("event_msg", {"type": "token_count", "info": None}),
        ("response_item", {"type": "reasoning", "summary": [], "encrypted_content": "x"}),
        calls("find_order", {"order": "7"}),
        gets(ORDER),
        ("event_msg", {"type": "token_count", "info": info}),
        says("assistant", CONFIRM),
        ("event_msg", {"type": "token_count", "info": info}),
        says("user", "Yes."),
        calls("refund", {"order": "7", "cents": 900}),
        gets("ok"),
        says("assistant", DONE),
        ("event_msg", {"type": "task_complete"}),
    ]
    return [
        {"timestamp": f"2026-01-05T10:00:{second:02}.000Z", "type": kind, "payload": payload}
        for second, (kind, payload) in enumerate(lines)
    ]


def codex_exec():
    command = {"id": "item_0", "type": "command_execution", "command": "make test"}
    failed = {"aggregated_output": "1 failed", "exit_code": 2, "status": "failed"}
    return [
        {"type": "thread.started", "thread_id": "thread-2"},
        {"type": "turn.started"},
        {"type": "item.started", "item": {**command, "status": "in_progress"}},
        {"type": "item.completed", "item": {**command, **failed}},
        {"type": "item.completed", "item": {"id": "item_1", "type": "agent_message", "text": DONE}},
        {"type": "turn.completed", "usage": {"input_tokens": 50, "output_tokens": 5}},
    ]


def save(name, document):
    """A name that ends in `.jsonl` gets one item a line."""
    file = Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".jsonl":
        text = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in document)
    else:
        text = json.dumps(document, indent=1, ensure_ascii=False)
    file.write_text(text, encoding="utf-8")
    return file


def imported(journal, document, name="trace.json"):
    (run,) = journal.import_(save(name, document)).runs
    return journal.show(run)


def stored(journal, *steps):
    trace = Trace(source_id=None, format="test", name="agent", steps=list(steps))
    store_trace(journal._store, "run", trace, {}, DEFAULTS)
    return journal.describe("run")


def claude_line(kind, uuid, parent, content, *, message=None, **fields):
    return {
        "type": kind,
        "uuid": uuid,
        "parentUuid": parent,
        "sessionId": "session-1",
        "isSidechain": False,
        "timestamp": "2026-01-05T10:00:00.000Z",
        "message": {"role": kind, "content": content, **(message or {})},
        **fields,
    }


def claude_answer(uuid, parent, block, *, id=None, output_tokens=2, **fields):
    """One line of an answer whose prompt has 10 tokens."""
    usage = {
        "input_tokens": 1,
        "cache_read_input_tokens": 6,
        "cache_creation_input_tokens": 3,
        "output_tokens": output_tokens,
    }
    if isinstance(block, str):
        block = {"type": "text", "text": block}
    message = {"id": id or f"msg_{uuid}", "model": "shop-1", "usage": usage}
    return claude_line("assistant", uuid, parent, [block], message=message, **fields)


def claude_call(name, arguments, id):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def claude_result(uuid, parent, call, content, **block):
    result = {"type": "tool_result", "tool_use_id": call, "content": content, **block}
    return claude_line("user", uuid, parent, [result])


def claude_code():
    thought = {"type": "thinking", "thinking": "Look it up.", "signature": "x"}
    return [
        {"type": "summary", "summary": "A refund", "leafUuid": "a5"},
        claude_line("user", "u1", None, ASKED),
        claude_answer("a1", "u1", thought, id="msg_1", output_tokens=1),
        claude_answer("a2", "a1", claude_call("find_order", {"order": "7"}, "t1"), id="msg_1"),
        claude_result("r1", "a2", "t1", ORDER),
        claude_answer("a3", "r1", CONFIRM),
        claude_line("user", "u2", "a3", "Yes."),
        claude_answer("a4", "u2", claude_call("refund", {"order": "7", "cents": 900}, "t2")),
        claude_result("r2", "a4", "t2", [{"type": "text", "text": "ok"}]),
        claude_answer("a5", "r2", DONE),
    ]


def prompt(step):
    return [message["content"] for message in step.input["body"]["messages"]]


def tokens(journal, run):
    usage = journal.describe(run)["usage"]
    return usage["input_tokens"], usage["output_tokens"]
