"""Amazon Bedrock through the real boto3 and Anthropic SDKs, against a loopback stand-in."""

import asyncio
import json
import sys
from pathlib import Path

import httpx
import pytest

import runback

boto3 = pytest.importorskip("boto3")

import anthropic  # noqa: E402
import botocore.session  # noqa: E402
from botocore.exceptions import ClientError, NoCredentialsError  # noqa: E402
from botocore.loaders import Loader  # noqa: E402

from runback.capture.http import aws_signatures  # noqa: E402
from tests.support import bedrock as stand_in  # noqa: E402
from tests.support.server import Reply, Server  # noqa: E402

pytestmark = pytest.mark.usefixtures("aws")

MODEL = "eu.anthropic.claude-haiku-4-5-20251001-v1:0"
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2"
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}}
SECRET = "sk-proj-Zq81xVb27NmKd93LpWc64TyH"
HELLO = [{"role": "user", "content": [{"text": "Hello"}]}]
_loader = Loader()
"""Shared, because reading the descriptions of AWS's services takes most of a test's time."""


def find_parcel(order_id):
    sys.lookups_in_test.append(order_id)
    return {"id": order_id, "state": "shipped"}


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Kept where Runback does not take it for the agent's memory."""
    monkeypatch.setattr(sys, "lookups_in_test", [], raising=False)
    return sys.lookups_in_test


@pytest.fixture
def bedrock(server):
    server.answer = stand_in.Bedrock()
    return server.answer


def client_of(url, **options):
    session = botocore.session.get_session()
    session.register_component("data_loader", _loader)
    session = boto3.Session(botocore_session=session, **options)
    return session.client("bedrock-runtime", endpoint_url=url)


def content_of(events):
    text, use, arguments = "", None, ""
    for event in events:
        use = event.get("contentBlockStart", {}).get("start", {}).get("toolUse", use)
        delta = event.get("contentBlockDelta", {}).get("delta", {})
        text += delta.get("text", "")
        arguments += delta.get("toolUse", {}).get("input", "")
    calls = [{"toolUse": {**use, "input": json.loads(arguments)}}] if use else []
    return [{"text": text}, *calls]


def converse(client, request):
    return client.converse(modelId=MODEL, **request)["output"]["message"]["content"]


def converse_stream(client, request):
    return content_of(client.converse_stream(modelId=MODEL, **request)["stream"])


def invoke(client, request):
    response = client.invoke_model(modelId=MODEL, body=json.dumps(request))
    return json.load(response["body"])["output"]["message"]["content"]


def invoke_stream(client, request):
    response = client.invoke_model_with_response_stream(modelId=MODEL, body=json.dumps(request))
    return content_of(json.loads(event["chunk"]["bytes"]) for event in response["body"])


def boto3_loop(url, ask):
    client = client_of(url)
    tools = {"tools": [{"toolSpec": {"name": "find_parcel", "inputSchema": {"json": SCHEMA}}}]}
    messages = list(HELLO)
    while True:
        request = {"system": [{"text": "Be kind."}], "messages": messages, "toolConfig": tools}
        content = ask(client, request)
        use = content[-1].get("toolUse")
        if use is None:
            return content[0]["text"]
        result = {"toolUseId": use["toolUseId"], "content": [{"json": find_parcel(**use["input"])}]}
        messages.append({"role": "assistant", "content": content})
        messages.append({"role": "user", "content": [{"toolResult": result}]})


def anthropic_client_of(url):
    # Loading the certificates would take longer than the call.
    http_client = anthropic.DefaultHttpxClient(verify=False)
    return anthropic.AnthropicBedrock(base_url=url, http_client=http_client)


def create(url, request):
    return anthropic_client_of(url).messages.create(**request)


def stream(url, request):
    with anthropic_client_of(url).messages.stream(**request) as events:
        return events.get_final_message()


def stream_async(url, request):
    async def read():
        http_client = anthropic.DefaultAsyncHttpxClient(verify=False)
        client = anthropic.AsyncAnthropicBedrock(base_url=url, http_client=http_client)
        async with client, client.messages.stream(**request) as events:
            return await events.get_final_message()

    return asyncio.run(read())


def anthropic_loop(url, ask):
    request = {"model": MODEL, "max_tokens": 99, "system": "Be kind."}
    request["tools"] = [{"name": "find_parcel", "input_schema": SCHEMA}]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    while True:
        use = ask(url, {**request, "messages": messages}).content[-1]
        if use.type == "text":
            return use.text
        result = {"type": "tool_result", "tool_use_id": use.id}
        result["content"] = json.dumps(find_parcel(**use.input))
        call = {"type": "tool_use", "id": use.id, "name": use.name, "input": use.input}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})


WAYS = {
    converse: (boto3_loop, "bedrock.converse"),
    converse_stream: (boto3_loop, "bedrock.converse"),
    invoke: (boto3_loop, "bedrock.nova"),
    invoke_stream: (boto3_loop, "bedrock.nova"),
    create: (anthropic_loop, "bedrock.anthropic"),
    stream: (anthropic_loop, "bedrock.anthropic"),
    stream_async: (anthropic_loop, "bedrock.anthropic"),
}
every_stream = pytest.mark.parametrize("ask", [converse_stream, invoke_stream, stream])


def agent_of(server, ask):
    return runback.agent(lambda: WAYS[ask][0](server.url, ask))


def assert_replays(journal, agent, run="last"):
    replay = journal.replay(run, agent=agent)
    assert (replay.verdict, replay.first_mismatch, replay.gaps) == ("match", None, ())


def stored_text(journal):
    """Everything that the run's steps hold. The store itself is compressed."""
    run = journal.describe("last")
    steps = [journal.describe("last", step["number"]) for step in run["steps"]]
    return json.dumps([run, steps], default=repr)


@pytest.mark.parametrize("ask", WAYS)
def test_a_tool_loop_records_replays_and_forks(journal, server, bedrock, lookups, ask):
    agent = agent_of(server, ask)
    assert agent() == 'The tool said: {"id": "A-17", "state": "shipped"}'
    run = journal.describe("last")
    first, tool, _ = run["steps"]
    assert (first["kind"], first["name"], first["model"]) == ("model", WAYS[ask][1], MODEL)
    assert first["usage"] == {
        "input_tokens": 130,
        "output_tokens": 3,
        "cache_read_tokens": 100,
        "cache_write_tokens": 20,
    }
    assert (tool["kind"], tool["name"]) == ("tool", "find_parcel")
    assert journal.describe("last", 2)["schema"]["parameters"] == SCHEMA
    assert_replays(journal, agent)
    assert (len(server.received), lookups) == (2, ["A-17"])
    signed = server.received[0].headers
    for text in (signed["authorization"][-64:], signed["x-amz-date"], *stand_in.VARIABLES.values()):
        assert text not in stored_text(journal)

    def forked(**change):
        return journal.show(journal.fork(run["id"], agent=agent, **change).id).outcome["value"]

    assert forked(at="find_parcel", result={"state": "lost"}) == 'The tool said: {"state": "lost"}'
    assert forked(at=3, result="Gone.") == "Gone."
    call = {"name": "find_parcel", "arguments": {"order_id": "A-17"}}
    assert "shipped" in forked(at=1, result={"text": "One moment.", "tool_calls": [call]})
    asked = len(bedrock.models)
    assert "shipped" in forked(at=3, resample=True)
    assert "shipped" in forked(at=3, model=ARN, instructions="Be brief.", set={"temperature": 0.5})
    assert bedrock.models[asked:] == [MODEL, ARN]
    sent = server.received[-1].json
    assert sent["system"] in ("Be brief.", [{"text": "Be brief."}])
    assert sent.get("inferenceConfig", sent)["temperature"] == 0.5


@pytest.mark.parametrize("ask", [converse, converse_stream, invoke_stream, stream])
def test_a_tool_call_waits_for_approval(journal, server, bedrock, write, lookups, ask):
    write("runback.toml", "[tools.find_parcel]\napproval = true")
    agent = agent_of(server, ask)
    with pytest.raises(runback.Waiting):
        agent()
    assert lookups == []
    journal.approve("last", "find_parcel", by="Ada", args={"order_id": "B-2"})
    assert "B-2" in journal.resume("last", agent=agent).outcome["value"]
    assert lookups == ["B-2"]
    assert_replays(journal, agent)


@every_stream
def test_a_secret_that_is_split_over_frames_is_not_stored(journal, server, monkeypatch, ask):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    server.answer = stand_in.Bedrock(order_id=SECRET)
    agent = agent_of(server, ask)
    assert SECRET in agent()
    for number in (1, 3):
        body = journal.describe("last", number)["output"]["body"]
        assert body.startswith("event: ")
        assert "RUNBACK-REDACTED" in body
        assert not any(piece in body for piece in stand_in.pieces(SECRET[8:], 4))
    assert_replays(journal, agent)
    monkeypatch.setenv("SHOP_API_KEY", "another-key-of-9-letters-or-more")
    assert_replays(journal, agent)


def test_an_open_stream_is_on_disk_as_redacted_text(journal, server):
    event = {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": SECRET}}}
    server.answer = lambda request: stand_in.streamed([stand_in.chunk(event)] * 3)

    @runback.agent
    def agent():
        body = json.dumps({"messages": HELLO})
        response = client_of(server.url).invoke_model_with_response_stream(modelId=MODEL, body=body)
        next(iter(response["body"]))
        return journal.describe("last", 1)["partial_output"][1]

    on_disk = agent()
    assert on_disk.startswith('event: chunk\ndata: {"contentBlockDelta"')
    assert SECRET not in on_disk


@every_stream
def test_an_exception_in_a_stream_is_an_error(journal, server, ask):
    exception = stand_in.frame("throttlingException", {"message": "Slow down."}, "exception")
    server.answer = lambda request: stand_in.streamed([exception])
    agent = agent_of(server, ask)
    with pytest.raises((ClientError, anthropic.APIStatusError), match="Slow down"):
        agent()
    [step] = journal.describe("last")["steps"]
    assert (step["status"], step["model_error"]) == ("error", "throttlingException")
    assert_replays(journal, agent)
    server.answer = stand_in.Bedrock()
    assert journal.resume("last", agent=agent).status == "ok"


def without_credentials(monkeypatch):
    for name in stand_in.VARIABLES:
        monkeypatch.delenv(name)


def test_a_replay_asks_no_metadata_service_and_a_fork_does(journal, server, bedrock, monkeypatch):
    def answer(request):
        if not request.path.endswith("/role"):
            return Reply(b"role")
        return {
            "AccessKeyId": stand_in.KEY_ID,
            "SecretAccessKey": stand_in.SECRET_KEY,
            "Token": stand_in.SESSION_TOKEN,
            "Expiration": "2999-01-01T00:00:00Z",
        }

    without_credentials(monkeypatch)
    agent = agent_of(server, converse)
    with Server() as metadata:
        metadata.answer = answer
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        agent()
        assert [step.kind for step in journal.show("last").steps] == ["model", "tool", "model"]
        assert len(metadata.received) == 3
        assert_replays(journal, agent)
        assert len(metadata.received) == 3
        assert journal.fork("last", at=3, model="other", agent=agent).status == "ok"
        assert (bedrock.models[-1], len(metadata.received)) == ("other", 6)


def test_a_replay_needs_no_profile_and_its_client_works_afterwards(
    journal, server, bedrock, write, monkeypatch
):
    without_credentials(monkeypatch)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setattr(sys, "client_in_test", None, raising=False)
    lines = [f"{name.lower()} = {value}" for name, value in stand_in.VARIABLES.items()]
    profile = "\n".join(["[profile shop]", "region = eu-north-1", *lines])
    write(".aws/config", profile)

    @runback.agent
    def agent():
        client = sys.client_in_test = client_of(server.url, profile_name="shop")
        return client.meta.region_name, converse(client, {"messages": HELLO})

    assert agent()[0] == "eu-north-1"
    assert_replays(journal, agent)
    assert converse(sys.client_in_test, {"messages": HELLO})[0] == {"text": "Let me look."}
    Path(".aws/config").unlink()
    assert_replays(journal, agent)


def test_a_run_that_found_no_credentials_replays(journal, server, monkeypatch):
    without_credentials(monkeypatch)
    agent = agent_of(server, converse)
    with pytest.raises(NoCredentialsError):
        agent()
    assert_replays(journal, agent)


def test_an_api_key_is_not_stored_and_not_needed(journal, server, monkeypatch):
    without_credentials(monkeypatch)
    key = "ABSKstandIn7Key9ForTheLoopback"
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", key)
    server.answer = lambda request: {"content": [{"type": "text", "text": f"Your key is {key}."}]}
    request = {"model": MODEL, "max_tokens": 9, "messages": HELLO}
    agent = runback.agent(lambda: len(create(server.url, request).content))
    agent()
    assert server.received[0].headers["authorization"] == f"Bearer {key}"
    assert key not in stored_text(journal)
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    assert_replays(journal, agent)


def test_tokens_that_only_the_headers_report_are_counted(journal, server):
    headers = {"X-Amzn-Bedrock-Input-Token-Count": "7", "X-Amzn-Bedrock-Output-Token-Count": "2"}
    server.answer = lambda request: Reply({"outputs": [{"text": "Hello"}]}, headers=headers)

    @runback.agent
    def agent():
        client = client_of(server.url)
        client.invoke_model(modelId="mistral.mistral-7b", body='{"prompt": "Hi"}')["body"].read()

    agent()
    [step] = journal.describe("last")["steps"]
    assert step["name"] == "bedrock.text"
    assert step["usage"] == {"input_tokens": 7, "output_tokens": 2}


def test_a_session_token_that_aws_quotes_is_not_stored(journal, server, bedrock, monkeypatch):
    without_credentials(monkeypatch)
    keys = {name.lower(): value for name, value in stand_in.VARIABLES.items()}
    keys["aws_secret_access_key"] = "wrong"

    @runback.agent
    def agent():
        try:
            return converse(client_of(server.url, **keys), {"messages": HELLO})
        except ClientError as error:
            return str(error)

    assert stand_in.SESSION_TOKEN in agent()
    assert stand_in.SESSION_TOKEN not in stored_text(journal)
    assert_replays(journal, agent)


def test_an_edit_that_cannot_be_signed_is_not_sent(journal, server, bedrock, monkeypatch):
    without_credentials(monkeypatch)
    monkeypatch.setattr(aws_signatures, "secret_keys", {})
    server.answer = lambda request: {}
    signature = "AWS4-HMAC-SHA256 Credential=A/1/r/s/aws4_request, SignedHeaders=host, Signature=0"

    @runback.agent
    def agent():
        url = f"{server.url}/model/m/converse"
        httpx.post(url, json={"messages": HELLO}, headers={"authorization": signature})

    agent()
    with pytest.raises(runback.Error, match="needs a new AWS signature"):
        journal.fork("last", at=1, model="other", agent=agent)
    assert len(server.received) == 1


def test_a_fork_to_another_host_takes_no_credentials_along(journal, server, bedrock):
    agent = agent_of(server, converse)
    agent()
    with Server() as other:
        other.answer = lambda request: {"output": {"message": {"content": [{"text": "Hi."}]}}}
        fork = journal.fork("last", at=3, model=f"other@{other.url}", agent=agent)
    assert journal.show(fork.id).outcome["value"] == "Hi."
    [request] = other.received
    assert request.path == "/model/other/converse"
    assert not {"authorization", "x-amz-security-token"} & request.headers.keys()


def test_an_older_recording_keeps_its_http_steps(journal, server, bedrock, monkeypatch):
    request = {"model": MODEL, "max_tokens": 9, "messages": HELLO}
    agent = runback.agent(lambda: stream(server.url, request).content[0].text)
    with monkeypatch.context() as older:
        older.setattr("runback.runtime.base.environment.CAPTURE_VERSION", 0)
        older.setattr("runback.capture.versions.CAPTURE_VERSION", 0)
        older.setattr("runback.capture.http.wire.has_aws_frames", lambda head: False)
        agent()
    assert [step.kind for step in journal.show("last").steps] == ["http"]
    assert_replays(journal, agent)
