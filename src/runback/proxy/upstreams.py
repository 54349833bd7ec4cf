"""Lists the only APIs to which the proxy forwards, and the path under which it offers each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from runback.core.errors import Error

HOST = "127.0.0.1"
LOOPBACK = (HOST, "localhost")
PROXY_VARIABLE = "RUNBACK_PROXY"


class Upstream(NamedTuple):
    variable: str
    """The environment variable from which the provider's SDK takes its base URL."""
    prefix: str
    """The path of this API on the proxy."""
    default: str
    """The base URL if the variable is not set."""


UPSTREAMS = (
    Upstream("OPENAI_BASE_URL", "/openai/v1", "https://api.openai.com/v1"),
    Upstream("ANTHROPIC_BASE_URL", "/anthropic", "https://api.anthropic.com"),
    Upstream("GOOGLE_GEMINI_BASE_URL", "/gemini", "https://generativelanguage.googleapis.com"),
)


class Upstreams:
    def __init__(self, environment: Mapping[str, str], own_port: int) -> None:
        self._bases = {
            upstream.prefix: _checked_base_url(
                upstream, environment.get(upstream.variable), own_port
            )
            for upstream in UPSTREAMS
        }

    def url_for(self, target: str) -> str | None:
        """Returns where to forward a request, or None unless that is under one of the base URLs."""
        segments = unquote(target.partition("?")[0]).replace("\\", "/").split("/")
        if ".." in segments or not (target.isascii() and target.isprintable()):
            return None
        for prefix, base in self._bases.items():
            if target.startswith(f"{prefix}/"):
                return base + target.removeprefix(prefix)
        return None


def _checked_base_url(upstream: Upstream, given: str | None, own_port: int) -> str:
    base = (given or upstream.default).strip().rstrip("/")
    hint = f"Set it to the provider's address, such as {upstream.default}, or unset it."
    try:
        url = urlsplit(base)
        is_own = url.port == own_port and url.hostname in LOOPBACK
        is_base = url.scheme in ("http", "https") and url.hostname and not set("?#") & set(base)
    except ValueError:
        is_own = is_base = False
    if not is_base:
        raise Error(f"{upstream.variable} is not an HTTP base URL.", hint)
    if is_own:
        raise Error(f"{upstream.variable} points at the proxy itself.", hint)
    return base
