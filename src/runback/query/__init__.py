"""Reads runs for people and programs. Nothing here starts an agent."""
