"""Compares two runs, and names the causes of their differences."""
