"""Scores: what a person or a program thinks of a run or a step, and when that is a failure.

Scores are kept beside a run's journal and not in it. So anyone can add one while the run has a
writer, and no replay, fork or sign-off depends on them.
"""

from __future__ import annotations

import datetime as dt
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from operator import eq, ge, gt, le, lt, ne
from typing import TYPE_CHECKING, Literal, NamedTuple, SupportsFloat, TypeAlias

from runback.core.errors import Error
from runback.core.identity import Authenticated
from runback.core.log.entries import to_datetime
from runback.core.records import Run
from runback.core.reports import Reportable

if TYPE_CHECKING:
    from runback.core.redaction import Redactor

ScoreValue: TypeAlias = bool | float | str
ScoreSource: TypeAlias = Literal["person", "check", "model", "agent", "import"]

MAX_LABEL = 200
MAX_REASON = 10_000

_PASSES = frozenset({"pass", "passed"})
_FAILS = frozenset({"fail", "failed"})
_FAILING_LABELS = _FAILS | {"failure", "incorrect", "wrong"}
_SUCCESS_WORD = re.compile("accuracy|correct(ness)?|pass(ed)?|(re)?solved|reward|succe(ss|eded)")
_FAULT_WORD = re.compile(
    r"(bias|crash|error|fail|hallucinat|harm|jailbr|leak|refus|toxic|violat).*"
    r"|(flagged|incorrect|nsfw|pii|spam|unsafe)"
)
_NEGATIONS = frozenset({"no", "non", "not", "without", "free", "harmless", "harmlessness"})
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.ASCII)
_OPERATORS = {"=": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_COMPARISON = re.compile(r"([^<>=]*?)\s*(?:(<=|>=|!=|==|=|<|>)(.*))?", re.DOTALL)


class Score(Reportable, frozen=True, kw_only=True):
    """A named number, pass or fail, or label on a run or on one of its steps.

    Attributes:
        run: The id of the run.
        name: What was measured, such as `reward`.
        value: A number, True for a pass, False for a fail, or a label.
        source: The kind of giver: `person`, `check`, `model`, `agent` or `import`.
        by: Who or what gave it, such as a person's name, a check, a model or a file format.
        time: When it was given.
        step: The number of the step, or None if the score is about the whole run.
        reason: Why it was given. Pruning removes it.
        cited: The numbers of the steps that the reason rests on.
        is_failing: Whether the score makes its run count as failed.
        authenticated: The identity behind `by`, if a person gave this one score by hand.
    """

    run: str
    name: str
    value: ScoreValue
    source: ScoreSource
    by: str
    time: dt.datetime
    step: int | None = None
    reason: str | None = None
    cited: tuple[int, ...] = ()
    is_failing: bool = False
    authenticated: Authenticated | None = None


class Comparison(NamedTuple):
    """A condition on a score. Without an operator, it only asks that the run has the score."""

    name: str
    operator: str | None = None
    value: ScoreValue = True

    def holds_for(self, score: Score) -> bool:
        """Applies the condition to a score that is in no store, as the store's own query would."""
        has_name = score.name.lower() == self.name.lower()
        if not has_name or self.operator is None:
            return has_name
        if isinstance(score.value, str) or isinstance(self.value, str):
            are_labels = isinstance(score.value, str) and isinstance(self.value, str)
            is_equal = are_labels and str(score.value).lower() == str(self.value).lower()
            return self.operator == ("=" if is_equal else "!=")
        return bool(_OPERATORS[self.operator](score.value, self.value))


def new_score(
    redactor: Redactor,
    run: str,
    name: str,
    value: object,
    *,
    source: ScoreSource,
    by: str,
    time: int,
    step: int | None = None,
    reason: str | None = None,
    cited: Iterable[int] = (),
    authenticated: Authenticated | None = None,
) -> Score:
    """Returns a score that is checked and redacted, with a long reason cut short."""
    if reason is not None and not isinstance(reason, str):
        raise Error(f"The reason for a score cannot be {reason!r:.60}.", "Give `reason=` as text.")
    name = checked_name(name)
    value = checked_value(name, value)
    if isinstance(value, str):
        value = redactor.redact_labels({name: value}).popitem()[1]
    name = redactor.redact_text(name)[:MAX_LABEL]
    # Neither database stores a lone surrogate, and PostgreSQL stores no NUL.
    storable = (reason or "").strip().replace("\0", " ").encode(errors="replace").decode()
    if authenticated:
        redacted = redactor.redact_text(authenticated.name)[:MAX_LABEL]
        authenticated = Authenticated(redacted, authenticated.source)
    return Score(
        run=run,
        name=name,
        value=value,
        source=source,
        by=redactor.redact_text(checked_label(by, "the giver of a score"))[:MAX_LABEL],
        time=to_datetime(time),
        step=step,
        reason=redactor.redact_text(storable)[:MAX_REASON] or None,
        cited=tuple(cited),
        is_failing=is_failing(name, value, step),
        authenticated=authenticated,
    )


def is_failing(name: str, value: ScoreValue, step: int | None) -> bool:
    """Whether a score says that the run failed.

    Nothing says whether a number should be high or low, so 0 fails only under a name that means
    success. A step's reward is usually 0 until the last step, and so says nothing.
    """
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return value.lower() in _FAILING_LABELS
    word = _success_word(name)
    if word is None or (step is not None and word == "reward"):
        return False
    return value <= 0


def is_failed(run: Run, scores: Iterable[Score]) -> bool:
    """Whether a run crashed or has a failing score. `scores` are its current scores."""
    return run._has_crashed or any(score.is_failing for score in scores)


def current(history: Iterable[Score]) -> list[Score]:
    """Leaves out each score that a later one replaces. The history is in the order of time.

    All checks count as one giver, so that a check that was corrected replaces its own mistakes.
    """
    latest = {}
    for score in history:
        giver = None if score.source == "check" else score.by
        latest[score.run, score.step, score.name, score.source, giver] = score
    return list(latest.values())


def value_of(name: str, given: object) -> ScoreValue:
    """Reads a score's value as a person or a file gives it.

    True and false mean pass and fail. Under the name of a fault, such as `toxic`, they become 1
    and 0, because there false is the good answer. Yes and no mean pass and fail only under a name
    of success, such as `correct`.
    """
    if isinstance(given, str):
        text = given.strip().lower()
        if text in _PASSES | _FAILS:
            return text in _PASSES
        if text in ("true", "false"):
            given = text == "true"
        elif text in ("yes", "y", "no", "n") and _success_word(name):
            given = text in ("yes", "y")
        elif _NUMBER.fullmatch(text):
            given = float(text)
        elif text.endswith("%") and _NUMBER.fullmatch(text[:-1].rstrip()):
            given = float(text[:-1]) / 100
    value = checked_value(name, given)
    if isinstance(value, bool) and _names_fault(name):
        return float(value)
    return value


def checked_value(name: str, given: object) -> ScoreValue:
    """Returns the value as a score stores it, or raises an error if it cannot be one."""
    # NumPy's booleans are no subclass of `bool`.
    if type(given).__name__ in ("bool", "bool_"):
        return bool(given)
    if isinstance(given, str):
        return checked_label(given, f"the score {name}")
    if isinstance(given, SupportsFloat):
        with suppress(OverflowError, TypeError, ValueError):
            if math.isfinite(given):
                return float(given)
    raise Error(
        f"The score {name} cannot be {given!r:.60}.",
        "Give a finite number, pass or fail, or a short label.",
    )


def checked_name(given: object) -> str:
    """Returns a score's name, which a comparison such as `reward<1` must be able to hold."""
    name = checked_label(given, "the name of a score")
    if any(sign in name for sign in "<>="):
        raise Error(f"The name of a score cannot be {name!r}.", "Leave out `<`, `>` and `=`.")
    return name


def checked_label(given: object, what: str) -> str:
    """Returns one short line of text without its outer spaces. `what` names it in the error."""
    label = given.strip() if isinstance(given, str) else ""
    if not (label and label.isprintable() and len(label) <= MAX_LABEL):
        raise Error(
            f"{given!r:.60} cannot be {what}.",
            f"Give one line of text, of at most {MAX_LABEL} characters.",
        )
    return label


def as_label(text: str) -> str:
    """Makes any text into one short printable line. Redact the text first, since it may be cut."""
    line = "".join(filter(str.isprintable, " ".join(text.split())))
    return line[:MAX_LABEL].strip()


def is_well_formed(score: Score) -> bool:
    """Whether a score that comes from outside could have been made here."""
    try:
        checked_value(score.name, score.value)
        checked_label(score.name, "a name")
        checked_label(score.by, "a name")
        if score.authenticated:
            checked_label(score.authenticated.name, "a name")
            checked_label(score.authenticated.source, "a name")
    except Error:
        return False
    steps = score.cited if score.step is None else (score.step, *score.cited)
    has_plain_reason = "\0" not in (score.reason or "")
    return has_plain_reason and bool(score.time.tzinfo) and all(0 < n < 1 << 31 for n in steps)


def parse_comparison(text: str) -> Comparison:
    """Reads `NAME`, `NAME=VALUE`, `NAME!=VALUE`, or a comparison with a number: `reward<1`."""
    match = _COMPARISON.fullmatch(text.strip())
    hint = "Write it like reward, reward=0, 'reward<1' or correct=fail."
    if not match or not match[1] or (match[2] and not match[3].strip()):
        raise Error(f"{text!r} is not a condition on a score.", hint)
    name = checked_name(match[1])
    if not match[2]:
        return Comparison(name)
    operator = "=" if match[2] == "==" else match[2]
    value = value_of(name, match[3])
    if operator not in ("=", "!=") and isinstance(value, bool | str):
        raise Error(f"{text!r} compares a score with something that is not a number.", hint)
    return Comparison(name, operator, value)


def value_text(value: ScoreValue) -> str:
    """Writes a value as a person would: `pass`, `fail`, `0.5` or the label."""
    if isinstance(value, bool):
        return "pass" if value else "fail"
    return value if isinstance(value, str) else f"{value:.12g}"


def score_text(score: Score) -> str:
    """Writes a score as `name=value`."""
    return f"{score.name}={value_text(score.value)}"


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _success_word(name: str) -> str | None:
    """Returns the word by which a name means success, such as `reward` in `task_reward_score`."""
    words = _words(name)
    if words[-1:] == ["score"]:
        words.pop()
    if not words or _names_fault(name) or _NEGATIONS.intersection(words):
        return None
    return words[-1] if _SUCCESS_WORD.fullmatch(words[-1]) else None


def _names_fault(name: str) -> bool:
    words = set(_words(name))
    return not words & _NEGATIONS and any(map(_FAULT_WORD.fullmatch, words))
