"""Writes runs to one self-contained file, and restores them from it.

A bundle is a zip file with a manifest, each run's rows as the store has them, and blobs under their
digests. Nothing in it is ever unpacked to a path, and all of it is verified before any of it is
stored.
"""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Annotated

import msgspec
import zstandard
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.retention import ERASED
from runback.core.records import STATUSES
from runback.core.scores import is_well_formed
from runback.core.stored_names import stored_as
from runback.interop.run_payload import copy_of, is_new, referenced_blobs, with_ancestors
from runback.maintenance.checking import RunChecker
from runback.runtime.base.specs import new_id
from runback.store import Store
from runback.store.database import Damaged
from runback.store.importing import RunCopy, add_copies, merge_scores
from runback.store.objects import is_sound
from runback.store.packs import unpacked_size
from runback.store.sql import WITH_FILES, WITHOUT_FILES, EntryRow, RunRow

MAX_BYTES = 2 << 30
"""The limit on the unpacked size of the zip's members, and of the content compressed in them."""

_MANIFEST = "manifest.json"
_FORMAT = "runback bundle"
_VERSION = 1
_EXPORT_AGAIN_HINT = "Ask the sender to export it again, with: runback export RUN -o FILE"
_OTHER_STORE_HINT = "Import it into another store, with `store=`."
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
    msgspec.MsgspecError,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    ValueError,
    TypeError,
    OverflowError,
)


class _Manifest(msgspec.Struct):
    format: str
    version: int
    runs: Annotated[list[str], msgspec.Meta(min_length=1)]
    """The ids of the runs, with parents before their forks."""


@stored_as("runback.exchange.bundles:NoBundle")
class NotABundle(Error):
    """A zip file of some other kind."""


def write(store: Store, runs: Sequence[str], file: IO[bytes], *, with_files: bool) -> list[str]:
    """Writes a bundle, and returns the ids of its runs, which include the ancestors of forks."""
    rows = with_ancestors(store, runs)
    bundle = _Bundle(
        store.place, [copy_of(store, row, rows, with_files) for row in rows], store.blob
    )
    wanted = set(referenced_blobs(bundle, bundle.copies))
    bundle.verify()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        manifest = _Manifest(_FORMAT, _VERSION, [row.id for row in rows])
        archive.writestr(_MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
        for number, copy in enumerate(bundle.copies):
            archive.writestr(f"runs/{number}", msgspec.msgpack.encode(copy))
        for digest in sorted(wanted):
            if (data := store.blob(digest)) is not None:
                archive.writestr(f"blobs/{digest.hex()}", data, zipfile.ZIP_STORED)
    return manifest.runs


def is_zip(path: Path) -> bool:
    # A pipe is not checked, because reading its first bytes would consume them.
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"PK\x03\x04"
    return False


def restore(store: Store, path: Path) -> list[tuple[str, bool]]:
    """Stores all of a bundle or none of it. Returns each run's id, and whether the run is new."""
    try:
        bundle, blobs = _read(path)
        bundle.verify()
    except Damaged as problem:
        raise Error(f"The bundle is damaged: {problem.what}.", _EXPORT_AGAIN_HINT) from None
    except _UNREADABLE as problem:
        raise Error(f"The bundle is cut off or damaged ({problem}).", _EXPORT_AGAIN_HINT) from None
    new = [copy for copy in bundle.copies if is_new(store, copy, bundle, _OTHER_STORE_HINT)]
    if new:
        # Only the new runs' blobs are added, because the others may have been erased on purpose.
        add_copies(store, new, {d: blobs[d] for d in referenced_blobs(bundle, new) if d in blobs})
    merge_scores(store, [copy for copy in bundle.copies if copy not in new])
    return [(copy.row.id, copy in new) for copy in bundle.copies]


def _read(path: Path) -> tuple[_Bundle, dict[bytes, bytes]]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename: member for member in archive.infolist()}
        if _MANIFEST not in members:
            raise NotABundle(
                "It is a zip file, but not a bundle.", "Unpack it, and import the folder."
            )
        _require_within_limit(sum(member.file_size for member in members.values()))
        manifest = msgspec.json.decode(_member(archive, _MANIFEST), type=_Manifest)
        if (manifest.format, manifest.version) != (_FORMAT, _VERSION):
            raise Error("The bundle is from a newer version of Runback.", "Upgrade Runback.")
        copies = [
            msgspec.msgpack.decode(_member(archive, f"runs/{number}"), type=RunCopy)
            for number in range(len(manifest.runs))
        ]
        blobs = {
            bytes.fromhex(name.removeprefix("blobs/")): _member(archive, name)
            for name in members
            if name.startswith("blobs/") and not name.endswith("/")
        }
    for copy in copies:
        blobs |= copy.blobs
    contents = [[entry.content for entry in copy.entries if entry.content] for copy in copies]
    _require_within_limit(unpacked_size(contents, blobs.values(), MAX_BYTES))
    if not all(is_sound(digest, data) for digest, data in blobs.items()):
        raise Damaged(str(path), "a blob does not match its hash")
    if [copy.row.id for copy in copies] != list(dict.fromkeys(manifest.runs)):
        raise Damaged(str(path), "its manifest does not match its runs")
    return _Bundle(str(path), list(map(_sanitised, copies)), blobs.get), blobs


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Reads no more than the member's stated size. Only deflate can be stopped at that size."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} uses a compression method that bundles do not")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _sanitised(copy: RunCopy) -> RunCopy:
    """Validates a run's row, and resets the fields that a bundle must not decide."""
    row = copy.row
    if new_id(row.id) and not (row.status in STATUSES and 0 <= row.stage <= ERASED):
        raise ValueError(f"run {row.id} has no valid status")
    if not all(score.run == row.id and is_well_formed(score) for score in copy.scores or ()):
        raise ValueError(f"run {row.id} has a score that is not valid")
    bundle_state = WITH_FILES if row.bundle == WITH_FILES else WITHOUT_FILES
    return replace(copy, row=replace(row, pinned=0, bundle=bundle_state, home=""))


def _require_within_limit(size: int) -> None:
    if size > MAX_BYTES:
        hint = "Export fewer runs at a time, or leave their files out."
        raise Error(f"The bundle unpacks to more than the limit of {MAX_BYTES >> 30} GB.", hint)


class _Bundle:
    """A bundle's content, behind the interface through which a store is read."""

    def __init__(
        self, place: str, copies: Sequence[RunCopy], blob: Callable[[bytes], bytes | None]
    ) -> None:
        self.place = place
        self._blob = blob
        self.copies = [replace(c, row=replace(c.row, key=key)) for key, c in enumerate(copies)]
        self._rows = {copy.row.id: copy.row for copy in self.copies}
        self._own = {digest: data for copy in copies for digest, data in copy.blobs.items()}

    def verify(self) -> None:
        checker = RunChecker(self)
        for copy in self.copies:
            for damage in checker.of_run(copy.row):
                raise Damaged(self.place, f"in run {copy.row.id}, {damage.what}")

    def run(self, id: str) -> RunRow | None:
        return self._rows.get(id)

    def entries(self, key: int, start: int = 0, end: int | None = None) -> list[EntryRow]:
        return self.copies[key].entries[start:end]

    def spooled(self, key: int, step: int) -> list[bytes]:
        return self.copies[key].spools.get(step, [])

    def blob(self, digest: bytes) -> bytes | None:
        return self._own.get(digest) or self._blob(digest)

    def held_blobs(self, digests: Sequence[bytes]) -> set[bytes]:
        return {digest for digest in digests if self.blob(digest)}

    def add_blobs(self, blobs: Mapping[bytes, bytes]) -> None:
        raise NotImplementedError("A bundle is only read.")
