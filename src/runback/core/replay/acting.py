"""Tells the steps that acted on the world from those that only read it.

An unlabelled tool counts as an effect so that a fork never performs it. To compare two runs that is
too coarse, because a model that looks something up once more has changed nothing.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from runback.core.log.entries import StepRecord
from runback.core.log.found_tools import reaches_out

_READING_REQUESTS = ("GET ", "HEAD ", "OPTIONS ")
_FIRST_WORD = re.compile(r"[A-Za-z][a-z]*")
_ACTION_WORDS = """
    add apply approve assign book buy cancel charge close create delete deploy email escalate
    exchange issue modify notify pay place post publish refund reject remove reserve return save
    schedule send set ship submit transfer update write
"""
_ACTIONS = frozenset(_ACTION_WORDS.split())
"""A tool whose name starts with one of these may act, even if no call was seen to."""


def acting_tools(steps: Sequence[StepRecord]) -> set[str]:
    """Returns the names of the unlabelled tools that were not seen only to compute and read."""
    inside = defaultdict(list)
    for step in steps:
        inside[step.parent].append(step)
    names: set[str] = set()
    # The steps inside a tool have higher numbers, and so are looked at first.
    for step in reversed(steps):
        if not _is_unlabelled_tool(step):
            continue
        children = inside[step.number]
        if _shows_action(step):
            names.add(step.name)
        elif any(child.kind == "model" for child in children):
            # This is a sub-agent, whose effects are compared one by one.
            continue
        elif _is_named_for_action(step) or any(acts(child, names) for child in children):
            names.add(step.name)
    return names


def acts(step: StepRecord, tools: set[str]) -> bool:
    """Whether the step is an effect. `tools` is the result of `acting_tools`."""
    if not step.effect or step.kind in ("undo", "model") or "no_effect" in step.facts:
        return False
    if _is_unlabelled_tool(step):
        return step.name in tools
    is_part_of_tool = "key" not in step.facts and step.parent != 0
    return not (is_part_of_tool and step.kind == "http" and step.name.startswith(_READING_REQUESTS))


def _is_unlabelled_tool(step: StepRecord) -> bool:
    return step.effect and step.kind == "tool" and "unlabelled" in step.facts


def _shows_action(step: StepRecord) -> bool:
    """A tool that another process carried out was not watched, and so may have done anything."""
    facts = step.facts
    is_watched = ("function" in facts or "source" in facts) and "inferred" not in facts
    has_changed_memory = step.edits is not None or "unstored_memory" in facts
    has_written = "writes" in facts or "native" in facts or facts.get("rerun") == "memory"
    return not is_watched or has_changed_memory or has_written or reaches_out(step)


def _is_named_for_action(step: StepRecord) -> bool:
    word = _FIRST_WORD.search(step.name)
    return word is not None and word[0].lower() in _ACTIONS
