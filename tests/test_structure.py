"""Rules about the shape of the source, which the import linter and ruff cannot express."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

import runback
from runback.runtime.state.step import NEXT_PHASES

PACKAGE = Path(runback.__file__).parent
MAX_FILES_IN_A_FOLDER = 25


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


@pytest.fixture(scope="module")
def trees():
    return {module_name(file): ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}


def find_circle(trees):
    """Counts every import, also those inside functions and under `if TYPE_CHECKING`."""
    graph = {}
    for module, tree in trees.items():
        imported = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    imported.add(submodule if submodule in trees else node.module)
        graph[module] = imported & trees.keys() - {module}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def is_chained_conditional(node):
    return isinstance(node, ast.IfExp) and any(
        isinstance(branch, ast.IfExp) for branch in (node.body, node.orelse)
    )


def is_multiplied_by_a_condition(node):
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    factor = node.right
    if isinstance(factor, ast.BoolOp) and isinstance(factor.values[-1], ast.Constant):
        return False
    name = getattr(factor, "attr", None) or getattr(factor, "id", "")
    return (
        isinstance(factor, ast.Compare | ast.BoolOp)
        or (isinstance(factor, ast.UnaryOp) and isinstance(factor.op, ast.Not))
        or (isinstance(factor, ast.Call) and getattr(factor.func, "id", "") in ("bool", "any"))
        or name.lstrip("_").startswith(("is_", "has_", "can_"))
    )


def sets_a_steps_state(node):
    if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
        return False
    owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
    return node.attr in ("phase", "decision", "record") and owner.lstrip("_") == "step"


def places(trees, is_wrong):
    return [
        f"{module}:{node.lineno}"
        for module, tree in trees.items()
        for node in ast.walk(tree)
        if is_wrong(node)
    ]


def test_no_files_import_each_other_in_a_circle(trees):
    assert find_circle(trees) is None


@pytest.mark.parametrize(
    "back", ["import a", "if TYPE_CHECKING:\n from a import A", "def f():\n from a import A"]
)
def test_a_circle_is_found_however_it_is_closed(back):
    assert find_circle({"a": ast.parse("from b import B"), "b": ast.parse(back)})


def test_no_folder_but_the_commands_is_crowded():
    counts = collections.Counter(file.parent for file in PACKAGE.rglob("*.py"))
    crowded = [folder.name for folder, count in counts.items() if count > MAX_FILES_IN_A_FOLDER]
    assert set(crowded) <= {"cli"}


@pytest.mark.parametrize(
    ("is_wrong", "example"),
    [
        (is_chained_conditional, "a if b else c if d else e"),
        (is_multiplied_by_a_condition, "[a] * bool(b)"),
        (sets_a_steps_state, "self._step.phase = a"),
    ],
)
def test_the_source_avoids(trees, is_wrong, example):
    assert places({"example": ast.parse(example)}, is_wrong) == ["example:1"]
    assert places(trees, is_wrong) == []


def test_the_architecture_page_names_real_files_and_has_the_table_of_phases():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    paths = set(re.findall(r"`([a-z_]+/[a-z_/.]*)`", page)) - {"src/runback/"}
    assert [path for path in paths if not [*PACKAGE.glob(f"**/{path.rstrip('/')}")]] == []

    rows = re.findall(r"^\| `([A-Z]+)` \|.*\|(.*)\|$", page, re.MULTILINE)
    assert {phase: re.findall("[A-Z]+", goals) for phase, goals in rows} == {
        phase.name: [goal.name for goal in goals] for phase, goals in NEXT_PHASES.items()
    }
