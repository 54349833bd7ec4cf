"""A loopback stand-in for a judge's model, in the formats of OpenAI and Anthropic."""

import json
import re

from tests.support.server import completion


class StandInJudge:
    """`decide` gets the transcript, and returns the keys of the reply that differ from a yes."""

    def __init__(self, server):
        self.decide = lambda transcript: {}
        self.received = server.received
        self.model = f"umpire@{server.url}/v1"
        server.answer = self._answer

    def _answer(self, request):
        body = request.json
        instructions = body.get("system") or body["messages"][0]["content"]
        code = re.search(r"Your code is (\w+)", instructions)[1]
        reply = {"reason": "It paid.", "steps": [1], "answer": "yes", "code": code}
        reply |= self.decide(body["messages"][-1]["content"])
        text = f"```json\n{json.dumps(reply)}\n```"
        if not request.path.endswith("/messages"):
            return completion(text, body["model"])
        content = [{"type": "text", "text": text}]
        usage = {"input_tokens": 10, "output_tokens": 3}
        return {"type": "message", "role": "assistant", "content": content, "usage": usage}
