"""Runs a check that is a command or a function. One that crashes neither passes nor fails."""

from __future__ import annotations

import inspect
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from runback.experiments.checks import watch
from runback.experiments.checks.judgement import Judgement, TimeLimit, broken
from runback.runtime.base.concurrency import run_to_end

_STDERR_BYTES = 8000
# Python and Node exit with 1 when they crash, too.
_CRASHES = tuple(
    re.compile(pattern, re.M)
    for pattern in (
        # The last traceback's exception, whose message may continue over several lines.
        r'\A(?>(?s:.*)^  File ".*", line \d+.*\n)(?: .*\n)*+(?!AssertionError)([\w.]+(?:: .*)?)$',
        r"^  \| (\w*ExceptionGroup: .*)",
        r"^\S*python\S*: ((?:No module named|Error while finding module) .*)",
        r"^(?!Assertion)(\w*Error\b.*)$(?=(?s:.*)^Node\.js v\d)",
    )
)


def run_program(
    check: str | Callable[[dict[str, Any]], object],
    run: dict[str, Any],
    limit: TimeLimit,
    contained: Collection[str],
) -> Judgement:
    """`contained` names the files that the run changed only in its private copy."""
    with watch.watching(contained) as (opened, environment):
        if isinstance(check, str):
            judged = _by_command(check, run, limit.waits(), environment) or limit.exceeded()
        else:
            judged = limit.call(partial(_call_check, check, json.loads(json.dumps(run))))
    used = opened[0] if opened else watch.named_in(check, contained)
    if used:
        return broken(f"uses {used}, which the fork changed only in a private copy")
    return judged


def _as_json(run: dict[str, Any]) -> Iterator[str]:
    """Yields the run's JSON step by step, since all of it can be far larger than the run."""
    yield "{"
    for place, (key, value) in enumerate(run.items()):
        yield f"{', ' if place else ''}{json.dumps(key)}: "
        if key != "steps":
            yield json.dumps(value)
            continue
        yield "["
        for index, step in enumerate(value):
            yield f"{', ' if index else ''}{json.dumps(step)}"
        yield "]"
    yield "}"


def _call_check(check: Callable[[dict[str, Any]], object], run: dict[str, Any]) -> Judgement:
    try:
        result = check(run)
        if inspect.isawaitable(result):
            result = run_to_end(result)
        # Truthiness would mislead: "fail" is true, and 0 is how a command passes.
        if result is None or type(result) in (str, int, float):
            return broken(f"returned {result!r:.80}, not True or False")
        return Judgement("pass" if result else "fail")
    except AssertionError:
        return Judgement("fail")
    except BaseException as problem:
        return broken(f"raised {problem!r}")


def _by_command(
    command: str, run: dict[str, Any], waits: Iterator[float], environment: dict[str, str] | None
) -> Judgement | None:
    # With pipes, a process that the check left running would delay its verdict.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as errors:
        stdin.writelines(part.encode() for part in _as_json(run))
        stdin.seek(0)
        streams: Any = {"stdin": stdin, "stdout": subprocess.DEVNULL, "stderr": errors}
        with subprocess.Popen(
            command, shell=True, start_new_session=True, env=environment, **streams
        ) as process:
            code = _exit_code(process, waits)
        errors.seek(max(errors.seek(0, os.SEEK_END) - _STDERR_BYTES, 0))
        stderr = errors.read().decode(errors="replace").replace("\r\n", "\n")
    if code is None:
        return None
    if code == 1:
        for pattern in _CRASHES:
            if crash := pattern.search(stderr):
                return broken(f"crashed with {crash[1][:200]}")
    if code in (0, 1):
        return Judgement("fail" if code else "pass")
    last = stderr.strip().rpartition("\n")[2][:200]
    return broken(f"exited with {code} ({last})" if last else f"exited with {code}")


def _exit_code(process: subprocess.Popen[bytes], waits: Iterator[float]) -> int | None:
    try:
        for seconds in waits:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(seconds)
        return None
    finally:
        if process.returncode is None:
            with suppress(OSError):
                if os.name == "posix":
                    os.killpg(process.pid, signal.SIGKILL)
                else:
                    process.kill()
