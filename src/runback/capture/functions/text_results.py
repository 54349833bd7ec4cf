"""Fits a person's text to a tool whose result the agent formats before it tells the model.

A shell tool may return `{"output": ..., "returncode": 0}`, and the agent may put those fields into
a template. Plain text from a fork's `result=` or from `runback settle` would break that code.
"""

from __future__ import annotations

from runback.capture.functions import matching
from runback.core.codec import Tree
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.values.nodes import tag_of
from runback.providers import recorded


def shaped_like_results(
    recording: Recording, step: StepRecord, text: str
) -> tuple[Tree, Tree] | None:
    """Puts the text into a recorded result of the tool, in place of its longest text field.

    Returns the new result and the recorded one. Returns None if the agent tells the model whatever
    the tool returns.
    """
    examples = (
        each
        for each in (step, *recording.records)
        if each.name == step.name and each.status == "ok" and "settled" not in each.facts
    )
    example = next(examples, None)
    pattern: Tree = recording.tree_or_none(example.output) if example else None
    fields = pattern["value"] if tag_of(pattern) else pattern
    if example is None or type(fields) is not dict:
        return None
    texts = [name for name, value in fields.items() if type(value) is str]
    told = recorded.result_text_for(recording, example)
    if not texts or told is None or matching.is_rendering(told, fields):
        return None
    place = max(texts, key=lambda name: len(fields[name]))
    if example is not step:
        # Another call's values say nothing about this one.
        fields = {name: type(value)() for name, value in fields.items()}
    return fields | {place: text}, pattern
