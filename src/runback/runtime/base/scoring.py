"""Makes a score that is fit to be stored: checked, redacted and dated."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable

from runback.core.errors import Error
from runback.core.log.entries import to_datetime
from runback.core.redaction import Redactor
from runback.core.scores import (
    MAX_LABEL,
    MAX_REASON,
    Score,
    ScoreSource,
    checked_label,
    checked_name,
    checked_value,
    is_failing,
)
from runback.runtime.base.clock import now


def new_score(
    redactor: Redactor,
    run: str,
    name: str,
    value: object,
    *,
    source: ScoreSource,
    by: str,
    step: int | None = None,
    reason: str | None = None,
    cited: Iterable[int] = (),
    time: dt.datetime | None = None,
) -> Score:
    """Returns the score, with a long reason cut short. Raises an error if a part is unfit."""
    if reason is not None and not isinstance(reason, str):
        raise Error(f"The reason for a score cannot be {reason!r:.60}.", "Give `reason=` as text.")
    name = checked_name(name)
    value = checked_value(name, value)
    if isinstance(value, str):
        value = redactor.redact_labels({name: value}).popitem()[1]
    name = redactor.redact_text(name)[:MAX_LABEL]
    # Neither database stores a lone surrogate, and PostgreSQL stores no NUL.
    storable = (reason or "").strip().replace("\0", " ").encode(errors="replace").decode()
    return Score(
        run=run,
        name=name,
        value=value,
        source=source,
        by=redactor.redact_text(checked_label(by, "the giver of a score"))[:MAX_LABEL],
        time=time or to_datetime(now()),
        step=step,
        reason=redactor.redact_text(storable)[:MAX_REASON] or None,
        cited=tuple(cited),
        is_failing=is_failing(name, value, step),
    )
