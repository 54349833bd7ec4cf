"""How long the viewer's pages take at size: python -m benchmarks.viewer

Times are of the processor, the least of three: for the server to make the page, and for Chromium's
main thread to show it, which is for how long the page does not respond.
"""

import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import runback
from benchmarks import listing
from runback.viewer.app import create_app
from tests.support import browser

STEPS, BYTES, RUNS = 5_000, 50_000_000, 100_000


@runback.step
def look_up(number: int) -> dict[str, object]:
    return {"order": f"A-{number}", "cents": number * 7}


@runback.step
def fetch() -> str:
    return random.Random(0).randbytes(BYTES // 2).hex()


@runback.agent
def agent(steps: int, is_large: bool = False) -> None:
    for number in range(steps):
        look_up(number)
    if is_large:
        fetch()


def shown(chromium: Any, address: str) -> float:
    with closing(chromium.new_page()) as page:
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(address)
        page.evaluate("new Promise(requestAnimationFrame)")
        metrics = tools.send("Performance.getMetrics")["metrics"]
    return next(each["value"] for each in metrics if each["name"] == "TaskDuration")


def measure(chromium: Any, journal: runback.Journal, pages: dict[str, str]) -> None:
    """Prints a row for each title and path."""
    app = create_app(journal, "token")
    client = app.test_client()
    with browser.serving(app) as origin:
        if "/triage?" in pages.values():
            start = time.process_time()
            client.post("/triage?token=token", headers={"Origin": "http://localhost"})
            while "Reading runs" in client.get("/triage?token=token").text:
                pass
            seconds = time.process_time() - start
            print(f"| triage of the newest 1,000, in the background | {seconds:.2f} s | | |")
        for title, path in pages.items():
            making, showing = [], []
            for _ in range(3):
                start = time.process_time()
                answer = client.get(f"{path}&token=token", follow_redirects=True)
                making.append(time.process_time() - start)
                showing.append(shown(chromium, f"{origin}{path}&token=token"))
            assert answer.status_code == 200
            size = f"{len(answer.data) / 1000:,.0f} KB"
            print(f"| {title} | {min(making):.2f} s | {min(showing):.2f} s | {size} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        store = Path(folder, "long")
        for id, arguments in {"long": (STEPS,), "other": (STEPS - 1,), "large": (0, True)}.items():
            agent.with_options(id=id, store=store)(*arguments)
        pages = {
            f"step 4,321 of {STEPS:,}": "/runs/long?step=4321",
            "the conversation at that step": "/runs/long/conversation?step=4321",
            "two such runs compared": "/compare?a=long&b=other",
            f"a step with a value of {BYTES // 10**6} MB": "/runs/large?step=1",
        }
        measure(chromium, runback.Journal(store), pages)

        store = Path(folder, "many")
        listing.fill(store, RUNS)
        pages = {
            f"the list, of {RUNS:,} runs": "/?",
            "a search of those for a rare word": "/?q=zither",
            "a search for a word that they all hold": "/?q=order",
            "a search for an id": "/?q=run-54321",
            "the estimate for a triage": "/triage?agent=desk",
            "a triage that is kept": "/triage?",
        }
        measure(chromium, listing.add_hits(store), pages)


if __name__ == "__main__":
    main()
