"""Says what to do next about each report. Reports print this before their details."""

from __future__ import annotations

import shlex

from runback.query.formatting import count
from runback.reports.audit import Audit
from runback.reports.claims.report import DRIFT, UNVERIFIABLE, Claims
from runback.reports.review import Review
from runback.reports.scorecard import Scorecard


def after_review(review: Review) -> str | None:
    run = shlex.quote(review.run)
    for flag in review.flags:
        if flag.kind == "effect_in_doubt":
            step = flag.steps[0]
            check = f"Find out whether step {step} happened"
            if any(each.step == step and each.origin == "imported" for each in review.actions):
                return f"{check}, in the system that it acted on."
            return f"{check}, then record that with: runback settle {run} {step}"
    if review.status == "waiting":
        return "The run is waiting for a person. See what it needs with: runback inbox"
    for flag in review.flags:
        if flag.steps:
            return f"Start with the first flagged step: runback show {run} {flag.steps[0]}"
    if review.flags:
        return "Compare runback.toml with the flags below."
    if review.signoffs and review.signoffs[-1].is_stale:
        later = shlex.quote(review.signoffs[-1].differs[0].run)
        return f"The agent has changed since the sign-off. See how with: runback review {later}"
    if review.actions and review.policy is None:
        return (
            "Check the actions below. The run had no policy: to require approval for a tool, set "
            "`approval = true` under [tools.NAME] in runback.toml."
        )
    return None


def after_audit(audit: Audit) -> str | None:
    if audit.supports == "replay":
        return f"Check that the current code still matches with: {audit.command}"
    if audit.supports == "reconstruction":
        return f"The run cannot be replayed. Read what happened with: {audit.command}"
    return "Values are missing, so record the agent again: runback record -- COMMAND"


def after_scorecard(scorecard: Scorecard) -> str | None:
    finding, command = scorecard_advice(scorecard)
    return f"{finding} {command}".strip() or None


def scorecard_advice(scorecard: Scorecard) -> tuple[str, str]:
    """Returns what to attend to, and how to do that in a terminal. Either may be empty."""
    if scorecard.failure_handling is not None and scorecard.failure_handling < 1:
        return "Some failures left effects half done.", "Look at a run with: runback review RUN"
    if any(summary.failing for summary in scorecard.scores):
        return "Some runs have a failing score.", "List them with: runback runs --failed"
    if scorecard.preventable_retries:
        retries = count(scorecard.preventable_retries, "retried call")
        return f"{retries} could not have succeeded. Retry only errors that are transient.", ""
    if scorecard.traceability is not None and scorecard.traceability < 1:
        return "Some actions have an incomplete record.", "See what is missing: runback review RUN"
    if scorecard.runs and scorecard.accepted_quality is None:
        finding = "To measure quality, review some runs and sign them off."
        return finding, "Do that with: runback signoff RUN"
    return "", ""


def after_claims(claims: Claims) -> str | None:
    for claim in claims.claims:
        if claim.verdict == DRIFT and claim.evidence:
            command = f"runback show {shlex.quote(claim.evidence.run)} {claim.evidence.step}"
            return f"Compare the first contradicted claim with its step: {command}"
    if any(claim.verdict == UNVERIFIABLE for claim in claims.claims):
        return "Check the unverifiable claims by hand. The recording does not confirm them."
    return None
