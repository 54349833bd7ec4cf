"""Takes a store's URL apart, so that its password goes to the server and nowhere else."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from runback.core.errors import Error

_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d*)?"
_URL = (
    r"(?i)postgres(?:ql)?://(?:(?P<user>[^:/?]*)(?::(?P<password>[^/]*))?@)?"
    rf"(?P<rest>{_HOST}(?:,{_HOST})*(?:/[^?@\s]*)?)(?:\?(?P<query>[^@\s]*))?"
)
_LOOKS_LIKE_URL = re.compile(r"://|^postgres(?:ql)?:|\bpassword\s*=", re.IGNORECASE)
_SECRET = re.compile(r"password|secret|scram_\w+_key")
_FORM = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"


@dataclass(frozen=True)
class Address:
    place: str
    """The URL without its secrets. It names the store everywhere, in other processes too."""
    server: str
    """The place without Runback's own parameters, for libpq."""
    schema: str
    pool: int
    secrets: dict[str, str] = field(repr=False)


def is_url(given: str) -> bool:
    """Also true for a malformed URL, since a folder with that name would reveal the password."""
    return bool(_LOOKS_LIKE_URL.search(given))


def parse(url: str) -> Address:
    """No error quotes the URL, because any part of a malformed URL may be the password."""
    found = re.fullmatch(_URL, url.strip())
    if not found or not url.strip().isprintable():
        raise _malformed(url)

    secrets: dict[str, str] = {}
    public: dict[str, str] = {}
    if found["password"]:
        secrets["password"] = unquote(found["password"])
    for parameter in (found["query"] or "").split("&"):
        if not parameter:
            continue
        quoted_name, equals, value = parameter.partition("=")
        if not equals:
            raise _malformed(url)
        name = unquote(quoted_name).lower()
        if _SECRET.search(name):
            secrets[name] = unquote(value)
        else:
            public[quoted_name] = value

    user = found["user"].replace("@", "%40") + "@" if found["user"] else ""
    start = f"postgresql://{user}{found['rest']}"
    place = _with_query(start, public)
    schema = public.pop("schema", "runback")
    pool = public.pop("pool", "8")
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema):
        raise Error("The store's schema is not a plain name.", "Use a to z, digits and _.")
    if not re.fullmatch(r"[1-9][0-9]{0,2}", pool):
        raise Error("The store's pool is not a number of connections.", "Use 1 to 999.")
    return Address(place, _with_query(start, public), schema, int(pool), secrets)


def _with_query(start: str, parameters: dict[str, str]) -> str:
    query = "&".join(f"{name}={value}" for name, value in parameters.items())
    return f"{start}?{query}" if query else start


def _malformed(url: str) -> Error:
    scheme = re.match(r"(?!postgres(?:ql)?:)[\w+.-]+://", url, re.IGNORECASE)
    if scheme:
        return Error(
            f"Runback keeps journals in folders and in PostgreSQL, not at {scheme[0]} URLs.",
            f"Give `store=` or RUNBACK_STORE the path of a folder, or {_FORM}",
        )
    return Error(
        "The store's URL cannot be read.",
        f"Write it as {_FORM}, with any / @ & or space in a part percent-encoded.",
    )
