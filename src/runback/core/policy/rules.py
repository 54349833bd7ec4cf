"""Decides from the settings whether a call may run, needs a person's approval, or is refused.

Every unclear case goes to a person. That includes a condition that cannot be evaluated, and a tool
whose name is close to that of a rule, since the rule may be misspelt.
"""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import NamedTuple

from runback.core import expressions
from runback.core.codec import decode_leniently
from runback.core.durations import microseconds
from runback.core.log.facts import ALLOWED, ANSWER, APPROVAL, DENIED, FALLBACK, REFUSING_RULINGS
from runback.core.log.request import StepRequest
from runback.core.log.vocabulary import INTERNAL_KINDS
from runback.core.settings import DEFAULTS, Settings, ToolRule

UNMATCHED = "unmatched_rules"
"""The topic of the notes that name approval rules which matched no tool."""


class PolicyDecision(NamedTuple):
    decision: str = ALLOWED
    reason: str = ""
    """Why, in words that follow the tool's name."""

    @property
    def refuses(self) -> bool:
        return self.decision in REFUSING_RULINGS

    @property
    def needs_a_person(self) -> bool:
        return self.decision in (APPROVAL, ANSWER)


_ALLOW = PolicyDecision()


def grants(scopes: tuple[str, ...] | None, scope: str | None) -> bool:
    """Whether one of the patterns in `scopes` covers the scope. None grants every scope."""
    return scope is None or scopes is None or any(fnmatchcase(scope, each) for each in scopes)


class Policy:
    def __init__(
        self,
        settings: Settings = DEFAULTS,
        file: str | None = None,
        marked: Mapping[str, Container[str]] | None = None,
    ) -> None:
        """`marked` maps the step name of each decorated function to its other names."""
        self.version = settings.policy_version
        self._settings = settings
        self._decorated = {} if marked is None else marked
        self.file = file
        """The path of the settings file, if there is one."""
        self._file_name = PurePath(file).name if file else "runback.toml"
        self._policy_rules = [name for name, rule in settings.tools.items() if rule.has_policy]
        self.known_tools: set[str] = set()
        """The names of the steps so far, and of the tools that a model was offered."""

    def knows(self, tool: str) -> bool:
        return tool in self.known_tools or tool in self._decorated

    def may_hold(self, kind: str, name: str, scope: str | None) -> bool:
        """Whether a call of this tool could need approval, depending on its arguments."""
        if self.version is None or kind in INTERNAL_KINDS:
            return False
        rule = self._settings.tool(name)
        if rule.approval or not grants(self._settings.authority.scopes, rule.scope or scope):
            return True
        return kind == "tool" and self._near_miss(name) is not None

    def governs(self, request: StepRequest) -> bool:
        """Whether the request has a scope, or a rule that says when it may run."""
        return bool(request.scope or self._settings.tool(request.name).has_policy)

    def term(self, name: str) -> int | None:
        """Returns how long a request stays open, and then its approval valid, in microseconds."""
        span = self._settings.tool(name).expires or self._settings.authority.expires
        return microseconds(span) if span else None

    def evaluate(self, request: StepRequest) -> PolicyDecision:
        if request.is_question:
            return PolicyDecision(ANSWER, "asks a person")
        if self.version is None or request.kind in INTERNAL_KINDS or request.is_past_permission:
            return _ALLOW
        rule = self._settings.tool(request.name)
        if not grants(self._settings.authority.scopes, request.scope):
            return self._beyond_scope(request, rule)
        if request.is_part:
            return _ALLOW
        if isinstance(rule.approval, str):
            return self._on_condition(request, rule.approval)
        if rule.approval:
            return PolicyDecision(APPROVAL, "always needs approval")
        return self._on_spelling(request)

    def _beyond_scope(self, request: StepRequest, rule: ToolRule) -> PolicyDecision:
        reason = f"needs the scope {request.scope}, which is not granted"
        if rule.fallback:
            return PolicyDecision(FALLBACK if request.can_replace else DENIED, reason)
        is_escalated = (rule.beyond_scope or self._settings.authority.beyond_scope) == "escalate"
        return PolicyDecision(APPROVAL if is_escalated else DENIED, reason)

    def _on_condition(self, request: StepRequest, condition: str) -> PolicyDecision:
        try:
            is_met = any(
                expressions.evaluate(condition, decode_leniently(bytes(arguments.rope)))
                for arguments in (request.input, request.model_input)
                if arguments
            )
        except expressions.ConditionError as problem:
            place = f"`approval` in [tools.{request.name}] of {self._file_name}"
            reason = f"needs approval, as {place} cannot be judged: {problem}"
            return PolicyDecision(APPROVAL, reason)
        if is_met:
            return PolicyDecision(APPROVAL, f"needs approval when {condition}")
        return _ALLOW

    def _on_spelling(self, request: StepRequest) -> PolicyDecision:
        """Tools are not known in advance, so a misspelt rule can be noticed only at a call."""
        is_tool = request.kind == "tool" or request.is_permission
        rule = self._near_miss(request.name) if is_tool else None
        if rule is None:
            return _ALLOW
        return PolicyDecision(
            APPROVAL,
            f"needs approval, as {self._file_name} has [tools.{rule}]. Did you mean "
            f"{request.name}? If they are two tools, add a [tools.{request.name}]",
        )

    def _near_miss(self, tool: str) -> str | None:
        """Returns a rule that belongs to no other tool and may have been meant for this tool."""
        if tool in self._settings.tools:
            return None
        aliases = self._decorated.get(tool, ())
        for name in self._policy_rules:
            if name in self._decorated:
                continue
            function = self._settings.tools[name].function
            target = re.split("[:.]", function)[-1] if function else name
            if target in aliases:
                return name
            if function:
                continue
            if _is_typo(name, tool) or (name not in self.known_tools and _overlap(name, tool)):
                return name
        return None


def unmatched_rule(name: str, *, is_proxied: bool = False) -> str:
    if is_proxied:
        return (
            f"The proxy saw no tool for the approval rule [tools.{name}]. If the tool is a Python "
            "function, record that Python itself, so that a person can be asked. If not, check "
            "the rule's name."
        )
    return f"The approval rule [tools.{name}] matched no tool in this run. Check its name."


def _overlap(one: str, other: str) -> bool:
    """Whether either name has all the words of the other, as `issue_refund` has `refund`."""
    fewer, more = sorted((_words(one), _words(other)), key=len)
    return bool(fewer) and fewer <= more


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name)
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", spaced.lower())}


def _is_typo(typed: str, name: str) -> bool:
    """Whether two names differ only in case, in separators, or by one slip of the finger.

    A slip is two letters swapped, or one letter added, dropped or wrong. A wrong first letter does
    not count, because `get` and `set` differ in that way.
    """
    shorter, longer = sorted(
        (re.sub(r"[\W_]", "", each.lower()) for each in (typed, name)), key=len
    )
    if shorter == longer:
        return True
    if len(longer) <= 3:
        return False
    for index, letter in enumerate(longer):
        if not letter.isalpha():
            continue
        before, after = longer[:index], longer[index + 1 :]
        dropped = before + after
        swapped = before + after[:1] + letter + after[1:]
        wrong = before + shorter[index : index + 1] + after
        if shorter in (dropped, swapped) or (index > 0 and shorter == wrong):
            return True
    return False
