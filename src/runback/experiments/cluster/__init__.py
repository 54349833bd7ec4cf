"""Runs the forks of an experiment on a Ray cluster.

The calling process keeps the experiment's checks, budget and rows. It packs the agent's code
(`shipping`), and sends jobs (`executor`) to a child process (`driver`), which keeps actors on the
cluster (`worker_pool`). Each actor runs jobs as the local engine would (`worker`), and writes the
forks straight to the store.

Only the driver imports Ray, because Ray takes over a process that joins a cluster. It handles the
process's signals, ends it if the head node is lost, and publishes its command line, which may hold
the store's password.
"""
