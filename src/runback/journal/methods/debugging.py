"""The methods of `Journal` that replay, fork, compare and blame single runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from runback.core.records import Run
from runback.experiments.defaults import BLAME_SAMPLES, CHECK_SECONDS
from runback.journal.methods.base import JournalBase

if TYPE_CHECKING:
    from runback.core.replay.verdict import Replay
    from runback.experiments import checks
    from runback.experiments.blame import Blame
    from runback.experiments.changing import Changes
    from runback.experiments.diff.steps import Diff
    from runback.experiments.fork import Fork
    from runback.journal.recording import Command
    from runback.launch.supervision import Output


class DebuggingMethods(JournalBase):
    """Replays, forks, compares and blames runs."""

    def replay(
        self,
        run: Run | str,
        *,
        live: bool = False,
        strict: bool = False,
        break_at: int | str | None = None,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
    ) -> Replay:
        """Runs the agent offline against its recording, and checks that it does the same.

        An `@agent` that is defined in this process runs here. Any other agent gets a new process.

        Args:
            run: The run to replay.
            live: Also run each read for real, and report results that differ from the recording.
            strict: Count different standard output as drift.
            break_at: Open the debugger in your own code, just before this step.
            yes: Agree to run an agent that may repeat real work. For example, an agent that was
                recorded by the proxy runs its own tools for real.
            command: A command to run instead of the recorded one.
            agent: An `@agent` function to call instead of the recorded one.
            stdout: Where the output of the agent's process goes, instead of standard output.

        Returns:
            The report. Its `verdict` is `"match"`, `"drift"` or `"unverifiable"`.

        Raises:
            Error: The agent cannot be started, or needs `yes=True`.
        """
        from runback.experiments import rerun
        from runback.journal.recording import words_of
        from runback.runtime.base.specs import ReplaySpec

        found = self._find(run)
        source = found._recording
        spec = ReplaySpec(
            store=self.url,
            source=source.id,
            command=words_of(command),
            compare_live=live,
            break_at=None if break_at is None else found._step_on_path(break_at).number,
        )
        rerun.require_consent(spec.command, source, yes=yes, is_offline=not live)
        return rerun.replay(spec, source, agent, stdout, strict=strict)

    def fork(
        self,
        run: Run | str,
        *,
        at: int | str | None = None,
        samples: int | None = None,
        base: str | None = None,
        check: checks.Check | None = None,
        check_timeout: float = CHECK_SECONDS,
        fork_timeout: float | None = None,
        jobs: int | None = None,
        from_checkpoint: bool = False,
        reads: Sequence[str] = (),
        fault: str | None = None,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
        **changes: Unpack[Changes],
    ) -> Fork:
        """Replays a run up to a step, changes something, and lets the agent continue.

        Args:
            run: The run to fork.
            at: The step before which the fork begins.
            samples: Run this many forks with the change and as many without, and compare them.
            base: With `code`, the commit whose code the controls run. The default is the commit
                at which the run was recorded, or else `HEAD`.
            check: What judges a run: an expression, a name from `[checks]`, a `CheckSpec`, or a
                function or shell command that gets the run as `describe` returns it.
            check_timeout: The seconds that a check may take.
            fork_timeout: With `samples`, the seconds after which a fork is stopped and left out.
            jobs: How many forks run at once.
            from_checkpoint: Start from the agent's last checkpoint before the step.
            reads: Names of tools that count as reads in this fork, and so run for real.
            fault: Give the step this fault, such as `"timeout"` or `"lost_answer"`.
            yes, command, agent, stdout: As for `replay`.
            result: The result that the step returns.
            state: New values for parts of the checkpoint's state, by path.
            model: The model to use from the step on, as `NAME` or `NAME@BASE_URL`.
            set: Settings for each model call from the step on.
            instructions: The system prompt from the step on.
            resample: Ask the model again from the step on.
            fresh: Run every model call and read live, by default from the first step.
            refresh: Names of reads to run for real instead of using their recorded results.
            tool: Replacements for tools, by name: functions, or `module:function`.
            policy: A settings file whose policy applies from the step on.
            code: Run the reads whose code or version has changed.
            allow_effects: Perform new effects for real.

        Returns:
            A report of what changed. The fork is stored as a run with the report's `id`.

        Raises:
            Error: No change is given, it does not fit the step, or the agent cannot be started.
        """
        from runback.experiments.runner import ForkOptions
        from runback.journal import experiments
        from runback.journal.recording import words_of

        return experiments.fork(
            self._find(run),
            at,
            changes,
            samples=samples,
            base=base,
            check=check,
            check_timeout=check_timeout,
            fork_timeout=fork_timeout,
            jobs=jobs,
            reads=reads,
            fault=fault,
            options=ForkOptions(self.url, words_of(command), from_checkpoint=from_checkpoint),
            yes=yes,
            agent=agent,
            stdout=stdout,
        )

    def diff(self, left: Run | str, right: Run | str) -> Diff:
        """Compares two runs step by step.

        Args:
            left: One run, called A in the report.
            right: The other run, called B.

        Returns:
            The aligned steps, the first difference, and its likely causes.

        Raises:
            Error: Either run does not exist.
        """
        from runback.experiments.diff import comparison

        one = self._find(left)._recording
        other = self._find(right)._recording
        return comparison.diff(one, other, self._store)

    def blame(
        self,
        run: Run | str,
        *,
        check: checks.Check,
        against: Run | str | None = None,
        model: str | None = None,
        max_samples: int = BLAME_SAMPLES,
        allow_effects: bool = False,
        check_timeout: float = CHECK_SECONDS,
        fork_timeout: float | None = None,
        jobs: int | None = None,
        engine: str = "local",
        ray_address: str | None = None,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Blame:
        """Finds the step that makes a run fail a check, by forking it at different steps.

        Args:
            run: The run that fails.
            against: A run that passes. The forks use its results instead of new ones.
            model: For an imported run, the model that the forks ask, as `NAME` or `NAME@URL`.
            max_samples: The most forks to run.
            check, check_timeout, fork_timeout, jobs, allow_effects: As for `fork`.
            engine, ray_address: As for `cohort`.
            yes, command, agent: As for `replay`.
            progress: Called with the number of forks run, and the most that may be run.

        Returns:
            The report. Its `step` is None if the evidence does not point to one step.

        Raises:
            Error: The agent cannot be started, `against` does not pass the check, or the run was
                imported and no model is named.
        """
        from runback.journal import experiments
        from runback.journal.recording import words_of

        return experiments.find_blame(
            self._store,
            self._find(run),
            None if against is None else self._find(against),
            check=check,
            model=model,
            max_samples=max_samples,
            allow_effects=allow_effects,
            check_timeout=check_timeout,
            fork_timeout=fork_timeout,
            jobs=jobs,
            engine=engine,
            ray_address=ray_address,
            yes=yes,
            command=words_of(command),
            agent=agent,
            progress=progress,
        )
