"""Gives a replay its verdict: match, drift or unverifiable.

A replay with any gap is never a match. A mismatch is drift, unless something that the replay could
not reproduce may have caused it. Then the verdict is unverifiable too.
"""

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
    """The report of a replay.

    Attributes:
        run: The id of the run that was replayed.
        verdict: `match`, `drift` or `unverifiable`.
        first_mismatch: The first place where the agent differed from its recording, if any.
        gaps: What the recording lacks.
        steps: How many steps the recording has.
        matched: How many of those steps the agent took again.
        outcome: The replay's return value or exit code, its error and its standard output.
        stdout: The first line of standard output that differs, whether or not it counted as drift.
        guard: What kept the agent off the network: `kernel`, `kernel-tcp`, `python` or `none`.
        uncaptured: What the agent did outside any step, and so did again. The verdict does not
            cover these accesses.
        asked: The reads that a live replay also ran live.
        drifts: The differences between those reads and the recording.
        file_guard: What kept the agent from changing real files: `kernel`, `python` or `none`.
        contained: What the agent changed in its private copy. The real files are unchanged.
    """

    run: str
    verdict: str
    first_mismatch: Mismatch | None
    gaps: tuple[Gap, ...]
    steps: int
    matched: int
    outcome: dict[str, Tree]
    stdout: Difference | None
    guard: str
    uncaptured: tuple[Gap, ...]
    asked: tuple[int, ...] = ()
    drifts: tuple[Mismatch, ...] = ()
    file_guard: str = "python"
    contained: tuple[ContainedWrite, ...] = ()

    @property
    def volatile_line(self) -> str | None:
        """The line for `runback.toml` that would make replays ignore the first mismatch, if any."""
        found = self.first_mismatch
        if self.verdict != "drift" or found is None:
            return None
        if (found.reason, found.path) == ("outcome", STDOUT):
            return line_to_add(STDOUT, pattern_for(found.expected, found.got))
        if found.reason not in ("changed", "seed") or not found.path or not found.name:
            return None
        is_in_result = found.path.startswith(("output", "error", "status"))
        return None if is_in_result else line_to_add(found.name, found.path)

    def require_match(self) -> None:
        """Checks that the verdict is `match`.

        Raises:
            Diverged: The run drifted, or is unverifiable.
        """
        if mismatch := self.first_mismatch:
            sides = f"expected {mismatch.expected!r:.500}, got {mismatch.got!r:.500}"
            hint = f"See the recording with: runback show {self.run} {mismatch.step or ''}"
            raise Diverged(f"Run {self.run} drifted: {mismatch}; {sides}.", hint.strip(), mismatch)
        if self.gaps:
            raise Diverged(f"Run {self.run} is unverifiable: {self.gaps[0]}.")

    def to_json(self) -> dict[str, Any]:
        """Returns the report as plain data, with the keys that the command line prints as JSON."""
        return {**msgspec.to_builtins(self), "volatile_line": self.volatile_line}


def judge(
    recording: Recording, diagnostics: RunDiagnostics, outcome: dict[str, Tree], *, strict: bool
) -> Replay:
    """Returns the report of a replay. With `strict`, any change in standard output is drift."""
    expected = recording.outcome
    mismatch = diagnostics.mismatch
    gaps = list(diagnostics.gaps)
    stdout = None

    # 1. Compare the outcome, if the agent got to its end.
    if not diagnostics.stopped:
        if not recording.is_complete:
            gaps.append(Gap(None, None, "the recorded run did not finish, so it has no outcome"))
        elif NOT_CAPTURED in expected or not expected:
            gaps.append(Gap(None, "outcome", "it was not captured"))
        else:
            for field in unserializable_fields(expected):
                gaps.append(Gap(None, f"outcome.{field.path}", field.reason))
            stdout = _first_line_difference(expected.get("stdout", ""), outcome.get("stdout", ""))
            difference = outcome_difference(expected, outcome)
            if strict and not difference:
                difference = stdout
            if difference and not mismatch:
                mismatch = _outcome_mismatch(difference)
    if recording.timeline.snapshots and not recording.has_files:
        gaps.append(Gap(None, None, "the files of its workspace were left out of its bundle"))

    # 2. A printed line that is missing counts only if nothing else could explain it.
    if diagnostics.lost_line and not (mismatch or gaps or diagnostics.stopped):
        if diagnostics.own_files_seen:
            gaps += diagnostics.own_files_seen
        else:
            mismatch = _outcome_mismatch(diagnostics.lost_line)

    # 3. In a live replay, a read that has drifted comes before a difference in the outcome.
    drifts = sorted(diagnostics.drifts, key=lambda drift: drift.step or 0)
    if drifts and (mismatch is None or mismatch.step is None):
        mismatch = drifts[0]

    # 4. A mismatch that the replay itself may have caused is not drift.
    excuses = _excuses(diagnostics, mismatch, expected, outcome) if mismatch else []
    gaps += excuses
    if mismatch and not excuses:
        verdict = "drift"
    elif gaps:
        verdict = "unverifiable"
    else:
        verdict = "match"

    return Replay(
        run=recording.id,
        verdict=verdict,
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


def _outcome_mismatch(difference: Difference) -> Mismatch:
    return Mismatch(None, "outcome", difference.path, difference.expected, difference.got)


def _excuses(
    diagnostics: RunDiagnostics,
    mismatch: Mismatch,
    expected: dict[str, Tree],
    outcome: dict[str, Tree],
) -> list[Gap]:
    """Returns whatever the replay could not reproduce, and may have caused the mismatch."""
    excuses = []
    if not diagnostics.drifts:
        if diagnostics.placeholders:
            reason = (
                "the agent got a placeholder for a secret, which may be why it went another way"
            )
            excuses.append(Gap(diagnostics.placeholders[0] or None, None, reason))
        excuses += diagnostics.changed_reads
    refusal = _refusal(diagnostics, mismatch, expected, outcome)
    if refusal:
        reason = (
            "the kernel keeps a replay from real files and the network, and it went another way "
            f"after: {refusal}"
        )
        excuses.append(Gap(None, None, reason, "kernel"))
    return excuses


def _refusal(
    diagnostics: RunDiagnostics,
    mismatch: Mismatch,
    expected: dict[str, Tree],
    outcome: dict[str, Tree],
) -> str | None:
    """Returns text which suggests that the kernel refused something that the recording could do."""
    if diagnostics.file_guard != "kernel":
        return None
    if diagnostics.drifts:
        # If any read has drifted for another reason, the verdict is drift.
        refusals = [new_refusal(drift.expected, drift.got) for drift in diagnostics.drifts]
        return refusals[0] if all(refusals) else None
    if diagnostics.refusal and mismatch.reason in ("missing", "outcome"):
        return diagnostics.refusal
    return new_refusal(mismatch.expected, mismatch.got) or new_refusal(expected, outcome)


def outcome_difference(one: dict[str, Tree], other: dict[str, Tree]) -> Difference | None:
    """Returns how two outcomes differ in exit status, return value or exception."""
    for part in ("stopped", "exit_code", "error", "value", "response"):
        if found := first_difference(one.get(part), other.get(part), (part,)):
            return found
    return None


def _first_line_difference(expected: str, got: str) -> Difference | None:
    lines = first_difference(expected.splitlines(keepends=True), got.splitlines(keepends=True))
    if lines is None:
        return None
    return msgspec.structs.replace(lines, path=f"stdout{lines.path}")
