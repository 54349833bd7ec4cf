"""Reports what a recording preserves of each thing that the run depended on.

Each gap comes with advice on how to close it.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from runback.core.codec import Tree
from runback.core.log import ledger
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import RunStarted, StepRecord
from runback.core.log.usage import model_calls
from runback.core.policy import approvals
from runback.core.values.hashing import Ref
from runback.query.formatting import count
from runback.query.summaries import OPEN_DATABASE, is_open_database, model_of, some_of
from runback.reports import actions
from runback.reports.contents import GONE, PRESENT, Contents

_RECORD_IT = "Record the agent itself: runback record -- COMMAND"
_NAME_THE_MODEL = "Give the step a `model` argument, or call the model over HTTP."
_REMEDIES = {
    "capture_failed": "Give the type to runback.register(), or keep it out of the step.",
    "redacted": "Supply the secret in the environment, or narrow the redaction.",
    "expired": "Keep such runs for longer, or export them before they expire.",
    "not_captured": "Capture content in full where the run is recorded or traced.",
}
_REMEDIES_OUTSIDE = {
    "network": "Decorate the function that connects with @runback.step or @runback.effect.",
    "process": "Decorate the function that starts it with @runback.step or @runback.effect.",
    "native": "Use that client only inside a step.",
    "script": "Start the agent directly, or move what the script does into the agent.",
    "hook": "Fix what is named, and record again.",
    "tools": "Give the agent its tools over MCP, through the proxy's shim.",
    "file": "Write it inside an effect, or run: runback record --workspace DIR -- COMMAND",
    "workspace": "Make the file readable, raise max_file_mb, or ignore it.",
    "value": "Take that value inside a step.",
}
_NOT_TOOLS = ("model", "checkpoint", "human", "memory", "retrieval")


class Shortfall(msgspec.Struct, frozen=True):
    reason: str
    remedy: str
    steps: tuple[int, ...] = ()


class Finding(msgspec.Struct, frozen=True):
    aspect: str
    status: str
    """`preserved`, `partial` or `missing`."""
    kept: str | None
    """What the recording holds of this aspect."""
    gaps: tuple[Shortfall, ...]


_Kept = tuple[str | None, list[Shortfall]]
"""A description of what is kept, or None if nothing is, and the gaps."""


def findings_of(contents: Contents, *, can_replay: bool) -> Iterator[Finding]:
    run = _Aspects(contents)
    for aspect, (kept, gaps) in {
        "code": run.code(),
        "configuration": run.configuration(),
        "model": run.model(),
        "instructions": run.instructions(),
        "context": run.context(),
        "state": run.state(can_replay),
        "tools": run.tools(),
        "permissions": run.permissions(),
        "human_decisions": run.human_decisions(),
        "effects": run.effects(),
    }.items():
        if kept is None:
            status = "missing"
        elif gaps:
            status = "partial"
        else:
            status = "preserved"
        yield Finding(aspect, status, kept, tuple(gaps))


def _shortfall(what: str, availability: str, steps: Iterable[int] = ()) -> Shortfall:
    word = "not stored in full" if availability == "capture_failed" else availability
    remedy = _REMEDIES.get(availability, _RECORD_IT)
    return Shortfall(f"{what}: {word.replace('_', ' ')}", remedy, tuple(steps))


def _remedy_outside(gap: Gap) -> str:
    return OPEN_DATABASE if is_open_database(gap) else _REMEDIES_OUTSIDE[gap.kind]


def _gap_at(steps: Iterable[StepRecord], reason: str, remedy: str) -> list[Shortfall]:
    numbers = tuple(step.number for step in steps)
    return [Shortfall(reason, remedy, numbers)] if numbers else []


def _tracer_gaps(steps: Sequence[StepRecord]) -> list[Shortfall]:
    found: dict[str, list[int]] = {}
    for step in steps:
        if reason := step.facts.get("fidelity_reason"):
            found.setdefault(reason, []).append(step.number)
    return [Shortfall(reason, _REMEDIES["not_captured"], tuple(at)) for reason, at in found.items()]


class _Aspects:
    """Examines a run. Each public method reports on one aspect."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._recording = contents.recording
        self._steps = contents.steps
        self._models = model_calls(contents.steps)
        resumes = self._recording.timeline.resumes
        refs = [self._started.conditions, *(each.conditions for each in resumes if each.conditions)]
        self._conditions: list[Tree] = [self._recording.tree_or_none(ref) or {} for ref in refs]

    def _absent(self, what: str, ref: Ref | None = None) -> _Kept:
        if ref and not self._recording.has(ref):
            return None, [_shortfall(what, self._contents.availability(ref))]
        return None, [Shortfall(f"{what}: not captured", _RECORD_IT)]

    def _lacking(self, what: str, ref: Ref | None) -> list[Shortfall]:
        availability = self._contents.availability(ref)
        return [_shortfall(what, availability)] if ref and availability != PRESENT else []

    def _values(
        self, steps: Sequence[StepRecord], input_label: str, result_label: str | None
    ) -> _Kept:
        """Counts the steps that can be read at least in part. Results are examined only if they
        have a label."""
        readable = 0
        incomplete: dict[tuple[str, str], list[int]] = {}
        for step in steps:
            parts = {input_label: self._contents.availability(step.input)}
            if result_label:
                parts[result_label] = self._contents.result_availability(step)
            if any(availability not in GONE for availability in parts.values()):
                readable += 1
            for label, availability in parts.items():
                if availability != PRESENT:
                    incomplete.setdefault((label, availability), []).append(step.number)
        gaps = [_shortfall(*part, numbers) for part, numbers in incomplete.items()]
        if result_label and not gaps:
            gaps = _tracer_gaps(steps)
        return count(readable, "step") if readable else None, gaps

    def _outside_steps(self, *kinds: str) -> list[Shortfall]:
        gaps = (gap for gap in self._contents.gaps if gap.kind in kinds)
        return [Shortfall(str(gap), _remedy_outside(gap)) for gap in gaps]

    def code(self) -> _Kept:
        closing = self._recording.closing
        gaps = []
        sources = self._recording.tree_or_none(closing.sources) if closing else None
        commits = list(dict.fromkeys(each.get("commit") for each in self._conditions))
        dirty = sorted({name for each in self._conditions for name in each.get("dirty") or ()})
        kept = [f"commit {commit[:12]}" for commit in commits if commit]
        if sources:
            kept.append(f"the hash of {count(len(sources), 'source file')}")
        if self._contents.is_imported or not any(self._conditions):
            return ", ".join(kept) or None, self._absent("the code", self._started.conditions)[1]
        if None in commits:
            gaps.append(Shortfall("no commit is known", "Run the agent from a git checkout."))
        if dirty:
            reason = f"uncommitted files are known by their hashes only: {some_of(dirty)}"
            gaps.append(Shortfall(reason, "Commit or ignore them before recording."))
        return ", ".join(kept) or None, gaps

    def configuration(self) -> _Kept:
        conditions = self._conditions[0]
        launch = self._contents.launch
        opening = self._started
        if not conditions.get("python"):
            return self._absent("versions and settings", opening.conditions)
        kept = [conditions["python"], count(len(conditions.get("packages") or ()), "package")]
        gaps = self._lacking("the settings", opening.policy)
        gaps += self._lacking("the command", opening.launch)
        if self._recording.has(opening.policy):
            kept.append("the settings")
        if launch and launch.is_proxied:
            reason = "these versions are the proxy's, not the agent's"
            remedy = "Put the agent's version in a tag: runback proxy --tag version=VERSION"
            gaps.append(Shortfall(reason, remedy))
        elif launch and launch.hash_seed in (None, "random"):
            remedy = "Set PYTHONHASHSEED, or start the agent with: runback record"
            gaps.append(Shortfall("the hash seed: not captured", remedy))
        return ", ".join(kept), gaps

    def model(self) -> _Kept:
        if not self._models:
            return self._none_of("model calls")
        answered = [step for step in self._models if step.status == "ok"]
        named = list(dict.fromkeys(filter(None, map(model_of, answered or self._models))))
        unversioned = [step for step in answered if not step.facts.get("answered_by")]
        gaps = _gap_at(
            (step for step in unversioned if model_of(step)),
            "the model that was asked is known, but not the version that answered",
            "Ask for a dated version, through a client whose requests Runback records.",
        )
        gaps += _gap_at(
            (step for step in self._models if not model_of(step)),
            "the model's name: not captured",
            _RECORD_IT if self._contents.is_imported else _NAME_THE_MODEL,
        )
        return some_of(named) or None, gaps

    def _none_of(self, what: str) -> _Kept:
        """An imported trace may have left such steps out, so their absence proves nothing."""
        if self._contents.is_imported:
            return self._absent(what)
        return f"it has no {what}", self._outside_steps("hook")

    def instructions(self) -> _Kept:
        if not self._models:
            return self._none_of("model calls")
        kept, gaps = self._values(self._models, "requests to the model", None)
        if kept and self._contents.is_imported:
            shown = filter(None, map(self._contents.aspects, self._models))
            if not any(aspects["instructions"] for aspects in shown):
                remedy = "If the agent has some, have the tracer capture system messages."
                return None, [*gaps, Shortfall("the trace shows no instructions", remedy)]
        return f"the requests of {kept}" if kept else None, gaps

    def context(self) -> _Kept:
        steps = [step for step in self._steps if step.kind in ("model", "memory", "retrieval")]
        kept, gaps = self._values(steps, "messages and queries", "answers")
        parts = [f"the messages and answers of {kept}"] if kept else []
        if self._recording.has(self._started.input):
            parts.insert(0, "the agent's arguments")
        elif self._contents.launch and self._contents.launch.command:
            parts.insert(0, "the command")
        gaps += self._lacking("the agent's arguments", self._started.input)
        gaps += self._outside_steps("value")
        if not (parts or gaps):
            return self._absent("the context", self._started.launch)
        return ", ".join(parts) or None, gaps

    def state(self, can_replay: bool) -> _Kept:
        saved = [step for step in self._steps if step.facts.keys() & {"has_state", "checkpoint_id"}]
        kept, gaps = self._values(saved, "saved state", None)
        parts = [f"checkpoints at {kept}"] if kept else []
        if self._recording.workspace:
            parts.append("snapshots of the workspace")
        if not saved:
            if self._contents.is_imported:
                return self._absent("the agent's state")
            if can_replay:
                parts.append("what a replay rebuilds")
            remedy = "Save it with: runback.checkpoint(name, state)"
            gaps.append(Shortfall("no checkpoint holds the agent's state", remedy))
        return ", ".join(parts) or None, gaps + self._outside_steps("file", "workspace")

    def tools(self) -> _Kept:
        steps = [step for step in self._steps if step.kind not in _NOT_TOOLS]
        outside = self._outside_steps("network", "process", "native", "script", "tools", "hook")
        if not steps:
            return (None, outside) if outside else self._none_of("tool calls")
        kept, gaps = self._values(steps, "arguments", "results")
        unfinished = (step for step in steps if step.status == "unknown" and not step.effect)
        gaps += _gap_at(unfinished, "started, with no result", self._advice_to_resume)
        return f"the arguments and results of {kept}" if kept else None, gaps + outside

    def permissions(self) -> _Kept:
        contents = self._contents
        identity = self._started.identity
        if contents.is_imported:
            gaps = self._absent("the policy and its decisions")[1]
            return f"the identity {identity}" if identity else None, gaps
        policy = contents.settings.policy_version if contents.settings else None
        kept = [f"policy {policy} and its decision on each step"] if policy else []
        if identity:
            kept.append(f"the identity {identity}")
        gaps = []
        if contents.settings is None:
            gaps = self._absent("the policy", self._started.policy)[1]
        elif not policy:
            remedy = "Grant `scopes` under [authority] in runback.toml."
            gaps.append(Shortfall("no policy says what the agent may do", remedy))
        if not identity:
            remedy = "Set `identity` under [authority], or: runback record --identity NAME ..."
            gaps.append(Shortfall("who acted: not captured", remedy))
        return ", ".join(kept) or None, gaps

    def human_decisions(self) -> _Kept:
        asked = [step for step in self._steps if step.kind == "human"]
        gaps = self._values(asked, "questions", "answers")[1]
        if self._contents.is_imported:
            return "what people said" if asked else None, gaps + self._absent("approvals")[1]
        decided = [a for a in map(approvals.approval_of, self._steps) if a and a.by]
        by_hand = ("person", ledger.NOT_DONE)
        settled = [step for step in self._steps if step.facts.get("settled") in by_hand]
        unsigned = [step for step in settled if "settlements" not in step.facts]
        unsigned += [step for step in asked if not approvals.approval_of(step)]
        remedy = f"Say who, and on what grounds, with: runback note {self._quoted_id}"
        gaps += _gap_at(unsigned, "who decided: not captured", remedy)
        deciders = [approval.by for approval in decided]
        for step in self._steps:
            deciders += [each["by"] for each in step.facts.get("settlements", ())]
        total = len(deciders) + len(unsigned)
        names = some_of(list(dict.fromkeys(deciders)))
        kept = count(total, "decision") + (f", by {names}" if names else "")
        return kept if total else "no person has decided anything", gaps

    def effects(self) -> _Kept:
        recording = self._recording
        effects = [step for step in actions.consequential(recording) if step.effect]
        outside = self._outside_steps("network", "process", "native", "script", "tools")
        if not effects:
            return (None, outside) if outside else self._none_of("effects")
        standing = actions.standing(recording)
        done = [step for step in standing if step.status == "ok"]
        # An idempotent effect that succeeded in the end happened once, whichever try did it.
        keys = {actions.key_of(step) for step in done if step.facts.get("idempotent")}
        unsure = [s for s in standing if s.status != "ok" and actions.key_of(s) not in keys]
        settle = f"Look it up by its key, then: runback settle {self._quoted_id} STEP"
        if self._contents.is_imported:
            settle = "Look it up in the system that it acted on."
        unsure = [step for step in unsure if step.status != "asked"]
        raised = [step for step in unsure if step.status == "error"]
        gaps = _gap_at(
            (s for s in unsure if s.status != "error"), "started, with no result", settle
        )
        gaps += _gap_at(raised, "failed, and may have acted before that", settle)
        undone = ledger.undone_by(self._steps)
        counts = {
            "succeeded": len(done),
            "undone": sum(step.number in undone for step in effects),
            "with outcome unknown": len(unsure),
        }
        counts["not performed"] = len(effects) - sum(counts.values())
        kept = ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)
        return kept if len(unsure) < len(effects) else None, gaps + outside

    @property
    def _started(self) -> RunStarted:
        return self._recording.opening

    @property
    def _quoted_id(self) -> str:
        return shlex.quote(self._recording.id)

    @property
    def _advice_to_resume(self) -> str:
        return _RECORD_IT if self._contents.is_imported else f"runback resume {self._quoted_id}"
