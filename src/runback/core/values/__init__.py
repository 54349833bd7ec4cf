"""Encoded values: their hashes, their deltas, and the paths inside them."""
