"""What Runback raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runback.core.stored_names import stored_as

if TYPE_CHECKING:
    from runback.core.mismatch import Mismatch


@stored_as("runback.core.errors:Error")
class Error(Exception):
    """Something the user can put right: `message` names the cause and `hint` the next step."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


@stored_as("runback.core.errors:Diverged")
class Diverged(Error):
    """The agent did not do what its recording says, or the recording cannot show that it did."""

    def __init__(self, message: str, hint: str = "", mismatch: Mismatch | None = None) -> None:
        super().__init__(message, hint)
        self.mismatch = mismatch


@stored_as("runback.core.errors:Waiting")
class Waiting(Error):
    """The run waits for a person, or was paused. Resume it, or call the agent with the same id."""

    def __init__(self, message: str, hint: str = "", run: str = "") -> None:
        super().__init__(message, hint)
        self.run = run


@stored_as("runback.core.errors:NeedsConsent")
class NeedsConsent(Error):
    """Running the agent again may do harm, and nobody has agreed to that."""


@stored_as("runback.core.errors:Unavailable")
class Unavailable(Error):
    """A value is needed that has expired, or was never captured."""


@stored_as("runback.core.errors:Denied")
class Denied(Error):
    """What the agent gets in place of an answer when the policy or a person refuses its call."""


@stored_as("runback.core.errors:Undone")
class Undone(Error):
    """A message or a request comes from work that was rolled back, and must not be acted on."""


@stored_as("runback.core.errors:Stop")
class Stop(BaseException):
    """Unwinds an agent whose run may not go on.

    It is no `Exception`, because frameworks swallow those and SDKs retry on them. The run also
    remembers that it stopped, so catching this only leads to another at the next step.
    """
