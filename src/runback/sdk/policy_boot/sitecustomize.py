"""Brings a run's policy into a Python process that the agent has started.

That may be any Python, doing anything. So Runback is loaded only when the process imports a module
that may hold a guarded tool. A worker of `multiprocessing` runs this file with `GRANT` given.
"""

import importlib.util
import json
import os
import sys


class _Trigger:
    def __init__(self, text: str) -> None:
        self._text, self._grant = text, json.loads(text)

    def arm(self) -> None:
        own = set(self._grant["modules"])
        command = [*getattr(sys, "orig_argv", [])[1:], self._grant["script"] or ""]
        words = {part for word in command for part in word.replace(os.sep, ".").split(".")}
        is_loaded = any(name in sys.modules for name in self._grant["frameworks"])
        if is_loaded or own & (words | set(sys.modules)):
            self._load(is_required=False)
        else:
            sys.meta_path.insert(0, self)  # type: ignore[arg-type]

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._grant["modules"] and name not in self._grant["frameworks"]:
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        self._load(is_required=name in self._grant["modules"])
        return importlib.util.find_spec(name)

    def _load(self, is_required: bool) -> None:
        borrowed = [place for place in self._grant["packages"] if place not in sys.path]
        sys.path.extend(borrowed)
        try:
            from runback.sdk import child_policy

            child_policy.adopt(self._text)
        except Exception as problem:
            message = f"Runback cannot apply the policy in {sys.executable}: {problem!r}"
            if is_required:
                raise ImportError(message) from None
            sys.stderr.write(message + "\n")
        finally:
            sys.path[:] = [place for place in sys.path if place not in borrowed]


def _run_the_sites_own() -> None:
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


if "GRANT" in globals():
    os.environ["RUNBACK_GRANT"] = globals()["GRANT"]
try:
    if __name__ == "sitecustomize":
        _run_the_sites_own()
finally:
    if "RUNBACK_GRANT" in os.environ:
        _Trigger(os.environ["RUNBACK_GRANT"]).arm()
