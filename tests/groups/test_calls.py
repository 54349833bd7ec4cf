"""Agents that call each other over HTTP, or as processes, are linked with no code of their own."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler, make_server

import pytest
import uvicorn
from aiohttp import web
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import Response
from starlette.routing import Route

import runback
from runback.recovery import rollback as alone
from tests.support.clients import CLIENTS
from tests.support.server import completion
from tests.support.world import World

HEADER = "runback-link"


@contextmanager
def on_uvicorn(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def starlette(handle, *, is_later=False):
    def endpoint(request):
        return Response(background=BackgroundTask(handle)) if is_later else Response(handle())

    return on_uvicorn(Starlette(routes=[Route("/", endpoint, methods=["POST"])]))


def bare_asgi(handle):
    async def app(scope, receive, send):
        await Response(await asyncio.to_thread(handle))(scope, receive, send)

    return on_uvicorn(app)


@contextmanager
def wsgi(handle):
    def app(environ, start_response):
        answer = handle()
        start_response("200 OK", [])
        return [answer.encode()]

    quiet = type("Quiet", (WSGIRequestHandler,), {"log_message": lambda *_: None})
    with make_server("127.0.0.1", 0, app, handler_class=quiet) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def aiohttp(handle):
    async def endpoint(request):
        return web.Response(text=handle())

    (app := web.Application()).router.add_post("/", endpoint)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


def pair(world):
    @runback.agent(group="team")
    def caller(url):
        world.undoable("before")()
        assert CLIENTS["httpx"]("POST", url).status == 200
        world.undoable("after")()

    @runback.agent
    def callee():
        return world.undoable("one")() + world.undoable("two")()

    return caller.with_options(id="caller"), callee.with_options(id="callee")


@pytest.mark.parametrize("serve", [starlette, bare_asgi, wsgi, aiohttp])
def test_a_callee_takes_its_caller_back_to_before_the_request(journal, serve):
    caller, callee = pair(world := World())
    with serve(callee) as url:
        caller(url)
        report = journal.rollback("callee", to="two")
        assert (report.status, report.at, report.others[0].at) == ("done", 1, 2)
        assert report.order == (("caller", 3), ("callee", 2), ("callee", 1), ("caller", 2))
        with pytest.raises(runback.Undone):
            journal.resume("callee")
        assert journal.resume("caller").status == "ok"
    assert world.log[4:] == ["undo after", "undo two", "undo one", "one", "two", "after"]
    assert [journal.replay(run).verdict for run in ("caller", "callee")] == ["match", "match"]


def test_work_that_starts_after_the_response_is_no_part_of_the_answer(journal):
    caller, callee = pair(World())
    with starlette(callee, is_later=True) as url:
        caller(url)
    assert journal.rollback("callee", to="two").others == ()
    assert [other.run for other in journal.rollback("caller", to=0).others] == ["callee"]


def test_a_request_stands_while_anything_that_its_callee_did_stands(journal, server):
    world = World()
    callee = runback.agent(lambda: world.effect("mail")())
    server.answer = lambda request: [callee()]
    pair(world)[0](server.url)
    report = journal.rollback("caller", to=0, partial=True)
    assert [effect.status for effect in report.effects] == ["undone", "irreversible", "undone"]


def test_a_request_that_arrives_after_its_rollback_starts_no_run(journal, server):
    caller, callee = pair(world := World())
    caller(server.url)
    late = {HEADER: server.received[0].headers[HEADER]}
    journal.rollback("caller", to=0, partial=True)

    def answer(request):
        with pytest.raises(runback.Undone):
            callee()
        return ["refused"]

    server.answer = answer
    assert CLIENTS["httpx"]("POST", server.url, headers=late).body == b'["refused"]'
    assert ([run.id for run in journal.runs()], "one" in world.log) == (["caller"], False)


@pytest.mark.parametrize("is_fetched_first", [True, False])
def test_a_result_is_not_both_fetched_and_rolled_back_alone(journal, monkeypatch, is_fetched_first):
    world, tokens = World(), []
    lone = runback.agent(lambda: world.undoable("one")()).with_options(id="lone")
    ask = runback.effect(name="ask")(lambda: tokens.append(runback.current().give()))
    lone()
    runback.agent(group="team")(lambda: ask())()
    name = "require_code" if is_fetched_first else "find_run"
    real = getattr(alone, name)

    def fetching(*given):
        monkeypatch.setenv("RUNBACK_LINK", tokens[0])
        lone()
        return real(*given)

    monkeypatch.setattr(alone, name, fetching)
    with pytest.raises(
        runback.Error, match="just joined" if is_fetched_first else "may be rolling it back"
    ):
        journal.rollback("lone", to=0)
    assert world.log == ["one"]


def test_a_header_that_names_no_member_is_passed_over(journal, server):
    callee = runback.agent(lambda: "ok")
    server.answer = lambda request: [callee()]
    for text in ("nonsense", "rb1.1.0.0123456789ab.nobody"):
        assert CLIENTS["httpx"]("POST", server.url, headers={HEADER: text}).status == 200
        assert journal.describe("last")["group"] is None


@pytest.mark.parametrize("client", CLIENTS)
def test_only_a_members_requests_carry_the_header_and_nothing_else_changes(server, client):
    def ask():
        CLIENTS[client]("GET", server.url)
        CLIENTS[client]("POST", server.url, data=b"text")

    ask()
    runback.agent(ask)()
    runback.agent(group="team")(ask)()
    marks = [request.headers.pop(HEADER, "")[:6] for request in server.received]
    assert marks == ["", "", "", "", "rb1.1.", "rb1.2."]
    assert server.received[:2] == server.received[2:4] == server.received[4:]


@pytest.mark.parametrize(
    ("settings", "group", "told"),
    [
        ("", "team", ["/agent", "/other"]),
        ('[http."127.0.0.1/other"]\nlink = false', "team", ["/agent"]),
        ('[http."127.0.0.1/agent"]\nlink = true', None, ["/agent"]),
    ],
)
def test_settings_say_who_is_told_and_a_model_is_not(server, write, settings, group, told):
    write("runback.toml", settings)
    server.answer = lambda request: completion("hi")
    asked = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}

    @runback.agent(group=group)
    def ask():
        for path in ("/agent", "/other", "/v1/chat/completions"):
            CLIENTS["httpx"]("POST", server.url + path, data=json.dumps(asked).encode())

    ask()
    assert [request.path for request in server.received if HEADER in request.headers] == told


CHILD = """
    import runback

    @runback.effect(undo=lambda call: None)
    def book(): ...

    @runback.agent
    def child():
        book()

    if __name__ == "__main__":
        child.with_options(id="child")()
"""


@pytest.mark.slow
def test_a_sub_agent_in_a_process_of_its_own_goes_back_with_its_parent(journal, write, cli):
    script = write("child.py", CHILD)

    @runback.agent(group="team")
    def parent():
        subprocess.Popen([sys.executable, script]).communicate()

    parent.with_options(id="parent")()
    shown = cli("show", "child").stdout
    for line in ("team: parent, child", "step 1 of parent → the start", "the answer → step 1 of"):
        assert line in shown
    report = journal.rollback("parent", to=0)
    assert (report.status, report.order) == ("done", (("parent", 2), ("child", 1), ("parent", 1)))


def test_record_takes_a_group_and_each_picks_the_header_up(journal, write, cli):
    write("app.py", "def handle():\n    return 'ok'")
    write(
        "main.py",
        """
        import threading, httpx, runback, app
        from http.server import BaseHTTPRequestHandler, HTTPServer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                app.handle()
                self.send_response(204)
                self.end_headers()

        server = HTTPServer(("127.0.0.1", 0), Handler)
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.handle_request).start()

        runback.agent(group="team")(lambda: httpx.get(url, verify=False).status_code)()
        """,
    )
    cli("record", "--each", "app:handle", "python", "main.py")
    cli("record", "--group", "team", "--id", "third", "python", "app.py")
    described = journal.describe(journal.runs()[1])
    assert (described["name"], len(described["links"])) == ("handle", 2)
    assert described["members"][1:] == [described["id"], "third"]
