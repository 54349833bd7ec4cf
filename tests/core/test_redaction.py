import base64
import gzip
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runback.core.codec import ArgumentEncoder, decode, encode, parse
from runback.core.compare.difference import first_difference
from runback.core.redaction import Redactor, placeholder_for
from runback.core.redaction.keywords import any_of
from runback.core.redaction.placeholders import PLACEHOLDER, placeholders
from runback.core.redaction.streams import joined_chunks
from runback.core.settings import Redaction
from runback.providers.streams import read_events, write_events

TAIL = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{TAIL}\n{TAIL}==\n-----END RSA PRIVATE KEY-----"


def make_redactor(environment=None, **rules):
    return Redactor(Redaction(**rules), lambda: environment or {})


def stored(redactor, value, part=""):
    return decode(redactor.redact_data(encode(value).data, part))


@pytest.mark.parametrize(
    "value",
    [
        *(f"key {prefix}{TAIL}." for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_")),
        *(f"a\n{prefix}{TAIL}" for prefix in ("ghp_", "github_pat_", "hf_", "xoxb-", "AIza")),
        f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{TAIL}",
        PEM,
        json.dumps({"private_key": PEM}),
        f"postgresql://app:{TAIL}@db/shop",
        f"curl -H 'Authorization: Bearer {TAIL}'",
        {"headers": {"Authorization": f"Basic {TAIL}"}},
        {"headers": [("X-Api-Key", TAIL)]},
        {"Cookie": f"session={TAIL}"},
        json.dumps({"access_token": TAIL}),
        b"\xff token: sk-" + TAIL.encode(),
        {f"sk-{TAIL}": 1},
        ValueError(f"bad key sk-{TAIL}"),
    ],
    ids=repr,
)
def test_a_credential_is_taken_out_and_can_be_put_back(value):
    redactor, data = make_redactor(), encode(value).data
    hidden = redactor.redact_data(data)
    assert TAIL not in repr(decode(hidden))
    assert redactor.redact_data(hidden) == hidden
    assert redactor.restore(hidden) == (data, [])
    assert make_redactor().restore(hidden)[1]


@pytest.mark.parametrize(
    "value",
    [
        "a task-oriented-dialogue-system-2024 and a risk-assessment-of-the-year",
        "pip install sk-learn-contrib-extra-things",
        "api_key = os.environ['OPENAI_API_KEY']",
        {"api_key": "the key to send, if any", "next_page_token": TAIL, "key": TAIL},
        {"api_key": {"type": "string"}},
        {"required": ["api_key", "oauth2_client_id"]},
        json.dumps(["authorization", "x-amz-content-sha256"]),
        "postgresql://user:password@localhost/db",
        "Bearer authentication is described below",
        "call_" + TAIL,
    ],
    ids=repr,
)
def test_what_only_resembles_a_credential_stays(value):
    assert stored(make_redactor(), value) == value


def test_a_variable_is_redacted_in_every_form_and_restored_with_its_current_value():
    old, new = 'p@ss "é"/1234', "an-other/ö-99"

    def forms(secret):
        return [secret, f"x{secret}y", quote(secret, safe=""), json.dumps(secret), secret.encode()]

    hidden = make_redactor({"DB_PASSWORD": old}).redact_data(encode(forms(old)).data)
    assert "1234" not in repr(decode(hidden))
    back, left = make_redactor({"DB_PASSWORD": new}).restore(hidden)
    assert (decode(back), left) == (forms(new), [])


def test_variables_count_by_name_unless_the_settings_say_otherwise():
    environment = {
        "A_TOKEN": "tok-11111",
        "B_TOKEN": "tok-22222",
        "PIN": "4711",
        "HOST": "h-33333x",
    }
    environment |= {"DB_PASSWORD": "postgres", "GOOGLE_APPLICATION_CREDENTIALS": "/etc/key.json"}
    redactor = make_redactor(environment, keep=("B_TOKEN",), variables=("PIN",))
    assert redactor.variables == ("A_TOKEN", "PIN")
    assert (
        make_redactor(environment, credentials=False)
        .redact_text(f"tok-11111 sk-{TAIL}")
        .count("RED")
        == 0
    )


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *((name, True) for name in ("STRIPE_KEY", "OPENAI_API_KEY_2", "GH_PAT", "DB_PWD")),
        *((name, False) for name in ("PWD", "SESSION_ID", "S3_KEY", "CACHE_KEY", "KEY_FILE")),
    ],
)
def test_a_variable_that_only_names_a_thing_is_no_secret(name, is_secret):
    assert bool(make_redactor({name: "/projects/shop-1"}).variables) == is_secret


def test_every_group_of_a_pattern_goes():
    hidden = make_redactor(patterns=(r"(\d{3})-(\d{2})(x)?",)).redact_text("123-45")
    assert hidden == f"{placeholder_for('123')}-{placeholder_for('45')}"


@pytest.mark.parametrize("address", ["ann@example.com", "zoë@example.com", "𠮷田@example.com"])
def test_a_pattern_sees_through_json_in_a_string_and_leaves_it_json(address):
    redactor, text = (
        make_redactor(patterns=(r"\w+@[\w.]+",)),
        json.dumps({"to": f'"é"\n{address}\n'}),
    )
    hidden = redactor.redact_text(text)
    assert json.loads(hidden) == {"to": f'"é"\n{placeholder_for(json.dumps(address)[1:-1])}\n'}
    assert redactor.restore_text(hidden) == text


@pytest.mark.parametrize(
    ("name", "text", "left"),
    [
        ("王小明", "尊敬的王小明先生", "尊敬的*先生"),
        ("王小明", json.dumps("的王小明"), '"\\u7684*"'),
        ("Pat Example", quote("/to Pat Example"), "/to%20*"),
        ("Pat Example", quote_plus("to Pat Example"), "to+*"),
        ("Pat Example", "Pat Examples Konto", "*s Konto"),
        ("Ann", "Ann, Annual, JoAnn, Anné", "*, Annual, JoAnn, Anné"),
    ],
)
def test_a_fields_value_is_found_without_spaces_around_it(name, text, left):
    redactor = make_redactor(paths=("name",))
    stored(redactor, {"name": name})
    assert PLACEHOLDER.sub("*", stored(redactor, text)) == left


EVENTS = {
    "chat": lambda text, at: {"choices": [{"index": at, "delta": {"content": text}}]},
    "call": lambda text, at: {
        "choices": [{"delta": {"tool_calls": [{"index": at, "function": {"arguments": text}}]}}]
    },
    "responses": lambda text, at: {"output_index": at, "delta": text},
    "anthropic": lambda text, at: {"index": at, "delta": {"partial_json": text}},
    "gemini": lambda text, at: {
        "candidates": [{"index": at, "content": {"parts": [{"text": text}]}}]
    },
}


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("event", EVENTS.values(), ids=list(EVENTS))
def test_a_secret_that_a_model_streams_in_pieces_is_taken_out_whole(event, size):
    def texts(stream):
        events = read_events(stream)
        return [joined_chunks(write_events(events[at::2])) for at in (0, 1)]

    said = json.dumps({"name": "Pat Example", "n": f'tok-"11111" sk-{TAIL} 5551234567'})
    pieces = [said[at : at + size] for at in range(0, len(said), size)]
    events = [event(text, at) for piece in pieces for at, text in enumerate((piece, "x"))]
    stream = write_events({**each, "created": 1700000000} for each in events)
    redactor = make_redactor({"A_TOKEN": 'tok-"11111"'}, paths=("name",), patterns=(r"\d{10}",))
    hidden = redactor.redact_data(encode({"body": stream}).data, "output")
    first, second = texts(decode(hidden)["body"])
    assert json.loads(f'"{PLACEHOLDER.sub("*", first)}"') == '{"name": "*", "n": "* * *"}'
    assert second == "x" * len(pieces)
    assert texts(decode(redactor.restore(hidden)[0])["body"]) == texts(stream)


def test_a_stream_without_a_secret_stays_byte_for_byte():
    stream = 'event: a\r\ndata: {"delta":  "tok-1"}\r\n\r\ndata: {"delta": "11'
    assert stored(make_redactor({"A_TOKEN": "tok-11111"}, patterns=("zz",)), stream) == stream


def test_a_pattern_works_on_the_text_and_only_its_group_goes():
    redactor = make_redactor(patterns=(r"\b\d{16}\b", r"Name: (\w+ \w+)", "Zoë"))
    card = "4" * 16
    assert stored(redactor, [f"a\n{card}", int(card), "Name: Pat Example.", "Zoë"]) == [
        f"a\n{placeholder_for(card)}",
        int(card),
        f"Name: {placeholder_for('Pat Example')}.",
        placeholder_for("Zoë"),
    ]
    assert b"eb" not in redactor.redact_data(b'{"body": "Zo\\u00eb"}').replace(
        placeholder_for("Zoë").encode(), b""
    )


def test_a_path_hides_a_field_and_then_its_value_wherever_it_turns_up():
    redactor = make_redactor(paths=("customer.name", "output.cards[*].number", "address"))
    answer = {
        "customer": {"name": "Ann", "id": 7},
        "name": "shop",
        "cards": [{"number": 4111111111, "kind": "visa"}],
        "Address": ("1 Example Way", 12),
    }
    hidden = redactor.redact_data(encode(answer).data, "output")
    assert decode(hidden) == {
        "customer": {"name": placeholder_for("Ann"), "id": 7},
        "name": "shop",
        "cards": [{"number": placeholder_for(4111111111), "kind": "visa"}],
        "Address": (placeholder_for("1 Example Way"), placeholder_for(12)),
    }
    assert decode(redactor.restore(hidden)[0]) == answer
    assert stored(redactor, "Annual fee for Ann, card 4111111111") == (
        f"Annual fee for {placeholder_for('Ann')}, card {placeholder_for(4111111111)}"
    )
    assert stored(redactor, {"cards": [{"number": 5}]}, "input") == {"cards": [{"number": 5}]}


def test_what_was_harmless_is_searched_again_once_more_is_known():
    redactor, note = make_redactor(paths=("name",)), {"note": "ask Pat"}
    assert stored(redactor, note) == note
    stored(redactor, {"name": "Pat"})
    assert stored(redactor, note) == {"note": f"ask {placeholder_for('Pat')}"}


def test_a_path_reaches_into_the_json_that_a_model_writes():
    call = {"arguments": json.dumps({"email": "pat@example.com"})}
    assert "example" not in str(stored(make_redactor(paths=("email",)), call))


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("Hi <Pat>, <Lee>!", "Hi Pat, Lee!", True),
        ("Hi <Pat>, Lee!", "Hi Pat, <Lee>!", True),
        ("<Pat> and Pat", "<Pat> and <Pat>", True),
        ("R<Rob>", "RRob", True),
        ("Hi <Pat>", "Hi <Lee>", False),
        ("Hi <Pat>", "Hi Lee", False),
        ("Hi <Pat>", "Hi Pat!", False),
        ("Hi <Pat>", "Ho Pat", False),
        ("<Pat>", "", False),
    ],
)
def test_a_placeholder_equals_its_own_secret_and_no_other(one, other, alike):
    for name in ("Pat", "Lee", "Rob"):
        one, other = (text.replace(f"<{name}>", placeholder_for(name)) for text in (one, other))
    assert (first_difference(one, other) is None) == alike
    assert (first_difference(other, one) is None) == alike


TEXTS = st.lists(st.sampled_from(["word ", '{"', '"', "\\", "é", "sk-", TAIL, "Pat", " Example"]))


@given(st.lists(TEXTS.map("".join), min_size=1, max_size=45))
def test_searching_only_what_is_new_finds_what_a_whole_search_does(texts):
    rules = {"patterns": ("Pat Example",)}
    redactor, encoder, messages = make_redactor(**rules), ArgumentEncoder(), []
    for text in texts:
        messages.append({"role": "user", "content": f"{'so ' * 40}{text}"})
        rope = encoder.encode("model", {"messages": messages}).rope
        hidden, state = redactor.redact_rope(rope)
        assert b"Pat Example" not in bytes(hidden)
        assert b" sk-" + TAIL.encode() not in bytes(hidden)
        assert redactor.restore(bytes(hidden)) == (bytes(rope), [])
        assert bool(state) == (bytes(hidden) != bytes(rope))


@pytest.mark.parametrize("is_told_later", [False, True])
@pytest.mark.parametrize("is_whole", [False, True], ids=["arguments", "request"])
@pytest.mark.parametrize(("count", "size"), [(1, 1), (10, 1), (70, 1), (70, 200), (10, 9000)])
@pytest.mark.parametrize("mention", [f"use {TAIL}", f"use {TAIL}".encode()], ids=["text", "bytes"])
def test_a_secret_goes_from_the_messages_before_the_one_that_tells_it(
    mention, count, size, is_whole, is_told_later
):
    def hidden():
        arguments = {"messages": messages}
        if is_whole:
            return redactor.redact_data(encode(arguments).data)
        return bytes(redactor.redact_rope(encoder.encode("model", arguments).rope)[0])

    redactor, encoder = make_redactor(), ArgumentEncoder()
    messages = [{"content": f"{at} " * size} for at in range(count)]
    messages.insert(count // 3, {"content": mention})
    for _ in range(2 * is_told_later):
        assert TAIL in repr(decode(hidden()))
    messages.append({"api_key": TAIL})
    assert TAIL not in repr(decode(hidden()))
    messages.pop()
    assert TAIL not in repr(decode(hidden()))


def test_a_secret_is_told_by_the_text_before_it_in_a_long_list():
    words = [*"abcdefgh", "api_key", "made-up-0123456789"]
    rope, _ = Redactor(Redaction(), dict).redact_rope(
        ArgumentEncoder().encode("s", {"w": words}).rope
    )
    assert b"made-up" not in bytes(rope)


@pytest.mark.parametrize(
    "value",
    [
        {"password": "hunter-22"},
        ["mysql", "--password", "hunter-22"],
        "curl -u ann:hunter-22 example.com",
        "redis://ann:hunter-22@db",
        f"Basic {base64.b64encode(b'ann:hunter-22').decode()}",
        "use tok-11111",
        base64.b64encode(b"use tok-11111").decode(),
        gzip.compress(b"use tok-11111", mtime=0),
        write_events({"delta": chunk} for chunk in ("tok-1", "1111")),
        f"ghs_{TAIL}",
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_small_value_is_redacted_like_a_large_one(value):
    small, large = (
        stored(make_redactor({"A_TOKEN": "tok-11111"}), [value, padding])[0]
        for padding in ("", "." * 2000)
    )
    assert small == large != value


@pytest.mark.parametrize("padding", ["", "." * 2000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("wrap", "harmless", "secret"),
    [
        (lambda content: {"file": content}, b"hello", f"sk-{TAIL}".encode()),
        (lambda content: ["password", {"value": content}], "", TAIL),
    ],
    ids=["bytes", "memory"],
)
def test_a_secret_is_found_where_an_earlier_value_had_none(wrap, harmless, secret, padding):
    redactor = make_redactor()
    assert stored(redactor, [padding, wrap(harmless)]) == [padding, wrap(harmless)]
    assert TAIL not in repr(stored(redactor, [padding, wrap(secret)]))


@pytest.mark.parametrize("content", [b"scan", bytearray(b"scan"), "\ud800"], ids=ascii)
def test_a_path_may_name_a_field_that_is_stored_as_base64(content):
    redactor, data = make_redactor(paths=("photo",)), encode({"photo": content}).data
    hidden = redactor.redact_data(data)
    assert placeholders(hidden) == [parse(hidden)["photo"]["value"]]
    assert redactor.restore(hidden) == (data, [])


@given(st.lists(st.text('ab"$K', min_size=1, max_size=4), min_size=1), st.text('ab"$K'))
def test_one_pass_finds_a_keyword_whenever_a_text_holds_one(keywords, text):
    assert bool(any_of(keywords).search(text)) == any(keyword in text for keyword in keywords)
