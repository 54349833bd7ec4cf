"""The APIs of model providers, as pure functions of what was sent and received.

A model call is recognised by the end of its path and the shape of its body, never by its host, so
gateways and compatible servers need no setup. The readers run inside the user's agent, so they
accept any input and leave empty whatever they cannot understand.
"""

from runback.providers.base import Provider
from runback.providers.content import read_message
from runback.providers.detection import detect, fetched_id, named, only_reads

__all__ = ["Provider", "detect", "fetched_id", "named", "only_reads", "read_message"]
