"""Turns what an unmodified agent does into steps. Start reading at `installation.py`."""
