"""`runback gate`: tests a change of the agent's code against its recorded runs.

`running.py` has the order of the work, `trials.py` tries one run, `effects.py` compares two runs,
and `evidence.py` decides. The step pipeline's class `Gate` is unrelated: it makes a step wait.
"""
