"""Which dialect a request speaks.

A wrong yes lets a fork perform a real side effect, while a wrong no only makes it more careful.
So the path and the body must both agree.
"""

from __future__ import annotations

from runback.providers.anthropic_messages import AnthropicMessages
from runback.providers.base import Provider
from runback.providers.gemini_generate import GeminiGenerate
from runback.providers.loose import as_dict
from runback.providers.openai_chat import OpenAIChat
from runback.providers.openai_responses import OpenAIResponses

_DIALECTS = (OpenAIChat(), OpenAIResponses(), AnthropicMessages(), GeminiGenerate())


def detect(path: str, body: object) -> Provider | None:
    """The dialect in which a POST asks a model to answer, if it does."""
    return next((each for each in _DIALECTS if each.generates(path, as_dict(body))), None)


def named(name: str) -> Provider | None:
    return next((each for each in _DIALECTS if each.name == name), None)


def only_reads(path: str, body: object) -> bool:
    """Whether a POST asks for an embedding or a token count."""
    return any(each.measures(path, as_dict(body)) for each in _DIALECTS)
