"""Finds and reads `runback.toml`."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path

from runback.core.errors import Error
from runback.core.settings import DEFAULTS, Settings
from runback.core.settings_file import read_settings

FILE = "runback.toml"


def settings_file(directory: str, policy: str | None) -> str | None:
    """Returns the path of `policy`, or else of the nearest `runback.toml` in or above a folder."""
    if policy:
        return policy
    start = Path(directory)
    for folder in (start, *start.parents):
        # A broken link is found too, so that it is reported and not passed over.
        if os.path.lexists(folder / FILE):
            return str(folder / FILE)
    return None


def project_settings(program: str | None) -> str | None:
    """Returns the settings file of the agent's project, if the search from here would miss it."""
    if program is None:
        return None
    own = settings_file(os.path.dirname(os.path.abspath(program)), None)
    if own is None or Path.cwd().is_relative_to(os.path.dirname(own)):
        return None
    nearest = settings_file(os.getcwd(), None)
    if nearest is None:
        return own
    own_policy = find_settings(".", own).policy_version
    if own_policy not in (None, find_settings(".", nearest).policy_version):
        raise Error(
            f"{own} has a policy for this agent, and {nearest} has another or none.",
            "Start the agent from its own folder, or choose with: runback record --policy FILE",
        )
    return None


def find_settings(
    directory: str, policy: str | None = None, recorded: Settings = DEFAULTS
) -> Settings:
    """Reads `policy`, or else the nearest `runback.toml`. With neither, returns `recorded`."""
    file = settings_file(directory, policy)
    if file is None:
        return recorded
    try:
        return _parse(Path(file).read_bytes(), file).for_rerun_of(recorded)
    except OSError as problem:
        if os.path.islink(file) and not os.path.exists(file):
            target = os.readlink(file)
            message = f"{file} is a link to {target}, which does not exist."
            raise Error(message, "Fix the link, or remove it.") from None
        raise Error(f"{file} cannot be read: {problem.strerror}.", "Check the path.") from None


@functools.lru_cache(maxsize=8)
def _parse(content: bytes, file: str) -> Settings:
    import tomllib

    try:
        # The detector reads a byte order mark, which editors and shells on Windows write.
        text = content.decode(json.detect_encoding(content))
        return read_settings(tomllib.loads(text), file)
    except UnicodeDecodeError:
        raise Error(f"{file} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as problem:
        raise Error(f"{file} is not valid TOML: {problem}.", "Fix that line.") from None
