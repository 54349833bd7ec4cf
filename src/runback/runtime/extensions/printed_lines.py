"""Records the lines that the user's own code prints, and checks that a replay prints them too.

Standard output as a whole cannot be compared. Libraries write to it too, a replayed step prints all
its text at once, and threads interleave their lines. So text is collected separately for each task,
and separately for the user's code and for everything else.
"""

from __future__ import annotations

from collections import defaultdict

from runback.core.compare.printed_lines import STDOUT, first_lost_line
from runback.runtime.base import call_sites
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import TaskContext

_TOPIC = "printed"
_PRINTING_MODULES = ("pprint", "json", "click.utils", "click.termui", "typer._click.utils")
"""Text that is printed through these modules counts as printed by their caller."""

_printed_text: RunLocal[dict[tuple[bool, str], list[str]]] = RunLocal()
"""The pieces of text, by whether the user's code printed them and by the task's label."""


def note(task: TaskContext, text: str, *, is_replayed: bool) -> None:
    """Must be called from within the write, so that the stack shows who is printing."""
    is_in_step = task.step and any(step.call.kind != "agent" for step in task.step.lineage())
    is_own = False
    if not (is_replayed or is_in_step):
        is_own = call_sites.users_caller(_PRINTING_MODULES) is not None
    pieces = _printed_text.setdefault(task.run, defaultdict(list))
    pieces[is_own, task.label].append(text)


def _lines(run: RunContext, *, only_own: bool) -> list[str]:
    lines = []
    for (is_own, _), pieces in list((_printed_text.get(run) or {}).items()):
        if only_own and not is_own:
            continue
        text = "".join(pieces)
        if run.values.path_mapping:
            text = run.values.path_mapping.to_original(text.encode(errors="replace")).decode()
        for line in run.values.redactor.redact_text(text).split("\n"):
            # Text before a carriage return gets overwritten, as in a progress bar.
            if last := line.rstrip().rpartition("\r")[2]:
                lines.append(last)
    return lines


def finish(run: RunContext) -> None:
    """Stores the run's lines or, in a replay, finds the first recorded line that is missing."""
    diagnostics = run.mode.diagnostics
    # An agent that starts from a checkpoint prints other lines than one that starts at the top.
    ran_from_start = diagnostics.started_from is None
    if run.recorder.is_writing:
        is_kept = ran_from_start and run.settings.capture_level("agent") == "full"
        lines = _lines(run, only_own=True) if is_kept else []
        # The last note counts, so a resumed run needs one even if it is empty.
        if lines or run.replayer:
            run.recorder.note(_TOPIC, lines)
        return
    is_comparable = run.output.echo is not None and ran_from_start and not diagnostics.stopped
    if run.replayer and is_comparable:
        notes = run.replayer.recording.noted(_TOPIC)
        if notes:
            printed = _lines(run, only_own=False)
            volatile = run.settings.volatile.get(STDOUT, ())
            diagnostics.lost_line = first_lost_line(notes[-1], printed, volatile)
