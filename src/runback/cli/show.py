from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from runback.cli import gaps, options
from runback.cli.hints import HOW_TO_SETTLE, with_flags, with_store
from runback.cli.styled import Text
from runback.cli.terminal import STYLES, Terminal, join, text, word
from runback.core.errors import Error
from runback.core.records import Run, Step
from runback.core.scores import Score
from runback.journal import store_of
from runback.providers.conversation import Message
from runback.query import formatting, status, threads, timeline
from runback.query.description import describe_group, describe_head, describe_steps
from runback.query.details import conversation_of
from runback.query.overview import Head, head_of
from runback.query.scores import scores_of
from runback.query.summaries import (
    fidelity_of,
    fields_of,
    gaps_in_words,
    in_words,
    kind_of,
    notes_on,
    summary_of,
    time_of,
)
from runback.store import Store

_MEMBERS_SHOWN = 8
_MAX_SHOWN = 20_000


@click.command("show")
@options.run_argument("run")
@click.argument("step", required=False)
@click.option("--conversation", is_flag=True, help="Show the run's last conversation with a model.")
@options.json_option
@options.store_option
def command(run: str, step: str | None, conversation: bool, as_json: bool) -> None:
    """Show a run's steps, or one step in full.

    \b
    Examples:  runback show last
               runback show last refund
    """
    journal = options.journal()
    found = journal.show(run)
    if conversation and step is None:
        call = status.last_model_call(found)
        if call is None:
            raise Error(f"Run {found.id} called no model.", "Leave --conversation out.")
        step = str(call.number)
    if as_json and step is None:
        store = store_of(journal)
        steps = describe_steps(found, store)
        options.print_json_ending_with(describe_head(found, store), "steps", steps)
    elif as_json:
        options.print_json(journal.describe(found, step))
    elif step is None:
        _show_run(Terminal(), found, store_of(journal))
    else:
        _show_step(Terminal(), found.step(step), journal.describe(found, step), store_of(journal))


def _show_run(terminal: Terminal, run: Run, store: Store) -> None:
    head = head_of(run)
    rows = [_timeline_row(line) for line in timeline.lines_of(run, store)]
    gaps.say_if_nothing_was_recorded(terminal, len(rows), run.gaps)
    terminal.line(text(f"Run {run.id}", "bold"), "  ", word(run.status))
    terminal.fields((label, value) for label, value in _head_fields(run, head, store) if value)
    terminal.line()
    if rows:
        terminal.table(("STEP", "KIND", "TOOK", "NOTE", "WHAT"), rows)
    else:
        terminal.line("  No steps: the agent made no call that Runback records.")
    terminal.line()
    terminal.fields(
        [
            ("outcome", head.outcome or "none"),
            ("scores", _scores(scores_of(store, run.id))),
            ("interrupted", _questions(run, store) or None),
            ("rollback", _rollback(run)),
            ("in the inbox", "\n".join(map(str, status.leftovers_of(run))) or None),
            ("not captured", with_flags("\n".join(gaps_in_words(run.gaps))) or None),
            ("next", with_store("\n".join(_next(run, store))) or None),
        ]
    )
    gaps.explain_databases(terminal, run.gaps)
    gaps.suggest_steps(terminal, run.gaps)


def _rollback(run: Run) -> str | None:
    if run.rollback is None:
        return None
    from runback.cli import rollback

    return rollback.summary(run.rollback)


def _scores(scores: list[Score]) -> Text | None:
    lines = [text(formatting.score_line(each), "red" if each.is_failing else "") for each in scores]
    return Text("\n").join(lines) if lines else None


def _next(run: Run, store: Store) -> list[str]:
    """Returns the commands that continue the run, after anything that has to be done first."""
    commands = status.next_commands_in_group(run, store)
    if denial := status.uncaught_denial(run):
        return [denial, *commands]
    if any(wait.needs == "settle" for wait in status.waits_of(run)):
        return [HOW_TO_SETTLE, *commands]
    unsettled = status.unsettled_effects(run)
    if unsettled and commands and commands[0].startswith("runback resume"):
        settle = [command for wait in unsettled for command in wait.commands(run.id)]
        unknown = f"The outcome of {in_words([wait.step for wait in unsettled])} is unknown."
        return [unknown, HOW_TO_SETTLE, *settle, f"Then: {commands[0]}"]
    return commands


def _head_fields(run: Run, head: Head, store: Store) -> Iterator[tuple[str, str | None]]:
    yield "agent", head.agent
    if head.source:
        yield "imported", _source(run)
    if head.at is not None:
        yield "fork of", f"{run.parent}, at step {head.at}"
    started = f"{run.started.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    if head.source and not head.source["has_times"]:
        started = f"not known; imported {started}"
    yield "started", started
    if resumes := status.resume_count(run):
        yield "resumed", formatting.count(resumes, "time")
    yield "workspace", head.workspace
    yield "tags", "  ".join(f"{name}={value}" for name, value in run.tags.items())
    yield "thread", "\n".join(map(_thread, threads.links_of(run, store)))
    group = describe_group(run, store)
    if group["group"]:
        yield "group", _group(group["group"], group["members"])
    yield "links", "\n".join(_link(run.id, link) for link in group["links"])
    yield "kept", formatting.kept(run)
    yield "identity", run.identity
    yield "code", _code(run.conditions)
    yield "model", ", ".join(head.models)
    if calls := head.usage["model_calls"]:
        yield "usage", f"{formatting.count(calls, 'call')}, {formatting.tokens(head.usage)}"


def _thread(link: threads.ThreadLink) -> str:
    parts = [link.thread]
    if link.previous:
        parts.append(f"previous run {link.previous}")
    if link.next:
        parts.append(f"next run {link.next}")
    return ", ".join(parts)


def _questions(run: Run, store: Store) -> str:
    lines = [f"for a person: {question}" for question in threads.questions_of(run)]
    if threads.unanswered(run, store):
        lines.append("No later run has continued the thread.")
    return "\n".join(lines)


def _code(conditions: dict[str, Any]) -> str:
    parts = []
    if conditions["commit"]:
        commit = conditions["commit"][:12]
        if conditions["dirty"]:
            commit += f" with {formatting.count(len(conditions['dirty']), 'dirty file')}"
        parts.append(commit)
    if conditions["python"]:
        parts.append(conditions["python"])
    return ", ".join(parts)


def _group(name: str, members: list[str]) -> str:
    line = f"{name}: {', '.join(members[:_MEMBERS_SHOWN])}"
    if len(members) > _MEMBERS_SHOWN:
        line += f" and {len(members) - _MEMBERS_SHOWN:,} more"
    return line


def _link(run: str, link: dict[str, Any]) -> str:
    def end(owner: str, step: int | None, otherwise: str) -> str:
        place = f"step {step}" if step else otherwise
        return place if owner == run else f"{place} of {owner}"

    producer = end(link["giver"], link["given"], "the answer")
    consumer = end(link["taker"], link["taken"], "the start")
    suffix = " (rolled back)" if link["is_undone"] else ""
    return f"{producer} → {consumer}{suffix}"


def _source(run: Run) -> str:
    source = run.conditions["source"]
    counts = Counter(map(fidelity_of, run.steps))
    steps = ", ".join(f"{count:,} {fidelity}" for fidelity, count in counts.items())
    return "\n".join([f"from {source['format']}; steps: {steps or 'none'}", *source["warnings"]])


def _timeline_row(line: timeline.Line) -> list[Text | str]:
    step = line.step
    notes = [text(note, STYLES.get(tone, "") if tone else "dim") for note, tone in notes_on(step)]
    if step.approval and time_of(step):
        notes.append(text("time includes the wait", "dim"))
    if line.is_stale:
        notes.append(text("may be stale", "yellow"))
    if line.changed_files:
        notes.append(text(formatting.count(line.changed_files, "file"), "cyan"))
    call, result = summary_of(step)
    summary = join("  " * line.depth, call)
    if result:
        summary += text(f" → {result}", "dim" if call else "")
    return [
        text(f"{step.number:>4}", "dim"),
        word("read" if step.kind == "tool" and not step.effect else kind_of(step)),
        text(time_of(step), "dim"),
        Text(", ").join(notes),
        summary,
    ]


def _show_step(terminal: Terminal, step: Step, described: dict[str, Any], store: Store) -> None:
    scores = [score for score in scores_of(store, step.run) if score.step == step.number]
    prompt, reply = conversation_of(step)
    files = described["files"] or {}
    changed = [f"{each['change']} {each['path']}" for each in files.get("changed") or ()]
    lacking = [
        f"{part} {state}"
        for part, state in step.availability.items()
        if state in ("redacted", "expired")
    ]
    title = text(f"Step {step.number} of run {step.run}: {step.name}", "bold")
    terminal.line(title, "  ", word(step.status))
    terminal.fields(
        [
            *(line for line in fields_of(step, files) if line[0] != "status"),
            ("inside", f"step {step.parent}" if step.parent else None),
            ("retry of", f"step {step.retry_of}" if step.retry_of else None),
            ("undone by", f"step {step.undone_by}" if step.undone_by else None),
            ("scores", _scores(scores)),
            ("files changed", "\n".join(changed) or None),
            ("files read", "\n".join(files.get("read", ())) or None),
            ("settings", formatting.brief(prompt.settings) if prompt and prompt.settings else None),
            ("content", ", ".join(lacking) or None),
            ("not captured", "\n".join(map(with_flags, step.gaps)) or None),
        ]
    )
    parts = ["asked", "input", "output", "partial_output", "error", "edited", "printed", "schema"]
    if not step.approval:
        parts.remove("asked")
    if prompt:
        parts.remove("input")
        for message in prompt.messages:
            _show_message(terminal, message)
    if reply:
        parts.remove("output")
        _show_message(terminal, reply, " (the answer)")
    has_output = step.availability["output"] not in ("not_captured", "expired")
    for part in parts:
        value = described.get(part)
        if value is None and not (part == "output" and has_output):
            continue
        if not isinstance(value, str):
            value = json.dumps(value, indent=2, ensure_ascii=False)
        _section(terminal, text(part.replace("_", " "), "bold"), value)


def _show_message(terminal: Terminal, message: Message, remark: str = "") -> None:
    lines = [message.text] if message.text else []
    lines += [formatting.call(call.name, call.arguments) for call in message.tool_calls]
    _section(terminal, join(word(message.role, "bold"), remark), "\n".join(lines))


def _section(terminal: Terminal, title: Text, content: str) -> None:
    terminal.line("\n", title)
    terminal.line("\n".join(f"  {line}".rstrip() for line in content[:_MAX_SHOWN].split("\n")))
    if len(content) > _MAX_SHOWN:
        terminal.line(text(f"  … {len(content) - _MAX_SHOWN:,} more characters: use --json", "dim"))
