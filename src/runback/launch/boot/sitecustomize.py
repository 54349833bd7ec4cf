"""Attaches Runback to the agent's process before any of the agent's code runs.

The launcher puts this folder on PYTHONPATH. That Python may be any version, in any environment, so
this file imports only the standard library until it has read where to find Runback.
"""

import gc
import json
import os
import sys


def _attach() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    folder = os.environ.get("RUNBACK_JOB", "")
    is_agent = os.path.isdir(folder)
    inherited = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "RUNBACK_JOB": folder}
    is_wrapped = is_agent and os.path.exists(os.path.join(folder, "wrapper.json"))
    if is_wrapped:
        is_agent = _take_run(folder)
    else:
        os.environ.pop("RUNBACK_JOB", None)
    sys.path[:] = [place for place in sys.path if os.path.abspath(place) != here]
    # This file hides the environment's own `sitecustomize`, which has to run first.
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as problem:
        if problem.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        if is_agent:
            _start(folder, inherited, is_wrapped)


def _take_run(folder: str) -> bool:
    """Returns whether this Python, which a wrapper has started, is the agent."""
    if sys.version_info < (3, 7):  # noqa: UP036
        return False
    wrapped = __import__("runback_wrapped")
    del sys.modules["runback_wrapped"]
    with open(os.path.join(folder, "wrapper.json"), encoding="utf-8") as file:
        wrapper = json.load(file)
    # Once a server has attached, so do its workers.
    is_worker = wrapper["is_server"] and os.path.exists(os.path.join(folder, "stdout"))
    if not is_worker and not wrapped.may_be_agent(wrapper["command"], wrapper["launcher"]):
        return False
    if wrapper["has_proxy"] and not _can_load(folder):
        return False
    is_agent: bool = wrapped.claim_as_agent(folder) or wrapper["is_server"]
    if not is_agent and wrapper["has_proxy"] and wrapped.agent_process(folder) is None:
        # The proxy has the run already, and records this program's model calls with the rest.
        return False
    wrapped.restore_environment(wrapper["changes"], wrapper["folders"])
    if is_agent:
        return True
    words = wrapped.own_words()
    wrapped.note_other_program(folder, wrapped.program_name(words))
    recorder = wrapper["recorder"]
    if recorder:
        os.execv(recorder[0], [*recorder, sys.executable, *words[1:]])
    os._exit(2)


def _can_load(folder: str) -> bool:
    with open(os.path.join(folder, "boot.json"), encoding="utf-8") as file:
        borrowed = [place for place in json.load(file)["packages"] if place not in sys.path]
    sys.path.extend(borrowed)
    try:
        __import__("runback.launch.wrapped_agent")
    except Exception as problem:
        _note_unattached(folder, problem)
        return False
    finally:
        sys.path[:] = [place for place in sys.path if place not in borrowed]
    return True


def _start(folder: str, inherited: "dict[str, str]", is_wrapped: bool) -> None:
    try:
        with open(os.path.join(folder, "boot.json"), encoding="utf-8") as file:
            boot = json.load(file)
        if not is_wrapped:
            # The agent, and the processes that it starts, see the environment that they would have.
            del os.environ["PYTHONPATH"]
            os.environ.update(boot["environment"])
        borrowed = [place for place in boot["packages"] if place not in sys.path]
        sys.path.extend(borrowed)
        # Loading makes many objects and hardly any garbage.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            from runback.launch import child
        finally:
            if was_collecting:
                gc.enable()

        child.attach(folder, inherited)
        sys.path[:] = [place for place in sys.path if place not in borrowed]
    except BaseException as problem:
        if os.path.exists(os.path.join(folder, "stdout")):
            # This is not the agent, but some other Python that a recorded server has started.
            return
        # Python would print this and then run the agent, unrecorded and unguarded.
        _note_unattached(folder, problem)
        os._exit(2)


def _note_unattached(folder: str, problem: BaseException) -> None:
    with open(os.path.join(folder, "unattached"), "w", encoding="utf-8") as note:
        note.write(sys.executable + " (" + repr(problem) + ")")


_attach()
