"""Prices the tokens of a model call, by the settings or else by the list in `genai-prices`.

That library is slow to load, so it is imported only for a call that it may know. Only the data
that was installed with it is used, and nothing is fetched.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from runback.core.settings import Price

_COUNTS = (
    *("input_tokens", "output_tokens"),
    *("cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens"),
)
_SOLD_BY_ITS_MAKER = re.compile(r"(gpt-(?!oss)|chatgpt-|o\d|claude-|gemini-|grok-)", re.IGNORECASE)
"""Behind an unknown gateway, such a model still has its maker's price. A model with open weights
has no price until it is known who serves it."""


def configured_cost(
    usage: Mapping[str, Any], model: str, prices: Mapping[str, Price]
) -> float | None:
    """Returns the cost by `[prices]`, or None if that table does not list the model."""
    matches = (price for pattern, price in prices.items() if fnmatchcase(model, pattern))
    price = prices.get(model) or next(matches, None)
    if price is None:
        return None
    cost = usage["input_tokens"] * price.input + usage["output_tokens"] * price.output
    if price.cache_read is not None:
        cost += usage.get("cache_read_tokens", 0) * (price.cache_read - price.input)
    if price.cache_write is not None:
        cost += usage.get("cache_write_tokens", 0) * (price.cache_write - price.input)
    return float(cost / 1e6)


def listed_cost(
    usage: Mapping[str, Any], models: list[str], endpoint: str, time: dt.datetime
) -> float | None:
    """Returns the cost in US dollars at the list price of that time, or None if none is known.

    `models` are the names that one model goes by, with the most exact name first.
    """
    lookups: list[tuple[str, str | None]] = []
    if endpoint.startswith("https://"):
        lookups += [(model, endpoint) for model in models]
    lookups += [(model, None) for model in models if _SOLD_BY_ITS_MAKER.match(model)]
    if not lookups:
        return None

    from genai_prices import Usage, calc_price

    for model, address in lookups:
        try:
            counts = Usage(**{name: usage[name] for name in _COUNTS if name in usage})
            found = calc_price(
                counts, model, provider_api_url=address, genai_request_timestamp=time
            )
        except (LookupError, ValueError):
            # The provider or the model is not listed, or the counts contradict each other.
            continue
        # A listed model may lack its prices, and then comes to 0.
        if found.total_price or model.endswith(":free"):
            return float(found.total_price)
    return None
