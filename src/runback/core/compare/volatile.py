"""Decides which differences between two requests are ignored when a replay matches them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from runback.core.credentials import REDACTED
from runback.core.values.nodes import Tree, path_pattern

_BARE_MARKER = re.compile(rf"{REDACTED}(?!-n?[0-9a-f]{{16}}|~\w)(?:-[0-9a-f]{{8}})?")
"""Replaces a credential in a cookie, header or URL. Unlike a placeholder, it cannot be restored."""
_RANDOM_FIELDS = ("body.prompt_cache_key",)
_RANDOM_TEXT = re.compile(r"pyd_ai_[0-9a-f]{32}|(?<= at )0x[0-9a-fA-F]{6,}(?=>)")


class Volatile:
    """The volatile fields of one step. In a path, `*` stands for any key or index.

    An instance is passed to `first_difference` as `is_ignored`.
    """

    def __init__(self, step: str, settings: Mapping[str, Sequence[str]]) -> None:
        listed = [*settings.get(step, ()), *settings.get("*", ())]
        self.is_listed = bool(listed)
        """Whether the settings list any path for this step."""
        alternatives = "|".join(map(path_pattern, [*_RANDOM_FIELDS, *listed]))
        self._paths = re.compile(rf"(?:{alternatives})(?:$|[.\[])")

    def __call__(self, path: str, expected: Tree, got: Tree) -> bool:
        if self._paths.match(path):
            return True
        if type(expected) is not str or type(got) is not str:
            return False
        if _BARE_MARKER.search(got) and not _BARE_MARKER.search(expected):
            # The agent is passing on a recorded value from which a credential was removed.
            pieces = map(re.escape, _BARE_MARKER.split(got))
            return re.fullmatch(r"[^\s&;]+".join(pieces), expected) is not None
        return _RANDOM_TEXT.sub("", expected) == _RANDOM_TEXT.sub("", got)


def line_to_add(step: str, path: str) -> str:
    """A line that makes a field volatile, and that is valid at the end of any `runback.toml`."""
    return f"[volatile.{json.dumps(f'{step}: {path}', ensure_ascii=False)}]"
