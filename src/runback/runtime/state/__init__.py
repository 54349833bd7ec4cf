"""The state of one run and of its steps, and the services that own it."""
