"""The secrets that this process knows, and the ways to find each of them in a text."""

from __future__ import annotations

import re
from typing import NamedTuple

from runback.core.redaction.encodings import EncodedForm, encoded_forms
from runback.core.redaction.escapes import any_escaping_pattern, escaped_forms
from runback.core.redaction.placeholders import placeholder_for, variable_placeholder
from runback.core.redaction.spans import Span

MIN_DISTINCTIVE_LENGTH = 8
"""A shorter secret would turn up by chance inside other words, or in base64."""

_MAX_ESCAPABLE_LENGTH = 256
_UNESCAPED_RUN = re.compile(r"[A-Za-z0-9_-]+")
_ENDS_WITH_ESCAPE = re.compile(r"(?:\\[nrt]|\\u\w{4}|%(?:25)?[0-9A-Fa-f]{2})\Z")


class _Secret(NamedTuple):
    placeholder: str
    keyword: str
    """The longest part of the secret that JSON and URLs never escape."""
    is_whole_word: bool
    """Whether the secret counts only as a whole word. The name "Ann" is not in "Annual"."""


class KnownSecrets:
    """A thread that prints may read the collections here while another thread adds a secret. So a
    collection that is iterated is replaced, and never changed in place."""

    def __init__(self) -> None:
        self._secrets: dict[str, _Secret] = {}
        self._escapable: dict[str, _Secret] = {}
        """The secrets with characters that a URL or JSON may escape."""
        self.encoded_forms: tuple[EncodedForm, ...] = ()
        """How the secrets look in base64 and in hex."""
        self.keywords: frozenset[str] = frozenset()
        """A text that holds a known secret, in any form, holds one of these."""
        self.new_keywords: list[str] = []
        """The keywords of secrets that are new or have a new placeholder. `Redactor` drains it."""
        self.by_placeholder: dict[str, str] = {}
        """The secret behind each placeholder, as far as this process knows."""

    def __contains__(self, text: str) -> bool:
        return text in self._secrets

    def is_variable(self, text: str) -> bool:
        """Whether the text is the value of a secret environment variable."""
        return text in self._secrets and self._secrets[text].placeholder.endswith("~")

    def add(self, secret: str, *, is_whole_word: bool = False) -> None:
        """Adds a secret in all of its escaped and encoded forms, unless it is known."""
        if secret in self._secrets:
            return
        for form in dict.fromkeys(escaped_forms(secret).values()):
            self.add_exact(form, placeholder_for(form), is_whole_word=is_whole_word)
        self._add_encoded_forms(secret)

    def add_variable(self, name: str, value: str, *, is_whole_word: bool) -> None:
        """Adds a variable's value, with placeholders that name the variable and the escaping."""
        forms = {
            variable_placeholder(name + suffix): form
            for suffix, form in escaped_forms(value).items()
        }
        self.by_placeholder.update(forms)
        # A run that was recorded without the variable may have recognised the value by its shape.
        self.by_placeholder[placeholder_for(value)] = value
        placeholder_by_form = {form: placeholder for placeholder, form in forms.items()}
        for form, placeholder in placeholder_by_form.items():
            self.add_exact(form, placeholder, is_whole_word=is_whole_word)
        self._add_encoded_forms(value)

    def add_exact(self, text: str, placeholder: str, *, is_whole_word: bool) -> None:
        """Adds one form of a secret, or gives a known form another placeholder."""
        keyword = max(_UNESCAPED_RUN.findall(text), key=len, default="")
        secret = _Secret(placeholder, keyword, is_whole_word)
        if self._secrets.get(text) != secret:
            self._secrets = self._secrets | {text: secret}
            self._add_keywords([keyword])
        self.by_placeholder[placeholder] = text

    def placeholder(self, text: str) -> str:
        """Returns the placeholder for a text, and remembers how to restore the text."""
        if secret := self._secrets.get(text):
            return secret.placeholder
        placeholder = placeholder_for(text)
        self.by_placeholder[placeholder] = text
        return placeholder

    def find(self, text: str, *, with_whole_words: bool = True) -> list[Span]:
        """Returns the spans of the known secrets in a text, unordered and possibly overlapping."""
        spans = []
        for form, secret in self._secrets.items():
            if secret.is_whole_word and not with_whole_words:
                continue
            start = text.find(form)
            while start >= 0:
                end = start + len(form)
                if not secret.is_whole_word or _is_whole_word(text, start, end):
                    spans.append((start, end))
                start = text.find(form, end)
        if "%" in text or "\\" in text:
            for form, secret in self._escapable.items():
                if secret.keyword in text:
                    spans += [match.span() for match in any_escaping_pattern(form).finditer(text)]
        return spans

    def _add_encoded_forms(self, text: str) -> None:
        if len(text) < MIN_DISTINCTIVE_LENGTH:
            return
        secret = self._secrets[text]
        is_escapable = not secret.is_whole_word and not text.isalnum()
        if is_escapable and len(text) <= _MAX_ESCAPABLE_LENGTH:
            self._escapable = self._escapable | {text: secret}
        forms = encoded_forms(text)
        if all(forms[0].characters != known.characters for known in self.encoded_forms):
            self.encoded_forms += tuple(forms)
            self._add_keywords([keyword for form in forms for keyword in form.keywords])

    def _add_keywords(self, keywords: list[str]) -> None:
        self.keywords = self.keywords.union(keywords)
        self.new_keywords += keywords


def _is_whole_word(text: str, start: int, end: int) -> bool:
    if _is_word_character(text[end : end + 1]):
        return False
    # The last character of an escape, such as the `n` of `\n`, is not part of a word.
    if _ENDS_WITH_ESCAPE.search(text[max(start - 6, 0) : start]):
        return True
    return not _is_word_character(text[start - 1 : start])


def _is_word_character(character: str) -> bool:
    """False for scripts without capitals, such as Chinese, which may not separate their words."""
    return character.isdigit() or character.lower() != character.upper()
