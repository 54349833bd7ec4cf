import gzip
import json
import os
from pathlib import Path

import pytest
import zstandard

import runback
from runback.interop import documents, importing, trajectories
from runback.interop.identity import id_of
from runback.interop.traces import Chat, TraceStep
from runback.interop.trajectories import builder
from tests.support import trajectories as story
from tests.support.trajectories import imported, save, stored

SAVINGS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd frames": lambda text: b"".join(map(zstandard.compress, text.encode().splitlines(True))),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "joined with marks": lambda text: b"".join(
        line.encode("utf-8-sig") for line in text.splitlines(keepends=True)
    ),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n \n").encode(),
    "sorted and indented": lambda text: "".join(
        json.dumps(json.loads(line), sort_keys=True, indent=2) for line in text.splitlines()
    ).encode(),
}


def refusal(journal, name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(runback.Error) as raised:
        journal.import_(name)
    assert journal.runs() == []
    assert raised.value.message.startswith(f"{name}: ")
    return raised.value.message


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("lines", [story.codex(), [story.anthropic()], [story.atif()]])
def test_a_trace_is_the_same_run_however_it_was_saved(journal, saving, lines):
    first = journal.import_(file := save("a.jsonl", lines))
    Path("copy").write_bytes(SAVINGS[saving](file.read_text(encoding="utf-8")))
    again = journal.import_("copy")
    assert (again.runs, again.added, len(journal.runs())) == (first.runs, [], 1)


def test_a_trace_that_has_grown_is_another_version_beside_the_first(journal):
    early = imported(journal, story.codex()[:9], "a.jsonl")
    (late,) = journal.import_(save("a.jsonl", story.codex())).found
    assert (late.is_new, late.other_versions) == (True, (early.id,))
    assert [(run.status, run.step_count) for run in journal.runs()] == [
        ("ok", 7),
        ("interrupted", 2),
    ]


def test_one_bad_file_does_not_stop_a_folder(cli, journal):
    save("traces/deep/good.json", story.tau())
    save("traces/labels.json", {"root_cause": 3})
    save("traces/.git/hidden.json", story.atif())
    Path("traces/README.md").write_text("[![badge](x)](y)")
    Path("traces/cut.json").write_text(json.dumps(story.atif(), indent=1)[:300])
    os.mkfifo("traces/pipe.json")

    done = cli("import", "traces", "--tag", "from=test", "--json", code=2)
    report = json.loads(done.stdout)
    assert report["runs"] == [run.id for run in journal.runs(tags={"from": "test"})] != []
    assert [each["file"] for each in report["refused"]] == ["traces/cut.json"]
    assert "traces/cut.json: The JSON that starts on line 1 is not valid at line" in done.stderr
    skipped = {Path(each["file"]).name: each["reason"] for each in report["skipped"]}
    assert skipped.keys() == {"labels.json", "README.md", "pipe.json"}
    assert "the keys root_cause" in skipped["labels.json"]


def test_progress_is_reported(journal):
    seen = []
    files = [save(f"{task}.json", story.tau(task)) for task in range(2)]
    journal.import_(files, progress=lambda *state: seen.append(state))
    assert seen == [(0, 2, "files"), (1, 2, "files")]


LINES = [json.dumps({"messages": story.openai(f"Order {n}")}) for n in range(3)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "It is empty"),
        ("role,content", "neither JSON nor OTLP protobuf"),
        ('{"a": 1}', "no known format: an object with the keys a"),
        (LINES[0][:-20], "line 1 is not valid at line 1, column"),
        ("\n".join([LINES[0], *["oops"] * 101]), "More than 100 lines are not JSON"),
        (zstandard.compress(LINES[0].encode())[:-9], "zstd stream is cut off at byte"),
        ("\n".join([*LINES, '{"other": 1}']), "Line 4: This is not a list of messages"),
        ("\n".join(LINES).replace('"tool",', '"",'), "Line 1: Message 4: The role ''"),
        (json.dumps([story.tau(), {"task_id": 1}]), "Item 2: Object missing required field `traj`"),
        (json.dumps(story.atif()).replace('"results": [', '"results": [1,'), "`steps[2].obs"),
        (json.dumps(story.tau(), ensure_ascii=False).encode("latin-1"), "not valid UTF-8 text"),
        (gzip.compress(LINES[0].encode(), mtime=0)[:-9], "gzip stream is cut off at byte"),
        ("[" * 200 + "]" * 200, "deeper than the limit of 128"),
        ("[" * 1_000_000, "deeper than the limit of 128"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_bad_input_is_named_and_leaves_nothing(journal, content, expected):
    assert expected in refusal(journal, "bad.jsonl", content)


def test_what_is_too_large_is_refused(journal, monkeypatch):
    with open("huge.json", "wb") as sparse:
        sparse.truncate(documents.MAX_BYTES + 1)
    with pytest.raises(runback.Error, match="larger than the limit of 512 MB"):
        journal.import_("huge.json")
    monkeypatch.setattr(documents, "MAX_BYTES", 1 << 20)
    assert "Decompressed" in refusal(journal, "a.json.gz", gzip.compress(b" " * (8 << 20)))
    assert "Decompressed" in refusal(journal, "a.json.zst", zstandard.compress(b" " * (8 << 20)))
    monkeypatch.setattr(importing, "MAX_STEPS", 6)
    assert "7 steps, and the limit is 6" in refusal(journal, "a.json", LINES[0])
    monkeypatch.setattr(builder, "MAX_MESSAGES", 5)
    assert "limit of 5 messages" in refusal(journal, "a.json", LINES[0])


@pytest.mark.parametrize("chunk", [7, 64, 1 << 20])
def test_values_are_counted_before_parsing_and_text_is_not(journal, monkeypatch, chunk):
    monkeypatch.setattr(documents, "_CHUNK", chunk)
    monkeypatch.setattr(documents, "MAX_VALUES", 100)
    many = [{"role": "user", "content": '\\"'}] * 60
    for content in (json.dumps(many), "\n".join(map(json.dumps, many)), json.dumps(many, indent=1)):
        assert "limit of 100 JSON values" in refusal(journal, "a.json", content)
    assert len(imported(journal, story.openai('\\", [{' * 100)).steps) == 7


def test_too_many_lines_of_any_kind_are_refused_after_the_first(journal):
    content = '{"role": "user"}\n' * 1_000_001
    assert "limit of 1,000,000 lines" in refusal(journal, "a.jsonl", content)


def test_a_file_that_exhausts_the_memory_is_refused(journal, monkeypatch):
    def parse(data):
        raise MemoryError

    monkeypatch.setattr(documents, "parse", parse)
    assert "does not fit in memory" in refusal(journal, "a.json", LINES[0])


@pytest.mark.parametrize("key", [None, "history"])
def test_a_conversation_that_is_too_long_is_refused_unparsed(journal, monkeypatch, key):
    monkeypatch.setattr(documents, "parse", None)
    turns = [{"role": "user", "content": "Hello"}] * 40_000
    content = json.dumps({key: turns} if key else turns)
    assert "limit of 10,000 messages" in refusal(journal, "a.json", content)


def test_a_long_conversation_has_each_prompt_and_the_id_that_copies_would_give(journal):
    roles = ("user", "assistant")
    turns = [{"role": roles[number % 2], "content": f"é{number}"} for number in range(140)]
    run = imported(journal, turns)
    assert [step.input["body"]["messages"] for step in run.steps[::2]] == [
        turns[:count] for count in range(1, 140, 2)
    ]
    [trace] = trajectories.read_documents([turns])
    for step in trace.steps[::2]:
        step.chat.messages = list(step.chat.messages)
    assert id_of(trace) == run.id


def test_half_of_a_surrogate_pair_does_not_spoil_a_message(journal):
    Path("a.json").write_text(json.dumps(story.openai("cut \ud83d, whole 😀")))
    assert journal.show(*journal.import_("a.json").runs).input == "cut \ufffd, whole 😀"


def test_a_write_that_fails_leaves_no_part_of_the_run(journal, monkeypatch):
    database = journal._store.database
    write = database.write
    with monkeypatch.context() as patch:
        patch.setattr(database, "write", lambda given: write([*given, ("NO SUCH SQL", ())]))
        with pytest.raises(runback.Error):
            imported(journal, story.tau())
    assert database.read("SELECT * FROM entries") == journal.runs() == []
    assert len(imported(journal, story.tau()).steps) == 7


def test_a_conversation_is_stored_as_what_is_new(journal):
    turns = [
        {"role": role, "content": os.urandom(250).hex()}
        for _ in range(200)
        for role in ("user", "assistant")
    ]
    imported(journal, turns)
    ((size,),) = journal._store.database.read("SELECT sum(length(content)) FROM entries")
    assert size < len(json.dumps(turns))


def test_a_parents_tokens_are_not_added_to_its_childrens(journal):
    def model(tokens, parent=None):
        return TraceStep(kind="model", name="m", parent=parent, chat=Chat(input_tokens=tokens))

    between = TraceStep(kind="agent", name="chain", parent=0)
    usage = stored(journal, model(30), between, model(10, 1), model(20, 1))["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (30, None)


def test_only_measured_times_are_shown(journal):
    timed = TraceStep(kind="tool", name="a", started=10**15, ended=10**15 + 2_000_000)
    first, second = stored(journal, timed, TraceStep(kind="tool", name="b"))["steps"]
    assert (first["started"][11:19], first["ended"][11:19]) == ("01:46:40", "01:46:42")
    assert (second["started"], second["ended"]) == (None, None)
    assert (second["fidelity"], second["input"]) == ("metadata_only", None)


def test_settings_say_which_tools_only_read(journal, write):
    write("runback.toml", "[tools.find_order]\neffect = false")
    run = imported(journal, story.tau())
    assert (run.step("find_order").effect, run.step("refund").effect) == (False, True)


def test_receipts_hold_no_recorded_text(journal):
    run = imported(journal, story.anthropic())
    entries = b"".join(row[0] for row in journal._store.database.read("SELECT entry FROM entries"))
    assert not any(text.encode() in entries for text in ("Zoë", story.POLICY, "Look it up"))
    assert "Look it up" in str(run._recording.noted("source"))


def test_show_says_what_the_source_lacks(cli, journal):
    run = imported(journal, story.codex_exec(), "a.jsonl")
    shown = cli("show", "last").stdout
    assert "from codex-exec; steps: 1 replayable, 1 partial" in shown
    assert "not known; imported" in shown
    assert "partial: it stands for all the model calls" in cli("show", run.id, 2).stdout


def test_diff_finds_where_imported_runs_part(journal):
    other = story.openai()
    other[3]["content"] = "no such order"
    diff = journal.diff(imported(journal, story.openai()), imported(journal, other))
    assert (diff.first_difference["step"], diff.factors, diff.uncompared) == (2, ("world",), ())


def test_diff_says_what_it_could_not_compare(journal):
    run = imported(journal, story.codex_exec(), "a.jsonl")
    assert journal.diff(run, run).uncompared == (2,)
    assert journal.diff(run, imported(journal, story.tau())).first_difference


def test_an_imported_run_is_never_run_again(cli, journal):
    run = imported(journal, story.openai()[:7])
    assert "imported, so there is no code" in cli("replay", "last", code=3).stderr
    assert journal.replay(run, live=True, command=["touch", "ran"]).verdict == "unverifiable"
    for going_on in (journal.resume, journal.rollback):
        with pytest.raises(runback.Error, match="imported trace, which has no code"):
            going_on(run, command=["touch", "ran"])
    assert not Path("ran").exists()
    assert (journal.describe(run)["next"], journal.describe(run)["command"]) == ([], None)
