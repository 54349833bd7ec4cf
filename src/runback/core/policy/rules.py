"""What the settings say about one call: may it run, must a person see it, or is it refused?

Whatever is unclear goes to a person. Nothing unclear is let through.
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
from runback.core.log.facts import ALLOWED, ANSWER, APPROVAL, DENIED, FALLBACK
from runback.core.log.request import StepRequest
from runback.core.settings import DEFAULTS, Settings, ToolRule

UNMATCHED = "unmatched_rules"
"""The topic of the notes that name approval rules which matched no tool."""
_UNGOVERNED = ("undo", "checkpoint", "claim")


class PolicyDecision(NamedTuple):
    decision: str = ALLOWED
    reason: str = ""

    @property
    def refuses(self) -> bool:
        return self.decision in (DENIED, FALLBACK)

    @property
    def needs_a_person(self) -> bool:
        return self.decision in (APPROVAL, ANSWER)


_GO_AHEAD = PolicyDecision()


def grants(scopes: tuple[str, ...] | None, scope: str | None) -> bool:
    return scope is None or scopes is None or any(fnmatchcase(scope, each) for each in scopes)


class Policy:
    def __init__(
        self,
        settings: Settings = DEFAULTS,
        file: str | None = None,
        marked: Mapping[str, Container[str]] | None = None,
    ) -> None:
        """`marked` holds the names of the marked functions' steps, with the others they go by."""
        self.version = settings.policy_version
        self._settings, self._marked = settings, {} if marked is None else marked
        self.file = file
        """The path of the settings file, if there is one."""
        self._file = PurePath(file).name if file else "runback.toml"
        self._strict = [name for name, rule in settings.tools.items() if rule.has_policy]
        self.known_tools: set[str] = set()
        """The names of the steps so far, and of the tools that a model was offered."""

    def knows(self, tool: str) -> bool:
        return tool in self.known_tools or tool in self._marked

    def may_hold(self, kind: str, name: str, scope: str | None) -> bool:
        """Whether a person may have to see such a call, if it has certain arguments."""
        if self.version is None or kind in _UNGOVERNED:
            return False
        rule = self._settings.tool(name)
        if rule.approval or not grants(self._settings.authority.scopes, rule.scope or scope):
            return True
        return kind == "tool" and self._near_miss(name) is not None

    def governs(self, request: StepRequest) -> bool:
        return bool(request.scope or self._settings.tool(request.name).has_policy)

    def term(self, name: str) -> int | None:
        """For how long a request stays open, and then its approval stays good."""
        span = self._settings.tool(name).expires or self._settings.authority.expires
        return microseconds(span) if span else None

    def evaluate(self, request: StepRequest) -> PolicyDecision:
        if request.is_question:
            return PolicyDecision(ANSWER, "asks a person")
        if self.version is None or request.kind in _UNGOVERNED or request.is_past_permission:
            return _GO_AHEAD
        rule = self._settings.tool(request.name)
        if not grants(self._settings.authority.scopes, request.scope):
            return self._beyond_scope(request, rule)
        if request.is_part:
            return _GO_AHEAD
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
            place = f"`approval` in [tools.{request.name}] of {self._file}"
            return PolicyDecision(
                APPROVAL, f"needs approval, as {place} cannot be judged: {problem}"
            )
        return PolicyDecision(APPROVAL, f"needs approval when {condition}") if is_met else _GO_AHEAD

    def _on_spelling(self, request: StepRequest) -> PolicyDecision:
        """Tools are not known in advance, so a rule under the wrong name shows only now."""
        is_tool = request.kind == "tool" or request.is_permission
        if not is_tool or (rule := self._near_miss(request.name)) is None:
            return _GO_AHEAD
        return PolicyDecision(
            APPROVAL,
            f"needs approval, as {self._file} has [tools.{rule}]. Did you mean "
            f"{request.name}? If they are two tools, add a [tools.{request.name}]",
        )

    def _near_miss(self, tool: str) -> str | None:
        """The rule that may have been meant for this tool, since it is no other tool's."""
        if tool in self._settings.tools:
            return None
        aliases = self._marked.get(tool, ())
        for name in self._strict:
            if name in self._marked:
                continue
            function = self._settings.tools[name].function
            if (re.split("[:.]", function)[-1] if function else name) in aliases:
                return name
            if function:
                continue
            if _is_slip(name, tool) or (name not in self.known_tools and _overlap(name, tool)):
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


def _is_slip(typed: str, name: str) -> bool:
    """Another case or separator, two letters swapped, or one letter more, less or wrong. Not the
    first letter, by which `get` and `set` differ."""
    one, other = sorted((re.sub(r"[\W_]", "", each.lower()) for each in (typed, name)), key=len)
    places = [i for i in range(len(other)) if other[i].isalpha()]
    shortened = (other[:i] + other[i + 1 :] for i in places)
    swapped = (other[:i] + other[i : i + 2][::-1] + other[i + 2 :] for i in places)
    mistyped = (other[:i] + one[i : i + 1] + other[i + 1 :] for i in places if i)
    return one == other or (len(other) > 3 and one in (*shortened, *swapped, *mistyped))
