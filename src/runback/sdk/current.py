"""`current`: what an agent can ask about the run and the step that it is in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from runback.core.stored_names import stored_as
from runback.core.values.hashing import digest_of
from runback.runtime.pipeline.records import idempotency_key
from runback.runtime.state.task import current_task


@stored_as("runback.runtime.scope:Current")
@dataclass(frozen=True)
class Current:
    """The run and the step that the calling code is in.

    Attributes:
        id: The run's id. A replay sees the recorded run's, and so does a fork before its position.
        step: The number of the innermost step, or None outside any step.
        key: An idempotency key for this step. It is the same when the step is retried or resumed,
            and new in a fork or after a rollback.
        tags: The run's tags.
        identity: On whose behalf the run acts, if that was given.
        parent: The id of the run that this one was forked from.
    """

    id: str
    step: int | None
    key: str
    tags: Mapping[str, str]
    identity: str | None
    parent: str | None

    def give(self) -> str | None:
        """Makes a token to send along with a message to another run of the group.

        Returns:
            A token that stands for the running effect, and is the same when that is resumed. None
            unless the run is in a group.

        Raises:
            Error: If it is called outside an effect.
        """
        from runback.runtime.extensions.groups.membership import give

        return give()

    def take(self, token: str | None) -> None:
        """Records that the running step consumes a message from another run of the group.

        Before the run's first step, the whole run consumes the message.

        Args:
            token: What the sender's `give()` returned. None does nothing.

        Raises:
            Undone: If the step that sent the message has been rolled back.
            Error: If the token is not valid, or this is called between steps.
        """
        from runback.runtime.extensions.groups.membership import take

        take(token)


def current() -> Current:
    """Describes the run and the step that the calling code is in.

    Returns:
        The description. Outside a run only its `key` has a value, a new one each time, so that a
        decorated function still works as a plain call.
    """
    task = current_task()
    if task is None:
        return Current("", None, os.urandom(16).hex(), MappingProxyType({}), None, None)
    run = task.run
    step = task.step
    opening = run.opening
    run_id = run.mode.run_id()
    if step:
        key = idempotency_key(run, step)
    else:
        key = digest_of(f"{run_id} {run.mode.epoch()}".encode())[1:17].hex()
    return Current(
        id=run_id,
        step=step.number if step else None,
        key=key,
        tags=MappingProxyType(opening.tags),
        identity=opening.identity,
        parent=opening.branch.run if opening.branch and run_id == opening.run else None,
    )
