"""Guesses what a tool does from its name, because traces and unlabelled tools do not say."""

from __future__ import annotations

from functools import lru_cache

from runback.reports.claims import words
from runback.reports.claims.action_claims import ACTION_WORDS

_READS = words.GETTERS | words.vocabulary("describe retrieve browse inspect count validate preview")
_MORE_WRITES = words.vocabulary(
    "put apply commit push move rename replace submit kill assign approve grant revoke reset issue "
    "place append enable disable"
)
_WRITES = (ACTION_WORDS | _MORE_WRITES) - words.vocabulary("open file")
_PASSES_ON = words.vocabulary("transfer hand forward route")
_RECEIVERS = words.vocabulary("human agent operator person supervisor staff")
_HANDS_OFF = words.vocabulary("handoff handover escalate")


@lru_cache(maxsize=4096)
def reads(name: str) -> bool:
    return _first_verb(name) in _READS


@lru_cache(maxsize=4096)
def writes(name: str) -> bool:
    return _first_verb(name) in _WRITES and not hands_off(name)


@lru_cache(maxsize=4096)
def hands_off(name: str) -> bool:
    """Whether the tool passes the conversation to a person or to another agent."""
    said = words.vocabulary(name)
    return bool(said & _HANDS_OFF or (said & _PASSES_ON and said & _RECEIVERS))


def _first_verb(name: str) -> str | None:
    # An MCP tool's name starts with its server's, which says nothing about the tool.
    stems = words.stems(name.rpartition("__")[2])
    return next((stem for stem in stems if stem in _READS or stem in _WRITES), None)
