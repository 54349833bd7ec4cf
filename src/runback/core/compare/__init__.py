"""Tells whether two values are the same, and where they differ."""
