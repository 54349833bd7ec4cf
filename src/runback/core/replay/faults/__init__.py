"""The rules for a fork with a fault: the faults, retries, and which recorded reads still hold."""
