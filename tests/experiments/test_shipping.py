"""What goes to a cluster, and whether a worker that has nothing else can run it."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import version

import msgspec
import pytest

import runback
from runback.experiments.changing import change_of
from runback.experiments.cluster import executor, shipping
from runback.experiments.cluster.messages import Result, WorkerConfig
from runback.runtime.base.specs import ForkSpec
from runback.store import locate

WORKER = """
import sys
from runback.experiments.cluster.worker import Worker

worker = Worker()
print(worker.begin(sys.argv[1].encode()).decode())
for job in sys.argv[2:]:
    print(worker.run(job.encode()).decode())
worker.end()
"""


def packed(root, store="store"):
    shipping.pack(root, locate(store), package := root.parent / f"{root.name}.zip")
    with zipfile.ZipFile(package) as archive:
        return {name.removeprefix("project/") for name in archive.namelist()} - {""}


def test_code_is_shipped_without_the_store_keys_and_what_is_ignored(write, tmp_path):
    kept = {"agent.py", "prompts/keep.log", "data/small.csv", ".gitignore", "prompts/.rayignore"}
    left = ".env", "deep/.env.local", ".pgpass", "store/a.db", "env/pyvenv.cfg", "a.log", "out/a"
    for name in (*kept, *left, "prompts/draft.txt", ".git/config"):
        write(f"app/{name}", "")
    write("app/.gitignore", "*.log\nout/")
    write("app/prompts/.rayignore", "draft.*\n!keep.log")
    write("runback.toml", "[redact]\npatterns = ['ACME']")
    (tmp_path / "app/loop").symlink_to(tmp_path)
    assert packed(tmp_path / "app", "app/store") == {*kept, "runback.toml"}


@pytest.mark.parametrize("secret", ["sk-proj-" + "a1" * 12, "of-the-shop-42", "of-the-store"])
def test_a_file_that_holds_a_credential_is_refused(write, tmp_path, monkeypatch, secret):
    monkeypatch.setenv("SHOP_TOKEN", "of-the-shop-42")
    store = "postgresql://me:of-the-store@127.0.0.1:1/never-opened"
    write("app/settings.py", f"VALUE = {secret!r}")
    with pytest.raises(runback.Error, match=r"settings\.py holds a credential") as raised:
        packed(tmp_path / "app", store)
    assert secret not in str(raised.value)
    write("app/.rayignore", "settings.py")
    assert packed(tmp_path / "app", store) == {".rayignore"}


def test_a_folder_that_is_too_large_is_refused(write, tmp_path):
    os.truncate(write("app/weights.bin", ""), shipping.MAX_BYTES + 1)
    with pytest.raises(runback.Error, match=r"largest file is weights\.bin"):
        packed(tmp_path / "app")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(runback.Error) as raised, executor.open_cluster(None, "store", None, None):
        pass
    assert str(raised.value).splitlines() == [
        "`engine=\"ray\"` needs Ray. Install it with: pip install 'runback[ray]'"
    ]


def test_a_ray_that_does_not_load_says_why(write, monkeypatch):
    folder = write("broken/ray/__init__.py", "raise ImportError('no raylet')").parents[1]
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    opened = executor.open_cluster("local", "store", None, None)
    with pytest.raises(runback.Error, match="had a worker: ImportError: no raylet"), opened:
        pass


@pytest.mark.slow
def test_a_worker_needs_neither_the_folder_nor_the_python_of_the_recording(
    journal, cli, write, tmp_path
):
    app, node = tmp_path / "app", tmp_path / "node"
    write("app/src/fixes.py", "def due(file): return 5")
    write("app/files/note.txt", "today")
    source = """
        import pathlib, sys, runback

        due = runback.step(lambda file: 1, name="due")

        def work():
            return [due(__file__), pathlib.Path("files/note.txt").read_text()]

        agent = runback.agent(work)
        if __name__ == "__main__":
            print(__file__, agent.with_options(id="function")() if sys.argv[1:] else work())
    """
    script, python = write("app/agent.py", source), app / ".venv/bin/python"
    (app / ".venv").symlink_to(sys.prefix)
    subprocess.run([python, script, "alone"], cwd=app, check=True)
    cli("record", "--id", "command", "--", python, script, cwd=app)
    cli("record", "--id", "files", "--workspace", "files", "--", python, script, cwd=app)
    write("app/files/note.txt", "shipped")
    packed(app)
    zipfile.ZipFile(tmp_path / "app.zip").extractall(node)
    app.rename(tmp_path / "away")

    change = msgspec.structs.replace(change_of(tool={"due": "fixes:due"})[0], at=1)
    specs = [
        ForkSpec(store=journal.url, run=f"of-{run}", source=run, change=change)
        for run in ("function", "command", "files")
    ]
    told = WorkerConfig(version("runback"), journal.url, None, None, str(app), ("src",), None)
    words = [msgspec.json.encode(each) for each in (told, *specs)]
    begun, *answers = subprocess.check_output(
        [sys.executable, "-c", WORKER, *words], cwd=node
    ).splitlines()
    results = [msgspec.json.decode(answer, type=Result) for answer in answers]
    assert (begun, [result.error for result in results]) == (b"null", [None] * 3)
    assert journal.show("of-function").outcome["value"] == [5, "shipped"]
    assert journal.show("of-command").outcome["stdout"] == f"{script} [5, 'shipped']\n"
    assert journal.show("of-files").outcome["stdout"] == f"{script} [5, 'today']\n"

    (tmp_path / "away").rename(app)
    assert [journal.replay(spec.run).verdict for spec in specs] == ["match"] * 3
