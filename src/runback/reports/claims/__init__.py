"""Checks what an agent says against its receipts.

`facts` and `deeds` find what a text asserts, and `sources` what the run can show for it. `binding`
and `deeds` set one against the other, `explicit` does so for a `claim()`, and `today` adds what a
live replay found. All of it is rules over text: no model is asked.
"""

from runback.reports.claims.checking import check_claims
from runback.reports.claims.report import Claim, Claims

__all__ = ["Claim", "Claims", "check_claims"]
