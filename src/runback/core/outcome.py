"""What a function returned or raised."""

from __future__ import annotations

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """Holds an exception as a value, because a coroutine cannot raise `StopIteration`."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        """Returns the value, or raises the error."""
        if self.error is not None:
            raise self.error
        return self.value


class End(Outcome):
    """A stream has no more chunks. `value` is what its generator returned."""
