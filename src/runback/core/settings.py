"""What `runback.toml` says."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from blake3 import blake3

WORKSPACE = "workspace"
"""Given in place of an undo function: restoring the files undoes the effect."""
LEVELS = ("full", "hashes", "metadata")


class ToolRule(msgspec.Struct, frozen=True, omit_defaults=True):
    effect: bool | Literal["workspace"] | None = None
    function: str | None = None
    idempotent: bool = False
    undo: str | None = None
    settle: str | None = None
    scope: str | None = None
    approval: bool | str = False
    beyond_scope: Literal["deny", "escalate"] | None = None
    fallback: str | None = None
    expires: str | float | None = None
    capture: str | None = None

    @property
    def has_policy(self) -> bool:
        return bool(self.scope or self.approval)

    @property
    def is_label(self) -> bool:
        """Whether it says if the tool is a read or an effect. Only effects have undo and settle
        functions or idempotency keys. A scope or an approval only says who may call the tool."""
        return self.effect is not None or bool(self.undo or self.settle or self.idempotent)

    @property
    def policy(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _POLICY}


_POLICY = ("scope", "approval", "beyond_scope", "fallback", "expires")


class Authority(msgspec.Struct, frozen=True, omit_defaults=True):
    scopes: tuple[str, ...] | None = None
    """None grants every scope."""
    beyond_scope: Literal["deny", "escalate"] = "deny"
    expires: str | float | None = None
    identity: str | None = None
    notify: str | None = None
    prompt: bool = True


class Price(msgspec.Struct, frozen=True):
    """For a million tokens."""

    input: Annotated[float, msgspec.Meta(ge=0)]
    output: Annotated[float, msgspec.Meta(ge=0)]


class CheckpointRules(msgspec.Struct, frozen=True, omit_defaults=True):
    before_effects: bool = True
    before: tuple[str, ...] = ()
    slower_than: Annotated[float, msgspec.Meta(gt=0)] | None = None
    every_steps: Annotated[int, msgspec.Meta(gt=0)] | None = None
    every_seconds: Annotated[float, msgspec.Meta(gt=0)] | None = None


class WorkspaceRules(msgspec.Struct, frozen=True, omit_defaults=True):
    ignore: tuple[str, ...] = ()
    max_file_mb: Annotated[float, msgspec.Meta(gt=0, le=900)] = 50.0


class Redaction(msgspec.Struct, frozen=True, omit_defaults=True):
    credentials: bool = True
    patterns: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    """Environment variables that hold secrets, though their names do not say so."""
    keep: tuple[str, ...] = ()
    """And those that only seem to."""


class Periods(msgspec.Struct, frozen=True, omit_defaults=True):
    """How long after a run's end each is kept. None is for ever."""

    content: str | float | None = None
    hashes: str | float | None = None


class Retention(Periods, frozen=True):
    effects: Periods = Periods()
    """For the runs that performed an effect."""


class HttpRule(msgspec.Struct, frozen=True):
    effect: bool | None = None
    ignore: bool = False
    link: bool | None = None
    """Whether requests carry the header that links the runs of a group."""


_TELEMETRY = (
    *("*/v1/traces/ingest", "*.i.posthog.com/*", "*.posthog.com/batch*", "*.ingest.*sentry.io/*"),
    *("*api.smith.langchain.com/runs", "*api.smith.langchain.com/runs/batch", "*/runs/multipart"),
    *("*/api/public/ingestion", "logfire-*.pydantic.*/v1/traces", "telemetry.composio.dev/*"),
    *("logfire-*.pydantic.*/v1/metrics", "logfire-*.pydantic.*/v1/logs", "telemetry.crewai.com/*"),
    "huggingface.co/api/telemetry/*",
)
# What libraries download once and keep, so that a second run would not ask for it.
_DOWNLOADS = (
    *("openaipublic.blob.core.windows.net/encodings/*", "*api.smith.langchain.com/info"),
    *("raw.githubusercontent.com/berriai/litellm/*", "logfire-*.pydantic.*/v1/info"),
)


class Settings(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    tools: dict[str, ToolRule] = {}
    http: dict[str, HttpRule] = {}
    volatile: dict[str, tuple[str, ...]] = {}
    """For a step's name, or `*`: the paths in its input that matching leaves out."""
    authority: Authority = Authority()
    prices: dict[str, Price] = {}
    checkpoints: CheckpointRules = CheckpointRules()
    workspace: WorkspaceRules = WorkspaceRules()
    redact: Redaction = Redaction()
    capture: dict[str, str] = {}
    """For a kind of step, or `default`: one of `LEVELS`."""
    retention: Retention = Retention()

    def capture_level(self, kind: str, name: str = "") -> str:
        of_kind = self.capture.get(kind) or self.capture.get("default", "full")
        return self.tool(name).capture or of_kind

    @cached_property
    def limits_capture(self) -> bool:
        return bool(self.capture) or any(rule.capture for rule in self.tools.values())

    @property
    def storable(self) -> Settings:
        """A pattern may spell out the very thing that it is to hide."""
        return msgspec.structs.replace(
            self, redact=msgspec.structs.replace(self.redact, patterns=())
        )

    @property
    def distrusted(self) -> Settings:
        """What matching needs. A bundle may not name code to load, or call an effect harmless."""
        named = {
            name: ToolRule(function=r.function) for name, r in self.tools.items() if r.function
        }
        return Settings(tools=named, volatile=self.volatile, prices=self.prices)

    def tool(self, name: str) -> ToolRule:
        return self.tools.get(name, _NO_RULE)

    @cached_property
    def policy_version(self) -> str | None:
        """Names what decides who may do what, so that no other edit voids an approval."""
        rules = {name: rule.policy for name, rule in self.tools.items()}
        rules = {name: rule for name, rule in rules.items() if any(rule.values())}
        given = self.authority
        if not rules and given.scopes is None:
            return None
        scopes = given.scopes and sorted(set(given.scopes))
        policy = [rules, scopes, given.beyond_scope, given.expires]
        return blake3(msgspec.json.encode(policy, order="sorted")).hexdigest(6)

    def with_policy_of(self, other: Settings) -> Settings:
        """These settings, with the policy of the others."""
        tools = {
            name: msgspec.structs.replace(self.tool(name), **other.tool(name).policy)
            for name in {**self.tools, **other.tools}
        }
        return msgspec.structs.replace(self, tools=tools, authority=other.authority)

    def with_reads(self, names: Iterable[str]) -> Settings:
        """These settings, with those tools marked as reads."""
        reads = {name: msgspec.structs.replace(self.tool(name), effect=False) for name in names}
        return msgspec.structs.replace(self, tools=self.tools | reads)

    def is_effect(self, tool: str, otherwise: bool) -> bool:
        effect = self.tool(tool).effect
        return otherwise if effect is None else bool(effect)

    def http_rule(self, url: str, method: str, user_agent: str = "") -> HttpRule:
        """The first rule whose pattern fits `host/path` or `host:port/path`."""
        parts = urlsplit(url.lower())
        hosts = parts.hostname or "", parts.netloc.rpartition("@")[2]
        addresses = [host + (parts.path or "/") for host in hosts]
        for pattern, rule in self.http.items():
            pattern = pattern.lower().rpartition("://")[2]
            if _fits(addresses, [pattern if "/" in pattern else f"{pattern}/*"]):
                return rule
        if method == "GET":
            return HttpRule(ignore=_fits(addresses, _DOWNLOADS))
        # OTLP's paths are too common to go by, and its exporters name themselves.
        is_upload = _fits(addresses, _TELEMETRY) or "otel-otlp" in user_agent.lower()
        return HttpRule(ignore=is_upload and method in ("POST", "HEAD"))

    @cached_property
    def has_link_rules(self) -> bool:
        """Then every run is in a group, and only these addresses are told."""
        return any(rule.link for rule in self.http.values())

    def is_linked(self, url: str, *, is_model: bool) -> bool:
        link = self.http_rule(url, "").link
        return not (is_model or self.has_link_rules) if link is None else link

    def for_rerun_of(self, recorded: Settings) -> Settings:
        """These settings, for running a recording again. A function that was named then stays a
        step, or a replay would perform it."""
        named = {name: rule for name, rule in recorded.tools.items() if rule.function}
        for name, rule in self.tools.items():
            function = rule.function or named.get(name, rule).function
            named[name] = msgspec.structs.replace(rule, function=function)
        return msgspec.structs.replace(self, tools=named)


DEFAULTS = Settings()
_NO_RULE = ToolRule()


def _fits(addresses: list[str], patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(address, pattern) for pattern in patterns for address in addresses)
