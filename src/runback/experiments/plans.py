"""Stores an experiment's plan and rows, redacted, and for no longer than its runs."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from runback.core.codec import decode, encode
from runback.core.errors import Error
from runback.core.redaction import Redactor
from runback.core.replay.changes import Change
from runback.core.settings import CheckSpec
from runback.experiments.blame_results import forget_blames
from runback.experiments.checks import Weakness
from runback.store import Store, experiments
from runback.store.database import Damaged

T = TypeVar("T")


class Plan(msgspec.Struct, frozen=True):
    """Everything that is needed to resume an experiment."""

    id: str
    started: int
    runs: tuple[str, ...]
    at: str
    change: Change
    check: CheckSpec | str | None
    """None for a function, which has to be passed again. Older plans hold a command as text."""
    directory: str
    command: tuple[str, ...] = ()
    from_checkpoint: bool = False
    kind: str = "cohort"
    """The command that started the experiment, which decides what its rows hold."""
    base: str | None = None
    """The commit whose code the controls run, if the user named one."""
    details: dict[str, Any] = {}
    """Whatever else this kind of experiment needs. It must not quote a run."""
    checked_with: str | None = None
    """The words by which reports name the check."""
    weakness: Weakness | None = None
    """What the check made of altered runs, once that has been tried."""


class StoredRow(Protocol):
    """A struct with an experiment's result for one run."""

    @property
    def run(self) -> str: ...


class _RowHeader(msgspec.Struct):
    """The fields of a row that retention needs, whatever the kind of experiment."""

    fork: str | None = None
    forks: tuple[str, ...] = ()
    reason: str | None = None


def keep_plan(store: Store, plan: Plan, redactor: Redactor, *, is_new: bool = True) -> None:
    stored = msgspec.msgpack.encode(_with_user_text(plan, redactor.redact_data))
    if is_new:
        experiments.add_experiment(store, plan.id, plan.started, stored)
    else:
        experiments.replace_plan(store, plan.id, stored)


def keep_row(store: Store, experiment: str, row: StoredRow, redactor: Redactor) -> None:
    """Stores a row. Its `reason` is redacted, since that may quote an error or a check."""
    fields: Any = row
    if reason := getattr(row, "reason", None):
        fields = replace(fields, reason=redactor.redact_text(reason))
    experiments.add_row(store, experiment, row.run, msgspec.msgpack.encode(fields))


def read_plan(store: Store, name: str, kind: str | None = None) -> Plan:
    """Finds a plan by its id, a prefix of that, or `last`. With `kind`, it must be of that kind."""
    if kind and name.strip().lower() == "last":
        name = next(iter(ids_of_kind(store, kind)), name)
    plan = _decoded(store, experiments.plan_of(store, name), Plan)
    if kind and plan.kind != kind:
        hint = f"Continue it with: runback {plan.kind} --resume {plan.id}"
        raise Error(f"Experiment {plan.id} is a {plan.kind}, not a {kind}.", hint)
    return plan


def ids_of_kind(store: Store, kind: str) -> list[str]:
    """Returns the ids of the experiments of one kind, newest first."""
    plans = experiments.plans(store)
    return [id for id, data in plans.items() if _decoded(store, data, Plan).kind == kind]


def read_rows(store: Store, plan: Plan, shape: type[T]) -> list[T]:
    """Returns the rows that are stored so far, in the order of the plan's runs."""
    stored = experiments.rows_of(store, plan.id)
    return [_decoded(store, stored[run], shape) for run in plan.runs if run in stored]


def _decoded(store: Store, data: bytes, shape: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except msgspec.MsgspecError as problem:
        raise Damaged(store.place, f"an experiment cannot be read ({problem})") from None


def with_secrets(plan: Plan, redactor: Redactor) -> Plan:
    def restore_secrets(data: bytes) -> bytes:
        data, missing = redactor.restore(data)
        if missing:
            what = f"The change or check of experiment {plan.id} held a secret that was redacted."
            raise Error(what, f"Start a new {plan.kind}.")
        return data

    return _with_user_text(plan, restore_secrets)


def _with_user_text(plan: Plan, change: Callable[[bytes], bytes]) -> Plan:
    fields = msgspec.to_builtins(plan, builtin_types=[bytes])
    typed = {name: fields[name] for name in ("change", "check", "command")}
    return msgspec.convert(fields | decode(change(encode(typed).data)), Plan)


def forget(store: Store, whole: Container[str]) -> None:
    """Deletes what may quote a run that is not in `whole`.

    A cohort's row may quote its run in its reason, and any other row anywhere. So may the change,
    so the experiment is deleted with its last run.
    """
    forget_blames(store, whole)
    for id, data in experiments.plans(store).items():
        plan = msgspec.msgpack.decode(data, type=Plan)
        if not any(run in whole for run in plan.runs):
            experiments.delete(store, id)
            continue
        for run, stored in experiments.rows_of(store, id).items():
            row = msgspec.msgpack.decode(stored, type=_RowHeader)
            if all(each in whole for each in (run, row.fork, *row.forks) if each):
                continue
            if plan.kind != "cohort":
                experiments.delete_row(store, id, run)
            elif row.reason:
                bare = msgspec.msgpack.decode(stored) | {"reason": None}
                experiments.add_row(store, id, run, msgspec.msgpack.encode(bare))
