"""The only places to which the proxy forwards, and the path under which each is reached."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from runback.core.errors import Error

HOST = "127.0.0.1"
LOOPBACK = (HOST, "localhost")
PROXY_VARIABLE = "RUNBACK_PROXY"


class Provider(NamedTuple):
    variable: str
    prefix: str
    default: str


PROVIDERS = (
    Provider("OPENAI_BASE_URL", "/openai/v1", "https://api.openai.com/v1"),
    Provider("ANTHROPIC_BASE_URL", "/anthropic", "https://api.anthropic.com"),
    Provider("GOOGLE_GEMINI_BASE_URL", "/gemini", "https://generativelanguage.googleapis.com"),
)


class Upstreams:
    def __init__(self, environment: Mapping[str, str], own_port: int) -> None:
        self._bases = {
            provider.prefix: _checked(provider, environment.get(provider.variable), own_port)
            for provider in PROVIDERS
        }

    def url_for(self, target: str) -> str | None:
        """None for any request target that is not a path under one of the base URLs."""
        segments = unquote(target.partition("?")[0]).replace("\\", "/").split("/")
        if ".." in segments or not (target.isascii() and target.isprintable()):
            return None
        for prefix, base in self._bases.items():
            if target.startswith(f"{prefix}/"):
                return base + target.removeprefix(prefix)
        return None


def _checked(provider: Provider, given: str | None, own_port: int) -> str:
    base = (given or provider.default).strip().rstrip("/")
    hint = f"Set it to the provider's address, such as {provider.default}, or unset it."
    try:
        url = urlsplit(base)
        is_own = url.port == own_port and url.hostname in LOOPBACK
        is_base = url.scheme in ("http", "https") and url.hostname and not set("?#") & set(base)
    except ValueError:
        is_own = is_base = False
    if not is_base:
        raise Error(f"{provider.variable} is not an HTTP base URL.", hint)
    if is_own:
        raise Error(f"{provider.variable} points at the proxy itself.", hint)
    return base
