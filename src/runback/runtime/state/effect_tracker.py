"""Collects the steps taken in a part of a run that may have to be taken back."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runback.runtime.base.concurrency import POLL_INTERVAL, Concurrency

if TYPE_CHECKING:
    from runback.runtime.state.call import Call
    from runback.runtime.state.run import Session


class EffectTracker:
    def __init__(self) -> None:
        self.calls: dict[int, Call | None] = {}
        """Each step's number, with its call if it is an effect."""
        self.start = 0
        """For an attempt: its first step."""
        self.is_closed = False
        """Once it is, a task that was left running in there may begin no more effects."""

    async def close(self, session: Session, io: Concurrency) -> None:
        """Waits for the effects in flight, since an undo must not overtake its effect. A sync
        caller cannot wait for its own event loop."""
        self.is_closed = True
        while not io.blocks_loop:
            with session.lock:
                if not any(
                    step.is_effect and step.number in self.calls and not step.is_suspended
                    for step in session.running
                ):
                    return
            await io.waiter().wait(POLL_INTERVAL)
