"""The modes. Each kind of run has one, and it decides where each step's result comes from.

A mode is given a `StepRequest` and returns a `Decision`. It only decides and keeps count: the
runtime carries the decision out, and never calls a mode from two threads at once.

| mode          | request matches a recorded step | no match: read    | no match: effect  |
|---------------|---------------------------------|-------------------|-------------------|
| record        | (there is no recording)         | run               | run               |
| replay        | replay                          | stop: drift       | stop: drift       |
| live replay   | replay, and compare a read live | stop: drift       | stop: drift       |
| fork, before  | replay                          | stop: drift       | stop: drift       |
| fork, after   | replay, unless changed          | run               | see (1)           |
| imported fork | replay, unless changed          | see (2)           | see (2)           |
| faulted fork  | replay, or give the fault       | stop, see (5)     | simulate, or stop |
| resume        | replay if finished, else (3)    | run, see (4)      | run, see (4)      |
| rollback      | replay, up to the last effect   | roll back here    | roll back here    |

To replay a step is to return its recorded result. "Before" and "after" refer to the position.

1. The effect runs if effects are allowed. Otherwise it is simulated if it has a `simulate`
   function, or runs in the fork's private copy if it can be contained, or else is withheld.
2. A model call runs. A tool is replaced or simulated if it can be, and is otherwise withheld.
3. An unfinished read runs again, and so does an idempotent effect. Any other unfinished effect
   waits for its `settle` function or for a person.
4. The step first waits until the agent has repeated all of its recorded steps.
5. A retry matches the step that it repeats. A model call runs, if the fault allows that.

Two rules hold across the table. Before a step runs, the policy may deny it or hold it for approval.
And a sub-agent is entered again instead of being replayed, so that its own steps are matched.
"""
