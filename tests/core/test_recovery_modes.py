"""The modes of a resume and a rollback, as tables like those in test_modes.py."""

from msgspec.structs import replace

from runback.core.log.entries import RollbackMarker
from runback.core.replay.decision import Source, WaitFor
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.settings import DEFAULTS
from runback.core.values.hashing import UNCAPTURED
from tests.core.mode_tables import (
    FINISHED,
    GAP,
    HELPER,
    INNER,
    LIVE,
    LOOK,
    NEEDS_APPROVAL,
    NEW_READ,
    NO_SCOPES,
    NONE,
    PAY,
    RECORDED,
    THINK,
    Row,
    check,
    history,
    recorded,
    table,
    under,
)


def resume(*steps, ended=None, then=(), settings=DEFAULTS):
    return under(settings, ResumeMode(history(*steps, ended=ended, then=then), settings))


def held(policy=NEEDS_APPROVAL.policy_version, **facts):
    request = {"policy": policy, "at": 1, "term": None}
    facts |= {"ruling": "approval", "reason": "", "waits_for": "approval", "request": request}
    return recorded(PAY, "waiting", facts)


IDEMPOTENT_PAY = replace(PAY, is_idempotent=True)
OPERATOR = WaitFor.OPERATOR


@table(
    Row("a finished effect is replayed", resume(recorded(PAY)), [PAY], RECORDED, 1),
    Row("a new step after the history runs", resume(recorded(LOOK)), [LOOK, PAY], LIVE, 2),
    Row(
        "a new step waits for the history", resume(recorded(LOOK)), [PAY], NONE, 0, WaitFor.HISTORY
    ),
    Row("an interrupted read runs again", resume(recorded(LOOK, "unknown")), [LOOK], LIVE, 1),
    Row("an interrupted effect waits", resume(recorded(PAY, "unknown")), [PAY], NONE, 1, OPERATOR),
    Row(
        "an interrupted idempotent effect runs again",
        resume(recorded(PAY, "unknown", {"idempotent": True})),
        [IDEMPOTENT_PAY],
        LIVE,
        1,
    ),
    Row(
        "an effect that has only since become idempotent waits",
        resume(recorded(PAY, "unknown")),
        [IDEMPOTENT_PAY],
        NONE,
        1,
        OPERATOR,
    ),
    Row(
        "an idempotent effect that the policy now forbids waits",
        resume(recorded(PAY, "unknown", {"idempotent": True}), settings=NO_SCOPES),
        [replace(IDEMPOTENT_PAY, scope="money")],
        NONE,
        1,
        OPERATOR,
    ),
    Row(
        "an interrupted effect asks its settle function",
        resume(recorded(PAY, "unknown")),
        [replace(PAY, can_settle=True)],
        LIVE,
        1,
        WaitFor.SETTLE_FUNCTION,
    ),
    Row(
        "an effect that was settled as not done runs again",
        resume(recorded(PAY, "unknown", {"settled": "not_done"})),
        [PAY],
        LIVE,
        1,
    ),
    Row(
        "an interrupted sub-agent is entered again",
        resume(recorded(HELPER, "unknown"), recorded(INNER)),
        [HELPER],
        Source.REENTER,
        1,
    ),
    Row(
        "a model reply that was acted on before it was cut off is a gap",
        resume(recorded(THINK, "unknown"), recorded(PAY)),
        [THINK],
        NONE,
        stop=GAP,
    ),
    Row(
        "the read that failed the run is retried as a new step",
        resume(recorded(LOOK, "error"), ended="failed"),
        [LOOK],
        LIVE,
        2,
    ),
    Row(
        "the effect that failed the run is not retried",
        resume(recorded(PAY, "error"), ended="failed"),
        [PAY],
        RECORDED,
        1,
    ),
    Row(
        "an undecided request waits even if its rule is gone",
        resume(held(policy=None)),
        [PAY],
        LIVE,
        1,
        WaitFor.APPROVAL,
    ),
    Row(
        "an approved request runs",
        resume(held(approved_by="ann"), settings=NEEDS_APPROVAL),
        [PAY],
        LIVE,
        1,
    ),
    Row(
        "an approval under another policy is asked for again",
        resume(held(policy="older", approved_by="ann"), settings=NEEDS_APPROVAL),
        [PAY],
        LIVE,
        1,
        WaitFor.APPROVAL,
    ),
    Row(
        "an effect that a rollback could not undo needs approval to repeat",
        resume(recorded(PAY), ended="failed", then=[RollbackMarker(1, 2000, left=(1,))]),
        [PAY],
        LIVE,
        2,
        WaitFor.APPROVAL,
    ),
)
def test_resume(row):
    check(row)


def rollback(recording=FINISHED, wanted=(3,)):
    return RollbackMode(recording, DEFAULTS, wanted)


ROLL_BACK = WaitFor.ROLLBACK_POINT


@table(
    Row("an earlier step is replayed", rollback(), [LOOK], RECORDED, 1),
    Row("the last effect starts the rollback", rollback(), [LOOK, THINK, PAY], NONE, 3, ROLL_BACK),
    Row("so does an unknown call", rollback(), [NEW_READ], NONE, 0, ROLL_BACK),
    Row(
        "so does a step that cannot be replayed",
        rollback(history(recorded(LOOK, output=UNCAPTURED), recorded(PAY)), [2]),
        [LOOK],
        NONE,
        1,
        ROLL_BACK,
    ),
    Row(
        "so does a replayed step around the last effect",
        rollback(history(recorded(LOOK), recorded(replace(PAY, parent=1))), [2]),
        [LOOK],
        NONE,
        1,
        ROLL_BACK,
    ),
)
def test_rollback(row):
    check(row)
