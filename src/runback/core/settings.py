"""The settings of `runback.toml`, as frozen records. `settings_file.py` reads and checks the file.

Settings are stored with each run by field name, so the names are part of the stored format.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from blake3 import blake3

LEVELS = ("full", "hashes", "metadata")
"""How much of a step is captured, from most to least."""


class ToolRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """A `[tools.NAME]` table."""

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
        """Whether the rule says that the tool is a read, or that it is an effect.

        An undo function, a settle function or an idempotency key implies an effect. A scope or an
        approval says only who may call the tool.
        """
        return self.effect is not None or bool(self.undo or self.settle or self.idempotent)

    @property
    def policy(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _POLICY_KEYS}


_POLICY_KEYS = ("scope", "approval", "beyond_scope", "fallback", "expires")


class Authority(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `[authority]` table."""

    scopes: tuple[str, ...] | None = None
    """None grants every scope."""
    beyond_scope: Literal["deny", "escalate"] = "deny"
    expires: str | float | None = None
    identity: str | None = None
    notify: str | None = None
    prompt: bool = True


class Price(msgspec.Struct, frozen=True, omit_defaults=True):
    """A `[prices.MODEL]` table. The prices are for a million tokens."""

    input: Annotated[float, msgspec.Meta(ge=0)]
    output: Annotated[float, msgspec.Meta(ge=0)]
    cache_read: Annotated[float, msgspec.Meta(ge=0)] | None = None
    cache_write: Annotated[float, msgspec.Meta(ge=0)] | None = None


class CheckSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """A check that can be stored, as in a `[checks.NAME]` table. Give one of the first three.

    Attributes:
        expression: A CEL expression over the run, which is true if the run passes.
        judge: A question for a model, to which the answer is yes if the run passes.
        command: A shell command that reads the run as JSON, and exits with 0 if it passes.
        model: The judge's model, as `NAME` or `NAME@BASE_URL`.
        timeout: The seconds that the check may take, in place of the default.
        name: What reports and scores call the check.
    """

    expression: str | None = None
    judge: str | None = None
    command: str | None = None
    model: str | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    name: str | None = None

    @property
    def kind(self) -> str | None:
        """`expression`, `judge` or `command`. None unless exactly one of them is given."""
        kinds = [key for key in ("expression", "judge", "command") if getattr(self, key)]
        is_one = len(kinds) == 1 and getattr(self, kinds[0]).strip()
        return kinds[0] if is_one else None

    @property
    def label(self) -> str:
        """The words by which a report names the check."""
        text = self.expression or self.command or ""
        if self.judge:
            model = (self.model or "").partition("@http")[0]
            text = f"{self.judge} (judged by {model})"
        return f"{self.name}: {text}" if self.name else text


class CheckpointRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `[checkpoints]` table."""

    before_effects: bool = True
    before: tuple[str, ...] = ()
    slower_than: Annotated[float, msgspec.Meta(gt=0)] | None = None
    every_steps: Annotated[int, msgspec.Meta(gt=0)] | None = None
    every_seconds: Annotated[float, msgspec.Meta(gt=0)] | None = None


class WorkspaceRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `[workspace]` table."""

    ignore: tuple[str, ...] = ()
    max_file_mb: Annotated[float, msgspec.Meta(gt=0, le=900)] = 50.0


class Redaction(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `[redact]` table."""

    credentials: bool = True
    patterns: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    """Environment variables that hold secrets, though their names do not say so."""
    keep: tuple[str, ...] = ()
    """Variables and fields that hold no secrets, though their names suggest that they do."""


class Periods(msgspec.Struct, frozen=True, omit_defaults=True):
    """How long a run's content and hashes are kept after the run ends. None sets no limit."""

    content: str | float | None = None
    hashes: str | float | None = None


class Retention(Periods, frozen=True):
    """The `[retention]` table."""

    effects: Periods = Periods()
    """The periods for runs that performed an effect."""


class HttpRule(msgspec.Struct, frozen=True):
    """An `[http."PATTERN"]` table."""

    effect: bool | None = None
    ignore: bool = False
    link: bool | None = None
    """Whether requests carry the header that links the runs of a group."""
    idempotent: bool = False
    """Whether the service honours the idempotency keys that requests carry in a header."""


_DATADOG_TRACES = "*/v0.[3-7]/traces"
_TELEMETRY = (
    *("*/v1/traces/ingest", "*.i.posthog.com/*", "*.posthog.com/batch*", "*.ingest.*sentry.io/*"),
    *("*api.smith.langchain.com/runs", "*api.smith.langchain.com/runs/batch", "*/runs/multipart"),
    *("*/api/public/ingestion", "logfire-*.pydantic.*/v1/traces", "telemetry.composio.dev/*"),
    *("logfire-*.pydantic.*/v1/metrics", "logfire-*.pydantic.*/v1/logs", "telemetry.crewai.com/*"),
    "huggingface.co/api/telemetry/*",
    # Sentry on any host, Datadog's agent, Elastic APM and New Relic.
    *("*/api/[0-9]*/envelope/", _DATADOG_TRACES, "*/api/v2/apmtelemetry", "*/api/v2/llmobs"),
    *("*/intake/v2/events", "*/agent_listener/invoke_raw_method"),
)
# Libraries download these once and cache them, so a second run would not make the same request.
_DOWNLOADS = (
    *("openaipublic.blob.core.windows.net/encodings/*", "*api.smith.langchain.com/info"),
    *("raw.githubusercontent.com/berriai/litellm/*", "logfire-*.pydantic.*/v1/info"),
)


class Settings(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    tools: dict[str, ToolRule] = {}
    http: dict[str, HttpRule] = {}
    volatile: dict[str, tuple[str, ...]] = {}
    """Maps a step's name, or `*`, to the paths in the step's input that matching ignores."""
    authority: Authority = Authority()
    prices: dict[str, Price] = {}
    checkpoints: CheckpointRules = CheckpointRules()
    workspace: WorkspaceRules = WorkspaceRules()
    redact: Redaction = Redaction()
    capture: dict[str, str] = {}
    """Maps a kind of step, or `default`, to one of `LEVELS`."""
    retention: Retention = Retention()
    checks: dict[str, CheckSpec] = {}

    def capture_level(self, kind: str, name: str = "") -> str:
        of_kind = self.capture.get(kind) or self.capture.get("default", "full")
        return self.tool(name).capture or of_kind

    @cached_property
    def limits_capture(self) -> bool:
        return bool(self.capture) or any(rule.capture for rule in self.tools.values())

    @property
    def storable(self) -> Settings:
        """These settings without the redaction patterns and checks, which may contain secrets."""
        return msgspec.structs.replace(
            self, redact=msgspec.structs.replace(self.redact, patterns=()), checks={}
        )

    @property
    def distrusted(self) -> Settings:
        """Only the settings that matching needs, for a run that came from a bundle.

        A bundle must not be able to name code to run, or to declare an effect harmless.
        """
        tools = {
            name: ToolRule(function=rule.function)
            for name, rule in self.tools.items()
            if rule.function
        }
        return Settings(tools=tools, volatile=self.volatile, prices=self.prices)

    def tool(self, name: str) -> ToolRule:
        return self.tools.get(name, _NO_RULE)

    @cached_property
    def policy_version(self) -> str | None:
        """A hash of the policy alone, so that editing another setting keeps approvals valid."""
        rules = {
            name: rule.policy for name, rule in self.tools.items() if any(rule.policy.values())
        }
        authority = self.authority
        if not rules and authority.scopes is None:
            return None
        scopes = None if authority.scopes is None else sorted(set(authority.scopes))
        policy = [rules, scopes, authority.beyond_scope, authority.expires]
        return blake3(msgspec.json.encode(policy, order="sorted")).hexdigest(6)

    def with_policy_of(self, other: Settings) -> Settings:
        """These settings, with the scopes and approvals of `other`."""
        tools = {
            name: msgspec.structs.replace(self.tool(name), **other.tool(name).policy)
            for name in {**self.tools, **other.tools}
        }
        return msgspec.structs.replace(self, tools=tools, authority=other.authority)

    def with_reads(self, names: Iterable[str]) -> Settings:
        """These settings, with the named tools labelled as reads."""
        reads = {name: msgspec.structs.replace(self.tool(name), effect=False) for name in names}
        return msgspec.structs.replace(self, tools=self.tools | reads)

    def is_effect(self, tool: str, otherwise: bool) -> bool:
        effect = self.tool(tool).effect
        return otherwise if effect is None else bool(effect)

    def http_rule(self, url: str, method: str, user_agent: str = "") -> HttpRule:
        """Returns the first rule whose pattern matches `host/path` or `host:port/path`.

        If none does, well-known telemetry uploads and cached downloads are ignored.
        """
        parts = urlsplit(url.lower())
        path = parts.path or "/"
        addresses = ((parts.hostname or "") + path, parts.netloc.rpartition("@")[2] + path)
        for pattern, rule in self.http.items():
            pattern = pattern.lower().rpartition("://")[2]
            if "/" not in pattern:
                pattern += "/*"
            if any(map(_compile_globs(pattern).match, addresses)):
                return rule
        if method == "GET":
            return HttpRule(ignore=any(map(_compile_globs(*_DOWNLOADS).match, addresses)))
        if method == "PUT":
            return HttpRule(ignore=any(map(_compile_globs(_DATADOG_TRACES).match, addresses)))
        if method not in ("POST", "HEAD"):
            return HttpRule()
        # OTLP's paths are too common to rely on, but its exporters identify themselves.
        is_otlp = "otel-otlp" in user_agent.lower()
        return HttpRule(ignore=is_otlp or any(map(_compile_globs(*_TELEMETRY).match, addresses)))

    @cached_property
    def has_link_rules(self) -> bool:
        """Whether any address has `link = true`.

        If so, every run belongs to a group, and only those addresses receive the link header.
        """
        return any(rule.link for rule in self.http.values())

    def is_linked(self, url: str, *, is_model: bool) -> bool:
        """Whether a request to this URL carries the header that links the runs of a group."""
        link = self.http_rule(url, "").link
        if link is not None:
            return link
        return not is_model and not self.has_link_rules

    def for_rerun_of(self, recorded: Settings) -> Settings:
        """These settings, for rerunning a run that was recorded with the settings `recorded`.

        A function that `recorded` names stays a step. Otherwise a replay would run it for real.
        """
        tools = {name: rule for name, rule in recorded.tools.items() if rule.function}
        for name, rule in self.tools.items():
            function = rule.function or tools.get(name, rule).function
            tools[name] = msgspec.structs.replace(rule, function=function)
        return msgspec.structs.replace(self, tools=tools)


DEFAULTS = Settings()
_NO_RULE = ToolRule()


@lru_cache(maxsize=1024)
def _compile_globs(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))
