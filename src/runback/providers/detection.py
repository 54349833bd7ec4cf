"""Recognises the provider's API that a request uses.

Mistaking a request for a model call would let a fork perform a real side effect, while missing a
model call only makes the fork more careful. So both the path and the body must match.
"""

from __future__ import annotations

from runback.providers.anthropic_messages import AnthropicMessages
from runback.providers.base import Provider
from runback.providers.bedrock_converse import BedrockConverse
from runback.providers.bedrock_invoke import BEDROCK_INVOKE
from runback.providers.gemini_generate import GeminiGenerate
from runback.providers.gemini_interactions import GeminiInteractions
from runback.providers.loose import as_dict
from runback.providers.ollama import OllamaChat, OllamaGenerate
from runback.providers.openai_chat import OpenAIChat
from runback.providers.openai_responses import OpenAIResponses
from runback.providers.reads import is_known_read
from runback.providers.stateful import StatefulProvider

_PROVIDERS = (
    OpenAIChat(),
    OpenAIResponses(),
    AnthropicMessages(),
    GeminiGenerate(),
    BedrockConverse(),
    *BEDROCK_INVOKE,
    GeminiInteractions(),
    OllamaChat(),
    OllamaGenerate(),
)


def detect(path: str, body: object) -> Provider | None:
    """Returns the provider if this POST asks a model for a reply, and otherwise None."""
    return next((each for each in _PROVIDERS if each.is_model_call(path, as_dict(body))), None)


def named(name: str) -> Provider | None:
    """Returns the provider whose steps have this name, such as `openai.chat`."""
    return next((each for each in _PROVIDERS if each.name == name), None)


def fetched_id(path: str) -> str | None:
    """Returns the id of the stored response that a GET of this path may fetch."""
    stateful = (each for each in _PROVIDERS if isinstance(each, StatefulProvider))
    return next(filter(None, (each.fetched_id(path) for each in stateful)), None)


def only_reads(path: str, body: object) -> bool:
    """Whether a POST asks for an embedding, a token count, a search or the like."""
    if any(each.is_read_only(path, as_dict(body)) for each in _PROVIDERS):
        return True
    return isinstance(body, dict) and is_known_read(path, body)
