import asyncio
import base64
import hashlib
import json
import re

import pytest

import runback
from runback.query import excerpts, timeline
from tests.support.stores import sql
from tests.viewer.reading import Page, Visitor, crawl

rates = {}


@runback.step
def rate(currency):
    return rates[currency]


@runback.step
def echo(value):
    return value


@runback.agent
def total(currency="GBP"):
    return 100 * rate("EUR") + 100 * rate(currency)


@runback.agent
def echoes(*said):
    for each in said:
        echo(each)


@runback.agent
def counts(steps):
    for number in range(steps):
        echo(number)


@pytest.fixture(autouse=True)
def _rates():
    rates.update(EUR=1, GBP=0, USD=2)


def enough(run):
    return run["outcome"]["value"] > 200


def listed(page):
    return [found["value"] for _, found in page.elements if "data-pick" in found]


def chat(write, journal, messages):
    return journal.import_([write("chat.json", json.dumps(messages))]).runs[0]


def test_an_empty_store_says_what_to_do_and_is_not_created(visitor, tmp_path):
    assert "runback record" in visitor.get("/").text
    assert "No experiments yet" in visitor.get("/experiments").text
    assert "Nothing is waiting" in visitor.get("/inbox").text
    assert "No recorded run" in visitor.get("/scorecard").text
    assert not (tmp_path / "store").exists()


def test_runs_are_searched_filtered_and_grouped(visitor, journal):
    total.with_options(id="first", tags={"tier": "gold star"})()
    with pytest.raises(KeyError):
        total.with_options(id="100%_wrong")("CHF")
    fork = journal.fork("first", at=2, result=5).id

    assert listed(visitor.get("/")) == ["100%_wrong", "first", fork]
    assert "step 2: the result, to 5" in visitor.get("/").text
    assert listed(visitor.get("/?status=failed")) == ["100%_wrong"]
    assert listed(visitor.get("/?q=%25_")) == ["100%_wrong"]
    assert listed(visitor.get("/?q='tier=gold star'")) == ["first", fork]
    assert listed(visitor.get(f"/?q={fork.upper()}")) == [fork]
    assert "No run matches" in visitor.get("/?q=tier=gold").text


@pytest.mark.usefixtures("any_store")
def test_the_list_is_paged_by_key(monkeypatch):
    monkeypatch.setattr("runback.viewer.pages.lists._RUNS_SHOWN", 2)
    for id in "abcde":
        total.with_options(id=id)()
    journal = runback.Journal()
    fork, visitor = journal.fork("b", at=2, result=5).id, Visitor(journal)
    page = visitor.get("/")
    total.with_options(id="newer")()
    pages = [listed(page)]
    while older := [link for link in page.links if "before=" in link]:
        pages.append(listed(page := visitor.get(f"/{older[0]}")))
    assert pages == [["e", "d"], ["c", "b", fork], ["a"]]
    assert listed(visitor.get("/?q=NEW&status=ok")) == ["newer"]


@pytest.mark.parametrize("id", ["a/b", "50%2F?x#y", "..", "é ü"])
def test_any_id_has_an_address(visitor, id):
    total.with_options(id=id)()
    link = next(link for link in visitor.get("/").links if link.startswith("/runs/"))
    assert f"{id} ok" in visitor.get(f"{link}/steps/1").text


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/runs/nope", 404, "There is no run 'nope'"),
        ("/runs/a/steps/9", 404, "has no step 9"),
        ("/runs/a/steps/1/error", 404, "has no error"),
        ("/runs/a?page=x", 400, "has to be a number"),
        ("/?before=99999999999999999999", 400, "has to be a number"),
        ("/?status=fine", 400, "not a status"),
        ("/compare?a=a", 400, "takes two runs"),
        ("/experiments/f00", 404, "names no experiment"),
        ("/tasks/f00", 404, "has been restarted"),
        ("/scorecard?since=then", 200, "is not a time"),
        ("/nowhere", 404, "no such page"),
    ],
)
def test_a_wrong_address_is_explained(visitor, path, status, words):
    total.with_options(id="a")()
    assert words in visitor.get(path, status).text


def test_a_damaged_run_hides_no_other(visitor, journal):
    total.with_options(id="hurt")()
    sql(journal, "UPDATE entries SET link = x'00'")
    total.with_options(id="whole")()
    assert listed(page := visitor.get("/")) == ["whole", "hurt"]
    assert "damaged" in page.text
    assert "runback check" in visitor.get("/runs/hurt", 500).text


def test_steps_nest_and_those_at_once_get_lanes(journal):
    @runback.step
    async def wait(name):
        await asyncio.sleep(0.01)

    @runback.agent
    async def part(name):
        await wait(name)
        await wait(name)

    @runback.agent
    async def whole():
        await asyncio.gather(part("a"), part("b"))
        echo("after")

    asyncio.run(whole())
    rows = timeline.rows_of(journal.show("last"))
    assert [(row.step.name, row.depth, row.lane) for row in rows] == [
        *[("part", 0, 1), ("wait", 1, None), ("wait", 1, None)],
        *[("part", 0, 2), ("wait", 1, None), ("wait", 1, None), ("echo", 0, None)],
    ]
    assert rows[3].bar[0] < sum(rows[0].bar) <= rows[-1].bar[0] + 0.01 < 100


def test_a_model_step_shows_what_is_new_and_pages_the_rest(visitor, journal, write):
    roles = ["user", "assistant"] * 40
    run = chat(write, journal, [{"role": r, "content": f"<{n}>"} for n, r in enumerate(roles)])
    page = visitor.get(f"/runs/{run}/steps/79")
    assert "New since step 77 assistant <77> user <78> The model's answer <79>" in page.text
    assert "Started not known" in page.text
    assert "user <0>" not in page.text
    earlier = next(link for link in page.links if "message=" in link)
    assert "user <0>" in visitor.get(earlier).text


def test_a_long_run_is_paged_and_a_link_lands_on_its_step(visitor):
    counts.with_options(id="long")(450)
    assert "/runs/long/steps/201" not in visitor.get("/runs/long").links
    page = visitor.get("/runs/long?step=420")
    assert "401\N{EN DASH}450 of 450 steps" in page.text
    assert "Step 420" in page.text


@pytest.mark.parametrize("value", ["x" * 9_000_000, list(range(50_000))], ids=["text", "list"])
def test_a_large_value_is_cut_and_can_be_had_whole(visitor, value):
    runback.agent(lambda: bool(runback.step(lambda: value)())).with_options(id="big")()
    page = visitor.get("/runs/big/steps/1")
    assert len(page.html) < 200_000
    assert "/runs/big/steps/1/output" in page.links
    whole = visitor.client.get("/runs/big/steps/1/output")
    assert whole.json == value
    assert whole.headers["Content-Disposition"].startswith("attachment")
    assert "too large to edit" in visitor.get("/runs/big/steps/1/fork").text


def test_values_that_are_not_there_say_why(visitor, journal, write, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "a1b2c3d4e5f6g7h8i9")
    write("runback.toml", '[tools.rate]\ncapture = "metadata"\n')
    echoes.with_options(id="secret")(secret, object(), "\u202e", "\ud800")
    total.with_options(id="bare")()
    assert "redacted" in visitor.get("/runs/secret/steps/1").text
    assert "capture failed" in visitor.get("/runs/secret/steps/2").text
    assert "\\u202e" in visitor.get("/runs/secret/steps/3").text
    assert "Not captured" in visitor.get("/runs/bare/steps/1").text
    assert not any(secret in page.html for page in crawl(visitor).values())

    journal.prune(content="0s")
    assert "Expired" in visitor.get("/runs/secret/steps/1").text
    assert "has expired" in visitor.get("/runs/secret/steps/1/output", 410).text
    crawl(visitor, "/compare?a=bare&b=secret")
    journal.erase(["bare"])
    crawl(visitor)


def test_a_comparison_folds_what_is_shared_and_marks_the_first_difference(visitor, journal):
    echoes.with_options(id="a")(1, 2, 3, 4)
    fork = journal.fork("a", at=3, result="three").id
    page = visitor.get(f"/compare?a=a&b={fork}")
    for words in ("Steps 1 to 2", "The result, to", "2 steps are the same", "First difference"):
        assert words in page.text
    assert "are the same" not in visitor.get(f"/compare?a=a&b={fork}&steps=all").text
    assert "No difference in 4 steps" in visitor.get("/compare?a=a&b=a").text

    again = journal.fork(fork, at=4, result="four").id
    tree = visitor.get("/runs/a/forks").text
    assert tree.index(fork) < tree.index(again) < tree.index('Step 4 the result, to "four"')


def test_a_comparison_passes_no_verdict_on_content_that_is_gone(visitor, journal, write):
    write("runback.toml", '[tools.pay]\ncapture = "metadata"\n')
    pay = runback.effect(name="pay")(lambda cents: None)
    for id, cents in {"a": 1, "b": 2}.items():
        runback.agent(lambda cents: pay(echo(cents))).with_options(id=id)(cents)
    assert "Effects unknown" in visitor.get("/compare?a=a&b=b").text
    journal.prune(content="0s")
    page = visitor.get("/compare?a=a&b=b").text
    assert "Effects unknown" in page
    assert "Content is missing, so these steps may differ." in page
    assert "No difference" not in page


def test_only_the_words_that_differ_are_marked():
    before, after = (
        f"{'so ' * 50_000}pay {n} to the shop, {w}" for n, w in ((9, "now"), (3, "no"))
    )
    marks = [[t for kind, t in side if kind == "mark"] for side in excerpts.sides(before, after)]
    assert marks == [["9", "now"], ["3", "no"]]


def test_a_cohort_and_a_blame_lead_down_to_each_fork(visitor, journal):
    total.with_options(id="short")()
    total.with_options(id="fine")("USD")
    rates["GBP"] = 3
    cohort = journal.cohort(at=2, refresh="rate", check=enough, jobs=1)
    blame = journal.blame("short", check=enough, jobs=1)

    page = visitor.get(f"/experiments/{cohort.id}?result=improved")
    assert "As recorded 1 of 2 9% to 91%" in page.text
    assert "/runs/short" in page.links
    assert "/runs/fine" not in page.links
    page = visitor.get("/runs/short/blame")
    assert blame.reason in page.text
    assert {f"/compare?a=short&b={f}" for p in blame.positions for f in p.forks} <= {*page.links}
    assert {f"/experiments/{cohort.id}", "/runs/short/blame"} <= {
        *visitor.get("/experiments").links
    }
    assert "Of 2 runs" in visitor.get("/scorecard").text

    journal.erase([blame.causes[0].fork])
    assert "No search yet" in visitor.get("/runs/short/blame").text


def test_a_claim_links_to_its_evidence(visitor):
    @runback.agent
    def quote():
        runback.claim("The order is A-1042.", evidence=echo({"order": "A-1042"}))

    quote.with_options(id="a")()
    assert "/runs/a/steps/1" in visitor.get("/runs/a/claims").links


def test_an_export_is_one_file_that_fetches_and_runs_nothing(visitor, journal, cli, tmp_path):
    echoes.with_options(id="a")("first words", "last words")
    fork = journal.fork("a", at=2, result="other words").id
    cli("export", "a", "-o", "run.html")
    cli("diff", "a", fork, "--html", "diff.html")
    for name, path in {"run": "/runs/a/export", "diff": f"/compare/export?a=a&b={fork}"}.items():
        page = Page((tmp_path / f"{name}.html").read_text())
        assert page.html == visitor.get(path).html
        assert "last words" in page.text
        assert not [
            e for e in page.elements if e[0] in ("script", "form") or {"href", "src"} & {*e[1]}
        ]
        style = re.search("<style>(.*)</style>", page.html, re.S)[1].encode()
        assert base64.b64encode(hashlib.sha256(style).digest()).decode() in page.html


def test_a_forks_page_names_the_levels_at_which_it_was_contained(journal, visitor):
    echoes("one")
    run = journal.show("last")
    fork = journal.fork(run, at=1, result="two")
    assert "File guard: Python only" in visitor.get(f"/runs/{fork.id}").text
    assert "File guard" not in visitor.get(f"/runs/{run.id}").text
