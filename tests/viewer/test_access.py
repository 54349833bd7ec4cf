import socket
import subprocess
import sys

import pytest

from runback.viewer.app import create_app
from tests.viewer.reading import TOKEN


def test_every_route_needs_the_token(visitor):
    stranger, urls = visitor.app.test_client(), visitor.app.url_map.bind("localhost")
    parts = {
        "kind": "cohort",
        "name": "a",
        "number": 1,
        "part": "input",
        "id": "a",
        "filename": "viewer.css",
    }
    parts["direction"] = "next"
    for rule in visitor.app.url_map.iter_rules():
        method = "POST" if "POST" in rule.methods else "GET"
        path = urls.build(rule.endpoint, {name: parts[name] for name in rule.arguments}, method)
        for query in ("", "token=", "token=é", f"token={TOKEN[:-1]}"):
            headers = {"Origin": "http://localhost"}
            answer = stranger.open(path, method=method, query_string=query, headers=headers)
            assert (answer.status_code, answer.headers.get("Set-Cookie")) == (401, None)


def test_the_printed_address_leaves_a_cookie_that_scripts_cannot_read(journal):
    answer = create_app(journal, TOKEN).test_client().get(f"/?token={TOKEN}")
    assert "HttpOnly" in answer.headers["Set-Cookie"]
    assert TOKEN not in answer.text
    policy = answer.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[("127.0.0.1:7862", 200), ("[::1]:7862", 200), ("LOCALHOST", 200)],
        *[("other.test:7862", 403), ("localhost.other.test", 403), ("127.0.0.1.test", 403)],
    ],
)
def test_it_answers_only_to_its_own_name(visitor, host, status):
    assert visitor.client.get(f"/?token={TOKEN}", headers={"Host": host}).status_code == status


@pytest.mark.parametrize("origin", [None, "null", "http://other.test", "http://localhost:9"])
def test_a_post_has_to_come_from_its_own_pages(visitor, origin):
    headers = {"Origin": origin} if origin else {}
    assert visitor.client.post("/runs/a/resume", headers=headers).status_code == 403


def test_a_port_that_is_taken_is_an_error(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("ui", "--port", taken.getsockname()[1], code=2)
    assert "cannot listen" in done.stderr
    assert done.stdout == ""


def test_no_other_command_loads_the_web_code():
    web = "{'flask', 'jinja2', 'waitress', 'runback.viewer'}"
    script = f"import sys, runback.cli; sys.exit(sorted({web} & sys.modules.keys()) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)
