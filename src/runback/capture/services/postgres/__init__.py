"""Records psycopg 3. `hooks.py` says how."""
