"""Turns the parsed tables of `runback.toml` into `Settings`.

A key that Runback does not understand is an error, because a misspelt `approval` must not leave a
tool unguarded. Keys may be written in any letter case. Names that the user chooses, such as the
`refund` of `[tools.refund]`, keep their case.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from runback.core import durations, expressions
from runback.core.errors import Error
from runback.core.log.vocabulary import STEP_KINDS
from runback.core.redaction.fields import is_path
from runback.core.settings import (
    LEVELS,
    Authority,
    CheckpointRules,
    CheckSpec,
    HttpRule,
    Periods,
    Price,
    Redaction,
    Retention,
    Settings,
    ToolRule,
    WorkspaceRules,
)

_TABLES: dict[str, type[msgspec.Struct]] = {
    "authority": Authority,
    "checkpoints": CheckpointRules,
    "workspace": WorkspaceRules,
    "redact": Redaction,
    "retention": Retention,
    "retention.effects": Periods,
}
_NAMED_TABLES: dict[str, type[msgspec.Struct]] = {
    "tools": ToolRule,
    "http": HttpRule,
    "prices": Price,
}
"""These hold one table for each name that the user chooses."""

_CAPTURE_KEYS = ("default", *STEP_KINDS)
_FUNCTION_KEYS = ("function", "undo", "settle", "fallback", "notify")
_TOML_HINT = 'Put text in "quotes" and a list in ["brackets"]. Write numbers, true and false bare.'


def read_settings(document: dict[str, Any], file: str) -> Settings:
    """Converts and checks a parsed settings file. `file` names the file in error messages."""
    try:
        settings: Settings = _read_table(document, Settings, "")
        _check_policy(settings.authority, "authority")
        for name, tool in settings.tools.items():
            _check_tool(name, tool)
        _check_redaction(settings.redact)
        check_retention(settings.retention, _describe_key)
    except Error as error:
        raise Error(f"{file}: {error.message}", error.hint) from None
    return settings


def check_retention(rules: Retention, describe_key: Callable[[str, str], str]) -> None:
    """Checks the periods. `describe_key` names a key of a table in an error message."""
    for table, periods in (("retention", rules), ("retention.effects", rules.effects)):
        for key in Periods.__struct_fields__:
            period = getattr(periods, key)
            if period is None:
                continue
            # A number without a unit would mean seconds, where the user may have meant days.
            lacks_unit = str(period).replace(".", "", 1).isdecimal() and float(period) > 0
            if lacks_unit or durations.period(period) is None:
                raise Error(
                    f"{describe_key(key, table)} is not a span of time: {period!r}.",
                    f'{durations.HINT} To keep the data for good, write "forever".',
                )


def _read_table(table: object, cls: type[msgspec.Struct], name: str) -> Any:
    if not isinstance(table, dict):
        raise Error(
            f"[{name}] has the wrong type: it must be a table.",
            f"Write [{name}] on a line of its own, with its keys on the lines below.",
        )
    fields = _with_lower_case_keys(table, name)
    for key in cls.__struct_fields__:
        if key in fields:
            fields[key] = _read_value(fields[key], key, name)
    try:
        return cls(*msgspec.structs.astuple(msgspec.convert(fields, _strict(cls))))
    except msgspec.ValidationError as problem:
        raise _explain(str(problem), cls, name) from None


@functools.cache
def _strict(cls: type[msgspec.Struct]) -> type[msgspec.Struct]:
    """Returns a subclass that rejects unknown keys.

    The classes themselves accept them, because they also read the settings that are stored with a
    run, and a later version of Runback may have recorded that run.
    """
    return msgspec.defstruct(cls.__name__, [], bases=(cls,), forbid_unknown_fields=True)


def _read_value(value: Any, key: str, table: str) -> Any:
    name = f"{table}.{key}" if table else key
    if name in _TABLES:
        return _read_table(value, _TABLES[name], name)
    if key == "beyond_scope":
        return _read_beyond_scope(value, table)
    if key == "capture" and table:
        return _read_capture_level(value, key, table)
    if not isinstance(value, dict):
        return value
    if name in _NAMED_TABLES:
        return {
            own_name: _read_table(child, _NAMED_TABLES[name], f"{name}.{own_name}")
            for own_name, child in value.items()
        }
    if name == "checks":
        return {own_name: _read_check(child, own_name) for own_name, child in value.items()}
    if name == "capture":
        return _read_capture(value)
    if name == "volatile":
        return _read_volatile(value)
    return value


def _with_lower_case_keys(table: dict[str, Any], name: str) -> dict[str, Any]:
    lowered = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise Error(
                f"{_describe_key(key.lower(), name)} is set twice, in different letter cases.",
                "Remove one of the two.",
            )
        lowered[key.lower()] = value
    return lowered


def _read_check(value: object, name: str) -> CheckSpec:
    """Text alone is an expression. It is compiled only when it is used, because that is slow."""
    table = {"expression": value} if isinstance(value, str) else value
    check: CheckSpec = _read_table(table, CheckSpec, f"checks.{name}")
    if check.kind is None:
        raise Error(
            f"[checks.{name}] needs exactly one of `expression`, `judge` and `command`.",
            """For example: expression = 'called("refund")'""",
        )
    return msgspec.structs.replace(check, name=name)


def _read_capture(table: dict[str, Any]) -> dict[str, str]:
    levels = {}
    for kind, level in _with_lower_case_keys(table, "capture").items():
        if kind not in _CAPTURE_KEYS:
            raise _unknown_key(kind, "capture", _CAPTURE_KEYS)
        levels[kind] = _read_capture_level(level, kind, "capture")
    return levels


def _read_capture_level(value: object, key: str, table: str) -> str:
    level = str(value).lower()
    if level not in LEVELS:
        raise Error(
            f"{_describe_key(key, table)} cannot be {value!r}.",
            'Write "full", "hashes" or "metadata".',
        )
    return level


def _read_beyond_scope(value: object, table: str) -> str:
    choice = str(value).lower()
    if choice not in ("deny", "escalate"):
        raise Error(
            f"{_describe_key('beyond_scope', table)} cannot be {value!r}.",
            'Write "deny" or "escalate", or give the tool a fallback = "module:function".',
        )
    return choice


def _read_volatile(table: dict[str, Any]) -> dict[str, Any]:
    """Accepts both `step = ["path"]` and the line that a mismatch prints.

    That line is the header of an empty table, `[volatile."step: path"]`, because a header is valid
    at the end of any file.
    """
    paths_by_step = {key: value for key, value in table.items() if value != {}}
    for key, value in table.items():
        if value != {}:
            continue
        step, _, path = key.partition(": ")
        paths = paths_by_step.setdefault(step, [])
        if path and isinstance(paths, list):
            paths_by_step[step] = [*paths, path]
    return paths_by_step


def _check_tool(name: str, tool: ToolRule) -> None:
    _check_policy(tool, f"tools.{name}")
    if "*" in name and tool.has_policy:
        raise Error(
            f"[tools.{name}] would guard nothing, because a tool's name cannot be a pattern.",
            "Give each tool a table of its own, or a scope that [authority] does not grant.",
        )


def _check_policy(rules: Authority | ToolRule, table: str) -> None:
    for key, value in msgspec.structs.asdict(rules).items():
        if value is None:
            continue
        subject = _describe_key(key, table)
        if key in _FUNCTION_KEYS and not all(value.partition(":")):
            raise Error(
                f"{subject} is not of the form module:function.",
                f'For example: {key} = "shop:refund"',
            )
        if key == "expires" and not durations.microseconds(value):
            raise Error(f"{subject} is not a span of time: {value!r}.", durations.HINT)
        if key == "identity" and not value.isprintable():
            raise Error(
                f"{subject} has a line break or a control character.",
                "Write it as one line of plain text.",
            )
        if key == "approval" and isinstance(value, str):
            try:
                expressions.check(value)
            except expressions.ConditionError as problem:
                raise Error(
                    f"{subject} cannot be used: {problem}.",
                    """Write true, or a condition like "cents > 10000 && currency == 'EUR'".""",
                ) from None


def _check_redaction(rules: Redaction) -> None:
    # The message gives the pattern's number, because the pattern itself may be the secret.
    for number, pattern in enumerate(rules.patterns, 1):
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as problem:
            raise Error(
                f"pattern {number} in [redact] is not a valid regular expression: {problem}.",
                "Use Python's syntax, and put the pattern in 'single quotes' to keep backslashes.",
            ) from None
    for path in rules.paths:
        if not is_path(path):
            raise Error(
                f"{path!r} in [redact] is not a path to a field.",
                'Write it like "email", "customer.name" or "output.cards[*].number".',
            )


def _explain(problem: str, cls: type[msgspec.Struct], table: str) -> Error:
    """Rewrites msgspec's message in the terms of the settings file."""
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        return _unknown_key(unknown[1], table, cls.__struct_fields__)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return Error(
            f"{_describe_key(missing[1], table)} is missing.",
            f"Set these keys: {', '.join(cls.__struct_fields__)}.",
        )
    detail, _, location = problem.rpartition(" - at `$.")
    key = re.match(r"\w+", location)
    if not detail or key is None:
        return Error(f"a setting has the wrong type or value. {problem}.", _TOML_HINT)
    subject = _describe_key(key[0], table)
    detail = detail.replace(" | null", "").replace("`object`", "`table`")
    return Error(f"{subject} has the wrong type or value. {detail}.", _TOML_HINT)


def _unknown_key(key: str, table: str, valid: Sequence[str]) -> Error:
    close = difflib.get_close_matches(key, valid, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The valid keys are: {', '.join(valid)}."
    where = f" in [{table}]" if table else ""
    return Error(f"{key!r}{where} is not a setting.", hint)


def _describe_key(key: str, table: str) -> str:
    return f"`{key}` in [{table}]" if table else f"`{key}`"
