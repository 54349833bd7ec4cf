"""Rewrites the Python keywords in a library message as command-line flags.

The library does not know whether a program or the `runback` command called it, so its messages name
an option as a Python keyword in backticks. The command line and the viewer pass each message
through `as_flags` before they show it. Recorded text must never be passed through it.
"""

from __future__ import annotations

import ast
import json
import re
import shlex

_KEYWORD = re.compile(r"`([a-z_]+)=([^`\n]*)`")

_SPELT_ALIKE = """
    against allow_effects args at base budget by calling check check_timeout code content dry_run
    each endpoint engine files fork_timeout forks format from_checkpoint group hashes id identity
    instructions jobs limit live max_samples max_tokens model partial policy port rate ray_address
    reason refresh replace resample result retry samples set since state status stay store strict
    to tool until workspace yes
"""

FLAGS = {keyword: "--" + keyword.replace("_", "-") for keyword in _SPELT_ALIKE.split()} | {
    "command": "-- COMMAND",
    "fault": "--fault",
    "file": "--output",
    "fresh": "--fresh",
    "judge_model": "--judge-model",
    "recorded_model": "--recorded-model",
    "search": "--search",
    "tags": "--tag",
    "url": "--store",
}
"""The flag for each keyword. A keyword that has no flag, such as `agent=`, is shown as written."""

FLAGS_OF_COMMAND = {
    "cohort": {"name": "--agent"},
    "score": {"name": "--name"},
    "scorecard": {"name": "--agent"},
    "prune": {"tags": "--erase-tag"},
    "record": {"function": "--each"},
    "settle": {"result": "--done", "undone": "--undone"},
    "note": {"wrong": "--wrong", "found": "--found", "change": "--change"},
    "signoff": {"owner": "--owner", "version": "--version", "fallback": "--fallback"},
}
"""Keywords that mean something else, or nothing, outside one command."""

_FLAGS_WITH_VALUE = {"result=NOT_DONE": "--not-done", "undone=False": "--keep"}
_TAKE_JSON = ("--result", "--done", "--args")
_TAKE_JSON_PAIRS = ("--state", "--set")


def as_flags(message: str, command: str | None = None) -> str:
    """Returns the message with `at=3` as `--at 3`, and so on, for a user of this subcommand."""
    flags = FLAGS | FLAGS_OF_COMMAND.get(command or "", {})

    def rewrite(match: re.Match[str]) -> str:
        keyword, value = match.groups()
        if f"{keyword}={value}" in _FLAGS_WITH_VALUE:
            return _FLAGS_WITH_VALUE[f"{keyword}={value}"]
        if keyword not in flags:
            return match[0]
        if not value or keyword == "command":
            return flags[keyword]
        return _with_value(flags[keyword], value)

    return _KEYWORD.sub(rewrite, message)


def _with_value(flag: str, source: str) -> str:
    """Returns the flag followed by a value, which `source` spells in Python."""
    try:
        value = ast.literal_eval(source)
        if flag in _TAKE_JSON:
            return f"{flag} {shlex.quote(json.dumps(value))}"
        if value is True:
            return flag
        return " ".join(f"{flag} {shlex.quote(word)}" for word in _words(flag, value))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        # The message has a placeholder, such as NAME, where the value goes.
        return f"{flag} {source}"


def _words(flag: str, value: object) -> list[str]:
    """Returns one word for each time that the flag has to be repeated."""
    if isinstance(value, dict):
        spell = json.dumps if flag in _TAKE_JSON_PAIRS else _as_text
        return [f"{key}={spell(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return [_as_text(value)]


def _as_text(value: object) -> str:
    return "..." if value is Ellipsis else str(value)
