"""Recognises a result that reports an error, and reduces its message to what recurs."""

from __future__ import annotations

import re

from runback.core.codec import TAG, Tree
from runback.providers.loose import parse
from runback.query.formatting import brief, one_line

_MAX_MESSAGE = 300
_MAX_HEADER = 150
_MAX_TITLE = 80
_MAX_DEPTH = 4
_ERROR_TEXT = re.compile(
    r"\W{0,3}(?:tool[ _](?:use_|call )?|an? )?"
    r"(?:[\w.]{0,60}(?:error|exception)|fatal|failed|failure)"
    r"(?: ?[:(\[!>]| -|\.?$| \d{3}\b"
    r"| (?:occurred|(?!handling|logging|reporting)[a-z]{2,20}ing|while|when|code|in|to)\b)"
    r"|(?!no |without )(?:[a-z]{2,30} ){1,2}(?:error|exception|failed):"
    r"|(?:could not|couldn't|cannot|unable to|no such|permission denied|access denied)\b"
    r"|(?:HTTP |status )?[45]\d\d:? (?:bad|unauth|forbid|not f|too many|internal|service|gateway)",
    re.I,
)
_EXIT_LINE = re.compile(
    r"^(?:exit code:?|(?:process|command) (?:exited|failed) with (?:exit )?code) -?[1-9]\d*",
    re.I | re.M,
)
"""A shell tool states the exit code in one of the first lines of its result."""
_SHORT_ERROR_TEXT = re.compile(
    r"(?:invalid|unknown tool)\b.{0,120}$|.{0,80}\b(?:not found|timed out|does not exist)\W*$", re.I
)
_TRACEBACK = "Traceback (most recent call last)"
_MESSAGE_KEYS = (
    *("message", "msg", "detail", "reason", "stderr"),
    *("content", "text", "output", "body", "code"),
)
_EXIT_KEYS = ("exit_code", "exitCode", "returncode")
_VARYING = re.compile(
    r"""(?<!\w)'[^']*'(?!\w)|"[^"]*"|`[^`]*`|\S*[/@]\S+|[#$]?\b[\w.:-]*\d(?:[\w.:-]*\w)?"""
)
_STATUS_CODE = re.compile(r"(?:^|(?:HTTP|status|code|error):? )[45]\d\d$|\bcode:? -?\d{1,3}$", re.I)


def error_in(result: Tree, depth: int = 0) -> str | None:
    """Returns the message if the result is an error's text or an error object."""
    if depth > _MAX_DEPTH:
        return None
    if isinstance(result, str):
        return _error_in_text(result.strip(), depth)
    if isinstance(result, list) and len(result) == 1 and isinstance(result[0], dict):
        # A list of records may describe errors, so only a block of content is looked into.
        return error_in(result[0].get("text"), depth + 1)
    if not isinstance(result, dict):
        return None
    if TAG in result:
        return error_in(result.get("value"), depth + 1)
    for key in ("error", "errors", "Error"):
        if isinstance(result.get(key), str | dict | list) and result[key]:
            return message_of(result[key])
    if _has_error_flag(result):
        return message_of(result)
    if len(result) == 1 and result.keys() <= {"result", "output", "content"}:
        return error_in(next(iter(result.values())), depth + 1)
    return None


def _error_in_text(text: str, depth: int) -> str | None:
    if text.startswith("{"):
        return error_in(parse(text), depth + 1)
    if text.startswith(_TRACEBACK) or _ERROR_TEXT.match(text) or _SHORT_ERROR_TEXT.match(text):
        return message_of(text)
    exit_line = _EXIT_LINE.search(text[:_MAX_HEADER])
    return exit_line[0] if exit_line else None


def _has_error_flag(result: dict[str, Tree]) -> bool:
    if any(result.get(key) is True for key in ("isError", "is_error", "error")):
        return True
    if any(result.get(key) is False for key in ("ok", "success")):
        return True
    if any(type(result.get(key)) is int and result[key] for key in _EXIT_KEYS):
        return True
    status = result.get("status", result.get("status_code"))
    if type(status) is int:
        return 400 <= status < 600
    # A whole record with the status "failed" describes something else than the call.
    has_only_a_message = result.keys() <= {"status", *_MESSAGE_KEYS}
    return status == "error" or (status in ("failed", "failure") and has_only_a_message)


def message_of(error: Tree, depth: int = 0) -> str:
    """Returns the message of an exception, an error object or an error's text, on one line."""
    if isinstance(error, str):
        text = error.strip()
        if text.startswith(_TRACEBACK):
            text = text.rpartition("\n")[2]
        return one_line(text[:_MAX_MESSAGE]) or "no message"
    if isinstance(error, list) and error and depth < _MAX_DEPTH:
        return message_of(error[0], depth + 1)
    if isinstance(error, dict) and depth < _MAX_DEPTH:
        inner = next((error[key] for key in ("error", *_MESSAGE_KEYS) if error.get(key)), None)
        if TAG in error and "class" in error:
            name = str(error["class"]).rpartition(":")[2]
            return f"{name}: {message_of(inner, depth + 1)}" if inner else name
        if inner and inner is not True:
            return message_of(inner, depth + 1)
    return brief(error, _MAX_MESSAGE)


def normalised(message: str, arguments: Tree = None) -> str:
    """Replaces what differs from call to call: ids, numbers, paths, quotations and arguments."""
    given = arguments.values() if isinstance(arguments, dict) else ()
    for value in given:
        if isinstance(value, str) and len(value) > 2 and value in message:
            message = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", message)

    def blank(found: re.Match[str]) -> str:
        is_code = _STATUS_CODE.search(found.string[: found.end()])
        return found[0] if is_code else "…"

    text = _VARYING.sub(blank, message.removeprefix("Error: "))
    text = re.sub(r"…(?:[ ,]*…)+", "…", text).rstrip(". ")
    return text if len(text) <= _MAX_TITLE else text[: _MAX_TITLE - 1] + "…"
