"""Records what a step does to the agent's memory, so that a replay of the step can do the same.

`reach` says which objects a call starts from, and `usage` reads which names its code mentions.
`snapshot` copies the data that those lead to. `changes` turns the difference that the call made
into a value that can be stored and applied, and `objects` reads and writes each kind of object.

`steps` does all this for decorated functions and frameworks' tools. `identity` and `recipients`
tell apart the objects on which a step is called. `applied_changes` keeps a rerun in the recording
process from making a change twice.
"""
