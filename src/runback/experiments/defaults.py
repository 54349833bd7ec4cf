"""The default bounds of experiments. Signatures and help texts name them without loading more."""

CHECK_SECONDS = 60.0
"""How long a check may take."""

BLAME_SAMPLES = 120
"""How many forks `blame` may make."""
