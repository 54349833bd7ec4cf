import itertools

import pytest

from runback.core.replay.decision import Decision, Source
from runback.runtime.state.call import Call
from runback.runtime.state.step import NEXT_PHASES, CallingTask, Phase, StepState


def step_in(phase):
    call = Call()
    call.kind, call.name = "tool", "look"
    step = StepState(call, CallingTask(), None)
    step.phase, step.is_over = phase, phase in (Phase.RECORDED, Phase.CLOSED)
    return step


@pytest.mark.parametrize(("start", "goal"), list(itertools.permutations(Phase, 2)))
def test_a_step_moves_only_as_the_table_says(start, goal):
    step = step_in(start)
    if goal in NEXT_PHASES[start]:
        step.advance(goal)
        assert step.phase is goal
    elif step.is_over:
        step.advance(goal)
        assert step.phase is start
    else:
        with pytest.raises(RuntimeError, match=f"from {start.name} to {goal.name}"):
            step.advance(goal)


def test_no_function_runs_before_a_decision_or_straight_from_a_gate():
    before_running = {phase for phase, goals in NEXT_PHASES.items() if Phase.RUNNING in goals}
    assert before_running == {Phase.DECIDED, Phase.SUSPENDED}


def test_a_step_that_was_ended_at_a_gate_still_takes_the_gates_decision():
    step = step_in(Phase.CLOSED)
    step.advance(Phase.DECIDED, decision=Decision(Source.RECORDED, 3))
    assert (step.phase, step.number) == (Phase.CLOSED, 3)
