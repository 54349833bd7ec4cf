"""The wire formats of model providers, as pure functions of what was sent and received.

A call is known by the end of its path and the shape of its body, never by its host, so gateways
and compatible servers need no setup. Whatever reads runs inside the user's agent and therefore
accepts any input: what it cannot make out, it leaves empty.
"""

from runback.providers.base import Provider
from runback.providers.content import read_message
from runback.providers.detection import detect, named, only_reads

__all__ = ["Provider", "detect", "named", "only_reads", "read_message"]
