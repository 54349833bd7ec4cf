"""Writes the first entry of a run's journal: how the run was started, and under what settings."""

from __future__ import annotations

import os
from collections.abc import Sequence

import msgspec
from msgspec.structs import asdict, replace

from runback.core.codec import Encoded, encode, parse
from runback.core.log.capture_levels import at_level
from runback.core.log.entries import ForkPoint, RunStarted
from runback.core.log.recording import Launch, Recording
from runback.core.redaction import Redactor
from runback.core.settings import DEFAULTS, Settings
from runback.core.values.hashing import Value
from runback.runtime.base import environment
from runback.runtime.base.clock import now
from runback.runtime.base.specs import (
    ForkSpec,
    RecordSpec,
)
from runback.store.database import Statement
from runback.store.leases import Lease
from runback.store.writer import Writer


def create_journal(
    spec: RecordSpec | ForkSpec,
    lease: Lease,
    launch: Launch,
    settings: Settings,
    redactor: Redactor,
    given: Encoded | None,
    parent: Recording | None,
    also: Sequence[Statement] = (),
) -> tuple[RunStarted, Writer]:
    """Writes a run's first entry, in one transaction with the statements in `also`."""
    arguments = redactor.redact_value(given, "input") if given else None
    stored_launch = _stored_launch(launch, redactor)
    policy = stored_settings(settings)
    directory = os.getcwd()
    if isinstance(spec, ForkSpec) and spec.path_mapping:
        directory = spec.path_mapping.directory
    conditions = stored_conditions(directory)
    opening = RunStarted(
        run=spec.run,
        name="",
        started=now(),
        launch=stored_launch.ref,
        conditions=conditions.ref,
        tags=redactor.redact_labels(spec.tags),
        policy=policy.ref if policy else None,
    )
    if isinstance(spec, RecordSpec):
        opening = replace(
            opening,
            name=redactor.redact_text(spec.name),
            input=at_level(arguments.ref, settings.capture_level("agent")) if arguments else None,
            identity=spec.identity or settings.authority.identity,
        )
    else:
        assert parent
        opening = replace(
            opening,
            name=parent.opening.name,
            input=parent.opening.input,
            identity=parent.opening.identity,
            tags=parent.opening.tags | opening.tags,
            branch=ForkPoint(parent.id, spec.change.at, parent.length, parent.link),
        )
        if spec.park_before:
            from runback.sdk.held_journal import HeldWriter

            return opening, HeldWriter(lease.store, opening, stored_launch, (conditions, policy))
    values = stored_launch, conditions, arguments, policy
    writer = Writer.create(
        lease.store, opening, values, claim=lease.claim, parent=parent, also=also
    )
    return opening, writer


def stored_conditions(directory: str) -> Value:
    return Value.of(encode(environment.conditions(directory)), is_common=True)


def stored_settings(settings: Settings) -> Value | None:
    if settings.storable == DEFAULTS:
        return None
    return Value.of(encode(parse(msgspec.json.encode(settings.storable))))


def _stored_launch(launch: Launch, redactor: Redactor) -> Value:
    redacted = replace(
        launch,
        command=tuple(map(redactor.redact_text, launch.command)),
        base_urls={name: redactor.redact_text(url) for name, url in launch.base_urls.items()},
        change=launch.change and redactor.redact_data(launch.change.encode()).decode(),
        redacted=tuple(sorted({*launch.redacted, *redactor.variables})),
    )
    return Value.of(encode(asdict(redacted)))
