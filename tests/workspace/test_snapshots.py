import os
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from runback.core.errors import Error
from runback.store import filesystems, open_store
from runback.store.database import Damaged
from runback.store.objects import Objects
from runback.store.packs import compress_blob
from runback.workspace import Workspace, changes, disk, gaps, make_scratch, scanning
from tests.workspace.folders import in_child, listed, picture, put, sh


def settle():
    time.sleep(0.07)


def contents(objects, snapshot):
    with make_scratch(objects, snapshot, "/no/such/ws", "/no/such/ws") as scratch:
        return picture(scratch.root)


@pytest.fixture
def on_read(monkeypatch):
    """Calls the given function each time a file has been read."""

    def on_read(action):
        def content(*arguments, real=disk._content):
            raw = real(*arguments)
            action(raw)
            return raw

        monkeypatch.setattr(disk, "_content", content)

    return on_read


def test_changes_list_files_links_and_empty_folders(root, objects, workspace):
    put(root, dict.fromkeys(["same", "edited", "mode", "kind", "gone/a", "shut/a", "bare/"], "1"))
    old = workspace.snapshot()
    sh(root, "echo 2 > edited; chmod +x mode; chmod 700 shut; rm -r gone kind; ln -s same link")
    put(root, {"kind/a": "", "new/in/a": "", "new/empty/": "", "bare/a": ""})
    found = changes(objects, old, workspace.snapshot())
    assert list(listed(found).items()) == [
        *[("bare/a", "added"), ("edited", "modified"), ("gone/a", "removed")],
        *[("kind", "modified"), ("kind/a", "added"), ("link", "added"), ("mode", "modified")],
        *[("new/empty", "added"), ("new/in/a", "added"), ("shut", "modified")],
    ]


def test_changes_leave_out_what_either_side_did_not_capture(root, objects, workspace):
    put(root, {".gitignore": "a", "a": "1", "b": "1", "big": bytes(2000), "grows": ""})
    old = workspace.snapshot()
    put(root, {".gitignore": "b", "a": "2", "b": "2", "big": "", "grows": bytes(2000)})
    put(root, {"cache/.gitignore": "*", "cache/a": ""})
    assert listed(changes(objects, old, workspace.snapshot())) == {".gitignore": "modified"}


def test_a_nested_repository_is_captured_without_its_git(root, objects, workspace):
    put(root, {"a": "1"})
    sh(root, "git init -q")
    old = workspace.snapshot()
    put(
        root,
        {"a": "2", "in/b": "", "in/.runback/c": "", "module/.git": "gitdir: x", "module/d": ""},
    )
    sh(root, "git init -q in")
    before = picture(root)
    assert set(listed(changes(objects, old, workspace.snapshot()))) == {"a", "in/b", "module/d"}
    assert picture(root) == before


def test_the_store_and_excluded_paths_are_left_out(root):
    put(root, {"a": "", "private/b": "", "../alias": root})
    objects = Objects(open_store(root / "kept"))
    workspace = Workspace(str(root), objects, exclude=[str(root.parent / "alias/private")])
    assert workspace.snapshot() == workspace.snapshot()
    assert set(contents(objects, workspace.snapshot())) == {"a"}


def test_oversize_special_and_too_deep_entries_are_named_as_gaps(root, objects, workspace):
    assert gaps(objects, workspace.snapshot()) == []
    put(root, {"in/big": bytes(1001), "fits": bytes(1000), "d/" * 140: ""})
    os.mkfifo(root / "pipe")
    assert gaps(objects, workspace.snapshot()) == [
        ("d/" * 128 + "d", "it lies more than 128 folders deep"),
        ("in/big", "it is larger than 1,000 bytes"),
        ("pipe", "it is a special file (a pipe, socket or device)"),
    ]
    snapshot = workspace.snapshot()
    assert "d/" * 127 + "d" in contents(objects, snapshot)


def test_unreadable_entries_are_named_as_gaps():
    script = """
        put("ws", dict.fromkeys(["file", "shut/a", "listed/a", "fine"], "1"))
        objects = Objects(open_store("store"))
        workspace = Workspace("ws", objects)
        old = workspace.snapshot()
        sh("ws", "chmod 0 file shut; chmod 400 listed; echo 2 > fine")
        new = workspace.snapshot()
        reason = "it is unreadable (Permission denied)"
        assert gaps(objects, new) == [(path, reason) for path in ("file", "listed", "shut")]
        assert changes(objects, old, new) == [FileChange("fine", "modified")]
        assert [path for path, _ in workspace.apply(workspace.plan(old))] == [
            "file", "listed", "shut"]
        os.chmod("ws", 0)
        try:
            workspace.snapshot()
        except Error as error:
            assert "cannot be read" in error.message
        else:
            assert False
    """
    in_child(script, unprivileged=True)


def test_a_file_that_keeps_changing_is_a_gap(root, objects, workspace, on_read):
    put(root, {"log": "1"})
    on_read(lambda raw: put(root, {"log": raw + b"1"}))
    assert gaps(objects, workspace.snapshot()) == [("log", "it kept changing while it was read")]


def test_what_vanishes_during_the_scan_is_absent(root, objects, workspace, on_read):
    put(root, {"a": "", "b": "", "c/d": ""})
    on_read(lambda raw: sh(root, "rm -rf b c"))
    assert set(contents(objects, workspace.snapshot())) == {"a"}


def test_a_second_workspace_object_reads_only_what_changed(root, objects, on_read):
    put(root, {"a": "a", "in/b": "b"})
    settle()
    Workspace(str(root), objects).snapshot()
    put(root, {"in/c": "c"})
    read = []
    on_read(read.append)
    Workspace(str(root), Objects(objects.store)).snapshot()
    assert read == [b"c"]


@pytest.mark.parametrize(
    "script",
    [
        *("echo 2 > in/deep/a", "mv in/deep/a in/deep/b", "rm in/deep/a", "touch in/empty/a"),
        *("chmod 700 in/deep", "chmod +x in/deep/a", "ln -sf b in/link", "mv in/deep in/other"),
        *("echo a >> .gitignore", "echo > .gitignore", "echo deep > .git/info/exclude"),
        "touch -r in/deep ../times; touch in/deep/b; touch -r ../times in/deep",
        *("touch new", "mv in/deep ../away; mv in/empty in/deep; mv ../away in/empty"),
        *("mkdir in/.git", "rm in/skip; mkdir in/skip; echo '!skip/' >> .gitignore"),
    ],
)
def test_a_warm_scan_sees_what_a_cold_one_does(root, objects, workspace, script):
    put(root, {".gitignore": "skip\n", ".git/info/exclude": "", "in/deep/a": "1", "in/skip": ""})
    put(root, {"in/empty/": "", "in/link": Path("a"), "out/big": bytes(2000)})
    settle()
    old = workspace.snapshot()
    assert workspace.snapshot() == old
    sh(root, script)
    cold = Workspace(str(root), Objects(objects.store, keeps=False), max_bytes=1000)
    assert workspace.snapshot() == cold.snapshot() != old


def test_an_edit_with_its_old_size_and_time_is_seen(root, objects, workspace):
    put(root, {"a": "1"})
    settle()
    old, status = workspace.snapshot(), (root / "a").stat()
    put(root, {"a": "2"})
    os.utime(root / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert listed(changes(objects, old, workspace.snapshot())) == {"a": "modified"}


def test_an_edit_within_one_tick_of_the_clock_is_seen(root, objects, workspace, monkeypatch):
    put(root, {"a": "1"})
    now = (root / "a").stat().st_ctime_ns
    monkeypatch.setattr(scanning, "stamp_of", lambda status: (status.st_mode, status.st_size))
    monkeypatch.setattr(time, "time_ns", lambda: now + 4_000_000)
    old = workspace.snapshot()
    put(root, {"a": "2"})
    assert listed(changes(objects, old, workspace.snapshot())) == {"a": "modified"}


def test_a_folder_whose_times_are_the_same_is_not_listed_again(root, workspace, monkeypatch):
    put(root, {"same/a": "1", "grows/a": "1"})
    monkeypatch.setattr(
        scanning, "devices_with_reliable_folder_times", lambda: {root.stat().st_dev}
    )
    settle()
    workspace.snapshot()
    put(root, {"grows/b": ""})
    seen, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda at: seen.append(at) or listdir(at))
    workspace.snapshot()
    assert sum(isinstance(at, int) for at in seen) == 1


@pytest.mark.parametrize("cause", ["one tick", "the file system"])
def test_a_new_file_is_seen_though_its_folders_times_stand_still(
    root, objects, workspace, monkeypatch, cause
):
    put(root, {"in/a": "1"})
    monkeypatch.setattr(scanning, "stamp_of", lambda status: (status.st_mode, status.st_ino))
    if cause == "one tick":
        now = (root / "in").stat().st_ctime_ns
        monkeypatch.setattr(time, "time_ns", lambda: now + 4_000_000)
    else:
        monkeypatch.setattr(scanning, "devices_with_reliable_folder_times", frozenset)
        settle()
    old = workspace.snapshot()
    put(root, {"in/b": "2"})
    assert listed(changes(objects, old, workspace.snapshot())) == {"in/b": "added"}


def test_only_known_file_systems_are_believed(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(
        "21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        "22 21 8:17 / /media/ext4 rw - vfat /dev/sdb1 rw\n"
        "23 21 0:40 / /host rw - fuse.sshfs ext4 rw\n"
    )
    monkeypatch.setattr(filesystems, "_MOUNTS", tmp_path / "mounts")
    assert filesystems.devices_with_reliable_folder_times.__wrapped__() == {os.makedev(8, 1)}
    monkeypatch.setattr(filesystems, "_MOUNTS", tmp_path / "absent")
    assert filesystems.devices_with_reliable_folder_times.__wrapped__() == set()


def test_a_store_made_anew_is_filled_again(root, objects, workspace):
    put(root, {"in/a": "1"})
    settle()
    workspace.snapshot()
    shutil.rmtree(objects.store.place)
    assert contents(objects, workspace.snapshot()) == picture(root)


def test_a_snapshot_that_is_not_kept_writes_nothing_and_misleads_no_other(root, objects):
    put(root, {"in/a": "1"})
    settle()
    for _ in range(2):
        passing = Objects(objects.store, keeps=False)
        snapshot = Workspace(str(root), passing).snapshot()
        assert gaps(passing, snapshot) == []
    assert not Path(objects.store.place).exists()
    assert Workspace(str(root), objects).snapshot() == snapshot
    assert contents(objects, snapshot) == picture(root)


def test_threads_get_the_same_snapshot(root, workspace):
    put(root, {f"{number % 5}/{number}": str(number) for number in range(50)})
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: workspace.snapshot(), range(12)))) == 1


def test_the_agents_database_keeps_its_locks(root, objects):
    workspace = Workspace(str(root), objects)
    workspace.snapshot()
    unlocked = len(os.listdir("/dev/fd"))
    with closing(sqlite3.connect(root / "app.db", isolation_level=None)) as database:
        database.executescript("CREATE TABLE t(x); BEGIN EXCLUSIVE")
        for _ in range(5):
            workspace.snapshot()
        assert len(os.listdir("/dev/fd")) <= unlocked + 2
        in_child("""
            import sqlite3
            try:
                sqlite3.connect("ws/app.db", timeout=0).execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                sys.exit(0)
            sys.exit("not locked")
        """)
    put(root, {"a": ""})
    workspace.snapshot()
    assert len(os.listdir("/dev/fd")) <= unlocked


def test_a_killed_snapshot_leaves_the_files_alone_and_the_store_whole(root):
    put(root, {f"in/{number % 3}/{number}": str(number) for number in range(9)})
    sh(root, "git init -q in")
    in_child("""
        import itertools, runback.store.objects
        runback.store.objects._BATCH_OBJECTS = 3
        before = picture("ws")
        for count in itertools.count(1):
            objects = Objects(open_store(f"store{count}"))
            def snapshot():
                kill_at(count, objects.store, "add_blobs")
                Workspace("ws", objects).snapshot()
            if not killed(snapshot):
                break
            assert picture("ws") == before
            with make_scratch(objects, Workspace("ws", objects).snapshot(), "ws", "ws") as copy:
                assert picture(copy.root) == {p: v for p, v in before.items() if ".git" not in p}
        assert count > 4
    """)


@pytest.mark.parametrize(
    ("path", "words"), [("no", "does not exist"), ("file", "not a folder"), ("store", "the store")]
)
def test_an_unusable_root_is_a_clear_error(tmp_path, objects, path, words):
    put(tmp_path, {"file": "", "store/": ""})
    with pytest.raises(Error, match=words):
        Workspace(path, objects)


@pytest.mark.parametrize("data", [b"", b"junk", compress_blob(b"other")])
def test_a_damaged_object_is_noticed(objects, data):
    with objects.adding() as additions:
        digest = additions.content(b"mine")
    assert objects.read(digest) == b"mine"
    objects.store.database.write([("UPDATE blobs SET data = ?", [data])])
    with pytest.raises(Damaged):
        objects.read(digest)
