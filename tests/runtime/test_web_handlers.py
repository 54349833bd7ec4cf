"""FastAPI handlers that take a `Request` or return a `Response`."""

import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import pytest
from fastapi import BackgroundTasks, FastAPI, Form, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.testclient import TestClient

import runback

TOKEN, COOKIE, KEY = "opaque-visitor-credential", "cookie-of-a-visitor", "key-in-the-query"


@asynccontextmanager
async def lifespan(app):
    app.state.pool = object()
    yield {"client": object(), "region": "eu"}
    del app.state.pool


app = FastAPI(lifespan=lifespan)
app.state.shop = "north"


@runback.step
def price(item):
    return 5


@runback.step
def path_of(request):
    return request.url.path


@app.post("/orders/{number:int}")
@runback.agent
async def order(request: Request, tasks: BackgroundTasks):
    body = await request.json()
    said = {
        "price": price(body["item"]),
        "path": path_of(request),
        "number": request.path_params["number"],
        "query": request.query_params.getlist("tag"),
        "language": request.headers["accept-language"],
        "place": [request.state.region, request.app.state.shop],
        "run": runback.current().id,
    }
    response = JSONResponse(said, status_code=201)
    response.set_cookie("session", COOKIE, expires=60)
    return response


@app.post("/guarded")
@runback.agent
def guarded(request: Request, response: Response):
    return request.headers["authorization"] == f"Bearer {os.environ['SHOP_TOKEN']}"


@app.post("/form")
@runback.agent
async def form(request: Request, name: Annotated[str, Form()]):
    return (await request.form())["name"] == name


@app.get("/uses/{what}")
@runback.agent
async def uses(request: Request, what: str):
    if what == "stream":
        return StreamingResponse(iter([b"a"]))
    if what == "cookie":
        return request.cookies["session"] == COOKIE
    return bool(request.app.state.pool if what == "pool" else request.state.client)


def ask(method, path, **options):
    with TestClient(app, cookies={"session": COOKIE}) as client:
        return client.request(method, path, **options)


def stored_text(journal):
    return json.dumps(journal.describe("last"))


def test_a_handler_replays_and_forks_without_its_credentials(journal):
    headers = {"authorization": f"Bearer {TOKEN}", "x-api-key": "short", "accept-language": "de"}
    answer = ask("POST", f"/orders/7?tag=a&tag=b&api_key={KEY}", json={"item": 1}, headers=headers)
    run = journal.show("last")
    assert (answer.status_code, answer.cookies["session"]) == (201, COOKIE)
    assert answer.json() == {
        "price": 5,
        "path": "/orders/7",
        "number": 7,
        "query": ["a", "b"],
        "language": "de",
        "place": ["eu", "north"],
        "run": run.id,
    }
    assert "runback-run" not in answer.headers
    assert [each for each in (TOKEN, COOKIE, KEY, '"short"') if each in stored_text(journal)] == []
    replay = journal.replay(run)
    assert (replay.verdict, replay.matched) == ("match", 2)
    fork = journal.fork(run, at="price", result=9)
    assert json.loads(fork.outcome.after["value"]["value"]["body"])["price"] == 9


def test_a_credential_that_a_variable_holds_is_put_back(journal, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    assert ask("POST", "/guarded", headers={"authorization": f"Bearer {TOKEN}"}).json() is True
    assert TOKEN not in stored_text(journal)
    assert journal.replay("last").verdict == "match"


def test_a_form_that_was_parsed_before_the_handler_replays(journal):
    assert ask("POST", "/form", data={"name": "Ada", "password": TOKEN}).json() is True
    assert TOKEN not in stored_text(journal)
    assert journal.replay("last").verdict == "match"


@pytest.mark.parametrize(
    ("what", "reason"),
    [
        ("pool", "request.app.state.pool"),
        ("client", "request.state.client"),
        ("stream", "record its generator"),
        ("cookie", "placeholder"),
    ],
)
def test_what_was_not_recorded_is_not_drift(journal, what, reason):
    assert ask("GET", f"/uses/{what}").status_code == 200
    replay = journal.replay("last")
    assert replay.verdict == "unverifiable"
    assert reason in replay.gaps[0].reason


def test_record_each_names_the_run_in_the_response(journal, write):
    source = """
        import fastapi, pathlib
        from fastapi.testclient import TestClient

        app = fastapi.FastAPI()

        @app.post("/")
        async def handle(request: fastapi.Request):
            return fastapi.Response(await request.body())

        if __name__ == "__main__":
            answer = TestClient(app).post("/", content=b"\\xff")
            pathlib.Path("id").write_text(answer.headers["runback-run"])
    """
    write("web.py", source)
    batch = journal.record_each("web:handle", ["env", "A=1", sys.executable, "web.py"])
    assert [run.id for run in batch.runs] == [Path("id").read_text()]
    assert journal.replay("last").verdict == "match"


def test_the_replay_of_an_imported_handler_is_not_traced(journal, write):
    write("web.py", "import sys\ndef handle():\n    return sys.gettrace() is None")
    batch = journal.record_each("web:handle", [sys.executable, "-c", "import web; web.handle()"])
    assert batch.runs[0].outcome["value"] is True
    assert journal.replay("last").verdict == "match"


def test_what_a_handler_sets_on_the_response_that_it_was_passed_is_compared(journal):
    shop, status = FastAPI(), [201]

    @shop.post("/")
    @runback.agent
    def create(response: Response):
        response.status_code = status[0]
        return "made"

    assert TestClient(shop).post("/").status_code == 201
    assert journal.replay("last", agent=create).verdict == "match"
    status[0] = 202
    replay = journal.replay("last", agent=create)
    assert (replay.verdict, replay.first_mismatch.reason) == ("drift", "outcome")
