"""The one way from what an agent said or saw to a value that may be stored, and back.

It works on encoded values. Each request repeats the conversation so far, so what was found in
recent values is kept, and only what is new is searched.
"""

from __future__ import annotations

import base64
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, filterfalse, repeat
from operator import not_
from typing import Any, NamedTuple

from runback.core.codec import Encoded, Tree, parse, serialise
from runback.core.redaction.encodings import as_bytes, unpack
from runback.core.redaction.fields import Fields
from runback.core.redaction.placeholders import (
    NUMBER,
    PLACEHOLDER,
    has_encoded_mark,
    placeholder_for,
    placeholders,
)
from runback.core.redaction.secrets import Secrets
from runback.core.redaction.streams import may_hold_stream
from runback.core.settings import Redaction
from runback.core.values.delta import common_length
from runback.core.values.hashing import REDACTED, Value
from runback.core.values.rope import Rope

_PACKED = rb'"\$runback":"(?:bytes|bytearray|str)","value":'
_STRING = re.compile(rb"(" + _PACKED + rb')?("(?:[^"\\]++|\\.)*+")')
_HAS_PACKED = re.compile(_PACKED).search
_MAY_HIDE_A_SIGN = {b"data:{", b"data: {", b'"$runback":"byte', b'"$runback":"str"'}
"""A stream may have a secret in pieces, and packed bytes have it in another alphabet."""
_LARGE = 16 << 10
_KEPT_BYTES = 1 << 20
_OVERHEAD = 100
_KEPT_LARGE = 8
_KEPT_INPUTS = 4
_LONGEST_NAME = 64
_KEPT_HASHES = 50_000
_OPENS_A_STRING = re.compile(rb'\{"[A-Za-z_]')
"""No string ends like this, and no quote within one follows a brace."""


class _Edit(NamedTuple):
    start: int
    end: int
    text: bytes


class _Scan(NamedTuple):
    raw: bytes
    edits: list[_Edit]
    """One for each string that holds a placeholder."""


class Redactor:
    def __init__(
        self, rules: Redaction, environment: Callable[[], Mapping[str, str] | None]
    ) -> None:
        """`environment` gives the variables, or None if they are as they last were."""
        self._secrets, self._environment = Secrets(rules), environment
        self._fields = Fields(rules.paths) if rules.paths else None
        self._cleaned: dict[bytes, bytes] = {}
        """For the parts of recent values: each without its secrets, or empty if it had none."""
        self._older: dict[bytes, bytes] = {}
        self._bytes = 0
        self._harmless: set[int] = set()
        """The hashes of the objects that hold no secret."""
        self._large: deque[_Scan] = deque(maxlen=_KEPT_LARGE)
        """The latest of each series of large values that grow, as the bodies of requests do."""
        self._inputs: deque[Rope] = deque(maxlen=_KEPT_INPUTS)
        """The latest that the agent gave, in which a lost secret may be found again."""
        self._sought: set[str] = set()

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the environment variables whose values it takes out."""
        self._look_around()
        return tuple(sorted(self._secrets.variables))

    def redact_value(self, encoded: Encoded, part: str = "") -> Value:
        rope, state = self.redact_rope(Rope([encoded.data]), part)
        return Value.of(Encoded(bytes(rope), encoded.unserializable), state=state)

    def redact_data(self, data: bytes, part: str = "") -> bytes:
        return bytes(self.redact_rope(Rope([data]), part)[0])

    def redact_text(self, text: str) -> str:
        self._look_around()
        return self._secrets.without(text)

    def redact_labels(self, labels: Mapping[str, Any]) -> dict[str, Any]:
        """Tags, say. A text goes whole or not at all, so that it can still be looked up."""
        return {
            name: placeholder_for(label)
            if type(label) is str and self.redact_text(label) != label
            else label
            for name, label in labels.items()
        }

    def redact_rope(self, rope: Rope, part: str = "") -> tuple[Rope, str]:
        """The value without its secrets, and its state. `part` is `input` or `output`."""
        self._look_around()
        if part == "input":
            self._inputs.append(rope)
        if self._fields and self._fields.may_be_in(data := bytes(rope)):
            tree = parse(data)
            hidden = self._fields.hidden(tree, (part,) if part else (), self._secrets.hide)
            rope = rope if hidden == tree else Rope([serialise(hidden)])
        parts = rope.parts
        cleaned: list[bytes] = []
        # One part may tell of a secret that stands in an earlier one.
        while self._forget_outdated() or not cleaned:
            cleaned = self._clean(parts) if parts[1:] else [self._clean_whole(parts[0])]
        if any(cleaned):
            return Rope([new or old for new, old in zip(cleaned, parts, strict=True)]), REDACTED
        return rope, ""

    def restore(self, data: bytes) -> tuple[bytes, list[str]]:
        """An encoded value with its secrets put back, and the placeholders that remain."""
        self._look_around()
        refilled, left = self._refilled(data)
        if lost := set(left) - self._sought:
            self._sought |= lost
            for text in {text for rope in list(self._inputs) for text in _texts(bytes(rope))}:
                self._secrets.recover(lost, text)
            return self._refilled(data)
        return refilled, left

    def _refilled(self, data: bytes) -> tuple[bytes, list[str]]:
        left: list[str] = []
        edits = _edits(data, 0, lambda text, field: self._secrets.refilled(text, left))
        return _applied(data, [self._as_number(data, edit) for edit in edits]), left

    def restore_text(self, text: str) -> str:
        self._look_around()
        return self._secrets.refilled(text, [])

    def revealed(self, tree: Tree) -> Tree:
        """A value with its known secrets put back and its bytes decompressed. It is only
        for comparing two values that were redacted under different rules."""
        self._look_around()
        data, edits = serialise(tree), []
        for found in _STRING.finditer(data):
            old = _text_of(found)
            new = self._secrets.refilled(old, [])
            if found[1] or new != old:
                edits.append(_Edit(*found.span(2), serialise(as_bytes(new) if found[1] else new)))
        return parse(_applied(data, edits))

    def renew(self, recorded: bytes, today: bytes) -> None:
        """Takes the secrets in today's answer for those that the recorded one had in their places.
        A token is seldom issued twice."""
        old, new = placeholders(recorded), placeholders(today)
        if len(old) == len(new):
            for was, now in zip(old, new, strict=True):
                self._secrets.stand_in(was, now)

    def _as_number(self, data: bytes, edit: _Edit) -> _Edit:
        was = data[edit.start + 1 : edit.end - 1].decode()
        is_number = was.startswith(NUMBER) and was in self._secrets.values
        return edit._replace(text=edit.text[1:-1]) if is_number else edit

    def _look_around(self) -> None:
        """An agent may load its keys into the environment after its run has begun."""
        if (environment := self._environment()) is not None:
            self._secrets.see(environment)

    def _forget_outdated(self) -> bool:
        """Whether secrets have become known. A search holds only as far as they cannot be."""
        if not (news := self._secrets.news):
            return False
        signs = {news.pop().encode() for _ in range(len(news))} | _MAY_HIDE_A_SIGN
        for kept in (self._cleaned, self._older):
            for sign in signs:
                for data in [data for data in kept if sign in data]:
                    del kept[data]
        for at, (raw, edits) in enumerate(list(self._large)):
            end = min((found for found in map(raw.find, signs) if found >= 0), default=len(raw))
            self._large[at] = _Scan(raw[:end], edits)
        self._harmless.clear()
        return True

    def _clean(self, parts: Sequence[bytes]) -> list[bytes]:
        if self._bytes > _KEPT_BYTES:
            self._older, self._cleaned, self._bytes = self._cleaned, {}, 0
        known = self._cleaned
        for data in filterfalse(known.__contains__, parts):
            if (clean := self._older.get(data)) is None:
                clean = self._clean_whole(data)
                self._bytes += len(data) + _OVERHEAD
            known[data] = clean
        return list(map(known.__getitem__, parts))

    def _clean_whole(self, data: bytes) -> bytes:
        """Empty if it holds neither secret nor placeholder."""
        if len(data) < _LARGE:
            edits = self._search(data, 0)
        else:
            start, edits = self._head_start(data)
            edits += self._search(data, start)
            self._large.appendleft(_Scan(data, edits))
        return _applied(data, edits) if edits else b""

    def _head_start(self, data: bytes) -> tuple[int, list[_Edit]]:
        """A place between two strings up to which an earlier search holds, and what that found."""
        opening, common, edits = data[:64], 0, []
        for scan in [scan for scan in self._large if scan.raw.startswith(opening)]:
            if (length := common_length(scan.raw, data)) > common:
                common, edits = length, scan.edits
            if length > len(scan.raw) * 7 // 8 or scan.raw[-1024:-512] in data[-_LARGE * 4 :]:
                self._large.remove(scan)
        start = data.rfind(b'{"', 0, common)
        while start > 0 and not _OPENS_A_STRING.match(data, start, common):
            start = data.rfind(b'{"', 0, start)
        return max(start, 0), [edit for edit in edits if edit.end <= start]

    def _search(self, data: bytes, start: int) -> list[_Edit]:
        """An answer that comes back in the next request is not searched again."""
        harmless = self._harmless
        if len(harmless) > _KEPT_HASHES:
            harmless.clear()
        if (whole := None if start else hash(data.lstrip(b","))) in harmless:
            return []
        objects = data[start:].split(b'{"')
        keys = list(map(hash, map(bytes.rstrip, objects, repeat(b"}],"))))
        is_suspect = bool(may_hold_stream(data, start))
        if not harmless.issuperset(keys):
            is_new = map(not_, map(harmless.__contains__, keys))
            new = b'{"'.join(compress(objects, is_new))
            is_suspect |= self._secrets.may_be_in(new.decode("latin-1")) or bool(_HAS_PACKED(new))
        found = list(_edits(data, start, self._secrets.without)) if is_suspect else []
        if not found:
            harmless.update(keys, [] if whole is None else [whole])
        return found


def _text_of(string: re.Match[bytes]) -> str:
    is_packed, literal = string.groups()
    return unpack(base64.b64decode(literal)).text if is_packed else str(parse(literal))


def _texts(data: bytes) -> Iterator[str]:
    return map(_text_of, _STRING.finditer(data))


def _edits(data: bytes, start: int, change: Callable[[str, str], str]) -> Iterator[_Edit]:
    """For each string that the change alters, or that holds a placeholder. The change is also told
    the name of the string's field, or the command's option that it follows."""
    previous, previous_end = "", start
    for found in _STRING.finditer(data, start):
        is_packed, literal = found.groups()
        old, pack = unpack(base64.b64decode(literal)) if is_packed else (parse(literal), None)
        between = data[previous_end : found.start()].strip()
        if between == b",{" and old == "value":
            # A change to memory is stored as `[name, {"value": ...}]`.
            previous_end = found.end()
            continue
        is_field = between == b":" or (between == b"," and previous.startswith("--"))
        is_packed_field = is_packed and between == b":{"
        new = change(old, previous if is_field or is_packed_field else "")
        previous, previous_end = old[-_LONGEST_NAME:], found.end()
        if new == old:
            if PLACEHOLDER.search(old) or has_encoded_mark(old):
                yield _Edit(*found.span(2), literal)
        elif is_packed:
            raw = as_bytes(new)
            yield _Edit(*found.span(2), serialise(pack(raw) if pack else raw))
        else:
            yield _Edit(*found.span(2), serialise(new))


def _applied(data: bytes, edits: list[_Edit]) -> bytes:
    pieces, done = [], 0
    for start, end, text in edits:
        pieces += [data[done:start], text]
        done = end
    return b"".join([*pieces, data[done:]]) if pieces else data
