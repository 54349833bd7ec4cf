"""Writes a pytest file that fails for as long as the agent has a sweep's findings."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from runback.core.errors import Error
from runback.core.log.recording import Launch
from runback.core.settings import CheckSpec
from runback.core.stored_names import SCRIPT_MODULE
from runback.experiments.plans import Plan
from runback.experiments.sweep.report import Finding

_HEAD = '"""Each test gives a fault to a recorded run, and fails if the agent mishandles it."""\n'


def bundle_beside(file: Path) -> Path:
    """Returns where a new test file keeps its runs, or raises `Error` if it cannot be written."""
    if file.suffix != ".py":
        raise Error(f"{file} is not a Python file.", "Name one such as tests/test_faults.py.")
    bundle = file.with_suffix(".runback")
    for path in (file, bundle):
        if path.exists():
            raise Error(f"{path} exists already.", "Choose another name, or delete that file.")
    return bundle


def name_for(finding: Finding) -> str:
    return re.sub(r"[^a-z0-9]+", "_", f"{finding.kind} {finding.subject}".lower())[:60].strip("_")


def source_of_tests(file: Path, plan: Plan, findings: Sequence[tuple[Finding, Launch]]) -> str:
    """Recorded text appears in the source only as string literals."""
    imports = set()
    tests = []
    for number, (finding, launch) in enumerate(findings, 1):
        arguments = {
            "store": repr(file.with_suffix(".runback").name),
            "at": repr(finding.step),
            "faults": repr([finding.fault]),
            "kinds": repr([finding.kind]),
        }
        if finding.needs_model:
            arguments["yes"] = "True"
        if finding.kind == "check_fails":
            imports.add("import runback")
            arguments["check"] = _source_of_check(plan.check)
        if _is_importable(launch) and not plan.command:
            imports.add("from pkgutil import resolve_name")
            arguments["agent"] = f"resolve_name({launch.function!r})"
        else:
            arguments |= _command(plan, launch, file.resolve().parent)
        words = name_for(finding)
        name = f"test_no_{words}" if len(findings) == 1 else f"test_{number}_no_{words}"
        lines = [f"        {key}={value}," for key, value in arguments.items()]
        opening = [f"def {name}(recorded):", "    recorded.sweep(", f"        {finding.run!r},"]
        tests.append("\n".join([*opening, *lines, "    )\n"]))
    head = _HEAD + "".join(f"\n{line}\n" for line in sorted(imports))
    return "\n\n".join([head, *tests])


def _source_of_check(check: CheckSpec | str | None) -> str:
    if check is None:
        raise Error(
            "The sweep's check was a function, which cannot be written to a file.",
            "Sweep again with a command or an expression as the check.",
        )
    return f"runback.{check!r}" if isinstance(check, CheckSpec) else repr(check)


def _is_importable(launch: Launch) -> bool:
    module = (launch.function or "").partition(":")[0]
    return module not in ("", "__main__", SCRIPT_MODULE)


def _command(plan: Plan, launch: Launch, folder: Path) -> dict[str, str]:
    """Paths are relative, so that the test runs the code of whichever checkout it is in."""
    directory = plan.directory if plan.command else launch.directory
    words = [
        os.path.relpath(word, directory) if word.startswith(directory + os.sep) else word
        for word in plan.command or launch.command
    ]
    if words and os.path.basename(words[0]).startswith("python"):
        words[0] = "python"
    return {"command": repr(words), "directory": repr(os.path.relpath(directory, folder))}
