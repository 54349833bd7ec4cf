"""What a server sends is read inside the user's agent, so none of it may crash or stall there."""

import io
import json
from contextlib import suppress

import msgspec
import pytest

import runback
from runback.capture.http import encodings, wire
from runback.capture.http.bodies import framed
from runback.core.codec import decode, encode
from runback.core.redaction import Redactor
from runback.core.redaction.streams import joined_chunks
from runback.core.settings import Redaction
from runback.providers.streams import read_events, write_events
from runback.proxy.channel import Channel
from runback.proxy.connection import AgentConnection, MalformedRequest
from runback.proxy.mcp import McpSteps
from runback.runtime.state.task import current_task
from tests.fuzzing.capped import ROUNDS, capped
from tests.fuzzing.damage import DEPTHS, garbled, in_chunks, mutated, nested
from tests.providers import test_replies as replies

STREAMS = {
    replies.CHAT: replies.CHAT_EVENTS,
    replies.RESPONSES: replies.RESPONSES_EVENTS,
    replies.ANTHROPIC: replies.ANTHROPIC_EVENTS,
    replies.GEMINI: replies.VERTEX_EVENTS + replies.GEMINI_EVENTS,
}
SECRET = "tok-4815162342"


def spoilt_streams(chance):
    """Each with the dialect that it was in."""
    for _ in range(ROUNDS * 10):
        dialect, events = chance.choice([*STREAMS.items()])
        events = mutated(json.loads(json.dumps(events)), chance)
        is_sse = isinstance(events, list) and chance.random() < 0.8
        data = (write_events(events) if is_sse else json.dumps(events)).encode()
        yield dialect, garbled(data, chance) if chance.random() < 0.7 else data
    for dialect, events in STREAMS.items():
        stream = write_events(events)
        for text in map(nested, DEPTHS):
            for place in '"Hel"', '": 2}"', "2}":
                yield dialect, stream.replace(place, text + place[-1].strip('"')).encode()
    # A search that goes back over these takes time by the square of their length.
    for unit in "data: {", "data:\n", "[", "[,", "id:\n", ": \r", '"text":"', "\\", " ":
        yield dialect, (unit * 30_000 + stream).encode()
        yield dialect, (stream + unit * 30_000).encode()


@pytest.mark.slow
@capped
def test_any_stream_is_read_and_redacted(chance):
    rules = Redaction(paths=("name",), patterns=(r"\d{10}",))
    for dialect, data in spoilt_streams(chance):
        reply = dialect.reply(data.decode(errors="replace"))
        assert (None in (reply.usage.input_tokens, reply.usage.output_tokens)) == bool(
            reply.usage.absent
        )
        msgspec.json.encode(reply)
        body = wire.as_text(data.replace(b"Hel", SECRET.encode()))
        hidden = Redactor(rules, lambda: {"A_TOKEN": SECRET}).redact_data(encode([body]).data)
        assert SECRET not in str(decode(hidden))


@capped
def test_a_secret_in_pieces_is_taken_out_whatever_comes_between_them(chance):
    def piece(text):
        return write_events([replies.chunk(content=text)]).encode()

    noise = write_events([{"type": "ping", "at": [1, {"n": "x"}]}]).encode()
    for _ in range(ROUNDS * 5):
        first, *rest = [piece(part) for part in in_chunks(f"Use {SECRET}.", chance)]
        data = first + b"".join(garbled(noise, chance) + b"\n\n" + each for each in rest)
        body = data.decode(errors="replace")
        hidden = Redactor(Redaction(), lambda: {"A_TOKEN": SECRET}).redact_data(encode([body]).data)
        said = joined_chunks(write_events(read_events(decode(hidden)[0])))
        assert SECRET not in said and said.startswith("Use "), body


@capped
def test_any_body_in_any_encoding_is_stored_and_served_as_it_came(chance):
    bodies = [write_events(events).encode() for events in STREAMS.values()]
    bodies += [json.dumps(events).encode() for events in STREAMS.values()]
    for _ in range(ROUNDS * 10):
        encoding = chance.choice(["", "gzip", "deflate", "zstd", "unheard-of"])
        body, encoder = garbled(chance.choice(bodies), chance), encodings.Encoder(encoding)
        sent = b"".join([*map(encoder, in_chunks(body, chance)), encoder.finish() or b""])
        if is_spoilt := chance.random() < 0.5:
            sent = garbled(sent, chance)
        parts = [wire.Head(200, [("content-encoding", encoding)]), *in_chunks(sent, chance)]
        head, *chunks = wire.loaded_response(encode(wire.stored_response(parts)).data)
        if not head.is_decoded:
            assert b"".join(chunks) == sent
        elif not is_spoilt:
            assert b"".join(chunks) == body
    for text in map(nested, DEPTHS):
        stored = wire.stored_response([wire.Head(200, []), f'["name", {text}]'.encode()])
        Redactor(Redaction(paths=("name",)), dict).redact_data(encode(stored).data)


def body_of(request, **headers):
    fields = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    head = f"POST / HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n".encode()
    connection = AgentConnection(None, io.BytesIO(head + request), io.BytesIO())
    with suppress(MalformedRequest):
        connection.read_head()
        return connection.read_body()


@capped
def test_the_proxy_takes_a_request_whole_or_refuses_it(chance):
    body = json.dumps(replies.CHAT_EVENTS).encode()
    for _ in range(ROUNDS * 10):
        request = b"".join(map(framed, [*in_chunks(body, chance), b""]))
        assert body_of(request, transfer_encoding="chunked") == body
        assert (
            body_of(request[: chance.randrange(len(request))], transfer_encoding="chunked") is None
        )
        body_of(garbled(request, chance), transfer_encoding="chunked")
    for size in "-1", "9" * 18, "9" * 5000, "":
        assert body_of(body, content_length=size) is None
        assert body_of(f"{size}\r\n".encode() + body, transfer_encoding="chunked") is None
    assert body_of(b"2\r\nabXX0\r\n\r\n", transfer_encoding="chunked") is None


TOOL = {"name": "f", "annotations": {"readOnlyHint": True}, "outputSchema": {"properties": {}}}
EXCHANGES = [
    [{"method": "tools/list", "params": {"cursor": "a"}}, {"result": {"tools": [TOOL]}}],
    [
        {"method": "tools/call", "params": {"name": "f", "arguments": {"a": 1}}},
        {"result": {"b": 1}},
    ],
    [{"method": "tools/call", "params": {"name": "g"}}, {"error": {"code": 1, "message": "No."}}],
]


@capped
def test_any_line_of_mcp_is_answered_or_passed_over(chance):
    def lines(exchange):
        return b"".join(json.dumps(message).encode() + b"\n" for message in exchange)

    inputs = [lines(EXCHANGES[1]).replace(b"1", nested(depth).encode()) for depth in DEPTHS]
    for _ in range(ROUNDS * 3):
        data = lines(mutated(message, chance) for message in chance.choice(EXCHANGES))
        inputs.append(garbled(data, chance) if chance.random() < 0.5 else data)
        inputs.append(garbled(lines(chance.choice(EXCHANGES)), chance))
    tools = McpSteps()

    @runback.agent
    def proxy(start):
        for data in inputs[start : start + 100]:
            shim = Channel(io.BytesIO(data), sent := io.BytesIO())
            if asked := shim.receive():
                shim.send(tools.answer(current_task(), asked, shim))
                assert json.loads(sent.getvalue().splitlines()[-1]).keys() & {"result", "error"}

    for start in range(0, len(inputs), 100):
        proxy(start)
    assert runback.Journal().check().ok


@capped
def test_a_response_that_unpacks_without_end_is_stored_as_it_came(_):
    for encoding in ("gzip", "zstd"):
        encode_part = encodings.Encoder(encoding)
        bomb = b"".join(encode_part(bytes(1 << 20)) for _ in range(200))
        head = wire.Head(200, [("content-encoding", encoding)])
        assert wire.stored_response([head, bomb])["undecoded"]
