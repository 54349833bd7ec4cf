"""Differences between two requests that do not make them different requests."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from runback.core.codec import Tree
from runback.core.credentials import REDACTED

_PLACEHOLDER = re.compile(rf"{REDACTED}(?!-n?[0-9a-f]{{16}}|~\w)(?:-[0-9a-f]{{8}})?")
"""Of a cookie, a header or a URL. It does not say what it stands for, as a redactor's does."""
_RANDOM_FIELDS = ("body.prompt_cache_key",)
_RANDOM_TEXT = re.compile(r"pyd_ai_[0-9a-f]{32}|(?<= at )0x[0-9a-fA-F]{6,}(?=>)")


class Volatile:
    """The rules for one step. In a path, `*` stands for any key or index."""

    def __init__(self, step: str, settings: Mapping[str, Sequence[str]]) -> None:
        listed = [*settings.get(step, ()), *settings.get("*", ())]
        self.is_listed = bool(listed)
        patterns = (
            re.escape(path).replace(r"\*", r"[^.\[\]]*") for path in [*_RANDOM_FIELDS, *listed]
        )
        self._paths = re.compile(rf"(?:{'|'.join(patterns)})(?:$|[.\[])")

    def __call__(self, path: str, expected: Tree, got: Tree) -> bool:
        if self._paths.match(path):
            return True
        if type(expected) is not str or type(got) is not str:
            return False
        if _PLACEHOLDER.search(got) and not _PLACEHOLDER.search(expected):
            # The agent passes on something that it was served with a credential taken out.
            pieces = map(re.escape, _PLACEHOLDER.split(got))
            return re.fullmatch(r"[^\s&;]+".join(pieces), expected) is not None
        return _RANDOM_TEXT.sub("", expected) == _RANDOM_TEXT.sub("", got)


def line_to_add(step: str, path: str) -> str:
    """A line that is valid at the end of any `runback.toml`."""
    return f"[volatile.{json.dumps(f'{step}: {path}', ensure_ascii=False)}]"
