"""What a found tool does to the agent's memory, so that serving the tool can do the same.

`snapshot` copies the data that the tool's code can reach, `changes` turns the difference that the
call made into a value that can be stored and applied, and `objects` says how each kind of object is
treated.
"""
