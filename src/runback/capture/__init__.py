"""Turns what an unmodified agent does into steps. `installation.py` is the way in."""
