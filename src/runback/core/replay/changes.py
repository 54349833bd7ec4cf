"""What a fork changes, and how an edit is applied to a recorded result or a checkpoint's state."""

from __future__ import annotations

import difflib
import re
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.replay.faults.kinds import Fault
from runback.core.values.nodes import TAG, Tree, parse, tag_of

_PART = re.compile(r'\.?([^.\[\]]+)|\[(-?\d+|"(?:[^"\\]|\\.)*")\]')
_SEQUENCES = ("tuple", "set", "frozenset", "subclass")
_WRITTEN_AS_TEXT = ("decimal", "uuid", "path", "date", "time", "datetime")


class ModelEdit(msgspec.Struct, frozen=True):
    """How a fork changes the requests to a model."""

    model: str | None = None
    endpoint: str | None = None
    settings: dict[str, bytes] = {}
    """Keys of the request, each with its JSON."""
    instructions: str | None = None


class Change(msgspec.Struct, frozen=True):
    at: int
    """The position: the first step that the change can affect."""
    result: bytes | None = None
    """The encoded result for the step at the position."""
    state: dict[str, bytes] = {}
    """Paths in the state of the checkpoint at the position, each with its encoded value."""
    edit: ModelEdit = ModelEdit()
    resample: bool = False
    refresh: tuple[str, ...] = ()
    """The names of reads to run live, or `*` for all of them except a person's answers."""
    tools: dict[str, str] = {}
    """Tool names, each with the `module:function` that replaces it."""
    policy: str | None = None
    code: bool = False
    swaps: dict[int, bytes] = {}
    """Recorded steps, each with the encoded result that takes the place of its own."""
    only: tuple[int, ...] | None = None
    """If given, `resample` and `refresh` apply to these recorded steps only."""
    is_sampled: bool = False
    """Whether `resample` only serves to draw samples, and is not the change being tested."""
    allow_effects: bool = False
    kept: dict[str, int] = {}
    """The labels of the parts that an earlier fork changed, each with that fork's position. They
    apply to steps that run live anyway, and never make a step run live."""
    reads: tuple[str, ...] = ()
    """Tools that count as reads in this fork, as if the settings said so."""
    follows_drift: bool = False
    """Whether the change is the edited code itself. Unlike with `code`, an edited tool is still
    replayed, and a recorded read may answer more than once."""
    fresh: bool = False
    """Whether every model call and read runs live."""
    fault: Fault | None = None

    def before_position(self) -> Change:
        """Returns the change without the parts that make no difference before the position."""
        fault = self.fault
        # For another order, the races before the position are run again too.
        if fault and fault.kind != "reorder":
            fault = Fault("error", effects=fault.effects, asks_model=fault.asks_model)
        return msgspec.structs.replace(
            self,
            fault=fault,
            result=None,
            state={},
            edit=ModelEdit(),
            resample=False,
            refresh=(),
            tools={},
            code=False,
            swaps={},
            only=None,
            is_sampled=False,
            kept={},
            fresh=False,
        )

    def is_in_force(self, label: str, number: int) -> bool:
        return number >= self.kept.get(label, 0)

    def edit_at(self, number: int) -> ModelEdit:
        """Returns the parts of the model edit that are in force at this step."""
        edit = self.edit
        has_model = self.is_in_force("model", number)
        return ModelEdit(
            model=edit.model if has_model else None,
            endpoint=edit.endpoint if has_model else None,
            settings={
                key: value
                for key, value in edit.settings.items()
                if self.is_in_force(f"set {key}", number)
            },
            instructions=edit.instructions if self.is_in_force("instructions", number) else None,
        )

    def parts(self) -> dict[str, dict[str, Any]]:
        """Describes each part that this fork itself changes, under its label."""
        return {label: part for label, part in self.all_parts().items() if label not in self.kept}

    def all_parts(self) -> dict[str, dict[str, Any]]:
        """Describes each part under its label, including those inherited from earlier forks."""
        edit = self.edit
        parts: dict[str, dict[str, Any]] = {}

        def add(kind: str, to: Any = None, **details: Any) -> None:
            parts[kind] = {"change": kind, "to": to, **details}

        def add_named(kind: str, name: str, to: Any = None) -> None:
            parts[f"{kind} {name}"] = {"change": kind, "name": name, "to": to}

        if self.result is not None:
            add("result", parse(self.result))
        if edit.model:
            add("model", edit.model, endpoint=edit.endpoint)
        if edit.instructions is not None:
            add("instructions", edit.instructions)
        if self.resample:
            add("resample")
        if self.fresh:
            add("fresh")
        if self.policy:
            add("policy", self.policy)
        if self.code or self.follows_drift:
            add("code")
        if self.swaps:
            add("swap")
        if self.fault:
            add("fault", self.fault.label)
        for path, value in self.state.items():
            add_named("state", path, parse(value))
        for key, value in edit.settings.items():
            add_named("set", key, parse(value))
        for name in self.refresh:
            add_named("refresh", name)
        for name, replacement in self.tools.items():
            add_named("tool", name, replacement)
        return parts


def split_path(text: str) -> list[str | int]:
    """Splits a path such as `messages[0].content`, as `show` and mismatches write it."""
    parts: list[str | int] = []
    rest = text
    while found := _PART.match(rest):
        parts.append(found[1] or parse(found[2]))
        rest = rest[found.end() :]
    if rest or not parts:
        raise Error(f"{text!r} is not a path.", 'Write it like messages[0].content or cart["a b"].')
    return parts


def edited_state(state: Tree, edits: dict[str, bytes]) -> Tree:
    for text, value in edits.items():
        path = split_path(text)
        # A mismatch gives the path from the checkpoint's input, so it starts with "state".
        is_prefixed = path[0] == "state" and not (type(state) is dict and "state" in state)
        if is_prefixed:
            path = path[1:]
        state = _set(state, path, parse(value), text)
    return state


def _set(tree: Tree, path: list[str | int], value: Tree, text: str) -> Tree:
    if not path:
        return with_recorded_types(value, tree)
    key = path[0]
    tag = tag_of(tree)
    if tag and type(tree["value"]) in (dict, list) and tag != "dict":
        has_fixed_fields = type(tree["value"]) is dict and tag in ("dataclass", "pydantic")
        if not has_fixed_fields or key in tree["value"]:
            return {**tree, "value": _set(tree["value"], path, value, text)}
        tree = tree["value"]
    elif type(tree) is list and type(key) is int and -len(tree) <= key < len(tree):
        key %= len(tree)
        return [*tree[:key], _set(tree[key], path[1:], value, text), *tree[key + 1 :]]
    elif type(tree) is dict and not tag and type(key) is str:
        # A new key may be added at the end of the path, unless it looks like a typo.
        is_new = len(path) == 1 and not difflib.get_close_matches(key, tree, cutoff=0.8)
        if key in tree or is_new:
            return {**tree, key: _set(tree.get(key), path[1:], value, text)}
    if type(tree) is dict:
        has = f"the keys {', '.join(tree)}"
    elif type(tree) is list:
        has = f"{len(tree)} items"
    else:
        has = "no such part"
    raise Error(
        f"The state has nothing at {text}: where {key!r} would be, it has {has}.",
        "See it with: runback show RUN STEP",
    )


def with_recorded_types(plain: Tree, recorded: Tree) -> Tree:
    """Gives plain JSON the types of the recorded value that it replaces, where the shapes agree.

    An agent that got a dataclass in the recording expects a dataclass again.
    """
    tag = tag_of(recorded)
    if tag_of(plain):
        return plain
    if tag in ("dataclass", "pydantic") and type(plain) is dict:
        if unknown := [name for name in plain if name not in recorded["value"]]:
            cls = recorded["class"].rpartition(":")[2]
            fields = ", ".join(recorded["value"])
            raise Error(f"{cls} has no field {unknown[0]!r}.", f"Its fields are: {fields}.")
        return {
            **recorded,
            "value": {**recorded["value"], **with_recorded_types(plain, recorded["value"])},
        }
    if tag in _SEQUENCES and type(plain) is type(recorded["value"]):
        return {**recorded, "value": with_recorded_types(plain, recorded["value"])}
    if tag == "enum" and type(plain) in (str, int):
        return {**recorded, "value": plain}
    if tag in _WRITTEN_AS_TEXT and type(plain) in (str, int, float):
        return {TAG: tag, "value": str(plain)}
    if tag is None and type(plain) is dict and type(recorded) is dict:
        return {key: with_recorded_types(item, recorded.get(key)) for key, item in plain.items()}
    if type(plain) is list and type(recorded) is list and recorded:
        return [
            with_recorded_types(item, recorded[min(i, len(recorded) - 1)])
            for i, item in enumerate(plain)
        ]
    return plain
