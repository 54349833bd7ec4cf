"""How often triage ranks a labelled step first, or among the first three, beside simple guesses.

The data is the folder `tau-retail-agentrx`: tau-bench runs, with failures that the authors of
AgentRx labelled (https://github.com/microsoft/AgentRx, MIT). The label is a failure's root cause.

AgentRx numbers the messages of a run from 1. The system prompt and the user's first message are no
steps in Runback, and each later message is one, so message N is step N - 2.

Triage is given only the messages, the task's number and the reward. It never sees the labels, or
the task's instruction and expected actions, which the files also hold.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import runback
from runback.reports.triage.transcript import Transcript

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "tau-retail-agentrx"
MESSAGES_BEFORE_THE_FIRST_STEP = 2
KINDS = {"assistant": "model", "tool": "tool", "user": "human"}


def import_runs(data, folder):
    """Returns a journal of the runs, and each task's messages."""
    records = [json.loads(file.read_bytes()) for file in sorted(data.glob("runs/*.json"))]
    kept = [{key: record[key] for key in ("task_id", "reward", "traj")} for record in records]
    file = folder / "runs.json"
    file.write_text(json.dumps(kept))
    journal = runback.Journal(folder / "store")
    journal.import_(file)
    return journal, {record["task_id"]: record["traj"] for record in kept}


def labelled_message(label):
    root = label["root_cause"]["failure_id"]
    return next(each["step_number"] for each in label["failures"] if each["failure_id"] == root)


def cases(data, journal, messages):
    """Yields each labelled step, the steps that each method guesses, and the step of each turn."""
    for file in sorted(data.glob("labels/*.json")):
        label = json.loads(file.read_bytes())
        task = label["trajectory_id"]
        [run] = journal.runs(tags={"task": str(task)})
        kinds = [KINDS[each["role"]] for each in messages[task][MESSAGES_BEFORE_THE_FIRST_STEP:]]
        assert kinds == [step.kind for step in run.steps], f"task {task} has other steps"
        transcript = Transcript(run._recording)
        actions = [c for c in transcript.calls if c.is_write or c.name.startswith("transfer")]
        guesses = {
            "triage": [suspect.step for suspect in journal.triage(run).suspects],
            "first writes or transfers": [call.decided_in for call in actions],
        }
        step = labelled_message(label) - MESSAGES_BEFORE_THE_FIRST_STEP
        yield step, guesses, transcript.decisions()


def hits(found, method, top, *, by_turn):
    count = 0
    for step, guesses, turns in found:
        same = turns if by_turn else {}
        count += same.get(step, step) in [same.get(each, each) for each in guesses[method][:top]]
    return count


def best_constants(found, top, *, by_turn):
    """The positions are chosen with the labels in hand, so no constant guess can do better."""
    steps = Counter(turns.get(step, step) if by_turn else step for step, _, turns in found)
    return sum(count for _, count in steps.most_common(top))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=DATA)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        found = list(cases(data, *import_runs(data, Path(folder))))
    for by_turn, heading in ((False, "The very step"), (True, "A reply or its tool call")):
        print(f"{heading}, of {len(found)} failures: first, among the first three")
        for method in found[0][1]:
            counts = [hits(found, method, top, by_turn=by_turn) for top in (1, 3)]
            print(f"  {method:<28}{counts[0]:>3}{counts[1]:>4}")
        counts = [best_constants(found, top, by_turn=by_turn) for top in (1, 3)]
        print(f"  {'best constant positions':<28}{counts[0]:>3}{counts[1]:>4}")


if __name__ == "__main__":
    main()
