from __future__ import annotations

import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from pkgutil import resolve_name

import click

from runback.cli import options
from runback.cli.hints import with_store
from runback.cli.terminal import Terminal, text
from runback.core.errors import Error
from runback.experiments.cohort import Cohort
from runback.journal import Journal

_REPAIR = "get_refund_policy=runback.demo.shop:current_refund_policy"
_CHECK = shlex.join([sys.executable, str(Path(__file__).parents[1] / "demo" / "check.py")])
_OTHER_CUSTOMERS = [f"C-{number}" for number in range(78, 90)]
_DESK = "runback.demo.desk:handle"


@click.command("demo")
@click.option(
    "--base-url",
    metavar="URL",
    help="Use this OpenAI-compatible endpoint instead of the fake model.",
)
@click.option(
    "--model",
    metavar="NAME",
    help="Use this model at that endpoint. OPENAI_API_KEY is sent if it is set.",
)
@options.store_option
def command(base_url: str | None, model: str | None) -> None:
    """Watch an example: record a wrong refund, replay it and fix it.

    The demo needs no API key and no network.

    \b
    Examples:  runback demo
               runback demo --base-url http://127.0.0.1:8080/v1 --model smollm2
    """
    if bool(base_url) != bool(model):
        raise Error(
            "--base-url and --model go together.", "Give both, or neither to use the fake model."
        )
    agent = [sys.executable, "-m", "runback.demo.agent"]
    if base_url and model:
        agent += ["--base-url", base_url, "--model", model]
    with tempfile.TemporaryDirectory(prefix="runback-demo-") as folder:
        ledger = Path(folder, "payments")
        with _environment(DEMO_LEDGER=str(ledger), DEMO_CACHE="stale"):
            _Demo(options.journal(), ledger, model).play(agent)


class _Demo:
    def __init__(self, journal: Journal, ledger: Path, model: str | None) -> None:
        self._journal = journal
        self._ledger = ledger
        self._model = model
        self._terminal = Terminal()
        self._commands_run = 0
        self._paid = 0
        store = click.get_current_context().meta.get("store")
        self._store = ["--store", store] if store else []

    def play(self, agent: list[str]) -> None:
        say = self._terminal.line
        say(text("A support agent is asked to refund a pair of headphones.", "bold"))
        fake = "a local stand-in, not a real one. It decides from the tool results that it gets"
        say(f"The model is {self._model or fake}.")

        run = f"demo-{os.urandom(2).hex()}"
        self._run("Record it", "record", "--id", run, "--", *agent)
        self._run("See what happened", "show", run)
        self._run("Replay it offline: no model is asked and nothing is paid", "replay", run)
        if any(step.name == "get_refund_policy" for step in self._journal.show(run).steps):
            title = "The policy tool gave an expired policy. Fork at that step with a repaired tool"
            self._run(title, "fork", run, "--at", "get_refund_policy", "--tool", _REPAIR)
            fork = next(found.id for found in self._journal.runs() if found.parent == run)
            self._run("Compare the two", "diff", run, fork)
        else:
            say("\nThis model never asked for the refund policy, so there is no tool to repair.")

        payments = self._payments()
        say(f"\nPayments made so far: {len(payments)}.", *(f" {p}." for p in payments))
        # The experiments make a few hundred calls, which a real model would charge for.
        if not self._model:
            self._experiment(run)
            title = "What has not gone wrong yet? Try every fault at the refund"
            self._run(title, "sweep", run, "--at", "refund", "--offline", exits_with=1)
            say(f"\nPayments made by the sweep: {len(self._payments()) - self._paid}.")
        say(text(f"\nThe runs are in {self._journal.url}. Try next:", "bold"))
        for words in (
            ["show", run, "--conversation"],
            ["fork", run, "--at", "get_shipment", "--result", '{"days_since_delivery": 120}'],
            ["sweep", run],
            ["ui"],
            ["record", "--", "python", "your_agent.py"],
        ):
            say("  ", text(_typed(*words), "cyan"))

    def _experiment(self, demo: str) -> None:
        """Shows cohort and blame on an `@agent` in this process, so that forks start quickly."""
        say = self._terminal.line
        customers = _OTHER_CUSTOMERS
        say(f"\nMeanwhile, {len(customers)} more customers ask for refunds.")
        resolve_name(_DESK)(customers, self._journal.url, {"desk": demo})
        paid = self._paid = len(self._payments())
        check = "--check", _CHECK
        change = "--tag", f"desk={demo}", "--at", "get_refund_policy", "--tool", _REPAIR
        self._run("Try the repair on each of their runs", "cohort", *change, *check, "--yes")
        last = self._journal.experiment("last")
        assert isinstance(last, Cohort)
        rows = last.rows
        failed = next(row.run for row in rows if row.recorded == "fail")
        title = "If you did not know where to look: refresh the cache, and let blame find the step"
        self._run(title, "blame", failed, *check, DEMO_CACHE="fresh")
        say(f"\nPayments made by the cohort and the search: {len(self._payments()) - paid}.")

    def _payments(self) -> list[str]:
        return self._ledger.read_text().splitlines() if self._ledger.exists() else []

    def _run(self, title: str, *words: str, exits_with: int = 0, **variables: str) -> None:
        self._commands_run += 1
        self._terminal.line(text(f"\n{self._commands_run}. {title}", "bold"))
        python = shlex.quote(sys.executable)
        shown = ["python" if w == sys.executable else w.replace(python, "python") for w in words]
        line = [*map("=".join, variables.items()), _typed(*shown)]
        self._terminal.line(text(f"$ {' '.join(line)}", "cyan"))
        runback = click.get_current_context().find_root().command
        with _environment(**variables), redirect_stderr(sys.stdout):
            code = runback.main([*self._store, *words], "runback", standalone_mode=False)
        if (code or 0) != exits_with:
            raise Error(
                f"The demo stopped: `runback {words[0]}` exited with {code}.",
                "The cause is printed above.",
            )


def _typed(*words: str) -> str:
    return with_store(shlex.join(["runback", *words]))


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)
