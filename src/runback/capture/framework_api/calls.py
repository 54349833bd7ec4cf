"""A call that a framework makes on the agent's behalf, usually of a tool."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from runback.core.log.vocabulary import StepKind
from runback.runtime.base.fingerprints import source_of
from runback.runtime.extensions.memory.reach import Reach, reach_of
from runback.runtime.extensions.sandbox import is_contained
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.begun_step import BegunStep
from runback.runtime.pipeline.definitions import note_alias
from runback.runtime.pipeline.denials import check_policy_outside_run
from runback.runtime.pipeline.executor import call_step, call_step_async
from runback.runtime.pipeline.wrappers import is_marked, wrap
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, current_task


class FrameworkCall(Call):
    """An adapter makes one of these for each call, and calls `run`, `run_async` or `run_stream`.

    If the framework returns something other than the tool's plain result, a subclass converts in
    `serialize`, `deserialize`, `from_override` and `invoke_replacement`.
    """

    can_be_replaced = True

    def __init__(
        self,
        name: str,
        arguments: dict[str, Any],
        invoke: Callable[[], Any],
        *,
        schema: Any = None,
        function: object = None,
        kind: StepKind = "tool",
        effect: bool = True,
        invoke_with: Callable[[dict[str, Any]], Any] | None = None,
        context: object = None,
    ) -> None:
        """Describes a call.

        Args:
            name: The name by which the model knows the tool.
            arguments: The step's input.
            invoke: Makes the framework's own call.
            schema: How the tool was described to the model.
            function: The user's function behind the tool. If it has a Runback decorator, the
                decorator makes the step, and this call makes none.
            kind: The kind of step.
            effect: False if the tool is known only to read. The settings can override this.
            invoke_with: Makes the call with an approver's values for some of the arguments.
            context: The context object that the framework gives the tool.
        """
        self.kind = kind
        self.name = name
        self.input = arguments
        self.schema = schema
        self.effect = effect
        self.is_unlabelled = effect and kind == "tool"
        self._invoke = invoke
        self._invoke_with = invoke_with
        self.function = function
        self._context = context

    def run(self) -> Any:
        """Makes the call, as a step if there is a run, and returns its result."""
        task = self._task_for_step()
        return call_step(task, self) if task else self.invoke()

    async def run_async(self) -> Any:
        task = self._task_for_step()
        return await call_step_async(task, self) if task else await self.invoke()

    def run_stream(self) -> Any:
        """For a tool that is a generator: returns a generator of the same kind, sync or async."""

        def begin(args: object, kwargs: object) -> BegunStep | None:
            task = self._task_for_step()
            return BegunStep(task.run, begin_step(task, self)) if task else None

        return wrap(self._invoke, begin)()

    def prepare_for(self, run: RunContext) -> Call:
        """Completes the parts of the call that depend on the run, and returns the call."""
        self.effect = run.settings.is_effect(self.name, self.effect)
        return self

    def _task_for_step(self) -> TaskContext | None:
        """Returns None if this call is to be no step."""
        if is_marked(self.function):
            note_alias(self.function, self.name)
            return None
        task = current_task()
        if task is None:
            check_policy_outside_run(self.prepare_for)
            return None
        self.prepare_for(task.run)
        if self.is_unlabelled or not self.effect:
            self.source = source_of(self.function)
        if task.step is None:
            return task
        if self.is_remote and is_contained(task.step):
            # The request goes over a connection that is already open, so no guard would see it.
            return task
        return None if self._is_same_call(task.step) else task

    def _is_same_call(self, outer: StepState) -> bool:
        """One call may pass through several hooks, such as those of `arun` and then `run`."""
        call = outer.call
        if not isinstance(call, FrameworkCall) or call.name != self.name or call.kind == "agent":
            return False
        return outer.is_effect or not self.effect

    def invoke(self) -> Any:
        return self._invoke()

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)

    def reach(self) -> Reach | None:
        """Returns the objects in memory that the tool can change."""
        if self.function is None and self._context is None:
            return None
        return Reach.of(self.function, {}, [self._context])

    @property
    def can_be_amended(self) -> bool:  # type: ignore[override]
        return self._invoke_with is not None

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        assert self._invoke_with
        self.input = self.input | arguments
        self._invoke = partial(self._invoke_with, arguments)
        return self

    def copy_arguments(self, copy: Callable[[Any], Any]) -> None:
        self.input = {name: copy(value) for name, value in self.input.items()}
        self._invoke = self._with_copies(self._invoke, copy)
        self._invoke_with = self._with_copies(self._invoke_with, copy)

    def _with_copies(self, value: Any, copy: Callable[[Any], Any]) -> Any:
        """Copies the data in the framework's own call, or in one of its positional arguments.

        A tool or a context among the arguments is not copied. A request to a server is only data.
        """
        if isinstance(value, partial):
            args = [self._with_copies(argument, copy) for argument in value.args]
            keywords = {
                name: copy(argument) if name in self.input else argument
                for name, argument in value.keywords.items()
            }
            return partial(value.func, *args, **keywords)
        return copy(value) if self.is_remote or type(value) in (dict, list) else value


reach_of.register(FrameworkCall, lambda call: call.reach())
