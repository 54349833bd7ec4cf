"""Hands the agent a recorded answer, or the one that a person gave in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runback.core.codec import Tree, Undecodable, decode, join_path, parse, serialise
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.values.hashing import Ref
from runback.runtime.base.concurrency import Outcome
from runback.runtime.state.call import Call

if TYPE_CHECKING:
    from runback.runtime.pipeline.begin import Crossing
    from runback.runtime.state.edits import Edits


def recorded_answer(crossing: Crossing) -> Outcome:
    call, recorded, path_mapping = crossing.call, crossing.recorded, crossing.session.path_mapping
    assert recorded
    if recorded.facts.get("result_for_undo"):
        recorded = replace(recorded, output=None)
    if recorded.facts.get("settled") == "person" and recorded.status != "error":
        return adopted(crossing, _read(crossing, "output", recorded.output, parse), None)

    def revive(data: bytes) -> Any:
        return call.revive_in(path_mapping, data) if path_mapping else call.revive(data)

    output = _read(crossing, "output", recorded.output, revive)
    if recorded.output and recorded.output.state and output is not None:
        output = call.resized(output)
    output = call.input.get(recorded.facts.get("returns", ""), output)
    if crossing.edits:
        crossing.edits.served = output
    error = _read(crossing, "error", recorded.error, decode)
    if error is not None:
        crossing.session.errors.append((crossing.number, error))
    return Outcome(output, error)


def lacks_secrets(crossing: Crossing) -> bool:
    """Whether it is a read that is to be served, and has to be asked for what was redacted."""
    session, step = crossing.session, crossing.recorded
    if not (session.is_live and session.turns and step and step.output and step.output.state):
        return False
    below = session.turns.mode.matcher.descendants(step)
    if not crossing.request.is_of_the_world or any(s.effect for s in (step, *below)):
        return False
    is_own = step.origin == "live" and step.status == "ok" and not step.asked
    return is_own and bool(
        session.redactor.restore(session.turns.mode.recording.read(step.output))[1]
    )


def adopted(crossing: Crossing, result: Tree, like: Ref | None) -> Outcome:
    """The answer that a person's JSON stands for, with the types of the one that it replaces."""
    session, recorded = crossing.session, crossing.recorded
    assert session.turns and recorded
    recording = session.turns.mode.recording
    if session.files and crossing.request.pid is not None:
        # The process has run, as its start was served. Only its reported outcome changes.
        with session.lock:
            session.files.bring_forward(recorded)
    try:
        return Outcome(crossing.call.adopt(result, recording.glance(like)))
    except Undecodable as problem:
        place = f" at {problem.path}" if problem.path else ""
        session.fail(
            Error(
                f"The result does not fit step {recorded.number}{place}: {problem.reason}.",
                f"See its shape with: runback show {recording.id} {recorded.number}",
            )
        )
    except Error as error:
        session.fail(error)


def amended(crossing: Crossing) -> Call:
    """The call with the arguments that a person approved in place of the agent's."""
    recorded = crossing.recorded
    assert recorded
    asked, given = (_read(crossing, "input", r, parse) for r in (recorded.asked, recorded.input))
    edits = {name: value for name, value in given.items() if first_difference(asked[name], value)}
    revived = _read(crossing, "input", recorded.input, lambda _: decode(serialise(edits)))
    return crossing.call.amended(revived)


def repeat_traces(crossing: Crossing, edits: Edits | None) -> None:
    """Does again what the step did besides answering: to its arguments, the terminal, the files."""
    session, recorded = crossing.session, crossing.recorded
    assert recorded
    edited = _read(crossing, "edited", recorded.edits, edits.decode if edits else decode)
    if name := edited and edits and edits.repeat(edited, recorded.facts.get("edited_from")):
        crossing.cannot_tell(f"edited.{name}", "the step's edit to it cannot be repeated")
    if (text := _read(crossing, "printed", recorded.printed, decode)) and session.stdout:
        session.stdout.write(text)
    if session.files:
        with session.lock:
            session.files.bring_forward(recorded)


def _read(crossing: Crossing, part: str, ref: Ref | None, revive: Callable[[bytes], Any]) -> Any:
    session = crossing.session
    assert session.turns
    try:
        with session.lock:
            data = session.turns.mode.recording.read(ref) if ref else None
        if data and ref and ref.state:
            is_shown = part == "printed"
            data = (
                session.redactor.restore(data)[0]
                if is_shown
                else session.refilled(data, crossing.number, part)
            )
        return None if data is None else revive(data)
    except Undecodable as problem:
        crossing.cannot_tell(join_path(part, problem.path), problem.reason)
    except Error as error:
        session.fail(error)
