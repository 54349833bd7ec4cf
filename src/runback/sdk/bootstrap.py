"""Opens the session that a job asks for."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from runback.capture.functions import instrument
from runback.core.codec import Encoded, encode, parse, serialise
from runback.core.errors import Error, Stop
from runback.core.log.capture_levels import at_level
from runback.core.log.entries import ForkPoint, RunResumed, RunStarted
from runback.core.log.recording import Launch, Recording
from runback.core.log.rollbacks import RollbackRequest
from runback.core.policy.rules import Policy
from runback.core.redaction import Redactor, has_placeholder
from runback.core.replay.checkpoint_skip import jump_to
from runback.core.replay.modes.base import Mode, ReplayMode
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.imported_fork import ImportedForkMode
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.settings import DEFAULTS, Settings
from runback.core.values.hashing import Value
from runback.runtime.base import environment, patching
from runback.runtime.base.clock import now
from runback.runtime.base.configuration import find_settings, project_settings, settings_file
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import Job
from runback.runtime.extensions.approvals import argument_copies, child_processes, unused_rules
from runback.runtime.extensions.groups import membership
from runback.runtime.extensions.rollback.gate import RollbackGate
from runback.runtime.extensions.rollback.protocol import to_reach
from runback.runtime.extensions.sandbox import ForkSandbox
from runback.runtime.pipeline.functions import marked
from runback.runtime.state.run import Session
from runback.runtime.state.task import with_a_policy
from runback.store import Store, open_store
from runback.store.database import Statement
from runback.store.leases import Lease, new_token
from runback.store.reader import load
from runback.store.writer import Writer


def start_recording(job: Job, launch: Launch, arguments: Encoded | None = None) -> Session:
    if launch.function and not job.each:
        job = replace(job, policy=job.policy or project_settings(launch.file))
    settings = child_processes.with_inherited_policy(find_settings(launch.directory, job.policy))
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
    session = Session(opening, Mode(job.run), settings, writer, lease, redactor=redactor)
    session.is_a_servers, session.is_member = job.each is not None, is_member
    _govern(session, settings_file(launch.directory, job.policy))
    instrument.watch_tools(settings, launch.file)
    if job.workspace:
        _opening_files(session, lambda: follow_workspace(session, str(job.workspace)))
    _opening_files(session, lambda: _announce(session))
    return session


def _announce(session: Session) -> None:
    for hook in patching.on_start:
        hook(session)


def _govern(session: Session, file: str | None) -> None:
    argument_copies.install()
    unused_rules.install()
    session.policy_file = file
    session.mode.policy = Policy(session.settings, file and os.path.basename(file), marked)
    if session.mode.policy.version is not None:
        with_a_policy.add(session)


def check_workspace(root: str, store: str) -> None:
    from runback.store.objects import Objects
    from runback.workspace import Workspace

    Workspace(root, Objects(open_store(store)))


def bring_workspace(store: Store, recording: Recording) -> None:
    if recording.workspace:
        from runback.runtime.extensions.workspace.restoring import lay_out

        lay_out(store, recording)


def follow_workspace(session: Session, root: str) -> None:
    from runback.runtime.extensions.workspace.tracking import Files

    with session.lock:
        session.files = Files.start(session, session.store, root)
        session.commit()


def start_again(
    job: Job,
    recording: Recording | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    lease: Lease | None = None,
) -> Session:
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
    if job.change:
        settings = settings.with_reads(job.change.reads)
        session = _fork(job, recording, settings, functions or {})
    elif job.lives is not None:
        instrument.require_guarded(settings, launch.file)
        session = _resume(job, recording, settings, lease or _lease(job))
    elif job.wish:
        session = _reach(recording, settings, job.wish, _lease(job))
    else:
        mode = (
            LiveReplayMode(recording, settings) if job.is_live else ReplayMode(recording, settings)
        )
        session = Session(recording.opening, mode, settings)
    assert isinstance(session.mode, ReplayMode)
    session.directory, session.path_mapping = directory, job.path_mapping or job.worker_paths
    session.pace = job.pace
    _govern(session, settings_file(directory, launch.policy))
    if job.from_checkpoint:
        position = job.change.at if job.change else None
        session.mode.prepare(jump_to(session.mode.recording, position))
    for gap in recording.gaps:
        if gap.kind == "hook":
            session.go_blind(gap.reason)
    if not job.command and has_placeholder(
        os.fsencode(session.redactor.restore_text(" ".join(launch.command)))
    ):
        session.mode.diagnostics.placeholders.append(0)
    session.awaited = launch.function
    instrument.watch_tools(settings, launch.file)
    # These have to see the files as they are, before a workspace is taken back to its start.
    for hook in patching.on_rerun:
        hook(session, job)
    _announce(session)
    if recording.workspace:
        _opening_files(session, lambda: _follow_again(job, session))
    return session


def _follow_again(job: Job, session: Session) -> None:
    from runback.runtime.extensions.workspace.tracking import ResumedFiles, ScratchFiles

    store, mode = open_store(job.store), session.mode
    assert isinstance(mode, ReplayMode)
    if job.path_mapping:
        session.files = ScratchFiles(session, store, mode, job.path_mapping)
    elif session.is_written:
        session.files = ResumedFiles(session, store, mode)


def _opening_files(session: Session, follow: Callable[[], None]) -> None:
    try:
        follow()
    except Stop:
        raise Error(*session.mode.diagnostics.failure or ("The run was stopped.",)) from None


def _resume(job: Job, recording: Recording, settings: Settings, lease: Lease) -> Session:
    writer = Writer.reopen(lease.store, recording)
    is_member = membership.rejoin(lease.store, recording.id)
    mode = ResumeMode(recording, settings, has_consent=job.has_consent)
    session = Session(recording.opening, mode, settings, writer, lease, recording)
    session.is_member = is_member
    setting, policy = _conditions(os.getcwd()), _policy(settings)
    life = RunResumed(
        session.tick(), setting.ref, policy.ref if policy else None, *mode.resume_plan[:2]
    )
    session.scribe.write(life, (setting, policy))
    return session


def _reach(
    recording: Recording, settings: Settings, wish: RollbackRequest, lease: Lease
) -> Session:
    mode = RollbackMode(recording, settings, to_reach(recording, wish, settings))
    writer = None if wish.dry_run else Writer.reopen(lease.store, recording)
    session = Session(recording.opening, mode, settings, writer, None, recording)
    session.arrival = RollbackGate(session, mode, wish, lease)
    return session


def _fork(
    job: Job, parent: Recording, settings: Settings, functions: Mapping[str, Callable[..., Any]]
) -> Session:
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
    session = Session(opening, mode, settings, writer, lease, redactor=redactor)
    if not launch.imported:
        mode.sandbox = ForkSandbox(session)
    for tool, reference in job.change.tools.items():
        session.replacements[tool] = functions.get(tool, (reference, job.directory))
    return session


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
