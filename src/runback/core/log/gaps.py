"""What a recorded step lacks, and whether its result can still be replayed."""

from __future__ import annotations

from runback.core.codec import join_path
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.vocabulary import StepStatus
from runback.core.values.hashing import NOT_CAPTURED

_WITHOUT_RESULT: dict[StepStatus, str] = {
    "unknown": "the recording ends before this step's outcome",
    "waiting": "this step is waiting for a person, so the recording has no result for it",
    "withheld": "this effect was withheld, so the recording has no result for it",
}


def is_fully_stored(step: StepRecord) -> bool:
    """A quick check for the usual step: it has ended, and none of its values lacks anything."""
    if step.status in _WITHOUT_RESULT:
        return False
    for ref in step.refs():  # noqa: SIM110 (a generator would slow down every replayed step)
        if ref and (ref.unserializable or ref.state):
            return False
    return True


def gaps_of(step: StepRecord, *, with_result: bool = True) -> list[Gap]:
    """Returns the parts of the step's input and result that could not be stored."""
    refs = {"input": step.request}
    if with_result:
        refs |= step.result_refs
        if step.edits:
            refs["edited"] = step.edits
    gaps = []
    for part, ref in refs.items():
        for field in ref.unserializable:
            gaps.append(Gap(step.number, join_path(part, field.path), field.reason))
        # A request can be matched by its hash alone.
        is_hash_enough = part == "input" and ref.digest
        if ref.state == NOT_CAPTURED and not ref.unserializable and not is_hash_enough:
            gaps.append(Gap(step.number, join_path(part, ""), "it was not captured"))
    return gaps


def obstacle_to_replay(step: StepRecord) -> Gap | None:
    """Returns the gap that keeps the step's recorded result from being returned, if any."""
    if step.status in _WITHOUT_RESULT:
        return Gap(step.number, None, _WITHOUT_RESULT[step.status])
    if is_fully_stored(step):
        return None
    for gap in gaps_of(step):
        if not str(gap.path).startswith("input"):
            return gap
    return None


def can_replay(step: StepRecord) -> bool:
    """Whether the recording has a result or an error to return for this step."""
    return step.status != "cancelled" and obstacle_to_replay(step) is None
