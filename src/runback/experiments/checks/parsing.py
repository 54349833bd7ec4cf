"""Turns what a user gives as a check into a `CheckSpec`, and refuses what cannot work."""

from __future__ import annotations

import difflib
import os
import re
import shutil
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.settings import CheckSpec
from runback.experiments.checks import expression
from runback.experiments.checks.judge_model import endpoint_of
from runback.runtime.base.configuration import find_settings

Function: TypeAlias = Callable[[dict[str, Any]], object]
Check: TypeAlias = str | CheckSpec | Function
"""A check as it is given. Text is a name from `[checks]`, an expression or a shell command."""

_SHELL_WORDS = re.compile(
    r"\.|:|\[\[?|\{|case|cd|command|echo|eval|exec|exit|export|false|for|if|printf|read|set|"
    r"source|test|time|trap|true|type|ulimit|umask|unset|until|while"
)
_OPENING = re.compile(r"(?:[!(\s]|(?:true|false)\s*(?:&&|\|\|))*")
_SHELL_FUNCTION = re.compile(r"\w+\s*\(\s*\)\s*[{(]")
_FIRST_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s<>()|&;])*""")
# No useful command begins in one of these ways.
_ONLY_AN_EXPRESSION = re.compile(
    r"""
    (?!(?:if|while|until|time)\b) [\w.]+ \s* \(                    # a call
    | [\w.]+ \s* (?: ==|!=|<=|>= | [<>] \s* [\d.]+ (?![^\s)&|]) )   # a comparison
    | (?:"[^"]*"|'[^']*') (?: \s+in\s | \s*[=!]= | \.\w+\( )        # text, and then an operator
    | [\w.]+ = (?:"[^"]*"|'[^']*'|[\w.]*) \s* $                     # = in place of ==
    | \[ \s* (?:"[^"]*"|'[^']*') \s* (?: , | \]\. )                 # a list
    """,
    re.VERBOSE,
)
_OPERATOR = re.compile(r"[<>(]|[=!]=|\s(?:in|=)\s")


def parse(
    check: Check, *, commands: bool = True, judge_model: str | None = None
) -> CheckSpec | Function:
    """Returns the check in a form that is valid and, unless it is a function, can be stored.

    Args:
        check: The check as it was given.
        commands: Whether a command may be given. One that `[checks]` names is always accepted.
        judge_model: The model of a judge, in place of its own.

    Raises:
        Error: The check has a mistake, or is a command where none may be given.
    """
    if callable(check):
        return check
    named = find_settings(os.getcwd()).checks
    if isinstance(check, CheckSpec):
        spec = check
    elif not (isinstance(check, str) and check.strip()):
        raise Error(
            "A check is a command, an expression, or from Python a function.",
            "A command gets the run as JSON on standard input: exit 0 passes, and 1 fails.",
        )
    elif check.strip() in named:
        spec = named[check.strip()]
    elif _is_expression(check):
        spec = CheckSpec(expression=check.strip())
    else:
        _refuse_unknown_name(check.strip(), named)
        spec = CheckSpec(command=check)
    if spec.command and not commands and spec not in named.values():
        raise Error(
            "That is not an expression or the name of a check, and a command cannot be given here.",
            'Write an expression such as called("refund"), or add to [checks] in runback.toml.',
        )
    return _validated(spec, judge_model)


def _validated(spec: CheckSpec, judge_model: str | None) -> CheckSpec:
    if spec.kind is None:
        raise Error(
            "The check is empty, or is of more than one kind.",
            "Give one of an expression, a question for a judge, or a command.",
        )
    if spec.expression:
        expression.validate(spec.expression)
    if spec.judge:
        model = judge_model or spec.model or os.environ.get("RUNBACK_JUDGE_MODEL")
        spec = replace(spec, model=model)
        endpoint_of(spec)
    elif judge_model:
        raise Error("`judge_model=` is for a judge, and this check is none.", "Leave it out.")
    return spec


def _is_expression(text: str) -> bool:
    """Whether the text is meant as an expression, though it may have a mistake.

    The shell must never get a misspelt one: `tokns > 5` would write a file, and `status="ok"`
    would pass every run.
    """
    text = _OPENING.sub("", text, count=1).rstrip()
    if _SHELL_FUNCTION.match(text):
        return False
    if _ONLY_AN_EXPRESSION.match(text):
        return True
    word = _first_word(text)
    if re.split(r"\W", word)[0] in expression.NAMES and not re.match(r"\w+=", word):
        is_path = "/" in word and not _is_divisor(word.partition("/")[2])
        return not (is_path or shutil.which(word))
    return not _can_be_run(word) and _OPERATOR.search(text) is not None


def _is_divisor(text: str) -> bool:
    return text in expression.NAMES or text.replace(".", "", 1).isdecimal()


def _first_word(text: str) -> str:
    found = _FIRST_WORD.match(text)
    return found[0].strip("\"'") if found else ""


def _can_be_run(word: str) -> bool:
    """Whether a command may begin with this word. A path or a variable is taken on trust."""
    if not word or _SHELL_WORDS.fullmatch(word) or re.search(r"[/\\$`]|^\w+=", word):
        return True
    return shutil.which(word) is not None


def _refuse_unknown_name(text: str, names: Collection[str]) -> None:
    if not (names and re.fullmatch(r"[\w-]+", text)) or _can_be_run(text):
        return
    close = difflib.get_close_matches(text, names, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Its checks are: {', '.join(names)}."
    raise Error(f"{text} is neither a command nor a check in runback.toml.", hint)


def storable(check: Check | None) -> CheckSpec | None:
    """Returns what a plan keeps of a check. A function cannot be kept."""
    parsed = None if check is None else parse(check)
    return parsed if isinstance(parsed, CheckSpec) else None


def label(check: Check) -> str:
    """Returns the words by which a report names the check."""
    if isinstance(check, str):
        return check
    if isinstance(check, CheckSpec):
        return check.label
    return f"the function {getattr(check, '__name__', type(check).__name__)}"
