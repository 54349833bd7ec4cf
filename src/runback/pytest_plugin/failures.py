"""Words the messages with which the fixture fails a test."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr

from runback.cli.terminal import Terminal, text
from runback.cli.verdicts import explain
from runback.core.log.diagnostics import Gap
from runback.core.log.recording import Recording
from runback.core.mismatch import Mismatch
from runback.experiments.fork import Fork
from runback.experiments.gate import wording
from runback.experiments.gate.effects import compare_effects, ends_alike
from runback.experiments.gate.policy import settings_for
from runback.experiments.sweep.report import Sweep
from runback.query import formatting

_NOT_TRIED = ("drift", "model_failed", "budget", "check")
"""The causes for which a case that was not covered fails a test."""
_LINES_SHOWN = 10


def of_mismatch(title: str, mismatch: Mismatch | None, gaps: Sequence[Gap]) -> str:
    with redirect_stderr(io.StringIO()) as written:
        explain(Terminal(stderr=True), mismatch, gaps)
    return f"{title}\n{written.getvalue()}".rstrip()


def of_sweep(sweep: Sweep, kinds: Collection[str] | None) -> str | None:
    """Returns None if there is no finding of these kinds, and every fault could be given."""
    lines = [
        f"{each.kind}: {each.summary}, after {each.fault} at step {each.step} ({each.name})"
        f"\n  {each.place or ''}\n  {each.cure}"
        for each in sweep.findings
        if kinds is None or each.kind in kinds
    ]
    lines += [
        f"{case.fault} at step {case.step} ({case.name}) was not tried: {case.reason}"
        for case in sweep.not_covered
        if case.cause in _NOT_TRIED
    ]
    shown = lines[:_LINES_SHOWN]
    if len(lines) > _LINES_SHOWN:
        shown.append(f"and {len(lines) - _LINES_SHOWN} more")
    return text("\n".join(shown)).plain or None


def of_rerun(fork: Fork, parent: Recording, child: Recording) -> str | None:
    """Returns None if the rerun passes. Otherwise the differences in effects come first."""
    differences = compare_effects(parent, child, settings_for(parent, has_command=True))
    problem = _problem(fork, parent, child)
    if problem is None and differences and not fork.check:
        problem = "the effects differ from the recording's"
    if problem is None and fork.withheld and not fork.check and not ends_alike(parent, child):
        problem = f"it stopped at {fork.withheld[0]['name']}, which the recording cannot answer"
    if problem is None:
        return None
    lines = []
    if not fork.model_failure:
        lines = [f"effects: {wording.difference(difference)}" for difference in differences]
    lines.append(f"Rerun of {fork.parent}: {problem}")
    if fork.check and fork.check.get("explanation"):
        steps = ", ".join(map(str, fork.check["steps"]))
        lines.append(f"judge: {fork.check['explanation']} (steps {steps})")
    if fork.conversation and fork.conversation.reason:
        lines.append(f"left the trace: {fork.conversation.reason}")
    return "\n".join(text(line).plain for line in lines)


def _problem(fork: Fork, parent: Recording, child: Recording) -> str | None:
    if fork.model_failure:
        return f"the last model call failed: {fork.model_failure['reason']}"
    if fork.first_mismatch:
        return str(fork.first_mismatch)
    had_failed = parent.closing is not None and parent.closing.status == "failed"
    has_crashed = fork.status == "failed" and not had_failed
    if has_crashed or not (child.is_complete or fork.withheld):
        cause = f" ({fork.gaps[-1]})" if fork.gaps else ""
        return f"the agent did not finish: {formatting.outcome(child.outcome)}{cause}"
    if fork.check is None or fork.check["after"] == "pass":
        return None
    if fork.check["after"] == "fail":
        return f"it fails the check {fork.checked_with}"
    return f"the check could not judge it: {fork.check['reason']}"
