"""Refuses, before anything runs, a fork that cannot do what it was asked."""

from __future__ import annotations

import json

from runback.core.codec import parse, serialise
from runback.core.errors import Error
from runback.core.log.cache_hits import DSPY_FORMAT, dspy_entry
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.vocabulary import MARKER_KINDS
from runback.core.replay.changes import Change, edited_state


def steps_around(recording: Recording, number: int) -> list[StepRecord]:
    return list(ancestors(recording.timeline.steps, recording.timeline.steps[number]))


def require_change(change: Change) -> None:
    if not change.parts():
        raise Error(
            "A fork needs a change.",
            "Give `result=`, `state=`, `model=`, `set=`, `instructions=`, `resample=True`, "
            "`refresh=`, `fresh=True`, `fault=`, `tool=`, `policy=` or `code=True`.",
        )
    if change.fresh and change.allow_effects:
        raise Error(
            "`fresh=True` performs no effect, so it cannot take `allow_effects=True`.",
            "To run the agent for real, record a new run.",
        )
    if change.fault and (len(change.parts()) > 1 or change.allow_effects or change.reads):
        raise Error(
            "A fork with a fault changes nothing else, and reaches no service but the model.",
            "Give `fault=` alone.",
        )
    if change.state and change.result is not None:
        raise Error("`result=` and `state=` both give that step its result.", "Leave one out.")


def check_change(recording: Recording, change: Change) -> None:
    require_change(change)
    recording.require_content()
    result_at_position(recording, change)
    if change.result is not None:
        _require_reachable(recording, recording.timeline.steps[change.at])
        _require_cache_entry(recording, recording.timeline.steps[change.at], change.result)
    for name in change.refresh:
        steps = [step for step in recording.records if step.name == name]
        if steps and all(map(_is_labelled_effect, steps)):
            replacement = json.dumps({name: "module:function"}, ensure_ascii=False)
            raise Error(
                f"{name} is an effect, and `refresh=` runs only reads again.",
                f"If it only reads, say so in runback.toml, and use: `tool={replacement}`",
            )
    for around in steps_around(recording, change.at):
        if _is_labelled_effect(around) and not (change.allow_effects or recording.launch.imported):
            raise Error(
                f"Step {change.at} lies inside the effect {around.name}, which would run again.",
                f"Fork at step {around.number} instead, or pass `allow_effects=True`.",
            )


def _is_labelled_effect(step: StepRecord) -> bool:
    return step.effect and "unlabelled" not in step.facts


def _require_reachable(recording: Recording, step: StepRecord) -> None:
    """Raises an error if the step returns nothing to the agent that a result could replace."""
    place = f"Step {step.number} ({step.name})"
    if step.kind in MARKER_KINDS and "has_state" not in step.facts:
        raise Error(
            f"{place} returns nothing to the agent, so `result=` cannot reach it.",
            f"Choose another step from: runback show {recording.id}",
        )
    output = recording.tree_or_none(step.output) if step.kind == "process" else None
    if not (isinstance(output, dict) and "pipes" in output):
        return
    hint = "The agent never read from that process or waited for it. Choose another step."
    for later in recording.records:
        if later.number > step.number and _gives_outcome(recording, later, output.get("pid")):
            hint = f"Fork where the agent gets its outcome: `at={later.number}` ({later.name})."
            break
    raise Error(f"{place} only starts a process, so `result=` cannot reach the agent.", hint)


def _require_cache_entry(recording: Recording, step: StepRecord, result: bytes) -> None:
    """DSPy takes a cached value in any format but its own for a miss, and calls the model."""
    recorded = dspy_entry(recording, step)
    if recorded is None:
        return
    given = parse(result)
    if not isinstance(given, dict) or given.get(DSPY_FORMAT) != recorded[DSPY_FORMAT]:
        raise Error(
            f"Step {step.number} ({step.name}) is a hit in DSPy's cache, not a model call. DSPy "
            "would ignore this `result=`, because it is not a whole cache entry.",
            "Record again with dspy.LM(..., cache=False), and fork at the model call.",
        )


def _gives_outcome(recording: Recording, step: StepRecord, pid: object) -> bool:
    """Whether the step reads from or waits for the process with this id."""
    method = step.name.rpartition(".")[2]
    if step.kind != "process" or not method.startswith(("communicate", "read", "wait", "poll")):
        return False
    given = recording.tree_or_none(step.input)
    return isinstance(given, dict) and given.get("pid") == pid


def follows_a_node(step: StepRecord) -> bool:
    """Whether the step is a checkpoint at which a fork can edit a LangGraph state."""
    return "checkpoint_id" in step.facts and step.name.startswith("after ")


def result_at_position(recording: Recording, change: Change) -> bytes | None:
    """Returns the encoded result that the change gives to the step at its position, if any."""
    if not change.state:
        return change.result
    step = recording.timeline.steps[change.at]
    if follows_a_node(step):
        # A graph's state is not stored, so the edits themselves go to the running graph.
        edits = {path: parse(value) for path, value in change.state.items()}
        return serialise((recording.tree(step.output) or {}) | edits)
    if "thread" in step.facts:
        raise Error(
            f"Step {step.number} ({step.name}) is not a checkpoint that follows a node, so the "
            "graph's state cannot be edited there.",
            f'Choose a checkpoint named "after NODE" from: runback show {recording.id}',
        )
    if "has_state" not in step.facts:
        raise Error(
            f"Step {step.number} ({step.name}) is not a checkpoint with a state to edit.",
            f"List the checkpoints with: runback show {recording.id}",
        )
    # In a fork of a fork, the agent may have continued with an edited state.
    state = recording.tree(step.output) or recording.tree(step.input)["state"]
    return serialise(edited_state(state, change.state))
