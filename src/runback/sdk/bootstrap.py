"""Puts a run together: its mode, its journal, and its gates and observers.

Gates and observers are called in the order in which they are added here, so that order matters.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from runback.capture import installation, outside
from runback.capture.functions import instrument
from runback.core.codec import Encoded, serialise
from runback.core.errors import Error, Stop
from runback.core.log.entries import RunResumed
from runback.core.log.recording import Launch, Recording
from runback.core.policy.rules import Policy
from runback.core.redaction import has_placeholder
from runback.core.replay.checkpoint_skip import plan_skip
from runback.core.replay.modes.drift_fork import DriftForkMode
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.imported_fork import ImportedForkMode
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.core.replay.modes.record import RecordMode
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.settings import Settings
from runback.runtime.base import environment, log, patching
from runback.runtime.base.configuration import find_settings, project_settings, settings_file
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import (
    ForkSpec,
    RecordSpec,
    ReplaySpec,
    RerunSpec,
    ResumeSpec,
    RollbackSpec,
)
from runback.runtime.extensions import printed_lines
from runback.runtime.extensions.approvals.unused_rules import UnusedRulesObserver
from runback.runtime.extensions.groups import membership
from runback.runtime.extensions.live_reads import LiveCompareGate, SecretRefreshGate
from runback.runtime.extensions.rollback.protocol import effects_to_reach
from runback.runtime.extensions.sandbox import ForkSandbox
from runback.runtime.extensions.standard import add_standard_extensions
from runback.runtime.extensions.workspace.observer import observe_workspace
from runback.runtime.pipeline.definitions import decorated_names
from runback.runtime.pipeline.wrappers import is_marked
from runback.runtime.state.process_runs import note_unrecordable
from runback.runtime.state.recorder import Destination
from runback.runtime.state.run import RunContext
from runback.sdk import child_policy, decorators
from runback.sdk.first_entry import create_journal, stored_conditions, stored_settings
from runback.sdk.workspaces import check_workspace, follow_workspace
from runback.store import open_store
from runback.store.leases import Lease, new_token
from runback.store.reader import load
from runback.store.writer import Writer


def install_hooks() -> None:
    """Makes this process ready for runs. Outside a run the hooks do nothing."""
    with patching.lock:
        child_policy.install()
        installation.install()


def start_recording(
    spec: RecordSpec, launch: Launch, arguments: Encoded | None = None
) -> RunContext:
    """Creates a run in the store.

    Args:
        spec: What to record.
        launch: How the agent was started.
        arguments: The arguments of an `@agent`. A command has none.

    Returns:
        The run, ready for its first step.

    Raises:
        Error: If the id is taken, or the settings, the workspace or the store cannot be used.
    """
    if launch.function and not spec.each:
        spec = replace(spec, policy=spec.policy or project_settings(launch.file))
    settings = child_policy.with_inherited_policy(find_settings(launch.directory, spec.policy))
    instrument.require_guarded(settings, launch.file)
    launch = replace(launch, policy=spec.policy, each=spec.each)
    if spec.workspace:
        check_workspace(spec.workspace, spec.store)
    lease = _lease(spec, spec.run)
    redactor = redactor_for(settings)
    create = partial(create_journal, spec, lease, launch, settings, redactor, arguments, None)
    group = redactor.redact_labels({"": spec.group})[""]
    if not group:
        # A run that may link to others starts a group of its own.
        group = spec.run if settings.has_link_rules else None
    (opening, writer), is_member = membership.join(lease.store, spec.run, group, create)
    install_hooks()
    child_policy.adopt_from_environment()
    destination = Destination(writer, lease)
    run = RunContext(opening, RecordMode(spec.run), settings, destination, redactor=redactor)
    # A server's terminal is not the place to ask about one of its requests.
    add_standard_extensions(run, may_prompt=spec.each is None)
    if is_member:
        membership.make_member(run)
    _apply_policy(run, settings_file(launch.directory, spec.policy))
    instrument.watch_tools(settings, launch.file)
    with _stop_as_error(run):
        if spec.workspace:
            follow_workspace(run, spec.workspace)
        _add_observers(run)
    return run


def start_again(
    spec: RerunSpec,
    recording: Recording | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    lease: Lease | None = None,
) -> RunContext:
    """Starts a replay, a fork, a resume, or the replay that leads to a rollback.

    Args:
        spec: Which of those to start.
        recording: The recorded run, if the caller has loaded it.
        functions: For a fork, the replacement tools that the user gave as objects.
        lease: For a resume, the run's lease, if this process holds it.

    Returns:
        The run, ready for its first step.

    Raises:
        Error: If the recording has no content, or the settings or the store cannot be used.
    """
    recording = recording or load(open_store(spec.store), spec.source)
    recording.require_content()
    recording = replace(recording, worker_paths=spec.worker_paths)
    launch = recording.launch
    directory = launch.directory
    if spec.command or launch.imported or launch.is_foreign:
        directory = os.path.abspath(spec.directory)
    settings = find_settings(directory, launch.policy, recording.settings)
    if isinstance(spec, ForkSpec) and spec.change.policy:
        settings = settings.with_policy_of(find_settings(directory, spec.change.policy))
    install_hooks()
    match spec:
        case ReplaySpec():
            run = _start_replay(spec, recording, settings)
        case ForkSpec():
            run = _start_fork(spec, recording, settings, functions or {})
        case ResumeSpec():
            run = _start_resume(spec, recording, settings, lease)
        case RollbackSpec():
            run = _start_rollback(spec, recording, settings)
    run.directory = directory
    run.values.path_mapping = spec.path_mapping or spec.worker_paths
    _apply_policy(run, settings_file(directory, launch.policy))
    _skip_to_checkpoint_if_asked(spec, run)
    for gap in recording.gaps:
        if gap.kind == "hook":
            note_unrecordable(run, gap.reason)
    if not spec.command:
        command = run.values.redactor.restore_text(" ".join(launch.command))
        if has_placeholder(os.fsencode(command)):
            run.mode.diagnostics.placeholders.append(0)
    run.control.awaited_agent = launch.function
    instrument.watch_tools(run.settings, launch.file)
    # These have to see the files as they are, before a workspace is restored to its start.
    installation.contain_rerun(run, spec)
    with _stop_as_error(run):
        _add_observers(run)
        if recording.workspace:
            _follow_recorded_workspace(spec, run)
    if spec.watched is not None:
        from runback.runtime.extensions.reached_code import ReachedCodeObserver

        run.extensions.add_observer(ReachedCodeObserver(run, spec))
    return run


def _start_replay(spec: ReplaySpec, recording: Recording, settings: Settings) -> RunContext:
    mode_class = LiveReplayMode if spec.compare_live else ReplayMode
    mode = mode_class(recording, settings)
    run = RunContext(recording.opening, mode, settings)
    add_standard_extensions(run)
    if isinstance(mode, LiveReplayMode):
        run.extensions.add_gate(LiveCompareGate(run, mode))
    if spec.break_at is not None:
        from runback.runtime.extensions.debugger import BreakpointObserver

        run.extensions.add_observer(BreakpointObserver(run, mode, spec.break_at))
    return run


def _start_fork(
    spec: ForkSpec,
    parent: Recording,
    settings: Settings,
    functions: Mapping[str, Callable[..., Any]],
) -> RunContext:
    settings = settings.with_reads(spec.change.reads)
    lease = _lease(spec, spec.run)
    launch = replace(parent.launch, change=serialise(spec.change.parts()).decode())
    is_conversation = bool(launch.imported and spec.command)
    if is_conversation:
        # The fork has code, so it is a recording like any other.
        launch = replace(environment.describe_launch(spec.command), change=launch.change)
    if spec.command:
        command = environment.describe_launch(spec.command).command
        launch = replace(launch, command=command, directory=os.path.abspath(spec.directory))
    if spec.worker_paths:
        # The worker's copy is gone by the time that anybody runs this fork again.
        launch = launch.moved(spec.worker_paths.back)
    redactor = redactor_for(settings)
    opening, writer = create_journal(spec, lease, launch, settings, redactor, None, parent)
    mode: ForkMode
    if is_conversation:
        from runback.core.replay.modes.conversation_fork import ConversationForkMode
        from runback.providers.supplied import conversation_of

        mode = ConversationForkMode(
            spec.run,
            replace(parent, own_launch=launch),
            settings,
            spec.change,
            conversation_of(parent),
            has_first_turn=spec.has_first_turn,
        )
    elif spec.change.fault:
        from runback.core.replay.modes.faulted_fork import FaultedForkMode

        mode = FaultedForkMode(spec.run, parent, settings, spec.change)
    else:
        mode_class = ImportedForkMode if launch.imported else ForkMode
        if spec.change.follows_drift and mode_class is ForkMode:
            mode_class = DriftForkMode
        mode = mode_class(spec.run, parent, settings, spec.change)
    run = RunContext(opening, mode, settings, Destination(writer, lease), redactor=redactor)
    add_standard_extensions(run)
    if not launch.imported:
        mode.sandbox = ForkSandbox(run)
    if spec.change.fault:
        from runback.runtime.extensions.faults import FaultObserver

        run.extensions.add_observer(FaultObserver(run))
    add_replacements(run, spec, functions)
    run.recent.model_interval = spec.model_interval
    return run


def add_replacements(
    run: RunContext, spec: ForkSpec, functions: Mapping[str, Callable[..., Any]]
) -> None:
    """Gives a fork the tools that its change replaces.

    Args:
        run: The fork.
        spec: What it changes.
        functions: The replacements that the user gave as objects.
    """
    for tool, reference in spec.change.tools.items():
        run.substitutes.replacements[tool] = functions.get(tool, (reference, spec.directory))


def _start_resume(
    spec: ResumeSpec, recording: Recording, settings: Settings, lease: Lease | None
) -> RunContext:
    from runback.runtime.extensions.approvals.deciders import authenticated
    from runback.runtime.extensions.resume.gates import HistoryGate, OperatorGate, SettleGate

    instrument.require_guarded(settings, recording.launch.file)
    lease = lease or _lease(spec, spec.source)
    writer = Writer.reopen(lease.store, recording)
    is_member = membership.rejoin(lease.store, recording.id)
    mode = ResumeMode(recording, settings, has_consent=spec.has_consent)
    destination = Destination(writer, lease, is_tentative=True)
    run = RunContext(recording.opening, mode, settings, destination, past=recording)
    add_standard_extensions(run, past=recording)
    run.extensions.add_gate(HistoryGate(run, mode))
    run.extensions.add_gate(SettleGate(run, mode))
    run.extensions.add_gate(OperatorGate(run))
    run.extensions.add_gate(SecretRefreshGate(run, mode))
    if is_member:
        membership.make_member(run)
    conditions = stored_conditions(os.getcwd())
    policy = stored_settings(settings)
    resumed = RunResumed(
        run.control.tick(),
        conditions.ref,
        policy.ref if policy else None,
        *mode.resume_plan[:2],
        authenticated=spec.authenticated or authenticated(lease.store),
    )
    run.recorder.write(resumed, (conditions, policy))
    return run


def _start_rollback(spec: RollbackSpec, recording: Recording, settings: Settings) -> RunContext:
    from runback.runtime.extensions.rollback.gate import RollbackGate

    lease = _lease(spec, spec.source)
    mode = RollbackMode(recording, settings, effects_to_reach(recording, spec.request, settings))
    writer = None if spec.request.dry_run else Writer.reopen(lease.store, recording)
    destination = Destination(writer, is_tentative=True)
    run = RunContext(recording.opening, mode, settings, destination, past=recording)
    add_standard_extensions(run, past=recording)
    gate = RollbackGate(run, mode, spec.request, lease)
    run.extensions.add_gate(gate)
    run.extensions.add_observer(gate)
    return run


def _skip_to_checkpoint_if_asked(spec: RerunSpec, run: RunContext) -> None:
    assert isinstance(run.mode, ReplayMode)
    if isinstance(spec, ForkSpec | ResumeSpec) and spec.from_checkpoint:
        position = spec.change.at if isinstance(spec, ForkSpec) else None
        run.mode.prepare(plan_skip(run.mode.recording, position))


def _add_observers(run: RunContext) -> None:
    run.extensions.at_agent_end(partial(printed_lines.finish, run))
    installation.observe_run(run)
    if run.mode.policy.version is not None:
        run.extensions.add_observer(UnusedRulesObserver(run, instrument.found))
    log.debug("run %r starts in %s", run.id, type(run.mode).__name__)


def _apply_policy(run: RunContext, file: str | None) -> None:
    run.mode.policy = Policy(run.settings, file, decorated_names)
    run.substitutes.fallback_for = partial(_fallback_for, run)


def _fallback_for(run: RunContext, tool: str) -> Callable[..., Any]:
    """Returns a tool's fallback as a step of its own, so that a fork does not perform it."""
    function = run.load_function(str(run.settings.tool(tool).fallback))
    if is_marked(function):
        return function
    if run.settings.is_effect(getattr(function, "__name__", ""), True):
        return decorators.effect(function)
    return decorators.step(function)


def _follow_recorded_workspace(spec: RerunSpec, run: RunContext) -> None:
    from runback.runtime.extensions.workspace.resumed import ResumeTracker
    from runback.runtime.extensions.workspace.scratch import ScratchTracker

    assert isinstance(run.mode, ReplayMode)
    store = open_store(spec.store)
    if spec.path_mapping:
        observe_workspace(run, ScratchTracker(run, store, run.mode, spec.path_mapping))
    elif run.recorder.is_writing:
        tracker = ResumeTracker(run, store, run.mode)
        observe_workspace(run, tracker)
        outside.show_recorded_workspace(run, tracker)


@contextmanager
def _stop_as_error(run: RunContext) -> Iterator[None]:
    """Turns a `Stop` into an ordinary error, because there is no agent to unwind yet."""
    try:
        yield
    except Stop:
        message, hint = run.mode.diagnostics.failure or ("The run was stopped.", "")
        raise Error(message, hint) from None


def _lease(spec: RecordSpec | ForkSpec | ResumeSpec | RollbackSpec, run: str) -> Lease:
    store = open_store(spec.store)
    if spec.owner:
        return Lease(store, run, spec.token, spec.owner)
    return Lease(store, run, new_token(spec.token)).keep()
