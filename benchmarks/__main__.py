"""Runback beside its peers, and against each of its targets: python -m benchmarks"""

from __future__ import annotations

import argparse
import os
from importlib import import_module

from benchmarks.targets import Options
from benchmarks.timing import print_table

PARTS = (
    "steps",
    "long_runs",
    "forks",
    "cohort",
    "sdk",
    "startup",
    "workspace",
    "conversations",
    "traces",
    "listing",
)
"""The modules that have a function `targets`, in the order of the table."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--load", default="", help="a JSON file with opening, model and tool")
    parser.add_argument("--repeat", type=int, default=3, help="samples for each median")
    parser.add_argument("--all", action="store_true", help="add slow figures that no target needs")
    given = parser.parse_args()
    options = Options(given.load and os.path.abspath(given.load), given.repeat, given.all)
    os.environ.update(NO_PROXY="*", LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true")
    rows = []
    for part in given.only:
        rows += [target.row for target in import_module(f"benchmarks.{part}").targets(options)]
    print_table(("target", "measured", "wanted", "result"), rows)


main()
