"""Where journals are kept: in a folder with SQLite, or in PostgreSQL.

A store is known everywhere by its *place*, which is the folder's absolute path or the URL without
its secrets. `sql.py` holds the queries that both engines share, `writer.py` appends to a run, and
`reader.py` loads a run and verifies it.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlencode

from runback.core.errors import Error
from runback.store.addresses import is_url, parse
from runback.store.database import Database
from runback.store.sql import Store
from runback.store.sqlite import SQLite

__all__ = ["Store", "locate", "open_store", "secrets_of", "use_relay", "with_secrets"]

FOLDER = ".runback"

_open: dict[str, Store] = {}
_secrets: dict[str, dict[str, str]] = {}
"""For each place, the secrets from the URL that last named it."""


def locate(url: str | os.PathLike[str] | None = None) -> str:
    """Returns the place of the given store, else of `RUNBACK_STORE`, else of the nearest `.runback`
    folder. A URL is returned without its password, which this process remembers."""
    given = os.fspath(url) if url else os.environ.get("RUNBACK_STORE")
    if given and is_url(given):
        address = parse(given)
        _secrets.setdefault(address.place, {}).update(address.secrets)
        return address.place
    if given:
        return os.path.abspath(os.path.expanduser(given))
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / FOLDER).is_dir():
            return str(folder / FOLDER)
    return str(here / FOLDER)


def open_store(url: str | os.PathLike[str] | None = None) -> Store:
    """Returns this process's one `Store` for the place. Nothing is touched before its first use."""
    place = locate(url)
    if store := _open.get(place):
        return store
    # If two threads get here at once, both must end up with the same store.
    return _open.setdefault(place, Store(_database(place)))


def with_secrets(place: str) -> str:
    """Returns the store's URL with its secrets, for `RUNBACK_STORE` in another `runback` command.
    The result must never go into a file or a message."""
    query = urlencode(_secrets.get(place, {}), quote_via=quote)
    if not query:
        return place
    separator = "&" if "?" in place else "?"
    return place + separator + query


def secrets_of(place: str) -> list[str]:
    """Returns the passwords that this process holds for a store, so that they can be redacted."""
    return list(_secrets.get(place, {}).values())


def use_relay(place: str, path: str) -> None:
    """Makes this process reach the store through the relay that listens at `path`."""
    from runback.store.relay import RelayClient

    _open[place] = Store(RelayClient(place, path))


def _database(place: str) -> Database:
    if not is_url(place):
        return SQLite(Path(place))
    try:
        from runback.store.postgres import Postgres
    except ImportError as problem:
        cause = str(problem).partition("\n")[0].rstrip(".")
        raise Error(
            f"A PostgreSQL store needs psycopg ({cause}).",
            "Install it with: pip install 'runback[postgres]'",
        ) from None
    if not _secrets[place]:
        # A job that comes from another machine names its store but brings no password.
        # This machine's RUNBACK_STORE may have the password.
        with suppress(Error, OSError):
            locate()
    return Postgres(parse(place), _secrets[place])
