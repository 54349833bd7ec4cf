"""The stored strings of a step are all declared, and undeclared ones still open."""

import ast
import re
from pathlib import Path
from typing import get_args

import pytest

import runback
from runback.core.log.entries import RunEnded, StepRecord, pack_entry, unpack_entry
from runback.core.log.facts import FactKey
from runback.core.log.vocabulary import Origin, StepKind, StepStatus
from runback.core.values.hashing import Ref

PACKAGE = Path(runback.__file__).parent
DECLARED = set(get_args(FactKey))
# In these folders `facts` means something else: numbers found in text, and a process's state.
UNRELATED = ("reports/claims/facts.py", "launch/warm/")


def is_facts(node):
    name = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "arg", None)
    return isinstance(name, str) and (name == "facts" or name.endswith("_facts"))


def dictionary_keys(node):
    """The keys of the dictionary displays that make up a value, without those of nested ones."""
    if isinstance(node, ast.Dict):
        yield from node.keys
    elif isinstance(node, ast.BinOp):
        yield from dictionary_keys(node.left)
        yield from dictionary_keys(node.right)
    elif isinstance(node, ast.IfExp):
        yield from dictionary_keys(node.body)
        yield from dictionary_keys(node.orelse)


def key_nodes(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(value=owner, slice=key) if is_facts(owner):
                yield key
            case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[owner]):
                if is_facts(owner):
                    yield key
            case ast.Call(func=ast.Attribute(value=owner), args=[key, *_]) if is_facts(owner):
                yield key
            case (
                ast.Assign(targets=[owner], value=value)
                | ast.AnnAssign(target=owner, value=value)
                | ast.AugAssign(target=owner, value=value)
            ) if is_facts(owner):
                yield from dictionary_keys(value)
            case ast.keyword(value=value) if is_facts(node):
                yield from dictionary_keys(value)
            case ast.FunctionDef(returns=ast.Name(id="Facts")):
                for inner in ast.walk(node):
                    if isinstance(inner, ast.Return):
                        yield from dictionary_keys(inner.value)


def keys_in(source):
    return {
        node.value
        for node in key_nodes(ast.parse(source))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


@pytest.fixture(scope="module")
def sources():
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    return {
        name: file.read_text("utf-8")
        for name, file in files.items()
        if not name.startswith((*UNRELATED, "core/log/facts.py"))
    }


def test_every_key_that_the_source_uses_is_declared(sources):
    undeclared = {
        f"{name}: {key}"
        for name, source in sources.items()
        if "acts" in source
        for key in keys_in(source) - DECLARED
    }
    assert not undeclared, "Add these keys to core/log/facts.py"


def test_every_declared_key_is_used(sources):
    everything = "".join(sources.values())
    assert not {key for key in DECLARED if f'"{key}"' not in everything}


@pytest.mark.parametrize(
    "source",
    [
        'step.facts["typo"]',
        '"typo" not in step.facts',
        'facts.get("typo", 0)',
        'replace(step, facts=step.facts | {"typo": {"inner": 1}})',
        'call.per_run_facts = {"typo": True}',
        'def facts(self) -> Facts:\n    return {"typo": 1} if self else {}',
    ],
)
def test_each_way_to_use_a_key_is_found(source):
    assert keys_in(source) == {"typo"}


def test_every_kind_status_and_origin_that_a_step_is_compared_with_is_declared(sources):
    """mypy checks `step.kind == "x"`, but not `step.kind in ("x", "y")`."""
    declared = {"kind": StepKind, "status": StepStatus, "origin": Origin}
    comparison = re.compile(
        r"\b(?:step|record|recorded)\.(kind|status|origin) (?:not )?in \((.*?)\)"
    )
    undeclared = {
        f"{name}: {word}"
        for name, source in sources.items()
        for field, listed in comparison.findall(source)
        for word in re.findall(r'"(.*?)"', listed)
        if word not in get_args(declared[field])
    }
    assert not undeclared


REF = Ref(b"digest", 1)


@pytest.mark.parametrize(
    "entry",
    [
        StepRecord(1, "new kind", "name", "new status", 1, REF, facts={"new key": [1]}),
        StepRecord(1, "tool", "name", "ok", 1, REF, origin="new origin"),
        RunEnded("new status", 1, REF),
    ],
)
def test_an_entry_from_another_version_opens_whole(entry):
    assert unpack_entry(pack_entry(entry)) == entry
