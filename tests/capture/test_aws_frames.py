"""The binary frames of AWS's event streams, stored as text and checked with botocore's parser."""

import base64

import pytest

pytest.importorskip("boto3")

from botocore.eventstream import ChecksumMismatch, EventStreamBuffer

from runback.capture.http.aws_frames import FrameReader, FrameWriter
from tests.support import bedrock as stand_in

SECRET = "sk-proj-Zq81xVb27NmKd93LpWc64TyH"


def frames_in(data):
    buffer = EventStreamBuffer()
    buffer.add_data(data)
    return [(event.headers, event.payload) for event in buffer]


def usual(name, kind="event"):
    return {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}


def encoded(content):
    return base64.b64encode(content)


@pytest.mark.parametrize(
    ("headers", "payload"),
    [
        (usual("messageStop"), b'{"stopReason": "end_turn", "p": "ab"}'),
        (usual("chunk"), b'{"bytes":"%s"}' % encoded('{"text": "né"}'.encode())),
        (usual("chunk"), b'{"attribution":{},"bytes":"%s"}' % encoded(b"plain\n\ntext")),
        (usual("chunk"), b'{"bytes":"%s"}' % encoded(b"\xff\xfe")),
        (usual("error"), b"{}"),
        (usual("modelStreamErrorException", "exception"), b'{"originalStatusCode":424}'),
        ({":error-code": "Internal", ":error-message": "Oh.", ":message-type": "error"}, b""),
        ({":event-type": "Records", "count": b"\x04\0\0\0\x07", "last": b"\0"}, b"a,b\r\n"),
        ({":event-type": "Audio", "id": b"\x06\0\x02\xff\0"}, b"\xff\0"),
    ],
)
def test_any_frame_comes_back_from_its_text(headers, payload):
    frames = stand_in.raw_frame(headers, payload) * 2
    text = b"".join(map(FrameReader(), stand_in.pieces(frames, 5)))
    assert text.decode().count("\n") == 6
    assert frames_in(b"".join(map(FrameWriter(), stand_in.pieces(text, 5)))) == frames_in(frames)


@pytest.mark.parametrize("position", [2, -9])
def test_a_damaged_frame_is_not_stored_and_fails_again(position):
    damaged = bytearray(stand_in.frame("contentBlockDelta", {"delta": {"text": SECRET}}))
    damaged[position] ^= 1
    text = FrameReader()(bytes(damaged))
    assert SECRET.encode() not in text
    with pytest.raises(ChecksumMismatch):
        frames_in(FrameWriter()(text))
