"""One connection, on which any number of statements cost one round trip.

It drives libpq's pipeline through `psycopg.pq`. psycopg's own pipeline sends each statement as it
comes, so locks would be held while Python works. Here a small transaction leaves in one packet.
"""

from __future__ import annotations

import itertools
import os
import re
import selectors
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult

from runback.store.addresses import Address
from runback.store.database import Statement

_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "20000",
    "application_name": "runback",
    "keepalives_idle": "5",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
"""With these, a server that vanished without closing its connections is noticed in 20 seconds."""
_VARIABLES = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "application_name": "PGAPPNAME",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
}
"""libpq reads these variables only for options that it is not given. A default would hide them."""
_SETTINGS = """SELECT current_setting('server_encoding'), set_config('search_path', ?, false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('idle_in_transaction_session_timeout', '30s', false),
    set_config('client_min_messages', 'warning', false),
    CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
        THEN set_config('synchronous_commit', 'on', false) END"""
_MAX_PREPARED = 200
_UNKNOWN, _BYTEA, _BIGINT, _DOUBLE = 0, 17, 20, 701
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _Bound(NamedTuple):
    sql: bytes
    types: tuple[int, ...]
    values: list[bytes | None]


class Connection:
    """A connection for one thread at a time. Its methods raise psycopg's exceptions."""

    def __init__(self, address: Address, secrets: Mapping[str, str]) -> None:
        options: dict[str, Any] = {**_options(address), **secrets, "client_encoding": "UTF8"}
        self._psycopg = psycopg.connect(autocommit=True, **options)
        self._libpq = self._psycopg.pgconn
        self._prepared: dict[tuple[bytes, tuple[int, ...]], bytes] = {}
        self._rows = Transformer()
        self.has_tables = False
        self.warnings: list[str] = []
        """What the server warned of during the latest call."""
        warnings = self.warnings
        self._psycopg.add_notice_handler(
            lambda notice: warnings.append(notice.message_primary or "")
        )
        try:
            self._libpq.enter_pipeline_mode()
            self.encoding: str = self.query(_SETTINGS, f'"{address.schema}"')[0][0]
        except BaseException:
            self.close()
            raise

    @property
    def is_idle(self) -> bool:
        return self._libpq.transaction_status == pq.TransactionStatus.IDLE

    @property
    def has_failed(self) -> bool:
        """Whether the connection is in a transaction that can only be rolled back."""
        return self._libpq.transaction_status == pq.TransactionStatus.INERROR

    def close(self) -> None:
        self._psycopg.close()

    def query(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.run([(sql, parameters)], prepare=False)

    def run(self, statements: Sequence[Statement], *, prepare: bool) -> list[tuple[Any, ...]]:
        """Runs the statements in one round trip, and returns the rows of the last."""
        self.warnings.clear()
        bound = [_bind(*statement) for statement in statements]
        if prepare:
            for statement in bound:
                self._prepare(statement)
        for sql, types, values in bound:
            formats = [int(oid == _BYTEA) for oid in types]
            if name := self._prepared.get((sql, types)):
                self._libpq.send_query_prepared(name, values, formats, pq.Format.BINARY)
            else:
                self._libpq.send_query_params(sql, values, types, formats, pq.Format.BINARY)
        last = self._finish()
        if not last.ntuples:
            return []
        self._rows.set_pgresult(last)
        return self._rows.load_rows(0, last.ntuples, lambda row: tuple(map(_loaded, row)))

    def _prepare(self, statement: _Bound) -> None:
        if statement[:2] not in self._prepared and len(self._prepared) < _MAX_PREPARED:
            name = b"runback_" + os.urandom(6).hex().encode()
            self._libpq.send_prepare(name, statement.sql, statement.types)
            self._finish()
            self._prepared[statement[:2]] = name

    def _finish(self) -> PGresult:
        """Sends what is still buffered, reads every result, and raises the first error among
        them."""
        libpq = self._libpq
        results = []
        libpq.pipeline_sync()
        while libpq.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
        while True:
            while libpq.is_busy():
                self._wait(selectors.EVENT_READ)
            result = libpq.get_result()
            if result is None:
                if libpq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                break
            else:
                results.append(result)
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
        return results[-1]

    def _wait(self, events: int) -> None:
        with _Selector() as selector:
            selector.register(self._libpq.socket, events)
            selector.select()
        self._libpq.consume_input()


def _options(address: Address) -> dict[str, Any]:
    given = conninfo_to_dict(address.server)
    inherited = {key: os.environ[name] for key, name in _VARIABLES.items() if os.environ.get(name)}
    has_several_hosts = any(
        "," in str({**inherited, **given}.get(key)) for key in ("host", "hostaddr")
    )
    defaults = dict(_DEFAULTS)
    if has_several_hosts:
        defaults["target_session_attrs"] = "primary"
    return {key: value for key, value in defaults.items() if key not in inherited} | given


@lru_cache(maxsize=512)
def _numbered(sql: str) -> bytes:
    """Replaces each `?` outside a string with `$1`, `$2` and so on."""
    count = itertools.count(1)
    return re.sub(r"('[^']*')|\?", lambda found: found[1] or f"${next(count)}", sql).encode()


def _bind(sql: str, parameters: Sequence[Any]) -> _Bound:
    dumped = [_dumped(parameter) for parameter in parameters]
    return _Bound(_numbered(sql), tuple(oid for oid, _ in dumped), [data for _, data in dumped])


def _dumped(value: Any) -> tuple[int, bytes | None]:
    """Returns a parameter's PostgreSQL type and its encoded form."""
    if value is None:
        return _UNKNOWN, None
    if isinstance(value, str):
        # PostgreSQL's text cannot hold NUL. This escape keeps order and prefixes as they are.
        return _UNKNOWN, value.replace("\1", "\1\2").replace("\0", "\1\1").encode()
    if isinstance(value, int):
        return _BIGINT, b"%d" % value
    if isinstance(value, float):
        return _DOUBLE, repr(value).encode()
    return _BYTEA, bytes(value)


def _loaded(value: Any) -> Any:
    """Converts a value from PostgreSQL to what SQLite would return."""
    if type(value) is str and "\1" in value:
        return re.sub("\1(.)", lambda escape: chr(ord(escape[1]) - 1), value)
    if type(value) is bool or type(value) is Decimal:
        return int(value) if value == int(value) else float(value)
    return value
