"""Brings a run's policy into a Python process that the agent has started.

The process may be any Python, doing anything, so this file imports only the standard library.
Runback is loaded only when the process imports a module that may hold a tool with a policy. A
worker of `multiprocessing` runs this file with the global `GRANT` already set.
"""

import importlib.util
import json
import os
import sys


class _PolicyLoader:
    """An import hook that loads Runback just before the first module that the grant names."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._grant = json.loads(text)

    def load_when_needed(self) -> None:
        tool_modules = set(self._grant["modules"])
        command = [*getattr(sys, "orig_argv", [])[1:], self._grant["script"] or ""]
        words = {part for word in command for part in word.replace(os.sep, ".").split(".")}
        is_loaded = any(name in sys.modules for name in self._grant["frameworks"])
        if is_loaded or tool_modules & (words | set(sys.modules)):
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


def _import_shadowed_sitecustomize() -> None:
    """Imports the environment's own `sitecustomize`, if it has one, which this file hides."""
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
        _import_shadowed_sitecustomize()
finally:
    if "RUNBACK_GRANT" in os.environ:
        _PolicyLoader(os.environ["RUNBACK_GRANT"]).load_when_needed()
