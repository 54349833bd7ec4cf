"""Replays an agent once, and copies its process for each fork.

The agent runs up to a step and waits there, as a *parked process* (`parking`). Each `fork()` of it
becomes a fork of the run, or runs on and parks at a later step. `threads`, `descriptors` and
`entropy` say whether a copy would be faithful, and repair what `fork()` breaks. `points` is the
launcher's side, which decides where to park.
"""
