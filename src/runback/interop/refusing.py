"""No reader foresees every shape, and one odd file or trace must not stop the rest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from runback.core.errors import Error

_SHAPE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Error(f"{subject} has a value nested too deeply.") from None
    except _SHAPE_ERRORS as problem:
        what = f"{subject} has a shape that its format does not allow ({problem!r})."
        raise Error(what) from None
