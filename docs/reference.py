"""Writes reference.md from the code: python -m docs.reference"""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import click

import runback
from runback import cli
from runback.query.selection import ExperimentFilterOptions

PAGE = Path(__file__).with_suffix(".md")
_HEAD = """# Reference

Made from the code by `python -m docs.reference`. [Command line](reference/commands.md) has the
JSON keys and exit codes, and [Python](reference/python.md) the records and what can be stored.
"""
_CALLS = ("agent", "step", "effect", "checkpoint", "restore", "attempt", "ask", "claim")


def contexts() -> Iterator[click.Context]:
    settings = {**cli.runback.context_settings, "terminal_width": 100}
    root = click.Context(cli.runback, info_name="runback", **settings)
    for name in cli.COMMANDS:
        command = cli.runback.get_command(root, name)
        assert command
        # Click caches the help option, which lacks `-h` if the command was once run on its own.
        vars(command)["_help_option"] = None
        yield click.Context(command, root, name)


def commands() -> Iterator[tuple[str, str]]:
    return ((str(context.info_name), context.get_help()) for context in contexts())


@cache
def names_in(module: str) -> dict[str, object]:
    """Returns a module's names, with those that it imports only for a type checker."""
    names = vars(sys.modules[module]).copy()
    for statement in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
            exec(ast.unparse(ast.Module(statement.body, [])), names)
    return names


def parameters(function: Callable[..., object]) -> Iterator[inspect.Parameter]:
    """Without `self` and annotations, and with the keywords that a `TypedDict` lists spelt out."""
    for each in inspect.signature(function).parameters.values():
        if listed := re.fullmatch(r"Unpack\[(.*)\]", str(each.annotation)):
            names = eval(listed[1], names_in(function.__module__)).__annotations__
            for name in names:
                default = None if name in ExperimentFilterOptions.__annotations__ else ...
                yield inspect.Parameter(name, each.KEYWORD_ONLY, default=default)
        elif each.name != "self":
            yield each.replace(annotation=each.empty)


def _function(name: str, function: Callable[..., object]) -> str:
    shown = str(inspect.Signature(list(parameters(function)))).replace("=Ellipsis", "=...")
    return f"`{name}{shown}`\n\n{_as_markdown(inspect.getdoc(function) or '')}".strip() + "\n"


def _as_markdown(docstring: str) -> str:
    """Turns the Args, Returns and Raises sections into lists, which Markdown would run together."""

    def as_list(section: re.Match[str]) -> str:
        title, body = section.groups()
        if title == "Returns":
            return f"Returns: {' '.join(body.split())}\n"
        entries = (" ".join(entry.split()) for entry in re.split(r"\n(?= {4}\S)", body))
        items = (re.sub(r"^([\w*., ]+):", r"`\1`:", entry) for entry in entries)
        return f"{title}:\n\n" + "".join(f"- {item}\n" for item in items)

    return re.sub(r"^(Args|Returns|Raises):\n((?: {4}.*\n?)+)", as_list, docstring, flags=re.M)


def page() -> str:
    methods = inspect.getmembers(runback.Journal, inspect.isfunction)
    return "\n".join(
        [
            _HEAD,
            "## Commands\n",
            *(f"### {name}\n\n```text\n{text}\n```\n" for name, text in commands()),
            "## In an agent\n",
            *(_function(name, getattr(runback, name)) for name in (*_CALLS, "current", "register")),
            "## Journal\n",
            *(_function(name, method) for name, method in methods if not name.startswith("_")),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page())
