"""Supporting a new HTTP client or framework takes one new file and one line of the registry."""

import sys
from importlib import import_module

import pytest

from runback.capture import installation
from tests.support.server import Reply

CLIENT = """
    import http.client
    from types import SimpleNamespace
    from urllib.parse import urlsplit

    def get(url):
        return send(SimpleNamespace(method="GET", url=url, headers={}, body=b""))

    def send(request):
        url = urlsplit(request.url)
        connection = http.client.HTTPConnection(url.netloc)
        connection.request(request.method, url.path, request.body, request.headers)
        got = connection.getresponse()
        response = SimpleNamespace(status=got.status, headers=got.getheaders(), body=got.read())
        connection.close()
        return response
"""
CLIENT_ADAPTER = """
    from types import SimpleNamespace

    from runback.capture.http.client_api import Exchange, Head, HttpRequest, LiveResponse, patch

    def hook(library):
        patch(library, "send", lambda send, request: ToyExchange(request, send).run())

    class ToyExchange(Exchange):
        def read_request(self):
            request = self.request
            headers = list(request.headers.items())
            return HttpRequest(request.method, request.url, headers, request.body)

        def build_request(self, request):
            return SimpleNamespace(**request._asdict() | {"headers": dict(request.headers)})

        def read_response(self, response):
            return LiveResponse(Head(response.status, response.headers), [response.body])

        def build_response(self, head, body, live):
            return SimpleNamespace(status=head.status, headers=head.headers, body=b"".join(body))
"""
FRAMEWORK = """
    class Tool:
        def __init__(self, function):
            self.name, self.function = function.__name__, function

        def call(self, arguments):
            return self.function(**arguments)
"""
FRAMEWORK_ADAPTER = """
    from functools import partial

    from runback.capture.framework_api.tools import FrameworkCall, patch

    def hook(library):
        patch(library.Tool, "call", call_tool)

    def call_tool(call, tool, arguments):
        invoke = partial(call, tool, arguments)
        return FrameworkCall(tool.name, arguments, invoke, function=tool.function).run()
"""


@pytest.fixture
def support(write, monkeypatch):
    """Adds an adapter to a folder of adapters, registers it, and imports its library."""

    def support(folder, library, adapter):
        monkeypatch.syspath_prepend(write("site-packages/toy.py", library).parent)
        package = import_module(f"runback.capture.{folder}")
        file = write("adapters/toy.py", adapter)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(file.parent)])
        installation.add_adapter("toy", f"{folder}.toy")
        return import_module("toy")

    yield support
    for name in ("toy", "runback.capture.http.clients.toy", "runback.capture.frameworks.toy"):
        sys.modules.pop(name, None)


def test_a_new_http_client_is_recorded_and_replayed(support, server, journal, round_trip):
    toy = support("http.clients", CLIENT, CLIENT_ADAPTER)
    server.answer = lambda request: Reply(b"sunny")

    assert round_trip(lambda: toy.get(f"{server.url}/weather").body) == b"sunny"
    assert [(step.kind, step.effect) for step in journal.show("last").steps] == [("http", False)]
    assert len(server.received) == 1


def test_a_new_framework_is_recorded_and_replayed(support, journal, round_trip, tmp_path):
    toy = support("frameworks", FRAMEWORK, FRAMEWORK_ADAPTER)

    def refund(order):
        with open(tmp_path / "refunds", "a") as file:
            file.write(order)
        return "refunded"

    assert round_trip(lambda: toy.Tool(refund).call({"order": "A1"})) == "refunded"
    assert [(step.name, step.effect) for step in journal.show("last").steps] == [("refund", True)]
    assert (tmp_path / "refunds").read_text() == "A1"
