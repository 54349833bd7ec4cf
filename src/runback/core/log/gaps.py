"""What a recorded step lacks."""

from __future__ import annotations

from runback.core.codec import UnserializableField, join_path
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.values.hashing import NOT_CAPTURED, Ref

_NO_ANSWER = {
    "unknown": "the recording ends before this step's outcome",
    "waiting": "this step is waiting for a person, so the recording has no answer for it",
    "withheld": "this effect was withheld, so the recording has no answer for it",
}

_LEFT_OUT = UnserializableField("", "it was not captured")


def gaps_of(step: StepRecord, *, with_answer: bool = True) -> list[Gap]:
    """The parts of a step that could not be stored."""
    for ref in step.refs():
        if ref and (ref.unserializable or ref.state):
            break
    else:
        return []
    refs = {"input": step.request}
    answer = {"output": step.output, "error": step.error, "edited": step.edits}
    return [
        Gap(step.number, join_path(part, hole.path), hole.reason)
        for part, ref in ({**refs, **answer} if with_answer else refs).items()
        if ref
        for hole in ref.unserializable or [_LEFT_OUT] * _is_left_out(part, ref)
    ]


def _is_left_out(part: str, ref: Ref) -> bool:
    """A request can be matched by its hash alone."""
    return ref.state == NOT_CAPTURED and not (part == "input" and ref.digest)


def obstacle_to_replay(step: StepRecord) -> Gap | None:
    if step.status in _NO_ANSWER:
        return Gap(step.number, None, _NO_ANSWER[step.status])
    return next((gap for gap in gaps_of(step) if not str(gap.path).startswith("input")), None)
