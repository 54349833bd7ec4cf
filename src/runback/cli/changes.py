"""The options that say what to change, which `fork` and `cohort` share."""

from __future__ import annotations

import codecs
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from runback.cli import options
from runback.core.errors import Error
from runback.experiments.changing import Changes

CONFOUNDED = "Confounded: several things changed, so no single one explains a difference."

_add_options = options.combined(
    click.option("--result", metavar="JSON|@FILE", help="Make the step return this result."),
    options.pairs_option(
        "--state", "state", "PATH=JSON", "Change this part of the checkpoint's state."
    ),
    click.option("--model", metavar="NAME[@URL]", help="Use this model from the step on."),
    options.pairs_option("--set", "set", "KEY=JSON", "Change this model setting from the step on."),
    click.option(
        "--instructions",
        metavar="FILE",
        help="Use this file as the system prompt from the step on.",
    ),
    click.option("--resample", is_flag=True, help="Ask the model again from the step on."),
    click.option(
        "--fresh",
        is_flag=True,
        help="Run the agent again on the same input, with every model call and read live. No "
        "effect is performed.",
    ),
    click.option(
        "--refresh",
        metavar="NAME",
        multiple=True,
        help="Run this tool again instead of using its recorded result. A read runs for real, and "
        "an unlabelled tool runs contained.",
    ),
    options.pairs_option(
        "--tool", "tool", "NAME=module:function", "Replace a tool from the step on."
    ),
    click.option("--policy", metavar="FILE", help="Apply this policy from the step on."),
    click.option(
        "--code",
        is_flag=True,
        help="Run the tools whose code or version has changed. A read runs for real, and an "
        "unlabelled tool runs contained.",
    ),
    click.option(
        "--base",
        metavar="REF",
        help="With --code, run the controls under the code of this commit. The default is the "
        "commit at which the run was recorded, or else HEAD.",
    ),
    click.option("--allow-effects", is_flag=True, help="Perform new effects for real."),
)


def change_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options to a command, which receives those that were given as `changes`."""

    @functools.wraps(command)
    def with_changes(**given: Any) -> Any:
        changes = {name: given.pop(name) for name in (*Changes.__annotations__, "base")}
        changes = {name: value for name, value in changes.items() if value or value == ""}
        if "result" in changes:
            changes["result"] = options.read_json("--result", changes["result"])
        for name in changes.keys() & {"state", "set"}:
            pairs = changes[name].items()
            changes[name] = {key: options.read_json(f"--{name} {key}", text) for key, text in pairs}
        if "instructions" in changes:
            changes["instructions"] = _read_text(changes["instructions"])
        return command(changes=changes, **given)

    return _add_options(with_changes)


def _read_text(file: str) -> str:
    try:
        content = Path(file).expanduser().read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as problem:
        hint = "--instructions takes the path of a text file."
        raise Error(f"{file[:200]} cannot be read: {problem.strerror}.", hint) from None
    except UnicodeDecodeError:
        raise Error(f"{file} is not UTF-8 text.", "Save it as UTF-8.") from None
    if not text.strip():
        raise Error(f"{file} is empty.", "Write the instructions in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
