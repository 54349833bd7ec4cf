"""Holds the public interface to interface.txt, where each line is `subject: item item ...`."""

import inspect
import json
import os
import re
import sys
import textwrap
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

import pytest_runback
import runback
from docs import reference
from runback.cli import main
from runback.core.settings import Settings
from runback.pytest_plugin import Recorded
from runback.query.description import FACTS
from runback.viewer.app import create_app
from tests.support import repository

PINNED = Path(__file__).with_name("interface.txt")
UPDATE = "UPDATE_INTERFACE=1 pytest tests/test_interface.py"
HEAD = f"""\
# Runback's public interface. Whatever is listed here has to keep working.
# A number is a parameter's position.
# To add what is new: {UPDATE}
"""
INTERNAL_VARIABLES = {"RUNBACK_JOB", "RUNBACK_GRANT", "RUNBACK_CHECK_LOG"}
# What lies under these keys is the agent's, or is named by it.
CONTENT = {
    *("input", "output", "error", "asked", "value", "expected", "got", "arguments", "recorded"),
    *("instead", "task", "tags", "packages", "sources", "settings", "tools", "policy", "dirty"),
    "unverifiable",
}


def test_the_interface_is_as_pinned(journal, write, capfd):
    found = defaultdict(set)
    # The commands come first, since they load the classes of their reports.
    documents = list(_documents(write, capfd))
    for part in (_python(), _commands(), documents, _elsewhere(journal)):
        for subject, items in sorted(part, key=lambda pair: pair[0]):
            found[subject].update(items)
    if os.environ.get("UPDATE_INTERFACE"):
        PINNED.write_text(_as_text(found))
    if complaint := _complaint(_read(PINNED.read_text()), found):
        pytest.fail(complaint, pytrace=False)


def test_what_is_gone_and_what_is_new_are_told_apart():
    pinned = _read(_as_text({"runback show": {"--json", "--store"}}))
    assert not _complaint(pinned, {"runback show": {"--store", "--json"}})
    gone, _, new = _complaint(pinned, {"runback show": {"--store", "-j"}}).partition("not pinned")
    assert "runback show: --json\n" in gone
    assert "runback show: -j\n" in new


def _complaint(pinned, found):
    def only_in(one, other):
        left = {subject: items - other.get(subject, set()) for subject, items in one.items()}
        return "".join(f"  {s}: {_in_order(items)}\n" for s, items in left.items() if items)

    gone, new = only_in(pinned, found), only_in(found, pinned)
    lines = []
    if gone:
        lines.append(f"This is pinned, and is gone. Users rely on it, so put it back:\n{gone}")
    if new:
        lines.append(f"This is public, and not pinned. Make it private, or pin it:\n{new}")
    if lines:
        lines.append(f"To rewrite {PINNED.name}, run: {UPDATE}")
    return "\n".join(lines)


def _as_text(found):
    lines = (f"{subject}: {_in_order(items)}" for subject, items in found.items() if items)
    form = {"subsequent_indent": "    ", "break_on_hyphens": False, "break_long_words": False}
    return HEAD + "".join(textwrap.fill(line, 100, **form) + "\n" for line in lines)


def _in_order(items):
    return " ".join(sorted(items, key=lambda item: (not item[0].isdigit(), item)))


def _read(text):
    lines = [line for line in re.sub(r"\n +", " ", text).splitlines() if line[:1] != "#"]
    return {subject: set(rest.split()) for subject, rest in (line.split(": ") for line in lines)}


def _python():
    yield "import runback", runback.__all__
    for name in runback.__all__:
        if inspect.isfunction(named := getattr(runback, name)):
            yield from _function(name, named)
        elif inspect.isclass(named):
            yield from _class(name, named)
    yield from _function("Journal", runback.Journal.__init__)
    yield from _function("agent.with_options", _class_named("Agent").with_options)
    yield "Step.facts", FACTS
    yield from _class("pytest recorded", Recorded)


def _function(subject, function):
    items = []
    for place, each in enumerate(reference.parameters(function), 1):
        position = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}."
        items.append(position + str(each).replace("=Ellipsis", "=..."))
    yield f"{subject}()", items
    yield from _returned(f"{subject}() gives", function)


def _class(subject, cls):
    """A class that is not in `__all__` has no public name, and goes by the way to it."""
    own = [each for each in cls.__mro__ if each.__module__.startswith("runback")]
    fields = {k: (v, each) for each in own for k, v in inspect.get_annotations(each).items()}
    members = {name: member for each in own for name, member in vars(each).items()}
    is_plain = issubclass(cls, runback.Error) or cls is runback.Attempt
    names = {*fields, *members, *(vars(cls("")) if is_plain else ())}
    names = sorted(name for name in names if not name.startswith("_"))
    yield subject, names
    for name in names:
        place, member = f"{subject}.{name}", members.get(name)
        if name in fields:
            yield from _held(place, fields[name][0], fields[name][1].__module__)
        elif inspect.isfunction(member):
            yield from _function(place, member)
        elif getter := getattr(member, "fget", None) or getattr(member, "func", None):
            yield from _returned(place, getter)


def _returned(subject, function):
    return _held(subject, function.__annotations__.get("return"), function.__module__)


def _held(subject, annotation, module):
    for name in re.findall(r"\b[A-Z]\w+", str(annotation)):
        cls = reference.names_in(module).get(name) or _class_named(name)
        is_ours = inspect.isclass(cls) and cls.__module__.startswith("runback.")
        if is_ours and name not in (*runback.__all__, "Agent"):
            yield from _class(subject, cls)


def _class_named(name):
    modules = [module for path, module in sys.modules.items() if path.startswith("runback.")]
    return next((vars(module)[name] for module in modules if name in vars(module)), None)


def _commands():
    contexts = list(reference.contexts())
    yield "runback COMMAND", [context.info_name for context in contexts]
    for context in (contexts[0].parent, *contexts):
        words = context.command.collect_usage_pieces(context)[1:] if context.parent else []
        flags = [flag for each in context.command.params for flag in each.opts if flag[0] == "-"]
        arguments = [f"{place}.{word.replace(' ', '')}" for place, word in enumerate(words, 1)]
        yield context.command_path, [*arguments, *flags]


def _elsewhere(journal):
    yield from _table("runback.toml", msgspec.inspect.type_info(Settings))
    source = "".join(file.read_text() for file in Path(runback.__file__).parent.rglob("*.py"))
    yield "environment", set(re.findall(r'"(RUNBACK_[A-Z_]+)"', source)) - INTERNAL_VARIABLES
    plugin = inspect.getsource(pytest_runback)
    yield "pytest fixtures", re.findall(r"@pytest.fixture\s+def (\w+)", plugin)
    yield "pytest settings", re.findall(r'add(?:ini|option)\(\s*"([\w-]+)', plugin)
    yield "pytest markers", re.findall(r'"markers",\s+"([\w()]+):', plugin)
    for rule in create_app(journal, "token").url_map.iter_rules():
        path = re.sub(r"<any\((.*?)\):\w+>", lambda at: f"({at[1].replace(', ', '|')})", rule.rule)
        for method in rule.methods - {"HEAD", "OPTIONS"} if rule.endpoint != "static" else ():
            yield f"viewer {method}", [re.sub(r"<.*?>", "*", path)]


def _table(subject, shape, keys=()):
    if hasattr(shape, "value_type"):
        yield from _table(subject, shape.value_type, (*keys, "*"))
    elif hasattr(shape, "fields"):
        yield f"{subject} {'.'.join(keys)}".strip(), [field.name for field in shape.fields]
        for field in shape.fields:
            yield from _table(subject, field.type, (*keys, field.name))


def _documents(write, capfd):
    covered = set()
    for words in _story(write):
        with pytest.raises(SystemExit):
            main([words[0], "--json", *words[1:]])
        printed, complaint = capfd.readouterr()
        assert printed, f"runback {' '.join(words)}\n{complaint}"
        assert not re.search(r':\d\d(\.\d+)?\+00:00"', printed), "Times end in Z."
        covered.add(words[0])
        yield from _keys(f"{words[0]} --json", json.loads(printed))
    reporting = {name for name, text in reference.commands() if "  --json " in text}
    # `collect` serves until it is stopped, so its own tests pin its keys.
    assert reporting - {"collect"} <= covered, "Add each command that has --json to the story."


def _keys(subject, document, path=()):
    if isinstance(document, list):
        for item in document:
            yield from _keys(subject, item, path)
    elif isinstance(document, dict):
        yield f"{subject} {'.'.join(path)}".strip(), document
        for key in sorted(document.keys() - CONTENT):
            yield from _keys(subject, document[key], (*path, key))


def _story(write):
    """Commands, in an order in which each has something to report."""
    write("runback.toml", '[tools.pay]\napproval = "cents > 50"\n')
    write("desk/note.txt", "")
    world = {"price": 100, "is_down": False}

    @runback.step(name="price")
    def price():
        return world["price"]

    @runback.effect(name="pay", undo=lambda call: None, simulate=lambda cents: cents)
    def pay(cents):
        if world["is_down"]:
            raise KeyboardInterrupt
        Path("desk/note.txt").write_text(str(cents))
        return cents

    @runback.agent
    def shop(question=None):
        cents = runback.checkpoint("priced", {"cents": price()})["cents"]
        return runback.ask(question) if question else f"I paid ${pay(cents)}."

    def start(id, *given, **options):
        with suppress(runback.Waiting, KeyboardInterrupt):
            shop.with_options(id=id, **options)(*given)

    demo = "--", sys.executable, "-m", "runback.demo.agent"
    yield "record", "--id", "demo", *demo
    yield "show", "demo"
    write("server.py", "def handle(): pass\nif __name__ == '__main__': handle()")
    yield "record", "--each", "server:handle", "--", sys.executable, "server.py"
    start("a", tags={"kind": "paid"}), start("b"), start("c", "Go on?")
    yield ("inbox",)
    yield "approve", "a", "pay", "--by", "ops"
    yield "reject", "b", "pay", "--by", "ops", "--reason", "too much"
    yield "answer", "c", "ask", "true", "--by", "ops"
    yield "resume", "a"
    world.update(price=10, is_down=True)
    start("d")
    world.update(is_down=False)
    yield "settle", "d", "pay", "--done", "10"
    yield "replay", "a", "--live"
    check = "--check", "grep -qF 'paid $10.'"
    yield "fork", "a", "--at", "price", "--result", "10", "--samples", "1", *check
    yield "fork", "a", "--at", "price", "--result", "60", *check
    yield "show", runback.Journal().runs()[0].id
    yield "cohort", "--tag", "kind=paid", "--at", "price", "--result", "10", *check
    yield ("experiments",)
    repository.commit()
    yield "gate", "--tag", "kind=paid", "--base", "HEAD"
    yield "sweep", "a", "--faults", "die_after"
    yield "blame", "a", *check
    start("e", workspace="desk", group="desks")
    yield "diff", "a", "e"
    yield "score", "a", "correct=fail", "--by", "ops"
    yield "score", "a", *check
    yield from (("triage",), ("triage", "a"))
    yield "note", "a", "--by", "ops", "--wrong", "price", "--found", "check", "--change", "cache"
    yield "signoff", "a", "--owner", "ops", "--version", "1", "--fallback", "by hand"
    yield from ((command, run) for command in ("show", "review", "audit", "claims") for run in "ae")
    yield "rollback", "e", "--to", "0", "--yes"
    yield "restore", "e", runback.Journal().describe("e")["workspace"]["end"]
    yield "pin", "a"
    yield "export", "a", "-o", "a.runback"
    yield "import", "a.runback", "runback.toml", "--store", "imported"
    yield "copy", "b", "--to", "copied"
    yield "prune", "--erase", "a", "--erase", "c", "--dry-run"
    yield "runs", "--search", "paid"
    yield from (("runs",), ("scorecard",), ("check",))
