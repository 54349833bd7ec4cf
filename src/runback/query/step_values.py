"""Reads model requests and checkpoints in a form that can be compared between runs."""

from __future__ import annotations

from runback.core.codec import Tree
from runback.core.compare.difference import Difference, first_difference
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.providers.recorded import prompt_of

CHANGES_SHOWN = 20


def first_differences(before: Tree, after: Tree, root: tuple[str, ...] = ()) -> list[Difference]:
    """Returns the places at which two values differ, up to `CHANGES_SHOWN` of them."""
    found: list[Difference] = []

    def note(path: str, expected: Tree, got: Tree) -> bool:
        found.append(Difference(path, expected, got))
        return len(found) < CHANGES_SHOWN

    first_difference(before, after, root, note)
    return found


def state_at(run: Recording, checkpoint: StepRecord) -> Tree:
    """Returns the state that the agent continued with: its own, unless a fork edited it."""
    edited = run.tree(checkpoint.output)
    return run.tree(checkpoint.input).get("state") if edited is None else edited


def aspects_of(run: Recording, step: StepRecord) -> dict[str, Tree]:
    """Splits a model request into its model, settings, instructions, tools and messages."""
    prompt = prompt_of(run, step)
    if not prompt:
        return _aspects_of_arguments(run.tree_or_none(step.input))
    messages = [
        {
            "role": message.role,
            "text": message.text,
            "calls": [{"name": c.name, "arguments": c.arguments} for c in message.tool_calls],
        }
        for message in prompt.messages
        if message.role != "system"
    ]
    return {
        "model": prompt.model,
        "settings": prompt.settings,
        "instructions": "\n".join(m.text for m in prompt.messages if m.role == "system"),
        "tools": list(prompt.tools),
        "messages": messages,
    }


def _aspects_of_arguments(arguments: Tree) -> dict[str, Tree]:
    """A function decorated as a model has no known API, so its parameter names are the guide."""
    rest = dict(arguments) if type(arguments) is dict else {"messages": arguments}
    instructions = [rest.pop(name) for name in ("system", "instructions") if name in rest]
    messages = rest.get("messages")
    if type(messages) is list:
        instructions += [message for message in messages if _is_system(message)]
        rest["messages"] = [message for message in messages if not _is_system(message)]
    return {
        "model": rest.pop("model", None),
        "settings": {name: rest.pop(name, None) for name in ("temperature", "top_p", "max_tokens")},
        "instructions": instructions,
        "tools": rest.pop("tools", None),
        "messages": rest,
    }


def _is_system(message: Tree) -> bool:
    return type(message) is dict and message.get("role") == "system"
