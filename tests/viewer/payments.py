"""Agents that wait for a person. `python payments.py` books a room, and then fails."""

import contextlib
from pathlib import Path

import runback


def write_down(line):
    with open("ledger", "a") as file:
        file.write(f"{line}\n")


def ledger():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


@runback.effect
def refund(cents: int, note: str = "") -> int:
    write_down(f"refunded {cents} {note}")
    return cents


@runback.agent
def support():
    return refund(24900, note="sorry")


def ask_for_refund(id="ticket", rule="approval = true"):
    """Starts the run, or resumes it under this rule."""
    Path("runback.toml").write_text(f"[tools.refund]\n{rule}\n")
    with contextlib.suppress(runback.Waiting):
        support.with_options(id=id)()


@runback.effect(undo=lambda call: write_down("cancelled"))
def book(room: str) -> str:
    write_down("booked")
    return "B-1"


if __name__ == "__main__":
    book("double")
    raise SystemExit(1)
