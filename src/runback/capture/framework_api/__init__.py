"""What the adapters in `frameworks/` are written against."""
