import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

import runback
from runback.cli import main
from runback.core.errors import Error
from runback.query import indexing, listing
from runback.query.selection import RunFilter, page_of_runs
from runback.store import open_store, search
from runback.store.sqlite import SQLite
from tests.support.conversations import add_runs, conversation, says, user
from tests.support.server import Reply, completion
from tests.support.stores import everything, sql

FORMAT_1 = Path(__file__).parents[1] / "released" / "format-1"

echo = runback.step(name="echo")(lambda value: value)
give = runback.step(name="give")(lambda: os.environ["GIVEN"])


@runback.agent
def desk(*values):
    for value in values:
        echo(value)


def record(id, *values, **options):
    desk.with_options(id=id, **options)(*values)


def found(journal, text=None, **conditions):
    return sorted(run.id for run in journal.runs(search=text, **conditions))


def hit(journal, text):
    [listed] = journal.listing(search=text)
    return listed.hit.step, listed.hit.part, listed.hit.snippet


def test_a_persons_turn_is_found_by_its_words_and_not_by_the_steps_name(journal):
    [run] = add_runs(journal, (1, 1, conversation(says("Why?"), user("Mice."), says("I see."))))
    assert found(journal, "mice") == [run]
    assert found(journal, "user") == []


def test_words_may_be_anywhere_in_a_run_and_a_phrase_lies_in_one_value(any_store, journal):
    record("together", "A Gift card for mia_li_3668", "退款 it's\0 Жалоба")
    record("apart", "card for li_mia_3668", "a gift", json.dumps({"note": "one\nCafé"}))
    assert found(journal, "CARD gift") == ["apart", "together"]
    for text in ('"gift card"', "mia_li_3668", "退款 жалоба", "it's", "'card':* & !gift_card"):
        assert found(journal, text) == ["together"]
    assert found(journal, '"one café"') == ["apart"]
    # These words end one step's result and begin the next step's arguments.
    assert found(journal, '"gift echo"') == []
    for text in ("gif", "cafe", "ncafé", "gift missing", "gift OR missing", "NEAR(gift card)"):
        assert found(journal, text) == []


def test_a_value_beyond_the_limits_of_a_tsvector_is_searched_to_its_end(any_store, journal):
    words = [f"w{number:030}" for number in range(36_000)]
    record("long", " ".join(words), "z" * 3000 + "-" + "é" * 3000)
    record("short", words[0])
    assert found(journal, f"{words[0]} {words[-1]}") == ["long"]
    assert found(journal, words[-1], calling="echo") == ["long"]
    assert found(journal, "é" * 3000) == ["long"]
    for start in (2499, 17_499, 35_998):
        assert found(journal, f'"{words[start]} {words[start + 1]}"') == ["long"]
    assert found(journal, f'"{words[0]} {words[-1]}"') == []


def test_a_conversation_is_indexed_once_and_without_what_every_run_shares(journal, server):
    def streamed(request):
        pieces = [{"choices": [{"delta": {"content": text}}]} for text in ("Your par", "cel left.")]
        events = "".join(f"data: {json.dumps(piece)}\n\n" for piece in pieces)
        return Reply(events.encode(), headers={"content-type": "text/event-stream"})

    answers = [
        lambda request: completion("Which order?", "small-2024"),
        streamed,
        lambda request: Reply({"error": {"message": "Quota exceeded"}}, 429),
    ]
    server.answer = lambda request: answers.pop(0)(request)

    @runback.agent
    def chat():
        messages = [{"role": "system", "content": "Obey the handbook."}]
        tools = [{"type": "function", "function": {"name": "f", "description": "Tracks crates."}}]
        with httpx.Client(headers={"x-team": "harbour"}) as client:
            for said in ("Where is my zither?", "The second.", "Thanks."):
                messages.append({"role": "user", "content": said})
                body = {"model": "small", "messages": messages, "tools": tools}
                client.post(f"{server.url}/v1/chat/completions", json=body)

    chat.with_options(id="r")()
    assert hit(journal, "zither") == (1, "message", "Where is my zither?")
    assert hit(journal, "parcel") == (2, "message", "Your parcel left.")
    assert hit(journal, "quota")[:2] == (3, "error")
    assert [found(journal, word) for word in ("handbook", "crates", "harbour")] == [[], [], []]
    assert "".join(search.texts_of(open_store(), "r")).count("zither") == 1
    models = ("small", "small-2024", "small-2")
    assert [found(journal, model=name) for name in models] == [["r"], ["r"], []]
    [listed] = journal.listing()
    assert (listed.request, listed.outcome) == ("Where is my zither?", "Your parcel left.")


def test_a_decorated_model_and_an_error_are_searched(journal):
    @runback.step(kind="model")
    def ask(messages, tools):
        yield from ("Your par", "cel")

    @runback.step
    def fail():
        raise LookupError("no such\nzither")

    @runback.agent
    def chat():
        messages = [{"role": "system", "content": "handbook"}, {"role": "user", "content": "Hello"}]
        list(ask(messages, ["crates"]))
        fail()

    with pytest.raises(LookupError):
        chat.with_options(id="r")()
    assert found(journal, "hello parcel LookupError", failed=True) == ["r"]
    assert found(journal, "handbook") == found(journal, "crates") == []
    assert hit(journal, '"such zither"')[:2] == (2, "error")
    assert "LookupError" in journal.listing()[0].outcome


def test_a_run_is_found_while_it_runs_and_after_it_is_resumed(any_store, journal, monkeypatch):
    seen = []

    @runback.agent
    def slow():
        for word in ("first", "second"):
            echo(word)
            seen.append(found(journal, word))
        if "GIVEN" not in os.environ:
            raise KeyboardInterrupt
        give()

    with suppress(KeyboardInterrupt):
        slow.with_options(id="r")()
    assert seen == [["r"], ["r"]]
    assert found(journal, calling="give") == []
    monkeypatch.setenv("GIVEN", "third")
    slow.with_options(id="r")()
    assert found(journal, "first third", calling="give") == ["r"]
    assert indexing.backlog(open_store()) == 0


def test_searches_at_the_same_time_index_each_run_once(any_store, journal):
    for number in range(5):
        record(f"r{number}", "zither")
    with ThreadPoolExecutor(4) as pool:
        assert [len(runs) for runs in pool.map(found, [journal] * 4, ["zither"] * 4)] == [5] * 4
    assert open_store().database.read("SELECT count(*) FROM texts") == [(5,)]


def test_recording_indexes_nothing(journal):
    record("r", "zither")
    assert sql(journal, "SELECT count(*) FROM texts") == [(0,)]
    assert found(journal, "zither") == ["r"]
    assert sql(journal, "SELECT is_stale FROM runs") == [(0,)]


def test_forks_copies_and_bundles_are_found(journal):
    record("r", "shared", "old")
    fork = journal.fork("r", at=2, result="changed", agent=desk).id
    assert found(journal, "shared") == sorted(["r", fork])
    journal.export([], "runs.runback", search="changed")
    runback.Journal("bundled").import_("runs.runback")
    journal.copy(fork, "copied")
    for each in (journal, runback.Journal("bundled"), runback.Journal("copied")):
        assert found(each, "shared changed") == [fork]


@pytest.mark.parametrize("how", ["prune", "erase"])
def test_what_was_removed_is_not_found_and_its_tools_still_are(any_store, journal, how):
    record("gone", "Quillon Madeup")
    record("kept", "Somebody Else")
    journal.pin("kept")
    assert found(journal, "quillon") == ["gone"]
    late = indexing._indexed(open_store(), open_store().run("gone"))
    if how == "prune":
        journal.prune(content="0s")
    else:
        journal.erase("gone")
    # Another process had read the run before it was pruned.
    search.store_runs(open_store(), [late])
    assert search.texts_of(open_store(), "gone") == []
    if os.path.isdir(any_store):
        assert b"uillon" not in everything(journal)
    assert found(journal, "quillon") == []
    assert found(journal, "somebody") == ["kept"]
    assert found(journal, calling="echo") == ["gone", "kept"]
    assert [each.request is None for each in journal.listing()] == [False, True]


def test_a_secret_is_not_in_the_index(journal, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "k3yq7zw9x2v8m4t6")
    record("r", "the key k3yq7zw9x2v8m4t6 works")
    assert found(journal, "key works") == ["r"]
    assert found(journal, "k3yq7zw9x2v8m4t6") == []
    assert b"q7zw9x2v8m4t6" not in everything(journal)


def test_the_index_can_be_rebuilt(any_store, journal):
    record("r", "zither")
    assert found(journal, "zither") == ["r"]
    open_store().database.write([("DELETE FROM texts", ())])
    assert found(journal, "zither") == []
    assert journal.check(reindex=True).ok
    assert found(journal, "zither") == ["r"]


@pytest.mark.parametrize("is_old", [True, False], ids=["format 1", "stale"])
def test_a_read_only_store_is_searched_and_left_as_it_is(journal, monkeypatch, is_old):
    def refuse(*_):
        raise Error("The store is read-only.")

    shutil.copytree(FORMAT_1 / "store", journal.url)
    shutil.copytree(FORMAT_1 / "store", "writable")
    expected = runback.Journal("writable").listing(search="refund", calling="refund")
    if not is_old:
        journal.runs()
        open_store().database.close()
    before = Path(journal.url, "journal.db").read_bytes()
    monkeypatch.setattr(SQLite, "_is_writable", lambda self: False)
    monkeypatch.setattr(SQLite, "write", refuse)
    assert journal.listing(search="refund", calling="refund") == expected != []
    assert journal.describe("support")["steps"]
    assert Path(journal.url, "journal.db").read_bytes() == before


def test_tags_compare_as_numbers_except_in_an_erasure(any_store, journal):
    values = ("0", "0.0", "0.000", "00", "0.5", "1e-05", "9007199254740993")
    for value in values:
        record(f"n{value}", tags={"n": value})
    for value in ("0", "0.0", 0.0):
        assert found(journal, tags={"n": value}) == ["n0", "n0.0", "n0.000"]
    assert found(journal, tags={"n": "0.50"}, status="ok") == ["n0.5"]
    assert found(journal, tags={"n": "0.00001"}) == ["n1e-05"]
    assert found(journal, tags={"n": "9007199254740992"}) == []
    assert [each.run for each in journal.erase(tags={"n": "0"}, dry_run=True).pruned] == ["n0"]


@pytest.mark.parametrize(
    "conditions",
    [{"search": "even"}, {"tags": {"n": "0.0"}}, {"thread": "t0", "calling": "echo"}],
    ids=str,
)
def test_pages_are_full_and_hold_each_run_once(journal, conditions):
    for number in range(10):
        tags = {"n": number % 2, "thread": f"t{number % 2}"}
        record(f"r{number}", "odd" if number % 2 else "even", tags=tags)
    pages = [page_of_runs(open_store(), RunFilter(**conditions, limit=2))]
    while pages[-1].older:
        pages.append(page_of_runs(open_store(), RunFilter(**conditions, limit=2), pages[-1].older))
    assert [[run.id for run in page.runs] for page in pages] == [["r8", "r6"], ["r4", "r2"], ["r0"]]
    assert [each.hit.step for each in listing.describe(open_store(), pages[0].runs, "even")] == [
        1,
        1,
    ]


def test_the_command_shows_what_a_run_was_about_and_where_it_matched(capfd):
    def printed(*words):
        with pytest.raises(SystemExit):
            main(["runs", *words])
        return capfd.readouterr().out

    @runback.agent
    def answer(question):
        echo("[red]A zither\x1b[2J")
        return "It has left."

    answer("Where is my order?")
    assert printed("--search", "zither").splitlines()[2:] == [
        "  Where is my order? → It has left.",
        "  step 1, arguments: echo {value: [red]A zither\\x1b[2J}",
    ]
    [row] = json.loads(printed("--search", "order", "--json"))
    assert (row["request"], row["outcome"]) == ("Where is my order?", "It has left.")
    assert (row["hit"]["step"], row["hit"]["part"]) == (None, "arguments")
