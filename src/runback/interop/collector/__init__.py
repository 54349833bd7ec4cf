"""Receives OTLP over HTTP, and makes a run of each trace.

`server` answers requests, `messages` decodes and encodes them, and `runs` stores the spans and
assembles them.
"""

from runback.interop.collector.runs import CollectedRun
from runback.interop.collector.server import Collector

__all__ = ["CollectedRun", "Collector"]
