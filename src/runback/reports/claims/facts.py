"""Finds the amounts, ids, dates and quotations in a text.

The same rules read an answer and the results behind it, so a fact is only compared with a whole
fact: `$120` is not found in `1120.5`, nor in `order-120`, nor in a date.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from decimal import Decimal
from typing import NamedTuple

from runback.core.credentials import REDACTED

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CURRENCIES = {
    **dict.fromkeys(("$", "usd", "cad", "aud", "dollar", "dollars"), "$"),
    **dict.fromkeys(("€", "eur", "euro", "euros"), "€"),
    **dict.fromkeys(("£", "gbp"), "£"),
    **dict.fromkeys(("¥", "jpy", "cny", "yen"), "¥"),
    **dict.fromkeys(("₹", "inr", "rupees"), "₹"),
    "chf": "chf",
}
_SCALES = {"k": 3, "thousand": 3, "m": 6, "million": 6, "bn": 9, "b": 9, "billion": 9}

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t(?:ember)?)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?\b"
_YEAR = r"(?:,? (?:19|20)\d\d\b)?"
_CURRENCY = rf"(?i:[$€£¥₹]|(?:{'|'.join(filter(str.isalpha, _CURRENCIES))})(?![a-z]))"
_DIGITS = (
    r"(?:\d{1,3}(?:,\d{2,3}){0,8},\d{3}(?:\.\d{1,20})?"
    r"|\d{1,3}(?:[.\u00a0\u202f]\d{3}){1,8},\d\d|\d{1,3}(?:['\u00a0\u202f]\d{3}){1,8}(?:\.\d\d)?"
    r"|\d{1,30}(?:\.\d{1,20})?)(?!\d)"
)
_PRICE = rf"(?:\d{{1,9}},\d\d(?![\d,])|{_DIGITS}|\.\d\d(?!\d))"
_SCALE = r"(?: (?:thousand|million|billion)\b)"
_SIGN = r"(?:(?<![\w)%])[-\u2212])?"
# The unnamed alternatives match times, ordinals and ranges, to keep them from reading as numbers.
_FACT = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    rf"(?P<hidden>{REDACTED}[\w-]*)"
    r"|(?P<address>https?://[^\s<>\"'`)\]]*[\w/]|[A-Za-z0-9][\w.+-]{0,63}@[\w-]+(?:\.[\w-]+)+)"
    r"|(?P<iso>\d{4}(?P<mark>[-/])\d\d?(?P=mark)\d\d?)"
    r"(?:T[\d:.]+(?:Z|[+-][\d:]+)?|(?![A-Za-z0-9]|[-_]\w))"
    r"|(?P<numeric>\d\d?(?P<point>[-/.])\d\d?(?P=point)(?:19|20)\d\d)\b"
    rf"|(?P<spelt>{_MONTH}\.? {_DAY}{_YEAR}|{_DAY} (?:of )?{_MONTH}{_YEAR})"
    r"|\d\d?(?::\d\d){1,2}(?:\.\d+)?(?: ?(?i:[ap]m)\b)?|\d\d? ?(?i:[ap]m)\b|\d+(?:st|nd|rd|th)\b"
    r"|\d\d?(?: ?[-\u2013] ?| to )\d\d?(?= [a-z])"
    rf"|(?P<money>{_SIGN}(?:US)?{_CURRENCY} ?-?{_PRICE}(?:{_SCALE}|(?:[kKMB]|bn)\b)?"
    rf"|{_SIGN}{_PRICE}{_SCALE}?[ \u00a0]?(?:{_CURRENCY}(?!\d)|cents?\b))"
    rf"|(?P<number>{_SIGN}{_DIGITS}{_SCALE}?)(?=(?:-[a-z]{{3,}})+\b(?!-)|(?!\.\d|[-_]?[A-Za-z0-9]))"
    r"|(?P<token>#?[A-Za-z0-9]+(?:[-_.][A-Za-z0-9]+)*)"
    r")"
)
_QUOTATION = re.compile(
    r"(?<![\w\"])\"(\S[^\"\n]{1,500}?)\"(?!\w)|\u201c([^\u201d\n]{2,500})\u201d"
)
_ID_CUE = re.compile(
    r"(?i:\b(?:id|number|no\.|code|reference|reservation|booking|order|ticket|confirmation|account"
    r"|invoice|zip|ending(?: in| with)?)(?: is)?)[\s:*`#(]*$"
)
_ENDING_CUE = re.compile(r"(?i:\bend(?:ing|s)(?: in| with)?)[\s:*`]*$")
_NEGATION = re.compile(
    r"(?:n['\u2019]t|\b(?:not|never|no longer|neither|nor))"
    r"(?: (?:be|been|equal|come|costs?|total|to|on|at|quite|exactly|actually|really))*[\s*`]*$",
    re.I,
)
_NUMBERING = re.compile(r"(?:^|\n)[\s*#>(]*$")
_SENTENCE_END = re.compile(r"(?<=[.!?])[*\"\u201d)]*\s+|\n")
_NEARBY = 80


class Fact(NamedTuple):
    kind: str
    text: str
    keys: tuple[Hashable, ...]
    """The ways to interpret the text. Two facts are equal if they share a key."""
    currency: str | None = None
    before: str = ""
    after: str = ""
    """`before` and `after` hold the nearby part of the same sentence."""

    @property
    def number(self) -> Decimal | None:
        return next((key for key in self.keys if isinstance(key, Decimal)), None)

    @property
    def is_negated(self) -> bool:
        """Whether the text denies the fact, as in "the total is not $50"."""
        return bool(_NEGATION.search(self.before))

    @property
    def is_small(self) -> bool:
        """Whether the fact is a small count, which any result might hold by coincidence."""
        number = self.number
        is_plain = self.kind == "amount" and not self.currency and "." not in self.text
        return is_plain and number is not None and abs(number) < 100


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]


def asserted(text: str, label: str = "") -> list[Fact]:
    """Returns the facts in an answer. `label` is the name of the field that holds the text."""
    text = text.replace("\\_", "_")
    placed = []
    for found in _FACT.finditer(text):
        if fact := _read(found):
            before, after = _around(text, found)
            fact = _in_context(fact._replace(before=f"{label} {before}", after=after), found)
            if fact:
                placed.append((found.start(), fact))
    for found in _QUOTATION.finditer(text):
        quoted = (found[1] or found[2]).strip(" .,;:!?")
        is_one_fact = any(fact.text == quoted for _, fact in placed)
        if len(quoted) > 1 and not is_one_fact and not text.startswith(":", found.end()):
            fact = Fact("quotation", found[0], (plain(quoted),), None, *_around(text, found))
            placed.append((found.start(), fact))
    return [fact for _, fact in sorted(placed, key=lambda pair: pair[0])]


def held(text: str) -> Iterator[Fact]:
    """Yields the facts in a step's result, with a key for each way to repeat them."""
    for found in _FACT.finditer(text):
        fact = _read(found)
        if fact and fact.keys:
            keys = list(fact.keys)
            if fact.kind == "date":
                keys += [(None, *key[1:]) for key in fact.keys if isinstance(key, tuple)]
            elif found["token"]:
                keys += re.findall(r"(?<=[-_])\d{4,}$", fact.text)
            ending = re.search(r"\d{4}$", fact.text)
            if ending and fact.kind != "date":
                keys.append(f"…{ending[0]}")
            yield fact._replace(keys=tuple(keys))


def currency_of(name: object) -> str | None:
    return _CURRENCIES.get(name.lower()) if isinstance(name, str) else None


def plain(text: str) -> str:
    """Normalises what a quotation may change: case, spacing, and the shape of apostrophes."""
    return " ".join(text.casefold().replace("\u2019", "'").split())


def quotes(fact: Fact, text: str) -> bool:
    """Whether the quotation is in the text, in whole words. An ellipsis may stand for anything."""
    text = plain(text)
    start = 0
    for piece in re.split(r"\s*(?:\.\.\.|…)\s*", str(fact.keys[0])):
        if not piece:
            continue
        found = re.compile(rf"(?<!\w){re.escape(piece)}(?!\w)").search(text, start)
        if not found:
            return False
        start = found.end()
    return start > 0


def _read(found: re.Match[str]) -> Fact | None:
    """Returns None for a word, a time of day, an ordinal or a range, which are not checked."""
    text = found[0]
    if found["hidden"]:
        return Fact("id", text, ())
    if found["address"]:
        return Fact("id", text, (text if "://" in text else text.lower(),))
    if date := found["iso"] or found["numeric"] or found["spelt"]:
        return Fact("date", date, _dates(found))
    if found["money"] or found["number"]:
        return _amount(text)
    is_code = text.isupper() and text.isalpha() and len(text) >= 5
    if found["token"] and (is_code or any(map(str.isdigit, text))):
        return Fact("id", text, (text.removeprefix("#"),))
    return None


def _dates(found: re.Match[str]) -> tuple[Hashable, ...]:
    numbers = [int(digits) for digits in re.findall(r"\d+", found[0])[:3]]
    if found["iso"]:
        return (tuple(numbers),)
    if found["numeric"]:
        one, other, year = numbers
        # A date with dots always has the day first. Other dates may have the month first.
        if found["point"] == ".":
            return ((year, other, one),)
        return (year, other, one), (year, one, other)
    month = next(place for place, name in enumerate(_MONTHS, 1) if name in found[0].lower())
    return ((numbers[1] if numbers[1:] else None, month, numbers[0]),)


def _amount(text: str) -> Fact:
    written = re.sub(r"^[^\d.]*|\D*$", "", text)
    digits = re.sub(r"[^\d.,]", "", written)
    if re.search(r",\d\d$", digits):
        digits = digits.replace(".", "").replace(",", ".")
    units = re.findall(r"[a-z]+|[$€£¥₹]", text.lower())
    currency = next(filter(None, map(currency_of, units)), None)
    number = Decimal(digits.replace(",", "")).scaleb(sum(_SCALES.get(unit, 0) for unit in units))
    if re.search(r"[-\u2212]", text):
        number = -number
    if units[-1:] in (["cent"], ["cents"]):
        return Fact("amount", text, (number.scaleb(-2),), "cents")
    keys: list[Hashable] = [number]
    if currency == "€" and re.fullmatch(r"\d{1,3}\.\d{3}", written):
        keys.append(number.scaleb(3))
    if text.isdigit():
        # A leading zero makes it a code, which equals no number.
        keys = [text] if text[0] == "0" and text[1:] else [number, text]
    return Fact("amount" if keys[0] != text else "id", text, tuple(keys), currency)


def _around(text: str, found: re.Match[str]) -> tuple[str, str]:
    before = text[max(found.start() - _NEARBY, 0) : found.start()]
    after = text[found.end() : found.end() + _NEARBY]
    return _SENTENCE_END.split(before)[-1], _SENTENCE_END.split(after)[0]


def _in_context(fact: Fact, found: re.Match[str]) -> Fact | None:
    """Uses the nearby words to tell an id from a count, a list's numbering or capitals."""
    is_cued = bool(_ID_CUE.search(fact.before))
    if fact.text.isalpha():
        return fact if is_cued else None
    if not fact.text.isdigit():
        return fact
    lead = found.string[max(found.start() - _NEARBY, 0) : found.start()]
    is_first = _NUMBERING.search(lead) and re.match(r"[.)]\**\s", found.string[found.end() :][:4])
    if fact.is_small and (is_first or re.match(r"\**:", fact.after)):
        return None
    if len(fact.text) == 4 and _ENDING_CUE.search(fact.before):
        return fact._replace(kind="id", keys=(f"…{fact.text}",))
    is_id = len(fact.text) > 6 or (is_cued and len(fact.text) > 2)
    return fact._replace(kind="id") if is_id else fact
