"""Saves a run's workspace around its steps, and restores it."""
