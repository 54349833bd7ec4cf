import asyncio
import itertools
import json
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import runback
from runback.experiments.diff import alignment, comparison
from runback.experiments.diff.presence import presence
from tests.support.server import completion

ids = itertools.count()


def decide(request, mood):
    """Refunds in full, or by half if anything in the request or its mood says to be strict."""
    if request.json["messages"][-1]["role"] == "tool":
        return completion(f"Done: {request.json['messages'][-1]['content']}")
    cents = 250 if "strict" in request.body.decode() + mood else 500
    function = {"name": "refund", "arguments": json.dumps({"cents": cents})}
    call = {"id": f"call-{next(ids)}", "type": "function", "function": function}
    return completion({"role": "assistant", "content": None, "tool_calls": [call]})


@pytest.fixture
def run(server, journal):
    """A support agent: any difference early on changes its refund and all that follows."""

    def run(
        ticket="Refund me.",
        model="m",
        system="Be kind.",
        tools=("refund",),
        mood="",
        policy="lenient",
        version="1",
        notes=("gold",),
        advice="go on",
        scopes=None,
        stock=1,
    ):
        server.answer = lambda request: {**decide(request, mood), "id": str(next(ids))}
        Path("runback.toml").write_text(f"[authority]\nscopes = {list(scopes)}" if scopes else "")
        read_policy = runback.step(name="policy", version=version)(lambda: policy)
        recall = runback.step(name="recall", kind="memory")(lambda: list(notes))
        consult = runback.step(name="consult", kind="human")(lambda: advice)
        refund = runback.effect(name="refund", scope="pay", simulate=lambda cents: cents)(
            lambda cents: cents
        )

        def ask(messages):
            offered = [{"type": "function", "function": {"name": name}} for name in tools]
            body = {"model": model, "messages": messages, "tools": offered}
            answer = client.post(f"{server.url}/v1/chat/completions", json=body)
            return answer.json()["choices"][0]["message"]

        def clerk(ticket, rules):
            messages = [{"role": "system", "content": rules}, {"role": "user", "content": ticket}]
            messages.append(ask(messages))
            (call,) = messages[-1]["tool_calls"]
            try:
                paid = refund(**json.loads(call["function"]["arguments"]))
            except runback.Denied:
                paid = 0
            if paid < 500:
                runback.step(name="escalate")(lambda: None)()
            result = {"role": "tool", "tool_call_id": call["id"], "content": str(paid)}
            return ask([*messages, result])["content"]

        @runback.agent
        def support(ticket):
            runback.step(name="stock")(lambda: stock)()
            facts = f"{read_policy()} {' '.join(recall()) or 'strict'}"
            state = runback.checkpoint("ready", {"advice": consult(), "facts": facts})
            return runback.agent(name="desk")(
                lambda: clerk(f"{ticket} {state['advice']}", f"{system} {facts}")
            )()

        support(ticket)
        return journal.show("last")

    with httpx.Client() as client:
        yield run


def roles(diff):
    return [(row.name, row.role) for row in diff.rows if row.role]


def test_runs_that_differ_only_in_ids_do_not_differ(journal, run):
    diff = journal.diff(run(), run())
    assert (diff.first_difference, diff.factors, diff.causes, roles(diff)) == (None, (), (), [])


@pytest.mark.parametrize(
    ("factor", "change", "step", "path"),
    [
        ("model", {"model": "strict"}, 7, "input.body.model"),
        ("instructions", {"system": "Be strict."}, 7, "input.body.messages[0].content"),
        ("context", {"ticket": "Be strict."}, 7, "input.body.messages[1].content"),
        ("tools", {"tools": ["refund", "strict"]}, 7, "input.body.tools[1]"),
        ("tools", {"version": "2", "policy": "strict"}, 2, "output"),
        ("permissions", {"scopes": ["read"]}, 8, "status"),
        ("state", {"notes": []}, 3, "output[0]"),
        ("world", {"policy": "strict"}, 2, "output"),
        ("human", {"advice": "be strict"}, 4, "output"),
        ("sampling", {"mood": "strict"}, 7, "output.tool_calls[0].arguments.cents"),
    ],
)
def test_one_factor_is_named_and_the_rest_follows(journal, run, factor, change, step, path):
    diff = journal.diff(run(), run(**change))
    report = diff.to_json()
    first, (cause,) = report["first_difference"], report["causes"]
    assert (first["step"], first["path"], diff.factors) == (step, path, (factor,))
    assert (cause["factor"], cause["left"], cause["right"]) == (factor, step, step)
    assert cause["difference"]["path"] == path
    assert {("desk", "consequence"), ("escalate", "consequence")} <= set(roles(diff))
    assert diff.outcome


SCRIPT = """
    import runback

    @runback.step
    def price():
        return {price}

    @runback.step
    def quote(cents):
        return f"{{cents}} cents"

    print(quote(quote(price() * {times})))
"""


@pytest.mark.parametrize(("factor", "price", "times"), [("code", 5, 3), ("tools", 7, 2)])
def test_an_edit_is_to_the_code_or_to_a_tool(journal, write, cli, factor, price, times):
    cli("record", "--id", "a", "--", "python", write("a.py", SCRIPT.format(price=5, times=2)))
    edited = write("b.py", SCRIPT.format(price=price, times=times))
    cli("record", "--id", "b", "--", "python", edited)
    diff = journal.diff("a", "b")
    assert (diff.factors, len(diff.causes), diff.rows[-1].role) == ((factor,), 1, "consequence")
    shown = cli("diff", "a", "b").stdout
    assert f"Cause 1, {factor}: " in shown and "follows 1" in shown


@pytest.mark.parametrize(
    ("changes", "factors"),
    [
        ({"stock": 0, "mood": "strict"}, ("world", "sampling")),
        ({"policy": "strict", "model": "n"}, ("world", "model")),
        ({"stock": 0, "system": "Be very strict."}, ("world", "instructions")),
        ({"stock": 0, "ticket": "Be strict."}, ("world", "context")),
        ({"notes": [], "scopes": ["read"]}, ("state", "permissions")),
    ],
)
def test_two_independent_causes_are_both_named(journal, run, changes, factors):
    diff = journal.diff(run(), run(**changes))
    assert tuple(cause.factor for cause in diff.causes) == diff.factors == factors


def test_another_model_is_one_cause_at_every_call(journal, run):
    (cause,) = journal.diff(run(), run(model="n")).causes
    assert cause.steps == ((7, 7), (9, 9))


def test_a_memory_says_what_went_missing(journal, run):
    then, now = run(notes=[*"ab"]), run(notes=["b"])
    assert journal.diff(then, now).causes[0].explanation == '"a": present then, missing now'
    assert journal.diff(now, then).causes[0].explanation == '"a": missing then, present now'


@pytest.mark.parametrize(
    ("now", "said"),
    [
        ({"tier": "silver", "tags": ["b", "a"]}, None),
        ({"tags": ["a", "b"]}, "tier: present then, missing now"),
        ({"tier": "gold", "tags": [*"abc"]}, '"c" in tags: missing then, present now'),
        (None, "notes: present then, missing now"),
    ],
)
def test_only_what_one_side_lacks_is_called_missing(now, said):
    assert presence({"tier": "gold", "tags": ["a", "b"]}, now, "notes") == said


def test_a_document_is_known_by_its_id(journal):
    found = [[{"id": "faq", "score": 1}, {"id": "terms", "score": 2}], [{"id": "faq", "score": 3}]]
    agent = runback.agent(lambda: runback.step(kind="retrieval")(lambda: found.pop(0))())
    agent.with_options(id="a")(), agent.with_options(id="b")()
    (cause,) = journal.diff("a", "b").causes
    assert (cause.factor, cause.explanation) == ("state", '"terms": present then, missing now')


def test_a_forks_edited_state_is_the_cause(journal, run):
    parent = run()
    fork = journal.fork(parent, at="ready", result={"advice": "strict"})
    (cause,) = journal.diff(parent, fork.id).causes
    assert (cause.factor, cause.name) == ("state", "ready")
    assert cause.explanation.endswith("facts: present then, missing now")


def test_a_file_of_the_workspace_is_state(journal, write, cli):
    script = "import runback\nprint(runback.step(lambda: open('notes.txt').read())())"
    folder = write("work/agent.py", script).parent
    for name in "ab":
        write("work/notes.txt", name)
        cli("record", "--id", name, "--workspace", ".", "--", "python", "agent.py", cwd=folder)
    (cause,) = journal.diff("a", "b").causes
    assert cause.factor == "state" and "notes.txt" in cause.explanation


def test_reading_back_a_different_effect_is_not_put_down_to_the_world(journal):
    def run(cents):
        @runback.agent
        def agent():
            amount = runback.step(name="consult", kind="human")(lambda: cents)()
            runback.effect(name="pay")(lambda cents: None)(amount)
            runback.step(name="last_payment")(lambda: cents)()
            runback.step(name="balance")(lambda: 100 - cents)()

        agent()
        return journal.show("last")

    diff = journal.diff(run(1), run(2))
    assert [(cause.name, cause.factor) for cause in diff.causes] == [
        *(("consult", "human"), ("balance", None)),
    ]


def test_an_insertion_and_a_deletion_line_up_and_no_factor_is_guessed(journal):
    names = ["a", "gone", "b"]
    agent = runback.agent(lambda: [runback.step(name=name)(lambda: 0)() for name in names])
    agent.with_options(id="a")()
    names[:] = ["extra", "a", "b"]
    agent.with_options(id="b")()
    diff = journal.diff("a", "b")
    assert [(row.left, row.right, row.state) for row in diff.rows] == [
        *((None, 1, "added"), (1, 2, "same"), (2, None, "removed"), (3, 3, "same")),
    ]
    assert (diff.factors, [cause.factor for cause in diff.causes]) == ((), [None])


def test_a_long_report_is_cut_but_keeps_its_cause(journal, cli):
    @runback.agent
    def agent():
        start = runback.step(name="start")(lambda: starts.pop())()
        for page in range(start, start + 100):
            runback.step(name="fetch")(lambda page: None)(page)

    starts = [0, 1000]
    agent.with_options(id="a")(), agent.with_options(id="b")()
    lines = cli("diff", "a", "b").stdout.splitlines()
    assert len(lines) < 60 and "… --json lists all 101 steps." in lines
    assert "Cause 1, world: start gave another result for the same request" in lines


def test_concurrent_steps_that_began_in_another_order_do_not_differ(journal):
    order = [1, 2, 3]

    @runback.step
    async def fetch(page):
        return page

    @runback.agent
    async def agent():
        return sum(await asyncio.gather(*map(fetch, order)))

    asyncio.run(agent.with_options(id="a")())
    order.reverse()
    asyncio.run(agent.with_options(id="b")())
    assert journal.diff("a", "b").first_difference is None


def test_long_runs_of_one_name_line_up_beyond_one_window(journal):
    runback.agent(lambda: [runback.step(name="poll")(lambda n: n)(n) for n in range(3)])()
    run = journal.show("last")._recording

    def long(picks):
        steps = (replace(run.records[pick], number=n) for n, pick in enumerate(picks, 1))
        return replace(run, records=tuple(steps))

    left, right = long([0, 1] * 10_000), long([0, 1, 2, 0, 1] * 5_000)
    rows = comparison.diff(left, right, journal._store).rows
    assert [row.state for row in rows] == ["same", "same", "added", "same", "same"] * 5_000


@given(st.text("abc", max_size=12), st.text("abc", max_size=12))
def test_the_common_subsequence_is_a_longest_one(left, right):
    lengths = [0] * (len(right) + 1)
    for a in left:
        above = list(lengths)
        for j, b in enumerate(right):
            lengths[j + 1] = above[j] + 1 if a == b else max(lengths[j], above[j + 1])
    matches = list(alignment.common(left, right))
    assert len(matches) == lengths[-1]
    assert all(left[i] == right[j] for i, j in matches)
