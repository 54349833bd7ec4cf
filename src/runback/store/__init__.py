"""Where journals are kept."""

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
"""For each place, what was taken out of the URL that last named it."""


def locate(url: str | os.PathLike[str] | None = None) -> str:
    """The given store, else `RUNBACK_STORE`, else the nearest `.runback` folder. A URL comes back
    without its password, which this process remembers."""
    given = os.fspath(url) if url else os.environ.get("RUNBACK_STORE")
    if given and is_url(given):
        address = parse(given)
        _secrets.setdefault(address.place, {}).update(address.secrets)
        return address.place
    if given:
        return os.path.abspath(os.path.expanduser(given))
    here = Path.cwd()
    found = (place / FOLDER for place in (here, *here.parents) if (place / FOLDER).is_dir())
    return str(next(found, here / FOLDER))


def open_store(url: str | os.PathLike[str] | None = None) -> Store:
    """One `Store` for each place in a process. Nothing is touched before the first use."""
    place = locate(url)
    return _open.get(place) or _open.setdefault(place, Store(_database(place)))


def with_secrets(place: str) -> str:
    """For `RUNBACK_STORE` in another `runback` command, and never for a file or a message."""
    query = urlencode(_secrets.get(place, {}), quote_via=quote)
    return f"{place}{'&' if '?' in place else '?'}{query}" if query else place


def secrets_of(place: str) -> list[str]:
    """The passwords that this process holds for a store, so that they can be looked for."""
    return list(_secrets.get(place, {}).values())


def use_relay(place: str, path: str) -> None:
    """From now on this process reaches that store through the process that listens at `path`."""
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
        # A job that comes from another machine names its store, and brings no password.
        with suppress(Error, OSError):
            locate()
    return Postgres(parse(place), _secrets[place])
