"""Runs an agent again with a change, and reports what differs: fork, diff, cohort and blame."""
