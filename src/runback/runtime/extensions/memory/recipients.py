"""More data that says for whom an effect is made, for a resume in another process.

That is where serving the wrong result pays one party twice and another never. A replay or a fork
may well run with another server or key, and objects in the recording process have moved on, so
there this data is not compared.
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
_SHORTEST_CREDENTIAL = 16

_runs_made_here: set[str] = set()
_at_first: dict[int, dict[str, str]] = {}
"""By the `id` of a living object: the hashes of its fields when an effect first met them."""


def note_end(run: RunContext) -> None:
    _runs_made_here.add(run.opening.run)


def identify(run: RunContext, step: StepState, reach: Reach) -> None:
    """Adds to the step's fact `object`, and to what has to agree with the recorded one."""
    code = original_code(reach.function)
    names = set(usage_of(code).names)
    data = dict(_closure(reach.function, code.co_freevars))
    for label, owner in reach.owners.items():
        data.update(_keys_and_addresses(label, owner, names))
    noted = identity.hashes_of(data, run) | _hashes_of_arguments(run, step, names)
    compared = dict(noted)
    for label, owner in reach.owners.items():
        if (known := _first_hashes_of(owner)) is None:
            continue
        fields = {
            path + AT_FIRST: value
            for path, value in identity.plain_data({label: owner}, names).items()
            if path + AT_FIRST not in known and _is_text_or_queue(value)
        }
        # Only the first effect stores them, since a resume may start at a later checkpoint.
        first = identity.hashes_of(fields, run)
        known.update(first)
        noted.update(first)
        compared.update((path, known[path]) for path in known if path.endswith(AT_FIRST))
    if noted:
        step.notes.facts[OBJECT] = step.notes.facts.get(OBJECT, {}) | noted
    if isinstance(run.mode, ResumeMode) and run.opening.run not in _runs_made_here:
        step.notes.object_data = (step.notes.object_data or {}) | compared


def _closure(function: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(names, function.__closure__ or (), strict=False):
        value = objects.read_attributes(cell).get(objects.CONTENTS)
        if type(value) is str and identity.identifies(name):
            yield name, value


def _hashes_of_arguments(run: RunContext, step: StepState, names: set[str]) -> dict[str, str]:
    """For the user's objects that the step's input cannot hold. A served step does not repeat its
    edits to those, so each field counts as it was at first."""
    hashes = {}
    for name, value in step.call.input.items():
        if not (objects.is_users_object(value) and encode(value).unserializable):
            continue
        if (known := _first_hashes_of(value)) is None:
            continue
        data = identity.plain_data({name: value}, names)
        lasting = {path: field for path, field in data.items() if identity.is_lasting(path, field)}
        for path, digest in identity.hashes_of(lasting, run).items():
            hashes[path] = known.setdefault(path.removeprefix(name), digest)
    return hashes


def _keys_and_addresses(label: str, owner: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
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


def _first_hashes_of(owner: Any) -> dict[str, str] | None:
    if id(owner) not in _at_first:
        try:
            weakref.finalize(owner, _at_first.pop, id(owner), None)
        except TypeError:
            return None
    return _at_first.setdefault(id(owner), {})


def _is_text_or_queue(value: Any) -> bool:
    """A single number that steps change is a counter or a time."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, str | int) for item in value)
    return isinstance(value, str)
