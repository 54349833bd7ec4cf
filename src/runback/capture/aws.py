"""Hooks how botocore finds credentials, for boto3 and for every SDK that signs with botocore.

Where credentials come from depends on the machine: a file, a helper program, STS, or the metadata
service of an instance or a container. The agent does not choose that, so the search is no step. A
recording, a fork and a resume search as usual. A replay sends nothing, so it searches nowhere and
signs with placeholders. It takes the region from the recording if the machine has none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.capture.http.aws_signatures import secret_keys
from runback.capture.versions import has_capture_version
from runback.core.credentials import REDACTED
from runback.core.replay.modes.replay import ReplayMode
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import current_task

_TOPIC = "aws"
_noted: RunLocal[set[tuple[str, object]]] = RunLocal()


def hook_credentials(module: Any) -> None:
    placeholders = module.ReadOnlyCredentials(REDACTED, REDACTED, None)

    class ReplayCredentials:
        """A session keeps its credentials. If one outlives the replay, the search happens then."""

        def __init__(self, resolver: Any) -> None:
            self._resolver = resolver
            self._real: Any = None

        def get_deferred_property(self, name: str) -> Callable[[], Any]:
            return lambda: getattr(self, name, None)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            if _current_replay():
                return getattr(module.Credentials(REDACTED, REDACTED, method="runback"), name)
            self._real = self._real or self._resolver.load_credentials()
            if self._real is None:
                raise module.botocore.exceptions.NoCredentialsError
            return getattr(self._real, name)

    def load(original: Callable[..., Any], resolver: Any) -> Any:
        if replay := _current_replay():
            found = _recorded(replay, "has_credentials")
            return None if found and not any(found) else ReplayCredentials(resolver)
        credentials = _outside_steps(original, resolver)
        _note("has_credentials", credentials is not None)
        return credentials

    def freeze(original: Callable[..., Any], credentials: Any) -> Any:
        return placeholders if _current_replay() else original(credentials)

    patch(module.CredentialResolver, "load_credentials", load)
    patch(module.RefreshableCredentials, "get_frozen_credentials", freeze)
    patch(module.RefreshableCredentials, "_refresh", _ask_unless_replayed)


def hook_session(module: Any) -> None:
    def read_profile(original: Callable[..., Any], session: Any) -> Any:
        try:
            return original(session)
        except module.ProfileNotFound:
            replay = _current_replay()
            if replay is None or session.profile in _recorded(replay, "missing_profile"):
                _note("missing_profile", session.profile)
                raise
            return {}

    patch(module.Session, "get_scoped_config", read_profile)
    patch(module.Session, "get_config_variable", _read_setting)
    patch(module.IMDSRegionProvider, "provide", _ask_unless_replayed)


def hook_signer(module: Any) -> None:
    patch(module.SigV4Auth, "add_auth", _sign)
    patch(module.BearerAuth, "add_auth", _add_api_key)


def hook_native_signer(module: Any) -> None:
    """botocore signs with this class if awscrt is installed."""
    patch(module.CrtSigV4Auth, "add_auth", _sign)


def _sign(original: Callable[..., Any], signer: Any, request: Any) -> Any:
    result = original(signer, request)
    run = _current_run()
    if run is None or _current_replay():
        return result
    credentials = signer.credentials
    secret_key, token = credentials.secret_key, credentials.token
    secret_keys[credentials.access_key] = secret_key
    # When AWS refuses a signature, its message quotes the headers, with the session token.
    with run.control.lock:
        for secret in (secret_key, token):
            if secret:
                run.values.redactor.add_credential(secret)
    _note("has_credentials", True)
    return result


def _add_api_key(original: Callable[..., Any], signer: Any, request: Any) -> None:
    original(signer, request)
    _note("has_credentials", True)


def _read_setting(original: Callable[..., Any], session: Any, *args: Any, **kwargs: Any) -> Any:
    value = original(session, *args, **kwargs)
    if args != ("region",):
        return value
    if value:
        _note("region", value)
    elif replay := _current_replay():
        return next(iter(_recorded(replay, "region")), value)
    return value


def _ask_unless_replayed(original: Callable[..., Any], *args: Any) -> Any:
    return None if _current_replay() else _outside_steps(original, *args)


def _outside_steps(function: Callable[..., Any], *args: Any) -> Any:
    # An older recording has a helper program that prints credentials as a step.
    if not has_capture_version(1):
        return function(*args)
    with unrecorded():
        return function(*args)


def _current_run() -> RunContext | None:
    task = current_task()
    return task.run if task else None


def _current_replay() -> RunContext | None:
    """Returns the current run if it is a plain replay. Every other mode may send a request."""
    run = _current_run()
    if run and type(run.mode) is ReplayMode and has_capture_version(1, run):
        return run
    return None


def _note(name: str, value: object) -> None:
    run = _current_run()
    if run is None:
        return
    with run.control.lock:
        noted = _noted.setdefault(run, set())
        if (name, value) not in noted:
            noted.add((name, value))
            run.recorder.note(_TOPIC, [name, value])


def _recorded(run: RunContext, name: str) -> list[Any]:
    assert run.replayer
    with run.control.lock, unrecorded():
        return [value for key, value in run.replayer.recording.noted(_TOPIC) if key == name]
