"""`Journal`, the Python interface to a store. Each command is a method of the same name.

The methods are in `methods/`, by topic. The other files of this package hold the argument checks
that are too long for a method.
"""

from runback.journal.methods.debugging import DebuggingMethods
from runback.journal.methods.decisions import DecisionMethods
from runback.journal.methods.experiments import ExperimentMethods
from runback.journal.methods.maintenance import MaintenanceMethods
from runback.journal.methods.reading import ReadingMethods
from runback.journal.methods.recording import RecordingMethods
from runback.journal.methods.recovery import RecoveryMethods
from runback.journal.methods.reports import ReportMethods
from runback.journal.methods.transfer import TransferMethods
from runback.store import Store


class Journal(
    RecordingMethods,
    RecoveryMethods,
    DecisionMethods,
    ReadingMethods,
    DebuggingMethods,
    ExperimentMethods,
    ReportMethods,
    TransferMethods,
    MaintenanceMethods,
):
    """The runs in one store.

    Wherever a method takes a run, give a `Run`, an id, a unique prefix of an id, or `"last"`.
    Wherever it takes a step, give a number or a name, such as `14`, `"refund"` or `"refund#2"`.
    Every method raises `Error` if the run or step does not exist, or the store cannot be used.

    Args:
        url: The store's folder, or a PostgreSQL URL. The default is `RUNBACK_STORE`, or else the
            nearest `.runback` folder.

    Raises:
        Error: The URL is not valid.
    """


def store_of(journal: Journal) -> Store:
    """Returns the journal's store, for the functions of `runback.query`. This is not public."""
    return journal._store
