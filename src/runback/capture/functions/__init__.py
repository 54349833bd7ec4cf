"""Makes steps of the tool calls that a model asks for, where the tools are not decorated."""
