"""Tries every fault at every step of a good run, and reports what the agent would get wrong.

`planning` says which faults fit which steps, and `running` makes a fork for each. `ledger` reads
from a fork which effects would have taken place, and `findings` says what is wrong with that.
"""
