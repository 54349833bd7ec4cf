"""Looking for a tool's function changes nothing that the agent can see, and costs it little."""

import cProfile
import inspect
import pstats
import sys
import traceback

import runback
from runback.capture.functions import search
from tests.support.tool_loop import loop, script, tool_steps


def test_the_agent_sees_the_same_function_and_traceback_as_without_runback(journal, server):
    def divide_up(whole, /, parts=2, *, exact=False):
        """Divides."""
        return whole / parts

    def dispatch(name, given):
        seen = [inspect.signature(divide_up), inspect.getsource(divide_up), divide_up.__doc__]
        try:
            return divide_up(given["whole"], parts=given["parts"])
        except ZeroDivisionError:
            return f"{seen} {divide_up.__code__.co_varnames} {traceback.format_exc()}"

    script(server, ("divide_up", {"whole": 1, "parts": 0}))
    code, unrecorded = divide_up.__code__, loop(server, dispatch)
    agent = runback.agent(lambda: loop(server, dispatch))
    assert agent() == unrecorded
    assert [step.status for step in tool_steps(journal)] == ["error"]
    assert journal.replay("last", agent=agent).verdict == "match"
    assert divide_up.__code__ is code


def test_a_profiler_and_a_tracer_see_the_tool_and_stay_in_place(journal, server):
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    lines = set()

    def trace(frame, event, _):
        if frame.f_code.co_name == "fibonacci":
            lines.add(frame.f_lineno - fibonacci.__code__.co_firstlineno)
            return trace

    script(server, [("fibonacci", {"n": 10}), ("fibonacci", {"n": 5})])
    agent = runback.agent(lambda: loop(server, lambda name, given: fibonacci(**given)))
    earlier, profile = sys.gettrace(), cProfile.Profile()
    sys.settrace(trace)
    try:
        assert profile.runcall(agent) == "55 | 5"
        assert sys.gettrace() is trace
    finally:
        sys.settrace(earlier)
    assert [step.output for step in tool_steps(journal)] == [55, 5]
    assert lines == {0, 1}
    # Only the two calls from the loop pass through Runback, and none of the 190 recursive ones.
    counts = {key[2]: stats[1] for key, stats in pstats.Stats(profile).stats.items()}
    assert counts["_on_call"] == 2


def test_the_heap_is_not_searched_at_every_call_of_a_remote_tool(journal, server, monkeypatch):
    def never_called(parcel_code):
        """It has the tool's parameter, so it is a guess."""

    searches, find = [], search.find_candidates
    monkeypatch.setattr(search, "find_candidates", lambda *key: searches.append(key) or find(*key))
    script(server, *[("track_remotely", {"parcel_code": n}) for n in range(6)])
    runback.agent(lambda: loop(server, lambda name, given: "on its way"))()
    assert [step.facts.get("inferred") for step in tool_steps(journal)] == [True] * 6
    assert len(searches) == 3
