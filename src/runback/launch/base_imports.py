"""Makes a control import the agent's modules from the copy of an earlier commit.

An editable install or `PYTHONPATH` leads into the working tree from any folder. Without this, the
control would run the very change that it is meant to leave out.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from types import ModuleType

from runback.core.values.path_mapping import PathMapping
from runback.runtime.base.call_sites import is_users


class BaseCodeFinder:
    def __init__(self, paths: PathMapping) -> None:
        self._paths = paths

    def install(self) -> None:
        sys.path[:] = map(self._in_copy, sys.path)
        if folders := os.environ.get("PYTHONPATH"):
            os.environ["PYTHONPATH"] = os.pathsep.join(
                map(self._in_copy, folders.split(os.pathsep))
            )
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Asks the later finders, since some editable installs bring a finder of their own."""
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.origin is None or not spec.has_location:
            return spec
        file = self._in_copy(spec.origin)
        if file == spec.origin:
            return spec
        if not os.path.exists(file):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec_from_file_location(name, file)

    def _in_copy(self, path: str) -> str:
        if not os.path.isabs(path) or (path + os.sep).startswith(self._paths.copy + os.sep):
            return path
        if not is_users(path + os.sep):
            return path
        real = os.path.realpath(path)
        if not (real + os.sep).startswith(self._paths.root + os.sep):
            return path
        return self._paths.copy + real.removeprefix(self._paths.root)
