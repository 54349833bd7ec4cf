"""Makes steps of HTTP requests, whichever client sends them."""
