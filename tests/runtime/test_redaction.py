import json
import os

import httpx
import pytest

import runback
from runback.providers.streams import write_events
from tests.support.server import completion
from tests.support.stores import everything
from tests.support.world import World

KEY, OTHER_KEY = "made-up-key-0001", "another-made-up-key-of-2"
NAME = "Quillon Madeup"
SHAPED = "sk-proj-" + "a1B2c3D4" * 4


@pytest.fixture
def hiding(write):
    write("runback.toml", f"[redact]\npatterns = ['{NAME}', 'Vesper \\w+']\n")


@pytest.mark.slow
def test_a_key_is_stored_nowhere_and_the_run_replays_under_another(cli, write, journal, server):
    server.answer = lambda request: {"echo": request.json, "issued": SHAPED}
    write(
        "agent.py",
        f"""
        import os, subprocess, sys, httpx, runback

        @runback.step
        def settings(key):
            print("using", key)
            return {{"key": key, "raw": key.encode()}}

        key = os.environ["SHOP_API_KEY"]
        assert settings(key) == {{"key": key, "raw": key.encode()}}
        with httpx.Client() as client:
            answer = client.post("{server.url}/a/" + key, json={{"k": key}})
        assert answer.json()["echo"] == {{"k": key}}
        assert int(answer.headers["content-length"]) == len(answer.content)
        assert subprocess.check_output(["echo", key]).strip() == key.encode()
        assert sys.argv[1] == key
        print("done with", key)
        """,
    )
    done = cli(
        "record", "--tag", f"k={KEY}", "--", "python", "agent.py", KEY, env={"SHOP_API_KEY": KEY}
    )
    assert f"done with {KEY}" in done.stdout
    for environment in ({"SHOP_API_KEY": OTHER_KEY}, {}):
        report = json.loads(cli("replay", "last", "--strict", "--json", env=environment).stdout)
        assert report["verdict"] == "match"
    cli("fork", "last", "--at", "1", "--refresh", "settings", env={"SHOP_API_KEY": OTHER_KEY})
    assert len(server.received) == 1
    found = everything(journal)
    assert not [secret for secret in (KEY, OTHER_KEY, SHAPED) if secret.encode() in found]
    assert journal.describe("last", 1)["availability"] == dict.fromkeys(
        ("input", "output"), "redacted"
    )


def test_a_name_that_a_model_streams_and_the_agent_prints_is_stored_nowhere(cli, write, journal):
    write("runback.toml", '[redact]\npaths = ["customer.name"]\n')
    events = [{"choices": [{"delta": {"content": text}}]} for text in ("Hi Qui", "llon Ma", "deup")]
    write(
        "agent.py",
        f"""
        import json, runback

        runback.step(name="find")(lambda: {{"customer": {{"name": {NAME!r}}}}})()
        stream, said = runback.step(name="ask")(lambda: {write_events(events)!r})(), ""
        for event in stream.split("data:")[1:]:
            print(text := json.loads(event)["choices"][0]["delta"]["content"], end="")
            said += text
        runback.step(name="send")(lambda text: 1)(said)
        """,
    )
    assert cli("record", "--", "python", "agent.py").stdout == f"Hi {NAME}"
    assert b"llon Ma" not in everything(journal)
    cli("replay", "last", "--strict")


def test_a_key_that_the_agent_loads_itself_is_taken_out_too(cli, write, journal):
    write(
        "agent.py",
        """
        import os, runback
        runback.step(name="first")(lambda: 1)()
        os.environ["LATE_TOKEN"] = "late-" + str(3**20)
        print(runback.step(name="second")(lambda: os.environ["LATE_TOKEN"])())
        """,
    )
    cli("record", "--", "python", "agent.py")
    assert f"late-{3**20}".encode() not in everything(journal)
    cli("replay", "last", "--strict")


@pytest.mark.parametrize(
    ("recorded", "other"),
    [("Vesper One", "Vesper Two"), (KEY, OTHER_KEY), (SHAPED, SHAPED + "x"), ("plain", KEY)],
)
def test_calls_that_differ_only_in_a_secret_do_not_match(
    journal, hiding, monkeypatch, recorded, other
):
    monkeypatch.setenv("A_TOKEN", KEY)
    monkeypatch.setenv("B_TOKEN", OTHER_KEY)
    look_up = runback.step(name="look_up")(lambda who: 1)
    same, changed = (
        runback.agent(lambda: look_up(recorded)),
        runback.agent(lambda: look_up(other)),
    )
    same()
    assert journal.replay("last", agent=same).verdict == "match"
    assert journal.replay("last", agent=changed).verdict == "drift"


def test_a_field_is_hidden_from_its_step_on_and_the_run_still_replays(journal, write, server):
    write("runback.toml", '[redact]\npaths = ["customer.name"]\n')
    server.answer = lambda request: completion(f"Dear {NAME}")
    find = runback.step(name="find")(lambda: {"customer": {"name": NAME}})

    @runback.agent
    def agent():
        messages = [{"role": "user", "content": f"Write to {find()['customer']['name']}."}]
        answer = httpx.post(f"{server.url}/chat/completions", json={"messages": messages})
        return answer.json()["choices"][0]["message"]["content"]

    assert agent() == f"Dear {NAME}"
    assert journal.replay("last").verdict == "match"
    fork = journal.fork("last", at=2, resample=True)
    assert "placeholder" in fork.gaps[0].reason
    assert len(server.received) == 1
    assert journal.fork("last", at=1, refresh=["find"], resample=True).status == "ok"
    assert NAME in server.received[1].json["messages"][0]["content"]
    assert NAME.encode() not in everything(journal)


def test_drift_after_a_placeholder_is_not_put_down_to_the_agent(journal, hiding):
    world = World()
    find = runback.step(name="find")(lambda: NAME)
    agent = runback.agent(lambda: world.read("count")(len(find())))
    agent()
    replay = journal.replay("last", agent=agent)
    assert (replay.verdict, replay.first_mismatch.step, replay.gaps[0].step) == (
        "unverifiable",
        2,
        1,
    )


def test_a_resumed_read_is_asked_again_for_its_secret(journal):
    world, issued = World(cut="pay"), []

    @runback.step
    def log_in():
        issued.append(f"{SHAPED}{len(issued)}")
        return {"token": issued[-1], "session": len(issued)}

    @runback.agent
    def agent():
        session = log_in()
        world.effect("book")(session["token"])
        return world.effect("pay", idempotent=True)([session["token"], session["session"]])

    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="r")()
    assert agent.with_options(id="r")() == [f"{SHAPED}1", 1]
    assert world.log == ["book", "pay", "pay"]
    assert SHAPED.encode() not in everything(journal)


def test_a_resume_stops_at_an_effect_whose_secret_is_lost(journal):
    world = World(cut="use")
    mint = runback.effect(name="mint")(lambda: SHAPED)
    agent = runback.agent(lambda: world.read("use")(mint())).with_options(id="r")
    with pytest.raises(KeyboardInterrupt):
        agent()
    with pytest.raises(runback.Diverged, match="cannot be recovered"):
        agent()
    assert world.log == ["use"]


@pytest.mark.parametrize(("field", "is_undone"), [("id", True), ("who", False)])
def test_an_undo_is_never_handed_a_placeholder(journal, hiding, field, is_undone):
    sent = []

    @runback.effect(undo=lambda call: sent.append(f"cancel {call.result[field]}"))
    def book():
        return {"id": 7, "who": NAME}

    agent = runback.agent(lambda: book()["id"])
    agent()
    report = journal.rollback("last", partial=True, agent=agent)
    assert sent == ["cancel 7"] * is_undone
    assert (report.effects[0].status == "undone") == is_undone


def test_what_people_type_is_redacted_and_a_tag_can_still_be_looked_up(journal, hiding):
    agent = runback.agent(lambda who: runback.ask("Whose?")).with_options(
        id="r", tags={"who": NAME}
    )
    with pytest.raises(runback.Waiting):
        agent(NAME)
    journal.answer("r", 1, f"It is for {NAME}", by="on-call")
    assert agent(NAME) == agent(NAME) == f"It is for {NAME}"
    with pytest.raises(runback.Error, match="with another who"):
        agent("Vesper Two")
    assert [run.id for run in journal.runs(tags={"who": NAME})] == ["r"]
    assert NAME.encode() not in everything(journal)


def test_an_experiment_and_an_import_are_redacted_too(journal, hiding, write, monkeypatch):
    monkeypatch.setenv("A_TOKEN", KEY)
    agent = runback.agent(lambda: World().read("find")())
    agent()

    def check(run):
        raise ValueError(NAME)

    for secret in (KEY, NAME):
        cohort = journal.cohort(at=1, result=secret, check=check, agent=agent)
        assert "ValueError" in cohort.rows[0].reason
    with pytest.raises(runback.Error, match="held a secret"):
        journal.resume_cohort(cohort.id, check=check, agent=agent)
    chat = [{"role": "user", "content": f"I am {NAME}"}, {"role": "assistant", "content": KEY}]
    journal.import_(write("chat.json", json.dumps(chat)), tags={"who": NAME})
    assert not [secret for secret in (KEY, NAME) if secret.encode() in everything(journal)]


@pytest.mark.parametrize(("level", "has_hash"), [("hashes", True), ("metadata", False)])
def test_a_capture_level_keeps_a_tools_content_out(journal, write, server, level, has_hash):
    write("runback.toml", f'[tools.chart]\ncapture = "{level}"\n')
    server.answer = lambda request: {"patient": NAME}
    chart = runback.step(name="chart")(lambda who: httpx.get(server.url, params={"q": who}).json())
    agent = runback.agent(lambda: [World().read("open")(), len(chart(NAME.split()[0]))])
    agent()
    first, *hidden = journal.describe("last")["steps"]
    assert first["output"] == "open"
    for step in hidden:
        assert (step["input"], step["output"]) == (None, None)
        assert step["availability"] == dict.fromkeys(("input", "output"), "not_captured")
        assert (step["output_hash"] is not None) == has_hash
    assert b"Quillon" not in everything(journal)
    replay = journal.replay("last", agent=agent)
    assert (replay.verdict, replay.gaps[-1].step) == ("unverifiable", 2)
    changed = runback.agent(lambda: [World().read("open")(), chart("another")])
    assert journal.replay("last", agent=changed).verdict == (
        "drift" if has_hash else "unverifiable"
    )


def test_a_resume_names_the_answer_that_was_not_captured(journal, write, server):
    write("runback.toml", '[capture]\nmodel = "hashes"\n')
    server.answer = lambda request: completion("Hello")

    @runback.agent
    def agent():
        httpx.post(f"{server.url}/chat/completions", json={"messages": [{"role": "user"}]})
        World().effect("pay")()
        raise KeyError

    with pytest.raises(KeyError):
        agent()
    with pytest.raises(runback.Error, match="step 1, output: it was not captured"):
        journal.resume("last")


def test_a_rollback_says_why_an_effect_that_was_not_captured_stands(journal, write):
    write("runback.toml", '[tools.pay]\ncapture = "hashes"\n')
    pay = runback.effect(name="pay", undo=lambda call: None)(lambda: 1)
    runback.agent(lambda: pay())()
    assert journal.rollback("last").effects[0].reason == "its values were not captured"


def test_the_default_level_covers_arguments_and_outcome(cli, write, journal):
    write("runback.toml", '[capture]\nDefault = "Metadata"\n')
    write("agent.py", "import os\nprint(os.environ['WHO'])")
    cli("record", "--", "python", "agent.py", env={"WHO": NAME})
    cli("replay", "last", code=3, env={"WHO": NAME})
    agent = runback.agent(lambda who: World().read("find")(who))
    agent(NAME)
    assert journal.replay("last", agent=agent).verdict == "unverifiable"
    cli("show", "last")
    assert NAME.encode() not in everything(journal)


def test_a_value_that_one_step_leaves_out_is_still_stored_for_another(journal, write):
    write("runback.toml", '[capture]\nmemory = "hashes"\n')
    recall = runback.step(name="recall", kind="memory")(lambda: "same")
    runback.agent(lambda: [recall(), World().read("same")()])()
    assert [step.output for step in journal.show("last").steps] == [None, "same"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            "[redact]\npatterns = ['a(']",
            "pattern 1 in \\[redact\\] is not a valid regular expression",
        ),
        ("[redact]\npattern = ['a']", "Did you mean patterns"),
        ("[redact]\npaths = ['a..[']", "is not a path"),
        ("[capture]\nmodels = 'full'", "Did you mean model"),
        ("[tools.a]\ncapture = 'none'", "cannot be 'none'"),
        ("[retention]\ncontent = 30", "not a span of time"),
        ("[retention.effects]\nhash = '1y'", "Did you mean hashes"),
    ],
)
def test_a_setting_that_cannot_be_followed_stops_the_run_before_it_starts(write, settings, message):
    write("runback.toml", settings)
    with pytest.raises(runback.Error, match=message):
        runback.agent(lambda: os.abort())()
