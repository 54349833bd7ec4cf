"""A step that has begun, in the form in which a function's wrapper carries it out."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, NamedTuple

from runback.core.outcome import Outcome
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.executor import run_step
from runback.runtime.pipeline.stream_base import Stream
from runback.runtime.pipeline.streams import open_stream
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


class BegunStep(NamedTuple):
    run: RunContext
    step: StepState

    def execute(self, io: Concurrency) -> Coroutine[Any, Any, Outcome]:
        return run_step(self.run, self.step, io)

    def stream(self, io: Concurrency) -> Stream:
        self.step.notes.facts["generator"] = True
        return open_stream(self.run, self.step, io)
