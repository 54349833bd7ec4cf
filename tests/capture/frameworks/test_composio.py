from importlib.util import find_spec

import pytest

import runback
from tests.support.scripted import calls_then_reports, round_trip
from tests.support.server import Reply

if not find_spec("composio"):
    pytest.skip("composio is not installed", allow_module_level=True)

from composio import Composio
from composio.core.provider import AgenticProvider

AGENT = """
    import json, os
    from composio import Composio
    from openai import OpenAI

    composio = Composio(api_key="made-up", base_url=os.environ["API"], allow_tracking=False)
    tools = composio.tools.get("ada", tools=["SHOP_REFUND"])
    messages = [{"role": "user", "content": "Refund A-17."}]
    ask = lambda: OpenAI().chat.completions.create(model="m", messages=messages, tools=tools)
    reply = ask()
    [result] = composio.provider.handle_tool_calls(response=reply, user_id="ada")
    message = reply.choices[0].message
    answer = {"tool_call_id": message.tool_calls[0].id, "content": json.dumps(result["data"])}
    messages += [message, {"role": "tool", **answer}]
    print(ask().choices[0].message.content)
"""


def described(slug):
    return {
        "slug": slug,
        "name": slug,
        "description": "A tool of the shop.",
        "input_parameters": {"type": "object", "properties": {"order_id": {"type": "string"}}},
        "output_parameters": {},
        "tags": ["readOnlyHint"] if slug == "SHOP_FIND" else [],
        "toolkit": {"slug": "shop", "name": "Shop", "logo": ""},
        "version": "1",
    }


class Api:
    """Stands in for Composio's API, and for the model."""

    def __init__(self, server):
        self.url, self.executed = server.url, []
        server.answer = self._answer

    def client(self, **options):
        return Composio(api_key="made-up", base_url=self.url, allow_tracking=False, **options)

    def _answer(self, request):
        path = request.path.partition("?")[0]
        if path.startswith("/v1/"):
            return calls_then_reports("SHOP_REFUND", {"order_id": "A-17"})(request)
        if "/execute" in path:
            order = request.json["arguments"]["order_id"]
            self.executed.append(order)
            if order == "bad":
                return Reply({"error": {"message": "no such order"}}, status=422)
            outcome = {"successful": True, "result_type": "completed", "log_id": "log_1"}
            return {"data": {"id": order}, "error": None, **outcome}
        if path.endswith("/session"):
            mcp = {"type": "http", "url": self.url}
            config = {"user_id": "ada", "preload": {"tools": []}}
            return {"session_id": "s1", "config": config, "config_version": 1, "mcp": mcp}
        if path.endswith("/tools"):
            return {"items": [described("SHOP_REFUND"), described("SHOP_FIND")]}
        return described(path.rpartition("/")[2])


@pytest.fixture
def api(server):
    return Api(server)


class Functions(AgenticProvider, name="functions"):
    """Hands out each tool as a function, as the providers for agent frameworks do."""

    def wrap_tool(self, tool, execute_tool):
        return lambda **arguments: execute_tool(tool.slug, arguments)

    def wrap_tools(self, tools, execute_tool):
        return {tool.slug: self.wrap_tool(tool, execute_tool) for tool in tools}


def forked(journal, agent, **change):
    return journal.show(journal.fork("last", agent=agent, **change).id)


def test_an_agent_records_replays_and_forks(cli, server, api, write):
    run, fork = round_trip(
        *(cli, server, ["python", write("agent.py", AGENT)]),
        tool="SHOP_REFUND",
        result={"id": "none"},
        executions=lambda: len(api.executed),
        env={"API": server.url},
    )
    assert [step["kind"] for step in run["steps"]] == ["http", "model", "tool", "http", "model"]
    assert run["steps"][2]["input"] == {"order_id": "A-17"}
    assert run["steps"][2]["output"]["data"] == {"id": "A-17"}
    assert fork["outcome"]["after"]["stdout"] == 'The tool said: {"id": "none"}\n'


@pytest.mark.parametrize("in_session", [False, True])
def test_a_fork_reads_but_does_not_act(journal, api, in_session):
    @runback.agent
    def agent():
        composio = api.client(provider=Functions())
        if in_session:
            tools = composio.create(user_id="ada").tools()
        else:
            tools = composio.tools.get("ada", toolkits=["shop"])
        first = tools["SHOP_FIND"](order_id="A-17")["data"]["id"]
        second = tools["SHOP_FIND"](order_id=first)["data"]["id"]
        return tools["SHOP_REFUND"](order_id=second)["successful"]

    assert agent() is True
    steps = [step for step in journal.show("last").steps if step.kind == "tool"]
    assert [step.effect for step in steps] == [False, False, True]
    schema = journal.describe("last", steps[0].number)["schema"]
    assert schema["parameters"]["properties"] == {"order_id": {"type": "string"}}
    assert journal.replay("last", agent=agent).verdict == "match"

    fork = forked(journal, agent, at=steps[0].number, result={"id": "A-18"})
    assert [(step.name, step.status) for step in fork.steps[-2:]] == [
        ("SHOP_REFUND", "withheld"),
        ("POST 127.0.0.1", "withheld"),
    ]
    failure = {"successful": False, "error": "declined"}
    assert forked(journal, agent, at="SHOP_REFUND", result=failure).outcome["value"] is False
    assert api.executed == ["A-17", "A-17", "A-17", "A-18"]


def test_a_sessions_answers_and_errors_replay(journal, api):
    @runback.agent
    def agent():
        session = api.client().create(user_id="ada")
        done = session.execute("SHOP_REFUND", arguments={"order_id": "A-17"})
        with pytest.raises(Exception, match="no such order") as failure:
            session.execute("SHOP_CANCEL", arguments={"order_id": "bad"})
        return [done.data, done.result_type, failure.value.status_code]

    assert agent() == [{"id": "A-17"}, "completed", 422]
    assert journal.replay("last", agent=agent).verdict == "match"
    stand_in = {"SHOP_REFUND": lambda order_id: {"paid": order_id}}
    fork = forked(journal, agent, at="SHOP_REFUND", tool=stand_in)
    assert fork.outcome["value"] == [{"paid": "A-17"}, "completed", 422]
    assert api.executed == ["A-17", "bad"]
