"""Decides which entries of one folder a snapshot leaves out.

The user's `[workspace] ignore` has the last word. Otherwise credentials are left out, what git
tracks is taken in, and git's ignore rules decide the rest.
"""

from __future__ import annotations

from functools import lru_cache

from runback.workspace.credentials import names_credentials
from runback.workspace.rules import Rules


class Selection:
    def __init__(self, rules: Rules, tracked: frozenset[str], is_hidden: bool) -> None:
        """`is_hidden` says that the folder is ignored, and is entered only for its tracked
        files."""
        self._rules = rules
        self._tracked = tracked
        self._is_hidden = is_hidden
        self._settings = Rules((), rules.settings, rules.folds_case)

    def leaves_out(self, name: str, is_folder: bool) -> bool:
        if (verdict := self._settings.verdict(name, is_folder)) is not None:
            return verdict
        if names_credentials(name, is_folder):
            return True
        return name not in self._tracked and self.is_ignored(name, is_folder)

    def is_ignored(self, name: str, is_folder: bool) -> bool:
        return self._is_hidden or self._rules.ignores(name, is_folder)

    def is_forced(self, file: str) -> bool:
        """Whether the user's settings ask for this file, with a pattern such as `!test.pem`."""
        return self._settings.verdict(file, False) is False


selection_for = lru_cache(maxsize=16384)(Selection)
"""Makes equal selections the same object, so that a scan can compare them by identity."""
