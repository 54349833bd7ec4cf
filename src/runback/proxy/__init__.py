"""Records an agent in any language, by passing its model and MCP calls through a local server."""
