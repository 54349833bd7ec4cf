"""Checking what an agent said."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.records import Run
from runback.experiments import rerun
from runback.journal.reading import Command, Reading, words_of
from runback.launch.supervision import Output
from runback.runtime.base.specs import Job

if TYPE_CHECKING:
    from runback.reports.claims import Claims


class Claiming(Reading):
    def claims(
        self,
        run: Run | str,
        *,
        live: bool = False,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
    ) -> Claims:
        """Sets the run's `claim()`s, and the facts in its final answer, against its receipts.

        That runs nothing. With `live` they are also set against today's answers, by a live replay
        that takes the other options as `replay` does.
        """
        from runback.reports.claims import check_claims

        recording, diagnostics = self._find(run)._recording, None
        if live:
            job = Job(store=self.url, source=recording.id, command=words_of(command), is_live=True)
            rerun.require_consent(job, recording, yes=yes)
            local = rerun.local_agent(job, recording, agent)
            diagnostics = rerun.rerun(job, recording, local, stdout).diagnostics
        elif command or agent:
            raise Error(
                "Only a live check runs the agent, so the command or agent would not be used.",
                "Add --live, or live=True from Python.",
            )
        return check_claims(recording, self._cited, diagnostics)

    def _cited(self, run: str) -> Recording | None:
        return self._find(run)._recording if self._store.run(run) else None
