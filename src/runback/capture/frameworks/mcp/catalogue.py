"""What servers say about themselves: their handshakes, and their lists of tools.

Clients keep these, so whether a run asks for one depends on what its process did earlier. They
are therefore no steps. Each run holds them as notes, whoever asked, and a replay is answered from
those as often as it asks.
"""

from __future__ import annotations

import os
from copy import deepcopy
from typing import Any
from weakref import WeakSet

from runback.core.log.diagnostics import Gap
from runback.core.outcome import Outcome
from runback.runtime.state.run import RunContext, RunLocal

_TOPIC = "mcp"

_open: WeakSet[Catalogue] = WeakSet()
_latest: dict[str, dict[str, Any]] = {}
"""By server. A client may list the tools on one connection, and call them on another."""


class Catalogue:
    """What is known on one connection, by question: a method, and the cursor of a later page."""

    def __init__(self, server: str | None) -> None:
        self.server = server or f"unnamed {os.urandom(4).hex()}"
        self.answers: dict[str, Any] = dict(_latest.get(self.server, ()))
        if server:
            _latest[server] = self.answers
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)

    def tool(self, name: str) -> dict[str, Any] | None:
        pages = (page for asked, page in self.answers.items() if asked.startswith("tools/list"))
        tools = (tool for page in pages for tool in page.get("tools", ()))
        return next((tool for tool in tools if tool.get("name") == name), None)

    def learn(self, run: RunContext | None, question: str, answer: Outcome) -> None:
        if answer.error is None:
            if question == "tools/list":
                for page in [asked for asked in self.answers if asked.startswith("tools/list ")]:
                    del self.answers[page]
            self.answers[question] = deepcopy(answer.value)
        if run:
            note(run, self.server, question, answer)

    def hold_in(self, run: RunContext) -> None:
        """Gives the run what was learnt before it, or beside it."""
        for question, value in self.answers.copy().items():
            if (self.server, question) not in _holdings(run).noted:
                note(run, self.server, question, Outcome(value), is_inherited=True)


def is_listed(tool: str) -> bool:
    """Whether a server that is connected has a tool of this name."""
    return any(catalogue.tool(tool) for catalogue in list(_open))


def hold_open_connections(run: RunContext) -> None:
    """A run may show a kept list to its model and never speak to the server."""
    for catalogue in list(_open):
        catalogue.hold_in(run)


def note(
    run: RunContext, server: str, question: str, answer: Outcome, *, is_inherited: bool = False
) -> None:
    _holdings(run).noted.add((server, question))
    outcome = {"error": answer.error} if answer.error else {"result": deepcopy(answer.value)}
    run.recorder.note(
        _TOPIC, {"server": server, "question": question, "inherited": is_inherited, **outcome}
    )


def recorded(run: RunContext, server: str, question: str) -> Outcome | None:
    """The recording's next answer to this question. The last one is given again and again."""
    with run.control.lock:
        answers = _holdings(run).about(server).get(question)
        if not answers:
            return None
        item = answers.pop(0) if answers[1:] else answers[0]
    return Outcome(deepcopy(item.get("result")), item.get("error"))


def require_world(run: RunContext, server: str, need: str) -> None:
    """Stops a run that may not reach the server."""
    if run.mode.is_frozen:
        run.control.refuse(
            Gap(None, None, f"{need} of the MCP server {server} is not in the recording")
        )


class _Holdings:
    def __init__(self, run: RunContext) -> None:
        self.noted: set[tuple[str, str]] = set()
        self._unclaimed: dict[str, dict[str, list[Any]]] = {}
        self._claimed: dict[str, dict[str, list[Any]]] = {}
        if run.replayer:
            recording = run.replayer.recording
            notes = (note for note in recording.timeline.notes if note.topic == _TOPIC)
            for item in (item for note in notes for item in recording.value(note.items)):
                questions = self._unclaimed.setdefault(item["server"], {})
                answers = questions.setdefault(item["question"], [])
                # What the run asked for itself is newer than what it was handed.
                answers[:] = [*(old for old in answers if not old["inherited"]), item]

    def about(self, server: str) -> dict[str, list[Any]]:
        """Where a server lives is a condition of the run, so one that moved is found by order."""
        if server not in self._claimed:
            name = server if server in self._unclaimed else next(iter(self._unclaimed), "")
            self._claimed[server] = self._unclaimed.pop(name, {})
        return self._claimed[server]


_by_run: RunLocal[_Holdings] = RunLocal()


def _holdings(run: RunContext) -> _Holdings:
    with run.control.lock:
        if run not in _by_run:
            _by_run[run] = _Holdings(run)
        return _by_run[run]
