import json
from pathlib import Path

import pytest

from runback.cli import main
from tests.support.trajectories import tau


@pytest.fixture
def imported(journal):
    """Imports a document, and gives the ids of its runs."""

    def imported(document):
        Path("runs.json").write_text(json.dumps(document))
        report = journal.import_("runs.json")
        assert not report.refused
        return report.runs

    return imported


@pytest.fixture
def pair(imported):
    """The ids of a run with a reward of 0, and of one with a reward of 1."""
    return imported([tau(1, 0.0), tau(2, 1.0)])


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and gives what it printed."""

    def command(*words, code=0):
        with pytest.raises(SystemExit) as ended:
            main(words)
        printed = capsys.readouterr()
        assert ended.value.code == code, printed
        return printed.out + printed.err

    return command
