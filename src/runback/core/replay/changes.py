"""What a fork changes."""

from __future__ import annotations

import difflib
import re
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.values.nodes import TAG, Tree, parse, tag_of

_PART = re.compile(r'\.?([^.\[\]]+)|\[(-?\d+|"(?:[^"\\]|\\.)*")\]')
_SEQUENCES = ("tuple", "set", "frozenset", "subclass")
_WRITTEN_AS_TEXT = ("decimal", "uuid", "path", "date", "time", "datetime")


class ModelEdit(msgspec.Struct, frozen=True):
    """How model calls are to be asked."""

    model: str | None = None
    endpoint: str | None = None
    settings: dict[str, bytes] = {}
    """Keys of the request, each with its JSON."""
    instructions: str | None = None


class Change(msgspec.Struct, frozen=True):
    at: int
    result: bytes | None = None
    """The encoded answer for the step at the position."""
    state: dict[str, bytes] = {}
    """Paths in the state of the checkpoint at the position, each with its encoded value."""
    edit: ModelEdit = ModelEdit()
    resample: bool = False
    refresh: tuple[str, ...] = ()
    """Names of reads, or `*` for all but a person's answers."""
    tools: dict[str, str] = {}
    """Tool names, each with the `module:function` that replaces it."""
    policy: str | None = None
    code: bool = False
    swaps: dict[int, bytes] = {}
    """Recorded steps, each with the encoded answer that takes the place of its own."""
    only: tuple[int, ...] | None = None
    """If given, `resample` and `refresh` reach these recorded steps and no others."""
    is_sampled: bool = False
    """Whether `resample` is part of the method, and not what is being tried."""
    allow_effects: bool = False
    kept: dict[str, int] = {}
    """The labels of the parts that an earlier fork changed, each with that fork's position. They
    shape what has to be asked live, and cause nothing to be."""
    reads: tuple[str, ...] = ()
    """Tools that count as reads in this fork, as if the settings said so."""

    def is_in_force(self, label: str, number: int) -> bool:
        return number >= self.kept.get(label, 0)

    def edit_at(self, number: int) -> ModelEdit:
        edit = self.edit
        model = (edit.model, edit.endpoint) if self.is_in_force("model", number) else (None, None)
        settings = {k: v for k, v in edit.settings.items() if self.is_in_force(f"set {k}", number)}
        instructions = edit.instructions if self.is_in_force("instructions", number) else None
        return ModelEdit(*model, settings, instructions)

    def parts(self) -> dict[str, dict[str, Any]]:
        """Each thing that is changed, under the label by which findings refer to it."""
        return {label: part for label, part in self.all_parts().items() if label not in self.kept}

    def all_parts(self) -> dict[str, dict[str, Any]]:
        edit = self.edit
        singles: dict[str, Any] = {
            "result": self.result is not None and {"to": parse(self.result)},
            "model": edit.model and {"to": edit.model, "endpoint": edit.endpoint},
            "instructions": edit.instructions is not None and {"to": edit.instructions},
            "resample": self.resample and {"to": None},
            "policy": self.policy and {"to": self.policy},
            "code": self.code and {"to": None},
            "swap": self.swaps and {"to": None},
        }
        named: dict[str, dict[str, Any]] = {
            "state": {path: parse(value) for path, value in self.state.items()},
            "set": {key: parse(value) for key, value in edit.settings.items()},
            "refresh": dict.fromkeys(self.refresh),
            "tool": self.tools,
        }
        parts = {kind: {"change": kind, **part} for kind, part in singles.items() if part}
        for kind, values in named.items():
            for name, value in values.items():
                parts[f"{kind} {name}"] = {"change": kind, "name": name, "to": value}
        return parts


def split_path(text: str) -> list[str | int]:
    """`messages[0].content`, as `show` and mismatches spell it."""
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
        # A mismatch spells the path from the checkpoint's input on.
        is_prefixed = path[0] == "state" and not (type(state) is dict and "state" in state)
        state = _set(state, path[is_prefixed:], parse(value), text)
    return state


def _set(tree: Tree, path: list[str | int], value: Tree, text: str) -> Tree:
    if not path:
        return graft(value, tree)
    key, form = path[0], tag_of(tree)
    if form and type(tree["value"]) in (dict, list) and form != "dict":
        is_fixed = type(tree["value"]) is dict and form in ("dataclass", "pydantic")
        if not is_fixed or key in tree["value"]:
            return {**tree, "value": _set(tree["value"], path, value, text)}
        tree = tree["value"]
    elif type(tree) is list and type(key) is int and -len(tree) <= key < len(tree):
        key %= len(tree)
        return [*tree[:key], _set(tree[key], path[1:], value, text), *tree[key + 1 :]]
    elif type(tree) is dict and not form and type(key) is str:
        is_new = not path[1:] and not difflib.get_close_matches(key, tree, cutoff=0.8)
        if key in tree or is_new:
            return {**tree, key: _set(tree.get(key), path[1:], value, text)}
    has = f"the keys {', '.join(tree)}" if type(tree) is dict else "no such part"
    has = f"{len(tree)} items" if type(tree) is list else has
    raise Error(
        f"The state has nothing at {text}: where {key!r} would be, it has {has}.",
        "See it with: runback show RUN STEP",
    )


def graft(plain: Tree, recorded: Tree) -> Tree:
    """Gives plain JSON the types of the recorded answer that it replaces, where the shapes agree:
    an agent that was handed a dataclass expects one again."""
    form = tag_of(recorded)
    if tag_of(plain):
        return plain
    if form in ("dataclass", "pydantic") and type(plain) is dict:
        if unknown := [name for name in plain if name not in recorded["value"]]:
            cls, fields = recorded["class"].rpartition(":")[2], ", ".join(recorded["value"])
            raise Error(f"{cls} has no field {unknown[0]!r}.", f"Its fields are: {fields}.")
        return {**recorded, "value": {**recorded["value"], **graft(plain, recorded["value"])}}
    if form in _SEQUENCES and type(plain) is type(recorded["value"]):
        return {**recorded, "value": graft(plain, recorded["value"])}
    if form == "enum" and type(plain) in (str, int):
        return {**recorded, "value": plain}
    if form in _WRITTEN_AS_TEXT and type(plain) in (str, int, float):
        return {TAG: form, "value": str(plain)}
    if form is None and type(plain) is dict and type(recorded) is dict:
        return {key: graft(item, recorded.get(key)) for key, item in plain.items()}
    if type(plain) is list and type(recorded) is list and recorded:
        return [graft(item, recorded[min(i, len(recorded) - 1)]) for i, item in enumerate(plain)]
    return plain
