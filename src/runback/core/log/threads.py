"""Threads: conversations that last for several runs, and the questions that are open in them.

An adapter puts the fact `thread` on the steps that read or write a conversation. The fact `turn`
marks the steps at which the agent stops for a person, and those at which it continues.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from runback.core.log.entries import StepRecord

TAG: Final = "thread"
"""The tag with which a user puts a run in a thread. A search for it also finds the facts."""

# The values of the fact "turn".
ASKS: Final = "asks"
CONTINUES: Final = "continues"


def threads_of(steps: Iterable[StepRecord]) -> list[str]:
    """Returns the threads that these steps read or wrote, in order of first use."""
    return list(dict.fromkeys(step.facts["thread"] for step in steps if "thread" in step.facts))


def open_questions(steps: Iterable[StepRecord]) -> list[StepRecord]:
    """Returns the steps that asked a person, and after which their thread did not continue."""
    questions: list[StepRecord] = []
    for step in steps:
        turn = step.facts.get("turn")
        if turn == ASKS:
            questions.append(step)
        elif turn and questions:
            thread = step.facts.get("thread")
            questions = [asked for asked in questions if asked.facts.get("thread") != thread]
    return questions


def takes_a_turn(steps: Iterable[StepRecord], thread: str) -> bool:
    """Whether these steps move the thread on, and do not only read it."""
    return any("turn" in step.facts and step.facts.get("thread") == thread for step in steps)
