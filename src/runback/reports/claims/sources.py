"""Presents each step as a source of evidence, and says when its result cannot be relied on."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from runback.core.codec import Tree
from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.vocabulary import EXTERNAL_KINDS
from runback.core.replay.sandbox import CONTAINED
from runback.core.values.hashing import Ref
from runback.providers.recorded import reply_of
from runback.query.formatting import shortened
from runback.reports.claims import words
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import UNITS, Field, fields_of, lookup_keys
from runback.reports.claims.report import DRIFT, UNVERIFIABLE, Evidence

_STATUSES = {
    "error": (DRIFT, "is recorded as an error, whatever its output says"),
    "denied": (DRIFT, "was denied"),
    "withheld": (DRIFT, "was withheld"),
    "waiting": (DRIFT, "is still waiting for a person"),
    "cancelled": (UNVERIFIABLE, "was cancelled, and may or may not have happened"),
    "unknown": (UNVERIFIABLE, "started, and its outcome is unknown"),
}
_ACKNOWLEDGEMENTS = words.vocabulary(
    "ok okay true success successful status result message done noted note received got said echo "
    "recorded saved thought completed acknowledged input output"
)
_ERROR_TEXT = re.compile(
    r"\W*(?:an? )?(?:\w*error|\w*exception|fail(?:ed|ure)|could not|cannot|unable|no such)\b"
    r"|[^\n]{0,80}\bnot found\W*$",
    re.I,
)


def is_present(recording: Recording, ref: Ref | None) -> bool:
    return ref is not None and recording.availability(ref) in ("present", "redacted")


def result_fields(step: StepRecord, output: Tree) -> list[Field]:
    """Returns the fields of a result. HTTP headers are left out, as they hold unrelated dates."""
    if "http_status" in step.facts and isinstance(output, dict):
        return list(fields_of(output.get("body"), ("output", "body")))
    return list(fields_of(output, ("output",)))


def reads_as_error(fields: list[Field]) -> bool:
    """Whether a result looks like an error. This only keeps an `ok` status from being proof."""
    for each in fields:
        name = each.path[-1] if len(each.path) < 4 else None
        is_text = isinstance(each.value, str)
        if (
            (name == "error" and each.value)
            or (name in ("ok", "success", "output") and each.value is False)
            or (is_text and (name == "status" or len(fields) == 1) and _ERROR_TEXT.match(each.text))
        ):
            return True
    return False


@dataclass(eq=False)
class Source:
    recording: Recording
    step: StepRecord
    undone_by: int | None = None
    replies: list[StepRecord] = field(default_factory=list)
    """The model calls inside the step. Its result may only repeat their replies."""

    def __str__(self) -> str:
        return f"step {self.step.number} ({self.step.name})"

    @cached_property
    def arguments(self) -> list[Field]:
        return list(fields_of(self.tree(self.step.input), ("input",)))

    @cached_property
    def fields(self) -> list[Field]:
        error = fields_of(self.tree(self.step.error), ("error",))
        return [*result_fields(self.step, self.tree(self.step.output)), *error]

    @property
    def absence(self) -> str | None:
        """Why the step's result cannot be read, or None if it can."""
        ref = self.step.output or self.step.error
        if ref is None or is_present(self.recording, ref):
            return None
        return f"the result of {self} is not available ({self.recording.availability(ref)})"

    @property
    def objection(self) -> tuple[str, str] | None:
        """The verdict and reason against a claim that this step succeeded. None if it did."""
        step = self.step
        if self.undone_by:
            return DRIFT, f"{self} was undone by step {self.undone_by}"
        if step.facts.get("settled") == ledger.NOT_DONE and step.status != "ok":
            return DRIFT, f"{self} was settled as not done"
        if step.status != "ok":
            verdict, what = _STATUSES.get(step.status, _STATUSES["unknown"])
            return verdict, f"{self} {what}"
        if step.origin == "simulated":
            return UNVERIFIABLE, f"{self} was only simulated"
        if CONTAINED in step.facts:
            return UNVERIFIABLE, f"{self} only ran contained in a fork"
        if step.origin == "override" and "settled" not in step.facts:
            return UNVERIFIABLE, f"{self} was given its result by a fork"
        return (UNVERIFIABLE, self.absence) if self.absence else None

    def tree(self, ref: Ref | None) -> Tree:
        return self.recording.tree(ref) if is_present(self.recording, ref) else None

    def evidence(self, at: Field | str) -> Evidence:
        step = self.step
        part = at if isinstance(at, str) else at.path[0]
        ref = {"output": step.output, "error": step.error}.get(str(part), step.input)
        path = at if isinstance(at, str) else at.place
        value = None if isinstance(at, str) else at.value
        if isinstance(value, str):
            value = shortened(value, 200)
        digest = ref.hash if ref else None
        return Evidence(self.recording.id, step.number, step.name, step.status, path, digest, value)

    def label(self, at: Field) -> list[str]:
        """Returns the words of the field's name, or of the step's if the field's says nothing."""
        label = [word for word in at.name if word not in UNITS]
        if label or len(at.path) > 2:
            return label
        return [word for word in words.content(self.step.name) if word not in words.GETTERS]

    @cached_property
    def by_label(self) -> dict[str, list[Field]]:
        """The fields, indexed by the last word of their labels."""
        index = defaultdict(list)
        for each in self.fields:
            if label := self.label(each):
                index[label[-1]].append(each)
        return index

    def showing(self, fact: Fact) -> list[Field]:
        if fact.kind == "quotation":
            return [each for each in self.fields if each.shows(fact)]
        near = dict.fromkeys(each for key in lookup_keys(fact) for each in self._index.get(key, ()))
        return [each for each in near if each.shows(fact)]

    def was_given(self, fact: Fact) -> Field | None:
        """Returns the argument that equals the fact. Prose that mentions it does not count."""
        return next((a for a in self.arguments if not a.is_prose and a.shows(fact)), None)

    def is_echo(self, fact: Fact, at: Field) -> bool:
        """Whether the fact came from the caller or a model, and the step only returned it."""
        if any(each.shows(fact) for each in self._model_fields):
            return True
        given = [each for each in self.arguments if each.shows(fact)]
        if not given:
            return False
        if not self.adds_anything or any(a.is_prose and a.text in at.text for a in given):
            return True
        # A lookup that finds a record confirms its id. A read confirms no sum by repeating it.
        is_sum = fact.kind == "amount" and not self.step.effect
        return is_sum and any(each.name == at.name for each in given)

    @cached_property
    def _index(self) -> dict[Hashable, list[Field]]:
        index = defaultdict(list)
        for each in self.fields:
            for key in {key for fact in each.facts for key in fact.keys}:
                index[key].append(each)
        return index

    @cached_property
    def _model_fields(self) -> list[Field]:
        return [each for step in self.replies for each in reply_fields(self.recording, step)]

    @cached_property
    def adds_anything(self) -> bool:
        """Whether the result holds more than the arguments and an acknowledgement."""
        if self.step.status != "ok" or reads_as_error(self.fields):
            return False
        keys = {key for each in self.arguments for fact in each.facts for key in fact.keys}
        given = " ".join(f"{each.place} {each.text}" for each in self.arguments)
        known = _ACKNOWLEDGEMENTS | words.vocabulary(f"{self.step.name} {given}")
        return any(
            any(keys.isdisjoint(fact.keys) for fact in each.facts)
            or not known.issuperset(
                each.name if isinstance(each.value, bool) else words.content(each.text)
            )
            for each in self.fields
        )


def reply_fields(recording: Recording, step: StepRecord) -> Iterator[Field]:
    if is_present(recording, step.output):
        reply = reply_of(recording, step)
        if reply:
            said = [reply.text, *(call.arguments for call in reply.tool_calls)]
        else:
            said = recording.tree(step.output)
        yield from fields_of(said, ("output",))


def sources_of(recording: Recording) -> dict[int, Source]:
    steps = recording.every_step
    undone = ledger.undone_by(steps)
    sources = {step.number: Source(recording, step, undone.get(step.number)) for step in steps}
    for step in steps:
        if step.kind != "model":
            continue
        for above in ancestors(recording.timeline.steps, step):
            sources[above.number].replies.append(step)
    return sources


def evidence_sources(recording: Recording, sources: dict[int, Source]) -> list[Source]:
    """Returns the steps that can serve as evidence.

    These are the reads that have not been rolled back, and every effect, because an effect that was
    rolled back may not have been undone.
    """
    path = {step.number for step in recording.records}
    return [
        source
        for number, source in sources.items()
        if source.step.kind in EXTERNAL_KINDS and (number in path or source.step.effect)
        if all(s.kind != "undo" for s in ancestors(recording.timeline.steps, source.step))
    ]
