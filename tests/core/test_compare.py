import pytest

from runback.core.codec import encode, parse
from runback.core.compare.difference import ABSENT, first_difference
from runback.core.credentials import REDACTED, is_secret, scrub_text


def differ(one, other):
    return first_difference(parse(encode(one).data), parse(encode(other).data))


@pytest.mark.parametrize(
    ("one", "other"),
    [({"a": 1, "b": [2]}, {"b": [2], "a": 1}), ({1: 2, 3: 4}, {3: 4, 1: 2}), ({0, 8}, {8, 0})],
)
def test_the_order_of_keys_and_members_is_no_difference(one, other):
    assert differ(one, other) is None


@pytest.mark.parametrize(
    ("one", "other", "path", "expected", "got"),
    [
        ({"a": [{"b": 1}]}, {"a": [{"b": 2}]}, "a[0].b", 1, 2),
        ({"a": 1}, {"a": True}, "a", 1, True),
        ([1], [1.0], "[0]", 1, 1.0),
        ({"a b": None}, {}, '["a b"]', None, ABSENT),
        ([1], [1, 2], "[1]", ABSENT, 2),
        ({"t": (1, 2)}, {"t": (1, 3)}, "t[1]", 2, 3),
        ({"t": [1]}, {"t": (1,)}, "t", [1], {"$runback": "tuple", "value": [1]}),
    ],
)
def test_a_difference_has_its_path_and_both_values(one, other, path, expected, got):
    found = differ(one, other)
    assert (found.path, repr(found.expected), repr(found.got)) == (path, repr(expected), repr(got))


@pytest.mark.parametrize(
    "name",
    ["Authorization", "x-api-key", "X-Goog-Api-Key", "key", "apiKey", "access_token", "Cookie"],
)
def test_credentials_are_known_by_name(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name", ["x-ratelimit-remaining-tokens", "pageToken", "max_tokens", "keyword", "author", "q"]
)
def test_other_names_are_left_alone(name):
    assert not is_secret(name)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "http://h/?page_access_token=S3",
            "http://h/?consumer_key=S3",
            "http://h/?auth[token]=S3",
        ),
        *("</items?access_token=S3>; rel=next", "http://h/?next=http%3A%2F%2Fi%2F%3Fapi_key%3DS3"),
        *("https://h/bot123:S3/send", "Illegal header value b'S3 '", "sent Bearer S3S3S3S3"),
    ],
)
def test_a_credential_is_found_wherever_a_url_or_a_message_holds_it(text):
    assert "S3" not in scrub_text(text)


def test_urls_in_text_lose_their_credentials_and_nothing_else():
    text = "GET 'https://me:pw@host/a@b?q=1&api_key=k1#x' failed; key=value"
    expected = f"GET 'https://{REDACTED}@host/a@b?q=1&api_key={REDACTED}#x' failed; key=value"
    assert scrub_text(text) == expected
