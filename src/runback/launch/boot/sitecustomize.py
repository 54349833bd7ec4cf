"""Attaches Runback to the agent's process before any of the agent's code runs.

The launcher puts this folder on PYTHONPATH. That Python may be any version, in any environment, so
this file imports only the standard library until it has read where to find Runback.
"""

import json
import os
import sys


def _attach() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [place for place in sys.path if os.path.abspath(place) != here]
    folder = os.environ.pop("RUNBACK_JOB", None)
    # This file hides the environment's own `sitecustomize`, which has to run first.
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as problem:
        if problem.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        if folder and os.path.isdir(folder):
            _start(folder)


def _start(folder: str) -> None:
    try:
        with open(os.path.join(folder, "boot.json"), encoding="utf-8") as file:
            boot = json.load(file)
        # The agent, and the processes that it starts, see the environment that they would have.
        inherited = {"PYTHONPATH": os.environ.pop("PYTHONPATH"), "RUNBACK_JOB": folder}
        os.environ.update(boot["environment"])
        borrowed = [place for place in boot["packages"] if place not in sys.path]
        sys.path.extend(borrowed)
        from runback.launch import child

        child.attach(folder, inherited)
        sys.path[:] = [place for place in sys.path if place not in borrowed]
    except BaseException as problem:
        if os.path.exists(os.path.join(folder, "stdout")):
            # This is not the agent, but some other Python that a recorded server has started.
            return
        # Python would print this and then run the agent, unrecorded and unguarded.
        with open(os.path.join(folder, "unattached"), "w", encoding="utf-8") as note:
            note.write(sys.executable + " (" + repr(problem) + ")")
        os._exit(2)


_attach()
