"""The exceptions that Runback raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runback.core.stored_names import stored_as

if TYPE_CHECKING:
    from runback.core.mismatch import Mismatch


@stored_as("runback.core.errors:Error")
class Error(Exception):
    """The base of Runback's errors. Each is a problem that the user can fix.

    Attributes:
        message: What went wrong, and why.
        hint: What to do next. It may be empty.
    """

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


@stored_as("runback.core.errors:Diverged")
class Diverged(Error):
    """The agent did not do what its recording says, or the recording cannot show that it did.

    Attributes:
        mismatch: The first difference, or None if the run is only unverifiable.
    """

    def __init__(self, message: str, hint: str = "", mismatch: Mismatch | None = None) -> None:
        super().__init__(message, hint)
        self.mismatch = mismatch


@stored_as("runback.core.errors:Waiting")
class Waiting(Error):
    """The run is waiting for a person, or was paused.

    To continue the run, resume it, or call the agent again with the same run id.

    Attributes:
        run: The run's id.
    """

    def __init__(self, message: str, hint: str = "", run: str = "") -> None:
        super().__init__(message, hint)
        self.run = run


@stored_as("runback.core.errors:NeedsConsent")
class NeedsConsent(Error):
    """Running the agent again could do harm, so the caller has to confirm it first."""


@stored_as("runback.core.errors:Unavailable")
class Unavailable(Error):
    """A recorded value is needed, but it has expired or was never captured."""


@stored_as("runback.core.errors:Denied")
class Denied(Error):
    """Raised in the agent when the policy or a person refuses its call."""


@stored_as("runback.core.errors:Undone")
class Undone(Error):
    """A message or a request comes from work that was rolled back, and must not be acted on."""


@stored_as("runback.core.errors:Stop")
class Stop(BaseException):
    """Unwinds an agent whose run may not continue.

    This is not an `Exception`, because frameworks swallow those and SDKs retry on them. The run
    remembers that it has stopped, so an agent that catches `Stop` gets it again at its next step.
    """
