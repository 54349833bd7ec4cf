"""What surrounds an agent's process: its private folder, and the limits that the kernel sets."""
