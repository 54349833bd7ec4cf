"""Runs an agent against a recording: matching, order, changes and verdicts."""
