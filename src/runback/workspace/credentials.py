"""Recognises files that hold credentials. No snapshot stores them, even if git tracks them."""

from __future__ import annotations

import re

_ENVIRONMENT = re.compile(r"\.env.*|.*\.env", re.IGNORECASE | re.DOTALL)
_EXAMPLE = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist|schema)s?($|[._-])", re.I)
_FILES = re.compile(
    r"""
    id_(rsa|dsa|ecdsa|ed25519)(_sk)? | .*\.(p12|pfx|jks|keystore|ppk|kdbx)
    | [._]netrc | \.(pgpass|pypirc|npmrc|git-credentials|htpasswd|my\.cnf|s3cfg|boto|dockercfg)
    | \.vault-token | \.dev\.vars | kubeconfig | master\.key
    | \.?(credentials|secrets)\.(json|ya?ml|toml|ini) | credentials | token\.json
    | client_secret.*\.json | application_default_credentials\.json
    """,
    re.IGNORECASE | re.VERBOSE,
)
_FOLDERS = (".ssh", ".aws", ".azure", ".gnupg", ".kube")
_KEY_FILE = re.compile(rb'\s*(-----BEGIN |Bag Attributes|\{\s*"type":\s*"service_account")')
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")


def names_credentials(name: str, is_folder: bool) -> bool:
    if is_folder:
        return name in _FOLDERS
    if _ENVIRONMENT.fullmatch(name):
        return not _EXAMPLE.search(name)
    return _FILES.fullmatch(name) is not None


def is_private_key(content: bytes) -> bool:
    """Whether this is the content of a key file. Code or prose that quotes a key does not count."""
    return bool(_KEY_FILE.match(content) and _PRIVATE_KEY.search(content))
