from __future__ import annotations

from functools import partial

import click

from runback.cli import options, restore
from runback.cli.hints import hint, with_flags
from runback.cli.terminal import Terminal, text, word
from runback.cli.verdicts import name_guards
from runback.core.errors import Error
from runback.core.log.leftovers import leftovers
from runback.core.log.rollbacks import GROUP, Rollback, UndoResult
from runback.query import formatting
from runback.query.description import next_for
from runback.recovery.group_rollback import effects_in_order
from runback.recovery.rollback import CutShort


@click.command("rollback")
@options.run_argument("run")
@click.option("--to", metavar="STEP", help="A checkpoint, a step to go back before, or 0 for all.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option("--partial", "is_partial", is_flag=True, help="Go on though not all can be undone.")
@options.json_option
@options.store_option
@options.command_argument
def command(
    run: str,
    to: str | None,
    dry_run: bool,
    yes: bool,
    is_partial: bool,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """Take a run back: undo its effects, latest first, and restore its files.

    Without --to it goes to the latest checkpoint before the failure. With no failure and no
    checkpoint of the agent's, it goes to the start. Exits with 1 unless all was taken back.

    \b
    Examples:  runback rollback last --dry-run
               runback rollback last --to book_flight --yes
    """
    journal = options.journal()
    found = journal.show(run)
    go_back = partial(journal.rollback, found, to=to, partial=is_partial, command=words)
    if dry_run:
        return report(go_back(dry_run=True), as_json)
    if not yes:
        plan = go_back(dry_run=True)
        if plan.status == "refused":
            return report(plan, as_json)
        _show(Terminal(stderr=True), plan)
        if not (options.can_ask() and click.confirm("Roll it back?", err=True)):
            raise Error("Nothing was rolled back.", "Confirm on a terminal, or pass --yes.")
        has_moved = journal.show(found)._recording.link != found._recording.link
        if has_moved or (plan.group and go_back(dry_run=True).order != plan.order):
            raise Error("The run has changed since that plan.", "Run the command again.")
    try:
        return report(go_back(), as_json)
    except CutShort as cut:
        Terminal(stderr=True).line(with_flags(cut))
        return 1


def report(rollback: Rollback, as_json: bool) -> int:
    if as_json:
        options.print_json(rollback.to_json())
    else:
        _show(Terminal(), rollback)
    return int(rollback.status not in ("done", "planned"))


def _show(terminal: Terminal, rollback: Rollback) -> None:
    failure, parts = rollback.failure, (rollback, *rollback.others)
    is_over = rollback.status in ("done", "incomplete")
    step = f", at step {failure.step}" if failure.step else ""
    others = [f"{other.run} to {_place(other)}: it took {other.cause}" for other in parts[1:]]
    terminal.line(text(f"Rollback of {rollback.run}", "bold"), "  ", word(rollback.status))
    terminal.fields(
        [
            ("failure", f"{failure.kind}{step}: {failure.reason}"),
            ("back to", _place(rollback) + f": it took {rollback.cause}" * bool(rollback.cause)),
            ("group", rollback.group),
            ("and with it", "\n".join(others) or None),
        ]
    )
    terminal.line()
    effects = effects_in_order(rollback)
    if not effects:
        terminal.line("  No effect to undo.")
    staying = [(part.run, effect) for part in parts for effect in part.staying]
    for run, effect in (*effects, *staying):
        owner = f"{run} " if others else ""
        padding = " " * (14 - len(effect.status))
        terminal.line("  ", word(effect.status), padding, owner, describe(effect))
    for part in parts:
        if part.files:
            restore.show(terminal, part.run, part.files, is_over=is_over)
    terminal.line()
    name_guards(terminal, rollback.guard, rollback.file_guard)
    if rollback.status == "refused":
        terminal.line("Nothing was changed. To take back what can be, pass --partial.")
    for part in parts:
        _advise(terminal, part, f"run {part.run}" if others else "this run", is_over=is_over)


def summary(rollback: Rollback) -> str:
    """How a finished rollback ended, and a line for all that is still in place."""
    lines = [f"{rollback.status}, back to {_place(rollback)}"]
    for effect in (*rollback.effects, *rollback.staying):
        if effect.status != "undone":
            lines.append(f"{effect.status}: {describe(effect)}")
    if rollback.files and rollback.status != "done":
        for each in rollback.files.skipped:
            lines.append(f"not put back: {each['path']}: {each['reason']}")
    return "\n".join(lines)


def describe(effect: UndoResult) -> str:
    called = effect.name if effect.input is None else formatting.call(effect.name, effect.input)
    return f"step {effect.step} {called}: {_how(effect)}"


def _place(rollback: Rollback) -> str:
    place = f"the checkpoint {rollback.checkpoint}" if rollback.checkpoint else "the start"
    if rollback.checkpoint or rollback.at > 1:
        place = f"{place}, before step {rollback.at}".removeprefix("the start, ")
    return place


def _advise(terminal: Terminal, rollback: Rollback, called: str, *, is_over: bool) -> None:
    standing = [e for e in rollback.effects if e.status not in ("undone", "planned")]
    if rollback.files and any(effect.reason == "it has no undo" for effect in standing):
        label = 'effect = "workspace" under [tools.NAME] in runback.toml'
        terminal.line(text(f"If a tool only changes these files, say so: {label}", "dim"))
    if is_over and standing and options.journal().show(rollback.run).parent is None:
        names = ", ".join(dict.fromkeys(effect.name for effect in standing))
        terminal.line(f"In {called}, the next call of {names} will wait for a person.")
    if is_over:
        journal = options.journal()
        run = journal.show(rollback.run)
        if leftovers(run._recording):
            terminal.line(hint(f"What {called} has left waits for a person: runback inbox"))
            return
        for command in next_for(run, journal._store)[:1]:
            terminal.line(hint(f"Go on from there with: {command}"))


def _how(effect: UndoResult) -> str:
    if effect.status == "staying":
        return "it came before that position, and is left in place"
    if effect.by == GROUP:
        return effect.reason or "by the rollback of the run that it started"
    by = "restoring the files" if effect.by == "workspace" else str(effect.by).rpartition(":")[2]
    return with_flags(effect.reason or f"by {by}")
