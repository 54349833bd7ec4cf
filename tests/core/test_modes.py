"""Each mode as a table: a history and some requests go in, and a decision comes out.

No agent runs and no store is opened. A row's earlier requests only bring the mode into the right
state. What is checked is the decision about its last request, and whether the run has stopped.
"""

import pytest
from msgspec.structs import replace

from runback.core.log.diagnostics import Gap, Wait
from runback.core.replay.changes import Change, ModelEdit
from runback.core.replay.decision import Source, WaitFor
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.imported_fork import ImportedForkMode
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.core.replay.modes.record import RecordMode
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.sandbox import Sandbox
from runback.core.settings import DEFAULTS
from runback.core.values.hashing import UNCAPTURED
from tests.core.mode_tables import (
    DRIFT,
    FINISHED,
    GAP,
    HELPER,
    INNER,
    KILLED_IN_PAY,
    LIVE,
    LOOK,
    NEEDS_APPROVAL,
    NEW_EFFECT,
    NEW_READ,
    NO_SCOPES,
    NONE,
    PAY,
    RECORDED,
    SCOPED_PAY,
    THINK,
    WITH_FALLBACK,
    WITHHELD,
    Row,
    ask,
    check,
    history,
    recorded,
    table,
    under,
)


def record(settings=DEFAULTS, **unresolved):
    mode = under(settings, RecordMode("run"))
    mode.unresolved_effects = unresolved
    return mode


@table(
    Row("a read runs", record(), [LOOK], LIVE, 1),
    Row("an effect runs under the next number", record(), [LOOK, PAY], LIVE, 2),
    Row("a call beyond its scope is denied", record(NO_SCOPES), [SCOPED_PAY], Source.DENIED, 1),
    Row(
        "a call beyond its scope uses its fallback",
        record(WITH_FALLBACK),
        [replace(SCOPED_PAY, can_replace=True)],
        Source.FALLBACK,
        1,
    ),
    Row("a rule holds a call", record(NEEDS_APPROVAL), [PAY], LIVE, 1, WaitFor.APPROVAL),
    Row("a rule leaves other tools alone", record(NEEDS_APPROVAL), [NEW_EFFECT], LIVE, 1),
    Row(
        "a question waits even without a policy",
        record(),
        [ask("ask", kind="human", is_question=True)],
        LIVE,
        1,
        WaitFor.APPROVAL,
    ),
    Row("a possible repeat needs approval", record(pay=[4]), [PAY], LIVE, 1, WaitFor.APPROVAL),
    Row("another tool is not a repeat", record(pay=[4]), [NEW_EFFECT], LIVE, 1),
)
def test_record(row):
    check(row)


def replay(recording=FINISHED):
    return ReplayMode(recording, DEFAULTS)


@table(
    Row("a matching read is replayed", replay(), [LOOK], RECORDED, 1),
    Row("a matching effect is replayed", replay(), [LOOK, THINK, PAY], RECORDED, 3),
    Row(
        "equal requests take equal steps in order",
        replay(history(recorded(LOOK), recorded(LOOK))),
        [LOOK, LOOK],
        RECORDED,
        2,
    ),
    Row("another input is drift", replay(), [ask("look", 2)], NONE, stop=DRIFT, mismatch="changed"),
    Row("an unknown call is drift", replay(), [NEW_READ], NONE, stop=DRIFT, mismatch="extra"),
    Row(
        "a later call with a new input shows a missing step",
        replay(),
        [ask("pay", 2, effect=True)],
        NONE,
        stop=DRIFT,
        mismatch="missing",
    ),
    Row(
        "a call after the end of a finished run is drift",
        replay(),
        [LOOK, THINK, PAY, NEW_READ],
        NONE,
        stop=DRIFT,
        mismatch="extra",
    ),
    Row(
        "a call after the end of a killed run is a gap",
        replay(history(recorded(LOOK), ended=None)),
        [LOOK, NEW_READ],
        NONE,
        stop=GAP,
    ),
    Row("a step without an outcome is a gap", replay(KILLED_IN_PAY), [LOOK, PAY], NONE, stop=GAP),
    Row(
        "a result that was not captured is a gap",
        replay(history(recorded(LOOK, output=UNCAPTURED))),
        [LOOK],
        NONE,
        stop=GAP,
    ),
    Row(
        "a sub-agent is entered",
        replay(history(recorded(HELPER), recorded(INNER))),
        [HELPER],
        LIVE,
        1,
    ),
    Row(
        "the steps inside a sub-agent are replayed",
        replay(history(recorded(HELPER), recorded(INNER))),
        [HELPER, INNER],
        RECORDED,
        2,
    ),
    Row(
        "an effect is not entered for its model call",
        replay(history(recorded(PAY), recorded(replace(THINK, parent=1)))),
        [PAY],
        RECORDED,
        1,
    ),
    Row(
        "a discovered tool that changed memory is entered",
        replay(history(recorded(PAY, facts={"function": "shop:pay", "rerun": "memory"}))),
        [PAY],
        LIVE,
        1,
    ),
)
def test_replay(row):
    check(row)


def live_replay(recording=FINISHED):
    return LiveReplayMode(recording, DEFAULTS)


@table(
    Row("a read is compared live", live_replay(), [LOOK], RECORDED, 1, WaitFor.LIVE_COMPARE),
    Row("a model call is only replayed", live_replay(), [LOOK, THINK], RECORDED, 2),
    Row("an effect is only replayed", live_replay(), [LOOK, THINK, PAY], RECORDED, 3),
    Row(
        "a read with an effect inside is only replayed",
        live_replay(history(recorded(LOOK), recorded(replace(PAY, parent=1)))),
        [LOOK],
        RECORDED,
        1,
    ),
    Row(
        "a read that needs approval is only replayed",
        under(NEEDS_APPROVAL, live_replay()),
        [LOOK],
        RECORDED,
        1,
    ),
    Row("a read inside a live read runs", live_replay(), [replace(NEW_READ, parent=None)], LIVE),
    Row(
        "an effect inside a live read stops the replay",
        live_replay(),
        [replace(NEW_EFFECT, parent=None)],
        NONE,
        stop=GAP,
    ),
    Row("an unknown call is drift", live_replay(), [NEW_READ], NONE, stop=DRIFT, mismatch="extra"),
)
def test_live_replay(row):
    check(row)


class WorkingSandbox(Sandbox):
    def obstacle_to_tools(self):
        return None


def fork(at=1, *, sandbox=None, **change):
    mode = ForkMode("fork", FINISHED, DEFAULTS, Change(at, **(change or {"result": b'"other"'})))
    mode.sandbox = sandbox or Sandbox()
    return mode


UNLABELLED = replace(NEW_EFFECT, is_unlabelled=True)


@table(
    Row("a step before the position is replayed", fork(2), [LOOK], RECORDED, 1),
    Row(
        "a new call before the position is drift",
        fork(2),
        [NEW_READ],
        NONE,
        stop=DRIFT,
        mismatch="extra",
    ),
    Row(
        "skipping to the position is drift", fork(2), [THINK], NONE, stop=DRIFT, mismatch="missing"
    ),
    Row("the position gets the given result", fork(), [LOOK], Source.OVERRIDE, 1),
    Row("an unchanged effect is replayed", fork(), [LOOK, THINK, PAY], RECORDED, 3),
    Row("a new read runs", fork(), [LOOK, NEW_READ], LIVE, 2),
    Row("a new effect is withheld", fork(), [LOOK, NEW_EFFECT], Source.WITHHELD, 2, stop=WITHHELD),
    Row(
        "a new effect is simulated if it can be",
        fork(),
        [LOOK, replace(NEW_EFFECT, can_simulate=True)],
        Source.SIMULATION,
        2,
    ),
    Row(
        "a new effect runs if effects are allowed",
        fork(result=b"1", allow_effects=True),
        [LOOK, NEW_EFFECT],
        LIVE,
        2,
    ),
    Row(
        "an unlabelled tool runs contained",
        fork(sandbox=WorkingSandbox()),
        [LOOK, UNLABELLED],
        LIVE,
        2,
    ),
    Row(
        "an unlabelled tool that cannot be contained is withheld",
        fork(),
        [LOOK, UNLABELLED],
        Source.WITHHELD,
        2,
        stop=WITHHELD,
    ),
    Row(
        "a request inside a contained tool is withheld",
        fork(sandbox=WorkingSandbox()),
        [LOOK, UNLABELLED, ask("POST", kind="http", effect=True, is_part=True, part_of=2)],
        Source.WITHHELD,
        3,
        stop=WITHHELD,
    ),
    Row(
        "a fork does not wait for approval, even if effects are allowed",
        under(NEEDS_APPROVAL, fork(result=b"1", allow_effects=True)),
        [LOOK, ask("pay", 2, effect=True)],
        Source.WITHHELD,
        2,
        stop=WITHHELD,
    ),
    Row("another model is asked", fork(edit=ModelEdit("small")), [LOOK, THINK], LIVE, 2),
    Row("another model leaves reads alone", fork(edit=ModelEdit("small")), [LOOK], RECORDED, 1),
    Row("resampling asks the model again", fork(resample=True), [LOOK, THINK], LIVE, 2),
    Row("a refreshed read runs", fork(refresh=("look",)), [LOOK], LIVE, 1),
    Row(
        "refreshing everything still replays effects",
        fork(refresh=("*",)),
        [LOOK, THINK, PAY],
        RECORDED,
        3,
    ),
    Row("a tool with a new version runs", fork(code=True), [replace(LOOK, version="2")], LIVE, 1),
    Row("a tool with the same code is replayed", fork(code=True), [LOOK], RECORDED, 1),
    Row(
        "a replaced tool calls its replacement",
        fork(tools={"look": "shop:look"}),
        [replace(LOOK, can_replace=True)],
        Source.REPLACEMENT,
        1,
    ),
    Row(
        "a stricter policy denies a recorded effect",
        under(NO_SCOPES, fork(policy="strict.toml")),
        [LOOK, THINK, SCOPED_PAY],
        Source.DENIED,
        3,
    ),
)
def test_fork(row):
    check(row)


@pytest.mark.parametrize(("allow_effects", "is_contained"), [(False, True), (True, False)])
def test_a_fork_contains_an_unlabelled_tool_unless_effects_are_allowed(allow_effects, is_contained):
    mode = fork(sandbox=WorkingSandbox(), result=b"1", allow_effects=allow_effects)
    mode.decide(LOOK)
    assert ("contained" in mode.decide(UNLABELLED).facts) is is_contained


def imported_fork(offered=None, **change):
    mode = ImportedForkMode("fork", FINISHED, DEFAULTS, Change(2, resample=True, **change))
    mode.offered = FINISHED.step(offered)
    return mode


@table(
    Row("a model call runs", imported_fork(2), [THINK], LIVE, 2),
    Row("an offered tool call is replayed", imported_fork(3), [PAY], RECORDED, 2),
    Row("a new read is withheld", imported_fork(), [NEW_READ], Source.WITHHELD, 2, stop=WITHHELD),
    Row(
        "an effect is withheld even if effects are allowed",
        imported_fork(allow_effects=True),
        [NEW_EFFECT],
        Source.WITHHELD,
        2,
        stop=WITHHELD,
    ),
    Row(
        "a call is simulated if it can be",
        imported_fork(),
        [replace(NEW_READ, can_simulate=True)],
        Source.SIMULATION,
        2,
    ),
    Row(
        "a replaced tool calls its replacement",
        imported_fork(tools={"search": "shop:search"}),
        [replace(NEW_READ, can_replace=True)],
        Source.REPLACEMENT,
        2,
    ),
)
def test_imported_fork(row):
    check(row)


def test_the_first_reason_for_a_stop_decides_whether_a_run_is_only_waiting():
    gap = Gap(None, None, "the same words")
    waiting, broken = RecordMode("run"), RecordMode("run")
    for mode in (waiting, broken):
        mode.diagnostics.waits.append(Wait(1, "pay", "approve", "always needs approval"))
    waiting.halt(str(gap))
    waiting.cannot_tell(gap)
    broken.cannot_tell(gap)
    broken.halt(str(gap))
    assert waiting.diagnostics.is_held
    assert not broken.diagnostics.is_held
