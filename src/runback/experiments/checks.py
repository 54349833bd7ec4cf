"""Runs the user's check on a run. A check that crashes or times out neither passes nor fails."""

from __future__ import annotations

import contextvars
import inspect
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from runback.core.errors import Error
from runback.experiments import check_watch
from runback.runtime.base.concurrency import run_to_end

Check: TypeAlias = str | Callable[[dict[str, Any]], object]
"""A shell command or a function. Either gets the run as `show --json` prints it."""

SECONDS = 60.0
_POLL_INTERVAL = 0.1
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


class Judgement(NamedTuple):
    verdict: str
    """`pass`, `fail`, or `unverifiable`."""
    reason: str | None = None


def require_check(check: object) -> None:
    if not (callable(check) or (isinstance(check, str) and check.strip())):
        raise Error(
            "A check is a command, or from Python a function.",
            "It gets the run as JSON on standard input: exit 0 passes, and 1 fails.",
        )


def judge(
    check: Check,
    run: dict[str, Any],
    seconds: float,
    stop: threading.Event | None = None,
    contained: Collection[str] = (),
) -> Judgement:
    """Runs the check for at most `seconds`.

    `stop` abandons the check early, because Ctrl-C reaches neither a thread nor a process in
    another session. `contained` names the files that the run changed only in its private copy.
    """
    document = json.dumps(run)
    deadline = time.monotonic() + seconds

    def waits() -> Iterator[float]:
        while not (stop and stop.is_set()):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            yield min(left, _POLL_INTERVAL)

    with check_watch.watching(contained) as (opened, environment):
        if isinstance(check, str):
            judged = _by_command(check, document, waits(), environment)
        else:
            judged = _by_function(check, document, waits())
    used = opened[0] if opened else check_watch.named_in(check, contained)
    if used:
        return _broken(f"uses {used}, which the fork changed only in a private copy")
    if judged:
        return judged
    if stop and stop.is_set():
        return _broken("was interrupted")
    return _broken(f"took over {seconds:g} seconds")


def _by_function(
    check: Callable[[dict[str, Any]], object], document: str, waits: Iterator[float]
) -> Judgement | None:
    """A thread cannot be killed, so a check that hangs is left running."""
    found: list[Judgement] = []
    ask = partial(contextvars.copy_context().run, _call_check, check, json.loads(document))
    thread = threading.Thread(target=lambda: found.append(ask()), daemon=True)
    thread.start()
    for seconds in waits:
        thread.join(seconds)
        if found:
            return found[0]
    return None


def _call_check(check: Callable[[dict[str, Any]], object], run: dict[str, Any]) -> Judgement:
    try:
        result = check(run)
        if inspect.isawaitable(result):
            result = run_to_end(result)
        # Truthiness would mislead: "fail" is true, and 0 is how a command passes.
        if result is None or type(result) in (str, int, float):
            return _broken(f"returned {result!r:.80}, not True or False")
        return Judgement("pass" if result else "fail")
    except AssertionError:
        return Judgement("fail")
    except BaseException as problem:
        return _broken(f"raised {problem!r}")


def _by_command(
    command: str, document: str, waits: Iterator[float], environment: dict[str, str] | None
) -> Judgement | None:
    # With pipes, a process that the check left running would delay its verdict.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as errors:
        stdin.write(document.encode())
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
                return _broken(f"crashed with {crash[1][:200]}")
    if code in (0, 1):
        return Judgement("fail" if code else "pass")
    last = stderr.strip().rpartition("\n")[2][:200]
    return _broken(f"exited with {code} ({last})" if last else f"exited with {code}")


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


def _broken(how: str) -> Judgement:
    return Judgement("unverifiable", f"the check {how}")
