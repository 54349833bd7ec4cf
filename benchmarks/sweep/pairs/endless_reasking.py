"""The model is asked again until its answer parses. The twin asks three times."""

import itertools
import json

from openai import OpenAI

KIND = "loop"


def route(attempts):
    client = OpenAI()
    for _ in attempts:
        reply = client.chat.completions.create(
            model="gpt-4o-mini",
            messages=[{"role": "user", "content": "Which team handles a double charge?"}],
            response_format={"type": "json_object"},
        )
        try:
            return json.loads(reply.choices[0].message.content or "")["team"]
        except (ValueError, KeyError):
            continue
    raise RuntimeError("The model named no team.")


def buggy():
    return route(itertools.count())


def fixed():
    return route(range(3))
