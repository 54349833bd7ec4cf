import pytest

from runback.experiments import checks
from tests.support.desk import Desk


@pytest.fixture
def desk(server):
    """A recorded run, `desk`, that reads a policy, asks a model and pays 100 cents."""
    desk = Desk(server)
    desk.record(queue="refunds")
    return desk


@pytest.fixture
def judged(journal):
    def judged(check, run="desk"):
        return checks.judge(checks.parse(check), journal.describe(run), store=journal._store)

    return judged
