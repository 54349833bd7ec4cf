"""The `@agent` decorator. Each call of an agent is a run, or inside a run, a sub-agent.

The code that starts a run is imported on the first call, so that decorating a function stays cheap.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from runback.core.errors import Error
from runback.core.stored_names import name_of
from runback.runtime.base import call_sites, patching
from runback.runtime.base.labels import checked_group, checked_id, checked_identity, checked_tags
from runback.runtime.extensions.groups import propagation
from runback.runtime.pipeline.definitions import Definition
from runback.runtime.pipeline.wrappers import BegunCall, wrap
from runback.sdk.decorators import decorate

if TYPE_CHECKING:
    from runback.runtime.base.specs import RecordSpec
    from runback.runtime.pipeline.begun_step import BegunStep
    from runback.runtime.pipeline.functions import FunctionCall
    from runback.runtime.state.task import TaskContext
    from runback.sdk.agent_run import AgentRun

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

defined: dict[str, Callable[..., Any]] = {}
"""The latest `@agent` under each `module:name`. A recording's function is looked up here."""


class Agent(Protocol[P, R_co]):
    """A function that `@agent` has decorated."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def __get__(self, instance: object, owner: type | None = None) -> Agent[..., R_co]: ...

    def with_options(
        self,
        *,
        id: str | None = None,
        tags: Mapping[str, str] | None = None,
        identity: str | None = None,
        group: str | None = None,
        store: str | os.PathLike[str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        rollback: bool | None = None,
    ) -> Agent[P, R_co]:
        """Makes a copy of the agent that starts its runs with other options.

        Args:
            id: The run's id. If a run has this id already, the call returns that run's result, or
                resumes the run if it is unfinished.
            tags: Are added to the agent's own tags.
            identity: As for `agent`.
            group: As for `agent`.
            store: As for `agent`.
            workspace: As for `agent`.
            rollback: As for `agent`.

        Returns:
            The copy. An option that is not given keeps its value.

        Raises:
            Error: If an option is not valid.
        """


@dataclass(frozen=True)
class _Options:
    id: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    identity: str | None = None
    group: str | None = None
    store: str | os.PathLike[str] | None = None
    workspace: str | os.PathLike[str] | None = None
    rollback: bool = False
    spec: RecordSpec | None = None
    """What each run's spec is derived from, if `record --each` has given that."""
    on_call: Callable[[], object] | None = None
    """Is called just before a run starts."""

    def updated(
        self,
        *,
        id: str | None = None,
        tags: Mapping[str, str] | None = None,
        identity: str | None = None,
        group: str | None = None,
        store: str | os.PathLike[str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        rollback: bool | None = None,
    ) -> _Options:
        if not isinstance(rollback, bool | None):
            raise Error(f"`rollback=` must be True or False, not {rollback!r}.")
        return replace(
            self,
            id=self.id if id is None else checked_id(id),
            tags=self.tags | checked_tags(tags),
            identity=checked_identity(identity) or self.identity,
            group=checked_group(group) or self.group,
            store=store or self.store,
            workspace=workspace or self.workspace,
            rollback=self.rollback if rollback is None else rollback,
        )


@overload
def agent(function: Callable[P, R], /) -> Agent[P, R]: ...
@overload
def agent(
    *,
    name: str | None = ...,
    version: str | None = ...,
    tags: Mapping[str, str] | None = ...,
    identity: str | None = ...,
    group: str | None = ...,
    store: str | os.PathLike[str] | None = ...,
    workspace: str | os.PathLike[str] | None = ...,
    rollback: bool = ...,
) -> Callable[[Callable[P, R]], Agent[P, R]]: ...
def agent(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    tags: Mapping[str, str] | None = None,
    identity: str | None = None,
    group: str | None = None,
    store: str | os.PathLike[str] | None = None,
    workspace: str | os.PathLike[str] | None = None,
    rollback: bool = False,
) -> Any:
    """Records each call of the function as a run. Inside a run, the call is a sub-agent.

    Use it as `@agent` or as `@agent(...)`, on a function or a generator, sync or async.

    Args:
        function: The agent.
        name: The name of its runs. The default is the function's name.
        version: A label for the function's code, which is recorded when it is a sub-agent.
        tags: Labels by which its runs can be selected.
        identity: On whose behalf its runs act.
        group: The name of a group. When a run is rolled back, so are the runs of its group that
            consumed its messages.
        store: The path or URL of the store for its runs.
        workspace: A folder whose files are saved at each step.
        rollback: Whether a call that raises has its effects undone.

    Returns:
        The decorated function, which also has a method `with_options`. Without `function`, a
        decorator.

    Raises:
        Error: If an option is not valid.
    """
    options = _Options().updated(
        tags=tags,
        identity=identity,
        group=group,
        store=store,
        workspace=workspace,
        rollback=rollback,
    )

    def make(definition: Definition) -> Any:
        call_sites.add_users_package(definition.path.partition(":")[0])
        wrapper = _define(definition, options)
        return _Method(wrapper) if definition.receiver == "self" else wrapper

    return decorate(function, make, name, version, {}, kind="agent")


def record_each(
    spec: RecordSpec,
    script: str | None = None,
    on_found: Callable[[], object] | None = None,
    on_call: Callable[[], object] | None = None,
) -> None:
    """Makes an agent of an undecorated function, as soon as its module is loaded.

    Args:
        spec: Its `each` names the function. The rest applies to every run.
        script: The main file, if it is loaded under another name than `__main__`.
        on_found: Is called when the function is found.
        on_call: Is called just before each run starts.
    """
    from runback.capture.functions import instrument

    assert spec.each
    options = _Options(
        tags=spec.tags,
        identity=spec.identity,
        group=spec.group,
        store=spec.store,
        workspace=spec.workspace,
        spec=spec,
        on_call=on_call,
    )

    def make(function: Callable[..., Any]) -> Any:
        if on_found:
            on_found()
        return _define(Definition(function, "agent", function.__name__), options)

    propagation.announces_runs = True
    propagation.install()
    instrument.watch(spec.each, make, script)


def path_of(function: Callable[..., Any]) -> str | None:
    """Names an agent as a recording does.

    Args:
        function: Any function.

    Returns:
        The `module:name` of an `@agent`, or None for any other function.
    """
    return name_of(function) if hasattr(function, "with_options") else None


def _define(definition: Definition, options: _Options) -> Any:
    wrapper = _wrap_agent(definition, options)
    defined[definition.path] = wrapper
    return wrapper


def _wrap_agent(definition: Definition, options: _Options) -> Any:
    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BegunCall:
        from runback.runtime.pipeline.functions import FunctionCall
        from runback.runtime.state.task import current_task
        from runback.sdk import agent_start, web_values

        task = current_task()
        if task and task.run.control.awaited_agent != definition.path:
            return _begin_sub_agent(task, options, FunctionCall(definition, args, kwargs))
        if task:
            return ready(agent_start.take_over(definition, task.run, args, kwargs))
        if options.on_call:
            options.on_call()
        web_values.read_bodies_from_thread([*args, *kwargs.values()])
        call = FunctionCall(definition, args, kwargs)
        return ready(agent_start.begin(_spec_of(definition, options), definition, call))

    async def begin_async(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BegunCall:
        from runback.runtime.pipeline.functions import FunctionCall
        from runback.runtime.state.task import current_task
        from runback.sdk import agent_start, web_values

        if current_task():
            return begin(args, kwargs)
        if options.on_call:
            options.on_call()
        await web_values.read_bodies([*args, *kwargs.values()])
        call = FunctionCall(definition, args, kwargs)
        return ready(await agent_start.begin_async(_spec_of(definition, options), definition, call))

    def ready(agent_run: AgentRun) -> BegunCall:
        if options.rollback:
            agent_run.roll_back_on_failure()
        if options.spec:
            propagation.announce_run(agent_run.run.id)
        return agent_run

    propagation.install()
    _watch_for_starlette()
    wrapper = wrap(definition.function, begin, begin_async)
    wrapper.with_options = lambda **changes: _wrap_agent(definition, options.updated(**changes))
    return wrapper


@functools.cache
def _watch_for_starlette() -> None:
    def install(_: object) -> None:
        from runback.sdk import web_values

        web_values.install()

    patching.when_imported("starlette", install)


def _spec_of(definition: Definition, options: _Options) -> RecordSpec:
    import msgspec

    from runback.runtime.base.specs import RecordSpec, new_id
    from runback.store import locate

    return msgspec.structs.replace(
        options.spec or RecordSpec(store=""),
        store=locate(options.store),
        run=options.id or new_id(),
        name=definition.name,
        tags=options.tags,
        identity=options.identity,
        group=options.group,
        workspace=os.path.abspath(options.workspace) if options.workspace else None,
    )


def _begin_sub_agent(task: TaskContext, options: _Options, call: FunctionCall) -> BegunStep:
    from runback.runtime.extensions.workspace.observer import workspace_of
    from runback.runtime.pipeline.begin import begin_step
    from runback.runtime.pipeline.begun_step import BegunStep
    from runback.sdk.attempts import inside_attempt
    from runback.sdk.workspaces import follow_workspace

    run = task.run
    if options.workspace and workspace_of(run) is None and run.replayer is None:
        follow_workspace(run, os.fspath(options.workspace))
    if options.rollback:
        call = inside_attempt(call)
    return BegunStep(run, begin_step(task, call))


class _Method:
    """Keeps the object in `support.answer.with_options(...)`, which a bound method would drop."""

    def __init__(self, function: Any) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._function if instance is None else _bound(self._function, instance)


def _bound(function: Any, instance: object) -> Any:
    method: Any = functools.partial(function, instance)
    for attribute in functools.WRAPPER_ASSIGNMENTS:
        with suppress(AttributeError):
            setattr(method, attribute, getattr(function, attribute))
    method.with_options = lambda **changes: _bound(function.with_options(**changes), instance)
    return method
