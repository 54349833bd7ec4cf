"""The garbage collector can close a dropped stream in any thread, in the middle of anything."""

import contextvars
import gc
import subprocess
import sys
import threading

import runback
from runback.runtime.state.task import current_task
from runback.store import open_store


def test_a_stream_that_is_collected_in_the_middle_of_a_commit_waits_for_no_lock(
    journal, monkeypatch
):
    database, hooks = open_store().database, []
    write = database.write
    monkeypatch.setattr(database, "write", lambda s: (hooks and hooks.pop()(), write(s))[1])

    @runback.step
    def numbers():
        yield 1
        yield 2

    @runback.agent
    def agent():
        run, is_held, is_collected = current_task().run, *events
        cycle = [numbers()]
        cycle += [cycle, next(cycle[0])]

        def begin_a_step():
            """As one does that has to commit: it holds the lock, and waits for its turn."""
            with run.control.lock:
                is_held.set()
                in_time.append(is_collected.wait(10))

        def collect():
            other.start()
            is_held.wait(60)
            held.clear()
            gc.collect()
            is_collected.set()

        other, held, cycle = threading.Thread(target=begin_a_step), [cycle], None
        runback.step(lambda: hooks.append(collect), name="read")()
        other.join()

    events, in_time = (threading.Event(), threading.Event()), []
    agent()
    assert in_time == [True]
    stream = journal.show("last").steps[0]
    assert (stream.status, stream.output) == ("ok", [1])


def test_a_stream_that_is_collected_leaves_the_context_alone(journal):
    variable = contextvars.ContextVar("variable", default="as it was")

    @runback.step
    def numbers():
        try:
            yield 1
        finally:
            closed.append(variable.set("changed"))

    @runback.agent
    def agent():
        cycle = [numbers()]
        cycle += [cycle, next(cycle[0])]
        del cycle
        gc.collect()
        return variable.get()

    closed = []
    assert agent() == "as it was"
    assert closed


def test_a_streaming_agent_that_is_collected_in_a_transaction_leaves_it_alone(write, journal):
    source = """
        import gc, runback
        from runback.store import open_store

        @runback.agent
        def chat():
            yield 1
            yield 2

        gc.disable()
        cycle = [chat()]
        cycle += [cycle, next(cycle[0])]
        del cycle
        connection = open_store().database._connection
        connection.set_trace_callback(lambda sql: sql == "COMMIT" and gc.collect())
        runback.agent(lambda: None, name="other")()
    """
    subprocess.run([sys.executable, write("agent.py", source)], check=True, timeout=120)
    assert [(run.name, run.status) for run in journal.runs()] == [("other", "ok"), ("chat", "ok")]
