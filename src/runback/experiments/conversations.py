"""Prepares a fork in which the user's own agent has an imported conversation again."""

from __future__ import annotations

import re

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.providers.supplied import conversation_of
from runback.runtime.base.specs import ForkSpec

PLACEHOLDER = "{input}"
RECORDED_ARGUMENTS = "{args}"
"""In a gate's command, this word stands for the arguments with which a run was recorded."""
_WHOLE_ARGUMENT = re.compile(r"(--?[\w-]+=)?\{input\}")
_MAX_ARGUMENT_BYTES = 100_000


def is_conversation(recording: Recording, command: tuple[str, ...]) -> bool:
    """Whether a fork with this command plays the run's conversation to the user's agent."""
    return bool(command and recording.launch.imported)


def is_read_in(fork: Recording, tool: str) -> bool:
    """Whether the agent that had the conversation, or its settings, label this tool as a read."""
    calls = [step for step in fork.records if step.name == tool]
    if calls:
        return not any(step.effect for step in calls)
    return not fork.settings.is_effect(tool, True)


def first_step(recording: Recording) -> int:
    if not recording.records:
        raise Error(f"Run {recording.id} has no steps to fork.", "Choose another run.")
    return recording.records[0].number


def require_playable(recording: Recording, change: Change) -> None:
    """Refuses a change that needs the agent to have made the recording itself."""
    given = {
        "`at=` after its first step": change.at != first_step(recording),
        "`result=`": change.result is not None,
        "`state=`": change.state,
        "`refresh=`": change.refresh,
        "`allow_effects=True`": change.allow_effects,
    }
    for name, is_given in given.items():
        if is_given:
            raise Error(
                f"Run {recording.id} was imported, so your agent has its conversation from the "
                f"start, and the fork cannot take {name}.",
                "Leave that out, or fork the run without a command.",
            )


def with_conversation(spec: ForkSpec, recording: Recording) -> ForkSpec:
    """Starts the fork at the beginning, and puts the user's first turn into the command."""
    change = replace(spec.change, at=first_step(recording))
    require_playable(recording, change)
    # The first turn is the only argument that an imported run has.
    words = tuple(PLACEHOLDER if word == RECORDED_ARGUMENTS else word for word in spec.command)
    spec = replace(spec, change=change, command=words, from_checkpoint=False)
    if not any(PLACEHOLDER in word for word in spec.command):
        return spec
    turns = conversation_of(recording).turns
    if not turns:
        hint = f"Leave {PLACEHOLDER} out of the command."
        raise Error(f"Run {recording.id} does not show what the user asked.", hint)
    command = tuple(_filled(word, turns[0].text) for word in spec.command)
    return replace(spec, command=command, has_first_turn=True)


def _filled(word: str, text: str) -> str:
    """Recorded text is only ever a whole argument, so that it cannot become code or an option."""
    if PLACEHOLDER not in word:
        return word
    if not _WHOLE_ARGUMENT.fullmatch(word):
        raise Error(
            f"{PLACEHOLDER} is only a part of an argument, where recorded text could run as code.",
            f"Write it as an argument of its own, or as --NAME={PLACEHOLDER}.",
        )
    filled = word.replace(PLACEHOLDER, text)
    is_option = word == PLACEHOLDER and text.startswith("-")
    if is_option or "\0" in text or len(text.encode()) > _MAX_ARGUMENT_BYTES:
        raise Error(
            "The user's first turn cannot be an argument: it begins with a dash, holds a NUL, or "
            "is too long.",
            "Have the agent read it from standard input.",
        )
    return filled
