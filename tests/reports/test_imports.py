import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys
import runback.reports

for module in pkgutil.walk_packages(runback.reports.__path__, "runback.reports."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_reports_load_nothing_that_runs_an_agent():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    packages = "runtime.pipeline", "runtime.state", "capture", "launch", "experiments"
    assert "runback.reports.claims.checking" in loaded
    assert not {f"runback.{package}" for package in packages}.intersection(loaded)
