"""What the agent's process does in addition if a wrapper has started it."""

from __future__ import annotations

import _thread
import io
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runback.core.log.diagnostics import Gap
from runback.core.log.recording import Launch
from runback.core.values.path_mapping import PathMapping
from runback.launch import handoff
from runback.launch.scratch_workspace import copy_current_script
from runback.launch.wrapper_commands import runs_script
from runback.runtime.base.commands import main_file, read_arguments
from runback.runtime.base.configuration import project_settings
from runback.runtime.base.environment import describe_launch
from runback.runtime.base.specs import RecordSpec


def wrapper_of(folder: str) -> handoff.Wrapper | None:
    file = Path(folder, handoff.WRAPPER)
    if not file.exists():
        return None
    return msgspec.json.decode(file.read_bytes(), type=handoff.Wrapper)


def follow_launcher(folder: str, wrapper: handoff.Wrapper) -> None:
    """Ends this process when the launcher ends, and takes back the terminal from its pipe."""
    import fcntl

    descriptor = os.open(os.path.join(folder, handoff.WRAPPER), os.O_RDONLY)

    def die_with_launcher() -> None:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        signal.raise_signal(signal.SIGKILL)

    _thread.start_new_thread(die_with_launcher, ())
    if wrapper.terminal and _is_launchers_pipe(wrapper.launcher):
        with suppress(OSError), open(wrapper.terminal, "wb") as terminal:
            os.dup2(terminal.fileno(), 1)
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(line_buffering=True)


def _is_launchers_pipe(launcher: int) -> bool:
    """Whether standard output leads to the launcher, and not to where a script has sent it."""
    with suppress(OSError), os.scandir(f"/proc/{launcher}/fd") as descriptors:
        own = os.readlink("/proc/self/fd/1")
        return own.startswith("pipe:") and any(os.readlink(each) == own for each in descriptors)
    return False


def enter_copy(mapping: PathMapping) -> None:
    """Moves into the scratch copy, which a script may have left, and runs the current code."""
    directory = os.getcwd()
    if Path(directory).is_relative_to(mapping.root):
        with suppress(OSError):
            os.chdir(mapping.moved(directory))
    if script := read_arguments(sys.orig_argv[1:]).script:
        copy_current_script(mapping.back.moved(os.path.abspath(script)), mapping)


def describe(spec: RecordSpec, wrapper: handoff.Wrapper) -> tuple[RecordSpec, Launch]:
    """A rerun starts where the wrapper did, but the settings are those of the agent's project."""
    policy = spec.policy
    if script := main_file(sys.orig_argv):
        script = os.path.abspath(script)
        directory = os.getcwd()
        os.chdir(wrapper.directory)
        try:
            policy = policy or project_settings(script)
        finally:
            os.chdir(directory)
    launch = replace(describe_launch(spec.command), directory=wrapper.directory)
    return replace(spec, policy=policy), launch


def script_gap(wrapper: handoff.Wrapper) -> Gap | None:
    """Returns a gap unless the wrapper has done nothing but start the command that it was given."""
    python = read_arguments(sys.orig_argv[1:])
    typed = {os.path.basename(word.removeprefix("-m")) for word in wrapper.command}
    is_typed = os.path.basename(python.target) in typed
    if is_typed and not runs_script(wrapper.command, wrapper.directory):
        return None
    name = os.path.basename(wrapper.command[0])
    return Gap(None, None, f"{name} may have run other commands besides the agent", "script")
