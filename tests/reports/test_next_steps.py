import runback
from runback.reports import next_steps
from runback.reports.claims.report import what_was_checked
from tests.support.reviewing import POLICY, imported, record
from tests.support.world import World


def test_a_review_leads_with_the_most_urgent_thing(journal, write):
    def advice(run):
        return next_steps.after_review(journal.review(run))

    record(lambda: None, "idle")
    record(lambda: World().effect("pay")(), "bare")
    write("runback.toml", POLICY)
    record(lambda: World().effect("mail")(), "flagged")
    record(lambda: (World().effect("mail")(), World(cut="pay").effect("pay")()), "unknown")
    assert advice("idle") is None
    assert "The run had no policy" in advice("bare")
    assert advice("flagged").endswith("runback show flagged 1")
    assert advice("unknown").endswith("runback settle unknown 2")


def test_an_audit_leads_with_what_the_recording_allows(journal, write):
    assert next_steps.after_audit(journal.audit(record(lambda: None))).endswith("replay run")
    assert "cannot be replayed" in next_steps.after_audit(journal.audit(imported(journal, write)))


def test_a_scorecard_leads_with_its_worst_figure(journal):
    record(lambda: None, "fine")
    assert "runback signoff" in next_steps.after_scorecard(journal.scorecard())
    journal.signoff("fine", owner="lead", version="1", fallback="by hand")
    assert next_steps.after_scorecard(journal.scorecard()) is None
    record(lambda: (World().effect("pay")(), 1 / 0), "half")
    assert "half done" in next_steps.after_scorecard(journal.scorecard())


def test_claims_say_what_they_checked_and_that_they_are_a_heuristic(journal):
    @runback.step
    def order():
        return {"total": 120}

    def support():
        runback.claim("The total is $120", evidence=order())
        return "Your order's total is $150."

    claims = journal.claims(record(support))
    checked = what_was_checked(claims)
    assert "the value that the agent returned) and 1 claim() call." in checked
    assert checked in claims.to_json()["caveat"]
    assert "heuristic" in claims.to_json()["caveat"]
    assert next_steps.after_claims(claims).endswith("runback show run 1")
    assert "Nothing was checked" in what_was_checked(journal.claims(record(lambda: None, "idle")))
