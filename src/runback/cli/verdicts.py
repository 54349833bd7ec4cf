"""Prints a verdict, and where the agent diverged from its recording."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from runback.cli.gaps import say_if_nothing_was_recorded, suggest_steps
from runback.cli.hints import with_flags
from runback.cli.terminal import Terminal, text, word
from runback.core.codec import Tree
from runback.core.log.diagnostics import ContainedWrite, Gap
from runback.core.mismatch import Mismatch
from runback.core.policy import containment, guard_levels
from runback.core.replay.verdict import Replay
from runback.query import formatting
from runback.query.summaries import gaps_in_words

EXIT_CODES = {"match": 0, "drift": 1, "unverifiable": 3}


def report(replay: Replay) -> int:
    """Prints a replay's verdict, and returns the exit code for it."""
    notes = Terminal(stderr=True)
    say_if_nothing_was_recorded(notes, replay.steps, [*replay.gaps, *replay.uncaptured])
    matched = f"{replay.matched} of {formatting.count(replay.steps, 'step')} matched"
    if replay.drifts:
        matched = f"live results differ; the agent made {replay.matched} of its "
        matched += formatting.count(replay.steps, "call")
    notes.line(f"Replay of {replay.run}: ", word(replay.verdict, "bold"), f" ({matched})")
    if replay.asked:
        drifted = f"{len(replay.drifts)} of {formatting.count(len(replay.asked), 'read')}"
        notes.line(f"Run live: {drifted} drifted.")
    for drift in replay.drifts:
        notes.line(text(drift, "bold"))
        then, now = formatting.both_sides(drift.expected, drift.got)
        notes.fields([("recorded", text(then, "red")), ("now", text(now, "green"))])
    is_shown = replay.first_mismatch in replay.drifts
    explain(notes, None if is_shown else replay.first_mismatch, replay.gaps)
    if replay.volatile_line:
        notes.line(text("If that field differs on every run, add this to runback.toml:", "dim"))
        notes.line(replay.volatile_line)
    mismatch = replay.first_mismatch
    if replay.stdout and not (mismatch and mismatch.path in ("stdout", replay.stdout.path)):
        notes.line("Standard output differs, which is drift under --strict:")
        sides(notes, replay.stdout.expected, replay.stdout.got)
    for gap in replay.uncaptured[:5]:
        if gap not in replay.gaps:
            notes.line(text("Not covered: ", "yellow"), with_flags(gap))
    name_contained(notes, replay.contained)
    has_run = replay.guard != "none" or replay.outcome or replay.uncaptured
    if has_run:
        name_guards(notes, replay.guard, replay.file_guard)
    return EXIT_CODES[replay.verdict]


def name_contained(terminal: Terminal, writes: Sequence[ContainedWrite]) -> None:
    if writes:
        terminal.line(text(containment.in_words(writes)))


def fork_cautions(ran_contained: int, from_original_world: int) -> list[tuple[str, str | None]]:
    """Returns the fields that count the forks whose results may not reflect their own changes."""
    contained = f"{formatting.count(ran_contained, 'fork')} ran a tool that saw the current files"
    stale = (
        f"{formatting.count(from_original_world, 'fork')} used recorded results that may be "
        "stale, because the fork had already diverged"
    )
    return [
        ("ran contained", contained if ran_contained else None),
        ("caution", stale if from_original_world else None),
    ]


def name_guards(terminal: Terminal, guard: str | None, file_guard: str | None) -> None:
    for line in guard_levels.in_words(guard, file_guard):
        terminal.line(text(line, "dim"))


def explain(terminal: Terminal, mismatch: Mismatch | None, gaps: Sequence[Gap]) -> None:
    """Prints the first mismatch, what could not be checked, and what to do about that."""
    if mismatch:
        terminal.line("First mismatch: ", text(mismatch, "bold"))
        if mismatch.path is None:
            terminal.fields([("recorded", _call(mismatch.expected)), ("now", _call(mismatch.got))])
        else:
            sides(terminal, mismatch.expected, mismatch.got)
    for line in gaps_in_words(gaps)[:10]:
        terminal.line(text("Cannot be checked: ", "yellow"), with_flags(line))
    has_suggested_steps = suggest_steps(terminal, gaps)
    for advice in _advice_for(gaps, has_suggested_steps):
        terminal.line(text(with_flags(advice), "dim"))


def _advice_for(gaps: Sequence[Gap], has_suggested_steps: bool) -> Iterator[str]:
    """Names options as Python keywords, because the pytest plugin prints this advice too."""
    kinds = {gap.kind for gap in gaps}
    if kinds & {"network", "process"} and not has_suggested_steps:
        yield (
            "Put that code inside a @runback.step or @runback.effect, or name its function in "
            "runback.toml, and record again."
        )
    if "kernel" in kinds:
        yield (
            "Mark the code that writes as an effect, or record with `workspace=` so that it "
            "has a copy to write to."
        )
    if "uncontained" in kinds:
        yield "On Linux, use the runback command. Elsewhere, fork with `allow_effects=True`."
    if any("would send a placeholder" in gap.reason for gap in gaps):
        yield (
            "Set the secret's environment variable, or fork at the read that returned the secret "
            "with `refresh=NAME`. Import a trace again without that redaction rule."
        )
    if any("Runback can store" in gap.reason for gap in gaps):
        yield "Register the type with runback.register(), and record again."


def sides(terminal: Terminal, expected: Tree, got: Tree) -> None:
    before, after = formatting.both_sides(expected, got)
    terminal.fields([("recorded", text(before, "red")), ("now", text(after, "green"))])


def _call(summary: Tree) -> str:
    if summary is None:
        return "(no call)"
    if "input" in summary:
        return formatting.call(summary["name"], summary["input"])
    return str(summary["name"])
