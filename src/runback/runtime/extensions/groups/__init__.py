"""A run's part in a group of runs that roll back together."""
