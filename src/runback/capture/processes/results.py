"""Makes the output of a process step from a result that a person gives in a fork or a settle.

The result may be the fields of the output, or just text for what the process printed, or just a
number for its exit status.
"""

from __future__ import annotations

import subprocess
from typing import Any, NamedTuple

from runback.core.codec import Tree
from runback.core.errors import Error

PIPES = ("stdin", "stdout", "stderr")
UNREAD = "unread"
"""The field for text that the step itself does not return, but that the agent may read later."""


class OutputShape(NamedTuple):
    """What a process step returns to the agent."""

    blank: dict[str, Any]
    """The output of a process that succeeded and printed nothing."""
    text_field: str | None = None
    """The field in which the step returns what was printed, if it does."""
    is_text: bool = True
    returns_status: bool = False
    """Whether the field `result` is the exit status, as it is for `wait`."""


def pipes_of(options: dict[str, Any]) -> list[str]:
    if options.get("capture_output"):
        return ["stdout", "stderr"]
    return [name for name in PIPES if options.get(name) == subprocess.PIPE]


def with_streams(blank: dict[str, Any], pipes: list[str], *, is_text: bool) -> OutputShape:
    """Returns the shape of a step that returns standard output and standard error."""
    captured: list[str] = [name for name in ("stdout", "stderr") if name in pipes]
    streams: dict[str, Any] = {"stdout": None, "stderr": None, **dict.fromkeys(captured, "")}
    return OutputShape({**blank, **streams}, next(iter(captured), None), is_text)


def output_from(shape: OutputShape, name: str, given: Tree, recorded: Tree) -> dict[str, Tree]:
    """Returns the whole output for a result that a person gave.

    If a recorded output is being replaced, a field that the agent would never see is an error. An
    effect that is being settled has no recorded output, and there any field is accepted.
    """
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


def _fields(shape: OutputShape, given: Tree) -> dict[str, Tree]:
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
        if not _takes_text(shape):
            return {"printed": given}
        return {shape.text_field or "stdout": given}
    return {"result": given}


def _takes_text(shape: OutputShape) -> bool:
    """A step that has the field `stdout` but did not capture it returns None there."""
    return shape.text_field is not None or "stdout" not in shape.blank


def _unreachable(shape: OutputShape, name: str, field: str) -> Error:
    if field in ("stdout", "printed"):
        problem = f"{name} does not return what the process printed"
    else:
        problem = f"the output of {name} has no field {field!r}"
    hint = f"Give an object with some of the fields {', '.join(shape.blank)}."
    if shape.text_field:
        hint += " Or give just the text that it printed."
    return Error(f"The result cannot reach the agent: {problem}.", hint)
