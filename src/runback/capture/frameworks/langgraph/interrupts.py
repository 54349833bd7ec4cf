"""LangGraph's `interrupt()`, and the answers that `Command(resume=...)` gives to it.

Each question is a `checkpoint` step named `interrupt`, and each answer is a `human` step. The
program supplies the answer, so the answer is a part of that step's input and a replay compares it.
It is the step's result too, which a fork can replace.

LangGraph hands out a node's answers by counting its calls of `interrupt()`. A replayed step does
not make its calls, so they are counted while it is recorded, and made for it when it is replayed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from runback.capture.framework_api.state import (
    Call,
    RunContext,
    RunLocal,
    StepObserver,
    StepState,
    TaskContext,
    current_task,
    declare_question,
    has_capture_version,
    record_marker,
    thread_facts,
)
from runback.capture.framework_api.tools import Tree, Undecodable, patch
from runback.capture.frameworks.langgraph.threads import address
from runback.core.codec import encode_checked
from runback.core.log.facts import Facts
from runback.core.log.threads import ASKS, CONTINUES

_INTERRUPT = "__interrupt__"
_QUESTIONS = "_runback_questions"

_observed: RunLocal[bool] = RunLocal()


def hook() -> None:
    declare_question(_graph_interrupt())
    loop = import_module("langgraph.pregel._loop").PregelLoop
    patch(loop, "_first", _start)
    patch(loop, "put_writes", _put_writes)
    patch(loop, "_suppress_interrupt", _end)
    patch(import_module("langgraph.pregel._algo"), "_scratchpad", _make_scratchpad)


def _graph_interrupt() -> type[Exception]:
    return import_module("langgraph.errors").GraphInterrupt  # type: ignore[no-any-return]


def has_asked(loop: Any) -> bool:
    """Whether this invocation of a graph has stopped for a person."""
    questions: _Questions | None = getattr(loop, _QUESTIONS, None)
    return questions is not None and questions.has_asked


class _Questions:
    """The questions of one invocation of a graph. A subgraph passes its own up to this one."""

    def __init__(self, task: TaskContext, thread: str) -> None:
        self.has_asked = False
        # A worker thread reports a node's interrupt after it has left the node's context.
        self._task = task
        self._thread = thread
        self._seen: set[str] = set()

    def ask(self, interrupt: Any) -> None:
        # With the functional API, a task and its caller both report the same interrupt.
        if interrupt.id not in self._seen:
            self._seen.add(interrupt.id)
            self.stop_for({"question": interrupt.value})

    def stop_for(self, reason: dict[str, Any]) -> None:
        self.has_asked = True
        if not self._task.run.control.is_closed and not self._task.run.mode.diagnostics.stopped:
            record_marker(self._task, _Interrupt(self._task.run, self._thread, reason))

    def answer(self, question: Any, given: Any) -> Any:
        """Returns the answer for the graph: the program's own, unless a fork has replaced it."""
        answer = record_marker(self._task, _Answer(self._task.run, self._thread, question, given))
        if answer is None or encode_checked(answer).data == encode_checked(given).data:
            return given
        return answer


class _Interrupt(Call):
    kind = "checkpoint"
    name = "interrupt"
    effect = False

    def __init__(self, run: RunContext, thread: str, reason: dict[str, Any]) -> None:
        self.input = {"thread": thread, **reason}
        self._facts = thread_facts(run, thread, ASKS)

    def facts(self, output: Any) -> Facts:
        return self._facts


class _Answer(Call):
    kind = "human"
    name = "answer"
    effect = False

    def __init__(self, run: RunContext, thread: str, question: Any, answer: Any) -> None:
        self.input = {"thread": thread, "question": question, "answer": answer}
        self._facts = thread_facts(run, thread, CONTINUES)

    def facts(self, output: Any) -> Facts:
        return self._facts

    def serialize(self, output: Any) -> Any:
        return self.input["answer"] if output is None else output

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        if result is None:
            raise Undecodable((), "LangGraph cannot resume with null")
        return super().from_override(result, recorded)


def _start(first: Callable[..., Any], loop: Any, **options: Any) -> Any:
    task = current_task()
    if task and loop.checkpointer and not loop.is_nested and has_capture_version(1, task.run):
        _observe(task.run)
        questions = _Questions(task, address(loop.checkpoint_config)[0])
        setattr(loop, _QUESTIONS, questions)
        command = loop.input
        is_command = isinstance(command, import_module("langgraph.types").Command)
        if is_command and command.resume is not None:
            loop.input = replace(command, resume=_answers(loop, questions, command.resume))
    return first(loop, **options)


def _answers(loop: Any, questions: _Questions, resume: Any) -> Any:
    """`resume` is one answer, or a dictionary with an answer for each interrupt's id."""
    asked: dict[str, Any] = {}
    for _, channel, value in loop.checkpoint_pending_writes:
        if channel == _INTERRUPT:
            asked |= {interrupt.id: interrupt.value for interrupt in _as_list(value)}
    is_id = import_module("langgraph.pregel._loop").is_xxh3_128_hexdigest
    if isinstance(resume, dict) and all(map(is_id, resume)):
        return {key: questions.answer(asked.get(key), answer) for key, answer in resume.items()}
    pending = list(loop._pending_interrupts())
    return questions.answer(asked.get(pending[0]) if len(pending) == 1 else None, resume)


def _as_list(interrupts: Any) -> list[Any]:
    return list(interrupts) if isinstance(interrupts, list | tuple) else [interrupts]


def _put_writes(
    put: Callable[..., None], loop: Any, task_id: str, writes: Any, **options: Any
) -> None:
    """Records a question before a program that streams the graph can see it."""
    questions: _Questions | None = getattr(loop, _QUESTIONS, None)
    try:
        if questions and writes and writes[0][0] == _INTERRUPT:
            for interrupt in _as_list(writes[0][1]):
                questions.ask(interrupt)
    finally:
        put(loop, task_id, writes, **options)


def _end(end: Callable[..., Any], loop: Any, kind: Any, error: Any, traceback: Any) -> Any:
    """Records a stop at `interrupt_before` or `interrupt_after`, which has no question."""
    questions: _Questions | None = getattr(loop, _QUESTIONS, None)
    try:
        if questions and isinstance(error, _graph_interrupt()) and not any(error.args):
            nodes = sorted({graph_task.name for graph_task in loop.tasks.values()})
            questions.stop_for({"breakpoint": nodes})
    finally:
        is_suppressed = end(loop, kind, error, traceback)
    return is_suppressed


def _make_scratchpad(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Counts the calls of `interrupt()` that a node makes inside its steps."""
    scratchpad = make(*args, **kwargs)
    outside = current_task()
    if outside is None:
        return scratchpad
    around_graph = list(outside.step.lineage()) if outside.step else []

    def count() -> Any:
        task = current_task()
        if task and task.step:
            for step in task.step.lineage():
                calls = step.notes.facts.get("interrupts", 0)
                step.notes.facts["interrupts"] = calls if step in around_graph else calls + 1
        return scratchpad.interrupt_counter()

    return replace(scratchpad, interrupt_counter=count)


def _observe(run: RunContext) -> None:
    with run.control.lock:
        if run.replayer and run not in _observed:
            _observed[run] = True
            run.extensions.add_observer(_SkippedInterrupts(run))


class _SkippedInterrupts(StepObserver):
    """Makes the calls of `interrupt()` that a step made in the recording, if it does not run."""

    def __init__(self, run: RunContext) -> None:
        self._run = run

    def before_result(self, step: StepState) -> None:
        if step.is_replayed:
            self.after_replay(step)

    def after_replay(self, step: StepState) -> None:
        calls = step.recorded.facts.get("interrupts", 0) if step.recorded else 0
        try:
            for _ in range(calls):
                import_module("langgraph.types").interrupt(None)
        except _graph_interrupt() as unanswered:
            self._update_id(step, unanswered.args[0][0].id)

    def _update_id(self, step: StepState, current: str) -> None:
        """Gives a replayed question the id under which this run's graph expects the answer."""
        for number, error in list(self._run.control.recent_errors):
            if number == step.number and isinstance(error, _graph_interrupt()):
                for interrupt in error.args[0]:
                    interrupt.id = current
