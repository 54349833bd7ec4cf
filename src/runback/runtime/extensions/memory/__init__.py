"""What a step does to the agent's memory, so that serving the step can do the same.

`snapshot` copies the data that the step's code can reach, `changes` turns the difference that the
call made into a value that can be stored and applied, and `objects` says how each kind of object is
treated. `steps` does this for decorated functions and frameworks' tools, and `identity` tells apart
the objects on which a method is called. `recipients` adds to that for a resume in another process.
"""
