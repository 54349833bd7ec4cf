"""Tells the steps that acted on the world from those that only read it.

An unlabelled tool counts as an effect so that a fork never performs it. To judge a run that is too
coarse, because a model that looks something up once more has changed nothing. So such a tool is
judged by its name and by what it did. The gate must miss no change, and counts each tool that may
act. A sweep must accuse nobody wrongly, and counts only those that show it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from runback.core.log.entries import StepRecord
from runback.core.log.found_tools import reaches_out
from runback.core.replay.faults.words import words_in

_READING_REQUESTS = ("GET ", "HEAD ", "OPTIONS ")
_READING_VERBS = frozenset(
    words_in(
        "get list search find read fetch look lookup check load query show describe view count "
        "calculate compute retrieve verify validate browse inspect think estimate quote"
    )
)
_ACTING_VERBS = frozenset(
    words_in(
        "add alert append apply approve assign book buy cancel capture charge close create credit "
        "debit delete deploy email escalate exchange grant insert invoice issue make modify notify "
        "pay place post provision publish purchase record refund register reject release remove "
        "reserve return revoke save schedule send set ship submit transfer trigger update upload "
        "withdraw write"
    )
)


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
        if shows_action(step, children) or _may_have_acted(step):
            names.add(step.name)
        elif _is_sub_agent(children):
            # Its effects are compared one by one.
            continue
        elif any(acts(child, names) for child in children):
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


def shows_action(tool: StepRecord, children: Sequence[StepRecord]) -> bool:
    """Whether an unlabelled tool's name, or what its own code did, shows that it is an effect."""
    if is_named_as_read(tool):
        return False
    if "writes" in tool.facts:
        return True
    if not _ACTING_VERBS.isdisjoint(words_in(tool.name)[:2]):
        return not _is_sub_agent(children)
    return tool.edits is not None


def is_named_as_read(step: StepRecord) -> bool:
    """Whether the step is unlabelled, and has a name such as `get_order` or `order_lookup`."""
    words = words_in(step.name)
    if "unlabelled" not in step.facts or not words:
        return False
    is_read_last = words[-1] in _READING_VERBS and words[0] not in _ACTING_VERBS
    return words[0] in _READING_VERBS or is_read_last


def _is_unlabelled_tool(step: StepRecord) -> bool:
    return step.effect and step.kind == "tool" and "unlabelled" in step.facts


def _is_sub_agent(children: Sequence[StepRecord]) -> bool:
    """A tool that asks a model to write something is a sub-agent, whatever its name."""
    return any(child.kind == "model" for child in children)


def _may_have_acted(step: StepRecord) -> bool:
    """A tool that another process carried out was not watched, and so may have done anything."""
    facts = step.facts
    is_watched = ("function" in facts or "source" in facts) and "inferred" not in facts
    has_changed_memory = step.edits is not None or "unstored_memory" in facts
    has_written = "writes" in facts or "native" in facts or facts.get("rerun") == "memory"
    return not is_watched or has_changed_memory or has_written or reaches_out(step)
