"""Reads from an imported run the user's turns and the tools' results, to supply to an agent."""

from __future__ import annotations

from runback.core.codec import Tree
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.redaction import with_readable_placeholders
from runback.core.replay.modes.conversation_fork import Conversation, KnownResult, UserTurn
from runback.providers.loose import show
from runback.providers.recorded import prompt_of, requests_of
from runback.providers.results import results_in


def conversation_of(recording: Recording) -> Conversation:
    """Takes each from its steps, or from the prompts if the trace has no steps for it."""
    lengths = {step.number: len(sent.messages.items) for step, _, sent in requests_of(recording)}
    request = recording.step(max(lengths, key=lengths.__getitem__, default=None))
    prompt = prompt_of(recording, request) if request else None
    messages = prompt.messages if prompt else ()

    human = [step for step in recording.records if step.kind == "human"]
    turns = [UserTurn(_text(recording.tree_or_none(step.output)), step.number) for step in human]
    said = [message.text for message in messages if message.role == "user"]
    opening = recording.tree_or_none(recording.opening.input)
    if said and not human:
        turns = [UserTurn(_text(text), 0) for text in said]
    elif opening:
        turns.insert(0, UserTurn(_text(opening), 0))

    tools = [step for step in recording.records if step.kind in ("tool", "retrieval")]
    results = [_result_of(recording, step) for step in tools if _is_whole(recording, step)]
    if request:
        with_steps = {known.name for known in results}
        for told in reversed(list(results_in(recording.tree(request.input)["body"]))):
            if told.call and told.call.name not in with_steps:
                results.append(
                    KnownResult(told.call.name, told.call.arguments, _text(told.text), 0)
                )
    return Conversation(turns, results)


def _is_whole(recording: Recording, step: StepRecord) -> bool:
    if step.facts.get("fidelity", "replayable") != "replayable":
        return False
    return recording.has(step.input) and recording.has(step.error or step.output)


def _result_of(recording: Recording, step: StepRecord) -> KnownResult:
    """An error is supplied as the text that the model saw. The agent may not expect a raise."""
    result = str(recording.value(step.error)) if step.error else recording.tree(step.output)
    return KnownResult(step.name, recording.tree(step.input), _text(result), step.number)


def _text(content: Tree) -> str:
    """The text goes to a live model, and a placeholder is never sent."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if content and is_parts and all(part.get("type") == "text" for part in content):
        content = "\n".join(str(part.get("text")) for part in content)
    return with_readable_placeholders(show(content))
