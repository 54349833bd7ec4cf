"""Which of a fork's effects may really act, and which can run contained in its private copy."""

from __future__ import annotations

from typing import NamedTuple

from runback.core.log.request import StepRequest
from runback.core.replay.sandbox import Sandbox


class ContainedStep(NamedTuple):
    """What a report needs to know about a contained step, in case the step is withheld."""

    name: str
    is_unlabelled: bool

    @classmethod
    def of(cls, request: StepRequest) -> ContainedStep:
        return cls(request.name, request.is_unlabelled)


class ForkEffects:
    def __init__(self, allow_effects: bool) -> None:
        self._allow_effects = allow_effects
        self.sandbox = Sandbox()
        self.contained: dict[int, ContainedStep] = {}
        """The fork's steps that run contained, by number."""

    def may_act(self, request: StepRequest) -> bool:
        """Whether the effect may change real things. A part of a contained step never may."""
        return self._allow_effects and request.part_of not in self.contained

    def should_contain(self, request: StepRequest) -> bool:
        """Whether this is the sort of effect that runs contained if the sandbox can manage it."""
        if not request.effect or self.may_act(request):
            return False
        if request.is_part:
            return request.part_of in self.contained
        is_local = request.changes_only_files and self.sandbox.has_workspace
        return request.is_unlabelled or is_local or self.is_about_own_process(request)

    def can_contain(self, request: StepRequest) -> bool:
        return self.should_contain(request) and self.obstacle_to_containing(request) is None

    def is_about_own_process(self, request: StepRequest) -> bool:
        """Whether the request is an operation on a process that the fork started, contained."""
        return request.pid is not None and self.sandbox.has_started(request.pid)

    def obstacle_to_containing(self, request: StepRequest) -> str | None:
        """Returns why the effect cannot run contained, in words that follow "It", or None."""
        if request.is_remote:
            return "is carried out by another process"
        if request.kind == "http":
            return f"makes the request {request.name}"
        if request.kind != "process":
            return self.sandbox.obstacle_to_tools()
        if request.pid is not None:
            if self.is_about_own_process(request):
                return None
            return "acts on a process that the fork did not start"
        obstacle = self.sandbox.obstacle_to_commands()
        if obstacle is None:
            return None
        return f"starts the process {request.name}, and {obstacle}"
