"""A tool call that a model has asked for, and whose result it has not been told yet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from runback.runtime.state.task import TaskContext


@dataclass(eq=False)
class OpenCall:
    name: str
    arguments: Any
    """Parsed JSON, or the text as the model wrote it where that is not JSON."""
    id: str
    """Empty if the provider gave none. It need not be unique."""
    schema: dict[str, Any] | None
    """The tool's `name`, `description` and `parameters`, if the request described it."""
    task: TaskContext
    """Where the model was called."""
    has_step: bool = False
    """Whether a function that was found has taken the call as a step."""
    is_function_certain: bool = False
    """Whether the function is known for sure, so that an approval can wait until it is called."""
    replacement: str | None = None

    def tell_instead(self, text: str) -> None:
        """Has the model told this text as the call's result, in every request that holds one,
        whatever the agent puts there. It takes effect if it is called before the call closes."""
        self.replacement = text
