"""The workflow for GitHub Actions that the guide shows."""

import re
import shlex
import shutil
import subprocess

import pytest

from docs.transcripts import ROOT
from runback.cli import gate

[WORKFLOW] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/test.md").read_text(), re.S)


def problems_in(workflow):
    done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_passes_the_workflow_but_not_untrusted_text_in_it():
    assert problems_in(WORKFLOW) == (0, "")
    code, printed = problems_in(WORKFLOW.replace("'HEAD^1'", "${{ github.head_ref }}"))
    assert (code, "untrusted" in printed) == (1, True)


def test_the_gate_has_the_flags_that_the_workflow_gives_it():
    words = shlex.split(re.search(r"runback gate (.*?) -- ", WORKFLOW, re.S)[1])
    flags = {word for word in words if word.startswith("--")}
    assert "--base" in flags
    assert flags <= {flag for parameter in gate.command.params for flag in parameter.opts}
