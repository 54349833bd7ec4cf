from __future__ import annotations

import click

from runback.cli import options
from runback.cli.hints import print_next_step, with_flags
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, join, text, word
from runback.query import formatting
from runback.query.summaries import in_words
from runback.reports import next_steps
from runback.reports.reproducibility import Finding

_SHOWN = 8
_LABELS = {"tools": "tools and results", "human_decisions": "human decisions"}
_SUPPORTS = {
    "replay": "reconstruction and replay",
    "reconstruction": "reconstruction, but not replay",
    "rerun": "only a fresh rerun",
}


@click.command("audit")
@options.run_argument("run")
@options.json_option
@options.store_option
def command(run: str, as_json: bool) -> None:
    """Check whether one run's recording is complete enough to replay.

    The report lists what was not recorded, and how to record it next time.

    \b
    Example:  runback audit last
    """
    audit = options.journal().audit(run)
    if as_json:
        options.print_json(audit.to_json())
        return
    terminal = Terminal()
    terminal.line(text(f"Audit of run {audit.run}", "bold"))
    terminal.line(f"The recording supports {_SUPPORTS[audit.supports]}.")
    print_next_step(terminal, next_steps.after_audit(audit))
    obstacles = [with_flags(formatting.one_line(each)) for each in audit.obstacles["replay"]]
    if obstacles:
        terminal.line()
        terminal.fields([("no replay", "\n".join(obstacles[:_SHOWN]) + _more(len(obstacles), ""))])
    terminal.line()
    terminal.fields((_LABELS.get(f.aspect, f.aspect), _finding(f)) for f in audit.findings)


def _finding(finding: Finding) -> Text:
    parts: list[Text | str] = [word(finding.status)]
    if finding.kept:
        parts.append(f": {formatting.one_line(finding.kept)}")
    for gap in finding.gaps[:_SHOWN]:
        place = f" ({in_words(gap.steps)})" if gap.steps else ""
        parts.append(f"\n  {with_flags(formatting.one_line(gap.reason))}{place}")
        parts.append(text(f"\n    {with_flags(gap.remedy)}", "dim"))
    return join(*parts, _more(len(finding.gaps), "  "))


def _more(total: int, indent: str) -> str:
    return f"\n{indent}… --json lists {total - _SHOWN:,} more." if total > _SHOWN else ""
