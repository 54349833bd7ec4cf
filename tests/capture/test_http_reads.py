"""Requests that change nothing, although their method is not GET."""

import openai
import pytest
import requests

import runback
from tests.support.clients import CLIENTS
from tests.support.server import Reply


def effects_of(run):
    return [step.effect for step in run.steps]


def test_questions_to_openai_run_in_a_fork_and_leave_nothing_to_roll_back(journal, server):
    server.answer = lambda request: {"data": [], "results": [], "input_tokens": 1}
    topic = runback.step(name="topic")(lambda: "tea")

    @runback.agent
    def agent():
        text = topic()
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            client.moderations.create(input=text)
            client.vector_stores.search("vs_1", query=text)
            client.responses.input_tokens.count(model="m", input=text)
        requests.options(f"{server.url}/{text}")

    agent()
    assert effects_of(journal.show("last")) == [False] * 5
    run = journal.show("last").id
    fork = journal.fork(run, at=1, result="coffee", agent=agent)
    assert journal.show(fork.id).status == "ok"
    assert [b"coffee" in got.body + got.path.encode() for got in server.received[4:]] == [True] * 4
    assert journal.rollback(run, to=0, agent=agent).status == "done"


def test_questions_to_aws_are_reads(journal, server):
    boto3 = pytest.importorskip("boto3")
    identity = b"<GetCallerIdentityResponse><GetCallerIdentityResult/></GetCallerIdentityResponse>"
    server.answer = lambda request: identity if request.path == "/" else {}
    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    sts, runtime, agents = (
        session.client(name, endpoint_url=server.url)
        for name in ("sts", "bedrock-runtime", "bedrock-agent-runtime")
    )
    text = {"text": "tea"}
    document = {"type": "TEXT", "textDocument": text}
    model = {"modelConfiguration": {"modelArn": "arn:aws:bedrock:::foundation-model/m"}}

    @runback.agent
    def agent():
        sts.get_caller_identity()
        runtime.count_tokens(modelId="m", input={"converse": {"messages": []}})
        runtime.apply_guardrail(
            guardrailIdentifier="g", guardrailVersion="1", source="INPUT", content=[{"text": text}]
        )
        agents.retrieve(knowledgeBaseId="KB12345678", retrievalQuery=text)
        agents.rerank(
            queries=[{"type": "TEXT", "textQuery": text}],
            sources=[{"type": "INLINE", "inlineDocumentSource": document}],
            rerankingConfiguration={
                "type": "BEDROCK_RERANKING_MODEL",
                "bedrockRerankingConfiguration": model,
            },
        )

    agent()
    assert effects_of(journal.show("last")) == [False] * 5


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("status", "is_effect"), [(307, False), (308, False), (303, True)])
def test_a_post_that_is_sent_elsewhere_did_nothing(journal, server, client, status, is_effect):
    intents = []

    def answer(request):
        if request.path != "/old":
            return {}
        intents.append(journal.show("run", 1))
        return Reply(b"moved", status, {"location": "/new"})

    def post():
        try:
            CLIENTS[client]("POST", f"{server.url}/old", data=b"order")
        except OSError as error:
            # urllib follows no such redirect of a POST.
            assert error.code == status

    server.answer = answer
    runback.agent(post).with_options(id="run")()
    assert [(step.status, step.effect) for step in intents] == [("unknown", True)]
    assert journal.show("run", 1).effect is is_effect
    assert journal.replay("run").verdict == "match"


def test_a_redirected_post_stops_neither_a_fork_nor_a_rollback(journal, server):
    server.answer = lambda request: Reply(b"", 308, {"location": "/new"})
    topic = runback.step(name="topic")(lambda: "tea")

    @runback.agent
    def agent():
        text = topic()
        requests.post(f"{server.url}/old", allow_redirects=False)
        return text

    agent.with_options(id="run")()
    fork = journal.fork("run", at=1, result="coffee", agent=agent)
    assert effects_of(journal.show(fork.id)) == [False, False]
    assert journal.rollback("run", to=0, agent=agent).status == "done"
    assert len(server.received) == 1
