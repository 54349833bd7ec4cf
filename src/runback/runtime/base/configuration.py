"""Finds and reads `runback.toml`."""

from __future__ import annotations

import codecs
import functools
import os
from pathlib import Path

from runback.core.errors import Error
from runback.core.settings import DEFAULTS, Settings
from runback.core.settings_file import read_settings

FILE = "runback.toml"


def settings_file(directory: str, policy: str | None) -> str | None:
    here = Path(directory)
    # A link that leads nowhere is found too, so that it is reported and not passed over.
    nearest = filter(os.path.lexists, (str(place / FILE) for place in (here, *here.parents)))
    return policy or next(nearest, None)


def project_settings(program: str | None) -> str | None:
    """The settings file of the agent's own project, if the search from here would miss it."""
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
    """Those in `policy`, else in the nearest `runback.toml`, else the `recorded` ones."""
    file = settings_file(directory, policy)
    if file is None:
        return recorded
    try:
        return _parse(Path(file).read_bytes(), file).for_rerun_of(recorded)
    except OSError as problem:
        if os.path.islink(file) and not os.path.exists(file):
            target = os.readlink(file)
            message = f"{file} is a link to {target}, which does not exist."
            raise Error(message, "Mend the link, or remove it.") from None
        raise Error(f"{file} cannot be read: {problem.strerror}.", "Check the path.") from None


@functools.lru_cache(maxsize=8)
def _parse(content: bytes, file: str) -> Settings:
    import tomllib

    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
        return read_settings(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")), file)
    except UnicodeDecodeError:
        raise Error(f"{file} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as problem:
        raise Error(f"{file} is not valid TOML: {problem}.", "Mend that line.") from None
