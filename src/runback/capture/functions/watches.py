"""What a run knows about its tools' functions. The run's lock guards all of it."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType
from typing import TypeAlias

from runback.capture.functions import search
from runback.capture.functions.discovered_call import DiscoveredCall
from runback.capture.functions.open_call import OpenCall
from runback.capture.functions.search import Candidate
from runback.core.log import found_tools
from runback.runtime.base import interception
from runback.runtime.base.context import unrecorded
from runback.runtime.base.interception import Handler
from runback.runtime.pipeline.definitions import decorated_code, decorated_names
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext

_PROCESS_POOLS = (
    *("concurrent.futures.process", "multiprocessing.context", "joblib"),
    *("celery", "rq", "dramatiq", "ray", "distributed"),
)

_MAX_IDENTICAL_SEARCHES = 3
"""A tool is taken to have no Python function once this many searches in a row have found the same
guesses, none of which was called. A remote tool would otherwise cost a heap search at each call."""

Key: TypeAlias = tuple[str, frozenset[str]]
"""A tool's name, and the names of the arguments in a call of it."""


@dataclass(eq=False)
class Watch:
    """The functions that are intercepted for one open call, and what has called them so far."""

    call: OpenCall
    handler: Handler
    candidates: list[Candidate] = field(default_factory=list)
    intercepted: list[tuple[FunctionType, CodeType]] = field(default_factory=list)
    steps: list[DiscoveredCall] = field(default_factory=list)
    """The steps that carried the call out. There are several if the agent retries the tool."""
    misses: int = 0
    """How often a candidate was called with other arguments."""
    is_taken_inside_step: bool = False
    """Whether a candidate was called inside another step, such as a framework adapter's."""

    @property
    def key(self) -> Key:
        return self.call.name, frozenset(self.call.arguments)

    @property
    def is_governed(self) -> bool:
        """Whether the settings ask for an approval or a scope."""
        return self.call.task.run.settings.tool(self.call.name).has_policy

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

    def is_beside(self, task: TaskContext) -> bool:
        """Whether this task runs in the step in which the model was called.

        It does not if it is inside a step that began later, such as a framework adapter's or
        another tool's.
        """
        here = task.step
        there = self.call.task.step
        while here and here.is_over:
            here = here.parent
        # A replay enters a read that calls a model, and sees the response. It enters no effect.
        while there and there.is_over and not there.is_effect:
            there = there.parent
        return here is there


@dataclass
class _SearchResult:
    candidates: list[Candidate]
    repeats: int = 1
    """How many searches in a row have given these same guesses."""
    is_outdated: bool = False


class RunTools:
    """One run's open watches, and what the run has learnt about each tool's function."""

    def __init__(self, run: RunContext) -> None:
        self.watches: dict[OpenCall, Watch] = {}
        self.confirmed: set[tuple[str, str]] = set()
        self.rejected: set[tuple[str, str]] = set()
        """The guesses, as a tool's name and a function's, that have proved right or wrong."""
        self.in_progress: list[DiscoveredCall] = []
        self.writers: dict[str, DiscoveredCall] = {}
        """For each file, the discovered tool that last wrote it."""
        self._searches: dict[Key, _SearchResult] = {}
        self._missed: set[str] = set()
        """The tools that were once called without any candidate being called."""
        recorded = run.replayer.recording.records if run.replayer else ()
        self._recorded: dict[str, set[str]] = {}
        """For each tool, the functions that took its calls in the recording."""
        self._inferred: set[str] = set()
        for step in recorded:
            if found_tools.is_found(step):
                self._recorded.setdefault(step.name, set()).add(step.facts["function"])
            elif found_tools.is_inferred(step):
                self._inferred.add(step.name)

    def begin(self, watch: Watch, *, search_again: bool = False) -> None:
        """Intercepts the candidates for an open call."""
        self.watches[watch.call] = watch
        if search_again:
            self._searches.pop(watch.key, None)
            self._missed.add(watch.call.name)
        watch.candidates = self._candidates_for(watch)
        if watch.is_governed and not search_again:
            watch.call.is_function_certain = self._will_be_called(watch)
        watch.intercept()

    def _will_be_called(self, watch: Watch) -> bool:
        """Whether an approval can wait for the function's call. If not, the response is held.

        A function may have the tool's name and never be used, or be sent to another process.
        """
        if not sys.modules.keys().isdisjoint(_PROCESS_POOLS):
            return False
        for each in watch.candidates:
            if each.is_defined and watch.is_surely_the_tool(each):
                has_been_called = (watch.call.name, each.name) in self.confirmed
                return has_been_called or each.is_listed or search.is_called_by_name(each)
        return False

    def end(self, call: OpenCall) -> Watch | None:
        """Releases the candidates of a call that has closed, and returns its watch."""
        watch = self.watches.pop(call, None)
        if watch is None:
            return None
        watch.release()
        last = self._searches.get(watch.key)
        if last and watch.steps:
            last.repeats = 1
        if watch.candidates and not (watch.steps or watch.misses or watch.is_taken_inside_step):
            # None of the candidates was called, so there may be a newer or a better one.
            self._missed.add(call.name)
            if last:
                last.is_outdated = True
        return watch

    def _was_inferred(self, call: OpenCall) -> bool:
        """Whether the recording discovered no function for this call, so that a replay must not."""
        replayer = call.task.run.replayer
        if replayer is None or call.name not in self._inferred:
            return False
        if call.name not in self._recorded:
            return True
        steps = (step for step in replayer.mode.matcher.unmatched() if step.name == call.name)
        same = (s for s in steps if replayer.mode.recording.tree_or_none(s.input) == call.arguments)
        step = next(same, None)
        return step is not None and not found_tools.is_found(step)

    def _search(self, watch: Watch) -> list[Candidate]:
        with unrecorded():
            if watch.call.name in decorated_names:
                return _plain_namesakes(watch)
            if not (watch.is_governed or watch.call.name in self._missed):
                quick = search.find_at_top_level(*watch.key)
                recorded = self._recorded.get(watch.call.name)
                if quick and (not recorded or quick[0].name in recorded):
                    return quick
            return search.find_candidates(*watch.key)

    def _is_reusable(self, last: _SearchResult, tool: str) -> bool:
        if not all(each.reference() for each in last.candidates):
            return False
        if last.repeats >= _MAX_IDENTICAL_SEARCHES:
            return True
        may_be_recreated = tool in self._missed and any(each.is_local for each in last.candidates)
        return not (last.is_outdated or may_be_recreated)

    def _candidates_for(self, watch: Watch) -> list[Candidate]:
        tool = watch.call.name
        if self._was_inferred(watch.call):
            return []
        last = self._searches.get(watch.key)
        if last and self._is_reusable(last, tool):
            known = last.candidates
        else:
            known = self._search(watch)
            result = self._searches[watch.key] = _SearchResult(known)
            if last and last.candidates == known and not any(each.is_named for each in known):
                result.repeats = last.repeats + 1
        # The run keeps the function that it found, unless that has been renamed since.
        known = [each for each in known if each.name in self._recorded.get(tool, ())] or known
        return [each for each in known if (tool, each.name) not in self.rejected]


def _plain_namesakes(watch: Watch) -> list[Candidate]:
    """Returns the plain functions that may be a tool under whose name a function is decorated.

    The decorated function is nearly always the tool, so only a rule justifies a search of the heap.
    A function that mentions the name is taken to pass the call on to the decorated function.
    """
    tool = watch.call.name
    find = search.find_candidates if watch.is_governed else search.named_at_top_level
    names = {tool, *decorated_names[tool]}
    return [
        replace(each, is_certain=False)
        for each in find(*watch.key)
        if each.is_named
        and each.code not in decorated_code
        and names.isdisjoint((*each.code.co_names, *each.code.co_freevars))
    ]


runs: dict[RunContext, RunTools] = {}


def forget(run: RunContext) -> None:
    """Drops a finished run's state. A run with open calls is dropped when the last one closes."""
    if run in runs and not runs[run].watches:
        del runs[run]
