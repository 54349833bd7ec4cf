"""Reports what an agent did outside any step, and how to record that as a step."""

from __future__ import annotations

import json
from collections.abc import Sequence

from runback.cli.hints import hint
from runback.cli.terminal import Terminal, text
from runback.core.log.diagnostics import Gap
from runback.core.policy.withholding import table_of
from runback.query.summaries import OPEN_DATABASE, is_open_database

_FUNCTIONS_SHOWN = 5


def say_if_nothing_was_recorded(terminal: Terminal, steps: int, gaps: Sequence[Gap]) -> None:
    """Warns about a run with gaps and no steps, whose report would otherwise look healthy."""
    # A connection or a process says the most about why there is no step.
    likely_causes = [gap for gap in gaps if gap.kind in ("network", "process")]
    others = [gap for gap in gaps if gap.kind not in ("value", "workspace", "script")]
    if steps or not others:
        return
    cause = (likely_causes or others)[0].reason.removesuffix(" was refused")
    terminal.line(
        text("Nothing was recorded", "bold yellow"),
        f", because the agent made no call that Runback recognises. "
        f"Runback saw only this: {cause}.",
    )


def explain_databases(terminal: Terminal, gaps: Sequence[Gap]) -> None:
    """Says what follows from a SQLite database that was opened outside any step."""
    if any(map(is_open_database, gaps)):
        terminal.line(hint(OPEN_DATABASE))


def suggest_steps(terminal: Terminal, gaps: Sequence[Gap]) -> bool:
    """Prints the settings that would record, as steps, the functions in which these gaps arose.

    Returns false if no gap names a function.
    """
    functions = list(dict.fromkeys(gap.function for gap in gaps if gap.function))
    if not functions:
        return False
    terminal.line(
        text("To record that as a step, add this to runback.toml and record again:", "dim")
    )
    tables: set[str] = set()
    for function in functions[:_FUNCTIONS_SHOWN]:
        table = table_of(function.partition(":")[2].rpartition(".")[2])
        if table in tables:
            table = table_of(function)
        tables.add(table)
        terminal.line(f"[{table}]")
        terminal.line(f"function = {json.dumps(function, ensure_ascii=False)}")
    terminal.line(text("If the function only reads, add effect = false below it.", "dim"))
    return True
