"""What a store holds, as far as the public interface tells, in a form that can be checked in."""

import hashlib
import json

DUMPED_SCHEMA = "released_store"
"""The schema that a PostgreSQL dump creates."""

RUN = "id name status started ended tags identity parent outcome is_pinned kept group"
STEP = """number parent kind name effect status origin epoch is_lapsed undone_by started ended
    input output error input_hash output_hash decision approval files usage"""


def contents(journal):
    """A line for each run, and for each of its steps."""
    for run in sorted(journal.runs(), key=lambda run: run.id):
        yield _some(journal.describe(run), RUN)
        yield from (_some(journal.describe(run, step.number), STEP) for step in run.steps)


def _some(described, keys):
    return {key: _short(described[key]) for key in keys.split() if described.get(key) is not None}


def _short(value):
    text = json.dumps(value, sort_keys=True)
    return json.loads(text) if len(text) < 500 else hashlib.sha256(text.encode()).hexdigest()
