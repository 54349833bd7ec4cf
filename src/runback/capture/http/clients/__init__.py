"""One adapter for each HTTP client. `capture/http/client_api.py` says how to write one."""
