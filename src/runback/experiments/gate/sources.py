"""Finds what a change has edited, so that the gate can say what no run reached."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from runback.core.values.hashing import digest_of
from runback.experiments.base_code import BaseCode
from runback.experiments.gate.results import Unreached
from runback.runtime.base.configuration import FILE

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_TEST = re.compile(r"(^|/)(test_[^/]*|conftest)\.py$")
"""No run is expected to reach a test."""


class ChangedSource(msgspec.Struct, frozen=True):
    file: str
    """Its path in the repository."""
    hash: str
    """The hash of its current content, as a run notes it for each module that it loads. It is
    empty for a file that is not Python."""
    functions: tuple[str, ...]
    """The qualified names of the functions that are new or edited, or use an edited variable."""

    def label(self, function: str) -> str:
        """Returns the name under which a rerun reports that it has run this function."""
        return f"{os.path.basename(self.file)}:{function}"


def changed_sources(base: BaseCode, files: Sequence[str]) -> list[ChangedSource]:
    found = []
    for name in files:
        if name.endswith(".py") and (base.root / name).is_file() and not _TEST.search(name):
            digest = digest_of((base.root / name).read_bytes())
            functions = _changed_functions(_parsed(base.copy / name), _parsed(base.root / name))
            found.append(ChangedSource(name, f"blake3:{digest[1:].hex()}", functions))
    # A new file that nothing opens, such as an earlier report, is no part of the agent.
    edited = (name for name in data_files(base, files).values() if (base.copy / name).is_file())
    return found + [ChangedSource(name, "", ()) for name in edited]


def data_files(base: BaseCode, files: Sequence[str]) -> dict[str, str]:
    """Returns the changed files that an agent may read, such as a prompt, by their full paths."""
    return {
        str(base.root / name): name
        for name in files
        if not name.endswith((".py", ".pyc", ".runback"))
        and os.path.basename(name) != FILE
        and (base.root / name).is_file()
    }


def unreached(sources: Sequence[ChangedSource], reached: set[str]) -> Iterator[Unreached]:
    for source in sources:
        functions = tuple(name for name in source.functions if source.label(name) not in reached)
        if source.file not in reached:
            yield Unreached(source.file)
        elif functions:
            yield Unreached(source.file, functions)


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _changed_functions(old: ast.Module, new: ast.Module) -> tuple[str, ...]:
    old_statements = set(map(ast.dump, old.body))
    edited_variables = set()
    for statement in new.body:
        is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
        if is_assignment and ast.dump(statement) not in old_statements:
            edited_variables |= _names(statement, ast.Store)
    earlier: Mapping[str, str] = {name: ast.dump(node) for name, node in _functions(old, "")}
    changed = (
        name
        for name, node in _functions(new, "")
        if earlier.get(name) != ast.dump(node) or _names(node, ast.Load) & edited_variables
    )
    return tuple(dict.fromkeys(changed))


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[str, _Function]]:
    """Yields each function with the qualified name that Python gives it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield prefix + child.name, child
            yield from _functions(child, f"{prefix}{child.name}.<locals>.")
        elif isinstance(child, ast.ClassDef):
            yield from _functions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _functions(child, prefix)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, use)}
