"""Recognises a request for an access token, and edits the fields of its response.

The formats are those of OAuth 2, AWS STS, Google's IAM credentials, GitHub Apps, and the metadata
services of Google Cloud and Azure.
"""

from __future__ import annotations

import base64
import datetime as dt
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote_plus, urlencode, urlsplit

from runback.capture.http import wire
from runback.capture.http.wire import HttpRequest
from runback.core.credentials import REDACTED
from runback.core.values.hashing import digest_of

Edit = Callable[[str, Any], Any]
"""Is given a field's name and value, and returns the value to put in its place."""

_MAY_ASK_FOR_TOKEN = re.compile(r"token|oauth|/service-accounts/", re.IGNORECASE)
_OAUTH_PATH = re.compile(r"(?:token|oauth)[^/]*/?$", re.IGNORECASE)
_OAUTH_GRANT = re.compile(
    r"client_credentials|refresh_token|password|authorization_code|account_credentials"
    r"|urn:[\w:.-]*grant-type:[\w.-]+"
)
_SINGLE_USE_FIELDS = ("code", "device_code", "auth_req_id")
_STS_ACTION = re.compile(
    rb"(?:^|&)Action=(?:AssumeRole\w*|AssumeRoot|Get(?:Session|Federation)Token)&"
)
_MAX_BODY = 256 << 10

_PURPOSE_FIELDS = (
    *("grant_type", "scope", "scopes", "audience", "target_audience", "resource"),
    *("permissions", "repositories", "Action", "RoleArn", "Policy"),
)
_HOLDER_FIELDS = ("client_id", "account_id", "username", "iss", "sub", "refresh_token", "code")
_SECRET_FIELD = re.compile(
    r"(?:token|secret|password|assertion|verifier|key|keyid|jwt|signature)$", re.IGNORECASE
)
_EXPIRY_FIELDS = ("exp", "expires_at", "expires_on", "expiresAt", "expireTime")
_XML_ELEMENT = re.compile(r"<(\w+)>([^<]+)</\1>")
_FORM = re.compile(r"\w+=[^\s&=]*=*(?:&\w+=[^\s&]*)+\s*")

# These responses stand in for one that a recording lacks. They were issued at the time 0.
_IN_AN_HOUR = "1970-01-01T01:00:00Z"
UNKNOWN_ID_TOKEN = f"{REDACTED}~ID_TOKEN~"
_TOKEN = f"{REDACTED}~ACCESS_TOKEN~"
_BEARER = json.dumps(
    {"access_token": _TOKEN, "token_type": "Bearer", "expires_in": 3600, "expires_on": "3600"}
)
_STS = (
    "<{action}Response><{action}Result><Credentials><AccessKeyId>{token}</AccessKeyId>"
    "<SecretAccessKey>{token}</SecretAccessKey><SessionToken>{token}</SessionToken>"
    "<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></{action}Result></{action}Response>"
)
_BY_PATH = {
    r"POST .*/serviceAccounts/[^/]+:generateAccessToken": json.dumps(
        {"accessToken": _TOKEN, "expireTime": _IN_AN_HOUR}
    ),
    r"POST .*/serviceAccounts/[^/]+:generateIdToken": json.dumps({"token": UNKNOWN_ID_TOKEN}),
    r"POST .*/app/installations/\d+/access_tokens": json.dumps(
        {"token": _TOKEN, "expires_at": _IN_AN_HOUR}
    ),
    r"GET /metadata/identity/oauth2/token": _BEARER,
    r"GET /computeMetadata/v1/instance/service-accounts/[^/]+/token": _BEARER,
    # google-auth asks for the account's name along with each token.
    r"GET /computeMetadata/v1/instance/service-accounts/[^/]+/": json.dumps(
        {"email": "default", "scopes": []}
    ),
}


class TokenRequest(NamedTuple):
    address: str
    purpose: str
    """A hash of what the token is asked for, such as a scope or a role."""
    holder: str
    """A hash of whom the token is asked for. A replay may run with another's credentials."""
    secrets: list[str]
    grant: str | None
    """The code or the refresh token that is traded in, which the service may accept only once."""
    is_single_use: bool
    """Whether the service is known to accept the grant only once."""
    default_response: str


def recognise(request: HttpRequest) -> TokenRequest | None:
    """Returns None unless the request asks for a token and for nothing else."""
    body = request.body
    if len(body) > _MAX_BODY:
        return None
    is_sts = b"Version=2011-06-15" in body and _STS_ACTION.search(body) is not None
    if not is_sts and not _MAY_ASK_FOR_TOKEN.search(request.url):
        return None
    url = urlsplit(request.url)
    document = wire.as_json(body)
    if not isinstance(document, dict):
        document = dict(parse_qsl(body.decode(errors="replace")))
    fields = dict(parse_qsl(url.query)) | document
    secrets = [value for name, value in fields.items() if is_secret_field(name, value)]
    fields = _with_claims(fields)
    if is_sts:
        default_response: str | None = _STS.format(action=fields.get("Action"), token=_TOKEN)
    else:
        default_response = _default_response(request.method, url.path, fields)
    if default_response is None:
        return None

    if login := _basic_login(request):
        fields["client_id"] = login[0]
        secrets.append(login[1])
    codes = [str(fields[name]) for name in _SINGLE_USE_FIELDS if fields.get(name)]
    grant = codes[0] if codes else fields.get("refresh_token")
    return TokenRequest(
        address=wire.stored_url(url._replace(query="", fragment="").geturl()),
        purpose=fingerprint([fields.get(name) for name in _PURPOSE_FIELDS]),
        holder=fingerprint([fields.get(name) for name in _HOLDER_FIELDS]),
        secrets=[*secrets, *codes],
        grant=grant,
        is_single_use=bool(codes),
        default_response=default_response,
    )


def _default_response(method: str, path: str, fields: dict[str, Any]) -> str | None:
    for pattern, response in _BY_PATH.items():
        if re.fullmatch(pattern, f"{method} {path}"):
            return response
    is_oauth = _OAUTH_PATH.search(path) and _OAUTH_GRANT.fullmatch(str(fields.get("grant_type")))
    if method != "POST" or not is_oauth:
        return None
    return json.dumps({"id_token": UNKNOWN_ID_TOKEN}) if "target_audience" in fields else _BEARER


def _with_claims(fields: dict[str, Any]) -> dict[str, Any]:
    """Adds what a signed assertion says. The assertion itself differs each time."""
    for name in ("assertion", "subject_token", "WebIdentityToken", "SAMLAssertion"):
        if isinstance(token := fields.get(name), str):
            return (claims_of(token) or {"sub": token}) | fields
    return fields


def _basic_login(request: HttpRequest) -> tuple[str, str] | None:
    scheme, _, encoded = wire.header(request.headers, "authorization").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(encoded).decode().partition(":")
            return unquote_plus(user), password
    return None


def fingerprint(value: Any) -> str:
    return digest_of(json.dumps(value, sort_keys=True).encode())[1:9].hex()


def is_secret_field(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value) and _SECRET_FIELD.search(name) is not None


def edit_fields(body: str, edit: Edit, *, is_success: bool) -> str:
    """Edits a response in JSON, XML or form encoding. Any other success is taken for a token."""
    if (document := wire.as_json(body.encode())) is not None:
        return json.dumps(_edit_tree("", document, edit))
    if body.lstrip().startswith("<"):
        return _XML_ELEMENT.sub(lambda tag: f"<{tag[1]}>{edit(tag[1], tag[2])}</{tag[1]}>", body)
    if _FORM.fullmatch(body):
        fields = parse_qsl(body.strip(), keep_blank_values=True)
        return urlencode([(name, edit(name, value)) for name, value in fields])
    return str(edit("token" if is_success else "", body))


def _edit_tree(name: str, tree: Any, edit: Edit) -> Any:
    if isinstance(tree, dict):
        return {key: _edit_tree(key, item, edit) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_edit_tree(name, item, edit) for item in tree]
    return edit(name, tree)


def claims_of(token: str) -> dict[str, Any] | None:
    """Returns the claims of a JSON Web Token, or None for any other token."""
    parts = token.split(".")
    if len(parts) == 3 and token.startswith("eyJ"):
        with suppress(ValueError):
            claims = wire.as_json(base64.urlsafe_b64decode(parts[1] + "=="))
            return claims if isinstance(claims, dict) else None
    return None


def unsigned_token(claims: dict[str, Any], placeholder: str) -> str:
    """Returns a JSON Web Token that a client can read, with a placeholder as its signature."""
    encoded = [
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")
        for part in ({"alg": "none", "typ": "JWT"}, claims)
    ]
    # A client may decode the signature as base64, which comes in groups of four characters.
    signature = placeholder.replace("~", "-")
    return ".".join([*encoded, signature + "_" * (-len(signature) % 4)])


def unexpired(name: str, value: Any, issued: float, now: float) -> Any:
    """Returns the field's value. An expiry that is near or past gets its whole lifetime back."""
    if name not in _EXPIRY_FIELDS or type(value) not in (str, int, float):
        return value
    is_number = not isinstance(value, str) or value.isdigit()
    try:
        expiry = float(value) if is_number else dt.datetime.fromisoformat(value).timestamp()
    except ValueError:
        return value
    if expiry > now + 300 or expiry <= issued:
        return value
    expiry = int(expiry + now - issued)
    if is_number:
        return type(value)(expiry)
    return f"{dt.datetime.fromtimestamp(expiry, dt.UTC):%Y-%m-%dT%H:%M:%SZ}"
