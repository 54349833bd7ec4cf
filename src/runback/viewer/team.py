"""The settings of a viewer that a team shares, behind a proxy that signs people in."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from runback.core.errors import Error

GROUP = "group:"
_HEADER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9-]*")
_PREFIX = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*")
_USUAL_PORTS = {"http": 80, "https": 443}


class PublicUrl(NamedTuple):
    """Where people's browsers find the viewer."""

    origin: str
    """The scheme, host and port, as a browser writes them in the Origin header."""
    hostname: str
    prefix: str
    """The path that every address starts with. It is empty, or has no slash at its end."""


class SignIn(NamedTuple):
    """Whose word the viewer takes for who a user is, and what each user may do."""

    user_header: str
    groups_header: str | None
    proxies: tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...]
    approvers: frozenset[str]
    readers: frozenset[str]
    """If this is empty, everyone whom the proxy signs in may read."""

    def trusts(self, peer: str | None) -> bool:
        try:
            address = ipaddress.ip_address(peer or "")
        except ValueError:
            return False
        return any(address in network for network in self.proxies)


def is_listed(listed: Collection[str], user: str, groups: Collection[str]) -> bool:
    """Whether a list of users and `group:` entries covers a user. Names must match exactly."""
    # A user who is named like a group entry is not thereby a member of that group.
    if user in listed and not user.startswith(GROUP):
        return True
    return any(GROUP + group in listed for group in groups)


def public_url(text: str) -> PublicUrl:
    problem = Error(
        f"{text!r} is not an address for the viewer.",
        "Give --url as people type it, such as https://tools.example.com/runback",
    )
    try:
        parts = urlsplit(text.strip())
        port = parts.port
        hostname = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise problem from None
    prefix = parts.path.rstrip("/")
    if parts.scheme not in _USUAL_PORTS or not hostname or not _PREFIX.fullmatch(prefix):
        raise problem
    if parts.query or parts.fragment or parts.username:
        raise problem
    host = f"[{hostname}]" if ":" in hostname else hostname
    if port not in (None, _USUAL_PORTS[parts.scheme]):
        host += f":{port}"
    return PublicUrl(f"{parts.scheme}://{host}", hostname, prefix)


def sign_in(
    user_header: str | None,
    groups_header: str | None = None,
    proxies: Sequence[str] = (),
    approvers: Sequence[str] = (),
    readers: Sequence[str] = (),
) -> SignIn | None:
    """Checks the options of `runback ui`. Returns None if they ask for no sign-in."""
    if user_header is None:
        if groups_header or proxies or approvers or readers:
            raise Error(
                "Roles and trusted proxies need to know who the user is.",
                "Name the header that your proxy sets, as in: --user-header X-Forwarded-Email",
            )
        return None
    for header in (user_header, groups_header):
        if header is not None and not _HEADER_NAME.fullmatch(header):
            raise Error(f"{header!r} is not a header's name.", "Use letters, digits and hyphens.")
    if not proxies:
        raise Error(
            f"Anyone could send the header {user_header}.",
            "Give the address that your proxy connects from, as in: --trusted-proxy 127.0.0.1",
        )
    if not groups_header and any(name.startswith(GROUP) for name in (*approvers, *readers)):
        raise Error(
            "A role is given to a group, but no header says which groups a user is in.",
            "Name it, as in: --groups-header X-Forwarded-Groups",
        )
    networks = tuple(map(_network, proxies))
    return SignIn(user_header, groups_header, networks, frozenset(approvers), frozenset(readers))


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    hint = "Give --trusted-proxy the proxy's IP address, or its network, such as 10.0.4.0/24."
    try:
        network = ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise Error(f"{text!r} is not an IP address.", hint) from None
    if network.prefixlen == 0:
        raise Error(f"{text} is every address, so anyone could name any user.", hint)
    return network
