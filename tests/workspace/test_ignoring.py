import os
import random
import subprocess
from pathlib import Path

import pytest

from runback.store.objects import Objects
from runback.workspace import Workspace, changes
from tests.workspace.folders import put, sh

FOLDERS = ["", "a/", "b/", "a/a/", "a/b/", "a/b/a/", "b/x.log/", "é/"]
FILES = ["x", "y.log", "Y.LOG", "1.txt", "#h", "!n", "s p", "t ", "é.c", "[x]", "x\n", "\udcff"]
TREE = {folder + file: "" for folder in FOLDERS for file in FILES} | {"b/a": Path("../a")}
PARTS = [
    *("a", "a", "b", "b", "x", "*", "*", "**", "**", "***", "?", "??", "*.log", "?.c", "??.c"),
    *("[ab]", "[!a]", "[^a]*", "[a-y].*", "[[:digit:]].txt", "[[:upper:]]*", "[[:punct:]]?"),
    *("\\#h", "#h", "\\!n", "s p", "t\\ ", "t ", "x  ", "é*", "\\[x]", "[[]x]", "\udcff", "x\t"),
]


def captured(root, objects, **options):
    objects = Objects(objects.store, keeps=False)
    os.makedirs("nothing", exist_ok=True)
    nothing = Workspace("nothing", objects).snapshot()
    found = changes(objects, nothing, Workspace(str(root), objects, **options).snapshot())
    return {change.path for change in found}


def seen_by_git(root):
    return set(os.fsdecode(sh(root, "git ls-files -zco --exclude-standard")).split("\0")[:-1])


def random_rules(chance):
    lines = [
        chance.choice(["", "", "!"])
        + chance.choice(["", "", "/"])
        + "/".join(chance.choices(PARTS, k=chance.choice([1, 1, 1, 2, 2, 3])))
        + chance.choice(["", "", "", "/"])
        for _ in range(chance.randrange(7))
    ]
    start = chance.choice([b"", b"\xef\xbb\xbf"])
    return start + os.fsencode(chance.choice(["\n", "\r\n"]).join(lines))


@pytest.mark.slow
def test_random_rules_ignore_what_git_ignores(root, objects):
    put(root, TREE)
    sh(root, "git init -q")
    places = [".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude"]
    places += ["../home/.config/git/ignore"]
    counts = set()
    for seed in range(int(os.environ.get("RUNBACK_TESTS_IGNORE_CASES", 120))):
        chance = random.Random(seed)
        rules = {place: random_rules(chance) for place in places}
        put(root, rules)
        expected = seen_by_git(root)
        assert captured(root, objects) == expected, (seed, rules)
        counts.add(len(expected))
    assert len(counts) > 30


@pytest.mark.parametrize(
    "rules",
    ["*.log\n!a", "*\n!*/\n!*.log", "a/**\n!a/b", "a/\n!a/x", "x\\", "[z-a]", "!", "/", "//"],
)
def test_awkward_rules_ignore_what_git_ignores(root, objects, rules):
    put(root, {**TREE, ".gitignore": rules})
    sh(root, "git init -q")
    assert captured(root, objects) == seen_by_git(root)


def test_rules_apply_without_a_repository_but_not_from_above(root, objects):
    put(root, {".gitignore": "a", "../.gitignore": "b", "../home/.config/git/ignore": "c"})
    put(root, dict.fromkeys("abc", ""))
    assert captured(root, objects) == {".gitignore", "b"}


def test_rules_of_parent_folders_apply_up_to_the_repository(root, objects):
    put(root, {**TREE, "../.gitignore": "x", ".gitignore": "/a/b/1.txt\n*.log\nb/a/"})
    put(root, {"a/.gitignore": "!y.log\n/b/s p"})
    sh(root, "git init -q; echo '*.c' > .git/info/exclude")
    assert captured(root / "a/b", objects) == seen_by_git(root / "a/b") >= {"x", "y.log"}


@pytest.mark.parametrize("rule", ["out/", "out/**", "*", "out/ws/*", "out/ws/**", "ws"])
def test_a_workspace_that_an_outer_rule_hides_is_still_captured(root, objects, rule):
    put(root, {".gitignore": f"{rule}\n.env", "out/ws/a/b": "", "out/ws/.env": ""})
    sh(root, "git init -q")
    assert captured(root / "out/ws", objects) == {"a/b"}


@pytest.mark.parametrize(
    "config",
    [
        '[core]\n\texcludesFile = "~/my rules" ; a comment\n',
        "[Core] ExcludesFile=~/my rules\n[user]\nexcludesfile = other\n",
        "[include]\npath = more\n",
        '[includeIf "gitdir:TMP/"]\npath = more\n',
        '[includeIf "gitdir:**/w?/.git"]\npath = more\n',
        "[include]\npath = more\n[core]\nignoreCase\n",
    ],
)
def test_git_configuration_names_the_global_rules(root, objects, tmp_path, config):
    put(tmp_path / "home", {".gitconfig": config.replace("TMP", str(tmp_path))})
    put(tmp_path / "home", {"my rules": "*.log", "more": "[core]\nexcludesfile=~/my rules"})
    put(root, TREE)
    sh(root, "git init -q")
    assert captured(root, objects) == seen_by_git(root)
    assert "y.log" not in seen_by_git(root)


def test_a_linked_work_tree_shares_its_repositorys_rules(root, objects, tmp_path):
    sh(root, "git init -q; git commit -qm a --allow-empty; git worktree add -q ../linked")
    put(root, {".git/info/exclude": "a", "../linked/a": "", "../linked/b": ""})
    assert captured(tmp_path / "linked", objects) == {"b"}


def test_git_is_asked_once_and_again_when_a_repository_appears(root, workspace, monkeypatch):
    commands, run = [], subprocess.run
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda c, **k: commands.append(c) or run(c, **k))
        workspace.snapshot()
        workspace.snapshot()
    assert len(commands) == 1
    put(root, {"rules": "a", "a": ""})
    sh(root, "git init -q; git config core.excludesFile rules")
    before = workspace.snapshot()
    put(root, {"a": "edited"})
    assert workspace.snapshot() == before


def test_without_git_the_rules_in_their_usual_places_apply(root, objects, monkeypatch):
    sh(root, "git init -q")
    put(root, {".gitignore": "a", ".git/info/exclude": "b", **dict.fromkeys("abc", "")})
    monkeypatch.setenv("PATH", str(root / "nowhere"))
    assert captured(root, objects) == {".gitignore", "c"}


def test_the_configuration_of_another_users_repository_applies(root, objects, monkeypatch):
    put(root, {"rules": "a", "a": ""})
    sh(root, "git init -q; git config core.excludesFile rules")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    assert captured(root, objects) == {"rules"}


def test_a_nested_repository_has_its_own_rules(root, objects):
    put(root, {".gitignore": "a", "in/a": "", "in/b": "", "in/c": ""})
    sh(root, "git init -q in; echo b > in/.git/info/exclude")
    assert seen_by_git(root / "in") == {"a", "c"}
    assert captured(root, objects, ignore=["c"]) == {".gitignore", "in/a"}


def test_patterns_from_the_settings_are_strongest(root, objects):
    put(root, {"in/.gitignore": "!a\nb", "in/a": "", "in/b": ""})
    assert captured(root, objects, ignore=["a", "!b", ".gitignore"]) == {"in/b"}


def test_a_gitignore_that_is_a_link_or_a_pipe_is_not_read(root, objects):
    put(root, {"rules": "a", ".gitignore": Path("rules"), "a": "", "in/a": ""})
    os.mkfifo(root / "in/.gitignore")
    assert captured(root, objects) == {"rules", ".gitignore", "a", "in/a"}
