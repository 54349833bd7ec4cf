"""Finds the secrets in a text, replaces them with placeholders, and puts them back.

A secret is recognised in one of five ways: it is the value of a secret environment variable, it has
a well-known shape (`shapes.py`), it stands under a telling name (`named.py`), it matches one of the
user's patterns (`patterns.py`), or it is in one of the user's fields (`fields.py`).

Most secrets are then added to `KnownSecrets`. From that moment they are also found where nothing
gives them away, such as in a model's prose, or encoded in base64.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial

from runback.core.credentials import REDACTED, is_secret_variable
from runback.core.redaction import named, shapes, streams
from runback.core.redaction.encodings import EncodedForm, Replacement, replace_encoded
from runback.core.redaction.escapes import escaped_forms, json_escaped
from runback.core.redaction.keywords import any_of
from runback.core.redaction.known import MIN_DISTINCTIVE_LENGTH, KnownSecrets
from runback.core.redaction.patterns import Patterns
from runback.core.redaction.placeholders import (
    ENCODED_MARKERS,
    MARKER_KEYWORDS,
    PLACEHOLDER,
    has_encoded_marker,
    has_marker,
    placeholder_for,
    variable_placeholder,
)
from runback.core.redaction.spans import Span, merge_spans
from runback.core.settings import Redaction
from runback.core.values.nodes import Tree

ENCODING_KEYWORDS = ("data:{", "data: {", '"$runback":"byte', '"$runback":"str"')
"""These start an event stream or base64 bytes, in which a secret's keyword may not be visible."""

_FIXED_KEYWORDS = (*named.KEYWORDS, *shapes.KEYWORDS, *MARKER_KEYWORDS, *ENCODING_KEYWORDS)

_MIN_PASSWORD_LENGTH = 6
_MIN_WORD_LENGTH = 3
_MIN_NUMBER_LENGTH = 6
_MAX_NAMED_SECRETS = 128
"""Every known secret is searched for in all text, so a whole table of passwords would be too slow.
Beyond this number, a password is redacted only where it stands under its field's name."""

_FILE_PATH = re.compile(r"[/~](?:[\w.-]*/)*[\w.-]{,30}\.\w{,5}|/\w{,5}/[\w./-]*")
_PLAIN_WORD = re.compile(r"[A-Za-z]{,11}")
_PASSWORD_VARIABLE = re.compile(r"(?i)(?:passw(?:or)?d|passphrase|secret|_pass|_pwd)_?\d*$")
_WORD = re.compile(r"""[^\s"'`]+""")
_QUOTATION = re.compile(r"""(?=(["'`])(.{1,128}?)\1)""")


class SecretFinder:
    def __init__(self, rules: Redaction) -> None:
        self.known = KnownSecrets()
        self.variables: set[str] = set()
        """The names of the environment variables that hold secrets."""
        self._rules = rules
        self._patterns = Patterns(rules.patterns) if rules.patterns else None
        self._cursors: set[str] = set()
        """Pagination tokens, which are left as they are under any name."""
        self._named_count = 0

    def read_environment(self, environment: Mapping[str, str]) -> None:
        """Learns the values of the variables that hold secrets."""
        rules = self._rules
        for name in sorted(environment, reverse=True):
            is_listed = name in rules.variables
            is_checked = rules.credentials and name not in rules.keep
            if not is_listed and not (is_checked and is_secret_variable(name)):
                continue
            value = environment[name].strip()
            if value == variable_placeholder(name):
                # A replay sets a variable that it lacks to the variable's own placeholder.
                for suffix in escaped_forms(value):
                    self.known.by_placeholder[variable_placeholder(name + suffix)] = value
            elif _is_distinctive(value) or (is_listed and len(value) >= _MIN_WORD_LENGTH):
                self.variables.add(name)
                self.known.add_variable(name, value, is_whole_word=False)
            elif _PASSWORD_VARIABLE.search(name) and _is_long_password(value):
                self.variables.add(name)
                self.known.add_variable(name, value, is_whole_word=True)

    def is_clearly_clean(self, encoded: str) -> bool:
        """A quick test of JSON text. If it is true, a full search would find and learn nothing."""
        if self._patterns or _fixed_keywords().search(encoded):
            return False
        return not any(map(encoded.__contains__, self.known.keywords))

    def may_be_in(self, encoded: str) -> bool:
        """Whether the strings in this JSON text have to be redacted one by one.

        This also learns the credentials that can be recognised only in the whole text, because
        the field's name and its value are separate strings.
        """
        if self.is_clearly_clean(encoded):
            return False
        if self._rules.credentials:
            has_names = named.may_hold_named_value(encoded)
            if has_names:
                self._remember_cursors(encoded, list(named.named_values(encoded)))
            has_shapes = self._learn_shapes(encoded, is_json=True)
            if has_names or has_shapes:
                return True
        if self._patterns or has_marker(encoded):
            return True
        return any(map(encoded.__contains__, self.known.keywords))

    def redact(self, text: str, field: str = "") -> str:
        """Replaces the secrets in a text. `field` is the name of the text's field, if any."""
        if self._is_secret_field(field, text):
            self._learn_named(text)
            return self.known.placeholder(text)
        is_stream = bool(streams.is_stream(text))
        if is_stream:
            text = self._redact_across_chunks(text)
        if shapes.is_opaque(field, text):
            spans = merge_spans(self.known.find(text, with_whole_words=False))
        else:
            spans = self._find(text, is_stream=is_stream)
        if spans:
            text = self._replace_spans(text, spans)
        if len(text) > MIN_DISTINCTIVE_LENGTH:
            for form in self.known.encoded_forms:
                if form.search(text):
                    text = replace_encoded(text, form, partial(self._redact_encoded, form))
        return text

    def peek(self, text: str) -> list[Span]:
        """Returns the spans of the secrets in an unfinished text. It learns none of them, because
        the last one may not be whole yet."""
        if self.is_clearly_clean(text):
            return []
        spans = list(self.known.find(text))
        if self._patterns:
            spans += self._patterns.find(text)
        if self._rules.credentials:
            for name, kind, start, end in named.named_values(text):
                if self._is_credential(name, kind, text[start:end]):
                    spans.append((start, end))
            for secret in shapes.credentials_in(text):
                spans += [found.span() for found in re.finditer(re.escape(secret), text)]
        return merge_spans(spans)

    def add_credential(self, secret: str) -> None:
        if self._rules.credentials and secret not in self.known and _is_distinctive(secret):
            self.known.add(secret)

    def redact_field(self, value: Tree) -> str:
        """Returns the placeholder for a field's whole value, which is a secret from now on."""
        if type(value) is not str:
            placeholder = placeholder_for(value)
            text = json.dumps(value)
            self.known.by_placeholder[placeholder] = text
            if len(text) >= _MIN_NUMBER_LENGTH:
                self.known.add_exact(text, placeholder, is_whole_word=True)
            return placeholder
        if not value or PLACEHOLDER.fullmatch(value):
            return value
        if len(value) >= _MIN_WORD_LENGTH:
            is_whole_word = value.isalnum() or len(value) < MIN_DISTINCTIVE_LENGTH
            self.known.add(value, is_whole_word=is_whole_word)
        return self.known.placeholder(value)

    def restore(self, text: str, missing: list[str]) -> str:
        """Puts the secrets back. A placeholder whose secret is unknown is added to `missing`."""
        secrets = self.known.by_placeholder

        def secret_for(match: re.Match[str]) -> str:
            placeholder = match[0]
            if placeholder not in secrets:
                missing.append(placeholder)
            return secrets.get(placeholder, placeholder)

        restore_plain = partial(PLACEHOLDER.sub, secret_for)
        text = restore_plain(text)
        if has_encoded_marker(text):
            for form in ENCODED_MARKERS:
                text = replace_encoded(text, form, partial(form.rewrite, change=restore_plain))
        return text

    def recover(self, placeholders: set[str], text: str) -> None:
        """Looks among the words of a text for the secrets behind these placeholders.

        A password that a model passed to a tool is usually in the prompt that the agent wrote.
        """
        quotations = [match[2] for match in _QUOTATION.finditer(text)]
        for word in {text, *_WORD.findall(text), *quotations}:
            value = re.split("[=:]", word, maxsplit=1)[-1]
            for guess in {word, word[:-1], word.strip(".,;:!?()<>[]*"), value, value[:-1]}:
                for form in {guess, json_escaped(guess)}:
                    placeholder = placeholder_for(form)
                    if placeholder in placeholders:
                        self.known.by_placeholder[placeholder] = form
                        self._learn_named(guess)

    def substitute(self, recorded: str, live: str) -> None:
        """Gives the `recorded` placeholder the secret behind `live`, if its own is unknown."""
        secrets = self.known.by_placeholder
        if recorded not in secrets and secrets.get(live):
            self.known.add_exact(secrets[live], recorded, is_whole_word=True)

    def learn_token(self, token: str, placeholder: str) -> str:
        if self.known.is_variable(token):
            return self.known.placeholder(token)
        if len(token) >= _MIN_WORD_LENGTH:
            is_whole_word = not _is_distinctive(token)
            self.known.add(token, is_whole_word=is_whole_word)
            self.known.add_exact(token, placeholder, is_whole_word=is_whole_word)
        return placeholder

    def _find(self, text: str, *, is_stream: bool = False) -> list[Span]:
        """Returns the secrets' spans in order, without overlaps. Placeholders are not searched."""
        spans = []
        if self._rules.credentials:
            spans += self._find_named(text)
            self._learn_shapes(text)
        pattern_spans: list[Span] = []
        pieces = PLACEHOLDER.split(text) if REDACTED in text else [text]
        offset = 0
        for index, piece in enumerate(pieces):
            # The pieces at odd indices are placeholders.
            if index % 2 == 0:
                for start, end in self.known.find(piece):
                    spans.append((offset + start, offset + end))
                if self._patterns:
                    for start, end in self._patterns.find(piece):
                        pattern_spans.append((offset + start, offset + end))
            offset += len(piece)
        if pattern_spans:
            opaque_fields = shapes.OpaqueFields(text)
            spans += [span for span in pattern_spans if span[0] not in opaque_fields]
        if is_stream:
            spans = [
                (start, end)
                for start, end in spans
                if text[start:end] in self.known or not streams.is_bare_number(text, start, end)
            ]
        return merge_spans(spans)

    def _find_named(self, text: str) -> list[Span]:
        named_values = list(named.named_values(text))
        self._remember_cursors(text, named_values)
        spans = []
        for name, kind, start, end in named_values:
            value = text[start:end]
            if self._is_credential(name, kind, value):
                spans.append((start, end))
                with suppress(ValueError):
                    value = json.loads(f'"{value}"')
                self._learn_named(value)
        return spans

    def _replace_spans(self, text: str, spans: list[Span]) -> str:
        pieces = []
        position = 0
        for start, end in spans:
            pieces += [text[position:start], self.known.placeholder(text[start:end])]
            position = end
        pieces.append(text[position:])
        return "".join(pieces)

    def _redact_across_chunks(self, stream: str) -> str:
        """Redacts the secrets that an event stream splits over several events."""
        if not self.may_be_in(streams.joined_chunks(stream)):
            return stream

        def replacements(text: str) -> list[Replacement]:
            # A secret is restored into the stream's raw text, so its placeholder has to stand for
            # the JSON-escaped form.
            return [
                (start, end, self.known.placeholder(json_escaped(text[start:end])))
                for start, end in self._find(text)
            ]

        return streams.EventStream(stream).replace(replacements)

    def _redact_encoded(self, form: EncodedForm, match: re.Match[str]) -> Replacement:
        """Decodes the base64 or hex around a match, redacts it, and encodes it again.

        If restoring would not give back the same characters, as with base64 that has line breaks,
        the matched characters get a placeholder of their own instead.
        """

        def redact_decoded(decoded: str) -> str:
            return self._replace_spans(decoded, merge_spans(self.known.find(decoded)))

        if replacement := form.rewrite(match, redact_decoded):
            start, end, new = replacement
            old = match.string[start:end]
            if new == old or self.restore(new, []) == old:
                return replacement
        return match.start(), match.end(), self.known.placeholder(match[0])

    def _is_secret_field(self, field: str, value: str) -> bool:
        if not field or not self._rules.credentials:
            return False
        if named.is_password_in_pwd(field, value):
            return self._is_credential(field, "password", value)
        kind = named.kind_of(field)
        return named.is_plausible(kind, value) and self._is_credential(field, kind, value)

    def _is_credential(self, name: str, kind: named.Kind, value: str) -> bool:
        return kind != "cursor" and name not in self._rules.keep and value not in self._cursors

    def _remember_cursors(self, text: str, named_values: list[named.NamedValue]) -> None:
        for _, kind, start, end in named_values:
            if kind == "cursor":
                self._cursors.add(text[start:end])

    def _learn_named(self, value: str) -> None:
        if value in self.known or self._named_count >= _MAX_NAMED_SECRETS:
            return
        is_distinctive = _is_distinctive(value)
        if is_distinctive or _is_long_password(value):
            self._named_count += 1
            self.known.add(value, is_whole_word=value.isdigit() or not is_distinctive)

    def _learn_shapes(self, text: str, *, is_json: bool = False) -> bool:
        """Learns the credentials that have a well-known shape. Returns whether the text has any."""
        credentials = shapes.credentials_in(text)
        logins = shapes.basic_logins(text)
        for token, login in logins.items():
            user, _, password = login.partition(":")
            # If the token is built from a variable, only the variable's value inside the token is
            # redacted. That lets the run replay with another key.
            has_variable = self.known.is_variable(user) or self.known.is_variable(password)
            if has_variable or REDACTED in login:
                credentials = [secret for secret in credentials if secret != token]
            else:
                credentials.append(token)
            if not self.known.is_variable(user):
                self._learn_named(password)
        for escaped in credentials:
            secret = re.sub(r"\\+/", "/", escaped)
            # A secret with JSON escapes is learned later, when its decoded string is redacted.
            is_still_escaped = is_json and "\\" in secret
            if secret not in self._cursors and not is_still_escaped:
                self.known.add(secret)
        return bool(credentials or logins)


@cache
def _fixed_keywords() -> re.Pattern[str]:
    return any_of(_FIXED_KEYWORDS)


def _is_distinctive(value: str) -> bool:
    """Whether a value is unusual enough to be redacted wherever it occurs."""
    if len(value) < MIN_DISTINCTIVE_LENGTH or REDACTED in value:
        return False
    return not _PLAIN_WORD.fullmatch(value) and not _FILE_PATH.fullmatch(value)


def _is_long_password(value: str) -> bool:
    """Whether a password is long enough to be redacted wherever it occurs as a whole word."""
    if len(value) < _MIN_PASSWORD_LENGTH:
        return False
    return named.is_plausible("password", value) and not _FILE_PATH.fullmatch(value)
