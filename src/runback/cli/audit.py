from __future__ import annotations

import click
from rich.text import Text

from runback.cli import options
from runback.cli.hints import with_flags, with_store
from runback.cli.terminal import Terminal, join, text, word
from runback.query import formatting
from runback.query.summaries import in_words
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
    """Say how reproducible a run is, and what to do about each gap.

    \b
    Example:  runback audit last
    """
    audit, terminal = options.journal().audit(run), Terminal()
    if as_json:
        return options.print_json(audit.to_json())
    terminal.line(text(f"Audit of run {audit.run}", "bold"))
    terminal.fields((_LABELS.get(f.aspect, f.aspect), _finding(f)) for f in audit.findings)
    terminal.line("\n", text(f"It supports {_SUPPORTS[audit.supports]}.", "bold"))
    obstacles = list(map(formatting.one_line, audit.obstacles["replay"]))
    because = [*obstacles[:_SHOWN], *_more(len(obstacles))]
    command = audit.command and with_store(audit.command)
    terminal.fields([("because", with_flags("\n".join(because)) or None), ("next", command)])
    return None


def _finding(finding: Finding) -> Text:
    gaps: list[Text | str] = []
    for gap in finding.gaps[:_SHOWN]:
        place = f" ({in_words(gap.steps)})" if gap.steps else ""
        gaps += [
            "\n  ",
            with_flags(formatting.one_line(gap.reason)),
            place,
            "\n    ",
            text(with_flags(gap.remedy), "dim"),
        ]
    kept = f": {formatting.one_line(finding.kept)}" if finding.kept else ""
    return join(word(finding.status), kept, *gaps, *(f"\n  {m}" for m in _more(len(finding.gaps))))


def _more(total: int) -> list[str]:
    return [f"… --json lists {total - _SHOWN:,} more."] * (total > _SHOWN)
