"""The engine `ray`, on real clusters. They take seconds to start, so each test shows several
things, and what needs no cluster is in test_shipping.py and test_worker_failures.py."""

import ipaddress
import json
import os
import socket
import sys
import tempfile
import threading
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest

import runback
from runback import Error
from tests.support.cluster import Node, family
from tests.support.postgres import PASSWORD

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the extra test-engines")

KEY = "sk-proj-" + "k3y" * 9
AGENT = """
    import os, sys
    import runback, shop

    @runback.step
    def policy(order):
        return shop.ask("/policy", order)

    @runback.effect(simulate=lambda order, percent: percent)
    def pay(order, percent):
        shop.ask("/pay", order)
        return percent

    print("The key is", os.environ.get("SHOP_API_KEY"), file=sys.stderr)
    order = int(sys.argv[1])
    runback.step(str, name="look")(__file__)
    print(pay(order, policy(order)["percent"]))
"""
SHOP = """
    import json, os, sys, urllib.request

    def ask(path, order):
        is_warm = "runback.launch.warm.server" in sys.modules
        about = {"order": order, "node": os.environ.get("NODE"), "file": __file__, "warm": is_warm}
        return json.load(urllib.request.urlopen(URL + path, json.dumps(about).encode()))
"""
THEN, NOW = [100, 100, 100, 7, 50, 50], [50, 50, 50, 7, 9, 50]
REFRESH = {"at": "policy", "refresh": "policy", "check": lambda run: paid(run) == "50\n"}


def paid(run):
    return run["outcome"]["stdout"]


def counts(cohort):
    return cohort.improved, cohort.regressed, cohort.unchanged, cohort.unverifiable


class Shop:
    def __init__(self, server, journal):
        self.server, self._journal, self.percents = server, journal, THEN
        self.on_request = lambda request: None
        server.answer = self._answer

    def record(self, count):
        for order in range(count):
            self._journal.record([sys.executable, "agent.py", str(order)], id=f"run-{order}")
        self.percents = NOW
        self.server.received.clear()

    def asked(self, path):
        return [request.json for request in self.server.received if request.path == path]

    def _answer(self, request):
        self.on_request(request)
        return {"percent": self.percents[request.json["order"]]}


@pytest.fixture
def shop(server, journal, write, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    write("agent.py", AGENT)
    write("shop.py", f"    URL = {server.url!r}\n{SHOP}")
    write(".env", f"SHOP_API_KEY={KEY}")
    return Shop(server, journal)


@pytest.fixture
def in_postgres(postgres, monkeypatch):
    monkeypatch.setenv("RUNBACK_STORE", postgres)


@pytest.fixture
def ray_folder(monkeypatch):
    """pytest's own is too deep for Ray's sockets."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def kill_when_asked(shop, node):
    """The head's agents wait for that, so the node is sure to get some of the work."""
    is_dead = threading.Event()

    def on_request(request):
        if request.json["node"] != node.name:
            assert is_dead.wait(100)
            return
        with lock:
            node.kill()
        is_dead.set()

    lock, shop.on_request = threading.Lock(), on_request


def everything_in(folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())
        else:
            yield file.read_bytes()


def test_a_killed_worker_changes_no_count_and_repeats_no_effect(
    in_postgres, journal, shop, ray_folder, capfd
):
    shop.record(6)
    local = journal.cohort(**REFRESH)
    assert counts(local) == (3, 1, 2, 0)
    with Node(ray_folder) as head:
        on_ray = {"engine": "ray", "ray_address": head.address}
        with Node(ray_folder, head) as second:
            shop.server.received.clear()
            capfd.readouterr()
            kill_when_asked(shop, second)
            cohort = journal.cohort(**REFRESH, **on_ray, allow_effects=True)
        assert counts(cohort) == counts(local)
        assert [row.result for row in cohort.rows] == [row.result for row in local.rows]
        forks = journal.runs(tags={"experiment": cohort.id})
        assert {run.id for run in forks if run.status == "ok"} == {row.fork for row in cohort.rows}
        assert {run.status for run in forks} == {"ok", "interrupted"}
        asked = shop.asked("/policy")
        assert all(each["file"].startswith(str(ray_folder)) for each in asked)
        assert any(each["warm"] for each in asked)
        assert sorted(each["order"] for each in shop.asked("/pay")) == [0, 1, 2, 4]
        assert "The key is RUNBACK-REDACTED" in capfd.readouterr().err

        received = len(shop.server.received)
        sweep = journal.sweep("run-0", at="pay", faults="error,die_after", **on_ray)
        assert [finding.kind for finding in sweep.findings] == ["resume_fails"]
        assert (sweep.forks, sweep.not_covered, len(shop.server.received)) == (2, (), received)
        assert Path(sweep.findings[0].place.rpartition(":")[0]).samefile("agent.py")

        on_one_machine = runback.Journal("folder")
        on_one_machine.record([sys.executable, "agent.py", "0"])
        with patch("platform.node", lambda: "laptop"), pytest.raises(Error, match="one machine"):
            on_one_machine.cohort(**REFRESH, **on_ray)
    contents = list(everything_in(ray_folder))
    assert not any(secret.encode() in each for secret in (KEY, PASSWORD) for each in contents)
    assert journal.replay(cohort.rows[0].fork).verdict == "match"
    assert journal.check().ok


def addresses_of(pids):
    """Both ends of every TCP and UDP socket that these processes hold."""
    held = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            held.add(os.readlink(link))
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for line in Path("/proc/net", table).read_text().splitlines()[1:]:
            _, own, other, state, *rest = line.split()
            for end in (own, other)[: 1 + (state == "01")] * (f"socket:[{rest[5]}]" in held):
                raw = bytes.fromhex(end.partition(":")[0])
                words = (raw[at : at + 4][::-1] for at in range(0, len(raw), 4))
                address = ipaddress.ip_address(b"".join(words))
                yield getattr(address, "ipv4_mapped", None) or address


def test_blame_starts_a_cluster_of_its_own_on_loopback(in_postgres, cli, shop, write):
    """Its workers get no password: they borrow the command's connections."""
    shop.record(1)
    write("ok.py", "import json, sys\nassert json.load(sys.stdin)['outcome']['stdout'] == '50\\n'")
    seen = []

    def look_around(request):
        if not seen:
            pids = family(os.getpid())[1:]
            seen.extend([pids, set(addresses_of(pids)), list(map(command_of, pids))])

    shop.on_request = look_around
    words = "last", "--check", f"{sys.executable} ok.py", "--engine", "ray", "--jobs", 2, "--json"
    store = "--store", os.environ["RUNBACK_STORE"]
    assert json.loads(cli("blame", *words, *store, env={"RUNBACK_STORE": ""}).stdout)["step"] == 2
    pids, addresses, commands = seen
    assert addresses and all(address.is_loopback for address in addresses)
    assert any(b"raylet" in command for command in commands)
    assert not any(b"dashboard.py" in command for command in commands)
    assert not [pid for pid in pids if b"gcs_server" in command_of(pid)]


def command_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def test_what_cannot_work_is_refused_in_one_line(journal, cli, shop):
    shop.record(1)
    words = "cohort", "--at", "policy", "--result", "{}", "--check", "true"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        refused = cli(*words, "--engine", "ray", env={"RAY_ADDRESS": address}, code=2).stderr
    assert (
        refused == f"Error: The Ray cluster at {address} cannot be reached: Connection refused.\n"
    )
    for options, complaint in [
        ({"ray_address": "http://me:hunter2@127.0.0.1:1"}, "REDACTED@127.0.0.1:1 is not the"),
        ({"ray_address": address, "engine": "local"}, "needs the Ray engine"),
        ({"engine": "dask"}, "no engine 'dask'"),
        ({"agent": print}, "lives in this process"),
        ({"tool": {"pay": lambda: 0}}, "cannot import the new pay"),
    ]:
        with pytest.raises(Error, match=complaint):
            journal.cohort(**REFRESH, **{"engine": "ray", **options})
    assert journal.experiments() == []
