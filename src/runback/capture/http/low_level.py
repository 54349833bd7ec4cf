"""The rules for the clients that other clients are built on, such as urllib3 and `http.client`."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import urlsplit

from runback.capture.guard.step_context import is_outside_live_step, note_or_refuse
from runback.capture.http.calls import HttpCall
from runback.capture.versions import has_capture_version
from runback.core.log.diagnostics import Gap
from runback.core.settings import Settings
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.state.process_runs import notice_call_outside_runs
from runback.runtime.state.task import current_task

_DEFAULT_SETTINGS = Settings()


def records_low_level_requests() -> bool:
    """Whether a request of urllib3, `http.client` or DSPy's transport may be a step here.

    It is not outside a run, below a client that has made the step already, or in a rerun of an
    older recording, which lacks such steps.
    """
    task = current_task()
    if task is None or (task.step and isinstance(task.step.call, HttpCall)):
        return False
    return has_capture_version(1, task.run)


def notice_request_outside_runs(method: str, url: str) -> None:
    """Tells the open runs of a request from a thread that is older than they are."""
    if current_task() is not None:
        return
    try:
        is_telemetry = _DEFAULT_SETTINGS.http_rule(url, method, "").ignore
        host = urlsplit(url).hostname
    except ValueError:
        is_telemetry, host = False, "an unknown host"
    if not is_telemetry:
        notice_call_outside_runs(f"a request to {host}")


def connect_ahead(connect: Callable[[], object], address: str) -> bool:
    """Opens a connection for requests that are yet to come. Returns False if it was left out.

    The requests are the steps, so a connection that succeeds is no gap, and a replay needs none.
    """
    task = current_task()
    if task is None or not is_outside_live_step(task):
        connect()
        return True
    run = task.run
    if run.mode.allows_effects:
        try:
            with unrecorded():
                connect()
        except Exception:
            note_or_refuse(task, "network", f"a failed connection to {address}")
            raise
        return True
    with run.control.lock:
        gaps = run.replayer.recording.gaps if run.replayer else ()
    if any(gap.kind == "network" for gap in gaps):
        # This may be the connection that failed, or that the agent used directly.
        note_or_refuse(task, "network", f"a connection to {address}")
    return False


def refuse_raw_use(address: str) -> None:
    """Stops a rerun whose agent wants the socket under requests that were replayed."""
    if task := current_task():
        reason = f"the socket of a connection to {address} is used directly, and was not opened"
        task.run.control.refuse(Gap(None, call_sites.location(), reason, "network"))
