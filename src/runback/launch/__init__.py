"""Starts an agent's process, and supervises it."""
