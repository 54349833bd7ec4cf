"""Writes Markdown in which recorded text stays text.

Backslash escapes are not enough, because some renderers remove them and then look for links,
addresses and mentions. No renderer looks inside a code span, so each word that is not plain is put
in a code span.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from runback.cli.terminal import text

_PLAIN = re.compile(r"""[("]?[^\W_]+(?:(?:[-']|(?<=\d)[:.,](?=\d))[^\W_]+)*[)"]?[.,;:?]?|→""")
_LIST_MARKER = re.compile(r"\d+[.)]")


class Code(str):
    """A call or a command, which goes into a single code span."""


def inline(content: str) -> str:
    words = text(content).plain.split()
    if isinstance(content, Code):
        return _span(" ".join(text(content).plain.splitlines())) if words else ""
    plain = [bool(_PLAIN.fullmatch(word)) for word in words]
    if words and _LIST_MARKER.fullmatch(words[0]):
        plain[0] = False
    stretches = (
        (is_plain, " ".join(word for word, _ in group))
        for is_plain, group in groupby(zip(words, plain, strict=True), lambda pair: pair[1])
    )
    return " ".join(stretch if is_plain else _quoted(stretch) for is_plain, stretch in stretches)


def _quoted(words: str) -> str:
    """Keeps a final comma outside the code span, since it belongs to the sentence."""
    body = words.removesuffix(",") if words[-2:] not in (",", " ,") else words
    return _span(body) + words[len(body) :]


def _span(content: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", content)), default=0) + 1)
    space = " " if "`" in content else ""
    return f"{fence}{space}{content}{space}{fence}"


def fields(rows: Iterable[tuple[str, Sequence[str]]]) -> Iterator[str]:
    for label, lines in rows:
        title = f"- **{inline(label.capitalize())}:**"
        if len(lines) == 1:
            yield f"{title} {inline(lines[0])}"
        elif lines:
            yield from (title, *(f"  - {inline(line)}" for line in lines))
