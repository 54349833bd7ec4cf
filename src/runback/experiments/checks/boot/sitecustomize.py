"""Lists the files that a Python process of a check opens to read.

This folder is put on PYTHONPATH. That Python may be any version, and need not have Runback.
"""

import os
import sys


def _watch() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [place for place in sys.path if os.path.abspath(place) != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as problem:
        if problem.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
    log = os.open(os.environ["RUNBACK_CHECK_LOG"], os.O_WRONLY | os.O_APPEND)

    def note(event: str, args: tuple) -> None:  # type: ignore[type-arg]
        is_read = event == "open" and not args[2] & os.O_WRONLY
        if (is_read or event == "sqlite3.connect") and not isinstance(args[0], int):
            os.write(log, os.getcwdb() + b"\0" + os.fsencode(args[0]) + b"\0")

    sys.addaudithook(note)


_watch()
