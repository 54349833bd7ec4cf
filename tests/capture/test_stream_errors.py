"""An error inside a response with the status 200, with the real SDKs and a loopback stand-in."""

import json
import re

import pytest

import runback
from tests.capture.test_sdks import (
    chat_stream,
    gemini_stream,
    messages_stream,
    provider,
    responses_stream,
)
from tests.support.server import Reply


def event(data, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data)}\n\n"


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
SERVER_ERROR = {"code": "server_error", "message": "Try again."}
FAILED = {"type": "response.failed", "response": {"id": "ID", "status": "failed", "output": []}}
FAILED["response"]["error"] = SERVER_ERROR
UNAVAILABLE = {"error": {"code": 503, "message": "Busy.", "status": "UNAVAILABLE"}}
ERRORS = [
    (messages_stream, event(OVERLOADED, "error"), "overloaded_error"),
    (responses_stream, event(FAILED, "response.failed"), "server_error"),
    (responses_stream, event({"type": "error", **SERVER_ERROR}, "error"), "server_error"),
    (chat_stream, event({"error": SERVER_ERROR}), "server_error"),
    (gemini_stream, event(UNAVAILABLE), "UNAVAILABLE"),
    (gemini_stream, json.dumps(UNAVAILABLE, indent=2) + "\n", "UNAVAILABLE"),
]


def fails_with(ending):
    """The stand-in sends the first event of a reply, and then the error."""

    def answer(request):
        reply = provider(request)
        first = b"".join(reply.body).partition(b"\n\n")[0] + b"\n\n"
        started = re.search(rb"resp_\w+", first)
        error = ending.encode().replace(b"ID", started[0] if started else b"")
        return Reply(iter([first, error]), headers=reply.headers)

    return answer


@pytest.mark.parametrize(("ask", "ending", "code"), ERRORS, ids=range(len(ERRORS)))
def test_the_step_is_an_error_and_a_resume_asks_again(journal, server, ask, ending, code):
    server.answer = fails_with(ending)

    @runback.agent
    def agent():
        try:
            return ask(server.url)
        except Exception as error:
            # Gemini's own exception holds an object that cannot be stored.
            raise RuntimeError(str(error)) from None

    with pytest.raises(RuntimeError, match=r"Overloaded|Try again|Busy|response\.completed"):
        agent()
    [step] = journal.describe("last")["steps"]
    assert (step["status"], step["model_error"]) == ("error", code)
    replay = journal.replay("last")
    assert (replay.gaps, replay.verdict) == ((), "match")
    assert len(server.received) == 1

    server.answer = provider
    journal.resume("last")
    assert len(server.received) == 2
    assert journal.describe("last")["status"] == "ok"


def test_a_cohort_does_not_count_the_error_as_a_regression(journal, server):
    server.answer = provider
    runback.agent(lambda: messages_stream(server.url))()
    server.answer = fails_with(event(OVERLOADED, "error"))
    cohort = journal.cohort(at=1, model="large", check=lambda run: run["status"] == "ok")
    assert (cohort.regressed, cohort.unverifiable) == (0, 1)
    assert cohort.rows[0].reason == "the last model call failed with overloaded_error"
