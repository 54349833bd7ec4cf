"""tau-bench's results: a list of messages, with the task and the reward."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from runback.interop.traces import Trace
from runback.interop.trajectories.message_lists import read_conversation
from runback.interop.trajectories.validation import (
    error_location,
    first_record,
    records,
    validated,
    without,
)


class _Record(Struct):
    task_id: int | str
    traj: list[Any]
    trial: int | str | None = None
    reward: float | None = None
    info: dict[str, Any] | None = None


def read(documents: list[Any]) -> list[Trace] | None:
    if not {"task_id", "traj"} <= first_record(documents).keys():
        return None
    traces = []
    for index, place, record in records(documents):
        with error_location(place, document=index):
            traces.append(_trace(validated(record, _Record), without(record, "traj")))
    return traces


def _trace(record: _Record, raw: dict[str, Any]) -> Trace:
    reward = None if record.reward is None else f"{record.reward:g}"
    tags = without({"task": record.task_id, "trial": record.trial, "reward": reward})
    return read_conversation(record.traj, {}).trace(
        "tau-bench",
        "tau-bench",
        # A low reward is a judgement of a run that finished. `error` is the harness's exception.
        status="failed" if (record.info or {}).get("error") else "ok",
        tags={name: str(value) for name, value in tags.items()},
        raw=raw,
    )
