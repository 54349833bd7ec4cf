"""A stand-in for a mail server, on the loopback interface."""

import base64
import socketserver
import threading

PASSWORD = "open sesame 4711"


class _Handler(socketserver.StreamRequestHandler):
    def say(self, text):
        self.wfile.write(text.encode() + b"\r\n")

    def handle(self):
        self.server.connections += 1
        is_logged_in, recipients = False, []
        self.say("220 stand-in")
        for line in self.rfile:
            verb, _, rest = line.decode().strip().partition(" ")
            verb = verb.upper()
            if verb == "EHLO":
                self.say("250-stand-in\r\n250-SIZE 100000\r\n250 AUTH PLAIN")
            elif verb == "AUTH":
                is_logged_in = base64.b64decode(rest.split()[1]).decode().endswith(PASSWORD)
                self.say("235 welcome" if is_logged_in else "535 wrong password")
            elif verb == "MAIL":
                recipients = []
                self.say("250 ok" if is_logged_in else "530 log in first")
            elif verb == "RCPT" and "nobody" in rest:
                self.say("550 unknown user")
            elif verb == "RCPT":
                recipients.append(rest[4:-1])
                self.say("250 ok")
            elif verb == "DATA":
                self.say("354 go on")
                body = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.delivered.append((recipients, body))
                self.server.before_reply(body)
                self.say("250 queued")
            elif verb == "QUIT":
                self.say("221 bye")
                return
            else:
                self.say("250 ok")


class MailServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.connections = 0
        self.delivered = []
        self.before_reply = lambda body: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
