from __future__ import annotations

import json
import os
from collections import Counter
from typing import Any

import click
from rich.text import Text

from runback.cli import gaps, options, rollback
from runback.cli.hints import with_flags, with_store
from runback.cli.terminal import STYLES, Terminal, join, text, word
from runback.core.errors import Error
from runback.core.log.leftovers import leftovers
from runback.core.log.timeline import ancestors
from runback.core.log.usage import model_calls, usage_of
from runback.core.records import Run, Step
from runback.core.replay.divergence import original_world
from runback.query import formatting
from runback.query.conversations import prompt_of, reply_of
from runback.query.description import describe_group, next_for
from runback.query.files import FilesOf
from runback.query.summaries import (
    agent_of,
    fidelity_of,
    gaps_in_words,
    kind_of,
    models_of,
    notes_on,
    receipt_of,
    summary_of,
    time_of,
)
from runback.store import Store

_MEMBERS_SHOWN = 8
_MAX_SHOWN = 20_000


@click.command("show")
@options.run_argument("run")
@click.argument("step", required=False)
@click.option("--conversation", is_flag=True, help="The run's last conversation with a model.")
@options.json_option
@options.store_option
def command(run: str, step: str | None, conversation: bool, as_json: bool) -> None:
    """Show a run's timeline, or one step in full.

    \b
    Examples:  runback show last
               runback show last refund
    """
    journal = options.journal()
    found = journal.show(run)
    if conversation and step is None:
        calls = model_calls(found._recording.records)
        if not calls:
            raise Error(f"Run {found.id} called no model.", "Leave --conversation out.")
        step = str(calls[-1].number)
    if as_json:
        options.print_json(journal.describe(found, step))
    elif step is None:
        _show_run(Terminal(), found, journal._store)
    else:
        _show_step(Terminal(), found.step(step), journal.describe(found, step))


def _show_run(terminal: Terminal, run: Run, store: Store) -> None:
    files, group = FilesOf(run._recording, store), describe_group(run, store)
    recording, conditions = run._recording, run.conditions
    branch = recording.opening.branch
    usage, lives = usage_of(recording.every_step), len(recording.timeline.lives)
    commit, dirty = conditions["commit"], len(conditions["dirty"] or ())
    code = commit and commit[:12] + (
        f" with {formatting.count(dirty, 'dirty file')}" if dirty else ""
    )
    calls = formatting.count(usage["model_calls"], "call")
    stale, source = original_world(recording), conditions.get("source")
    started = f"{run.started.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    is_undated = source and not source["has_times"]
    rows = [_timeline_row(step, run, files, stale) for step in run.steps]
    gaps.say_if_nothing_was_recorded(terminal, len(rows), run.gaps)
    terminal.line(text(f"Run {run.id}", "bold"), "  ", word(run.status))
    terminal.fields(
        [
            ("agent", agent_of(run)),
            ("imported", _source(run) if source else None),
            ("fork of", f"{branch.run}, at step {branch.at}" if branch else None),
            ("started", f"not known; imported {started}" if is_undated else started),
            ("resumed", formatting.count(lives, "time") if lives else None),
            ("workspace", os.fsdecode(recording.workspace.root) if recording.workspace else None),
            ("tags", "  ".join(f"{name}={value}" for name, value in run.tags.items()) or None),
            ("group", _group(group["group"], group["members"])),
            ("links", "\n".join(_link(run.id, **link) for link in group["links"]) or None),
            ("kept", formatting.kept(run)),
            ("identity", run.identity),
            ("code", ", ".join(filter(None, (code, conditions["python"]))) or None),
            ("model", ", ".join(models_of(run)) or None),
            ("usage", f"{calls}, {formatting.tokens(usage)}" if usage["model_calls"] else None),
        ]
    )
    terminal.line()
    if rows:
        terminal.table(("STEP", "KIND", "TOOK", "NOTE", "WHAT"), rows)
    else:
        terminal.line("  No steps: the agent made no call that Runback records.")
    terminal.line()
    terminal.fields(
        [
            ("outcome", "expired" if recording.pruning else formatting.outcome(recording.outcome)),
            ("rollback", rollback.summary(run.rollback) if run.rollback else None),
            ("in the inbox", "\n".join(map(str, leftovers(recording))) or None),
            ("not captured", with_flags("\n".join(gaps_in_words(run.gaps))) or None),
            ("next", with_store("\n".join(next_for(run, store))) or None),
        ]
    )
    gaps.suggest_steps(terminal, run.gaps)


def _group(name: str | None, members: list[str]) -> str | None:
    more = f" and {len(members) - _MEMBERS_SHOWN:,} more" * (len(members) > _MEMBERS_SHOWN)
    return name and f"{name}: {', '.join(members[:_MEMBERS_SHOWN])}{more}"


def _link(
    run: str, giver: str, given: int | None, taker: str, taken: int | None, is_undone: bool
) -> str:
    def end(owner: str, step: int | None, whole: str) -> str:
        return (f"step {step}" if step else whole) + f" of {owner}" * (owner != run)

    ends = end(giver, given, "the answer"), end(taker, taken, "the start")
    return " → ".join(ends) + " (rolled back)" * is_undone


def _source(run: Run) -> str:
    source, counts = run.conditions["source"], Counter(map(fidelity_of, run.steps))
    steps = ", ".join(f"{count:,} {fidelity}" for fidelity, count in counts.items())
    return "\n".join([f"from {source['format']}; steps: {steps or 'none'}", *source["warnings"]])


def _timeline_row(step: Step, run: Run, files: FilesOf, stale: list[int]) -> list[Text | str]:
    around = list(ancestors(run._recording.timeline.steps, step._record))
    notes = [text(note, STYLES.get(tone, "") if tone else "dim") for note, tone in notes_on(step)]
    if step.number in stale:
        notes.append(text("of the original world", "yellow"))
    if changed := (files.of_step(step._record) or {}).get("changed"):
        notes.append(text(formatting.count(len(changed), "file"), "cyan"))
    what, answer = summary_of(step)
    return [
        text(f"{step.number:>4}", "dim"),
        word(kind_of(step)),
        text(time_of(step), "dim"),
        Text(", ").join(notes),
        join("  " * len(around), what, text(f" → {answer}" if answer else "", "dim" * bool(what))),
    ]


def _show_step(terminal: Terminal, step: Step, described: dict[str, Any]) -> None:
    prompt, files = prompt_of(step._recording, step._record), described["files"] or {}
    changed = [f"{each['change']} {each['path']}" for each in files.get("changed") or ()]
    lacking = [pair for pair in step.availability.items() if pair[1] in ("redacted", "expired")]
    title = text(f"Step {step.number} of run {step.run}: {step.name}", "bold")
    terminal.line(title, "  ", word(step.status))
    terminal.fields(
        [
            *(line for line in receipt_of(step, files) if line[0] != "status"),
            ("inside", f"step {step.parent}" if step.parent else None),
            ("retry of", f"step {step.retry_of}" if step.retry_of else None),
            ("undone by", f"step {step.undone_by}" if step.undone_by else None),
            ("files changed", "\n".join(changed) or None),
            ("files read", "\n".join(files.get("read", ())) or None),
            ("settings", formatting.brief(prompt.settings) if prompt and prompt.settings else None),
            ("content", ", ".join(f"{p} {a.replace('_', ' ')}" for p, a in lacking) or None),
            ("not captured", "\n".join(map(with_flags, step.gaps)) or None),
        ]
    )
    parts = ["input", "output", "partial_output", "error", "edited", "printed", "schema"]
    if prompt:
        reply = reply_of(step._recording, step._record)
        parts = parts[2:] if reply else parts[1:]
        for message in (*prompt.messages, *filter(None, [reply])):
            calls = [formatting.call(each.name, each.arguments) for each in message.tool_calls]
            title = join(word(message.role, "bold"), " (the answer)" * (message is reply))
            _section(terminal, title, "\n".join(filter(None, [message.text, *calls])))
    for part in ["asked"] * bool(step.approval) + parts:
        value = described.get(part)
        if value is not None or (part == "output" and step._recording.has(step._record.output)):
            shown = (
                value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            )
            _section(terminal, text(part.replace("_", " "), "bold"), shown)


def _section(terminal: Terminal, title: Text, content: str) -> None:
    terminal.line("\n", title)
    terminal.line("\n".join(f"  {line}".rstrip() for line in content[:_MAX_SHOWN].split("\n")))
    if len(content) > _MAX_SHOWN:
        terminal.line(text(f"  … {len(content) - _MAX_SHOWN:,} more characters: use --json", "dim"))
