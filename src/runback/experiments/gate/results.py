"""What a gate finds out about one fork, one run, and all the runs."""

from __future__ import annotations

import datetime as dt

import msgspec

from runback.core.codec import Tree
from runback.core.reports import Reportable
from runback.experiments.checks import Agreement, Weakness
from runback.query.cost import Spending


class RunDifference(msgspec.Struct, frozen=True):
    """One way in which a fork differs from its recording."""

    kind: str
    """An effect is `changed`, `added`, `missing`, or has another ruling of the `policy`. Otherwise
    the `check` now fails, the agent ends in a `crash`, it writes other `files`, or a sweep has a
    new `finding`."""
    name: str = ""
    path: str = ""
    """The argument or file that differs."""
    before: Tree = None
    after: Tree = None
    is_certain: bool = False
    """Whether it arose before any live model call, so that chance cannot explain it."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.name, self.path


class Arm(msgspec.Struct, frozen=True):
    """One fork, compared with the recording."""

    fork: str | None = None
    differences: tuple[RunDifference, ...] = ()
    check: str | None = None
    """The check's verdict, if it could give one."""
    is_improved: bool = False
    """Whether the fork passes the check and the recording does not."""
    is_live: bool = False
    """Whether the fork called a model."""
    is_withheld: bool = False
    reason: str | None = None
    """Why the fork could not be judged."""
    left_trace: str | None = None
    """For an imported conversation: how the fork left what the trace can answer."""

    @property
    def severity(self) -> int:
        """How many things went differently, or -1 for an improvement."""
        if self.is_improved:
            return -1
        return len({difference.key for difference in self.differences})


class Sample(msgspec.Struct, frozen=True):
    """A fork under the new code, and its control under the base's."""

    changed: Arm
    control: Arm | None = None
    """None if no control was needed, because the recording stands for it."""

    @property
    def is_pair(self) -> bool:
        """Whether both forks were judged, and a live model could have made them differ."""
        if self.control is None or self.changed.reason or self.control.reason:
            return False
        return self.changed.is_live


class PolicyChange(msgspec.Struct, frozen=True):
    """A recorded call about which the new `runback.toml` decides otherwise than the base's."""

    step: int
    name: str
    input: Tree
    before: str
    after: str
    """Each is `allowed`, `approval`, `denied` or `fallback`."""
    reason: str = ""


class GateRow(msgspec.Struct, frozen=True):
    """What the change does to one run."""

    run: str
    result: str
    """`identical`, `equivalent`, `changed` or `unverifiable`."""
    reason: str | None = None
    """Why the run is `unverifiable`."""
    at: int | None = None
    """The step at which the run was forked."""
    first_difference: str | None = None
    differences: tuple[RunDifference, ...] = ()
    is_certain: bool = False
    """Whether the run changed for the worse without any live model."""
    is_improved: bool = False
    recorded: str | None = None
    """The check's verdict on the recording."""
    control_at: int | None = None
    """The step at which the run drifts under the base's code too, if it does."""
    samples: tuple[Sample, ...] = ()
    forks: tuple[str, ...] = ()
    policy: tuple[PolicyChange, ...] = ()
    effects: tuple[str, ...] = ()
    """The names of the recording's effects."""
    before: Spending = Spending()
    after: Spending = Spending()
    """What the run uses as recorded and with the change, if its fork ran to the end."""
    spent: Spending = Spending()
    reached: tuple[str, ...] = ()
    """The changed files that the run loaded, and the changed functions that it ran."""
    edited_tools: tuple[str, ...] = ()
    """The tools whose code differs from the recording's, and whose results were replayed."""
    from_original_world: int = 0
    """How many recorded results its first fork got after its effects had begun to differ."""
    ends_at: str | None = None
    """The withheld effect at which the recording ends, because a change to it was accepted."""


class Acceptance(msgspec.Struct, frozen=True):
    """What became of a run that no longer replayed, when the change was accepted."""

    run: str
    reason: str | None = None
    """Why the bundle keeps the run as it was, or None if the run was replaced."""
    differences: tuple[RunDifference, ...] = ()
    """How the new recording's effects differ from the old one's."""
    ends_at: str | None = None
    """The effect at which the new recording ends, because it was withheld and has no result."""
    scores_dropped: int = 0


class EffectChange(msgspec.Struct, frozen=True):
    """A difference, with the runs that show it."""

    kind: str
    name: str
    path: str
    before: Tree
    after: Tree
    """The values in the first of the runs."""
    runs: tuple[str, ...]
    of: int
    """How many runs have this effect as recorded. For any other difference, all the runs."""
    is_uniform: bool
    """Whether all the runs have the same values."""
    in_control: int
    """In how many of the runs most controls show this difference too."""


class Unreached(msgspec.Struct, frozen=True):
    """Changed code that no run executed, or a changed file that no run opened."""

    file: str
    functions: tuple[str, ...] = ()
    """Empty if no run loaded the file at all."""


class GateReport(Reportable, frozen=True):
    """The result of testing a change against recorded runs, as `Journal.gate` returns it.

    Attributes:
        id: The id of the experiment.
        started: When the experiment started.
        base: The commit whose code the controls ran, or None if they ran a function.
        verdict: `pass`, `fail` or `inconclusive`.
        reason: Why, in words.
        identical: How many runs replay as they were recorded.
        equivalent: How many runs drift, but keep their effects and the check's verdict.
        changed: How many runs differ in their effects or in the check's verdict.
        unverifiable: How many runs could not be judged.
        improved: How many of the changed runs now pass the check.
        pending: How many runs have not been tried yet.
        effects: The differences in the changed runs, the most common first.
        pairs: How many forks had a live model and a control (`total`), how many of them strayed
            further from the recording than their control (`worse`), and how many less (`better`).
        p_value: At most how often a harmless change gives pairs like these. None without pairs.
        before: What the runs use as recorded, without those whose forks stopped early.
        after: What the same runs use with the change.
        spent: What the gate itself used.
        unreached: The changed files, or functions in them, that no run used.
        untested_tools: The edited tools whose recorded results were used.
        rows: The result for each run.
        estimate: Before any fork is made, roughly what one sample of each drifting run will cost.
        kind: Always `gate`, which tells this report from those of other experiments.
        checked_with, weakness, agreement: The check, and how far it can be trusted, as in `Cohort`.
        accepted: With `accept`, each run that had to be replaced, and the `reason` if it was not.
    """

    id: str
    started: dt.datetime
    base: str | None
    verdict: str
    reason: str
    identical: int
    equivalent: int
    changed: int
    unverifiable: int
    improved: int
    pending: int
    effects: tuple[EffectChange, ...]
    pairs: dict[str, int]
    p_value: float | None
    before: Spending
    after: Spending
    spent: Spending
    unreached: tuple[Unreached, ...]
    untested_tools: tuple[str, ...]
    rows: tuple[GateRow, ...]
    estimate: Spending | None = None
    kind: str = "gate"
    checked_with: str | None = None
    weakness: Weakness | None = None
    agreement: Agreement | None = None
    accepted: tuple[Acceptance, ...] | None = None
