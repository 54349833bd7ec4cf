"""Says which keys, items or documents one value has and another lacks."""

from __future__ import annotations

from collections.abc import Iterator

from runback.core.compare.difference import canonical
from runback.core.values.nodes import Path, Tree, format_path, tag_of

_NAMING = ("id", "key", "name", "title", "source", "page_content", "text", "content")
_SHOWN = 3


def presence(then: Tree, now: Tree, whole: str) -> str | None:
    """None if both hold the same things. `whole` names the value itself."""
    sides = {"present then, missing now": (then, now), "missing then, present now": (now, then)}
    found = {phrase: list(_lacking(*pair, (), whole)) for phrase, pair in sides.items()}
    return (
        "; ".join(f"{_some(names)}: {phrase}" for phrase, names in found.items() if names) or None
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def _plain(tree: Tree) -> Tree:
    return tree.get("value") if tag_of(tree) else tree


def _lacking(holder: Tree, other: Tree, path: Path, whole: str) -> Iterator[str]:
    holder, other = _plain(holder), _plain(other)
    if type(holder) is list and type(other) is list:
        there = {canonical(_identity(item)): item for item in other}
        for index, item in enumerate(holder):
            if (key := canonical(name := _identity(item))) in there:
                yield from _lacking(item, there[key], (*path, index), whole)
            else:
                yield label(name) + (f" in {format_path(path)}" if path else "")
    elif type(holder) is dict and type(other) is dict:
        for name, item in holder.items():
            yield from _lacking(item, other.get(name), (*path, name), whole)
    elif holder is not None and other is None:
        yield format_path(path) or whole


def _identity(item: Tree) -> Tree:
    """What a document goes by, so that one whose score moved is not taken for another."""
    fields = _plain(item)
    if type(fields) is not dict:
        return fields
    return next((fields[name] for name in _NAMING if fields.get(name) not in (None, "")), fields)


def label(tree: Tree) -> str:
    text = canonical(tree).decode()
    return text if len(text) <= 60 else f"{text[:59]}…"
