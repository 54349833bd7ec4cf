"""Checks, before the agent starts, that a resume would neither repeat nor lose work."""
