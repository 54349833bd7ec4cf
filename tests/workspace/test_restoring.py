import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runback.core.errors import Error
from runback.core.values.hashing import digest_of
from runback.store.database import Damaged
from runback.store.objects import Objects
from runback.workspace import Workspace, changes
from runback.workspace.trees import SnapshotHead, Tree, TreeEntry, encode, read_head
from tests.workspace.folders import in_child, listed, picture, put, sh

NAMES = st.sampled_from(["a", "b", "c", "A", "é\n", "\udcff", "- x"])
FILES = st.tuples(st.sampled_from([0o644, 0o755, 0o400]), st.sampled_from([b"", b"1", b"\0\r\n"]))
LINKS = st.sampled_from(["a", "..", "../a", "../outside", "\udcfe"])
MODES = st.sampled_from([0o755, 0o700, 0o555])
ENTRIES = st.recursive(
    FILES | LINKS, lambda inner: st.tuples(MODES, st.dictionaries(NAMES, inner)), max_leaves=8
)
TREES = st.dictionaries(NAMES, ENTRIES)


def build(folder, tree):
    folder.mkdir()
    for name, entry in tree.items():
        if isinstance(entry, str):
            (folder / name).symlink_to(entry)
            continue
        if isinstance(entry[1], dict):
            build(folder / name, entry[1])
        else:
            (folder / name).write_bytes(entry[1])
        (folder / name).chmod(entry[0])


def restore(workspace, target, select=None):
    return dict(workspace.apply(workspace.plan(target, select)))


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(TREES, TREES, st.randoms())
@pytest.mark.slow
def test_any_tree_is_restored_and_the_restore_undone(objects, first, second, chance):
    place = Path(tempfile.mkdtemp())
    root = place / "ws"
    put(place, {"outside/": ""})
    build(root, first)
    workspace = Workspace(str(root), objects)
    target, before = workspace.snapshot(), picture(root)
    root.rename(place / "first")
    build(root, second)
    after = picture(root)

    plan = workspace.plan(target)
    assert picture(root) == after
    assert plan.changes == changes(objects, plan.found, target)
    assert workspace.apply(plan) == []
    assert (picture(root), workspace.snapshot()) == (before, target)
    assert restore(workspace, plan.found) == {}
    assert picture(root) == after

    some = {change.path for change in plan.changes if chance.random() < 0.6}
    partial = workspace.plan(target, some.__contains__)
    assert {*listed(partial.changes), *dict(partial.skipped)} == some
    assert workspace.apply(partial) == partial.skipped
    now = picture(root)
    for change in plan.changes:
        expected = before if change in partial.changes else after
        assert now.get(change.path) == expected.get(change.path)
    assert os.listdir(place / "outside") == []


def test_a_later_commit_and_ignored_files_survive(root, workspace):
    put(root, {".gitignore": ".env", "a": "1", "b": "1", ".env": "old"})
    sh(root, "git init -q; git add -A; git commit -qm one")
    target, before = workspace.snapshot(), picture(root)
    sh(root, "echo 2 > a; mv b c; mkdir out; echo > out/data.bin; git add -A; git commit -qm two")
    put(root, {".env": "new"})
    untouched = {p: v for p, v in picture(root).items() if p.startswith((".git/", ".env"))}
    plan = workspace.plan(target)
    assert listed(plan.changes)["out/data.bin"] == "removed"
    assert workspace.apply(plan) == []
    assert picture(root) == before | untouched


def test_what_either_set_of_rules_ignores_is_never_removed(root, workspace):
    put(root, {".gitignore": "*.old\nbuilt/", ".git/info/exclude": "*.outer"})
    target = workspace.snapshot()
    kept = dict.fromkeys(["a.old", "a.new", "a.outer", "built/a", "in/b.old", "on/b.new"], "")
    put(root, {".gitignore": "*.new", ".git/info/exclude": "", "in/c": "", **kept})
    plan = workspace.plan(target)
    assert listed(plan.changes) == {".gitignore": "modified", "in/c": "removed"}
    assert workspace.apply(plan) == []
    assert set(picture(root)) >= set(kept)


def test_a_path_ignored_only_today_is_written_if_absent_and_else_left(root, workspace):
    put(root, {folder + name: "1" for folder in ("", "in/") for name in ("gone", "same", "edited")})
    target = workspace.snapshot()
    sh(root, "rm gone in/gone; echo 2 | tee edited in/edited in/new; echo '*' > .gitignore")
    assert set(restore(workspace, target)) == {"edited", "in/edited"}
    assert sh(root, "cat gone in/gone edited in/edited in/new") == b"112\n2\n2\n"


@pytest.mark.parametrize("inside", [".git/HEAD", "a.log", "big"])
def test_a_folder_that_must_stay_keeps_a_file_out(root, workspace, inside):
    put(root, {".gitignore": "*.log", "x": "1"})
    target = workspace.snapshot()
    (root / "x").unlink()
    put(root, {f"x/{inside}": bytes(2000), "x/plain": ""})
    plan = workspace.plan(target)
    assert listed(plan.changes) == {"x/plain": "removed"}
    assert "must stay" in dict(workspace.apply(plan))["x"]
    assert (root / "x" / inside).exists()


def test_gaps_are_left_and_reported_unless_they_are_as_they_were(root, workspace):
    put(root, {"grows": ""} | dict.fromkeys(["same", "edited", "gone", "shrinks"], bytes(2000)))
    os.mkfifo(root / "pipe")
    target = workspace.snapshot()
    put(root, {"shrinks": ""} | dict.fromkeys(["grows", "edited", "new"], bytes(3000)))
    (root / "gone").unlink()
    before, plan = picture(root), workspace.plan(target)
    assert [path for path, _ in plan.skipped] == ["edited", "gone", "grows", "new", "shrinks"]
    assert (plan.changes, workspace.apply(plan), picture(root)) == ([], plan.skipped, before)


def test_what_changed_since_the_plan_is_left_and_the_rest_restored(root, workspace):
    put(root, {"edited": "1", "absent": "1", "z": "1"})
    target = workspace.snapshot()
    sh(root, "rm absent; mkdir in; echo 2 | tee edited extra z in/a")
    plan = workspace.plan(target)
    late = dict.fromkeys(["edited", "absent", "extra", "in/b"], "3\n")
    put(root, late)
    assert set(dict(workspace.apply(plan))) == {"edited", "absent", "extra", "in"}
    assert sh(root, "cat edited absent extra in/* z; ls -A | wc -l").split() == [b"3"] * 4 + [b"15"]


def test_nothing_is_written_through_a_link(root, workspace, tmp_path):
    put(root, dict.fromkeys(["soft", "hard", "mode", "in/a", "late/a"], "1"))
    put(tmp_path / "outside", {"a": "mine", "b": "1"})
    (tmp_path / "outside/b").chmod(0o600)
    target, before, outside = workspace.snapshot(), picture(root), picture(tmp_path / "outside")
    sh(root, "rm -r soft hard mode in; ln -s ../outside in; ln -s ../outside/a soft")
    sh(root, "ln ../outside/a hard; ln ../outside/b mode; printf mine > late/a")
    plan = workspace.plan(target)
    sh(root, "rm -r late; ln -s ../outside late")
    assert set(dict(workspace.apply(plan))) == {"late/a"}
    assert restore(workspace, target) == {}
    assert (picture(root), picture(tmp_path / "outside")) == (before, outside)


def test_an_excluded_path_is_not_touched_even_if_the_target_holds_it(root, objects, workspace):
    put(root, {"in/private/a": "1", "absent": "1"})
    target = workspace.snapshot()
    sh(root, "rm absent; echo 2 > in/private/a; mkdir -p new/kept")
    before, paths = picture(root), ["in/private", "absent", "new/kept"]
    careful = Workspace(str(root), objects, exclude=[str(root / path) for path in paths])
    assert set(restore(careful, target)) == {"in/private", "absent"}
    assert picture(root) == before


def test_selecting_paths_limits_the_restore(root, workspace):
    put(root, {"a": "1", "b": "1", "gone/c": "1", "gone/d": "1"})
    target = workspace.snapshot()
    sh(root, "rm -r gone; mkdir new; printf 2 | tee a b new/e")
    assert restore(workspace, target, {"a", "gone/c", "new/e"}.__contains__) == {}
    found = {path: content for path, (_, content) in picture(root).items()}
    assert found == {"a": b"1", "b": b"2", "gone": None, "gone/c": b"1"}


def test_read_only_folders_are_restored_by_an_ordinary_user():
    script = """
        put("ws", dict.fromkeys(["shut/a", "shut/in/b", "gone/in/c"], "1"))
        sh("ws", "chmod -R a-w .")
        workspace = Workspace("ws", Objects(open_store("store")))
        target, before = workspace.snapshot(), picture("ws")
        sh("ws", "chmod -R u+w .; rm -r gone; mkdir -p new/in; echo 2 | tee shut/a shut/x new/in/y")
        sh("ws", "chmod -R a-w .")
        plan, after = workspace.plan(target), picture("ws")
        assert workspace.apply(plan) == [] and picture("ws") == before
        assert workspace.apply(workspace.plan(plan.found)) == [] and picture("ws") == after
        assert not os.stat("ws").st_mode & 0o222
    """
    in_child(script, unprivileged=True)


def test_a_write_that_fails_is_reported_and_leaves_the_old_file(root):
    put(root, {"big": bytes(5000), "small": "1"})
    in_child("""
        import resource
        workspace = Workspace("ws", Objects(open_store("store")))
        target = workspace.snapshot()
        put("ws", {"big": "2", "small": "2"})
        plan = workspace.plan(target)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert workspace.apply(plan) == [("big", "it cannot be written (File too large)")]
        assert {p: v[1] for p, v in picture("ws").items()} == {"big": b"2", "small": b"1"}
        os._exit(0)
    """)


def test_a_restore_killed_at_any_point_is_finished_by_the_next():
    in_child("""
        import itertools
        objects = Objects(open_store("store"))
        for count in itertools.count(1):
            root = f"ws{count}"
            put(root, {".gitignore": "", "a": "1", "in/b": "1", "x": "1", "y/c": "1", "log/d": "1"})
            sh(root, "ln -s a link; chmod 555 in")
            workspace = Workspace(root, objects)
            target, before = workspace.snapshot(), picture(root)
            sh(root, "chmod 755 in; rm -r in x y link log/d; mkdir x; echo 2 | tee a x/e y key")
            put(root, {".gitignore": "key\\nlog/"})
            key, plan = picture(root)["key"], workspace.plan(target)
            def restore():
                kill_at(count, os, "rename", "mkdir", "rmdir", "unlink", "fchmod", "symlink")
                workspace.apply(plan)
            if not killed(restore):
                break
            again = workspace.plan(target)
            assert "partial" not in str(changes(objects, target, again.found))
            assert workspace.apply(again) == []
            found = picture(root)
            # Once the old rules are back, the file is an ordinary one, saved before it goes.
            if ".gitignore" in str(again.changes):
                assert found.pop("key") == key
            else:
                assert {change.path for change in again.changes} <= {"key", "in"}
            assert found == before, count
        assert count > 20
    """)


@pytest.mark.parametrize("content", [b"old", b"new"])
def test_a_plan_fails_if_the_store_lacks_a_content(root, objects, workspace, content):
    put(root, {"a": "old"})
    target = workspace.snapshot()
    put(root, {"a": "new"})
    workspace.snapshot()
    objects.store.database.write(
        [("UPDATE blobs SET data = '' WHERE digest = ?", [digest_of(content)])]
    )
    with pytest.raises(Damaged, match="content of 'a'"):
        workspace.plan(target)


@pytest.mark.parametrize("name", [b"..", b".", b"", b"../a", b"a/b", b".git", b".GiT", b"a\0"])
def test_a_tree_with_a_forbidden_name_is_refused(objects, workspace, name):
    outer = read_head(objects, workspace.snapshot()).outer
    with objects.adding() as additions:
        entry = TreeEntry(name, "file", additions.content(b""), 0o644)
        tree = additions.tree(encode(Tree([entry], [], b"", None)))
        foreign = additions.tree(encode(SnapshotHead(tree, outer, [])))
    with pytest.raises(Damaged, match="holds the name"):
        workspace.plan(foreign)
    with pytest.raises(Damaged, match="cannot be read"):
        workspace.plan(tree)


def test_a_real_workspace_is_not_restored_without_saving(root, objects, workspace):
    target = workspace.snapshot()
    put(root, {"a": "only here"})
    dry = Workspace(str(root), Objects(objects.store, keeps=False))
    plan = dry.plan(target)
    assert listed(plan.changes) == {"a": "removed"}
    with pytest.raises(Error, match="without saving"):
        dry.apply(plan)


def test_a_root_that_was_removed_is_a_clear_error(root, workspace):
    plan = workspace.plan(workspace.snapshot())
    shutil.rmtree(root)
    with pytest.raises(Error, match="does not exist"):
        workspace.apply(plan)
