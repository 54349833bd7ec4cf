"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from runback.core.errors import Error


@contextmanager
def atomic_write(file: Path) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `file` if the block ends without an exception.

    Only its owner can read the new file, as with the store. A pipe or device is written to
    directly.
    """
    try:
        if file.exists() and not file.is_file():
            with file.open("wb") as device:
                yield device
            return
        target = file.resolve()
        descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=".runback-")
        try:
            with open(descriptor, "wb") as output:
                yield output
            os.replace(temporary, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
    except OSError as problem:
        raise Error(f"{file} cannot be written: {problem.strerror}.", "Check the path.") from None
