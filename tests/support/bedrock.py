"""A loopback stand-in for Amazon Bedrock. It shares no code with Runback's reading of Bedrock.

It checks each signature with botocore, and sends text a few letters at a time, in frames that are
split across the chunks of the response.
"""

import base64
import json
import re
import struct
import zlib
from urllib.parse import unquote

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.server import Reply

KEY_ID = "ASIA" + "STANDINSTANDIN77"
SECRET_KEY = "standIn7Secret9Key/ForTheLoopback3Only00"
SESSION_TOKEN = "standIn7Session9Token+ForTheLoopback3Only=="
VARIABLES = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_SESSION_TOKEN": SESSION_TOKEN,
}
FRAMES = {"content-type": "application/vnd.amazon.eventstream"}
USAGE = {"inputTokens": 10, "outputTokens": 3, "totalTokens": 133}
USAGE |= {"cacheReadInputTokens": 100, "cacheWriteInputTokens": 20}
_METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 130, "outputTokenCount": 3}}


def raw_frame(headers, payload):
    """A header's value is text, or else the bytes of its type and its value."""
    packed = b""
    for name, value in headers.items():
        if isinstance(value, str):
            value = b"\x07" + struct.pack(">H", len(value)) + value.encode()
        packed += bytes([len(name)]) + name.encode() + value
    data = struct.pack(">II", 16 + len(packed) + len(payload), len(packed))
    data += struct.pack(">I", zlib.crc32(data)) + packed + payload
    return data + struct.pack(">I", zlib.crc32(data))


def frame(name, payload, kind="event"):
    headers = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    return raw_frame(headers, json.dumps({**payload, "p": "abcdefg"}).encode())


def chunk(event):
    return frame("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


def streamed(frames):
    return Reply(iter(pieces(b"".join(frames), 300)), headers=FRAMES)


def pieces(whole, size=7):
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def signature_problem(request):
    """Returns None for a valid signature. Like AWS's, the message quotes the signed headers."""
    authorization = request.headers.get("authorization", "")
    fields = re.search(
        r"=(.+?)/\d+/(.+?)/(.+?)/.*SignedHeaders=(.+?), Signature=(.+)", authorization
    )
    if fields is None:
        return "Missing Authentication Token"
    key_id, region, service, names, signature = fields.groups()
    headers = {name: request.headers[name] for name in names.split(";")}
    url = f"http://{request.headers['host']}{request.path}"
    signed = AWSRequest(request.method, url, headers, request.body)
    signed.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(KEY_ID, SECRET_KEY), service, region)
    canonical = signer.canonical_request(signed)
    expected = signer.signature(signer.string_to_sign(signed, canonical), signed)
    if (key_id, signature) == (KEY_ID, expected):
        return None
    return f"The Canonical String for this request should have been\n'{canonical}'"


class Bedrock:
    """An answer for `Server`. The model calls `tool` once, and then repeats its result."""

    def __init__(self, tool="find_parcel", **arguments):
        self.tool = tool
        self.arguments = arguments or {"order_id": "A-17"}
        self.models = []
        """The model of each request that had a valid signature."""

    def __call__(self, request):
        if problem := signature_problem(request):
            headers = {"x-amzn-errortype": "InvalidSignatureException"}
            return Reply({"message": problem}, 403, headers)
        _, _, model, operation = request.path.split("/")
        self.models.append(unquote(model))
        result = _result_in(request.json["messages"][-1])
        text = "Let me look." if result is None else f"The tool said: {result}"
        call = self.arguments if result is None else None
        is_streamed = operation.endswith("stream")
        if operation.startswith("converse"):
            events = self._converse_events(text, call)
            frames = [frame(name, payload) for name, payload in events]
            return streamed(frames) if is_streamed else self._converse(text, call)
        if "anthropic_version" in request.json:
            events = self._anthropic_events(text, call)
            return streamed(map(chunk, events)) if is_streamed else self._anthropic(text, call)
        frames = [chunk({name: payload}) for name, payload in self._converse_events(text, call)]
        return streamed(frames) if is_streamed else self._converse(text, call)

    def _use(self):
        return {"toolUseId": f"tooluse_{len(self.models)}", "name": self.tool}

    def _converse(self, text, call):
        content = [{"text": text}]
        if call:
            content.append({"toolUse": {**self._use(), "input": call}})
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "tool_use" if call else "end_turn",
            "usage": USAGE,
            "metrics": {"latencyMs": 5},
        }

    def _converse_events(self, text, call):
        yield "messageStart", {"role": "assistant"}
        for piece in pieces(text):
            yield "contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": piece}}
        yield "contentBlockStop", {"contentBlockIndex": 0}
        if call:
            yield "contentBlockStart", {"contentBlockIndex": 1, "start": {"toolUse": self._use()}}
            for piece in pieces(json.dumps(call)):
                delta = {"toolUse": {"input": piece}}
                yield "contentBlockDelta", {"contentBlockIndex": 1, "delta": delta}
            yield "contentBlockStop", {"contentBlockIndex": 1}
        yield "messageStop", {"stopReason": "tool_use" if call else "end_turn"}
        yield "metadata", {"usage": USAGE, "metrics": {"latencyMs": 5}}

    def _anthropic(self, text, call):
        content = [{"type": "text", "text": text}]
        if call:
            call_id = f"toolu_bdrk_{len(self.models)}"
            content.append({"type": "tool_use", "id": call_id, "name": self.tool, "input": call})
        usage = {"input_tokens": 10, "output_tokens": 3}
        usage |= {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
        return {
            "id": "msg_bdrk_1",
            "type": "message",
            "role": "assistant",
            "model": "claude-stand-in",
            "content": content,
            "stop_reason": "tool_use" if call else "end_turn",
            "usage": usage,
        }

    def _anthropic_events(self, text, call):
        message = self._anthropic(text, call)
        yield {"type": "message_start", "message": {**message, "content": [], "stop_reason": None}}
        for index, block in enumerate(message["content"]):
            if block["type"] == "text":
                empty = {**block, "text": ""}
                deltas = [{"type": "text_delta", "text": piece} for piece in pieces(text)]
            else:
                empty = {**block, "input": {}}
                parts = pieces(json.dumps(call))
                deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": message["stop_reason"]}
        yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 3}}
        yield {"type": "message_stop", **_METRICS}


def _result_in(message):
    block = message["content"][-1]
    if "toolResult" in block:
        part = block["toolResult"]["content"][0]
        return part.get("text") or json.dumps(part["json"])
    return block["content"] if "tool_use_id" in block else None
