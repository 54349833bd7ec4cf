"""The statistics in PostgreSQL's catalogue must hold nothing that an erasure has to remove."""

import runback
from runback.store import held_spans, open_store


def test_postgresql_keeps_no_sample_of_a_score_or_a_held_span(postgres, monkeypatch):
    monkeypatch.setenv("RUNBACK_STORE", postgres)
    store = open_store(postgres)
    for digest in (b"1", b"2"):
        runback.agent(lambda: runback.score("lovelace", "lovelace", reason="lovelace"))()
        held_spans.add(store, [held_spans.NewSpan("trace", digest, 1, b"lovelace")])
    store.database.write([("ANALYZE scores, held_spans", ())])
    sql = (
        "SELECT attname, CAST(most_common_vals AS TEXT) FROM pg_stats"
        " WHERE schemaname = current_schema() AND most_common_vals IS NOT NULL"
    )
    samples = dict(store.database.read(sql))
    assert "trace" in samples
    forms = ("lovelace", b"lovelace".hex())
    assert [name for name, sample in samples.items() if any(map(sample.__contains__, forms))] == []
