"""Puts what a gate found into words, for the command's reports and for the viewer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from runback.experiments.gate.results import EffectChange, GateReport, RunDifference
from runback.query import formatting

_RULINGS = {
    "allowed": "run without approval",
    "approval": "wait for approval",
    "denied": "be denied",
    "fallback": "be replaced by its fallback",
}


def effect_change(change: EffectChange) -> str:
    first = RunDifference(change.kind, change.name, change.path, change.before, change.after)
    line = difference(first)
    if not change.is_uniform:
        line = f"for example, {line}"
    if change.in_control:
        line += f", and in {change.in_control} the control differs there too"
    return line


def difference(found: RunDifference) -> str:
    name, path = formatting.one_line(found.name), formatting.one_line(found.path)
    match found.kind:
        case "changed":
            before, after = formatting.both_sides(found.before, found.after)
            return f"{name} changes {path or 'its input'} from {before} to {after}"
        case "added":
            return f"{formatting.call(name, found.after)} is new"
        case "missing":
            return f"{formatting.call(name, found.before)} is no longer called"
        case "policy":
            return f"{name} would now {_RULINGS[found.after]}"
        case "check":
            return "the check passed, and now fails"
        case "finding":
            return f"a sweep now finds {name}: {formatting.one_line(str(found.after))}"
        case "files":
            return f"the agent leaves the file {path} differently"
        case _:
            return f"the agent now fails: {formatting.one_line(str(found.after))}"


def policy(report: GateReport) -> Iterator[str]:
    calls = [(row.run, change) for row in report.rows for change in row.policy]
    counts = Counter((change.name, change.after) for _, change in calls)
    for (name, ruling), number in counts.most_common():
        run, first = next(call for call in calls if (call[1].name, call[1].after) == (name, ruling))
        yield (
            f"{formatting.count(number, 'call')} of {formatting.one_line(name)} would now "
            f"{_RULINGS[ruling]}, such as {formatting.call(name, first.input)} ({run}, step "
            f"{first.step})"
        )


def unreached(report: GateReport) -> Iterator[str]:
    has_crash = any(change.kind == "crash" for change in report.effects)
    for code in report.unreached:
        file = formatting.one_line(code.file)
        if code.functions:
            yield f"{file}: no run executed {', '.join(code.functions)}"
        elif code.file.endswith(".py") and has_crash:
            yield f"{file}: no run loaded it, or loading it failed"
        elif code.file.endswith(".py"):
            yield f"{file}: no run loaded it"
        else:
            yield f"{file}: no run opened it"
    if report.untested_tools:
        tools = formatting.one_line(", ".join(report.untested_tools))
        yield f"edited tools whose recorded results were used: {tools}"
    for name, number in Counter(row.ends_at for row in report.rows if row.ends_at).items():
        runs = formatting.count(number, "accepted run")
        yield f"what follows {formatting.one_line(name)} in {runs}, where the recording ends"


def control(report: GateReport) -> Iterator[str]:
    if report.p_value is None:
        return
    pairs, p_value = report.pairs, max(report.p_value, 0.0001)
    yield (
        f"in {formatting.count(pairs['total'], 'pair')}, the change did worse than its control in "
        f"{pairs['worse']} and better in {pairs['better']} (p at most {p_value:.2g})"
    )
