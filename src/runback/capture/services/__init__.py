"""Makes steps of the calls to databases and mail servers that the agent makes outside any tool."""
