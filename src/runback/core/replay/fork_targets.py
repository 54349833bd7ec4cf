"""Which steps a fork's change applies to, directly or through the files that it has changed.

Each part of a change has a label, such as `model`, `set temperature` or `refresh search`. The
fork's report lists the steps that each label applied to.
"""

from __future__ import annotations

from collections import defaultdict

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.vocabulary import FILE_FREE_KINDS
from runback.core.replay.changes import Change, ModelEdit
from runback.core.replay.fork_effects import ForkEffects
from runback.core.replay.matcher import StepMatcher
from runback.core.replay.sandbox import may_only_read

_MODEL_LABELS = ("model", "set ", "instructions")
"""The beginnings of the labels that change requests to a model."""


class ForkTargets:
    def __init__(
        self, change: Change, recording: Recording, matcher: StepMatcher, effects: ForkEffects
    ) -> None:
        self._change = change
        self._matcher = matcher
        self._effects = effects
        self.labels = frozenset(change.parts())
        """The labels of what this fork changes, without what it inherits from earlier forks."""
        self._changes_models = (
            change.resample
            or change.fresh
            or any(label.startswith(_MODEL_LABELS) for label in self.labels)
        )
        self._files_read: dict[int, set[str]] = defaultdict(set)
        for verb, path, number in recording.noted("files"):
            if verb == "read":
                self._files_read[number].add(path)

    def labels_that_run_live(self, request: StepRequest, step: StepRecord | None) -> list[str]:
        """Returns the labels of the changes that need this request to run live.

        `step` is the recorded step that the request matches, if there is one.
        """
        change = self._change
        _, edit_labels = applicable_edit(change.edit, request)
        labels = [label for label in edit_labels if label in self.labels]
        if change.only is not None and (step is None or step.number not in change.only):
            return labels
        if request.kind == "model":
            if change.resample:
                labels.append("resample")
            if change.fresh:
                labels.append("fresh")
        elif self._is_safe_to_refresh(request):
            is_leaf = self._is_leaf_read(request, step)
            for name in change.refresh:
                if name == request.name or (name == "*" and is_leaf):
                    labels.append(f"refresh {name}")
            if change.fresh and is_leaf:
                labels.append("fresh")
            if change.code and step and _has_other_code(step, request):
                labels.append("code")
        return labels

    def lie_inside(self, step: StepRecord, *, is_effect: bool) -> bool:
        """Whether the change applies to a step inside this one, which must then be entered."""
        for inner in self._matcher.descendants(step):
            if inner.number < self._change.at:
                continue
            if self._is_target(inner):
                return True
            # A read with a model call inside is a sub-agent, and is entered in any case.
            if is_effect and self._changes_models and inner.kind == "model":
                return True
        return False

    def uses_changed_files(self, step: StepRecord, request: StepRequest, number: int) -> bool:
        """Whether the recorded step used files that are different in the fork.

        The recording says which files Python code read or changed. A command may have used any
        file. `number` is the fork's own number for the step.
        """
        if step.kind in FILE_FREE_KINDS:
            return False
        if request.pid is not None:
            # The start of the process was replayed, so every operation on it is replayed too.
            return False
        sandbox = self._effects.sandbox
        differing = sandbox.files_that_differ(step, number)
        if not differing:
            return False
        steps = [step, *self._matcher.descendants(step)]
        if any(each.kind == "process" or "starts_process" in each.facts for each in steps):
            return True
        used = set(sandbox.files_changed_by(step))
        for each in steps:
            used.update(self._files_read.get(each.number, ()))
        return not differing.isdisjoint(used)

    def _is_target(self, step: StepRecord) -> bool:
        change = self._change
        return (
            step.name in change.refresh
            or f"tool {step.name}" in self.labels
            or step.number in change.swaps
            or step.number in (change.only or ())
            or (change.code and "source" in step.facts)
            or ("policy" in self.labels and step.kind not in ("model", "checkpoint"))
        )

    def _is_safe_to_refresh(self, request: StepRequest) -> bool:
        """Whether the request is a read, or an unlabelled tool that would run contained."""
        if request.is_part and request.name not in self._change.refresh:
            return False
        if request.is_unlabelled and not self._change.allow_effects:
            return True
        return not request.effect and request.kind not in ("agent", "checkpoint")

    def _is_leaf_read(self, request: StepRequest, step: StepRecord | None) -> bool:
        """Whether `refresh *` covers the request. It covers a sub-agent's steps one by one."""
        if step is None:
            return request.is_external_read
        is_unlabelled = request.is_unlabelled and not self._change.allow_effects
        if is_unlabelled and self._effects.can_contain(request):
            return may_only_read(step, list(self._matcher.descendants(step)))
        return request.is_external_read and not self._matcher.is_sub_agent(step)


def _has_other_code(step: StepRecord, request: StepRequest) -> bool:
    """Whether the tool's version or source has changed. A source that was not recorded has not."""
    recorded_source = step.facts.get("source", request.source)
    return step.version != request.version or recorded_source != request.source


def applicable_edit(edit: ModelEdit, request: StepRequest) -> tuple[ModelEdit | None, list[str]]:
    """Returns as much of the edit as this request can take, with the labels of those parts."""
    editable = request.editable
    labels = []
    model = endpoint = instructions = None
    needed = "endpoint" if edit.endpoint else "model"
    if edit.model and needed in editable:
        model, endpoint = edit.model, edit.endpoint
        labels.append("model")
    settings = {}
    for key, value in edit.settings.items():
        if "set *" in editable or f"set {key}" in editable:
            settings[key] = value
            labels.append(f"set {key}")
    if edit.instructions is not None and "instructions" in editable:
        instructions = edit.instructions
        labels.append("instructions")
    if not labels:
        return None, labels
    return ModelEdit(model, endpoint, settings, instructions), labels
