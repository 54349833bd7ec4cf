import os
import shutil
from pathlib import Path

import pytest

from runback.core.errors import Error
from runback.store import open_store
from runback.store.objects import Objects
from runback.workspace import Workspace, changes, make_scratch
from tests.workspace.folders import in_child, listed, picture, put, sh


def copy_of(root, objects, directory=None):
    snapshot = Workspace(str(root), objects, max_bytes=1000).snapshot()
    return make_scratch(objects, snapshot, str(root), str(directory or root))


def test_a_copy_is_private_needs_no_original_and_is_removed(root, objects, workspace, tmp_path):
    put(root, {"in/a": "1", "link": Path("in"), "empty/": "", "\udcff": ""})
    snapshot, before = workspace.snapshot(), picture(root)
    shutil.rmtree(root)
    with make_scratch(objects, snapshot, str(root), str(root / "in")) as scratch:
        assert picture(scratch.root) == before
        assert (Path(scratch.root).name, scratch.directory) == ("ws", f"{scratch.root}/in")
        (holder,) = (tmp_path / "tmpdir").iterdir()
        assert holder.stat().st_mode & 0o777 == 0o700
    assert not holder.exists()


@pytest.mark.parametrize("directory", ["top", "top/in", "top/in/near", "top/other/near"])
def test_relative_paths_reach_the_copy_and_all_else_what_it_did(tmp_path, objects, directory):
    root, directory = tmp_path / "top/in/ws", tmp_path / directory
    put(tmp_path, {"top/in/ws/a": "then", "top/in/b": "beside", "top/in/alias": Path("ws")})
    put(directory, {"c": "here", ".git/HEAD": "", ".runback/": ""})
    with copy_of(root, objects, directory) as scratch:
        put(root, {"a": "now"})
        way = os.path.relpath(root, directory)
        read = sh(scratch.directory, f"cat {way}/a {way}/../alias/a {way}/../b c")
        assert read == b"thenthenbesidehere"
        assert not {".git", ".runback"} & set(os.listdir(scratch.directory))
    assert (directory / "c").exists()


def test_a_far_directory_stays(root, objects, tmp_path):
    for directory in (tmp_path / "a/b/c", Path("/usr")):
        with copy_of(root, objects, directory) as scratch:
            assert scratch.directory == str(directory)


def test_what_was_not_captured_is_lent(root):
    objects = Objects(open_store(root / "var/store"))
    put(root, {".gitignore": ".env\nmany/\nfew/\nvar/\ngone", ".env": "key", "big": bytes(2000)})
    put(root, {f"many/{number}": "" for number in range(201)})
    put(root, {"few/a": "1", "few/.git/HEAD": "", ".git/HEAD": "", "var/b": "", "gone": ""})
    copying = copy_of(root, objects)
    (root / "gone").unlink()
    with copying as scratch:
        found = {path: content for path, (_, content) in picture(scratch.root).items()}
    assert found.pop(".gitignore")
    assert found == {
        ".env": b"key",
        "big": bytes(2000),
        "many": str(root / "many"),
        "few": None,
        "few/a": b"1",
        "var": None,
        "var/b": b"",
    }
    assert len(os.listdir(root / "many")) == 201


def test_an_agent_in_an_ignored_folder_does_not_stand_in_the_original(root, objects):
    put(root, {".gitignore": "many"} | {f"many/{number}": "" for number in range(201)})
    with copy_of(root, objects, root / "many") as scratch:
        assert os.path.realpath(scratch.directory) == f"{scratch.root}/many"


def test_a_copy_is_brought_forward_without_writing_to_the_store(tmp_path, root, objects, workspace):
    put(tmp_path, {".git/info/exclude": "*.log", ".gitignore": "many/"})
    put(root, {"a": "1", "x.log": "", "in/.git/info/exclude": "b", "in/b": "", "big": bytes(2000)})
    put(root, {f"many/{number}": "" for number in range(201)})
    os.mkfifo(root / "pipe")
    first = workspace.snapshot()
    put(root, {"a": "2", "new/c": ""})
    second, original = workspace.snapshot(), picture(root)
    stored = objects.store.database.read("SELECT count(*) FROM blobs")
    passing = Objects(objects.store, keeps=False)
    with make_scratch(passing, first, str(root), str(root)) as scratch:
        copy = Workspace(scratch.root, passing, max_bytes=1000, original=str(root))
        assert changes(passing, first, copy.snapshot()) == []
        put(scratch.root, {"a": "3", "y.log": "", "stray": bytes(2000)})
        plan = copy.plan(second)
        assert listed(plan.changes) == {"a": "modified", "new/c": "added", "stray": "removed"}
        assert copy.apply(plan) == []
        assert changes(passing, second, copy.snapshot()) == []
        with pytest.raises(Error, match="stores nothing"):
            copy.plan(plan.found)
    assert picture(root) == original
    assert objects.store.database.read("SELECT count(*) FROM blobs") == stored


def test_the_copy_of_a_killed_process_is_removed_and_that_of_a_live_one_kept():
    script = """
        import time
        put("ws", {"shut/a": ""})
        os.chmod("ws/shut", 0o555)
        objects = Objects(open_store("store"))
        snapshot = Workspace("ws", objects).snapshot()
        def copy():
            return make_scratch(objects, snapshot, "ws", "ws")
        def copies():
            return glob.glob(os.environ["TMPDIR"] + "/runback-*")
        def die():
            with copy():
                assert len(copies()) == 2
                os.kill(os.getpid(), signal.SIGKILL)
        with copy() as live:
            assert killed(die)
            deadline = time.monotonic() + 60
            while len(copies()) > 1 and time.monotonic() < deadline:
                time.sleep(0.02)
            assert len(copies()) == 1
            assert picture(live.root) == picture("ws")
        assert not copies()
    """
    in_child(script)


def test_a_copy_with_folders_that_cannot_be_entered_is_removed():
    script = """
        put("ws", {"shut/in/a": ""})
        os.chmod("ws/shut/in", 0o555)
        objects = Objects(open_store("store"))
        with make_scratch(objects, Workspace("ws", objects).snapshot(), "ws", "ws") as scratch:
            assert len(glob.glob("runback-*")) == 1
            os.chmod(scratch.root + "/shut", 0)
        assert not glob.glob("runback-*")
    """
    in_child(script, unprivileged=True)
