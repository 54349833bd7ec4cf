"""Calls the function that the user gave as `agent=` in another process, by its name.

That is how a control gets the same function as an earlier commit defines it.
"""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from runback.core.errors import Error
from runback.core.stored_names import name_of
from runback.launch.inprocess import call_agent
from runback.runtime.base import context
from runback.runtime.base.call_sites import is_users
from runback.sdk import agents

_PROGRAM = "from runback.launch.named_agent import call; call()"


def command_for(agent: Callable[..., Any]) -> tuple[str, ...]:
    """Returns a command that imports the function from the folders that this process searches."""
    name = name_of(agent)
    module, _, function = name.partition(":")
    if module == "__main__" or not function.isidentifier():
        raise Error(
            f"The control cannot import {name}: `agent=` is not at the top level of a module.",
            "Define it there, or give `command=` instead.",
        )
    folders = (os.path.abspath(folder) for folder in sys.path)
    own_folders = [folder for folder in folders if is_users(folder + os.sep)]
    return sys.executable, "-c", _PROGRAM, name, *own_folders


def call() -> None:
    """Is the main program of that command."""
    name, *folders = sys.argv[1:]
    sys.path[:0] = folders
    run = context.process_task.run
    try:
        agent = pkgutil.resolve_name(name)
    except Exception as problem:
        error = run.values.redactor.redact_text(repr(problem))
        hint = "Name a commit that has this function with `base=`."
        run.control.fail(Error(f"{name} cannot be loaded under the base's code: {error}.", hint))
    run.control.awaited_agent = agents.path_of(agent) or run.control.awaited_agent
    call_agent(run, agent)
