"""Makes the output of a process step from what a person gives with `--result` or `settle`.

They may give the fields of the output, or just text for what the process printed, or just a number
for its exit status.
"""

from __future__ import annotations

import subprocess
from typing import Any, NamedTuple

from runback.core.codec import Tree
from runback.core.errors import Error

PIPES = ("stdin", "stdout", "stderr")
UNREAD = "unread"
"""The field for text that the step itself does not return, but that the agent may read later."""


class Shape(NamedTuple):
    """What a process step returns to the agent."""

    blank: dict[str, Any]
    """The output of a process that succeeded and printed nothing."""
    text_field: str | None = None
    """Where the step returns what was printed, if it does."""
    is_text: bool = True
    returns_status: bool = False
    """Whether the field `result` is the exit status, as it is for `wait`."""


def pipes_of(options: dict[str, Any]) -> list[str]:
    if options.get("capture_output"):
        return ["stdout", "stderr"]
    return [name for name in PIPES if options.get(name) == subprocess.PIPE]


def with_streams(blank: dict[str, Any], pipes: list[str], *, is_text: bool) -> Shape:
    """The shape of a step that returns standard output and standard error."""
    captured: list[str] = [name for name in ("stdout", "stderr") if name in pipes]
    streams: dict[str, Any] = {"stdout": None, "stderr": None, **dict.fromkeys(captured, "")}
    return Shape({**blank, **streams}, next(iter(captured), None), is_text)


def filled(shape: Shape, name: str, given: Tree, recorded: Tree) -> dict[str, Tree]:
    """Where a recorded output is being replaced, what cannot reach the agent is an error. An effect
    that is being settled has none, and what is said of it holds whether or not the agent looks."""
    fields = _fields(shape, given)
    unknown = [key for key in fields if key not in shape.blank and key != "bytes"]
    if unknown and recorded:
        raise _unreachable(shape, name, unknown[0])
    output = {**shape.blank, **(recorded or {})}
    output.update((key, value) for key, value in fields.items() if key not in unknown)
    output.pop("bytes", None)
    if shape.returns_status:
        status = fields.get("returncode", fields.get("result", output["returncode"]))
        output.update(result=status, returncode=status)
    if "stdout" in unknown and isinstance(fields["stdout"], str):
        output[UNREAD] = fields["stdout"]
    return output


def _fields(shape: Shape, given: Tree) -> dict[str, Tree]:
    if isinstance(given, dict):
        if shape.text_field == "result" and "stdout" in given:
            rest = {key: value for key, value in given.items() if key != "stdout"}
            return {**rest, "result": given["stdout"]}
        return given
    if given is None:
        return {}
    if type(given) is int and "returncode" in shape.blank and shape.text_field != "result":
        return {"returncode": given}
    if isinstance(given, str):
        return {shape.text_field or "stdout": given} if _takes_text(shape) else {"printed": given}
    return {"result": given}


def _takes_text(shape: Shape) -> bool:
    """A step that has the field `stdout` but did not capture it returns None there."""
    return shape.text_field is not None or "stdout" not in shape.blank


def _unreachable(shape: Shape, name: str, field: str) -> Error:
    if field in ("stdout", "printed"):
        problem = f"{name} does not return what the process printed"
    else:
        problem = f"the output of {name} has no field {field!r}"
    hint = f"Give an object with some of the fields {', '.join(shape.blank)}."
    if shape.text_field:
        hint += " Or give just the text that it printed."
    return Error(f"The result cannot reach the agent: {problem}.", hint)
