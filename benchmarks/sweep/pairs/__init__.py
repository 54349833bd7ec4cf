"""Pairs of agents: each module has a realistic bug, `buggy()`, and its fixed twin, `fixed()`.

`KIND` is the finding that a sweep should make of the bug, and should not make of the twin. A pair
whose bug shows only in what an effect says also has a `check(run)`. The agents reach the stand-ins
at SHOP_URL and OPENAI_BASE_URL.
"""
