"""The store's own SQLite connection skips the hooks that follow the agent's statements."""

import runback
from runback.capture.outside import statements
from runback.store.sqlite import SQLite

look = runback.step(name="look")(lambda: 1)


def test_a_recording_does_not_inspect_the_stores_statements(monkeypatch):
    agent = runback.agent(lambda: look())
    agent()
    inspected = []
    monkeypatch.setattr(statements, "_show_to_steps", lambda *call: inspected.append(call))
    agent()
    assert inspected == []


def test_a_replayed_agents_write_to_another_store_is_contained(journal, tmp_path):
    other = SQLite(tmp_path / "other")
    other.write([("CREATE TABLE visits (number)", ())])

    @runback.agent
    def agent():
        look()
        other.write([("INSERT INTO visits VALUES (1)", ())])

    agent()
    assert journal.replay("last", agent=agent).verdict == "match"
    assert other.read("SELECT count(*) FROM visits") == [(1,)]
    other.close()
