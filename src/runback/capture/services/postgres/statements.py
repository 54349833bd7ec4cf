"""A statement as it is sent to PostgreSQL, and the stored form of its results.

Rows are stored as the server sent them, and not as Python values. So the agent's own loaders and
row factories make the same types of them in a replay, whatever those types are.
"""

from __future__ import annotations

import datetime as dt
import json
from collections import deque
from collections.abc import Generator, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from psycopg import generators
from psycopg.adapt import PyFormat
from psycopg.pq import DiagnosticField, ExecStatus, Format

from runback.capture.services.calls import readable
from runback.capture.services.postgres.sql import meaning_of, without_passwords

_STORED_AS_THEY_ARE = (type(None), bool, int, float, str, bytes, Decimal, UUID, dt.date)
_COUNTING_TAGS = ("INSERT", "UPDATE", "DELETE", "MERGE", "SELECT", "FETCH", "MOVE", "COPY")


class Query(NamedTuple):
    """The text of a statement with one set of its parameters, all as bytes."""

    sql: bytes
    values: list[bytes | None] | None = None
    types: Any = None
    formats: Any = None

    @classmethod
    def of(cls, converted: Any) -> Query:
        # A `ClientCursor` has merged its parameters into the text, and gives them no types.
        if not converted.params or not converted.types:
            return cls(converted.query)
        values = [None if value is None else bytes(value) for value in converted.params]
        return cls(converted.query, values, converted.types, converted.formats)


class Statement:
    def __init__(
        self, queries: list[Query], encoding: str, *, is_binary: bool = False, is_many: bool = False
    ) -> None:
        self.queries = queries
        self.is_binary = is_binary
        self.is_many = is_many
        texts = list(dict.fromkeys(query.sql.decode(encoding, "replace") for query in queries))
        if len(texts) > 1:
            # A `ClientCursor` has merged each set of parameters into the text.
            texts = [query.sql.decode(encoding, "replace") for query in queries]
        self.verb, self.role, self.holds = meaning_of(texts[0])
        self.shown: dict[str, Any] = {"sql": ";\n".join(map(without_passwords, texts))}
        """The statement as it appears in the step's input."""
        if is_binary:
            self.shown["binary"] = True

    @classmethod
    def of_text(cls, sql: bytes) -> Statement:
        return cls([Query(sql)], "utf-8")

    def send(self, pgconn: Any) -> Generator[Any, Any, list[Any]]:
        """Sends the statement and returns its results. Pass this to a connection's `wait`."""
        if self.is_many:
            return (yield from self._send_in_pipeline(pgconn))
        [query] = self.queries
        if query.values or self.is_binary:
            self._send_with_parameters(pgconn, query)
        else:
            pgconn.send_query(query.sql)
        results: list[Any] = yield from generators.execute(pgconn)
        return results

    def _send_with_parameters(self, pgconn: Any, query: Query) -> None:
        result_format = Format.BINARY if self.is_binary else Format.TEXT
        pgconn.send_query_params(query.sql, query.values, query.types, query.formats, result_format)

    def _send_in_pipeline(self, pgconn: Any) -> Generator[Any, Any, list[Any]]:
        """As in psycopg's `executemany`, all the queries succeed or fail together."""
        commands: deque[Any] = deque()
        commands.extend(partial(self._send_with_parameters, pgconn, each) for each in self.queries)
        commands.append(pgconn.pipeline_sync)
        pgconn.enter_pipeline_mode()
        groups = yield from generators.pipeline_communicate(pgconn, commands)
        results = [result for group in groups for result in group]
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            results += yield from generators.fetch_many(pgconn)
        pgconn.exit_pipeline_mode()
        return [result for result in results[:-1] if result.status != ExecStatus.PIPELINE_ABORTED]


def shown_parameters(transformer: Any, given: Any, converted: Any) -> Any:
    """Returns a query's parameters for the step's input, by name if they have names."""

    def shown(value: Any) -> Any:
        if type(value) in _STORED_AS_THEY_ARE:
            return value
        dumper = transformer.get_dumper(value, PyFormat.AUTO)
        if dumper.format == Format.BINARY and isinstance(value, dt.datetime | dt.time):
            return value.isoformat()
        data = dumper.dump(value)
        return None if data is None else readable(bytes(data), transformer.encoding)

    if isinstance(given, Mapping):
        return {name: shown(given[name]) for name in converted._order}
    # A template string holds its own parameters.
    return Query.of(converted).values if given is None else [shown(value) for value in given]


def stored_result(result: Any, encoding: str) -> dict[str, Any]:
    if result.status == ExecStatus.FATAL_ERROR:
        return {"error": result.get_error_message(encoding), **stored_notice(result, encoding)}
    stored: dict[str, Any] = {"status": (result.command_status or b"").decode()}
    if result.status != ExecStatus.TUPLES_OK:
        return stored
    columns = range(result.nfields)
    is_binary = bool(result.nfields and result.fformat(0))

    def value_at(row: int, column: int) -> str | bytes | None:
        value = result.get_value(row, column)
        if value is None:
            return None
        return bytes(value) if is_binary else readable(bytes(value), encoding)

    stored["columns"] = [
        {
            "name": readable(result.fname(column), encoding),
            "type": result.ftype(column),
            "modifier": result.fmod(column),
            "size": result.fsize(column),
        }
        for column in columns
    ]
    stored["rows"] = [
        [value_at(row, column) for column in columns] for row in range(result.ntuples)
    ]
    if is_binary:
        stored["binary"] = True
    return stored


def stored_notice(result: Any, encoding: str) -> dict[str, Any]:
    fields = {field.name.lower(): result.error_field(field) for field in DiagnosticField}
    return {"fields": {name: readable(data, encoding) for name, data in fields.items() if data}}


class StoredResult:
    """Gives a stored result or notice the interface of psycopg's `PGresult`."""

    def __init__(self, stored: dict[str, Any], encoding: str) -> None:
        self._stored = stored
        self._encoding = encoding
        self._columns = stored.get("columns", ())
        self._rows = stored.get("rows", ())
        self.nfields = len(self._columns)
        self.ntuples = len(self._rows)
        self.binary_tuples = int(stored.get("binary", False))
        tag = stored.get("status", "")
        self.command_status = tag.encode()
        count = tag.rpartition(" ")[2]
        has_count = tag.startswith(_COUNTING_TAGS) and count.isdigit()
        self.command_tuples = int(count) if has_count else None
        if "error" in stored:
            self.status = ExecStatus.FATAL_ERROR
        elif "rows" in stored:
            self.status = ExecStatus.TUPLES_OK
        else:
            self.status = ExecStatus.COMMAND_OK if tag else ExecStatus.EMPTY_QUERY

    def _as_bytes(self, value: Any) -> bytes | None:
        if value is None or isinstance(value, bytes):
            return value
        # The other types come from a result that a person gave as JSON.
        if isinstance(value, bool):
            return b"t" if value else b"f"
        return (value if isinstance(value, str) else json.dumps(value)).encode(self._encoding)

    def get_value(self, row: int, column: int) -> bytes | None:
        return self._as_bytes(self._rows[row][column])

    def fname(self, column: int) -> bytes | None:
        return self._as_bytes(self._columns[column]["name"])

    def ftype(self, column: int) -> Any:
        return self._columns[column]["type"]

    def fmod(self, column: int) -> Any:
        return self._columns[column]["modifier"]

    def fsize(self, column: int) -> Any:
        return self._columns[column]["size"]

    def fformat(self, column: int) -> int:
        return self.binary_tuples

    def error_field(self, code: int) -> bytes | None:
        fields = self._stored.get("fields", {})
        return self._as_bytes(fields.get(DiagnosticField(code).name.lower()))

    def get_error_message(self, encoding: str = "") -> Any:
        return self._stored.get("error", "")

    @property
    def error_message(self) -> bytes | None:
        return self._as_bytes(self.get_error_message())
