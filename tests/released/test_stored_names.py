"""The names under which Runback's own classes are stored are part of the stored format."""

import ast
import builtins
import importlib
from pathlib import Path

import pytest

import runback
from runback.core.codec.classes import find_class
from runback.core.stored_names import name_of

SOURCE = Path(runback.__file__).parent

STORED_NAMES = {
    "runback.capture.proxy.mcp:ServerError",
    "runback.capture.proxy.relay:HungUp",
    "runback.core.codec.decode:Undecodable",
    "runback.core.errors:Denied",
    "runback.core.errors:Diverged",
    "runback.core.errors:Error",
    "runback.core.errors:NeedsConsent",
    "runback.core.errors:Stop",
    "runback.core.errors:Unavailable",
    "runback.core.errors:Undone",
    "runback.core.errors:Waiting",
    "runback.core.identity:Outdated",
    "runback.exchange.bundles:NoBundle",
    "runback.exchange.importing:_NoTrace",
    "runback.exchange.trajectories.shapes:Malformed",
    "runback.experiments.losses:Lost",
    "runback.experiments.losses:Outage",
    "runback.interop.documents:_InvalidJson",
    "runback.launch.launcher:Unattached",
    "runback.recovery.rollback:CutShort",
    "runback.runtime.checkpoints:Saved",
    "runback.runtime.remedies:EffectCall",
    "runback.runtime.remedies:_Answer",
    "runback.runtime.scope:Current",
    "runback.runtime.undoing:_Stands",
    "runback.store.database:Conflict",
    "runback.store.database:Damaged",
}
"""Add to this table, and never change or remove a name: old runs hold them."""

NEVER_IN_A_STEP = (
    "runback.core.codec.arguments",
    "runback.core.expressions",
    "runback.experiments.checks.expression",
    "runback.proxy.connection",
    "runback.runtime.extensions.memory",
    "runback.viewer",
)
"""The exceptions of these modules and packages are always caught by Runback's own code. Any other
can end a step, since a step's function may call any part of the library."""


def classes_in_source():
    """Reads the files, since importing every module would load every supported framework."""
    for file in sorted(SOURCE.rglob("*.py")):
        parts = file.relative_to(SOURCE.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                yield module, node


def stored_name(node):
    for decorator in node.decorator_list:
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "stored_as":
            return ast.literal_eval(decorator.args[0])
    return None


def exceptions_among(classes):
    """Follows base classes by their names. Another library's exception is known by its ending."""
    known = {
        name
        for name, value in vars(builtins).items()
        if isinstance(value, type) and issubclass(value, BaseException)
    }
    found = []
    while True:
        count = len(found)
        for module, node in classes:
            bases = [ast.unparse(base).rpartition(".")[2] for base in node.bases]
            is_exception = any(b in known or b.endswith(("Error", "Exception")) for b in bases)
            if is_exception and (module, node) not in found:
                found.append((module, node))
                known.add(node.name)
        if len(found) == count:
            return found


@pytest.mark.slow
def test_each_stored_name_belongs_to_one_class_and_leads_back_to_it():
    named = [(module, node) for module, node in classes_in_source() if stored_name(node)]
    assert sorted(stored_name(node) for _, node in named) == sorted(STORED_NAMES)
    for module, node in named:
        cls = getattr(importlib.import_module(module), node.name)
        assert name_of(cls) == stored_name(node)
        assert find_class(stored_name(node)) is cls


def test_the_public_exceptions_are_stored_under_their_own_names():
    public = {name: getattr(runback, name) for name in runback.__all__}
    for name, value in public.items():
        if isinstance(value, type) and issubclass(value, BaseException):
            assert name_of(value).endswith(f":{name}")
            assert name_of(value) in STORED_NAMES


@pytest.mark.slow
def test_every_exception_that_can_end_a_step_has_a_stored_name():
    unnamed = [
        f"{module}:{node.name}"
        for module, node in exceptions_among(list(classes_in_source()))
        if not stored_name(node) and not module.startswith(NEVER_IN_A_STEP)
    ]
    assert unnamed == [], "Give each a name with @stored_as, and add it to STORED_NAMES."


def test_exceptions_are_found_through_any_chain_of_base_classes():
    source = """
class Second(First): ...
class First(StopIteration): ...
class Foreign(httpx.HTTPError): ...
class Plain(dict): ...
"""
    classes = [("module", node) for node in ast.parse(source).body]
    assert {node.name for _, node in exceptions_among(classes)} == {"First", "Second", "Foreign"}
