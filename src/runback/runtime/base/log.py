"""The `runback` logger.

At the level DEBUG it tells each decision, gate, commit and hook. It names runs, steps and classes,
and never carries an argument, a result or an error's message, since those may hold secrets.

The logger has a level of its own, so an agent that turns on debug logging for everything does not
get these lines. `RUNBACK_LOG=debug` prints them on standard error.
"""

from __future__ import annotations

import logging
import os

from runback.runtime.base.context import unrecorded

VARIABLE = "RUNBACK_LOG"

logger = logging.getLogger("runback")


def debug(message: str, *args: object) -> None:
    """Logs without letting the handlers' own writes and clock reads become part of a run."""
    if logger.isEnabledFor(logging.DEBUG):
        with unrecorded():
            logger.debug(message, *args)


def warning(message: str, *args: object) -> None:
    with unrecorded():
        logger.warning(message, *args)


def _configure() -> None:
    level = logging.getLevelNamesMapping().get(os.environ.get(VARIABLE, "").strip().upper())
    if level:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("runback[%(process)d]: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
        return
    logger.addHandler(logging.NullHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.WARNING)


_configure()
