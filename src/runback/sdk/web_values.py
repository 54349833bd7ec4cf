"""Stores Starlette's `Request` and `Response`, so that a FastAPI handler can be an agent.

A request is stored as what the client sent: its method, address, headers and body. A rerun gets a
new request with the same contents. What belongs to the running server, such as the objects that its
lifespan made, is stored only by name, and a rerun that reaches for it stops as unverifiable.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from runback.core.codec import encode_checked, register
from runback.core.credentials import REDACTED, is_secret, scrub_url
from runback.core.log.diagnostics import Gap
from runback.core.redaction import variable_placeholder
from runback.runtime.base import call_sites, patching
from runback.runtime.state.task import current_task

_CONNECTION = ("method", "scheme", "http_version", "root_path", "path", "client", "server")
_REBUILT = {*_CONNECTION, "type", "query_string", "headers", "path_params", "state", "app"}
_FORM = b"application/x-www-form-urlencoded"
_CREDENTIAL = re.compile(r"([A-Za-z]+ )?([\w.~+/=-]{12,400})", re.ASCII)
_LOST = variable_placeholder("http.credential")
"""Replaces a credential for good. Unlike the bare marker, a fork or a resume will not send this."""
_BARE_MARKER = re.compile(rf"{REDACTED}(?![~-])")

_app_names: dict[int, str | None] = {}
"""The `module:name` of each application, by its id. An application lives as long as its server."""


@functools.cache
def install() -> None:
    """Is called once an agent is defined and Starlette is imported."""
    patching.when_imported("starlette.requests", _register_requests)
    patching.when_imported("starlette.responses", _register_responses)
    patching.when_imported("starlette.background", _register_background_tasks)


def _register_requests(module: Any) -> None:
    def cover(cls: type) -> None:
        register(cls, encode=_pack_request, decode=functools.partial(_unpack_request, cls))

    patching.for_each_subclass(module.Request, cover)


def _register_responses(module: Any) -> None:
    def cover(cls: type) -> None:
        register(cls, encode=_pack_response, decode=functools.partial(_unpack_response, cls))

    patching.for_each_subclass(module.Response, cover)


def _register_background_tasks(module: Any) -> None:
    """The tasks run after the handler has returned, and so are no part of its run."""

    def cover(cls: type) -> None:
        register(cls, encode=lambda tasks: None, decode=lambda nothing: cls())

    patching.for_each_subclass(module.BackgroundTasks, cover)


def passed_response(arguments: Iterable[Any]) -> Any:
    """Returns the `Response` that FastAPI passed to a handler, or None.

    What the handler sets on that response reaches the client, so it is part of the outcome.
    """
    cls = getattr(sys.modules.get("starlette.responses"), "Response", ())
    return next((each for each in arguments if isinstance(each, cls)), None)


def _unread_requests(arguments: Iterable[Any]) -> list[Any]:
    cls = getattr(sys.modules.get("starlette.requests"), "Request", None)
    if cls is None:
        return []
    return [each for each in arguments if isinstance(each, cls) and not hasattr(each, "_body")]


async def read_bodies(arguments: Iterable[Any]) -> None:
    """Reads the body of each request, which Starlette then keeps for the handler.

    Args:
        arguments: The arguments of an agent's call.
    """
    for request in _unread_requests(arguments):
        # The body may have been parsed as a form, or the client may have gone. A handler that
        # reads the body gets the same error again.
        with suppress(RuntimeError, sys.modules["starlette.requests"].ClientDisconnect):
            await request.body()


def read_bodies_from_thread(arguments: Iterable[Any]) -> None:
    """Does what `read_bodies` does, for a sync handler in the server's thread pool.

    Args:
        arguments: The arguments of an agent's call.
    """
    if requests := _unread_requests(arguments):
        with suppress(RuntimeError, KeyError):
            sys.modules["anyio.from_thread"].run(read_bodies, requests)


def _pack_request(request: Any) -> dict[str, Any]:
    scope = request.scope
    stored = {name: scope[name] for name in _CONNECTION if name in scope}
    stored["query"] = _without_credentials(scope.get("query_string", b""))
    stored["path_params"] = scope.get("path_params", {})
    stored["headers"] = _pack_headers(scope["headers"])
    if hasattr(request, "_body"):
        is_form = dict(scope["headers"]).get(b"content-type", b"").startswith(_FORM)
        stored["body"] = _without_credentials(request._body) if is_form else _text(request._body)
    elif request._form is not None:
        stored["form"] = [
            {name: _LOST if is_secret(name) else value}
            for name, value in request._form.multi_items()
        ]
    if isinstance(scope, _Partial):
        return stored | scope.stored
    state = dict(scope.get("state", {}))
    stored["state"] = {name: value for name, value in state.items() if _is_storable(value)}
    stored["lost_state"] = sorted(state.keys() - stored["state"].keys())
    stored["lost"] = sorted(scope.keys() - _REBUILT)
    stored["app"] = _describe_app(scope.get("app"))
    return stored


def _unpack_request(cls: Any, stored: dict[str, Any]) -> Any:
    scope = _Partial({name: stored[name] for name in _CONNECTION if name in stored})
    scope.stored = {name: stored[name] for name in ("state", "lost_state", "lost", "app")}
    scope.lost = set(stored["lost"]) - {"app_root_path", "raw_path", "extensions"}
    state = _Partial(stored["state"])
    state.lost = set(stored["lost_state"])
    state.owner = "request.state"
    scope.update(
        type="http",
        query_string=stored["query"].encode("latin-1"),
        path_params=stored["path_params"],
        headers=_unpack_headers(stored["headers"]),
        state=state,
    )
    if stored["app"]:
        scope["app"] = _RecordedApp(stored["app"])
    has_body = "body" in stored
    messages = [{"type": "http.request", "body": _bytes(stored["body"])}] if has_body else []

    async def receive() -> dict[str, Any]:
        if messages:
            return messages.pop()
        if not has_body:
            _stop("the request's body")
        # The client of a rerun never disconnects.
        return {"type": "http.request"}

    request = cls(scope, receive)
    if has_body:
        request._body = messages[0]["body"]
    if "form" in stored:
        fields = [field for each in stored["form"] for field in each.items()]
        request._form = sys.modules["starlette.datastructures"].FormData(fields)
    return request


def _pack_response(response: Any) -> dict[str, Any]:
    if hasattr(response, "body_iterator"):
        raise TypeError("its body is made after the handler returns; record its generator instead")
    headers = [pair for pair in response.raw_headers if pair[0] != b"content-length"]
    stored = {"status": response.status_code, "headers": _pack_headers(headers)}
    if not hasattr(response, "body"):
        return stored | {"file": str(response.path)}
    has_length = len(headers) < len(response.raw_headers)
    return stored | {"body": _text(bytes(response.body)), "has_length": has_length}


def _unpack_response(cls: Any, stored: dict[str, Any]) -> Any:
    if "file" in stored:
        response = cls(stored["file"])
    else:
        # The class would render the body a second time.
        response = object.__new__(cls)
        response.body = _bytes(stored["body"])
        response.background = None
    response.status_code = stored["status"]
    response.raw_headers = _unpack_headers(stored["headers"])
    if stored.get("has_length"):
        response.raw_headers.append((b"content-length", b"%d" % len(response.body)))
    vars(response).pop("_headers", None)
    return response


def _pack_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[list[Any]]:
    pairs = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
    return [[name, _pack_header(name, value)] for name, value in pairs]


def _pack_header(name: str, value: str) -> str | dict[str, str]:
    if name in ("cookie", "set-cookie"):
        cookies = value.split(";") if name == "cookie" else [value]
        names = [cookie.partition("=")[0] for cookie in cookies if "=" in cookie]
        return ";".join(f"{cookie}={_LOST}" for cookie in names)
    if not is_secret(name):
        return _scrubbed(value)
    found = _CREDENTIAL.fullmatch(value)
    if found is None or value == _LOST:
        return _LOST
    # The redactor replaces a field of this name, and then finds its value elsewhere in the run. If
    # an environment variable holds the same secret, a rerun gets it back.
    return {"scheme": found[1] or "", "secret": found[2]}


def _unpack_headers(stored: list[list[Any]]) -> list[tuple[bytes, bytes]]:
    headers = []
    for name, value in stored:
        text = value if isinstance(value, str) else value["scheme"] + value["secret"]
        headers.append((name.encode("latin-1"), text.encode("latin-1")))
    return headers


def _without_credentials(query: bytes) -> str:
    return _scrubbed(f"?{query.decode('latin-1')}")[1:]


def _scrubbed(url: str) -> str:
    return _BARE_MARKER.sub(_LOST, scrub_url(url))


def _text(body: bytes) -> str | bytes:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def _bytes(body: str | bytes) -> bytes:
    return body.encode() if isinstance(body, str) else body


def _is_storable(value: object) -> bool:
    return not encode_checked(value).unserializable


def _stop(what: str) -> NoReturn:
    reason = (
        f"the handler uses {what}, which came from the running server and was not recorded. Record "
        "a function that the handler calls, or create that object when its module is imported"
    )
    if task := current_task():
        task.run.control.refuse(Gap(None, call_sites.location(), reason))
    raise LookupError(reason)


class _Partial(dict[str, Any]):
    """A request's scope or state, which stops the run when it is asked for what it has lost."""

    owner = "request"
    lost: set[str]
    stored: dict[str, Any]
    """For a scope: the parts that are stored again as they were, if a step takes the request."""

    def __missing__(self, name: str) -> NoReturn:
        self._require(name)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        self._require(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._require(name)
        return super().get(name, default)

    def _require(self, name: object) -> None:
        if name in self.lost and not super().__contains__(name):
            _stop(f"{self.owner}.{name}")


def _describe_app(app: Any) -> dict[str, Any] | None:
    if app is None:
        return None
    state = getattr(getattr(app, "state", None), "_state", {})
    return {"name": _app_name(app), "state": sorted(state)}


def _app_name(app: Any) -> str | None:
    with suppress(KeyError):
        return _app_names[id(app)]
    name = next((name for name, value in _users_globals() if value is app), None)
    _app_names[id(app)] = name
    return name


def _users_globals() -> Iterator[tuple[str, object]]:
    for name, module in sys.modules.copy().items():
        if type(module) is type(sys) and call_sites.is_users_module(module):
            for attribute, value in vars(module).copy().items():
                yield f"{name}:{attribute}", value


class _RecordedApp:
    """Stands for `request.app`. The application has been imported at most, and never started."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._stored = stored

    def __getattr__(self, name: str) -> Any:
        module, _, attribute = (self._stored["name"] or "").partition(":")
        app = getattr(sys.modules.get(module), attribute, None)
        if app is None:
            _stop("request.app")
        if name == "state":
            return _RecordedState(app.state, self._stored["state"])
        return getattr(app, name)


class _RecordedState:
    """Stands for `request.app.state`, which lacks what the application's lifespan had put there."""

    def __init__(self, state: Any, names: list[str]) -> None:
        vars(self).update(_own=state, _names=names)

    def __getattr__(self, name: str) -> Any:
        if name in self._names and not hasattr(self._own, name):
            _stop(f"request.app.state.{name}")
        return getattr(self._own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._own, name, value)
