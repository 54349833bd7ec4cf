"""Real authentication libraries, against a loopback stand-in for the issuer and the service."""

import asyncio
import datetime as dt
import json
import time

import google.auth
import pytest
import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google import genai
from google.auth import _helpers
from google.auth.transport.requests import AuthorizedSession

import runback
from runback.capture import versions
from runback.capture.http import tokens
from runback.runtime.base import environment
from tests.support.clients import CLIENTS
from tests.support.server import Reply
from tests.support.stores import everything
from tests.support.token_issuer import (
    CLIENT_SECRET,
    GOOGLE,
    REFRESH_TOKEN,
    Issuer,
    account_info,
    assumed_role,
    client_credentials,
    refresh_token,
)

FORM = {"content-type": "application/x-www-form-urlencoded"}
topic = runback.step(name="topic")(lambda: "tea")


@pytest.fixture
def issuer(server):
    return Issuer(server)


@pytest.fixture(scope="module")
def keys():
    """Private keys for the real credential, and for a dummy."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return {
        name: rsa.generate_private_key(65537, 1024)
        .private_bytes(*form, serialization.NoEncryption())
        .decode()
        for name in (CLIENT_SECRET, "dummy")
    }


def assert_none_is_stored(journal, issuer):
    stored = everything(journal)
    assert b'"purpose"' in stored
    assert [secret for secret in issuer.secrets if secret.encode() in stored] == []


@pytest.mark.parametrize("log_in", [*GOOGLE, client_credentials, refresh_token, assumed_role])
def test_each_kind_of_rerun_gets_the_token_that_it_needs(journal, server, issuer, keys, log_in):
    state = {"secret": CLIENT_SECRET, "is_broken": True}

    @runback.step
    def check():
        if state["is_broken"]:
            raise TimeoutError

    @runback.agent
    def agent():
        call = log_in(issuer.url, state["secret"], keys)
        first = call("first")
        text = topic()
        check()
        return first, call(text)

    with pytest.raises(TimeoutError):
        agent.with_options(id="run")()
    state["is_broken"] = False
    per_login = len(issuer.issued)
    assert journal.resume("run", agent=agent).status == "ok"
    assert (len(issuer.issued), len(issuer.served)) == (2 * per_login, 2)

    fork = journal.fork("run", at="topic", result="coffee", agent=agent)
    assert (len(issuer.issued), len(issuer.served)) == (3 * per_login, 3)
    assert "coffee" in issuer.served[-1]

    state["secret"] = "dummy"
    sent = len(server.received)
    for run in ("run", fork.id):
        replay = journal.replay(run, agent=agent)
        assert (replay.verdict, replay.gaps) == ("match", ())
    assert len(server.received) == sent
    assert journal.rollback("run", to=0, agent=agent).status == "done"
    assert_none_is_stored(journal, issuer)


def test_default_credentials_are_not_needed_again(journal, issuer, keys, write, monkeypatch):
    info = account_info(issuer.url, CLIENT_SECRET, keys)
    file = write("key.json", json.dumps({**info, "type": "service_account", "project_id": "shop"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    sessions = []

    @runback.agent
    def agent():
        options = {"base_url": issuer.url}
        credentials, project = google.auth.default(["cloud-platform"])
        sessions.append(AuthorizedSession(credentials))
        sessions[-1].get(f"{issuer.url}/{credentials.service_account_email}")
        client = genai.Client(
            vertexai=True, project=project, location="us-central1", http_options=options
        )
        return client.models.generate_content(model="gemini", contents=topic()).text

    agent.with_options(id="run")()
    assert "/projects/shop/" in issuer.served[-1]
    assert journal.replay("run").verdict == "match"
    fork = journal.fork("run", at="topic", result="coffee", agent=agent)
    assert "coffee" in issuer.served[-1]

    file.rename("away.json")
    assert [journal.replay(run).verdict for run in ("run", fork.id)] == ["match", "match"]
    with pytest.raises(runback.Error, match="needs a credential") as refusal:
        journal.fork("run", at="topic", result="milk", agent=agent)
    assert "default credentials were not found" in refusal.value.hint
    file.with_name("away.json").rename(file)
    assert sessions[-2].get(f"{issuer.url}/after").ok
    assert_none_is_stored(journal, issuer)


@pytest.mark.parametrize("log_in", GOOGLE)
@pytest.mark.parametrize("lifetime", [3600, 1])
def test_a_replay_matches_days_later(journal, server, issuer, keys, monkeypatch, log_in, lifetime):
    issuer.lifetime = lifetime

    @runback.agent
    def agent():
        call = log_in(issuer.url, CLIENT_SECRET, keys)
        return [call(text) for text in ("one", "two")]

    agent()
    server.stop()
    later = time.time() + 3 * 86400
    moment = dt.datetime.fromtimestamp(later, dt.UTC).replace(tzinfo=None)
    monkeypatch.setattr(_helpers, "utcnow", lambda: moment)
    monkeypatch.setattr(tokens, "now", lambda: int(later * 1e6))
    assert journal.replay("last").verdict == "match"


@pytest.mark.parametrize(("recorded", "replayed"), [(3, 1), (1, 3), (1, 0)])
def test_how_often_a_client_renews_its_token_is_not_compared(journal, issuer, recorded, replayed):
    counts = [replayed, recorded]

    @runback.agent
    def agent():
        for _ in range(counts.pop()):
            issuer.fetch()
        return topic()

    agent()
    assert journal.replay("last").verdict == "match"


@pytest.mark.parametrize("log_in", [*GOOGLE, refresh_token])
def test_a_run_whose_client_had_a_token_already_replays_without(journal, issuer, keys, log_in):
    clients = [log_in(issuer.url, secret, keys) for secret in ("dummy", CLIENT_SECRET)]
    clients[1]("before")
    runback.agent(lambda: clients.pop()("during"))()
    issued = len(issuer.issued)
    assert (journal.replay("last").verdict, len(issuer.issued)) == ("match", issued)


def test_a_token_for_another_scope_is_no_match(journal, issuer):
    scopes = ["write", "read"]
    runback.agent(lambda: issuer.call(issuer.fetch(scope=scopes.pop()), "orders"))()
    replay = journal.replay("last")
    assert replay.verdict == "unverifiable"
    assert "for this scope or role" in replay.gaps[0].reason


def test_changed_code_is_still_drift(journal, issuer):
    paths = ["refunds", "orders"]
    runback.agent(lambda: issuer.call(issuer.fetch(), paths.pop()))()
    assert journal.replay("last").verdict == "drift"


def test_a_step_that_is_given_a_fresh_token_still_matches(journal, issuer):
    call = runback.step(name="call")(lambda ticket, text: issuer.call(ticket, text))

    @runback.agent
    def agent():
        token = issuer.fetch()
        return call(token, "first"), call(token, topic())

    agent.with_options(id="run")()
    journal.fork("run", at="topic", result="coffee", agent=agent)
    assert issuer.served == ["/first", "/tea", "/coffee"]
    assert journal.replay("run").verdict == "match"
    assert_none_is_stored(journal, issuer)


def test_a_read_that_returns_a_token_runs_again_to_get_a_fresh_one(journal, issuer):
    log_in = runback.step(name="log_in")(lambda: {"ticket": f"Token {issuer.fetch()}"})
    interruptions = [KeyboardInterrupt]

    @runback.agent
    def agent():
        token = log_in()["ticket"].split()[1]
        text = topic()
        if interruptions:
            raise interruptions.pop()
        return issuer.call(token, text)

    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="run")()
    assert journal.resume("run", agent=agent).status == "ok"
    assert (len(issuer.issued), issuer.served) == (2, ["/tea"])
    journal.fork("run", at=1, refresh=["log_in"], agent=agent)
    assert len(issuer.issued) == 3
    assert journal.replay("run").verdict == "match"
    assert_none_is_stored(journal, issuer)


def test_such_a_read_does_not_run_again_with_a_spent_refresh_token(journal, issuer):
    issuer.rotates = True
    grant = {"grant_type": "refresh_token", "refresh_token": REFRESH_TOKEN}

    @runback.agent
    def agent():
        runback.step(name="log_in")(lambda: issuer.fetch(**grant))()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="run")()
    with pytest.raises(runback.Diverged, match="cannot be recovered"):
        journal.resume("run", agent=agent)
    assert len(issuer.issued) == 1


def test_a_refusal_is_replayed_until_a_resume_gets_past_it(journal, issuer):
    issuer.refusals = 1
    agent = runback.agent(lambda: issuer.call(issuer.fetch(), "orders"))
    with pytest.raises(requests.HTTPError):
        agent.with_options(id="run")()
    assert journal.replay("run").verdict == "match"
    assert journal.resume("run", agent=agent).status == "ok"
    assert journal.replay("run").verdict == "match"
    assert_none_is_stored(journal, issuer)


def test_an_issuer_that_cannot_be_reached_is_replayed(journal, server, issuer):
    server.stop()
    with pytest.raises(requests.ConnectionError):
        runback.agent(lambda: issuer.fetch(client_secret="pqzxw"))()
    issuer.secrets.append("pqzxw")
    assert journal.replay("last").verdict == "match"
    assert_none_is_stored(journal, issuer)


def test_a_fork_needs_a_token_only_for_a_real_call(journal, issuer):
    @runback.agent
    def agent():
        token = issuer.fetch()
        return issuer.call(token, topic().strip())

    agent.with_options(id="run")()
    issuer.refusals = 2
    assert journal.show(journal.fork("run", at=1, result="tea ", agent=agent).id).status == "ok"
    with pytest.raises(runback.Error, match="needs a credential") as refusal:
        journal.fork("run", at=1, result="coffee", agent=agent)
    assert "for a token was refused" in refusal.value.hint
    assert issuer.served == ["/tea"]


def test_a_refresh_token_that_works_once_is_not_spent_by_a_rerun(journal, issuer, write):
    issuer.rotates = True
    state = {"refresh_token": REFRESH_TOKEN}

    @runback.agent
    def agent():
        token = issuer.fetch(grant_type="refresh_token", **state)
        issuer.call(token, topic())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="run")()
    with pytest.raises(runback.Error, match="already used up"):
        journal.resume("run", agent=agent)
    state["refresh_token"] = issuer.secrets[-1]
    with pytest.raises(runback.Error, match="needs a credential") as refusal:
        journal.fork("run", at=1, result="coffee", agent=agent)
    assert "works only once" in refusal.value.hint
    assert len(issuer.issued) == 1
    assert_none_is_stored(journal, issuer)


def test_an_undo_has_a_fresh_token(journal, issuer):
    @runback.agent
    def agent():
        token = issuer.fetch()
        book = runback.effect(name="book", undo=lambda call: issuer.call(token, "cancel"))
        book(lambda: issuer.call(token, "book"))()

    agent()
    assert journal.rollback("last", to=0, agent=agent).status == "done"
    assert (issuer.served, len(issuer.issued)) == (["/book", "/cancel"], 2)


@pytest.mark.parametrize("client", CLIENTS)
def test_every_client_can_exchange_a_token(journal, issuer, round_trip, client):
    def agent():
        form = f"grant_type=password&username=ann&password={CLIENT_SECRET}".encode()
        reply = CLIENTS[client]("POST", f"{issuer.url}/token", headers=FORM, data=form)
        return issuer.call(json.loads(reply.body)["access_token"], "orders")

    assert round_trip(agent)
    assert [step.name for step in journal.show("last").steps] == ["GET 127.0.0.1"]
    assert_none_is_stored(journal, issuer)


def test_tasks_can_exchange_tokens_at_the_same_time(issuer, round_trip):
    oauth = pytest.importorskip("authlib.integrations.httpx_client")

    async def log_in(name):
        async with oauth.AsyncOAuth2Client(name, CLIENT_SECRET, verify=False) as client:
            token = await client.fetch_token(f"{issuer.url}/token", grant_type="client_credentials")
        return token["tenant"], topic()

    async def agent():
        return await asyncio.gather(log_in("ann"), log_in("bob"))

    assert round_trip(agent) == [("acme", "tea")] * 2


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (FORM["content-type"], "access_token={}&scope=repo"),
        ("text/plain", "{}"),
        ("application/json", '{{"data": {{"accessToken": "{}"}}}}'),
    ],
)
def test_no_form_of_response_stores_its_token(journal, server, round_trip, content_type, body):
    token = "plainwordsoftheissuer"
    server.answer = lambda _: Reply(
        body.format(token).encode(), 200, {"content-type": content_type}
    )
    url = f"{server.url}/login/oauth/access_token"
    seen = round_trip(lambda: requests.post(url, json={"grant_type": "client_credentials"}).text)
    assert seen == body.format(token)
    assert token.encode() not in everything(journal)


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/app/installations/7/access_tokens"),
        ("POST", "/v1/projects/-/serviceAccounts/other:generateIdToken"),
        ("GET", "/metadata/identity/oauth2/token?resource=shop"),
        ("GET", "/computeMetadata/v1/instance/service-accounts/default/token"),
    ],
)
def test_some_exchanges_are_known_by_their_path(journal, server, round_trip, method, path):
    server.answer = lambda request: {"token": "plainwordsoftheissuer", "account": "shop"}
    round_trip(lambda: requests.request(method, server.url + path).json())
    assert not journal.show("last").steps
    assert b"plainwordsoftheissuer" not in everything(journal)


def test_a_request_that_only_mentions_a_grant_is_an_effect(journal, server):
    body = {"grant_type": "client_credentials"}
    runback.agent(lambda: requests.post(f"{server.url}/oauth/clients", json=body).ok)()
    assert journal.show("last", 1).effect


def test_an_older_run_keeps_its_exchange_as_a_step(journal, issuer, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(environment, "CAPTURE_VERSION", 0)
        released.setattr(versions, "CAPTURE_VERSION", 0)
        runback.agent(lambda: issuer.call(issuer.fetch(), "orders"))()
    assert len(journal.show("last").steps) == 2
    assert journal.replay("last").verdict == "match"
