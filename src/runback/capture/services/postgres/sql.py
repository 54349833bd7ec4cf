"""Tells from its text what a PostgreSQL statement does. A statement in doubt is a write."""

from __future__ import annotations

import enum
import re
from functools import lru_cache
from typing import NamedTuple

from runback.capture.services.calls import HIDDEN


class Role(enum.Enum):
    READ = "changes nothing"
    SETTING = "changes only the session, and can be repeated on another connection"
    BEGIN = "begins a transaction"
    SAVEPOINT = "makes, releases or returns to a savepoint"
    COMMIT = "ends a transaction, and keeps its work"
    ROLLBACK = "ends a transaction, and discards its work"
    WRITE = "may change data, within the transaction if there is one"
    SCRIPT = "may change data whatever becomes of the transaction, or end or begin transactions"
    UNSUPPORTED = "starts an exchange that is not recorded"


class Meaning(NamedTuple):
    verb: str
    role: Role
    holds: int = 0
    """How many things the session gains that die with it, such as locks and temporary tables. It
    is negative for a statement that releases a lock."""


_TOKEN = re.compile(
    r"""
    (?P<comment> --[^\n\r]* | /\*.*?\*/ )
    | (?P<text> [eE]'(?:[^'\\]|\\.|'')*' | '(?:[^']|'')*'
        | \$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$ )
    | "(?:[^"]|"")*" | \w[\w$]* | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_PASSWORD = re.compile(
    r"(\bpassword\s*)(?:e'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|(\$\w*\$).*?\2)",
    re.IGNORECASE | re.DOTALL,
)
_DEFINITIONS = ("CREATE", "ALTER", "DO")

_QUERIES = ("SELECT", "WITH", "VALUES", "TABLE", "SHOW", "EXPLAIN")
_SETTINGS = ("SET", "RESET", "DISCARD", "DEALLOCATE")
_WRITING_WORDS = frozenset(
    ("INSERT", "UPDATE", "DELETE", "MERGE", "INTO", "SHARE", "CREATE", "EXECUTE", "REFRESH")
)
_HARMLESS_BEFORE_PARENTHESIS = """
    all and any array as between by case cast cube distinct else except exists explain filter from
    group grouping having ilike in intersect join lateral like limit materialized not offset on or
    over rollup row select sets some then union using values when where zone
    bit char character decimal interval numeric time timestamp timestamptz varchar varying vector
    array_agg avg bool_and bool_or count every json_agg json_object_agg jsonb_agg jsonb_object_agg
    max min percentile_cont percentile_disc stddev string_agg sum variance
    dense_rank first_value lag last_value lead ntile rank row_number
    abs ceil ceiling coalesce floor greatest least mod nullif power random round sqrt trunc
    btrim char_length concat concat_ws decode encode format initcap left length lower lpad ltrim md5
    position regexp_match regexp_replace repeat replace right rpad rtrim split_part starts_with
    strpos substr substring trim upper
    age clock_timestamp date date_part date_trunc extract make_date make_interval now timezone
    to_char to_date to_number to_timestamp
    array_length array_position array_to_string cardinality generate_series generate_subscripts
    string_to_array unnest
    json_array_elements json_build_array json_build_object jsonb_array_elements jsonb_array_length
    jsonb_array_elements_text jsonb_build_array jsonb_build_object jsonb_each jsonb_typeof
    row_to_json to_json to_jsonb
    plainto_tsquery to_tsquery to_tsvector ts_rank websearch_to_tsquery
    col_description current_database current_schema current_schemas current_setting format_type
    obj_description pg_backend_pid pg_collation_is_visible pg_get_constraintdef pg_get_expr
    pg_get_indexdef pg_get_serial_sequence pg_get_viewdef pg_table_is_visible pg_type_is_visible
    pg_typeof to_regclass to_regtype version
"""
_HARMLESS = frozenset(_HARMLESS_BEFORE_PARENTHESIS.upper().split())
_OUTSIDE_THE_TRANSACTION = re.compile(
    r"(?:\w+\.)?(?:DBLINK\w*|HTTP(?:_GET|_POST|_PUT|_PATCH|_DELETE)?|PG_BACKGROUND_\w+|LO_EXPORT)"
    r"|AWS_LAMBDA\.INVOKE"
)
"""The functions of well-known extensions whose work a rollback does not take back."""
_LOCKS = re.compile(r"PG_(TRY_)?ADVISORY_LOCK(_SHARED)?")
_UNLOCKS = re.compile(r"PG_ADVISORY_UNLOCK(_SHARED)?")


@lru_cache(maxsize=256)
def meaning_of(sql: str) -> Meaning:
    statements: list[list[str]] = [[]]
    for token in _TOKEN.finditer(sql):
        if token["comment"]:
            if "/*" in token[0][2:]:
                # Comments nest, so it is not known where this comment ends.
                return Meaning("SQL", Role.SCRIPT)
        elif token[0] == ";":
            statements.append([])
        else:
            statements[-1].append("'" if token["text"] else token[0].upper())
    parts = [_meaning_of_one(words) for words in statements if words]
    if len(parts) <= 1:
        return parts[0] if parts else Meaning("SQL", Role.READ)

    roles = {part.role for part in parts}
    if Role.UNSUPPORTED in roles:
        role = Role.UNSUPPORTED
    elif not roles <= {Role.READ, Role.SETTING, Role.WRITE}:
        role = Role.SCRIPT
    elif len(roles) == 1:
        role = parts[0].role
    else:
        role = Role.WRITE
    holds = sum(part.holds for part in parts)
    if Role.SETTING in roles and role is not Role.SETTING:
        # The setting cannot be repeated without the rest.
        holds += 1
    return Meaning(parts[0].verb, role, holds)


def _meaning_of_one(words: list[str]) -> Meaning:
    verb = next((word for word in words if word.isalpha()), "SQL")
    calls = _doubtful_calls(words)
    role = _role_of(verb, words, calls)
    holds = sum(bool(_LOCKS.fullmatch(call)) - bool(_UNLOCKS.fullmatch(call)) for call in calls)
    is_temporary = verb in ("CREATE", "SELECT") and not {"TEMP", "TEMPORARY"}.isdisjoint(words)
    if role is Role.WRITE and (is_temporary or "SET_CONFIG" in calls or verb == "DECLARE"):
        holds += 1
    return Meaning(verb, role, holds)


def _role_of(verb: str, words: list[str], calls: list[str]) -> Role:
    is_program = verb == "COPY" and "PROGRAM" in words
    if is_program or any(map(_OUTSIDE_THE_TRANSACTION.fullmatch, calls)):
        return Role.SCRIPT
    if verb in _QUERIES:
        if not _WRITING_WORDS.isdisjoint(words) or set(calls) - {"SET_CONFIG"}:
            return Role.WRITE
        return Role.SETTING if calls else Role.READ
    if verb in ("BEGIN", "START"):
        return Role.BEGIN
    if verb in ("SAVEPOINT", "RELEASE") or (verb == "ROLLBACK" and "TO" in words):
        return Role.SAVEPOINT
    if verb in ("COMMIT", "END", "ROLLBACK", "ABORT"):
        if "CHAIN" in words or "PREPARED" in words:
            return Role.SCRIPT
        return Role.COMMIT if verb in ("COMMIT", "END") else Role.ROLLBACK
    if verb == "PREPARE":
        return Role.SCRIPT if words[1:2] == ["TRANSACTION"] else Role.SETTING
    if verb == "LISTEN" or (verb == "COPY" and not {"STDIN", "STDOUT"}.isdisjoint(words)):
        return Role.UNSUPPORTED
    return Role.SETTING if verb in _SETTINGS else Role.WRITE


def _doubtful_calls(words: list[str]) -> list[str]:
    """Returns the functions that the statement may call, apart from harmless built-in ones."""
    calls = []
    padded = ["", "", *words]
    for schema, before, name, after in zip(padded, padded[1:], words, words[1:], strict=False):
        is_name = name[0].isalpha() or name[0] in '_"'
        if after != "(" or not is_name or before == "AS":
            continue
        if before == "." and schema != "PG_CATALOG":
            calls.append(f"{schema}.{name}")
        elif name not in _HARMLESS:
            calls.append(name)
    return calls


def without_passwords(sql: str) -> str:
    """Hides the password in a statement such as `ALTER ROLE`."""
    if meaning_of(sql).verb not in _DEFINITIONS and ";" not in sql:
        return sql
    return _PASSWORD.sub(rf"\1'{HIDDEN}'", sql)
