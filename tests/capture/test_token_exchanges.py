"""Real authentication libraries, against a loopback stand-in for the issuer and the service."""

import asyncio
import base64
import datetime as dt
import json
import secrets
import time
from urllib.parse import parse_qs, urlsplit

import google.auth
import pytest
import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google import genai
from google.auth import _helpers, impersonated_credentials
from google.auth.transport.requests import AuthorizedSession, Request
from google.oauth2 import service_account

import runback
from runback.capture import versions
from runback.capture.http import tokens
from runback.runtime.base import environment
from tests.support.clients import CLIENTS
from tests.support.server import Reply
from tests.support.stores import everything

CLIENT_SECRET = "plainwordsoftheclient"
REFRESH_TOKEN = "plainwordsforrefresh"
FORM = {"content-type": "application/x-www-form-urlencoded"}
topic = runback.step(name="topic")(lambda: "tea")


class Issuer:
    """Issues tokens that have no telling shape, and serves whoever has the latest one."""

    def __init__(self, server):
        self.url = server.url
        self.issued = []
        self.secrets = [CLIENT_SECRET, REFRESH_TOKEN]
        self.served = []
        self.refusals = 0
        self.lifetime = 3600
        self.rotates = False
        server.answer = self._answer

    def _secret(self):
        self.secrets.append(secrets.token_hex(12).translate(str.maketrans("0123456789", "g" * 10)))
        return self.secrets[-1]

    def _token(self):
        self.issued.append(self._secret())
        return self.issued[-1]

    def _answer(self, request):
        form = {name: values[0] for name, values in parse_qs(request.body.decode()).items()}
        expiry = dt.datetime.now(dt.UTC) + dt.timedelta(seconds=self.lifetime)
        if request.path.endswith(":generateAccessToken"):
            return {"accessToken": self._token(), "expireTime": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
        if "Action" in form:
            return self._sts(form["Action"], expiry)
        if request.path.endswith("/token"):
            return self._oauth(form, expiry)
        if not any(self.issued[-1] in value for value in request.headers.values()):
            return Reply({}, 403)
        self.served.append(request.path + request.body.decode())
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": "Yes"}]}}]}

    def _oauth(self, form, expiry):
        if self.refusals:
            self.refusals -= 1
            return Reply({"error": "invalid_client", "error_description": CLIENT_SECRET}, 401)
        if assertion := form.get("assertion"):
            _, claims, signature = assertion.split(".")
            self.secrets += [claims, signature]
            if b"target_audience" in base64.urlsafe_b64decode(claims + "=="):
                parts = ({"alg": "RS256"}, {"exp": int(expiry.timestamp())})
                encoded = [base64.urlsafe_b64encode(json.dumps(p).encode()).decode() for p in parts]
                return {"id_token": ".".join([*encoded, self._token()])}
        reply = {"access_token": self._token(), "token_type": "Bearer", "tenant": "acme"}
        if self.rotates:
            reply["refresh_token"] = self._secret()
        return {**reply, "expires_in": self.lifetime}

    def _sts(self, action, expiry):
        return (
            f"<{action}Response><{action}Result><Credentials>"
            f"<AccessKeyId>{self._secret()}</AccessKeyId>"
            f"<SecretAccessKey>{self._secret()}</SecretAccessKey>"
            f"<SessionToken>{self._token()}</SessionToken>"
            f"<Expiration>{expiry:%Y-%m-%dT%H:%M:%SZ}</Expiration>"
            f"</Credentials></{action}Result></{action}Response>"
        ).encode()

    def fetch(self, **fields):
        form = {"grant_type": "client_credentials", "client_secret": CLIENT_SECRET, **fields}
        response = requests.post(f"{self.url}/token", data=form)
        response.raise_for_status()
        return response.json()["access_token"]

    def call(self, token, text):
        return requests.get(f"{self.url}/{text}", headers={"authorization": f"Bearer {token}"}).ok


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


# Each of these logs in, and returns a function that calls the service.


def account_info(url, secret, keys):
    email = f"{secret[:5]}@example.iam.gserviceaccount.com"
    return {"client_email": email, "token_uri": f"{url}/token", "private_key": keys[secret]}


def google_account(url, secret, keys):
    info = account_info(url, secret, keys)
    return service_account.Credentials.from_service_account_info(info, scopes=["cloud-platform"])


def vertex(url, secret, keys):
    client = genai.Client(
        vertexai=True,
        project="shop",
        location="us-central1",
        credentials=google_account(url, secret, keys),
        http_options={"base_url": url},
    )
    return lambda text: client.models.generate_content(model="gemini", contents=text).text


def getter(session, url):
    return lambda text: session.get(f"{url}/{text}").status_code


def google_id_token(url, secret, keys):
    info = account_info(url, secret, keys)
    account = service_account.IDTokenCredentials.from_service_account_info(
        info, target_audience=url
    )
    return getter(AuthorizedSession(account), url)


def google_impersonation(url, secret, keys):
    account = impersonated_credentials.Credentials(
        google_account(url, secret, keys),
        "other@example.iam.gserviceaccount.com",
        ["cloud-platform"],
    )
    stand_in = url

    def send_to_stand_in(url, **options):
        return Request()(stand_in + urlsplit(url).path, **options)

    return getter(AuthorizedSession(account, auth_request=send_to_stand_in), url)


def client_credentials(url, secret, keys):
    oauth = pytest.importorskip("authlib.integrations.requests_client")
    session = oauth.OAuth2Session("shop", secret, token_endpoint=f"{url}/token")
    assert session.fetch_token(grant_type="client_credentials")["tenant"] == "acme"
    return getter(session, url)


def refresh_token(url, secret, keys):
    oauth = pytest.importorskip("authlib.integrations.requests_client")
    refresh = REFRESH_TOKEN if secret == CLIENT_SECRET else secret
    session = oauth.OAuth2Session(
        "shop",
        secret,
        token={"access_token": "old", "refresh_token": refresh, "expires_at": 1},
        token_endpoint=f"{url}/token",
        token_endpoint_auth_method="client_secret_post",
    )
    return getter(session, url)


def assumed_role(url, secret, keys):
    boto3 = pytest.importorskip("boto3")
    options = {"endpoint_url": url, "region_name": "us-east-1"}
    sts = boto3.client("sts", aws_access_key_id="dummy", aws_secret_access_key=secret, **options)
    role = sts.assume_role(RoleArn="arn:aws:iam::1:role/agent", RoleSessionName="agent")
    client = boto3.client(
        "bedrock-runtime",
        aws_access_key_id=role["Credentials"]["AccessKeyId"],
        aws_secret_access_key=role["Credentials"]["SecretAccessKey"],
        aws_session_token=role["Credentials"]["SessionToken"],
        **options,
    )

    def call(text):
        reply = client.count_tokens(modelId=text, input={"converse": {"messages": []}})
        return reply["ResponseMetadata"]["HTTPStatusCode"]

    return call


GOOGLE = [vertex, google_id_token, google_impersonation]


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
