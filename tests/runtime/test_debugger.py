"""`replay --break` opens the debugger in the user's frame, and that causes no drift."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import runback
from tests.support.tool_loop import loop, script

seen = []


def look(wait=0.0):
    """Stands for another debugger, which opens in the frame that calls it."""
    frame = sys._getframe(1)
    seen.append((frame.f_code.co_name, frame.f_code.co_filename, dict(frame.f_locals)))
    print("a prompt", time.time())
    time.sleep(look.seconds)


@pytest.fixture
def hook(monkeypatch):
    seen.clear()
    look.seconds = 0
    monkeypatch.setenv("PYTHONBREAKPOINT", "another.debugger")
    monkeypatch.setattr(sys, "breakpointhook", look)


@runback.step
def price_of(item):
    return len(item)


@runback.effect
def charge_for(cents):
    return price_of("fee") + cents


@runback.agent
def checkout():
    total = 0
    for item in ("tea", "biscuits"):
        total += price_of(item)
    print("total", total, time.time())
    return charge_for(total)


def test_another_debugger_sees_the_variables_of_that_moment(journal, hook):
    checkout()
    assert journal.replay("last", break_at="price_of#2", strict=True).verdict == "match"
    assert seen == [("checkout", __file__, {"total": 3, "item": "biscuits"})]


def test_a_step_inside_a_tool_breaks_before_the_tool(journal, hook, capsys):
    checkout()
    assert journal.replay("last", break_at=4).verdict == "match"
    assert seen[0][2]["total"] == 11
    assert "before step 3 ('charge_for'), because step 4 lies inside" in capsys.readouterr().err


def test_earlier_drift_opens_the_debugger_where_it_happens(journal, hook):
    checkout()

    @runback.agent
    def changed():
        item = "coffee"
        return price_of(item)

    assert journal.replay("last", agent=changed, break_at=3).verdict == "drift"
    assert seen == [("changed", __file__, {"item": "coffee"})]


def test_a_discovered_tool_breaks_in_its_caller(journal, server, hook):
    def post_parcel(grams):
        return "posted"

    def dispatch(name, given):
        return post_parcel(**given)

    script(server, ("post_parcel", {"grams": 5}))
    agent = runback.agent(lambda: loop(server, dispatch))
    agent()
    assert journal.replay("last", agent=agent, break_at="post_parcel").verdict == "match"
    assert (seen[0][0], seen[0][2]["given"]) == ("dispatch", {"grams": 5})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["threads", "asyncio"])
def test_the_agents_timeouts_stand_still(journal, hook, kind):
    @runback.agent
    def threads():
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: price_of("tea")).result(timeout=0.7)

    async def within_a_deadline():
        async with asyncio.timeout(0.7):
            price = price_of("tea")
            for _ in range(3):
                await asyncio.sleep(0)
        return price

    agent = (
        threads if kind == "threads" else runback.agent(lambda: asyncio.run(within_a_deadline()))
    )
    agent()
    look.seconds = 0.9
    assert journal.replay("last", agent=agent, break_at=1).verdict == "match"
    assert len(seen) == 1


@pytest.mark.slow
def test_pdb_reads_variables_steps_on_and_quits(cli, write):
    write(
        "agent.py",
        """
        import runback

        @runback.step
        def price_of(item):
            return len(item)

        def main():
            total = 0
            for item in ("tea", "biscuits"):
                total += price_of(item)
            print("total", total)

        main()
        """,
    )
    cli("record", "--", "python", "agent.py")
    commands = "p (item, total)\nstep\np total * 100\ncontinue\n"
    done = cli("replay", "last", "--strict", "--break", 2, input=commands)
    assert "agent.py(11)main()" in done.stdout
    assert "('biscuits', 3)" in done.stdout
    assert "1100" in done.stdout
    assert "match" in done.stderr
    ended = cli("replay", "last", "--break", 2, input="quit\n", code=3)
    assert "ended in the debugger" in ended.stderr
    assert "Traceback" not in ended.stderr
