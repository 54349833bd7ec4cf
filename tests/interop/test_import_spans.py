"""Files of spans are imported without ever being in memory as objects."""

import json
import tracemalloc
from pathlib import Path

import pytest

import runback
from runback.interop import importing
from runback.interop.spans import assembly, read_documents, read_request
from tests.support.spans import MESSAGES, REPLY, chat, logs, otlp, span, talk, trace_of
from tests.support.trajectories import save


def asked(trace, text="Hello"):
    said = talk([{"role": "user", "content": text}], REPLY)
    return span(1, chat(3, 1, **said), traceId=f"{trace:032x}")


@pytest.mark.parametrize("name", ["one.json", "lines.jsonl"])
def test_an_import_holds_little_more_than_the_files_bytes(journal, monkeypatch, name):
    spans = [asked(trace, "📦 " + "parcel " * 4000) for trace in range(1, 201)]
    file = save(name, otlp(*spans) if name == "one.json" else list(map(otlp, spans)))
    monkeypatch.setattr(importing, "store_trace", lambda *_: True)
    tracemalloc.start()
    try:
        assert len(journal.import_(file).runs) == 200
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * file.stat().st_size


def test_a_message_that_later_prompts_repeat_is_held_once():
    first, second = (span(n, chat(**talk(MESSAGES[: 2 * n], REPLY))) for n in (1, 2))
    early, late = (step.chat.messages for step in trace_of(otlp(first, second)).steps)
    assert (early, late) == (MESSAGES[:2], MESSAGES)
    assert early[1] is late[1]


def test_a_request_gives_the_same_spans_piece_by_piece():
    request = {**otlp(asked(1), asked(2)), **logs(1, [("gen_ai.choice", {"message": REPLY})])}
    assert read_request(json.dumps(request, indent=1).encode()) == read_documents([request])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"spanId": "0', '"spanId": "?'), r"spans\[0\].spanId should"),
        (lambda text: text[:-4], r"not valid at line \d+, column \d+: expecting"),
        (
            lambda text: text.replace('"span"', '"\udcff"'),
            "not valid UTF-8 text: invalid start byte",
        ),
        (lambda text: f"{text}\n[1]", r"document 2: \$\[0\] is neither a span"),
    ],
)
def test_a_damaged_request_is_refused_whole_with_the_position(journal, damage, message):
    text = damage(json.dumps(otlp(asked(1), asked(2)), indent=1))
    Path("a.json").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(runback.Error, match=message):
        journal.import_("a.json")
    assert journal.runs() == []


def test_a_bad_last_line_leaves_the_spans_before_it(journal):
    file = save("a.jsonl", [otlp(asked(1)), otlp(asked(2)), otlp(asked(3))])
    file.write_text(file.read_text()[:-9])
    report = journal.import_(file)
    assert ["damaged at line 3" in run.warnings[-1] for run in report.found] == [True, True]


def test_a_trace_that_cannot_be_read_does_not_stop_the_others(journal, monkeypatch):
    def trace(group, real=assembly._trace):
        return {}["odd"] if group.id.endswith("2") else real(group)

    monkeypatch.setattr(assembly, "_trace", trace)
    report = journal.import_(save("a.json", otlp(asked(1), asked(2), asked(3))))
    [refused] = report.refused
    assert (len(report.runs), refused.hint) == (2, "The other traces are imported.")
    assert refused.reason.startswith(f"Trace {2:032x} has a shape")
