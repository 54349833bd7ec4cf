"""Claims on real conversations. The oracle shares no code with the extractor: it splits on spaces
and punctuation, and compares floats. Run with `-s` to see the figures."""

import json
import re
from collections import Counter
from itertools import pairwise

import pytest

import runback
from tests.support import tau

pytestmark = pytest.mark.skipif(not tau.FILES, reason="no tau-bench runs in ../shared/data")

AMOUNT = re.compile(r"\$(\d[\d,]*(?:\.\d+)?)")
TOKEN = re.compile(r"[A-Za-z0-9_]+")


def is_id(token):
    return len(token) >= 6 and (re.search(r"\d", token) or (token.isupper() and len(token) == 6))


def numbers_in(result):
    """The numbers of a JSON result, or those that stand as words in a text."""
    found = []
    try:
        json.loads(result, parse_int=found.append, parse_float=found.append)
    except ValueError:
        found = [word.strip(".,") for word in result.split() if re.fullmatch(r"[\d.]+,?", word)]
    return {round(abs(float(number)), 2) for number in found if number}


def repeated(answer, results):
    """The amounts and ids of the answer that some tool's result holds, as they are written."""
    numbers = {number for result in results for number in numbers_in(result)}
    tokens = {token for result in results for token in TOKEN.findall(result)}
    amounts = {m[0].rstrip(",") for m in AMOUNT.finditer(answer) if value_of(m[0]) in numbers}
    return amounts | {token for token in TOKEN.findall(answer) if is_id(token) and token in tokens}


def value_of(amount):
    return float(amount.strip("$").replace(",", ""))


def near_miss(fact, everything):
    """The fact with the smallest change to its end that gives a value found nowhere in the run."""
    if fact.startswith("$"):
        taken = {round(float(n), 2) for n in re.findall(r"\d+\.?\d*", everything.replace(",", ""))}
        unit = 0.01 if "." in fact else 1
        values = (round(value_of(fact) + unit * step, 2) for step in range(1, 1000))
        return f"${next(v for v in values if v not in taken):,.{2 * ('.' in fact)}f}"
    endings = [*"0123456789"] if fact[-1].isdigit() else [*"ABCDEFGH"]
    changed = (fact[:-1] + ending for ending in (*endings, "99"))
    return next(other for other in changed if other not in everything)


def returning(result):
    return lambda **arguments: result


def record(messages, answer):
    """A run of the conversation's tool calls, and then one reply."""

    @runback.agent
    def play():
        for asked, message in pairwise(messages):
            if message["role"] == "tool":
                call = asked["tool_calls"][0]["function"]
                mark = runback.step if call["name"].startswith(tau.READS) else runback.effect
                tool = mark(name=call["name"])(returning(message.get("content", "")))
                tool(**json.loads(call["arguments"]))
        runback.step(kind="model", name="model")(returning(answer))()

    play()


def bound(journal):
    claims = journal.claims("last").claims
    return {claim.text.lstrip("#") for claim in claims if claim.verdict == "match"}, claims


@pytest.mark.slow
def test_what_answers_repeat_is_bound_and_near_misses_are_not(journal):
    counts, missed, fooled = Counter(), [], []
    for file in tau.FILES:
        messages = tau.trajectory(file)
        spoken = [n for n, m in enumerate(messages) if m["role"] == "assistant" and "content" in m]
        before = messages[: spoken[-1]]
        # All of the replies as one answer, since the last is often only a goodbye.
        answer = "\n\n".join(messages[n]["content"] for n in spoken)
        facts = repeated(answer, [m.get("content", "") for m in before if m["role"] == "tool"])
        if not facts:
            continue
        everything = json.dumps(messages)
        misses = {fact: near_miss(fact, everything) for fact in facts}
        written = re.compile(rf"\$\d(?:[\d,]*\d)?(?:\.\d+)?|{TOKEN.pattern}")
        altered = written.sub(lambda found, new=misses: new.get(found[0], found[0]), answer)
        assert all(miss in altered for miss in misses.values())

        record(before, f"{answer}\n\n{altered}")
        matched, claims = bound(journal)
        for fact in facts:
            counts["amounts" if fact.startswith("$") else "ids"] += 1
        counts["runs"] += 1
        missed += [(file.stem, fact) for fact in facts - matched]
        fooled += [(file.stem, miss) for miss in misses.values() if miss in matched]
        assert all(claim.evidence.hash for claim in claims if claim.verdict == "match")

    total = counts["amounts"] + counts["ids"]
    print(f"\n{dict(counts)}, {total - len(missed)} of {total} bound; not: {missed}")
    assert total > 1000 and len(missed) <= 0.05 * total
    assert fooled == []
