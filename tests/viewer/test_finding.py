"""The list of runs, triage, and the way from one run to the next."""

import threading

import pytest

import runback
from runback.query import indexing
from runback.reports.triage import triaging
from tests.viewer import chats


@runback.agent
def greet(name):
    return runback.step(name="hello")(lambda: f"Hello, {name}")()


def listed(page):
    return [found["value"] for _, found in page.elements if "data-pick" in found]


def link_with(page, text):
    return next(link for link in page.links if text in link)


@pytest.fixture
def tickets(journal):
    """The lamp and the rug are refunded. The kettle and the chair are not."""
    return {
        "lamp": chats.ticket(journal, "I don't want the lamp.", tags={"thread": "t1"}),
        "kettle": chats.ticket(journal, "Refund the kettle.", is_refunded=False),
        "rug": chats.ticket(journal, "Refund the rug.", tags={"tier": "gold"}),
        "chair": chats.ticket(journal, "Refund the chair.", is_refunded=False),
    }


@pytest.mark.usefixtures("any_store")
def test_the_list_takes_every_filter(visitor, tickets):
    greet.with_options(id="greeting")("Ada")
    names = {run: name for name, run in tickets.items()} | {"greeting": "greeting"}
    expected = {
        "q=KETTLE": "kettle",
        'q="gift card"': "chair kettle",
        'q="card gift"': "",
        "q=don't want, don't": "lamp",
        "q=refund tier=gold": "rug",
        "q=gree": "greeting",
        "q=gree&calling=refund": "",
        "tag=tier=gold": "rug",
        "failed=yes": "chair kettle",
        "score=reward>0, reward<2": "rug lamp",
        "agent=greet": "greeting",
        "calling=hello": "greeting",
        "model=small&limit=2": "chair rug",
        "thread=t1": "lamp",
        "since=1h&status=ok&limit=1": "greeting",
        "until=2001-01-01": "",
    }
    for query, wanted in expected.items():
        assert [names[run] for run in listed(visitor.get(f"/?{query}"))] == wanted.split(), query


def test_a_row_says_what_was_asked_how_it_ended_and_where_it_matched(visitor, tickets):
    page = visitor.get("/?q=kettle+expired")
    for words in ("Refund the kettle.", "→ I could not refund it.", "reward=0"):
        assert words in page.text
    page = visitor.get("/?q=expired")
    assert "Step 4, result: Error: the gift card has expired" in page.text
    assert "<mark>expired</mark>" in page.html
    assert "/?thread=t1" in visitor.get("/").links


def test_an_exact_id_comes_first_and_once(visitor, monkeypatch):
    monkeypatch.setattr("runback.viewer.pages.lists._RUNS_SHOWN", 2)
    for id in ("job-1", "job-10", "job-11", "job-12"):
        greet.with_options(id=id)("Ada")
    page = visitor.get("/?q=JOB-1")
    assert listed(page) == ["job-1", "job-12", "job-11"]
    assert listed(visitor.get("/" + link_with(page, "before="))) == ["job-10"]

    page = visitor.get("/?limit=3")
    last = visitor.get("/" + link_with(page, "before="))
    assert listed(page) + listed(last) == ["job-12", "job-11", "job-10"]
    assert not [link for link in last.links if "before=" in link]


@pytest.mark.parametrize("path", ["/", "/triage"])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("since", "then", "is not a time"),
        ("score", "a<b", "not a number"),
        ("tag", "gold", "is not a tag"),
        ("limit", "-1", "is not a number of runs"),
    ],
)
def test_a_wrong_filter_is_explained_in_the_form(visitor, path, name, value, words):
    page = visitor.get(f"{path}?{name}={value}", 400)
    assert words in page.text
    assert page.value_of(name) == value


def test_a_search_says_when_it_has_to_index_first(visitor, monkeypatch):
    monkeypatch.setattr("runback.viewer.pages.common._INDEXED_AT_ONCE", 1)
    monkeypatch.setattr("runback.viewer.pages.common._SECONDS_HELD", 0)
    for name in ("Ada", "Bo"):
        greet.with_options(id=name.lower() * 2)(name)
    may_index = threading.Event()
    update = indexing.update

    def held(*arguments):
        may_index.wait(30)
        return update(*arguments)

    monkeypatch.setattr(indexing, "update", held)
    assert "Preparing runs for search: 0 of 2" in visitor.get("/?q=hello+bo").text
    may_index.set()
    assert listed(visitor.settled("/?q=hello+bo")) == ["bobo"]


@pytest.mark.usefixtures("any_store")
def test_next_and_previous_stay_in_the_list_that_led_to_the_run(visitor, tickets):
    page = visitor.get(link_with(visitor.get("/?failed=yes"), "/conversation"))
    page = visitor.get(link_with(page, "/next"))
    assert visitor.path == f"/runs/{tickets['kettle']}/conversation?among=failed%3Dyes"
    assert "There is no next run" in visitor.get(link_with(page, "/next")).text
    visitor.get(link_with(page, "/previous"))
    assert visitor.path.startswith(f"/runs/{tickets['chair']}/conversation")

    visitor.get(f"/runs/{tickets['kettle']}/previous")
    assert visitor.path == f"/runs/{tickets['rug']}"
    assert "no next run" in visitor.get(f"/runs/{tickets['rug']}/next?among=limit%3D2").text


@pytest.mark.usefixtures("any_store")
def test_a_triage_group_leads_through_its_runs_at_the_suspect_step(visitor, journal, tickets):
    group = journal.triage().groups[0]
    chart = visitor.settled("/triage")
    assert group.title in chart.text
    assert "2 of 2 failing 0 of 2 passing" in chart.text

    first, second = group.runs
    link = link_with(visitor.settled(link_with(chart, "group=")), "/steps/")
    assert link.startswith(f"/runs/{first.run}/steps/{first.step}?")
    page = visitor.get(link_with(visitor.get(link), "/next"))
    assert visitor.path.startswith(f"/runs/{second.run}/steps/{second.step}?")
    assert "There is no next run" in visitor.get(link_with(page, "/next")).text


def test_a_large_triage_is_estimated_started_stopped_and_kept(
    visitor, journal, tickets, monkeypatch
):
    monkeypatch.setattr("runback.viewer.pages.triage._STARTED_UNASKED", 3)
    monkeypatch.setattr("runback.viewer.pages.triage._SECONDS_HELD", 0)
    may_read, reads = threading.Event(), []
    summarise = triaging.summarise

    def held(run, *others):
        reads.append(run.id)
        may_read.wait(30)
        return summarise(run, *others)

    monkeypatch.setattr(triaging, "summarise", held)
    assert "This reads 4 runs" in visitor.get("/triage").text
    assert reads == []
    assert "Reading runs" in visitor.post("/triage").text
    visitor.post("/triage", stop="")
    may_read.set()
    assert "Stopped after" in visitor.settled("/triage").text
    assert len(reads) <= 1

    visitor.post("/triage")
    assert "gift card has expired" in visitor.settled("/triage").text
    reads.clear()
    assert "since this triage" not in visitor.get("/triage").text
    journal.score(tickets["rug"], "correct", False)
    assert "since this triage" in visitor.get("/triage").text
    assert reads == []

    journal.erase([tickets["kettle"], tickets["chair"]])
    assert "gift card" not in visitor.settled("/triage").text


def test_a_failed_run_shows_its_suspects_and_another_does_when_asked(visitor, journal, tickets):
    suspect = journal.triage(tickets["kettle"]).suspects[0]
    for tab in ("", "/conversation"):
        page = visitor.settled(f"/runs/{tickets['kettle']}{tab}")
        assert f"Suspect steps Step {suspect.step} " in page.text
        assert suspect.reason in page.text
    assert "Nothing says that this run failed" in visitor.get(f"/runs/{tickets['rug']}").text
    assert "likeliest is first" in visitor.settled(f"/runs/{tickets['rug']}?suspects=yes").text

    journal.prune(content="0s")
    assert suspect.reason not in visitor.get(f"/runs/{tickets['kettle']}").text
