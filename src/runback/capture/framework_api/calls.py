"""What the adapters share: a call that a framework makes on the agent's behalf."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from runback.core.codec import register
from runback.core.log.vocabulary import StepKind
from runback.runtime.base.fingerprints import source_of
from runback.runtime.extensions.memory.reach import CONTEXTS, Reach, reach_of
from runback.runtime.extensions.sandbox import is_contained
from runback.runtime.pipeline.denials import check_policy_outside_run
from runback.runtime.pipeline.executor import call_step, call_step_async
from runback.runtime.pipeline.functions import note_alias
from runback.runtime.pipeline.wrappers import is_marked
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task


def leave_out(context: type, data: str | None = None) -> None:
    """A tool that is marked as a step is handed its framework's context as one more argument.
    `data` is the attribute in which that holds the user's own object."""
    if data:
        CONTEXTS[context] = data

    def not_kept(_: None) -> NoReturn:
        raise LookupError(f"a tool's {context.__name__} is not recorded")

    register(context, encode=lambda _: None, decode=not_kept)


def tool_schema(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    return {"name": name, "description": description, "parameters": parameters}


def editable(perform: Callable[[dict[str, Any]], Any], arguments: Any) -> Callable[..., Any]:
    """A `perform_with`. It is a partial, so that `copy_arguments` can reach the arguments."""
    return partial(lambda given, edits: perform({**given, **edits}), arguments)


class FrameworkCall(Call):
    """`invoke` makes the framework's own call. Where that gives something other than the tool's
    bare result, a subclass translates in `serialize`, `deserialize`, `from_override` and
    `invoke_replacement`.

    `function` is the user's function behind the tool, if known. When that is marked as a step
    itself, it speaks for the call, and the framework's layer takes no step of its own.
    """

    can_be_replaced = True

    def __init__(
        self,
        name: str,
        arguments: dict[str, Any],
        perform: Callable[[], Any],
        *,
        schema: Any = None,
        function: object = None,
        kind: StepKind = "tool",
        effect: bool = True,
        perform_with: Callable[[dict[str, Any]], Any] | None = None,
        context: object = None,
    ) -> None:
        """`perform_with` makes the call with other values for some of the arguments. `context` is
        what the framework hands the tool besides those."""
        self._context = context
        self._perform_with = perform_with
        self.kind, self.name, self.input, self.schema = kind, name, arguments, schema
        self.effect = effect
        self.is_unlabelled = effect and kind == "tool"
        self._perform = perform
        self._function = function
        self._is_marked = is_marked(function)

    def invoke(self) -> Any:
        return self._perform()

    def reach(self) -> Reach | None:
        if self._function is None and self._context is None:
            return None
        return Reach.of(self._function, {}, [self._context])

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)

    @property
    def can_be_amended(self) -> bool:  # type: ignore[override]
        return self._perform_with is not None

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        assert self._perform_with
        self.input, self._perform = self.input | arguments, partial(self._perform_with, arguments)
        return self

    def copy_arguments(self, copy: Callable[[Any], Any]) -> None:
        self.input = {name: copy(value) for name, value in self.input.items()}
        self._perform = self._with_copies(self._perform, copy)
        self._perform_with = self._with_copies(self._perform_with, copy)

    def _with_copies(self, part: Any, copy: Callable[[Any], Any]) -> Any:
        """`part` is the framework's own call, or one of its positional arguments. A tool or a
        context among those is shared, while a request to a server is only data."""
        if isinstance(part, partial):
            args = [self._with_copies(each, copy) for each in part.args]
            named = {name: copy(v) for name, v in part.keywords.items() if name in self.input}
            return partial(part.func, *args, **part.keywords | named)
        return copy(part) if self.is_remote or type(part) in (dict, list) else part

    def run(self) -> Any:
        task = self._task_for_step()
        return call_step(task, self) if task else self.invoke()

    async def run_async(self) -> Any:
        task = self._task_for_step()
        return await call_step_async(task, self) if task else await self.invoke()

    def _under(self, run: RunContext) -> Call:
        self.effect = run.settings.is_effect(self.name, self.effect)
        return self

    def _task_for_step(self) -> TaskContext | None:
        """None if this layer is to take no step for the call."""
        if self._is_marked:
            note_alias(self._function, self.name)
            return None
        if (task := current_task()) is None:
            check_policy_outside_run(self._under)
            return None
        # One call may pass several hooked layers: `arun` and then `run`, say.
        outer = task.step
        self._under(task.run)
        if self.is_unlabelled or not self.effect:
            self.source = source_of(self._function)
        if outer and self.is_remote and is_contained(outer):
            # Nothing else would see the request, which goes over a connection that is open already.
            return task
        is_layer = outer and isinstance(outer.call, FrameworkCall) and outer.call.name == self.name
        if outer and is_layer and outer.call.kind != "agent" and outer.is_effect >= self.effect:
            return None
        return task


reach_of.register(FrameworkCall, lambda call: call.reach())
