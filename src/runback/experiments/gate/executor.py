"""Adds to each of a gate's jobs its run's arguments, and a watch on the changed code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from runback.core.log.recording import Recording
from runback.experiments.conversations import RECORDED_ARGUMENTS
from runback.experiments.executors import Executor
from runback.experiments.gate.sources import ChangedSource
from runback.launch.wrapper_commands import python_part
from runback.runtime.base.commands import is_interpreter, read_arguments
from runback.runtime.base.specs import ExperimentSpec, RunReport


class WatchingExecutor:
    def __init__(
        self,
        executor: Executor,
        sources: Sequence[ChangedSource] = (),
        data_files: Mapping[str, str] | None = None,
    ) -> None:
        """`data_files` maps the full path of each to its path in the repository."""
        self.width = executor.width
        self.reached: dict[str, set[str]] = defaultdict(set)
        """By run: the changed files that it loaded, and the labels of the functions that it ran."""
        self.edited_tools: dict[str, set[str]] = defaultdict(set)
        self._executor = executor
        self._sources = sources
        self._data_files = data_files or {}
        self._awaited = {source.label(name) for source in sources for name in source.functions}

    def run(self, spec: ExperimentSpec, recording: Recording) -> RunReport:
        command = _with_arguments(spec.command, recording)
        spec = replace(spec, command=command, data_files=tuple(self._data_files))
        if not self._sources:
            return self._executor.run(spec, recording)
        # Watching slows the agent down, so a function is watched only until some run reaches it.
        report = self._executor.run(replace(spec, watched=tuple(self._awaited)), recording)
        self._awaited.difference_update(report.diagnostics.reached)
        loaded = {module["hash"] for module in report.sources.values()}
        files = [source.file for source in self._sources if source.hash in loaded]
        used = (self._data_files.get(name, name) for name in report.diagnostics.reached)
        self.reached[recording.id].update(files, used)
        self.edited_tools[recording.id].update(report.diagnostics.edited_tools)
        return report


def _with_arguments(command: tuple[str, ...], recording: Recording) -> tuple[str, ...]:
    if RECORDED_ARGUMENTS not in command:
        return command
    recorded = python_part(recording.launch.command) or recording.launch.command
    arguments = recorded[1:]
    if recorded and is_interpreter(recorded[0]):
        arguments = read_arguments(arguments).arguments
    place = command.index(RECORDED_ARGUMENTS)
    return (*command[:place], *arguments, *command[place + 1 :])
