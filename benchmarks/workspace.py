"""Time a snapshot beside git, and in a workspace that is ten times as large."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.targets import Options, Target
from benchmarks.timing import peak_megabytes, print_table, timed
from runback.store import open_store
from runback.store.objects import Objects
from runback.workspace import Workspace, changes, gaps

RULES = "__pycache__/\n*.py[cod]\n*.log\n.env\n/build/\nnode_modules/\ndocs/**/*.html\n!keep.log\n"


def make_files(root: Path, count: int, per_folder: int) -> list[Path]:
    chance, files = random.Random(0), []
    for number in range(count):
        group, folder = divmod(number // per_folder, 10)
        file = root / f"package{group}" / f"module{folder}" / f"file{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        lines = (f"value_{line} = {chance.random()}\n" for line in range(chance.randrange(10, 200)))
        file.write_text("".join(lines))
        files.append(file)
    (root / ".gitignore").write_text(RULES)
    return files


def measure(folder: Path, count: int, per_folder: int, repeat: int) -> dict[str, dict[str, float]]:
    """Milliseconds, by case and then by system."""
    root = folder / "workspace"
    files = make_files(root, count, per_folder)
    # git reads a file again if it is from the same second as the index.
    time.sleep(1.1)
    env = {**os.environ, "GIT_DIR": str(folder / "git"), "GIT_WORK_TREE": str(root)}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    run = partial(subprocess.run, cwd=root, env=env, check=True, capture_output=True)
    run(["git", "init"])
    objects = Objects(open_store(folder / "store"))
    workspace, snapshots = Workspace(str(root), objects), []

    def with_runback() -> None:
        snapshots.append(workspace.snapshot())
        assert not gaps(objects, snapshots[-1])

    def with_git() -> None:
        run(["git", "add", "-A"])
        run(["git", "write-tree"])

    systems = [("runback", with_runback), ("git", with_git)]
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def sample(case: str) -> None:
        for name, action in systems:
            samples[case][name].append(timed(action))

    sample("first snapshot (one sample)")
    for turn in range(repeat):
        systems.reverse()
        file = files[turn * 997 % count]
        file.write_text(f"edited = {turn}\n")
        sample("one file changed")
        assert [root / change.path for change in changes(objects, *snapshots[-2:])] == [file]
        sample("nothing changed")
    for _ in range(3):
        # Another size limit gets another stat cache, which is as empty as a new process's.
        workspace = Workspace(str(root), objects, max_bytes=50_000_001 + len(snapshots))
        sample("nothing changed, first in its process")
    return {case: {name: median(ms) for name, ms in by.items()} for case, by in samples.items()}


def growth(counts: tuple[int, int], repeat: int = 3) -> dict[str, list[float]]:
    """For each figure, its value with the smaller number of files and with the larger."""
    with tempfile.TemporaryDirectory() as top:
        for count in counts:
            make_files(Path(top, str(count)), count, 10)
        commands = [(sys.executable, "-m", __name__, Path(top, str(count))) for count in counts]
        runs = [[json.loads(subprocess.check_output(c)) for c in commands] for _ in range(repeat)]
    return {name: [median(run[at][name] for run in runs) for at in (0, 1)] for name in runs[0][0]}


def targets(options: Options) -> Iterator[Target]:
    rows = []
    for per_folder in (10, 50):
        with tempfile.TemporaryDirectory() as folder:
            cases = measure(Path(folder), 5000, per_folder, 41)
        rows += [(case, per_folder, ms["runback"], ms["git"]) for case, ms in cases.items()]
    print_table(("5,000 files", "files a folder", "Runback, ms", "git, ms"), rows)
    if options.all:
        found = growth((5000, 50_000))
        print_table(("files", "5,000", "50,000"), ((name, *each) for name, each in found.items()))
    worst = max(ours / git for case, _, ours, git in rows if case == "one file changed")
    yield Target("a snapshot of 5,000 files with one changed / git", worst, at_most=0.8)


def _alone(root: Path) -> dict[str, float]:
    """What one process spends on a workspace, with a new store."""
    files = list(islice(root.rglob("*.py"), 11))
    with tempfile.TemporaryDirectory() as store:
        workspace = Workspace(str(root), Objects(open_store(Path(store))))

        def spent() -> float:
            start = time.process_time()
            workspace.snapshot()
            return (time.process_time() - start) * 1000

        first, later = spent(), []
        for file in files:
            file.write_text(f"edited = {time.time_ns()}\n")
            later.append(spent())
    return {
        "first snapshot, CPU ms": first,
        "one file changed, CPU ms": median(later),
        "peak resident, MB": peak_megabytes(),
    }


if __name__ == "__main__":
    print(json.dumps(_alone(Path(sys.argv[1]))))
