"""A process that the agent talks to: its start is one step, and so is each thing done with it.

When the start is served, the agent gets a handle with no process behind it. `lost` says what
happens if the agent then needs one.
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
    described,
    readable,
    scope_for_process,
    settled,
    users_scope,
)
from runback.capture.processes.lost import SIGNALS, WRITES, LostProcess, Operation, restarted
from runback.capture.processes.results import PIPES, UNREAD, Shape, pipes_of, with_streams
from runback.core.errors import Stop
from runback.core.log.diagnostics import Gap
from runback.runtime.base import call_sites
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.patching import patch, replace
from runback.runtime.pipeline.executor import call_step, call_step_async
from runback.runtime.state.task import TaskContext, current_task

_ACTS = ("communicate", *SIGNALS, *WRITES)
_METHODS = ("wait", "poll", "communicate", *SIGNALS)
_READS = ("read", "read1", "peek", "readline", "readlines", "readexactly", "readuntil")
_AWAITED = ("wait", "communicate", *_READS)
_QUIET = ("close", "flush", "write_eof")
_NO_PID = 2**31 - 1
"""The id of a process that a person said had run. No system gives out one so high."""


def open_process(
    init: Callable[..., None], popen: Any, args: Any, *rest: Any, **options: Any
) -> None:
    task, args = users_scope(), settled(args)
    if task is None:
        return init(popen, args, *rest, **options)

    def start_in(process: Any) -> Any:
        init(process, args, *rest, **options)
        return process

    handle = _Handle(task, args, options, lambda: start_in(object.__new__(type(popen))))
    call = handle.start_call(lambda: handle.started(start_in(popen)))
    output = call_step(task, call)
    if not handle.is_live:
        vars(popen).update(args=args, pid=output["pid"], returncode=None, _sigint_wait_secs=0)
    return handle.attach(popen, call, output)


def hook_asyncio(asyncio: Any) -> None:
    for name in ("create_subprocess_exec", "create_subprocess_shell"):
        patch(asyncio.subprocess, name, _open_async)
        replace(asyncio, name, getattr(asyncio.subprocess, name))


async def _open_async(create: Callable[..., Any], *args: Any, **options: Any) -> Any:
    task = users_scope()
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
    def __init__(
        self,
        task: TaskContext,
        command: Any,
        options: dict[str, Any],
        start_again: Callable[[], Any],
        *,
        is_async: bool = False,
    ) -> None:
        self._name, self._given = described(task, command, options)
        settings = task.run.settings
        self._effect = settings.is_effect(self._name, True)
        self._is_async, self._is_text = is_async, "text" in self._given
        self._pipe_names = pipes_of(options)
        self._start_again = start_again
        self._may_restart = False
        is_repeatable = not self._effect or settings.tool(self._name).idempotent
        self.lost = LostProcess(self._name, is_text=self._is_text, is_repeatable=is_repeatable)
        self._process: Any = None
        """The object that the agent holds."""
        self.running: Any = None
        """The object with a process behind it. It is another one if that was started again."""
        self._methods: dict[str, Any] = {}
        self.pipes: dict[str, Any] = {}
        """The methods and pipes that `running` had before the agent's were put in their place."""
        self.returncode: int | None = None

    @property
    def is_live(self) -> bool:
        return self.running is not None

    def start_call(self, start: Callable[[], Any]) -> ProcessCall:
        blank = {"pid": _NO_PID, "pipes": self._pipe_names, "returncode": 0}
        shape = Shape(blank, is_text=self._is_text)
        return ProcessCall(self._name, self._given, start, shape, effect=self._effect)

    def started(self, process: Any) -> dict[str, Any]:
        self.running = process
        self._methods = {name: getattr(process, name, None) for name in _METHODS}
        self.pipes = {name: pipe for name in PIPES if (pipe := getattr(process, name))}
        return {"pid": process.pid, "pipes": list(self.pipes)}

    def attach(self, process: Any, call: ProcessCall, output: dict[str, Any]) -> None:
        self._process, self._pipe_names = process, output["pipes"]
        for name in PIPES:
            setattr(process, name, _Pipe(self, name) if name in self._pipe_names else None)
        for name in _METHODS:
            if hasattr(process, name):
                setattr(process, name, self.method(None, name))
        if call.is_made_up:
            self.returncode = output["returncode"]
            self.lost.end(output.get(UNREAD))

    def method(self, pipe: str | None, name: str) -> Callable[..., Any]:
        is_awaited = self._is_async and name in _AWAITED
        return partial(self._do_async if is_awaited else self._do, pipe, name)

    def _do(self, pipe: str | None, name: str, /, *args: Any, **kwargs: Any) -> Any:
        operation = Operation(pipe, name, args, kwargs)
        if (task := scope_for_process()) is None:
            return self._call_live(operation)
        call = self._step(operation, lambda: run_sync(self._perform(operation, SYNC)))
        return self._result(operation, call, call_step(task, call))

    async def _do_async(self, pipe: str | None, name: str, /, *args: Any, **kwargs: Any) -> Any:
        operation = Operation(pipe, name, args, kwargs)
        if (task := scope_for_process()) is None:
            return await self._call_live(operation)
        call = self._step(operation, partial(self._perform, operation, ASYNC))
        return self._result(operation, call, await call_step_async(task, call))

    def _step(self, operation: Operation, perform: Callable[[], Any]) -> ProcessCall:
        values = [readable(value) for value in (*operation.args, *operation.kwargs.values())]
        given = {"pid": self._process.pid, "arguments": values}
        name = ".".join(filter(None, (self._name, operation.pipe, operation.method)))
        effect = self._effect and operation.method in _ACTS
        return ProcessCall(name, given, perform, self._shape(operation.method), effect=effect)

    def _shape(self, method: str) -> Shape:
        blank = {"result": None, "returncode": 0}
        if method == "communicate":
            return with_streams(blank, self._pipe_names, is_text=self._is_text)
        if method in _READS:
            return Shape({**blank, "result": ""}, "result", self._is_text)
        return Shape(blank, None, self._is_text, returns_status=method in ("wait", "poll"))

    async def _perform(self, operation: Operation, io: Concurrency) -> dict[str, Any]:
        if not (self.is_live or self.lost.can_answer(operation, self.returncode)):
            await self._restart(operation, io)
        if self.is_live:
            result = self._call_live(operation)
            result = await result if io.is_async else result
            returncode = self.running.returncode
        else:
            result = self.lost.answer(operation, self.returncode, self._pipe_names)
            returncode = self.returncode
        output = {"result": result, "returncode": returncode}
        if isinstance(result, tuple):
            output.update(result=None, stdout=result[0], stderr=result[1])
        return output

    async def _restart(self, operation: Operation, io: Concurrency) -> None:
        task = current_task()
        assert task and task.step
        if not self._may_restart:
            await self.lost.require_leave_to_restart(task.run, task.step, io)
            self._may_restart = True
        if operation.method in SIGNALS:
            # It is not started only to be ended.
            self.returncode = -1
            self.lost.end(None)
            return
        if self._is_async and not io.is_async:
            # A write is not awaited, so it is kept until the agent awaits something.
            return
        process = self._start_again()
        self.started(await process if self._is_async else process)
        restarted[self._process.pid] = self.running.pid
        for earlier in self.lost.earlier:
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
        # An exit status does not change, not even one that a fork has given.
        if self.returncode is None:
            self.returncode = output["returncode"]
        if self._process is not self.running and not self._is_async:
            self._process.returncode = self.returncode
        if not self.is_live and operation.pipe:
            self.lost.earlier.append(operation)
        if not self.is_live and call.is_made_up:
            self.lost.end(output.get(UNREAD))
        if operation.method in ("wait", "poll") and not self.is_live:
            return self.returncode
        return (output["stdout"], output["stderr"]) if "stdout" in output else output["result"]


def _is_piped_on() -> bool:
    return next(call_sites.frames()).f_globals.get("__name__") == "subprocess"


def _fill(read: Callable[[int], bytes], buffer: Any) -> int:
    view = memoryview(buffer).cast("B")
    data = read(len(view))
    view[: len(data)] = data
    return len(data)


class _Pipe:
    def __init__(self, handle: _Handle, name: str) -> None:
        self._handle, self._name = handle, name

    @property
    def _live(self) -> Any:
        return self._handle.pipes.get(self._name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._live) if self._live else IOBase

    def __getattr__(self, name: str) -> Any:
        if name in (*_READS, *_ACTS):
            return self._handle.method(self._name, name)
        if name in ("readinto", "readinto1"):
            return partial(_fill, getattr(self, name.replace("into", "")))
        if name == "fileno" and (task := users_scope()) and not _is_piped_on():
            reason = "what passes through the descriptor of a process's pipe cannot be seen"
            gap = Gap(None, call_sites.location(), reason, "process")
            (task.run.recorder.note_gap if self._live else task.run.control.refuse)(gap)
        if self._live:
            return getattr(self._live, name)
        if name in ("drain", "wait_closed"):
            return partial(sys.modules["asyncio"].sleep, 0)
        answers = {"readable": self._name != "stdin", "writable": self._name == "stdin"}
        if name in _QUIET:
            return lambda: self._handle.lost.earlier.append(Operation(self._name, name, (), {}))
        if name in (*answers, "seekable"):
            return lambda: answers.get(name, False)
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
