"""Runs a proxy for programs that Runback does not start. All of their calls make one run."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from runback.core.errors import Error, Stop
from runback.core.log.recording import Recording
from runback.core.replay.verdict import Replay, judge
from runback.proxy.command import start_run
from runback.proxy.server import Proxy
from runback.runtime.base.specs import RecordSpec, ReplaySpec
from runback.runtime.pipeline.lifecycle import close_run


def run_proxy(
    spec: RecordSpec | ReplaySpec,
    recording: Recording | None,
    port: int,
    wait: Callable[[dict[str, str]], None],
) -> Replay | None:
    """Records, or replays `recording`, until `wait` returns. `wait` is given the base URLs."""
    if recording and not recording.launch.is_proxied:
        raise Error(
            f"Run {recording.id} was not recorded through the proxy.",
            f"Replay it with: runback replay {recording.id}",
        )
    with Proxy(recording.launch.base_urls if recording else os.environ, port) as proxy:
        run = start_run(spec, recording)
        proxy.begin(run)
        try:
            wait(proxy.variables)
        finally:
            diagnostics = proxy.end()
            with suppress(Stop):
                close_run(run, {"exit_code": 0, "stdout": ""}, "ok", {})
            run.disown()
    if diagnostics.failure:
        raise Error(*diagnostics.failure)
    if recording is None:
        return None
    # How the program ends cannot be seen from here, so the verdict covers its steps alone.
    return judge(recording, diagnostics, recording.outcome, strict=False)
