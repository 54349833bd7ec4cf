import datetime as dt
import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import runback
from runback import providers
from runback.query.prices import listed_cost
from tests.support.server import completion

TIME = dt.datetime(2025, 11, 1, tzinfo=dt.UTC)
USAGE = {"input_tokens": 10_000, "output_tokens": 1000}
CACHED = {"cache_read_tokens": 4000, "cache_write_tokens": 2000, "cache_write_1h_tokens": 1000}


def record(server, model, answered_by=None):
    details = {"cached_tokens": 4000}
    usage = {"prompt_tokens": 10_000, "completion_tokens": 1000, "prompt_tokens_details": details}
    server.answer = lambda request: (
        completion("hi", answered_by or request.json["model"]) | {"usage": usage}
    )
    body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
    runback.agent(lambda: httpx.post(f"{server.url}/chat/completions", json=body).status_code)()


@pytest.mark.parametrize(
    ("settings", "cost"),
    [
        ("", (6000 * 2.5 + 4000 * 1.25 + 1000 * 10) / 1e6),
        ('[prices."gpt-4*"]\ninput = 100\noutput = 1000', 2),
        ('[prices."gpt-4*"]\ninput = 100\noutput = 1000\ncache_read = 0', 1.6),
    ],
)
def test_the_cost_needs_no_settings_and_settings_win(journal, server, settings, cost):
    Path("runback.toml").write_text(settings)
    record(server, "gpt-4o")
    assert journal.scorecard().total_effort.cost == pytest.approx(cost)


def test_a_deployment_has_the_price_of_the_model_that_answered(journal, server):
    record(server, "production", "gpt-4o-2024-08-06")
    assert journal.scorecard().total_effort.cost == pytest.approx(0.03)


def test_a_budget_needs_no_settings(journal, server):
    for _ in range(2):
        record(server, "gpt-4o")
    # A run's estimate covers its fork and its control.
    cohort = journal.cohort(at=1, model="gpt-4o-mini", check=lambda run: True, budget=0.04, jobs=1)
    assert (len(cohort.rows), cohort.pending) == (1, 1)


@pytest.mark.parametrize("model", ["house-model", "gpt-999", "deepseek-r1", "gpt-oss-120b"])
def test_a_model_without_a_known_price_has_no_cost(journal, server, model):
    record(server, model)
    assert journal.scorecard().total_effort.cost is None


def test_cached_tokens_have_prices_of_their_own():
    cost = listed_cost(USAGE | CACHED, ["claude-sonnet-4-5"], "https://api.anthropic.com", TIME)
    assert cost == pytest.approx((4000 * 3 + 4000 * 0.3 + 1000 * (3.75 + 6 + 15)) / 1e6)


def test_an_open_model_has_the_price_of_its_host():
    cost = listed_cost(USAGE, ["llama-3.3-70b-versatile"], "https://api.groq.com", TIME)
    assert cost == pytest.approx((10_000 * 0.59 + 1000 * 0.79) / 1e6)


def test_the_hosts_price_comes_before_the_makers():
    names = ["claude-sonnet-4-5-20250929", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"]
    cost = listed_cost(USAGE, names, "https://bedrock-runtime.us-east-1.amazonaws.com", TIME)
    assert cost == pytest.approx((10_000 * 3.3 + 1000 * 16.5) / 1e6)


def test_counts_that_contradict_each_other_have_no_cost():
    assert listed_cost(USAGE | {"cache_read_tokens": 20_000}, ["gpt-4o"], "", TIME) is None


@pytest.mark.parametrize(
    ("name", "key", "usage"),
    [
        (
            "openai.responses",
            "usage",
            {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}},
        ),
        ("gemini.generate", "usageMetadata", {"promptTokenCount": 9, "cachedContentTokenCount": 4}),
        ("gemini.interactions", "usage", {"total_input_tokens": 9, "total_cached_tokens": 4}),
        ("anthropic.messages", "usage", {"input_tokens": 5, "cache_read_input_tokens": 4}),
    ],
)
def test_cached_tokens_are_counted_as_a_part_of_the_input(name, key, usage):
    counted = providers.named(name).reply(json.dumps({key: usage})).usage
    assert (counted.input_tokens, counted.cache_read_tokens) == (9, 4)


def test_a_recorded_agent_does_not_load_the_prices(server):
    server.answer = lambda request: completion("hi", "gpt-4o")
    program = f"""
import sys, httpx, runback
body = {{"model": "gpt-4o", "messages": [{{"role": "user", "content": "hi"}}]}}
runback.agent(lambda: httpx.post("{server.url}/chat/completions", json=body).status_code)()
import runback.query.cost
print("genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
