"""What the runtime needs from the process: clocks, threads, patches and settings."""
