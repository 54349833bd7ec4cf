"""Hooks how google-auth finds the application default credentials.

The search depends on the machine: it reads a key file, runs gcloud or asks a metadata service. So
it is no step. A recording notes the project that was found. A replay needs no credentials, and gets
that project with a placeholder for the token. So does a fork on a machine that has no credentials.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from runback.capture.http.calls import NO_TOKEN_REASON
from runback.capture.versions import has_capture_version
from runback.core.credentials import REDACTED
from runback.core.replay.modes.replay import ReplayMode
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import current_task

_TOPIC = "google"


def hook(library: Any) -> None:
    patch(library, "default", _find_credentials)


def _find_credentials(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    task = current_task()
    search = partial(original, *args, **kwargs)
    if task is None or not has_capture_version(1, task.run):
        return search()
    run = task.run
    not_found = sys.modules["google.auth.exceptions"].DefaultCredentialsError
    recorded = _recorded(run)
    if type(run.mode) is ReplayMode:
        if recorded is None:
            return search()
        if "error" in recorded:
            raise not_found(recorded["error"])
        if recorded["has_key"] and _has_key_file():
            # Reading the file needs no network, and gives credentials that can also sign.
            return search()[0], recorded["project"]
        return _stand_in(recorded, search), recorded["project"]

    try:
        with unrecorded():
            credentials, project = search()
    except not_found as error:
        if recorded and "project" in recorded and not run.mode.is_live:
            NO_TOKEN_REASON[run] = "Google's application default credentials were not found."
            return _stand_in(recorded, search), recorded["project"]
        _note(run, {"error": str(error)})
        raise
    has_key = _has_key_file() and hasattr(credentials, "signer")
    account = getattr(credentials, "service_account_email", None)
    _note(run, {"project": project, "account": account, "has_key": has_key})
    return credentials, project


def _has_key_file() -> bool:
    return os.path.isfile(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", ""))


def _note(run: RunContext, found: dict[str, Any]) -> None:
    if found != _recorded(run):
        run.recorder.note(_TOPIC, found)


def _recorded(run: RunContext) -> dict[str, Any] | None:
    """Returns the latest note of the recording, or else of its nearest ancestor that has one."""
    recording = run.replayer.recording if run.replayer else None
    with run.control.lock, unrecorded():
        while recording:
            notes: list[dict[str, Any]] = recording.noted(_TOPIC)
            if notes:
                return notes[-1]
            recording = recording.parent
    return None


def _stand_in(recorded: dict[str, Any], search: Callable[[], Any]) -> Any:
    base: Any = sys.modules["google.auth.credentials"].Credentials
    task = current_task()
    assert task
    control = task.run.control

    class StandIn(base):  # type: ignore[misc]
        """A client keeps its credentials. If it outlives the rerun, the search happens then."""

        project_id = recorded["project"]
        real: Any = None

        @property
        def expired(self) -> bool:
            return self.real.expired if self.real else control.is_closed

        def refresh(self, request: Any) -> None:
            if not control.is_closed:
                self.token = f"{REDACTED}~ACCESS_TOKEN~"
                return
            self.real = self.real or search()[0]
            self.real.refresh(request)
            self.token, self.expiry = self.real.token, self.real.expiry

    credentials = StandIn()
    if recorded["account"]:
        credentials.service_account_email = recorded["account"]
    return credentials
