import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runback.capture.http import documents
from runback.capture.http.documents import BodyParser
from runback.core.codec import Encoded, serialise

PADDING = "x" * 5000
texts = st.text('],"\\{}a', max_size=3) | st.just("$runback")
trees = st.recursive(
    texts | st.sampled_from([1, 1.0, True, None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


def places(tree):
    if isinstance(tree, list):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if type(tree) is list else ():
        yield from places(child)


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.dictionaries(texts, trees, max_size=3), st.lists(trees, min_size=1, max_size=2), st.data()
)
def test_a_body_reads_the_same_whatever_came_before(fields, added, data):
    tree = {"pad": [PADDING], **fields}
    reader = BodyParser()
    reader.read(serialise(tree))
    data.draw(st.sampled_from(list(places(tree)))).extend(added)
    body = data.draw(st.sampled_from([serialise(tree), json.dumps(tree).encode()]))
    assert repr(reader.read(body)) == repr(BodyParser().read(body))


def test_a_conversation_that_grew_is_not_parsed_again(monkeypatch):
    reader, parsed, parse = BodyParser(), [], documents.as_json
    reader.read(serialise({"messages": [PADDING], "model": "m"}))
    monkeypatch.setattr(documents, "as_json", lambda body: parsed.append(len(body)) or parse(body))
    tree = {"messages": [PADDING, {"role": "user"}], "model": "m"}
    assert reader.read(serialise(tree)) == (tree, Encoded(serialise(tree)))
    assert max(parsed) < 100


def test_a_body_that_only_looks_as_if_it_grew_is_no_json():
    reader = BodyParser()
    reader.read(serialise({"pad": PADDING, "messages": []}))
    assert reader.read(b'{"pad":"%b","messages":[,1]}' % PADDING.encode()).tree is None
