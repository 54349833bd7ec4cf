"""The mode of a fork: frozen replay up to a position, then the agent's own way, with a change.

From the position on, a request is served if the recording has it and it starts from the same files
and memory. Otherwise a read or a model call is live. An effect is simulated if it can be. If nobody
labelled it, or it only changes the workspace, it runs contained. Any other is withheld, and the
fork stops there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from runback.core.codec import Tree, parse
from runback.core.compare.difference import first_difference
from runback.core.log import found_tools
from runback.core.log.diagnostics import Withholding
from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED
from runback.core.log.gaps import obstacle_to_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest, is_same_call
from runback.core.policy import approvals, withholding
from runback.core.replay.changes import Change, ModelEdit
from runback.core.replay.decision import SOURCE_FOR_POLICY, Decision, Source
from runback.core.replay.fork_checks import answer_at_position, steps_around
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.order import Event
from runback.core.replay.sandbox import CONTAINED, Sandbox, can_be_run_again, may_only_read
from runback.core.settings import Settings

_USE_NO_FILES = ("model", "agent", "checkpoint", "claim")
_OF_MODELS = ("model", "set ", "instructions")


class ForkMode(ReplayMode):
    def __init__(self, run: str, recording: Recording, settings: Settings, change: Change) -> None:
        super().__init__(recording, settings)
        self.change = change
        self.sandbox = Sandbox()
        self._run, self._settings = run, settings
        self._count = change.at - 1
        self._position = next(step for step in recording.records if step.number == change.at)
        self._around = {step.number for step in steps_around(recording, change.at)}
        self._answer = answer_at_position(recording, change)
        self._own = change.parts().keys()
        self._has_branched = False
        self._has_diverged = False
        self._has_overridden = False
        self._renumbered: dict[int, int] = {}
        self._contained: dict[int, tuple[str, bool]] = {}
        """For each step that runs contained: its name, and whether it is unlabelled."""
        self._files_read: dict[int, set[str]] = defaultdict(set)
        for verb, path, number in recording.noted("files"):
            if verb == "read":
                self._files_read[number].add(path)

    @property
    def latest(self) -> int:
        return self._count if self._has_branched else self._latest

    @property
    def is_frozen(self) -> bool:  # type: ignore[override]
        return not self._has_branched and self.next_expected() is not None

    @property
    def allows_effects(self) -> bool:  # type: ignore[override]
        return self.change.allow_effects and not self.is_frozen

    @property
    def is_on_course(self) -> bool:
        return super().is_on_course and not self._has_branched

    def contains_writes(self) -> bool:
        return not (self.allows_effects and self.latest >= self.change.at)

    def run_id(self, number: int | None = None) -> str:
        is_own = number >= self.change.at if number else self._has_branched
        return self._run if is_own else super().run_id(number)

    def decide(self, request: StepRequest) -> Decision:
        step = self._find(request)
        if step and step.number < self.change.at:
            decision = self._repeat(step, request)
            if self._is_shared(step):
                return decision._replace(is_new=False)
            return self._marked(decision._replace(is_new=True), request)
        next_expected = self.next_expected()
        if self.diagnostics.mismatch or (next_expected and not step and not self._has_branched):
            return self.reject(request)
        if (
            next_expected
            and step
            and (next_expected.parent, next_expected.task) == (step.parent, step.task)
        ):
            return self.drift(self.matcher.missing(next_expected, self.matcher.summary(request)))
        number = self.next_number()
        self.sandbox.catch_up()
        if self._is_about_own_process(request):
            # A recorded process may have had the same id.
            step = None
        decision = self._changed(request, step, number) or self._unchanged(request, step, number)
        self._has_branched = True
        if decision.recorded:
            self._renumbered[decision.recorded.number] = number
        return self._marked(decision, request)

    def withhold_contained(self, number: int, cause: str) -> None:
        """Stops the fork at a contained step, which has turned out to reach outside."""
        name, is_unlabelled = self._contained[number]
        self._stop_at(number, name, cause, is_unlabelled=is_unlabelled)

    def _marked(self, decision: Decision, request: StepRequest) -> Decision:
        """Whatever the reason for running an effect's body, only `allow_effects` lets it act. Not
        even that lets a recorded call act again that is entered as a replay would enter it."""
        if decision.source is not Source.LIVE or not request.effect or request.kind == "undo":
            return decision
        if request.is_inferred and request.is_remote:
            # An agent behind the proxy has carried it out, and may have used the network.
            return decision
        step = decision.recorded
        is_repeated = step is not None and super()._enters(step, request)
        if self._may_act(request) and not is_repeated:
            return decision
        self._contained[decision.number] = request.name, request.is_unlabelled
        return decision._replace(facts={**(decision.facts or {}), CONTAINED: True})

    def copies(self, served: StepRecord, tick: Callable[[], int]) -> Iterator[StepRecord]:
        """The steps that serving this one skips, which are part of the fork's story too."""
        numbers = self._renumbered
        for child in sorted(self.matcher.descendants(served), key=lambda step: step.number):
            if child.number >= self.change.at:
                numbers[child.number] = self.next_number()
                yield replace(
                    child,
                    number=numbers[child.number],
                    parent=numbers.get(child.parent, child.parent),
                    retry_of=numbers.get(child.retry_of or 0),
                    started=tick(),
                    elapsed=0,
                    origin="recorded",
                )

    def check(self, step: StepRecord, got: dict[str, Tree]) -> None:
        if self._is_shared(step):
            super().check(step, got)

    def _is_shared(self, step: StepRecord) -> bool:
        """Whether the step was over before the position, so that no change can reach it."""
        return step.ended is not None and step.ended < self._position.started

    def next_expected(self) -> StepRecord | None:
        step = super().next_expected()
        return step if step and step.number < self.change.at else None

    def _overtaken(self, event: Event, by: StepRecord) -> None:
        if event.time < self._position.started:
            super()._overtaken(event, by)
        else:
            self._diverge()

    def _diverge(self) -> None:
        """From the position on, the recorded order no longer says anything."""
        if not self._has_diverged:
            self._has_diverged = True
            for step in self.recording.records:
                if step.number >= self.change.at:
                    self.order.skip_ordering([step])
                elif not self._is_shared(step):
                    self.order.end(step)

    def _changed(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision | None:
        """The decision for a request at which the change aims."""
        change = self.change
        if self._answer is not None and self._is_position(request, step):
            self._apply([f"state {path}" for path in change.state] or ["result"], number)
            return self._override(self._position, request, self._answer, number)
        if step and step.number in change.swaps:
            self._apply(["swap"], number)
            return self._override(step, request, change.swaps[step.number], number)
        if request.kind == "undo":
            # What there is to undo depends on what the fork itself did, which only its code knows.
            self._pass_over(step)
            return Decision(Source.SIMULATION if request.can_simulate else Source.LIVE, number)
        if "policy" in self._own and (decision := self._judged_anew(request, step, number)):
            return decision
        if not step and self.policy.evaluate(request).refuses:
            self._diverge()
            return self._live(request, number)
        if f"tool {request.name}" in self._own and request.can_replace:
            self._pass_over(step)
            self._apply([f"tool {request.name}"], number)
            return Decision(Source.REPLACEMENT, number)
        labels = [label for label in _fitted(change.edit, request)[1] if label in self._own]
        labels += self._asks_again(request, step)
        if labels:
            self._apply(labels, number)
            if labels == ["code"] and step and not self._has_other_files(step, request, number):
                return self._run_again(request, step, number)
            self._pass_over(step)
            return self._live(request, number)
        return None

    def _judged_anew(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision | None:
        """None if the other policy leads to what was recorded."""
        now, then = self.policy.evaluate(request), step.facts.get("ruling") if step else None
        if request.is_question or request.is_inferred or not (then or self.policy.governs(request)):
            return None
        self._apply(["policy"], number)
        if not step or now.decision == (then or ALLOWED):
            return None
        is_as_asked = approvals.decision_of(step) == "approved" and not approvals.is_edited(step)
        if now.decision == ALLOWED and is_as_asked:
            return None
        self._pass_over(step)
        if now.needs_a_person:
            return self._withhold(request, number)._replace(facts=approvals.facts_of(now))
        return (
            None
            if now.decision == ALLOWED and request.name in self.change.tools
            else self._live(request, number)
        )

    def _asks_again(self, request: StepRequest, step: StepRecord | None) -> list[str]:
        """The changes that want this step asked live."""
        change = self.change
        if change.only is not None and not (step and step.number in change.only):
            return []
        if request.kind == "model":
            return ["resample"] * change.resample
        is_read = not request.effect and request.kind not in ("agent", "checkpoint")
        is_unlabelled = request.is_unlabelled and not change.allow_effects
        if not (is_read or is_unlabelled) or (
            request.is_part and request.name not in change.refresh
        ):
            return []
        # All of a sub-agent's steps are reached one by one.
        is_leaf = request.is_external_read and not (step and self.matcher.is_sub_agent(step))
        if is_unlabelled and step and self._can_contain(request):
            is_leaf = may_only_read(step, list(self.matcher.descendants(step)))
        names = [
            name for name in change.refresh if name == request.name or (name == "*" and is_leaf)
        ]
        then = step and (step.version, step.facts.get("source", request.source))
        is_edited = change.code and then and then != (request.version, request.source)
        return [*(f"refresh {name}" for name in names), *["code"] * bool(is_edited)]

    def _override(
        self, step: StepRecord, request: StepRequest, answer: bytes, number: int
    ) -> Decision:
        # A found tool may have to run for its memory or its writes. It returns the given result.
        is_needed = request.must_run and found_tools.has_finished(step) and can_be_run_again(step)
        enter = is_needed or found_tools.must_rerun(step)
        self._claim(step, enter=enter)
        self._has_overridden = True
        if first_difference(self.recording.tree(step.output), parse(answer)):
            self._diverge()
        return Decision(Source.LIVE if enter else Source.OVERRIDE, number, step, result=answer)

    def _inferred(self, step: StepRecord | None, request: StepRequest, number: int) -> Decision:
        """The agent's code has run again, so its result counts, unless a change had replaced it."""
        if step is None:
            self._diverge()
        elif step.is_replaced and step.output and self._can_serve(step):
            return self._override(step, request, self.recording.read(step.output), number)
        else:
            self._claim(step, enter=True)
        return Decision(Source.LIVE, number, step)

    def _unchanged(self, request: StepRequest, step: StepRecord | None, number: int) -> Decision:
        if request.is_inferred:
            return self._inferred(step, request, number)
        if request.is_permission and self.change.allow_effects and step and step.status == "ok":
            # The code behind it would really act, on an approval from another run.
            self._pass_over(step)
            return self._live(request, number)
        if step and self._has_other_files(step, request, number):
            self._pass_over(step)
            return self._live(request, number)
        if step and found_tools.has_other_memory(step, request.memory):
            return self._run_again(request, step, number)
        if step and not self._enters(step, request) and self._can_serve(step):
            self._claim(step, enter=False)
            return Decision(Source.RECORDED, number, step)
        # A sub-agent that is asked something new may still make calls that the recording answers.
        alike = step or next(self.matcher.like(request), None)
        is_new_effect = request.effect and self.change.allow_effects
        is_cleared = step or (self._may_run(request) and not is_new_effect)
        if alike and is_cleared and self._enters(alike, request):
            if not step:
                self._diverge()
            self._claim(alike, enter=True)
            return Decision(
                Source.LIVE, number, alike, facts=approvals.kept(step) if step else None
            )
        self._pass_over(step)
        return self._live(request, number)

    def _has_other_files(self, step: StepRecord, request: StepRequest, number: int) -> bool:
        """Whether the recorded step started from files that the fork does not have. A command may
        have used any file. Of Python code it is known which it read or changed."""
        if not (self._has_diverged or self._has_overridden) or step.kind in _USE_NO_FILES:
            return False
        if request.pid is not None:
            # The process was served when it was started, so what is done with it is served too.
            return False
        differing = self.sandbox.files_that_differ(step, number)
        if not differing:
            return False
        steps = [step, *self.matcher.descendants(step)]
        if any(each.kind == "process" or "starts_process" in each.facts for each in steps):
            return True
        read = (self._files_read.get(each.number, set()) for each in steps)
        return not differing.isdisjoint(self.sandbox.files_changed_by(step).union(*read))

    def _run_again(self, request: StepRequest, step: StepRecord, number: int) -> Decision:
        """For a recorded call whose result no longer holds. A contained tool cannot repeat its
        requests, so those that are the same are still served."""
        if self._can_contain(request) and self._may_run(request):
            self._diverge()
            self._claim(step, enter=True)
            return Decision(Source.LIVE, number, step)
        self._pass_over(step)
        return self._live(request, number)

    def _may_run(self, request: StepRequest) -> bool:
        if request.is_inferred:
            return True
        if self.policy.evaluate(request).decision != ALLOWED:
            return False
        if not request.effect or self._may_act(request):
            return True
        return self._can_contain(request) and not request.can_simulate

    def _may_act(self, request: StepRequest) -> bool:
        return self.change.allow_effects and request.part_of not in self._contained

    def _live(self, request: StepRequest, number: int) -> Decision:
        """A fork cannot wait for a person, and what one approved in another run does not count."""
        ruling, may_act = self.policy.evaluate(request), self.change.allow_effects
        facts, change = approvals.facts_of(ruling), self.change
        is_replaced = request.name in change.tools and request.can_replace and not ruling.refuses
        if is_replaced and change.is_in_force(f"tool {request.name}", number):
            return Decision(Source.REPLACEMENT, number)
        edit, _ = _fitted(change.edit_at(number), request)
        if ruling.refuses or self._may_run(request):
            return Decision(SOURCE_FOR_POLICY[ruling.decision], number, edit=edit, facts=facts)
        if request.can_simulate and not may_act:
            return Decision(Source.SIMULATION, number, facts=facts)
        if ruling.decision == ALLOWED and self._is_to_be_contained(request):
            self._explain_obstacle(request, number)
            return Decision(Source.WITHHELD, number, facts=facts)
        return self._withhold(request, number)._replace(edit=edit, facts=facts)

    def _is_to_be_contained(self, request: StepRequest) -> bool:
        if not request.effect or self._may_act(request):
            return False
        if request.is_part:
            return request.part_of in self._contained
        is_local = request.changes_only_files and self.sandbox.has_workspace
        return request.is_unlabelled or is_local or self._is_about_own_process(request)

    def _can_contain(self, request: StepRequest) -> bool:
        return self._is_to_be_contained(request) and self._obstacle(request) is None

    def _is_about_own_process(self, request: StepRequest) -> bool:
        return request.pid is not None and self.sandbox.has_started(request.pid)

    def _obstacle(self, request: StepRequest) -> str | None:
        """What keeps an effect from running contained, in words that follow "It"."""
        if request.is_remote:
            return "is carried out by another process"
        if request.kind == "http":
            return f"makes the request {request.name}"
        if request.kind != "process":
            return self.sandbox.obstacle_to_tools()
        if request.pid is not None:
            is_own = self._is_about_own_process(request)
            return None if is_own else "acts on a process that the fork did not start"
        obstacle = self.sandbox.obstacle_to_commands()
        return obstacle and f"starts the process {request.name}, and {obstacle}"

    def _explain_obstacle(self, request: StepRequest, number: int) -> None:
        cause = str(self._obstacle(request))
        if request.is_part:
            self.withhold_contained(request.part_of, cause)
        else:
            self._stop_at(number, request.name, cause, is_unlabelled=request.is_unlabelled)

    def _stop_at(self, number: int, name: str, cause: str, *, is_unlabelled: bool) -> None:
        if number in self.diagnostics.withheld:
            return
        self.diagnostics.withheld.append(number)
        why = Withholding(cause)
        if is_unlabelled:
            why = withholding.of_unlabelled(name, cause, self._settings)
        self.diagnostics.why_withheld[number] = why
        self.halt(f"{name} was withheld at step {number}")

    def _withhold(self, request: StepRequest, number: int) -> Decision:
        self.diagnostics.withheld.append(number)
        what = "the effect " * request.effect + request.name
        self.halt(f"{what} was withheld at step {number}")
        return Decision(Source.WITHHELD, number)

    def _is_position(self, request: StepRequest, step: StepRecord | None) -> bool:
        if step or self._has_branched:
            return step is self._position
        return is_same_call(self._position, request)

    def _enters(self, step: StepRecord, request: StepRequest) -> bool:
        if step.number in self._around:
            return not request.effect or self.change.allow_effects or self._can_contain(request)
        if super()._enters(step, request):
            return True
        change = self.change
        later = [below for below in self.matcher.descendants(step) if below.number >= change.at]
        numbers = (*change.swaps, *(change.only or ()))
        holds_aim = any(
            below.name in change.refresh
            or f"tool {below.name}" in self._own
            or below.number in numbers
            or (change.code and "source" in below.facts)
            or ("policy" in self._own and below.kind not in ("model", "checkpoint"))
            for below in later
        )
        if not request.effect:
            return holds_aim
        asks_models = change.resample or any(label.startswith(_OF_MODELS) for label in self._own)
        holds_aim = holds_aim or (asks_models and any(below.kind == "model" for below in later))
        return holds_aim and can_be_run_again(step) and self._can_contain(request)

    @staticmethod
    def _can_serve(step: StepRecord) -> bool:
        return step.status != "cancelled" and obstacle_to_replay(step) is None

    def _pass_over(self, step: StepRecord | None) -> None:
        self._diverge()
        if step:
            self._claim(step, enter=False)

    def _apply(self, labels: list[str], number: int) -> None:
        for label in labels:
            self.diagnostics.applied.setdefault(label, []).append(number)


def _fitted(edit: ModelEdit, request: StepRequest) -> tuple[ModelEdit | None, list[str]]:
    """As much of the edit as this request can take, and its labels."""
    can = request.editable
    takes_model = edit.model and ("endpoint" if edit.endpoint else "model") in can
    settings = {key: v for key, v in edit.settings.items() if {"set *", f"set {key}"} & can}
    instructions = edit.instructions if "instructions" in can else None
    labels = [*["model"] * bool(takes_model), *(f"set {key}" for key in settings)]
    labels += ["instructions"] * (instructions is not None)
    model = (edit.model, edit.endpoint) if takes_model else (None, None)
    return ModelEdit(*model, settings, instructions) if labels else None, labels
