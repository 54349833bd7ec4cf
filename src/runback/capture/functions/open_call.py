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
    """The provider's id for the call, or an empty string. It need not be unique."""
    schema: dict[str, Any] | None
    """The tool's `name`, `description` and `parameters`, if the request described it."""
    task: TaskContext
    """The task that called the model."""
    has_step: bool = False
    """Whether a discovered tool has taken the call as a step."""
    is_function_certain: bool = False
    """Whether the function is known for sure, so that an approval can wait until it is called."""
    replacement: str | None = None

    @property
    def parameter_names(self) -> set[str]:
        """The names of the tool's arguments, from the call and from the tool's schema."""
        names = set(self.arguments)
        parameters = (self.schema or {}).get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            names.update(parameters["properties"])
        return names

    def tell_instead(self, text: str) -> None:
        """Sends the model this text as the call's result, in every request that holds the result.

        This has an effect only before the call closes.
        """
        self.replacement = text
