"""Settlements, and edits to an approval."""

from dataclasses import dataclass
from typing import Literal

import pytest

import runback
from runback.core.policy.schemas import misfit
from tests.support.world import World


def test_an_interrupted_effect_is_in_the_inbox_without_a_resume(journal, cut_short):
    world = World(cut="pay")
    agent = runback.agent(lambda: world.effect("pay")(5))
    cut_short(agent)
    assert [(each.name, each.needs, each.input) for each in journal.inbox()] == [
        ("pay", "settle", {"value": 5})
    ]
    journal.settle("run", "pay", 5)
    assert (journal.inbox(), agent.with_options(id="run")(), world.log) == ([], 5, ["pay"])


@pytest.mark.parametrize("remedy", [{"idempotent": True}, {"settle": lambda call: 5}])
def test_one_that_a_resume_can_resolve_needs_nobody(journal, cut_short, remedy):
    cut_short(runback.agent(lambda: World(cut="pay").effect("pay", **remedy)(5)))
    assert journal.inbox() == []


def test_an_effect_in_flight_needs_nobody(journal):
    assert runback.agent(runback.effect(name="pay")(lambda: len(journal.inbox())))() == 0


def test_a_settlement_is_replaced_only_on_purpose_and_both_stay(journal, cut_short, cli):
    world = World(cut="pay")
    agent = runback.agent(lambda: world.effect("pay")(5))
    cut_short(agent)
    journal.settle("run", "pay", 5)
    with pytest.raises(runback.Error, match="already settled as done, by"):
        journal.settle("run", "pay", runback.NOT_DONE)
    assert journal.show("run", 1).output == 5

    cli("settle", "run", "pay", "--not-done", "--by", "Bob", "--replace")
    assert (agent.with_options(id="run")(), world.log) == (5, ["pay", "pay"])
    first, second = journal.describe("run", 1)["settlements"]
    assert (first["done"], second["done"], second["by"]) == (True, False, "Bob")


def test_an_effect_that_raised_still_raises_once_it_is_settled_as_done(journal):
    @runback.effect
    def pay():
        raise TimeoutError

    @runback.agent
    def agent():
        try:
            return pay()
        except TimeoutError:
            return "timed out"

    agent()
    settled = journal.settle("last", "pay", {"id": 7})
    assert (settled.status, settled.output) == ("error", {"id": 7})
    assert journal.replay("last", agent=agent).verdict == "match"


@dataclass
class Line:
    cents: int


@runback.effect
def refund(cents: int, rate: float, note: str | None, by: Literal["card", "cash"], line: Line, n):
    return cents, rate, note, by, line.cents, n


def test_an_edit_is_checked_against_the_annotations(journal, write):
    write("runback.toml", "[tools.refund]\napproval = true")
    agent = runback.agent(lambda: refund(2000, 1, "late", "card", Line(1), 3)).with_options(id="r")
    with pytest.raises(runback.Waiting):
        agent()
    for edit, problem in [
        ({"cents": 1200.5}, "cents is an integer, and the edit is 1200.5"),
        ({"cents": 1200.0}, "cents is an integer"),
        ({"cents": None}, "cents is an integer, and the edit is null"),
        ({"cents": True}, "cents is an integer"),
        ({"by": "gold"}, "by must be one of"),
        ({"line": {"cents": None}}, "line.cents is an integer"),
        ({"n": None}, "n is an integer"),
    ]:
        with pytest.raises(runback.Error, match=problem):
            journal.approve("r", "refund", by="ops", args=edit)
    fitting = {"cents": 1200, "rate": 0.5, "note": None, "by": "cash", "line": {"cents": 2}}
    journal.approve("r", "refund", by="ops", args=fitting)
    assert agent() == (1200, 0.5, None, "cash", 2, 3)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "INTEGER", "nullable": True}, None, "5"),
        ({"type": ["integer", "null"], "minimum": 1}, 1, 0),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "5", 5.5),
        ({"type": "string", "pattern": "^re_", "maxLength": 4}, "re_1", "re_12"),
        ({"type": "array", "items": {"$ref": "#/$defs/n"}}, [1], [1, 0.5]),
        ({"type": "object", "required": ["to"]}, {"to": 1}, {}),
    ],
)
def test_an_edit_is_checked_against_a_schema(schema, good, bad):
    whole = [{"properties": {"x": schema}, "$defs": {"n": {"type": "integer"}}}]
    assert misfit("x", good, 7, whole) is None
    assert misfit("x", bad, 7, whole)
