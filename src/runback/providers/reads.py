"""Recognises the POST requests to well-known services that change nothing.

A fork sends a read for real. So the path has to be one that a service's own SDK uses, and the body
has to have that request's fields. A general path such as `/search` is not enough.
"""

from __future__ import annotations

import re

from runback.providers.loose import Object

_READS = {
    # Moderation and classification: OpenAI, Mistral, Cohere, Azure and Bedrock.
    r"/v1(?:/chat)?/(?:moderations|classifications)": ("input",),
    r"/v1/classify": ("inputs",),
    r"/contentsafety/text:(?:analyze|shieldPrompt)": ("text", "userPrompt", "documents"),
    r"/guardrail/[^/]+/version/[^/]+/apply": ("source content",),
    # Reranking: Cohere, Voyage, Jina, Pinecone, vLLM, Hugging Face, Bedrock and Vertex.
    r"/rerank": ("query documents", "query texts", "queries sources"),
    r"/rankingConfigs/[^/]+:rank": ("query records",),
    # Embeddings, in other formats than OpenAI's: Cohere, Pinecone, Ollama and Voyage.
    r"/embed": ("model texts", "model images", "model inputs", "model input"),
    r"/api/embeddings": ("model prompt",),
    r"/v1/(?:multimodal|contextualized)embeddings": ("model inputs",),
    # Token counts: Cohere, vLLM and Bedrock.
    r"/tokenize": ("model text", "model prompt", "model messages"),
    r"/detokenize": ("model tokens",),
    r"/model/[^/]+/count-tokens": ("input",),
    # Searches of a vector store: OpenAI, Mistral, Bedrock, S3 Vectors, Pinecone, Qdrant and Chroma.
    r"/vector_stores/[^/]+/search": ("query",),
    r"/v1/context/search-indexes/[^/]+/search": ("query",),
    r"/knowledgebases/[^/]+/retrieve": ("retrievalQuery",),
    r"^/QueryVectors": ("queryVector",),
    r"^/GetVectors": ("keys",),
    r"^/query": ("topK vector", "topK sparseVector", "topK id"),
    r"^/records/namespaces/[^/]+/search": ("query",),
    r"^/vectors/fetch_by_metadata": ("filter",),
    r"^/describe_index_stats": ("",),
    r"/collections/[^/]+/points/(?:query|search|recommend)(?:/batch|/groups)?": ("",),
    r"/collections/[^/]+/(?:points/scroll|points/count|facet)": ("",),
    r"/databases/[^/]+/collections/[^/]+/(?:query|get|search)": ("",),
    # Other questions to a model's provider: Gemini and Ollama.
    r"/models/[^/]+:fetchPredictOperation": ("operationName",),
    r"/api/show": ("model",),
    r"/api/web_search": ("query",),
    r"/api/web_fetch": ("url",),
}
"""Maps the end of a path to sets of fields. The body must have every field of one of the sets."""

_ANY_PATH = "|".join(f"({path})$" for path in _READS)
_FIELDS = tuple(_READS.values())


def is_known_read(path: str, body: Object) -> bool:
    match = re.search(_ANY_PATH, path)
    if match is None or match.lastindex is None:
        return False
    return any(body.keys() >= set(fields.split()) for fields in _FIELDS[match.lastindex - 1])
