"""Adds data that says for whom an effect is made, for a resume in another process.

In such a resume, returning the wrong recorded result would pay one party twice and another never.
The data is compared nowhere else: a replay or a fork may well use another server or key, and
objects in the recording process have changed since the step.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from runback.core.codec import encode
from runback.core.credentials import scrub_url
from runback.core.replay.matcher import AT_FIRST, OBJECT
from runback.core.replay.modes.resume import ResumeMode
from runback.runtime.base.interception import original_code
from runback.runtime.extensions.memory import identity, objects
from runback.runtime.extensions.memory.reach import Reach
from runback.runtime.extensions.memory.usage import usage_of
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

_AMBIGUOUS_NAMES = ("key", "session_id")
"""Names that may hold a credential or a plain id. Only a short value counts as an id."""
_SHORTEST_CREDENTIAL = 16

_runs_of_this_process: set[str] = set()
_initial_hashes: dict[int, dict[str, str]] = {}
"""By the `id` of a living object: the hashes that its fields had when an effect first used them."""


def note_end(run: RunContext) -> None:
    _runs_of_this_process.add(run.id)


def identify(run: RunContext, step: StepState, reach: Reach) -> None:
    """Adds hashes to the step's fact `object`, and to the data that matching compares."""
    compared: dict[str, str] = {}
    has_only_scalars = objects.SCALARS.issuperset(map(type, step.call.input.values()))
    if reach.owners or reach.function.__closure__ or not has_only_scalars:
        stored, compared = _hashes_of_recipient(run, step, reach)
        if stored:
            step.notes.facts[OBJECT] = step.notes.facts.get(OBJECT, {}) | stored
    if isinstance(run.mode, ResumeMode) and run.id not in _runs_of_this_process:
        step.notes.object_data = (step.notes.object_data or {}) | compared


def _hashes_of_recipient(
    run: RunContext, step: StepState, reach: Reach
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the hashes to store with the step, and the hashes to compare with the recording."""
    code = original_code(reach.function)
    names = set(usage_of(code).names)
    data = dict(_closure_strings(reach.function, code.co_freevars))
    for label, owner in reach.owners.items():
        data.update(_keys_and_addresses(label, owner, names))
    stored = identity.hashes_of(data, run) | _hashes_of_arguments(run, step, names)
    compared = dict(stored)
    for label, owner in reach.owners.items():
        initial = _initial_hashes_of(owner)
        if initial is None:
            continue
        new_fields = {
            path + AT_FIRST: value
            for path, value in identity.plain_data({label: owner}, names).items()
            if path + AT_FIRST not in initial and _is_text_or_queue(value)
        }
        # Only the first effect stores them, since a resume may start at a later checkpoint.
        new_hashes = identity.hashes_of(new_fields, run)
        initial.update(new_hashes)
        stored.update(new_hashes)
        compared.update((path, initial[path]) for path in initial if path.endswith(AT_FIRST))
    return stored, compared


def _closure_strings(function: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(names, function.__closure__ or (), strict=False):
        value = objects.read_attributes(cell).get(objects.CONTENTS)
        if type(value) is str and identity.identifies(name):
            yield name, value


def _hashes_of_arguments(run: RunContext, step: StepState, names: set[str]) -> dict[str, str]:
    """Hashes the user's objects that the step's input cannot hold.

    A replayed step does not repeat its edits to such an object, so each field counts with the
    value that it had at first.
    """
    hashes = {}
    for name, value in step.call.input.items():
        if not (objects.is_users_object(value) and encode(value).unserializable):
            continue
        initial = _initial_hashes_of(value)
        if initial is None:
            continue
        data = identity.plain_data({name: value}, names)
        lasting = {path: field for path, field in data.items() if identity.is_lasting(path, field)}
        for path, digest in identity.hashes_of(lasting, run).items():
            hashes[path] = initial.setdefault(path.removeprefix(name), digest)
    return hashes


def _keys_and_addresses(label: str, owner: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Yields the owner's short keys, and the base URL of each HTTP client that it holds."""
    for name, value in objects.read_attributes(owner).items():
        if name not in names:
            continue
        if name in _AMBIGUOUS_NAMES and type(value) in (str, int):
            if len(str(value)) < _SHORTEST_CREDENTIAL:
                yield f"{label}.{name}", value
        elif objects.is_resource(type(value)):
            url = objects.read_attributes(value).get("_base_url")
            if url is not None:
                yield f"{label}.{name}.base_url", scrub_url(str(url))


def _initial_hashes_of(owner: Any) -> dict[str, str] | None:
    """Returns None for an object that cannot be referred to weakly."""
    if id(owner) not in _initial_hashes:
        try:
            weakref.finalize(owner, _initial_hashes.pop, id(owner), None)
        except TypeError:
            return None
    return _initial_hashes.setdefault(id(owner), {})


def _is_text_or_queue(value: Any) -> bool:
    """A single number is left out: if steps change it, it is a counter or a time."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, str | int) for item in value)
    return isinstance(value, str)
