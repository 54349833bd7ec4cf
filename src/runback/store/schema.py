"""The tables, as a series of migrations. A released migration never changes; add another."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runback.core.errors import Error


class Only(NamedTuple):
    """A statement for one engine, `sqlite` or `postgres`."""

    engine: str
    sql: str


_SEARCH_INDEX: tuple[str | Only, ...] = (
    # A run is stale if it may have entries that the search index lacks. Every run starts so, which
    # also has the runs of an older store indexed when they are first needed.
    "ALTER TABLE runs ADD COLUMN is_stale INTEGER NOT NULL DEFAULT 1",
    "CREATE INDEX stale_runs ON runs (key) WHERE is_stale = 1",
    "CREATE INDEX runs_by_name ON runs (name, key)",
    "CREATE INDEX runs_by_start ON runs (started)",
    # `length` is how many of the run's entries are indexed.
    """CREATE TABLE summaries (
        run {position}, length INTEGER NOT NULL, request TEXT, outcome TEXT)""",
    Only("sqlite", "CREATE TABLE texts (key {serial}, run BIGINT NOT NULL, words BLOB NOT NULL)"),
    Only(
        "sqlite",
        """CREATE VIRTUAL TABLE word_index
            USING fts5 (words, content = '', columnsize = 0, tokenize = 'ascii')""",
    ),
    Only(
        "postgres",
        """CREATE TABLE texts (
            key {serial}, run BIGINT NOT NULL, words TEXT NOT NULL, lexemes tsvector
            GENERATED ALWAYS AS (array_to_tsvector(string_to_array(btrim(words), ' '))) STORED)""",
    ),
    # With a list of pending entries, each search would have to read all of that list.
    Only(
        "postgres", "CREATE INDEX word_index ON texts USING gin (lexemes) WITH (fastupdate = off)"
    ),
    "CREATE INDEX texts_by_run ON texts (run)",
)

MIGRATIONS: list[tuple[str | Only, ...]] = [
    (
        "CREATE TABLE format (version INTEGER NOT NULL)",
        "INSERT INTO format VALUES (0)",
        # Leases are timed by this one clock, in microseconds, so the machines' need not agree.
        "CREATE VIEW clock AS SELECT {now} AS now",
        # The list of runs. It is only an index: the entries are the source of truth.
        # `owner`, `token`, `expires` and `pause` are the lease. `stage` is the stage of retention.
        # `bundle` is 1 if the run came in a bundle without its files, and 2 if with them.
        # `home` is the store in which the run continues, if this is only a copy.
        """CREATE TABLE runs (
            key {serial}, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL, status TEXT NOT NULL,
            started BIGINT NOT NULL, ended BIGINT, parent TEXT, steps INTEGER,
            tags TEXT NOT NULL,
            owner TEXT NOT NULL, token TEXT NOT NULL, expires BIGINT NOT NULL,
            pause INTEGER NOT NULL DEFAULT 0, stage INTEGER NOT NULL DEFAULT 0,
            pinned INTEGER NOT NULL DEFAULT 0, bundle INTEGER NOT NULL DEFAULT 0,
            home TEXT NOT NULL DEFAULT '')""",
        "CREATE INDEX forks ON runs (parent) WHERE parent IS NOT NULL",
        """CREATE TABLE tags (
            name TEXT, value TEXT, run BIGINT, PRIMARY KEY (name, value, run)) {clustered}""",
        # `position` is the run's key and the entry's place in one number, so that a step is one
        # insert into one tree. Being unique, it also fences off a writer that was superseded.
        # A `checksum` covers compressed bytes, some of which can change and leave the value right.
        """CREATE TABLE entries (
            position {position}, entry {bytes} NOT NULL, link {bytes} NOT NULL, content {bytes},
            checksum BIGINT)""",
        """CREATE TABLE blobs (
            digest {bytes} PRIMARY KEY, data {bytes} NOT NULL, checksum BIGINT NOT NULL)""",
        # The blobs that a prune may be about to delete.
        "CREATE TABLE doomed (digest {bytes} PRIMARY KEY) {clustered}",
        # The chunks of streams that are still open. The step's final record replaces them.
        """CREATE TABLE spool (
            run BIGINT, step INTEGER, part INTEGER, data {bytes} NOT NULL, checksum BIGINT NOT NULL,
            PRIMARY KEY (run, step, part))""",
        """CREATE TABLE experiments (
            id TEXT PRIMARY KEY, started BIGINT NOT NULL, plan {bytes} NOT NULL)""",
        """CREATE TABLE trials (
            experiment TEXT, run TEXT, result {bytes} NOT NULL, PRIMARY KEY (experiment, run))""",
        # `version` rises with each link. `decision` is the rollback that is under way, and
        # `coordinator` the lease token of the process that is carrying it out.
        """CREATE TABLE run_groups (
            name TEXT PRIMARY KEY, version BIGINT NOT NULL, coordinator TEXT NOT NULL,
            decision {bytes})""",
        "CREATE TABLE members (run TEXT PRIMARY KEY, name TEXT NOT NULL) {clustered}",
        "CREATE INDEX members_by_name ON members (name)",
        """CREATE TABLE links (
            giver TEXT, given INTEGER, taker TEXT, taken INTEGER,
            PRIMARY KEY (giver, given, taker, taken)) {clustered}""",
        "CREATE INDEX links_by_taker ON links (taker)",
        # The steps of group members that were rolled back, to which no run may link any more.
        "CREATE TABLE undone (run TEXT, step INTEGER, PRIMARY KEY (run, step)) {clustered}",
    ),
    (
        # `step` is 0 for the whole run. `kind` is `number`, `passed` (with 1 or 0) or `label`.
        """CREATE TABLE scores (
            key {serial}, run BIGINT NOT NULL, step INTEGER NOT NULL, name TEXT NOT NULL,
            source TEXT NOT NULL, given_by TEXT NOT NULL, time BIGINT NOT NULL, kind TEXT NOT NULL,
            number DOUBLE PRECISION, label TEXT, is_failing INTEGER NOT NULL, cited TEXT NOT NULL,
            reason TEXT, identity TEXT, identity_source TEXT)""",
        "CREATE INDEX scores_by_run ON scores (run, name, step)",
        "CREATE INDEX scores_by_name ON scores (lower(name))",
        "CREATE INDEX failing_scores ON scores (run) WHERE is_failing = 1",
        # The runs from before there were scores. An imported one may hold some in its source.
        "CREATE TABLE unscored (run BIGINT PRIMARY KEY) {clustered}",
        "INSERT INTO unscored SELECT key FROM runs WHERE parent IS NULL",
        *_SEARCH_INDEX,
        # The redacted spans that a collector has received. `trace` is the start of its runs' ids.
        """CREATE TABLE held_spans (
            trace TEXT, digest {bytes}, is_root INTEGER NOT NULL, is_pending INTEGER NOT NULL,
            received BIGINT NOT NULL, run TEXT, data {bytes} NOT NULL,
            PRIMARY KEY (trace, digest))""",
        "CREATE INDEX pending_spans ON held_spans (trace, received) WHERE is_pending = 1",
        "CREATE INDEX held_spans_by_run ON held_spans (run)",
    ),
]


def upgrade(place: str, version: int, types: Mapping[str, str]) -> list[str]:
    """Returns the statements that bring a store from this format version to the current one."""
    current = len(MIGRATIONS)
    if version > current:
        raise Error(
            f"The store at {place} has format {version}, from a newer version of Runback. "
            f"This version reads formats up to {current}.",
            "Upgrade Runback, or choose another store with `store=`.",
        )
    steps = []
    for migration in MIGRATIONS[version:]:
        for step in migration:
            if isinstance(step, str):
                steps.append(step.format_map(types))
            elif step.engine == types["engine"]:
                steps.append(step.sql.format_map(types))
    if steps:
        steps.append(f"UPDATE format SET version = {current}")
    return steps


def stand_ins(statements: Sequence[str]) -> list[str]:
    """Returns the statements that let a read-only SQLite store of format 1 be read as it is.

    They make temporary, empty tables for those that its upgrade, `statements`, would add. Views
    show the rows that the upgrade would write.
    """
    views = {
        "runs": "SELECT *, 1 AS is_stale FROM main.runs",
        "unscored": "SELECT key AS run FROM main.runs WHERE parent IS NULL",
    }
    found = [f"CREATE TEMP VIEW {name} AS {query}" for name, query in views.items()]
    for sql in statements:
        table = re.match(r"CREATE (?:VIRTUAL )?TABLE (\w+)", sql)
        if table and table[1] not in views:
            found.append(sql.replace("TABLE ", "TABLE temp.", 1))
    return found
