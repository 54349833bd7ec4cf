"""Says what to install when an optional package is absent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from runback.core.errors import Error


@contextmanager
def needing_otel(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Error(
            f"{purpose} needs the OpenTelemetry packages: {error}.",
            "Install them with: pip install 'runback[otel]'",
        ) from None
