"""Renders templates. Every value is escaped, so recorded text is never read as HTML."""

from __future__ import annotations

import datetime as dt
import re
import shlex
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from runback.core.policy import containment, guard_levels
from runback.core.scores import score_text
from runback.query import excerpts, formatting, overview, summaries, timeline
from runback.query.details import PARTS
from runback.query.flags import as_flags
from runback.query.status import last_resumed_by
from runback.query.step_values import CHANGES_SHOWN
from runback.recovery.preview import unused_decisions
from runback.reports import next_steps
from runback.reports.claims.report import CAVEAT, what_was_checked
from runback.viewer import decisions, whole_values
from runback.viewer.access import current_user
from runback.viewer.addresses import href
from runback.viewer.submissions import Draft

# These characters would reorder the text around them, hide in it, or fail to encode.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_TONES = {
    "good": "ok match done undone improvement improved preserved pass approved answered added"
    " found higher current",
    "bad": "failed error drift denied refused irreversible regression regressed missing fail"
    " rejected removed lower stale damaged",
    "warn": "interrupted stopped cancelled withheld unknown unverifiable changed waiting paused"
    " incomplete modified inconclusive partial retry effect redacted capture_failed fallback"
    " staying partly_rolled_back asked",
    "info": "running model planned override simulated",
    "odd": "agent undo rolled_back checkpoint human permission",
}
_ADVICE_ON_A_PAGE = {
    "For more, raise `limit=`.": "For more, fill in “Only the newest” under “More filters”.",
    "To score runs, see: runback score --help": "You can score a run on its Conversation tab.",
    "Raise `max_samples=`.": "Search again with more.",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words.split()}


def render(template: str, /, **given: Any) -> str:
    return _environment(is_export=False).get_template(template).render(given)


def render_for_export(template: str, /, **given: Any) -> str:
    """Renders without links, which would lead nowhere outside the viewer."""
    return _environment(is_export=True).get_template(template).render(given)


@cache
def _environment(*, is_export: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("runback.viewer"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=legible,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(
        containment=containment,
        excerpts=excerpts,
        formatting=formatting,
        guard_levels=guard_levels,
        next_steps=next_steps,
        overview=overview,
        summaries=summaries,
        timeline=timeline,
        whole_values=whole_values,
        href=href,
        last_resumed_by=last_resumed_by,
        decisions=decisions,
        unused_decisions=unused_decisions,
        NO_DRAFT=Draft(),
        current_user=current_user,
        quoted=shlex.quote,
        score_text=score_text,
        what_was_checked=what_was_checked,
        is_export=is_export,
        CAVEAT=CAVEAT,
        CHANGES_SHOWN=CHANGES_SHOWN,
        PARTS=PARTS,
    )
    environment.filters["quoted"] = shlex.quote
    environment.filters.update(tone=_tone, number=_number, when=_when, words=_words, flags=_flags)
    return environment


def legible(value: object) -> object:
    """Returns a value as a page shows it, with unprintable characters as escapes."""
    if isinstance(value, Markup | int | float):
        return value
    return _UNPRINTABLE.sub(
        lambda found: f"\\u{ord(found[0]):04x}", "" if value is None else str(value)
    )


def _flags(message: object) -> str:
    """Words a library message for a page. An option that has no form is named by its flag."""
    text = str(message or "")
    for advice, on_a_page in _ADVICE_ON_A_PAGE.items():
        text = text.replace(advice, on_a_page)
    return as_flags(text)


def _tone(word: str) -> str:
    return _TONE_OF.get(word, "plain")


def _number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,}"


def _when(moment: dt.datetime | str) -> str:
    moment = dt.datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _words(name: object) -> str:
    return str(name).replace("_", " ")
