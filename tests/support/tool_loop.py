"""A plain tool loop, and a loopback stand-in for its model that asks for a series of calls."""

import json

import httpx

from tests.support.scripted import model_that
from tests.support.server import Reply


def script(server, *turns):
    """Each turn is a call as `(name, arguments)`, or a list of parallel ones. At the end the model
    repeats all that it was told."""

    def decide(prompt):
        turn = sum(message.role == "assistant" for message in prompt.messages)
        if turn == len(turns):
            return " | ".join(m.text for m in prompt.messages if m.role == "tool")
        calls = turns[turn] if isinstance(turns[turn], list) else [turns[turn]]
        return {"tool_calls": [{"name": name, "arguments": given} for name, given in calls]}

    server.answer = model_that(decide)


def fail_once_at(server, turn):
    """The model fails once at this turn, which ends the run there. A resume asks again."""
    answer = server.answer

    def fail(request):
        if sum(message["role"] == "assistant" for message in request.json["messages"]) < turn:
            return answer(request)
        server.answer = answer
        return Reply({"error": "overloaded"}, status=500)

    server.answer = fail


def _calls_in(response, messages):
    message = response.raise_for_status().json()["choices"][0]["message"]
    messages.append(message)
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def _tell(messages, results):
    for call, result in zip(messages[-1]["tool_calls"], results, strict=True):
        text = result if isinstance(result, str) else json.dumps(result, default=str)
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})


def loop(server, dispatch, *, each=map):
    """`dispatch(name, arguments)` carries a call out. `each` may be a pool's `map`."""
    messages = [{"role": "user", "content": "Go."}]
    with httpx.Client(base_url=server.url, verify=False) as client:
        while True:
            response = client.post("/chat/completions", json={"model": "m", "messages": messages})
            if not (calls := _calls_in(response, messages)):
                return messages[-1]["content"]
            _tell(messages, list(each(dispatch, *zip(*calls, strict=True))))


async def async_loop(server, dispatch):
    import asyncio

    messages = [{"role": "user", "content": "Go."}]
    async with httpx.AsyncClient(base_url=server.url, verify=False) as client:
        while True:
            request = {"model": "m", "messages": messages}
            response = await client.post("/chat/completions", json=request)
            if not (calls := _calls_in(response, messages)):
                return messages[-1]["content"]
            _tell(messages, await asyncio.gather(*(dispatch(*call) for call in calls)))


def tool_steps(journal, run="last"):
    return [step for step in journal.show(run).steps if step.kind == "tool"]
