"""Packs the agent's code for a cluster, without the store and without credentials.

Ray could pack the folder itself, but it might then send files that were not searched for keys.
"""

from __future__ import annotations

import os
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from runback.core.errors import Error
from runback.core.redaction import Redactor
from runback.core.settings import Redaction
from runback.experiments.cluster.messages import PROJECT
from runback.runtime.base.call_sites import is_users
from runback.runtime.base.configuration import FILE, find_settings, settings_file
from runback.store import secrets_of

MAX_BYTES = 100 << 20
_IGNORE_FILES = (".gitignore", ".rayignore")
_NEVER = GitIgnoreSpec.from_lines(
    [
        *(".git", ".hg", ".runback", "__pycache__", "node_modules", ".*_cache", ".tox"),
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pgpass", ".pg_service.conf"),
        *(".pypirc", ".npmrc", ".ssh", ".aws", ".kube", ".gnupg", "*.key", "*.p12", "*.pfx"),
    ]
)
_LEAVE_OUT = "name the file in .rayignore"

_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


def pack(root: Path, store: str, package: Path) -> None:
    files = {file.relative_to(root).as_posix(): file for file in _files(root, (), Path(store))}
    # Without the settings file, the workers would redact less.
    if settings := settings_file(str(root), None):
        files[FILE] = Path(settings)
    _require_small(root, files)
    redactor = _credential_finder(root, store)
    with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.mkdir(PROJECT)
        for name, file in files.items():
            content = file.read_bytes()
            text = content.decode(errors="replace")
            if redactor.redact_text(text) != text:
                raise Error(
                    f"{name} holds a credential, and would be copied to the cluster.",
                    f"Give the workers that in their environment, or {_LEAVE_OUT}.",
                )
            # With no timestamps, the same code makes the same package, which Ray then reuses.
            entry = zipfile.ZipInfo(f"{PROJECT}/{name}")
            entry.external_attr = file.stat().st_mode << 16
            archive.writestr(entry, content, archive.compression, archive.compresslevel)


def _credential_finder(root: Path, store: str) -> Redactor:
    """The user's own patterns are left out. They describe customers' data, and would match their
    own text in the settings file."""
    own = find_settings(str(root)).redact
    passwords = {f"STORE_{n}_PASSWORD": word for n, word in enumerate(secrets_of(store))}
    environment = {**os.environ, **passwords}
    return Redactor(Redaction(variables=own.variables, keep=own.keep), lambda: environment)


def import_paths(root: Path) -> tuple[str, ...]:
    """Returns the folders in `root` that `PYTHONPATH` or an editable install imports from."""
    places = [Path(os.path.abspath(place)) for place in sys.path[1:]]
    own = (place for place in places if place.is_relative_to(root) and is_users(f"{place}{os.sep}"))
    return tuple(dict.fromkeys(str(place.relative_to(root)) for place in own))


def _files(folder: Path, rules: _Rules, store: Path) -> Iterator[Path]:
    """Links to files are followed. Links to folders are not, since they may lead anywhere."""
    for name in _IGNORE_FILES:
        if (file := folder / name).is_file():
            lines = file.read_text(errors="replace").splitlines()
            rules += ((folder, GitIgnoreSpec.from_lines(lines)),)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir()
        if _NEVER.match_file(path.name) or _is_ignored(path, rules, is_folder=is_folder):
            continue
        if path.is_file():
            yield path
        elif is_folder and not (path.is_symlink() or _is_environment_or_store(path, store)):
            yield from _files(path, rules, store)


def _is_environment_or_store(folder: Path, store: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return is_environment or folder == store.resolve()


def _is_ignored(path: Path, rules: _Rules, *, is_folder: bool) -> bool:
    """The nearest ignore file with a matching rule decides. `.rayignore` beats `.gitignore`."""
    for folder, spec in reversed(rules):
        name = path.relative_to(folder).as_posix()
        if is_folder:
            name += "/"
        verdict = spec.check_file(name).include
        if verdict is not None:
            return verdict
    return False


def _require_small(root: Path, files: dict[str, Path]) -> None:
    sizes = {name: file.stat().st_size for name, file in files.items()}
    if sum(sizes.values()) > MAX_BYTES:
        raise Error(
            f"{root} holds over {MAX_BYTES >> 20} MB, which is too much to copy to the cluster. "
            f"Its largest file is {max(sizes, key=sizes.__getitem__)}.",
            f"Run this from the agent's own folder, or {_LEAVE_OUT}.",
        )
