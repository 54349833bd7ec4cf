"""Reports how reproducible a run is, from what its recording preserves."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from runback.core.log.diagnostics import Gap
from runback.core.log.gaps import gaps_of, obstacle_to_replay
from runback.core.replay.matcher import StepMatcher
from runback.core.reports import Reportable
from runback.core.values.hashing import NOT_CAPTURED
from runback.query.summaries import gaps_in_words, in_words
from runback.reports.contents import GONE, Contents
from runback.reports.reproducibility import Finding, findings_of

_STOPS_A_REPLAY = ("network", "process", "hook")


class Audit(Reportable, frozen=True):
    """What a run's recording preserves, as `Journal.audit` returns it.

    An audit does not run the agent. Only a replay shows whether the current code still matches.

    Attributes:
        run: The id of the run.
        supports: The most that the recording allows: `replay`, `reconstruction` (reading what
            happened), or only a fresh `rerun`.
        obstacles: What prevents `reconstruction` and what prevents `replay`, under those keys.
        command: The command that replays the run, or else shows it. None if neither is possible.
        findings: What is preserved of each aspect, such as the code or the model, and how to close
            each gap.
    """

    run: str
    supports: str
    obstacles: dict[str, tuple[str, ...]]
    command: str | None
    findings: tuple[Finding, ...]


def audit(contents: Contents) -> Audit:
    lost = tuple(_obstacles_to_reconstruction(contents))
    unreplayable = (*lost, *dict.fromkeys(_obstacles_to_replay(contents)))
    if lost:
        supports = "rerun"
    elif unreplayable:
        supports = "reconstruction"
    else:
        supports = "replay"
    run = shlex.quote(contents.recording.id)
    launch = contents.launch
    commands = {"replay": f"runback replay {run}", "reconstruction": f"runback show {run}"}
    if launch and launch.is_proxied and not launch.command:
        commands["replay"] = f"runback proxy --replay {run}"
    return Audit(
        run=contents.recording.id,
        supports=supports,
        obstacles={"reconstruction": lost, "replay": unreplayable},
        command=commands.get(supports),
        findings=tuple(findings_of(contents, can_replay=not unreplayable)),
    )


def _obstacles_to_reconstruction(contents: Contents) -> Iterator[str]:
    """Only values that are wholly missing count. A partial value still shows what happened."""
    lost: dict[str, list[int]] = {}
    for step in contents.recording.records:
        for availability in {contents.availability(step.input), contents.result_availability(step)}:
            if availability in GONE:
                lost.setdefault(availability, []).append(step.number)
    for availability, steps in sorted(lost.items()):
        yield f"values are {availability.replace('_', ' ')} at {in_words(steps)}"


def _obstacles_to_replay(contents: Contents) -> Iterator[str]:
    recording = contents.recording
    launch = contents.launch
    if contents.is_imported:
        yield "it was imported, so Runback has no code to run"
        return
    if not (launch and (launch.command or launch.function or launch.is_proxied)):
        yield "no command or function is recorded"
    if not recording.is_complete:
        yield "the run did not finish, so a replay ends as unverifiable"
    needed = {
        "the agent's arguments": recording.opening.input,
        "the outcome": recording.closing.outcome if recording.closing else None,
    }
    for name, ref in needed.items():
        if ref and (ref.unserializable or not recording.has(ref)):
            yield f"not all of {name} can be read"
    if recording.closing and NOT_CAPTURED in (
        recording.tree_or_none(recording.closing.outcome) or ()
    ):
        yield "the outcome was not captured"
    notes = (note for note in recording.timeline.notes if note.topic == "readings")
    if not all(recording.has(note.items) for note in notes):
        yield "its recorded clock and random values are no longer available"
    yield from gaps_in_words(_step_gaps(contents))
    yield from (str(gap) for gap in contents.gaps if gap.kind in _STOPS_A_REPLAY)


def _step_gaps(contents: Contents) -> Iterator[Gap]:
    """Yields a gap for each step whose result a replay could not return.

    A replay skips the steps inside a step whose result it returns, so their gaps do not count.
    """
    matcher = StepMatcher(contents.recording, {})
    skipped = set()
    for step in contents.recording.records:
        is_entered = not step.effect and matcher.is_sub_agent(step)
        if step.parent in skipped or not is_entered:
            skipped.add(step.number)
        if step.parent in skipped:
            continue
        gap = next(iter(gaps_of(step)), None)
        if gap is None and not is_entered:
            gap = obstacle_to_replay(step)
        if gap:
            yield gap
