"""The library's face: every command, under the same name. Each file holds one group of them."""

from runback.journal.claiming import Claiming
from runback.journal.experimenting import Experimenting
from runback.journal.exporting import Exporting
from runback.journal.importing import Importing
from runback.journal.keeping import Keeping
from runback.journal.recording import Recording
from runback.journal.reviewing import Reviewing
from runback.store import Store


class Journal(Recording, Experimenting, Claiming, Reviewing, Importing, Exporting, Keeping):
    """The runs in one store: `url`, else `RUNBACK_STORE`, else the nearest `.runback` folder.

    Wherever a run is asked for, give a `Run`, an id, a unique prefix of one, or `"last"`.
    """


def store_of(journal: Journal) -> Store:
    """Returns the journal's store, for the functions of `runback.query`. This is not public."""
    return journal._store
