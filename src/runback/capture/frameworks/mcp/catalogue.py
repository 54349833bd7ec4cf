"""What servers say about themselves: their handshakes, and their lists of tools.

Clients cache these responses, so whether a run asks for one depends on what its process did
earlier. They are therefore not steps. Each run stores them as notes, even if an earlier run fetched
them, and a replay gets its responses from the notes as often as it asks. So does a fork, until it
has really sent the server a call that may change its lists. From then on it asks the server.
"""

from __future__ import annotations

import os
from copy import deepcopy
from typing import Any
from weakref import WeakSet

from runback.capture.framework_api.state import RunContext, RunLocal
from runback.core.log.diagnostics import Gap
from runback.core.outcome import Outcome

_TOPIC = "mcp"

_open: WeakSet[Catalogue] = WeakSet()
_latest: dict[str, dict[str, Any]] = {}
"""The responses of each server. A client may list tools on one connection and call on another."""


class Catalogue:
    """The responses that are known on one connection.

    They are kept by question: the method, followed by the cursor for any page but the first.
    """

    def __init__(self, server: str | None) -> None:
        self.server = server or f"unnamed {os.urandom(4).hex()}"
        self.responses: dict[str, Any] = dict(_latest.get(self.server, ()))
        if server:
            _latest[server] = self.responses
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)

    def tool(self, name: str) -> dict[str, Any] | None:
        pages = (page for asked, page in self.responses.items() if asked.startswith("tools/list"))
        tools = (tool for page in pages for tool in page.get("tools", ()))
        return next((tool for tool in tools if tool.get("name") == name), None)

    def add(self, run: RunContext | None, question: str, response: Outcome) -> None:
        if response.error is None:
            if question == "tools/list":
                for page in [asked for asked in self.responses if asked.startswith("tools/list ")]:
                    del self.responses[page]
            self.responses[question] = deepcopy(response.value)
        if run:
            note(run, self.server, question, response)

    def store_in(self, run: RunContext) -> None:
        """Stores in the run the responses that were fetched before it, or by another run."""
        for question, value in self.responses.copy().items():
            if (self.server, question) not in _responses_of(run).noted:
                note(run, self.server, question, Outcome(value), is_inherited=True)


def is_listed(tool: str) -> bool:
    """Whether a server that is connected has a tool of this name."""
    return any(catalogue.tool(tool) for catalogue in list(_open))


def store_open_connections(run: RunContext) -> None:
    """Stores what is cached, since a run may show its model a list and never call the server."""
    for catalogue in list(_open):
        catalogue.store_in(run)


def note(
    run: RunContext, server: str, question: str, response: Outcome, *, is_inherited: bool = False
) -> None:
    _responses_of(run).noted.add((server, question))
    outcome = {"error": response.error} if response.error else {"result": deepcopy(response.value)}
    run.recorder.note(
        _TOPIC, {"server": server, "question": question, "inherited": is_inherited, **outcome}
    )


def recorded(run: RunContext, server: str, question: str) -> Outcome | None:
    """Returns the next recorded response to this question. The last one is repeated."""
    with run.control.lock:
        responses = _responses_of(run).of_server(server).get(question)
        if not responses:
            return None
        item = responses.pop(0) if len(responses) > 1 else responses[0]
    return Outcome(deepcopy(item.get("result")), item.get("error"))


def note_change(run: RunContext, server: str) -> None:
    """Notes that the run has really made a call that may change what the server lists."""
    _responses_of(run).changed_servers.add(server)


def has_changed(run: RunContext, server: str) -> bool:
    return server in _responses_of(run).changed_servers


def require_live_server(run: RunContext, server: str, need: str) -> None:
    """Stops an offline replay, which may not reach the server."""
    if run.mode.is_frozen or run.mode.is_sealed:
        run.control.refuse(
            Gap(None, None, f"{need} of the MCP server {server} is not in the recording")
        )


class _RunResponses:
    """The responses that a run has stored, and those in the recording that it follows."""

    def __init__(self, run: RunContext) -> None:
        self.noted: set[tuple[str, str]] = set()
        self.changed_servers: set[str] = set()
        self._unmatched: dict[str, dict[str, list[Any]]] = {}
        self._matched: dict[str, dict[str, list[Any]]] = {}
        if run.replayer:
            recording = run.replayer.recording
            notes = (note for note in recording.timeline.notes if note.topic == _TOPIC)
            for item in (item for note in notes for item in recording.value(note.items)):
                questions = self._unmatched.setdefault(item["server"], {})
                responses = questions.setdefault(item["question"], [])
                # A response that the run fetched itself is newer than one that it inherited.
                responses[:] = [*(old for old in responses if not old["inherited"]), item]

    def of_server(self, server: str) -> dict[str, list[Any]]:
        """Returns the responses of a server. A server that has moved is matched by order of use."""
        if server not in self._matched:
            name = server if server in self._unmatched else next(iter(self._unmatched), "")
            self._matched[server] = self._unmatched.pop(name, {})
        return self._matched[server]


_by_run: RunLocal[_RunResponses] = RunLocal()


def _responses_of(run: RunContext) -> _RunResponses:
    with run.control.lock:
        if run not in _by_run:
            _by_run[run] = _RunResponses(run)
        return _by_run[run]
