"""Checks what an agent says against the results of its steps.

The check is a heuristic: it applies rules to English text, and asks no model. `facts` finds the
amounts, ids, dates and quotations in a text, and `evidence_matching` looks for each in the step
results that `sources` provides. `action_claims` does the same for statements such as "I refunded
you". `explicit` checks a `claim()` against the step that it cites, and `live` revises the verdicts
with the results of a live replay. `checking` puts these together.
"""

from runback.reports.claims.checking import check_claims
from runback.reports.claims.report import Claim, Claims

__all__ = ["Claim", "Claims", "check_claims"]
