"""A process that the agent interacts with. Its start is one step, and so is each operation on it.

The methods and pipes of the agent's process object are replaced with ones that make steps. If the
start is replayed, there is no process behind that object. `lost.py` says what happens if the agent
then needs the process.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from io import IOBase
from types import SimpleNamespace
from typing import Any

from runback.capture.processes.calls import (
    ProcessCall,
    as_list,
    as_readable,
    describe,
    task_for_process,
    task_for_users_process,
)
from runback.capture.processes.lost import SIGNALS, WRITES, LostProcess, Operation, restarted
from runback.capture.processes.results import PIPES, UNREAD, OutputShape, pipes_of, with_streams
from runback.core.errors import Stop
from runback.core.log.diagnostics import Gap
from runback.runtime.base import call_sites
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.patching import patch, replace
from runback.runtime.pipeline.executor import call_step, call_step_async
from runback.runtime.state.task import TaskContext, current_task

_EFFECTS = ("communicate", *SIGNALS, *WRITES)
_METHODS = ("wait", "poll", "communicate", *SIGNALS)
_READS = ("read", "read1", "peek", "readline", "readlines", "readexactly", "readuntil")
_AWAITED = ("wait", "communicate", *_READS)
_UNRECORDED = ("close", "flush", "write_eof")
_NO_PID = 2**31 - 1
"""The id of a process that a person declared to have run. No system assigns an id so high."""


def open_process(
    init: Callable[..., None], popen: Any, args: Any, *rest: Any, **options: Any
) -> None:
    """Wraps `Popen.__init__`."""
    task = task_for_users_process()
    args = as_list(args)
    if task is None:
        init(popen, args, *rest, **options)
        return

    def start_in(process: Any) -> Any:
        init(process, args, *rest, **options)
        return process

    handle = _Handle(task, args, options, lambda: start_in(object.__new__(type(popen))))
    call = handle.start_call(lambda: handle.started(start_in(popen)))
    output = call_step(task, call)
    if not handle.is_live:
        vars(popen).update(args=args, pid=output["pid"], returncode=None, _sigint_wait_secs=0)
    handle.attach(popen, call, output)


def hook_asyncio(asyncio: Any) -> None:
    for name in ("create_subprocess_exec", "create_subprocess_shell"):
        patch(asyncio.subprocess, name, _open_async)
        replace(asyncio, name, getattr(asyncio.subprocess, name))


async def _open_async(create: Callable[..., Any], *args: Any, **options: Any) -> Any:
    task = task_for_users_process()
    if task is None:
        return await create(*args, **options)
    command = args[0] if len(args) == 1 else args
    handle = _Handle(task, command, options, partial(create, *args, **options), is_async=True)

    async def start() -> dict[str, Any]:
        return handle.started(await create(*args, **options))

    call = handle.start_call(start)
    output = await call_step_async(task, call)
    process = handle.running
    if not handle.is_live:
        process = object.__new__(sys.modules["asyncio"].subprocess.Process)
        process.pid = output["pid"]
        process._transport = SimpleNamespace(get_returncode=lambda: handle.returncode)
    handle.attach(process, call, output)
    return process


class _Handle:
    """Connects the process object that the agent holds with the real process, if there is one."""

    def __init__(
        self,
        task: TaskContext,
        command: Any,
        options: dict[str, Any],
        start_again: Callable[[], Any],
        *,
        is_async: bool = False,
    ) -> None:
        self._name, self._given = describe(task, command, options)
        settings = task.run.settings
        self._effect = settings.is_effect(self._name, True)
        self._is_async = is_async
        self._is_text = "text" in self._given
        self._pipe_names = pipes_of(options)
        self._start_again = start_again
        self._may_restart = False
        is_repeatable = not self._effect or settings.tool(self._name).idempotent
        self.lost = LostProcess(self._name, is_text=self._is_text, is_repeatable=is_repeatable)
        self._process: Any = None
        """The object that the agent holds."""
        self.running: Any = None
        """The object with a real process behind it. After a restart, it is not the agent's."""
        self._methods: dict[str, Any] = {}
        """The original methods of `running`."""
        self.pipes: dict[str, Any] = {}
        """The original pipes of `running`."""
        self.returncode: int | None = None

    @property
    def is_live(self) -> bool:
        return self.running is not None

    def start_call(self, start: Callable[[], Any]) -> ProcessCall:
        blank = {"pid": _NO_PID, "pipes": self._pipe_names, "returncode": 0}
        shape = OutputShape(blank, is_text=self._is_text)
        return ProcessCall(self._name, self._given, start, shape, effect=self._effect)

    def started(self, process: Any) -> dict[str, Any]:
        self.running = process
        self._methods = {name: getattr(process, name, None) for name in _METHODS}
        self.pipes = {name: getattr(process, name) for name in PIPES if getattr(process, name)}
        return {"pid": process.pid, "pipes": list(self.pipes)}

    def attach(self, process: Any, call: ProcessCall, output: dict[str, Any]) -> None:
        """Makes steps of the methods and pipes of the object that the agent is about to get."""
        self._process = process
        self._pipe_names = output["pipes"]
        for name in PIPES:
            setattr(process, name, _Pipe(self, name) if name in self._pipe_names else None)
        for name in _METHODS:
            if hasattr(process, name):
                setattr(process, name, self.method(None, name))
        if call.is_supplied:
            self.returncode = output["returncode"]
            self.lost.end(output.get(UNREAD))

    def method(self, pipe: str | None, name: str) -> Callable[..., Any]:
        is_awaited = self._is_async and name in _AWAITED
        return partial(self._call_async if is_awaited else self._call, pipe, name)

    def _call(self, pipe: str | None, name: str, /, *args: Any, **kwargs: Any) -> Any:
        operation = Operation(pipe, name, args, kwargs)
        task = task_for_process()
        if task is None:
            return self._call_live(operation)
        call = self._describe(operation, lambda: run_sync(self._invoke(operation, SYNC)))
        return self._result(operation, call, call_step(task, call))

    async def _call_async(self, pipe: str | None, name: str, /, *args: Any, **kwargs: Any) -> Any:
        operation = Operation(pipe, name, args, kwargs)
        task = task_for_process()
        if task is None:
            return await self._call_live(operation)
        call = self._describe(operation, partial(self._invoke, operation, ASYNC))
        return self._result(operation, call, await call_step_async(task, call))

    def _describe(self, operation: Operation, invoke: Callable[[], Any]) -> ProcessCall:
        values = [as_readable(value) for value in (*operation.args, *operation.kwargs.values())]
        given = {"pid": self._process.pid, "arguments": values}
        owner = f"{self._name}.{operation.pipe}" if operation.pipe else self._name
        name = f"{owner}.{operation.method}"
        effect = self._effect and operation.method in _EFFECTS
        return ProcessCall(name, given, invoke, self._shape(operation.method), effect=effect)

    def _shape(self, method: str) -> OutputShape:
        blank = {"result": None, "returncode": 0}
        if method == "communicate":
            return with_streams(blank, self._pipe_names, is_text=self._is_text)
        if method in _READS:
            return OutputShape({**blank, "result": ""}, "result", self._is_text)
        return OutputShape(blank, None, self._is_text, returns_status=method in ("wait", "poll"))

    async def _invoke(self, operation: Operation, io: Concurrency) -> dict[str, Any]:
        if not (self.is_live or self.lost.knows_result(operation, self.returncode)):
            await self._restart(operation, io)
        if self.is_live:
            result = self._call_live(operation)
            result = await result if io.is_async else result
            returncode = self.running.returncode
        else:
            result = self.lost.result_of(operation, self.returncode, self._pipe_names)
            returncode = self.returncode
        output = {"result": result, "returncode": returncode}
        if isinstance(result, tuple):
            output.update(result=None, stdout=result[0], stderr=result[1])
        return output

    async def _restart(self, operation: Operation, io: Concurrency) -> None:
        task = current_task()
        assert task and task.step
        if not self._may_restart:
            await self.lost.require_restart_permission(task.run, task.step, io)
            self._may_restart = True
        if operation.method in SIGNALS:
            # There is no point in starting a process only to end it.
            self.returncode = -1
            self.lost.end(None)
            return
        if self._is_async and not io.is_async:
            # A write is not awaited, so it is kept until the agent awaits something.
            return
        process = self._start_again()
        self.started(await process if self._is_async else process)
        restarted[self._process.pid] = self.running.pid
        for earlier in self.lost.past_operations:
            result = self._call_live(earlier)
            if self._is_async and earlier.method in _AWAITED:
                await result

    def _call_live(self, operation: Operation) -> Any:
        if not self.is_live:
            raise Stop
        if operation.pipe:
            method = getattr(self.pipes[operation.pipe], operation.method)
        else:
            method = self._methods[operation.method]
        return method(*operation.args, **operation.kwargs)

    def _result(self, operation: Operation, call: ProcessCall, output: dict[str, Any]) -> Any:
        # An exit status does not change, not even one that a fork has overridden.
        if self.returncode is None:
            self.returncode = output["returncode"]
        if self._process is not self.running and not self._is_async:
            self._process.returncode = self.returncode
        if not self.is_live and operation.pipe:
            self.lost.past_operations.append(operation)
        if not self.is_live and call.is_supplied:
            self.lost.end(output.get(UNREAD))
        if operation.method in ("wait", "poll") and not self.is_live:
            return self.returncode
        if "stdout" in output:
            return output["stdout"], output["stderr"]
        return output["result"]


def _is_called_by_subprocess() -> bool:
    return next(call_sites.frames()).f_globals.get("__name__") == "subprocess"


def _fill(read: Callable[[int], bytes], buffer: Any) -> int:
    view = memoryview(buffer).cast("B")
    data = read(len(view))
    view[: len(data)] = data
    return len(data)


class _Pipe:
    """Takes the place of a process's stdin, stdout or stderr, and makes steps of its methods."""

    def __init__(self, handle: _Handle, name: str) -> None:
        self._handle = handle
        self._name = name

    @property
    def _live(self) -> Any:
        return self._handle.pipes.get(self._name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._live) if self._live else IOBase

    def __getattr__(self, name: str) -> Any:
        if name in (*_READS, *_EFFECTS):
            return self._handle.method(self._name, name)
        if name in ("readinto", "readinto1"):
            return partial(_fill, getattr(self, name.replace("into", "")))
        if name == "fileno":
            self._report_descriptor()
        if self._live:
            return getattr(self._live, name)
        return self._replayed_attribute(name)

    def _report_descriptor(self) -> None:
        task = task_for_users_process()
        # `subprocess` itself asks for the descriptor to connect this pipe to another process.
        if task is None or _is_called_by_subprocess():
            return
        reason = "what passes through the descriptor of a process's pipe cannot be seen"
        gap = Gap(None, call_sites.location(), reason, "process")
        if self._live:
            task.run.recorder.note_gap(gap)
        else:
            task.run.control.refuse(gap)

    def _replayed_attribute(self, name: str) -> Any:
        """Returns an attribute of a pipe that has no process behind it."""
        if name in ("drain", "wait_closed"):
            return partial(sys.modules["asyncio"].sleep, 0)
        if name in _UNRECORDED:
            return lambda: self._handle.lost.past_operations.append(
                Operation(self._name, name, (), {})
            )
        is_stdin = self._name == "stdin"
        abilities = {"readable": not is_stdin, "writable": is_stdin, "seekable": False}
        if name in abilities:
            return lambda: abilities[name]
        if name == "closed":
            return False
        raise AttributeError(f"the pipe of a process that is being replayed has no {name}")

    def __enter__(self) -> _Pipe:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    async def __aiter__(self) -> AsyncIterator[Any]:
        while line := await self.readline():
            yield line
