import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import runback
from runback.runtime.base.context import unrecorded
from tests.support.world import World


def git(*words, cwd="ws"):
    who = "-c", "user.name=t", "-c", "user.email=t@example.com"
    return subprocess.check_output(["git", *who, *words], cwd=cwd, text=True)


def tree(root="ws", skip=(".git",)):
    """Everything below a folder: kind and mode, and content or target."""
    return {
        str(path.relative_to(root)): (
            path.lstat().st_mode,
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in Path(root).rglob("*")
        if set(skip).isdisjoint(path.relative_to(root).parts)
    }


@pytest.fixture
def ws(write, tmp_path):
    for name in ("a.txt", "b.txt", "src/c.txt"):
        write(f"ws/{name}", name)
    write("ws/run.sh", "true").chmod(0o755)
    write("ws/.gitignore", "*.log\n")
    (tmp_path / "ws/empty").mkdir()
    (tmp_path / "ws/link").symlink_to("a.txt")
    return tmp_path / "ws"


CODER = """
    import subprocess

    for command in (
        "echo edited >> a.txt; chmod -x run.sh; echo built > build.log",
        "rm b.txt link; rmdir empty",
        "mv src lib; mkdir -p new/deep; echo new > new/deep/d.txt",
    ):
        subprocess.run(["sh", "-c", command], cwd="ws", check=True)
"""


@pytest.mark.slow
def test_a_coding_agent_is_rolled_back_to_a_byte_identical_tree(cli, write, journal, ws):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git("init"), git("add", "-A"), git("commit", "-m", "first")
    before = tree()
    write("coder.py", CODER)
    cli("record", "--workspace", "ws", "python", "coder.py")
    assert [each["path"] for each in journal.describe("last", 2)["files"]["changed"]] == [
        *("b.txt", "empty", "link"),
    ]
    assert "modified a.txt" in cli("show", "last", "1").stdout
    write("ws/mine.txt", "later")
    git("add", "-A"), git("commit", "-m", "later")
    after, repository = tree(), tree("ws/.git", ())
    cli("replay", "last")

    refusal = cli("rollback", "last", "--to", "1", "--yes", code=1).stdout
    assert ('effect = "workspace"' in refusal, tree()) == (True, after)
    write("runback.toml", '[tools.sh]\neffect = "workspace"')
    plan = cli("rollback", "last", "--to", "1", "--dry-run").stdout
    assert ("mine.txt: not the run's work" in plan, tree()) == (True, after)
    report = cli("rollback", "last", "--to", "1", "--yes").stdout
    assert tree() == {**before, "build.log": after["build.log"], "mine.txt": after["mine.txt"]}
    assert (tree("ws/.git", ()), git("rev-parse", "HEAD")[:12] in report) == (repository, True)
    assert all(step.undone_by for step in journal.show("last").steps[:3])

    cli("restore", "last", report.partition("runback restore ")[2].split()[1])
    assert tree() == after


MAKER = """
    import os, pathlib, subprocess, sys
    import helper

    here = pathlib.Path(__file__).resolve().parent
    with open(here / "made.txt", "x") as made:
        made.write(helper.TEXT + (here / "a.txt").read_text())
    subprocess.run(["sh", "-c", f"cat {here}/made.txt >> {here}/a.txt"], check=True)
    print(os.getcwd(), (here / "a.txt").read_text())
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["ws agent.py", "ws -m agent", ". ws/agent.py"])
def test_a_replay_runs_todays_code_in_a_copy_of_the_recorded_files(cli, write, journal, ws, start):
    folder, *command = start.split()
    write("ws/agent.py", MAKER), write("ws/helper.py", "TEXT = 'one '")
    printed = cli("record", "--workspace", ws, "python", *command, cwd=folder).stdout
    assert printed.endswith("a.txtone a.txt\n")
    assert (journal.describe("last")["workspace"]["read"], journal.show("last").gaps) == (
        ["a.txt"],
        (),
    )
    write("ws/a.txt", "today")
    today = tree()
    assert cli("replay", "last", "--strict").stdout.endswith("a.txtone a.txt\n")
    assert tree() == today

    write("ws/helper.py", "TEXT = 'other '")
    mismatch = json.loads(cli("replay", "last", "--json", code=1).stdout)["first_mismatch"]
    assert (mismatch["reason"], mismatch["path"], mismatch["step"]) == ("files", "made.txt", 1)
    (
        write("ws/agent.py", MAKER + "    open(here / 'extra', 'w')"),
        write("ws/helper.py", "TEXT = 'one '"),
    )
    assert "the file extra differs at the end" in cli("replay", "last", code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("start", ["project/ws agent.py", "project ws/agent.py"])
def test_a_project_that_has_moved_replays_in_a_copy_of_its_new_folder(cli, write, ws, start):
    folder, script = start.split()
    write("ws/agent.py", MAKER), write("ws/helper.py", "TEXT = 'one '")
    os.renames("ws", "project/ws")
    cli("record", "--workspace", ws.parent / "project/ws", "python", script, cwd=folder)
    os.rename("project", "moved")
    write("moved/ws/a.txt", "today")
    today, folder = tree("moved"), folder.replace("project", "moved")
    printed = cli("replay", "last", "--strict", "--", "python", script, cwd=folder).stdout
    assert printed.endswith("a.txtone a.txt\n")
    assert tree("moved") == today


@pytest.mark.parametrize("inner", ["..", "../ws"])
def test_a_project_that_has_moved_finds_a_workspace_outside_its_folder(cli, write, inner):
    source = f"""
        import os, pathlib, runback
        runback.step(lambda path: None, name="look")(os.path.abspath("{inner}/a.txt"))
        print(pathlib.Path("{inner}/a.txt").read_text())
    """
    write("project/app/agent.py", source), write(f"project/app/{inner}/a.txt", "then")
    cli("record", "--workspace", inner, "python", "agent.py", cwd="project/app")
    os.rename("project", "moved")
    write(f"moved/app/{inner}/a.txt", "today")
    assert cli("replay", "last", "--", "python", "agent.py", cwd="moved/app").stdout == "then\n"


def editor(world=None):
    @runback.effect(undo="workspace", idempotent=True)
    def append(path, text):
        if world:
            world.do(text)
        with open(path, "a") as file:
            file.write(text)

    @runback.step
    def read(path):
        return Path(path).read_text()

    return append, read


def test_a_fork_reads_the_files_as_they_were_and_leaves_todays_alone(journal, ws):
    append, read = editor()

    @runback.agent(workspace=ws)
    def agent(folder):
        append(f"{folder}/a.txt", "!")
        name = runback.step(name="choose")(lambda: "b.txt")()
        Path(folder, "copy.txt").write_text(text := read(f"{folder}/{name}"))
        return text

    agent(str(ws))
    assert journal.describe("last", "read")["files"]["read"] == ["b.txt"]
    (ws / "a.txt").write_text("today")
    today = tree()
    fork = journal.fork("last", at="choose", result="a.txt")
    assert (fork.outcome.after["value"], tree()) == ("a.txt!", today)
    assert journal.show(fork.id, "read").input == {"path": f"{ws}/a.txt"}
    assert journal.replay(fork.id).verdict == "match"


def test_a_write_to_the_original_is_contained(journal, ws):
    runback.agent(workspace=ws)(lambda: (ws / "a.txt").write_text("agent"))()
    (ws / "a.txt").write_text("today")
    replay = journal.replay("last")
    assert (replay.verdict, (ws / "a.txt").read_text()) == ("match", "today")


def test_a_change_from_outside_between_two_steps_is_no_drift(journal, ws):
    _, read = editor()

    @runback.agent(workspace="ws")
    def agent():
        read("ws/a.txt")
        if edits:
            with unrecorded():
                (ws / edits.pop()).write_text("by the user")
        read("ws/a.txt")
        return Path("ws/b.txt").read_text()

    edits = ["b.txt"]
    assert agent() == "by the user"
    assert journal.replay("last").verdict == "match"


def test_a_resumed_agent_meets_its_files_as_it_did_and_loses_nothing(journal, ws, cut_short):
    world = World(cut="3")
    append, _ = editor(world)

    @runback.agent(workspace=ws)
    def agent():
        with open(ws / "notes", "x") as notes:
            notes.write((ws / "a.txt").read_text())
        append(f"{ws}/a.txt", "1")
        append(f"{ws}/notes", (ws / "a.txt").read_text())
        append(f"{ws}/b.txt", "3")

    cut_short(agent)
    (ws / "src/c.txt").write_text("the user's")
    assert journal.resume("run").status == "ok"
    texts = [(ws / name).read_text() for name in ("a.txt", "notes", "b.txt", "src/c.txt")]
    assert texts == ["a.txt1", "a.txta.txt1", "b.txt3", "the user's"]


def test_an_attempt_puts_the_files_back(journal, ws):
    append, read = editor()
    before = tree()

    @runback.agent(workspace="ws")
    def agent():
        with runback.attempt() as attempt:
            append("ws/a.txt", "!")
            Path("ws/own.txt").write_text("x")
            attempt.abandon()
        return attempt.left, read("ws/a.txt"), Path("ws/own.txt").exists()

    assert (agent(), tree()) == (((), "a.txt", False), before)
    assert journal.replay("last").verdict == "match"


@pytest.mark.slow
def test_a_rollback_keeps_a_fix_to_the_agents_own_code(cli, write, ws):
    script = "import subprocess\nsubprocess.run(['rm', {!r}])"
    write("ws/agent.py", script.format("a.txt"))
    cli("record", "--workspace", ".", "python", "agent.py", cwd=ws)
    write("ws/agent.py", script.format("b.txt"))
    write("ws/runback.toml", '[tools.rm]\neffect = "workspace"')
    assert "agent.py: not the run's work" in cli("rollback", "last", "--yes").stdout
    cli("resume", "last")
    assert [(ws / name).exists() for name in ("a.txt", "b.txt", "runback.toml")] == [
        True,
        False,
        True,
    ]


def test_an_oversize_file_is_a_gap_and_is_never_removed(journal, write, ws):
    write("runback.toml", "[workspace]\nmax_file_mb = 0.001")
    append, _ = editor()
    runback.agent(workspace=ws)(lambda: append(f"{ws}/big", "x" * 2000))()
    assert [(gap.kind, gap.path) for gap in journal.show("last").gaps if gap.path] == [
        ("workspace", "big")
    ]
    assert journal.rollback("last").status == "refused"
    report = journal.rollback("last", partial=True)
    assert (report.status, report.effects[0].status) == ("incomplete", "failed")
    assert (report.files.skipped[0]["path"], (ws / "big").exists()) == ("big", True)


def test_a_workspace_that_does_not_exist_starts_no_run(cli, journal):
    assert "does not exist" in cli("record", "--workspace", "no", "python", "-V", code=2).stderr
    with pytest.raises(runback.Error, match="does not exist"):
        runback.agent(workspace="no")(lambda: None)()
    assert journal.runs() == []


KEEPER = """
    import sqlite3, runback
    db, log = sqlite3.connect("shop.db", isolation_level=None), open("log", "a", buffering=1)
    db.execute("create table if not exists rows (n)")

    @runback.effect(undo=lambda call: db.execute("delete from rows where n = ?", call.args).close())
    def add(n):
        db.execute("insert into rows values (?)", [n])
        print("tool", n, file=log)

    for n in range(3):
        add(n)
        log.write(f"own {n}\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize("ignored", ["*.db", ""])
def test_files_that_the_agent_holds_open_stay_the_real_ones(cli, write, ws, ignored):
    def rows():
        with closing(sqlite3.connect(ws / "shop.db")) as db:
            return [n for (n,) in db.execute("select n from rows")]

    write("ws/agent.py", KEEPER), write("ws/.gitignore", ignored)
    cli("record", "--workspace", ".", "python", "agent.py", cwd=ws)
    whole = (ws / "log").read_text()
    cli("rollback", "last", "--to", "3", "--yes")
    assert rows() == [0, 1]
    cli("resume", "last")
    assert rows() == [0, 1, 2]
    assert (ws / "log").read_text() == whole
    cli("replay", "last")


@pytest.mark.slow
def test_the_modules_of_a_fix_are_kept_and_the_users_work_is_left_alone(cli, write, journal, ws):
    write("ws/agent.py", "import subprocess\nsubprocess.run(['rm', 'a.txt'])\nraise SystemExit(1)")
    cli("record", "--workspace", ".", "python", "agent.py", cwd=ws, code=1)
    write("ws/thesis.txt", "mine")
    cli("resume", "last", code=1)
    write("ws/agent.py", "import helper"), write("ws/helper.py", ""), write("ws/undos.py", "")
    write("ws/runback.toml", '[tools.rm]\neffect = "workspace"\n[tools.x]\nundo = "undos:x"')
    files = journal.rollback("last", to=0).files
    assert [(each["path"], each["is_foreign"]) for each in files.changes] == [("a.txt", False)]
    assert files.kept == ("agent.py", "helper.py", "runback.toml", "thesis.txt", "undos.py")
    journal.restore("last", files.saved)
    assert len(journal.rollback("last").files.changes) == 1
