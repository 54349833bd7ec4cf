"""One mode for each kind of run. A mode decides where each step's result comes from."""
