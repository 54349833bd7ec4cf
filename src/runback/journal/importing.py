"""Import."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from runback.core.errors import Error
from runback.journal.reading import Reading
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.specs import checked_tags

if TYPE_CHECKING:
    from runback.interop.importing import Import, Progress

_Path = str | os.PathLike[str]


class Importing(Reading):
    def import_(
        self,
        paths: _Path | Iterable[_Path],
        *,
        tags: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Import:
        """Makes runs of the traces in these files and folders. A bad file does not stop the rest:
        it is listed in the report's `refused`. If there is no run at all, that is an `Error`.
        `progress` gets how many are done, of how many, and of what: "files" or "traces"."""
        from runback.interop.importing import import_files

        given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        places = [Path(os.path.expanduser(path)) for path in given]
        if not all(map(os.fspath, given)):
            raise Error("A path is empty.", "Name a file or a folder.")
        settings, labels = find_settings(os.getcwd()), checked_tags(tags)
        report = import_files(self._store, places, labels, settings, progress or (lambda *_: None))
        if report.found:
            return report
        left_out = report.refused or report.skipped
        reasons = [f"{each.file}: {each.reason}" for each in left_out[:10]]
        reasons += [f"And {len(left_out) - 10:,} more files."] * (len(left_out) > 10)
        if len(report.refused) == 1:
            raise Error(reasons[0], left_out[0].hint)
        summary = f"There is no trace to import in {', '.join(map(str, places[:3])) or 'no files'}."
        raise Error("\n".join([summary, *reasons]), "See the formats with: runback import --help")
