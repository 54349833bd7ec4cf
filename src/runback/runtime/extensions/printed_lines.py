"""Keeps the lines that the user's own code prints, and in a replay looks for them again.

Standard output itself will not do for that. Libraries write to it too, a step's output comes all at
once when it is served, and threads cut into each other's lines. So lines are put together apart for
each task, and apart for the user's code and everything else.
"""

from __future__ import annotations

from collections import defaultdict

from runback.core.compare.printed_lines import STDOUT, first_lost_line
from runback.runtime.base import call_sites
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import TaskContext

_TOPIC = "printed"
_PRINTERS = ("pprint", "json", "click.utils", "click.termui", "typer._click.utils")
"""The modules that only pass on what they are given."""

_pieces: RunLocal[dict[tuple[bool, str], list[str]]] = RunLocal()


def note(task: TaskContext, text: str, *, is_served: bool) -> None:
    """Called from within the write, so that the stack tells who is printing."""
    is_in_step = task.step and any(step.call.kind != "agent" for step in task.step.lineage())
    is_own = not (is_served or is_in_step) and call_sites.users_caller(_PRINTERS) is not None
    pieces = _pieces.setdefault(task.run, defaultdict(list))
    pieces[is_own, task.label].append(text)


def _lines(run: RunContext, *, only_own: bool) -> list[str]:
    lines = []
    for (is_own, _), pieces in list((_pieces.get(run) or {}).items()):
        if only_own and not is_own:
            continue
        text = "".join(pieces)
        if run.values.path_mapping:
            text = run.values.path_mapping.to_original(text.encode(errors="replace")).decode()
        for line in run.values.redactor.redact_text(text).split("\n"):
            # What a carriage return lets be overwritten is a progress display.
            if last := line.rstrip().rpartition("\r")[2]:
                lines.append(last)
    return lines


def finish(run: RunContext) -> None:
    diagnostics = run.mode.diagnostics
    # An agent that starts from a checkpoint prints other lines than one that starts at the top.
    is_whole = diagnostics.started_from is None
    if run.recorder.is_writing:
        is_kept = is_whole and run.settings.capture_level("agent") == "full"
        lines = _lines(run, only_own=True) if is_kept else []
        # The last note counts, so a resumed run needs one even if it is empty.
        if lines or run.replayer:
            run.recorder.note(_TOPIC, lines)
    elif run.replayer and run.output.echo is not None and is_whole and not diagnostics.stopped:
        notes = run.replayer.recording.noted(_TOPIC)
        if notes:
            printed, excused = _lines(run, only_own=False), run.settings.volatile
            diagnostics.lost_line = first_lost_line(notes[-1], printed, excused.get(STDOUT, ()))
