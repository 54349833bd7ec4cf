"""Words a gate's report once, for the terminal, for Markdown and for JUnit XML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from runback.cli import markdown
from runback.cli.cohort import about_check, counted_reasons, spending_in_words
from runback.cli.terminal import Terminal, text, word
from runback.experiments.gate import wording
from runback.experiments.gate.results import EffectChange, GateReport, GateRow
from runback.query import formatting
from runback.query.cost import Spending

_SHOWN = 10
_RUNS_SHOWN = 3


def show(report: GateReport) -> None:
    terminal = Terminal()
    terminal.line(text(_title(report), "bold"), word(report.verdict, "bold"), f": {report.reason}")
    terminal.fields((label, "\n".join(lines) or None) for label, lines in _sections(report))


def as_text(report: GateReport) -> str:
    """Begins with the differences in effects, since pytest's summary shows only the first line."""
    sections = [(label, lines) for label, lines in _sections(report) if lines]
    lines = [f"{label}: {line}" for label, lines in sections for line in lines]
    verdict = f"{_title(report)}{report.verdict}: {report.reason}"
    differing = 0
    if report.effects:
        differing = sum(len(lines) for label, lines in sections if label in ("effects", "policy"))
    lines.insert(differing, verdict)
    return "\n".join(text(line).plain for line in lines)


def as_markdown(report: GateReport) -> str:
    heading = f"### {_title(report)}{report.verdict}"
    reason = markdown.inline(f"{report.reason[0].upper()}{report.reason[1:]}.")
    return "\n".join([heading, "", reason, "", *markdown.fields(_sections(report)), ""])


def as_junit(report: GateReport) -> bytes:
    """Has a test case for each run, a skipped one for what no run reached, and the verdict.

    A run that changed within the model's noise is not a failure, so the file agrees with the exit
    code.
    """
    suite = ElementTree.Element("testsuite", name="runback gate")

    def add_case(name: str, ending: str | None, message: str) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname="runback.gate", name=_xml(name))
        if ending:
            ElementTree.SubElement(case, ending, message=_xml(message)).text = _xml(message)
        else:
            ElementTree.SubElement(case, "system-out").text = _xml(message)

    for row in report.rows:
        details = row.reason or "; ".join(map(wording.difference, row.differences))
        add_case(row.run, _ending(report, row), f"{row.result}: {details}".removesuffix(": "))
    for line in wording.unreached(report):
        add_case(f"not reached: {line}", "skipped", line)
    endings = {"fail": "failure", "inconclusive": "error"}
    add_case("verdict", endings.get(report.verdict), f"{report.verdict}: {report.reason}")
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, "utf-8", xml_declaration=True))


def _ending(report: GateReport, row: GateRow) -> str | None:
    if row.result == "unverifiable":
        return "skipped"
    if row.result == "changed" and report.verdict == "fail" and not row.is_improved:
        return "failure"
    return None


def _xml(content: str) -> str:
    """Escapes the characters that XML cannot hold."""
    return text(content).plain.replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")


def _title(report: GateReport) -> str:
    against = f" against {report.base[:10]}" if report.base else ""
    return f"Gate{against}: "


def _sections(report: GateReport) -> Iterator[tuple[str, Sequence[str]]]:
    effects = [_effect_change(change) for change in report.effects if change.kind != "policy"]
    policy = list(wording.policy(report))
    if not (effects or policy) and report.identical + report.equivalent:
        judged = report.identical + report.equivalent + report.changed
        effects = [f"the same in {formatting.count(judged, 'run')}"]
    yield "effects", _shortened(effects)
    yield "policy", _shortened(policy)
    yield "cost", list(_cost(report.before, report.after))
    yield "not reached", _shortened(list(wording.unreached(report)))
    yield "runs", [_counts(report)]
    yield "unverifiable", counted_reasons(((row.run, row.reason) for row in report.rows), "--json")
    yield "check", about_check(report.checked_with, report.weakness, report.agreement)
    left = ((row.run, row.samples[0].changed.left_trace) for row in report.rows if row.samples)
    yield "left the trace", counted_reasons(left, "--json")
    yield "control", list(wording.control(report))
    if stale := sum(row.from_original_world > 0 for row in report.rows):
        runs = formatting.count(stale, "run")
        yield "caution", [f"{runs} got recorded results after an effect that differs"]
    if report.estimate and report.pending:
        yield "estimate", [estimate(report)]
    else:
        yield "spent", [spending_in_words(report.spent)]
    yield from acceptance(report)


def estimate(report: GateReport) -> str:
    assert report.estimate
    return (
        f"{formatting.count(report.pending, 'run')} to fork, for about "
        f"{spending_in_words(report.estimate)}, controls included. "
        "Runs that differ are then sampled again."
    )


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _SHOWN:
        return lines
    return [*lines[:_SHOWN], f"and {len(lines) - _SHOWN} more, see --json"]


def _effect_change(change: EffectChange) -> str:
    runs = ", ".join(change.runs[:_RUNS_SHOWN])
    if len(change.runs) > _RUNS_SHOWN:
        runs += f" and {len(change.runs) - _RUNS_SHOWN} more"
    share = f"{len(change.runs)} of {formatting.count(change.of, 'run')}"
    return f"{share}: {wording.effect_change(change)} ({runs})"


def _cost(before: Spending, after: Spending) -> Iterator[str]:
    if not after.model_calls:
        return
    parts = []
    if before.cost is not None and after.cost is not None:
        parts.append(_movement(f"{before.cost:,.4f}", f"{after.cost:,.4f}"))
    if before.tokens is not None and after.tokens is not None:
        parts.append("tokens " + _movement(f"{before.tokens:,}", f"{after.tokens:,}"))
    parts.append("model calls " + _movement(f"{before.model_calls:,}", f"{after.model_calls:,}"))
    yield f"{', '.join(parts)}, in the runs that were followed to their end"


def _movement(before: str, after: str) -> str:
    return f"unchanged at {after}" if before == after else f"from {before} to {after}"


def acceptance(report: GateReport) -> Iterator[tuple[str, Sequence[str]]]:
    if report.accepted is None:
        return
    replaced = [each for each in report.accepted if each.reason is None]
    lines = [f"{formatting.count(len(replaced), 'run')} replaced in the bundle"]
    for each in replaced:
        if each.differences:
            lines.append(f"{each.run}: {'; '.join(map(wording.difference, each.differences))}")
    lines = _shortened(lines)
    for name, number in Counter(each.ends_at for each in replaced if each.ends_at).items():
        lines.append(
            f"{formatting.one_line(name)} was not performed, so the recording ends there in "
            f"{formatting.count(number, 'run')}. Record again to test what follows it"
        )
    if dropped := sum(each.scores_dropped for each in replaced):
        lines.append(f"{formatting.count(dropped, 'score')} of the old recordings dropped")
    yield "accepted", lines
    reasons = ((each.run, each.reason) for each in report.accepted)
    yield "not accepted", counted_reasons(reasons, "--json")


def _counts(report: GateReport) -> str:
    changed = f"{report.changed} changed"
    if report.improved:
        changed += f" ({report.improved} improved)"
    line = (
        f"{report.identical} identical, {report.equivalent} equivalent, {changed}, "
        f"{report.unverifiable} unverifiable"
    )
    return f"{line}, {report.pending} pending" if report.pending else line
