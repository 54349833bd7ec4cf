"""Reading a series of requests gives what reading each whole request gives, for less work."""

import copy
import json
import random

import pytest
from msgspec.structs import replace

import runback
from runback.cli import main
from runback.core.codec import parse
from runback.core.compare.difference import first_difference
from runback.core.series.requests import RequestReader
from runback.experiments.diff import comparison
from runback.experiments.diff.conversations import ConversationComparer, Side
from runback.journal import store_of
from runback.providers.recorded import prompt_of
from runback.query.passages import PassageReader
from runback.query.step_values import AspectReader

send = runback.step(kind="model", name="send")(lambda path, body: "Done.")


def recorded(journal, bodies):
    @runback.agent
    def agent():
        for body in bodies:
            send("/v1/call", body)

    id = f"run{len(journal.runs())}"
    agent.with_options(id=id)()
    return journal.show(id)._recording


def item(chance):
    text = " ".join(chance.choices(["gift", "card", '"messages":[{}]', "退款", "late"], k=120))
    kinds = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": text},
        {"role": "system", "content": text[:20]},
        {"type": "function_call", "call_id": "c", "name": "find", "arguments": {"n": len(text)}},
        {"type": "function_call_output", "call_id": "c", "output": text},
        {"type": "text", "text": text},
    ]
    return chance.choice(kinds)


def bodies(seed, key="messages", parts_at=None):
    """Yields the requests of two conversations that take turns, and that are sometimes edited."""
    chance = random.Random(seed)
    conversations = [{"system": f"Be {name}.", key: [], "tools": [{}]} for name in ("A", "B")]
    for turn in range(60):
        if turn == parts_at:
            chance.seed(-1)
        body = chance.choice(conversations)
        items = body[key]
        change = chance.choice([*["append"] * 12, "edit", "last", "drop", "clock", "same", "odd"])
        if change == "append" or not items:
            items += [item(chance) for _ in range(chance.randint(1, 3))]
        elif change == "edit":
            items[chance.randrange(len(items))] = item(chance)
        elif change == "last":
            items[-1] = {**items[-1], "cache": turn}
        elif change == "drop":
            items.pop()
        elif change == "clock":
            body["system"] = f"It is {turn}."
        sent = copy.deepcopy(body)
        if change == "odd":
            sent[key].append(12)
        yield sent


@pytest.mark.parametrize(
    ("provider", "key"),
    [
        ("openai.chat", "messages"),
        ("anthropic.messages", "messages"),
        ("openai.responses", "input"),
        ("gemini.interactions", "input"),
        ("openai.responses", "history"),
    ],
)
def test_a_request_and_its_aspects_are_those_of_the_whole_value(journal, provider, key):
    run = recorded(journal, bodies(len(provider), key))
    requests, reader = RequestReader(run), AspectReader(run)
    for step in (*run.records, *run.records[::-7]):
        assert requests.read(step.input).tree() == run.tree(step.input)
        call = replace(step, name=provider, facts={"endpoint": None})
        prompt, aspects = prompt_of(run, call), reader.read(call).whole()
        instructions = [each.text for each in prompt.messages if each.role == "system"]
        assert aspects["instructions"] == "\n".join(instructions)
        assert (aspects["settings"], aspects["tools"]) == (prompt.settings, list(prompt.tools))
        assert [
            (each["role"], each["text"], len(each["calls"])) for each in aspects["messages"]
        ] == [
            (each.role, each.text, len(each.tool_calls))
            for each in prompt.messages
            if each.role != "system"
        ]


@pytest.mark.parametrize("ignored", ["nothing", "content", "system"])
def test_the_first_difference_is_that_of_the_whole_values(journal, ignored):
    def is_ignored(path, expected, got):
        return path.endswith(ignored)

    runs = recorded(journal, bodies(1)), recorded(journal, bodies(1, parts_at=30))
    readers = list(map(RequestReader, runs))
    comparer = ConversationComparer(parse)
    found = []
    for pair in zip(*(run.records for run in runs), strict=True):
        requests = map(RequestReader.read, readers, (step.input for step in pair))
        sides = [Side(each.outline, each.path, each.messages) for each in requests]
        found.append(comparer.first_difference(*sides, (), is_ignored))
        wholes = (run.tree(step.input) for run, step in zip(runs, pair, strict=True))
        assert found[-1] == first_difference(*wholes, (), is_ignored)
    assert not any(found[:30])
    assert any(found[30:])


def growing(parts_at=None):
    messages = []
    for turn in range(100):
        word = "late" if parts_at and turn >= parts_at else "gift"
        messages = [*messages, {"role": "user", "content": f"{word} {turn} " * 100}]
        yield {"messages": messages}


def counting(run, sizes):
    def read(ref):
        sizes.append(ref.size)
        return run.read(ref)

    return replace(run, read=read)


def test_a_diff_and_the_index_read_a_long_conversation_about_once(journal):
    sizes = []
    one = counting(recorded(journal, growing()), sizes)
    other = counting(recorded(journal, growing(parts_at=50)), sizes)
    diff = comparison.diff(one, other, store_of(journal))
    assert diff.rows[-1].difference.path == "input.body.messages[50].content"
    reader = PassageReader(one)
    passages = [each for step in one.records for each in reader.of_step(step)]
    assert sum("gift" in each.text for each in passages) == 100
    assert sum(sizes) < 5 * one.records[-1].input.size


def test_a_delta_that_does_not_match_its_hash_is_not_believed(journal):
    run = recorded(journal, growing())

    def altered(base, ref):
        pieces = run.delta_from(base, ref) or []
        return [each.replace(b"gift", b"gone") if type(each) is bytes else each for each in pieces]

    reader = RequestReader(replace(run, delta_from=altered))
    for step in run.records:
        assert reader.read(step.input).tree() == run.tree(step.input)


@pytest.mark.parametrize("sent", [[], list(bodies(2))[:12], [{"a": [{}, [], "\x7f", 1e22, 2**63]}]])
def test_show_streams_the_json_of_the_whole_description(journal, capsys, sent):
    run = recorded(journal, sent)
    with pytest.raises(SystemExit):
        main(["show", run.id, "--json"])
    whole = json.dumps(journal.describe(run.id), indent=2).replace("\x7f", "\\u007f")
    assert capsys.readouterr().out == whole + "\n"


def test_a_phrase_is_found_anywhere_in_a_text_that_is_read_in_parts(journal):
    words = [f"w{number:06}" for number in range(50_000)]
    recorded(journal, [" ".join(words)])
    for start in (0, 12_499, 24_990, 49_980):
        [listed] = journal.listing(search=f'"{" ".join(words[start : start + 15])}"')
        assert words[start] in listed.hit.snippet
