"""What the kernel refuses in a rerun, and what keeps working behind that fence."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

import runback
from runback.isolation import landlock
from tests.support import machines
from tests.support.proxied import upstreams
from tests.support.server import completion

pytestmark = pytest.mark.skipif(landlock.version() < landlock.TCP, reason="it needs Landlock 4")

USERS = {"this user": [], "an ordinary user": ["no-privileges"]}
NATIVE = """
    import ctypes, os, subprocess, sys, tempfile
    import runback

    libc = ctypes.CDLL(None, use_errno=True)

    def append(path):
        descriptor = libc.open(path.encode(), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        os.write(descriptor, b"x")

    def shell(line, **options):
        return subprocess.run(line, shell=True, capture_output=True, text=True, **options).stdout

    @runback.step
    def plan():
        return "true"
"""
SHELL_AGENT = """
    @runback.step
    def look(line):
        return shell(line, env={"PATH": os.environ["PATH"]})

    print(look(plan()), end="")
"""


class Project:
    """A folder directly under the temporary one, as many projects are."""

    def __init__(self, root, user):
        self.root, self.user = root, user
        self.environment = {
            **os.environ,
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),
            "RUNBACK_STORE": str(root / "work"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        self.environment.pop("XDG_CACHE_HOME", None)
        for name in ("home", "tmp", "work"):
            (root / name).mkdir()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def read(self, name):
        return (self.root / name).read_text()

    def start(self, *words, limits=(), **variables):
        limits = [*self.user, *limits]
        words = [sys.executable if word == "python" else str(word) for word in words]
        command = [*(machines.command(*limits) if limits else ()), sys.executable, "-m", "runback"]
        return subprocess.Popen(
            [*command, *words],
            cwd=self.root / "work",
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *words, code=0, **options):
        process = self.start(*words, **options)
        out, errors = process.communicate(timeout=120)
        assert process.returncode == code, out + errors
        return json.loads(out) if "--json" in words else out + errors

    def record(self, source, *options, code=0):
        self.write("work/agent.py", NATIVE + source)
        return self.run("record", "--id", "r", *options, "python", "agent.py", code=code)

    def fork(self, line, *more, **options):
        """Has the agent of SHELL_AGENT run this line in a live step."""
        words = "fork", "r", "--at", "plan", "--result", json.dumps(line), "--json", *more
        return self.run(*words, **options)


@pytest.fixture
def project(request):
    with tempfile.TemporaryDirectory() as root:
        yield Project(Path(root).resolve(), USERS[getattr(request, "param", "this user")])


def printed(fork):
    return fork["outcome"]["after"]["stdout"]


@pytest.mark.parametrize("project", USERS, indirect=True)
def test_a_native_write_is_refused_and_that_is_no_drift(project):
    project.record("    append('ledger')\n    plan()")
    replay = project.run("replay", "r", "--json", code=3, limits=["no-namespaces"])
    assert (replay["verdict"], replay["file_guard"]) == ("unverifiable", "kernel")
    assert "Permission denied: 'ledger'" in replay["gaps"][-1]["reason"]
    assert project.read("work/ledger") == "x"


def test_an_agent_that_was_refused_and_really_changed_has_drifted(project):
    project.record("    try: append('ledger')\n    except OSError: pass\n    plan()")
    project.write("work/agent.py", project.read("work/agent.py") + "; sys.exit(4)")
    told = project.run("replay", "r", code=1)
    assert "drift" in told and "File guard: kernel" in told
    assert project.read("work/ledger") == "x"


@pytest.mark.parametrize("project", USERS, indirect=True)
def test_a_child_of_a_fork_has_temporary_folders_caches_and_devices_and_no_real_file(project):
    project.write("work/ledger", "real")
    project.write("home/.cache/models/small", "cached ")
    project.write("home/.cache/models/large", "l" * 2_000_000)
    project.write("home/.cache/uv/old", "")
    project.write("tmp/data-gym-cache/tokenizer", "tokens ")
    project.record(SHELL_AGENT)
    real = project.root
    line = f"""
        echo x >> ledger; rm ledger; mv ledger moved; mkdir new; echo x > {real}/tmp/beside
        echo x > {real}/home/.cache/models/small; echo x >> $XDG_CACHE_HOME/models/large
        file=$(mktemp) && echo temporary > $file && mv $file $XDG_CACHE_HOME/moved
        cat $XDG_CACHE_HOME/moved $TMPDIR/data-gym-cache/tokenizer
        echo more >> $XDG_CACHE_HOME/models/small && cat $XDG_CACHE_HOME/models/small
        wc -c < $XDG_CACHE_HOME/models/large
        echo x > /dev/null && echo devices > /dev/stdout; touch $XDG_CACHE_HOME/uv/new
    """
    fork = project.fork(line, PIP_CACHE_DIR=str(real))
    assert printed(fork) == "temporary\ntokens cached more\n2000000\ndevices\n"
    assert (fork["status"], fork["guard"], fork["file_guard"]) == ("ok", "python", "kernel")
    names = {name for name in os.listdir(real / "work") if not name.startswith("journal.db")}
    assert names == {".gitignore", "agent.py", "ledger"}
    assert project.read("work/ledger") == "real"
    assert project.read("home/.cache/models/small") == "cached "
    assert sorted(os.listdir(real / "home/.cache/uv")) == ["new", "old"]
    assert os.listdir(real / "tmp") == ["data-gym-cache"]


@pytest.mark.slow
def test_a_read_that_was_refused_is_named_in_a_fork_and_is_no_drift_of_the_world(project):
    project.record("    runback.step(name='look')(lambda: shell('exec 2>&1; echo x >> ledger'))()")
    live = project.run("replay", "r", "--live", "--json", code=3)
    fork = project.run("fork", "r", "--at", "look", "--refresh", "look", "--json")
    for report in (live, fork):
        gap = report["gaps"][0]
        assert gap["kind"] == "kernel" and "ledger: Permission denied" in gap["reason"]
    assert project.read("work/ledger") == "x\n"


def test_a_replay_sees_the_temporary_folder_of_its_recording(project):
    project.record("""
    import multiprocessing, sqlite3
    os.environ["TMPDIR"] = os.environ["HOME"]
    runback.step(name="where")(lambda *places: 1)(tempfile.gettempdir(), os.environ["TMPDIR"])
    multiprocessing.Lock()
    with tempfile.NamedTemporaryFile() as file:
        append(file.name)
    spilling = sqlite3.connect("")
    spilling.execute("PRAGMA cache_size = 1")
    spilling.execute("CREATE TABLE large AS SELECT zeroblob(1000000)")
    """)
    assert project.run("replay", "r", "--json")["verdict"] == "match"


def test_a_fork_keeps_its_store_after_the_agent_has_forked_a_process(project):
    project.record("""
    import multiprocessing

    @runback.step
    def work(line):
        process = multiprocessing.get_context("fork").Process(target=append, args=["ledger"])
        process.start(), process.join()
        return process.exitcode

    print(work(plan()), plan())
    """)
    fork = project.fork("changed")
    assert (fork["status"], printed(fork)) == ("ok", "1 true\n")
    assert project.read("work/ledger") == "x"


def test_a_scratch_copy_is_writable_and_what_it_borrows_is_not(project):
    project.environment["RUNBACK_STORE"] = str(project.root / "store")
    project.write("work/.gitignore", "large\n")
    project.write("work/large", "l" * 11_000_000)
    project.write("work/notes", "real ")
    project.record(SHELL_AGENT, "--workspace", ".")
    fork = project.fork("echo fork >> notes; cat notes; echo x >> large; wc -c < large")
    assert printed(fork) == "real fork\n11000000\n"
    assert project.read("work/notes") == "real "


@pytest.mark.parametrize("how", [{"limits": ["no-landlock"]}, {"RUNBACK_GUARD": "python"}])
def test_without_the_kernel_a_live_child_is_withheld(project, how):
    project.record(SHELL_AGENT)
    fork = project.fork("touch made", code=3, **how)
    assert (fork["status"], fork["file_guard"]) == ("stopped", "python")
    assert "the process sh was withheld" in fork["gaps"][0]["reason"]
    assert not (project.root / "work/made").exists()


def test_a_fork_that_may_perform_effects_has_no_fence_and_says_so(project):
    project.record(SHELL_AGENT)
    assert project.fork("echo real > made", "--allow-effects")["file_guard"] == "python"
    assert project.read("work/made") == "real\n"


def test_in_the_callers_process_a_live_child_is_withheld(journal):
    look = runback.step(name="look")(lambda: subprocess.call("echo >> made", shell=True))
    runback.agent(lambda: look())()
    fork = journal.fork("last", at="look", refresh="look")
    live = journal.replay(fork.parent, live=True)
    assert [gap.kind for gap in (*fork.gaps, *live.gaps)] == ["uncontained"] * 2
    assert (fork.file_guard, live.file_guard, live.verdict) == ("python", "python", "unverifiable")
    assert Path("made").read_text() == "\n"


@pytest.mark.slow
def test_warm_forks_and_live_replays_are_fenced_and_their_reports_say_so(project):
    project.record(
        """
    @runback.step
    def look():
        return shell("echo x >> ledger")

    plan(), look(), sys.exit(1)
    """,
        code=1,
    )
    check = "--check", "exit 1", "--json", "--yes"
    reports = [
        project.run("replay", "r", "--live", "--json"),
        project.run("fork", "r", "--at", "look", "--refresh", "look", "--samples", 4, "--json"),
        project.run("cohort", "--at", "look", "--refresh", "look", *check),
        project.run("blame", "r", "--max-samples", 6, *check, code=3),
    ]
    assert [(each["guard"], each["file_guard"]) for each in reports] == [("python", "kernel")] * 4
    assert project.read("work/ledger") == "x\n"
    assert os.listdir(project.root / "tmp") == []


@pytest.mark.slow
def test_a_rollback_stops_before_it_would_repeat_a_native_write(project):
    project.record("""
    append("ledger")
    runback.effect(name="pay", undo=lambda call: append("undone"))(lambda: 1)()
    """)
    said = project.run("rollback", "r", "--to", 0, "--yes", code=2)
    assert "would repeat a write of native code" in said
    assert project.read("work/ledger") == "x"
    assert not (project.root / "work/undone").exists()
    project.run("rollback", "r", "--to", 0, "--yes", RUNBACK_GUARD="python")
    assert project.read("work/undone") == "x"


@pytest.mark.slow
def test_a_rollback_is_fenced_only_while_it_is_a_plan(project):
    project.record("""
    try: append("ledger")
    except OSError: pass
    runback.effect(name="pay", undo=lambda call: append("undone"))(lambda: 1)()
    """)
    plan = project.run("rollback", "r", "--to", 0, "--dry-run", "--json")
    assert (plan["file_guard"], project.read("work/ledger")) == ("kernel", "x")
    done = project.run("rollback", "r", "--to", 0, "--yes", "--json")
    assert (done["file_guard"], project.read("work/undone")) == ("python", "x")


CLIENT = """
    import struct
    for family, kind, address in %r:
        line = libc.socket(family, kind, 0)
        libc.connect(line, address, len(address)), libc.write(line, b"x", 1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("project", USERS, indirect=True)
def test_without_namespaces_a_replay_is_still_kept_off_the_network(project):
    name = f"\0runback-test-{os.urandom(6).hex()}"
    wanted = [
        (landlock.TCP, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (landlock.UDP, socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (landlock.ABSTRACT_SOCKETS, socket.AF_UNIX, socket.SOCK_STREAM, name),
        (landlock.UNIX_SOCKETS, socket.AF_UNIX, socket.SOCK_STREAM, str(project.root / "socket")),
    ]
    servers = [listening(*each) for first, *each in wanted if landlock.version() >= first]
    project.record(CLIENT % [(int(s.family), int(s.type), native_address(s)) for s in servers])
    assert all(map(was_reached, servers))
    replay = project.run("replay", "r", "--json", limits=["no-namespaces"])
    assert replay["guard"] == ("kernel" if landlock.version() >= landlock.UDP else "kernel-tcp")
    assert not any(map(was_reached, servers))
    bare = project.run("replay", "r", "--json", limits=["no-namespaces", "no-landlock"])
    assert (bare["guard"], bare["file_guard"]) == ("python", "python")
    for server in servers:
        server.close()


@pytest.mark.slow
def test_an_older_kernel_cuts_off_only_tcp_and_the_report_says_so(project):
    project.record("    plan()")
    pretend = "from runback.isolation import landlock; landlock.version = lambda: landlock.TCP"
    project.write("older/sitecustomize.py", pretend)
    older = {"limits": ["no-namespaces"], "PYTHONPATH": str(project.root / "older")}
    told = project.run("replay", "r", **older)
    assert "Network guard: kernel for TCP" in told and "File guard: kernel" in told


def listening(family, kind, address):
    server = socket.socket(family, kind)
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    server.setblocking(False)
    return server


def native_address(server):
    family, address = int(server.family).to_bytes(2, sys.byteorder), server.getsockname()
    if server.family == socket.AF_UNIX:
        return family + os.fsencode(address)
    return family + address[1].to_bytes(2) + socket.inet_aton(address[0]) + bytes(8)


def was_reached(server):
    try:
        if server.type == socket.SOCK_STREAM:
            server.accept()[0].close()
        else:
            server.recv(1)
    except BlockingIOError:
        return False
    return True


NODE_AGENT = """
    import fs from "node:fs";
    import os from "node:os";
    const draft = `${os.tmpdir()}/draft`;
    fs.writeFileSync(draft, "temporary");
    const body = JSON.stringify({ model: "m", messages: [{ role: "user", content: draft }] });
    const url = `${process.env.OPENAI_BASE_URL}/chat/completions`;
    console.log(draft, (await fetch(url, { method: "POST", body })).status);
    try {
      fs.appendFileSync("ledger", "x");
    } catch (error) {
      if (process.env.STRICT) throw error;
    }
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_a_node_agent_behind_the_proxy_is_fenced(project, server):
    server.answer = lambda request: completion("Hello.")
    project.environment |= upstreams(server)
    project.write("work/agent.mjs", NODE_AGENT)
    project.run("record", "--id", "r", "--", "node", "agent.mjs")
    replay = project.run("replay", "r", "--yes", "--strict", "--json")
    fork = project.run("fork", "r", "--at", 1, "--resample", "--yes", "--json")
    for report in (replay, fork):
        assert (report["guard"], report["file_guard"]) == ("none", "kernel")
    told = project.run("replay", "r", "--yes", code=3, STRICT="1")
    assert "unverifiable" in told and "went another way after" in told
    assert project.read("work/ledger") == "x"


@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"])
def test_the_private_folder_is_removed_after_a_kill(project, victim):
    project.record(f"""
    if os.environ.get("KILL"):
        os.chmod(tempfile.mkdtemp() + "/..", 0o500)
        libc.kill({victim}, {signal.SIGKILL:d}), libc.pause()
    """)
    process = project.start("replay", "r", KILL="1")
    process.communicate(timeout=120)
    assert process.returncode in (3, -signal.SIGKILL)
    deadline = time.monotonic() + 30
    while os.listdir(project.root / "tmp") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert os.listdir(project.root / "tmp") == []
