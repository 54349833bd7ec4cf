"""Turns exceptions that importers and exporters cannot avoid into errors for the user."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from runback.core.errors import Error

_SHAPE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


@contextmanager
def shape_errors_reported(subject: str) -> Iterator[None]:
    """Reports an exception from a reader as an error in the input.

    No reader foresees every shape, and one odd file or trace must not stop the rest of an import.
    """
    try:
        yield
    except RecursionError:
        raise Error(f"{subject} has a value nested too deeply.") from None
    except _SHAPE_ERRORS as problem:
        what = f"{subject} has a shape that its format does not allow ({problem!r})."
        raise Error(what) from None


@contextmanager
def requires_otel(purpose: str) -> Iterator[None]:
    """Says what to install if an import of the optional OpenTelemetry packages fails."""
    try:
        yield
    except ImportError as error:
        raise Error(
            f"{purpose} needs the OpenTelemetry packages: {error}.",
            "Install them with: pip install 'runback[otel]'",
        ) from None
