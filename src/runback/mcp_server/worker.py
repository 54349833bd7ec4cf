"""Runs one replay or fork in a process of its own.

Running an agent again may change the working folder and hook libraries, which a server cannot
share. The task comes on standard input, and the answer leaves on standard output.
"""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

import msgspec

from runback.core.errors import Error, NeedsConsent
from runback.journal import Journal
from runback.mcp_server import arguments
from runback.mcp_server.answers import as_lines, shortened

_BY_HAND = "Ask the user to do this with the runback command."
_NO_ENDPOINT = "Name a model that the user offers, by starting: runback mcp --model NAME@BASE_URL"


class Task(msgspec.Struct, frozen=True):
    store: str
    run: str
    fork: arguments.Fork | None = None
    """Without a fork, the task is a replay."""


class Answer(msgspec.Struct, frozen=True):
    text: str
    is_error: bool = False


def run_task(task: Task) -> dict[str, Any]:
    journal = Journal(task.store)
    run = journal.show(task.run)
    if run._recording.is_foreign:
        raise Error(f"Run {run.id} came in a bundle, so this server never starts it.", _BY_HAND)
    try:
        if task.fork is None:
            return journal.replay(run, stdout=subprocess.DEVNULL).to_json()
        changes = msgspec.to_builtins(task.fork)
        del changes["run"]
        return journal.fork(run, stdout=subprocess.DEVNULL, **changes).to_json()
    except NeedsConsent as need:
        raise Error(need.message, _BY_HAND) from None


def main() -> None:
    task = msgspec.json.decode(sys.stdin.buffer.read(), type=Task)
    with os.fdopen(os.dup(1), "wb") as output:
        # Whatever else is printed goes to the server's log.
        os.dup2(2, 1)
        try:
            answer = Answer(as_lines(shortened(run_task(task))))
        except Error as error:
            # The library's advice to name an address is not one that a model can follow here.
            hint = _NO_ENDPOINT if "NAME@" in error.hint else error.hint
            answer = Answer(f"{error.message}\n{hint}".strip(), is_error=True)
        except KeyboardInterrupt:
            answer = Answer("The agent was interrupted.", is_error=True)
        text = answer.text.encode(errors="replace").decode()
        output.write(msgspec.json.encode(Answer(text, answer.is_error)))


if __name__ == "__main__":
    main()
