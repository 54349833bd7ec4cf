"""A stock question, asked through the real SDKs, and a loopback stand-in for each of their APIs.

The stand-ins write their responses by hand, so that Runback's own rendering is not tested against
itself. Like the providers, they refuse an id that they did not issue.
"""

import json
from functools import cache
from itertools import count
from urllib.parse import urlsplit

import openai
from google import genai

from tests.support.server import Reply

QUESTION = "How many bolts are there?"
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOL = {"type": "function", "name": "count_stock", "parameters": PARAMETERS}
BOLTS = {"item": "bolts"}


def count_stock(item: str) -> str:
    """Counts an item."""
    return f"{len(item)} {item}"


@cache
def client_of(library, url):
    """Creating a client loads the system's certificates, which takes longer than a whole fork."""
    if library == "ollama":
        import ollama

        return ollama.Client(host=url)
    if library == "openai":
        return openai.OpenAI(base_url=url, api_key="k", max_retries=0)
    return genai.Client(api_key="k", http_options={"base_url": url})


def ollama_chat(url, stream):
    client, messages = client_of("ollama", url), [{"role": "user", "content": QUESTION}]
    while True:
        answer = client.chat("small", messages, tools=[count_stock], stream=stream)
        text, results = "", []
        for part in answer if stream else [answer]:
            text += part.message.content or ""
            for call in part.message.tool_calls or ():
                messages.append({"role": "assistant", "tool_calls": [call]})
                result = count_stock(**call.function.arguments)
                results.append({"role": "tool", "tool_name": call.function.name, "content": result})
        if not results:
            return text
        messages += results


def responses(url, how):
    client = client_of("openai", url).responses
    asked = {"input": QUESTION}
    while True:
        asked |= {"model": "small", "tools": [TOOL]}
        if how == "plain":
            response = client.create(**asked)
        elif how == "stream":
            response = list(client.create(**asked, background=True, stream=True))[-1].response
        elif how == "reconnect":
            with client.create(**asked, background=True, stream=True) as events:
                started = next(events).response
            response = list(client.retrieve(started.id, stream=True, starting_after=0))[-1].response
        else:
            response = client.retrieve(client.create(**asked, background=True).id)
            while response.status in ("queued", "in_progress"):
                response = client.retrieve(response.id)
            response = client.retrieve(response.id) if how == "twice" else response
        if response.status == "failed":
            raise RuntimeError(response.error.code)
        results = []
        for call in response.output:
            if call.type == "function_call":
                output = count_stock(**json.loads(call.arguments))
                results.append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": output}
                )
        if not results:
            return response.output_text
        asked = {"input": results, "previous_response_id": response.id}


def interactions(url, how):
    client = client_of("genai", url)
    asked = {"input": QUESTION}
    while True:
        asked |= {"model": "small", "tools": [TOOL]}
        if how == "stream":
            previous, text, calls = _read_events(client.interactions.create(**asked, stream=True))
        else:
            said = client.interactions.create(**asked, background=how == "poll")
            while said.status == "in_progress":
                said = client.interactions.get(said.id)
            previous, text = said.id, said.output_text
            calls = [(s.id, s.arguments) for s in said.steps if s.type == "function_call"]
        if not calls:
            return text
        results = []
        for call_id, arguments in calls:
            result = count_stock(**arguments)
            results.append({"type": "function_result", "call_id": call_id, "result": result})
        asked = {"input": results, "previous_interaction_id": previous}


def _read_events(events):
    interaction_id, text, calls = None, "", []
    for event in events:
        if event.event_type == "interaction.created":
            interaction_id = event.interaction.id
        elif event.event_type == "step.start" and event.step.type == "function_call":
            calls.append([event.step.id, ""])
        elif event.event_type == "step.delta" and event.delta.type == "arguments_delta":
            calls[-1][1] += event.delta.arguments
        elif event.event_type == "step.delta":
            text += event.delta.text
    return interaction_id, text, [(call_id, json.loads(given)) for call_id, given in calls]


class StandIn:
    """Asks for the stock of bolts, and then repeats the result after its name and instructions."""

    def __init__(self, name="a"):
        self.fails = False
        self._ids = (f"{name}{number}" for number in count())
        self._conversations = {}
        self._responses = {}
        self._polled = set()

    def __call__(self, request):
        url = urlsplit(request.path)
        if request.method == "GET":
            return self._fetch(url.path.rpartition("/")[2], "stream=true" in url.query)
        body = request.json
        if url.path == "/api/chat":
            return self._ollama(body)
        previous = body.get("previous_response_id") or body.get("previous_interaction_id")
        if previous and previous not in self._conversations:
            return _refusal(f"{previous} was not found")
        given = body["input"] if isinstance(body["input"], list) else [body["input"]]
        items = [*self._conversations.get(previous, []), *given]
        if QUESTION not in json.dumps(items[0]):
            return _refusal("the conversation lacks its start")
        steps = [item for item in items if isinstance(item, dict)]
        calls = [s.get("call_id") or s["id"] for s in steps if s.get("type") == "function_call"]
        results = [s for s in steps if s.get("type") in ("function_call_output", "function_result")]
        if [result["call_id"] for result in results] != calls:
            return _refusal("the calls and the results do not agree")
        text = _answer(body, [result.get("output") or result["result"] for result in results])
        build = self._response if url.path.endswith("/responses") else self._interaction
        document, events = build(next(self._ids), text)
        self._conversations[document["id"]] = items + document.get("output", document.get("steps"))
        self._responses[document["id"]] = document, events
        if body.get("stream"):
            return _stream(events)
        return _pending(document) if body.get("background") else document

    def _fetch(self, response_id, is_streamed):
        if response_id not in self._responses:
            return _refusal(f"{response_id} was not found")
        document, events = self._responses[response_id]
        if is_streamed:
            return _stream(events[1:])
        is_first = response_id not in self._polled
        self._polled.add(response_id)
        return _pending(document) if is_first else document

    def _response(self, tag, text):
        item = {"type": "function_call", "id": f"fc_{tag}", "call_id": f"call_{tag}"}
        item |= {"name": "count_stock", "arguments": json.dumps(BOLTS)}
        if text:
            part = {"type": "output_text", "text": text, "annotations": []}
            item = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": [part]}
        usage = {"input_tokens": 10, "output_tokens": 3}
        document = {"id": f"resp_{tag}", "status": "completed", "output": [item], "usage": usage}
        if self.fails:
            error = {"code": "server_error", "message": "Try again."}
            document |= {"status": "failed", "output": [], "usage": None, "error": error}
        return document, [
            {"type": "response.created", "response": _pending(document)},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": f"response.{document['status']}", "response": document},
        ]

    def _interaction(self, tag, text):
        step = {"type": "function_call", "id": f"call_{tag}", "name": "count_stock"}
        start, step = step | {"arguments": {}}, step | {"arguments": BOLTS}
        deltas = [
            {"type": "arguments_delta", "arguments": each} for each in ('{"item":', '"bolts"}')
        ]
        if text:
            deltas = [{"type": "text", "text": each} for each in (text[:3], text[3:])]
            start, step = {"type": "model_output"}, {"type": "model_output", "content": deltas}
        usage = {"total_input_tokens": 10, "total_output_tokens": 2, "total_thought_tokens": 1}
        status = "completed" if text else "requires_action"
        ending = {"id": f"v1_{tag}", "status": status, "usage": usage}
        return ending | {"steps": [step]}, [
            {"event_type": "interaction.created", "interaction": _pending(ending)},
            {"event_type": "step.start", "index": 0, "step": start},
            *({"event_type": "step.delta", "index": 0, "delta": delta} for delta in deltas),
            {"event_type": "step.stop", "index": 0},
            {"event_type": "interaction.completed", "interaction": ending},
        ]

    def _ollama(self, body):
        turns = body["messages"]
        system = next((turn["content"] for turn in turns if turn["role"] == "system"), None)
        results = [turn["content"] for turn in turns if turn["role"] == "tool"]
        text = _answer(body | {"instructions": system}, results)
        message = {"role": "assistant", "content": text}
        if not text:
            function = {"index": 0, "name": "count_stock", "arguments": BOLTS}
            message["tool_calls"] = [{"id": f"call_{next(self._ids)}", "function": function}]
        ending = {"model": body["model"], "done": True, "prompt_eval_count": 10, "eval_count": 3}
        if not body["stream"]:
            return ending | {"message": message}
        lines = [
            {"model": body["model"], "done": False, "message": message},
            ending | {"message": {"role": "assistant", "content": ""}},
        ]
        if self.fails:
            lines[1] = {"error": "an error was encountered while running the model"}
        chunks = (f"{json.dumps(line)}\n".encode() for line in lines)
        return Reply(chunks, headers={"content-type": "application/x-ndjson"})


def _answer(body, results):
    instructions = body.get("instructions") or body.get("system_instruction") or "says"
    return f"{body['model']} {instructions} {results[-1]}" if results else ""


def _pending(document):
    return {"id": document["id"], "status": "in_progress", "output": [], "steps": []}


def _refusal(message):
    return Reply({"error": {"message": message, "code": "not_found"}}, 400)


def _stream(events):
    chunks = (
        f"event: {event.get('type') or event['event_type']}\ndata: {json.dumps(event)}\n\n".encode()
        for event in events
    )
    return Reply(chunks, headers={"content-type": "text/event-stream"})
