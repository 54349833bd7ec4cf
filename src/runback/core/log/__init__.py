"""A run's journal: its entries, and what can be read from them."""
