"""Forks a run, and reports what was kept, what was changed, and what the result was."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.codec import Tree
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.diagnostics import ContainedWrite, ConversationUse, Gap, RunDiagnostics
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls, usage_of
from runback.core.mismatch import Mismatch
from runback.core.policy.guard_levels import new_refusal
from runback.core.replay.changes import Change
from runback.core.replay.checkpoint_skip import plan_skip
from runback.core.replay.divergence import original_world
from runback.core.replay.fork_checks import check_change
from runback.core.replay.sandbox import CONTAINED
from runback.core.reports import Reportable
from runback.experiments.conversations import is_conversation, is_read_in, with_conversation
from runback.experiments.diff.comparison import changed_files
from runback.experiments.diff.steps import compare_outcomes, outcome_is_known
from runback.experiments.effect_results import effect_differences, has_acted_differently
from runback.experiments.inheritance import Part, inherit
from runback.experiments.model_failures import model_failure
from runback.providers.recorded import cached_reply_of, meaning_of, meaning_of_reply, reply_of
from runback.runtime.base.specs import ForkSpec, RunReport
from runback.store import open_store
from runback.store.reader import load


class Contrast(msgspec.Struct, frozen=True):
    """One thing as it was in the recording, and as it is in the fork."""

    before: Tree
    after: Tree
    changed: bool
    is_compared: bool = True
    """False if content is missing or a model call failed, so that a change may not show."""


class Fork(Reportable, frozen=True):
    """What a fork changed and what came of it, as `Journal.fork` returns it.

    Attributes:
        id: The id of the new run.
        parent: The id of the run that was forked.
        at: The number of the first step that the fork does not share with its parent.
        status: The status of the new run.
        held: What stayed the same: how many `steps` are shared with the parent, which later steps
            were `served` their recorded results, and whether the `code` is the same (None if that
            is unknown). A fork of a fork also lists the earlier changes it `kept` and `lost`.
        changed: Each part of the change, with the steps that it applied to.
        confounded: Whether more than one thing differs, so that no single one explains the result.
        changed_files: The source files that differ from the recording's.
        next_decision: The next model reply or step, before and after the change.
        outcome: How the run ended, before and after.
        effects: The effects that the agent asked for from `at` on, before and after.
        withheld: The new effects that the fork did not perform.
        saved: The calls and tokens that the recording made unnecessary.
        first_mismatch: Set if the agent diverged from the recording before it reached `at`.
        gaps: What could not be recorded or reproduced.
        guard: What kept the agent off the network before `at`.
        from_original_world: The steps that got a recorded result after the fork's effects or files
            had diverged from the recording's. Those results may no longer apply.
        check: The check's verdict `before` and `after`, and the `reason` if it gave none. A judge
            adds its `explanation` of the fork, the `steps` that it cited, and what it `spent`.
        samples: If the fork was sampled, the rates over all the samples and their controls.
        ran_contained: The unlabelled tools and commands that ran contained, and so performed
            nothing. Each says which `files` it saw: the current ones (`today`), or those with a
            copy of the workspace (`scratch`).
        file_guard: What kept the agent from changing real files: `kernel`, `python` or `none`.
        contained: What the agent changed in its private copy of the files.
        model_failure: If the fork's last real model call failed: its `step`, and the `reason`.
        effect_differences: If both runs called the same effects, those that ran contained and had
            another result or other writes: the `step`, the `name`, and `before` and `after`.
        repeated_at: If step `at` only stopped to ask a person, the step of the parent at which the
            agent made that call again.
        fault: If the change is a fault: the `ledger` of the effects that would have taken place,
            the `findings` as a sweep reports them, and why the rest is `not_covered`, if it is.
        checked_with: The check that was used.
        conversation: If your agent had an imported conversation: how many of its `turns` and
            `results` were supplied, and where it left the trace (`left_at` and `reason`).
    """

    id: str
    parent: str
    at: int
    status: str
    held: dict[str, Any]
    changed: tuple[dict[str, Any], ...]
    confounded: bool
    changed_files: tuple[str, ...]
    next_decision: Contrast
    outcome: Contrast
    effects: Contrast
    withheld: tuple[dict[str, Any], ...]
    saved: dict[str, Any]
    first_mismatch: Mismatch | None
    gaps: tuple[Gap, ...]
    guard: str
    from_original_world: tuple[int, ...] = ()
    check: dict[str, Any] | None = None
    samples: dict[str, Any] | None = None
    ran_contained: tuple[dict[str, Any], ...] = ()
    file_guard: str = "python"
    contained: tuple[ContainedWrite, ...] = ()
    model_failure: dict[str, Any] | None = None
    effect_differences: tuple[dict[str, Any], ...] = ()
    repeated_at: int | None = None
    checked_with: str | None = None
    conversation: ConversationUse | None = None
    fault: dict[str, Any] | None = None


def fork(
    spec: ForkSpec,
    parent: Recording,
    run: Callable[[ForkSpec, Recording], RunReport],
    *,
    must_apply: bool = True,
) -> Fork:
    if is_conversation(parent, spec.command):
        spec = with_conversation(spec, parent)
    check_change(parent, spec.change)
    if spec.from_checkpoint:
        plan_skip(parent, spec.change.at)
    change, lost = inherit(parent, spec.change)
    diagnostics = run(replace(spec, change=change), parent).diagnostics
    child = load(open_store(spec.store), spec.run, parent)
    mismatch = diagnostics.mismatch
    has_failed = child.closing and child.closing.status == "failed" and not diagnostics.applied
    if has_failed or (mismatch and mismatch.reason == "missing" and mismatch.got is None):
        diagnostics.gaps += _missing_credentials(parent)
    if diagnostics.file_guard == "kernel":
        diagnostics.gaps[:0] = _refusals(child, change.at, diagnostics)
    report = _report(parent, child, change, diagnostics, _missed(child, change.at, lost))
    if must_apply and not diagnostics.mismatch and not (diagnostics.stopped and diagnostics.gaps):
        _require_applied(parent, child, report)
    return report


def _refusals(child: Recording, at: int, diagnostics: RunDiagnostics) -> list[Gap]:
    """A write that the sandbox refused might have succeeded in a real run, so each is a gap."""
    refusals: dict[int | None, str | None] = {None: diagnostics.refusal}
    for step in child.records:
        if step.number >= at and step.origin == "live" and step.kind in ("tool", "process"):
            result = [child.tree_or_none(step.output), child.tree_or_none(step.error)]
            refusals[step.number] = new_refusal(child.tree_or_none(step.input), result)
    return [
        Gap(number, None, f"the kernel may have refused a write: {refusal}", "kernel")
        for number, refusal in refusals.items()
        if refusal
    ]


def _missing_credentials(parent: Recording) -> list[Gap]:
    """Reports missing credentials. An SDK that refuses to start without its key looks like an agent
    that made no call."""
    absent = [name for name in parent.launch.credentials if name not in os.environ]
    if not absent:
        return []
    names = ", ".join(sorted(absent, key=lambda name: "API_KEY" not in name)[:5])
    reason = f"the recording had {names}, and a fork gets no placeholder: set what the agent needs"
    return [Gap(None, None, reason)]


def _asks_anew(parent: Recording, child: Recording, at: int) -> bool:
    """Whether the fork left the recording with a new request, as after an edit to a prompt file."""
    own = (step for step in child.records if step.number >= at and step.origin != "recorded")
    first = next((step for step in own if step.kind != "agent"), None)
    if first is None:
        return False
    return all(step.request.digest != first.request.digest for step in parent.records)


def _require_applied(parent: Recording, child: Recording, report: Fork) -> None:
    is_other_code = (
        report.changed_files or report.conversation or _asks_anew(parent, child, report.at)
    )
    for part in report.changed:
        if (
            part["steps"]
            or part["change"] == "fresh"
            or (part["change"] == "code" and is_other_code)
        ):
            continue
        later = ", ".join(sorted({s.name for s in parent.records if s.number >= report.at}))
        no_model = "no model call that can take it was made from there on"
        cause = {
            **dict.fromkeys(
                ("result", "state", "swap", "fault"), "the agent did not make that call"
            ),
            **dict.fromkeys(("model", "set", "instructions", "resample"), no_model),
            "tool": f"no such tool was called from there on (recorded: {later})",
            "refresh": f"no such read was made from there on (recorded: {later})",
            "policy": "no step from there on has a scope or an approval rule",
            "code": "the code is as it was",
        }[part["change"]]
        if report.withheld:
            cause += f", before the effect {report.withheld[0]['name']} was withheld"
        elif report.status == "failed":
            cause += ", and the agent failed"
            if report.gaps:
                cause += f" ({report.gaps[-1]})"
        label = f"`{part['change']}=`"
        if part.get("name"):
            label += f" {part['name']}"
        raise Error(
            f"The change {label} at step {report.at} was applied to no step: {cause}.",
            f"See what the fork did with: runback show {report.id}",
        )


def _missed(child: Recording, at: int, lost: dict[str, Part]) -> list[Part]:
    """A tool change that was not inherited matters only if the fork called that tool live."""
    asked = {s.name for s in child.records if s.number >= at and s.origin != "recorded"}
    return [part for part in lost.values() if part["change"] != "tool" or part["name"] in asked]


def _report(
    parent: Recording,
    child: Recording,
    change: Change,
    diagnostics: RunDiagnostics,
    lost: list[Part],
) -> Fork:
    at = change.at
    files = changed_files(parent, child)
    served = [step for step in child.records if step.origin == "recorded" and step.number >= at]
    shared = [step for step in child.records if step.number < at and step.kind != "agent"]
    changed = tuple(
        {**part, "steps": diagnostics.applied.get(label, [])}
        for label, part in change.parts().items()
        if not (label == "resample" and change.is_sampled)
    )
    return Fork(
        id=child.id,
        parent=parent.id,
        at=at,
        status=child.closing.status if child.closing else "interrupted",
        held={
            "steps": sum(step.number < at for step in parent.records),
            "from_checkpoint": diagnostics.started_from,
            "served": [step.number for step in served],
            "code": None if files is None else not files,
            "kept": [part for label, part in change.all_parts().items() if label in change.kept],
            "lost": lost,
        },
        changed=changed,
        confounded=len(changed) + len(lost) + bool(files and not change.code) > 1,
        changed_files=tuple(files or ()),
        **contrasts(parent, child, at),
        withheld=tuple(
            _withheld(child, step, diagnostics)
            for step in child.records
            if step.number in diagnostics.withheld
        ),
        ran_contained=tuple(_ran_contained(child, diagnostics)),
        saved=_saved([*shared, *served]),
        first_mismatch=diagnostics.mismatch,
        gaps=tuple(diagnostics.gaps),
        guard=diagnostics.guard,
        file_guard=diagnostics.file_guard,
        contained=tuple(diagnostics.contained),
        from_original_world=tuple(original_world(child)),
        model_failure=model_failure(child, at),
        repeated_at=_repeated_at(parent, at),
        conversation=diagnostics.conversation,
    )


def _repeated_at(run: Recording, at: int) -> int | None:
    """A call that stops to ask a person is made again once it has the answer."""
    asked = run.step(at)
    if asked is None or asked.status != "asked":
        return None
    for step in run.records:
        is_same_call = (step.kind, step.name, step.input) == (asked.kind, asked.name, asked.input)
        if step.number > at and is_same_call and step.status != "asked":
            return step.number
    return None


def _withheld(child: Recording, step: StepRecord, diagnostics: RunDiagnostics) -> dict[str, Any]:
    why = diagnostics.why_withheld.get(step.number)
    return {
        **_call(child, step),
        "reason": step.facts.get("reason"),
        "cause": why.cause if why else None,
        "setting": why.setting if why else None,
        "setting_place": why.place if why else None,
    }


def _ran_contained(child: Recording, diagnostics: RunDiagnostics) -> list[dict[str, Any]]:
    """Lists the contained calls, leaving out the steps inside them, later operations on a process,
    and the steps that an earlier fork ran."""
    files = "scratch" if child.workspace else "today"
    ran = {s.number: s for s in child.records if CONTAINED in s.facts and s.origin == "live"}
    return [
        {**_call(child, step), "files": files}
        for step in ran.values()
        if step.parent not in ran
        and step.number not in diagnostics.withheld
        and (step.kind != "process" or "pid" not in (child.tree_or_none(step.input) or ()))
        and (step.ended is None or step.ended > child.opening.started)
    ]


def contrasts(parent: Recording, child: Recording, at: int) -> dict[str, Any]:
    """Compares the `next_decision`, `effects` and `outcome` of two runs from step `at` on."""
    has_models = bool(_model_steps(parent, at))
    decisions = [_next_decision(side, at, has_models) for side in (parent, child)]
    is_changed = bool(compare_outcomes(parent.outcome, child.outcome))
    is_known = outcome_is_known(parent) and outcome_is_known(child)
    effects = [_effects(side, at) for side in (parent, child)]
    if parent.launch.imported and not child.launch.imported:
        # A trace has no exit status, and does not know which of the agent's tools only read.
        is_changed = is_known = False
        effects[0] = [call for call in effects[0] if not is_read_in(child, call["name"])]

    def contrast(sides: list[Any], by: Callable[[Tree], Tree], part: str) -> Contrast:
        before, after = sides
        is_kept = _is_kept(parent, before, part) and _is_kept(child, after, part)
        return Contrast(before, after, first_difference(by(before), by(after)) is not None, is_kept)

    next_decision = contrast(decisions, gist, "output" if has_models else "input")
    calls = contrast(effects, _effect_gists, "input")
    differences = () if calls.changed else effect_differences(parent, child, *effects)
    if any(map(has_acted_differently, differences)):
        calls = replace(calls, changed=True)
    outcome = Contrast(parent.outcome, child.outcome, is_changed, is_known)
    failure = model_failure(child, at)
    unknown = partial(replace, changed=False, is_compared=False)
    if failure and (next_decision.after is None or next_decision.after["step"] > failure["step"]):
        next_decision = unknown(next_decision, after=None)
    if failure and child.opening.branch:
        # What a fork does for lack of an answer says nothing about its change.
        outcome = unknown(outcome)
        earlier = [call for call in effects[1] if call["step"] < failure["step"]]
        recorded = effects[0][: len(earlier)]
        if not (differences or first_difference(_effect_gists(recorded), _effect_gists(earlier))):
            calls = unknown(calls)
    return {
        "next_decision": next_decision,
        "effects": calls,
        "effect_differences": differences,
        "outcome": outcome,
    }


def _is_kept(run: Recording, calls: Tree, part: str) -> bool:
    """Whether the run holds the whole `input` or `output` of this call, or of these calls."""
    if not isinstance(calls, list):
        calls = [calls]
    for call in calls:
        if call:
            ref = getattr(run.timeline.steps[call["step"]], part)
            if ref and (ref.unserializable or not run.has(ref)):
                return False
    return True


def gist(decision: dict[str, Tree] | None) -> Tree:
    """Returns the part of a decision to compare. The text around tool calls does not count."""
    if decision is None:
        return None
    left_out = ["step", "origin", "status", "is_contained"]
    if decision.get("tool_calls"):
        left_out.append("text")
    return {key: value for key, value in decision.items() if key not in left_out}


def _effect_gists(effects: list[dict[str, Tree]]) -> Tree:
    """An effect that was denied differs from the same effect when it was allowed."""
    return [[gist(effect), effect["status"] == "denied"] for effect in effects]


def _next_decision(run: Recording, at: int, has_models: bool) -> dict[str, Tree] | None:
    """Returns the next model reply, or in a run with no model calls, the agent's next step."""
    if not has_models:
        position = run.step(at)
        ended = 0
        if position and position.kind != "agent":
            ended = position.ended or 0
        later = (s for s in run.records if s.number > at and s.parent != at)
        step = next((step for step in later if step.started > ended), None)
        return _call(run, step) if step else None
    for step in _model_steps(run, at):
        if cached := cached_reply_of(run, step):
            return {"step": step.number, **meaning_of_reply(cached)}
        if step.status == "ok":
            meaning = meaning_of(run, step)
            return {
                "step": step.number,
                **(meaning if reply_of(run, step) else {"output": meaning}),
            }
    return None


def _model_steps(run: Recording, at: int) -> list[StepRecord]:
    """Returns the model calls from `at` on, with the cache hits that took the place of one."""
    calls = {step.number for step in model_calls(run.records)}
    later = (step for step in run.records if step.number >= at)
    return [step for step in later if step.number in calls or cached_reply_of(run, step)]


def _effects(run: Recording, at: int) -> list[dict[str, Tree]]:
    effects = {step.number: step for step in run.records if step.effect and step.number >= at}
    outermost = (step for step in effects.values() if step.parent not in effects)
    return [_call(run, step) for step in outermost if step.kind != "undo"]


def _call(run: Recording, step: StepRecord) -> dict[str, Tree]:
    return {
        "step": step.number,
        "name": step.name,
        "input": run.tree_or_none(step.input),
        "origin": step.origin,
        "status": step.status,
        "is_contained": CONTAINED in step.facts,
    }


def _saved(steps: list[StepRecord]) -> dict[str, Any]:
    others = [step for step in steps if step.kind not in ("model", "checkpoint")]
    inner = {step.number for step in others}
    return {**usage_of(steps), "other_calls": sum(step.parent not in inner for step in others)}
