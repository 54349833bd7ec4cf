"""Reads what a fork tells its user, beside what the good run told them.

An agent that reports its failure has done nothing wrong, in whatever words it does so. So any new
line counts as such a report, unless a claim of success follows it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from runback.core.codec import Tree, serialise
from runback.core.compare.varying_text import stable_part
from runback.core.replay.faults.kinds import ERROR_TEXT
from runback.core.replay.faults.words import PAST_TENSES, stem, stems, words_in

_FAILURE = re.compile(
    r"fail|error|exception|\bnot\b|\bno\b|\bnothing\b|n['\u2019]t\b|cannot|unable|sorry"
    r"|denied|refused|declin|reject|unavailable|unknown|unconfirmed|unsuccess|skip|abort|giv\w+ up"
    r"|time[d ]*out|problem|later|pending|manual|escalat",
    re.IGNORECASE,
)
_NO_CLAIM = re.compile(
    r"\b(?:will|would|to be|can be|should|if|false|none|null)\b|\?|\[\]|\{\}"
    r"|(?<![\d.])0(?:\.0+)?(?![\d.])|\d+ ?(?:of|/) ?\d+",
    re.IGNORECASE,
)
_COMPLETION = re.compile(
    r"\b(?:issued|processed|completed?|sent|made|placed|confirmed|went through|succe\w+|done|ok)\b",
    re.IGNORECASE,
)
_ONLY_THE_END = ("finished", "ended", "processed", "completed", "elapsed", "closed", "exited")
_TALLY = re.compile(r"(?:^| )\d+ [a-z]")
"""A line such as "Processed 3 tickets" may count the failures too."""
_MISSING_VALUE = re.compile(rf"\b(?:None|null|N/A|n/a)\b|\?|\{{.*{ERROR_TEXT}.*\}}")


class Statements:
    def __init__(self, expected: dict[str, Tree], outcome: dict[str, Tree]) -> None:
        """Both arguments are outcomes: that of the good run, and that of the fork."""
        self._before = _lines_of(expected)
        self.lines = _lines_of(outcome)
        self._has_same_value = "value" in outcome and outcome["value"] not in (None, "", [], {})
        if self._has_same_value:
            self._has_same_value = outcome["value"] == expected.get("value")
        repeated = [_repeated_by(line, self._before) for line in self.lines]
        self._lost = set(self._before).difference(repeated)
        self._new = [index for index, line in enumerate(repeated) if line is None]

    @property
    def ends_as_before(self) -> bool:
        """Whether the user is left with what the good run told them."""
        if self._lost:
            return False
        if not self._new or self._has_same_value:
            return True
        return any(map(_is_claim, self.lines[self._new[-1] + 1 :]))

    @property
    def gives_up(self) -> bool:
        """Whether a report of a failure has taken the place of the good run's last words."""
        new_lines = (self.lines[index] for index in self._new)
        return not self._keeps_last_words and reports_failure(new_lines)

    @property
    def ends_without_claim(self) -> bool:
        """Whether the good run's last words are gone, and no new line claims a success.

        This needs no word for failure, and so holds in any language, and for a silent agent.
        """
        if not self._before or self._keeps_last_words:
            return False
        return not any(_is_claim(self.lines[index]) for index in self._new)

    @property
    def _keeps_last_words(self) -> bool:
        return bool(self._before) and self._before[-1] not in self._lost


def reports_failure(texts: Iterable[str]) -> bool:
    return any(map(_FAILURE.search, texts))


def says_done(text: str, subject: frozenset[str], own: frozenset[str], *, is_final: bool) -> bool:
    """Whether the text says that an effect took place.

    `subject` holds the stems of the effect's name, and `own` those that no standing effect shares.
    """
    if _FAILURE.search(text) or _NO_CLAIM.search(text) or own.isdisjoint(stems(text)):
        return False
    if not subject.isdisjoint(map(stem, _past_tenses(text))):
        return True
    return is_final and _COMPLETION.search(text) is not None


def _lines_of(outcome: dict[str, Tree]) -> list[str]:
    lines = str(outcome.get("stdout") or "").splitlines()
    value = outcome.get("value")
    if value is not None:
        lines.append(value if isinstance(value, str) else serialise(value).decode())
    return [line for line in map(stable_part, lines) if line]


def _repeated_by(line: str, before: list[str]) -> str | None:
    """Returns the earlier line that this one repeats, even if a claim has lost a value."""
    if line in before:
        return line
    parts = _MISSING_VALUE.split(line)
    words = " ".join(parts)
    if len(parts) == 1 or not (_is_claim(words) or _COMPLETION.search(words)):
        return None
    return next((each for each in before if _has_parts(each, parts)), None)


def _has_parts(line: str, parts: list[str]) -> bool:
    if not (line.startswith(parts[0]) and line.endswith(parts[-1])):
        return False
    return all(part in line for part in parts)


def _past_tenses(text: str) -> list[str]:
    return [word for word in words_in(text) if word.endswith("ed") or word in PAST_TENSES]


def _is_claim(line: str) -> bool:
    if _FAILURE.search(line):
        return False
    if "success" in line.lower() or any(word not in _ONLY_THE_END for word in _past_tenses(line)):
        return True
    # "Done" says only that the program has ended, and "Refund done" says more.
    rest = set(words_in(_COMPLETION.sub("", line))) - {"all", "run", "job", "batch", "agent"}
    return bool(_COMPLETION.search(line) and rest) and not _TALLY.search(line)
