"""Searches of real runs, against counts that are taken from their files without Runback."""

import json
import re

import pytest

from tests.support.tau import FILES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FILES, reason="../shared/data is absent")]

SEARCHES = [
    *("refund", "REFUNDS", "the", "stop", "error", "insurance baggage", '"travel insurance"'),
    *('"gift card" exchange', '"not found"', "transfer_to_human_agents", "#W8660475", "689.97"),
    *("example.com", "i'd", '"airline agent policy"', "zither"),
]
TOOLS = ["cancel_reservation", "get_order_details", "think", "transfer_to_human_agents", "cancel"]


def texts(messages):
    for message in messages:
        if message["role"] != "system":
            yield message.get("content") or ""
        for call in message.get("tool_calls") or ():
            arguments = json.loads(call["function"]["arguments"])
            pairs = (f"{key} {value}" for key, value in arguments.items())
            yield f"{call['function']['name']} {' '.join(pairs)}"


def pattern(phrase):
    words = re.findall(r"[^\W_]+", phrase)
    return re.compile(r"(?<![^\W_])" + r"[\W_]+".join(words) + r"(?![^\W_])", re.IGNORECASE)


def calls(messages):
    return {call["function"]["name"] for each in messages for call in each.get("tool_calls") or ()}


def test_searches_agree_with_the_source_files(any_store, journal, write):
    sources = {file: json.loads(file.read_bytes())["traj"] for file in FILES}
    file_of = {run.id: run.file for run in journal.import_(FILES).found}
    # tau-bench's files name no model, so some are also imported as requests that do.
    for number, messages in enumerate(list(sources.values())[:3]):
        write(f"named/{number}.json", json.dumps({"model": f"m{number % 2}", "messages": messages}))

    def found(**conditions):
        return {file_of[run.id] for run in journal.runs(**conditions)}

    counts = set()
    for search in SEARCHES:
        patterns = [pattern(phrase) for phrase in re.findall(r'"[^"]*"|\S+', search)]
        expected = {
            str(file)
            for file, messages in sources.items()
            if all(any(map(each.search, texts(messages))) for each in patterns)
        }
        assert found(search=search) == expected, search
        counts.add(len(expected))
    assert len(counts) > 8
    for tool in TOOLS:
        expected = {str(file) for file, messages in sources.items() if tool in calls(messages)}
        assert found(calling=tool) == expected, tool
    journal.import_("named")
    assert [len(journal.runs(model=name)) for name in ("m0", "m1", "m")] == [2, 1, 0]
