"""Lets a psycopg connection exist without a server.

`OfflinePGconn` takes the place of libpq's connection, and answers from what was recorded. psycopg's
loaders and dumpers in C would ask libpq itself for the time zone and the encoding, so such a
connection uses psycopg's Python versions of them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg._encodings import pg2pyenc
from psycopg.adapt import AdaptersMap
from psycopg.types.array import ArrayBinaryLoader, ArrayLoader

from runback.capture.services.calls import readable
from runback.core.log.diagnostics import Gap
from runback.runtime.base import call_sites
from runback.runtime.base.patching import patch
from runback.runtime.state.task import current_task

_REPORTED_PARAMETERS = (
    *("application_name", "client_encoding", "DateStyle", "default_transaction_read_only"),
    *("in_hot_standby", "integer_datetimes", "IntervalStyle", "is_superuser", "search_path"),
    *("server_encoding", "server_version", "session_authorization", "TimeZone"),
    "standard_conforming_strings",
)
_TEXT_ATTRIBUTES = ("db", "user", "host", "hostaddr", "port", "options")
_OTHER_ATTRIBUTES = ("server_version", "protocol_version", "ssl_in_use", "used_password")


def parameters_of(pgconn: Any) -> dict[str, str]:
    """Returns the settings that the server reports to its client whenever they change."""
    values = {name: pgconn.parameter_status(name.encode()) for name in _REPORTED_PARAMETERS}
    return {name: value.decode("latin-1") for name, value in values.items() if value is not None}


def describe_server(pgconn: Any) -> dict[str, Any]:
    """Returns what a new connection knows of its server. It holds no password."""
    return {
        **{name: readable(getattr(pgconn, name)) for name in _TEXT_ATTRIBUTES},
        **{name: getattr(pgconn, name) for name in _OTHER_ATTRIBUTES},
        "parameters": parameters_of(pgconn),
    }


class OfflinePGconn:
    """Has the attributes of psycopg's `PGconn` that need no exchange with the server."""

    db = user = host = hostaddr = port = options = password = error_message = b""
    server_version = protocol_version = backend_pid = pipeline_status = 0
    ssl_in_use = used_password = False
    status = pq.ConnStatus.OK
    transaction_status = pq.TransactionStatus.IDLE
    info: Any = ()
    notice_handler = notify_handler = None

    def __init__(self) -> None:
        self.parameters: dict[str, str] = {}
        self.real: Any = None
        """libpq's connection, once a live step has needed one."""

    @property
    def socket(self) -> Any:
        """Whoever waits on the socket itself is doing something that is not recorded."""
        if self.status == pq.ConnStatus.BAD:
            raise psycopg.OperationalError("the connection is closed")
        task = current_task()
        if self.real is None and task:
            reason = "the socket of a replayed connection to PostgreSQL cannot be used"
            task.run.control.refuse(Gap(None, call_sites.location(), reason, "network"))
        return self.real.socket

    @property
    def _encoding(self) -> str:
        return pg2pyenc(self.parameter_status(b"client_encoding") or b"UTF8")

    def parameter_status(self, name: bytes) -> bytes | None:
        value = self.parameters.get(name.decode())
        return None if value is None else value.encode("latin-1")

    def get_cancel(self) -> Any:
        return self.real.get_cancel()

    def cancel_conn(self) -> Any:
        return self.real.cancel_conn()

    def finish(self) -> None:
        self.status = pq.ConnStatus.BAD
        self.transaction_status = pq.TransactionStatus.UNKNOWN
        if self.real:
            self.real.finish()


def offline_connection(
    cls: Any, server: dict[str, Any], given: dict[str, Any], options: dict[str, Any]
) -> Any:
    """Returns what `cls.connect` would. `given` are libpq's parameters, `options` psycopg's."""
    _hook_escaping()
    pgconn = OfflinePGconn()
    for name in (*_TEXT_ATTRIBUTES, *_OTHER_ATTRIBUTES):
        value = server[name]
        setattr(pgconn, name, value.encode() if isinstance(value, str) else value)
    pgconn.parameters = dict(server["parameters"])
    pgconn.password = str(given.get("password", "")).encode()
    pgconn.info = pq.Conninfo.parse(psycopg.conninfo.make_conninfo("", **given).encode())

    connection = cls(pgconn)
    connection._autocommit = bool(options.get("autocommit"))
    connection.row_factory = options.get("row_factory") or connection.row_factory
    connection.cursor_factory = options.get("cursor_factory") or connection.cursor_factory
    connection.prepare_threshold = options.get("prepare_threshold", connection.prepare_threshold)
    context = options.get("context") or psycopg.adapters
    connection._adapters = AdaptersMap(context.adapters)
    use_python_adapters(connection._adapters)
    return connection


def use_python_adapters(adapters: AdaptersMap) -> None:
    def converted(classes: Any) -> Any:
        return {key: _in_python(cls) for key, cls in classes.items()}

    adapters._dumpers = {key: converted(each) for key, each in adapters._dumpers.items()}
    adapters._dumpers_by_oid = [converted(each) for each in adapters._dumpers_by_oid]
    adapters._loaders = [converted(each) for each in adapters._loaders]


@cache
def _in_python(cls: type) -> type:
    for plain, fast in AdaptersMap._optimised.items():
        if fast is cls and plain is not cls:
            return plain
    if cls.__name__ == "ArrayBinaryLoader" and not issubclass(cls, ArrayBinaryLoader):
        return ArrayBinaryLoader
    # psycopg makes a subclass of the loader in C for each type of array.
    base = cls.__base__
    if base and base.__name__ == "ArrayLoader" and base is not ArrayLoader:
        attributes = {name: getattr(cls, name) for name in ("base_oid", "delimiter")}
        return type(cls.__name__, (ArrayLoader,), attributes)
    return cls


class _Escaping:
    """Quotes values as libpq would on a connection with these settings."""

    def __init__(self, pgconn: OfflinePGconn) -> None:
        self._encoding = pgconn._encoding
        self._is_standard = pgconn.parameters.get("standard_conforming_strings") != "off"

    def escape_identifier(self, data: Any) -> bytes:
        return b'"' + bytes(data).replace(b'"', b'""') + b'"'

    def escape_literal(self, data: Any) -> bytes:
        # In some encodings the second byte of a character can equal a backslash.
        text = bytes(data).decode(self._encoding, "surrogateescape").replace("'", "''")
        prefix = " E" if "\\" in text else ""
        text = text.replace("\\", "\\\\")
        return f"{prefix}'{text}'".encode(self._encoding, "surrogateescape")

    def escape_bytea(self, data: Any) -> bytes:
        return (b"\\x" if self._is_standard else b"\\\\x") + bytes(data).hex().encode()


@cache
def _hook_escaping() -> None:
    def escaping(original: Callable[..., Any], conn: Any = None) -> Any:
        return _Escaping(conn) if isinstance(conn, OfflinePGconn) else original(conn)

    for module in (pq, psycopg.sql, psycopg.types.string):
        patch(module, "Escaping", escaping)
