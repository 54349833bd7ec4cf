"""Runs the shell sessions that the manual shows. To refresh them: python -m docs.transcripts

A session is a `console` block. The blocks of one page run in order, in a fresh copy of
examples/tutorial, with the stand-in model running. A block whose opening fence has `file=NAME` is
first written to that file. Output that is only quoted, and not run, belongs in a `text` block.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
SHOWN_FOLDER = "/home/you/tutorial"

_BLOCK = re.compile(r"^```(?:(console)|\w+ file=(\S+))\n(.*?)^```$", re.S | re.M)
_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.M)
# These parts of the output differ from one run or machine to the next.
_VARYING = {
    r"\b[0-9a-f]{12,}\b": "ID",
    r"\d{4}-\d\d-\d\d[ T][\d:.]+Z?": "TIME",
    r"<?\b\d+(\.\d+)? ?m?s\b": "DURATION",
    r"CPython [\w.]+": "PYTHON",
    r"(?m)^(Network|File) guard: .*$": "",
    r"\s+": " ",
}


def pages_with_sessions() -> list[Path]:
    return [page for page in PAGES if "\n```console\n" in page.read_text()]


def normalised(output: str) -> str:
    for pattern, replacement in _VARYING.items():
        output = re.sub(pattern, replacement, output)
    return output.strip()


def refreshed(text: str) -> str:
    """Returns the page with the real output of each command.

    Output that differs only in ids, times and the like is left as the page has it.
    """
    with _tutorial_folder() as (folder, environment):

        def run_command(match: re.Match[str]) -> str:
            command, shown = match.groups()
            real = _run(command, folder, environment)
            if normalised(real) == normalised(shown):
                return match[0]
            return f"$ {command}\n{real}"

        def run_block(match: re.Match[str]) -> str:
            is_session, file, content = match.groups()
            if is_session:
                return f"```console\n{_COMMAND.sub(run_command, content)}```"
            (folder / file).write_text(content)
            return match[0]

        return _BLOCK.sub(run_block, text)


def _run(command: str, folder: Path, environment: dict[str, str]) -> str:
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    lines = done.stdout.replace(str(folder), SHOWN_FOLDER).splitlines()
    return "".join(line.rstrip() + "\n" for line in lines)


@contextmanager
def _tutorial_folder() -> Iterator[tuple[Path, dict[str, str]]]:
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent).resolve() / "tutorial"
        shutil.copytree(ROOT / "examples" / "tutorial", folder)
        environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(Path.home()),
            "PYTHONUTF8": "1",
            "PYTHONUNBUFFERED": "1",
            # Other packages' plugins would slow pytest down, and could add to its output.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": "pytest_runback",
            "RUNBACK_STORE": str(folder / ".runback"),
            "MODEL_PORT": "0",
        }
        command = [sys.executable, "model.py"]
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        ) as model:
            try:
                environment["MODEL_PORT"] = model.stdout.readline().split()[-1]
                yield folder, environment
            finally:
                model.terminate()


if __name__ == "__main__":
    for page in [Path(name) for name in sys.argv[1:]] or pages_with_sessions():
        page.write_text(refreshed(page.read_text()))
