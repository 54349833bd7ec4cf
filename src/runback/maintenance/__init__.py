"""Looking after a store: retention, erasure, and checking for damage."""
