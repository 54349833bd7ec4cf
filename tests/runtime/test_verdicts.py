"""`match`, `same` and "unchanged" are said only of what was compared."""

import asyncio
import contextlib
import logging
import os
import random
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import runback
from runback.viewer.exporting import comparison_as_html


@pytest.fixture
def edited(journal):
    """Records `work(before)`, and replays `work(after)`."""

    def edited(work, before, after):
        given = [before]
        runback.agent(name="agent")(lambda: work(given[0]))()
        given[0] = after
        return journal.replay("last")

    return edited


def stored(journal):
    return repr([step.input for step in journal.show("last").steps])


@pytest.mark.parametrize("name", ["X-Amz-Target", "X-Account", "If-Match"])
def test_another_header_is_drift(edited, server, name):
    def work(value):
        httpx.post(server.url, headers={name: value})

    assert edited(work, "alpha", "alpha").verdict == "match"
    found = edited(work, "alpha", "beta").first_mismatch
    assert found.path == f'headers["{name.lower()}"]'


def test_headers_that_vary_do_not_count_and_others_are_stored_as_hashes(edited, server, journal):
    varying = """Authorization Cookie X-Api-Key User-Agent X-Stainless-Retry-Count traceparent Date
    X-Amz-Date Amz-Sdk-Invocation-Id Idempotency-Key X-Request-Id X-Client-Version runback-link"""

    def work(value):
        httpx.get(server.url, headers=dict.fromkeys(varying.split(), value) | {"X-Own": "hush"})

    assert edited(work, "1", "2").verdict == "match"
    assert list(journal.show("last").steps[0].input["headers"]) == ["x-own"]
    assert "hush" not in stored(journal)


def test_an_mcp_calls_meta_is_compared(edited, journal):
    mcp = pytest.importorskip("mcp")
    server = pytest.importorskip("mcp.server.mcpserver").MCPServer("shop")
    server.tool(name="balance")(lambda: "7")

    async def call(meta):
        async with mcp.Client(server) as client:
            await client.call_tool("balance", {}, meta=meta)

    def work(meta):
        asyncio.run(call(meta))

    before = {"tenant": "alpha", "traceparent": "1"}
    assert edited(work, before, before | {"traceparent": "2"}).verdict == "match"
    assert "alpha" not in stored(journal)
    assert edited(work, before, {"tenant": "beta"}).first_mismatch.path == "_meta.tenant"


def test_the_variables_and_folder_that_the_agent_sets_for_a_process_are_compared(edited, journal):
    def work(options):
        subprocess.run(["true"], **options)

    test, live = ({"env": os.environ | {"MODE": mode}} for mode in ("rehearsal", "live"))
    assert edited(work, test, live).first_mismatch.path == "env.MODE"
    assert list(journal.show("last").steps[0].input["env"]) == ["MODE"]
    assert "rehearsal" not in stored(journal)
    assert edited(work, test, {}).verdict == "drift"
    assert edited(work, {"cwd": "."}, {"cwd": ".."}).first_mismatch.path == "cwd"


def test_the_ambient_environment_is_not_compared(journal, monkeypatch):
    @runback.agent
    def agent():
        own = {"PAGER": "cat", "PATH": f"/opt/own{os.pathsep}{os.environ['PATH']}"}
        with tempfile.TemporaryDirectory() as home:
            subprocess.run(["true"], env=os.environ | own | {"OWN_HOME": home})

    monkeypatch.setenv("PAGER", "less")
    agent()
    monkeypatch.setenv("PAGER", "cat")
    monkeypatch.setenv("OTHER", "new")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}/opt/new")
    assert journal.replay("last").verdict == "match"


def test_another_seed_is_drift_and_a_fork_draws_from_it(edited, journal, write):
    def work(seed):
        random.seed(seed)
        runback.step(name="look")(int)()
        return random.random()

    assert edited(work, 1, 1).verdict == "match"
    replay = edited(work, 1, 2)
    assert (replay.verdict, replay.first_mismatch.expected, replay.first_mismatch.got) == (
        ("drift", 1, 2)
    )
    fork = journal.fork("last", at=1, result=5)
    assert fork.outcome.after["value"] == random.Random(2).random()
    write("runback.toml", replay.volatile_line)
    assert journal.replay(replay.run).verdict == "match"


def test_a_line_that_is_no_longer_printed_is_drift_unless_it_is_excused(edited, journal, write):
    replay = edited(lambda cents: print("Paid", cents), 100, 10000)
    found = replay.first_mismatch
    assert (replay.verdict, found.expected, found.got) == ("drift", "Paid 100", "Paid 10000")
    assert replay.volatile_line == '[volatile."stdout: Paid *"]'
    write("runback.toml", replay.volatile_line)
    assert journal.replay("last").verdict == "match"
    assert edited(print, "one\ntwo", "one").verdict == "drift"


def test_a_command_that_prints_another_number_has_drifted(cli, write):
    source = "import tempfile\nprint(tempfile.mkdtemp(prefix='job-'))\nprint({})"
    write("agent.py", source.format(100))
    cli("record", "--", "python", "agent.py")
    write("agent.py", source.format(10000))
    told = cli("replay", "last", code=1).stderr
    assert "10000" in told
    assert "job-" not in told


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a\nb", "b\nnew\na"),
        ("waiting\nwaiting\ndone", "waiting\ndone"),
        ("got <object object at 0x7f3d6426fec0>", "got <object object at 0x7f0000000010>"),
        ("in /tmp/tmpa1b2c3d4/out.txt", "in /var/tmp/tmpz9y8x7w6/out.txt"),
        ("answered in 0:00:00.012345", "answered in 0:00:00"),
        ("done in 1.52s, 12 ms", "done in 0.01s, 0 ms"),
        (f"id {uuid.UUID(int=1)}", f"id {uuid.UUID(int=2)}"),
        ("\x1b[1mbold\x1b[0m", "bold"),
    ],
)
def test_output_that_differs_by_itself_is_no_drift(edited, before, after):
    assert edited(print, before, after).verdict == "match"


def test_a_librarys_output_and_threads_that_cut_in_are_no_drift(edited):
    def work(word):
        logging.StreamHandler(sys.stdout).emit(logging.makeLogRecord({"msg": word}))
        print("own", end=" ")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(print, "worker" if word == "one" else "", end="").result()
            print("line")
            pool.submit(print, "" if word == "one" else "worker", end="").result()

    assert edited(work, "one", "two").verdict == "match"


@pytest.mark.parametrize("through", ["wsgi", "asgi", "test client"])
def test_the_calls_of_an_app_in_the_same_process_are_the_steps(edited, journal, server, through):
    applications = pytest.importorskip("starlette.applications")
    from starlette.responses import Response
    from starlette.routing import Route
    from starlette.testclient import TestClient

    def work(prompt):
        def ask(_):
            return Response(httpx.post(server.url, json={"prompt": prompt}).content)

        def wsgi(_, start):
            start("200 OK", [])
            return [ask(None).body]

        async def asgi():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                return await client.get("http://app/")

        app = applications.Starlette(routes=[Route("/", ask)])
        if through == "wsgi":
            return httpx.Client(transport=httpx.WSGITransport(wsgi)).get("http://app/").text
        return (asyncio.run(asgi()) if through == "asgi" else TestClient(app).get("/")).text

    assert edited(work, "Be kind.", "Be kind.").verdict == "match"
    assert [step.name for step in journal.show("last").steps] == ["POST 127.0.0.1"]
    assert edited(work, "Be kind.", "Be curt.").first_mismatch.path == "body.prompt"
    assert len(server.received) == 2


@pytest.mark.parametrize(("level", "equal"), [("hashes", "same"), ("metadata", "unknown")])
def test_outputs_that_cannot_be_compared_are_not_the_same(journal, write, level, equal):
    write("runback.toml", f'[capture]\ndefault = "{level}"')
    answers = iter([1, 1, 2])
    agent = runback.agent(lambda: runback.step(name="look")(lambda: next(answers))())
    for run in "abc":
        agent.with_options(id=run)()
    assert [journal.diff("a", run).rows[0].state for run in "bc"] == [equal, "unknown"]
    page = comparison_as_html(journal, journal.show("a"), journal.show("c"))
    assert ">unchanged<" not in page
    assert "may differ" in page


@pytest.mark.parametrize(
    ("check", "result"),
    [
        (lambda run: run["outcome"].get("value") == 5, "unverifiable"),
        (lambda run: run["outcome"].get("value") == 1, "unverifiable"),
        (lambda run: all(step["name"] != "mail" for step in run["steps"]), "unverifiable"),
        (lambda run: run["steps"][1]["input"]["cents"] == 5, "improved"),
        (lambda run: run["steps"][1]["input"]["cents"] == 1, "regressed"),
    ],
)
def test_a_withheld_fork_counts_only_if_the_check_had_what_it_needs(journal, check, result):
    price = runback.step(name="price")(lambda: 1)
    pay = runback.effect(name="pay")(lambda cents: cents)
    mail = runback.effect(name="mail")(lambda cents: cents)
    agent = runback.agent(lambda: mail(pay(price())))
    agent()
    cohort = journal.cohort(at="price", result=5, check=check)
    assert (cohort.rows[0].result, cohort.unchanged, cohort.withheld) == (result, 0, 1)


@pytest.mark.parametrize(("first", "second"), [(4321, 8765), (1, 7)])
def test_a_process_id_in_a_variable_or_a_seed_is_no_drift(edited, monkeypatch, first, second):
    def work(parent):
        monkeypatch.setattr(os, "getppid", lambda: parent)
        own = {"PARENT_PID": str(parent), "DEBUG": "1", "AMOUNT": "8765"}
        subprocess.run(["true"], env=os.environ | own)
        mixed = os.getppid() ^ 12
        random.seed(mixed + 1)

    assert edited(work, first, second).verdict == "match"


def test_a_seed_is_compared_although_the_process_id_is_used_nearby(edited):
    def work(seed):
        pid = os.getpid()
        str(pid)
        random.seed(seed)

    assert edited(work, 1, 2).verdict == "drift"


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("rss {}120", "match"),
        ("memory: {}.5 MB", "match"),
        ("cpu 0.{}", "match"),
        ("thread 14000000000000{}", "match"),
        ("thread {}", "drift"),
        ("memory {}", "drift"),
    ],
)
def test_what_the_process_uses_is_no_drift(edited, line, verdict):
    assert edited(print, line.format(1), line.format(2)).verdict == verdict


def test_a_line_about_the_runs_own_file_is_unverifiable(edited, journal):
    @runback.agent
    def agent():
        print("exists" if os.path.exists("out.txt") else "creating")
        with open("out.txt", "w") as file:
            file.write("x")

    agent()
    replay = journal.replay("last")
    assert replay.verdict == "unverifiable"
    assert "out.txt" in replay.gaps[0].reason

    def work(cents):
        with open("paid.txt", "w") as file:
            file.write("x")
        print(os.path.exists("paid.txt"), cents)

    assert edited(work, 100, 10000).verdict == "drift"


def test_what_a_process_inherits_from_the_agent_is_compared(edited, journal, monkeypatch):
    monkeypatch.setenv("OWN_STAGE", "ambient")
    monkeypatch.setenv("OWN_TOKEN_COUNT", "0")
    os.mkdir("one")
    os.mkdir("two")

    @runback.step
    def count():
        os.environ["OWN_TOKEN_COUNT"] = "1"

    def work(given):
        os.environ["OWN_STAGE"], folder = given
        count()
        with contextlib.chdir(folder):
            subprocess.run(["true"])
        subprocess.run(["true"])

    before = "test", "one"
    assert edited(work, before, before).verdict == "match"
    inputs = [step.input for step in journal.show("last").steps[1:]]
    assert [("chdir" in each, list(each["env"])) for each in inputs] == [
        (True, ["OWN_STAGE"]),
        (False, ["OWN_STAGE"]),
    ]
    assert edited(work, before, ("prod", "one")).first_mismatch.path == "env.OWN_STAGE"
    assert edited(work, before, ("test", "two")).first_mismatch.path == "chdir"
