"""Takes a call through the life of a step."""
