"""The secrets that one process knows of, and their places in a text."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from runback.core.codec import Tree
from runback.core.credentials import REDACTED, is_secret_variable
from runback.core.redaction import named, shapes, streams
from runback.core.redaction.encodings import Spelling, replace_encoded, spellings_of
from runback.core.redaction.patterns import Patterns
from runback.core.redaction.placeholders import (
    ENCODED_MARKS,
    PLACEHOLDER,
    has_encoded_mark,
    has_marker,
    placeholder_for,
    variable_placeholder,
)
from runback.core.redaction.spellings import escaped_forms, however_escaped, in_json
from runback.core.settings import Redaction

_SHORTEST_VARIABLE = 8
_SHORTEST_PASSWORD = 6
_SHORTEST_WORD = 3
_SHORTEST_NUMBER = 6
_LONGEST_ESCAPED = 256
_MAX_NAMED = 128
"""Each known secret is looked for in all text. Of a whole table of passwords, the rest are taken
out only where their field's name stands."""
_PATH = re.compile(r"[/~](?:[\w.-]*/)*[\w.-]{,30}\.\w{,5}|/\w{,5}/[\w./-]*")
_PLAIN_WORD = re.compile(r"[A-Za-z]{,11}")
_PASSWORD_VARIABLE = re.compile(r"(?i)(?:passw(?:or)?d|passphrase|secret|_pass|_pwd)_?\d*$")
_AFTER_ESCAPE = re.compile(r"(?:\\[nrt]|\\u\w{4}|%(?:25)?[0-9A-Fa-f]{2})\Z")
_WORD = re.compile(r"""[^\s"'`]+""")
_QUOTATION = re.compile(r"""(?=(["'`])(.{1,128}?)\1)""")


class _Known(NamedTuple):
    placeholder: str
    sign: str
    """A part of it that no spelling in JSON changes."""
    is_word: bool
    """Whether it counts only where it stands alone: a name may be the start of another word."""


def _is_recognisable(value: str) -> bool:
    """Whether a value is odd enough to be taken out wherever it turns up."""
    is_odd = len(value) >= _SHORTEST_VARIABLE and not _PLAIN_WORD.fullmatch(value)
    return is_odd and not _PATH.fullmatch(value) and REDACTED not in value


def _is_password(value: str) -> bool:
    """Whether a password is long enough to be taken out wherever it stands alone."""
    is_long = len(value) >= _SHORTEST_PASSWORD
    return is_long and named.fits("password", value) and not _PATH.fullmatch(value)


class Secrets:
    def __init__(self, rules: Redaction) -> None:
        self._rules = rules
        self._patterns = Patterns(rules.patterns)
        self._known: dict[str, _Known] = {}
        self._escapable: dict[str, _Known] = {}
        """Those with characters that a URL or JSON may escape."""
        self._encoded: tuple[Spelling, ...] = ()
        self._signs: frozenset[str] = frozenset()
        self._cursors: set[str] = set()
        """Page tokens, which stay as they are under any name."""
        self._named_count = 0
        self.values: dict[str, str] = {}
        """What each placeholder stands for, as far as that is known here."""
        self.variables: set[str] = set()
        self.news: list[str] = []
        """The signs of the secrets that became known, or got another placeholder, since this was
        last emptied."""

    def see(self, environment: Mapping[str, str]) -> None:
        """Takes note of the variables that hold secrets."""
        rules = self._rules
        for name in sorted(environment, reverse=True):
            value, is_named = environment[name].strip(), name in rules.variables
            is_checked = rules.credentials and name not in rules.keep
            if not (is_named or (is_checked and is_secret_variable(name))):
                continue
            if value == variable_placeholder(name):
                for form in escaped_forms(value):
                    self.values[variable_placeholder(name + form)] = value
            elif _is_recognisable(value) or (is_named and len(value) >= _SHORTEST_WORD):
                self._add_variable(name, value, is_word=False)
            elif _PASSWORD_VARIABLE.search(name) and _is_password(value):
                self._add_variable(name, value, is_word=True)

    def _add_variable(self, name: str, value: str, *, is_word: bool) -> None:
        self.variables.add(name)
        forms = {variable_placeholder(name + form): s for form, s in escaped_forms(value).items()}
        self.values.update(forms)
        # A recording that lacked the variable may have told the secret by its looks.
        self.values[placeholder_for(value)] = value
        for spelt, placeholder in {spelt: each for each, spelt in forms.items()}.items():
            self._add(spelt, placeholder, is_word)
        self._add_encodings(value)

    def learn(self, secret: str, *, is_word: bool = False) -> None:
        if secret not in self._known:
            for spelt in dict.fromkeys(escaped_forms(secret).values()):
                self._add(spelt, placeholder_for(spelt), is_word)
            self._add_encodings(secret)

    def recover(self, lost: set[str], text: str) -> None:
        """Looks among a text's words for the secrets behind these placeholders. A password that a
        model passed to a tool is usually one that it was told."""
        words = {text, *_WORD.findall(text), *(found[2] for found in _QUOTATION.finditer(text))}
        for word in words:
            value = re.split("[=:]", word, maxsplit=1)[-1]
            for guess in {word, word[:-1], word.strip(".,;:!?()<>[]*"), value, value[:-1]}:
                for spelt in {guess, in_json(guess)}:
                    if placeholder_for(spelt) in lost:
                        self.values[placeholder_for(spelt)] = spelt
                        self._learn_named(guess)

    def stand_in(self, lost: str, found: str) -> None:
        """The secret behind one placeholder goes by the other from now on."""
        if lost not in self.values and (secret := self.values.get(found)):
            self._add(secret, lost, is_word=True)

    def hide(self, leaf: Tree) -> str:
        """The placeholder for the whole of a field, whose value is a secret from now on."""
        if type(leaf) is not str:
            placeholder, text = placeholder_for(leaf), json.dumps(leaf)
            self.values[placeholder] = text
            if len(text) >= _SHORTEST_NUMBER:
                self._add(text, placeholder, is_word=True)
            return placeholder
        if not leaf or PLACEHOLDER.fullmatch(leaf):
            return leaf
        if len(leaf) >= _SHORTEST_WORD:
            self.learn(leaf, is_word=leaf.isalnum() or len(leaf) < _SHORTEST_VARIABLE)
        return self._placeholder(leaf)

    def may_be_in(self, encoded: str) -> bool:
        """For JSON. It is here that a credential is told by the name of its field."""
        if self._rules.credentials:
            has_names = named.may_hold_named(encoded)
            if has_names:
                self._note_cursors(encoded, list(named.named_values(encoded)))
            if self._learn_shapes(encoded, is_json=True) or has_names:
                return True
        if self._patterns or has_marker(encoded):
            return True
        return any(map(encoded.__contains__, self._signs))

    def without(self, text: str, field: str = "") -> str:
        """`field` is the name under which the text stands, if it has one."""
        if self._is_secret_field(field, text):
            self._learn_named(text)
            return self._placeholder(text)
        if is_stream := bool(streams.is_stream(text)):
            text = self._without_split(text)
        if shapes.is_opaque(field, text):
            places = _merged(self._known_spans(text, with_words=False))
        else:
            places = self._places(text, is_stream)
        pieces, done = [], 0
        for start, end in places:
            pieces += [text[done:start], self._placeholder(text[start:end])]
            done = end
        text = "".join([*pieces, text[done:]]) if pieces else text
        if len(text) > _SHORTEST_VARIABLE:
            for spelling in self._encoded:
                if spelling.search(text):
                    text = replace_encoded(text, spelling, partial(self._hide_encoded, spelling))
        return text

    def refilled(self, text: str, left: list[str]) -> str:
        """The text with its secrets put back. The placeholders that remain are added to `left`."""

        def secret(found: re.Match[str]) -> str:
            if found[0] not in self.values:
                left.append(found[0])
            return self.values.get(found[0], found[0])

        refill = partial(PLACEHOLDER.sub, secret)
        text = refill(text)
        for spelling in ENCODED_MARKS if has_encoded_mark(text) else ():
            text = replace_encoded(text, spelling, partial(spelling.rewrite, change=refill))
        return text

    def _hide_encoded(self, spelling: Spelling, found: re.Match[str]) -> tuple[int, int, str]:
        """Base64 that would not come back exactly as it was, such as with line breaks, gets a
        placeholder for the encoded characters instead."""

        def hide(decoded: str) -> str:
            for start, end in reversed(_merged(self._known_spans(decoded))):
                decoded = decoded[:start] + self._placeholder(decoded[start:end]) + decoded[end:]
            return decoded

        if rewritten := spelling.rewrite(found, hide):
            start, end, new = rewritten
            old = found.string[start:end]
            if new == old or self.refilled(new, []) == old:
                return rewritten
        return found.start(), found.end(), self._placeholder(found[0])

    def _is_secret_field(self, field: str, value: str) -> bool:
        if self._rules.credentials and named.is_password_in_pwd(field, value):
            return self._is_credential(field, "password", value)
        kind = named.kind_of(field) if field and self._rules.credentials else ""
        return named.fits(kind, value) and self._is_credential(field, kind, value)

    def _is_credential(self, name: str, kind: named.Kind, value: str) -> bool:
        return kind != "cursor" and name not in self._rules.keep and value not in self._cursors

    def _note_cursors(self, text: str, found: list[named.Named]) -> None:
        self._cursors.update(text[start:end] for _, kind, start, end in found if kind == "cursor")

    def _learn_named(self, value: str) -> None:
        if value in self._known or self._named_count >= _MAX_NAMED:
            return
        if _is_recognisable(value) or _is_password(value):
            self._named_count += 1
            self.learn(value, is_word=value.isdigit() or not _is_recognisable(value))

    def _learn_shapes(self, text: str, *, is_json: bool = False) -> bool:
        """Returns whether the text has any."""
        found, logins = shapes.credentials_in(text), shapes.basic_logins(text)
        for token, login in logins.items():
            user, _, password = login.partition(":")
            # Hiding only the variable inside lets the run replay under another key.
            if REDACTED in login or any(map(self._is_variable, (user, password))):
                found = [secret for secret in found if secret != token]
            else:
                found.append(token)
            if not self._is_variable(user):
                self._learn_named(password)
        for secret in found:
            secret = re.sub(r"\\+/", "/", secret)
            if secret not in self._cursors and not (is_json and "\\" in secret):
                self.learn(secret)
        return bool(found or logins)

    def _is_variable(self, text: str) -> bool:
        return text in self._known and self._known[text].placeholder.endswith("~")

    def _named_spans(self, text: str) -> list[tuple[int, int]]:
        found = list(named.named_values(text))
        self._note_cursors(text, found)
        spans = []
        for name, kind, start, end in found:
            value = text[start:end]
            if self._is_credential(name, kind, value):
                spans.append((start, end))
                with suppress(ValueError):
                    value = json.loads(f'"{value}"')
                self._learn_named(value)
        return spans

    def _without_split(self, stream: str) -> str:
        def find(text: str) -> list[streams.Replacement]:
            # It is put back into the stream as it is stored, and so has to be spelt for JSON.
            return [
                (start, end, self._placeholder(in_json(text[start:end])))
                for start, end in self._places(text)
            ]

        is_suspect = self.may_be_in(streams.joined_chunks(stream))
        return streams.Stream(stream).replaced(find) if is_suspect else stream

    def _places(self, text: str, is_stream: bool = False) -> list[list[int]]:
        """Of the secrets, in order and apart. The placeholders that it has already are none."""
        spans = []
        if self._rules.credentials:
            spans += self._named_spans(text)
            self._learn_shapes(text)
        guesses: list[tuple[int, int]] = []
        offset = 0
        for index, piece in enumerate(PLACEHOLDER.split(text) if REDACTED in text else [text]):
            if index % 2 == 0:
                found = self._known_spans(piece)
                spans += [(offset + start, offset + end) for start, end in found]
                found = self._patterns.spans(piece) if self._patterns else []
                guesses += [(offset + start, offset + end) for start, end in found]
            offset += len(piece)
        if guesses:
            opaque = shapes.OpaqueFields(text)
            spans += [span for span in guesses if span[0] not in opaque]
        if is_stream:
            spans = [span for span in spans if not self._is_only_a_number(text, *span)]
        return _merged(spans)

    def _is_only_a_number(self, stream: str, start: int, end: int) -> bool:
        return stream[start:end] not in self._known and streams.is_bare_number(stream, start, end)

    def _known_spans(self, text: str, *, with_words: bool = True) -> list[tuple[int, int]]:
        spans = []
        for secret, known in self._known.items():
            start = text.find(secret)
            while start >= 0:
                end = start + len(secret)
                if not known.is_word or (with_words and _stands_alone(text, start, end)):
                    spans.append((start, end))
                start = text.find(secret, end)
        for secret, known in self._escapable.items() if "%" in text or "\\" in text else ():
            if known.sign in text:
                spans += [found.span() for found in however_escaped(secret).finditer(text)]
        return spans

    def _placeholder(self, secret: str) -> str:
        if known := self._known.get(secret):
            return known.placeholder
        self.values[placeholder := placeholder_for(secret)] = secret
        return placeholder

    def _add(self, secret: str, placeholder: str, is_word: bool = False) -> None:
        sign = max(re.findall(r"[A-Za-z0-9_-]+", secret), key=len, default="")
        if self._known.get(secret) != (known := _Known(placeholder, sign, is_word)):
            # A new dict, because a thread that prints may be going through the old one.
            self._known = self._known | {secret: known}
            self._add_signs([sign])
        self.values[placeholder] = secret

    def _add_encodings(self, secret: str) -> None:
        """A short secret would turn up by chance in other base64."""
        known = self._known[secret]
        if len(secret) < _SHORTEST_VARIABLE:
            return
        if not (known.is_word or secret.isalnum()) and len(secret) <= _LONGEST_ESCAPED:
            self._escapable = self._escapable | {secret: known}
        spellings = spellings_of(secret)
        if all(spellings[0].characters != each.characters for each in self._encoded):
            self._encoded += tuple(spellings)
            self._add_signs([sign for spelling in spellings for sign in spelling.signs])

    def _add_signs(self, signs: list[str]) -> None:
        self._signs = self._signs.union(signs)
        self.news += signs


def _merged(spans: list[tuple[int, int]]) -> list[list[int]]:
    places: list[list[int]] = []
    for start, end in sorted(spans):
        if places and start < places[-1][1]:
            places[-1][1] = max(places[-1][1], end)
        elif start < end:
            places.append([start, end])
    return places


def _stands_alone(text: str, start: int, end: int) -> bool:
    before = (
        "" if _AFTER_ESCAPE.search(text[max(start - 6, 0) : start]) else text[start - 1 : start]
    )
    return not (_joins(before) or _joins(text[end : end + 1]))


def _joins(character: str) -> bool:
    """Scripts without capitals, such as Chinese, may have nothing between their words."""
    return character.isdigit() or character.lower() != character.upper()
