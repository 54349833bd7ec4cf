from __future__ import annotations

from functools import partial

import click

from runback.cli import options, restore
from runback.cli.hints import hint, with_flags
from runback.cli.terminal import Terminal, text, word
from runback.cli.verdicts import name_guards
from runback.core.errors import Error
from runback.core.log.rollbacks import GROUP, Rollback, UndoResult
from runback.journal import store_of
from runback.query import formatting, status
from runback.recovery.group_rollback import effects_in_order
from runback.recovery.rollback import CutShort


@click.command("rollback")
@options.run_argument("run")
@click.option(
    "--to",
    metavar="STEP",
    help="Roll back to this checkpoint, or to just before this step. 0 means the start.",
)
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option(
    "--partial", "is_partial", is_flag=True, help="Roll back even if some effects cannot be undone."
)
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
    """Undo a run's effects, latest first, and restore its files.

    Without --to, the run is rolled back to the latest checkpoint before its failure, or to the
    start if it has no failure and no checkpoint. Exits with 1 if anything was not undone.

    \b
    Examples:  runback rollback last --dry-run
               runback rollback last --to book_flight --yes
    """
    journal = options.journal()
    found = journal.show(run)
    roll_back = partial(journal.rollback, found, to=to, partial=is_partial, command=words)
    if dry_run:
        return report(roll_back(dry_run=True), as_json)
    if not yes:
        plan = roll_back(dry_run=True)
        if plan.status == "refused":
            return report(plan, as_json)
        _show(Terminal(stderr=True), plan)
        if not (options.can_ask() and click.confirm("Roll it back?", err=True)):
            raise Error("Nothing was rolled back.", "Confirm on a terminal, or pass --yes.")
        has_changed = status.head_hash(journal.show(found)) != status.head_hash(found)
        if has_changed or (plan.group and roll_back(dry_run=True).order != plan.order):
            raise Error("The run has changed since that plan.", "Run the command again.")
    try:
        return report(roll_back(), as_json)
    except CutShort as interruption:
        Terminal(stderr=True).line(with_flags(interruption))
        return 1


def report(rollback: Rollback, as_json: bool) -> int:
    if as_json:
        options.print_json(rollback.to_json())
    else:
        _show(Terminal(), rollback)
    return int(rollback.status not in ("done", "planned"))


def _show(terminal: Terminal, rollback: Rollback) -> None:
    failure = rollback.failure
    parts = (rollback, *rollback.others)
    is_over = rollback.status in ("done", "incomplete")
    step = f", at step {failure.step}" if failure.step else ""
    others = [f"{other.run} to {_target(other)}" for other in parts[1:]]
    terminal.line(text(f"Rollback of {rollback.run}", "bold"), "  ", word(rollback.status))
    terminal.fields(
        [
            ("failure", f"{failure.kind}{step}: {failure.reason}"),
            ("back to", _target(rollback)),
            ("group", rollback.group),
            ("also", "\n".join(others) or None),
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
        terminal.line("Nothing was changed. To roll back what can be undone, pass --partial.")
    for part in parts:
        _advise(terminal, part, f"run {part.run}" if others else "this run", is_over=is_over)


def summary(rollback: Rollback) -> str:
    """Returns how a rollback ended, with a line for each effect or file that it left in place."""
    lines = [f"{rollback.status}, back to {_place(rollback)}"]
    for effect in (*rollback.effects, *rollback.staying):
        if effect.status != "undone":
            lines.append(f"{effect.status}: {describe(effect)}")
    if rollback.files and rollback.status != "done":
        for each in rollback.files.skipped:
            lines.append(f"not restored: {each['path']}: {each['reason']}")
    return "\n".join(lines)


def describe(effect: UndoResult) -> str:
    called = effect.name if effect.input is None else formatting.call(effect.name, effect.input)
    return f"step {effect.step} {called}: {_how(effect)}"


def _place(rollback: Rollback) -> str:
    if rollback.checkpoint:
        return f"the checkpoint {rollback.checkpoint}, before step {rollback.at}"
    return f"before step {rollback.at}" if rollback.at > 1 else "the start"


def _target(rollback: Rollback) -> str:
    """Returns how far a run is rolled back, and for a member of a group, why."""
    if rollback.cause:
        return f"{_place(rollback)}: it took {rollback.cause}"
    return _place(rollback)


def _advise(terminal: Terminal, rollback: Rollback, subject: str, *, is_over: bool) -> None:
    standing = [effect for effect in rollback.effects if effect.status not in ("undone", "planned")]
    if rollback.files and any(effect.reason == "it has no undo" for effect in standing):
        setting = 'effect = "workspace" under [tools.NAME] in runback.toml'
        terminal.line(text(f"If a tool only changes these files, say so: {setting}", "dim"))
    if not is_over:
        return
    journal = options.journal()
    run = journal.show(rollback.run)
    if standing and run.parent is None:
        names = ", ".join(dict.fromkeys(effect.name for effect in standing))
        terminal.line(f"In {subject}, the next call of {names} will wait for a person.")
    if status.leftovers_of(run):
        terminal.line(hint(f"Decide about what {subject} has left in place: runback inbox"))
        return
    commands = status.next_commands_in_group(run, store_of(journal))
    if commands:
        terminal.line(hint(f"Continue with: {commands[0]}"))


def _how(effect: UndoResult) -> str:
    if effect.status == "staying":
        return "it came before the rollback point, and is left in place"
    if effect.by == GROUP:
        return effect.reason or "by the rollback of the run that it started"
    by = "restoring the files" if effect.by == "workspace" else str(effect.by).rpartition(":")[2]
    return effect.reason or f"by {by}"
