"""What the adapters in `frameworks/` are written against: `tools.py` and `state.py`."""
