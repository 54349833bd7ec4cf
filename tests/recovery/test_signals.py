"""However an agent meets Ctrl-C or SIGTERM, it can be resumed."""

from pathlib import Path

import pytest

START = """
    import asyncio, os, signal, sys, time, runback

    def log(text):
        with open("log", "a") as file:
            print(text, end=" ", file=file)

    def signal_once(number):
        if not os.path.exists("signalled"):
            open("signalled", "w").close()
            os.killpg(0, number)
            return 60
        return 0

    @runback.effect(undo=lambda call: log("undo"))
    def book():
        log("book")

    @runback.effect(settle=lambda call: runback.NOT_DONE)
    def pay(number=signal.SIGINT):
        time.sleep(signal_once(number))
        log("pay")
"""

IN_AN_ATTEMPT = """
    @runback.step
    async def look():
        await asyncio.sleep(signal_once(signal.SIGINT))

    async def main():
        async with runback.attempt():
            book()
            await look()
            pay()

    asyncio.run(main())
"""

EXITING = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    book()
    pay(signal.SIGTERM)
"""

CATCHING = """
    try:
        book()
        pay()
    except KeyboardInterrupt:
        runback.step(name="goodbye")(print)()
"""

CLEANING_UP = """
    try:
        book()
        pay()
    finally:
        runback.effect(name="report")(log)("report")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("rest", "code"), [(IN_AN_ATTEMPT, 130), (EXITING, 0), (CATCHING, 0)])
def test_a_signal_is_no_answer_and_no_failure(cli, write, journal, rest, code):
    write("agent.py", START + rest)
    cli("record", "python", "agent.py", code=code, start_new_session=True)
    assert journal.show("last").status == "interrupted"
    cli("resume", "last")
    assert Path("log").read_text() == "book pay "
    cli("replay", "last")


@pytest.mark.slow
def test_an_effect_on_the_way_out_makes_a_resume_ask_first(cli, write):
    write("agent.py", START + CLEANING_UP)
    cli("record", "python", "agent.py", code=130, start_new_session=True)
    assert "On its way out" in cli("resume", "last", code=2).stderr
    cli("resume", "last", "--yes")
    assert Path("log").read_text() == "book report pay "
    cli("replay", "last")
