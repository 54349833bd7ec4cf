"""Visits the viewer without a browser."""

import re
import time
from html.parser import HTMLParser
from urllib.parse import urljoin

from runback.viewer.app import create_app

TOKEN = "the-token"


class Page(HTMLParser):
    """An answer as a reader meets it: its text, and its elements with their attributes."""

    def __init__(self, html):
        super().__init__()
        self.html, self.elements, self._text = html, [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._text.append(" " * (tag in ("dd", "pre", "div", "li", "p")))

    def handle_data(self, data):
        self._text.append(data)

    @property
    def text(self):
        return " ".join("".join(self._text).split())

    @property
    def links(self):
        return [found["href"] for tag, found in self.elements if tag == "a"]

    def seen_by(self, action):
        attributes = [found for _, found in self.elements]
        start = next(n for n, found in enumerate(attributes) if found.get("action") == action)
        return next(found["value"] for found in attributes[start:] if found.get("name") == "seen")

    def value_of(self, name):
        return next(found["value"] for _, found in self.elements if found.get("name") == name)


class Visitor:
    """Has opened the printed address, and posts as a page of the viewer does."""

    def __init__(self, journal):
        self.app = create_app(journal, TOKEN)
        self.app.testing = True
        self.client = self.app.test_client()
        self.client.get(f"/static/icon.svg?token={TOKEN}").close()

    def get(self, path, status=200):
        return self._settled(self.client.get(path), status)

    def settled(self, path):
        """Asks again, as the page's script would, until no reading goes on in the background."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            page = self.get(path)
            if not re.search("Reading runs|Preparing runs|suspects will appear", page.text):
                return page
            time.sleep(0.02)
        raise TimeoutError(path)

    def post(self, path, status=200, /, **form):
        answer = self.client.post(path, data=form, headers={"Origin": "http://localhost"})
        return self._settled(answer, status)

    def send(self, page, action, status=200, /, **form):
        """Opens a page, and posts its form for `action` with the state that the form carries."""
        return self.post(action, status, seen=self.get(page).seen_by(action), **form)

    def _settled(self, answer, status):
        while answer.location or "Refresh" in answer.headers:
            answer = self.client.get(answer.location or answer.request.full_path)
        assert answer.status_code == status, answer.text
        self.path = answer.request.full_path.rstrip("?")
        return Page(answer.text)


def crawl(visitor, *starts, avoiding=()):
    """Every page that links lead to, by its path. Each has to be there."""
    pages, ahead = {}, ["/", *starts]
    while ahead:
        if (path := ahead.pop().partition("#")[0]) not in pages and not any(
            part in path for part in avoiding
        ):
            pages[path] = page = visitor.get(path)
            # A page is the same whichever list led to it.
            ahead += [
                urljoin(path, re.sub(r"[?&](among|score)=[^&#]*", "", link)) for link in page.links
            ]
    return pages
