"""Files that the agent's Python loads before it can import Runback."""
