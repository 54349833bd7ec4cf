"""Converts AWS's binary event streams to server-sent events, and back.

Bedrock streams a reply as binary frames with checksums, and InvokeModel also wraps each event in
base64. Stored like that, a reply could be neither read nor redacted. So each frame is stored as one
server-sent event, and a replay builds the frames again, with new checksums.

| The frame | `event:` | `data:` |
|---|---|---|
| An event with a JSON payload | Its type | `{type: payload}`, as boto3 shows it |
| A `chunk` of JSON in base64 | `chunk` | That JSON |
| A `chunk` of other text | `chunk-text` | The payload, with the text as `delta` |
| An exception | `exception` | `{"type": "error", "error": {"type": name, ...}}` |
| An error, which has only headers | `error` | The same |
| One whose checksum is wrong | `damaged` | The same |
| Any other | `frame` | Its `headers`, and its payload as `delta` or in base64 as `bytes` |
"""

from __future__ import annotations

import base64
import re
import struct
from zlib import crc32

from runback.core.codec import serialise
from runback.providers.loose import Object, as_dict, as_str, parse, without

_PRELUDE = struct.Struct(">III")
"""A frame's length, the length of its headers, and the checksum of those two."""
_CHECKSUM_BYTES = 4
_STRING = 7
_BYTES = 6
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""The size of a header's value for each other type: booleans, integers, a time and a UUID."""
_JSON = "application/json"
_PADDING_KEY = "p"
"""Bedrock pads each payload to a random length, under this key. No client reads it."""
_EVENT_TYPE = re.compile(r"(?!(?:chunk-text|exception|error|damaged|frame)$)[\w-]+", re.ASCII)
_STORED_EVENT = re.compile(rb"event: ([^\n]*)\ndata: ([^\n]*)")


class FrameReader:
    """Converts frames to text, chunk by chunk. A frame is converted once it is complete."""

    def __init__(self) -> None:
        self.has_frames: bool | None = None
        """False if the body is no event stream after all. Its chunks then pass unchanged."""
        self._pending = bytearray()
        self._is_damaged = False

    def __call__(self, chunk: bytes) -> bytes:
        if chunk and self.has_frames is None:
            # A frame starts with its length, which is less than 32 MiB.
            self.has_frames = chunk[0] <= 1
        if not self.has_frames:
            return chunk
        events = []
        self._pending += chunk
        try:
            while not self._is_damaged and (frame := self._take_frame()):
                events.append(_as_event(*frame))
        except (ValueError, LookupError):
            self._is_damaged = True
            events.append(_error_event("damaged", {"type": "ChecksumMismatch"}))
        return b"".join(events)

    def _take_frame(self) -> tuple[Object, bytes] | None:
        """Returns the headers and the payload of the next frame, if all of it has arrived."""
        pending = self._pending
        if len(pending) < _PRELUDE.size:
            return None
        length, headers_length, checksum = _PRELUDE.unpack_from(pending)
        payload_start = _PRELUDE.size + headers_length
        payload_end = length - _CHECKSUM_BYTES
        if crc32(pending[:8]) != checksum or payload_end < payload_start:
            raise ValueError("the frame's prelude is damaged")
        if len(pending) < length:
            return None
        frame = bytes(pending[:length])
        del pending[:length]
        if crc32(frame[:payload_end]) != int.from_bytes(frame[payload_end:]):
            raise ValueError("the frame is damaged")
        return _read_headers(frame[_PRELUDE.size : payload_start]), frame[payload_start:payload_end]


class FrameWriter:
    """Converts the text of a `FrameReader` back to frames, chunk by chunk."""

    def __init__(self) -> None:
        self._pending = b""

    def __call__(self, chunk: bytes) -> bytes:
        *events, self._pending = (self._pending + chunk).split(b"\n\n")
        matches = map(_STORED_EVENT.fullmatch, events)
        return b"".join(_as_frame(match[1].decode(), match[2]) for match in matches if match)


def _read_headers(data: bytes) -> Object:
    """Returns a string as it is, and any other value as hex, with its type in the first byte."""
    headers: Object = {}
    while data:
        name_end = 1 + data[0]
        name = data[1:name_end].decode()
        data = data[name_end:]
        if data[0] in (_STRING, _BYTES):
            end = 3 + int.from_bytes(data[1:3])
        else:
            end = 1 + _VALUE_BYTES[data[0]]
        headers[name] = data[3:end].decode() if data[0] == _STRING else {"hex": data[:end].hex()}
        data = data[end:]
    return headers


def _usual_headers(message_type: str, name: str) -> Object:
    return {f":{message_type}-type": name, ":content-type": _JSON, ":message-type": message_type}


def _as_event(headers: Object, payload: bytes) -> bytes:
    text = _text_of(payload)
    fields = parse(text or "")
    if headers.get(":message-type") == "exception":
        details = fields if isinstance(fields, dict) else {"message": text}
        error = {"type": headers.get(":exception-type"), **without(details, "type", _PADDING_KEY)}
        return _error_event("exception", error)
    if headers.get(":message-type") == "error":
        error = {"type": headers.get(":error-code"), "message": headers.get(":error-message")}
        return _error_event("error", error)

    name = as_str(headers.get(":event-type"))
    is_usual = headers == _usual_headers("event", name) and _EVENT_TYPE.fullmatch(name)
    if is_usual and isinstance(fields, dict):
        if name != "chunk":
            return _event(name, b'{"%s":%s}' % (name.encode(), payload))
        if event := _chunk_event(fields):
            return event
    content = {"bytes": _in_base64(payload)} if text is None else {"delta": text}
    return _event("frame", serialise({"headers": headers, **content}))


def _chunk_event(fields: Object) -> bytes | None:
    """Returns None unless the chunk holds text."""
    try:
        content = base64.b64decode(fields["bytes"], validate=True)
        text = content.decode()
    except (KeyError, TypeError, ValueError):
        return None
    others = without(fields, "bytes", _PADDING_KEY)
    if not others and isinstance(parse(text), dict):
        return _event("chunk", content)
    return _event("chunk-text", serialise({**others, "delta": text}))


def _error_event(name: str, error: Object) -> bytes:
    return _event(name, serialise({"type": "error", "error": error}))


def _event(name: str, data: bytes) -> bytes:
    # A line break in JSON is only white space, but it would end the event's line.
    line = data.replace(b"\r", b" ").replace(b"\n", b" ")
    return b"event: %s\ndata: %s\n\n" % (name.encode(), line)


def _as_frame(name: str, data: bytes) -> bytes:
    if name == "chunk":
        return _frame(_usual_headers("event", name), serialise({"bytes": _in_base64(data)}))
    if _EVENT_TYPE.fullmatch(name):
        return _frame(_usual_headers("event", name), data.partition(b":")[2].removesuffix(b"}"))

    fields = as_dict(parse(data.decode()))
    content = as_str(fields.get("delta")).encode()
    error = as_dict(fields.get("error"))
    code = as_str(error.get("type"))
    if name == "chunk-text":
        payload = {**without(fields, "delta"), "bytes": _in_base64(content)}
        return _frame(_usual_headers("event", "chunk"), serialise(payload))
    if name == "exception":
        return _frame(_usual_headers("exception", code), serialise(without(error, "type")))
    if name == "error":
        headers = {":error-code": code, ":error-message": as_str(error.get("message"))}
        return _frame({**headers, ":message-type": "error"}, b"")
    if name == "damaged":
        return _frame({}, b"")[:-_CHECKSUM_BYTES] + bytes(_CHECKSUM_BYTES)
    if "bytes" in fields:
        content = base64.b64decode(as_str(fields["bytes"]))
    return _frame(as_dict(fields.get("headers")), content)


def _frame(headers: Object, payload: bytes) -> bytes:
    packed = b""
    for name, value in headers.items():
        packed += bytes([len(name.encode())]) + name.encode()
        if isinstance(value, str):
            packed += struct.pack(">BH", _STRING, len(value.encode())) + value.encode()
        else:
            packed += bytes.fromhex(value["hex"])
    length = _PRELUDE.size + len(packed) + len(payload) + _CHECKSUM_BYTES
    lengths = struct.pack(">II", length, len(packed))
    return _with_checksum(_with_checksum(lengths) + packed + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(_CHECKSUM_BYTES)


def _in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _text_of(payload: bytes) -> str | None:
    try:
        return payload.decode()
    except UnicodeDecodeError:
        return None
