"""Lists the steps that blame can give another result, and builds the change that does so."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from runback.core.codec import Tree, serialise
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.vocabulary import TRANSPORT_KINDS
from runback.core.replay.changes import Change, ModelEdit
from runback.core.replay.matcher import StepMatcher
from runback.core.replay.sandbox import can_be_run_again, may_only_read
from runback.experiments.blame_search import Question
from runback.experiments.diff.alignment import align
from runback.experiments.diff.steps import compare_steps
from runback.experiments.fork import gist
from runback.providers.recorded import meaning_of, reply_of

_READS = ("tool", "http", "process", "service", "memory", "retrieval")


class Suspects:
    """The positions of a search are indexes into `steps`."""

    def __init__(
        self, run: Recording, passing: Recording | None, edit: ModelEdit, *, allow_effects: bool
    ) -> None:
        self._allow_effects = allow_effects
        self._edit = edit
        # An imported run has no code, so its reads cannot be run again.
        self._is_fresh = passing is None and not run.launch.imported
        if run.launch.imported:
            candidates = list(_steps_in_conversations(run))
        else:
            candidates = list(_steps_with_results(run, allow_effects=allow_effects))
        self._swaps = _swaps(run, passing, candidates) if passing else {}
        # Model calls remain suspects when results are swapped. They run live after any swap, so an
        # earlier, harmless swap would otherwise get the credit for fixing a bad reply.
        kinds = ("model", *_READS) if self._is_fresh else ("model",)
        matcher = StepMatcher(run, {})

        def can_run_live(step: StepRecord) -> bool:
            if not step.effect:
                return True
            return not allow_effects and may_only_read(step, list(matcher.descendants(step)))

        self.steps = [
            step
            for step in candidates
            if step.number in self._swaps or (step.kind in kinds and can_run_live(step))
        ]

    def numbers(self, positions: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.steps[position].number for position in positions)

    def change(self, question: Question) -> Change:
        later = range(0) if question.start is None else range(question.start, len(self.steps))
        numbers = self.numbers([*question.alone, *later])
        return Change(
            at=numbers[0],
            resample=True,
            edit=self._edit,
            refresh=("*",) if self._is_fresh else (),
            swaps={number: self._swaps[number] for number in numbers if number in self._swaps},
            only=numbers if question.alone else None,
            allow_effects=self._allow_effects,
        )


def require_blamable(run: Recording, change: Change, command: Sequence[str]) -> None:
    """Raises an error if the options do not suit the run, before any fork is made."""
    from runback.experiments.synthetic_agent.calls import has_model

    if run.pruning:
        return
    if not run.launch.imported:
        if change.edit.model:
            raise Error(
                f"Run {run.id} has code of its own, so blame asks the model that it recorded.",
                "Leave `model=` out. It is for imported runs.",
            )
    elif command or change.allow_effects:
        given = "a command" if command else "`allow_effects=True`"
        raise Error(
            f"Run {run.id} was imported, so it has no code, and cannot take {given}.",
            "Leave that out.",
        )
    elif not has_model(run, change):
        lack = "its address is not given" if change.edit.model else "none is named"
        raise Error(
            f"Run {run.id} was imported, so blame has to ask a model, and {lack}.",
            'Give `model="NAME@https://host/v1"`, with its key in RUNBACK_MODEL_API_KEY. '
            f"Or list suspects without a model: runback triage {shlex.quote(run.id)}",
        )


def _steps_with_results(run: Recording, *, allow_effects: bool) -> Iterator[StepRecord]:
    """Yields the steps that have results of their own. It skips a step that only passes on the
    results of the steps inside it, and a request or process inside a tool."""
    steps = run.timeline.steps
    around = {step.number: list(ancestors(steps, step)) for step in run.records}
    wrappers = {s.number for m in run.records if m.kind == "model" for s in around[m.number]}
    for step in run.records:
        above = around[step.number]
        is_part = step.kind in TRANSPORT_KINDS and above and above[0].kind != "agent"
        is_wrapper = step.number in wrappers and not _is_closed(step)
        is_sealed = not allow_effects and any(map(_is_closed, above))
        if step.kind in ("model", "human", *_READS) and not (is_part or is_wrapper or is_sealed):
            yield step


def _steps_in_conversations(run: Recording) -> Iterator[StepRecord]:
    """Yields the steps of an imported run that the built-in agent can continue from."""
    from runback.experiments.synthetic_agent.turns import why_unusable

    for step in run.records:
        is_chat = step.kind == "model" and "endpoint" in step.facts
        if (is_chat or step.kind in ("tool", "human")) and not why_unusable(run, step):
            yield step


def _is_closed(step: StepRecord) -> bool:
    """Whether a fork has to return the step's recorded result, and skip the steps inside it."""
    return step.effect and not can_be_run_again(step)


def _swaps(run: Recording, passing: Recording, steps: list[StepRecord]) -> dict[int, bytes]:
    """Returns the passing run's results for the same requests.

    The result of a different request would bring in the passing run's conclusion, and the blame
    would fall on the last step that repeats the mistake.
    """
    numbers = {step.number for step in steps}
    swaps = {}
    for pair in compare_steps(run, passing, meaning_of):
        if not (pair.one and pair.other and pair.one.number in numbers):
            continue
        if pair.answer and not pair.request:
            result = portable_result(passing, pair.other)
            if result:
                swaps[pair.one.number] = result
    return swaps


def portable_result(run: Recording, step: StepRecord) -> bytes | None:
    """Returns a step's result in a form that another run's step can take, streamed or not."""
    if step.status != "ok" or step.output is None or step.output.unserializable:
        return None
    if "endpoint" in step.facts and reply_of(run, step):
        return serialise(meaning_of(run, step))
    return run.read(step.output)


def result_of(run: Recording, step: StepRecord) -> Tree:
    return run.tree(step.error) if step.error else meaning_of(run, step)


def counterparts(run: Recording, fork: Recording) -> dict[int, StepRecord]:
    return {a.number: b for a, b in align(run.records, fork.records) if a and b}


def odd_decision(run: Recording, after: int, forks: Sequence[Recording]) -> StepRecord | None:
    """Returns the first later model call at which all the forks agree on a decision other than the
    recorded one. The forks kept step `after`, so the recorded decision does not follow from that
    step."""
    paired = [(fork, counterparts(run, fork)) for fork in forks]
    for step in run.records:
        if step.number <= after or step.kind != "model":
            continue
        if not all(step.number in pairs for _, pairs in paired):
            return None
        one, *others = (_decision(fork, pairs[step.number]) for fork, pairs in paired)
        is_unanimous = not any(first_difference(one, other) for other in others)
        if is_unanimous and first_difference(one, _decision(run, step)):
            return step
    return None


def _decision(run: Recording, step: StepRecord) -> Tree:
    return gist(meaning_of(run, step)) if reply_of(run, step) else result_of(run, step)
