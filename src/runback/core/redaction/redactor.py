"""The only way for what an agent sent or received to become a stored value, and the way back."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Container, Mapping
from typing import Any

from runback.core.redaction.fields import FieldPaths
from runback.core.redaction.incremental import IncrementalRedactor
from runback.core.redaction.json_strings import (
    apply_edits,
    edit_and_decompress,
    find_edits,
    strings_in,
)
from runback.core.redaction.open_streams import SplitSecrets
from runback.core.redaction.placeholders import (
    NUMBER_PREFIX,
    PLACEHOLDER,
    placeholder_for,
    placeholders,
)
from runback.core.redaction.secrets import SecretFinder
from runback.core.settings import Redaction
from runback.core.values.hashing import REDACTED, Value
from runback.core.values.nodes import Encoded, Tree, parse, serialise
from runback.core.values.rope import Rope

_SMALL_BYTES = 512
"""Up to this size, a look for keywords is cheaper than the caches of a full search."""
_MAX_RECENT_INPUTS = 4


class Redactor:
    """Redacts and restores the values of one run.

    Where a method takes `part`, that is the part of the step which the value is, such as `input` or
    `output`. The user's redaction paths can start with it.
    """

    def __init__(
        self, rules: Redaction, environment: Callable[[], Mapping[str, str] | None]
    ) -> None:
        """`environment` returns the variables, or None if they have not changed."""
        self._environment = environment
        self._finder = SecretFinder(rules)
        self._incremental = IncrementalRedactor(self._finder)
        self._field_paths = FieldPaths(rules.paths) if rules.paths else None
        self._recent_inputs: deque[Rope] = deque(maxlen=_MAX_RECENT_INPUTS)
        """Unredacted inputs, in which the secret behind a placeholder may be found again."""
        self._searched_for: set[str] = set()
        """The placeholders whose secrets have already been searched for in those inputs."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the environment variables whose values are redacted."""
        self._read_environment()
        return tuple(sorted(self._finder.variables))

    def add_credential(self, secret: str) -> None:
        """Redacts from now on a credential that a library found outside the environment."""
        self._read_environment()
        self._finder.add_credential(secret)

    def redact_rope(self, rope: Rope, part: str = "") -> tuple[Rope, str]:
        """Returns an encoded value without its secrets, and the state for its `Ref`."""
        self._read_environment()
        if part == "input":
            self._recent_inputs.append(rope)
        if self._field_paths:
            rope = self._redact_fields(self._field_paths, rope, part)
        parts = rope.parts
        is_small = rope.size <= _SMALL_BYTES
        if is_small and self._finder.is_clearly_clean(b"".join(parts).decode("latin-1")):
            return rope, ""
        results = self._incremental.redact(parts)
        if not any(results):
            return rope, ""
        return Rope([new or old for new, old in zip(results, parts, strict=True)]), REDACTED

    def pass_input(self, rope: Rope) -> None:
        """Notes an input that needs no redaction. A secret may still be recovered from it."""
        self._recent_inputs.append(rope)

    def redact_value(self, encoded: Encoded, part: str = "") -> Value:
        rope, state = self.redact_rope(Rope([encoded.data]), part)
        return Value.of(Encoded(bytes(rope), encoded.unserializable), state=state)

    def redact_data(self, data: bytes, part: str = "") -> bytes:
        rope, _ = self.redact_rope(Rope([data]), part)
        return bytes(rope)

    def redact_text(self, text: str) -> str:
        self._read_environment()
        return self._finder.redact(text)

    def follow_stream(self) -> SplitSecrets:
        self._read_environment()
        return SplitSecrets(self._finder.peek)

    def redact_labels(self, labels: Mapping[str, Any]) -> dict[str, Any]:
        """Redacts tags and the like. A label is replaced whole, so it can still be looked up."""
        redacted = dict(labels)
        for name, label in labels.items():
            if type(label) is str and self.redact_text(label) != label:
                redacted[name] = placeholder_for(label)
        return redacted

    def restore(self, data: bytes) -> tuple[bytes, list[str]]:
        """Returns an encoded value with its secrets put back, and the placeholders that remain."""
        self._read_environment()
        restored, missing = self._restore_known(data)
        newly_missing = set(missing) - self._searched_for
        if not newly_missing:
            return restored, missing
        self._searched_for |= newly_missing
        texts = {text for rope in list(self._recent_inputs) for text in strings_in(bytes(rope))}
        for text in texts:
            self._finder.recover(newly_missing, text)
        return self._restore_known(data)

    def restore_text(self, text: str) -> str:
        self._read_environment()
        return self._finder.restore(text, [])

    def revealed(self, tree: Tree) -> Tree:
        """Returns a value with its known secrets put back and its bytes decompressed.

        The result is only for comparing two values that were redacted under different rules.
        """
        self._read_environment()
        data = edit_and_decompress(serialise(tree), lambda text: self._finder.restore(text, []))
        return parse(data)

    def renew(self, recorded: bytes, live: bytes, tokens: Container[str] = ()) -> None:
        """Lets the secrets in a live result stand for the corresponding recorded secrets.

        A step that issues a token usually issues a different token when it runs again. Nothing
        may show that the new one is a secret. So the placeholders in `tokens` also stand for
        whatever word is now in their place.
        """
        old_texts, new_texts = list(strings_in(recorded)), list(strings_in(live))
        if len(old_texts) == len(new_texts):
            for old_text, new_text in zip(old_texts, new_texts, strict=True):
                self._renew_token(old_text, new_text, tokens)
        old, new = placeholders(recorded), placeholders(live)
        if len(old) == len(new):
            for old_placeholder, new_placeholder in zip(old, new, strict=True):
                self._finder.substitute(old_placeholder, new_placeholder)

    def _renew_token(self, recorded: str, live: str, tokens: Container[str]) -> None:
        before, *rest = PLACEHOLDER.split(recorded)
        if len(rest) != 2 or rest[0] not in tokens:
            return
        placeholder, after = rest
        if word := re.fullmatch(rf"{re.escape(before)}(\S+){re.escape(after)}", live):
            self.add_token(self.restore_text(word[1]), placeholder)

    def add_token(self, token: str, placeholder: str) -> str:
        """Has a token redacted from now on, under a placeholder that its successors will share.

        Returns the token's placeholder. The value of a secret variable keeps the variable's.
        """
        self._read_environment()
        return self._finder.learn_token(token, placeholder)

    def _read_environment(self) -> None:
        """An agent may load its keys into the environment after its run has begun."""
        environment = self._environment()
        if environment is not None:
            self._finder.read_environment(environment)

    def _redact_fields(self, field_paths: FieldPaths, rope: Rope, part: str) -> Rope:
        data = bytes(rope)
        if not field_paths.may_be_in(data):
            return rope
        tree = parse(data)
        path = (part,) if part else ()
        redacted = field_paths.redact(tree, path, self._finder.redact_field)
        return rope if redacted == tree else Rope([serialise(redacted)])

    def _restore_known(self, data: bytes) -> tuple[bytes, list[str]]:
        missing: list[str] = []
        edits = []
        for edit in find_edits(data, 0, lambda text, _: self._finder.restore(text, missing)):
            old = data[edit.start + 1 : edit.end - 1].decode()
            if old.startswith(NUMBER_PREFIX) and old in self._finder.known.by_placeholder:
                # The secret was a number, so it is put back without quotes.
                edit = edit._replace(literal=edit.literal[1:-1])
            edits.append(edit)
        return apply_edits(data, edits), missing
