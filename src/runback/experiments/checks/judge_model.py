"""Sends one request to a judge's model, as a chat completion or in Anthropic's format."""

from __future__ import annotations

import datetime as dt
import os
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from runback import providers
from runback.core.credentials import scrub_url
from runback.core.errors import Error
from runback.core.settings import CheckSpec
from runback.experiments.changing import split_model
from runback.query.cost import Spending
from runback.query.prices import configured_cost, listed_cost
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.context import unrecorded

_MAX_OUTPUT_TOKENS = 2048


class Endpoint(NamedTuple):
    model: str
    url: str
    is_anthropic: bool


class Answer(NamedTuple):
    text: str
    spent: Spending
    failure: str | None = None


def endpoint_of(spec: CheckSpec) -> Endpoint:
    """There is no default, so a run is sent only where the user has said."""
    model, base = split_model(spec.model)
    if not model:
        raise Error(
            "A judge needs a model, and none is named.",
            'Give `judge_model="NAME@https://host/v1"`, or set RUNBACK_JUDGE_MODEL. A check in '
            "runback.toml and a CheckSpec name it with the key `model`.",
        )
    anthropic_base = os.environ.get("ANTHROPIC_BASE_URL")
    if base is None and anthropic_base and model.startswith("claude"):
        base = f"{anthropic_base.rstrip('/')}/v1/messages"
    base = (base or os.environ.get("OPENAI_BASE_URL") or "").rstrip("/")
    if not base:
        raise Error(
            f"The judge's model {model} has no endpoint.",
            f"Write {model}@https://host/v1, or set OPENAI_BASE_URL or ANTHROPIC_BASE_URL.",
        )
    try:
        host = urlsplit(base).hostname
    except ValueError:
        hint = f"Write {model}@https://host/v1, or correct OPENAI_BASE_URL or ANTHROPIC_BASE_URL."
        raise Error(f"{scrub_url(base)} is not a valid address for a model.", hint) from None
    if host == "api.anthropic.com":
        base = "https://api.anthropic.com/v1/messages"
    if base.endswith("/messages"):
        return Endpoint(model, base, is_anthropic=True)
    base = base.removesuffix("/chat/completions")
    return Endpoint(model, f"{base}/chat/completions", is_anthropic=False)


def _key_for(endpoint: Endpoint) -> str | None:
    """A provider's own key goes only to the host that its SDK would send it to."""
    for provider in ("ANTHROPIC", "OPENAI") if endpoint.is_anthropic else ("OPENAI",):
        own = os.environ.get(f"{provider}_BASE_URL") or f"https://api.{provider.lower()}.com"
        key = os.environ.get(f"{provider}_API_KEY")
        if key and urlsplit(own)[:2] == urlsplit(endpoint.url)[:2]:
            return key
    return os.environ.get("RUNBACK_MODEL_API_KEY")


def ask(endpoint: Endpoint, instructions: str, text: str, seconds: float) -> Answer:
    import httpx

    from runback.experiments.synthetic_agent.calls import certificates

    key = _key_for(endpoint)
    body: dict[str, Any] = {
        "model": endpoint.model,
        "messages": [{"role": "user", "content": text}],
    }
    if endpoint.is_anthropic:
        body.update(system=instructions, max_tokens=_MAX_OUTPUT_TOKENS)
        headers = {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}
    else:
        body["messages"].insert(0, {"role": "system", "content": instructions})
        headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        with unrecorded(), httpx.Client(verify=certificates(), timeout=seconds) as client:
            response = client.post(endpoint.url, json=body, headers=headers)
    except (httpx.HTTPError, httpx.InvalidURL) as problem:
        # A request that was sent may be paid for, though no answer came.
        spent = Spending() if isinstance(problem, httpx.ConnectError) else Spending(1, None, None)
        failure = f"could not be asked at {scrub_url(endpoint.url)} ({type(problem).__name__})"
        return Answer("", spent, failure)
    if not response.is_success:
        return Answer("", Spending(1), f"refused the request with status {response.status_code}")
    provider = providers.named("anthropic.messages" if endpoint.is_anthropic else "openai.chat")
    assert provider
    reply = provider.reply(response.text)
    spent = Spending(1, None, None)
    if reply.usage.input_tokens is not None and reply.usage.output_tokens is not None:
        spent = spending(endpoint, reply.usage.input_tokens, reply.usage.output_tokens)
    spent += Spending(seconds=response.elapsed.total_seconds())
    return Answer(reply.message.text if reply.message else "", spent)


def spending(endpoint: Endpoint, input_tokens: int, output_tokens: int) -> Spending:
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    cost = configured_cost(usage, endpoint.model, find_settings(".").prices)
    if cost is None:
        cost = listed_cost(usage, [endpoint.model], endpoint.url, dt.datetime.now(dt.UTC))
    return Spending(1, input_tokens + output_tokens, cost)
