"""The base classes of `Journal`, one for each topic.

A method finds the runs that it is given, and delegates the work. It imports what only it needs,
because every command loads all of these files when it starts.
"""
