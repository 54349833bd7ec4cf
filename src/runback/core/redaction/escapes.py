"""The ways in which URLs and JSON escape a secret."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from urllib.parse import quote, quote_plus

_PERCENT_ESCAPE = re.compile("%[0-9A-F]{2}")


def escaped_forms(secret: str) -> dict[str, str]:
    """Returns each form of the secret, by the suffix that names the form in a placeholder.

    Where two forms are the same text, the later suffix is used.
    """
    in_urls = {
        ".form": quote_plus(secret, errors="replace"),
        ".path": quote(secret, errors="replace"),
        ".url": quote(secret, safe="", errors="replace"),
    }
    forms = {}
    for name, text in in_urls.items():
        forms[f"{name}.twice"] = quote(text, safe="")
        forms[f"{name}.lower"] = _PERCENT_ESCAPE.sub(lambda match: match[0].lower(), text)
    in_ascii = json.dumps(secret)[1:-1]
    forms[".slash"] = in_ascii.replace("/", "\\/")
    return forms | in_urls | {".ascii": in_ascii, ".json": json_escaped(secret), "": secret}


def json_escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@lru_cache(maxsize=1024)
def any_escaping_pattern(secret: str) -> re.Pattern[str]:
    """Matches the secret with any mix of escapes. Libraries disagree on what to escape."""
    return re.compile("".join(map(_character_pattern, secret)))


def _character_pattern(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    percent = "".join(f"%(?:25)*{byte:02x}" for byte in character.encode(errors="replace"))
    choices = [rf"(?i:{percent}|\\+u{ord(character):04x})", re.escape(character)]
    if character in '/"':
        choices.append(rf"\\+{character}")
    return f"(?:{'|'.join(choices)})"
