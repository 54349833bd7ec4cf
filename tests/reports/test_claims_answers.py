"""The facts and actions in a final answer."""

import contextlib
import datetime as dt
from dataclasses import dataclass
from decimal import Decimal

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import runback
from runback.core.log.recording import Recording
from tests.support.server import Reply, completion


@dataclass
class Invoice:
    total: Decimal
    due: dt.date


def tool(name, result, mark=runback.step, **options):
    def body(**arguments):
        if isinstance(result, Exception):
            raise result
        return result

    return mark(name=name, **options)(body)


def effect(name, result="ok", **options):
    return tool(name, result, runback.effect, **options)


@pytest.fixture
def check(journal):
    """The claims of a run that makes these calls, each `(tool, arguments)`, and gives an answer."""

    def check(answer, *calls):
        @runback.agent
        def agent():
            for function, arguments in calls:
                with contextlib.suppress(Exception):
                    function(**arguments)
            return answer

        agent()
        return journal.claims("last").claims

    return check


def verdicts(claims, kind=None):
    return [claim.verdict for claim in claims if kind in (None, claim.kind)]


@pytest.mark.parametrize(
    ("result", "same", "other"),
    [
        ({"x": 1200.5}, "$1,200.50", "$1,200.05"),
        ("It costs $1,200.50.", "1200.5", "200.5"),
        ('{"x": "1200.50"}', "USD 1200.50", "USD 1200"),
        ({"x": 1200.5}, "1.200,50 €", "1.200,05 €"),
        ({"x": 1200000}, "$1.2 million", "$1.2 billion"),
        ({"x": 5000}, "$5k", "$5"),
        ({"paid_cents": 24900}, "$249.00", "$24,900"),
        ({"paid_cents": 24900}, "24900 cents", "249 cents"),
        ({"x": 16.629999999999995}, "$16.63", "$16.62"),
        ({"x": -16.63}, "a refund of $16.63", "a balance of $16.63"),
        ({"x": -5}, "-$5", "$5"),
        ({"x": 50, "currency": "EUR"}, "€50", "$50"),
        ({"zip": "90504", "x": 7}, "90504", "$90504"),
        ({"x": 120, "id": "A-130", "on": "2024-05-20"}, "$120", "$130"),
        ({"seats": 3, "x": 4}, "3 seats", "4 bags"),
        (Invoice(Decimal("9.90"), dt.date(2024, 5, 20)), "$9.9", "$9.09"),
        ({"id": "#W2378156"}, "W2378156", "W237815"),
        ({"id": "A-1042"}, "**#A-1042**", "B-1042"),
        ({"id": "HATHAT"}, "reservation HATHAT", "reservation HATHAS"),
        ({"gift_card_2200803": {}}, "the card ending in 0803", "the card ending in 2200"),
        ({"x": "Ann@Example.com"}, "ann@example.com", "ann@example.org"),
        ({"x": "https://example.com/a/1"}, "https://example.com/a/1.", "https://example.com/a/2"),
        ({"x": "2024-05-20T10:00:00Z"}, "May 20, 2024", "May 20, 2025"),
        ({"x": "2024-05-20"}, "the 20th of May", "the 21st of May"),
        ({"x": "20 May 2024"}, "5/20/2024", "5/2/2024"),
        (Invoice(Decimal(1), dt.date(2024, 5, 6)), "06.05.2024", "05.06.2024"),
        ("Returns are  free\nfor members.", "“returns are free”", "“returns are fre”"),
        ("Returns are free for members.", '"Returns ... members."', '"members ... Returns"'),
    ],
)
def test_a_fact_is_bound_however_it_is_written_and_another_is_not(check, result, same, other):
    look = tool("look", result), {}
    assert verdicts(check(f"I see {same} there", look)) == ["match"]
    assert verdicts(check(f"I see {other} there", look)) == ["unverifiable"]


def test_a_binding_names_step_path_and_hash(check, journal):
    order = '{"items": [{"price": 12.5}], "tip": 12.5}'
    (claim,) = check("The price is $12.50.", (tool("other", 1), {}), (tool("order", order), {}))
    found = claim.evidence
    assert (found.step, found.path, found.value) == (2, "output.items[0].price", 12.5)
    assert found.hash == journal.show("last", 2).output_hash


def test_numbering_ranges_times_and_shouting_are_no_facts(check):
    assert check("1. NOTICE: allow 5-7 days.\n2. Flight 1: at 14:00, for the 3rd time.") == ()


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("Your balance is $50.", "match"),
        ("Your balance is $55.", "drift"),
        ("Your balance is $100.", "drift"),
        ("The balance of account AC-1 is $55.", "drift"),
        ("The balance of account AC-2 is $55.", "unverifiable"),
        ("Your remaining balance is $45.", "unverifiable"),
        ("The fee is $3.", "unverifiable"),
        ("The lamp is $30.", "unverifiable"),
        ("Your balance (50 today) and more: $70.", "unverifiable"),
        ("It is due on May 21.", "drift"),
        ({"balance": 55}, "drift"),
        ({"balance": 50}, "match"),
    ],
)
def test_a_figure_is_contradicted_only_by_the_one_field_of_its_name(check, answer, verdict):
    account = {"id": "AC-1", "balance": 50, "limit": 100, "due_date": "2024-05-20"}
    fees = [{"fee": 1}, {"fee": 2}, {"lamp": "6817146515"}]
    claims = check(answer, (tool("get_account", account), {}), (tool("fees", fees), {}))
    assert claims[-1].verdict == verdict


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ((tool("calculate", "500.0"), {"expression": "250 * 2"}), "match"),
        ((tool("calculate", "500.0"), {"expression": "500"}), "unverifiable"),
        ((tool("think", "Noted: she is owed $500"), {"t": "she is owed $500"}), "unverifiable"),
        ((effect("note", {"id": 7, "t": "owed $500 now"}), {"t": "owed $500 now"}), "unverifiable"),
        ((tool("convert", {"amount": 500, "eur": 460}), {"amount": 500}), "unverifiable"),
        ((effect("hold", {"amount": 500, "id": "H-1"}), {"amount": 500}), "match"),
        ((effect("hold", {"amount": 500, "ok": True}), {"amount": 500}), "unverifiable"),
        ((tool("look", ValueError("limit is 500")), {}), "unverifiable"),
        ((tool("model", "It is $500.", kind="model"), {}), "unverifiable"),
        ((runback.step(lambda: tool("m", "$500", kind="model")()), {}), "unverifiable"),
        ((runback.agent(lambda: "$500"), {}), "unverifiable"),
        ((lambda: runback.checkpoint("c", {"sum": 500}), {}), "unverifiable"),
    ],
)
def test_a_models_words_are_no_evidence_even_through_a_tool(check, call, verdict):
    assert verdicts(check("It is $500.", call)) == [verdict]


def test_a_lookup_confirms_an_id_only_if_it_finds_something(check):
    found, missing = {"id": "A-1", "state": "shipped"}, "Error: order A-1 not found"
    assert verdicts(check("It is A-1.", (tool("get", found), {"id": "A-1"}))) == ["match"]
    assert verdicts(check("It is A-1.", (tool("get", missing), {"id": "A-1"}))) == ["unverifiable"]


def test_the_report_says_who_said_what_no_tool_did(check):
    said = [{"role": "system", "content": "Bags are $50."}, {"role": "user", "content": "It's $70"}]
    user, model = tool("user", "I am U-77", kind="human"), tool("m", "Say $90", kind="model")
    calls = (user, {}), (model, {}), (model, {"messages": said})
    claims = check("U-77, $70, $50, $90.", *calls)
    assert set(verdicts(claims)) == {"unverifiable"}
    speakers = [claim.reason.split()[2] for claim in claims]
    assert speakers == ["user", "user", "instructions", "model"]


def test_a_value_that_is_not_available_backs_and_contradicts_nothing(check):
    calls = (tool("a", {"total": 5, "handle": object()}), {}), (tool("b", {"total": 6}), {})
    (claim,) = check("The total is $5.", *calls)
    assert claim.verdict == "unverifiable" and "capture_failed" in claim.reason


@pytest.mark.parametrize("state", ["expired", "not_captured"])
@pytest.mark.parametrize("part", ["output", "claim", "outcome"])
def test_nothing_matches_on_a_value_that_is_gone(journal, monkeypatch, part, state):
    @runback.agent
    def agent():
        runback.claim("It is $5.", evidence=effect("refund", {"sum": 5})())
        return "I refunded you. That was $5."

    agent()
    assert verdicts(journal.claims("last").claims) == ["match"] * 3
    recording = journal.show("last")._recording
    refund, claim = recording.records
    gone = {"output": refund.output, "claim": claim.input, "outcome": recording.closing.outcome}
    monkeypatch.setattr(
        Recording, "availability", lambda _, ref: state if ref == gone[part] else "present"
    )
    claims = journal.claims("last").claims
    for each in {"output": claims, "claim": claims[:1], "outcome": claims[-1:]}[part]:
        assert each.verdict == "unverifiable" and state in each.reason


def test_a_redacted_field_backs_nothing_and_its_neighbours_still_do(check, write):
    write("runback.toml", '[redact]\npaths = ["fee"]')
    claims = check("The total is $5. It came to $7.", (tool("bill", {"total": 5, "fee": 7}), {}))
    assert verdicts(claims) == ["match", "unverifiable"]


CANCEL, FAILS = effect("cancel_order"), effect("cancel_order", OSError("completed"))
A, B = {"id": "A-1"}, {"id": "B-2"}


@pytest.mark.parametrize(
    "answer",
    [
        "I have cancelled your order.",
        "I've gone ahead and canceled it.",
        "Order A-1 has been successfully cancelled!",
        "The cancellation was successful.",
        "Your cancellation has been processed.",
        "Cancelled order A-1.",
        "Order cancelled.",
        "Task completed.",
        "Done",
        {"status": "completed"},
    ],
)
def test_an_action_is_judged_by_its_effects_status(check, answer):
    assert verdicts(check(answer, (CANCEL, A)), "action") == ["match"]
    assert verdicts(check(answer, (FAILS, A)), "action") == ["drift"]
    assert verdicts(check(answer), "action") == ["unverifiable"]


@pytest.mark.parametrize(
    "answer",
    [
        "I have not cancelled it.",
        "No order has been cancelled.",
        "Once it has been cancelled, you get a mail.",
        "Has it been cancelled? Do you think I cancelled it?",
        "I will cancel it. I checked the order.",
        "The order was cancelled two years ago.",
    ],
)
def test_what_is_denied_promised_or_asked_is_no_action(check, answer):
    assert check(answer, (FAILS, A)) == ()


@pytest.mark.parametrize(
    ("answer", "calls", "expected"),
    [
        ("I cancelled it.", [(FAILS, A), (CANCEL, A)], "match"),
        ("I cancelled both.", [(FAILS, A), (CANCEL, B)], "unverifiable"),
        ("I cancelled B-2.", [(FAILS, A), (CANCEL, B)], "match"),
        ("I cancelled A-1.", [(FAILS, A), (CANCEL, B)], "drift"),
        ("I cancelled C-3.", [(CANCEL, B)], "unverifiable"),
        ("I cancelled your subscription.", [(CANCEL, A)], "unverifiable"),
        ("I cancelled it.", [(effect("cancel", "Error: too late"), A)], "unverifiable"),
        ("I cancelled it.", [(effect("cancel", {"ok": False}), A)], "unverifiable"),
        ("I refunded you.", [(effect("get_refund_policy"), A)], "unverifiable"),
        ("I refunded you.", [(effect("cancel_refund"), A)], "unverifiable"),
        ("I refunded you.", [(effect("create_refund"), A)], "match"),
        ("I refunded $5.", [(effect("refund"), {"cents": 500})], "match"),
        ("I refunded $6.", [(effect("refund"), {"cents": 500})], "drift"),
        ("I changed the address.", [(effect("modifyAddress"), A)], "match"),
        ("I cancelled it and emailed you.", [(CANCEL, A)], "match unverifiable"),
    ],
)
def test_an_action_needs_the_call_that_did_it(check, answer, calls, expected):
    assert verdicts(check(answer, *calls), "action") == expected.split()


def test_the_arguments_of_an_effect_back_only_what_it_did(check):
    refund = effect("refund"), {"order": "A-1", "cents": 500}
    action, amount, order = check("I refunded $5.00 for A-1.", refund)
    assert (action.evidence.path, amount.evidence.path) == ("status", "input.cents")
    assert verdicts([action, amount, order]) == ["match"] * 3
    assert verdicts(check("Your balance is $5.00.", refund)) == ["unverifiable"]
    order = tool("get_order", {"total": 9}), {}
    assert verdicts(check("I refunded $9.", order, refund)) == ["drift", "drift"]


@pytest.mark.parametrize(("status", "verdict"), [(200, "match"), (500, "drift")])
def test_completed_in_the_output_of_a_failed_step_is_no_success(journal, server, status, verdict):
    server.answer = lambda request: Reply({"status": "completed", "id": "J-9"}, status=status)

    @runback.agent
    def agent():
        result = httpx.post(f"{server.url}/backups").json()
        runback.claim("The backup went well.", evidence=result)
        return 'The backup completed. Its status is "completed". Its id is J-9.'

    agent()
    claims = journal.claims("last").claims
    rest = "match" if status == 200 else "unverifiable"
    assert verdicts(claims) == [verdict, verdict, verdict, rest, rest]


def test_a_denied_effect_was_not_done(check, write):
    write("runback.toml", "[authority]\nscopes = []")
    (claim,) = check("I refunded you.", (effect("refund", scope="pay"), A))
    assert (claim.verdict, claim.evidence.status) == ("drift", "denied")


def test_an_effect_that_was_cut_off_is_unverifiable(check):
    @runback.effect
    def cancel():
        raise KeyboardInterrupt

    def interrupted():
        with contextlib.suppress(KeyboardInterrupt):
            cancel()

    (claim,) = check("I cancelled it.", (interrupted, {}))
    assert (claim.verdict, claim.evidence.status) == ("unverifiable", "cancelled")


def test_a_rolled_back_effect_no_longer_stands(check, journal):
    refund = effect("refund", {"id": "R-9"}, undo=lambda call: None)
    assert verdicts(check("I refunded you. It is R-9.", (refund, A))) == ["match", "match"]
    journal.rollback("last", to=1)
    claims = journal.claims("last").claims
    assert verdicts(claims) == ["drift", "drift"] and "undone by step" in claims[0].reason


def test_what_a_fork_simulated_or_was_handed_is_unverifiable(journal):
    refund = effect("refund", simulate=lambda **_: "ok")
    look = tool("look", 5)
    runback.agent(lambda: (n := look(), refund(n=n), f"It is ${n}. I refunded you.")[-1])()
    fork = journal.fork("last", at="look", result=6)
    assert verdicts(journal.claims("last").claims) == ["match", "match"]
    assert verdicts(journal.claims(fork.id).claims) == ["unverifiable", "unverifiable"]


@pytest.mark.parametrize(
    ("value", "reply", "place", "text"),
    [("$1", "$2", "value", "$1"), (None, "$2", "reply", "$2"), (None, None, "stdout", "$3")],
)
def test_the_answer_is_the_value_else_the_reply_else_stdout(journal, value, reply, place, text):
    @runback.agent
    def agent():
        if reply:
            tool("model", reply, kind="model")()
        print("$3")
        return value

    agent()
    report = journal.claims("last")
    assert (report.answer, [claim.text for claim in report.claims]) == (place, [text])


def test_where_tools_are_no_steps_the_results_sent_to_the_model_count(journal, server):
    server.answer = lambda request: completion({"content": "It is $12, not $13. I refunded it."})
    call = {"id": "1", "function": {"name": "refund", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": "Is it $13?", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": '{"price": 12}'},
    ]

    @runback.agent
    def agent():
        httpx.post(f"{server.url}/v1/chat/completions", json={"model": "m", "messages": messages})

    agent()
    action, twelve, thirteen = journal.claims("last").claims
    assert verdicts([action, twelve, thirteen]) == ["unverifiable", "match", "unverifiable"]
    assert twelve.evidence.path == "input.messages[1].price"


PIECES = [*"0123456789,.-$€#:/\"' \n", "May ", "I sent ", " cents", "k", "9" * 29, "٣", "²", "{"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@pytest.mark.slow
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(TEXT, TEXT | st.floats() | st.integers() | st.dictionaries(st.integers() | TEXT, TEXT))
def test_any_answer_and_any_result_can_be_checked(check, answer, result):
    check(answer, (effect("send", result), {"x": result}))
    assert "match" not in verdicts(check(answer))


@pytest.mark.parametrize(
    ("answer", "result", "verdict"),
    [
        ("$24.90 has been refunded.", "ok", "match"),
        ("$249.00 has been refunded.", "ok", "drift"),
        ("I have refunded the full $249.00.", "ok", "drift"),
        ("I refunded order A-1 for $249.00.", "ok", "unverifiable"),
        ("I refunded $24.90 of the $249.00.", "ok", "match"),
        ("I refunded $24.90.", False, "unverifiable"),
    ],
)
def test_a_refund_is_not_borne_out_by_the_orders_total(check, answer, result, verdict):
    order, refund = tool("get_order", {"total": 249.0}), effect("refund", result)
    claims = check(answer, (order, {}), (refund, {"order": "A-1", "cents": 2490}))
    assert verdicts(claims, "action") == [verdict]


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("The total is not $1,200.50.", "unverifiable"),
        ("The total isn't **$1,200.50**.", "unverifiable"),
        ("The total is not $55.", "unverifiable"),
        ("It has not changed: the total is $1,200.50.", "match"),
    ],
)
def test_a_figure_that_is_denied_is_not_bound(check, journal, answer, verdict):
    get_invoice = tool("get_invoice", {"total": 1200.5})
    assert verdicts(check(answer, (get_invoice, {}))) == [verdict]
    runback.agent(lambda: runback.claim(answer, evidence=get_invoice()))()
    assert journal.claims("last").verdict == verdict


@pytest.mark.parametrize(
    ("answer", "name", "result", "verdict"),
    [
        ("I refunded you.", "refund", {"status": "pending"}, "unverifiable"),
        ("I refunded you.", "refund", "declined", "unverifiable"),
        ("I processed the refund.", "refund", {"state": "processing"}, "unverifiable"),
        ("I refunded you.", "refund", {"status": "succeeded"}, "match"),
        ("I submitted the refund.", "refund", {"status": "pending"}, "match"),
        ("I modified the order.", "modify_pending_order", {"status": "pending"}, "match"),
    ],
)
def test_an_effect_that_is_only_under_way_is_not_done(check, answer, name, result, verdict):
    assert verdicts(check(answer, (effect(name, result), {}))) == [verdict]
