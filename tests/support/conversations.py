"""Builds small conversations, and imports them as runs with a reward."""

import itertools
import json

from tests.support.trajectories import save

_files = itertools.count()


def user(text):
    return [{"role": "user", "content": text}]


def says(text):
    return [{"role": "assistant", "content": text}]


def calls(name, arguments, result="done"):
    """`arguments` may be text that is not JSON. With the result None, the call is unanswered."""
    given = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": given}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    if result is not None:
        content = result if isinstance(result, str) else json.dumps(result)
        messages.append({"role": "tool", "tool_call_id": "c", "content": content})
    return messages


def conversation(*parts, request="Look after ticket T-4410.", system="You run a help desk."):
    return [{"role": "system", "content": system}, *user(request), *itertools.chain(*parts)]


def add_runs(journal, *runs):
    """Each run is its task, its reward and its messages. Returns the runs' ids."""
    file = next(_files)
    records = [
        {"task_id": task, "trial": f"{file}-{index}", "reward": reward, "traj": messages}
        for index, (task, reward, messages) in enumerate(runs)
    ]
    journal.import_(save(f"runs-{file}.json", records))
    ids = {run.tags.get("trial"): run.id for run in journal.runs()}
    return [ids[record["trial"]] for record in records]
