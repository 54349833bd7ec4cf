"""What a request says besides its body: headers, an MCP call's `_meta`, a process's variables.

These details can select the operation or the tenant, so they are part of a step's input. Any of
them may be a secret, so their values are stored as hashes. Details that are known to differ from
run to run are left out. A rerun of a recording that has no details leaves all of them out.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from runback.capture.stdlib import environment_changes
from runback.core.compare.difference import canonical
from runback.core.credentials import REDACTED, is_secret, is_secret_variable
from runback.core.redaction import has_placeholder
from runback.core.values.hashing import digest_of
from runback.runtime.base.incidental import without_incidentals
from runback.runtime.state.run import RunContext, RunLocal

ALWAYS_KEPT = ("anthropic-beta", "openai-beta", "range")
_READABLE = (
    *("accept", "content-type", "soapaction", "x-amz-target", "x-http-method-override"),
    *("api-version", "notion-version", "stripe-version", "x-api-version", "x-github-api-version"),
)
_USUAL_TYPE = re.compile(
    r"(?:\*/\*|application/(?:json|x-www-form-urlencoded|octet-stream)|multipart/|text/plain"
    r"|text/event-stream)"
)
"""The media types that follow from the body and the client library, and so say nothing new."""
_VARYING = re.compile(
    "|".join(
        (
            # The connection, the encoding and the cache.
            r"^(?:host|connection|keep-alive|te|expect|via|forwarded|transfer-encoding|priority)$",
            r"^(?:accept-encoding|content-(?:length|encoding)|if-none-match|if-\w+-since)$",
            r"^(?:proxy|sec|x-forwarded)-|(?:^|-)(?:md5|sha\d+|checksum|digest|hmac|sign)(?:-|$)",
            # Retries, clocks and idempotency.
            r"(?:^|-)(?:retry|retries|attempts?|timeout|deadline|date|time|ts|expires)(?:-count)?$",
            r"timestamp|nonce|idempoten|repeatability|dpop|csrf|xsrf|progress-?token",
            # Traces.
            r"trace|baggage|telemetry|^(?:x-)?b3|newrelic|^x-datadog-|^request-context$",
            r"(?:^|-)(?:request|correlation|invocation|call|span|activity|interaction)-?id$",
            r"(?:^|-)(?:installation|device)-?id$|^conversation-id$|^x-codex-",
            # The SDK and its version.
            r"user-agent|(?:^|-)(?:sdk|stainless|fern|litellm|fastmcp)(?:-|$)|api-client$",
            r"(?:client|package|lib|library|runtime|app|python)-?(?:version|info)$",
            r"^(?:anthropic|mcp-protocol)-version$|^io-modelcontextprotocol-",
            # These come with the credentials.
            r"^openai-(?:organization|project)$|^x-goog-user-project$|^chatgpt-account-id$",
            r"^(?:x-)?runback-",
        )
    )
)
_VARYING_VARIABLE = re.compile(r"RUNBACK_|PYTEST_|TRACE(?:PARENT|STATE)$|BAGGAGE$")
_MAX_SEARCHED = 64

_has_details: RunLocal[bool] = RunLocal()


def are_recorded(run: RunContext) -> bool:
    """Whether the run's steps have details. A rerun has them only if its recording does."""
    if run.replayer is None:
        return True
    if run not in _has_details:
        with run.control.lock:
            _has_details[run] = run.replayer.recording.launch.has_details
    return _has_details[run]


def of_headers(run: RunContext, headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns the headers that belong in a step's input, in their stored form."""
    joined: dict[str, str] = {}
    for spelling, value in headers:
        name = spelling.lower()
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    kept = {}
    for name in ALWAYS_KEPT:
        if joined.get(name):
            kept[name] = joined[name]
    if not are_recorded(run):
        return kept
    for name, value in sorted(joined.items()):
        if name in ALWAYS_KEPT or _varies(name):
            continue
        if name in ("accept", "content-type") and _USUAL_TYPE.match(value):
            continue
        kept[name] = value if name in _READABLE else _hashed(run, value)
    return kept


def of_meta(run: RunContext, meta: Mapping[str, Any]) -> dict[str, str]:
    if not are_recorded(run):
        return {}
    return {
        name: _hashed(run, value if isinstance(value, str) else canonical(value).decode())
        for name, value in sorted(meta.items())
        if not _varies(name)
    }


def of_process(run: RunContext, command: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the variables and the folder that the agent set for a process, not inherited ones."""
    if not are_recorded(run):
        return {}
    changes = environment_changes.changes_of(run)
    cwd = options.get("cwd")
    recorded = _recorded_process(run, command)
    found: dict[str, Any] = {}
    if variables := _variables(run, options.get("env"), recorded):
        found["env"] = variables
    has_absolute_cwd = isinstance(cwd, str | os.PathLike) and os.path.isabs(cwd)
    if changes.folder and not has_absolute_cwd:
        folder = _with_original_paths(run, changes.folder)
        start = run.replayer.recording.launch.directory if run.replayer else None
        is_back = changes.folder == changes.first_folder or folder == (start or run.directory)
        if not is_back or "chdir" in (recorded or {}):
            found["chdir"] = without_incidentals(folder)
    return found


def _variables(
    run: RunContext, env: Mapping[Any, Any] | None, recorded: Mapping[str, Any] | None
) -> dict[str, str]:
    # The agent may set a variable to the value that it happens to have here anyway.
    hashes = (recorded or {}).get("env", {})
    # Whether an assignment changes anything depends on the inherited environment. So a recorded
    # process is compared only on the variables that its step holds.
    assigned = environment_changes.changes_of(run).variables if recorded is None else {}
    given = env
    if given is None:
        given = {name: os.environ[name] for name in (*assigned, *hashes) if name in os.environ}
    kept = {}
    for raw_name, raw_value in given.items():
        if not all(isinstance(part, str | bytes | os.PathLike) for part in (raw_name, raw_value)):
            continue
        name, value = os.fsdecode(raw_name), os.fsdecode(raw_value)
        inherited_value = os.environ.get(name)
        if value == inherited_value and name not in hashes and value != assigned.get(name):
            continue
        if is_secret_variable(name) or _VARYING_VARIABLE.match(name):
            continue
        if name.endswith("PATH"):
            inherited = {"", *(inherited_value or "").split(os.pathsep)}
            value = os.pathsep.join(p for p in value.split(os.pathsep) if p not in inherited)
            if not value:
                continue
        kept[name] = _hashed(run, value, name, hashes.get(name))
    return dict(sorted(kept.items()))


def _recorded_process(run: RunContext, command: Any) -> Mapping[str, Any] | None:
    """Returns the input of the next recorded process that has this command."""
    if run.replayer is None:
        return None
    mode = run.replayer.mode
    if run.values.path_mapping:
        command = run.values.path_mapping.recorded(command)
    with run.control.lock:
        for step in islice(mode.matcher.unmatched(), _MAX_SEARCHED):
            given = mode.recording.tree_or_none(step.request) if step.kind == "process" else None
            if isinstance(given, dict) and given.get("command") == command:
                return given
    return None


@lru_cache(maxsize=1024)
def _varies(name: str) -> bool:
    return is_secret(name) or bool(_VARYING.search(re.sub(r"[\W_]+", "-", name.lower())))


def _hashed(run: RunContext, value: str, name: str = "", recorded: str | None = None) -> str:
    """Hashes a value, ignoring what differs in a private copy, a new process or with a new key."""
    with run.control.lock:
        data = run.values.redactor.redact_text(value).encode(errors="replace")
    if REDACTED in value and not has_placeholder(data):
        # The value comes from a recording and has lost a credential. This marker matches any hash.
        return REDACTED
    text = _with_original_paths(run, data.decode())
    if recorded and recorded == _hash(text):
        # The value may hold a number that only happens to equal this process's id.
        return recorded
    # The name may show that a small number is a process id.
    return _hash(without_incidentals(f"{name}={text}").partition("=")[2])


def _hash(text: str) -> str:
    return f"blake3:{digest_of(text.encode())[1:9].hex()}"


def _with_original_paths(run: RunContext, text: str) -> str:
    data = text.encode(errors="replace")
    if run.values.path_mapping:
        data = run.values.path_mapping.to_original(data)
    return data.decode()
