"""Makes steps of HTTP requests. The adapters in `clients/` are written against `client_api.py`."""
