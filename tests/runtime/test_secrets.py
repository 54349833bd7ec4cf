"""Secrets that are encoded, or that only a name gives away. All of them are made up."""

import base64
import gzip
import json
import re
from urllib.parse import quote

import httpx
import pytest

import runback
from tests.support.stores import everything
from tests.support.world import World

KEY, OTHER_KEY = "madeup/Key+0001xyzzy", "another/made+up-key-of-22"
TOKEN = "q7Zk2mVx9Lw4Rt8Yb3Nc"


def b64(text):
    return base64.b64encode(text.encode()).decode()


def stored_input(journal, value):
    send = runback.step(name="send")(lambda value: 1)
    runback.agent(lambda: send(value))()
    return journal.show("last").steps[0].input["value"]


ENCODINGS = {
    **{f"base64 {n}": lambda key, n=n: b64("x" * n + key + " and more") for n in range(3)},
    "basic": lambda key: {"Authorization": "Basic " + b64(f"ann:{key}")},
    "hex": lambda key: key.encode().hex(),
    "lower": lambda key: re.sub("%..", lambda found: found[0].lower(), quote(key, safe="")),
    "twice": lambda key: quote(quote(key, safe="")),
    "slash": lambda key: json.dumps([key]).replace("/", "\\/"),
    "gzip": lambda key: gzip.compress(f"key {key} ".encode() * 3, mtime=0),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=list(ENCODINGS))
def test_an_encoded_key_is_not_stored_and_is_served_as_todays(journal, monkeypatch, encode):
    echo, got = runback.step(name="echo")(lambda value: value), []

    @runback.agent
    def agent():
        got.append(echo(encode(key)))

    monkeypatch.setenv("SHOP_KEY", key := KEY)
    agent()
    step = journal.show("last").steps[0]
    assert encode(KEY) not in (step.input["value"], step.output)
    monkeypatch.setenv("SHOP_KEY", key := OTHER_KEY)
    assert journal.replay("last", agent=agent).verdict == "match"
    plain = gzip.decompress if type(got[1]) is bytes else str
    assert plain(got[1]) == plain(encode(OTHER_KEY))


def test_base64_with_a_line_break_in_the_key_is_not_stored(journal, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    wrapped = base64.encodebytes(f"{'x' * 48}{KEY}".encode()).decode()
    assert wrapped[66:76] not in stored_input(journal, wrapped)


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ({"password": "swordfish"}, "swordfish"),
        ({"newPassword": 'x"7'}, "x\\"),
        ({"secret": "correct horse battery"}, "horse"),
        ({"token": TOKEN}, TOKEN),
        (json.dumps({"password": "swordfish"}), "swordfish"),
        ("host=db user=app password=swordfish", "swordfish"),
        ("Server=db;Pwd=swordfish;", "swordfish"),
        ("postgresql://app:swordfish@db/shop", "swordfish"),
        ("HOME=/\nADMIN_PASSWORD=swordfish\n", "swordfish"),
        ({"pwd": "swordfish"}, "swordfish"),
        (json.dumps({"pwd": "swordfish"}), "swordfish"),
        ("curl -s -u bob:swordfish localhost", "swordfish"),
        (["login", "--password", "swordfish"], "swordfish"),
        ("Basic " + b64("ann:swordfish"), b64("ann:swordfish")),
        ({"attributes": [["password", {"value": "swordfish"}]]}, "swordfish"),
    ],
    ids=repr,
)
def test_a_name_gives_a_secret_away(journal, value, secret):
    assert secret not in json.dumps(stored_input(journal, value))


@pytest.mark.parametrize(
    "value",
    [
        {"next_page_token": TOKEN, "again": {"token": TOKEN}},
        {"nextPageToken": f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{TOKEN}"},
        [{"pwd": "/home/ann"}, {"pwd": "."}, {"pwd": "C:\\work"}, json.dumps({"pwd": "~/shop"})],
        "curl -u bob:$PASSWORD localhost; curl localhost | docker run -u 1000:2000 shop",
        {"token": "USDC", "required": ["password", "email"]},
        {"password": "The user's password", "secret": "${SECRET}"},
        "connect(user=user, password=self.password)\npassword: str\nPWD=/home/ann",
        {"encrypted_content": f"gAAAAABo-sk-{TOKEN * 5}"},
        json.dumps({"signature": f"Eq/AIza{TOKEN * 5}"}),
        f"{TOKEN * 5}-sk-{TOKEN}",
    ],
    ids=repr,
)
def test_what_is_no_secret_is_stored_as_it_is(journal, value):
    assert stored_input(journal, value) == value


def test_a_plain_word_in_a_variable_stays_out_of_a_checkpoints_name(journal, monkeypatch):
    monkeypatch.setenv("ADMIN_PASSWORD", "swordfish")
    agent = runback.agent(lambda: runback.checkpoint("in as swordfish", ["use swordfish"]))
    agent()
    assert b"swordfish" not in everything(journal)
    assert journal.replay("last", agent=agent).verdict == "match"


def test_a_resume_finds_a_password_again_in_what_the_model_was_told(journal):
    world = World(cut="log_in")
    ask = runback.effect(name="ask")(lambda prompt: {"password": prompt.split()[-1][:-1]})

    @runback.agent
    def agent():
        return world.effect("log_in", idempotent=True)(ask("Log in with hunter2.")["password"])

    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="r")()
    assert "hunter2" not in str(journal.show("r").steps[0].output)
    assert agent.with_options(id="r")() == "hunter2"


@pytest.mark.parametrize("where", ["auth", "content"])
def test_an_encoded_placeholder_is_never_sent(journal, server, where):
    mint = runback.effect(name="mint")(lambda: {"password": "swordfish"})

    @runback.agent
    def agent():
        password = mint()["password"]
        options = {"auth": ("ann", password), "content": gzip.compress(password.encode(), mtime=0)}
        httpx.request("GET", server.url, **{where: options[where]})

    agent()
    try:
        reason = journal.fork("last", at=2, refresh=["GET 127.0.0.1"], agent=agent).gaps[0].reason
    except runback.Error as error:
        reason = str(error)
    assert re.search("placeholder|credential that was not stored", reason)
    assert len(server.received) == 1


def test_a_recording_with_less_redacted_still_matches(journal, monkeypatch):
    send = runback.step(name="send")(lambda value: 1)

    @runback.agent
    def agent():
        for encode in ENCODINGS.values():
            send(encode(KEY))
        runback.checkpoint(f"sent {KEY}")
        return KEY

    agent()
    monkeypatch.setenv("SHOP_KEY", KEY)
    replay = journal.replay("last", agent=agent)
    assert (replay.first_mismatch, replay.verdict) == (None, "match")


@pytest.mark.slow
def test_a_served_step_does_not_steer_the_terminal(cli, write):
    write("agent.py", "import runback\nrunback.step(name='s')(lambda: print('a\\x1b[2Jb'))()")
    assert cli("record", "--", "python", "agent.py").stdout == "a\x1b[2Jb\n"
    done = cli("replay", "last", "--strict")
    assert "a\\x1b[2Jb" in done.stdout + done.stderr
