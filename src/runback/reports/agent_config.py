"""What an agent ran with, and how a later run's differs: model, instructions, tools and policy.

A run shows only the part of its set-up that its task called for. So what a later run leaves unused
is no difference, and what it uses that the earlier run did not is one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from runback.core.codec import Tree
from runback.core.compare.difference import canonical
from runback.core.log.entries import StepRecord
from runback.core.log.usage import model_calls
from runback.query.summaries import model_of
from runback.reports.contents import Contents


@dataclass
class Setup:
    models: set[str] = field(default_factory=set)
    offers: dict[bytes, set[tuple[str, bytes]]] = field(default_factory=dict)
    """For each text of instructions, the tools that came with it: their names and schemas."""
    tools: dict[tuple[str, str], set[object]] = field(default_factory=dict)
    """For a called tool's name, and `version`, `code` or `schema`: what was seen of it."""
    policies: set[str | None] = field(default_factory=set)
    unknown: set[str] = field(default_factory=set)
    """The aspects whose values are gone."""


def setup_of(contents: Contents, steps: Iterable[StepRecord], starts: Iterable[int]) -> Setup:
    """`starts` holds when the lives that took these steps began."""
    setup, steps = Setup(), list(steps)
    for step in model_calls(steps):
        if step.status == "ok":
            setup.models.add(model_of(step) or step.name)
        if (aspects := contents.aspects(step)) is None:
            setup.unknown.add("instructions")
            continue
        offered = aspects["tools"] if isinstance(aspects["tools"], list) else []
        schemas = {(_name_of(schema), canonical(schema)) for schema in offered}
        setup.offers.setdefault(canonical(aspects["instructions"]), set()).update(schemas)
    for step in steps:
        seen = {"version": step.version, "code": step.facts.get("source")}
        seen["schema"] = step.schema and step.schema.digest
        for part, value in seen.items() if step.kind not in ("model", "agent", "undo") else ():
            if value or part == "version":
                setup.tools.setdefault((step.name, part), set()).add(value)
    for settings in map(contents.settings_at, starts):
        if settings is None or contents.is_imported:
            setup.unknown.add("policy")
        else:
            setup.policies.add(settings.policy_version)
    return setup


def differences(signed: Setup, later: Setup) -> Iterator[tuple[str, str]]:
    """Each aspect that differs, and how."""
    if new := later.models - signed.models:
        yield "model", f"the model is {_listed(new)}, and was {_listed(signed.models)}"
    can_compare_prompts = "instructions" not in signed.unknown
    if can_compare_prompts and later.offers.keys() - signed.offers.keys():
        yield "instructions", "the instructions differ"
    tools = list(_offered(signed, later)) if can_compare_prompts else []
    for (name, part), seen in later.tools.items():
        if seen - signed.tools.get((name, part), seen):
            tools.append(f"the {part} of {name} differs")
    if tools:
        yield "tools", "; ".join(dict.fromkeys(tools))
    if "policy" not in signed.unknown and (other := later.policies - signed.policies):
        yield "policy", f"the policy is {_listed(other)}, and was {_listed(signed.policies)}"


def _offered(signed: Setup, later: Setup) -> Iterator[str]:
    before, now = (set().union(*setup.offers.values()) for setup in (signed, later))
    known, current = ({name for name, _ in schemas} for schemas in (before, now))
    for name in sorted({name for name, _ in now - before}):
        yield f"the schema of {name} differs" if name in known else f"{name} is new"
    # A sub-agent that was not asked has not lost its tools, and its instructions tell it apart.
    is_one_agent = len(signed.offers) == len(later.offers) == 1
    asked = (tools for text, tools in signed.offers.items() if is_one_agent or text in later.offers)
    for name in sorted({name for tools in asked for name, _ in tools} - current):
        yield f"{name} is no longer offered"


def _name_of(schema: Tree) -> str:
    if not isinstance(schema, dict):
        return str(schema)
    inner = schema.get("function")
    named = inner if isinstance(inner, dict) else schema
    return str(named.get("name") or schema.get("type") or next(iter(schema), "a tool"))


def _listed(names: Iterable[str | None]) -> str:
    return ", ".join(sorted(name or "none" for name in names)) or "none"
