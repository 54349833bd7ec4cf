"""The mode in which the user's own agent has an imported conversation again.

The trace was not made by this code, so no request is matched and the agent starts at the beginning.
Each question to the user gets the user's next turn, and each tool call gets the trace's result for
the same name and arguments. The model is live. Where the trace has no result, a tool that is
labelled as a read runs, an effect is simulated if it can be, and any other tool is withheld.
"""

from __future__ import annotations

from typing import NamedTuple

from runback.core.codec import Tree, parse, serialise
from runback.core.compare.difference import first_difference
from runback.core.log.diagnostics import ConversationUse, Gap
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.outcome import Outcome
from runback.core.replay.changes import Change
from runback.core.replay.decision import Decision, Source, SuppliedText
from runback.core.replay.fork_effects import ContainedStep
from runback.core.replay.modes.fork import ForkMode
from runback.core.settings import Settings

NO_RESULT = "has no result in the trace for these arguments"
_NEVER_READ = (
    "the agent never read the user's first turn. Have it read standard input, or put {input} in "
    "its command where the request goes"
)
_DISTINCTIVE_LENGTH = 20


class UserTurn(NamedTuple):
    text: str
    step: int
    """The step that holds the turn, or 0 if the trace has no step for it."""


class KnownResult(NamedTuple):
    name: str
    arguments: Tree
    text: str
    step: int


class Conversation(NamedTuple):
    """What a trace can answer, in the order of the trace."""

    turns: list[UserTurn]
    results: list[KnownResult]


class ConversationForkMode(ForkMode):
    def __init__(
        self,
        run: str,
        recording: Recording,
        settings: Settings,
        change: Change,
        conversation: Conversation,
        *,
        has_first_turn: bool,
    ) -> None:
        """`has_first_turn` says that the agent's command holds the user's first turn."""
        super().__init__(run, recording, settings, change)
        self._turns = conversation.turns
        self._unused = list(conversation.results)
        self._used: list[KnownResult] = []
        self._use = ConversationUse(len(self._turns), len(self._unused), int(has_first_turn))
        self.diagnostics.conversation = self._use
        self.order.skip_ordering(recording.records)

    def _find(self, request: StepRequest) -> StepRecord | None:
        return None

    def _decide_unchanged(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision:
        return self._discard_and_run(request, None, number)

    def _decide_live(self, request: StepRequest, number: int) -> Decision:
        if request.kind == "human" and request.name.partition(".")[0] in ("input", "stdin", "ask"):
            return self._supply_turn(number)
        if request.kind == "model":
            self._note_first_turn_in(request)
        is_replaced = request.name in self.change.tools and request.can_replace
        if request.kind not in ("tool", "retrieval") or is_replaced:
            return super()._decide_live(request, number)
        if self.policy.evaluate(request).refuses:
            return super()._decide_live(request, number)
        known = self._take_result(request) if request.can_replace else None
        if known:
            return _supplied(known.text, number)
        self._leave(number, f"{request.name} {NO_RESULT}")
        if request.is_unlabelled and not request.is_inferred:
            # Run contained, the tool would answer from other data than the trace's.
            self._withhold_for(NO_RESULT, number, ContainedStep.of(request))
            return Decision(Source.WITHHELD, number)
        return super()._decide_live(request, number)

    def conclude(self) -> None:
        super().conclude()
        if self._turns and not self._use.turns_supplied:
            self.cannot_tell(Gap(None, None, _NEVER_READ))

    def _supply_turn(self, number: int) -> Decision:
        use = self._use
        if use.turns_supplied == len(self._turns):
            return _supplied(None, number)
        turn = self._turns[use.turns_supplied]
        use.turns_supplied += 1
        skipped = next((known for known in self._unused if 0 < known.step < turn.step), None)
        if skipped:
            reason = f"the agent did not call {skipped.name} as in step {skipped.step} of the trace"
            self._leave(number, f"{reason}, so the user's next turn may not fit")
        return _supplied(turn.text, number)

    def _note_first_turn_in(self, request: StepRequest) -> None:
        """The agent may have got its request in a way of its own, such as from a file."""
        if self._use.turns_supplied or not self._turns:
            return
        wanted = serialise(self._turns[0].text)
        if len(wanted) > _DISTINCTIVE_LENGTH:
            # Without its quotes, the text is also found inside a longer prompt.
            wanted = wanted[1:-1]
        if wanted in request.input.data:
            self._use.turns_supplied = 1

    def _take_result(self, request: StepRequest) -> KnownResult | None:
        """Of equal calls, takes the next in the trace: an effect may have changed what is read."""
        arguments = _without_nulls(parse((request.model_input or request.input).data))

        def is_same(known: KnownResult) -> bool:
            if known.name != request.name:
                return False
            return first_difference(_without_nulls(known.arguments), arguments) is None

        same = list(filter(is_same, self._unused))
        if not same:
            # A read may be repeated, but a second effect might not succeed as the first did.
            return None if request.effect else next(filter(is_same, reversed(self._used)), None)
        reached = max((known.step for known in self._used), default=0)
        taken = next((known for known in same if known.step >= reached), same[-1])
        self._unused.remove(taken)
        self._used.append(taken)
        self._use.results_supplied += 1
        return taken

    def _leave(self, number: int, reason: str) -> None:
        if self._use.left_at is None:
            self._use.left_at = number
            self._use.reason = reason


def _supplied(text: str | None, number: int) -> Decision:
    return Decision(Source.REPLACEMENT, number, known_outcome=Outcome(SuppliedText(text)))


def _without_nulls(arguments: Tree) -> Tree:
    """An optional argument may be left out by the model, and filled in by the function."""
    if not isinstance(arguments, dict):
        return arguments
    return {name: value for name, value in arguments.items() if value is not None}
