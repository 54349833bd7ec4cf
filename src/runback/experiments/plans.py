"""Stores an experiment's plan and rows, redacted, and for no longer than its runs."""

from __future__ import annotations

from collections.abc import Callable, Container

import msgspec
from msgspec.structs import replace

from runback.core.codec import decode, encode
from runback.core.errors import Error
from runback.core.redaction import Redactor
from runback.experiments.blame_results import forget_blames
from runback.experiments.cohort import Plan, Row
from runback.store import Store, experiments


def keep_plan(store: Store, plan: Plan, redactor: Redactor) -> None:
    stored = msgspec.msgpack.encode(_with_user_text(plan, redactor.redact_data))
    experiments.add_experiment(store, plan.id, plan.started, stored)


def keep_row(store: Store, experiment: str, row: Row, redactor: Redactor) -> None:
    if row.reason:
        row = replace(row, reason=redactor.redact_text(row.reason))
    experiments.add_row(store, experiment, row.run, msgspec.msgpack.encode(row))


def with_secrets(plan: Plan, redactor: Redactor) -> Plan:
    def restore_secrets(data: bytes) -> bytes:
        data, missing = redactor.restore(data)
        if missing:
            what = f"The change or check of experiment {plan.id} held a secret that was redacted."
            raise Error(what, "Start a new cohort.")
        return data

    return _with_user_text(plan, restore_secrets)


def _with_user_text(plan: Plan, change: Callable[[bytes], bytes]) -> Plan:
    fields = msgspec.to_builtins(plan, builtin_types=[bytes])
    typed = {name: fields[name] for name in ("change", "check", "command")}
    return msgspec.convert(fields | decode(change(encode(typed).data)), Plan)


def forget(store: Store, whole: Container[str]) -> None:
    """Deletes what may quote a run that is not in `whole`.

    A row's reason may quote its run. So may the change, so the experiment is deleted with its last
    run.
    """
    forget_blames(store, whole)
    for id, data in experiments.plans(store).items():
        if not any(run in whole for run in msgspec.msgpack.decode(data, type=Plan).runs):
            experiments.delete(store, id)
            continue
        for run, stored in experiments.rows_of(store, id).items():
            row = msgspec.msgpack.decode(stored, type=Row)
            if row.reason and not all(each in whole for each in (run, row.fork) if each):
                bare = msgspec.msgpack.encode(replace(row, reason=None))
                experiments.add_row(store, id, run, bare)
