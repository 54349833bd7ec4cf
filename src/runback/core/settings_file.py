"""Reads the tables of `runback.toml`. A key that is not understood is an error, never ignored."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from typing import Any

import msgspec

from runback.core import durations, expressions
from runback.core.errors import Error
from runback.core.log.entries import KINDS
from runback.core.redaction.fields import is_path
from runback.core.settings import (
    LEVELS,
    Authority,
    CheckpointRules,
    HttpRule,
    Periods,
    Price,
    Redaction,
    Retention,
    Settings,
    ToolRule,
    WorkspaceRules,
)

_FUNCTIONS = ("function", "undo", "settle", "fallback", "notify")
_BEYOND_SCOPE = ("deny", "escalate")


def read_settings(document: dict[str, Any], file: str) -> Settings:
    document = _known(document, Settings, file, "")
    for section, rule in (("tools", ToolRule), ("http", HttpRule), ("prices", Price)):
        if isinstance(rules := document.get(section), dict):
            document[section] = {
                name: _converted(_known(table, rule, file, where), rule, file, where)
                for name, table in rules.items()
                for where in [f" in [{section}.{name}]"]
            }
    tables: dict[str, Any] = {
        "authority": Authority,
        "checkpoints": CheckpointRules,
        "workspace": WorkspaceRules,
        "redact": Redaction,
        "retention": Retention,
    }
    for section, shape in tables.items():
        if section in document:
            document[section] = _known(document[section], shape, file, f" in [{section}]")
    if isinstance(retention := document.get("retention"), dict) and "effects" in retention:
        retention["effects"] = _known(
            retention["effects"], Periods, file, " in [retention.effects]"
        )
    if isinstance(capture := document.get("capture"), dict):
        capture = _among(capture, ("default", *KINDS, "claim", "undo"), file, " in [capture]")
        document["capture"] = {
            kind: _level(level, f"{file}: `{kind}` in [capture]") for kind, level in capture.items()
        }
    if isinstance(volatile := document.get("volatile"), dict):
        document["volatile"] = _with_added_lines(volatile)
    settings: Settings = _converted(document, Settings, file, "")
    _check(settings.authority, file, " in [authority]")
    for name, tool in settings.tools.items():
        _check(tool, file, f" in [tools.{name}]")
        if "*" in name and tool.has_policy:
            hint = "Give each tool a table of its own, or a scope that [authority] does not grant."
            raise Error(f"{file}: [tools.{name}] would guard nothing: a name is no pattern.", hint)
    _check_redaction(settings.redact, file)
    check_retention(settings.retention, lambda key, table: f"{file}: `{key}` in [{table}]")
    return settings


def _level(given: object, place: str) -> str:
    if (level := str(given).lower()) not in LEVELS:
        raise Error(f"{place} cannot be {given!r}.", 'Write "full", "hashes" or "metadata".')
    return level


def _check_redaction(rules: Redaction, file: str) -> None:
    # Not the pattern itself: it may be the secret.
    for place, pattern in enumerate(rules.patterns, 1):
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as problem:
            hint = "Write a Python regular expression, in single quotes."
            raise Error(
                f"{file}: pattern {place} in [redact] is broken: {problem}.", hint
            ) from None
    for path in rules.paths:
        if not is_path(path):
            hint = 'Write it like "email", "customer.name" or "output.cards[*].number".'
            raise Error(f"{file}: {path!r} in [redact] is not a path.", hint)


def check_retention(rules: Retention, place: Callable[[str, str], str]) -> None:
    for where, table in (("retention", rules), ("retention.effects", rules.effects)):
        for key in Periods.__struct_fields__:
            # A bare number would be seconds, where days may have been meant.
            span = getattr(table, key)
            is_bare = str(span).replace(".", "").isdecimal() and float(span) > 0
            if span is not None and (is_bare or durations.period(span) is None):
                hint = f'{durations.FORM} Or write "forever".'
                raise Error(f"{place(key, where)} is not a span of time.", hint)


def _check(table: Authority | ToolRule, file: str, where: str) -> None:
    for key, given in msgspec.structs.asdict(table).items():
        place = f"{file}: `{key}`{where}"
        if given is None:
            continue
        if key in _FUNCTIONS and not all(given.partition(":")):
            example = f'For example: {key} = "shop:refund"'
            raise Error(f"{place} is not of the form module:function.", example)
        if key == "expires" and not durations.microseconds(given):
            raise Error(f"{place} is not a span of time.", durations.FORM)
        if key == "identity" and not given.isprintable():
            raise Error(f"{place} is not a line of text.", "Mend it.")
        if key == "approval" and isinstance(given, str):
            try:
                expressions.check(given)
            except expressions.ConditionError as problem:
                hint = """Write true, or a condition like "cents > 10000 && currency == 'EUR'"."""
                raise Error(f"{place} cannot be used: {problem}.", hint) from None


def _with_added_lines(volatile: dict[str, Any]) -> dict[str, Any]:
    """The line that a mismatch prints is an empty table with the name `step: path`."""
    listed = {step: paths for step, paths in volatile.items() if paths != {}}
    for step, _, path in (key.partition(": ") for key in volatile.keys() - listed.keys()):
        paths = listed.get(step, [])
        listed[step] = [*paths, path] if path and isinstance(paths, list) else paths
    return listed


def _known(table: Any, shape: type[msgspec.Struct], file: str, where: str) -> Any:
    if not isinstance(table, dict):
        return table
    lowered = _among(table, shape.__struct_fields__, file, where)
    if shape is ToolRule and "capture" in lowered:
        lowered["capture"] = _level(lowered["capture"], f"{file}: `capture`{where}")
    if "beyond_scope" in lowered:
        choice = lowered["beyond_scope"] = str(lowered["beyond_scope"]).lower()
        if choice not in _BEYOND_SCOPE:
            hint = 'Write "deny" or "escalate", or give the tool a fallback = "module:function".'
            raise Error(f"{file}: `beyond_scope`{where} cannot be {choice!r}.", hint)
    return lowered


def _among(table: dict[str, Any], valid: tuple[str, ...], file: str, where: str) -> dict[str, Any]:
    for key in table:
        if key.lower() not in valid:
            close = difflib.get_close_matches(key.lower(), valid, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(valid)}."
            raise Error(f"{file}: {key!r}{where} is not a setting.", hint)
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise Error(f"{file}: a key{where} appears in two spellings.", "Write it in lower case.")
    return lowered


def _converted(table: Any, shape: type[Any], file: str, where: str) -> Any:
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as problem:
        hint = 'Text goes in quotes, a list in ["brackets"], and a number or true stands bare.'
        raise Error(f"{file}: a value{where} has the wrong type: {problem}.", hint) from None
