"""Compares a signed-off run's model, instructions, tools, policy and sources with a later run's.

A run shows only the part of the agent's configuration that its task needed. So something that the
later run does not use is not a difference, while something that only the later run uses is.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from runback.core.codec import Tree
from runback.core.compare.difference import canonical
from runback.core.log.entries import StepRecord
from runback.core.log.usage import model_calls
from runback.query.summaries import model_of, some_of
from runback.reports.contents import Contents
from runback.reports.data_sources import DataSource, sources_of


@dataclass
class AgentConfig:
    models: set[str] = field(default_factory=set)
    offers: dict[bytes, set[tuple[str, bytes]]] = field(default_factory=dict)
    """The names and schemas of the tools that were offered with each system prompt."""
    tools: dict[tuple[str, str], set[object]] = field(default_factory=dict)
    """The values seen for each called tool, keyed by its name and `version`, `code` or `schema`."""
    policies: set[str | None] = field(default_factory=set)
    sources: set[DataSource] = field(default_factory=set)
    has_all_sources: bool = True
    """False if a kind of source may be missing only because it was not recorded."""
    unknown: set[str] = field(default_factory=set)
    """The aspects that cannot be compared, because their values are not available."""


def config_of(
    contents: Contents, steps: Iterable[StepRecord], starts: Iterable[int]
) -> AgentConfig:
    """Collects what `steps` used. `starts` holds the start times of their executions."""
    config = AgentConfig()
    steps = list(steps)
    for step in model_calls(steps):
        if step.status == "ok":
            config.models.add(model_of(step) or step.name)
        aspects = contents.aspects(step)
        if aspects is None:
            config.unknown.add("instructions")
            continue
        offered = aspects["tools"] if isinstance(aspects["tools"], list) else []
        schemas = {(_name_of(schema), canonical(schema)) for schema in offered}
        config.offers.setdefault(canonical(aspects["instructions"]), set()).update(schemas)
    for step in steps:
        if step.kind in ("model", "agent", "undo"):
            continue
        seen = {
            "version": step.version,
            "code": step.facts.get("source"),
            "schema": step.schema.digest if step.schema else None,
        }
        for part, value in seen.items():
            if value or part == "version":
                config.tools.setdefault((step.name, part), set()).add(value)
    for settings in map(contents.settings_at, starts):
        if settings is None or contents.is_imported:
            config.unknown.add("policy")
        else:
            config.policies.add(settings.policy_version)
    sources = sources_of(contents, steps)
    if sources is None:
        config.unknown.add("data_sources")
    else:
        config.sources = sources
    return config


def differences(signed: AgentConfig, later: AgentConfig) -> Iterator[tuple[str, str]]:
    """Yields the name of each aspect that differs, with an explanation."""
    if new := later.models - signed.models:
        yield "model", f"the model is {_listed(new)}, and was {_listed(signed.models)}"
    can_compare_prompts = "instructions" not in signed.unknown
    if can_compare_prompts and later.offers.keys() - signed.offers.keys():
        yield "instructions", "the instructions differ"
    tools = list(_offered_tool_changes(signed, later)) if can_compare_prompts else []
    for (name, part), seen in later.tools.items():
        if seen - signed.tools.get((name, part), seen):
            tools.append(f"the {part} of {name} differs")
    if tools:
        yield "tools", "; ".join(dict.fromkeys(tools))
    other = later.policies - signed.policies
    if other and "policy" not in signed.unknown:
        yield "policy", f"the policy is {_listed(other)}, and was {_listed(signed.policies)}"
    if new_sources := _new_sources(signed, later):
        yield "data_sources", f"it uses {some_of(new_sources)}, which the signed run did not use"


def _new_sources(signed: AgentConfig, later: AgentConfig) -> list[str]:
    if "data_sources" in signed.unknown:
        return []
    kinds = {source.kind for source in signed.sources}
    new = later.sources - signed.sources
    return sorted(str(each) for each in new if signed.has_all_sources or each.kind in kinds)


def _offered_tool_changes(signed: AgentConfig, later: AgentConfig) -> Iterator[str]:
    before, now = (set().union(*config.offers.values()) for config in (signed, later))
    known, current = ({name for name, _ in schemas} for schemas in (before, now))
    for name in sorted({name for name, _ in now - before}):
        yield f"the schema of {name} differs" if name in known else f"{name} is new"
    # A sub-agent that the later run never called has not lost its tools. Sub-agents are told
    # apart by their instructions.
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
