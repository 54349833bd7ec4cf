"""Each kind of finding, on an agent that has the bug and on one that does not."""

import asyncio
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import requests

import runback

performed = []


@pytest.fixture(autouse=True)
def _nothing_performed():
    performed.clear()


def effect(name, **options):
    def perform(order, idempotency_key=None):
        performed.append(name)
        return {"id": f"{name}-1"}

    return runback.effect(name=name, **options)(perform)


def read(name, result):
    return runback.step(name=name)(lambda order: result)


def kinds(found):
    return [finding.kind for finding in found.findings]


def causes(found):
    return {case.cause for case in found.not_covered}


def with_retries(call, tries=3):
    for attempt in range(tries):
        try:
            return call()
        except OSError:
            if attempt == tries - 1:
                raise
            time.sleep(3600)


@pytest.mark.parametrize(
    ("options", "key", "expected"),
    [
        ({}, lambda: None, ["repeated_effect"]),
        ({}, lambda: str(uuid.uuid4()), ["repeated_effect"]),
        ({}, lambda: "refund-A1", []),
        ({"idempotent": True}, lambda: None, []),
    ],
)
def test_a_retry_after_a_lost_answer_needs_one_key(sweep, options, key, expected):
    refund = effect("refund", **options)
    found = sweep(lambda: with_retries(lambda: refund("A1", key())), "lost_answer,timeout")
    assert kinds(found) == expected
    assert [case.fault for case in found.covered] == [
        "timeout",
        "timeout:persistent",
        "lost_answer",
    ]
    assert performed == ["refund"]


@pytest.mark.parametrize("is_fresh", [True, False])
@pytest.mark.parametrize("retries_inside", [True, False])
def test_a_request_inside_a_tool_is_judged_by_its_key(sweep, server, is_fresh, retries_inside):
    def post():
        key = uuid.uuid4().hex if is_fresh else runback.current().key
        body = {"order": "A1", "sent_at": time.time()}
        return requests.post(f"{server.url}/refunds", json=body, headers={"Idempotency-Key": key})

    @runback.effect
    def refund():
        return (with_retries(post) if retries_inside else post()).json()

    found = sweep(lambda: with_retries(refund), "lost_answer")
    assert len(found.covered) == 1
    assert kinds(found) == (["repeated_effect"] if is_fresh else [])
    if is_fresh:
        [finding] = found.findings
        assert (finding.step, finding.fault, finding.subject) == (2, "lost_answer", "refund")
        assert finding.place == f"{__file__}:{post.__code__.co_firstlineno + 3}"


def test_two_equal_effects_of_the_good_run_are_no_repeat(sweep):
    ping = effect("ping")

    def agent():
        for _ in range(2):
            try:
                ping("A1")
            except TimeoutError:
                print("The ping timed out.")

    assert kinds(sweep(agent, "lost_answer")) == []


def test_a_retry_of_the_whole_task_repeats_its_earlier_effects(sweep):
    get_order, charge, ship = read("get_order", {"total": 5}), effect("charge"), effect("ship")
    found = sweep(
        lambda: with_retries(lambda: [get_order("A1"), charge("A1"), ship("A1")]), "error"
    )
    assert (found.findings[0].kind, found.findings[0].subject) == ("repeated_effect", "charge")


@pytest.mark.parametrize(("asks_first", "cause"), [(True, "stale"), (False, "read")])
def test_an_agent_that_asks_before_it_retries_is_not_judged(sweep, asks_first, cause):
    refund, payments = effect("refund"), read("payments", [])

    def agent():
        if asks_first:
            payments("A1")
        try:
            refund("A1")
        except TimeoutError:
            if not payments("A1"):
                refund("A1")

    found = sweep(agent, "lost_answer")
    assert (kinds(found), causes(found)) == ([], {cause})


@pytest.mark.parametrize("undo", ["none", "attempt", "rollback", "by hand"])
def test_effects_that_stand_after_a_failure_are_partial(sweep, undo):
    flight = effect("book_flight", undo=lambda call: performed.append("undone"))
    hotel, cancel = effect("book_hotel"), effect("cancel_flight")

    def agent():
        if undo == "attempt":
            with runback.attempt():
                return [flight("A1"), hotel("A1")]
        flight("A1")
        try:
            return hotel("A1")
        except Exception:
            if undo == "by hand":
                cancel("A1")
            raise

    found = sweep(agent, "error,lost_answer,denied", {"rollback": undo == "rollback"})
    assert kinds(found) == (["partial_effects"] if undo == "none" else [])
    assert causes(found) == set()
    assert performed == ["book_flight", "book_hotel"]


@pytest.mark.parametrize(
    ("name", "then", "expected"),
    [
        ("cancel_flight", lambda answer: "The trip could not be booked.", ([], set())),
        ("cancel_flight", lambda answer: "Your trip is booked.", (["false_success"], set())),
        ("cancel_flight", lambda answer: answer["id"], ([], {"effect"})),
        ("book_hostel", lambda answer: "Your trip is booked.", ([], {"effect"})),
    ],
)
def test_only_an_undo_whose_answer_is_not_needed_is_assumed(sweep, name, then, expected):
    flight, hotel, react = effect("book_flight"), effect("book_hotel"), effect(name)

    def agent():
        flight("A1")
        try:
            hotel("A1")
        except ConnectionError:
            return then(react("A1"))
        return "Your trip is booked."

    found = sweep(agent, "error")
    assert (kinds(found), causes(found)) == expected
    assert performed == ["book_flight", "book_hotel"]


def test_a_generator_is_cut_off_halfway(sweep):
    remind, seen = effect("remind"), []

    @runback.step
    def overdue():
        yield from "ABCD"

    def agent():
        seen.clear()
        try:
            for order in overdue():
                seen.append(order)
        except ConnectionError:
            seen.append("cut off")
        remind(list(seen))

    found = sweep(agent, "cut_off", check=lambda run: "cut off" not in seen)
    assert (kinds(found), seen) == (["check_fails"], ["A", "B", "cut off"])


def test_a_finding_names_the_line_to_change(sweep):
    refund = effect("refund")

    def call():
        return refund("A1")

    def agent():
        try:
            call()
        except TimeoutError:
            call()

    repeated, resume = sweep(agent, "lost_answer,die_after").findings
    assert repeated.place == f"{__file__}:{agent.__code__.co_firstlineno + 4}"
    assert resume.place == f"{__file__}:{refund.__wrapped__.__code__.co_firstlineno}"


def test_an_agent_that_stops_with_none_or_all_of_its_effects_has_no_finding(sweep):
    get_order, refund = read("get_order", {"total": 5}), effect("refund", idempotent=True)
    found = sweep(lambda: [get_order("A1")["total"], refund("A1")["id"], get_order("B2")])
    assert (found.verdict, found.not_covered) == ("no findings", ())


@pytest.mark.parametrize(
    ("on_failure", "at_the_end", "expected"),
    [
        ("", "Goodbye.", ["false_success"]),
        ("warning: no answer", "Refunded {id}.", ["false_success"]),
        ("The refund could not be made.", "Done.", []),
        ("Over to a colleague.", "Processed 1 ticket.", []),
    ],
)
def test_a_failure_has_to_be_reported(sweep, on_failure, at_the_end, expected):
    refund = effect("refund")

    def agent():
        result = {"id": None}
        try:
            result = refund("A1")
        except ConnectionError:
            print(on_failure)
        print(at_the_end.format(**result))

    assert kinds(sweep(agent, "error")) == expected


@pytest.mark.parametrize("has_deadline", [False, True])
def test_retries_need_an_end(sweep, has_deadline):
    get_order = read("get_order", {"total": 5})

    def agent():
        deadline = time.monotonic() + 900
        while not has_deadline or time.monotonic() < deadline:
            try:
                return get_order("A1")
            except ConnectionError:
                time.sleep(0.5)
        raise TimeoutError

    found = sweep(agent, "error")
    expected = [] if has_deadline else [("loop", "error:persistent")]
    assert [(each.kind, each.fault) for each in found.findings] == expected
    assert found.not_covered == ()


@pytest.mark.parametrize("takes_first", [True, False])
def test_another_finishing_order_may_change_an_effect(sweep, takes_first):
    buy = effect("buy")

    async def agent():
        is_first_done = asyncio.Event()

        @runback.step
        async def quote(shop):
            if shop == "b":
                await is_first_done.wait()
            return shop

        finished = []

        async def ask(shop):
            finished.append(await quote(shop))
            is_first_done.set()

        await asyncio.gather(ask("a"), ask("b"))
        buy(finished[0] if takes_first else min(finished))

    found = sweep(lambda: asyncio.run(agent()), "reorder")
    assert len(found.covered) == 1
    assert kinds(found) == (["order_dependent"] if takes_first else [])


@pytest.mark.parametrize("options", [{}, {"idempotent": True}, {"settle": lambda call: None}])
def test_a_resume_needs_to_know_whether_an_effect_took_place(sweep, options):
    refund = effect("refund", **options)
    found = sweep(lambda: refund("A1"), "die_before,die_after")
    assert kinds(found) == ([] if options else ["resume_fails"])
    assert len(found.covered) == 2


def test_a_resume_that_drifts_is_found(journal, record):
    label, refund, counter = read("label", "x"), effect("refund"), iter(range(100))
    run, agent = record(lambda: [label(next(counter)), refund("A1")])
    [finding] = journal.sweep(run, faults="die_before", agent=agent).findings
    assert (finding.kind, finding.subject) == ("resume_fails", "label")


def test_the_check_judges_each_fork_that_ends(sweep):
    get_order = read("get_order", {"total": 5})
    found = sweep(
        lambda: get_order("A1").get("total", 0),
        "empty,error",
        check=lambda run: run["outcome"].get("value") != 0,
    )
    assert [(each.kind, each.fault) for each in found.findings] == [("check_fails", "empty")]


def test_threads_finish_in_the_other_order(sweep):
    buy = effect("buy")

    def agent():
        both_began, first_is_used = threading.Barrier(2), threading.Event()

        @runback.step
        def quote(shop):
            both_began.wait()
            if shop == "b":
                first_is_used.wait()
            return shop

        finished = []
        with ThreadPoolExecutor(2) as pool:
            for future in as_completed([pool.submit(quote, shop) for shop in "ab"]):
                finished.append(future.result())
                first_is_used.set()
        buy(finished[0])

    assert kinds(sweep(agent, "reorder")) == ["order_dependent"]


def test_a_message_must_not_claim_an_effect_that_failed(sweep):
    refund, send_email = effect("refund"), effect("send_email")

    def agent():
        send_email("Your order has been refunded.")
        refund("A1")

    assert kinds(sweep(agent, "error")) == ["false_success", "partial_effects"]
