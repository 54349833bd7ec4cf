"""A few of the pairs that `python -m benchmarks.sweep` measures."""

import linecache

import pytest

from benchmarks.sweep.trial import try_pair

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "line", "twin_is_covered"),
    [
        ("look_up_before_retry", 'return pay("I-1")', False),
        ("booking_by_hand", 'book("hotels")', True),
        ("unreadable_list", 'response = httpx.get(f"{SHOP}/invoices").raise_for_status()', True),
        ("cut_off_draft", "return OpenAI().chat.completions.create(", True),
    ],
)
def test_the_bug_is_found_at_its_line_and_its_twin_is_not_accused(name, line, twin_is_covered):
    trial = try_pair(name)
    assert (trial.is_found, trial.is_twin_accused) == (True, False)
    [finding] = [each for each in trial.buggy["findings"] if each["kind"] == trial.kind]
    file, _, number = finding["place"].rpartition(":")
    assert linecache.getline(file, int(number)).strip().startswith(line)
    assert (not trial.fixed["not_covered"]) == twin_is_covered
