import json
from pathlib import Path

import pytest

import runback
from runback.experiments import checks

PRICES = "[prices.small]\ninput = 1000\noutput = 10000\n"


def test_each_word_of_the_vocabulary_passes_and_fails(desk, judged, write):
    write("runback.toml", PRICES)
    pairs = [
        ('called("pay")', 'called("cancel")'),
        ('!called("cancel")', '!called("pay")'),
        ('called("pay", {"cents": 100.0})', 'called("pay", {"cents": 99})'),
        ('called("policy", {"order": 0})', 'called("policy", {"order": false})'),
        ('count("pay") == 1', 'count("pay", {"euros": 1}) == 1'),
        ('in_order("policy", "pay")', 'in_order("pay", "policy")'),
        ('only_after("pay", "policy")', 'only_after("policy", "pay")'),
        ('only_after("cancel", "policy")', 'in_order("policy", "cancel")'),
        ('tools == ["policy", "pay"]', '"cancel" in tools'),
        ("effects.all(e, e.args.cents <= 100)", "effects.exists(e, e.args.cents > 100.5)"),
        ("calls[0].result.percent == 100", "size(calls) > 2"),
        ('!(calls[0].name == "a" && calls[1].name == "b")', 'calls[1].status != "ok"'),
        ('answer.lowerAscii().contains("100")', '!answer.matches("^1")'),
        ("tokens == 13 && model_calls == 1 && steps == 3", "tokens < 13"),
        ("cost < 0.05", "cost < 0.03"),
        ("seconds < 600", "seconds < 0"),
        ('status == "ok" && tags.queue == "refunds"', 'run.id == "other"'),
    ]
    found = {pair: (judged(pair[0]).verdict, judged(pair[1]).verdict) for pair in pairs}
    assert found == dict.fromkeys(pairs, ("pass", "fail"))


def test_what_a_run_lacks_is_unverifiable_unless_the_rest_decides(desk, judged):
    assert "cost, which is not known" in judged("cost < 1").reason
    assert judged("!(cost > 1)").verdict == "unverifiable"
    assert judged('called("pay") && cost < 1').verdict == "unverifiable"
    assert judged('called("cancel") && cost < 1').verdict == "fail"
    assert "the key euros" in judged("effects[0].args.euros > 1").reason
    assert judged("effects.all(e, e.args.euros > 1)").verdict == "unverifiable"
    assert "but has pay" in judged('!called("payy")').reason


def test_arguments_that_were_not_captured_match_nothing_and_rule_out_nothing(desk, judged, write):
    write("runback.toml", '[tools.pay]\ncapture = "metadata"\n')
    desk.record("bare")
    assert judged('called("pay")', "bare").verdict == "pass"
    assert "not recorded" in judged('!called("pay", {"cents": 5})', "bare").reason
    write("runback.toml", '[redact]\npatterns = ["A-[0-9]+"]')
    desk.record("redacted", order="A-12345")
    assert "redacted" in judged('!called("policy", {"order": "A-12345"})', "redacted").reason


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('caled("pay")', "Did you mean called?"),
        ('called("pay"', "not valid CEL"),
        ("called(pay)", "Text needs quotes"),
        ('not called("pay")', "not valid CEL"),
        ('called("pay") and cost < 1', "not valid CEL"),
        ('called("pay", 5)', "wrong arguments"),
        ('count("pay")', "neither true nor false"),
        ("tokns > 5", "Did you mean tokens?"),
        ("time < 30", "no variable named time"),
        ('status="ok"', "not valid CEL"),
        ('status = "ok"', "not valid CEL"),
        ("cost", "neither true nor false"),
        ('cost < "1"', "wrong types"),
        ('called("pay") && size(steps) < 3', "wrong types"),
        ('calls.exists(c, c.nmae == "pay")', "Did you mean name?"),
        ('answer.contain("x")', "Did you mean contains?"),
        ('"pay" in tols', "Did you mean tools?"),
        ("has()", "has takes one field"),
        ('answer.matches("(")', "not a valid regular expression"),
        ("calls.all(true)", "takes a name and an expression"),
        pytest.param("(" * 900 + "cost < 1" + ")" * 900, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_is_an_error_and_never_reaches_the_shell(text, words):
    with pytest.raises(runback.Error) as raised:
        checks.parse(text)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "command",
    [
        "python check.py",
        "true",
        "exit 1",
        "./count",
        "run/check.sh > log",
        "! grep -q 'called(\"pay\")'",
        "(cd sub && sh check.sh)",
        "[ -f done ]",
        'test "$(cat)" != ""',
        "status=ok sh check.sh",
        "LIMIT=5 sh check.sh < input",
        "grep -q ok > /dev/null",
        '"/opt/my python/python" -c "exit(1 < 2)"',
        "$CHECK --fast",
        "f() { exit 0; }; f",
        "if (true); then exit 0; fi",
        "cat >1.json",
        "not-installed --strict",
    ],
)
def test_a_shell_command_stays_one(command):
    assert checks.parse(command) == runback.CheckSpec(command=command)


def test_checks_are_named_in_the_settings(desk, judged, journal, write):
    write("runback.toml", """[checks]\npaid = 'called("pay")'\nscript = {command = "exit 1"}""")
    assert [judged(name).verdict for name in ("paid", "script")] == ["pass", "fail"]
    assert checks.parse("script", commands=False).label == "script: exit 1"
    for typed in ("exit 1", runback.CheckSpec(command="exit 0", name="script")):
        with pytest.raises(runback.Error, match="a command cannot be given"):
            checks.parse(typed, commands=False)
    with pytest.raises(runback.Error, match="Did you mean paid"):
        checks.parse("payd")
    write("runback.toml", '[checks.both]\ncommand = "true"\njudge = "Is it?"')
    with pytest.raises(runback.Error, match="exactly one of"):
        checks.parse("both")


def test_a_simulated_or_withheld_effect_counts_as_called(desk, journal):
    check = 'called("pay", {"cents": 50})'
    expected = {"before": "fail", "after": "pass", "reason": None}
    change = {"at": "policy", "result": {"percent": 50}, "check": check}
    assert journal.fork("desk", **change).check == expected

    @runback.step
    def price():
        return 100

    @runback.effect
    def pay(cents):
        return cents

    @runback.agent
    def till():
        return pay(price())

    till()
    fork = journal.fork("last", at="price", result=50, check=check)
    assert fork.withheld
    assert (fork.check, fork.checked_with) == (expected, check)


def test_an_imported_run_has_calls_and_an_answer_but_no_figures(journal, judged):
    function = {"name": "refund", "arguments": '{"cents": 200}'}
    call = {"id": "1", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "Refund me."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
        {"role": "assistant", "content": "Refunded."},
    ]
    Path("chat.json").write_text(json.dumps(messages))
    journal.import_("chat.json")
    check = 'count("refund", {"cents": 200}) == 1 && answer == "Refunded."'
    assert judged(check, "last").verdict == "pass"
    for figure in ("cost", "tokens", "seconds"):
        assert judged(f"{figure} < 1000", "last").verdict == "unverifiable"


@pytest.mark.parametrize(
    ("check", "missed"),
    [
        ('status == "ok"', ("dropped", "doubled", "changed")),
        ('called("pay")', ("doubled", "changed")),
        ('called("pay", {"cents": 100})', ("doubled",)),
        ('count("pay", {"cents": 100}) == 1', ()),
        (lambda run: [step["input"] for step in run["steps"][2:]] == [{"cents": 100}], ()),
    ],
)
def test_a_check_that_passes_altered_effects_is_too_weak(desk, journal, check, missed):
    found = checks.weakness(check, journal._store, ["desk"])
    assert (found.too_weak, found.missed) == (bool(missed), missed)
    assert (found.warning is not None) == bool(missed)
