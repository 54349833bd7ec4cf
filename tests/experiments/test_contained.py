"""What a fork does with unlabelled tools, and with results of a world that it has left."""

import json
import socket
import subprocess
import sys
import tomllib
import types
import urllib.request
import uuid
from pathlib import Path

import httpx
import pytest

import runback
from runback.capture.framework_api.calls import FrameworkCall
from runback.capture.frameworks.mcp.calls import ServerTool
from runback.cli.fork import _fields
from runback.query import formatting
from runback.reports import actions
from tests.support.clients import send_on_a_bare_socket
from tests.support.server import completion
from tests.support.terminal import on_a_terminal
from tests.viewer.reading import Visitor


@pytest.fixture(autouse=True)
def _no_native_clients(monkeypatch):
    """Other tests load libraries into this process that would keep a tool from being contained."""
    from runback.capture.guard import unlabelled

    monkeypatch.setattr(unlabelled, "_UNSEEN", ["some_native_client"])
    monkeypatch.setattr(unlabelled, "_has_grpc_channel", False)


def tool(function, memory=None):
    """Makes an unlabelled tool of a function, as an adapter does."""

    def call(**arguments):
        made = FrameworkCall(
            function.__name__, arguments, lambda: function(**arguments), function=function
        )
        made.memory = memory() if memory else None
        return made.run()

    return call


rate = runback.step(name="rate")(lambda: 2)


def record(body):
    """Records an agent that passes the result of step 1 to an unlabelled tool."""
    work = tool(body)
    runback.agent(lambda: work(times=rate())).with_options(id="run")()


def test_a_new_call_runs_contained_and_performs_nothing(journal):
    def ledger(times):
        with Path("ledger").open("a") as file:
            file.write(f"{times}\n")
        return Path("ledger").read_text()

    record(ledger)
    fork = journal.fork("run", at=1, result=5)
    assert (fork.status, fork.outcome.after["value"], fork.withheld) == ("ok", "2\n5\n", ())
    assert [(each["name"], each["files"]) for each in fork.ran_contained] == [("ledger", "today")]
    assert Path("ledger").read_text() == "2\n"
    assert [formatting.effects(side) for side in (fork.effects.before, fork.effects.after)] == [
        "ledger(times=2) [performed]",
        "ledger(times=5) [contained]",
    ]
    assert journal.replay(fork.id).verdict == "match"
    standing = [actions.standing(journal.show(run)._recording) for run in ("run", fork.id)]
    assert [len(effects) for effects in standing] == [1, 0]
    assert journal.fork(fork.id, at=2, result="other").ran_contained == ()


@pytest.mark.parametrize(
    ("reach", "cause"),
    [
        (lambda url: httpx.get(url).status_code, "makes the request GET 127.0.0.1"),
        (lambda url: urllib.request.urlopen(url).close(), "makes the request GET 127.0.0.1"),
        (send_on_a_bare_socket, "makes a connection to 127.0.0.1"),
        (lambda url: subprocess.call(["true"]), "starts the process true, and a fork runs"),
    ],
)
def test_its_first_connection_or_process_withholds_it(journal, server, reach, cause):
    def weather(times):
        try:
            reach(server.url)
        except Exception:
            return "swallowed"
        return times

    record(weather)
    server.received.clear()
    fork = journal.fork("run", at=1, result=5)
    [withheld] = fork.withheld
    assert (fork.status, withheld["name"], withheld["step"]) == ("stopped", "weather", 2)
    assert (withheld["status"], fork.ran_contained, server.received) == ("withheld", (), [])
    assert withheld["cause"].startswith(cause)
    assert tomllib.loads(withheld["setting"]) == {"tools": {"weather": {"effect": False}}}


def test_the_printed_line_lets_the_fork_finish(journal, server, write):
    def weather(times):
        return httpx.post(server.url, json=times).json()

    record(weather)
    write("runback.toml", journal.fork("run", at=1, result=5).withheld[0]["setting"])
    assert journal.fork("run", at=1, result=5).status == "ok"
    assert [request.json for request in server.received] == [2, 5]


@pytest.mark.parametrize(
    ("family", "address"), [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "socket")]
)
def test_a_connection_that_is_open_already_is_not_used(journal, family, address):
    with socket.create_server(address, family=family) as service, socket.socket(family) as opened:
        opened.connect(service.getsockname())

        def notify(times):
            opened.sendall(b"%d" % times)

        record(notify)
        assert journal.fork("run", at=1, result=5).withheld[0]["name"] == "notify"
        with service.accept()[0] as connection:
            assert connection.recv(10) == b"2"


def test_a_frameworks_tool_that_only_passes_the_call_to_an_mcp_server_is_withheld(journal):
    sent = []

    def send(times):
        params = {"name": "send", "arguments": {"times": times}}
        return ServerTool(params, lambda: sent.append(times), None).run()

    record(send)
    [withheld] = journal.fork("run", at=1, result=5).withheld
    assert (withheld["cause"], sent) == ("is carried out by another process", [2])


def test_a_library_whose_connections_cannot_be_seen_withholds_it(journal, monkeypatch, write):
    ran = []

    def query(times):
        if times == 5:
            import some_native_client  # noqa: F401
        ran.append(times)

    record(query)
    monkeypatch.syspath_prepend(write("some_native_client.py", "").parent)
    imported = journal.fork("run", at=1, result=5)
    monkeypatch.setitem(sys.modules, "some_native_client", types.ModuleType("some_native_client"))
    loaded = journal.fork("run", at=1, result=6)
    assert ran == [2]
    for fork in (imported, loaded):
        assert fork.withheld[0]["cause"].startswith("could use some_native_client")


@pytest.mark.parametrize(
    ("rule", "runs"),
    [
        ("effect = true", False),
        ("idempotent = true", False),
        ('undo = "builtins:print"', False),
        ('approval = "times > 4"', False),
        ('approval = "times > 9"', True),
        ('scope = "sums"', True),
    ],
)
def test_which_rules_label_a_tool(journal, write, rule, runs):
    def double(times):
        return 2 * times

    record(double)
    write("runback.toml", f"[tools.double]\n{rule}")
    fork = journal.fork("run", at=1, result=5)
    assert (bool(fork.ran_contained), bool(fork.withheld)) == (runs, not runs)
    assert [each["setting"] for each in fork.withheld] == ([] if runs else [None])


def test_a_marked_effect_inside_it_is_withheld_and_a_marked_read_is_live(journal, server):
    look = runback.step(name="look")(lambda n: httpx.post(server.url, json=n).status_code)
    paid = []
    pay = runback.effect(name="pay")(lambda n: paid.append(n))

    def order(times):
        return look(times), pay(times)

    record(order)
    fork = journal.fork("run", at=1, result=5)
    assert ([each["name"] for each in fork.withheld], paid) == (["pay"], [2])
    assert [request.json for request in server.received] == [2, 5]


def test_a_tool_that_asks_a_model_can_be_called_anew_and_forked_inside(journal, server):
    server.answer = lambda request: completion(f"{request.json['model']} {request.json['n']}")

    def expert(times):
        body = {"model": "small", "n": times, "messages": [{"role": "user", "content": "?"}]}
        answer = httpx.post(f"{server.url}/v1/chat/completions", json=body).json()
        return answer["choices"][0]["message"]["content"] + "!"

    record(expert)
    for change, value in [
        ({"at": 1, "result": 5}, "small 5!"),
        ({"at": 3, "result": "given"}, "given!"),
        ({"at": 1, "model": "large"}, "large 2!"),
    ]:
        fork = journal.fork("run", **change)
        assert (fork.outcome.after["value"], len(fork.ran_contained)) == (value, 1)
        assert journal.replay(fork.id).verdict == "match"


def test_refresh_and_code_run_it_again(journal, server):
    Path("policy").write_text("30 days")

    def policy(times):
        return Path("policy").read_text()

    record(policy)
    Path("policy").write_text("14 days")
    assert journal.fork("run", at=1, refresh="policy").outcome.after["value"] == "14 days"

    def fetch(times):
        return httpx.get(server.url).json()

    before = tool(fetch)
    runback.agent(lambda: before(times=1)).with_options(id="fetched")()

    def fetch(times):
        return list(httpx.get(server.url).json())

    edited = runback.agent(lambda: tool(fetch)(times=1))
    fork = journal.fork("fetched", at=1, code=True, agent=edited)
    assert (fork.outcome.after["value"], len(server.received)) == (["ok"], 1)


def test_blame_asks_again_only_the_tools_that_were_seen_to_read(journal, server):
    Path("policy").write_text("wrong")

    def policy():
        return Path("policy").read_text()

    def notify():
        send_on_a_bare_socket(server.url)

    def log():
        Path("log").write_text("done")

    steps = [tool(each) for each in (notify, policy, log)]
    runback.agent(lambda: [step() for step in steps][1])()
    Path("policy").write_text("right")
    found = journal.blame("last", check=lambda run: run["outcome"].get("value") == "right")
    assert (found.name, found.withheld, len(server.received)) == ("policy", 0, 1)


def test_a_call_with_other_memory_is_not_served(journal):
    cart = []

    def total():
        return sum(cart)

    @runback.agent
    def shop():
        cart[:] = [rate()]
        return tool(total, memory=lambda: str(cart))()

    shop()
    assert journal.fork("last", at=1, result=5).outcome.after["value"] == 5
    assert journal.fork("last", at=1, result=2).held["served"] == [2]


def test_what_is_served_after_a_skipped_effect_is_listed(journal):
    fix = runback.effect(name="fix")(lambda: None)
    test = runback.effect(name="test")(lambda: rate() and "passed")

    @runback.agent
    def agent():
        if rate() == 2:
            fix()
        return test()

    agent()
    skipped, same = (journal.fork("last", at=1, result=result) for result in (5, 2))
    assert (skipped.held["served"], skipped.from_original_world) == ([2, 3], (2,))
    assert (same.held["served"], same.from_original_world) == ([2, 3, 4], ())


WEATHER = """
    import sys, urllib.request
    import runback

    def weather(city):
        return urllib.request.urlopen(sys.argv[1] + "/" + city).status

    print("status", weather(runback.step(name="city")(lambda: "Oslo")()))
"""


@pytest.mark.slow
def test_a_terminal_offers_to_go_on(cli, server, write):
    write("agent.py", WEATHER)
    write("runback.toml", '[tools.weather]\nfunction = "agent:weather"')
    cli("record", "--", "python", "agent.py", server.url)
    fork = ["fork", "last", "--at", "city", "--result", '"Rome"']
    _, declined = on_a_terminal(fork, "n\n")
    assert "put this line under [tools.weather] in runback.toml" in declined
    assert [request.path for request in server.received] == ["/Oslo"]
    code, agreed = on_a_terminal(fork, "y\n")
    assert (code, server.received[-1].path) == (0, "/Rome")
    assert "status 200" in agreed


@pytest.mark.slow
def test_a_run_without_steps_says_why_and_how_to_get_some(cli, server, write, journal):
    source = """
        import socket, sys

        def fetch():
            with socket.create_connection(("127.0.0.1", sys.argv[1].rpartition(":")[2])) as link:
                link.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
                return int(link.makefile("rb").read().split()[1])

        print(fetch())
    """
    write("agent.py", source)
    recorded = cli("record", "--", "python", "agent.py", server.url).stderr
    for said in (recorded, cli("show", "last").stdout, cli("replay", "last", code=3).stderr):
        assert said.startswith("Nothing was recorded")
        assert "a connection to 127.0.0.1" in said
        assert '[tools.fetch]\nfunction = "agent:fetch"\n' in said
    write("runback.toml", '[tools.fetch]\nfunction = "agent:fetch"\n')
    again = cli("record", "--json", "--", "python", "agent.py", server.url)
    assert "Nothing was recorded" not in again.stderr
    assert [step.name for step in journal.show(json.loads(again.stdout)["id"]).steps] == ["fetch"]


def test_a_cohort_runs_them_and_gives_the_line_for_those_that_connect(journal, server):
    def price(times):
        if times == 7:
            httpx.get(server.url)
        return times

    record(price)
    asked = {"at": "rate", "check": lambda run: run["outcome"].get("value") == 5}
    cohort = journal.cohort(result=5, **asked)
    assert (cohort.improved, cohort.ran_contained, cohort.withheld) == (1, 1, 0)
    [row] = journal.cohort(result=7, **asked).rows
    assert (row.is_withheld, row.setting) == (True, "tools.price.effect = false")


def effects_line(fork):
    return " ".join(str(dict(_fields(fork))["effects"]).split())


def test_the_same_call_that_no_longer_writes_is_a_changed_effect(journal):
    def send(times):
        if Path("sent").exists():
            return "cancelled"
        Path("sent").write_text("once")
        return "sent"

    record(send)
    fork = journal.fork("run", at=2, refresh="send")
    assert fork.effects.changed
    assert effects_line(fork) == (
        "same calls, with other results or writes: send(times=2) [contained] "
        'before send returned "sent", and wrote to a file or a database '
        'after send returned "cancelled", and wrote nothing'
    )
    assert "wrote nothing" in Visitor(journal).get(f"/compare?a=run&b={fork.id}").text


def test_a_fresh_id_in_a_result_is_shown_but_changes_no_effect(journal):
    def send(times):
        Path("sent").write_text("once")
        return {"note": "long " * 50, "id": uuid.uuid4().hex}

    record(send)
    fork = journal.fork("run", at=2, refresh="send")
    assert not fork.effects.changed
    [difference] = fork.effect_differences
    assert difference["after"]["result"]["id"] in effects_line(fork)
    assert "other results" in Visitor(journal).get(f"/compare?a=run&b={fork.id}").text

    overridden = journal.fork("run", at=2, result="lost")
    assert effects_line(overridden) == "same calls: send(times=2) [overridden]"
