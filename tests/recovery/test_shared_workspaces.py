"""A workspace that holds more than the run's work: others' edits, ignored files, credentials."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import runback
from runback.runtime.base.context import unrecorded
from tests.support.stores import everything
from tests.workspace.folders import put, sh

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


@pytest.fixture
def ws(tmp_path):
    put(tmp_path / "ws", {"a": "a", "b": "b", "out/c": "c"})
    return tmp_path / "ws"


def texts(ws):
    files = (path for path in ws.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(ws)): path.read_text() for path in files}


@runback.effect(undo="workspace")
def shell(script):
    sh("ws", script)


@runback.step
def wait_for_the_model(meanwhile):
    with unrecorded():
        sh("ws", f"sleep 0.02; {meanwhile}")


def test_a_rollback_leaves_alone_what_another_process_did(journal, ws):
    @runback.step
    def jot():
        Path("ws/jotted").write_text("x")

    @runback.agent(workspace=ws)
    def agent():
        shell("printf run >> a; touch made")
        wait_for_the_model("printf theirs > b; printf new > out/new; rm out/c")
        os.makedirs("ws/out", exist_ok=True)
        Path("ws/out/own").write_text("x")
        jot()

    agent()
    report = journal.rollback("last", to=0)
    assert (report.status, report.files.kept) == ("done", ("b", "out/c", "out/new"))
    assert texts(ws) == {"a": "a", "b": "theirs", "out/new": "new"}


@pytest.mark.parametrize("writer", ["an effect", "its own code"])
def test_a_rollback_stops_at_a_file_that_both_changed(journal, ws, writer):
    @runback.agent(workspace=ws)
    def agent():
        shell("printf run >> b")
        wait_for_the_model("printf theirs >> a")
        if writer == "an effect":
            return shell("printf run >> a")
        with open("ws/a", "a") as file:
            return file.write("run")

    agent()
    assert (journal.rollback("last", to=0).status, texts(ws)["b"]) == ("refused", "brun")
    report = journal.rollback("last", to=0, partial=True)
    assert (report.status, [each["path"] for each in report.files.skipped]) == ("incomplete", ["a"])
    assert texts(ws) == {"a": "atheirsrun", "b": "b", "out/c": "c"}


def test_a_folder_that_another_removed_after_the_run_stays_gone(journal, ws):
    runback.agent(workspace=ws)(lambda: shell("rm a"))()
    shutil.rmtree(ws / "out")
    assert (journal.rollback("last", to=0).status, sorted(os.listdir(ws))) == ("done", ["a", "b"])


def test_what_a_background_process_and_an_undo_wrote_is_the_runs_own(journal, write, ws):
    write("runback.toml", '[tools.sh]\neffect = "workspace"')
    before = texts(ws)

    @runback.effect(undo=lambda call: Path("ws/b").write_text("undone"))
    def book():
        Path("ws/b").write_text("booked")

    @runback.agent(workspace=ws)
    def agent():
        book()
        script = "while ! test -e go; do sleep 0.01; done; rm ws/a go"
        process = subprocess.Popen(["sh", "-c", script])
        wait_for_the_model("touch ../go; while test -e ../go; do sleep 0.01; done")
        process.wait()
        wait_for_the_model("printf theirs > new")

    agent()
    assert journal.rollback("last", to=0).status == "done"
    assert texts(ws) == {**before, "new": "theirs"}


@needs_git
@pytest.mark.parametrize(
    "setup",
    [
        "git init -q; git add -f .; touch .gitignore; git add -fN .gitignore",
        "git init -q --object-format=sha256; git add -f .; git update-index --index-version 4",
        "git init -q; git add -f .; git update-index --split-index",
    ],
)
def test_a_tracked_file_is_restored_though_a_rule_matches_it(journal, ws, setup):
    put(ws, {"kept.log": "1", "out/deep/d": "d"})
    sh(ws, setup)
    put(ws, {".gitignore": "*.log\nout/", "out/built": "built here"})
    before = texts(ws)
    script = "git rm -qf kept.log; rm -r out/deep; printf 2 > out/c"
    runback.agent(workspace=ws)(lambda: shell(script))()
    assert (journal.rollback("last", to=0).status, texts(ws)) == ("done", before)
    assert b"built here" not in everything(journal)


@pytest.mark.parametrize(
    ("script", "lost"),
    [
        ("rm .env", [".env"]),
        ("printf x > .env", [".env"]),
        ("printf x > .env.local", [".env.local"]),
        ("rm -r out", ["out/db"]),
        ("rm data/rows", ["data"]),
        ("touch data/new new.db; rm -r __pycache__; cat .env", []),
    ],
)
def test_the_loss_of_an_ignored_file_is_named(journal, ws, script, lost):
    put(ws, {".gitignore": ".env\n*db\ndata\n__pycache__", ".env": "A=1", "out/db": ""})
    put(ws, {"data/rows": "", "__pycache__/a.pyc": ""})
    time.sleep(0.02)
    runback.agent(workspace=ws)(lambda: shell(script))()
    report = journal.rollback("last", to=0, partial=True)
    assert [each["path"] for each in report.files.skipped] == lost
    assert (report.status, texts(ws)["out/c"]) == ("incomplete" if lost else "done", "c")


def test_credentials_are_not_stored_and_are_lent_to_a_replay(journal, write, ws):
    key = "-----BEGIN EC PRIVATE KEY-----\n{}\n-----END EC PRIVATE KEY-----\n"
    names = ".env", "out/.env.local", "prod.env", ".netrc", ".aws/config", "credentials.json"
    put(ws, {name: f"left out {name}" for name in names})
    put(ws, {"deploy": key.format("left out"), "test.pem": key.format("stored key")})
    put(ws, {".env.example": "stored example", "keys.py": f"stored = {key!r}"})
    write("runback.toml", '[workspace]\nignore = ["!test.pem"]')
    measure = runback.step(name="measure")(lambda size: size)

    @runback.agent(workspace="ws")
    def agent():
        return measure(sum(len(Path("ws", name).read_text()) for name in (*names, "deploy")))

    agent()
    stored = everything(journal)
    assert b"left out" not in stored
    assert all(text in stored for text in (b"stored key", b"stored example", b"stored = "))
    assert journal.replay("last").verdict == "match"


NOTE_TAKER = """
import os, pathlib, signal, runback

def maybe_die(place):
    if os.environ.get("DIE") == place:
        os.kill(os.getpid(), signal.SIGKILL)

@runback.effect(undo="workspace")
def add(text):
    with open("ws/a", "a") as file:
        file.write(text)

@runback.step
def look(text):
    return text

@runback.step
def last():
    maybe_die("in the last step")

look(pathlib.Path("ws/a").read_text())
add("1")
maybe_die("on the way")
look(pathlib.Path("ws/a").read_text())
add("2")
last()
add("3")
"""


@pytest.mark.slow
def test_a_resume_that_is_killed_on_its_way_leaves_a_persons_edits_alone(write, ws):
    def command(*words, die=""):
        words = [sys.executable, "-m", "runback", *words]
        return subprocess.run(words, env={**os.environ, "DIE": die}, capture_output=True)

    write("agent.py", NOTE_TAKER)
    command("record", "--workspace", "ws", sys.executable, "agent.py", die="in the last step")
    (ws / "a").write_text("a12 edited")
    assert command("resume", "last", die="on the way").returncode
    assert texts(ws)["a"] == "a12 edited"
    (ws / "a").write_text("a12 edited twice ")
    resumed = command("resume", "last")
    assert (resumed.returncode, texts(ws)["a"]) == (0, "a12 edited twice 3"), resumed.stderr
