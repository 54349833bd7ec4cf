"""The review and the scorecard, and the edits that the inbox refuses."""

import dataclasses

import pytest

from runback.core.codec import encode, parse
from runback.viewer.decisions import left_out
from tests.viewer.payments import ask_for_refund

REVIEW = "/runs/ticket/review"
NOTE = {"form": "note", "by": "Ada", "wrong": "Too much", "found": "A complaint", "change": "Halve"}


def test_notes_and_signoffs_are_added_timed_and_shown_stale(any_store, journal, visitor):
    ask_for_refund()
    journal.approve("ticket", 1, by="Bob", args={"cents": 500})
    ask_for_refund()
    page = visitor.get(REVIEW)
    assert "cents: 500 instead of 24900" in page.text
    assert "Time spent" not in visitor.get("/scorecard").text

    refused = visitor.send(REVIEW, REVIEW, 400, **NOTE | {"found": " "})
    assert "Say how it was found" in refused.text and "Too much" in refused.text
    signoff = {"form": "signoff", "by": "Ada", "version": "1.4", "fallback": "By hand"}
    assert "current Ada" in visitor.send(REVIEW, REVIEW, **signoff, seconds="nan").text
    stale = visitor.post(REVIEW, 409, **NOTE, seen=page.seen_by(REVIEW))
    assert "A complaint" in stale.text
    assert journal.review("ticket").notes == ()
    visitor.post(REVIEW, **NOTE, seen=stale.seen_by(REVIEW), seconds="42")

    ask_for_refund("later", rule='approval = "cents > 1"')
    assert "stale Ada" in visitor.get(REVIEW).text
    journal.score("ticket", "correct", False)
    card = visitor.get("/scorecard").text
    assert "failing score: 1 of 2" in card and "given by people" in card
    assert "Time spent correcting 42" in card and "Time spent deciding" not in card


@dataclasses.dataclass
class Order:
    id: str
    cents: int = 0


@pytest.mark.parametrize(
    ("typed", "missing"),
    [
        ({"orders": [{"id": "A", "cents": 1}], "extra": {}}, []),
        ({"orders": [], "extra": {"a": 1}}, []),
        ({"orders": [{"id": "A"}], "extra": {}}, ["orders[0].cents"]),
        ({"orders": []}, []),
    ],
)
def test_a_deleted_value_is_noticed_where_the_call_would_still_get_one(typed, missing):
    asked = parse(encode({"orders": [Order("A", 5)], "extra": {"a": 1}}).data)
    assert list(left_out(typed, asked)) == missing
