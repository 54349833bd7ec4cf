"""The tools that only read the store. Each returns its whole answer, which the server pages."""

from __future__ import annotations

from typing import Any

import msgspec

from runback.core.records import Step
from runback.journal import Journal
from runback.mcp_server import arguments
from runback.mcp_server.answers import as_json, as_lines, present, shortened
from runback.query import formatting
from runback.query.overview import head_of
from runback.query.summaries import kind_of, summary_of

_EXAMPLES = 3
_STEP_FIELDS = (
    *("run", "number", "kind", "name", "status", "effect", "origin", "parent", "model", "usage"),
    *("scores", "gaps", "error", "reply", "output", "printed", "input"),
)
"""The input comes last, because that of a model call holds the whole conversation."""


def search(journal: Journal, given: arguments.Search) -> str:
    found = journal.listing(**_conditions(given), limit=given.limit + 1)
    lines = []
    for listed in found[: given.limit]:
        run = listed.run
        fields = {
            "run": run.id,
            "agent": run.name,
            "status": run.status,
            "started": f"{run.started:%Y-%m-%d %H:%M}Z",
            "steps": run.step_count,
            "fork_of": run.parent,
            "scores": list(formatting.listed_scores(listed.scores)),
            "request": listed.request,
            "outcome": listed.outcome,
            "hit": msgspec.to_builtins(listed.hit),
        }
        lines.append(as_json(shortened(present(fields))))
    if len(found) > given.limit:
        lines.append(f"These are the newest {given.limit}. For more, raise limit.")
    return "\n".join(lines) or "No run matches."


def triage(journal: Journal, given: arguments.Triage) -> str:
    report = journal.triage(given.run, **_conditions(given))
    counts = {"failing": report.failing, "passing": report.passing, "unscored": report.unscored}
    lines = [as_json({"run": report.run} if report.run else counts)]
    for group in msgspec.to_builtins(report.groups):
        group["examples"] = group.pop("runs")[:_EXAMPLES]
        del group["next"]
        lines.append(as_json(shortened(group)))
    lines += [as_json(shortened(each)) for each in msgspec.to_builtins(report.suspects)]
    if not (report.groups or report.suspects):
        lines.append("Nothing was found.")
    return "\n".join([*lines, *report.notes])


def show(journal: Journal, given: arguments.Show) -> str:
    run = journal.show(given.run)
    if given.step is not None:
        return _show_step(journal.describe(run, given.step))
    head = head_of(run)
    fields = {
        "run": run.id,
        "agent": head.agent,
        "status": run.status,
        "fork": {"of": run.parent, "at": head.at} if run.parent else None,
        "imported": head.source["format"] if head.source else None,
        "tags": dict(run.tags),
        "kept": formatting.kept(run) or None,
        "models": head.models,
        "outcome": head.outcome,
        "scores": [formatting.score_line(score) for score in journal.scores(run)],
        "not_captured": [str(gap) for gap in run.gaps],
        "steps": len(run.steps),
    }
    return "\n".join([as_lines(shortened(fields)), *map(_step_line, run.steps)])


def diff(journal: Journal, given: arguments.Diff) -> str:
    report = journal.diff(given.left, given.right).to_json()
    rows = report.pop("rows")
    differing = [row for row in rows if row["state"] != "same"]
    report["same_steps"] = len(rows) - len(differing)
    report["first_difference"] = report["first_difference"] or "none"
    lines = (as_json(shortened(present(row))) for row in differing)
    return "\n".join([as_lines(shortened(report)), *lines])


def _conditions(given: arguments.Filter) -> dict[str, Any]:
    return present({name: getattr(given, name) for name in arguments.Filter.__struct_fields__})


def _step_line(step: Step) -> str:
    call, result = summary_of(step)
    inside = f" inside {step.parent}" if step.parent else ""
    rolled_back = " rolled back" if step.is_lapsed else ""
    line = f"{step.number} {kind_of(step)} {step.status}{inside}{rolled_back}: {call}"
    return f"{line} → {result}" if result else line


def _show_step(described: dict[str, Any]) -> str:
    fields = {name: described.get(name) for name in _STEP_FIELDS}
    lines = []
    if fields["reply"]:
        del fields["output"]
    elif fields["output"] in (None, [], {}) and described["availability"]["output"] == "present":
        lines.append(f"output: {as_json(fields['output'])}")
    lacking = {
        part: state for part, state in described["availability"].items() if state != "present"
    }
    return "\n".join([as_lines({"availability": lacking, **fields}), *lines])
