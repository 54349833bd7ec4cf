"""Finds the recorded calls about which a changed `runback.toml` decides otherwise.

A replay applies no policy to the steps that it replays, so this asks both policies directly.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED, APPROVAL
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.vocabulary import TRANSPORT_KINDS
from runback.core.policy.rules import Policy, PolicyDecision
from runback.core.settings import Settings
from runback.core.values.hashing import Value
from runback.core.values.rope import Rope
from runback.experiments.base_code import BaseCode
from runback.experiments.gate.results import PolicyChange
from runback.runtime.base.configuration import find_settings


def settings_for(run: Recording, *, has_command: bool, base: BaseCode | None = None) -> Settings:
    """Returns the settings that the agent has in the working tree, or in the base's copy."""
    launch = run.launch
    is_here = has_command or launch.is_foreign or launch.imported
    directory = os.getcwd() if is_here else launch.directory
    file = launch.policy
    if base:
        directory = base.paths.moved(directory)
        file = file and base.paths.moved(file)
    if file and not os.path.exists(file):
        file = None
    return find_settings(directory, file)


def policy_changes(run: Recording, old: Settings, new: Settings) -> Iterator[PolicyChange]:
    if old.policy_version == new.policy_version:
        return
    for step in run.records:
        # A permission step that was granted is followed by the tool's own step.
        is_repeated = step.kind == "permission" and step.status != "denied"
        if is_repeated or not run.has(step.request):
            continue
        before, after = _ruling(run, step, old), _ruling(run, step, new)
        if before.decision != after.decision:
            arguments = run.tree(step.request)
            yield PolicyChange(
                step.number, step.name, arguments, before.decision, after.decision, after.reason
            )


def changes_outcome(change: PolicyChange, run: Recording) -> bool:
    """A call that a person approved takes place all the same once it needs no approval."""
    is_waived = (change.before, change.after) == (APPROVAL, ALLOWED)
    return not is_waived or run.timeline.steps[change.step].status == "denied"


def _ruling(run: Recording, step: StepRecord, settings: Settings) -> PolicyDecision:
    scope_in_code = None
    if not run.settings.tool(step.name).scope:
        scope_in_code = step.facts.get("scope")
    around = run.step(step.parent)
    request = StepRequest(
        kind=step.kind,
        name=step.name,
        input=Value(step.request, Rope([run.read(step.request)])),
        effect=step.effect,
        task=step.task,
        parent=step.parent,
        can_replace=True,
        is_part=step.kind in TRANSPORT_KINDS and around is not None and around.kind == "tool",
        scope=settings.tool(step.name).scope or scope_in_code,
    )
    # A run does not call every tool that has a rule, so such a rule is not taken for misspelt.
    return Policy(settings, None, dict.fromkeys(settings.tools, ())).evaluate(request)
