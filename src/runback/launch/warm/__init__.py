"""Runs many jobs without paying for the agent's imports each time.

The first run of a kind starts cold, and lists the libraries that it loads (`scouting`). A warm
process imports them, as far as that leaves no trace (`loading`), and forks for each later job
(`server`). The fork hands each library over when the agent imports it (`shelf`). `pool` also
starts the processes that `launch/parked` parks.
"""

from runback.launch.warm.pool import Warm

__all__ = ["Warm"]
