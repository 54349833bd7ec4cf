import pytest

import runback
from runback.query.words import holds, phrases_of, snippet_of, words_of


def matches(search, text):
    return all(holds(" ".join(words_of(text)), phrase) for phrase in phrases_of(search))


@pytest.mark.parametrize(
    ("search", "found_in", "not_in"),
    [
        ("refund", "A REFUND.", "refunds"),
        ("the", "the end", "then"),
        ("#W123", "order w123", "#W1234"),
        ("mia_li_3668", '"user": "Mia_Li_3668"', "li_mia_3668"),
        ("a.b@example.org", "to A.B@example.org,", "b.a@example.org"),
        ("card gift", "a gift card", "a gift"),
        ('"gift card"', "gift_card_7", "card, a gift"),
        ("“gift card”", "Gift\ncard", "gift a card"),
        ('"gift card', "gift card", "card gift"),
        ("STRASSE", "Straße", "strase"),
        ("café", "CAFE\u0301", "cafe"),
        ("ЖАЛОБА", "жалоба денег", "жалобами"),
        ("退款", "请给我退款吧", "款退"),
        ("की", "राम की किताब", "राम कि किताब"),
        ("done", "✔\ufe0fDone™", "undone"),
        ("a OR b*", "b or a", "a"),
        ("x" * 70, "X" * 70, "x" * 71),
    ],
)
def test_what_a_search_matches(search, found_in, not_in):
    assert matches(search, found_in)
    assert not matches(search, not_in)


@pytest.mark.parametrize(
    ("search", "cause"), [("", "no word"), ("*?", "no word"), ("a " * 201, "200")]
)
def test_a_search_without_words_or_with_too_many_is_refused(search, cause):
    with pytest.raises(runback.Error, match=cause):
        phrases_of(search)


def test_a_snippet_is_one_line_around_the_match():
    text = "Straße " * 500 + "the Gift\ncard is empty. " + "more " * 500
    snippet = snippet_of(text, ["gift card"])
    assert snippet.startswith("…Straße")
    assert snippet.endswith("…")
    assert "the Gift card is empty" in snippet
    assert len(snippet) < 170
    assert snippet_of("Short.", ["short"]) == "Short."
