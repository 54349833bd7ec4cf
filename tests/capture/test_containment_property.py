"""Random writes outside any step leave the real tree as it was, in every kind of rerun."""

import itertools
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import runback
from tests.support import writing


def moves(ways, names):
    return st.tuples(st.sampled_from(list(ways)), st.sampled_from(names), st.sampled_from(names))


plans = st.lists(
    st.one_of(
        *[moves(writing.FILE_WAYS, writing.NAMES)] * 2,
        moves(writing.DATABASE_WAYS, writing.DATABASES),
    ),
    min_size=1,
    max_size=12,
)
look = runback.step(name="look")(lambda: 1)
pay = runback.effect(name="pay", undo=lambda *_: None)(lambda: "paid")
numbers = itertools.count()


def planted():
    root = Path(f"tree{next(numbers)}")
    writing.plant(root)
    return root


RERUNS = {
    "replay": lambda journal, run: journal.replay(run),
    "live replay": lambda journal, run: journal.replay(run, live=True),
    "fork": lambda journal, run: journal.fork(run, at=1, result=2),
    "cohort": lambda journal, run: journal.cohort(limit=1, at=1, result=2, check=bool),
    "rollback": lambda journal, run: journal.rollback(run),
}


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(plan=plans)
def test_a_rerun_sees_its_writes_as_if_they_were_real_and_changes_nothing(journal, plan):
    roots, seen = [planted()], []

    @runback.agent
    def agent():
        look()
        seen.append(writing.perform(roots[-1], plan))
        pay()

    agent()
    run, expected = journal.show("last").id, seen[0]
    roots.append(planted())
    before = writing.tree(roots[-1])
    for kind, rerun in RERUNS.items():
        seen.clear()
        rerun(journal, run)
        assert writing.tree(roots[-1]) == before, kind
        assert seen
        assert all(each == expected for each in seen), kind
