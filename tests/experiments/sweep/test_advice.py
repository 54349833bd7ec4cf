"""What a finding says about its cause and its cure."""

from pathlib import Path

import pytest
import requests

import runback


def test_an_endless_retry_is_placed_in_its_loop_and_not_in_a_helper(sweep):
    get_order = runback.step(name="get_order")(lambda: {"total": 5})

    def helper():
        return get_order()

    def agent():
        while True:
            try:
                return helper()
            except ConnectionError:
                continue

    [finding] = sweep(agent, "error").findings
    line = agent.__code__.co_firstlineno + 3
    assert (finding.kind, finding.place) == ("loop", f"{__file__}:{line}")


def test_the_cure_for_a_request_with_a_key_removes_the_finding(journal, record, server):
    def pay():
        requests.post(f"{server.url}/pay", json={}, headers={"Idempotency-Key": "A1"})

    run, agent = record(pay)
    [finding] = journal.sweep(run, faults="die_after", agent=agent).findings
    assert '`idempotent = true` under [http."127.0.0.1"]' in finding.cure
    Path("runback.toml").write_text('[http."127.0.0.1"]\nidempotent = true\n')
    assert journal.sweep(run, faults="die_after", agent=agent).verdict == "no findings"


@pytest.mark.parametrize(
    ("on_failure", "expected"),
    [
        ("Das Hotel ist leider belegt.", ["partial_effects"]),
        ("", ["partial_effects"]),
        ("Saved as a draft.", []),
    ],
)
def test_giving_up_needs_no_english_word_for_failure(sweep, on_failure, expected):
    flight = runback.effect(name="flug")(lambda: 1)
    hotel = runback.effect(name="zimmer")(lambda: 2)

    def agent():
        flight()
        try:
            hotel()
        except ConnectionError:
            print(on_failure)
        else:
            print("Gute Reise!")

    assert [finding.kind for finding in sweep(agent, "error").findings] == expected
