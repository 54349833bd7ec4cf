"""Tells a verdict, and where the agent left its recording."""

from __future__ import annotations

from collections.abc import Sequence

from runback.cli.gaps import say_if_nothing_was_recorded, suggest_steps
from runback.cli.hints import with_flags
from runback.cli.terminal import Terminal, text, word
from runback.core.codec import Tree
from runback.core.log.diagnostics import ContainedWrite, Gap, Mismatch
from runback.core.policy import containment, guard_levels
from runback.core.replay.verdict import Replay
from runback.query import formatting
from runback.query.summaries import gaps_in_words

EXIT_CODES = {"match": 0, "drift": 1, "unverifiable": 3}


def report(replay: Replay) -> int:
    """Tells the verdict, and gives its exit code."""
    notes = Terminal(stderr=True)
    say_if_nothing_was_recorded(notes, replay.steps, [*replay.gaps, *replay.uncaptured])
    matched = f"{replay.matched} of {formatting.count(replay.steps, 'step')} matched"
    if replay.drifts:
        matched = f"today's world answers otherwise; the agent made {replay.matched} of its "
        matched += formatting.count(replay.steps, "call")
    notes.line(f"Replay of {replay.run}: ", word(replay.verdict, "bold"), f" ({matched})")
    if replay.asked:
        drifted = f"{len(replay.drifts)} of {formatting.count(len(replay.asked), 'read')}"
        notes.line(f"Asked of today's world: {drifted} drifted.")
    for drift in replay.drifts:
        notes.line(text(drift, "bold"))
        then, now = formatting.both_sides(drift.expected, drift.got)
        notes.fields([("then", text(then, "red")), ("now", text(now, "green"))])
    is_shown = replay.first_mismatch in replay.drifts
    explain(notes, None if is_shown else replay.first_mismatch, replay.gaps)
    if line := replay.volatile_line:
        notes.line(text("If that differs on every run, add this to runback.toml:", "dim"))
        notes.line(line)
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
    """The fields that say, of many forks, how many did not meet quite the world that they made."""
    contained = f"{formatting.count(ran_contained, 'fork')} ran a tool that met today's files"
    stale = (
        f"{formatting.count(from_original_world, 'fork')} got results from the original world, "
        "after parting from the recording"
    )
    return [
        ("ran contained", contained if ran_contained else None),
        ("caution", stale if from_original_world else None),
    ]


def name_guards(terminal: Terminal, guard: str | None, file_guard: str | None) -> None:
    for line in guard_levels.in_words(guard, file_guard):
        terminal.line(text(line, "dim"))


def explain(terminal: Terminal, mismatch: Mismatch | None, gaps: Sequence[Gap]) -> None:
    if mismatch:
        terminal.line("First mismatch: ", text(mismatch, "bold"))
        if mismatch.path is None:
            calls = [_call(side) for side in (mismatch.expected, mismatch.got)]
            terminal.fields(zip(("recorded", "now"), calls, strict=True))
        else:
            sides(terminal, mismatch.expected, mismatch.got)
    for line in gaps_in_words(gaps)[:10]:
        terminal.line(text("Cannot be checked: ", "yellow"), with_flags(line))
    has_suggested = suggest_steps(terminal, gaps)
    if not has_suggested and any(gap.kind in ("network", "process") for gap in gaps):
        advice = "Put that code inside a @runback.step or @runback.effect, or name its function in"
        terminal.line(text(f"{advice} runback.toml, and record again.", "dim"))
    if any(gap.kind == "kernel" for gap in gaps):
        advice = "Mark the code that writes as an effect, or record with `workspace=` so that it"
        terminal.line(text(f"{with_flags(advice)} has a copy to write to.", "dim"))
    if any(gap.kind == "uncontained" for gap in gaps):
        advice = (
            "On Linux, run it with the runback command. Elsewhere, fork with `allow_effects=True`."
        )
        terminal.line(text(with_flags(advice), "dim"))
    if any("would send a placeholder" in gap.reason for gap in gaps):
        advice = "Set the secret's variable, or fork at the read that had it with `refresh=NAME`."
        terminal.line(
            text(f"{with_flags(advice)} A trace has to be imported without that rule.", "dim")
        )
    if any("Runback can store" in gap.reason for gap in gaps):
        terminal.line(text("Register the type with runback.register(), and record again.", "dim"))


def sides(terminal: Terminal, expected: Tree, got: Tree) -> None:
    before, after = formatting.both_sides(expected, got)
    terminal.fields([("recorded", text(before, "red")), ("now", text(after, "green"))])


def _call(summary: Tree) -> str:
    if summary is None:
        return "(no call)"
    return (
        formatting.call(summary["name"], summary["input"])
        if "input" in summary
        else summary["name"]
    )
