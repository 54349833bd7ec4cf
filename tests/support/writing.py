"""Many ways of changing files, and a way to tell whether any file has changed."""

import glob
import logging
import os
import shutil
import sqlite3
import stat
import tempfile
import zipfile
from contextlib import closing
from os import remove
from pathlib import Path

NAMES = ("file", "new", "link", "folder", "folder/inner", "folder/new", "shortcut/inner", "empty")
NAMES += ("new/below", "folder/../other")
DATABASES = ("plain.db", "folder/wal.db", "new.db")


def plant(root):
    """Fills a new folder with something to change."""
    for folder in ("folder", "empty"):
        (root / folder).mkdir(parents=True)
    for name in ("file", "other", "folder/inner"):
        (root / name).write_text(f"real {name}")
    (root / "link").symlink_to("file")
    (root / "shortcut").symlink_to("folder")
    for name, mode in (("plain.db", "DELETE"), ("folder/wal.db", "WAL")):
        with closing(sqlite3.connect(root / name)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE ledger (entry)")


def tree(root="."):
    """Everything about each file and folder that a write could change. The store is left out."""
    found = {}
    for folder, folders, files in os.walk(os.path.abspath(root)):
        folders[:] = [name for name in folders if name not in ("store", "__pycache__")]
        for name in (*folders, *files):
            path = Path(folder, name)
            status = path.lstat()
            content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
            found[str(path)] = content, status.st_mode, status.st_mtime_ns, status.st_nlink
    return found


def view(root):
    """What an agent sees of a folder, without what differs between two equal folders."""
    seen = {"glob": sorted(glob.glob("*/*", root_dir=root))}
    for path in sorted(Path(root).rglob("*")):
        content = None
        if path.is_symlink():
            content = os.readlink(path), path.exists()
        elif path.suffix == ".db":
            with closing(sqlite3.connect(path)) as connection:
                content = list(connection.iterdump())
        elif path.is_file():
            content = path.read_bytes()[:40].partition(b"\0")[0].hex()
        seen[str(path.relative_to(root))] = [content, path.lstat().st_mode]
    return seen


def _write(mode):
    def write(path, _):
        with open(path, mode) as file:
            file.write(mode.encode() if "b" in mode else mode)

    return write


def _write_to_descriptor(path, _):
    descriptor = os.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, b"fd")
    os.fchmod(descriptor, 0o640)
    os.close(descriptor)


def _remove_by_folder_descriptor(path, _):
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.unlink(os.path.basename(path), dir_fd=folder)
    finally:
        os.close(folder)


def _replace_atomically(path, _):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path), delete=False) as draft:
        draft.write("atomic")
    try:
        os.replace(draft.name, path)
    except OSError:
        os.remove(draft.name)
        raise


def _log(path, _):
    with closing(logging.FileHandler(path)) as handler:
        handler.emit(logging.makeLogRecord({"msg": "logged"}))


def _zip(path, _):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("member", "zipped")


def _insert(path, _):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("CREATE TABLE IF NOT EXISTS ledger (entry)")
        connection.execute("INSERT INTO ledger VALUES ('paid')")


# The two names may be one, and then SQLite would wait for its own lock.
def _attach(path, other):
    with closing(sqlite3.connect(path, timeout=0)) as connection, connection:
        connection.execute("ATTACH ? AS other", (other,))
        connection.execute("CREATE TABLE IF NOT EXISTS other.attached (entry)")


def _vacuum_into(path, other):
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        connection.execute("VACUUM INTO ?", (other,))


FILE_WAYS = {
    **{f"open {mode}": _write(mode) for mode in ("w", "a", "x", "r+", "wb")},
    "write_text": lambda path, _: Path(path).write_text("pathlib"),
    "touch": lambda path, _: Path(path).touch(),
    "descriptor": _write_to_descriptor,
    "atomic": _replace_atomically,
    "log": _log,
    "zip": _zip,
    "truncate": lambda path, _: os.truncate(path, 3),
    "remove": lambda path, _: remove(path),
    "unlink by dir_fd": _remove_by_folder_descriptor,
    "rmdir": lambda path, _: Path(path).rmdir(),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "chmod": lambda path, _: os.chmod(path, 0o750),
    "chown": lambda path, _: os.chown(path, os.getuid(), -1),
    "utime": lambda path, _: os.utime(path, (1, 1)),
    "rename": lambda path, other: Path(path).rename(other),
    "move": shutil.move,
    "copy": shutil.copy2,
    "symlink": lambda path, other: os.symlink(os.path.basename(other), path),
    "link": lambda path, other: os.link(os.path.realpath(path), other),
}
DATABASE_WAYS = {"insert": _insert, "attach": _attach, "vacuum into": _vacuum_into}


def perform(root, plan):
    """Takes each (way, name, other name) in turn. Returns how each ended, and then the view."""
    endings = []
    for way, *names in plan:
        try:
            (FILE_WAYS | DATABASE_WAYS)[way](*(os.path.join(root, name) for name in names))
            endings.append("done")
        except (OSError, sqlite3.Error) as error:
            endings.append(type(error).__name__)
    return [endings, view(root)]
