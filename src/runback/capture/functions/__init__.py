"""Makes steps of the tool calls that a model asks for, where nobody has marked the tools."""
