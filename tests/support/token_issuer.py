"""A loopback stand-in for an issuer of tokens, and the real libraries that log in to it."""

import base64
import datetime as dt
import json
import secrets
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from google import genai
from google.auth import impersonated_credentials
from google.auth.transport.requests import AuthorizedSession, Request
from google.oauth2 import service_account

from tests.support.server import Reply

CLIENT_SECRET = "plainwordsoftheclient"
REFRESH_TOKEN = "plainwordsforrefresh"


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
