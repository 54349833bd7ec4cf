"""An example of every page of the viewer. A new page needs a line in `PAGES`.

A name in braces is filled in from what `fill` returns.
"""

import contextlib
from urllib.parse import urlsplit

import runback
from tests.viewer import chats

PAGES = [
    "/",
    "/?q=gift+card&since=7d",
    "/triage",
    "{group}",
    "/runs/{failing}",
    "/runs/{failing}/conversation",
    "/runs/{failing}/steps/5",
    "/runs/{failing}/steps/4/fork",
    "/runs/{failing}/conditions",
    "/runs/{failing}/claims",
    "/runs/{failing}/audit",
    "/runs/short/blame",
    "/runs/short/forks",
    "/runs/short/export",
    "/compare?a=short&b={fork}",
    "/compare/export?a=short&b={fork}",
    "/experiments",
    "/experiments/{cohort}",
    "/experiments/{gate}",
    "/experiments/{sweep}",
    "/experiments/new/blame?run=short",
    "/experiments/tasks/forgotten",
    "/scorecard",
    "/inbox",
    "/inbox?run=approved&step=1",
    "/runs/waiting/steps/1/decision",
    "/runs/approved/review",
    "/runs/undone/resume",
    "/runs/undone/rollback",
    "/tasks/forgotten",
]
NOT_PAGES = {"static", "runs.value", "runs.end", "lists.picked", "lists.neighbour"}
"""The endpoints that only send a file, or only lead to another page."""

rates = {}


@runback.step
def rate(currency):
    return rates[currency]


@runback.effect(undo=lambda call: None)
def pay(cents):
    return "paid"


@runback.agent
def total(currency):
    return 100 * rate(currency)


@runback.agent
def pays():
    return pay(500)


def enough(run):
    return run["outcome"]["value"] > 100


def tipping(cents):
    tip = runback.effect(name="tip")(lambda cents: None)

    @runback.agent(name="tipping")
    def agent():
        try:
            tip(cents)
        except TimeoutError:
            tip(cents)

    return agent


def gate_and_sweep(journal):
    old, check = tipping(200), 'called("tip")'
    old.with_options(id="tipped")()
    gate = journal.gate(base=old, agent=tipping(400), check=check, name="tipping", jobs=1)
    return gate, journal.sweep("tipped", faults="lost_answer", check=check, agent=old, jobs=1)


def fill(journal, visitor, write):
    """Fills the store with what the pages show, and returns the names that `PAGES` needs."""
    chats.ticket(journal, "Refund my lamp.")
    failing = chats.ticket(journal, "Refund my kettle.", is_refunded=False, tags={"tier": "gold"})
    journal.score(failing, "tone", "curt", step=5, by="qa", reason="It does not apologise.")

    rates.update(GBP=0, USD=2)
    total.with_options(id="short")("GBP")
    total.with_options(id="fine")("USD")
    rates["GBP"] = 3
    fork = journal.fork("short", at=1, result=5)
    cohort = journal.cohort(at=1, refresh="rate", check=enough, name="total", jobs=1)
    journal.blame("short", check=enough, jobs=1, max_samples=3)
    gate, sweep = gate_and_sweep(journal)

    pays.with_options(id="undone")()
    journal.rollback("undone", to=0, agent=pays)

    write("runback.toml", "[tools.pay]\napproval = true\n")
    with contextlib.suppress(runback.Waiting):
        runback.agent(lambda: pay(500), name="payer").with_options(id="waiting")()
    with contextlib.suppress(runback.Waiting):
        pays.with_options(id="approved")()
    journal.approve("approved", 1, by="qa", args={"cents": 100})
    journal.signoff("approved", owner="qa", version="1", fallback="Pay by hand.")
    journal.note("approved", by="qa", wrong="Too much.", found="A complaint.", change="Halve it.")

    group = next(link for link in visitor.settled("/triage").links if "group=" in link)
    experiments = {"cohort": cohort.id, "gate": gate.id, "sweep": sweep.id}
    return {"failing": failing, "fork": fork.id, "group": group, **experiments}


def endpoint_of(app, path):
    return app.url_map.bind("localhost").match(urlsplit(path).path)[0]
