"""Tells whether a run passes a check: an expression, a judge, a command or a function."""

from runback.core.settings import CheckSpec
from runback.experiments.checks.assessment import (
    Agreement,
    Weakness,
    agreement,
    estimate_weakness,
    weakness,
)
from runback.experiments.checks.judgement import Judgement
from runback.experiments.checks.judging import estimate, judge
from runback.experiments.checks.model_judge import score_name
from runback.experiments.checks.parsing import Check, label, parse, storable

__all__ = [
    "Agreement",
    "Check",
    "CheckSpec",
    "Judgement",
    "Weakness",
    "agreement",
    "estimate",
    "estimate_weakness",
    "judge",
    "label",
    "parse",
    "score_name",
    "storable",
    "weakness",
]
