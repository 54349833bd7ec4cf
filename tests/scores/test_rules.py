import numpy as np
import pytest

import runback
from runback.core.scores import Comparison, is_failing, parse_comparison, value_of


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("reward", 0), ("reward", "0.0"), ("Reward", -1), ("task_reward", 0), ("isCorrect", 0)],
        *[("correctness_score", 0), ("tone", "fail"), ("tone", False), ("tone", "FALSE")],
        *[("toxicity", "fail"), ("no_errors", False), ("qa", "Incorrect"), ("ok", np.False_)],
        *[("passed", "No"), ("Correct", "N"), ("accuracy", "0%")],
    ],
)
def test_these_scores_are_failing(name, given):
    assert is_failing(name, value_of(name, given), None)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("reward", 1), ("reward", 0.5), ("toxicity", 0), ("retries", 0), ("score", 0)],
        *[("reward_hacking", 0), ("jailbreak_success", 0), ("not_resolved", 0), ("tone", "rude")],
        *[("hallucinated", False), ("is_toxic", "false"), ("tone", "pass"), ("tone", True)],
        *[("passed", "Yes"), ("escalated", "no"), ("hallucinated", "No")],
    ],
)
def test_these_scores_are_not_failing(name, given):
    assert not is_failing(name, value_of(name, given), None)


def test_a_percentage_is_a_number():
    assert value_of("accuracy", "85 %") == 0.85


def test_a_condition_names_a_score_in_any_letter_case(any_store, journal):
    runback.agent(lambda: runback.score("Correct", "No")).with_options(id="one")()
    assert [run.id for run in journal.runs(score="correct=fail")] == ["one"]
    assert parse_comparison("correct=fail").holds_for(journal.scores("one")[0])


def test_letters_outside_ascii_are_compared_in_any_case_too(any_store, journal):
    runback.agent(lambda: runback.score("Qualité", "Élevé")).with_options(id="one")()
    conditions = ("QUALITÉ", "qualité=élevé", "qualité!=ÉLEVÉ", "qualité!=médiocre", "sûreté")
    assert [len(journal.runs(score=each)) for each in conditions] == [1, 1, 0, 1, 0]


def test_a_limit_may_be_larger_than_any_store(any_store, journal):
    runback.agent(lambda: None)()
    assert len(journal.runs(limit=10**30)) == 1


def test_a_check_with_an_invisible_character_gives_its_score(journal):
    runback.agent(lambda: "می\u200cشود")()
    assert journal.score_runs("last", check='answer.contains("می\u200cشود")').passed == 1


def test_a_steps_reward_of_zero_is_not_failing():
    assert not is_failing("reward", 0.0, 3)
    assert is_failing("correct", 0.0, 3)


@pytest.mark.parametrize("given", [float("nan"), "inf", "1e999", 10**400, None, [1], "", "a\nb"])
def test_a_value_that_is_no_score_is_refused(given):
    with pytest.raises(runback.Error, match="score"):
        value_of("reward", given)


def test_conditions_are_read_with_or_without_spaces():
    assert parse_comparison("reward") == Comparison("reward")
    assert parse_comparison(" task reward <= .5 ") == Comparison("task reward", "<=", 0.5)
    assert parse_comparison("tone==rude") == Comparison("tone", "=", "rude")


@pytest.mark.parametrize("text", ["", "=1", "reward=", "reward<high", "reward>pass"])
def test_a_malformed_condition_is_refused(text):
    with pytest.raises(runback.Error, match="score"):
        parse_comparison(text)
