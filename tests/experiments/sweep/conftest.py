import pytest

import runback


@pytest.fixture(autouse=True)
def _no_native_clients(monkeypatch):
    """Other tests load libraries into this process that would keep a tool from being contained."""
    from runback.capture.guard import unlabelled

    monkeypatch.setattr(unlabelled, "_UNSEEN", ["some_native_client"])
    monkeypatch.setattr(unlabelled, "_has_grpc_channel", False)


@pytest.fixture
def record(journal):
    """Records a function as an agent. Returns the run's id, and the agent."""

    def record(function, **options):
        agent = runback.agent(**options)(function)
        agent()
        return journal.runs()[0].id, agent

    return record


@pytest.fixture
def sweep(journal, record, server):
    """Records a function and sweeps it. No fork may reach the server, and each finding replays."""

    def sweep(function, faults=(), agent_options=None, **options):
        run, agent = record(function, **(agent_options or {}))
        received = len(server.received)
        found = journal.sweep(run, faults=faults, agent=agent, jobs=1, **options)
        for finding in found.findings:
            assert journal.replay(finding.fork, agent=agent).verdict == "match", finding
        if not options.get("yes"):
            assert len(server.received) == received
        return found

    return sweep
