"""A reverse proxy on loopback that stands in for oauth2-proxy, and sets the same headers."""

import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        proxy = self.server
        headers = {k: v for k, v in self.headers.items() if not k.lower().startswith("x-forwarded")}
        headers |= {"X-Forwarded-Email": proxy.user, "X-Forwarded-Groups": proxy.groups}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(HTTPConnection(proxy.upstream.removeprefix("http://"))) as upstream:
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())

    do_GET = do_POST = forward


class SignInProxy(ThreadingHTTPServer):
    """Set `upstream` to the viewer's origin, and `user` and `groups` to whoever has signed in."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.upstream = self.user = self.groups = ""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()
