"""Records redis-py. Each command is a step, and so is each pipeline as a whole.

A pipeline sends nothing before `execute`, so a crash never leaves half of one recorded as done.
WATCH is the exception, because it protects reads only on the connection that made them. If WATCH
was replayed, a live `execute` watches the keys again and repeats those reads. If one has another
result, the pipeline fails with `WatchError`, as it would have done without the crash.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from runback.capture.guard.step_context import note_or_refuse
from runback.capture.services import redis_commands as commands
from runback.capture.services.calls import ServiceCall, finish, resolved, task_for_service
from runback.core.codec import encode
from runback.core.replay.faults.kinds import Failure
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import TaskContext

Send = Callable[..., Any]


class _Read(NamedTuple):
    repeat: Send
    result: bytes


class _Watch:
    """A pipeline's replayed WATCH commands, and the reads that no real WATCH has protected."""

    def __init__(self, run: RunContext) -> None:
        self.run = run
        self.first_step = run.mode.met
        self.commands: list[Send] = []
        self.reads: list[_Read] = []
        self.is_broken = False
        """Whether the keys may have changed since the agent read them."""


class _Pool:
    """What the steps have done to the connections of one pool."""

    def __init__(self) -> None:
        self.settings: list[Send] = []
        """Replayed commands such as SELECT, which no real connection has seen."""
        self.database: Any = None
        self.is_in_raw_transaction = False


_watches: RunLocal[set[_Watch]] = RunLocal()


def hook(client: Any, io: Concurrency = SYNC) -> None:
    patch(client.Redis, "execute_command", partial(_command, io, False))
    patch(client.Pipeline, "immediate_execute_command", partial(_command, io, True))
    patch(client.Pipeline, "execute", partial(_pipeline, io))
    patch(client.Pipeline, "reset", partial(_reset, io))


def hook_async(client: Any) -> None:
    hook(client, ASYNC)


def _pool_of(client: Any) -> _Pool | None:
    """Returns None for a client that does not use redis-py's connections, such as a fake."""
    pool = getattr(client, "connection_pool", None)
    connection_class = getattr(pool, "connection_class", None)
    if not getattr(connection_class, "__module__", "").startswith("redis."):
        return None
    state: _Pool | None = vars(pool).get("_runback_pool")
    return state or vars(pool).setdefault("_runback_pool", _Pool())


def _address(client: Any, pool: _Pool) -> dict[str, Any]:
    options = client.connection_pool.connection_kwargs
    place = options.get("path") or getattr(client.connection_pool, "service_name", None)
    place = place or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
    database = options.get("db", 0) if pool.database is None else pool.database
    address: dict[str, Any] = {"server": f"{place}/{database}"}
    if options.get("decode_responses"):
        address["decode_responses"] = True
    return address


class _RedisCall(ServiceCall):
    def __init__(
        self, name: str, given: dict[str, Any], io: Concurrency, send: Send, *, effect: bool
    ) -> None:
        super().__init__(f"redis.{name}", given, io, effect=effect)
        self._send = send

    def error_for(self, failure: Failure) -> Any:
        errors = sys.modules["redis.exceptions"]
        error_class = errors.TimeoutError if failure == "timeout" else errors.ConnectionError
        return error_class(str(super().error_for(failure)))

    async def perform(self) -> Any:
        return await self._send()


async def _send(client: Any, real: Send, *, is_execute: bool = False) -> Any:
    """Makes the real call, once the connection has caught up with the replayed steps."""
    pool = _pool_of(client)
    while pool and pool.settings:
        settings, pool.settings = pool.settings, []
        try:
            for setting in settings:
                await resolved(setting())
        except BaseException:
            pool.settings = settings
            raise
    watch: _Watch | None = vars(client).get("_runback_watch")
    if watch and watch.commands:
        await _watch_again(client, watch)
    if watch and watch.is_broken and is_execute:
        await resolved(client.reset())
        raise sys.modules["redis.exceptions"].WatchError("Watched variable changed.")
    return await resolved(real())


async def _watch_again(pipeline: Any, watch: _Watch) -> None:
    watches, watch.commands = watch.commands, []
    reads = list(watch.reads)
    watch.is_broken, was_broken = True, watch.is_broken
    for command in watches:
        await resolved(command())
    for read in reads:
        if encode(await resolved(read.repeat())).data != read.result:
            return
    # Without any read, nothing shows that the keys are as they were. A tool's reads are not known.
    assert watch.run.replayer
    since = range(watch.first_step, watch.run.mode.met + 1)
    records = watch.run.replayer.recording.records
    has_tool = any(step.kind == "tool" and step.number in since for step in records)
    watch.is_broken = was_broken or has_tool or not reads


def _command(
    io: Concurrency, is_piped: bool, original: Send, client: Any, /, *args: Any, **options: Any
) -> Any:
    real = partial(original, client, *args, **options)
    pool = _pool_of(client)
    if pool is None or not args:
        return real()
    task = task_for_service()
    if task is None:
        return finish(_send(client, real), io)
    return finish(_command_step(task, io, client, pool, args, real, is_piped), io)


async def _command_step(
    task: TaskContext,
    io: Concurrency,
    client: Any,
    pool: _Pool,
    args: tuple[Any, ...],
    real: Send,
    is_piped: bool,
) -> Any:
    words = commands.words_of(args)
    name = commands.name_of(words)
    # Outside a pipeline, nothing ties the commands of a transaction to one connection.
    opens = name == "MULTI" or (name in commands.OPENS_A_TRANSACTION and not is_piped)
    if opens or pool.is_in_raw_transaction or name in commands.UNSUPPORTED:
        is_open = opens or pool.is_in_raw_transaction
        result = await _unsupported(task, client, pool, name, real)
        pool.is_in_raw_transaction = is_open and name not in commands.ENDS_A_TRANSACTION
        return result

    given = {**_address(client, pool), "command": commands.without_passwords(words)}
    effect = name not in commands.READS and name not in commands.SETTINGS
    call = _RedisCall(name, given, io, partial(_send, client, real), effect=effect)
    result = await call.run(task)
    if name == "SELECT":
        pool.database = words[1]
    if name not in ("WATCH", "UNWATCH", *commands.SETTINGS) and _watches.get(task.run):
        read = None if effect else _Read(real, encode(result).data)
        _note_while_watching(task.run, read, was_performed=call.was_performed)
    if call.was_performed:
        return result

    if name in commands.SETTINGS:
        pool.settings.append(real)
    elif name == "WATCH":
        watch = vars(client).setdefault("_runback_watch", _Watch(task.run))
        watch.commands.append(real)
        _watches.setdefault(task.run, set()).add(watch)
        client.watching = True
    elif name == "UNWATCH" and is_piped:
        _forget_watch(task.run, client)
        client.watching = False
        if client.connection:
            with unrecorded():
                await resolved(real())
    return result


def _note_while_watching(run: RunContext, read: _Read | None, *, was_performed: bool) -> None:
    """Notes a step of any client. None stands for a step that cannot be checked."""
    for watch in list(_watches.get(run) or ()):
        if was_performed and not watch.commands:
            # The server itself is watching by now.
            continue
        if read and watch.commands:
            watch.reads.append(read)
        else:
            watch.is_broken = True


def _forget_watch(run: RunContext | None, pipeline: Any) -> None:
    watch = vars(pipeline).pop("_runback_watch", None)
    if run and watch:
        _watches.setdefault(run, set()).discard(watch)


async def _unsupported(task: TaskContext, client: Any, pool: _Pool, name: str, real: Send) -> Any:
    if not pool.is_in_raw_transaction:
        server = _address(client, pool)["server"]
        note_or_refuse(task, "network", f"a connection to Redis at {server} for {name}")
    elif not task.run.mode.allows_effects:
        note_or_refuse(task, "network", "a connection to Redis")
    with unrecorded():
        return await _send(client, real, is_execute=name == "pipeline")


def _pipeline(io: Concurrency, execute: Send, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    real = partial(execute, pipeline, *args, **kwargs)
    pool = _pool_of(pipeline)
    if pool is None or not (pipeline.command_stack or pipeline.watching):
        return real()
    task = task_for_service()
    if task is None:
        return finish(_send(pipeline, real, is_execute=True), io)
    raises = args[0] if args else kwargs.get("raise_on_error", True)
    return finish(_pipeline_step(task, io, pipeline, pool, real, raises), io)


async def _pipeline_step(
    task: TaskContext, io: Concurrency, pipeline: Any, pool: _Pool, real: Send, raises: bool
) -> Any:
    stack = [commands.words_of(args) for args, _ in pipeline.command_stack]
    names = set(map(commands.name_of, stack))
    if pool.is_in_raw_transaction or names & {"MULTI", *commands.SETTINGS, *commands.UNSUPPORTED}:
        return await _unsupported(task, pipeline, pool, "pipeline", real)

    # The async pipeline keeps this flag under another name.
    is_atomic = pipeline.is_transaction if io.is_async else pipeline.transaction
    name = "transaction" if is_atomic or pipeline.explicit_transaction else "pipeline"
    given = {**_address(pipeline, pool), "commands": list(map(commands.without_passwords, stack))}
    if not raises:
        given["raise_on_error"] = False
    send = partial(_send, pipeline, real, is_execute=True)
    call = _RedisCall(name, given, io, send, effect=not names <= commands.READS)
    call.default_result = [None for _ in stack]
    try:
        return await call.run(task)
    finally:
        _forget_watch(task.run, pipeline)
        if not call.was_performed:
            await resolved(pipeline.reset())
        _note_while_watching(task.run, None, was_performed=call.was_performed)


def _reset(io: Concurrency, reset: Callable[[Any], Any], pipeline: Any) -> Any:
    """A reset may send UNWATCH, which changes nothing and gives the agent nothing."""

    async def without_a_step() -> None:
        with unrecorded():
            await resolved(reset(pipeline))

    task = task_for_service()
    _forget_watch(task.run if task else None, pipeline)
    return finish(without_a_step(), io) if task else reset(pipeline)
