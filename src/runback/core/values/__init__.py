"""Encoded values: their stored shape, their hashes, their deltas, and the paths inside them."""
