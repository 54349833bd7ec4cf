"""Flattens a stored value into named fields, and finds the facts in each."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache

from runback.core.codec import Tree
from runback.core.redaction import with_readable_placeholders
from runback.core.values.nodes import UNSTORABLE, Path, format_path, tag_of
from runback.providers.loose import parse
from runback.reports.claims import facts, words
from runback.reports.claims.facts import Fact

UNITS = words.vocabulary(
    "amount value result output body stdout cents usd eur gbp dollars date day time timestamp"
)
"""Words that do not say what a figure measures."""
_STATES = words.vocabulary("status state")
_CODES = words.vocabulary("id zip postcode code phone four")
_DIFFERENCES = words.vocabulary(
    "refund difference credit debit owe save back less lower down drop loss overdrawn charge"
)
_OPAQUE = ("bytes", "bytearray", "str", "int", "float", UNSTORABLE)
_PAIRS = ("dict", "ordered_dict")
_CENT = Decimal("0.01")
_NOISE = Decimal("0.000001")
_MAX_DEPTH = 200


@dataclass(frozen=True, eq=False)
class Field:
    path: Path
    value: str | int | float | bool
    record: Tree = None
    """The dict that holds the field."""
    is_key: bool = False
    """Whether the value is a dict's key, as in a table by id or by date."""

    @property
    def place(self) -> str:
        return format_path(self.path)

    @property
    def text(self) -> str:
        is_float = isinstance(self.value, float)
        return f"{Decimal(repr(self.value)):.12f}" if is_float else str(self.value)

    @cached_property
    def name(self) -> list[str]:
        return words.content(next(p for p in reversed(("", *self.path)) if isinstance(p, str)))

    @cached_property
    def topic(self) -> frozenset[str]:
        return frozenset(words.content(self.place)) - UNITS

    @cached_property
    def facts(self) -> list[Fact]:
        return [] if isinstance(self.value, bool) else list(map(self._named, facts.held(self.text)))

    @property
    def is_prose(self) -> bool:
        return isinstance(self.value, str) and len(self.value.split(None, 2)) > 2

    @property
    def is_status(self) -> bool:
        return not (self.is_key or _STATES.isdisjoint(self.name[-1:]))

    @property
    def amount(self) -> Fact | None:
        """The amount, if the field holds one and nothing else."""
        is_code = self.is_key or (self.text.isdigit() and len(self.text) > 6)
        if is_code or len(self.facts) != 1:
            return None
        only = self.facts[0]
        return only if only.kind == "amount" and only.text == self.text.strip() else None

    def shows(self, fact: Fact) -> bool:
        if fact.kind == "quotation":
            return isinstance(self.value, str) and facts.quotes(fact, self.value)
        wanted = set(lookup_keys(fact))
        return any(wanted.intersection(own.keys) and _agree(fact, own) for own in self.facts)

    def _named(self, fact: Fact) -> Fact:
        """Reinterprets the fact by the field's name: as a code, in cents, or in a currency."""
        number = fact.number
        if number is None or abs(number) >= 10**20:
            return fact
        if self.name[-1:] and self.name[-1] in _CODES and not self.is_prose:
            return fact._replace(kind="id")
        if "cent" in self.name and not fact.currency:
            return fact._replace(keys=(number.scaleb(-2), str(abs(number))))
        beside = self.record.get("currency") if self.record else None
        named = next(filter(None, map(facts.currency_of, (*self.name, beside))), None)
        # Floats carry noise, and an answer rounds a sum to the cent.
        keys = (*fact.keys, number.quantize(_NOISE))
        if abs(number) >= 1:
            keys += (number.quantize(_CENT),)
        return fact._replace(keys=keys, currency=fact.currency or named)


@lru_cache(maxsize=256)
def lookup_keys(fact: Fact) -> tuple[Hashable, ...]:
    """Returns the keys to look for. Words may carry the sign: -16.63 is "a refund of $16.63"."""
    number = fact.number
    if fact.currency == "cents" and number is not None:
        return *fact.keys, str(number.scaleb(2))
    if number and number > 0 and _DIFFERENCES & words.vocabulary(f"{fact.before} {fact.after}"):
        return *fact.keys, -number
    return fact.keys


def _agree(said: Fact, own: Fact) -> bool:
    if said.currency and own.kind != "amount":
        return False
    return len({said.currency, own.currency} - {None, "cents"}) < 2


def fields_of(tree: Tree, path: Path, record: Tree = None) -> Iterator[Field]:
    """Yields every scalar in the value. Text that holds JSON is parsed, because most tools return
    their results to a model that way."""
    if len(path) > _MAX_DEPTH:
        return
    if isinstance(tree, str) and tree.lstrip()[:1] in ("{", "["):
        tree = parse(tree, default=tree)
    if isinstance(tree, str):
        tree = with_readable_placeholders(tree)
    if form := tag_of(tree):
        inner = tree.get("message", tree.get("value"))
        if form in _PAIRS and _are_pairs(inner):
            inner = {str(k.get("value") if isinstance(k, dict) else k): v for k, v in inner}
            yield from _items(inner, path)
        elif form not in _OPAQUE:
            yield from fields_of(inner, path, record)
    elif isinstance(tree, dict):
        yield from _items(tree, path)
    elif isinstance(tree, list):
        for index, item in enumerate(tree):
            yield from fields_of(item, (*path, index), record)
    elif tree is not None and tree != "" and (not isinstance(tree, float) or math.isfinite(tree)):
        yield Field(path, tree, record)


def _items(record: dict[str, Tree], path: Path) -> Iterator[Field]:
    for key, item in record.items():
        if re.search(r"\d\d|^[A-Z]{5,}$", key):
            yield Field((*path, key), key, record, is_key=True)
        yield from fields_of(item, (*path, key), record)


def _are_pairs(items: Tree) -> bool:
    return isinstance(items, list) and all(isinstance(p, list) and len(p) == 2 for p in items)
