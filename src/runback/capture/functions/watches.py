"""What a run knows about its tools' functions. The session's lock guards all of it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import TypeAlias

from runback.capture.functions import interception, search
from runback.capture.functions.found_call import FoundCall
from runback.capture.functions.interception import Handler
from runback.capture.functions.open_call import OpenCall
from runback.capture.functions.search import Candidate
from runback.core import found_tools
from runback.runtime import hooks
from runback.runtime.scope import Scope, outside
from runback.runtime.session import Session

Key: TypeAlias = tuple[str, frozenset[str]]
"""A tool's name, and the names of the arguments in a call of it."""


@dataclass(eq=False)
class Watch:
    """The wait for the function that carries out one open call."""

    call: OpenCall
    handler: Handler
    candidates: list[Candidate] = field(default_factory=list)
    intercepted: list[tuple[FunctionType, CodeType]] = field(default_factory=list)
    steps: list[FoundCall] = field(default_factory=list)
    """There is more than one if the agent tries the tool again."""
    misses: int = 0
    """How often a candidate was called with other arguments."""

    @property
    def key(self) -> Key:
        return self.call.name, frozenset(self.call.arguments)

    @property
    def is_governed(self) -> bool:
        """Whether the settings ask for an approval or a scope."""
        return self.call.scope.session.settings.tool(self.call.name).governs

    def intercept(self) -> None:
        self.release()
        for candidate in self.candidates:
            if function := candidate.reference():
                interception.intercept(function, candidate.code, self.handler)
                self.intercepted.append((function, candidate.code))

    def release(self) -> None:
        while self.intercepted:
            interception.release(*self.intercepted.pop(), self.handler)

    def is_surely_the_tool(self, candidate: Candidate) -> bool:
        """Whether any call of this function is a call of the tool, whatever its arguments."""
        takes_any = bool(candidate.code.co_flags & inspect.CO_VARKEYWORDS)
        return candidate.is_certain and (
            takes_any or search.takes_by_name(candidate.code, self.key[1])
        )

    def is_beside(self, scope: Scope) -> bool:
        """Whether code in this scope runs where the model was called, and not inside a step that
        began since: that of a framework's adapter, say, or of another tool."""
        here, there = scope.step, self.call.scope.step
        while here and here.is_over:
            here = here.parent
        # A replay enters a read that calls a model, and sees the answer. It enters no effect.
        while there and there.is_over and not there.is_effect:
            there = there.parent
        return here is there


class RunTools:
    def __init__(self, session: Session) -> None:
        self.watches: dict[OpenCall, Watch] = {}
        self.confirmed: set[tuple[str, str]] = set()
        self.rejected: set[tuple[str, str]] = set()
        """The guesses, as a tool's name and a function's, that have proved right or wrong."""
        self.in_progress: list[FoundCall] = []
        self.writers: dict[str, FoundCall] = {}
        """For each file, the found tool that last wrote it."""
        self._candidates: dict[Key, list[Candidate]] = {}
        self._recreated: set[str] = set()
        """The tools whose functions are made anew for each turn."""
        recorded = session.turns.mode.recording.receipts if session.turns else ()
        self._recorded = found_tools.functions_by_tool(recorded)

    def begin(self, watch: Watch, *, search_again: bool = False) -> None:
        self.watches[watch.call] = watch
        candidates = self._candidates_for(watch.key, search_again)
        if watch.is_governed:
            # An approval cannot rest on a guess. With no function, the model's answer is held.
            candidates = list(filter(watch.is_surely_the_tool, candidates))
            watch.call.is_gate_certain = bool(candidates)
        watch.candidates = candidates
        watch.intercept()

    def end(self, call: OpenCall) -> Watch | None:
        watch = self.watches.pop(call, None)
        if watch is None:
            return None
        watch.release()
        if not (watch.steps or watch.misses):
            # None of the candidates was called, so there may be a newer one.
            _lasting.pop(watch.key, None)
            if any(each.is_local for each in watch.candidates):
                self._recreated.add(call.name)
        return watch

    def _candidates_for(self, key: Key, search_again: bool) -> list[Candidate]:
        tool = key[0]
        known = self._candidates.get(key)
        if known is None and not self._recorded:
            known = _found_by_earlier_run(key)
        is_stale = known is None or not all(each.reference() for each in known)
        if known is None or is_stale or search_again or tool in self._recreated:
            with outside():
                known = search.find_candidates(*key)
            if known and all(each.is_certain and not each.is_local for each in known):
                _lasting[key] = [(each, each.binding()) for each in known]
        self._candidates[key] = known
        recorded = self._recorded.get(tool)
        if recorded is not None and not recorded:
            return []
        # The run keeps the function that it found, unless that has been renamed since.
        known = [each for each in known if each.name in (recorded or ())] or known
        return [each for each in known if (tool, each.name) not in self.rejected]


runs: dict[Session, RunTools] = {}
_lasting: dict[Key, list[tuple[Candidate, tuple[int, int]]]] = {}
"""What later runs in this process need not look for again."""


def _found_by_earlier_run(key: Key) -> list[Candidate] | None:
    found = _lasting.get(key)
    if found and all(candidate.binding() == binding for candidate, binding in found):
        return [candidate for candidate, _ in found]
    return None


def tools_of(session: Session) -> RunTools:
    if session not in runs:
        runs[session] = RunTools(session)
    return runs[session]


def _forget(session: Session) -> None:
    """Open calls are concluded after this, and the last of them forgets the run."""
    if session in runs and not runs[session].watches:
        del runs[session]


hooks.on_finish.append(_forget)
