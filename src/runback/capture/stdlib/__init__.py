"""Records what the standard library brings into a run: time, randomness, input and threads."""
