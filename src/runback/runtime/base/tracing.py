"""Ties a step to the OpenTelemetry trace that the agent is in, if it uses one."""

from __future__ import annotations

import sys

from runback.core.log.facts import Facts


def current_span_ids() -> Facts:
    """The ids of the current span, as facts. Nothing is imported for an agent that has none."""
    # The module has no functions yet while another thread is importing it.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current is None or not (span := current().get_span_context()).is_valid:
        return {}
    return {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
