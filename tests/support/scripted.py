"""A stand-in model for tool-using agents, and the round trip that every framework must make."""

import json
from urllib.parse import urlsplit

from runback import providers
from tests.support.server import Reply


def model_that(decide):
    """An answer for `Server` in any dialect. `decide` gets the `Prompt`, and returns text or
    `{"tool_calls": [{"name": ..., "arguments": ...}]}`."""

    def answer(request):
        url = urlsplit(request.path)
        dialect = providers.detect(url.path, request.json)
        decision = decide(dialect.prompt(url.path, request.json))
        content_type, text = dialect.render(url.path, url.query, request.json, decision)
        return Reply(text.encode(), headers={"content-type": content_type})

    return answer


def calls_then_reports(name, arguments):
    """Calls the tool once, then repeats its result."""

    def decide(prompt):
        results = [message.text for message in prompt.messages if message.role == "tool"]
        call = {"tool_calls": [{"name": name, "arguments": arguments}]}
        return f"The tool said: {results[-1]}" if results else call

    return model_that(decide)


def replayed(journal, agent):
    """Records and replays it. Gives its value, and its steps other than model calls."""
    value = agent()
    assert journal.replay("last", agent=agent).verdict == "match"
    return value, [step for step in journal.show("last").steps if step.kind != "model"]


def forked(journal, agent, **change):
    return journal.show(journal.fork("last", agent=agent, **change).id).outcome["value"]


def round_trip(cli, server, command, *, tool, result, executions, env=None, resumes=True):
    """Records, replays, forks, and resumes from the last model call. `executions()` counts the
    times that the tool's body has run. Gives the recorded run and the fork's report, as JSON."""
    env = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "made-up", **(env or {})}
    cli("record", "--", *command, env=env)
    run = json.loads(cli("show", "last", "--json").stdout)
    ran, connections = executions(), len(server.connections)
    assert ran > 0

    replay = json.loads(cli("replay", "last", "--json", env=env).stdout)
    assert (replay["verdict"], replay["matched"]) == ("match", len(run["steps"]))
    assert (executions(), len(server.connections)) == (ran, connections)

    change = "--at", tool, "--result", json.dumps(result)
    fork = json.loads(cli("fork", "last", *change, "--json", env=env).stdout)
    assert (fork["status"], fork["outcome"]["changed"], executions()) == ("ok", True, ran)

    last = [step for step in run["steps"] if step["kind"] == "model"][-1]
    if resumes:
        cli("rollback", "last", "--to", last["number"], "--yes", env=env)
        asked = len(server.received)
        assert json.loads(cli("resume", "last", "--json", env=env).stdout)["status"] == "ok"
        assert (executions(), len(server.received)) == (ran, asked + 1)
    return run, fork
