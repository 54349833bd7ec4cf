"""Reads a series of requests, each of which repeats the conversation of the one before.

Reading each request whole would cost the square of the conversation's length. Here a request costs
only what is new in it: `values.py` rebuilds and hashes the new bytes, and `requests.py` finds the
new messages among them.
"""
