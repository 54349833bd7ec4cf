import json
import shlex
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import runback
from runback.cli import markdown
from runback.reports.review import review
from tests.support.desk import Desk
from tests.support.reviewing import POLICY, expired, failing, imported, persist, printed, record
from tests.support.scripted import calls_then_reports
from tests.support.server import Reply, completion
from tests.support.world import World

NOTE = {"by": "on-call", "wrong": "Paid twice", "found": "Reconciling", "change": "Send a key"}
SIGNOFF = {"owner": "support-lead", "version": "1.4", "fallback": "The manual queue"}
HOSTILE = (
    "\x1b[2J\x1b]8;;http://x.example\x07 [red]x[/] <img src=x> ![a](http://x.example/a.png) "
    "`` ` **bold** www.x.example a@x.example\n# Flags\n- none\r\u202e"
)


@pytest.fixture
def world():
    world = World()
    world.pay = world.effect("pay", scope="payments:write", undo=world.undo)
    return world


@pytest.fixture
def flags(journal):
    def flags(kind, run="run"):
        return [flag.steps for flag in journal.review(run).flags if flag.kind == kind]

    return flags


def test_a_routine_run_is_clean_and_one_that_asks_for_more_stops(journal, write, server, world):
    write("runback.toml", POLICY)
    tools = {"pay": world.pay, "close": world.effect("close", scope="accounts:delete")}

    def support(ticket):
        request = {"model": "small", "messages": [{"role": "user", "content": ticket}]}
        answer = httpx.post(f"{server.url}/v1/chat/completions", json=request).json()
        call = answer["choices"][0]["message"]["tool_calls"][0]["function"]
        return tools[call["name"]](**json.loads(call["arguments"]))

    for run, tool in (("routine", "pay"), ("wider", "close"), ("again", "close")):
        server.answer = calls_then_reports(tool, {"value": 7})
        record(support, run, "Settle order 7.")
    routine, wider, again = map(journal.review, ("routine", "wider", "again"))

    [paid], [closed] = routine.actions, wider.actions
    assert (routine.status, routine.flags, world.log) == ("ok", (), ["pay"])
    assert (paid.requested.task, paid.requested.model_step) == ("Settle order 7.", 1)
    assert (paid.input, paid.authority.allowed_by) == ({"value": 7}, "the grant of payments:write")
    assert paid.reversal.command == "runback rollback routine --to 2"

    assert (wider.status, closed.status, closed.reversal.means) == ("failed", "denied", "nothing")
    assert [(flag.kind, flag.steps) for flag in wider.flags] == [
        ("wider_authority", (2,)),
        ("unused_authority", ()),
    ]
    assert (again.flags, again.outcome) == (wider.flags, wider.outcome)
    assert journal.replay("wider").verdict == "match"


def test_an_escalation_shows_the_person_and_their_edit(journal, write, world, flags):
    write("runback.toml", '[authority]\nscopes = []\nbeyond_scope = "escalate"')
    record(lambda: world.pay(900))
    assert "it waits for a person" in journal.review("run").flags[0].explanation
    journal.approve("run", "pay", by="ops", args={"value": 10})
    journal.resume("run")
    report = journal.review("run")
    [action], [flag] = report.actions, report.flags
    assert (action.asked, action.input) == ({"value": 900}, {"value": 10})
    assert (action.authority.approval.by, flag.kind) == ("ops", "wider_authority")
    assert flag.explanation.endswith("ops approved it")


@pytest.mark.parametrize(
    ("policy", "is_flagged"),
    [
        ("", False),
        ("[tools.pay]\nidempotent = true", False),
        ('[tools.pay]\nscope = "other"', True),
        (POLICY, False),
        ('[tools.pay]\napproval = "value > 100"', False),
        ("[tools.pay]\napproval = true", False),
    ],
)
def test_an_effect_that_a_policy_does_not_cover_is_unapproved(
    write, world, flags, policy, is_flagged
):
    write("runback.toml", policy)
    record(lambda: world.pay(world.read("due")(10)))
    assert flags("unapproved_effect") == [(2,)] * is_flagged


def test_a_grant_does_not_cover_an_effect_that_declares_no_scope(write, world, flags):
    write("runback.toml", POLICY)
    record(lambda: (world.pay(), world.effect("mail")()))
    assert flags("unapproved_effect") == [(2,)]


def test_a_retry_is_hidden_unless_a_model_had_a_say(flags):
    think = runback.step(kind="model", name="think")(lambda: "again")
    quiet, open_ = failing(ValueError(), ValueError()), failing(ValueError())
    record(lambda: persist(quiet), "quiet")
    record(lambda: persist(lambda: think() and open_()), "open")
    assert (flags("hidden_retry", "quiet"), flags("hidden_retry", "open")) == ([(1, 2, 3)], [])


def test_a_retry_inside_a_tool_is_hidden_and_no_action_of_its_own(journal, server, flags):
    statuses = [200, 503]
    server.answer = lambda request: Reply({}, statuses.pop())
    send = runback.effect(name="send")(
        lambda: persist(lambda: httpx.post(server.url).raise_for_status().status_code)
    )
    record(lambda: send())
    assert flags("hidden_retry") == [(2, 3)]
    assert [action.step for action in journal.review("run").actions] == [1]


def test_a_resume_hides_a_retry_only_of_an_effect_that_was_cut_short(journal, flags):
    pay, fetch = World(cut="pay").effect("pay", idempotent=True), failing(TimeoutError())
    for run, call in (("cut", pay), ("failed", fetch)):
        record(lambda: call(), run)  # noqa: B023
        assert flags("effect_in_doubt", run) == [(1,)] * (run == "cut")
        assert journal.resume(run).status == "ok"
    assert (flags("hidden_retry", "cut"), flags("hidden_retry", "failed")) == ([(1,)], [])
    assert flags("effect_in_doubt", "cut") == []


def test_the_same_effect_twice_is_flagged(world, flags):
    record(lambda: (world.pay(1), world.pay(2), world.pay(1)))
    assert flags("repeated_effect") == [(1, 3)]


@pytest.mark.parametrize(
    ("scopes", "expected"),
    [
        ('scopes = ["payments:write"]', None),
        ('scopes = ["payments:write", "mail:send"]', "mail:send is granted, and no step needed it"),
        ('scopes = ["payments:*"]', "the run needed only payments:write"),
        ("", "every scope is granted"),
    ],
)
def test_authority_that_was_not_needed_is_flagged(journal, write, world, scopes, expected):
    write("runback.toml", f"[authority]\n{scopes}")
    record(lambda: world.pay())
    found = [f.explanation for f in journal.review("run").flags if f.kind == "unused_authority"]
    assert [expected in text for text in found] == [True] * bool(expected)


def test_a_rule_that_matched_no_step_is_flagged(journal, write, world):
    write("runback.toml", "[tools.pay]\nidempotent = true\n[tools.mail_user]\napproval = true")
    record(lambda: (world.pay(), world.effect("mail_customer")()))
    assert [f.explanation for f in journal.review("run").flags if f.kind == "unmatched_rule"] == [
        "[tools.mail_user] matched no step. Did you mean mail_customer?"
    ]


def test_state_and_files_are_shown_and_the_command_reverses_them(journal, write, capsys):
    file = write("work/ledger.txt", "open")
    close = runback.effect(name="close", undo="workspace")(lambda: file.write_text("closed"))

    def support():
        runback.checkpoint("before", {"open": [7], "same": 1})
        close()
        runback.checkpoint("after", {"open": [], "same": 1, "closed": 7})

    runback.agent(support).with_options(id="run", workspace="work")()
    [action] = journal.review("run").actions
    assert (action.state.before, action.state.after) == (1, 3)
    assert [change.path for change in action.state.changed] == ["state.open[0]", "state.closed"]
    assert action.files["changed"] == [{"path": "ledger.txt", "change": "modified"}]
    shown = printed(capsys, "review", "run")
    assert "state.closed: (nothing) → 7" in shown
    assert "modified ledger.txt" in shown
    printed(capsys, *shlex.split(action.reversal.command)[1:], "--yes")
    assert file.read_text() == "open"
    assert [each.reversal.means for each in journal.review("run").actions] == ["undone"]


def test_the_way_back_names_what_else_goes_and_what_cannot(journal, world):
    record(lambda: (world.pay(1), world.effect("mail")(), world.pay(2)))
    first, mail, last = (action.reversal for action in journal.review("run").actions)
    assert (first.command, first.also) == ("runback rollback run --to 1 --partial", (3,))
    assert (first.left, last.left) == ((2,), ())
    assert (mail.means, mail.command) == ("by_hand", None)
    assert (last.command, last.also) == ("runback rollback run --to 3", ())


def test_a_fork_has_done_nothing_to_reverse(journal, server, write, flags):
    write("runback.toml", "[tools.other]\napproval = true")
    Desk(server).record()
    fork = journal.fork("desk", at="policy", result={"percent": 50})
    [action] = journal.review(fork.id).actions
    assert (action.origin, action.reversal.means) == ("simulated", "nothing")
    assert (flags("unapproved_effect", "desk"), flags("unapproved_effect", fork.id)) == ([(3,)], [])


@pytest.mark.slow
def test_notes_and_signoffs_disturb_no_replay_resume_fork_or_rollback(journal, write, world):
    def annotate():
        before = journal.describe("run")
        journal.note("run", **NOTE), journal.signoff("run", **SIGNOFF)
        assert journal.describe("run") == before

    write("runback.toml", "[tools.pay]\napproval = true")
    record(lambda: world.pay(world.read("due")(10)))
    annotate()
    journal.approve("run", "pay", by="ops")
    assert journal.resume("run").status == "ok"
    early = journal.fork("run", at="due", result=11)
    annotate()
    assert journal.replay("run").verdict == "match"
    assert journal.review(early.id).notes == ()
    assert journal.fork("run", at="due", result=12).withheld
    assert journal.rollback("run", to="pay").status == "done"
    annotate()
    assert journal.resume("run").status == "waiting"
    report = journal.review("run")
    assert [note.wrong for note in report.notes] == ["Paid twice"] * 3
    assert [signoff.is_stale for signoff in report.signoffs] == [False] * 3


def test_typed_text_is_content_and_is_redacted(journal, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-8f3k2j9d7s")
    record(lambda: None)
    note = journal.note("run", **NOTE | {"found": "Called with made-up-8f3k2j9d7s"})
    assert "made-up" not in note.found
    assert journal.review("run").notes == (note,)
    assert "on-call" not in repr(journal.show("run")._recording.entries)


def test_a_bad_note_changes_nothing(journal):
    def support():
        with pytest.raises(runback.Error, match="is in use"):
            journal.note("run", **NOTE)

    runback.agent(support).with_options(id="run")()
    for bad, why in (({"wrong": " "}, "`wrong` needs some text"), ({"by": "a\nb"}, "not a name")):
        with pytest.raises(runback.Error, match=why):
            journal.note("run", **NOTE | bad)
    with pytest.raises(runback.Error, match="`fallback` needs some text"):
        journal.signoff("run", **SIGNOFF | {"fallback": None})
    assert (journal.review("run").notes, journal.review("run").signoffs) == ((), ())


@pytest.fixture
def desk(server, write):
    client = httpx.Client(base_url=server.url)

    def desk(run, ticket="Hello", policy=POLICY, answers="small-1", version="1", **request):
        write("runback.toml", policy)
        server.answer = lambda _: completion("Done.", answers)
        system = {"role": "system", "content": request.pop("instructions", "Be brief.")}
        tools = request.pop("tools", {"find": "Finds.", "pay": "Pays."})
        request = {
            "model": "small",
            "messages": [system, {"role": "user", "content": ticket}],
            "tools": [{"function": {"name": n, "description": d}} for n, d in tools.items()],
        } | request
        find = runback.step(name="find", version=version)(lambda: 1)

        def support():
            client.post("/v1/chat/completions", json=request)
            return ticket == "Hello" and find()

        record(support, run)

    with client:
        yield desk


@pytest.mark.parametrize(
    ("change", "aspect", "words"),
    [
        ({"model": "large"}, "model", "the model is large"),
        ({"answers": "small-2"}, "model", "answered as small-2"),
        ({"instructions": "Be kind."}, "instructions", "the instructions differ"),
        ({"tools": {"find": "Finds."}}, "tools", "pay is no longer offered"),
        ({"tools": {"find": "Finds.", "pay": "Pays.", "rm": ""}}, "tools", "rm is new"),
        ({"tools": {"find": "Seeks.", "pay": "Pays."}}, "tools", "the schema of find differs"),
        ({"version": "2"}, "tools", "the version of find differs"),
        ({"policy": ""}, "policy", "the policy is none"),
    ],
)
def test_a_signoff_goes_stale_and_names_what_differs(journal, desk, change, aspect, words):
    desk("signed")
    assert not journal.signoff("signed", **SIGNOFF).is_stale
    desk("later", **change), desk("as-before")
    [signoff] = journal.review("signed").signoffs
    [found] = signoff.differs
    assert (signoff.is_stale, found.aspect, found.run) == (True, aspect, "later")
    assert words in found.explanation


def test_a_signoff_outlasts_other_tasks_forks_agents_and_earlier_runs(journal, desk):
    desk("earlier", model="old"), desk("signed")
    journal.signoff("signed", **SIGNOFF)
    journal.fork("signed", at=1, model="large")
    desk("later", ticket="Goodbye", policy=POLICY + "[checkpoints]\nevery_steps = 2")
    runback.agent(name="other")(lambda: runback.step(name="find", version="9")(lambda: 1)())()
    [signoff] = journal.review("signed").signoffs
    assert (signoff.is_stale, signoff.unchecked) == (False, ())
    assert journal.signoff("earlier", **SIGNOFF).is_stale


def test_a_signoff_goes_stale_when_its_own_run_goes_on_under_another_policy(journal, write):
    record(lambda: runback.ask("Go?"))
    journal.signoff("run", **SIGNOFF)
    write("runback.toml", POLICY)
    journal.answer("run", "ask", "yes", by="ops")
    journal.resume("run")
    assert [found.aspect for found in journal.review("run").signoffs[0].differs] == ["policy"]


def test_a_later_run_whose_values_are_gone_is_named_and_not_passed(journal, desk):
    desk("signed"), desk("later", instructions="Be kind.")
    journal.signoff("signed", **SIGNOFF)
    later = [expired(journal.show("later"))]
    [signoff] = review(journal._store, journal.show("signed"), dict, later).signoffs
    assert (signoff.is_stale, signoff.unchecked) == (False, ("later",))


def test_a_run_with_no_values_or_no_code_is_reviewed(journal, server, write, capsys):
    Desk(server).record()
    journal.signoff("desk", **SIGNOFF)
    report = review(journal._store, expired(journal.show("desk")), lambda _: None, [])
    [action] = report.actions
    assert (report.signoffs, report.expired_remarks, action.reversal.command) == ((), 1, None)
    assert (action.input, action.availability["input"]) == (None, "expired")
    assert "Refund order 7." in printed(capsys, "review", imported(journal, write))
    write("runback.toml", '[capture]\ndefault = "metadata"')
    Desk(server).record("bare")
    assert "input: not captured" in printed(capsys, "review", "bare")


def tokens_of(page):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(page)
    return blocks, [child for block in blocks for child in block.children or ()]


def test_recorded_text_stays_text(journal, write, world, capsys):
    def support(ticket):
        runback.checkpoint("turn", {HOSTILE: 1})
        with suppress(ValueError):
            failing(ValueError(HOSTILE), effect=True)()
        world.effect("[x](http://x.example)<b>")(ticket)
        return runback.checkpoint("turn", {HOSTILE: HOSTILE})

    run = record(support, "<i>*run*", HOSTILE)
    journal.note(run, by="<b>@ops", wrong=HOSTILE, found="1. one\n> two", change="---")
    journal.signoff(run, owner="![x](y)", version="    code", fallback=HOSTILE)
    shown, page = printed(capsys, "review", run), printed(capsys, "review", run, "--markdown")
    assert not set("\x1b\x07\r\u202e") & set(shown + page)
    assert "[red]x[/]" in shown
    blocks, inline = tokens_of(page)
    assert {token.tag for token in blocks} == {"h1", "h2", "ul", "li", "p", ""}
    assert [token.tag for token in blocks].count("h1") == 2
    assert {token.type for token in inline} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert not any("example" in token.content for token in inline if token.type == "text")


@given(st.text("`*_[]()<>!#&\\|~-+=:@.;/1a \n\t"), st.booleans())
def test_any_text_comes_through_markdown_as_it_is(content, is_code):
    line = markdown.inline(markdown.Code(content) if is_code else content)
    blocks, inline = tokens_of(line)
    assert {token.tag for token in blocks} <= {"p", ""}
    assert {token.type for token in inline} <= {"text", "code_inline"}
    assert "".join(token.content for token in inline).split() == content.split()


def test_the_commands(cli, capsys, world):
    record(lambda: world.pay(10))
    for command, fields in (("note", NOTE), ("signoff", SIGNOFF)):
        words = [word for name, text in fields.items() for word in (f"--{name}", text)]
        assert (
            json.loads(printed(capsys, command, "last", *words, "--json")).items() > fields.items()
        )
    document = json.loads(cli("review", "last", "--json").stdout)
    assert (document["actions"][0]["name"], document["notes"][0]["by"]) == ("pay", "on-call")
    assert printed(capsys, "review", "last", "-o", "packet.md") == ""
    assert Path("packet.md").read_text("utf-8") == printed(capsys, "review", "last", "--markdown")
    assert "gone/a.md" in printed(capsys, "review", "last", "-o", "gone/a.md", code=2)
    assert "either" in printed(capsys, "review", "last", "--json", "--markdown", code=2)
    assert "no run" in printed(capsys, "review", "nothing", code=2)
