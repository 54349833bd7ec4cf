"""`ask`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.core.errors import Error
from runback.runtime.pipeline.executor import call_step
from runback.runtime.state.call import Call
from runback.runtime.state.task import current_task


class _Question(Call):
    kind, name, effect = "human", "ask", False
    is_question = True

    def __init__(self, question: Any) -> None:
        self.input = {"question": question}

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)


def ask(question: Any) -> Any:
    """Asks a person, and gives the answer. On a terminal that is the line they type. Otherwise the
    run waits for `runback answer`, and its process may leave."""
    task = current_task()
    if task is None:
        raise Error(
            "A question is kept in a run, and this is outside any.",
            "Mark the agent with @runback.agent, or start it with: runback record",
        )
    return call_step(task, _Question(question))
