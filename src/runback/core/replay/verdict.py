"""Judges a frozen replay. Missing evidence is never a match."""

from __future__ import annotations

from typing import Any

import msgspec

from runback.core.codec import Tree
from runback.core.compare.difference import Difference, first_difference
from runback.core.compare.printed_lines import STDOUT, pattern_for
from runback.core.compare.volatile import line_to_add
from runback.core.errors import Diverged
from runback.core.log.diagnostics import ContainedWrite, Gap, RunDiagnostics
from runback.core.log.recording import Recording
from runback.core.mismatch import Mismatch
from runback.core.policy.guard_levels import new_refusal
from runback.core.values.hashing import NOT_CAPTURED
from runback.core.values.nodes import unserializable_fields


class Replay(msgspec.Struct, frozen=True):
    """The report of a replay."""

    run: str
    verdict: str
    """`match`, `drift` or `unverifiable`."""
    first_mismatch: Mismatch | None
    gaps: tuple[Gap, ...]
    steps: int
    matched: int
    outcome: dict[str, Tree]
    stdout: Difference | None
    """The first line of standard output that differs, whether or not that counted as drift."""
    guard: str
    """What kept the agent off the network: `kernel`, `kernel-tcp`, `python`, or `none`."""
    uncaptured: tuple[Gap, ...]
    """What the agent did outside any step, and so did again. The verdict does not cover it."""
    asked: tuple[int, ...] = ()
    drifts: tuple[Mismatch, ...] = ()
    """In a live replay: the reads that were asked of today's world, and those that have drifted."""
    file_guard: str = "python"
    """What kept the agent from changing real files: `kernel`, `python`, or `none`."""
    contained: tuple[ContainedWrite, ...] = ()
    """What the agent changed in its private copy of the files. The real ones are as they were."""

    @property
    def volatile_line(self) -> str | None:
        """The line for `runback.toml` that would excuse the first mismatch, if one could."""
        found = self.first_mismatch
        if self.verdict != "drift":
            return None
        if found and (found.reason, found.path) == ("outcome", STDOUT):
            return line_to_add(STDOUT, pattern_for(found.expected, found.got))
        if found is None or found.reason not in ("changed", "seed"):
            return None
        if not found.path or not found.name:
            return None
        is_answer = found.path.startswith(("output", "error", "status"))
        return None if is_answer else line_to_add(found.name, found.path)

    def require_match(self) -> None:
        """Raises `Diverged` unless the verdict is `match`."""
        if mismatch := self.first_mismatch:
            sides = f"expected {mismatch.expected!r:.500}, got {mismatch.got!r:.500}"
            hint = f"See the recording with: runback show {self.run} {mismatch.step or ''}"
            raise Diverged(f"Run {self.run} drifted: {mismatch}; {sides}.", hint.strip(), mismatch)
        if self.gaps:
            raise Diverged(f"Run {self.run} is unverifiable: {self.gaps[0]}.")

    def to_json(self) -> dict[str, Any]:
        return {**msgspec.to_builtins(self), "volatile_line": self.volatile_line}


def judge(
    recording: Recording, diagnostics: RunDiagnostics, outcome: dict[str, Tree], *, strict: bool
) -> Replay:
    expected, mismatch, gaps, stdout = (
        recording.outcome,
        diagnostics.mismatch,
        diagnostics.gaps,
        None,
    )
    if not diagnostics.stopped and not recording.is_complete:
        gaps = [*gaps, Gap(None, None, "the recorded run did not finish, so it has no outcome")]
    elif not diagnostics.stopped and (NOT_CAPTURED in expected or not expected):
        gaps = [*gaps, Gap(None, "outcome", "it was not captured")]
    elif not diagnostics.stopped:
        gaps = [
            *gaps,
            *(Gap(None, f"outcome.{h.path}", h.reason) for h in unserializable_fields(expected)),
        ]
        stdout = _first_line_difference(expected.get("stdout", ""), outcome.get("stdout", ""))
        found = outcome_difference(expected, outcome) or (stdout if strict else None)
        if found and not mismatch:
            mismatch = Mismatch(None, "outcome", found.path, found.expected, found.got)
    if recording.timeline.snapshots and not recording.has_files:
        gaps = [*gaps, Gap(None, None, "the files of its workspace were left out of its bundle")]
    # Where evidence is missing, that may be why the agent prints something else.
    if (lost := diagnostics.lost_line) and not (mismatch or gaps or diagnostics.stopped):
        if diagnostics.own_files_seen:
            gaps = diagnostics.own_files_seen
        else:
            mismatch = Mismatch(None, "outcome", lost.path, lost.expected, lost.got)
    drifts = sorted(diagnostics.drifts, key=lambda drift: drift.step or 0)
    mismatch = next(iter(drifts), mismatch) if not mismatch or mismatch.step is None else mismatch
    is_excusable = bool(mismatch and not drifts and diagnostics.placeholders)
    if is_excusable:
        reason = (
            "a placeholder was served for a secret, which may be why the agent went another way"
        )
        gaps = [*gaps, Gap(diagnostics.placeholders[0] or None, None, reason)]
    if mismatch and not drifts and diagnostics.changed_reads:
        is_excusable = True
        gaps = [*gaps, *diagnostics.changed_reads]
    if mismatch and (refusal := _refusal(diagnostics, mismatch, expected, outcome)):
        is_excusable = True
        reason = "the kernel keeps a replay from real files and the network, and it "
        gaps = [*gaps, Gap(None, None, f"{reason}went another way after: {refusal}", "kernel")]
    return Replay(
        run=recording.id,
        verdict="drift" if mismatch and not is_excusable else "unverifiable" if gaps else "match",
        first_mismatch=mismatch,
        gaps=tuple(dict.fromkeys(gaps)),
        steps=len(recording.records),
        matched=diagnostics.matched,
        outcome=outcome,
        stdout=stdout,
        guard=diagnostics.guard,
        file_guard=diagnostics.file_guard,
        contained=tuple(diagnostics.contained),
        uncaptured=tuple(diagnostics.uncaptured),
        asked=tuple(sorted(diagnostics.probed)),
        drifts=tuple(drifts),
    )


def _refusal(
    diagnostics: RunDiagnostics,
    mismatch: Mismatch,
    expected: dict[str, Tree],
    outcome: dict[str, Tree],
) -> str | None:
    """A sign that the kernel refused something which it allowed in the recording."""
    if diagnostics.file_guard != "kernel":
        return None
    if diagnostics.drifts:
        # One read that has drifted for another reason is drift, whatever the others met.
        refusals = [new_refusal(drift.expected, drift.got) for drift in diagnostics.drifts]
        return refusals[0] if all(refusals) else None
    if diagnostics.refusal and mismatch.reason in ("missing", "outcome"):
        return diagnostics.refusal
    return new_refusal(mismatch.expected, mismatch.got) or new_refusal(expected, outcome)


def outcome_difference(one: dict[str, Tree], other: dict[str, Tree]) -> Difference | None:
    """How two outcomes differ in exit status, return value or exception."""
    for part in ("stopped", "exit_code", "error", "value"):
        if found := first_difference(one.get(part), other.get(part), (part,)):
            return found
    return None


def _first_line_difference(expected: str, got: str) -> Difference | None:
    lines = first_difference(expected.splitlines(keepends=True), got.splitlines(keepends=True))
    return lines and msgspec.structs.replace(lines, path=f"stdout{lines.path}")
