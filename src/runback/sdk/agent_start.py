"""Decides what the outermost call of an `@agent` becomes.

With a new id the call starts a run. With the id of a finished run it returns that run's result, and
with the id of an unfinished run it resumes the run. Inside a replay or a fork, the call is the one
that the rerun has been waiting for, and it gets the recorded arguments.
"""

from __future__ import annotations

import inspect
import os
import sys
from contextlib import ExitStack
from typing import Any

from runback.core.codec import (
    Encoded,
    Undecodable,
    decode,
    encode_checked,
    join_path,
    parse,
    serialise,
)
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.diagnostics import Gap
from runback.core.log.recording import Recording
from runback.core.redaction import Redactor
from runback.core.replay import outcomes
from runback.core.stored_names import name_of
from runback.core.values.hashing import Value
from runback.runtime.base import environment, signals
from runback.runtime.base.concurrency import ASYNC
from runback.runtime.base.private_folder import with_private_folder
from runback.runtime.base.redacting import redactor_of
from runback.runtime.base.specs import RecordSpec, ResumeSpec
from runback.runtime.extensions.groups import membership, propagation
from runback.runtime.extensions.resume.lost_work import require_no_losses
from runback.runtime.extensions.resume.repeated_work import require_no_repeats
from runback.runtime.pipeline.definitions import Definition
from runback.runtime.pipeline.functions import unbind
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.sdk.agent_run import AgentRun, FinishedRun
from runback.sdk.bootstrap import install_hooks, start_again, start_recording
from runback.sdk.workspaces import bring_workspace
from runback.store import open_store
from runback.store.leases import Lease
from runback.store.reader import load


def begin(spec: RecordSpec, definition: Definition, call: Call) -> AgentRun:
    """Starts a run, or continues the run that has this id.

    Args:
        spec: The run's id, store and labels.
        definition: The agent.
        call: The call of the agent.

    Returns:
        The call, ready to be executed.

    Raises:
        Error: If the id belongs to another call, or the run cannot be started or resumed.
    """
    return _begin(spec, definition, call, encode_checked(call.input))


async def begin_async(spec: RecordSpec, definition: Definition, call: Call) -> AgentRun:
    """Does what `begin` does on another thread, so that the event loop keeps running.

    Args:
        spec: The run's id, store and labels.
        definition: The agent.
        call: The call of the agent.

    Returns:
        The call, ready to be executed.

    Raises:
        Error: If the id belongs to another call, or the run cannot be started or resumed.
    """
    # Only this thread can hook signals, and only its stack shows who is calling.
    install_hooks()
    context = propagation.context_for_thread()
    arguments = encode_checked(call.input)
    begun: list[AgentRun] = []

    def work() -> None:
        begun.append(context.run(_begin, spec, definition, call, arguments))

    try:
        await ASYNC.shielded(ASYNC.in_thread(work))
    except BaseException as cancellation:
        if begun:
            begun[0].interrupt(cancellation)
        raise
    begun[0].run.control.began = signals.baseline()
    return begun[0]


def _begin(spec: RecordSpec, definition: Definition, call: Call, arguments: Encoded) -> AgentRun:
    if open_store(spec.store).run(spec.run):
        return _continue(spec, definition, call, arguments)
    code = getattr(inspect.unwrap(definition.function), "__code__", None)
    file = getattr(code, "co_filename", None)
    if file:
        file = os.path.abspath(file)
    command = [sys.executable]
    main_module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    if main_module and definition.path.startswith("__main__:"):
        command += ["-m", main_module]
    launch = environment.describe_launch(command, definition.path, file)
    return AgentRun(start_recording(spec, launch, arguments), call)


def _continue(spec: RecordSpec, definition: Definition, call: Call, arguments: Encoded) -> AgentRun:
    store = open_store(spec.store)
    recording = load(store, spec.run)
    recording.require_content()
    if recording.opening.name != definition.name or not recording.launch.function:
        raise outcomes.id_taken(spec.run, f"of {recording.opening.name}")
    redactor = redactor_of(recording)
    _require_same_arguments(recording, redactor.redact_value(arguments, "input"), redactor)
    if outcomes.is_finished(recording) and membership.link_to_finished_run(store, spec.run):
        # A rollback that was decided before that link was added did not see the link.
        recording = load(store, spec.run)
    if outcomes.is_finished(recording):
        return FinishedRun(recording, call, redactor)
    lease = Lease.take(store, spec.run)
    private_folder = ExitStack()
    try:
        # The run may have finished before the lease was taken.
        recording = load(store, spec.run)
        if outcomes.is_finished(recording):
            lease.release()
            return FinishedRun(recording, call, redactor)
        outcomes.require_resumable(recording)
        outcomes.require_no_cleanup(recording)
        require_no_repeats(recording)
        require_no_losses(recording)
        bring_workspace(store, recording)
        resume_count = len(recording.timeline.resumes)
        resume = ResumeSpec(store=spec.store, source=spec.run, resume_count=resume_count)
        resume = private_folder.enter_context(with_private_folder(resume))
        run = start_again(resume, recording, lease=lease)
    except BaseException:
        private_folder.close()
        lease.release()
        raise
    run.control.awaited_agent = None
    # This teaches the redactor the secrets among the arguments, which the caller has given again.
    run.values.redactor.redact_value(arguments, "input")
    return AgentRun(run, call, clean_up=private_folder.close)


def _require_same_arguments(recording: Recording, arguments: Value, redactor: Redactor) -> None:
    stored = recording.opening.input
    if stored and stored.digest == arguments.ref.digest:
        return
    recorded = recording.tree(stored)
    given = parse(arguments.data)
    difference = first_difference(recorded, given)
    if difference and first_difference(redactor.revealed(recorded), redactor.revealed(given)):
        raise outcomes.id_taken(recording.id, f"with another {difference.path}")


def take_over(
    definition: Definition, run: RunContext, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AgentRun:
    """Gives the call that a rerun has been waiting for the recorded arguments.

    Args:
        definition: The agent.
        run: The rerun.
        args: The call's own positional arguments. They fill in for any that could not be stored.
        kwargs: The call's own keyword arguments, likewise.

    Returns:
        The call, ready to be executed.

    Raises:
        Stop: If an argument is neither recorded nor given.
    """
    assert run.replayer
    recording = run.replayer.recording
    given = definition.bind(args, kwargs) if args or kwargs else {}
    if definition.receiver and not args:
        error = Error(
            f"{definition.path} is a method, and its object is not recorded.",
            "Give the command that calls it with `command=`, or in Python, pass `agent=`.",
        )
        run.control.fail(error)
    if not recording.has(recording.opening.input):
        run.control.refuse(Gap(None, "input", "it was not captured"))
    arguments = {}
    for name, tree in recording.tree(recording.opening.input).items():
        data = run.values.restore_secrets(serialise(tree), 0, f"input.{name}")
        if run.values.path_mapping:
            data = run.values.path_mapping.to_copy(data)
        try:
            arguments[name] = decode(data)
        except Undecodable as problem:
            path = join_path(f"input.{name}", problem.path)
            run.mode.diagnostics.gaps.append(Gap(None, path, problem.reason))
            if name not in given:
                run.mode.halt(f"the argument {name} of {name_of(definition.function)} is lost")
                run.control.stop()
            arguments[name] = given[name]
    run.control.awaited_agent = None
    return AgentRun(run, unbind(definition, arguments, args), is_taken_over=True)
