"""Random writes outside any step leave the real tree as it was, in every kind of rerun."""

import itertools
import json
import random
from pathlib import Path

import pytest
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
    min_size=6,
    max_size=20,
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
    "dry rollback": lambda journal, run: journal.rollback(run, dry_run=True),
    "rollback": lambda journal, run: journal.rollback(run),
}


@pytest.mark.slow
@settings(max_examples=10, suppress_health_check=list(HealthCheck))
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
        assert seen, kind
        # The replay inside a rollback skips the statements that the run has made already.
        if "rollback" not in kind:
            assert all(each == expected for each in seen), kind


AGENT = """
    import json, os, sys, runback
    sys.path.insert(0, os.environ["REPOSITORY"])
    from tests.support import writing
    runback.step(name="look")(lambda: os.environ["TREE"])()
    print(json.dumps(writing.perform(os.environ["TREE"], json.loads(sys.argv[1]))))
    runback.effect(name="pay", undo=lambda *_: None)(lambda: "paid")()
"""


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["kernel", "python"])
def test_the_same_holds_for_an_agent_in_a_process_of_its_own(cli, write, monkeypatch, guard):
    draw = random.Random(guard)
    plan = [
        [way, *draw.choices(names, k=2)]
        for ways, names in (
            (writing.FILE_WAYS, writing.NAMES),
            (writing.DATABASE_WAYS, writing.DATABASES),
        )
        for way in [*ways] * 2
    ]
    draw.shuffle(plan)
    write("agent.py", AGENT)
    monkeypatch.setenv("REPOSITORY", str(Path(__file__).parents[2]))
    monkeypatch.setenv("RUNBACK_GUARD", guard)
    monkeypatch.setenv("TREE", str(planted()))
    expected = cli("record", "--id", "run", "python", "agent.py", json.dumps(plan)).stdout
    monkeypatch.setenv("TREE", str(planted()))
    before = writing.tree()
    assert cli("replay", "run").stdout == expected
    assert cli("fork", "run", "--at", 1, "--result", 2).stdout == expected
    cohort = cli("cohort", "--limit", 1, "--at", 1, "--result", 3, "--check", "true")
    assert "Changed in a private copy only" in cohort.stdout
    blame = cli("blame", "run", "--check", "false", "--max-samples", 2, code=3)
    assert "Changed in a private copy only" in blame.stdout
    assert writing.tree() == before
    cli("rollback", "run", "--yes")
    assert writing.tree() == before
