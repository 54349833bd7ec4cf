import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runback
from benchmarks import load as loads
from benchmarks.systems import agent_for
from runback.core.values import delta
from runback.core.values.hashing import DeltaBases, digest_of
from runback.core.values.rope import Rope
from runback.store import packs
from tests.support.stores import content_bytes, sql

splices = st.tuples(st.integers(0, 9000), st.integers(0, 3000), st.integers(0, 3000))


@given(st.lists(st.lists(splices, max_size=3), min_size=1, max_size=6))
def test_a_chain_of_deltas_rebuilds_the_value_and_its_hash(versions):
    draw, strands = random.Random(1), DeltaBases()
    data = draw.randbytes(9000)
    chain = [[data]]
    for changes in versions:
        old = data
        for at, removed, added in changes:
            data = data[:at] + draw.randbytes(added) + data[at + removed :]
        rope = Rope([data[start : start + 1000] for start in range(0, len(data), 1000)])
        common = Rope([old]).common_length(rope)
        chain.insert(0, delta.pieces(common, old[common:], data[common:]))
        assert delta.rebuild(len(data), chain) == data
        assert strands.add(rope).ref.digest == digest_of(data)


@pytest.mark.slow
@pytest.mark.parametrize("shape", loads.SHAPES)
def test_disk_follows_new_content_and_every_request_reads_back(journal, shape, monkeypatch):
    monkeypatch.setattr(packs, "_FRAME_BYTES", 200_000)
    load = loads.make(300)
    agent_for(load, shape)()
    assert content_bytes(journal) < 0.45 * load.unique_bytes
    steps = journal.show("last").steps
    for turn in (299, 0, 150, 151):
        said = [m for pair in zip(load.model[:turn], load.tool, strict=False) for m in pair]
        expected = loads.SHAPES[shape]([*load.opening, *said], turn)
        assert steps[2 * turn].input["messages"] == expected


@pytest.mark.slow
def test_conversations_that_take_turns_are_each_stored_once(journal):
    draw = random.Random(2)
    instructions = draw.randbytes(4000).hex()
    ask = runback.step(name="ask")(lambda messages: None)

    @runback.agent
    def agent():
        conversations = [[instructions] for _ in range(4)]
        for _ in range(60):
            for messages in conversations:
                messages.append(draw.randbytes(5000).hex())
                ask(messages)

    agent()
    assert content_bytes(journal) < 1.3 * 4 * 60 * 5000


@pytest.mark.slow
def test_a_very_large_value_is_one_blob_however_many_runs_hold_it(journal):
    large = random.Random(3).randbytes(1_000_000).hex() * 25
    download = runback.step(name="download")(lambda: large)
    agent = runback.agent(lambda: len(download()))
    assert agent() == agent() == 50_000_000
    assert sql(journal, "SELECT count(*) FROM blobs WHERE length(data) > 100000") == [(1,)]
    assert journal.replay("last").verdict == "match"


@pytest.mark.slow
def test_a_fork_stores_nothing_of_the_prefix_again(journal):
    load = loads.make(100)
    agent_for(load, "whole conversation")()
    before, rows = content_bytes(journal), sql(journal, "SELECT count(*) FROM entries")[0][0]
    journal.fork("last", at=198, result={"content": "changed"})
    assert content_bytes(journal) - before < 0.05 * before
    assert sql(journal, "SELECT count(*) FROM entries")[0][0] - rows < 10
