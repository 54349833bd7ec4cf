"""Puts a run together: its mode, its journal, and its gates and observers, in a fixed order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from runback.capture import installation, outside
from runback.capture.functions import instrument
from runback.core.codec import Encoded, encode, parse, serialise
from runback.core.errors import Error, Stop
from runback.core.log.capture_levels import at_level
from runback.core.log.entries import ForkPoint, RunResumed, RunStarted
from runback.core.log.recording import Launch, Recording
from runback.core.log.rollbacks import RollbackRequest
from runback.core.policy.rules import Policy
from runback.core.redaction import Redactor, has_placeholder
from runback.core.replay.checkpoint_skip import plan_skip
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.imported_fork import ImportedForkMode
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.core.replay.modes.record import RecordMode
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.settings import DEFAULTS, Settings
from runback.core.values.hashing import Value
from runback.runtime.base import environment, log, patching
from runback.runtime.base.clock import now
from runback.runtime.base.configuration import find_settings, project_settings, settings_file
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import Job
from runback.runtime.extensions import printed_lines
from runback.runtime.extensions.approvals.unused_rules import UnusedRulesObserver
from runback.runtime.extensions.groups import membership
from runback.runtime.extensions.live_reads import LiveCompareGate, SecretRefreshGate
from runback.runtime.extensions.resume.gates import HistoryGate, OperatorGate, SettleGate
from runback.runtime.extensions.rollback.gate import RollbackGate
from runback.runtime.extensions.rollback.protocol import effects_to_reach
from runback.runtime.extensions.sandbox import ForkSandbox
from runback.runtime.extensions.standard import add_standard_extensions
from runback.runtime.extensions.workspace.observer import observe_workspace
from runback.runtime.pipeline.functions import decorated_names
from runback.runtime.pipeline.wrappers import is_marked
from runback.runtime.state.process_runs import note_unrecordable
from runback.runtime.state.recorder import Destination
from runback.runtime.state.run import RunContext
from runback.sdk import child_policy, decorators
from runback.store import Store, open_store
from runback.store.database import Statement
from runback.store.leases import Lease, new_token
from runback.store.reader import load
from runback.store.writer import Writer


def install_hooks() -> None:
    """Makes this process ready for runs. Outside a run the hooks do nothing."""
    with patching.lock:
        child_policy.install()
        installation.install()


def start_recording(job: Job, launch: Launch, arguments: Encoded | None = None) -> RunContext:
    if launch.function and not job.each:
        job = replace(job, policy=job.policy or project_settings(launch.file))
    settings = child_policy.with_inherited_policy(find_settings(launch.directory, job.policy))
    instrument.require_guarded(settings, launch.file)
    launch = replace(launch, policy=job.policy, each=job.each)
    if job.workspace:
        check_workspace(job.workspace, job.store)
    lease = _lease(job)
    redactor = redactor_for(settings)
    create = partial(_create, job, lease, launch, settings, redactor, arguments, None)
    group = redactor.redact_labels({"": job.group})[""] or (
        job.run if settings.has_link_rules else None
    )
    (opening, writer), is_member = membership.join(lease.store, job.run, group, create)
    install_hooks()
    child_policy.adopt_from_environment()
    run = RunContext(
        opening, RecordMode(job.run), settings, Destination(writer, lease), redactor=redactor
    )
    # A server's terminal is not the place to ask about one of its requests.
    add_standard_extensions(run, may_prompt=job.each is None)
    if is_member:
        membership.make_member(run)
    _apply_policy(run, settings_file(launch.directory, job.policy))
    instrument.watch_tools(settings, launch.file)
    with _stop_as_error(run):
        if job.workspace:
            follow_workspace(run, job.workspace)
        _add_observers(run)
    return run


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
    """A fallback is a step of its own, so that a fork does not perform what it does."""
    function = run.load_function(str(run.settings.tool(tool).fallback))
    if is_marked(function):
        return function
    if run.settings.is_effect(getattr(function, "__name__", ""), True):
        return decorators.effect(function)
    return decorators.step(function)


def check_workspace(root: str, store: str) -> None:
    from runback.store.objects import Objects
    from runback.workspace import Workspace

    Workspace(root, Objects(open_store(store)))


def bring_workspace(store: Store, recording: Recording) -> None:
    if recording.workspace:
        from runback.runtime.extensions.workspace.restoring import recreate_if_missing

        recreate_if_missing(store, recording)


def follow_workspace(run: RunContext, root: str) -> None:
    from runback.runtime.extensions.workspace.tracking import WorkspaceTracker

    with run.control.lock:
        observe_workspace(run, WorkspaceTracker.start(run, run.recorder.store, root))
        run.recorder.commit()


def start_again(
    job: Job,
    recording: Recording | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    lease: Lease | None = None,
) -> RunContext:
    """Opens a replay, a fork, a resumed run, or the replay that leads to a rollback."""
    assert job.source
    recording = recording or load(open_store(job.store), job.source)
    recording.require_content()
    recording = replace(recording, worker_paths=job.worker_paths)
    launch = recording.launch
    is_here = job.command or launch.imported or launch.is_foreign
    directory = os.path.abspath(job.directory) if is_here else launch.directory
    settings = find_settings(directory, launch.policy, recording.settings)
    if job.change and job.change.policy:
        settings = settings.with_policy_of(find_settings(directory, job.change.policy))
    install_hooks()
    if job.change:
        settings = settings.with_reads(job.change.reads)
        run = _fork(job, recording, settings, functions or {})
    elif job.lives is not None:
        instrument.require_guarded(settings, launch.file)
        run = _resume(job, recording, settings, lease or _lease(job))
    elif job.wish:
        run = _reach(recording, settings, job.wish, _lease(job))
    else:
        run = _replay(recording, settings, compare_live=job.is_live)
    assert isinstance(run.mode, ReplayMode)
    run.directory, run.values.path_mapping = directory, job.path_mapping or job.worker_paths
    run.recent.model_interval = job.pace
    _apply_policy(run, settings_file(directory, launch.policy))
    if job.from_checkpoint:
        position = job.change.at if job.change else None
        run.mode.prepare(plan_skip(run.mode.recording, position))
    for gap in recording.gaps:
        if gap.kind == "hook":
            note_unrecordable(run, gap.reason)
    if not job.command and has_placeholder(
        os.fsencode(run.values.redactor.restore_text(" ".join(launch.command)))
    ):
        run.mode.diagnostics.placeholders.append(0)
    run.control.awaited_agent = launch.function
    instrument.watch_tools(settings, launch.file)
    # These have to see the files as they are, before a workspace is taken back to its start.
    installation.contain_rerun(run, job)
    with _stop_as_error(run):
        _add_observers(run)
        if recording.workspace:
            _follow_recorded_workspace(job, run)
    return run


def _follow_recorded_workspace(job: Job, run: RunContext) -> None:
    from runback.runtime.extensions.workspace.resumed import ResumeTracker
    from runback.runtime.extensions.workspace.scratch import ScratchTracker

    store, mode = open_store(job.store), run.mode
    assert isinstance(mode, ReplayMode)
    if job.path_mapping:
        observe_workspace(run, ScratchTracker(run, store, mode, job.path_mapping))
    elif run.recorder.is_writing:
        files = ResumeTracker(run, store, mode)
        observe_workspace(run, files)
        outside.show_recorded_workspace(run, files)


@contextmanager
def _stop_as_error(run: RunContext) -> Iterator[None]:
    """There is no agent to unwind yet, so the caller gets an ordinary error."""
    try:
        yield
    except Stop:
        message, hint = run.mode.diagnostics.failure or ("The run was stopped.", "")
        raise Error(message, hint) from None


def _replay(recording: Recording, settings: Settings, *, compare_live: bool) -> RunContext:
    mode = (LiveReplayMode if compare_live else ReplayMode)(recording, settings)
    run = RunContext(recording.opening, mode, settings)
    add_standard_extensions(run)
    if isinstance(mode, LiveReplayMode):
        run.extensions.add_gate(LiveCompareGate(run, mode))
    return run


def _resume(job: Job, recording: Recording, settings: Settings, lease: Lease) -> RunContext:
    writer = Writer.reopen(lease.store, recording)
    is_member = membership.rejoin(lease.store, recording.id)
    mode = ResumeMode(recording, settings, has_consent=job.has_consent)
    destination = Destination(writer, lease, is_tentative=True)
    run = RunContext(recording.opening, mode, settings, destination, past=recording)
    add_standard_extensions(run, past=recording)
    run.extensions.add_gate(HistoryGate(run, mode))
    run.extensions.add_gate(SettleGate(run, mode))
    run.extensions.add_gate(OperatorGate(run))
    run.extensions.add_gate(SecretRefreshGate(run, mode))
    if is_member:
        membership.make_member(run)
    setting, policy = _conditions(os.getcwd()), _policy(settings)
    life = RunResumed(
        run.control.tick(), setting.ref, policy.ref if policy else None, *mode.resume_plan[:2]
    )
    run.recorder.write(life, (setting, policy))
    return run


def _reach(
    recording: Recording, settings: Settings, wish: RollbackRequest, lease: Lease
) -> RunContext:
    mode = RollbackMode(recording, settings, effects_to_reach(recording, wish, settings))
    writer = None if wish.dry_run else Writer.reopen(lease.store, recording)
    destination = Destination(writer, is_tentative=True)
    run = RunContext(recording.opening, mode, settings, destination, past=recording)
    add_standard_extensions(run, past=recording)
    gate = RollbackGate(run, mode, wish, lease)
    run.extensions.add_gate(gate)
    run.extensions.add_observer(gate)
    return run


def _fork(
    job: Job, parent: Recording, settings: Settings, functions: Mapping[str, Callable[..., Any]]
) -> RunContext:
    assert job.change
    launch, lease = parent.launch, _lease(job)
    if job.command:
        typed = environment.launch(job.command).command
        launch = replace(launch, command=typed, directory=os.path.abspath(job.directory))
    launch = replace(launch, change=serialise(job.change.parts()).decode())
    # The worker's copy is gone by the time that anybody runs this fork again.
    launch = launch.moved(job.worker_paths.back) if job.worker_paths else launch
    redactor = redactor_for(settings)
    opening, writer = _create(job, lease, launch, settings, redactor, None, parent)
    mode = (ImportedForkMode if launch.imported else ForkMode)(
        job.run, parent, settings, job.change
    )
    run = RunContext(opening, mode, settings, Destination(writer, lease), redactor=redactor)
    add_standard_extensions(run)
    if not launch.imported:
        mode.sandbox = ForkSandbox(run)
    for tool, reference in job.change.tools.items():
        run.substitutes.replacements[tool] = functions.get(tool, (reference, job.directory))
    return run


def _lease(job: Job) -> Lease:
    store, run = open_store(job.store), job.run or str(job.source)
    if job.owner:
        return Lease(store, run, job.token, job.owner)
    return Lease(store, run, new_token(job.token)).keep()


def _conditions(directory: str) -> Value:
    return Value.of(encode(environment.conditions(directory)), is_common=True)


def _policy(settings: Settings) -> Value | None:
    if settings.storable == DEFAULTS:
        return None
    return Value.of(encode(parse(msgspec.json.encode(settings.storable))))


def _without_secrets(launch: Launch, redactor: Redactor) -> Launch:
    return replace(
        launch,
        command=tuple(map(redactor.redact_text, launch.command)),
        base_urls={name: redactor.redact_text(url) for name, url in launch.base_urls.items()},
        change=launch.change and redactor.redact_data(launch.change.encode()).decode(),
        redacted=tuple(sorted({*launch.redacted, *redactor.variables})),
    )


def _create(
    job: Job,
    lease: Lease,
    launch: Launch,
    settings: Settings,
    redactor: Redactor,
    given: Encoded | None,
    parent: Recording | None,
    also: Sequence[Statement] = (),
) -> tuple[RunStarted, Writer]:
    arguments = redactor.redact_value(given, "input") if given else None
    how, policy = Value.of(encode(asdict(_without_secrets(launch, redactor)))), _policy(settings)
    setting = _conditions(job.path_mapping.directory if job.path_mapping else os.getcwd())
    opening = RunStarted(
        run=job.run,
        name=redactor.redact_text(job.name),
        started=now(),
        launch=how.ref,
        conditions=setting.ref,
        input=at_level(arguments.ref, settings.capture_level("agent")) if arguments else None,
        tags=redactor.redact_labels(job.tags),
        identity=job.identity or settings.authority.identity,
        policy=policy.ref if policy else None,
    )
    if parent and job.change:
        branch = ForkPoint(parent.id, job.change.at, parent.length, parent.link)
        inherited = ("name", "input", "identity")
        kept = {field: getattr(parent.opening, field) for field in inherited}
        opening = replace(opening, branch=branch, tags=parent.opening.tags | opening.tags, **kept)
    values = how, setting, arguments, policy
    store, claim = lease.store, lease.claim
    return opening, Writer.create(store, opening, values, claim=claim, parent=parent, also=also)
