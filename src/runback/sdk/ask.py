"""`ask`, which makes a step of a question to a person."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.core.errors import Error
from runback.runtime.pipeline.executor import call_step
from runback.runtime.state.call import Call
from runback.runtime.state.task import current_task


class _Question(Call):
    kind = "human"
    name = "ask"
    effect = False
    is_question = True

    def __init__(self, question: Any) -> None:
        self.input = {"question": question}

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)


def ask(question: Any) -> Any:
    """Asks a person, and records the answer.

    On a terminal the answer is the line that they type. Otherwise the run waits for
    `runback answer`. Its process may exit meanwhile, and the run is then resumed later.

    Args:
        question: What to show them: text, or any value that can be stored.

    Returns:
        The answer. A replay returns the recorded answer.

    Raises:
        Error: If it is called outside a run.
    """
    task = current_task()
    if task is None:
        raise Error(
            "runback.ask() was called outside any run.",
            "Decorate the agent with @runback.agent, or start it with: runback record",
        )
    return call_step(task, _Question(question))
