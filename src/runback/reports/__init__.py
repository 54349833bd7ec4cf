"""Reports that are read from recordings: claims, audit, review and scorecard.

Nothing in this package runs an agent.
"""
