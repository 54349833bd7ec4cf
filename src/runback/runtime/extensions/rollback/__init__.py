"""Undoes the effects of a run."""
