import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import runback
from runback.runtime.base.configuration import find_settings

SAMPLE = '[tools.look]\neffect = false\n\n[http."a.example/*"]\nignore = true\n'


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n\r\n").encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("tools", "Tools").replace("effect", "EFFECT").encode(),
    ],
)
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "runback.toml").write_bytes(content)
    settings = find_settings(str(tmp_path / "below"))
    assert not settings.is_effect("look", True)
    assert settings.is_effect("other", True)
    assert settings.http_rule("https://A.example:8443/x", "GET").ignore
    assert not settings.http_rule("https://b.example/a.example/x", "GET").ignore


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[tools.a]\nefect = false", "Did you mean effect"),
        ("[tool.a]", "Did you mean tools"),
        ("[tools.a]\neffect = 'no'", "wrong type"),
        ("[tools.a]\nfunction = 'refund'", "module:function"),
        ("tools = 3", "wrong type"),
        ("[tools", "not valid TOML"),
    ],
)
def test_a_mistake_in_it_is_named_and_the_agent_does_not_start(write, content, message):
    write("runback.toml", content)
    with pytest.raises(runback.Error, match=message):
        runback.agent(lambda: pytest.fail("it ran"))()


def test_an_address_can_be_reclassified(journal, server, write):
    write("runback.toml", '[http."127.0.0.1/search"]\neffect = false\n[http."*/go"]\neffect = true')
    runback.agent(lambda: [httpx.post(f"{server.url}/search"), httpx.get(f"{server.url}/go")])()
    assert [step.effect for step in journal.show("last").steps] == [False, True]


def test_the_line_that_a_mismatch_prints_makes_the_field_volatile(journal, server, write):
    def agent(nonce, cents=1):
        body = {"meta": {"a b": nonce}, "cents": cents}
        return runback.agent(lambda: httpx.post(server.url, params={"n": nonce}, json=body).text)

    agent("1")()
    lines = '[volatile]\n"POST 127.0.0.1" = ["body.other"]\n'
    for path in ("query.n", 'body.meta["a b"]'):
        replay = journal.replay("last", agent=agent("22"))
        assert replay.first_mismatch.path == path
        lines += replay.volatile_line + "\n"
        write("runback.toml", lines)
    assert journal.replay("last", agent=agent("22")).verdict == "match"
    assert journal.replay("last", agent=agent("22", cents=2)).first_mismatch.path == "body.cents"


def test_known_random_fields_need_no_line(journal):
    send = runback.step(name="send")(lambda body: None)

    def agent(digit, text="same"):
        noise = f"pyd_ai_{digit * 32} <object at 0x{digit * 12}> {text}"
        return runback.agent(lambda: send({"prompt_cache_key": digit, "text": noise}))

    agent("a")()
    assert journal.replay("last", agent=agent("b")).verdict == "match"
    assert journal.replay("last", agent=agent("b", "else")).verdict == "drift"


SHOP = """
    import asyncio, functools, inspect

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper

    @logged
    def refund(order, cents=5):
        open("ledger", "a").write("x")
        return cents

    class Stock:
        async def count(self, item):
            return len(item)

    TOOLS = {"refund": refund}

    def main():
        print(TOOLS["refund"]("A"), asyncio.run(Stock().count("pen")), inspect.signature(refund))

    if __name__ == "__main__":
        main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", ["shop.py", "main.py"])
def test_a_plain_function_is_recorded_by_name_without_an_edit(cli, write, journal, script):
    write("shop.py", SHOP)
    write("main.py", "from shop import main\nmain()")
    rules = '[tools.pay]\nfunction = "shop:refund"\n[tools.count]\nfunction = "shop:Stock.count"\n'
    write("other.toml", rules + "effect = false")
    assert (
        cli("record", "--policy", "other.toml", "python", script).stdout == "5 3 (order, cents=5)\n"
    )
    assert [(step.name, step.effect, step.input) for step in journal.show("last").steps] == [
        *(("pay", True, {"order": "A", "cents": 5}), ("count", False, {"item": "pen"})),
    ]
    cli("replay", "last", "--strict")
    assert Path("ledger").read_text() == "x"


@pytest.mark.slow
@pytest.mark.parametrize("function", ["shop:refnd", "shoop:refund"])
def test_a_named_function_that_does_not_exist_is_never_a_silent_miss(cli, write, function):
    write("shop.py", SHOP)
    write("runback.toml", f'[tools.pay]\nfunction = "{function}"')
    assert function in cli("record", "python", "shop.py").stderr
    cli("replay", "last", code=3)


@pytest.mark.slow
def test_a_named_function_stays_a_step_when_the_settings_are_gone(cli, write):
    write("shop.py", SHOP)
    write("runback.toml", '[tools.pay]\nfunction = "shop:refund"')
    cli("record", "python", "shop.py")
    write("runback.toml", "[tools.pay]\neffect = true")
    cli("replay", "last")
    os.remove("runback.toml")
    cli("replay", "last")
    assert Path("ledger").read_text() == "x"


@pytest.mark.slow
def test_a_step_taken_while_the_agent_loads_is_named(cli, write, server):
    source = f"import httpx\nhttpx.get('{server.url}')\ndef ask(): pass\nask()"
    write("early.py", source)
    cli("record", "--each", "early:ask", "python", "early.py")
    assert "early.py:2 comes first" in cli("replay", "last", code=2).stderr
    assert "never found" in cli("record", "--each", "early:as", "python", "early.py", code=2).stderr


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("desk.app", "-m desk.app"),
        ("desk.app", "desk/app.py"),
        ("desk.__main__", "-umdesk"),
        ("desk", "-m desk"),
    ],
)
def test_a_function_of_the_main_module_is_reached_by_its_dotted_name(cli, write, module, words):
    source = "def pay(): open('ledger', 'a').write('x')\ndef ask(): pay()\n"
    write("desk/__init__.py", "")
    for name in ("app", "__main__"):
        write(f"desk/{name}.py", source + "if __name__ == '__main__': ask()")
    write("runback.toml", f'[tools.pay]\nfunction = "{module}:pay"')
    cli("record", "--each", f"{module}:ask", "--", "python", *words.split())
    assert "1 of 1 step matched" in cli("replay", "last").stderr
    assert Path("ledger").read_text() == "x"


UVICORN = ["-m", "uvicorn", "web:app", "--port"]
SERVER = """
    import os, sys, uuid, fastapi, httpx, pydantic, uvicorn

    app, client = fastapi.FastAPI(), httpx.AsyncClient(base_url=os.environ["SHOP_BASE_URL"])

    class Ticket(pydantic.BaseModel):
        number: int

    @app.post("/")
    async def handle(ticket: Ticket):
        paths = [(await client.get(f"/{ticket.number}/{n}")).json()["path"] for n in range(3)]
        return {"paths": paths, "id": str(uuid.uuid4())}

    if __name__ == "__main__":
        uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
"""


@pytest.mark.parametrize("start", [["web.py"], UVICORN, [*UVICORN[:3], "--workers=2", "--port"]])
@pytest.mark.slow
def test_each_request_to_a_real_web_server_is_a_run(cli, write, journal, server, start):
    write("web.py", SERVER)
    server.answer = lambda request: time.sleep(0.01) or {"path": request.path}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    record = [sys.executable, "-m", "runback", "record", "--each", "web:handle", "--json", "--"]
    process = subprocess.Popen(
        [*record, sys.executable, *start, str(port)],
        env={**os.environ, "SHOP_BASE_URL": server.url},
        stdout=subprocess.PIPE,
    )
    transport = httpx.HTTPTransport(retries=7)
    try:
        with (
            httpx.Client(transport=transport, timeout=60) as client,
            ThreadPoolExecutor(10) as pool,
        ):
            ask = lambda n: client.post(f"http://127.0.0.1:{port}", json={"number": n})  # noqa: E731
            answers = list(pool.map(ask, range(20)))
    finally:
        process.terminate()
    assert len(json.loads(process.communicate(timeout=60)[0])["runs"]) == 20
    for run in map(journal.describe, journal.runs()):
        answer = answers[run["input"]["ticket"]["value"]["number"]].json()
        assert run["outcome"]["value"] == answer
        assert [step["output"]["body"]["path"] for step in run["steps"]] == answer["paths"]
    server.stop()
    assert "match" in cli("replay", "last").stderr
